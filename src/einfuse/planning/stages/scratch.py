"""Lays out scratch memory, reusing the space of buffers that are no longer needed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from einfuse.planning.plan import Buffer, Level, Operation, Stage, View
from einfuse.planning.sizes import Size, expected, round_up
from einfuse.planning.stages.places import Place
from einfuse.planning.target import CACHE_LINE, Target
from einfuse.program.graph import Label

PAGE = 4096


def block_view(place: Place, blocks: Mapping[Label, int], target: Target) -> View:
    """A local buffer for one block of a place."""
    dtype = place.dtype
    strides: dict[Label, Size] = {}
    size = dtype.real.size
    for label in reversed(place.run):
        strides[label], size = size, size * blocks[label]
    vector = dtype.real.size * target.max_lanes
    size = round_up(size, dtype.real.size * place.lanes)
    imaginary = size if dtype.parts == 2 else None
    size *= dtype.parts
    # Rows an odd number of lines apart spread over all the sets of a cache.
    if size >= 8 * CACHE_LINE:
        size = round_up(size, CACHE_LINE) | CACHE_LINE
    for label in reversed(place.labels[: len(place.labels) - len(place.run)]):
        size += CACHE_LINE if size % PAGE == 0 else 0
        strides[label], size = size, size * blocks[label]
    # The spare vector makes it safe to read a whole one at the very end.
    return View(
        Buffer("local", size=round_up(size + vector, CACHE_LINE)), dtype, strides, imaginary
    )


def local_offsets(levels: Sequence[Level]) -> tuple[dict[Buffer, int], int]:
    """Where each local buffer starts, and the bytes that all of them need."""
    timeline: list[tuple[int, Operation]] = [
        *((depth, op) for depth, level in enumerate(levels) for op in level.before),
        *((depth, op) for depth, level in reversed(list(enumerate(levels))) for op in level.after),
    ]
    uses: dict[Buffer, list[int]] = {}
    for time, (_, operation) in enumerate(timeline):
        for view in operation.views:
            if view.buffer.space == "local":
                uses.setdefault(view.buffer, []).append(time)
    offsets: dict[Buffer, int] = {}
    taken: list[tuple[int, int, range]] = []
    for buffer, times in uses.items():
        # One that crosses into or out of a loop is needed through all of its passes.
        confined = len({timeline[time][0] for time in range(times[0], times[-1] + 1)}) == 1
        life = range(times[0], times[-1] + 1) if confined else range(len(timeline))
        start, size = 0, expected(buffer.size)
        for low, high, other in sorted(taken, key=lambda entry: entry[0]):
            if other.start < life.stop and life.start < other.stop and low < start + size:
                start = max(start, high)
        offsets[buffer] = start
        taken.append((start, start + size, life))
    return offsets, max((high for _, high, _ in taken), default=0)


def shared_slots(stages: Sequence[Stage]) -> tuple[dict[Buffer, int], tuple[tuple[Size, ...], ...]]:
    """The slot of each shared buffer, and the sizes that each slot must hold."""
    used = [
        dict.fromkeys(
            view.buffer
            for operation in stage.operations
            for view in operation.views
            if view.buffer.space == "shared"
        )
        for stage in stages
    ]
    last_use = {buffer: time for time, buffers in enumerate(used) for buffer in buffers}
    slot_of: dict[Buffer, int] = {}
    slots: list[list[Size]] = []
    free: set[int] = set()
    for time, buffers in enumerate(used):
        for buffer in buffers:
            if buffer not in slot_of:
                gaps = {n: max(map(expected, slots[n])) - expected(buffer.size) for n in free}
                slot = min(sorted(free), key=lambda n: abs(gaps[n]), default=len(slots))
                if slot == len(slots):
                    slots.append([])
                free.discard(slot)
                slots[slot].append(buffer.size)
                slot_of[buffer] = slot
        free.update(slot_of[buffer] for buffer in buffers if last_use[buffer] == time)
    return slot_of, tuple(tuple(dict.fromkeys(sizes)) for sizes in slots)
