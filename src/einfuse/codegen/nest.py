"""Emits a Nest: loops over register tiles, each of which holds its sums until they are done."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from math import prod
from operator import add, and_, mul
from typing import NamedTuple

from einfuse.codegen.builder import I64, Builder, Index, Value, Variable
from einfuse.codegen.numbers import SCALAR, Address, Number, Width
from einfuse.codegen.scope import Count, Scope, scaled
from einfuse.planning.plan import STREAMED_BYTES, Axis, Nest


class Spot(NamedTuple):
    """One unrolled position along an axis."""

    offset: int
    width: Width


Point = tuple[Spot, ...]


class Tile(NamedTuple):
    """Some unrolled positions along each of a nest's first axes, and where they start."""

    addresses: Sequence[Address]
    spots: tuple[Sequence[Spot], ...]


def emit_nest(scope: Scope, nest: Nest) -> None:
    if not nest.bypasses_caches:
        _NestEmitter(scope, nest).emit()
        return
    b = scope.frame.b
    bits = scope.address(nest.views[0]).pointer.cast("ptrtoint", I64)
    for axis in nest.kept:
        bits |= 0 if axis.lanes else scope.frame.size(axis.strides[0])
    aligned = (bits & (STREAMED_BYTES - 1)).equals(0)
    with b.when(aligned):
        _NestEmitter(scope, nest).emit()
    with b.when(~aligned):
        _NestEmitter(scope, replace(nest, bypasses_caches=False)).emit()


class _NestEmitter:
    def __init__(self, scope: Scope, nest: Nest) -> None:
        self.scope, self.nest = scope, nest
        self.b, self.target = scope.frame.b, scope.frame.plan.target
        self.axes = nest.kept + nest.summed
        self.vector = next((n for n, axis in enumerate(self.axes) if axis.lanes), None)
        self.lanes = 1 if self.vector is None else self.axes[self.vector].lanes
        self.along_sum = self.vector is not None and self.vector >= len(nest.kept)
        self.moving = [
            [n for n, axis in enumerate(self.axes) if axis.strides[view] != 0]
            for view in range(len(nest.views))
        ]
        self.loaded: dict[tuple[object, ...], Number] = {}

    def emit(self) -> None:
        nest, blocks = self.nest, self.scope.blocks
        starts = [
            self.b.word(blocks[label].start).equals(blocks[label].first) for label in nest.continues
        ]
        is_first = reduce(and_, starts) if starts else None
        whole = Tile([self.scope.address(view) for view in nest.views], ())
        for tile in self.tiles(whole, nest.kept):
            for emit_extra in self.scope.on_tile if nest.prefetches else ():
                emit_extra()
            points = self.points(tile)
            if nest.summed:
                results = self.sums(tile, points)
            else:
                self.loaded = {}
                results = [self.product(self.factors(tile, point)) for point in points]
            self.write(tile, dict(zip(points, results, strict=True)), is_first)

    def tiles(
        self, outer: Tile, axes: Sequence[Axis], carrying: Sequence[Variable] = ()
    ) -> Iterator[Tile]:
        """Emit the loops over these axes, yielding inside each variant of their body."""
        if not axes:
            yield outer
            return
        for start, spots in _strips(self.b, self.scope.count(axes[0]), axes[0], carrying):
            addresses = self.scope.advance(outer.addresses, axes[0], start)
            yield from self.tiles(Tile(addresses, (*outer.spots, spots)), axes[1:], carrying)

    def points(self, tile: Tile) -> list[Point]:
        """The tile's results, in an order that loads the most varied factor only once."""
        kept = range(len(self.nest.kept))
        moving = [[n for n in axes if n in kept] for axes in self.moving[1:]] or [[]]
        passing = max(moving, key=lambda axes: prod([len(tile.spots[n]) for n in axes]))
        shared = [n for n in passing if all(n in axes for axes in moving)]
        order = [*shared, *passing, *kept]
        return sorted(product(*tile.spots), key=lambda point: [point[n].offset for n in order])

    def sums(self, tile: Tile, points: Sequence[Point]) -> list[Number]:
        dtype = self.nest.dtype
        # Along a sum, each unrolled vector has a total of its own.
        copies = self.nest.summed[-1].unroll if self.along_sum else 1
        zero = Number.zero(self.b, dtype, self.lanes)
        totals = [[_Total(zero) for _ in range(copies)] for _ in points]
        carrying = [part for row in totals for total in row for part in total.parts]
        for inner in self.tiles(tile, self.nest.summed, carrying):
            for term in product(*inner.spots[len(tile.spots) :]):
                self.loaded = {}
                last = term[-1]
                partial = self.along_sum and last.width.used != self.lanes
                mask = self.b.first_lanes(last.width.used, self.lanes) if partial else None
                for point, row in zip(points, totals, strict=True):
                    total = row[last.offset // self.lanes % copies]
                    *factors, final = self.factors(inner, point + term)
                    old = total.get()
                    new = old.plus_product(self.product(factors), final) if factors else old + final
                    total.set(new if mask is None else new.where(mask, old))
        sums = [reduce(add, [total.get() for total in row]) for row in totals]
        return [total.sum_lanes() for total in sums] if self.along_sum else sums

    def product(self, factors: Sequence[Number]) -> Number:
        return reduce(mul, factors) if factors else Number.zero(self.b, self.nest.dtype, self.lanes)

    def factors(self, tile: Tile, point: Point) -> list[Number]:
        numbers = []
        for view in range(1, len(self.nest.views)):
            key = (view, *[point[n].offset for n in self.moving[view]])
            if key not in self.loaded:
                address, width = self.locate(tile, point, view)
                number = address.load(width).cast(self.nest.dtype, self.target)
                self.loaded[key] = number.splat(self.lanes)
            numbers.append(self.loaded[key])
        return numbers

    def locate(self, tile: Tile, point: Point, view: int) -> tuple[Address, Width]:
        address, constant = tile.addresses[view], 0
        for n in self.moving[view]:
            offset = scaled(point[n].offset, self.scope.frame.size(self.axes[n].strides[view]))
            if isinstance(offset, int):
                constant += offset
            else:
                address = address.plus(offset)
        if self.vector is None or self.vector not in self.moving[view]:
            return address.plus(constant), SCALAR
        whole = Width(self.lanes, self.lanes)
        return address.plus(constant), whole if self.nest.padded[view] else point[self.vector].width

    def write(self, tile: Tile, results: dict[Point, Number], is_first: Value | None) -> None:
        dtype = self.nest.views[0].dtype
        in_order = sorted(results, key=lambda point: [spot.offset for spot in point])
        places = [self.locate(tile, point, 0) for point in in_order]
        totals = [_Total(results[point].cast(dtype, self.target)) for point in in_order]
        if is_first is not None:
            with self.b.when(~is_first, [part for total in totals for part in total.parts]):
                for total, (address, width) in zip(totals, places, strict=True):
                    total.set(total.get() + address.load(width))
        for total, (address, width) in zip(totals, places, strict=True):
            address.store(total.get(), width, bypass=self.nest.bypasses_caches)


class _Total:
    """A Number that loops and branches can change."""

    def __init__(self, initial: Number) -> None:
        self.dtype, self.parts = initial.dtype, [Variable(part) for part in initial.parts]

    def get(self) -> Number:
        return Number(self.dtype, tuple([part.value for part in self.parts]))

    def set(self, number: Number) -> None:
        for variable, part in zip(self.parts, number.parts, strict=True):
            variable.value = part


def _strips(
    b: Builder, count: Count, axis: Axis, carrying: Sequence[Variable]
) -> Iterator[tuple[Index, list[Spot]]]:
    """Cover an axis with whole tiles, then with whatever smaller ones its remainder can need."""
    lanes = max(axis.lanes, 1)
    step, (length, options) = axis.unroll * lanes, count

    def spots(span: int) -> list[Spot]:
        return [Spot(at, Width(lanes, min(lanes, span - at))) for at in range(0, span, lanes)]

    done = length // step * step
    if options is None or max(options) >= step:
        with b.loop(0, done, step, carrying) as start:
            yield start, spots(step)
    if options is not None:
        remainders = {option % step for option in options}
        for remainder in sorted(remainders - {0}):
            certain = len(remainders) == 1
            with b.when(certain or b.word(length - done).equals(remainder), carrying):
                yield done, spots(remainder)
    elif lanes > 1:
        with b.loop(done, length, lanes, carrying) as start:
            yield start, [Spot(0, Width(lanes, b.minimum(length - start, lanes)))]
    else:
        for span in (2, 1) if step > 4 else (1,) * (step > 1):
            begin, done = done, done + (length - done) // span * span
            with b.loop(begin, done, span, carrying) as start:
                yield start, spots(span)
