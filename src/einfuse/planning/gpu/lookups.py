"""Makes gathers and scatters safe for thousands of threads that run in any order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from einfuse.dtypes import SIGNED
from einfuse.planning.bodies import Constant, Lookup, Tally
from einfuse.planning.sizes import product
from einfuse.planning.steps.step import Space, Step, Value

WORD_TYPE = SIGNED[8]


def parallel_lookups(steps: Sequence[Step], space: Space) -> list[Step]:
    """Each lookup checks its own indices, so only those that none reads need a pass of their own."""
    checked = {step.after for step in steps}
    checked -= {s.factors[0] for s in steps if s.limit is not None and s.result not in checked}
    result: list[Step] = []
    for step in steps:
        if isinstance(step.body, Lookup) and step.body.scatters:
            result += _tallied(step, step.body, space)
        elif step.limit is None or step.result not in checked:
            result.append(replace(step, after=None))
    return result


def _tallied(step: Step, lookup: Lookup, space: Space) -> Iterator[Step]:
    """Atomic additions of floats round differently from run to run. Those of integers do not."""
    dtype, labels = step.dtype, step.result.labels
    word = space.add("word", dtype.parts * Tally.words(dtype))
    # Here an element's words share a sector, while a row of any one word is still contiguous.
    at = labels.index(lookup.label) + 1
    table = Value(WORD_TYPE, (*labels[:at], word, *labels[at:]), in_pieces=True, in_memory=True)
    add = Tally("add", lookup, word, product(space.extents[label] for label in step.summed))

    yield Step(WORD_TYPE, table, (), Constant(WORD_TYPE, 0))
    if dtype.is_inexact:
        yield Step(dtype, table, step.factors, replace(add, phase="measure"))
    yield Step(dtype, table, step.factors, add)
    yield Step(dtype, step.result, (table,), replace(add, phase="settle"))
