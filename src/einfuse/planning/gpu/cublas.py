"""Hands a large matrix product to cuBLAS, copying only the operands that it cannot read in place."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import NamedTuple

from einfuse.dtypes import UNSIGNED, DType
from einfuse.planning.gpu.drafts import GpuDraft
from einfuse.planning.plan import Buffer, Gemm, Level, Matrices, Stage, View
from einfuse.planning.sizes import Size, ceil_div, expected, product, round_up
from einfuse.planning.stages import places
from einfuse.planning.stages.blocking import Blocking
from einfuse.planning.stages.building import UNBOUNDED, Built
from einfuse.planning.stages.draft import LONG_SUM_BLOCKS, Action, Group
from einfuse.planning.stages.places import Place
from einfuse.planning.stages.traffic import Estimate, Sharing
from einfuse.planning.steps.step import Step, stored
from einfuse.planning.target import WARP, Settings
from einfuse.program.graph import Labels

TILE, DEPTH_STEP = 64, 16
"""cuBLAS pads a product to about these multiples."""
SMALLEST_SIDE = 8
CALL_LAUNCHES = 1.5
"""A call also picks its kernel, so a tiny product is not worth loading cuBLAS and a workspace."""
PEAK_SHARE = 0.85
COPY_SHARE = 0.75
"""Of memory's speed, what a transposing copy reaches."""
HALF_SPEEDUP, DOUBLE_SPEEDUP, TF32_SPEEDUP = 10, 2, 5
"""From tensor cores."""


class _Kinds(NamedTuple):
    batch: Labels
    rows: Labels
    columns: Labels
    depth: Labels


@dataclass
class GemmDraft(GpuDraft):
    built: Built = None  # type: ignore[assignment]

    def arrange(self, step: Step, kinds: _Kinds) -> float:
        """Make the stage, and give its cycles."""
        space, gpu = self.group.space, self.gpu
        factors = list(map(self.locate, step.factors))
        narrow = all(place.dtype == step.dtype for place in factors)
        dtype = step.dtype if narrow else step.dtype.arithmetic
        natural = kinds.batch + kinds.rows + kinds.columns
        home = self._home(step, Place(step.dtype.arithmetic, natural, natural))
        self.actions.append(Action(dtype, (home, *factors), step=step))

        ranges: list[tuple[Size, int, int]] = []
        copies: list[Step | None] = []
        views, matrices, copied = [], [], 0
        shapes = [
            (kinds.rows, kinds.columns),
            (kinds.rows, kinds.depth),
            (kinds.depth, kinds.columns),
        ]
        for place, (rows, columns) in zip((home, *factors), shapes, strict=True):
            assert place.view is not None
            view, is_result = place.view, place is home
            suits = view.dtype == dtype or (is_result and view.dtype == dtype.arithmetic)
            found = self._as_matrices(view, kinds.batch, rows, columns) if suits else None
            copy = None
            if found is None:
                # cuBLAS takes either order, so spare the copy a transposition.
                matrix = columns + rows if place.labels[-1] in rows else rows + columns
                labels = tuple(n for n in kinds.batch if n in place.labels) + matrix
                wanted = dtype.arithmetic if is_result else dtype
                dense = places.shared(Place(wanted, labels, labels), space, apart=False).view
                assert dense is not None
                into, source = (view, dense) if is_result else (dense, view)
                copy = Step(
                    step.dtype, stored(into), (stored(source),), adds=is_result and step.adds
                )
                view, found = dense, self._as_matrices(dense, kinds.batch, rows, columns)
                copied += space.volume(labels) * (place.dtype.size + wanted.size)
            assert found is not None
            ranges += [(size, 0, UNBOUNDED) for size in found[1] if not isinstance(size, int)]
            copies.append(copy)
            views.append(view)
            matrices.append(found[0])

        batch, rows_, columns_, depth = (product(space.extents[n] for n in kind) for kind in kinds)
        if matrices[0].transposed:
            # cuBLAS writes by columns, so it is given the transposed product.
            views[1:], matrices[1:], rows_, columns_ = (
                views[:0:-1],
                matrices[:0:-1],
                columns_,
                rows_,
            )
            matrices = [m._replace(transposed=not m.transposed) for m in matrices]
        workspace = View(Buffer("shared", size=gpu.workspace_bytes), UNSIGNED[1], {})
        adds = step.adds and copies[0] is None
        gemm = Gemm((*views, workspace), tuple(matrices), rows_, columns_, depth, batch, adds)
        stage = Stage("cublas", (space.spell(step),), (), (Level((gemm,), ()),), (), {}, 0, 1, 1)
        self.built = Built(
            stage, ranges, *(list(filter(None, c)) for c in (copies[1:], copies[:1]))
        )

        rate = gpu.memory_cycles_per_byte / gpu.processors
        launches = (CALL_LAUNCHES + sum(map(bool, copies))) * gpu.launch_cycles
        multiplying = max(self._arithmetic_cycles(kinds, dtype), sum(self.memory_bytes()) * rate)
        return launches + copied * rate / COPY_SHARE + multiplying / PEAK_SHARE

    def _as_matrices(
        self, view: View, batch: Labels, rows: Labels, columns: Labels
    ) -> tuple[Matrices, list[Size]] | None:
        """How cuBLAS could read a view, and the sizes that must not be negative for it to."""
        extents = self.group.space.extents

        def stride(labels: Labels) -> Size | None:
            steps = {label: view.strides.get(label, 0) for label in labels}
            is_even = all(steps[a] == steps[b] * extents[b] for a, b in pairwise(labels))
            return None if not is_even else steps[labels[-1]] if labels else 0

        between, down, across = map(stride, (batch, rows, columns))
        transposed = down != view.dtype.size
        unit, lead, run = (across, down, columns) if transposed else (down, across, rows)
        if between is None or lead is None or unit != view.dtype.size or view.imaginary is not None:
            return None
        slack = [between, lead + product(extents[label] for label in run) * -view.dtype.size]
        return (
            (Matrices(transposed, lead, between), slack) if min(map(expected, slack)) >= 0 else None
        )

    def _arithmetic_cycles(self, kinds: _Kinds, dtype: DType) -> float:
        gpu = self.gpu
        batch, rows, columns, depth = map(self.group.space.volume, kinds)
        if dtype.real.size == 8:
            has_tensor_cores = gpu.capability >= 80 and gpu.double_cycles < 1
            cycles = gpu.double_cycles / (DOUBLE_SPEEDUP if has_tensor_cores else 1)
        else:
            cycles = 0.25 / (HALF_SPEEDUP if dtype.size == 2 else TF32_SPEEDUP if gpu.tf32 else 1)
        tiles = batch * ceil_div(rows, TILE) * ceil_div(columns, TILE)
        # With few tiles it splits the sum, but only so far.
        busy = min(gpu.processors, tiles * ceil_div(depth, 32 * DEPTH_STEP))
        terms = tiles * TILE**2 * round_up(depth, DEPTH_STEP) * dtype.parts**2
        return terms / WARP * cycles / busy


def propose(group: Group, settings: Settings) -> Iterator[Blocking]:
    step, space = group.steps[0], group.space
    is_product = step.body is None and step.reduction == "add" and len(step.factors) == 2
    if len(group.steps) > 1 or not is_product or not step.dtype.is_inexact:
        return
    model = GemmDraft("cublas", group)
    gpu, limit = model.gpu, settings.memory_limit
    too_long = space.volume(step.summed) > LONG_SUM_BLOCKS * gpu.single_sum_terms
    if (
        (too_long and step.dtype.doubled != step.dtype)
        or (step.dtype.name == "bfloat16" and gpu.capability < 80)
        or (limit is not None and limit < 4 * gpu.workspace_bytes)
    ):
        return

    known = [*map(model.locate, step.factors), *filter(None, [group.destination(step)])]
    for kinds in dict.fromkeys(_groupings(step, known)):
        if min(map(space.volume, kinds[1:])) >= SMALLEST_SIDE:
            draft = GemmDraft("cublas", group)
            cycles = draft.arrange(step, kinds)
            yield Blocking(draft, (), {}, Estimate(cycles, cycles, 0, 0, 0, Sharing({})))


def _groupings(step: Step, known: Sequence[Place]) -> Iterator[_Kinds]:
    """The labels of each kind, in the order that suits one operand or another."""
    result, left, right = (set(value.labels) for value in (step.result, *step.factors))
    if left ^ right != result - (left & right):
        return
    for first in known:
        order = [label for place in (first, *known) for label in place.labels]
        # The outer labels of one side can also be a batch that the other side ignores.
        outer = tuple(takewhile(result.__contains__, first.labels))
        for count in range(len(outer) + 1):
            batch = left & right & result | set(outer[:count])
            kinds = batch, left - right - batch, right - left - batch, left - result
            if all(batch <= side or not batch & side for side in (left, right)):
                yield _Kinds(*(tuple(sorted(kind, key=order.index)) for kind in kinds))
