"""The ways to get a Tensor: borrowing memory, or allocating it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from einfuse import dtypes
from einfuse.errors import CopyError, OperandError, ShapeError
from einfuse.execute import copies
from einfuse.execute.site import active
from einfuse.memory import dlpack, layouts, pointer
from einfuse.memory.borrow import borrow, borrowers
from einfuse.memory.devices import CPU, parse_device
from einfuse.program.indexing import read_integers, read_shape
from einfuse.tensor.tensor import Tensor
from einfuse.tracing.spelling import Spelling
from einfuse.tracing.values import StandIn

_new = object.__new__


def asarray(obj: Any, dtype: Any = None, device: Any = None, copy: bool | None = None) -> Tensor:
    """A Tensor over an object's own memory, wherever that is possible.

    Args:
        obj: An array of any library, anything with DLPack, an array interface or a buffer, or
            nested sequences of numbers.
        dtype: The element type wanted; by default the object's.
        device: `"cpu"` or `"cuda:N"`; by default the object's.
        copy: True always copies, False raises rather than copy, and None copies only if it must.

    >>> asarray(bytearray(b"abc"))
    Tensor([97, 98, 99], dtype=uint8)
    """
    if (
        dtype is None
        and device is None
        and copy is None
        and type(obj) in borrowers
        and not active.trace
    ):
        tensor = _new(Tensor)
        tensor._view = borrowers[type(obj)](obj, None)
        return tensor
    if isinstance(obj, StandIn):
        if isinstance(obj, Tensor) and device is None:
            return obj.astype(obj.dtype if dtype is None else dtype, copy=bool(copy))
        return cast(
            "Tensor",
            obj._recorder.call(Spelling("ef.asarray", asarray), (obj, dtype, device, copy), {}),
        )
    copy = None if copy is None else bool(copy)
    wanted = None if dtype is None else dtypes.parse(dtype, dtypes.STORABLE)
    place = None if device is None else parse_device(device)
    tensor = obj if isinstance(obj, Tensor) else Tensor._over(borrow(obj, copy, wanted))
    source = tensor._view
    wanted, place = wanted or source.dtype, place or tensor.device
    if copy is False and (wanted, place) != (source.dtype, tensor.device):
        raise CopyError(
            f"the data is {source.dtype} on {tensor.device}, so {wanted} on {place} needs a copy, "
            "and copy=False forbids that"
        )
    is_fresh = place != tensor.device or (tensor is not obj and source.storage.is_ours)
    return tensor.to(place).astype(wanted, copy=bool(copy) and not is_fresh)


def from_dlpack(obj: Any, device: Any = None, copy: bool | None = None) -> Tensor:
    """As `asarray`, for an object that speaks DLPack, or a capsule."""
    if not dlpack.speaks_dlpack(obj):
        raise OperandError(f"a {type(obj).__name__} has no __dlpack__; try asarray")
    if device is not None and parse_device(device) == CPU and hasattr(obj, "__dlpack_device__"):
        obj = dlpack.reachable(obj, copy)
    return asarray(obj, None, device, copy)


def from_pointer(
    address: Any,
    shape: Any,
    dtype: Any,
    strides: Any = None,
    device: Any = CPU,
    owner: object = None,
    deleter: Callable[[Any], object] | None = None,
    readonly: bool = False,
    nbytes: int | None = None,
) -> Tensor:
    """A Tensor over memory at an address. If this raises, the memory is still the caller's.

    Args:
        address: Of the first element: an int, or a ctypes or cffi pointer or array.
        shape: Its shape.
        dtype: Its element type.
        strides: In elements; by default those of C order.
        device: Where the address points. The host never touches a device's memory.
        owner: An object to keep alive for as long as any view or export of the memory lives.
        deleter: Called once, with the address, when the last of those goes.
        readonly: Whether to refuse writes.
        nbytes: How many bytes start at the address. Every element must lie within them.
    """
    layout = layouts.dense(dtypes.parse(dtype, dtypes.STORABLE), read_shape(shape))
    if strides is not None:
        steps = read_integers(strides, "strides")
        if len(steps) != len(layout.shape):
            raise ShapeError(f"there are {len(steps)} strides for the shape {layout.shape}")
        layout = layout._replace(strides=tuple(step * layout.dtype.size for step in steps))
    if nbytes is not None:
        (nbytes,) = read_shape([nbytes])
    view = pointer.borrow(
        address,
        layout,
        device=parse_device(device),
        owner=owner,
        deleter=deleter,
        readonly=bool(readonly),
        nbytes=nbytes,
    )
    return Tensor._over(view)


def allocate(shape: Any, dtype: Any = None, device: Any = None) -> Tensor:
    element = dtypes.FLOAT64 if dtype is None else dtypes.parse(dtype, dtypes.STORABLE)
    return Tensor._over(copies.allocate(element, read_shape(shape), parse_device(device or CPU)))
