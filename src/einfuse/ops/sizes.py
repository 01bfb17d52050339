"""Sizes that stay out of a Program, so that a change in one needs no new kernel."""

from __future__ import annotations

import sys
from functools import lru_cache
from typing import Any

import numpy as np

from einfuse.errors import ShapeError
from einfuse.program.indexing import read_integers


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
