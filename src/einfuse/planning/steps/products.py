"""Splits products of many factors into pairs, and makes any product that recurs only once."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import prod

from einfuse.planning.bodies import Sparse, body_cycles
from einfuse.planning.steps.order import (
    ELEMENT_WEIGHTS,
    Merges,
    follow_path,
    propose_orders,
    rerooted,
)
from einfuse.planning.steps.step import Space, Step, Value, unique
from einfuse.program.graph import Label

_NON_ZEROS = -1
"""Stands for all the labels of a sparse constant while an order is sought."""


def pairwise_variants(steps: Sequence[Step], space: Space) -> Iterator[list[Step]]:
    """The steps with their products split up, in each of a few promising orders."""
    orders = _Orders(space)
    options = [orders.candidates(step) if is_product(step) else [()] for step in steps]
    # With several different networks, trying each one's orders together would prove little.
    for variant in range(max(map(len, options), default=1) if orders.searches <= 1 else 1):
        splitter = _Splitter()
        for step, candidates in zip(steps, options, strict=True):
            splitter.split(step, candidates[min(variant, len(candidates) - 1)])
        yield splitter.steps


def is_product(step: Step) -> bool:
    return step.body is None and step.reduction == "add" and bool(step.factors)


def _sparse_factor(factors: Sequence[Value]) -> Value | None:
    """The constant with the most zeros to skip. Any other is read as a dense array."""
    found = [
        (f.pattern[0].count - prod(f.pattern[0].shape), n)
        for n, f in enumerate(factors)
        if f.pattern
    ]
    return factors[min(found)[1]] if found else None


class _Orders:
    def __init__(self, space: Space) -> None:
        self.space, self.searches = space, 0
        self.networks: dict[object, tuple[list[frozenset[Label]], list[Merges]]] = {}

    def candidates(self, step: Step) -> list[Merges]:
        if step.path:
            return [follow_path(step.path, len(step.factors))]
        tensors = [frozenset(value.labels) for value in (*step.factors, step.result)]
        if sparse := _sparse_factor(step.factors):
            return self._around_sparse(step, tensors, sparse)
        key = frozenset(Counter(tensors).items())
        if key not in self.networks:
            self.networks[key] = tensors, self._search(step, tensors, self.space.sizes)
        original, orders = self.networks[key]
        numbers = defaultdict(list)
        for number, labels in reversed(list(enumerate(original))):
            numbers[labels].append(number)
        leaves = [numbers[labels].pop() for labels in tensors]
        return orders if original == tensors else [rerooted(merges, leaves) for merges in orders]

    def _search(
        self, step: Step, tensors: list[frozenset[Label]], sizes: dict[Label, int]
    ) -> list[Merges]:
        # A label that only one factor has is summed before anything else.
        uses = Counter(label for labels in tensors for label in labels)
        *factors, result = ([label for label in labels if uses[label] > 1] for labels in tensors)
        orders = propose_orders(result, factors, sizes)
        self.searches += len(orders) > 1
        return (
            orders if len(factors) <= 12 else sorted(orders, key=lambda m: self._work(step, m))[:1]
        )

    def _around_sparse(
        self, step: Step, tensors: list[frozenset[Label]], sparse: Value
    ) -> list[Merges]:
        """Orders for the constant as if it were dense, and as if its non-zeros were one label."""
        assert sparse.pattern is not None
        own = frozenset(sparse.labels)
        listed = [labels - own | {_NON_ZEROS} if labels & own else labels for labels in tensors]
        sizes = self.space.sizes | {_NON_ZEROS: max(sparse.pattern[0].count, 1)}
        orders = dict.fromkeys(
            self._search(step, tensors, sizes) + self._search(step, listed, sizes)
        )
        return sorted(orders, key=lambda merges: self._work(step, merges))[:3]

    def _work(self, step: Step, merges: Merges) -> float:
        splitter, volume = _Splitter(), self.space.volume
        splitter.split(step, merges)
        return sum(
            2 * volume(s.labels) * body_cycles(s.body, s.dtype, len(s.factors))
            + ELEMENT_WEIGHTS[0] * volume(s.result.labels)
            for s in splitter.steps
        )


class _Splitter:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.made: dict[object, Value] = {}

    def split(self, step: Step, merges: Merges) -> None:
        if not is_product(step):
            self.steps.append(step)
            return
        sparse = _sparse_factor(step.factors)
        uses = Counter(label for value in (step.result, *step.factors) for label in value.labels)

        def multiply(factors: list[Value]) -> list[Value]:
            """One value, or the factors as they are while the sparse constant is not summed out."""
            own = Counter(label for factor in factors for label in factor.labels)
            kept = tuple(label for label in own if uses[label] > own[label])
            if sparse in factors and set(kept) & set(sparse.labels) - set(step.result.labels):
                return factors
            uses.subtract(own)
            uses.update(kept)
            key = step.dtype, frozenset(Counter(factors).items()), frozenset(kept), step.sequence
            if key not in self.made:
                self.made[key] = Value(step.dtype, kept)
                made = Step(step.dtype, self.made[key], tuple(factors), sequence=step.sequence)
                self._add(made, sparse)
            return [self.made[key]]

        pool = [
            multiply([factor])
            if merges and factor is not sparse and any(uses[label] == 1 for label in factor.labels)
            else [factor]
            for factor in step.factors
        ]
        for one, other in merges[:-1]:
            pool.append(multiply(pool[one] + pool[other]))
        last = [factor for position in (merges[-1] if merges else [0]) for factor in pool[position]]
        self._add(replace(step, factors=tuple(last), path=None), sparse)

    def _add(self, step: Step, sparse: Value | None) -> None:
        if sparse is not None and sparse in step.factors:
            others = list(step.factors)
            others.remove(sparse)
            step = replace(step, factors=tuple(others), body=_sparse_body(sparse, step.result))
        self.steps.append(step)


def _sparse_body(sparse: Value, result: Value) -> Sparse:
    assert sparse.pattern is not None
    pattern, axes = sparse.pattern
    labels = unique(label for label in axes if label is not None)
    core = tuple(sorted(labels, key=lambda label: label not in result.labels))
    kept = sum(label in result.labels for label in core)
    first = [axes.index(label) for label in core]
    repeats = [(axis, axes.index(label)) for axis, label in enumerate(axes) if label is not None]
    terms = defaultdict(list)
    for position, value in pattern.elements():
        if all(position[one] == position[other] for one, other in repeats):
            where = tuple(position[axis] for axis in first)
            terms[where[:kept]].append((where, value))
    places = product(*(range(pattern.shape[axis]) for axis in first[:kept]))
    rows = tuple((place, tuple(terms.get(place, ()))) for place in places)
    return Sparse(core, rows, sum(map(len, terms.values())))
