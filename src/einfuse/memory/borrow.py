"""Picks the protocol to borrow an object's memory through."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from einfuse.dtypes import DType
from einfuse.errors import CopyError, EinfuseError, ExchangeError, OperandError
from einfuse.lazy import load
from einfuse.memory import arrow, cuda_interface, dlpack, host, pointer
from einfuse.memory.view import RawView

type Borrower = Callable[[Any, bool | None], RawView]

_LIBRARIES = {
    ("torch", "Tensor"): "einfuse.frameworks.torch.memory",
    ("cupy", "ndarray"): "einfuse.frameworks.cupy.memory",
    ("pyarrow.lib", "_Tabular"): "einfuse.memory.arrow",
    ("pyarrow.lib", "ChunkedArray"): "einfuse.memory.arrow",
}
"""Classes that need more care than their protocols show, and the modules that take it."""
MAX_KNOWN_TYPES = 256
borrowers: dict[type, Borrower] = {np.ndarray: host.borrow_array}
"""The way to borrow from each type that has been seen, where the type alone decides it."""


def borrow(lender: Any, copy: bool | None = None, dtype: DType | None = None) -> RawView:
    """Share the lender's memory if at all possible. `dtype` guides the reading of a sequence."""
    kind = type(lender)
    if type(view := getattr(lender, "_view", None)) is RawView:
        return view
    for base in kind.__mro__ if kind not in borrowers else ():
        if module := _LIBRARIES.get((base.__module__, base.__name__)):
            borrower: Borrower = load(module).borrow
            if len(borrowers) < MAX_KNOWN_TYPES:
                borrowers[kind] = borrower
            return borrower(lender, copy)
    if kind in borrowers:
        return borrowers[kind](lender, copy)
    if isinstance(lender, np.ndarray):
        host.refuse_masked(lender, "the array")
        return host.borrow_array(np.asarray(lender), copy)
    if isinstance(lender, np.generic):
        # A scalar is a value, as `np.asarray` takes it, although it has DLPack and a buffer.
        return _convert(lender, copy, dtype)
    if hasattr(lender, "__arrow_c_array__"):
        return arrow.borrow(lender, copy)
    if dlpack.speaks_dlpack(lender):
        return dlpack.borrow(lender, copy)
    if (interface := getattr(lender, "__cuda_array_interface__", None)) is not None:
        return cuda_interface.borrow(lender, interface)
    if (array := _exported_array(lender)) is not None:
        return host.borrow_array(array, copy)
    return _convert(lender, copy, dtype)


def is_exporter(candidate: object) -> bool:
    """Whether something that is not a NumPy object lends its memory through a protocol."""
    kind = type(candidate)
    if kind in (list, tuple) or isinstance(candidate, np.ndarray | np.generic):
        return False
    names = ("__cuda_array_interface__", "__array_interface__", "__arrow_c_array__")
    return (
        dlpack.speaks_dlpack(candidate)
        or kind.__module__ == "pyarrow.lib"
        or pointer.is_cffi(candidate)
        or any(hasattr(candidate, name) for name in names)
        or _buffer(candidate) is not None
    )


def _buffer(candidate: Any) -> memoryview | None:
    try:
        return memoryview(candidate)
    except TypeError:
        return None
    except ValueError as error:
        raise ExchangeError(
            f"this {type(candidate).__name__} cannot lend its memory: {error}"
        ) from None


def _exported_array(lender: Any) -> Any:
    """An array over memory lent as a buffer or through `__array_interface__`, which holds the loan."""
    if isinstance(lender, ctypes.c_void_p | ctypes._Pointer):
        raise OperandError("a ctypes pointer has no shape; give it one with from_pointer")
    try:
        if pointer.is_cffi(lender):
            buffer, name, shape = pointer.cffi_array(lender)
            return np.frombuffer(buffer, name).reshape(shape)
        if (buffer := _buffer(lender)) is not None:
            return np.asarray(buffer)
        if (interface := getattr(lender, "__array_interface__", None)) is not None:
            return host.from_interface(lender, interface)
    except (TypeError, ValueError) as error:
        if isinstance(error, EinfuseError):
            raise
        raise ExchangeError(
            f"this {type(lender).__name__} cannot be read as an array: {error}"
        ) from None
    return None


def _convert(source: Any, copy: bool | None, dtype: DType | None) -> RawView:
    """Whatever has only `__array__`, which may share, and sequences and numbers, which cannot."""
    kind = type(source).__name__
    if hasattr(source, "__array__") and not isinstance(source, np.generic):
        try:
            array = np.asanyarray(source, copy=False if copy is False else None)
        except ValueError as error:
            raise CopyError(f"this {kind} cannot be shared: {error}") from None
        return borrow(array, copy)
    if copy is False:
        raise CopyError(f"a {kind} has no array memory to share, and copy=False forbids a copy")
    return host.adopt(host.read_sequence(source, "the data", dtype))
