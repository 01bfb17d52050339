"""NumPy arrays as native code sees them, and new ones that start on a cache line."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from einfuse.codegen.builder.ir import I32, I64, POINTER, WORD, Builder, Index, Module, Value
from einfuse.memory.allocator import ALLOCATOR_FUNCTIONS, emit_allocator, new_context
from einfuse.planning.signature import Layout
from einfuse.runtime import jit, support
from einfuse.runtime.internals.numpy import C_API
from einfuse.runtime.support import OBJECT_HEAD, address_of, external, field, null

# Byte offsets of the public fields of PyArrayObject and PyArray_Descr.
DATA, RANK, SHAPE, STRIDES, DESCRIPTOR, FLAGS = (OBJECT_HEAD + n for n in (0, 8, 16, 24, 40, 48))
BYTE_ORDER, TYPE_NUMBER = OBJECT_HEAD + 10, OBJECT_HEAD + 12
WRITEABLE = 0x400

_API_SLOTS = {
    "PyArray_Type": 2,
    "PyArray_NewFromDescr": 94,
    "PyArray_SetBaseObject": 282,
    "PyDataMem_SetHandler": 304,
}
_DEFAULT_HANDLER_SLOT = 306
_HANDLER_NAME_BYTES = 127


def api_addresses() -> dict[str, int]:
    return {name: _api_slot(slot) for name, slot in _API_SLOTS.items()}


def _api_slot(slot: int) -> int:
    table = support.capsule_pointer(C_API, None)
    return ctypes.c_int64.from_address(table + WORD * slot).value


def allocator(layout: Layout) -> Callable[..., NDArray[Any]]:
    """A quick maker of uninitialised, aligned arrays with a dense layout. It ignores arguments."""
    shape = support.words(len(layout.shape), *layout.shape, *layout.strides)
    return partial(routines().empty, shape, layout.dtype.numpy)


class Routines(NamedTuple):
    empty: Callable[..., NDArray[Any]]
    wrap: Callable[[bytes, np.dtype[Any], object], NDArray[Any]]
    """Given an address, whether it is writable, a rank, a shape and strides; a type; and an owner."""
    address: Callable[[NDArray[Any]], int]


@jit.once
def routines() -> Routines:
    module = Module()
    emit_allocator(module)
    _emit_empty(module)
    _emit_wrap(module)
    _emit_address(module)
    # NumPy lets us choose an array's allocator, so it can be aligned and still own its data.
    default = ctypes.py_object.from_address(_api_slot(_DEFAULT_HANDLER_SLOT)).value
    inner = support.capsule_pointer(default, b"mem_handler") + _HANDLER_NAME_BYTES + 1
    code = support.load_routines(module, api_addresses())
    functions = map(code.address, ALLOCATOR_FUNCTIONS)
    name, version = b"einfuse_aligned".ljust(_HANDLER_NAME_BYTES, b"\0"), b"\1"
    handler = support.permanent(name + version + support.words(new_context(inner), *functions))
    new_capsule = support.python_function("PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3)
    capsule = new_capsule(handler, support.permanent(b"mem_handler"), None)
    return Routines(*(support.make_builtin(code, name, capsule) for name in Routines._fields))


def _emit_empty(module: Module) -> None:
    with module.function("empty", POINTER, support.BUILTIN_PARAMETERS) as b:
        handler, arguments, _ = b.arguments
        layout, descriptor = support.bytes_data(field(arguments, 0)), field(arguments, 1)
        previous = external(b, "PyDataMem_SetHandler", POINTER, handler)
        with b.when(previous.equals(0)):
            b.give(previous)
        array = _new_array(b, descriptor, layout, null(b), 0)
        with support.error_set_aside(b):
            support.release(external(b, "PyDataMem_SetHandler", POINTER, previous), previous)
        b.give(array)


def _emit_wrap(module: Module) -> None:
    with module.function("wrap", POINTER, support.BUILTIN_PARAMETERS) as b:
        description, descriptor, owner = (field(b.arguments[1], n) for n in range(3))
        description = support.bytes_data(description)
        flags = field(description, 1, I64) * WRITEABLE
        array = _new_array(b, descriptor, description + 2 * WORD, field(description, 0), flags)
        with b.when(array.differs(0)):
            external(b, "PyArray_SetBaseObject", I32, array, support.retain(owner))
        b.give(array)


def _emit_address(module: Module) -> None:
    with module.function("address", POINTER, support.BUILTIN_PARAMETERS) as b:
        data = (field(b.arguments[1], 0) + DATA).load(POINTER)
        b.give(external(b, "PyLong_FromVoidPtr", POINTER, data))


def _new_array(b: Builder, descriptor: Value, layout: Value, data: Value, flags: Index) -> Value:
    """`layout` points to the rank, the shape and the strides."""
    rank, shape = field(layout, 0, I64), layout + WORD
    kind = address_of(b, "PyArray_Type"), support.retain(descriptor)
    axes = b.c_int(rank), shape, shape + rank * WORD
    return external(b, "PyArray_NewFromDescr", POINTER, *kind, *axes, data, b.c_int(flags), null(b))
