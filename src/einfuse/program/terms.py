"""Builds Programs. A Term is a node in the making, and a repeated one is made only once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from einfuse import dtypes
from einfuse.dtypes import DType
from einfuse.errors import DTypeError, ShapeError
from einfuse.program import graph
from einfuse.program.graph import EVERYTHING, Axis, Extents, Labels, Node, Program, Span, Window
from einfuse.program.notation import MAX_RANK
from einfuse.program.pointwise import PRIMITIVES

MAX_NODES = 20_000
_REFUSED_KINDS = {
    "numbers": ("bool",),
    "ordered": ("complex",),
    "integers": ("float", "complex"),
    "reals": ("complex",),
    "real numbers": ("bool", "complex"),
    "whole numbers": ("bool", "float", "complex"),
}


class Graph:
    """`promotion` is the rule by which operands of different types find a common one."""

    def __init__(
        self, inputs: Iterable[graph.Input], promotion: dtypes.Promotion = dtypes.NUMPY
    ) -> None:
        self.nodes: list[Node] = list(inputs)
        self.inputs = [Term(self, index) for index in range(len(self.nodes))]
        self.promotion = promotion
        self._known: dict[Node, int] = {}

    def add(self, node: Node, *, unique: bool = False) -> Term:
        index = len(self.nodes) if unique else self._known.setdefault(node, len(self.nodes))
        if index == len(self.nodes):
            if index >= MAX_NODES:
                raise ShapeError(
                    f"the computation has more than {MAX_NODES} operations, which is the limit"
                )
            self.nodes.append(node)
        return Term(self, index)

    def include(self, program: Program, inputs: Sequence[Term]) -> list[Term]:
        """Add another Program's nodes. Gives the term for each of them."""
        terms = list(inputs)
        for node in program.nodes[len(inputs) :]:
            node = renumbered(node, lambda old: terms[old].index)
            # These two look at what they are applied to, which the other Program could not see.
            if isinstance(node, graph.Slice):
                terms.append(Term(self, node.operands[0]).sliced(node.window))
            elif isinstance(node, graph.Assemble) and node.is_update:
                terms.append(
                    Term(self, node.operands[0]).updated(
                        node.windows[1], Term(self, node.operands[1])
                    )
                )
            else:
                terms.append(self.add(node))
        return terms

    def finish(self, results: Sequence[Term]) -> Program:
        """The Program that gives these results, without the nodes that they do not depend on."""
        if (rank := max([term.rank for term in results], default=0)) > MAX_RANK:
            raise ShapeError(f"the result would have {rank} axes; the limit is {MAX_RANK}")
        live = {term.index for term in (*self.inputs, *results)}
        for index in reversed(range(len(self.nodes))):
            if index in live:
                renumbered(self.nodes[index], lambda source: live.add(source) or source)  # type: ignore[func-returns-value]
        numbers = {old: new for new, old in enumerate(sorted(live))}
        nodes = tuple(renumbered(self.nodes[old], numbers.__getitem__) for old in numbers)
        return Program(nodes, tuple(numbers[term.index] for term in results))

    def full(self, value: complex, dtype: DType, shape: Extents = ()) -> Term:
        return self.add(graph.Literal(dtype, len(shape), shape=shape, value=value))

    def common_type(
        self,
        terms: Sequence[Term],
        others: Sequence[tuple[DType, int]] = (),
        numbers: Sequence[complex] = (),
    ) -> DType:
        """For some terms, the types and ranks of some other arrays, and some Python numbers."""
        typed = [*others, *((term.dtype, term.rank) for term in terms if not term.is_weak)]
        numbers = [*numbers, *(term.dtype.python() for term in terms if term.is_weak)]
        if not typed and not numbers:
            return dtypes.FLOAT64
        common = self.promotion.common(typed, numbers)
        is_huge = not typed and any([term.dtype == dtypes.UNSIGNED[8] for term in terms])
        return dtypes.UNSIGNED[8] if is_huge and common.is_integer else common

    def pointwise(
        self, name: str, *operands: Term | complex, parameters: tuple[int, ...] = ()
    ) -> Term:
        operation = PRIMITIVES[name]
        conditions, voters = operands[: operation.conditions], operands[operation.conditions :]
        known = [term for term in voters if isinstance(term, Term)]
        dtype = self.common_type(known, numbers=[n for n in voters if not isinstance(n, Term)])
        if operation.takes in ("inexact", "floats", "reals"):
            promotion = self.promotion
            dtype = (promotion.floating if operation.takes != "inexact" else promotion.inexact)(
                dtype
            )
        if dtype.kind in _REFUSED_KINDS.get(operation.takes, ()):
            raise DTypeError(f"{name} is not defined for {dtype}")
        terms = [self._operand(x, dtypes.BOOL, name) for x in conditions]
        terms += [self._operand(x, dtype, name, is_first=not n) for n, x in enumerate(voters)]
        if name == "conj" and dtype.kind != "complex":
            return terms[0]
        types = (dtypes.BOOL,) * operation.conditions + (dtype,) * len(voters)
        if operation.gives == "bool" and self.promotion.compares_exactly:
            types = _exact_types(terms) or types
        node = graph.Pointwise(
            {"same": dtype, "real": dtype.real, "bool": dtypes.BOOL}[operation.gives],
            max(term.rank for term in terms),
            tuple(term.index for term in terms),
            operation=name,
            types=types,
            parameters=parameters,
        )
        return self.add(node)

    def _operand(
        self, x: Term | complex, dtype: DType, operation: str, *, is_first: bool = False
    ) -> Term:
        if not isinstance(x, Term):
            return self.full(x, dtype)
        is_exact = dtype == dtype.arithmetic or x.dtype.size == 1
        # Torch takes a tensor with no axes for a number only on the right.
        is_scalar = not x.rank and (x.is_weak or not is_first)
        if is_exact or (is_scalar and not self.promotion.rounds_scalars(operation)):
            return x
        return x.astype(dtype)

    def contract(
        self,
        dtype: DType,
        operands: Sequence[Term],
        terms: Sequence[Sequence[int]],
        output: Sequence[int],
        names: Sequence[str] | None = None,
        shape: Extents | None = None,
        **traits: Any,
    ) -> Term:
        count = 1 + max((label for term in (*terms, output) for label in term), default=-1)
        node = graph.Contraction(
            dtype,
            len(output),
            tuple(term.index for term in operands),
            terms=tuple(map(tuple, terms)),
            output=tuple(output),
            names=tuple(names or (f"axis{label}" for label in range(count))),
            shape=shape,
            **traits,
        )
        return self.add(node)

    def assemble(
        self,
        dtype: DType,
        shape: Extents,
        pieces: Sequence[tuple[Term, Window, bool]],
        **traits: Any,
    ) -> Term:
        sources, windows, adds = zip(*pieces, strict=True)
        indices = tuple(term.cast(dtype).index for term in sources)
        return self.add(
            graph.Assemble(
                dtype, len(shape), indices, shape=shape, windows=windows, adds=adds, **traits
            )
        )


def _exact_types(terms: Sequence[Term]) -> tuple[DType, ...]:
    """For a comparison of integers whose common type may not hold them all."""
    kinds = [term.dtype for term in terms]
    if not all([dtype.is_integer for dtype in kinds]):
        return ()
    if dtypes.UNSIGNED[8] in kinds:
        return tuple([(dtypes.SIGNED if t.kind == "int" else dtypes.UNSIGNED)[8] for t in kinds])
    return (dtypes.SIGNED[8],) * len(terms) if any([term.is_weak for term in terms]) else ()


def renumbered(node: Node, number: Callable[[int], int]) -> Node:
    """A node with each mention of another node changed."""

    def axes(extents: Extents) -> Extents:
        return tuple(Axis(number(e.node), e.axis) if isinstance(e, Axis) else e for e in extents)

    node = replace(
        node, operands=tuple(map(number, node.operands)), shape=node.shape and axes(node.shape)
    )
    if isinstance(node, graph.Literal):
        node = replace(node, counted=tuple(Axis(number(n), axis) for n, axis in node.counted))
    return node


@dataclass(frozen=True)
class Term:
    """Each pointwise operation is a method, as in `x.exp()` and `condition.where(a, b)`."""

    graph: Graph
    index: int

    @property
    def node(self) -> Node:
        return self.graph.nodes[self.index]

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def rank(self) -> int:
        return self.node.rank

    @property
    def is_weak(self) -> bool:
        return isinstance(self.node, graph.Input) and self.node.weak

    @property
    def shape(self) -> tuple[Axis, ...]:
        return tuple(Axis(self.index, axis) for axis in range(self.rank))

    @property
    def labels(self) -> Labels:
        return tuple(range(self.rank))

    def __getattr__(self, name: str) -> Callable[..., Term]:
        if name not in PRIMITIVES:
            raise AttributeError(name)
        return partial(self.graph.pointwise, name, self)

    def __add__(self, other: Term | complex) -> Term:
        return self.add(other)

    def __sub__(self, other: Term | complex) -> Term:
        return self.subtract(other)

    def __rsub__(self, other: complex) -> Term:
        return self.graph.pointwise("subtract", other, self)

    def __mul__(self, other: Term | complex) -> Term:
        return self.multiply(other)

    def __truediv__(self, other: Term | complex) -> Term:
        return self.divide(other)

    def __rtruediv__(self, other: complex) -> Term:
        return self.graph.pointwise("divide", other, self)

    def __neg__(self) -> Term:
        return self.negative()

    def cast(self, dtype: DType) -> Term:
        """A cast from complex to real keeps the real part."""
        return (
            self
            if dtype == self.dtype
            else self.graph.contract(dtype, [self], [self.labels], self.labels)
        )

    def astype(self, dtype: DType) -> Term:
        """A cast that rounds, though half precision is otherwise held in float32 within a kernel."""
        return self.cast(dtype) if dtype in (self.dtype, dtype.arithmetic) else self.rounded(dtype)

    def rounded(self, half: DType) -> Term:
        exact = self.dtype.real.arithmetic if self.dtype.is_inexact else dtypes.FLOAT64
        node = graph.Pointwise(
            half, self.rank, (self.index,), operation=f"round_to_{half}", types=(exact,)
        )
        return self.graph.add(node)

    @property
    def mT(self) -> Term:
        return self.permuted((*self.labels[:-2], self.rank - 1, self.rank - 2))

    def permuted(self, axes: Sequence[int]) -> Term:
        return self.graph.contract(self.dtype, [self], [self.labels], axes)

    def fitted(self, shape: Extents, *, rigid: bool = False) -> Term:
        """Broadcast to a shape; or, unless `rigid`, summed down to one that was broadcast to its own."""
        if shape == self.shape:
            return self
        if rigid and (extra := self.rank - len(shape)) > 0:
            return self.fitted((1,) * extra + shape, rigid=True).sliced(
                (0,) * extra + (EVERYTHING,) * len(shape)
            )
        count = max(self.rank, len(shape))
        labels, output = range(count - self.rank, count), range(count - len(shape), count)
        return self.graph.contract(
            self.dtype, [self], [labels], output, shape=shape, rigid_output=rigid
        )

    def sliced(self, window: Window) -> Term:
        if all(entry == EVERYTHING for entry in window):
            return self
        source = self.node
        if isinstance(source, graph.Assemble):
            # Reading back what was last written there needs nothing else of the array.
            for operand, written, adds in reversed(
                list(zip(source.operands, source.windows, source.adds, strict=True))
            ):
                if written == window and not adds:
                    return Term(self.graph, operand)
                if all(entry == EVERYTHING for entry in written) and not adds:
                    return Term(self.graph, operand).sliced(window)
                if not are_apart(written, window):
                    break
        rank = sum(not isinstance(entry, int) for entry in window)
        return self.graph.add(graph.Slice(self.dtype, rank, (self.index,), window=window))

    def reshaped(self, shape: Extents) -> Term:
        return self.graph.add(graph.Reshape(self.dtype, len(shape), (self.index,), shape=shape))

    def updated(self, window: Window, values: Term) -> Term:
        """A copy with `values`, which have the window's shape, written into it."""
        node, whole = self.node, (EVERYTHING,) * self.rank
        if window == whole:
            return values.cast(self.dtype)
        pieces: list[tuple[Term, Window, bool]] = [(self, whole, False)]
        if isinstance(node, graph.Assemble):
            earlier = zip(node.operands, node.windows, node.adds, strict=True)
            pieces = [(Term(self.graph, n), w, adds) for n, w, adds in earlier if w != window]
        elif isinstance(node, graph.Literal) and node.value == 0:
            pieces = []
        extents = node.shape if isinstance(node, graph.Assemble | graph.Literal) else self.shape
        return self.graph.assemble(self.dtype, extents or (), [*pieces, (values, window, False)])

    def gathered(self, indices: Term, batch: int = 0, *, wraps: bool = False) -> Term:
        rank = indices.rank + self.rank - batch - 1
        return self.graph.add(
            graph.Gather(self.dtype, rank, (self.index, indices.index), batch=batch, wraps=wraps)
        )

    def scattered(
        self, indices: Term, shape: Extents, batch: int = 0, *, wraps: bool = False
    ) -> Term:
        operands = self.index, indices.index
        return self.graph.add(
            graph.Scatter(self.dtype, len(shape), operands, shape=shape, batch=batch, wraps=wraps)
        )


def are_apart(one: Window, other: Window) -> bool:
    """Whether two windows share no element, whatever the shape."""

    def bounds(entry: int | Span) -> tuple[int, float] | None:
        start, stop, step = entry if isinstance(entry, Span) else (entry, entry + 1, 1)
        if (start or 0) < 0 or (stop or 0) < 0 or (step or 1) < 0:
            return None
        return start or 0, float("inf") if stop is None else stop

    axes = zip(
        *([bounds(e) for e in window if e is not None] for window in (one, other)), strict=True
    )
    return any(a is not None and b is not None and (a[1] <= b[0] or b[1] <= a[0]) for a, b in axes)
