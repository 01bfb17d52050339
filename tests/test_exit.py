"""A deleter runs exactly once at exit, however its memory is still held."""

import os
import sys
from textwrap import dedent

import pytest

from tests.support import run_python

PRELUDE = """
import atexit, os, sys, threading
memory = np.arange(4.0)
start = memory.ctypes.data

def say(*words):
    os.write(1, " ".join([*map(str, words), ""]).encode())

def borrowed(name):
    def deleter(address):
        say(name if address == start else "wrong")
        memory[:] = -1
    return ef.from_pointer(start, 4, float, owner=memory, deleter=deleter)

def on_daemon(work):
    ready = threading.Event()
    threading.Thread(target=work, args=(ready,), daemon=True).start()
    ready.wait()
"""

HOLDERS = {
    "global": "kept = borrowed('freed')",
    "cycle": "kept = [borrowed('freed')]; kept.append(kept)",
    "uncollected garbage": """
        import gc
        gc.disable()
        kept = [borrowed('freed')]; kept.append(kept)
        del kept
        """,
    "numpy": "kept = borrowed('freed').numpy()",
    "dlpack": "kept = np.from_dlpack(borrowed('freed'))",
    "unused capsule": "kept = borrowed('freed').__dlpack__()",
    "buffer": "kept = memoryview(borrowed('freed'))",
    "many views": "t = borrowed('freed'); kept = [t[1:], t.numpy(), np.from_dlpack(t), t.weak()]",
    "operand": "kept = borrowed('freed'); ef.einsum('i,i', kept, kept)",
    "sys": "sys.kept = borrowed('freed').numpy()",
    "leak": """
        import ctypes
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(borrowed('freed')))
        """,
    "waiting daemon": """
        def work(ready):
            kept = borrowed('freed')
            ready.set()
            threading.Event().wait()
        on_daemon(work)
        """,
    "computing daemon": """
        def work(ready):
            kept = borrowed('freed')
            while ef.einsum('i->', kept).item() == 6:
                ready.set()
            say('read after free')
            ready.set()
        on_daemon(work)
        """,
    "sys.exit": """
        def main():
            kept = borrowed('freed').numpy()
            sys.exit()
        main()
        """,
    "already dropped": "borrowed('freed').numpy()",
}


def said(code):
    return run_python(PRELUDE + dedent(code)).split()


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_deleter_runs_once(holder):
    assert said(HOLDERS[holder]) == ["freed"]


def test_handlers_threads_and_finalisers_can_still_read_the_memory():
    code = """
    kept = borrowed('freed').numpy()
    atexit.register(lambda: say('handler', kept.sum()))

    def late():
        threading.main_thread().join()
        say('thread', kept.sum())
    threading.Thread(target=late).start()

    class Reader:
        def __del__(self):
            say('finaliser', kept.sum())
    import gc
    gc.disable()
    reader = Reader()
    reader.cycle = reader
    del reader
    """
    assert said(code) == ["thread", "6.0", "handler", "6.0", "finaliser", "6.0", "freed"]


def test_memory_that_the_last_exit_handler_borrows(tmp_path):
    """One that was registered before einfuse was imported runs after einfuse's own."""
    (tmp_path / "sitecustomize.py").write_text(
        "import atexit, sys\natexit.register(lambda: sys.modules['__main__'].last())"
    )
    code = """
    def last():
        global kept
        kept = borrowed('freed').numpy()
    """
    path = os.pathsep.join([str(tmp_path), *sys.path])
    assert run_python(PRELUDE + dedent(code), PYTHONPATH=path) == "freed"


def test_deleters_run_newest_first_and_one_that_raises_stops_no_other():
    code = """
    def fail(_):
        say('failed')
        raise ValueError
    kept = [
        borrowed('first').numpy(),
        ef.from_pointer(start, 4, float, deleter=fail).numpy(),
        borrowed('last').numpy(),
    ]
    """
    assert said(code) == ["last", "failed", "first"]
