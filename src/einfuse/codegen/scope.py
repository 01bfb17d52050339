"""What an operation can see of the call and of the loops around it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from einfuse.codegen.builder.ir import I64, POINTER, VOID, WORD, Builder, Index, Value
from einfuse.codegen.builder.numbers import Address
from einfuse.planning.plan import Axis, Nest, Plan, View
from einfuse.planning.sizes import Size
from einfuse.program.graph import Label

STOP, POLL = range(2)
"""The first words of a watch."""


class Count(NamedTuple):
    """How long an axis is, and every length that it can have, where those are known."""

    value: Index
    options: frozenset[int] | None


class Block(NamedTuple):
    """Where an enclosing loop has got to."""

    start: Index
    length: Count
    first: Index
    stop: Index
    """`first` and `stop` bound this task's part of the loop."""


@dataclass
class Frame:
    """The arguments of a kernel. `sizes` holds the symbols, then the offsets into `scratch`."""

    b: Builder
    plan: Plan
    pointers: Value
    sizes: Value
    scratch: Value
    watch: Value
    _known: dict[Size, Index] = field(default_factory=dict, init=False)

    def size(self, size: Size) -> Index:
        if isinstance(size, int):
            return size
        if size not in self._known:
            total: Index = 0
            given = dict(self.plan.known)
            with self.b.prologue():
                for symbols, coefficient in size.terms:
                    term: Index = coefficient
                    for symbol in symbols:
                        term = term * (given.get(symbol) or self.symbol(symbol))
                    total = total + term
            self._known[size] = total
        return self._known[size]

    def symbol(self, number: int) -> Value:
        return (self.sizes + WORD * number).load(I64)

    def poll(self) -> None:
        """Let the caller look for a reason to stop. Only its own thread may."""
        self.b.call((self.watch + WORD * POLL).load(POINTER), VOID, self.watch)

    def is_interrupted(self) -> Value:
        return self.b.emit(I64, f"load atomic i64, {self.watch} monotonic, align 8").differs(0)

    def argument(self, view: View) -> Value:
        """The address of the argument that a view is of."""
        with self.b.prologue():
            return (self.pointers + WORD * view.buffer.position).load(POINTER)

    def slot(self, slot: int) -> Value:
        """A piece of scratch. The threads' own follows the last shared one."""
        with self.b.prologue():
            return self.scratch + (self.sizes + WORD * (self.plan.symbols + slot)).load(I64)


@dataclass
class Scope:
    """One task of a stage."""

    frame: Frame
    locals: dict[object, Value]
    part: Index = 0
    """Which part of a split sum this task makes."""
    blocks: dict[Label, Block] = field(default_factory=dict)
    on_tile: dict[Nest, list[Callable[[], None]]] = field(default_factory=dict)
    """These emit what each register tile of a nest does besides its own work."""

    def address(self, view: View) -> Address:
        """The view's first element in the current block."""
        frame, buffer = self.frame, view.buffer
        imaginary = None if view.imaginary is None else frame.size(view.imaginary)
        if buffer.space in ("local", "private"):
            return Address(self.locals[buffer] + frame.size(view.offset), view.dtype, imaginary)
        is_argument = buffer.space == "argument"
        pointer = frame.argument(view) if is_argument else frame.slot(frame.plan.slot_of[buffer])
        pointer += frame.size(view.offset)
        pointer += scaled(self.part, frame.size(view.part_stride))
        for label, block in self.blocks.items():
            pointer += scaled(block.start, frame.size(view.strides.get(label, 0)))
        return Address(pointer, view.dtype, imaginary)

    def count(self, axis: Axis) -> Count:
        extent = self.frame.size(axis.extent)
        if axis.scaled_by is None:
            return Count(extent, frozenset([extent]) if isinstance(extent, int) else None)
        length, options = self.blocks[axis.scaled_by].length
        if options is None or not isinstance(extent, int):
            return Count(length * extent, None)
        return Count(length * extent, frozenset(option * extent for option in options))

    def advance(self, addresses: Sequence[Address], axis: Axis, steps: Index) -> list[Address]:
        return [
            address.plus(scaled(steps, self.frame.size(stride)))
            for address, stride in zip(addresses, axis.strides, strict=True)
        ]


def scaled(steps: Index, stride: Index) -> Index:
    return 0 if steps == 0 or stride == 0 else steps * stride
