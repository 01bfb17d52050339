"""Lowers a contraction to steps: products of a few values, summed over some labels."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod

from einfuse.dtypes import DType
from einfuse.planning.plan import View
from einfuse.planning.sizes import Size, expected
from einfuse.program.graph import Label, Labels, Path

MAX_FACTORS = 4
"""More factors in a step save a trip through scratch, and crowd the registers."""


@dataclass(frozen=True, eq=False)
class Value:
    """An operand or result, which has a view, or an intermediate, which the planner places."""

    dtype: DType
    labels: Labels
    view: View | None = None


@dataclass(frozen=True, eq=False)
class Step:
    dtype: DType
    result: Value
    factors: tuple[Value, ...]

    @cached_property
    def summed(self) -> Labels:
        found = unique(label for factor in self.factors for label in factor.labels)
        return tuple(label for label in found if label not in self.result.labels)

    @cached_property
    def labels(self) -> Labels:
        return self.result.labels + self.summed


@dataclass
class Space:
    """The labels of a Plan."""

    extents: dict[Label, Size] = field(default_factory=dict)
    names: dict[Label, str] = field(default_factory=dict)
    sizes: dict[Label, int] = field(default_factory=dict)
    """The extents that the call being planned has."""

    def add(self, name: str, extent: Size) -> Label:
        label = len(self.extents)
        self.extents[label], self.names[label], self.sizes[label] = extent, name, expected(extent)
        return label

    def volume(self, labels: Iterable[Label]) -> int:
        return prod([self.sizes[label] for label in labels])

    def is_variable(self, label: Label) -> bool:
        return not isinstance(self.extents[label], int)

    def spell(self, step: Step) -> str:
        *factors, result = (
            " ".join(self.names[label] for label in value.labels)
            for value in (*step.factors, step.result)
        )
        return f"{', '.join(factors)} -> {result}"


def unique(labels: Iterable[Label]) -> Labels:
    return tuple(dict.fromkeys(labels))


def stored(view: View) -> Value:
    """The value that a view holds, with its labels from the largest stride to the smallest."""
    labels = sorted(view.strides, key=lambda label: -abs(expected(view.strides[label])))
    return Value(view.dtype, tuple(labels), view)


def simplify(views: Sequence[View], space: Space) -> list[View]:
    """Drop broadcast axes, and merge labels that are adjacent in every view. The result is first."""
    layouts = [dict(view.strides) for view in views]
    holders: dict[Label, list[dict[Label, Size]]] = defaultdict(list)
    for strides in layouts:
        for label in strides:
            holders[label].append(strides)
    for label, holding in holders.items():
        # One view keeps even a broadcast label, so that its terms are still counted.
        holders[label] = [strides for strides in holding if strides[label] != 0] or holding[:1]
        for strides in holding:
            if not any(strides is holder for holder in holders[label]):
                del strides[label]

    pending = list(holders)
    while pending:
        inner = pending.pop()
        holding = holders.get(inner, [])
        for outer in list(holding[0]) if holding else ():
            if (
                outer != inner
                and len(holders[outer]) == len(holding)
                and all(s.get(outer) == s[inner] * space.extents[inner] for s in holding)
            ):
                name = space.names[outer] + space.names[inner]
                merged = space.add(name, space.extents[outer] * space.extents[inner])
                for strides in holding:
                    strides[merged] = strides.pop(inner)
                    del strides[outer]
                holders[merged] = holders.pop(inner)
                del holders[outer]
                pending.append(merged)
                break
    return [replace(view, strides=strides) for view, strides in zip(views, layouts, strict=True)]


def sum_lone_labels(
    dtype: DType, result: Value, operands: Sequence[Value]
) -> tuple[list[Step], list[Value]]:
    """Steps that sum the labels which only one operand has, and the operands that are left."""
    uses = Counter(label for value in (result, *operands) for label in value.labels)
    steps, remaining = [], list(operands)
    for position, operand in enumerate(operands):
        kept = tuple(label for label in operand.labels if uses[label] > 1)
        if kept != operand.labels and len(operands) > 1:
            remaining[position] = Value(dtype, kept)
            steps.append(Step(dtype, remaining[position], (operand,)))
    return steps, remaining


def follow_path(dtype: DType, result: Value, operands: Sequence[Value], path: Path) -> list[Step]:
    """One step for each pair that the path multiplies, with plain products folded into their users."""
    uses = Counter(label for value in (result, *operands) for label in value.labels)
    pool = list(operands)
    makers: dict[Value, Step] = {}

    def multiply(factors: list[Value], *, last: bool) -> Value:
        uses.subtract(label for factor in factors for label in factor.labels)
        labels = unique(label for factor in factors for label in factor.labels)
        value = result if last else Value(dtype, tuple(label for label in labels if uses[label]))
        uses.update(value.labels)
        for factor in list(factors):
            maker = makers.get(factor)
            if (
                maker is not None
                and not maker.summed
                and len(factor.labels) == len(labels)
                and len(factors) + len(maker.factors) - 1 <= MAX_FACTORS
            ):
                factors.remove(factor)
                factors[:0] = makers.pop(factor).factors
        makers[value] = Step(dtype, value, tuple(factors))
        return value

    for positions in path:
        first, *others = (pool[position] for position in positions)
        for position in sorted(positions, reverse=True):
            del pool[position]
        for other in others:
            first = multiply([first, other], last=not pool and other is others[-1])
        pool.append(first)
    if result not in makers:
        multiply(pool, last=True)
    return list(makers.values())
