"""Emits determinants, inverses and adjugates, one matrix in each lane, by Gaussian elimination.

Each lane chooses its own pivots, by selects. Rows and columns are first scaled to about 1 by powers
of two, whose exponents are kept apart. So a badly scaled matrix costs no accuracy, and nothing
overflows on the way to a finite result.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from einfuse.codegen.builder.exponents import exponent_of, factors_for, larger
from einfuse.codegen.builder.ir import Index, Value, Variable
from einfuse.codegen.builder.numbers import Number
from einfuse.codegen.nest import NestEmitter, Point, Tile, Total
from einfuse.codegen.scope import scaled
from einfuse.planning.bodies import Elimination

LARGEST_IN_REGISTERS = 4
_BELOW_ANY_EXPONENT = -4096


class EliminationEmitter(NestEmitter):
    body: Elimination

    def emit_tile(self, tile: Tile, points: Sequence[Point], is_first: Value | None) -> None:
        for point in points:
            _Solver(self, tile, point).emit()


class _Table:
    """The result of an Invert, as it is worked on. A small one is unrolled, and held in values."""

    def __init__(self, emitter: EliminationEmitter, tile: Tile, point: Point) -> None:
        self.emitter, self.b, self.dtype = emitter, emitter.b, emitter.nest.dtype
        self.places = [emitter.locate(tile, point, view) for view in (0, 1)]
        self.held: dict[tuple[Index, Index], Number] | None = (
            {} if emitter.body.size <= LARGEST_IN_REGISTERS else None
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
        return number.cast(self.dtype).splat(self.emitter.lanes)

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


class _Solver(_Table):
    """Starts from `[matrix | identity | row exponents | column exponents]`."""

    def __init__(self, emitter: EliminationEmitter, tile: Tile, point: Point) -> None:
        super().__init__(emitter, tile, point)
        self.n, self.gives = emitter.body.size, emitter.body.gives
        self.width = self.n if self.gives == "determinant" else 2 * self.n
        self.rows, self.columns = self.width, self.width + 1
        """The columns that hold the exponents."""
        self.zero, self.one = self.constant(0), self.constant(1)

    def emit(self) -> None:
        exponent, sign = self.equilibrate(), Total(self.one)
        for k in self.each(0, self.n, sign.parts):
            self.choose_pivot(k, sign)
            self.eliminate_below(k)
        if self.gives == "adjugate":
            self.unscale(*self.find_adjugate(sign.get(), exponent))
            return
        determinant = self.multiply_pivots(sign.get(), exponent)
        if self.gives == "inverse":
            for k in self.from_the_last():
                self.subtract_later_rows(k)
                self.multiply_row(k, self.one / self[k, k])
            self.unscale(None, self.zero.parts[0])
        self.store(0, self.columns, determinant)

    def equilibrate(self) -> Value:
        """Fill the table. Gives the sum of the exponents that were taken out."""
        n, total = self.n, Variable(self.zero.parts[0])
        for row in self.each(0, n, [total]):
            largest = Variable(self.zero.parts[0])
            for column in self.each(0, n, [largest]):
                self[row, column] = element = self.load(1, row, column)
                largest.value = larger(_size(element), largest.value)
            total.value += self.note_exponent(row, self.rows, exponent_of(largest.value))
            if self.width > n:
                for column in self.each(n, self.width):
                    self[row, column] = self.zero
                self[row, n + row] = self.one
        for column in self.each(0, n, [total]):
            # From exponents alone, since an element might vanish once its row is scaled.
            largest = Variable(self.constant(_BELOW_ANY_EXPONENT).parts[0])
            for row in self.each(0, n, [largest]):
                size = _size(self[row, column])
                own = larger(exponent_of(size) - self[row, self.rows].parts[0], largest.value)
                largest.value = self.b.select(size.equals(0), largest.value, own)
            total.value += self.note_exponent(column, self.columns, largest.value)
            for row in self.each(0, n):
                self[row, column] = _shifted(self[row, column], -self.taken_out(row, column))
        return total.value

    def note_exponent(self, number: Index, side: int, exponent: Value) -> Value:
        self[number, side] = Number(self.dtype, (exponent, *self.zero.parts[1:]))
        return exponent

    def taken_out(self, row: Index, column: Index) -> Value:
        return self[row, self.rows].parts[0] + self[column, self.columns].parts[0]

    def choose_pivot(self, k: Index, sign: Total) -> None:
        """Swap each later row into place if it has the better pivot so far."""
        for row in self.each(k + 1, self.n, sign.parts):
            swaps = _size(self[row, k]) > _size(self[k, k])
            sign.set((-sign.get()).where(swaps, sign.get()))
            for column in self.each(k, self.width):
                upper, lower = self[k, column], self[row, column]
                self[k, column] = lower.where(swaps, upper)
                self[row, column] = upper.where(swaps, lower)

    def eliminate_below(self, k: Index) -> None:
        # Below a pivot of zero there are only zeros.
        pivot = self[k, k].where(self[k, k].truth(), self.one)
        for row in self.each(k + 1, self.n):
            # A true division, so that two equal rows cancel exactly.
            self.subtract_row(row, self[row, k] / pivot, k, k + 1)

    def subtract_row(self, row: Index, factor: Number, other: Index, first_column: Index) -> None:
        factor = -factor
        for column in self.each(first_column, self.width):
            self[row, column] = self[row, column].plus_product(factor, self[other, column])

    def multiply_pivots(self, sign: Number, taken_out: Value) -> Number:
        product, exponent = Total(sign), Variable(taken_out)
        for k in self.each(0, self.n, [exponent, *product.parts]):
            whole = product.get() * self[k, k]
            exponent.value += (shift := exponent_of(_size(whole)))
            product.set(_shifted(whole, -shift))
        return _shifted(product.get(), exponent.value)

    def from_the_last(self, carrying: Sequence[Variable] = ()) -> Iterator[Index]:
        return (self.n - 1 - turn for turn in self.each(0, self.n, carrying))

    def subtract_later_rows(self, k: Index) -> None:
        for row in self.each(k + 1, self.n):
            self.subtract_row(k, self[k, row], row, self.n)

    def multiply_row(self, row: Index, factor: Number) -> None:
        for column in self.each(self.n, self.width):
            self[row, column] = self[row, column] * factor

    def find_adjugate(self, sign: Number, taken_out: Value) -> tuple[Number, Value]:
        """Substitute back with no division, so a pivot may be zero. The rows are kept near 1."""
        minor, exponent = Total(self.one), Variable(taken_out)
        for k in self.from_the_last([exponent, *minor.parts]):
            self.multiply_row(k, minor.get())
            self.subtract_later_rows(k)
            largest = Variable(_size(self[k, k]))
            for column in self.each(self.n, self.width, [largest]):
                largest.value = larger(_size(self[k, column]), largest.value)
            exponent.value += (shift := exponent_of(largest.value))
            self.multiply_row(k, _shifted(self.one, -shift))
            pivot = _shifted(self[k, k], -shift)
            for row in self.each(k + 1, self.n):
                self.multiply_row(row, pivot)
            minor.set(minor.get() * pivot)
        return sign, exponent.value

    def unscale(self, sign: Number | None, exponent: Value) -> None:
        for row in self.each(0, self.n):
            for column in self.each(0, self.n):
                element = self[row, self.n + column]
                element = element if sign is None else element * sign
                shift = exponent - self.taken_out(column, row)
                self.store(row, self.n + column, _shifted(element, shift))


def _size(number: Number) -> Value:
    real, *imaginary = map(abs, number.parts)
    return larger(real, *imaginary) if imaginary else real


def _shifted(number: Number, exponent: Value) -> Number:
    first, second = factors_for(exponent)
    return Number(number.dtype, tuple([part * first * second for part in number.parts]))
