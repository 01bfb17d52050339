"""Emits a Plan as one native function, which runs its stages on the thread pool.

    status run(pointers, sizes, scratch, watch, pool)

`pointers` holds the address of each input and then of each result. `sizes` holds the symbols, the
offset into `scratch` of each shared slot, and the offset of the threads' own scratch. The first
word of `pool` is the function `dispatch(pool, stage, context, tasks, threads, watch)`. `watch` holds
a flag that stops the call, and a function `poll(watch)` that the calling thread may set it from.
"""

from __future__ import annotations

from collections.abc import Sequence

from einfuse.codegen.builder.ir import I64, POINTER, VOID, WORD, Module, Value
from einfuse.codegen.cpu.stage import FRAME_WORDS, emit_stage
from einfuse.codegen.indices import worst_index
from einfuse.codegen.scope import Frame
from einfuse.codegen.tasks import divide, product
from einfuse.planning.plan import Guard, Item, Plan, Repeat, Stage, all_stages

ENTRY = "run"
STAGES_PER_POLL = 8
DONE, INTERRUPTED, BAD_INDEX = range(3)
"""After `BAD_INDEX`, the first two of `pointers` are the index and the size that it is outside."""


def emit_kernel(plan: Plan) -> str:
    module = Module(converts_half=plan.target.converts_half)
    with module.function(ENTRY, I64, [POINTER] * 5) as b:
        *arguments, pool = b.arguments
        _PoolEntry(Frame(b, plan, *arguments), pool).emit(plan.items, arguments[0])
        b.give(DONE)
    return str(module)


class Entry:
    """Goes through a Plan's items. A subclass says how to run each stage, and each guard."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.b, self.stages = frame, frame.b, 0

    def launch(self, stage: Stage, pointers: Value) -> None:
        raise NotImplementedError

    def guard(self, guard: Guard) -> None:
        raise NotImplementedError

    def emit(self, items: Sequence[Item], pointers: Value) -> None:
        for item in items:
            if isinstance(item, Repeat):
                self._repeat(item, pointers)
            elif isinstance(item, Guard):
                self.guard(item)
            else:
                self.launch(item, pointers)

    def _repeat(self, repeat: Repeat, pointers: Value) -> None:
        moved = self.b.reserve(WORD * self.frame.plan.arguments)
        with self.b.loop(0, repeat.count) as turn:
            for n in range(self.frame.plan.arguments):
                offset = turn * self.frame.size(repeat.strides.get(n, 0))
                (moved + WORD * n).store((pointers + WORD * n).load(POINTER) + offset)
            self.emit(repeat.items, moved)
            self.frame.poll()


class _PoolEntry(Entry):
    def __init__(self, frame: Frame, pool: Value) -> None:
        super().__init__(frame)
        loops = max((len(stage.loops) for stage in all_stages(frame.plan.items)), default=0)
        self.pool, self.context = pool, self.b.reserve(WORD * (FRAME_WORDS + loops))
        for n, argument in enumerate(self.b.arguments[:FRAME_WORDS]):
            (self.context + WORD * n).store(argument)

    def guard(self, guard: Guard) -> None:
        b, frame = self.b, self.frame
        index, is_bad = worst_index(frame, guard)
        with b.when(is_bad):
            frame.pointers.store(index)
            (frame.pointers + WORD).store(frame.size(guard.limit))
            b.give(BAD_INDEX)

    def launch(self, stage: Stage, pointers: Value) -> None:
        self.context.store(pointers)
        b, frame, name = self.b, self.frame, f"stage{self.stages}"
        self.stages += 1
        threads = frame.plan.requirements.threads
        most = 1 if threads == 1 else threads * frame.plan.target.tasks_per_thread
        parts = divide(frame, stage, most, threads)
        for n, count in enumerate(parts, FRAME_WORDS):
            (self.context + WORD * n).store(count)
        with b.module.function(name, VOID, [POINTER, I64, I64], internal=True) as inner:
            emit_stage(inner, frame.plan, stage, [n if isinstance(n, int) else None for n in parts])
        if (tasks := product(parts)) == 1:
            b.call(b.symbol(name), VOID, self.context, 0, 0)
        else:
            job = b.symbol(name), self.context, tasks, threads, frame.watch
            b.call(self.pool.load(POINTER), VOID, self.pool, *job)
        if self.stages % STAGES_PER_POLL == 0:
            frame.poll()
        with b.when(frame.is_interrupted()):
            b.give(INTERRUPTED)
