"""Borrowing through Arrow's C data interface, which needs no Arrow library."""

from __future__ import annotations

import ctypes
import json
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p
from typing import Any

from einfuse import dtypes
from einfuse.errors import CopyError, ElementError, ExchangeError
from einfuse.memory import dlpack, layouts
from einfuse.memory.storage import Storage
from einfuse.memory.view import RawView, checked_size
from einfuse.program.graph import Span
from einfuse.runtime.support import capsule_pointer

_TYPES = {
    **dict(zip("csil", dtypes.SIGNED.values(), strict=True)),
    **dict(zip("CSIL", dtypes.UNSIGNED.values(), strict=True)),
    **dict(zip("efg", (dtypes.FLOAT16, dtypes.FLOAT32, dtypes.FLOAT64), strict=True)),
}
_CAPSULES = (b"arrow_schema", b"arrow_array")
_FIXED_SIZE_LIST = "+w:"
_FAMILIES = {"u": "string", "z": "binary", "t": "time", "d": "decimal", "+": "nested", "n": "null"}
_TABLE = "an Arrow table is not one array; borrow its columns one by one"
_REFUSALS = {
    "b": "Arrow packs booleans into bits, which cannot be borrowed; cast to uint8 first",
    "+s": _TABLE,
}


class _Schema(ctypes.Structure):
    _fields_ = (
        *((name, c_char_p) for name in ("format", "name")),
        ("metadata", c_void_p),
        *((name, c_int64) for name in ("flags", "n_children")),
        ("children", POINTER(c_void_p)),
        *((name, c_void_p) for name in ("dictionary", "release")),
    )


class _Array(ctypes.Structure):
    _fields_ = (
        *((n, c_int64) for n in ("length", "null_count", "offset", "n_buffers", "n_children")),
        *((name, POINTER(c_void_p)) for name in ("buffers", "children")),
        *((name, c_void_p) for name in ("dictionary", "release")),
    )


def borrow(lender: Any, copy: bool | None) -> RawView:
    """An array of numbers, of fixed-size lists or of tensors, in one chunk or, by copying, in many."""
    if hasattr(lender, "columns"):
        raise ExchangeError(_TABLE)
    if (chunks := getattr(lender, "num_chunks", None)) is not None:
        if chunks != 1 and copy is False:
            raise CopyError(f"the Arrow array is in {chunks} chunks, and copy=False forbids a copy")
        lender = lender.chunk(0) if chunks == 1 else lender.combine_chunks()
    capsules = lender.__arrow_c_array__()
    if not (isinstance(capsules, tuple) and tuple(map(dlpack.name_of, capsules)) == _CAPSULES):
        raise ExchangeError("__arrow_c_array__ did not give a pair of capsules: a schema, an array")
    schema, array = map(capsule_pointer, capsules, _CAPSULES)
    if not (_Schema.from_address(schema).release and _Array.from_address(array).release):
        raise ExchangeError("the Arrow capsules have been used already")
    # Left in its capsule, the array is released when that is dropped.
    return _read(schema, array, capsules[1], 0, _Array.from_address(array).length)


def _read(schema_at: int, array_at: int, owner: object, first: int, count: int) -> RawView:
    """Some of an array's rows."""
    schema, array = _Schema.from_address(schema_at), _Array.from_address(array_at)
    kind, first = schema.format.decode(), first + array.offset
    if schema.dictionary or not (kind in _TYPES or kind.startswith(_FIXED_SIZE_LIST)):
        family = "dictionary" if schema.dictionary else _FAMILIES.get(kind[0].lower(), "other")
        raise ElementError(
            _REFUSALS.get(
                kind, f"the Arrow array has type {family} ({kind!r}), which is not a plain number"
            )
        )
    if nulls := _count_nulls(array, first, count):
        raise ExchangeError(f"the Arrow array has {nulls} nulls; use fill_null or drop_null")
    if kind in _TYPES:
        layout, start = layouts.dense(_TYPES[kind], (first + count,)), array.buffers[1] or 0
        storage = Storage(start, checked_size(start, layout) if count else 0, owner)
        return RawView(storage, 0, *layout, True).sliced((Span(first),))

    width = int(kind.removeprefix(_FIXED_SIZE_LIST))
    values = _read(schema.children[0], array.children[0], owner, first * width, count * width)
    metadata, shape, order = _metadata(schema), [width, *values.shape[1:]], None
    if metadata.get(b"ARROW:extension:name") == b"arrow.fixed_shape_tensor":
        tensor = json.loads(metadata[b"ARROW:extension:metadata"])
        shape, order = tensor["shape"], tensor.get("permutation")
    rows = values.reshaped((count, *shape))
    assert rows is not None
    return rows.permuted([0, *(axis + 1 for axis in order or range(len(shape)))])


def _count_nulls(array: _Array, first: int, count: int) -> int:
    """The array's own count may be unknown, and includes rows that a parent has sliced away."""
    if not array.null_count or not array.buffers[0]:
        return 0
    bitmap = ctypes.string_at(array.buffers[0] + first // 8, (first % 8 + count + 7) // 8)
    return count - (int.from_bytes(bitmap, "little") >> first % 8 & (1 << count) - 1).bit_count()


def _metadata(schema: _Schema) -> dict[bytes, bytes]:
    """It is a count of pairs, and then each key and value after its length."""
    if not (at := schema.metadata):
        return {}
    items, at = [], at + 4
    for _ in range(2 * c_int32.from_address(schema.metadata).value):
        length = c_int32.from_address(at).value
        items.append(ctypes.string_at(at + 4, length))
        at += 4 + length
    return dict(zip(items[::2], items[1::2], strict=True))
