"""Emits a Nest: loops over register tiles, each of which holds its sums until they are done."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from math import inf, prod
from operator import and_, mul
from typing import Any, NamedTuple

from einfuse.codegen.builder.ir import I64, Builder, Index, Value, Variable
from einfuse.codegen.builder.numbers import SCALAR, Address, Number, Width
from einfuse.codegen.scope import Count, Scope, scaled
from einfuse.dtypes import SIGNED, DType
from einfuse.planning.bodies import Constant, Expression
from einfuse.planning.plan import STREAMED_BYTES, Axis, Nest
from einfuse.program.pointwise import PRIMITIVES


class Spot(NamedTuple):
    """One unrolled position along an axis."""

    offset: int
    width: Width


type Point = tuple[Spot, ...]


class Tile(NamedTuple):
    """Some unrolled positions along each of a nest's first axes, and where they start."""

    addresses: Sequence[Address]
    spots: tuple[Sequence[Spot], ...]


class NestEmitter:
    """For a product or an expression. Other bodies have subclasses that emit a tile their own way."""

    body: Any

    def __init__(self, scope: Scope, nest: Nest) -> None:
        self.scope, self.nest, self.body = scope, nest, nest.body
        self.extras = scope.on_tile.get(nest, [])
        self.combine = PRIMITIVES[nest.reduction].compute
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
        if not self.nest.bypasses_caches:
            self._emit_tiles()
            return
        bits = self.scope.address(self.nest.views[0]).pointer.cast("ptrtoint", I64)
        for axis in self.nest.kept:
            bits |= 0 if axis.lanes else self.scope.frame.size(axis.strides[0])
        aligned = (bits & (STREAMED_BYTES - 1)).equals(0)
        with self.b.when(aligned):
            self._emit_tiles()
        with self.b.when(~aligned):
            self.nest = replace(self.nest, bypasses_caches=False)
            self._emit_tiles()

    def _emit_tiles(self) -> None:
        nest, blocks = self.nest, self.scope.blocks
        starts = [
            self.b.word(blocks[label].start).equals(blocks[label].first) for label in nest.continues
        ]
        is_first = reduce(and_, starts) if starts and not nest.adds else None
        for tile in self.own_tiles(Tile([self.scope.address(view) for view in nest.views], ())):
            for emit_extra in self.extras:
                emit_extra()
            self.emit_tile(tile, self.points(tile), is_first)

    def own_tiles(self, whole: Tile) -> Iterator[Tile]:
        """Emit the loops over the tiles of the result that this thread makes."""
        return self.tiles(whole, self.nest.kept)

    def emit_tile(self, tile: Tile, points: Sequence[Point], is_first: Value | None) -> None:
        self.loaded = {}
        results = (
            self.sums(tile, points) if self.nest.summed else [self.term(tile, p) for p in points]
        )
        self.write(tile, dict(zip(points, results, strict=True)), is_first)

    def tiles(
        self, outer: Tile, axes: Sequence[Axis], carrying: Sequence[Variable] = ()
    ) -> Iterator[Tile]:
        """Emit the loops over these axes, yielding inside each variant of their body."""
        if not axes:
            yield outer
            return
        for start, spots in self.strips(axes[0], carrying):
            addresses = self.scope.advance(outer.addresses, axes[0], start)
            yield from self.tiles(Tile(addresses, (*outer.spots, spots)), axes[1:], carrying)

    def strips(
        self, axis: Axis, carrying: Sequence[Variable]
    ) -> Iterator[tuple[Index, list[Spot]]]:
        return strips(self.b, self.scope.count(axis), axis, carrying)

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
        zero = Number.constant(self.b, dtype, _identity(self.nest.reduction, dtype), self.lanes)
        totals = [[Total(zero) for _ in range(copies)] for _ in points]
        carrying = [part for row in totals for total in row for part in total.parts]
        for inner in self.tiles(tile, self.nest.summed, carrying):
            # A remainder all goes to the first, so that it does not matter how it was cut up.
            strip = inner.spots[-1]
            is_whole = len(strip) == copies and strip[-1].width.used == self.lanes
            for term in product(*inner.spots[len(tile.spots) :]):
                self.loaded = {}
                last = term[-1]
                partial = self.along_sum and last.width.used != self.lanes
                mask = self.b.first_lanes(last.width.used, self.lanes) if partial else None
                for point, row in zip(points, totals, strict=True):
                    total = row[last.offset // self.lanes % copies if is_whole else 0]
                    old = total.get()
                    new = self.accumulate(old, inner, point + term)
                    total.set(new if mask is None else new.where(mask, old))
        sums = [reduce(self.combine, [total.get() for total in row]) for row in totals]
        return [total.across_lanes(self.combine) for total in sums] if self.along_sum else sums

    def accumulate(self, total: Number, tile: Tile, point: Point) -> Number:
        if self.body is None and len(self.nest.views) > 2:
            *factors, final = (
                self.read(tile, point, view) for view in range(1, len(self.nest.views))
            )
            return total.plus_product(reduce(mul, factors), final)
        combined: Number = self.combine(total, self.term(tile, point))
        return combined

    def term(self, tile: Tile, point: Point) -> Number:
        if self.body is None:
            return reduce(
                mul, [self.read(tile, point, view) for view in range(1, len(self.nest.views))]
            )
        return self.evaluate(self.body, self.nest.dtype, tile, point)

    def evaluate(self, expression: Expression, dtype: DType, tile: Tile, point: Point) -> Number:
        if isinstance(expression, int):
            return self.read(tile, point, expression + 1, dtype=dtype)
        if isinstance(expression, Constant):
            own = expression.dtype.arithmetic
            number = Number.constant(self.b, own, expression.value, self.lanes)
            if expression.count != 1:
                count = Number(SIGNED[8], (self.b.word(self.scope.frame.size(expression.count)),))
                number *= count.cast(own).splat(self.lanes)
        else:
            operands = zip(expression.operands, expression.types, strict=True)
            numbers = [
                self.evaluate(operand, type.arithmetic, tile, point) for operand, type in operands
            ]
            number = PRIMITIVES[expression.operation].compute(*numbers, *expression.parameters)
        return number.cast(dtype)

    def key(self, point: Point, view: int) -> tuple[int, ...]:
        """Equal for the points of a tile at which a view has the same element."""
        return (view, *[point[n].offset for n in self.moving[view] if n < len(point)])

    def read(
        self, tile: Tile, point: Point, view: int, offset: Index = 0, dtype: DType | None = None
    ) -> Number:
        dtype = dtype or self.nest.dtype
        key = (self.key(point, view), offset if isinstance(offset, int) else offset.name, dtype)
        if key not in self.loaded:
            address, width = self.locate(tile, point, view)
            self.loaded[key] = address.plus(offset).load(width).cast(dtype).splat(self.lanes)
        return self.loaded[key]

    def locate(self, tile: Tile, point: Point, view: int) -> tuple[Address, Width]:
        address, constant = tile.addresses[view], 0
        for n in self.moving[view]:
            offset = self.offset(n, point[n], view)
            if isinstance(offset, int):
                constant += offset
            else:
                address = address.plus(offset)
        if self.vector is None or self.vector not in self.moving[view]:
            return address.plus(constant), SCALAR
        whole = Width(self.lanes, self.lanes)
        return address.plus(constant), whole if self.nest.padded[view] else point[self.vector].width

    def offset(self, axis: int, spot: Spot, view: int) -> Index:
        return scaled(spot.offset, self.scope.frame.size(self.axes[axis].strides[view]))

    def write(self, tile: Tile, results: dict[Point, Number], is_first: Value | None) -> None:
        dtype = self.nest.views[0].dtype
        in_order = sorted(results, key=lambda point: [spot.offset for spot in point])
        places = [self.locate(tile, point, 0) for point in in_order]
        totals = [Total(results[point].cast(dtype)) for point in in_order]
        if is_first is not None or self.nest.adds:
            with self.b.when(
                is_first is None or ~is_first, [part for t in totals for part in t.parts]
            ):
                for total, (address, width) in zip(totals, places, strict=True):
                    total.set(self.combine(total.get(), address.load(width)))
        for total, (address, width) in zip(totals, places, strict=True):
            address.store(total.get(), width, bypass=self.nest.bypasses_caches)


def _identity(reduction: str, dtype: DType) -> float:
    """What a reduction starts from."""
    if reduction in ("add", "multiply"):
        return int(reduction == "multiply")
    bounds = {"float": (-inf, inf), "bool": (0, 1)}.get(dtype.kind) or dtype.bounds
    return bounds[reduction == "minimum"]


class Total:
    """A Number that loops and branches can change."""

    def __init__(self, initial: Number) -> None:
        self.dtype, self.parts = initial.dtype, [Variable(part) for part in initial.parts]

    def get(self) -> Number:
        return Number(self.dtype, tuple([part.value for part in self.parts]))

    def set(self, number: Number) -> None:
        for variable, part in zip(self.parts, number.parts, strict=True):
            variable.value = part


def strips(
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
