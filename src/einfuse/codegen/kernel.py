"""Emits a Plan as one native function, which runs its stages on the thread pool.

    status run(pointers, sizes, scratch, pool)

`pointers` holds the address of each input and then of each result. `sizes` holds the symbols, the
offset into `scratch` of each shared slot, and the offset of the threads' own scratch. The first
word of `pool` is the function `status dispatch(pool, stage, context, tasks, threads)`.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from einfuse.codegen.builder import I64, POINTER, VOID, Builder, Index, Module, Value
from einfuse.codegen.nest import emit_nest
from einfuse.codegen.prefetch import start_prefetching
from einfuse.codegen.scope import WORD, Block, Count, Frame, Scope
from einfuse.codegen.transpose import emit_transpose
from einfuse.planning.plan import Loop, Nest, Operation, Plan, Stage

ENTRY = "run"
_FRAME_WORDS = 3
"""A stage's context is the frame, and then the number of parts of each loop."""


def emit_kernel(plan: Plan) -> str:
    module = Module()
    with module.function(ENTRY, I64, [POINTER] * 4) as b:
        *arguments, pool = b.arguments
        frame = Frame(b, plan, *arguments)
        loops = max((len(stage.loops) for stage in plan.stages), default=0)
        context = b.reserve(WORD * (_FRAME_WORDS + loops))
        for n, argument in enumerate(arguments):
            (context + WORD * n).store(argument)
        for number, stage in enumerate(plan.stages):
            parts = _divide(frame, stage)
            for n, count in enumerate(parts, _FRAME_WORDS):
                (context + WORD * n).store(count)
            known = [count if isinstance(count, int) else None for count in parts]
            with module.function(
                f"stage{number}", VOID, [POINTER, I64, I64], internal=True
            ) as inner:
                _emit_stage(inner, plan, stage, known)
            _launch(frame, b.symbol(f"stage{number}"), context, _product(parts), pool)
        b.give(0)
    return str(module)


def _product(counts: Sequence[Any]) -> Index:
    total: Index = prod(counts)
    return total


def _trips(frame: Frame, loop: Loop) -> Index:
    return (frame.size(loop.extent) + (loop.block - 1)) // loop.block


def _divide(frame: Frame, stage: Stage) -> list[Index]:
    """Into how many parts to cut each loop, for the sizes of this call."""
    b, threads = frame.b, frame.plan.requirements.threads
    if threads == 1 or all(loop.max_parts == 1 for loop in stage.loops):
        return [1] * len(stage.loops)
    trips = [_trips(frame, loop) for loop in stage.loops]
    most = threads * frame.plan.target.tasks_per_thread
    wanted = b.minimum(_product(trips) // stage.blocks_per_task, most)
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


def _launch(frame: Frame, function: Value, context: Value, tasks: Index, pool: Value) -> None:
    b = frame.b
    if tasks == 1:
        b.call(function, VOID, context, 0, 0)
        return
    threads = frame.plan.requirements.threads
    status = b.call(pool.load(POINTER), I64, pool, function, context, tasks, threads)
    with b.when(status.differs(0)):
        b.give(status)


def _emit_stage(b: Builder, plan: Plan, stage: Stage, known_parts: Sequence[int | None]) -> None:
    context, task, worker = b.arguments
    with b.prologue():
        frame = Frame(b, plan, *((context + WORD * n).load(POINTER) for n in range(_FRAME_WORDS)))
    own = frame.slot(len(plan.requirements.slots)) + worker * plan.requirements.local_bytes
    scope = Scope(frame, {buffer: own + offset for buffer, offset in stage.offsets.items()})

    bounds: list[tuple[Index, Index]] = []
    for n, loop in reversed(list(enumerate(stage.loops))):
        extent = frame.size(loop.extent)
        if known_parts[n] == 1:
            bounds.insert(0, (0, extent))
            continue
        parts = known_parts[n] or (context + WORD * (_FRAME_WORDS + n)).load(I64)
        part, task, trips = task % parts, task // parts, _trips(frame, loop)
        first, last = (edge * trips // parts * loop.block for edge in (part, part + 1))
        bounds.insert(0, (first, b.minimum(last, extent)))
        if loop.splits_sum:
            scope.part = part

    prefetchers = []

    def emit_level(depth: int) -> None:
        if prefetches := [prefetch for prefetch in stage.prefetches if prefetch.depth == depth]:
            prefetchers.append(start_prefetching(scope, prefetches, stage.loops[:depth]))
        scope.on_tile = prefetchers if depth == len(stage.loops) else []
        for operation in stage.levels[depth].before:
            _emit_operation(scope, operation)
        scope.on_tile = []
        if depth < len(stage.loops):
            loop, (first, stop) = stage.loops[depth], bounds[depth]
            with b.loop(first, stop, loop.block) as start:
                scope.blocks[loop.label] = Block(
                    start, _block_length(frame, loop, start), first, stop
                )
                emit_level(depth + 1)
                del scope.blocks[loop.label]
        for operation in stage.levels[depth].after:
            _emit_operation(scope, operation)

    emit_level(0)
    if plan.target.triple.startswith("x86") and any(
        isinstance(operation, Nest) and operation.bypasses_caches for operation in stage.operations
    ):
        # Stores that bypass the caches are the only ones that x86 does not keep in order.
        b.call("llvm.x86.sse.sfence", VOID)


def _block_length(frame: Frame, loop: Loop, start: Index) -> Count:
    length = frame.b.minimum(frame.size(loop.extent) - start, loop.block)
    if isinstance(loop.extent, int):
        return Count(length, frozenset([loop.block, loop.extent % loop.block or loop.block]))
    return Count(length, None)


def _emit_operation(scope: Scope, operation: Operation) -> None:
    if isinstance(operation, Nest):
        emit_nest(scope, operation)
    else:
        emit_transpose(scope, operation)
