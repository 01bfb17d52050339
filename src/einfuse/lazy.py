"""Work that is put off until it is needed, and may then fall to a thread with a small stack."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, partial
from importlib import import_module
from types import ModuleType

STACK_BYTES = 16 << 20
_MAIN_THREAD = threading.main_thread().ident
"""Read once, because a fork makes any thread the main one, whatever its stack."""

_starting = threading.RLock()
"""The size of new stacks is one setting for the whole process."""
os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release
)


@cache
def load(module: str) -> ModuleType:
    """Import a module. Python's parser overflows a small stack, if it finds no bytecode."""
    return with_large_stack(partial(import_module, module))


def with_large_stack[Result](work: Callable[[], Result]) -> Result:
    return work() if threading.get_ident() == _MAIN_THREAD else on_own_thread(work)


def on_own_thread[Result](work: Callable[[], Result]) -> Result:
    """Run it on a new thread with a large stack. If the wait is interrupted, the work goes on."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    # Not a daemon, because exiting destroys LLVM's globals.
    thread = threading.Thread(target=run, name="einfuse-helper", daemon=False)
    return outcome.result() if _start(thread) else work()


def _start(thread: threading.Thread) -> bool:
    with _starting:
        before = threading.stack_size(STACK_BYTES)
        try:
            thread.start()
        except RuntimeError:
            # Python is exiting, or the system allows no more threads.
            return False
        finally:
            threading.stack_size(before)
    return True
