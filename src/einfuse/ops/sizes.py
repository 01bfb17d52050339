"""Sizes that stay out of a Program, so that a change in one needs no new kernel."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from einfuse.dtypes import DType
from einfuse.errors import ShapeError
from einfuse.program.graph import Literal
from einfuse.program.indexing import read_integers
from einfuse.program.terms import Term

MOST_POSITIONS = 1 << 18


def length_operand(size: Any) -> Any:
    """An array with no memory, whose only axis is so long."""
    if type(size).__name__ == "SymInt":
        return sys.modules["torch"].empty((), device="cpu").expand(size)
    return _of_length(*read_integers([size], "a shape"))


@lru_cache(maxsize=256)
def _of_length(size: int) -> Any:
    if size < 0:
        raise ShapeError(f"a size cannot be negative, as {size} is")
    if size > sys.maxsize:
        raise ShapeError(f"the size {size} is too large")
    return np.ndarray(size, bool, b"\0", strides=(0,))


@lru_cache(maxsize=32)
def positions_operand(size: int) -> Any:
    """The numbers up to a size, in memory that nothing can write to."""
    if size > MOST_POSITIONS:
        raise ShapeError(f"an axis of {size} is too long to be numbered")
    return np.frombuffer(np.arange(size, dtype=np.int32).tobytes(), np.int32)


def length_of(x: Term, axes: Iterable[int], dtype: DType) -> Term:
    """The product of some of an array's extents, as a number."""
    counted = tuple([x.shape[axis] for axis in axes])
    return x.graph.add(Literal(dtype, 0, shape=(), value=1, counted=counted))
