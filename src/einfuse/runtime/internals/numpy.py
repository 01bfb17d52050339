"""The private names of NumPy's that we use."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace

from einfuse.runtime.internals import Library

LIBRARY = Library("numpy")

C_API = LIBRARY.require("numpy._core._multiarray_umath:_ARRAY_API")
"""The capsule that every compiled extension imports."""

_error_state = LIBRARY.find(
    "numpy._core._multiarray_umath:_extobj_contextvar", SimpleNamespace(get=object)
)
error_state: Callable[[], object] = _error_state.get
"""Gives the same object until `errstate` or `seterr` changes anything. Its substitute never does."""
