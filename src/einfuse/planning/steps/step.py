"""Steps, which the planner arranges: a body at each point of some labels, reduced over a few."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

from einfuse.dtypes import DType
from einfuse.planning.bodies import Body, Lookup, Sparse, Special, Tally, applications
from einfuse.planning.plan import View
from einfuse.planning.sizes import Size, expected, product
from einfuse.program.graph import Label, Labels, Path
from einfuse.program.pattern import Pattern

type Position = tuple[Size, dict[Label, Size]]
"""Along one axis: an offset, and how far each label moves."""


@dataclass(eq=False)
class Value:
    """An argument, which has a view; an intermediate, which the planner places; or part of one."""

    dtype: DType
    labels: Labels
    view: View | None = None
    base: Value | None = None
    index: dict[Label, Position] = field(default_factory=dict)
    """For each label of the base, where in it this value lies."""
    in_pieces: bool = False
    """Whether it is written by more than one step, or through other values."""
    in_memory: bool = False
    """Whether all of it must exist before any of it is read."""
    pattern: tuple[Pattern, tuple[Label | None, ...]] | None = None
    """For a sparse constant, its elements and the label of each of its axes."""

    @property
    def whole(self) -> Value:
        return self.base or self

    @property
    def owner(self) -> object:
        """What two values must share to be able to overlap."""
        return self.view.buffer if self.view else self.whole

    @property
    def is_movable(self) -> bool:
        """Whether it is a whole intermediate, made by one step, that can be kept anywhere."""
        return self.view is None and self.base is None and not (self.in_pieces or self.in_memory)

    def passes(self, label: Label) -> bool:
        """Whether a block of this label here is the same block of it in the whole."""
        if self.base is None:
            return label in self.labels
        uses = sum(label in moves for _, moves in self.index.values())
        return uses == 1 and self.index.get(label) == (0, {label: 1})


@dataclass(frozen=True, eq=False)
class Step:
    dtype: DType
    result: Value
    factors: tuple[Value, ...]
    body: Body = None
    reduction: str = "add"
    adds: bool = False
    """Whether it adds to what the result holds."""
    path: Path | None = None
    """For a product of many factors, the order that the caller chose."""
    sequence: Labels = ()
    """Labels whose terms, where it sums them, are added one by one. The outermost comes first."""
    limit: Size | None = None
    """Its result is the largest of some indices, and the call must fail unless that is below this."""
    after: Value | None = None
    """The result of such a step, which it must wait for."""

    @cached_property
    def core(self) -> Labels:
        return self.body.core if isinstance(self.body, Special) else ()

    @cached_property
    def summed(self) -> Labels:
        found = unique(label for factor in self.factors for label in factor.labels)
        found = unique((*[label for label in self.sequence if label in found], *found))
        return tuple(n for n in found if n not in self.result.labels and n not in self.core)

    @cached_property
    def labels(self) -> Labels:
        """Those outside the core."""
        return tuple(label for label in self.result.labels if label not in self.core) + self.summed

    @cached_property
    def widest(self) -> DType:
        """The type that decides how many lanes its vectors have."""
        types = [dtype for node in applications(self.body) for dtype in node.types]
        return max((t.arithmetic for t in (self.dtype, *types)), key=lambda dtype: dtype.real.size)

    @property
    def is_sequential(self) -> bool:
        return bool(self.sequence and self.summed)

    @property
    def is_plain(self) -> bool:
        return not isinstance(self.body, Special) and self.limit is None


@dataclass
class Space:
    """The labels of a Plan."""

    extents: dict[Label, Size] = field(default_factory=dict)
    names: dict[Label, str] = field(default_factory=dict)
    sizes: dict[Label, int] = field(default_factory=dict)
    """The extents that the call being planned has."""

    def add(self, name: str, extent: Size) -> Label:
        label = len(self.extents)
        self.names[label] = name
        self.resize(label, extent)
        return label

    def resize(self, label: Label, extent: Size) -> None:
        self.extents[label], self.sizes[label] = extent, expected(extent)

    def copy(self) -> Space:
        return Space(dict(self.extents), dict(self.names), dict(self.sizes))

    def volume(self, labels: Iterable[Label]) -> int:
        return prod([self.sizes[label] for label in labels])

    def size(self, labels: Iterable[Label]) -> Size:
        """Their volume in any call."""
        return product(self.extents[label] for label in labels)

    def is_variable(self, label: Label) -> bool:
        return not isinstance(self.extents[label], int)

    def spell(self, step: Step) -> str:
        *factors, result = (
            " ".join(self.names[label] for label in value.labels)
            for value in (*step.factors, step.result)
        )
        verbs = [node.operation for node in applications(step.body)][::-1]
        if isinstance(step.body, Sparse):
            verbs = [f"{step.body.terms} non-zeros"]
        elif isinstance(step.body, Tally):
            verbs = [f"scatter: {step.body.phase}"]
        elif isinstance(step.body, Special):
            scatters = isinstance(step.body, Lookup) and step.body.scatters
            verbs = [
                "scatter" if scatters else "gather" if isinstance(step.body, Lookup) else "invert"
            ]
        verbs += (
            ["check indices"]
            if step.limit is not None
            else [step.reduction] * (step.reduction != "add")
        )
        return f"{', '.join(factors)} -> {result}" + (f"  ({', '.join(verbs)})" if verbs else "")


def unique(labels: Iterable[Label]) -> Labels:
    return tuple(dict.fromkeys(labels))


def by_stride(strides: Mapping[Label, Size]) -> Labels:
    """From the largest stride to the smallest."""
    return tuple(sorted(strides, key=lambda label: -abs(expected(strides[label]))))


def stored(view: View) -> Value:
    """The value that a view holds."""
    return Value(view.dtype, by_stride(view.strides), view)
