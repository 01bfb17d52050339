"""Plans the fetching of a loop's next block while its current one is being computed.

A processor's own prefetcher runs only a few lines ahead of the loads, so it sits idle while a
block is worked on in cache. Each register tile therefore asks for a few lines of the next block.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod

from einfuse.planning.plan import Level, Loop, Nest, Prefetch, View
from einfuse.planning.sizes import Size, ceil_div, expected
from einfuse.planning.steps import Space, stored
from einfuse.planning.target import CACHE_LINE, Target
from einfuse.program.graph import Label

LINES_PER_TILE = 24
"""More requests than this at once would only queue."""
MAX_STREAMS = 6


def plan_prefetches(
    loops: Sequence[Loop], levels: Sequence[Level], space: Space, target: Target
) -> tuple[Prefetch, ...]:
    """What the tiles of the innermost level should fetch."""
    if not loops:
        return ()
    blocks = space.sizes | {loop.label: loop.block for loop in loops}
    innermost = levels[-1].before
    tiles = sum(_tiles(op, blocks) for op in innermost if isinstance(op, Nest) and op.prefetches)
    views = dict.fromkeys(view for operation in innermost for view in operation.views)
    found = []
    for view in views:
        whole = space.volume(view.strides) * view.dtype.size
        block = prod([blocks[label] for label in view.strides]) * view.dtype.size
        moves = view.buffer.space != "local" and loops[-1].label in view.strides
        if tiles and moves and whole > target.l2_bytes / 2 and block <= target.l2_bytes / 4:
            found.append(_prefetch(view, blocks, tiles))
    return tuple(sorted(found, key=lambda prefetch: -prefetch.lines)[:MAX_STREAMS])


def _tiles(nest: Nest, blocks: Mapping[Label, int]) -> int:
    tiles = 1
    for axis in nest.kept:
        length = expected(axis.extent) * (1 if axis.scaled_by is None else blocks[axis.scaled_by])
        tiles *= ceil_div(length, axis.unroll * max(axis.lanes, 1))
    return tiles


def _prefetch(view: View, blocks: Mapping[Label, int], tiles: int) -> Prefetch:
    run = view.dtype.size
    rows: list[tuple[int, Size]] = []
    for label in reversed(stored(view).labels):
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
    return Prefetch(view, axes, lines, repeats, pace)
