"""Keeps a long single-precision scatter from drifting."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from einfuse.planning.bodies import Lookup
from einfuse.planning.steps.step import Space, Step, Value
from einfuse.planning.target import Target


def widen_scatters(steps: Sequence[Step], space: Space, target: Target) -> list[Step]:
    """Any one row may get every term, so past one block of them the table is in double precision."""
    result = []
    for step in steps:
        wide, scatters = step.dtype.doubled, isinstance(step.body, Lookup) and step.body.scatters
        if scatters and wide != step.dtype and space.volume(step.summed) > target.single_sum_terms:
            table = Value(wide, step.result.labels, in_pieces=True, in_memory=True)
            result += [replace(step, dtype=wide, result=table), Step(wide, step.result, (table,))]
        else:
            result.append(step)
    return result
