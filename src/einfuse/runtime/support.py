"""Loads our own native routines, which are written with the builder as kernels are."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from einfuse.codegen.builder.ir import (
    I64,
    IMPORT_PREFIX,
    POINTER,
    VOID,
    WORD,
    Builder,
    Index,
    Module,
    Type,
    Value,
)
from einfuse.runtime import disk, jit
from einfuse.runtime.host import best_target

OBJECT_HEAD = object.__basicsize__
"""Bytes before the fields of a Python object. The last word of them is its type."""

_METH_FASTCALL = 0x80


def external(b: Builder, name: str, returns: Type, *arguments: Index) -> Value:
    """Call a function of Python's C API, or one that was passed to `load_routines`."""
    return b.call(IMPORT_PREFIX + name, returns, *arguments)


def address_of(b: Builder, name: str) -> Value:
    """The address of an object of Python's C API, or of one that was passed to `load_routines`."""
    b.module.declarations[IMPORT_PREFIX + name] = f"@{IMPORT_PREFIX}{name} = external global i8"
    return b.symbol(IMPORT_PREFIX + name)


def load_routines(module: Module, provided: Mapping[str, int] = {}) -> jit.Code:
    """Compile a module, or find it compiled, and load it for the life of the process."""
    imports = {}
    for symbol in module.declarations:
        if symbol.startswith(IMPORT_PREFIX):
            name = symbol.removeprefix(IMPORT_PREFIX)
            imports[symbol] = provided.get(name) or python_address(name)
    ir, target = str(module), best_target()
    key = disk.make_key(ir, target)
    if (image := disk.read(key)) is None:
        image = jit.compile_object(ir, target)
        disk.write(key, image)
    code = jit.Code(image, target, imports)
    code.keep_forever()
    return code


def python_address(name: str) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, name))


def python_function(name: str, returns: Any, *parameters: Any) -> Callable[..., Any]:
    """A function of Python's C API, with types of its own; those of `pythonapi` are shared."""
    return ctypes.PYFUNCTYPE(returns, *parameters)(python_address(name))


def permanent(data: bytes) -> int:
    """The address of a copy of these bytes that is never freed, and is followed by a zero."""
    address: int = python_function("PyMem_RawCalloc", ctypes.c_void_p, *[ctypes.c_size_t] * 2)(
        len(data) + 1, 1
    )
    ctypes.memmove(address, data, len(data))
    return address


def words(*values: int) -> bytes:
    return array("q", values).tobytes()


BUILTIN_PARAMETERS = (POINTER, POINTER, I64)
"""Those of a function for `make_builtin`: its bound object, its arguments, and their count."""


def make_builtin(code: jit.Code, name: str, bound: object = None) -> Callable[..., Any]:
    """A native routine as a Python builtin, which costs far less to call than one of ctypes."""
    definition = permanent(words(permanent(name.encode()), code.address(name), _METH_FASTCALL, 0))
    pointer, reference = ctypes.c_void_p, ctypes.py_object
    create = python_function("PyCFunction_NewEx", reference, pointer, reference, pointer)
    builtin: Callable[..., Any] = create(definition, bound, None)
    return builtin


def capsule_pointer(capsule: object, name: bytes | None) -> int:
    read = python_function(
        "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
    )
    address: int = read(capsule, name)
    return address


# Python objects, as native code sees them


def field(base: Value, index: Index, type: Type = POINTER) -> Value:
    """One of the words that start at `base`."""
    return (base + WORD * index).load(type)


def type_of(instance: Value) -> Value:
    return (instance + (OBJECT_HEAD - WORD)).load(POINTER)


def length_of(instance: Value) -> Value:
    return (instance + OBJECT_HEAD).load(I64)


def tuple_items(instance: Value) -> Value:
    return instance + tuple.__basicsize__


def list_items(instance: Value) -> Value:
    return (instance + (OBJECT_HEAD + WORD)).load(POINTER)


def bytes_data(instance: Value) -> Value:
    return instance + (bytes.__basicsize__ - 1)


def none(b: Builder) -> Value:
    return address_of(b, "_Py_NoneStruct")


def retain(instance: Value) -> Value:
    external(instance.b, "Py_IncRef", VOID, instance)
    return instance


def release(*instances: Value) -> None:
    """Drop references. A null pointer is passed over."""
    for instance in instances:
        external(instance.b, "Py_DecRef", VOID, instance)


def call_object(callee: Value, *arguments: Value) -> Value:
    b = callee.b
    stack = b.reserve(WORD * len(arguments))
    for n, argument in enumerate(arguments):
        (stack + WORD * n).store(argument)
    return external(b, "PyObject_Vectorcall", POINTER, callee, stack, len(arguments), null(b))


def null(b: Builder) -> Value:
    return b.constant(POINTER, 0)


@contextmanager
def error_set_aside(b: Builder) -> Iterator[None]:
    """Keep a pending exception safe from code that may run Python."""
    saved = b.reserve(3 * WORD)
    external(b, "PyErr_Fetch", VOID, saved, saved + WORD, saved + 2 * WORD)
    yield
    external(b, "PyErr_Restore", VOID, *(field(saved, n) for n in range(3)))
