"""Borrowing from a bare address, or a ctypes or cffi pointer."""

from __future__ import annotations

import ctypes
import operator
import sys
from collections.abc import Callable
from numbers import Integral
from typing import Any

from einfuse.errors import ExchangeError, OperandError
from einfuse.memory import layouts, leftovers
from einfuse.memory.storage import Release, Storage
from einfuse.memory.view import RawView, checked_size
from einfuse.planning.signature import Layout


def is_cffi(candidate: object) -> bool:
    return type(candidate).__module__ == "_cffi_backend"


def cffi_array(array: Any) -> tuple[Any, str, list[int]]:
    """The buffer of a cffi array, NumPy's name for its elements, and its shape."""
    ffi = sys.modules["_cffi_backend"].FFI()
    kind, shape = ffi.typeof(array), []
    while kind.kind == "array":
        shape.append(len(array) if kind.length is None else kind.length)
        kind = kind.item
    if not shape or kind.kind != "primitive":
        raise OperandError("a cffi pointer has no shape; give it one with from_pointer")
    name = kind.cname
    bits = 8 * ffi.sizeof(kind)
    if "omplex" in name:
        return ffi.buffer(array), f"complex{bits}", shape
    if "float" in name or "double" in name:
        return ffi.buffer(array), f"float{bits}", shape
    signed = int(ffi.cast(kind, -1)) < 0
    return (
        ffi.buffer(array),
        "bool" if name == "_Bool" else f"{'' if signed else 'u'}int{bits}",
        shape,
    )


def _locate(pointer: Any) -> tuple[int, int | None]:
    """An address, and the size of what it points to if that is known."""
    if pointer is None or isinstance(pointer, Integral):
        return operator.index(pointer or 0), None
    if is_cffi(pointer):
        ffi = sys.modules["_cffi_backend"].FFI()
        kind = ffi.typeof(pointer).kind
        if kind in ("array", "pointer"):
            return int(ffi.cast("uintptr_t", pointer)), ffi.sizeof(
                pointer
            ) if kind == "array" else None
    elif isinstance(pointer, ctypes.Array):
        return ctypes.addressof(pointer), ctypes.sizeof(pointer)
    elif isinstance(pointer, ctypes.c_void_p | ctypes._Pointer):
        return ctypes.c_void_p.from_buffer(pointer).value or 0, None
    raise OperandError(
        f"the address must be an int, or a ctypes or cffi pointer, not {type(pointer).__name__}"
    )


def borrow(
    pointer: Any,
    layout: Layout,
    *,
    device: str,
    owner: object,
    deleter: Callable[[Any], object] | None,
    readonly: bool,
    nbytes: int | None,
) -> RawView:
    """If this raises, the memory is still the caller's, and the deleter has not been called."""
    address, known = _locate(pointer)
    size, (low, high) = checked_size(address, layout), layouts.span(layout)
    for limit in (nbytes, known):
        if limit is not None and (low < 0 or high > limit):
            raise ExchangeError(
                f"shape {layout.shape} of {layout.dtype} reaches bytes {low} to {high} from the "
                f"address, which is outside the {limit} bytes that are there"
            )
    # A ctypes or cffi object may be what owns the memory.
    held: object = (pointer, owner)
    if deleter is not None:
        if not callable(deleter):
            raise OperandError(f"the deleter must be callable, not {type(deleter).__name__}")
        held = leftovers.surely(Release(deleter, _argument(deleter, address), held))
    return RawView(
        Storage(address, size if nbytes is None else nbytes, held, device), 0, *layout, readonly
    )


def _argument(deleter: Any, address: int) -> object:
    """The address in the form that a deleter needs: ctypes would cut a plain int to 32 bits."""
    if isinstance(deleter, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        declared = deleter.argtypes[0] if deleter.argtypes else None
        is_typed = isinstance(declared, type) and issubclass(declared, ctypes._Pointer)
        return ctypes.cast(address, declared) if is_typed else ctypes.c_void_p(address)  # type: ignore[type-var, arg-type]
    if is_cffi(deleter) or is_cffi(getattr(deleter, "__self__", None)):
        return sys.modules["_cffi_backend"].FFI().cast("void *", address)
    return address
