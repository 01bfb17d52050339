"""Some pending values written out in order, and the Program that they make."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property, reduce
from typing import Any

from einfuse import caches
from einfuse.program import graph
from einfuse.program.graph import Program
from einfuse.program.matrices import sharing_eliminations
from einfuse.program.seams import cut_along_seams
from einfuse.program.terms import Graph, Term
from einfuse.tracing import repeats
from einfuse.tracing.values import Outcome, Value

PRODUCT_WEIGHT = 8
"""A sum of products takes as long to plan and compile as so many pointwise operations."""
_ENTRY_BYTES = 120


type Result = tuple[int, tuple[int, ...] | None]
"""A slot, and the order of its axes in memory."""


class Tape:
    """It holds no arrays, and serves any run of the same operations, whatever their sizes."""

    def __init__(
        self, values: Sequence[Value], results: Sequence[Result], slots: dict[Value, int]
    ) -> None:
        self.inputs = [slot for value, slot in slots.items() if not value.operands]
        self.entries = [(v.outcome, slots[v], [slots[x] for x in v.operands]) for v in values]
        self._described = [value.form.input for value in slots if not value.operands]
        self._results = results
        self.has_doubt = any([value.outcome.has_doubt for value in values])
        """Whether its last result says if the library must redo some calls."""
        self.sites: dict[Hashable, Any] = {}
        """For each set of options."""

    @cached_property
    def program(self) -> Program:
        """Its results are the roots, with their axes outermost first; then any others that must run."""
        g = Graph(self._described)
        terms = dict(zip(self.inputs, g.inputs, strict=True))
        doubts: list[Term] = []
        for outcome, slot, operands in self.entries:
            piece = outcome.fragment.program
            included = g.include(piece, [terms[n] for n in operands])
            terms[slot] = included[piece.results[0]]
            if outcome.has_doubt:
                doubts.append(included[piece.results[1]])
        results = [
            terms[slot].permuted(order) if order else terms[slot] for slot, order in self._results
        ]
        fallible = [terms[slot] for outcome, slot, _ in self.entries if outcome.can_fail]
        doubts = doubts and [reduce(Term.__add__, doubts)]
        program = g.finish([*results, *_unused(fallible, results), *doubts])
        return cut_along_seams(sharing_eliminations(program))

    @cached_property
    def kinds(self) -> list[Hashable]:
        return [kind_of(outcome) for outcome, _, _ in self.entries]

    @cached_property
    def cuts(self) -> list[int]:
        """Where it must be cut, for being too long."""
        return repeats.cuts(self.kinds, self._weights)

    @cached_property
    def cuts_at_each_pass(self) -> list[int]:
        return repeats.cuts(self.kinds, self._weights, always=True)

    @cached_property
    def skeleton(self) -> Hashable:
        """What stays the same when only positions and counts change; or None, if it has neither."""
        roles = {outcome.role for outcome, _, _ in self.entries}
        if roles <= {"value", "view"} and not self.cuts_at_each_pass:
            return None
        names = {slot: outcome.name for outcome, slot, _ in self.entries}
        rows = zip(self.kinds, self.entries, strict=True)
        return frozenset(
            [(kind, names.get(n)) for kind, (_, _, operands) in rows for n in operands]
        )

    @cached_property
    def _weights(self) -> list[int]:
        return [
            sum(map(_weight, outcome.fragment.program.nodes)) or 1 for outcome, _, _ in self.entries
        ]


def kind_of(outcome: Outcome) -> Hashable:
    """Equal for passes of a loop that could share a kernel, though their positions differ."""
    return outcome.fragment if outcome.role == "value" else (outcome.name, outcome.form.input)


def _weight(node: graph.Node) -> int:
    if isinstance(node, graph.Contraction):
        return PRODUCT_WEIGHT * (len(node.operands) - 1)
    return PRODUCT_WEIGHT * isinstance(node, graph.Invert)


def _unused(terms: Sequence[Term], results: Sequence[Term]) -> list[Term]:
    if not terms:
        return []
    needed = Program(tuple(terms[0].graph.nodes), tuple([term.index for term in results])).needed
    return [term for term in terms if term.index not in needed]


_tapes: dict[tuple[Any, ...], Tape] = {}
caches.on_clear.append(_tapes.clear)


def write_out(
    values: Sequence[Value], roots: Sequence[Value], *, in_order: bool = True
) -> tuple[Tape, list[Value]]:
    """The tape for the cone of some roots, and the known values that it reads."""
    slots: dict[Value, int] = {}
    words: list[Any] = []
    for value in values:
        words.append(value.outcome.fragment)
        for operand in value.operands:
            words.append(slots.setdefault(operand, len(slots)))  # noqa: PERF401
        slots[value] = len(slots)
    results = [(slots[root], root.form.axis_order if in_order else None) for root in roots]
    words += results
    if (tape := _tapes.get(key := tuple(words))) is None:
        caches.charge(_ENTRY_BYTES * len(words))
        tape = _tapes[key] = Tape(values, results, slots)
    numbered = list(slots)
    return tape, [numbered[slot] for slot in tape.inputs]
