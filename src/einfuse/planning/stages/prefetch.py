"""Plans the fetching of a loop's next block while its current one is being computed.

A processor's own prefetcher runs only a few lines ahead of the loads, so it sits idle while a
block is worked on in cache. Each register tile therefore asks for a few lines of the next block.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from math import prod

from einfuse.planning.bodies import Lookup
from einfuse.planning.plan import Axis, Level, Loop, Nest, Prefetch, View
from einfuse.planning.sizes import Size, ceil_div, expected
from einfuse.planning.steps.step import Space, by_stride
from einfuse.planning.target import CACHE_LINE, Target
from einfuse.program.graph import Label

LINES_PER_TILE = 24
"""More requests than this at once would only queue."""
MAX_STREAMS = 32
L2_SHARE = 1 / 3
"""A larger block would push the current one out of the cache."""
STREAMING_REUSE = 3


def plan_prefetches(
    loops: Sequence[Loop], levels: Sequence[Level], space: Space, target: Target
) -> tuple[Prefetch, ...]:
    """What the tiles of the innermost level should fetch."""
    blocks = space.sizes | {loop.label: loop.block for loop in loops}
    innermost = levels[-1].before
    nests = [op for op in innermost if isinstance(op, Nest) and op.prefetches]
    if not nests or (len(innermost) == 1 and _is_streaming(nests[0], blocks)):
        return ()
    operations = [operation for level in levels for operation in level.before + level.after]
    skipped = {op.views[0] for op in operations if isinstance(op, Nest) and op.bypasses_caches}
    skipped |= {op.views[not op.body.scatters] for op in nests if isinstance(op.body, Lookup)}
    streams, written = [], {operation.views[0] for operation in operations}
    for view in dict.fromkeys(view for operation in operations for view in operation.views):
        depth = max(
            (n + 1 for n, loop in enumerate(loops) if loop.label in view.strides), default=0
        )
        whole = space.volume(view.strides) * view.dtype.size
        block = prod([blocks[label] for label in view.strides]) * view.dtype.size
        # A smaller result is likely to be in some core's cache, and asking would only make it shared.
        least = (target.l3_bytes if view in written else target.l2_bytes) / 2
        fits = least < whole and block <= target.l2_bytes * L2_SHARE
        if depth and fits and view.buffer.space != "local" and view not in skipped:
            passes = prod([ceil_div(space.sizes[loop.label], loop.block) for loop in loops[depth:]])
            streams.append((view, depth, passes, block / passes))

    # Working out an address takes time, so each view is fetched by only its share of the tiles.
    streams = streams[:MAX_STREAMS]
    shares = _shares([weight for *_, weight in streams])
    times = _shares([_tiles(nest, blocks) * _tile_steps(nest, blocks) for nest in nests])
    found = []
    for (view, depth, passes, _), (start, stop) in zip(streams, shares, strict=True):
        hosts = tuple(
            nest for nest, (a, b) in zip(nests, times, strict=True) if a < stop and start < b
        )
        tiles = passes * sum(_tiles(nest, blocks) for nest in hosts)
        found.append(_prefetch(view, depth, hosts, blocks, tiles))
    return tuple(found)


def _shares(weights: Sequence[float]) -> list[tuple[float, float]]:
    """Where each weight starts and stops, laid end to end from 0 to 1."""
    return (
        list(pairwise(total / sum(weights) for total in accumulate(weights, initial=0)))
        if weights
        else []
    )


def _tile_steps(nest: Nest, blocks: Mapping[Label, int]) -> int:
    return (
        prod([axis.unroll for axis in nest.kept] + [_length(axis, blocks) for axis in nest.summed])
        + 8
    )


def _is_streaming(nest: Nest, blocks: Mapping[Label, int]) -> bool:
    """Whether a nest touches new memory all the time, which keeps the processor's prefetcher busy."""
    steps = prod([_length(axis, blocks) for axis in nest.kept + nest.summed])
    largest = max(prod([blocks[label] for label in view.strides]) for view in nest.views)
    return steps <= STREAMING_REUSE * largest


def _length(axis: Axis, blocks: Mapping[Label, int]) -> int:
    return expected(axis.extent) * (1 if axis.scaled_by is None else blocks[axis.scaled_by])


def _tiles(nest: Nest, blocks: Mapping[Label, int]) -> int:
    steps = [(_length(axis, blocks), axis.unroll * max(axis.lanes, 1)) for axis in nest.kept]
    return prod([ceil_div(length, step) for length, step in steps])


def _prefetch(
    view: View, depth: int, hosts: tuple[Nest, ...], blocks: Mapping[Label, int], tiles: int
) -> Prefetch:
    run = view.dtype.size
    rows: list[tuple[int, Size]] = []
    for label in reversed(by_stride(view.strides)):
        stride = view.strides[label]
        if not rows and 0 <= expected(stride) <= max(run, CACHE_LINE):
            run = max(run, expected(stride) * blocks[label])
        elif rows and stride == rows[-1][0] * rows[-1][1]:
            rows[-1] = (rows[-1][0] * blocks[label], rows[-1][1])
        elif blocks[label] > 1:
            rows.append((blocks[label], stride))
    # A row need not start on a line, so it may touch one more.
    run_lines = ceil_div(run, CACHE_LINE) + bool(rows)
    row_count = prod([count for count, _ in rows])
    wanted = min(ceil_div(run_lines * row_count, tiles), LINES_PER_TILE)
    chunks = ceil_div(run_lines, wanted)
    lines = ceil_div(run_lines, chunks)
    axes = ((chunks, lines * CACHE_LINE), *rows)
    repeats = ceil_div(wanted, lines) if chunks == 1 else 1
    pace = min(ceil_div(chunks * row_count * Prefetch.PACE, tiles), repeats * Prefetch.PACE)
    return Prefetch(view, depth, hosts, axes, lines, repeats, pace)
