"""The elements of a sparse constant that are not zero."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from einfuse import caches
from einfuse.dtypes import DType

_living: WeakValueDictionary[str, Pattern] = WeakValueDictionary()


@dataclass(frozen=True)
class Pattern:
    """It is compared and printed by its digest, so it is a cheap key however large it is."""

    shape: tuple[int, ...]
    dtype: DType
    digest: str
    data: bytes = field(compare=False, repr=False)
    """For each element, its position in C order and its value."""

    @staticmethod
    def of(shape: tuple[int, ...], dtype: DType, data: bytes) -> Pattern:
        """Equal patterns are one object."""
        digest = hashlib.sha256(repr((shape, dtype)).encode() + data).hexdigest()
        if digest not in _living:
            caches.charge(len(data))
        return _living.setdefault(digest, Pattern(shape, dtype, digest, data))

    @staticmethod
    def of_array(array: NDArray[Any], dtype: DType) -> Pattern:
        positions = np.flatnonzero(array)
        records = np.empty(len(positions), _record(dtype))
        records["position"], records["value"] = positions, array.flat[positions]
        return Pattern.of(array.shape, dtype, records.tobytes())

    @property
    def count(self) -> int:
        return len(self._records)

    def elements(self) -> Iterator[tuple[tuple[int, ...], complex]]:
        """The index and the value of each."""
        positions, values = self._records["position"], self._records["value"].tolist()
        axes = np.unravel_index(positions, (1, *self.shape))
        return zip(map(tuple, np.transpose(axes)[:, 1:].tolist()), values, strict=True)

    def dense(self) -> NDArray[Any]:
        array = np.zeros(self.shape, self.dtype.numpy)
        array.flat[self._records["position"]] = self._records["value"]
        return array

    @property
    def _records(self) -> NDArray[Any]:
        return np.frombuffer(self.data, _record(self.dtype))


def _record(dtype: DType) -> np.dtype[Any]:
    return np.dtype([("position", np.int32), ("value", dtype.numpy)])
