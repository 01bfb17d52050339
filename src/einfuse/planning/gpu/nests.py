"""Divides an action between the threads of a block, and prices it by following one warp.

Each thread takes register tiles of the result. Neighbouring threads take neighbouring elements, and
the elements of one tile lie far apart, so that a warp's accesses fall together.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from math import prod
from typing import NamedTuple

from einfuse.planning.bodies import Elimination, Sparse, Special, Tally, body_cycles
from einfuse.planning.gpu.drafts import GpuDraft, Private
from einfuse.planning.plan import Buffer, Loop, Nest, View
from einfuse.planning.sizes import Size, ceil_div, expected, power_of_two, round_up
from einfuse.planning.stages.costs import Blocks, volume
from einfuse.planning.stages.draft import Action
from einfuse.planning.stages.operations import make_spans
from einfuse.planning.stages.places import Place
from einfuse.planning.target import WARP, Gpu, Target
from einfuse.program.graph import Label

SECTOR, LINE, BANKS = 32, 128, 32
TILED_AXES = 3
LONGEST_TILE_SIDE = 10
PLAIN_TILE = 8
"""Results in one tile of a nest with no sum: enough loads in flight to cover memory's latency."""
LOADS_IN_FLIGHT = 16
BASE_REGISTERS = 24
INDEX_INSTRUCTIONS = 6
"""To find a thread's place along one axis."""
OVERLAPPING_BLOCKS = 6
"""About how many blocks on a multiprocessor hide each other's waits."""


class Price(NamedTuple):
    """Of one nest, on one block."""

    busy: float
    """Cycles for which it keeps a multiprocessor's schedulers, or its path to memory, from others."""
    tile_cycles: float
    """From start to end of one thread's tile."""
    tiles: int
    registers: int

    def elapsed(self, threads: int) -> float:
        return ceil_div(self.tiles, threads) * self.tile_cycles


class _Side(NamedTuple):
    length: int
    strides: tuple[int, ...]
    is_exact: bool


class _Work(NamedTuple):
    """All that the price of a nest depends on."""

    kept: tuple[_Side, ...]
    summed: tuple[_Side, ...]
    spaces: tuple[str, ...]
    sizes: tuple[int, ...]
    """Of one part of each view's elements."""
    accesses: tuple[int, ...]
    """Of each view, at one point."""
    instructions: float
    """For one term."""
    instruction_cycles: float
    registers: int
    """For one number."""
    largest_tile: int
    can_share_sum: bool


class _Division(NamedTuple):
    order: tuple[int, ...]
    """The kept axes, from the one that threads move along slowest."""
    tile: tuple[int, ...]
    shared_sum: int
    threads: int
    """Along the summed axis `shared_sum`."""


def block_view(place: Place, blocks: Mapping[Label, int], _: Target) -> View:
    """Shared memory for one block of a place, or registers for one problem of it."""
    is_private = isinstance(place, Private)
    labels = place.labels[:-1] if is_private else place.labels
    strides: dict[Label, Size] = dict.fromkeys(place.labels, 0)
    count, unit = 1, place.dtype.real.size
    for label in reversed(labels):
        # Odd strides spread a warp over all the banks.
        if not is_private and blocks[label] > 1 and (count >= 8 or label == labels[0]):
            count |= 1
        strides[label], count = count * unit, count * blocks[label]
    size = round_up(count * unit * place.dtype.parts, 16)
    buffer = Buffer("private" if is_private else "local", size=size)
    return View(buffer, place.dtype, strides, count * unit if place.dtype.parts == 2 else None)


def make_nest(
    draft: GpuDraft,
    action: Action,
    views: Sequence[View],
    loops: Mapping[Label, Loop],
    *,
    adds: bool,
) -> tuple[Nest, Price]:
    space, gpu, step = draft.group.space, draft.gpu, action.step
    body, reduction = (step.body, step.reduction) if step else (None, "add")
    bounds = {
        label: power_of_two(space.sizes[label]) if space.is_variable(label) else space.sizes[label]
        for label in action.labels
    }
    sums = () if isinstance(body, Tally) else action.summed
    own = [draft.batch] if step in draft.whole_steps and draft.batch is not None else []
    rest = [label for label in action.labels if label not in (*sums, *own)]
    problems, others, summed = (
        make_spans(labels, views, loops, space, bounds) for labels in (own, rest, sums)
    )
    kept = problems + others
    summed.sort(key=lambda span: -max(abs(expected(stride)) for stride in span.axis.strides))

    sides = [
        tuple(
            _Side(s.length, tuple(map(expected, s.axis.strides)), s.axis.extent == s.length)
            for s in spans
        )
        for spans in (kept, summed)
    ]
    work = _describe(action, views, sides[0], sides[1], gpu)
    if own:
        tile = (*[1] * len(problems), *[span.length for span in others])
        division = _Division(tuple(range(len(kept))), tile, 0, 1)
        unrolls = [span.length for span in summed]
    else:
        division = _divide(work, gpu)
        unrolls = _sum_unrolls(work, division, gpu)

    kept_axes = tuple(
        replace(kept[n].axis, unroll=division.tile[n], longest=kept[n].length)
        for n in division.order
    )
    summed_axes = tuple(
        replace(
            span.axis, unroll=unroll, threads=division.threads if n == division.shared_sum else 1
        )
        for n, (span, unroll) in enumerate(zip(summed, unrolls, strict=True))
    )
    is_even = all(axis.longest % axis.unroll == 0 for axis in kept_axes)
    padded = tuple(is_even and view.buffer.space == "local" for view in views)
    continues = tuple(label for label in sums if label in loops)
    nest = Nest(
        action.dtype, tuple(views), kept_axes, summed_axes, padded, continues, body, reduction, adds
    )
    return nest, _price(work, division, prod(unrolls), gpu)


def least_busy(action: Action, blocks: Blocks, gpu: Gpu) -> float:
    """A floor for `Price.busy`, however the action is divided."""
    if action.step and isinstance(action.step.body, Special):
        return 0
    instructions, cycles = _arithmetic(action, gpu)
    return volume(action.labels, blocks) * instructions * cycles / WARP


def _arithmetic(action: Action, gpu: Gpu) -> tuple[float, float]:
    """The instructions for one term, and the cycles for each."""
    dtype, body = action.dtype, action.step.body if action.step else None
    factors = len(action.places) - 1
    is_double = dtype.is_inexact and dtype.real.size == 8 and (factors > 1 or body is not None)
    return max(2 * body_cycles(body, dtype, factors), 1), gpu.double_cycles if is_double else 0.25


def _describe(
    action: Action,
    views: Sequence[View],
    kept: tuple[_Side, ...],
    summed: tuple[_Side, ...],
    gpu: Gpu,
) -> _Work:
    dtype, body = action.dtype, action.step.body if action.step else None
    instructions, instruction_cycles = _arithmetic(action, gpu)
    accesses = [view.dtype.parts for view in views]
    largest = 32 // dtype.parts if summed else PLAIN_TILE
    if isinstance(body, Sparse):
        reach = [
            len({where[n] for _, row in body.rows for where, _ in row})
            for n in range(len(body.core))
        ]
        for n, view in enumerate(views):
            count = prod(
                r for r, label in zip(reach, body.core, strict=True) if label in view.strides
            )
            accesses[n] *= min(count, body.terms) if n else len(body.rows)
    elif isinstance(body, Elimination):
        accesses, largest = [n * body.size**2 for n in accesses], 1
    elif isinstance(body, Tally):
        accesses[body.phase == "settle"] = dtype.parts * Tally.words(dtype)
    return _Work(
        kept,
        summed,
        tuple(view.buffer.space for view in views),
        tuple(view.dtype.real.size for view in views),
        tuple(accesses),
        instructions,
        instruction_cycles,
        max(dtype.size // 4, 1),
        max(min(largest, int(2 * gpu.unroll_budget / instructions)), 1),
        not isinstance(body, Special),
    )


@lru_cache(maxsize=4096)
def _divide(work: _Work, gpu: Gpu) -> _Division:
    @cache
    def cycles(division: _Division) -> float:
        price = _price(work, division, prod(_sum_unrolls(work, division, gpu)), gpu)
        crowding = max(price.registers / (gpu.registers / 2), 1) ** 2
        return price.busy + crowding * price.elapsed(gpu.block_threads) / OVERLAPPING_BLOCKS

    # The choices interact weakly, so each is made in turn, and then again.
    orders, sharings, lengths = list(_orders(work)), list(_sharings(work)), _tile_lengths(work)

    def best_layout(tile: tuple[int, ...]) -> _Division:
        order = min((_Division(order, tile, 0, 1) for order in orders), key=cycles).order
        return min((_Division(order, tile, *sharing) for sharing in sharings), key=cycles)

    def best_tile(start: _Division) -> _Division:
        seeds = (start._replace(tile=tile) for tile in _seeds(lengths, work.largest_tile))
        return min(start, *map(lengthened, seeds), key=cycles)

    def lengthened(division: _Division) -> _Division:
        """Keep lengthening the side that helps most, while any does."""
        tiles = _longer(division.tile, lengths, work.largest_tile)
        best = min([division, *(division._replace(tile=tile) for tile in tiles)], key=cycles)
        return best if best is division else lengthened(best)

    first = best_tile(best_layout((1,) * len(lengths)))
    second = min(first, best_layout(first.tile), key=cycles)
    return first if second == first else best_tile(second)


def _orders(work: _Work) -> Iterator[tuple[int, ...]]:
    """Threads can follow the layout of any one view, or move along the longest axis."""
    axes, views = range(len(work.kept)), range(len(work.spaces))

    def following(view: int) -> tuple[int, ...]:
        def distances(axis: int) -> list[float]:
            strides = work.kept[axis].strides
            return [-(abs(strides[n]) or float("inf")) for n in (view, *views)]

        return tuple(sorted(axes, key=distances))

    found = list(map(following, views))
    longest = max(axes, key=lambda axis: work.kept[axis].length, default=None)
    found.append(tuple(sorted(found[0], key=lambda axis: axis == longest)))
    yield from dict.fromkeys(found)


def _tile_lengths(work: _Work) -> list[list[int]]:
    """Those that each side of a tile can have."""

    def lengths(side: _Side) -> list[int]:
        most = min(side.length, LONGEST_TILE_SIDE)
        return [n for n in range(1, most + 1) if side.length % n == 0 or n in (2, 4, 8)]

    # The longest axis of each kind comes first, since each kind reuses different factors.
    ranked = sorted(range(len(work.kept)), key=lambda n: -work.kept[n].length)
    firsts = {tuple(map(bool, work.kept[n].strides)): n for n in reversed(ranked)}.values()
    chosen = sorted(ranked, key=lambda n: n not in firsts)[:TILED_AXES]
    return [lengths(side) if n in chosen else [1] for n, side in enumerate(work.kept)]


def _seeds(lengths: list[list[int]], largest: int) -> Iterator[tuple[int, ...]]:
    """A single result, and each side alone at its longest."""
    ones = (1,) * len(lengths)
    yield ones
    for n, options in enumerate(lengths):
        if 1 < options[-1] <= largest:
            yield (*ones[:n], options[-1], *ones[n + 1 :])


def _longer(
    tile: tuple[int, ...], lengths: list[list[int]], largest: int
) -> Iterator[tuple[int, ...]]:
    """With one side at its next length."""
    for n, options in enumerate(lengths):
        for length in options[options.index(tile[n]) + 1 :][:1]:
            if prod(tile) // tile[n] * length <= largest:
                yield (*tile[:n], length, *tile[n + 1 :])


def _sharings(work: _Work) -> Iterator[tuple[int, int]]:
    yield 0, 1
    if work.summed and work.can_share_sum:
        axes = range(len(work.summed))
        for axis in {axes[-1], max(axes, key=lambda n: work.summed[n].length)}:
            most = min(power_of_two(work.summed[axis].length), WARP)
            yield from {(axis, max(threads, 1)) for threads in (most, most // 4)}


def _sum_unrolls(work: _Work, division: _Division, gpu: Gpu) -> list[int]:
    budget = max(int(gpu.unroll_budget / (prod(division.tile) * work.instructions)), 1)
    budget, unrolls = min(budget, LOADS_IN_FLIGHT), [1] * len(work.summed)
    for n, side in reversed(list(enumerate(work.summed))):
        threads = division.threads if n == division.shared_sum else 1
        length = ceil_div(side.length, threads)
        if length > budget or not side.is_exact or side.length % threads:
            unrolls[n] = min(1 << (min(budget, length).bit_length() - 1), 8)
            break
        unrolls[n], budget = length, budget // length
    return unrolls


def _price(work: _Work, division: _Division, unrolled: int, gpu: Gpu) -> Price:
    order, tile, shared_sum, threads = division
    counts = [ceil_div(side.length, n) for side, n in zip(work.kept, tile, strict=True)]
    tiles, results = prod(counts) * threads, prod(tile)
    depth = prod(
        ceil_div(side.length, threads if n == shared_sum else 1)
        for n, side in enumerate(work.summed)
    )
    # How the threads of a warp lie, from the axis that they move along fastest.
    warp = [(threads, work.summed[shared_sum].strides)] if threads > 1 else []
    room = WARP // threads
    for axis in reversed(order):
        if counts[axis] > 1 and room > 1:
            warp.append((min(counts[axis], room), work.kept[axis].strides))
            room = ceil_div(room, counts[axis])

    moves = passes = held = 0.0
    for view, space in enumerate(work.spaces):
        if space != "private":
            each = prod([n for n, side in zip(tile, work.kept, strict=True) if side.strides[view]])
            count = work.accesses[view] * (each * depth if view else results)
            pattern = tuple([(n, strides[view]) for n, strides in warp])
            cost = _passes(pattern, work.sizes[view], space == "local", view == 0)
            moves += count * (1 if space == "local" else 2)
            passes, held = passes + count * cost, held + each * bool(view)

    shuffles = results * work.registers * (threads.bit_length() - 1)
    arithmetic = results * depth * work.instructions
    ragged = results * any(not side.is_exact for side in work.kept)
    other = (
        moves + 2 * shuffles + ragged + INDEX_INSTRUCTIONS * (len(warp) + 2) + 3 * depth / unrolled
    )
    issue = max((arithmetic + other) / 4, arithmetic * work.instruction_cycles)
    is_distant = any(space in ("argument", "shared") for space in work.spaces[1:])
    waits = ceil_div(depth, unrolled) * (gpu.memory_latency if is_distant else gpu.shared_latency)
    return Price(
        ceil_div(tiles, WARP) * max(issue, passes + shuffles),
        waits + 6 * issue + gpu.shared_latency * threads.bit_length(),
        tiles,
        BASE_REGISTERS
        + int(work.registers * (results * bool(work.summed) + held * min(unrolled, 2))),
    )


@lru_cache(maxsize=1 << 14)
def _passes(
    pattern: tuple[tuple[int, int], ...], size: int, is_shared: bool, writes: bool
) -> float:
    """Cycles for one access by a warp, given how many threads move along each stride."""
    addresses = [0]
    for count, stride in pattern:
        addresses = [address + n * stride for n in range(count) for address in addresses][:WARP]
    if is_shared:
        words = {address // 4 + n for address in addresses for n in range(ceil_div(size, 4))}
        return max(Counter(word % BANKS for word in words).values())
    # Each store goes on to L2, a sector at a time; the rest of a line that is read stays in L1.
    return len({address // (SECTOR if writes else LINE) for address in addresses})
