"""The thread pool. Its threads run only native code, so they never need the GIL.

The caller publishes a job as one word, the ticket, and works on it too. Whoever lowers the ticket
owns a task, so a core that is busy with something else just takes fewer of them.
"""

from __future__ import annotations

import ctypes
import operator
import os
from collections.abc import Callable

from einfuse.codegen.builder.ir import (
    I1,
    I32,
    I64,
    POINTER,
    VOID,
    WORD,
    Builder,
    Index,
    Module,
    Value,
    Variable,
)
from einfuse.codegen.scope import POLL
from einfuse.errors import ArgumentError
from einfuse.runtime import jit
from einfuse.runtime.host import runnable_targets, usable_cores
from einfuse.runtime.support import (
    external,
    field,
    load_routines,
    permanent,
    python_function,
    words,
)

MAX_THREADS = 1024
WORKER_SPINS = 5000
"""Pauses before an idle worker sleeps: about 0.1 ms, which is what waking it would cost."""
CALLER_SPINS = 50_000
CALLER_NAP_MICROSECONDS = 50
_CPU_SET_BYTES = 128

# Byte offsets. Words that different threads write lie on different cache lines.
_BUSY, _NAP_LOCK = 8, 16
_TICKET, _STAGE, _CONTEXT, _TASKS, _FLOAT_MODE = 128, 136, 144, 152, 160
_UNFINISHED = 256
_WORKERS, _WORKER_BYTES = 384, 128
_ASLEEP, _LOCK, _NUMBER, _THREAD, _AVOIDED_CPU = 0, 8, 16, 24, 32
_POOL_BYTES = _WORKERS + MAX_THREADS * _WORKER_BYTES
_PARALLEL, _THREAD_NUMBER, _TEAM_NAP_LOCK = 1, 2, 3
"""The words of a team: `GOMP_parallel`, `omp_get_thread_num`, and a lock that is always held."""
_TASK_MASK = (1 << 32) - 1
"""The ticket's low half counts the unclaimed tasks. Its high half is how many threads may work."""

_threads: int | None = None
on_change: list[Callable[[], None]] = []
"""Called when the number of threads changes, or a fork has left the workers behind."""


def get_num_threads() -> int:
    """How many threads a call may use, the caller's included."""
    global _threads  # noqa: PLW0603
    if _threads is None:
        _threads = min(_threads_from_environment() or usable_cores(), MAX_THREADS)
    return _threads


def set_num_threads(count: int) -> None:
    """Set how many threads a call may use, the caller's included."""
    global _threads
    if not hasattr(count, "__index__") or not 1 <= operator.index(count) <= MAX_THREADS:
        raise ArgumentError(f"the number of threads must be from 1 to {MAX_THREADS}, not {count!r}")
    with jit.lock:
        before, _threads = _threads, operator.index(count)
        for notify in on_change if before != _threads else ():
            notify()


def _threads_from_environment() -> int:
    ours = os.environ.get("EINFUSE_NUM_THREADS", "").strip()
    if ours and not (ours.isdecimal() and int(ours)):
        raise ArgumentError(f"EINFUSE_NUM_THREADS must be a positive integer, not {ours!r}")
    # Launchers of many processes set this one, to keep each to its share of the cores.
    theirs = os.environ.get("OMP_NUM_THREADS", "").strip()
    return int(ours or (min(int(theirs), usable_cores()) if theirs.isdecimal() else 0))


class Pool:
    def __init__(self) -> None:
        module = Module()
        _emit_claim(module)
        _emit_dispatch(module)
        _emit_worker(module)
        _emit_team(module)
        self._code = load_routines(module)
        self.address = (permanent(bytes(_POOL_BYTES + 128)) + 127) & -128
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.threads = 1
        ctypes.memset(self.address, 0, _POOL_BYTES)
        ctypes.memmove(self.address, words(self._code.address("dispatch"), 0, _held_lock()), 24)
        for notify in on_change:
            notify()

    def team(self, parallel: int, thread_number: int) -> int:
        """The address of a pool that runs on an OpenMP runtime, given two of that runtime's functions.

        A runtime's threads spin for milliseconds after its last job. Ours would fight them for cores.
        """
        return permanent(
            words(self._code.address("dispatch_to_team"), parallel, thread_number, _held_lock())
        )

    def grow(self, threads: int) -> None:
        """Start workers until there are this many threads, or the system allows no more."""
        with jit.lock:
            while self.threads < threads:
                record = self.address + _WORKERS + self.threads * _WORKER_BYTES
                ctypes.memmove(record, words(0, _held_lock(), self.threads, 0, -1), 40)
                pointer = ctypes.c_void_p
                start = python_function(
                    "PyThread_start_new_thread", ctypes.c_long, pointer, pointer
                )
                if (thread := start(self._code.address("worker"), record)) == -1:
                    return
                ctypes.memmove(record + _THREAD, words(thread), WORD)
                self.threads += 1


@jit.once
def the_pool() -> Pool:
    return Pool()


def _held_lock() -> int:
    lock: int = python_function("PyThread_allocate_lock", ctypes.c_void_p)()
    python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 0)
    return lock


def _is_x86() -> bool:
    return "neon" not in runnable_targets()


def _read(address: Value) -> Value:
    return address.b.emit(I64, f"load atomic i64, {address} seq_cst, align 8")


def _update(address: Value, operation: str, value: Index) -> Value:
    """Atomically change a word, and give its old value."""
    return address.b.emit(I64, f"atomicrmw {operation} {address}, {address.b.word(value)} seq_cst")


def _pause(b: Builder) -> None:
    if _is_x86():
        b.call("llvm.x86.sse2.pause", VOID)
    else:
        b.call("llvm.aarch64.isb", VOID, b.c_int(15))


def _save_float_mode(address: Value) -> None:
    if _is_x86():
        address.b.call("llvm.x86.sse.stmxcsr", VOID, address)
    else:
        address.store(address.b.call("llvm.aarch64.get.fpcr", I64))


def _adopt_float_mode(address: Value) -> None:
    if _is_x86():
        address.b.call("llvm.x86.sse.ldmxcsr", VOID, address)
    else:
        address.b.call("llvm.aarch64.set.fpcr", VOID, address.load(I64))


def _is_open(ticket: Value, number: Value) -> Value:
    return (ticket & _TASK_MASK).differs(0) & (number < ticket >> 32)


def _emit_claim(module: Module) -> None:
    """`claim(pool, number)` runs one task on thread `number`, and says whether there was one."""
    with module.function("claim", I1, [POINTER, I64], internal=True) as b:
        pool, number = b.arguments
        with b.repeat() as again:
            ticket = _read(pool + _TICKET)
            with b.when(~_is_open(ticket, number)):
                b.give(b.constant(I1, 0))
            outcome = b.emit(
                I64, f"cmpxchg {pool + _TICKET}, {ticket}, {ticket - 1} seq_cst seq_cst"
            )
            again.value = ~b.emit(I1, f"extractvalue {{i64, i1}} {outcome.name}, 1")
        # The job cannot end before this task does, so only now is it safe to read.
        with b.when(number.differs(0)):
            _adopt_float_mode(pool + _FLOAT_MODE)
        task = (pool + _TASKS).load(I64) - (ticket & _TASK_MASK)
        b.call((pool + _STAGE).load(POINTER), VOID, (pool + _CONTEXT).load(POINTER), task, number)
        _update(pool + _UNFINISHED, "sub", 1)
        b.give(b.constant(I1, 1))


def _emit_dispatch(module: Module) -> None:
    with module.function("dispatch", VOID, [POINTER, POINTER, POINTER, I64, I64, POINTER]) as b:
        pool, stage, context, tasks, threads, watch = b.arguments
        alone = Variable(tasks <= 1)
        with b.when(~alone.value, [alone]):
            # While another caller has the workers, this one does its own tasks.
            alone.value = _update(pool + _BUSY, "xchg", 1).differs(0)
        with b.when(alone.value):
            with b.loop(0, tasks) as task:
                b.call(stage, VOID, context, task, 0)
            b.give()

        _publish(pool, stage, context, tasks, threads)
        with b.loop(1, b.minimum(threads, tasks)) as number:
            worker = pool + _WORKERS + number * _WORKER_BYTES
            _keep_off_this_cpu(worker)
            with b.when(_read(worker + _ASLEEP).differs(0)):
                with b.when(_update(worker + _ASLEEP, "xchg", 0).differs(0)):
                    external(b, "PyThread_release_lock", VOID, (worker + _LOCK).load(POINTER))
        _work(pool, 0)
        _wait(pool, (pool + _NAP_LOCK).load(POINTER), watch)
        _update(pool + _BUSY, "xchg", 0)


def _keep_off_this_cpu(worker: Value) -> None:
    """While another library's threads spin on every other core, Linux would run it on the caller's."""
    if not hasattr(os, "sched_setaffinity"):
        return
    b = worker.b
    cpu, allowed = external(b, "sched_getcpu", I32).cast("zext", I64), b.reserve(_CPU_SET_BYTES)
    thread, avoided = ((worker + offset).load(I64) for offset in (_THREAD, _AVOIDED_CPU))
    with b.when(thread.differs(0) & cpu.differs(avoided) & (cpu < 8 * _CPU_SET_BYTES)):
        (worker + _AVOIDED_CPU).store(cpu)
        cpus = _CPU_SET_BYTES, allowed
        with b.when(external(b, "sched_getaffinity", I32, b.c_int(0), *cpus).equals(0)):
            word = allowed + WORD * (cpu >> 6)
            word.store(word.load(I64) & ~(b.word(1) << (cpu & 63)))
            # It refuses an empty set, and then nothing changes.
            external(b, "pthread_setaffinity_np", I32, thread, *cpus)


def _publish(job: Value, stage: Value, context: Value, tasks: Value, threads: Value) -> None:
    for offset, value in (
        (_STAGE, stage),
        (_CONTEXT, context),
        (_TASKS, tasks),
        (_UNFINISHED, tasks),
    ):
        (job + offset).store(value)
    _save_float_mode(job + _FLOAT_MODE)
    _update(job + _TICKET, "xchg", threads << 32 | tasks)


def _work(job: Value, number: Index) -> None:
    with job.b.repeat() as again:
        again.value = job.b.call(job.b.symbol("claim"), I1, job, number)


def _wait(job: Value, held_lock: Value, watch: Value) -> None:
    b = job.b
    spins = Variable(b.word(0))
    with b.repeat([spins]) as again:
        spins.value += 1
        with b.when(spins.value > CALLER_SPINS):
            external(
                b,
                "PyThread_acquire_lock_timed",
                I32,
                held_lock,
                CALLER_NAP_MICROSECONDS,
                b.c_int(0),
            )
            b.call(field(watch, POLL), VOID, watch)
        again.value = _read(job + _UNFINISHED).differs(0)
        _pause(b)


def _emit_team(module: Module) -> None:
    """The same dispatch, on the threads of an OpenMP runtime. Each call has a job of its own."""
    with module.function(
        "dispatch_to_team", VOID, [POINTER, POINTER, POINTER, I64, I64, POINTER]
    ) as b:
        team, stage, context, tasks, threads, watch = b.arguments
        with b.when(tasks.equals(1)):
            b.call(stage, VOID, context, 0, 0)
            b.give()
        job = b.reserve(_WORKERS)
        job.store(team)
        (job + WORD).store(watch)
        _publish(job, stage, context, tasks, threads)
        b.call(
            field(team, _PARALLEL),
            VOID,
            b.symbol("team_member"),
            job,
            b.c_int(threads),
            b.c_int(0),
        )

    with module.function("team_member", VOID, [POINTER], internal=True) as b:
        (job,), own_mode = b.arguments, b.reserve(WORD)
        team, watch = field(job, 0), field(job, 1)
        number = b.call(field(team, _THREAD_NUMBER), I32).cast("zext", I64)
        _save_float_mode(own_mode)
        _work(job, number)
        _adopt_float_mode(own_mode)
        with b.when(number.equals(0)):
            _wait(job, field(team, _TEAM_NAP_LOCK), watch)


def _emit_worker(module: Module) -> None:
    with module.function("worker", VOID, [POINTER]) as b:
        (worker,) = b.arguments
        number = (worker + _NUMBER).load(I64)
        pool = worker + (-_WORKERS - number * _WORKER_BYTES)
        with b.repeat():
            idle = Variable(b.word(0))
            with b.repeat([idle]) as again:
                idle.value = b.select(
                    b.call(b.symbol("claim"), I1, pool, number), 0, idle.value + 1
                )
                _pause(b)
                again.value = idle.value < WORKER_SPINS
            _update(worker + _ASLEEP, "xchg", 1)
            # A job may have come since the last look. If its caller saw the flag, the lock is open.
            sleeps = Variable(~_is_open(_read(pool + _TICKET), number))
            with b.when(~sleeps.value, [sleeps]):
                sleeps.value = _update(worker + _ASLEEP, "xchg", 0).equals(0)
            with b.when(sleeps.value):
                external(
                    b, "PyThread_acquire_lock", I32, (worker + _LOCK).load(POINTER), b.c_int(1)
                )
