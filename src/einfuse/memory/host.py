"""Host memory, borrowed and lent as NumPy arrays. NumPy reads buffers and `__array_interface__`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from numbers import Number
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from einfuse import dtypes
from einfuse.errors import ArgumentError, CopyError, DeviceError, ExchangeError
from einfuse.memory import layouts, ndarray
from einfuse.memory.devices import CPU
from einfuse.memory.storage import Storage
from einfuse.memory.view import RawView
from einfuse.planning.signature import Layout
from einfuse.program.notation import MAX_RANK
from einfuse.runtime.support import words

_native_types: dict[np.dtype[Any], dtypes.DType] = {}
_new_view = tuple.__new__


def borrow_array(array: NDArray[Any], copy: bool | None) -> RawView:
    """Share an array's memory, or copy it if that is allowed and nothing else will do."""
    flags, dtype, owner = array.flags, _native_types.get(array.dtype), array
    if dtype is None:
        dtype = dtypes.storable(dtypes.numpy_name(array.dtype))
        if not array.dtype.isnative:
            return _copied(array, copy, "its byte order is not this machine's")
        _native_types[array.dtype] = dtype
    shape, strides = array.shape, array.strides
    if flags.forc:
        size = array.nbytes
    elif any(
        stride % dtype.size for stride, extent in zip(strides, shape, strict=True) if extent > 1
    ):
        return _copied(array, copy, f"its strides, {strides} bytes, are not whole {dtype} elements")
    else:
        low, high = layouts.span(Layout(dtype, shape, strides))
        size = high - low
    storage = Storage(
        ndarray.routines().address(array), size, owner if flags.owndata else _hold(array)
    )
    # Skips the named tuple's constructor, which would be a quarter of this function's time.
    return _new_view(RawView, (storage, 0, dtype, shape, strides, not flags.writeable))


def _hold(array: NDArray[Any]) -> object:
    """NumPy does not stop a map being closed, or a bytearray grown, under an array. An export does."""
    root: Any = array
    while (
        inner := root.obj if type(root) is memoryview else getattr(root, "base", None)
    ) is not None:
        root = inner
    if not isinstance(root, np.ndarray):
        with suppress(TypeError):
            return array, memoryview(root)
    return array


def _copied(array: NDArray[Any], copy: bool | None, reason: str) -> RawView:
    if copy is False:
        raise CopyError(
            f"the data cannot be shared, because {reason}, and copy=False forbids a copy"
        )
    return adopt(array.astype(array.dtype.newbyteorder("="), order="C"))


def adopt(array: NDArray[Any]) -> RawView:
    """A view of a new array that nobody else has."""
    view = borrow_array(array, None)
    view.storage.claim()
    return view


def adopter(layout: Layout) -> Callable[[NDArray[Any]], RawView]:
    """A quicker `adopt`, for arrays that we have allocated with this layout."""
    address, size, rest = ndarray.routines().address, layouts.span(layout)[1], (0, *layout, False)
    return lambda array: _new_view(RawView, (Storage(address(array), -size, array), *rest))


def refuse_masked(array: object, subject: str) -> None:
    if hasattr(array, "_mask") and np.ma.is_masked(array):
        raise ArgumentError(f"{subject} has masked elements; fill them first, with .filled()")


def as_ndarray(view: RawView) -> NDArray[Any]:
    """An array over the view's memory that keeps its storage alive. Pin the storage to hand it out."""
    if view.storage.device != CPU:
        raise DeviceError(
            f'the host cannot read or write memory on {view.storage.device}; copy it with .to("cpu")'
        )
    return outline(view)


def outline(view: RawView) -> NDArray[Any]:
    """An array at the view's address, which must not be read if that is on a GPU."""
    # NumPy would take a null address as a request to allocate.
    address = (view.address or 1).to_bytes(8, sys.byteorder)
    description = address + words(not view.readonly, len(view.shape), *view.shape, *view.strides)
    return ndarray.routines().wrap(description, view.dtype.numpy, view.storage)


def from_interface(owner: object, interface: dict[str, Any]) -> NDArray[Any]:
    """An array from `__array_interface__`, which keeps the owner and any buffer that it names."""
    if interface.get("mask") is not None:
        raise ExchangeError("the __array_interface__ has a mask, which einfuse cannot honour")
    if interface.get("version", 3) != 3:
        raise ExchangeError(f"__array_interface__ version {interface['version']} is unknown")
    data = interface.get("data")
    export = None if data is None or isinstance(data, tuple) else memoryview(data)
    array = np.asarray(SimpleNamespace(__array_interface__=interface, held=(owner, export)))
    if export is None:
        return array
    # Unlike the interface, the constructor checks that the elements lie within the buffer.
    return np.ndarray(array.shape, array.dtype, export, interface.get("offset", 0), array.strides)


def read_sequence(source: Any, subject: str, dtype: dtypes.DType | None = None) -> NDArray[Any]:
    """Nested sequences or a number, as a new array."""
    _check_rows(source, subject)
    try:
        array = np.array(source)
        # Integers are read again as the type wanted, so that none is rounded or wrapped on the way.
        if dtype is not None and dtype.kind in ("int", "uint") and array.dtype.kind in "iuf":
            return np.array(source, dtype.numpy)
        if dtype is not None and array.dtype == object and _has_only_numbers(array):
            return np.array(source, dtype.numpy)
        return array.astype(dtype.numpy) if dtype and dtype in dtypes.FLOAT8 else array
    except (ValueError, OverflowError, RuntimeError, TypeError) as error:
        raise ArgumentError(f"{subject} is not an array of {dtype or 'numbers'}: {error}") from None


def _check_rows(source: Any, subject: str, depth: int = MAX_RANK) -> None:
    """Refuse a row whose mask or gradient NumPy would drop."""
    if not depth or not isinstance(source, list | tuple):
        return
    if not all(issubclass(kind, Number) for kind in set(map(type, source))):
        for row in source:
            refuse_masked(row, subject)
            if hasattr(row, "_values_for_numpy"):
                row._values_for_numpy()
            _check_rows(row, subject, depth - 1)


def _has_only_numbers(array: NDArray[Any]) -> bool:
    return all(isinstance(item, Number) for item in array.flat)
