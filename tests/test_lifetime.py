"""Memory lives while any view or export does, and is released exactly once."""

import contextlib
import ctypes
import gc
import threading
import time
import weakref

import cffi
import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, invariant, rule

import einfuse as ef
from tests.support import run_python, slow

EXPORTS = [
    lambda t: t.__dlpack__(),
    lambda t: t.__dlpack__(max_version=(1, 0)),
    np.from_dlpack,
    np.asarray,
    ef.Tensor.torch,
    ef.Tensor.memoryview,
    ef.from_dlpack,
    lambda t: ef.asarray(t.numpy()),
]


pytestmark = pytest.mark.usefixtures("reference_counting_alone")


class Lifetimes(RuleBasedStateMachine):
    """Bundles hold only numbers, so that the dict below is all that keeps memory alive."""

    tensors, exports, weaks = Bundle("tensors"), Bundle("exports"), Bundle("weaks")

    def __init__(self):
        super().__init__()
        self.held, self.weak, self.deletions, self.keys = {}, [], [], iter(range(10**6))

    def hold(self, block, holder):
        key = next(self.keys)
        self.held[key] = block, holder
        return key

    @rule(target=tensors)
    def borrow(self):
        block, memory, deletions = len(self.deletions), np.ones(4), self.deletions
        deletions.append(0)

        def deleter(_):
            deletions[block] += 1

        return self.hold(
            block, ef.from_pointer(memory.ctypes.data, 4, float, owner=memory, deleter=deleter)
        )

    @rule(target=tensors, key=tensors)
    def view(self, key):
        block, tensor = self.held[key]
        return self.hold(block, tensor[None].transpose()[:, 0])

    @rule(target=exports, key=tensors, export=st.sampled_from(EXPORTS))
    def export(self, key, export):
        block, tensor = self.held[key]
        return self.hold(block, export(tensor))

    @rule(key=tensors)
    def compute(self, key):
        assert ef.einsum("i->", self.held[key][1]).item() == 4

    @rule(target=weaks, key=tensors)
    def weaken(self, key):
        block, tensor = self.held[key]
        self.weak.append((block, tensor.weak()))
        return len(self.weak) - 1

    @rule(target=exports, position=weaks)
    def lock(self, position):
        block, weak = self.weak[position]
        tensor = weak.lock()
        assert (tensor is None) == (self.deletions[block] == 1)
        return self.hold(None if tensor is None else block, tensor)

    @rule(key=consumes(tensors) | consumes(exports))
    def drop(self, key):
        del self.held[key]

    @invariant()
    def released_once_when_nothing_holds_it(self):
        alive = {block for block, _ in self.held.values()}
        assert self.deletions == [int(block not in alive) for block in range(len(self.deletions))]
        assert all(weak.expired == (block not in alive) for block, weak in self.weak)


TestLifetimes = Lifetimes.TestCase
TestLifetimes.settings = settings(max_examples=100, stateful_step_count=40)


@pytest.mark.parametrize("make", [np.ones, lambda n: torch.from_numpy(np.ones(n))])
def test_the_lender_lives_until_the_last_export_goes(make):
    lender = make(4)
    memory = lender if isinstance(lender, np.ndarray) else lender.untyped_storage()
    alive, tensor = weakref.ref(memory), ef.asarray(lender)
    weak, export = tensor.weak(), np.from_dlpack(tensor[1:])
    del lender, memory, tensor
    assert alive() is not None
    assert weak.lock().tolist() == [1] * 4
    del export
    assert (alive(), weak.lock(), weak.expired) == (None, None, True)


def test_a_weak_reference_follows_our_views_and_not_the_lender():
    lender = np.ones(3)
    weak = ef.asarray(lender).weak()
    assert weak.expired


def test_lock_cannot_revive_memory_that_is_being_freed():
    memory, freeing, seen = np.ones(1), threading.Event(), []

    def deleter(_):
        freeing.set()
        time.sleep(0.05)

    holder = [ef.from_pointer(memory.ctypes.data, 1, float, deleter=deleter)]
    weak = holder[0].weak()
    thread = threading.Thread(target=lambda: freeing.wait() and seen.append(weak.lock()))
    thread.start()
    holder.clear()
    thread.join()
    assert seen == [None]


def test_a_finaliser_in_a_cycle_never_reads_freed_memory():
    memory, events = np.ones(1), []

    class Holder:
        def __del__(self):
            with contextlib.suppress(ef.ExchangeError):
                events.append(self.tensor.item())

    tensor = ef.from_pointer(memory.ctypes.data, 1, float, deleter=lambda _: events.append("freed"))
    holder = Holder()
    holder.tensor, holder.itself = tensor, holder
    del tensor, holder
    gc.collect()
    assert events in (["freed"], [1, "freed"])


def test_memory_stats():
    before = ef.memory_stats()
    owned, borrowed = ef.zeros(100)[1:], ef.asarray(np.ones(10, np.float32)).numpy()
    assert np.subtract(ef.memory_stats(), before).tolist()[:3] == [2, 800, 40]
    del owned, borrowed
    assert ef.memory_stats() == before


def test_ctypes_and_cffi_pointers_and_deleters():
    code = """
    import ctypes, cffi
    libc, ffi = ctypes.CDLL(None), cffi.FFI()
    libc.calloc.restype = ctypes.c_void_p
    ffi.cdef("void *calloc(size_t, size_t); void free(void *);")
    c = ffi.dlopen(None)
    typed = ctypes.cast(libc.calloc(4, 8), ctypes.POINTER(ctypes.c_double))
    for pointer, free in ((libc.calloc(4, 8), libc.free), (typed, libc.free), (c.calloc(4, 8), c.free)):
        print(ef.from_pointer(pointer, (2, 2), "float64", deleter=free).fill_(2).tolist())
    """
    assert run_python(code).splitlines() == ["[[2.0, 2.0], [2.0, 2.0]]"] * 3


def test_a_pointer_object_is_kept_alive_and_strides_are_in_elements():
    for array in (cffi.FFI().new("int32_t[]", [1, 2, 3]), (ctypes.c_int32 * 3)(1, 2, 3)):
        alive, tensor = (
            weakref.ref(array),
            ef.from_pointer(array, 2, "int32", strides=2, readonly=True),
        )
        del array
        assert alive() is not None
        assert (tensor.tolist(), tensor.readonly) == ([1, 3], True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"address": 0}, "null"),
        ({"address": -8}, "address space"),
        ({"address": "here"}, "must be an int"),
        ({"shape": (2**40, 2**40)}, "overflows"),
        ({"shape": (-1,)}, "negative"),
        ({"nbytes": 31}, "outside the 31 bytes"),
        ({"nbytes": 64, "strides": (-1,)}, "outside the 64 bytes"),
        ({"strides": (1, 1)}, "2 strides"),
        ({"address": (ctypes.c_double * 3)()}, "outside the 24 bytes"),
        ({"dtype": ">f8"}, "byte order"),
        ({"address": np.ones(1, int)}, "must be an int"),
        ({"dtype": "object"}, "type object"),
        ({"device": "gpu"}, "device must be"),
        ({"deleter": 3}, "must be callable"),
    ],
)
def test_a_refused_pointer_is_still_the_callers(changes, message):
    memory, freed = np.ones(8), []
    arguments = {
        "address": memory.ctypes.data + 32,
        "shape": 4,
        "dtype": float,
        "deleter": freed.append,
    }
    with pytest.raises(ef.EinfuseError, match=message):
        ef.from_pointer(**arguments | changes)
    gc.collect()
    assert not freed


BORROWED = """
import ctypes, os, threading, torch
from einfuse.runtime.support import capsule_pointer, permanent, python_function
memory = np.ones(4)
def borrowed(write=os.write):
    return ef.from_pointer(memory.ctypes.data, 4, float, owner=memory, deleter=lambda _: write(1, b"freed "))
"""


def test_a_deleter_runs_while_an_exception_unwinds():
    code = """
for export in (lambda t: t, lambda t: t.__dlpack__(), np.from_dlpack, torch.from_dlpack):
    try:
        [export(borrowed()), 1 / 0]
    except ZeroDivisionError:
        os.write(1, b"caught ")
"""
    assert run_python(BORROWED + code).split() == ["freed", "caught"] * 4


def test_a_deleter_runs_on_a_thread_that_python_does_not_know():
    code = """
capsule = borrowed().__dlpack__(max_version=(1, 0))
managed = capsule_pointer(capsule, b"dltensor_versioned")
python_function("PyCapsule_SetName", ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(capsule, permanent(b"used"))
del capsule
libc, thread = ctypes.CDLL(None), ctypes.c_void_p()
os.write(1, b"held ")
libc.pthread_create(ctypes.byref(thread), None, ctypes.c_void_p.from_address(managed + 16), ctypes.c_void_p(managed))
libc.pthread_join(thread, None)
os.write(1, b"joined")
"""
    assert run_python(BORROWED + code) == "held freed joined"


def test_deleters_run_at_exit_and_not_before_the_exit_handlers():
    code = """
import atexit, functools
atexit.register(os.write, 1, b"handler ")
# Not a function of this module, whose globals would tie it to the exports in a hidden cycle.
say = eval("lambda _: write(1, b'freed ')", {"write": os.write})
def borrowed():
    return ef.from_pointer(memory.ctypes.data, 4, float, owner=memory, deleter=say)
kept = [borrowed(), borrowed().__dlpack__(), np.from_dlpack(borrowed()), borrowed().torch()]
"""
    assert run_python(BORROWED + code).split() == ["handler"] + ["freed"] * 4


@slow
def test_a_million_cycles_leave_memory_flat():
    code = """
    import gc, os
    gc.disable()
    def resident():
        return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    def cycle(count):
        for n in range(count):
            lent = np.from_dlpack(ef.asarray(np.empty(4)))
            if n % 16 == 0:
                ef.from_dlpack(lent).numpy()
    cycle(20_000)
    before = resident()
    cycle(1_000_000)
    print(resident() - before < 2_000_000, ef.memory_stats().storages)
    """
    assert run_python(code) == "True 0"
