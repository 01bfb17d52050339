"""Turns an action into an operation: merges its labels into axes, orders them, and unrolls them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, permutations
from math import prod

from einfuse.dtypes import DType
from einfuse.planning.bodies import Elimination, Lookup, Sparse, Special, body_cycles
from einfuse.planning.plan import STREAMED_BYTES, Axis, Loop, Nest, Operation, Transpose, View
from einfuse.planning.sizes import Size, ceil_div, expected, round_up
from einfuse.planning.stages import costs
from einfuse.planning.stages.draft import Action
from einfuse.planning.stages.registers import Side, Sum, choose_tile
from einfuse.planning.steps.step import Space
from einfuse.planning.target import CACHE_LINE, Target
from einfuse.program.graph import Label, Labels

STREAMED_REUSE = 4
"""A factor whose elements are used no more often than this is read at the speed of memory."""
STREAMED_RUN = 16 * CACHE_LINE
SPECIAL_TILE = 4
WHOLE_BLOCK_VECTORS = 8
"""A short last block of up to this many vectors is computed whole, to need no remainder code."""
VECTOR_LOAD_WEIGHT = 2.5
"""A vector is more likely than a broadcast element to straddle lines, or to come from L2."""
LONG_SUM, LONG_SUM_UNROLL = 32, 4
PARALLEL_SUMS = 8
"""Sums that must be in flight to keep the adders busy."""


@dataclass(frozen=True)
class Span:
    """An axis in the making."""

    labels: Labels
    axis: Axis
    length: int
    """In a whole block of the call being planned."""


def make_operation(
    action: Action,
    views: Sequence[View],
    loops: Mapping[Label, Loop],
    space: Space,
    target: Target,
    *,
    adds: bool,
) -> Operation:
    body = action.step.body if action.step else None
    # A scatter adds each element on its own, so none of its labels is a sum in registers.
    sums = () if isinstance(body, Lookup) else action.summed
    kept = make_spans([n for n in action.labels if n not in sums], views, loops, space, space.sizes)
    if action.step and action.step.is_sequential:
        summed = make_spans(action.step.summed, views, loops, space, space.sizes, in_order=True)
    else:
        summed = make_spans(sums, views, loops, space, space.sizes)
    distant = [
        place.view is not None and space.volume(place.labels) * place.dtype.size > target.l1_bytes
        for place in action.places
    ]
    vector: Span | None
    if action.step is None:
        vector, lanes = _copy_run(kept, views), target.lanes(action.dtype)
        if vector is None:
            if not adds and (transpose := _transpose(action, kept, views, distant, target)):
                return transpose
            lanes = 1
    else:
        inner = set(action.vector[-1:])
        vector = next((span for span in kept + summed if inner & set(span.labels)), None)
        lanes = action.lanes
    nest = _nest(action, views, distant, kept, summed, vector, lanes, target)
    nest = replace(nest, continues=tuple(label for label in sums if label in loops), adds=adds)
    written = space.volume(action.places[0].labels) * views[0].dtype.size
    is_large = views[0].buffer.space != "local" and written >= target.l3_bytes
    is_final = not (nest.continues or adds or isinstance(body, Special))
    return replace(nest, bypasses_caches=is_large and is_final and _writes_in_sequence(nest, loops))


def make_spans(
    labels: Sequence[Label],
    views: Sequence[View],
    loops: Mapping[Label, Loop],
    space: Space,
    lengths: Mapping[Label, int],
    *,
    in_order: bool = False,
) -> list[Span]:
    """The fewest axes that cover one block of some labels. `lengths` are for those with no loop."""
    found = []
    for label in labels:
        strides = tuple(view.strides.get(label, 0) for view in views)
        extent, loop = space.extents[label], loops.get(label)
        if loop is None:
            found.append(Span((label,), Axis(extent, strides), lengths[label]))
        elif loop.block > 1:
            even = isinstance(extent, int) and extent % loop.block == 0
            axis = Axis(loop.block, strides) if even else Axis(1, strides, label)
            found.append(Span((label,), axis, loop.block))
    return _merge(found, in_order=in_order)


def _writes_in_sequence(nest: Nest, loops: Mapping[Label, Loop]) -> bool:
    """Whether a nest fills its result in long runs, one line after another."""
    if not nest.kept or nest.views[0].imaginary is not None:
        return False
    *outer, inner = nest.kept
    size = nest.views[0].dtype.size
    length = expected(inner.extent) * (
        1 if inner.scaled_by is None else loops[inner.scaled_by].block
    )
    is_long = (
        inner.lanes > 1 and inner.lanes * size >= STREAMED_BYTES and length * size >= STREAMED_RUN
    )
    return is_long and all(axis.unroll == 1 for axis in outer)


def _merge(spans: list[Span], *, in_order: bool = False) -> list[Span]:
    for outer, inner in pairwise(spans) if in_order else permutations(spans, 2):
        extent = inner.axis.extent
        if inner.axis.scaled_by is None and outer.axis.strides == tuple(
            stride * extent for stride in inner.axis.strides
        ):
            axis = replace(
                outer.axis, extent=outer.axis.extent * extent, strides=inner.axis.strides
            )
            merged = Span(outer.labels + inner.labels, axis, outer.length * inner.length)
            rest = [merged if span is inner else span for span in spans if span is not outer]
            return _merge(rest, in_order=in_order)
    return spans


def _in_memory_order(spans: list[Span], distant: Sequence[bool], among: list[Span]) -> list[Span]:
    """Outermost first, so as to pass once, and in order, through the most distant data."""

    def weight(n: int) -> tuple[bool, int]:
        return distant[n], prod([span.length for span in among if span.axis.strides[n]])

    leaders = sorted(range(len(distant)), key=weight, reverse=True)
    return sorted(spans, key=lambda span: [-abs(expected(span.axis.strides[n])) for n in leaders])


def _copy_run(spans: list[Span], views: Sequence[View]) -> Span | None:
    """The axis along which both sides of a copy are contiguous."""
    into, source = views
    runs = ((into.unit, source.unit), (into.unit, 0))
    return next((span for span in spans if span.axis.strides in runs), None)


def _nest(
    action: Action,
    views: Sequence[View],
    distant: Sequence[bool],
    kept: list[Span],
    summed: list[Span],
    vector: Span | None,
    lanes: int,
    target: Target,
) -> Nest:
    everything = kept + summed
    kept = _in_memory_order(kept, distant, everything)
    if not (action.step and action.step.is_sequential):
        summed = _in_memory_order(summed, distant, everything)
    summed.sort(key=lambda span: span is vector)
    along_sum = any(span is vector for span in summed)
    padded = [view.buffer.space == "local" for view in views]
    axes = {span.labels: span.axis for span in everything}
    if vector is not None:
        # Writing past part of a run would land on the next part.
        result = action.places[0]
        padded[0] &= set(result.run) <= set(vector.labels) and result.lanes % lanes == 0
        axis = replace(vector.axis, lanes=lanes)
        roomy = not along_sum and all(p or not s for p, s in zip(padded, axis.strides, strict=True))
        whole = axis.scaled_by is None or vector.length <= WHOLE_BLOCK_VECTORS * lanes
        if roomy and whole and isinstance(axis.extent, int):
            axis = replace(axis, extent=round_up(vector.length, lanes), scaled_by=None)
        axes[vector.labels] = axis

    def count(span: Span) -> int:
        return ceil_div(span.length, lanes) if span is vector else span.length

    # Only a factor that is read once is a stream; one that is read again is in cache by then.
    streamed = [
        n
        for n in range(1, len(views))
        if distant[n] and prod([s.length for s in kept if not s.axis.strides[n]]) <= STREAMED_REUSE
    ]

    def scatters(span: Span) -> bool:
        return any(abs(expected(span.axis.strides[n])) > 8 * CACHE_LINE for n in streamed)

    depth = prod(map(count, summed))
    # Lines are fetched whole: over a long sum the vectors come from L2, and results go further.
    by_lines = lanes > 1 and (depth >= LONG_SUM or distant[0])
    per_line = max(CACHE_LINE // target.vector_bytes, 1) if by_lines else 1
    sides = [
        Side(
            count(s),
            tuple(map(bool, s.axis.strides[1:])),
            per_line if s is vector else 1,
            scatters(s),
        )
        for s in kept
    ]
    streams = prod([span.length for span in summed if scatters(span)]) * len(streamed)
    weights = tuple(
        VECTOR_LOAD_WEIGHT if vector is not None and vector.axis.strides[n] and lanes > 1 else 1
        for n in range(1, len(views))
    )
    body, reduction = (action.step.body, action.step.reduction) if action.step else (None, "add")
    cycles = body_cycles(body, action.dtype, len(views) - 1)
    if isinstance(body, Special):
        tile = _special_tile(
            body, kept, vector, [side.count for side in sides], action.dtype, target
        )
    else:
        tile = choose_tile(
            sides, Sum(depth, streams, along_sum, weights, cycles), action.dtype, target
        )
    for span, unroll in zip(kept, tile, strict=True):
        axes[span.labels] = replace(axes[span.labels], unroll=unroll)

    results = prod(tile) * action.dtype.parts
    budget = int(target.unroll_budget / (prod(tile) * max(2 * cycles, 1)))
    for span in reversed(summed):
        axis = axes[span.labels]
        constant = isinstance(axis.extent, int) and axis.scaled_by is None
        if span is vector:
            unroll, constant = (
                max(min(PARALLEL_SUMS // results, count(span) // 4, budget), 1),
                False,
            )
        elif constant and span.length <= min(budget, 16):
            unroll = span.length
        else:
            unroll, constant = (
                min(max(budget // 2, 1), LONG_SUM_UNROLL) if span.length >= LONG_SUM else 1,
                False,
            )
        axes[span.labels], budget = replace(axis, unroll=unroll), budget // unroll
        if not constant:
            break
    kept_axes, summed_axes = (tuple(axes[s.labels] for s in spans) for spans in (kept, summed))
    return Nest(
        action.dtype, tuple(views), kept_axes, summed_axes, tuple(padded), (), body, reduction
    )


def _special_tile(
    body: Special,
    kept: list[Span],
    vector: Span | None,
    counts: list[int],
    dtype: DType,
    target: Target,
) -> list[int]:
    """A few results at once, to share the work of finding their operands."""
    wanted = 1 if isinstance(body, Elimination) else SPECIAL_TILE // dtype.parts
    if isinstance(body, Sparse):
        unrolled = target.sparse_unroll_budget // ((body.terms + len(body.rows)) * dtype.parts**2)
        wanted = min(wanted, unrolled or wanted)
    tile = [1] * len(kept)
    for n in sorted(range(len(kept)), key=lambda n: (kept[n] is not vector, -n))[:2]:
        tile[n] = max(min(counts[n], wanted), 1)
        wanted //= tile[n]
    return tile


def _transpose(
    action: Action,
    spans: list[Span],
    views: Sequence[View],
    distant: Sequence[bool],
    target: Target,
) -> Transpose | None:
    """A copy as a transpose, if that beats copying one element at a time."""
    if views[0].dtype.parts != views[1].dtype.parts:
        return None
    if views[0].dtype.parts == 2:
        # The two parts of a complex number are one more axis of an array of reals.
        gaps: list[Size] = [view.imaginary or view.dtype.real.size for view in views]
        spans = _merge([*spans, Span((), Axis(2, tuple(gaps)), 2)])
    into, source = (replace(view, dtype=view.dtype.real, imaginary=None) for view in views)
    spans = _in_memory_order(spans, distant, spans)
    runs = [
        next((n for n, span in enumerate(spans) if span.axis.strides[side] == view.unit), None)
        for side, view in enumerate((into, source))
    ]
    if runs[0] is None or runs[1] is None or runs[0] == runs[1]:
        return None
    dtype, contiguous = action.dtype.real, (runs[0], runs[1])

    def rate(side: int) -> float:
        wide, narrow = spans[contiguous[side]], spans[contiguous[1 - side]]
        return costs.transpose_rate(wide.length, narrow.length, side, dtype, target)

    side = min(0, 1, key=rate)
    if rate(side) >= costs.SCALAR_COPY_CYCLES:
        return None
    wide, narrow = contiguous[side], contiguous[1 - side]
    lanes = costs.transpose_lanes(spans[wide].length, dtype, target)
    axes = [span.axis for span in spans]
    axes[wide] = replace(axes[wide], unroll=lanes)
    axes[narrow] = replace(axes[narrow], unroll=min(target.piece(dtype), spans[narrow].length))
    return Transpose(dtype, (into, source), tuple(axes), wide, narrow, side)
