"""Emits a Nest for the threads of one block, each of which takes some of its tiles."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from math import prod
from operator import and_

from einfuse.codegen.builder.ir import I32, I64, Builder, Index, Value, Variable, integer
from einfuse.codegen.builder.numbers import SCALAR, Number
from einfuse.codegen.elimination import EliminationEmitter
from einfuse.codegen.nest import NestEmitter, Point, Spot, Tile, strips
from einfuse.codegen.scope import Count, Scope
from einfuse.codegen.sparse import SparseEmitter
from einfuse.planning.plan import Axis, Nest
from einfuse.planning.sizes import ceil_div, round_up
from einfuse.planning.target import WARP


def special_register(b: Builder, name: str) -> Value:
    return b.call(f"llvm.nvvm.read.ptx.sreg.{name}", I32).cast("zext", I64)


class Threads(NestEmitter):
    """Where a tile hangs over the edge of a block, it reads its first element again, and writes nothing."""

    def __init__(self, scope: Scope, nest: Nest, threads: int) -> None:
        super().__init__(scope, nest)
        self.threads = threads
        self.sharers = prod(axis.threads for axis in nest.summed)
        self.lane: Index = 0
        """Which of the threads that share a sum this is."""
        self.writes: list[Value] = []
        self.exists: dict[tuple[int, int], Value] = {}
        """By axis and offset, for the spots of a tile that may be past the edge."""
        self.offsets: dict[tuple[int, int, int], Index] = {}

    def own_tiles(self, whole: Tile) -> Iterator[Tile]:
        b, sharers = self.b, self.sharers
        counts = [ceil_div(axis.longest, axis.unroll) for axis in self.nest.kept]
        total = prod(counts) * sharers
        for number in self._numbers(total if sharers == 1 else round_up(total, WARP)):
            # A GPU divides 64-bit integers slowly.
            rest, conditions = number.cast("trunc", I32), []
            if sharers > 1:
                self.lane, rest = (rest % sharers).cast("zext", I64), rest // sharers
                conditions += [number < total] * bool(total % WARP)
            positions: list[Index] = []
            for n, count in reversed(list(enumerate(counts))):
                position = rest % count if n or sharers > 1 else rest
                positions.insert(0, position.cast("zext", I64) if count > 1 else 0)
                rest //= count

            self.exists, self.offsets, addresses, spots = {}, {}, whole.addresses, []
            for n, (axis, count, start) in enumerate(
                zip(self.nest.kept, counts, positions, strict=True)
            ):
                spots.append([Spot(k * count, SCALAR) for k in range(axis.unroll)])
                self._find_edge(n, start, count, spots[-1])
                if (exists := self.exists.pop((n, 0), None)) is not None:
                    conditions.append(exists)
                    start = b.select(exists, start, 0) if sharers > 1 else start
                addresses = self.scope.advance(addresses, axis, start)

            tile = Tile(addresses, tuple(spots))
            if sharers > 1:
                # Every thread of a warp must take part in its shuffles.
                self.writes = [*conditions, b.word(self.lane).equals(0)]
                yield tile
            else:
                with b.when(reduce(and_, conditions) if conditions else True):
                    yield tile

    def _numbers(self, stop: int) -> Iterator[Value]:
        b, thread = self.b, special_register(self.b, "tid.x")
        if stop <= self.threads:
            with b.when(stop == self.threads or thread < stop):
                yield thread
        else:
            with b.loop(thread, stop, self.threads) as number:
                yield b.word(number)

    def _find_edge(self, n: int, start: Index, count: int, spots: Sequence[Spot]) -> None:
        b, (length, options) = self.b, self.scope.count(self.axes[n])
        for spot in spots:
            if spot.offset + count > min(options or [1]):
                exists = self.exists[n, spot.offset] = b.word(start + spot.offset) < length
                for view, is_padded in enumerate(self.nest.padded):
                    if spot.offset and not is_padded and n in self.moving[view]:
                        offset = super().offset(n, spot, view)
                        self.offsets[n, spot.offset, view] = b.select(exists, offset, 0)

    def offset(self, axis: int, spot: Spot, view: int) -> Index:
        known = self.offsets.get((axis, spot.offset, view))
        return super().offset(axis, spot, view) if known is None else known

    def strips(
        self, axis: Axis, carrying: Sequence[Variable]
    ) -> Iterator[tuple[Index, list[Spot]]]:
        count, step = self.scope.count(axis), axis.threads
        if count.options and not any(option % step for option in count.options):
            count = Count(count.value // step, frozenset(n // step for n in count.options))
        elif step > 1:
            count = Count((count.value + (step - 1) - self.lane) // step, None)
        for start, spots in strips(self.b, count, axis, carrying):
            first = start * step + self.lane if step > 1 else start
            yield first, [Spot(spot.offset * step, SCALAR) for spot in spots]

    def sums(self, tile: Tile, points: Sequence[Point]) -> list[Number]:
        totals, distance = super().sums(tile, points), self.sharers
        while distance := distance // 2:
            totals = [
                self.combine(t, Number(t.dtype, tuple(_exchange(p, distance) for p in t.parts)))
                for t in totals
            ]
        return totals

    def within(self, points: Sequence[Point]) -> Iterator[list[Point]]:
        """Yields some of the points at a time, inside a test that they exist and are this thread's."""
        groups: dict[tuple[tuple[int, int], ...], list[Point]] = {}
        for point in points:
            keys = ((n, spot.offset) for n, spot in enumerate(point))
            groups.setdefault(tuple(key for key in keys if key in self.exists), []).append(point)
        for edges, group in groups.items():
            conditions = [*self.writes, *(self.exists[edge] for edge in edges)]
            with self.b.when(reduce(and_, conditions) if conditions else True):
                yield group

    def write(self, tile: Tile, results: dict[Point, Number], is_first: Value | None) -> None:
        for points in self.within(list(results)):
            super().write(tile, {point: results[point] for point in points}, is_first)


class SparseThreads(Threads, SparseEmitter):
    pass


class EliminationThreads(Threads, EliminationEmitter):
    pass


def _exchange(value: Value, distance: int) -> Value:
    """The value in the thread whose number differs from this one's in the bit `distance`."""
    b, whole = value.b, integer(value.type.bits)

    def shuffled(word: Value) -> Value:
        mask, lane, width = (b.constant(I32, n) for n in (-1, distance, WARP - 1))
        return b.call("llvm.nvvm.shfl.sync.bfly.i32", I32, mask, word, lane, width)

    bits = value.cast("bitcast", whole)
    if whole == I64:
        low, high = (
            shuffled(half.cast("trunc", I32)).cast("zext", I64) for half in (bits, bits >> 32)
        )
        return (high << 32 | low).cast("bitcast", value.type)
    return shuffled(bits.cast("zext", I32)).cast("trunc", whole).cast("bitcast", value.type)
