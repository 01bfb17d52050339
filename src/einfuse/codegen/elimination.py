"""Emits the work of an Invert, one matrix in each lane.

In Gaussian elimination each lane chooses its own pivots, by selects. Rows and columns are first
scaled to about 1 by powers of two, whose exponents are kept apart. So a badly scaled matrix costs no
accuracy, and nothing overflows on the way to a finite result.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import combinations, combinations_with_replacement
from math import inf, log

from einfuse.codegen.builder.elementary import FORMATS, any_lane
from einfuse.codegen.builder.exponents import exponent_of, factors_for, larger
from einfuse.codegen.builder.ir import Index, Value, Variable
from einfuse.codegen.builder.numbers import Number
from einfuse.codegen.nest import NestEmitter, Point, Tile, Total
from einfuse.codegen.scope import scaled
from einfuse.planning.bodies import Elimination

LARGEST_IN_REGISTERS = 4
_BELOW_ANY_EXPONENT = -4096
_DOUBTFUL_PIVOT = {32: 2.0**-18, 64: 2.0**-36}
"""For each width of float, the scaled pivot below which another order of work might have found zero."""
_MOST_SWEEPS = 10


class EliminationEmitter(NestEmitter):
    body: Elimination

    def emit_tile(self, tile: Tile, points: Sequence[Point], is_first: Value | None) -> None:
        for point in points:
            _METHODS.get(self.body.task.gives, _Solver)(self, tile, point).emit()


class _Table:
    """The result of an Invert, as it is worked on. A small one is unrolled, and held in values."""

    def __init__(self, emitter: EliminationEmitter, tile: Tile, point: Point) -> None:
        self.emitter, self.b, self.dtype = emitter, emitter.b, emitter.nest.dtype
        self.places = [emitter.locate(tile, point, view) for view in range(len(emitter.nest.views))]
        self.task, self.n = emitter.body.task, emitter.body.size
        self.zero, self.one = self.constant(0), self.constant(1)
        self.held: dict[tuple[Index, Index], Number] | None = (
            {} if emitter.body.size <= LARGEST_IN_REGISTERS else None
        )

    def emit(self) -> None:
        raise NotImplementedError

    def each(self, start: Index, stop: Index, carrying: Sequence[Variable] = ()) -> Iterator[Index]:
        if self.held is not None and isinstance(start, int) and isinstance(stop, int):
            yield from range(start, stop)
            return
        with self.b.loop(start, stop, carrying=carrying) as index:
            yield index

    def _offset(self, view: int, row: Index, column: Index) -> Index:
        strides, size = self.emitter.nest.views[view].strides, self.emitter.scope.frame.size
        body = self.emitter.body
        labels = (body.table, body.matrix, body.sides)[view]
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

    def give(self, row: Index, column: Index, number: Number) -> None:
        """Set an element that is part of the answer."""
        self[row, column] = number
        if self.held is not None:
            self.store(row, column, number)

    def constant(self, value: int) -> Number:
        return Number.constant(self.b, self.dtype, value, self.emitter.lanes)

    def from_real(self, real: Value) -> Number:
        return Number(self.dtype, (real, *self.zero.parts[1:]))

    def hermitian(self, row: Index, column: Index) -> Number:
        """An element of the lower triangle, from whichever triangle is to be read."""
        if self.task.is_upper:
            return self.load(1, column, row).conjugate()
        return self.load(1, row, column)

    def doubt_unless(self, is_sound: Value, doubt: Variable) -> None:
        doubt.value = self.b.select(is_sound, doubt.value, 1)

    def report(self, doubt: Variable) -> None:
        self.store(0, self.task.width - 2, self.from_real(doubt.value))


class _Solver(_Table):
    """Starts from `[matrix | identity or right-hand sides | row exponents | column exponents]`."""

    def __init__(self, emitter: EliminationEmitter, tile: Tile, point: Point) -> None:
        super().__init__(emitter, tile, point)
        self.gives, self.width = self.task.gives, self.task.width - 2
        self.rows, self.columns = self.width, self.width + 1
        """The columns that hold the exponents."""

    def emit(self) -> None:
        exponent, sign = self.equilibrate(), Total(self.one)
        for k in self.each(0, self.n, sign.parts):
            self.choose_pivot(k, sign)
            self.eliminate_below(k)
        if self.gives == "adjugate":
            self.unscale(*self.find_adjugate(sign.get(), exponent))
            return
        doubt = self.judge_pivots()
        if self.width > self.n:
            for k in self.from_the_last():
                self.subtract_later_rows(k)
                self.multiply_row(k, self.one / self[k, k])
        if self.gives == "solution":
            for row in self.each(0, self.n):
                shift = -self[row, self.columns].parts[0]
                for column in self.each(self.n, self.width):
                    self.store(row, column, _shifted(self[row, column], shift))
        else:
            fraction, exponent = self.multiply_pivots(sign.get(), exponent)
            if self.gives == "inverse":
                self.unscale(None, self.zero.parts[0])
            if self.gives == "logarithm":
                logarithm = abs(fraction).elementary("log").parts[0] + exponent * log(2)
                self.store(0, self.rows - 1, self.from_real(logarithm))
                self.store(0, self.columns, fraction.direction())
            else:
                self.store(0, self.columns, _shifted(fraction, exponent))
        self.report(doubt)

    def judge_pivots(self) -> Variable:
        doubt = Variable(self.zero.parts[0])
        for k in self.each(0, self.n, [doubt]):
            size = _size(self[k, k])
            self.doubt_unless((size > _DOUBTFUL_PIVOT[size.type.bits]) & (size < inf), doubt)
        return doubt

    def equilibrate(self) -> Value:
        """Fill the table. Gives the sum of the exponents that were taken out."""
        n, total = self.n, Variable(self.zero.parts[0])
        for row in self.each(0, n, [total]):
            largest = Variable(self.zero.parts[0])
            for column in self.each(0, n, [largest]):
                self[row, column] = element = self.load(1, row, column)
                largest.value = larger(_size(element), largest.value)
            total.value += self.note_exponent(row, self.rows, exponent_of(largest.value))
            if self.task.sides:
                shift = -self[row, self.rows].parts[0]
                for column in self.each(0, self.task.sides):
                    self[row, n + column] = _shifted(self.load(2, row, column), shift)
            elif self.width > n:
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
        self[number, side] = self.from_real(exponent)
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

    def multiply_pivots(self, sign: Number, taken_out: Value) -> tuple[Number, Value]:
        """The determinant, as a number near 1 and an exponent."""
        product, exponent = Total(sign), Variable(taken_out)
        for k in self.each(0, self.n, [exponent, *product.parts]):
            whole = product.get() * self[k, k]
            exponent.value += (shift := exponent_of(_size(whole)))
            product.set(_shifted(whole, -shift))
        return product.get(), exponent.value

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


class _Substitution(_Table):
    def emit(self) -> None:
        n = self.n
        for turn in self.each(0, n):
            row = n - 1 - turn if self.task.is_upper else turn
            factor = None if self.task.is_unit else self.load(1, row, row)
            for column in self.each(0, self.task.sides):
                rest = Total(self.load(2, row, column))
                for earlier in self.each(0, turn, rest.parts):
                    k = n - 1 - earlier if self.task.is_upper else earlier
                    rest.set(rest.get().plus_product(-self.load(1, row, k), self[k, n + column]))
                self.give(row, n + column, rest.get() if factor is None else rest.get() / factor)


class _Cholesky(_Table):
    def emit(self) -> None:
        doubt = Variable(self.zero.parts[0])
        for k in self.each(0, self.n, [doubt]):
            square, whole = self.remainder(k, k).parts[0], self.load(1, k, k).parts[0]
            self.doubt_unless(square > abs(whole) * _DOUBTFUL_PIVOT[square.type.bits], doubt)
            root = self.zero.real(square).elementary("sqrt").parts[0]
            self.give(k, k, self.from_real(root))
            for row in self.each(k + 1, self.n):
                parts = self.remainder(row, k).parts
                self.give(row, k, Number(self.dtype, tuple([part / root for part in parts])))
                self.store(k, row, self.zero)
        self.report(doubt)

    def remainder(self, row: Index, column: Index) -> Number:
        rest = Total(self.hermitian(row, column))
        for k in self.each(0, column, rest.parts):
            rest.set(rest.get().plus_product(-self[row, k], self[column, k].conjugate()))
        return rest.get()


class _Jacobi(_Table):
    """The eigenvalues of a real symmetric matrix, by sweeps of rotations. It is always unrolled."""

    def emit(self) -> None:
        b, n, doubt = self.b, self.n, Variable(self.zero.parts[0])
        places = list(combinations_with_replacement(range(n), 2))
        given = [self.hermitian(row, column) for column, row in places]
        for element in given:
            self.doubt_unless(_size(element) < inf, doubt)
        exponent = exponent_of(reduce(larger, map(_size, given)))
        self.upper = {
            place: Variable(_shifted(element, -exponent).parts[0])
            for place, element in zip(places, given, strict=True)
        }
        self.negligible = 2.0 ** -(FORMATS[exponent.type.bits].mantissa + 2)
        carried = list(self.upper.values())
        with (
            b.loop(0, _MOST_SWEEPS, carrying=carried),
            b.when(any_lane(self.largest_off_diagonal() > self.negligible), carried),
        ):
            for p, q in combinations(range(n), 2):
                self.rotate(p, q)
        self.doubt_unless(self.largest_off_diagonal() <= self.negligible, doubt)
        values = [self.upper[k, k].value for k in range(n)]
        for p, q in combinations(range(n), 2):
            x, y = values[p], values[q]
            values[p], values[q] = b.select(x < y, x, y), b.select(x < y, y, x)
        for k, value in enumerate(values):
            self.store(0, k, _shifted(self.from_real(value), exponent))
        self.report(doubt)

    def largest_off_diagonal(self) -> Value:
        sizes = [abs(self.upper[place].value) for place in combinations(range(self.n), 2)]
        return reduce(larger, sizes, self.zero.parts[0])

    def rotate(self, p: int, q: int) -> None:
        """It changes nothing in a lane that is done, so no matrix's bits depend on its neighbours."""
        b, upper = self.b, self.upper
        corner, gap = upper[p, q].value, (upper[q, q].value - upper[p, p].value) * 0.5
        turns, radius = abs(corner) > self.negligible, self.root(gap * gap + corner * corner)
        tangent = b.select(turns, corner / (gap + b.select(gap < 0, -radius, radius)), 0)
        cosine = self.one.parts[0] / self.root(tangent * tangent + 1)
        sine = tangent * cosine
        upper[p, p].value -= tangent * corner
        upper[q, q].value += tangent * corner
        upper[p, q].value = b.select(turns, 0, corner)
        for k in sorted(set(range(self.n)) - {p, q}):
            x, y = (upper[min(k, other), max(k, other)] for other in (p, q))
            x.value, y.value = cosine * x.value - sine * y.value, sine * x.value + cosine * y.value

    def root(self, square: Value) -> Value:
        return self.from_real(square).elementary("sqrt").parts[0]


_METHODS: dict[str, type[_Table]] = {
    "substitution": _Substitution,
    "cholesky": _Cholesky,
    "eigenvalues": _Jacobi,
}


def _size(number: Number) -> Value:
    real, *imaginary = map(abs, number.parts)
    return larger(real, *imaginary) if imaginary else real


def _shifted(number: Number, exponent: Value) -> Number:
    first, second = factors_for(exponent)
    return Number(number.dtype, tuple([part * first * second for part in number.parts]))
