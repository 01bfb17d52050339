"""DLPack, version 1: its structures, and borrowing through it."""

from __future__ import annotations

import ctypes
import struct
import sys
import threading
from typing import Any

from einfuse import dtypes
from einfuse.codegen.builder.ir import WORD
from einfuse.dtypes import DType
from einfuse.errors import CopyError, ElementError, ExchangeError
from einfuse.lazy import load
from einfuse.memory import layouts
from einfuse.memory.devices import CPU, from_dlpack_device, to_dlpack_device
from einfuse.memory.storage import Release, Storage
from einfuse.memory.streams import Stream
from einfuse.memory.view import RawView, checked_size
from einfuse.planning.signature import Layout
from einfuse.program.notation import MAX_RANK
from einfuse.runtime.cuda.device import LEGACY_STREAM
from einfuse.runtime.support import capsule_pointer, permanent, python_function

VERSION = (1, 3)
READ_ONLY, IS_COPIED = 1, 2
LEGACY_NAME, VERSIONED_NAME = b"dltensor", b"dltensor_versioned"

TENSOR = struct.Struct("=QiiiBBHQQQ")
"""Data, device type and index, rank, type code, bits and lanes, shape, strides, byte offset."""
VERSIONED_HEAD = struct.Struct("=IIQQQ")
"""Major and minor version, context, deleter, flags. The tensor follows."""
LEGACY_TAIL = struct.Struct("=QQ")
"""Context and deleter, which follow the tensor."""

TABLE_ATTRIBUTE, _TABLE_NAME = "__dlpack_c_exchange_api__", b"dlpack_exchange_api"
EXPORT_SLOT, LEND_SLOT, _STREAM_SLOT = 3, 5, 6
"""Words of the exchange table: owning and borrowed exports, and the current stream."""

_KIND_CODES = {"int": 0, "uint": 1, "float": 2, "complex": 5, "bool": 6}
_NAME_CODES = {"bfloat16": 4} | {dtype.name: 7 + n for n, dtype in enumerate(dtypes.FLOAT8)}
TYPE_CODES = {
    dtype: (_NAME_CODES.get(dtype.name) or _KIND_CODES[dtype.kind], 8 * dtype.size)
    for dtype in dtypes.STORABLE.values()
}
_TYPES: dict[tuple[int, int], DType] = {code: dtype for dtype, code in TYPE_CODES.items()}

_capsule_name = python_function("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
_rename = python_function("PyCapsule_SetName", ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
_USED_NAMES = {name: permanent(b"used_" + name) for name in (LEGACY_NAME, VERSIONED_NAME)}
_Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
_consuming = threading.RLock()


def is_capsule(candidate: object) -> bool:
    return type(candidate).__name__ == "PyCapsule"


def name_of(candidate: object) -> bytes | None:
    """Its name, if it is a capsule and has one."""
    return _capsule_name(candidate) if is_capsule(candidate) else None


def speaks_dlpack(candidate: object) -> bool:
    return (
        is_capsule(candidate)
        or hasattr(candidate, "__dlpack__")
        or hasattr(type(candidate), TABLE_ATTRIBUTE)
    )


def borrow(producer: Any, copy: bool | None) -> RawView:
    if is_capsule(producer):
        return consume(producer)
    return (
        _ask(producer, copy) if hasattr(producer, "__dlpack__") else _borrow_through_table(producer)
    )


def reachable(producer: Any, copy: bool | None) -> Any:
    """The producer, or if einfuse cannot use its kind of device, a capsule for the host."""
    try:
        from_dlpack_device(*producer.__dlpack_device__())
    except ExchangeError:
        return producer.__dlpack__(max_version=VERSION, dl_device=to_dlpack_device(CPU), copy=copy)
    return producer


def _ask(producer: Any, copy: bool | None) -> RawView:
    if not hasattr(producer, "__dlpack_device__"):
        raise ExchangeError(
            f"this {type(producer).__name__} has no __dlpack_device__, which DLPack needs"
        )
    on_host = from_dlpack_device(*producer.__dlpack_device__()) == CPU
    # Always named, because some producers do not synchronise by default.
    stream = None if on_host else LEGACY_STREAM
    sharing = {"copy": False} if copy is False else {}
    try:
        try:
            capsule = producer.__dlpack__(stream=stream, max_version=VERSION, **sharing)
        except TypeError:
            capsule = producer.__dlpack__(stream=stream)
    except (BufferError, RuntimeError) as error:
        raise ExchangeError(
            f"this {type(producer).__name__} cannot lend its memory: {error}"
        ) from error
    if not is_capsule(capsule):
        raise ExchangeError(f"__dlpack__ gave a {type(capsule).__name__}, not a capsule")
    view = consume(capsule)
    if copy is False and view.storage.is_ours:
        raise CopyError(f"this {type(producer).__name__} made a copy, and copy=False forbids that")
    return view


def consume(capsule: object) -> RawView:
    """Take over a capsule's tensor. One that is refused is left as it was, to clean up after itself."""
    with _consuming:
        name = _capsule_name(capsule)
        if name not in _USED_NAMES:
            used = name is not None and name.startswith(b"used_")
            raise ExchangeError(
                "the DLPack capsule has been used already; ask its producer for another"
                if used
                else f"the capsule is named {name!r}, so it does not hold a DLPack tensor"
            )
        managed = capsule_pointer(capsule, name)
        if name == VERSIONED_NAME:
            view, deleter = _read_versioned(managed)
        else:
            deleter = legacy_deleter(managed)
            view = _read_tensor(managed, readonly=not _is_torchs(deleter))
        _rename(capsule, _USED_NAMES[name])
        view.storage.owner = Release(_Deleter(deleter), managed) if deleter else capsule
        return view


def legacy_deleter(managed: int) -> int:
    return int(_unpack(LEGACY_TAIL, managed + TENSOR.size)[1])


def _is_torchs(deleter: int) -> bool:
    """An unversioned capsule has no read-only flag, so it is writable only if it is known to be."""
    return (
        "torch" in sys.modules and deleter == load("einfuse.frameworks.torch.memory").LEGACY_DELETER
    )


def table_function(kind: type, slot: int) -> int:
    """The address of a function in a type's exchange table."""
    table = capsule_pointer(getattr(kind, TABLE_ATTRIBUTE), _TABLE_NAME)
    while table and ctypes.c_uint32.from_address(table).value != VERSION[0]:
        table = ctypes.c_int64.from_address(table + WORD).value
    if not table:
        raise ExchangeError(f"{kind.__name__} has no DLPack exchange table of version {VERSION[0]}")
    return ctypes.c_int64.from_address(table + WORD * slot).value


def _borrow_through_table(producer: object) -> RawView:
    export = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
    result = ctypes.c_int64()
    export(table_function(type(producer), EXPORT_SLOT))(producer, ctypes.byref(result))
    deleter = _unpack(VERSIONED_HEAD, result.value)[3]
    release = Release(_Deleter(deleter), result.value) if deleter else producer
    try:
        view, _ = _read_versioned(result.value)
        view.storage.owner = release
    finally:
        # So that a refusal's traceback does not keep the lender alive.
        del release
    if view.storage.device != CPU:
        # The table does no synchronisation, so later readers must follow the producer's stream.
        ask = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)
        device = _unpack(TENSOR, result.value + VERSIONED_HEAD.size)[1:3]
        ask(table_function(type(producer), _STREAM_SLOT))(*device, ctypes.byref(result))
        view.storage.stream = Stream.of(device[1], result.value)
    return view


def _unpack(structure: struct.Struct, address: int) -> tuple[Any, ...]:
    return structure.unpack(ctypes.string_at(address, structure.size))


def _read_versioned(managed: int) -> tuple[RawView, int]:
    major, minor, _, deleter, flags = _unpack(VERSIONED_HEAD, managed)
    if major != VERSION[0]:
        raise ExchangeError(f"the tensor is of DLPack version {major}.{minor}; einfuse reads 1.x")
    view = _read_tensor(managed + VERSIONED_HEAD.size, readonly=bool(flags & READ_ONLY))
    if flags & IS_COPIED:
        view.storage.claim()
    return view, deleter


def _read_tensor(address: int, *, readonly: bool) -> RawView:
    data, kind, index, rank, code, bits, lanes, shape, strides, offset = _unpack(TENSOR, address)
    device = from_dlpack_device(kind, index)
    if lanes != 1 or (code, bits) not in _TYPES:
        raise ElementError(
            f"DLPack type code {code}, of {bits} bits and {lanes} lanes, is not supported"
        )
    if not 0 <= rank <= MAX_RANK or (rank and not shape):
        raise ExchangeError(
            f"the DLPack tensor has {rank} axes, or no shape; the limit is {MAX_RANK}"
        )
    dtype, axes = _TYPES[code, bits], struct.Struct(f"={rank}q")
    layout = layouts.dense(dtype, _unpack(axes, shape) if rank else ())
    if rank and strides:
        layout = Layout(
            dtype, layout.shape, tuple([n * dtype.size for n in _unpack(axes, strides)])
        )
    start = data and data + offset
    storage = Storage(start, checked_size(start, layout), None, device)
    return RawView(storage, 0, *layout, readonly)
