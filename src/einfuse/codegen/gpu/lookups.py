"""Emits gathers and scatters for a GPU. A bad index is passed over, and reported to the host."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, nan

from einfuse.codegen.builder.elementary import power_of_two
from einfuse.codegen.builder.ir import F64, I1, I64, Index, Value
from einfuse.codegen.builder.numbers import Number
from einfuse.codegen.gpu.frames import DeviceFrame
from einfuse.codegen.gpu.threads import Threads
from einfuse.codegen.indices import row_of
from einfuse.codegen.nest import Point, Tile
from einfuse.dtypes import SIGNED
from einfuse.planning.bodies import Lookup, Tally

_INDICES = 2
_NOT_FINITE, _BIAS = 2047, 1023
_RISES, _FALLS = 1, 2
"""Flags that stand in for the sum of an element which has met an infinity. A NaN sets both."""


class _Indexed(Threads):
    def rows(
        self, tile: Tile, points: Sequence[Point], lookup: Lookup, table: int
    ) -> dict[Point, tuple[Value, Value]]:
        """For each point, whether its index is good, and the offset of its row or else of the first."""
        b, frame = self.b, self.scope.frame
        assert isinstance(frame, DeviceFrame)
        stride = frame.size(self.nest.views[table].strides.get(lookup.label, 0))
        limit, found = frame.size(lookup.limit), {}
        all_good, culprit = b.constant(I1, 1), b.word(0)
        for point in points:
            if (key := self.key(point, _INDICES)) not in found:
                address, _ = self.locate(tile, point, _INDICES)
                index = address.load_index()
                row = row_of(frame, lookup, index)
                is_good = row.compare("<", limit, unsigned=True)
                all_good, culprit = all_good & is_good, b.select(is_good, culprit, index)
                found[key] = is_good, b.select(is_good, row, 0) * stride
        with b.when(~all_good):
            frame.report(culprit, limit)
        return {point: found[self.key(point, _INDICES)] for point in points}


class GatherThreads(_Indexed):
    body: Lookup

    def emit_tile(self, tile: Tile, points: Sequence[Point], is_first: Value | None) -> None:
        dtype, self.loaded = self.nest.dtype, {}
        missing = Number.constant(self.b, dtype, nan if dtype.is_inexact else 0, 1)
        results = {
            point: self.read(tile, point, 1, offset).where(is_good, missing)
            for point, (is_good, offset) in self.rows(tile, points, self.body, 1).items()
        }
        self.write(tile, results, None)


class TallyThreads(_Indexed):
    """A term is scaled by its element's largest, and cut into digits that leave room for every carry."""

    body: Tally

    def emit_tile(self, tile: Tile, points: Sequence[Point], is_first: Value | None) -> None:
        b, self.loaded = self.b, {}
        spare = b.call(
            "llvm.ctlz.i64", I64, self.scope.frame.size(self.body.terms), b.constant(I1, 0)
        )
        self.digit_bits = spare - 2
        if self.body.phase == "settle":
            self.write(tile, {point: self._settled(tile, point) for point in points}, None)
            return

        rows = self.rows(tile, points, self.body.lookup, 0)
        terms = {point: self.read(tile, point, 1) for point in points}
        for group in self.within(points):
            for point in group:
                is_good, offset = rows[point]
                with b.when(is_good):
                    elements = self._words(tile, point, 0, offset)
                    for part, words in zip(terms[point].parts, elements, strict=True):
                        self._contribute(part, words)

    def _words(self, tile: Tile, point: Point, table: int, offset: Index) -> list[list[Value]]:
        """For each part of an element, the addresses of its words."""
        start, count = (
            self.locate(tile, point, table)[0].pointer + offset,
            Tally.words(self.nest.dtype),
        )
        step = self.scope.frame.size(self.nest.views[table].strides.get(self.body.word, 0))
        return [
            [start + step * (part * count + n) for n in range(count)]
            for part in range(self.nest.dtype.parts)
        ]

    def _contribute(self, term: Value, words: Sequence[Value]) -> None:
        b, (exponent, *digits) = self.b, words
        if not digits:
            _atomically("add", exponent, term.cast("zext", I64))
            return
        term = term.cast("fpext", F64)
        if self.body.phase == "measure":
            _atomically("max", exponent, (term.cast("bitcast", I64) >> 52) & _NOT_FINITE)
            return

        largest = exponent.load(I64)
        with b.when(largest.equals(_NOT_FINITE)):
            flags = b.select(term < inf, 0, _RISES) | b.select(term > -inf, 0, _FALLS)
            _atomically("or", digits[0], flags)
        with b.when(largest.differs(_NOT_FINITE)):
            rest = _scaled(term, self._shift(largest))
            for address in digits:
                digit = b.intrinsic("rint", rest)
                _atomically("add", address, digit.cast("fptosi", I64))
                rest = (rest - digit) * power_of_two(self.digit_bits, rest)

    def _shift(self, largest: Value) -> Value:
        """The power of two that brings an element's largest term just under one whole digit."""
        return self.digit_bits + (_BIAS - 1) - largest

    def _settled(self, tile: Tile, point: Point) -> Number:
        b, dtype, parts = self.b, self.nest.dtype, []
        for words in self._words(tile, point, 1, 0):
            largest, *digits = (address.load(I64) for address in words)
            if not digits:
                return Number(SIGNED[8], (largest,)).cast(dtype)
            total = digits[-1].cast("sitofp", F64)
            for digit in digits[-2::-1]:
                total = digit.cast("sitofp", F64) + total * power_of_two(-self.digit_bits, total)
            infinite = b.select(digits[0].equals(_RISES), b.like(total, inf), -inf)
            infinite = b.select(digits[0].equals(_RISES | _FALLS), nan, infinite)
            finite = _scaled(total, -self._shift(largest))
            parts.append(b.select(largest.equals(_NOT_FINITE), infinite, finite))
        return Number(dtype.doubled, tuple(parts)).cast(dtype)


def _scaled(x: Value, exponent: Value) -> Value:
    """In two halves, since the whole power may be out of range."""
    half = x.b.emit(I64, f"ashr {exponent}, 1")
    return x * power_of_two(half, x) * power_of_two(exponent - half, x)


def _atomically(operation: str, address: Value, value: Value) -> None:
    address.b.emit(I64, f'atomicrmw {operation} {address}, {value} syncscope("device") monotonic')
