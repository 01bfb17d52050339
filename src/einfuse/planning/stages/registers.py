"""Chooses the register tile of a nest: how far to unroll each of its axes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import product
from math import prod
from operator import mul
from typing import NamedTuple

from einfuse.dtypes import DType
from einfuse.planning.sizes import round_up
from einfuse.planning.target import Target

TILED_AXES = 3
"""Each tiled axis can double the code, which needs a variant for its remainder."""
TILE_START_CYCLES = 3
LOAD_DRAG = 1 / 12
"""Cycles that a load costs even when there is a slot free for it."""
ROW_DRAG = 0.1
"""How much each further row that is streamed at once slows the others."""
PLAIN_TILE = 8
"""Results in one tile of a nest with no sum, which needs no accumulators."""


class Side(NamedTuple):
    """An axis that a tile could extend along."""

    count: int  # type: ignore[assignment]
    """Its length, in vectors if they lie along it."""
    moves: tuple[bool, ...]
    """For each factor, whether it changes along the axis."""
    per_line: int
    """How many steps along it read from one cache line, so that fewer cost as much."""
    scatters: bool
    """Whether each step along it starts another run of distant memory."""


class Sum(NamedTuple):
    """What a tile does for each of its results."""

    depth: int
    """Terms, or vectors of terms."""
    streams: int
    """Runs of distant memory that it reads."""
    is_vector: bool
    """Whether the vectors lie along it, so that one result can have several totals in flight."""
    weights: tuple[float, ...]
    """For each factor, the load slots that reading it once takes up."""
    cycles: float
    """For one term."""


def choose_tile(sides: Sequence[Side], total: Sum, dtype: DType, target: Target) -> list[int]:
    """The unrolling of each side."""
    ranked = sorted(range(len(sides)), key=lambda n: (-min(sides[n].count, 24), -n))
    # The longest side of each kind comes first, since each kind reuses different factors.
    firsts = {sides[n].moves: n for n in reversed(ranked)}.values()
    ranked.sort(key=lambda n: (n not in firsts, all(sides[n].moves) and n != len(sides) - 1))
    chosen = ranked[:TILED_AXES]
    tile = _search(
        tuple(sides[n] for n in chosen), total._replace(depth=min(total.depth, 256)), dtype, target
    )
    unrolls = dict(zip(chosen, tile, strict=True))
    return [unrolls.get(n, 1) for n in range(len(sides))]


@lru_cache(maxsize=1024)
def _search(sides: tuple[Side, ...], total: Sum, dtype: DType, target: Target) -> tuple[int, ...]:
    if not sides:
        return ()
    depth, streams, along_sum, weights, multiply = total
    registers = target.registers // dtype.parts
    factors = range(len(sides[0].moves))
    moving = [[n for n, side in enumerate(sides) if side.moves[factor]] for factor in factors]
    private = [[n for n in axes if not all(sides[n].moves)] for axes in moving]

    @cache
    def tile_cycles(tile: tuple[int, ...]) -> float:
        results = prod(tile)
        reads = [prod([round_up(tile[n], sides[n].per_line) for n in axes]) for axes in moving]
        loads = dtype.parts * sum(map(mul, reads, weights))
        term = max(results * multiply, loads / 2) + loads * LOAD_DRAG
        if depth > 8 and not along_sum:
            # With no spare sums in flight, any stall idles the multipliers.
            term = max(term, 1.25 * target.add_latency * dtype.parts)
        rows = prod([u for u, side in zip(tile, sides, strict=True) if side.scatters])
        excess = max(rows * streams / max(target.prefetch_streams, streams) - 1, 0)
        crowding = 1 + excess / 2 + (rows - 1) * ROW_DRAG * (streams > 0)
        return (depth * (term + 0.25) + results * dtype.parts) * crowding + TILE_START_CYCLES

    def cycles(tile: tuple[int, ...]) -> float:
        variants = [
            [(side.count // u, u), *([(1, side.count % u)] if side.count % u else [])]
            for side, u in zip(sides, tile, strict=True)
        ]
        cost = 0.0
        for variant in product(*variants):
            counts, shape = zip(*variant, strict=True)
            cost += prod(counts) * tile_cycles(shape)
        # Between tiles that are as fast, the one with less code compiles sooner.
        return cost * (1 + 0.01 * prod(map(len, variants)) + 0.0005 * prod(tile))

    def fits(tile: tuple[int, ...]) -> bool:
        # All factors but one are held in registers, while that one's values pass through.
        held = sorted(prod([tile[n] for n in axes]) for axes in private)
        return prod(tile) + sum(held[:-1]) + 1 <= registers

    largest = registers - 1 if depth > 1 else PLAIN_TILE // dtype.parts
    # A long body has enough in flight by itself, and would take long to compile many times over.
    largest = max(min(largest, int(target.unroll_budget / 4 / multiply)), 1)
    tiles = filter(fits, _tiles([side.count for side in sides], largest))
    return min(tiles, key=cycles, default=(1,) * len(sides))


def _tiles(counts: Sequence[int], largest: int) -> Iterator[tuple[int, ...]]:
    if not counts:
        yield ()
        return
    for first in range(1, min(counts[0], largest) + 1):
        for rest in _tiles(counts[1:], largest // first):
            yield (first, *rest)
