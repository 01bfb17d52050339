"""Estimates the cycles that one action takes on one block, when its data is in the nearest cache."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import takewhile
from math import prod

from einfuse.dtypes import DType
from einfuse.planning.bodies import Lookup, body_cycles
from einfuse.planning.sizes import ceil_div
from einfuse.planning.stages.draft import Action
from einfuse.planning.stages.places import Place
from einfuse.planning.target import Target
from einfuse.program.graph import Label

type Blocks = Mapping[Label, int]

START_CYCLES = 20
"""Setting up an action's loops."""
LOAD_CYCLES = 0.125
"""What a load costs even when there is a slot free for it."""
COPY_SCALE = 1.4
"""How much longer copies take than their instructions alone would."""
SCALAR_SCALE = 2
"""The same for steps without vectors, whose loads mostly jump from line to line."""
TILE_REUSE = 4
"""About how many times a register tile uses a value that it has loaded."""
DRAIN_CYCLES = 1.5
"""For each result of a long sum: waiting for it, and adding it to what earlier blocks left."""
PARTIAL_STORE_CYCLES = 1.5
HORIZONTAL_SUM_CYCLES = 5
SCALAR_COPY_CYCLES = 1.1
LOOKUP_CYCLES = 1


def volume(labels: Iterable[Label], blocks: Blocks) -> int:
    return prod([blocks[label] for label in labels])


def action_cycles(action: Action, blocks: Blocks, target: Target) -> float:
    if action.step is None:
        into, source = action.places
        return START_CYCLES + COPY_SCALE * volume(action.labels, blocks) * copy_rate(
            into, source, blocks, target
        )
    scale = SCALAR_SCALE if action.lanes == 1 and action.step.is_plain else 1
    return START_CYCLES + scale * _step_cycles(action, blocks, target)


def _step_cycles(action: Action, blocks: Blocks, target: Target) -> float:
    result, *factors = action.places
    parts = action.dtype.parts
    length = volume(action.vector, blocks)
    counts = {label: blocks[label] for label in action.labels}
    counts |= dict.fromkeys(action.vector + action.core, 1)
    if action.vector:
        counts[action.vector[0]] = ceil_div(length, action.lanes)
    results, depth = volume(result.labels, counts), volume(action.summed, counts)
    loads = 0.0
    for factor in factors:
        reuse = results * depth // volume(factor.labels, counts)
        shuffled = parts == 2 and factor.view is not None and factor.view.imaginary is None
        weight = 2 if shuffled and action.vector and action.vector[0] in factor.labels else 1
        loads += weight * parts / min(reuse, TILE_REUSE)
    assert action.step is not None
    body = action.step.body
    update = max(body_cycles(body, action.dtype, len(factors)), loads / 2) + loads * LOAD_CYCLES
    if isinstance(body, Lookup):
        return results * depth * update + volume(factors[-1].labels, blocks) * LOOKUP_CYCLES
    store = float(parts)
    if action.vector and action.vector[0] in action.summed:
        store *= HORIZONTAL_SUM_CYCLES if action.lanes > 1 else 1
    else:
        if depth > 8:
            store += DRAIN_CYCLES
            update = max(update, target.add_latency * parts / results)
        if result.view is not None and length % action.lanes:
            store += PARTIAL_STORE_CYCLES / counts[action.vector[0]]
    return results * (depth * update + store)


def copy_rate(into: Place, source: Place, blocks: Blocks, target: Target) -> float:
    """Cycles for each element copied from one place to another."""
    dtype = (source if into.view else into).dtype
    lanes = target.lanes(dtype)
    written, read = (_contiguous(place, blocks) for place in (into, source))
    if not written or not read or written[0] not in source.labels or read[0] not in into.labels:
        return SCALAR_COPY_CYCLES * dtype.parts
    if written[0] == read[0]:
        length = _merged_length(written, read, blocks)
        extra = 0.5 + (PARTIAL_STORE_CYCLES if length % lanes else 0)
        return dtype.parts * (ceil_div(length, lanes) + extra) / length
    lengths = []
    for own, other in ((written, source), (read, into)):
        # A run is one axis only as far as the other side has the same labels next to each other.
        outward = [label for label in other.labels[::-1] if blocks[label] > 1]
        lengths.append(_merged_length(own, outward[outward.index(own[0]) :], blocks))
    if dtype.parts == 2:
        interleaved = [p.view is not None and p.view.imaginary is None for p in (into, source)]
        if all(interleaved):
            return SCALAR_COPY_CYCLES * 2
        lengths = [n * (1 + both) for n, both in zip(lengths, interleaved, strict=True)]
    rate = min(
        transpose_rate(lengths[side], lengths[1 - side], side, dtype, target) for side in (0, 1)
    )
    return dtype.parts * min(rate, SCALAR_COPY_CYCLES)


def transpose_lanes(wide: int, dtype: DType, target: Target) -> int:
    """The widest vector that fits along an axis."""
    return min(target.lanes(dtype), 1 << (wide.bit_length() - 1))


def transpose_rate(wide: int, narrow: int, whole_side: int, dtype: DType, target: Target) -> float:
    """Cycles for each real number transposed. Edges are done by overlapping the last step."""
    piece = target.piece(dtype)
    lanes = transpose_lanes(wide, dtype, target)
    if lanes < piece:
        return 2 * SCALAR_COPY_CYCLES
    pieces = lanes // piece
    # Two loads fit in a cycle, but only one store.
    per_vector = max(pieces if whole_side else pieces / 2, 1) + piece / 8
    vectors = ceil_div(wide, lanes) * (ceil_div(narrow, piece) * piece)
    return per_vector * vectors / (wide * narrow)


def _contiguous(place: Place, blocks: Blocks) -> list[Label]:
    """The labels along which one block of a place is contiguous, innermost first."""
    if place.view is None:
        return [label for label in place.labels[::-1] if blocks[label] > 1]
    return list(takewhile(lambda label: blocks[label] > 1, place.run[::-1]))


def _merged_length(one: list[Label], other: list[Label], blocks: Blocks) -> int:
    length = 1
    for label, match in zip(one, other, strict=False):
        if label != match:
            break
        length *= blocks[label]
    return length
