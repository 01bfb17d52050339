"""Arithmetic on vectors of any element type, and moving them to and from memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from math import inf
from operator import and_, or_
from typing import Any, NamedTuple

from einfuse.codegen.builder import elementary, powers, rounding
from einfuse.codegen.builder.casts import cast, held_as
from einfuse.codegen.builder.functions import REAL_FUNCTIONS
from einfuse.codegen.builder.ir import I8, I32, I64, VOID, Builder, Index, Type, Value, Variable
from einfuse.dtypes import BOOL, DType
from einfuse.planning.plan import STREAMED_BYTES


@dataclass(frozen=True, slots=True)
class Number:
    """A scalar or a vector of an arithmetic type. A complex one has two parts.

    Each operator rounds its result. Only `plus_product`, which is for sums, may round less often.
    """

    dtype: DType
    parts: tuple[Value, ...]

    @staticmethod
    def split(value: complex, dtype: DType) -> tuple[Any, ...]:
        """The parts of a Python number as an element of some type."""
        return (
            (value.real, value.imag)
            if dtype.parts == 2
            else (bool(value) if dtype == BOOL else value.real,)
        )

    @staticmethod
    def constant(b: Builder, dtype: DType, value: complex, lanes: int) -> Number:
        type = held_as(dtype).times(lanes)
        return Number(dtype, tuple([b.constant(type, part) for part in Number.split(value, dtype)]))

    def _of(self, *parts: Value) -> Number:
        return Number(self.dtype, parts)

    def like(self, value: complex) -> Number:
        return Number.constant(self.parts[0].b, self.dtype, value, self.lanes)

    @property
    def lanes(self) -> int:
        return self.parts[0].type.lanes

    def __add__(self, other: Number) -> Number:
        pairs = zip(self.parts, other.parts, strict=True)
        return self._of(*[x | y if self.dtype == BOOL else x + y for x, y in pairs])

    def __mul__(self, other: Number) -> Number:
        if self.dtype.parts == 2:
            (a, b), (c, d) = self.parts, other.parts
            return self._of(a * c - b * d, a * d + b * c)
        (x,), (y,) = self.parts, other.parts
        return self._of(x & y if self.dtype == BOOL else x * y)

    def __sub__(self, other: Number) -> Number:
        return self._of(*[x - y for x, y in zip(self.parts, other.parts, strict=True)])

    def __neg__(self) -> Number:
        return self._of(*[-part for part in self.parts])

    def __truediv__(self, other: Number) -> Number:
        if self.dtype.parts == 1:
            return self._of(self.parts[0] / other.parts[0])
        # Smith's method, which never squares the divisor, and so cannot overflow needlessly.
        (a, b), (c, d), select = self.parts, other.parts, self.parts[0].b.select
        is_flat = abs(c) >= abs(d)
        large, small = select(is_flat, c, d), select(is_flat, d, c)
        first, second = select(is_flat, a, b), select(is_flat, b, a)
        ratio = select(small.equals(0), 0, small / large)
        scale, cross = large + small * ratio, second - first * ratio
        return self._of((first + second * ratio) / scale, select(is_flat, cross, -cross) / scale)

    def __abs__(self) -> Number:
        x = self.parts[0]
        if self.dtype.parts == 2:
            return Number(self.dtype.real, (elementary.hypot(*self.parts),))
        if self.dtype.kind == "int":
            return self._of(x.b.select(x < 0, -x, x))
        return self._of(abs(x)) if self.dtype.kind == "float" else self

    def __and__(self, other: Number) -> Number:
        return self._of(self.parts[0] & other.parts[0])

    def __or__(self, other: Number) -> Number:
        return self._of(self.parts[0] | other.parts[0])

    def __xor__(self, other: Number) -> Number:
        return self._of(self.parts[0] ^ other.parts[0])

    def __invert__(self) -> Number:
        return self._of(self.parts[0] ^ (1 if self.dtype == BOOL else -1))

    def conjugate(self) -> Number:
        return self._of(self.parts[0], *[-part for part in self.parts[1:]])

    def truth(self) -> Value:
        return reduce(or_, [part.differs(0) for part in self.parts])

    def compare(self, relation: str, other: Number) -> Number:
        """A signed integer may be compared with an unsigned one of the same size."""
        pairs, kinds = (
            zip(self.parts, other.parts, strict=True),
            {self.dtype.kind, other.dtype.kind},
        )
        masks = [x.compare(relation, y, unsigned="uint" in kinds) for x, y in pairs]
        mask = reduce(or_ if relation == "!=" else and_, masks)
        if len(kinds) > 1:
            is_first = self.dtype.kind == "int"
            is_negative = (self if is_first else other).parts[0] < 0
            holds = relation == "!=" or (relation != "==" and is_first)
            mask = mask | is_negative if holds else mask & ~is_negative
        return Number(BOOL, (mask.cast("zext", I8),))

    def extreme(self, name: str, other: Number) -> Number:
        """The "maximum" or the "minimum". A NaN wins."""
        (x,), (y,) = self.parts, other.parts
        if self.dtype.kind != "float":
            return self._of(
                x.b.intrinsic(("s" if self.dtype.kind == "int" else "u") + name[:3], x, y)
            )
        return self._of(x.b.select(x.differs(x) | (x > y if name == "maximum" else x < y), x, y))

    def elementary(self, name: str, *others: Number) -> Number:
        parts = [part for number in (self, *others) for part in number.parts]
        if self.dtype.parts == 1:
            return self._of(REAL_FUNCTIONS[name](*parts))
        if name == "sigmoid":
            real, imaginary = self._of(*[part * 0.5 for part in parts]).elementary("tanh").parts
            return self._of(real * 0.5 + 0.5, imaginary * 0.5)
        return self._of(*elementary.library(f"c{name}", parts, is_complex=True))

    def divided(self, name: str, other: Number) -> Number:
        """By "floor_divide", "remainder" or "fmod"."""
        if self.dtype.kind == "float":
            return self.elementary(name, other)
        quotient, rest = rounding.divide_integers(
            self.parts[0], other.parts[0], signed=self.dtype.kind == "int", floors=name != "fmod"
        )
        return self._of(quotient if name == "floor_divide" else rest)

    def __lshift__(self, other: Number) -> Number:
        return self._shifted("shl", other)

    def __rshift__(self, other: Number) -> Number:
        return self._shifted("ashr" if self.dtype.kind == "int" else "lshr", other)

    def _shifted(self, opcode: str, other: Number) -> Number:
        """A count that is negative or too large shifts every bit out."""
        (x,), (count,) = self.parts, other.parts
        is_within = count.compare("<", x.type.bits, unsigned=True)
        count = x.b.select(is_within, count, x.type.bits - 1)
        shifted = x.b.emit(x.type, f"{opcode} {x}, {count.name}")
        return self._of(shifted if opcode == "ashr" else x.b.select(is_within, shifted, 0))

    def sign(self) -> Number:
        """0 for a NaN."""
        if self.dtype.kind == "float":
            return self.direction()
        unit = self.like(1).where(self.truth(), self)
        return self.like(-1).where(self.parts[0] < 0, unit) if self.dtype.kind == "int" else unit

    def signbit(self) -> Number:
        return Number(BOOL, (elementary.signbit(self.parts[0]).cast("zext", I8),))

    def half_power(self, halves: int) -> Number:
        return self._of(powers.half_power(self.parts[0], halves))

    def power(self, exponent: Number) -> Number:
        if self.dtype.is_integer:
            signed = self.dtype.kind == "int"
            return self._of(powers.integer_power(self.parts[0], exponent.parts[0], signed=signed))
        result = self.elementary("pow", exponent)
        # C leaves a complex zero to the power of zero open.
        return result.where(exponent.truth(), self.like(1)) if self.dtype.parts == 2 else result

    def times_power(self, x: Number, exponent: Number) -> Number:
        """A power of zero beats any factor, and a small factor can save a power that overflows."""
        power, b = x.power(exponent), x.parts[0].b
        product = (self * power).where(power.truth(), self.like(0))
        if self.dtype.parts == 2:
            return product
        result, overflows = Variable(product.parts[0]), abs(power.parts[0]).equals(inf)
        with b.when(elementary.any_lane(overflows), [result]):
            root = abs(x).power(exponent * self.like(0.5))
            saved = self * root * root * power.direction()
            result.value = b.select(overflows, saved.parts[0], result.value)
        return self._of(result.value)

    def whole_power(self, exponent: int) -> Number:
        if exponent < 0 and self.dtype.parts == 2:
            # A complex infinity has no reciprocal, so the power must not be what overflows.
            return (self.like(1) / self).whole_power(-exponent)
        result = self
        for bit in f"{abs(exponent):b}"[1:]:
            result = result * result * self if bit == "1" else result * result
        return result if exponent > 0 else self.like(1) / result

    def direction(self) -> Number:
        """It has magnitude 1, or is 0 for a zero or a NaN."""
        select, sizes = self.parts[0].b.select, [abs(part) for part in self.parts]
        if self.dtype.parts == 1:
            unit = self.parts[0].b.intrinsic("copysign", self.like(1).parts[0], self.parts[0])
            return self._of(select(sizes[0] > 0, unit, 0))
        largest = select(sizes[0] > sizes[1], *sizes)
        # The larger part becomes 1, even if it is infinite.
        near = [
            select(size.equals(largest), self.real(part).direction().parts[0], part / largest)
            for part, size in zip(self.parts, sizes, strict=True)
        ]
        length = elementary.hypot(*near)
        return self._of(*[select(length > 0, part / length, 0) for part in near])

    def real(self, part: Value) -> Number:
        return Number(self.dtype.real, (part,))

    def sigmoid_slope(self) -> Number:
        """It is even, so it can be found on the side where nothing overflows or cancels."""
        small = (-self).where(self.parts[0] > 0, self).elementary("exp")
        total = small + self.like(1)
        return small / (total * total)

    def plus_product(self, one: Number, other: Number) -> Number:
        if self.dtype.parts == 2:
            (real, imaginary), (a, b), (c, d) = self.parts, one.parts, other.parts
            parts = _fused(-b, d, _fused(a, c, real)), _fused(b, c, _fused(a, d, imaginary))
            return Number(self.dtype, parts)
        if self.dtype.kind == "float":
            return Number(self.dtype, (_fused(*one.parts, *other.parts, *self.parts),))
        return self + one * other

    def where(self, mask: Value, otherwise: Number) -> Number:
        pairs = zip(self.parts, otherwise.parts, strict=True)
        return Number(self.dtype, tuple([mask.b.select(mask, x, y) for x, y in pairs]))

    def splat(self, lanes: int) -> Number:
        return Number(self.dtype, tuple([part.b.splat(part, lanes) for part in self.parts]))

    def across_lanes(self, combine: Callable[[Number, Number], Number]) -> Number:
        total = self
        while (half := total.lanes // 2) > 0:
            low, high = (
                Number(self.dtype, tuple([p.b.shuffle(p, None, picks) for p in total.parts]))
                for picks in (range(half), range(half, 2 * half))
            )
            total = combine(low, high)
        return total

    def rounded(self, half: DType) -> Number:
        """The nearest value that a half-precision type has."""
        return self.cast(half).cast(self.dtype)

    def cast(self, into: DType) -> Number:
        if into == self.dtype:
            return self
        kept = self.parts if into == BOOL else self.parts[: into.parts]
        parts = [cast(part, self.dtype.real, into.real) for part in kept]
        if into == BOOL and len(parts) == 2:
            parts = [parts[0] | parts[1]]
        zeros = [parts[0].b.like(parts[0], 0)] * (into.parts - len(parts))
        return Number(into, (*parts, *zeros))


def _fused(x: Value, y: Value, z: Value) -> Value:
    return x.b.intrinsic("fmuladd", x, y, z)


class Width(NamedTuple):
    """A vector of `lanes`, of which the first `used` exist in memory."""

    lanes: int
    used: Index


SCALAR = Width(1, 1)


class Address(NamedTuple):
    """Where elements lie. `imaginary` is as in a View."""

    pointer: Value
    dtype: DType
    imaginary: Index | None = None

    def plus(self, offset: Index) -> Address:
        return Address(self.pointer + offset, self.dtype, self.imaginary)

    def load(self, width: Width) -> Number:
        """Consecutive elements, and zeros in the unused lanes."""
        b, type = self.pointer.b, held_as(self.dtype)
        lanes, used = width
        if self.dtype.parts == 1:
            value = _load(self.pointer, type, width)
            # Any byte but zero is true.
            return Number(
                self.dtype, (value.differs(0).cast("zext", I8) if self.dtype == BOOL else value,)
            )
        if self.imaginary is not None or lanes == 1:
            gap = self.dtype.real.size if self.imaginary is None else self.imaginary
            parts = [_load(self.pointer + offset, type, width) for offset in (0, gap)]
        else:
            both = _load(self.pointer, type, Width(2 * lanes, 2 * used))
            parts = [b.shuffle(both, None, range(part, 2 * lanes, 2)) for part in (0, 1)]
        return Number(self.dtype, tuple(parts))

    def load_index(self) -> Value:
        return self.pointer.load(held_as(self.dtype)).cast("sext", I64)

    def store(self, number: Number, width: Width, *, bypass: bool = False) -> None:
        lanes, used = width
        if self.dtype.parts == 1:
            _store(self.pointer, number.parts[0], width, bypass=bypass)
        elif self.imaginary is not None or lanes == 1:
            gap = self.dtype.real.size if self.imaginary is None else self.imaginary
            for offset, part in zip((0, gap), number.parts, strict=True):
                _store(self.pointer + offset, part, width)
        else:
            picks = [lane + part * lanes for lane in range(lanes) for part in (0, 1)]
            both = self.pointer.b.shuffle(number.parts[0], number.parts[1], picks)
            _store(self.pointer, both, Width(2 * lanes, 2 * used), bypass=bypass)


def _load(pointer: Value, element: Type, width: Width) -> Value:
    b, (lanes, used) = pointer.b, width
    if isinstance(used, int):
        return b.resize(pointer.load(element.times(used)), lanes)
    type = element.times(lanes)
    arguments = pointer, b.constant(I32, 1), b.first_lanes(used, lanes), b.constant(type, 0)
    return b.call(f"llvm.masked.load.{type.suffix}.p0", type, *arguments)


def _store(pointer: Value, vector: Value, width: Width, *, bypass: bool = False) -> None:
    b, (lanes, used) = pointer.b, width
    if bypass and used == lanes:
        b.do(f"store {vector}, {pointer}, align {STREAMED_BYTES}, !nontemporal !{{i32 1}}")
    elif isinstance(used, int):
        pointer.store(b.resize(vector, used))
    else:
        arguments = vector, pointer, b.constant(I32, 1), b.first_lanes(used, lanes)
        b.call(f"llvm.masked.store.{vector.type.suffix}.p0", VOID, *arguments)
