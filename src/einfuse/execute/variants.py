"""Decides which extents a kernel fixes, and when a kernel will do for other sizes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import chain
from math import log2
from typing import NamedTuple

from einfuse.caches import budgeted
from einfuse.planning.plan import Requirements
from einfuse.planning.signature import Layout, Signature, make_signature
from einfuse.planning.sizes import evaluate
from einfuse.planning.target import Settings
from einfuse.program.dimensions import Dimensions
from einfuse.program.graph import Program
from einfuse.runtime.kernels import Recipe

SMALL_EXTENT = 16
"""Up to this, knowing an extent makes a kernel several times faster."""
LARGE_EXTENT = 512
"""Past this, an extent is an argument from the first call."""
LARGE_BATCH = 64
"""The same, for the first axis of a result."""
PATIENCE = 4
"""After this many kernels, larger extents that have changed become arguments. After twice as many,
small ones do too."""
MAX_VARIANTS = 32
REPLAN_FACTOR = 32
"""A plan serves sizes within this factor of those that it was made for."""
HUGE_BATCH = 1 << 16
"""Past this, the size of a lone batch no longer changes the plan."""


class Variant(NamedTuple):
    dimensions: Dimensions
    variable: frozenset[int]
    recipe: Recipe


class Specialiser:
    """The kernels of one Program."""

    def __init__(self, program: Program, settings: Settings) -> None:
        self.program, self.settings = program, settings
        self.variants: list[Variant] = []
        self.generic_cycles = 0.0
        """Spent on the generic kernel, for want of one of these."""

    def choose(self, dimensions: Dimensions, layouts: Sequence[Layout]) -> tuple[Recipe, list[int]]:
        """A recipe that is right for this call, and the values of its symbols."""
        if found := self._reuse(dimensions, layouts):
            return found
        variant = self._new_variant(dimensions, layouts)
        self.variants = [*self.variants[1 - MAX_VARIANTS :], variant]
        return variant.recipe, list(variant.recipe.values)

    def has(self, dimensions: Dimensions, layouts: Sequence[Layout]) -> bool:
        """Whether a call would need no compiling."""
        is_known = self._reuse(dimensions, layouts) is not None
        return is_known or self._new_variant(dimensions, layouts).recipe.is_cached()

    def _reuse(
        self, dimensions: Dimensions, layouts: Sequence[Layout]
    ) -> tuple[Recipe, list[int]] | None:
        signatures: dict[frozenset[int], tuple[Signature, list[int]]] = {}

        def signature_for(variable: frozenset[int]) -> tuple[Signature, list[int]]:
            if variable not in signatures:
                signatures[variable] = make_signature(self.program, dimensions, layouts, variable)
            return signatures[variable]

        for planned, variable, recipe in self.variants:
            if planned.axes == dimensions.axes and _is_near(planned, dimensions, variable):
                signature, values = signature_for(variable)
                if signature == recipe.signature and self._admits(recipe.requirements(), values):
                    return recipe, values
        return None

    def _new_variant(self, dimensions: Dimensions, layouts: Sequence[Layout]) -> Variant:
        variable = self._variable(dimensions)
        signature, values = make_signature(self.program, dimensions, layouts, variable)
        return Variant(dimensions, variable, Recipe(self.program, signature, values, self.settings))

    def _admits(self, needs: Requirements, values: Sequence[int]) -> bool:
        value, limit = partial(evaluate, values=values), self.settings.memory_limit
        fits = limit is None or needs.offsets(value)[-1] <= limit
        return fits and all(low <= value(size) <= high for size, low, high in needs.ranges)

    def _variable(self, dimensions: Dimensions) -> frozenset[int]:
        extents, earlier = dimensions.extents, self.variants
        leading = {axes[0] for result in self.program.results if (axes := dimensions.axes[result])}
        variable = {
            d
            for d, extent in enumerate(extents)
            if extent > (LARGE_BATCH if d in leading else LARGE_EXTENT)
        }
        is_tiny = max(extents) <= SMALL_EXTENT
        for before, was_variable, _ in earlier:
            pairs = zip(chain(*dimensions.axes), chain(*before.axes), strict=True)
            moved = [(d, old) for d, old in pairs if extents[d] != before.extents[old]]
            changed = {d for d, old in moved if d not in variable or old not in was_variable}
            # One extent that changes on its own is most likely a batch.
            alone = len(changed) == 1
            for d in changed:
                if extents[d] > SMALL_EXTENT:
                    opens = alone or len(earlier) >= PATIENCE
                else:
                    opens = (alone and (d in leading or is_tiny)) or len(earlier) >= 2 * PATIENCE
                if opens and extents[d] > 1:
                    variable = variable | {d}
        return frozenset(variable - dimensions.fixed)


@budgeted(1024)
def specialiser(program: Program, settings: Settings) -> Specialiser:
    return Specialiser(program, settings)


def _is_near(one: Dimensions, other: Dimensions, variable: frozenset[int]) -> bool:
    planned, actual = one.extents, other.extents
    if any(
        n != m for d, (n, m) in enumerate(zip(planned, actual, strict=True)) if d not in variable
    ):
        return False
    if 0 in (actual[d] for d in variable):
        return False
    cap = HUGE_BATCH if len(variable) == 1 else max(*planned, *actual)
    distance = sum(abs(log2(min(planned[d], cap) / min(actual[d], cap))) for d in variable)
    return distance <= log2(REPLAN_FACTOR)
