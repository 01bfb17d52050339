"""Lending through DLPack.

The deleters are native code. One written in Python would crash if it ran while an exception was
unwinding, and could not run at all on a foreign thread at exit.
"""

from __future__ import annotations

import atexit
import ctypes
import threading
from collections.abc import Callable

from einfuse.codegen.builder.ir import I32, I64, POINTER, VOID, WORD, Module
from einfuse.memory import dlpack
from einfuse.memory.devices import to_dlpack_device
from einfuse.memory.view import RawView
from einfuse.runtime import jit, support
from einfuse.runtime.support import address_of, external, field

_TENSOR_WORDS = dlpack.TENSOR.size // WORD
_RANK_OFFSET, _SHAPE_WORD, _STRIDES_WORD = 16, 3, 4
_FORMS = {
    "legacy": (dlpack.LEGACY_NAME, 0, _TENSOR_WORDS),
    "versioned": (dlpack.VERSIONED_NAME, dlpack.VERSIONED_HEAD.size // WORD, 1),
}
"""For each kind of capsule: its name, and the words at which its tensor and its context lie."""


def make_capsule(view: RawView, flags: int | None) -> object:
    """A capsule that keeps the view's storage alive. With no flags, it is of the legacy kind."""
    view.storage.pin()
    address = 0 if 0 in view.shape else view.address
    description = (
        *to_dlpack_device(view.storage.device),
        len(view.shape),
        *dlpack.TYPE_CODES[view.dtype],
    )
    tensor = dlpack.TENSOR.pack(address, *description, 1, 0, 0, 0)
    axes = support.words(*view.shape, *view.element_strides)
    if flags is None:
        return _makers()["legacy"](tensor + bytes(dlpack.LEGACY_TAIL.size) + axes, view.storage)
    head = dlpack.VERSIONED_HEAD.pack(*dlpack.VERSION, 0, 0, flags)
    return _makers()["versioned"](head + tensor + axes, view.storage)


@jit.once
def _makers() -> dict[str, Callable[[bytes, object], object]]:
    module = Module()
    _emit_release(module)
    last_thread = support.permanent(bytes(WORD))
    provided = {"last_thread": last_thread}
    for form, (name, tensor_word, context_word) in _FORMS.items():
        provided[f"{form}_name"] = support.permanent(name)
        _emit_form(module, form, tensor_word, context_word)
    # The thread that runs the exit handlers is the one that goes on to tear the interpreter down.
    atexit.register(
        lambda: ctypes.memmove(last_thread, bytes(ctypes.c_uint64(threading.get_ident())), WORD)
    )
    code = support.load_routines(module, provided)
    return {form: support.make_builtin(code, f"make_{form}") for form in _FORMS}


def _emit_release(module: Module) -> None:
    """`release(object)` drops a reference from any thread, unless it is too late to."""
    with module.function("release", VOID, [POINTER], internal=True) as b:
        with b.when(external(b, "Py_IsInitialized", I32).equals(0)):
            thread = external(b, "PyThread_get_thread_ident", I64)
            is_last = thread.equals(address_of(b, "last_thread").load(I64))
            with b.when(~is_last | external(b, "PyGILState_GetThisThreadState", POINTER).equals(0)):
                b.give()
        state = external(b, "PyGILState_Ensure", I32)
        with support.error_set_aside(b):
            support.release(b.arguments[0])
        external(b, "PyGILState_Release", VOID, state)


def _emit_form(module: Module, form: str, tensor_word: int, context_word: int) -> None:
    with module.function(f"delete_{form}", VOID, [POINTER], internal=True) as b:
        storage = field(b.arguments[0], context_word)
        external(b, "free", VOID, b.arguments[0])
        b.call(b.symbol("release"), VOID, storage)

    with module.function(f"destroy_{form}", VOID, [POINTER], internal=True) as b:
        # A consumer renames the capsule when it takes over the call to the deleter.
        named = b.arguments[0], address_of(b, f"{form}_name")
        with b.when(external(b, "PyCapsule_IsValid", I32, *named).differs(0)):
            b.call(
                b.symbol(f"delete_{form}"),
                VOID,
                external(b, "PyCapsule_GetPointer", POINTER, *named),
            )

    with module.function(f"make_{form}", POINTER, support.BUILTIN_PARAMETERS) as b:
        image, storage = (field(b.arguments[1], n) for n in range(2))
        size = support.length_of(image)
        managed = external(b, "malloc", POINTER, size)
        with b.when(managed.equals(0)):
            b.give(external(b, "PyErr_NoMemory", POINTER))
        external(b, "memmove", POINTER, managed, support.bytes_data(image), size)
        tensor = managed + WORD * tensor_word
        axis_bytes = (tensor + _RANK_OFFSET).load(I32).cast("zext", I64) * WORD
        (tensor + WORD * _SHAPE_WORD).store(managed + (size - 2 * axis_bytes))
        (tensor + WORD * _STRIDES_WORD).store(managed + (size - axis_bytes))
        (managed + WORD * context_word).store(support.retain(storage))
        (managed + WORD * (context_word + 1)).store(b.symbol(f"delete_{form}"))
        parts = managed, address_of(b, f"{form}_name"), b.symbol(f"destroy_{form}")
        capsule = external(b, "PyCapsule_New", POINTER, *parts)
        with b.when(capsule.equals(0)):
            b.call(b.symbol(f"delete_{form}"), VOID, managed)
        b.give(capsule)
