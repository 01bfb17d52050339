"""A small typed builder of LLVM IR text, with structured control flow.

It folds integer constants and makes its own phi nodes, so that what it writes needs no
optimisation pass before code generation.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Type(NamedTuple):
    """A scalar, or a vector of `lanes` of them."""

    element: str
    bits: int
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    @property
    def is_float(self) -> bool:
        return self.element in ("half", "float", "double")

    @property
    def suffix(self) -> str:
        """How the names of overloaded intrinsics spell it."""
        scalar = f"{'f' if self.is_float else 'i'}{self.bits}"
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    def times(self, lanes: int) -> Type:
        return Type(self.element, self.bits, lanes)


def integer(bits: int) -> Type:
    return Type(f"i{bits}", bits)


I1, I8, I16, I32, I64 = map(integer, (1, 8, 16, 32, 64))
F16, F32, F64 = Type("half", 16), Type("float", 32), Type("double", 64)
POINTER, VOID = Type("ptr", 64), Type("void", 0)
WORD = 8
IMPORT_PREFIX = "einfuse_"
"""For what code calls outside itself. The JIT's one table of symbols is shared with other libraries."""

_PREDICATES = {
    "==": ("eq", "oeq"),
    "!=": ("ne", "une"),
    "<": ("slt", "olt"),
    "<=": ("sle", "ole"),
    ">": ("sgt", "ogt"),
    ">=": ("sge", "oge"),
}


@dataclass(frozen=True, slots=True)
class Value:
    """An SSA value. Operators emit instructions; integers are taken as signed, and wrap."""

    b: Builder
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def _apply(self, on_integers: str, on_floats: str, other: Value | float) -> Value:
        opcode = on_floats if self.type.is_float else on_integers
        return self.b.emit(self.type, f"{opcode} {self}, {self.b.like(self, other).name}")

    def __add__(self, other: Value | float) -> Value:
        if self.type == POINTER:
            offset = self.b.like(Value(self.b, I64, ""), other)
            return (
                self if other == 0 else self.b.emit(POINTER, f"getelementptr i8, {self}, {offset}")
            )
        return self if other == 0 and not self.type.is_float else self._apply("add", "fadd", other)

    def __sub__(self, other: Value | float) -> Value:
        return self if other == 0 else self._apply("sub", "fsub", other)

    def __rsub__(self, other: float) -> Value:
        return self.b.like(self, other) - self

    def __mul__(self, other: Value | float) -> Value:
        return self if other == 1 else self._apply("mul", "fmul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Value:
        return self.b.emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __truediv__(self, other: Value | float) -> Value:
        return self._apply("", "fdiv", other)

    def __abs__(self) -> Value:
        return self.b.intrinsic("fabs", self)

    def __floordiv__(self, other: Value | int) -> Value:
        """For values that are not negative, like `%`."""
        return self if other == 1 else self._apply("udiv", "", other)

    def __rfloordiv__(self, other: int) -> Value:
        return self.b.like(self, other) // self

    def __mod__(self, other: Value | int) -> Value:
        return self._apply("urem", "", other)

    def __and__(self, other: Value | int) -> Value:
        return self._apply("and", "", other)

    def __or__(self, other: Value | int) -> Value:
        return self._apply("or", "", other)

    def __xor__(self, other: Value | int) -> Value:
        return self._apply("xor", "", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Value | int) -> Value:
        return self._apply("shl", "", other)

    def __rshift__(self, other: Value | int) -> Value:
        """Shifts zeros in."""
        return self._apply("lshr", "", other)

    def compare(self, relation: str, other: Value | float, *, unsigned: bool = False) -> Value:
        predicate = _PREDICATES[relation][self.type.is_float]
        predicate = predicate.replace("s", "u") if unsigned else predicate
        opcode = "fcmp" if self.type.is_float else "icmp"
        text = f"{opcode} {predicate} {self}, {self.b.like(self, other).name}"
        return self.b.emit(I1.times(self.type.lanes), text)

    def equals(self, other: Value | float) -> Value:
        return self.compare("==", other)

    def differs(self, other: Value | float) -> Value:
        return self.compare("!=", other)

    def __lt__(self, other: Value | float) -> Value:
        return self.compare("<", other)

    def __le__(self, other: Value | float) -> Value:
        return self.compare("<=", other)

    def __gt__(self, other: Value | float) -> Value:
        return self.compare(">", other)

    def __ge__(self, other: Value | float) -> Value:
        return self.compare(">=", other)

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known until the code runs; use Builder.when")

    def cast(self, opcode: str, element: Type) -> Value:
        to = element.times(self.type.lanes)
        return self if to == self.type else self.b.emit(to, f"{opcode} {self} to {to}")

    def aligned(self, boundary: int) -> Value:
        """The first address from this one on that is a multiple of a power of two."""
        return self + (-self.cast("ptrtoint", I64) & (boundary - 1))

    def load(self, type: Type) -> Value:
        return self.b.emit(type, f"load {type}, {self}, align {self.b.module.alignment(type)}")

    def exchange(self, value: Value) -> Value:
        """Store a value and give the one that was there, in one atomic step."""
        return self.b.emit(value.type, f"atomicrmw xchg {self}, {value} acq_rel")

    def store(self, value: Value | int) -> None:
        value = self.b.word(value)
        self.b.do(f"store {value}, {self}, align {self.b.module.alignment(value.type)}")


type Index = Value | int
"""A 64-bit integer that may be known already."""


@dataclass(slots=True)
class Variable:
    """A value that a loop or a branch changes. Pass it to them as `carrying`."""

    value: Value


class Module:
    def __init__(self, *, aligned: bool = False, converts_half: bool = False) -> None:
        self.converts_half = converts_half
        """Whether an instruction converts between float16 and float32."""
        self.aligned = aligned
        """Whether every number lies at a multiple of its size, as a GPU requires."""
        self.definitions: list[str] = []
        self.declarations: dict[str, str] = {}

    def __str__(self) -> str:
        return "\n".join([*self.definitions, *self.declarations.values(), ""])

    def alignment(self, type: Type) -> int:
        return max(type.bits // 8, 1) if self.aligned else 1

    @contextmanager
    def function(
        self,
        name: str,
        returns: Type,
        parameters: Sequence[Type],
        *,
        internal: bool = False,
        threads: int = 0,
    ) -> Iterator[Builder]:
        """With `threads`, it is a GPU's kernel, for blocks of that many."""
        b = Builder(self, parameters)
        yield b
        b.do("ret void" if returns == VOID else "unreachable")
        kind = "ptx_kernel " if threads else "internal " * internal
        header = f"define {kind}{returns} @{name}({', '.join(map(str, b.arguments))})"
        # Without the width, x86 splits 512-bit vectors in two.
        attributes = f'"nvvm.maxntid"="{threads}"' if threads else '"min-legal-vector-width"="512"'
        self.definitions.append("\n".join([f"{header} nounwind {attributes} {{", *b.lines(), "}"]))


class Builder:
    """Writes the body of one function."""

    def __init__(self, module: Module, parameters: Sequence[Type]) -> None:
        self.module = module
        self.arguments = [Value(self, type, f"%a{n}") for n, type in enumerate(parameters)]
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._count = 0
        self._block = "body"

    def lines(self) -> list[str]:
        return [*self._prologue, "  br label %body", "body:", *self._lines]

    def do(self, text: str) -> None:
        self._lines.append(f"  {text}")

    def emit(self, type: Type, text: str) -> Value:
        name = self._fresh("%v")
        self._lines.append(f"  {name} = {text}")
        return Value(self, type, name)

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    @contextmanager
    def prologue(self) -> Iterator[None]:
        """Emit at the top of the function, so that the values can be used anywhere in it."""
        lines, self._lines = self._lines, self._prologue
        yield
        self._lines = lines

    # Constants

    def constant(self, type: Type, value: float) -> Value:
        if type == POINTER:
            return Value(self, type, f"inttoptr (i64 {value} to ptr)" if value else "null")
        if type.is_float:
            # LLVM spells every float as the bits of a double, which must be exact in the type.
            with np.errstate(over="ignore"):
                exact = float(np.dtype(f"float{type.bits}").type(value))
            text = "0x" + struct.pack(">d", exact).hex().upper()
        else:
            half = 1 << (type.bits - 1)
            text = str((int(value) + half) % (2 * half) - half)
        return Value(self, type, text if type.lanes == 1 else f"splat ({type.element} {text})")

    def like(self, model: Value, value: Value | float) -> Value:
        return value if isinstance(value, Value) else self.constant(model.type, value)

    def word(self, value: Index) -> Value:
        return value if isinstance(value, Value) else self.constant(I64, value)

    def c_int(self, value: Index) -> Value:
        return self.word(value).cast("trunc", I32)

    def symbol(self, name: str) -> Value:
        """The address of a function in this module."""
        return Value(self, POINTER, f"@{name}")

    def table(self, type: Type, values: Sequence[float]) -> Value:
        """The address of an array of constants."""
        name = f"table{len(self.module.definitions)}"
        items = ", ".join([str(self.constant(type, value)) for value in values])
        self.module.definitions.append(
            f"@{name} = private constant [{len(values)} x {type}] [{items}]"
        )
        return self.symbol(name)

    # Instructions

    def reserve(self, size: int) -> Value:
        """Bytes on the stack."""
        with self.prologue():
            return self.emit(POINTER, f"alloca [{size} x i8], align 16")

    def select(self, condition: Value, chosen: Value | float, other: Value | float) -> Value:
        model = next((v for v in (chosen, other) if isinstance(v, Value)), self.word(0))
        chosen, other = self.like(model, chosen), self.like(model, other)
        return self.emit(model.type, f"select {condition}, {chosen}, {other}")

    def minimum(self, one: Index, other: Index) -> Index:
        if isinstance(one, int) and isinstance(other, int):
            return min(one, other)
        return self.intrinsic("smin", self.word(one), self.word(other))

    def maximum(self, one: Index, other: Index) -> Index:
        if isinstance(one, int) and isinstance(other, int):
            return max(one, other)
        return self.intrinsic("smax", self.word(one), self.word(other))

    def shuffle(self, one: Value, other: Value | None, picks: Sequence[int]) -> Value:
        """Lanes picked from two vectors. If `other` is None, its lanes are zero."""
        if one.type.lanes == 1:
            single = f"<1 x {one.type}>"
            pair = [one, self.like(one, 0) if other is None else other]
            names = [self.emit(v.type, f"bitcast {v} to {single}").name for v in pair]
            sources = ", ".join(f"{single} {name}" for name in names)
        elif len(picks) == 1:
            return self.emit(one.type.times(1), f"extractelement {one}, i32 {picks[0]}")
        else:
            sources = f"{one}, {one.type} {'zeroinitializer' if other is None else other.name}"
        mask = ", ".join([f"i32 {pick}" for pick in picks])
        text = f"shufflevector {sources}, <{len(picks)} x i32> <{mask}>"
        return self.emit(one.type.times(len(picks)), text)

    def splat(self, value: Value, lanes: int) -> Value:
        if lanes == value.type.lanes:
            return value
        type = value.type.times(lanes)
        first = self.emit(type, f"insertelement {type} poison, {value}, i32 0")
        return self.emit(
            type, f"shufflevector {first}, {type} poison, <{lanes} x i32> zeroinitializer"
        )

    def resize(self, vector: Value, lanes: int) -> Value:
        """The first lanes of a vector, or the vector and then zeros."""
        have = vector.type.lanes
        if lanes == have:
            return vector
        return self.shuffle(vector, None, [min(lane, have) for lane in range(lanes)])

    def concatenate(self, vectors: Sequence[Value]) -> Value:
        if len(vectors) == 1:
            return vectors[0]
        half = (len(vectors) + 1) // 2
        low, high = self.concatenate(vectors[:half]), self.concatenate(vectors[half:])
        lanes = low.type.lanes + high.type.lanes
        return self.shuffle(low, self.resize(high, low.type.lanes), range(lanes))

    def first_lanes(self, count: Index, lanes: int) -> Value:
        """A mask of the first `count` lanes, where `count` is small."""
        numbers = ", ".join(f"i32 {lane}" for lane in range(lanes))
        limit = self.splat(self.word(count).cast("trunc", I32), lanes)
        return Value(self, I32.times(lanes), f"<{numbers}>") < limit

    def call(self, callee: str | Value, returns: Type, *arguments: Index) -> Value:
        """Call through a pointer, or call an external function by name."""
        values = [self.word(argument) for argument in arguments]
        if isinstance(callee, str):
            types = ", ".join([str(value.type) for value in values])
            self.module.declarations[callee] = f"declare {returns} @{callee}({types})"
            callee = self.symbol(callee)
        text = f"call {returns} {callee.name}({', '.join(map(str, values))})"
        if returns == VOID:
            self.do(text)
            return Value(self, VOID, "")
        return self.emit(returns, text)

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        """An intrinsic whose result has the type of its first argument."""
        type = arguments[0].type
        return self.call(f"llvm.{name}.{type.suffix}", type, *arguments)

    # Control flow

    def give(self, value: Index | None = None) -> None:
        """Return from the function."""
        self.do("ret void" if value is None else f"ret {self.word(value)}")
        self._start(self._fresh("dead"))

    def _start(self, block: str) -> None:
        self._lines.append(f"{block}:")
        self._block = block

    @contextmanager
    def when(self, condition: Value | bool, carrying: Sequence[Variable] = ()) -> Iterator[None]:
        if condition is True:
            yield
            return
        test = self.constant(I1, 0) if isinstance(condition, bool) else condition
        origin, then, done = self._block, self._fresh("then"), self._fresh("done")
        initial = [variable.value for variable in carrying]
        self.do(f"br {test}, label %{then}, label %{done}")
        self._start(then)
        yield
        last = self._block
        self.do(f"br label %{done}")
        self._start(done)
        for variable, old in zip(carrying, initial, strict=True):
            sources = f"[{old.name}, %{origin}], [{variable.value.name}, %{last}]"
            variable.value = self.emit(old.type, f"phi {old.type} {sources}")

    @contextmanager
    def repeat(self, carrying: Sequence[Variable] = ()) -> Iterator[Variable]:
        """Run the body, and again for as long as it leaves the yielded condition true."""
        origin, head, done = self._block, self._fresh("loop"), self._fresh("done")
        self.do(f"br label %{head}")
        self._start(head)
        phis = []
        for variable in carrying:
            old = variable.value
            variable.value = self.emit(old.type, f"phi {old.type} [{old.name}, %{origin}]")
            phis.append(len(self._lines) - 1)
        again = Variable(self.constant(I1, 1))
        yield again
        for line, variable in zip(phis, carrying, strict=True):
            self._lines[line] += f", [{variable.value.name}, %{self._block}]"
        self.do(f"br {again.value}, label %{head}, label %{done}")
        self._start(done)

    @contextmanager
    def loop(
        self, start: Index, stop: Index, step: int = 1, carrying: Sequence[Variable] = ()
    ) -> Iterator[Index]:
        """`for index in range(start, stop, step)`"""
        if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
            yield start
            return
        counter = Variable(self.word(start))
        with self.when(start < stop, carrying), self.repeat([counter, *carrying]) as again:
            index = counter.value
            yield index
            counter.value = self.emit(I64, f"add nsw {index}, {step}")
            again.value = counter.value < stop
