"""Borrowing from pyarrow."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from einfuse.errors import CopyError, ElementError, ExchangeError
from einfuse.memory import dlpack
from einfuse.memory.view import RawView


def borrow(array: Any, copy: bool | None) -> RawView:
    """An array of numbers, of fixed-size lists or of tensors, in one chunk or, by copying, in many."""
    if hasattr(array, "columns"):
        raise ExchangeError("an Arrow table is not one array; borrow its columns one by one")
    if array.null_count:
        raise ExchangeError(
            f"the Arrow array has {array.null_count} nulls; use fill_null or drop_null"
        )
    if isinstance(array, pa.ChunkedArray):
        if array.num_chunks == 1:
            return borrow(array.chunk(0), copy)
        if copy is False:
            raise CopyError(
                f"the Arrow array is in {array.num_chunks} chunks, and copy=False forbids a copy"
            )
        return borrow(array.combine_chunks(), copy)
    if isinstance(array, pa.FixedShapeTensorArray):
        rows = borrow(array.storage, copy).reshaped((len(array), *array.type.shape))
        assert rows is not None
        order = array.type.permutation or range(len(array.type.shape))
        return rows.permuted([0, *(axis + 1 for axis in order)])
    if pa.types.is_fixed_size_list(array.type):
        values = borrow(array.flatten(), copy)
        rows = values.reshaped((len(array), array.type.list_size, *values.shape[1:]))
        assert rows is not None
        return rows
    if pa.types.is_boolean(array.type):
        raise ElementError(
            "Arrow packs booleans into bits, which cannot be borrowed; cast to uint8 first"
        )
    if not (pa.types.is_integer(array.type) or pa.types.is_floating(array.type)):
        raise ElementError(f"the Arrow array has type {array.type}, which is not a plain number")
    return dlpack.borrow(array, copy)
