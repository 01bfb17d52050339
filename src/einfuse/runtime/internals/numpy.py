"""The private name of NumPy's that we use."""

from __future__ import annotations

from einfuse.runtime.internals import Library

LIBRARY = Library("numpy")

C_API = LIBRARY.require("numpy._core._multiarray_umath:_ARRAY_API")
"""The capsule that every compiled extension imports."""
