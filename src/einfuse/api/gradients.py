"""Differentiation with no framework."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from einfuse.errors import GradientError, TracingError
from einfuse.execute.site import active
from einfuse.memory.storage import storage_stats
from einfuse.tensor import autograd
from einfuse.tensor.creation import asarray, zeros
from einfuse.tensor.tensor import Tensor
from einfuse.tracing.tracer import Tracer


def constant(data: Any, dtype: Any = None) -> Tensor:
    """A tensor with no gradient. It shares a Tensor's memory, and copies anything else.

    So a buffer can be refilled between the forward and the backward pass.
    """
    return (
        asarray(data.detach(), dtype)
        if isinstance(data, Tensor | Tracer)
        else asarray(data, dtype, copy=True)
    )


def variable(data: Any, dtype: Any = None) -> Tensor:
    """As `constant`, but `backward` adds to its `grad`.

    >>> x = variable([1.0, 2.0])
    >>> (x * x).sum().backward()
    >>> x.grad
    Tensor([2., 4.], dtype=float64)
    """
    if active.trace:
        raise TracingError("a variable must be made outside a fused function")
    return constant(data, dtype)._as_variable()


def no_grad() -> AbstractContextManager[None]:
    """A context, or a decorator, in which this thread records nothing."""
    return autograd.paused()


def grad(output: Tensor, inputs: Tensor | Sequence[Tensor]) -> Any:
    """The gradient of a number with respect to some tensors, which can be differentiated in turn.

    It leaves their `grad` alone.
    """
    tensors = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    if strays := [x for x in (output, *tensors) if not isinstance(x, Tensor)]:
        raise GradientError(
            f"grad takes einfuse's tensors, outside a fused function, not {type(strays[0]).__name__}"
        )
    origins = [tensor._history() for tensor in tensors]
    if None in origins:
        raise GradientError(f"input {origins.index(None)} is a constant, which has no gradient")
    found = autograd.gradients(*output._seed(None), [origin for origin in origins if origin])
    results = [
        Tensor._of(found[origin])
        if origin in found
        else zeros(tensor.shape, tensor.dtype, tensor.device)
        for tensor, origin in zip(tensors, origins, strict=True)
    ]
    return results[0] if isinstance(inputs, Tensor) else results


class MemoryStats(NamedTuple):
    storages: int
    owned_bytes: int
    borrowed_bytes: int
    graph_nodes: int


def memory_stats() -> MemoryStats:
    """What our tensors, their views and exports, and the graph of their gradients hold now."""
    return MemoryStats(*storage_stats(), autograd.live_nodes())
