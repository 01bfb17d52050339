"""Cuts a stage's loops into tasks, and walks the blocks of one task."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import mul

from einfuse.codegen.builder.ir import Index
from einfuse.codegen.scope import Block, Count, Frame, Scope
from einfuse.planning.plan import Loop, Operation, Stage

type Visit = tuple[int, bool, Sequence[Operation]]
"""A depth, whether this is the way in or the way out, and what runs there."""


def product(counts: Sequence[Index]) -> Index:
    return reduce(mul, counts, 1)


def divide(frame: Frame, stage: Stage, most: int, threads: int) -> list[Index]:
    """Into how many parts to cut each loop, for about `most` tasks at most in this call."""
    b = frame.b
    if most == 1 or all(loop.max_parts == 1 for loop in stage.loops):
        return [1] * len(stage.loops)
    trips = [_trips(frame, loop) for loop in stage.loops]
    wanted = b.minimum(product(trips) // stage.blocks_per_task, most)
    # As many tasks for each thread, once there are enough to go round.
    wanted = b.maximum(wanted // threads * threads, b.maximum(b.minimum(wanted, threads), 1))
    parts: dict[int, Index] = {}
    for n, loop in sorted(enumerate(stage.loops), key=lambda pair: not pair[1].splits_sum):
        if loop.max_parts == 1 or (loop.splits_sum and loop.max_parts):
            parts[n] = loop.max_parts
        else:
            parts[n] = b.minimum(b.minimum(trips[n], wanted), loop.max_parts or most)
        wanted = (wanted + parts[n] - 1) // parts[n]
    return [parts[n] for n in range(len(parts))]


def walk(scope: Scope, stage: Stage, task: Index, parts: Sequence[Index]) -> Iterator[Visit]:
    """Emit one task's loops, yielding at each place within them where operations belong."""
    frame, b = scope.frame, scope.frame.b
    bounds: list[tuple[Index, Index]] = []
    for loop, count in reversed(list(zip(stage.loops, parts, strict=True))):
        extent = frame.size(loop.extent)
        if count == 1:
            bounds.insert(0, (0, extent))
            continue
        part, task, trips = b.word(task) % count, task // count, _trips(frame, loop)
        if trips == count:
            first = part * loop.block
            last = first + loop.block
        else:
            first, last = (edge * trips // count * loop.block for edge in (part, part + 1))
        bounds.insert(0, (first, b.minimum(last, extent)))
        if loop.splits_sum:
            scope.part = part

    def level(depth: int) -> Iterator[Visit]:
        yield depth, True, stage.levels[depth].before
        if depth < len(stage.loops):
            loop, (first, stop) = stage.loops[depth], bounds[depth]
            with b.loop(first, stop, loop.block) as start:
                scope.blocks[loop.label] = Block(start, _length(frame, loop, start), first, stop)
                yield from level(depth + 1)
                del scope.blocks[loop.label]
        yield depth, False, stage.levels[depth].after

    return level(0)


def _trips(frame: Frame, loop: Loop) -> Index:
    return (frame.size(loop.extent) + (loop.block - 1)) // loop.block


def _length(frame: Frame, loop: Loop, start: Index) -> Count:
    extent = frame.size(loop.extent)
    length = frame.b.minimum(extent - start, loop.block)
    if isinstance(extent, int):
        whole = [loop.block] * (extent >= loop.block)
        return Count(length, frozenset([*whole, extent % loop.block or loop.block]))
    return Count(length, None)
