"""Stream: one step, straight from and to memory. It takes any strides, so it is the general case."""

from __future__ import annotations

from collections.abc import Iterator

from einfuse.planning.cpu.vectors import runs_of, suits
from einfuse.planning.stages.draft import Action, Draft, Group


def propose(group: Group) -> Iterator[Draft]:
    if len(group.steps) > 1:
        return
    (step,) = group.steps
    factors = list(map(Draft("stream", group).locate, step.factors))
    result = group.destination(step)
    is_copy = step.body is None and len(factors) == 1 and not step.summed and not step.adds
    if result and is_copy and factors[0].labels and set(factors[0].labels) == set(result.labels):
        yield Draft(
            "stream", group, [Action(step.dtype.arithmetic, (result, *factors), finishes=step)]
        )
        return

    lanes = group.lanes(step)
    places = [*factors, result] if result else factors
    vectors = dict.fromkeys(run for place in places for run in runs_of(place, lanes, group.space))
    choices = [
        (vector, lanes)
        for vector in vectors
        if suits(vector, step)
        and (result is None or result.is_aligned_with(vector))
        and not any(group.packing(factor, step, vector) for factor in factors)
    ]
    # One element at a time; a sum with few results still needs several totals in flight.
    may_regroup = step.summed and step.is_plain and not step.is_sequential
    few = may_regroup and group.space.volume(step.result.labels) < 8
    choices.append(((max(step.summed, key=group.space.sizes.__getitem__),) if few else (), 1))
    for vector, width in choices:
        draft = Draft("stream", group)
        draft.add(step, vector, width)
        yield draft
