"""Emits a stage as the function `stage(context, task, worker)`, which runs one task's blocks."""

from __future__ import annotations

from collections.abc import Sequence

from einfuse.codegen.builder.ir import I64, POINTER, VOID, WORD, Builder
from einfuse.codegen.cpu.lookup import LookupEmitter
from einfuse.codegen.cpu.prefetch import start_prefetching
from einfuse.codegen.cpu.transpose import emit_transpose
from einfuse.codegen.elimination import EliminationEmitter
from einfuse.codegen.nest import NestEmitter
from einfuse.codegen.scope import Frame, Scope
from einfuse.codegen.sparse import SparseEmitter
from einfuse.codegen.tasks import walk
from einfuse.planning.bodies import Elimination, Lookup, Sparse
from einfuse.planning.plan import Nest, Operation, Plan, Stage, Transpose

FRAME_WORDS = 4
"""The context is the frame, and then the number of parts of each loop."""
_EMITTERS: dict[type, type[NestEmitter]] = {
    Sparse: SparseEmitter,
    Lookup: LookupEmitter,
    Elimination: EliminationEmitter,
}


def emit_stage(b: Builder, plan: Plan, stage: Stage, known_parts: Sequence[int | None]) -> None:
    context, task, worker = b.arguments
    with b.prologue():
        frame = Frame(b, plan, *((context + WORD * n).load(POINTER) for n in range(FRAME_WORDS)))
    own = frame.slot(len(plan.requirements.slots)) + worker * plan.requirements.local_bytes
    scope = Scope(frame, {buffer: own + offset for buffer, offset in stage.offsets.items()})
    parts = [
        known or (context + WORD * (FRAME_WORDS + n)).load(I64)
        for n, known in enumerate(known_parts)
    ]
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

    for depth, is_entering, operations in walk(scope, stage, task, parts):
        if prefetches := [p for p in stage.prefetches if p.depth == depth and is_entering]:
            start_prefetching(scope, prefetches, stage.loops[:depth])
        for operation in operations:
            _emit_operation(scope, operation)
        if is_entering and 0 < depth == len(stage.loops):
            check_for_interruption()
    if plan.target.triple.startswith("x86") and any(
        isinstance(operation, Nest) and operation.bypasses_caches for operation in stage.operations
    ):
        # Stores that bypass the caches are the only ones that x86 does not keep in order.
        b.call("llvm.x86.sse.sfence", VOID)


def _emit_operation(scope: Scope, operation: Operation) -> None:
    if isinstance(operation, Nest):
        _EMITTERS.get(type(operation.body), NestEmitter)(scope, operation).emit()
    else:
        assert isinstance(operation, Transpose)
        emit_transpose(scope, operation)
