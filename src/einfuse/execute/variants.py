"""Decides which extents a kernel fixes, and when a kernel will do for other sizes.

A call's bits must not depend on the calls before it. So earlier calls count only for a Program that
every plan rounds alike. For any other, the plan follows from this call's sizes alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from math import log2, prod
from typing import NamedTuple

from einfuse.caches import budgeted
from einfuse.errors import AllocationError
from einfuse.planning.sequencing import sequenced
from einfuse.planning.signature import Layout, Signature, make_signature
from einfuse.planning.sizes import Known, evaluate, power_of_two, round_up
from einfuse.planning.target import Settings
from einfuse.program.dimensions import Dimensions
from einfuse.program.graph import Program, Scatter
from einfuse.runtime.kernels import Recipe

SMALL_EXTENT = 16
"""Up to this, knowing an extent makes a kernel several times faster."""
LARGE_EXTENT = 512
"""Past this, an extent is always an argument."""
LARGE_BATCH = 64
"""The same, for the first axis of a result; and, where earlier calls do not count, for a ragged one."""
EVEN_EXTENT = 16
"""An extent is ragged unless it is a multiple of this. One that keeps changing usually is."""
PATIENCE = 4
"""After this many kernels, larger extents that have changed become arguments. After twice as many,
small ones do too."""
MAX_VARIANTS = 32
REPLAN_FACTOR = 32
"""A plan serves sizes within this factor of those that it was made for."""
HUGE_BATCH = 1 << 16
"""Past this, the size of a lone batch no longer changes the plan."""
COARSE_OCTAVES, LIGHT_WORK = 4, 1 << 24
"""A call that stays under so much work, and in cache, has its sizes rounded by so many octaves."""
FINE_STEPS, MANY_BLOCKS = 8, 4096
"""Any other has so many sizes to an octave, until an extent is so long that its blocks even out."""
LONG_EXTENT = 8192
"""A longer one is rounded coarsely in any call, since it hardly changes the plan."""

type Choice = tuple[Recipe, list[int]]
"""A recipe that is right for a call, and the values of its symbols."""


class Variant(NamedTuple):
    dimensions: Dimensions
    variable: frozenset[int]
    recipe: Recipe


class Specialiser:
    """The kernels of one Program."""

    def __init__(self, program: Program, settings: Settings) -> None:
        self.program, self.settings = program, settings

    def choose(self, dimensions: Dimensions, layouts: Sequence[Layout]) -> Choice:
        raise NotImplementedError

    def _admits(self, recipe: Recipe, values: Sequence[int]) -> bool:
        needs, limit = recipe.requirements(), self.settings.memory_limit
        value = partial(evaluate, values=values)
        fits = limit is None or needs.offsets(value)[-1] <= limit
        return fits and all(low <= value(size) <= high for size, low, high in needs.ranges)

    def _leading(self, dimensions: Dimensions) -> set[int]:
        return {axes[0] for result in self.program.results if (axes := dimensions.axes[result])}

    def _large(self, dimensions: Dimensions) -> frozenset[int]:
        leading = self._leading(dimensions)
        return frozenset(
            d
            for d, extent in enumerate(dimensions.extents)
            if extent > (LARGE_BATCH if d in leading else LARGE_EXTENT)
        )


class Rounder(Specialiser):
    """Plans for sizes that are rounded to a grid, so that nearby calls share a plan.

    The code for a plan adds in the same order whether or not it knows the true sizes. So it is told
    those of the first call, which is faster, and is compiled again once they change.
    """

    def __init__(self, program: Program, settings: Settings) -> None:
        super().__init__(program, settings)
        self.recipes: dict[object, Recipe] = {}
        # These two go through a tile in an order that depends on its shape.
        is_exempt = any(
            isinstance(n, Scatter) or getattr(n, "pattern", None) for n in program.nodes
        )
        self.patience = 0 if is_exempt else PATIENCE

    def choose(self, dimensions: Dimensions, layouts: Sequence[Layout]) -> Choice:
        large = self._large(dimensions)
        variable = sorted(
            (large | _likely_to_change(dimensions, layouts[: len(self.program.inputs)]))
            - dimensions.fixed
        )
        actual = {d: dimensions.extents[d] for d in variable}
        # A summed batch only counts the passes of a loop, so knowing it gains nothing.
        shaping = (
            _inner(dimensions).union(*[dimensions.axes[n] for n in self.program.results]) - large
        )
        known = tuple([(n, actual[d]) for n, d in enumerate(variable) if d in shaping])
        below, above = self._neighbours(dimensions, actual)
        typical = {d: n >> COARSE_OCTAVES // 2 if n > LONG_EXTENT else n for d, n in above.items()}
        # A plan may hold only up to some size, or only from one, or may need too much memory.
        for planned in (typical, above, below):
            signature, values = make_signature(self.program, dimensions, layouts, planned)
            with suppress(AllocationError):
                if self._admits(recipe := self._recipe(signature, known), values):
                    return recipe, values
        signature, values = make_signature(self.program, dimensions, layouts, actual, exact=True)
        return self._recipe(signature, known), values

    def _recipe(self, signature: Signature, known: Known) -> Recipe:
        key = signature, signature.planned
        recipe = self.recipes.pop(key, None)
        if recipe is None:
            recipe = Recipe(
                self.program, signature, self.settings, known if self.patience > 0 else ()
            )
        elif recipe.known not in (known, ()):
            recipe, self.patience = (
                Recipe(self.program, signature, self.settings),
                self.patience - 1,
            )
        self.recipes = dict([*list(self.recipes.items())[1 - MAX_VARIANTS :], (key, recipe)])
        return recipe

    def _neighbours(
        self, dimensions: Dimensions, actual: dict[int, int]
    ) -> tuple[dict[int, int], dict[int, int]]:
        coarse = {d: _coarse_neighbours(extent) for d, extent in actual.items()}
        extents = [coarse[d][1] if d in coarse else n for d, n in enumerate(dimensions.extents)]
        program = self.program
        held = sum(
            prod([extents[d] for d in dimensions.axes[n]], start=program.nodes[n].dtype.size)
            for n in (*range(len(program.inputs)), *program.results)
        )
        is_light = prod(extents) <= LIGHT_WORK and held < self.settings.target.l3_bytes
        pairs = {
            d: coarse[d] if is_light or n > LONG_EXTENT else _fine_neighbours(n)
            for d, n in actual.items()
        }
        return {d: pair[0] for d, pair in pairs.items()}, {d: pair[1] for d, pair in pairs.items()}


def _inner(dimensions: Dimensions) -> set[int]:
    """Those on which some stride depends."""
    return {d for axes in dimensions.axes for d in [d for d in axes if d][1:]}


def _cut_short(dimensions: Dimensions, inputs: Sequence[Layout]) -> set[int]:
    """Those along which an operand is a slice, so that the axis before steps over more than it has."""
    return {
        dimension
        for axes, (_, shape, strides) in zip(dimensions.axes, inputs, strict=False)
        for dimension, extent, stride, outer in zip(
            axes[1:], shape[1:], strides[1:], strides, strict=False
        )
        if 0 < extent * stride < outer and extent * stride not in strides
    }


def _likely_to_change(dimensions: Dimensions, layouts: Sequence[Layout]) -> set[int]:
    """Batches, on which no stride depends, ragged extents, and the lengths of slices."""
    inner, cut = _inner(dimensions), _cut_short(dimensions, layouts)

    def is_likely(dimension: int, extent: int) -> bool:
        signs = 2 if dimension in cut else (dimension not in inner) + bool(extent % EVEN_EXTENT)
        return extent > (LARGE_EXTENT, LARGE_BATCH, SMALL_EXTENT)[signs]

    return {d for d, extent in enumerate(dimensions.extents) if is_likely(d, extent)}


def _coarse_neighbours(extent: int) -> tuple[int, int]:
    above = LARGE_EXTENT
    while above < extent:
        above <<= COARSE_OCTAVES
    return max(above >> COARSE_OCTAVES, SMALL_EXTENT) + 1, above


def _fine_neighbours(extent: int) -> tuple[int, int]:
    octave = power_of_two(extent) // 2
    step = octave if extent > MANY_BLOCKS else max(octave // FINE_STEPS, 1)
    return round_up(extent, step) - step + 1, round_up(extent, step)


class Learner(Specialiser):
    """Plans for the first call's sizes, and makes arguments of the extents that then change."""

    def __init__(self, program: Program, settings: Settings) -> None:
        super().__init__(program, settings)
        self.variants: list[Variant] = []
        self.generic_cycles = 0.0
        """Spent on the generic kernel, for want of one of these."""

    def choose(self, dimensions: Dimensions, layouts: Sequence[Layout]) -> Choice:
        if found := self._reuse(dimensions, layouts):
            return found
        variant = self._new_variant(dimensions, layouts)
        self.variants = [*self.variants[1 - MAX_VARIANTS :], variant]
        return variant.recipe, list(variant.recipe.signature.planned)

    def has(self, dimensions: Dimensions, layouts: Sequence[Layout]) -> bool:
        """Whether a call would need no compiling."""
        is_known = self._reuse(dimensions, layouts) is not None
        return is_known or self._new_variant(dimensions, layouts).recipe.is_cached()

    def _signature(
        self, dimensions: Dimensions, layouts: Sequence[Layout], variable: frozenset[int]
    ) -> tuple[Signature, list[int]]:
        planned = {d: dimensions.extents[d] for d in variable}
        return make_signature(self.program, dimensions, layouts, planned, exact=True)

    def _reuse(self, dimensions: Dimensions, layouts: Sequence[Layout]) -> Choice | None:
        signatures: dict[frozenset[int], tuple[Signature, list[int]]] = {}
        for planned, variable, recipe in self.variants:
            if planned.axes == dimensions.axes and _is_near(planned, dimensions, variable):
                if variable not in signatures:
                    signatures[variable] = self._signature(dimensions, layouts, variable)
                signature, values = signatures[variable]
                if signature == recipe.signature and self._admits(recipe, values):
                    return recipe, values
        return None

    def _new_variant(self, dimensions: Dimensions, layouts: Sequence[Layout]) -> Variant:
        variable = self._variable(dimensions)
        signature, _ = self._signature(dimensions, layouts, variable)
        return Variant(dimensions, variable, Recipe(self.program, signature, self.settings))

    def _variable(self, dimensions: Dimensions) -> frozenset[int]:
        extents, earlier = dimensions.extents, self.variants
        leading, variable = self._leading(dimensions), self._large(dimensions)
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


def specialiser(
    program: Program, dimensions: Dimensions, layouts: Sequence[Layout], settings: Settings
) -> Specialiser:
    """The one that has the kernel for a call."""
    if (fixed := sequenced(program, dimensions, layouts, settings)) is None:
        return _specialiser(Rounder, program, settings)
    return _specialiser(Learner, fixed, settings)


@budgeted(1024)
def _specialiser(kind: type[Specialiser], program: Program, settings: Settings) -> Specialiser:
    return kind(program, settings)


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
