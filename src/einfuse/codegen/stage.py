"""Emits a stage as the function `stage(context, task, worker)`, which runs one task's blocks."""

from __future__ import annotations

from collections.abc import Sequence

from einfuse.codegen.builder import I64, POINTER, VOID, Builder, Index
from einfuse.codegen.elimination import EliminationEmitter
from einfuse.codegen.lookup import LookupEmitter
from einfuse.codegen.nest import NestEmitter
from einfuse.codegen.prefetch import start_prefetching
from einfuse.codegen.scope import WORD, Block, Count, Frame, Scope
from einfuse.codegen.sparse import SparseEmitter
from einfuse.codegen.transpose import emit_transpose
from einfuse.planning.bodies import Elimination, Lookup, Sparse
from einfuse.planning.plan import Loop, Nest, Operation, Plan, Stage

FRAME_WORDS = 4
"""The context is the frame, and then the number of parts of each loop."""
_EMITTERS: dict[type, type[NestEmitter]] = {
    Sparse: SparseEmitter,
    Lookup: LookupEmitter,
    Elimination: EliminationEmitter,
}


def trips_of(frame: Frame, loop: Loop) -> Index:
    return (frame.size(loop.extent) + (loop.block - 1)) // loop.block


def emit_stage(b: Builder, plan: Plan, stage: Stage, known_parts: Sequence[int | None]) -> None:
    context, task, worker = b.arguments
    with b.prologue():
        frame = Frame(b, plan, *((context + WORD * n).load(POINTER) for n in range(FRAME_WORDS)))
    own = frame.slot(len(plan.requirements.slots)) + worker * plan.requirements.local_bytes
    scope = Scope(frame, {buffer: own + offset for buffer, offset in stage.offsets.items()})

    bounds: list[tuple[Index, Index]] = []
    for n, loop in reversed(list(enumerate(stage.loops))):
        extent = frame.size(loop.extent)
        if known_parts[n] == 1:
            bounds.insert(0, (0, extent))
            continue
        parts = known_parts[n] or (context + WORD * (FRAME_WORDS + n)).load(I64)
        part, task, trips = task % parts, task // parts, trips_of(frame, loop)
        first, last = (edge * trips // parts * loop.block for edge in (part, part + 1))
        bounds.insert(0, (first, b.minimum(last, extent)))
        if loop.splits_sum:
            scope.part = part

    countdown = b.reserve(WORD)
    countdown.store(stage.blocks_per_check)

    def check_for_interruption() -> None:
        countdown.store(left := countdown.load(I64) - 1)
        with b.when(left.equals(0)):
            countdown.store(stage.blocks_per_check)
            with b.when(worker.equals(0)):
                frame.poll()
            with b.when(frame.is_interrupted()):
                b.give()

    def emit_level(depth: int) -> None:
        if prefetches := [prefetch for prefetch in stage.prefetches if prefetch.depth == depth]:
            start_prefetching(scope, prefetches, stage.loops[:depth])
        for operation in stage.levels[depth].before:
            _emit_operation(scope, operation)
        if depth and depth == len(stage.loops):
            check_for_interruption()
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
        _EMITTERS.get(type(operation.body), NestEmitter)(scope, operation).emit()
    else:
        emit_transpose(scope, operation)
