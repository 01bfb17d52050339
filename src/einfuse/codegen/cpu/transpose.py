"""Emits a Transpose, from loads or stores of short pieces and shuffles that stay within them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from operator import and_

from einfuse.codegen.builder.casts import cast
from einfuse.codegen.builder.ir import Builder, Index, Value
from einfuse.codegen.builder.numbers import Address, Number, Width
from einfuse.codegen.nest import NestEmitter
from einfuse.codegen.scope import Count, Scope
from einfuse.planning.plan import Nest, Transpose
from einfuse.planning.target import CACHE_LINE

NARROW_UNROLL = 4


def emit_transpose(scope: Scope, transpose: Transpose) -> None:
    b = scope.frame.b
    # An edge is covered by stepping back over what is done, so an axis needs one whole step.
    tests = []
    for position in (transpose.wide, transpose.narrow):
        axis = transpose.axes[position]
        length, options = scope.count(axis)
        if options is None or min(options) < axis.unroll:
            tests.append(b.word(length) >= axis.unroll)
    roomy = reduce(and_, tests) if tests else None
    with b.when(roomy is None or roomy):
        _Transposer(scope, transpose).emit(0, [scope.address(view) for view in transpose.views])
    if roomy is not None:
        with b.when(~roomy):
            axes = tuple(replace(axis, unroll=1) for axis in transpose.axes)
            NestEmitter(
                scope, Nest(transpose.dtype, transpose.views, axes, (), (False, False))
            ).emit()


class _Transposer:
    def __init__(self, scope: Scope, transpose: Transpose) -> None:
        self.scope, self.transpose = scope, transpose
        self.b, self.target = scope.frame.b, scope.frame.plan.target
        self.wide, self.narrow = transpose.axes[transpose.wide], transpose.axes[transpose.narrow]
        self.piece = self.target.piece(transpose.dtype)
        side = 1 - transpose.whole_side
        # Rows a power of two apart evict each other, so a line must be used up while it is at hand.
        self.strip = CACHE_LINE // transpose.views[side].dtype.size
        row_bytes = self.narrow.unroll * transpose.views[side].dtype.size
        self.is_dense = self.narrow.unroll < self.piece and self.wide.strides[side] == row_bytes

    def emit(self, depth: int, addresses: Sequence[Address], strip: Index | None = None) -> None:
        """`strip` is where this pass starts on the narrow axis, which is left for the innermost loop."""
        axes, b = self.transpose.axes, self.b
        if depth == len(axes) and strip is not None:
            length, step = self.scope.count(self.narrow).value, self.narrow.unroll
            with b.loop(strip, b.minimum(strip + self.strip, length), step) as start:
                self.square(
                    self.scope.advance(addresses, self.narrow, b.minimum(start, length - step))
                )
        elif depth == len(axes):
            self.square(addresses)
        elif depth == self.transpose.narrow < len(axes) - 1 and self.narrow.unroll == self.piece:
            with b.loop(0, self.scope.count(self.narrow).value, self.strip) as start:
                self.emit(depth + 1, addresses, start)
        else:
            axis = axes[depth]
            group = NARROW_UNROLL if depth == self.transpose.narrow == len(axes) - 1 else 1
            for start in _starts(b, self.scope.count(axis), axis.unroll, group):
                self.emit(depth + 1, self.scope.advance(addresses, axis, start), strip)

    def square(self, addresses: Sequence[Address]) -> None:
        """Move one step of each axis."""
        b, side = self.b, self.transpose.whole_side
        lanes, count, piece = self.wide.unroll, self.narrow.unroll, self.piece
        size = self.scope.frame.size
        columns = [addresses[side].plus(n * size(self.narrow.strides[side])) for n in range(count)]
        first_row, pitch = addresses[1 - side], size(self.wide.strides[1 - side])
        rows = [first_row.plus(n * pitch if n else 0) for n in range(1 if self.is_dense else lanes)]
        whole, short, dense = (
            Width(lanes, lanes),
            Width(piece, count),
            Width(lanes * count, lanes * count),
        )
        if side == 0:
            if self.is_dense:
                block = self.widen(self.load(first_row, dense))
                vectors = [
                    b.shuffle(block, None, range(n, lanes * count, count)) for n in range(count)
                ]
            else:
                pieces = [self.load(row, short) for row in rows]
                stacks = [self.widen(b.concatenate(pieces[n::piece])) for n in range(piece)]
                vectors = _transpose_pieces(b, stacks)
            for column, vector in zip(columns, vectors, strict=False):
                self.store(column, self.narrowed(vector), whole)
            return
        vectors = [self.widen(self.load(column, whole)) for column in columns]
        if self.is_dense:
            picks = [n * lanes + lane for lane in range(lanes) for n in range(count)]
            self.store(
                first_row, self.narrowed(b.shuffle(b.concatenate(vectors), None, picks)), dense
            )
            return
        vectors += vectors[-1:] * (piece - count)
        stacks = [self.narrowed(stack) for stack in _transpose_pieces(b, vectors)]
        for n, row in enumerate(rows):
            start = n - n % piece
            self.store(row, b.shuffle(stacks[n % piece], None, range(start, start + piece)), short)

    def load(self, address: Address, width: Width) -> Value:
        return address.load(width).parts[0]

    def store(self, address: Address, vector: Value, width: Width) -> None:
        address.store(Number(address.dtype, (vector,)), width)

    def widen(self, vector: Value) -> Value:
        return cast(vector, self.transpose.views[1].dtype, self.transpose.dtype)

    def narrowed(self, vector: Value) -> Value:
        return cast(vector, self.transpose.dtype, self.transpose.views[0].dtype)


def _transpose_pieces(b: Builder, vectors: list[Value]) -> list[Value]:
    """Transpose each of the squares that the vectors' pieces form, by interleaving them."""
    piece, lanes = len(vectors), vectors[0].type.lanes
    half = piece // 2
    picks = [
        [
            lane - lane % piece + start + lane % piece // 2 + lane % 2 * lanes
            for lane in range(lanes)
        ]
        for start in (0, half)
    ]
    for _ in range(piece.bit_length() - 1):
        vectors = [b.shuffle(vectors[n], vectors[n + half], p) for n in range(half) for p in picks]
    return vectors


def _starts(b: Builder, count: Count, step: int, group: int) -> Iterator[Index]:
    """Where each step starts. The last overlaps the one before, if the length is not a multiple."""
    length, options = count
    if isinstance(length, int) and group > 1:
        done = length // (step * group) * step * group
        if done:
            with b.loop(0, done, step * group) as start:
                yield from (start + n * step for n in range(group))
        yield from (min(start, length - step) for start in range(done, length, step))
        return
    even = step == 1 or (options is not None and not any(n % step for n in options))
    with b.loop(0, length, step) as start:
        yield start if even else b.minimum(start, length - step)
