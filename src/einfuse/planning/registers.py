"""Chooses the register tile of a nest: how far to unroll each of its axes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

from einfuse.dtypes import DType
from einfuse.planning.costs import multiply_cycles
from einfuse.planning.target import Target

TILED_AXES = 3
"""Each tiled axis can double the code, which needs a variant for its remainder."""
TILE_START_CYCLES = 3
PLAIN_TILE = 8
"""Results in one tile of a nest with no sum, which needs no accumulators."""


class Side(NamedTuple):
    """An axis that a tile could extend along."""

    count: int  # type: ignore[assignment]
    """Its length, in vectors if they lie along it."""
    moves: tuple[bool, ...]
    """For each factor, whether it changes along the axis."""
    scatters: bool
    """Whether each step along it starts another run of distant memory."""


def choose_tile(
    sides: Sequence[Side], depth: int, streams: int, dtype: DType, target: Target
) -> list[int]:
    """The unrolling of each side, for a sum of `depth` terms that reads `streams` runs a result."""
    ranked = sorted(range(len(sides)), key=lambda n: (-min(sides[n].count, 24), -n))
    # The longest side of each kind comes first, since each kind reuses different factors.
    firsts = {sides[n].moves: n for n in reversed(ranked)}.values()
    ranked.sort(key=lambda n: (n not in firsts, all(sides[n].moves) and n != len(sides) - 1))
    chosen = ranked[:TILED_AXES]
    tile = _search(tuple(sides[n] for n in chosen), min(depth, 256), streams, dtype, target)
    unrolls = dict(zip(chosen, tile, strict=True))
    return [unrolls.get(n, 1) for n in range(len(sides))]


@lru_cache(maxsize=1024)
def _search(
    sides: tuple[Side, ...], depth: int, streams: int, dtype: DType, target: Target
) -> tuple[int, ...]:
    if not sides:
        return ()
    registers = target.registers // dtype.parts
    factors = range(len(sides[0].moves))
    moving = [[n for n, side in enumerate(sides) if side.moves[factor]] for factor in factors]
    private = [[n for n in axes if not all(sides[n].moves)] for axes in moving]
    multiply = multiply_cycles(dtype, len(factors))

    @lru_cache(maxsize=None)
    def tile_cycles(tile: tuple[int, ...]) -> float:
        results = prod(tile)
        loads = dtype.parts * sum([prod([tile[n] for n in axes]) for axes in moving])
        term = max(results * multiply, loads / 2) + loads / 16
        if depth > 8:
            # With no spare sums in flight, any stall idles the multipliers.
            term = max(term, 1.25 * target.add_latency * dtype.parts)
        runs = streams * prod([u for u, side in zip(tile, sides, strict=True) if side.scatters])
        crowding = 1 + max(runs / max(target.prefetch_streams, streams) - 1, 0) / 2
        return (depth * (term + 0.25) + results * dtype.parts) * crowding + TILE_START_CYCLES

    def cycles(tile: tuple[int, ...]) -> float:
        variants = [
            [(side.count // u, u), *([(1, side.count % u)] if side.count % u else [])]
            for side, u in zip(sides, tile, strict=True)
        ]
        total = 0.0
        for variant in product(*variants):
            counts, shape = zip(*variant, strict=True)
            total += prod(counts) * tile_cycles(shape)
        # Between tiles that are as fast, the one with less code compiles sooner.
        return total * (1 + 0.01 * prod(map(len, variants)) + 0.0005 * prod(tile))

    def fits(tile: tuple[int, ...]) -> bool:
        # All factors but one are held in registers, while that one's values pass through.
        held = sorted(prod([tile[n] for n in axes]) for axes in private)
        return prod(tile) + sum(held[:-1]) + 1 <= registers

    largest = registers - 1 if depth > 1 else PLAIN_TILE // dtype.parts
    return min(filter(fits, _tiles([side.count for side in sides], largest)), key=cycles)


def _tiles(counts: Sequence[int], largest: int) -> Iterator[tuple[int, ...]]:
    if not counts:
        yield ()
        return
    for first in range(1, min(counts[0], largest) + 1):
        for rest in _tiles(counts[1:], largest // first):
            yield (first, *rest)
