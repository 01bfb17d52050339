"""Emits the inversion of matrices, one in each lane, by Gauss-Jordan elimination.

Each lane chooses its own pivots, by selects. A pivot is judged against the largest element of its
row, so scaling a row or a column badly costs no accuracy.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from einfuse.codegen.builder import Index, Value, Variable
from einfuse.codegen.nest import NestEmitter, Point, Tile, Total
from einfuse.codegen.numbers import Number
from einfuse.codegen.scope import scaled
from einfuse.planning.bodies import Elimination

LARGEST_IN_REGISTERS = 4


class EliminationEmitter(NestEmitter):
    body: Elimination

    def emit_tile(self, tile: Tile, points: Sequence[Point], is_first: Value | None) -> None:
        for point in points:
            _Inversion(self, tile, point).emit()


class _Inversion:
    """Turns the table `[matrix | identity | row scales]` into `[... | inverse | determinant]`.

    A small one is unrolled, with the table held in values until the end.
    """

    def __init__(self, emitter: EliminationEmitter, tile: Tile, point: Point) -> None:
        self.emitter, self.b, self.dtype = emitter, emitter.b, emitter.nest.dtype
        self.size = emitter.body.size
        self.places = [emitter.locate(tile, point, view) for view in (0, 1)]
        self.held: dict[tuple[Index, Index], Number] | None = (
            {} if self.size <= LARGEST_IN_REGISTERS else None
        )

    def each(self, start: Index, stop: Index, carrying: Sequence[Variable] = ()) -> Iterator[Index]:
        if self.held is not None and isinstance(start, int) and isinstance(stop, int):
            yield from range(start, stop)
            return
        with self.b.loop(start, stop, carrying=carrying) as index:
            yield index

    def _offset(self, view: int, row: Index, column: Index) -> Index:
        strides, size = self.emitter.nest.views[view].strides, self.emitter.scope.frame.size
        labels = self.emitter.body.matrix if view else self.emitter.body.table
        down, across = (0 if label is None else size(strides.get(label, 0)) for label in labels)
        return scaled(row, down) + scaled(column, across)

    def load(self, view: int, row: Index, column: Index) -> Number:
        address, width = self.places[view]
        number = address.plus(self._offset(view, row, column)).load(width)
        return number.cast(self.dtype, self.emitter.target).splat(self.emitter.lanes)

    def store(self, row: Index, column: Index, number: Number) -> None:
        address, width = self.places[0]
        address.plus(self._offset(0, row, column)).store(number, width)

    def __getitem__(self, at: tuple[Index, Index]) -> Number:
        return self.load(0, *at) if self.held is None else self.held[at]

    def __setitem__(self, at: tuple[Index, Index], number: Number) -> None:
        if self.held is None:
            self.store(*at, number)
        else:
            self.held[at] = number

    def constant(self, value: int) -> Number:
        return Number.constant(self.b, self.dtype, value, self.emitter.lanes)

    def emit(self) -> None:
        n, zero, one = self.size, self.constant(0), self.constant(1)
        for row in self.each(0, n):
            largest = Variable(zero.parts[0])
            for column in self.each(0, n, [largest]):
                self[row, column], self[row, n + column] = (
                    (element := self.load(1, row, column)),
                    zero,
                )
                largest.value = self.b.select(
                    _size(element) > largest.value, _size(element), largest.value
                )
            self[row, n + row] = one
            self[row, 2 * n] = Number(self.dtype, (largest.value, *zero.parts[1:]))

        determinant = Total(one)
        for k in self.each(0, n, determinant.parts):
            self.choose_pivot(k, determinant)
            pivot = self[k, k]
            # Once a pivot is zero the later ones are NaN, but the determinant is known.
            so_far = determinant.get()
            determinant.set((so_far * pivot).where(so_far.truth(), zero))
            reciprocal = one / pivot
            for column in self.each(k + 1, 2 * n):
                self[k, column] = self[k, column] * reciprocal
            for rows in (self.each(0, k), self.each(k + 1, n)):
                for row in rows:
                    factor = -self[row, k]
                    for column in self.each(k + 1, 2 * n):
                        self[row, column] = self[row, column].plus_product(factor, self[k, column])
        self.store(0, 2 * n, determinant.get())
        for (row, column), number in (self.held or {}).items():
            if isinstance(column, int) and n <= column < 2 * n:
                self.store(row, column, number)

    def choose_pivot(self, k: Index, determinant: Total) -> None:
        """Swap each later row into place if it has the better pivot so far."""
        n = self.size

        def merit(row: Index) -> Value:
            size = _size(self[row, k])
            return self.b.select(size.equals(0), size, size / self[row, 2 * n].parts[0])

        best = Variable(merit(k))
        for row in self.each(k + 1, n, [best, *determinant.parts]):
            candidate = merit(row)
            swaps = candidate > best.value
            best.value = self.b.select(swaps, candidate, best.value)
            determinant.set((-determinant.get()).where(swaps, determinant.get()))
            for column in self.each(k, 2 * n + 1):
                upper, lower = self[k, column], self[row, column]
                self[k, column], self[row, column] = (
                    lower.where(swaps, upper),
                    upper.where(swaps, lower),
                )


def _size(number: Number) -> Value:
    return (
        abs(number.parts[0]) + abs(number.parts[1])
        if number.dtype.parts == 2
        else abs(number.parts[0])
    )
