"""New arrays. Within a fused function they are temporaries, of the arguments' library."""

from __future__ import annotations

from typing import Any

from einfuse.api.compiling import is_compiling, temporary_in_graph
from einfuse.execute.site import active
from einfuse.tensor.creation import allocate


def empty(shape: Any, dtype: Any = None, device: Any = None) -> Any:
    """A new Tensor whose elements are not set. The type is float64 unless given."""
    return (
        full(shape, 0, dtype, device)
        if is_compiling() or active.trace
        else allocate(shape, dtype, device)
    )


def full(shape: Any, value: Any, dtype: Any = None, device: Any = None) -> Any:
    """A new Tensor of one value. The type is float64, or complex128 for a complex value.

    Within a fused function it belongs to the arguments' library, as do `empty`, `zeros` and `ones`.
    """
    if dtype is None:
        dtype = (
            "complex128" if "complex" in str(getattr(value, "dtype", type(value))) else "float64"
        )
    if is_compiling():
        return temporary_in_graph(shape, value, dtype, device)
    if active.trace and (made := active.trace.create(shape, value, dtype, device)) is not None:
        return made
    return allocate(shape, dtype, device).fill_(value)


def zeros(shape: Any, dtype: Any = None, device: Any = None) -> Any:
    """A new Tensor of zeros. The type is float64 unless given."""
    return full(shape, 0, dtype, device)


def ones(shape: Any, dtype: Any = None, device: Any = None) -> Any:
    """A new Tensor of ones. The type is float64 unless given."""
    return full(shape, 1, dtype, device)
