"""Which labels a step's vectors can lie along."""

from __future__ import annotations

from collections.abc import Iterator

from einfuse.planning.bodies import Lookup, Special
from einfuse.planning.stages.places import Place
from einfuse.planning.steps.step import Space, Step
from einfuse.program.graph import Labels

FULL_RUN_VECTORS = 8
"""A run of this many vectors wastes little on its remainder, so no more labels are added to it."""


def suits(vector: Labels, step: Step) -> bool:
    """Whether the step has these labels, and each of its values has all of them or none."""
    labels = set(vector)
    if isinstance(step.body, Lookup):
        return labels <= set(step.labels)
    if (isinstance(step.body, Special) or step.is_sequential) and labels & set(step.summed):
        return False
    return labels <= set(step.labels) and all(
        len(labels.intersection(value.labels)) in (0, len(labels))
        for value in (step.result, *step.factors)
    )


def endings(labels: Labels, lanes: int, space: Space) -> Iterator[Labels]:
    """The last label, the last two, and so on, until there are enough to fill vectors well."""
    for start in reversed(range(len(labels))):
        yield labels[start:]
        # Only the first label of a vector can be blocked, and a variable one has to be.
        if space.volume(labels[start:]) >= FULL_RUN_VECTORS * lanes or space.is_variable(
            labels[start]
        ):
            return


def runs_of(place: Place, lanes: int, space: Space) -> Iterator[Labels]:
    return endings(place.run, lanes, space)
