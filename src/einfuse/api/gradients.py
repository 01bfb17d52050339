"""Differentiation with no framework."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from einfuse.errors import GradientError
from einfuse.memory.storage import storage_stats
from einfuse.ops.table import OPERATIONS
from einfuse.tensor import autograd
from einfuse.tensor.creation import allocate, asarray
from einfuse.tensor.tensor import Tensor
from einfuse.tracing.spelling import Spelling
from einfuse.tracing.values import StandIn


def constant(data: Any, dtype: Any = None) -> Tensor:
    """A tensor with no gradient. It shares a Tensor's memory, and copies anything else.

    So a buffer can be refilled between the forward and the backward pass.
    """
    if isinstance(data, Tensor):
        return asarray(data.detach(), dtype)
    if isinstance(data, StandIn):
        # It stays with the arguments' library, as a temporary does.
        data._recorder.has_recorded = True
        value: Any = OPERATIONS["detach"](data)
        return value if dtype is None else OPERATIONS["astype"](value, dtype)  # type: ignore[no-any-return]
    return asarray(data, dtype, copy=True)


def variable(data: Any, dtype: Any = None) -> Tensor:
    """As `constant`, but `backward` adds to its `grad`.

    >>> x = variable([1.0, 2.0])
    >>> (x * x).sum().backward()
    >>> x.grad
    Tensor([2., 4.], dtype=float64)
    """
    if isinstance(data, StandIn):
        return data._recorder.call(Spelling("ef.variable", variable), (data, dtype), {})  # type: ignore[no-any-return]
    return constant(data, dtype)._as_variable()


def no_grad() -> AbstractContextManager[None]:
    """A context, or a decorator, in which this thread records nothing."""
    return autograd.recording(False)


def grad(output: Tensor, inputs: Tensor | Sequence[Tensor]) -> Any:
    """The gradient of a number with respect to some tensors, which can be differentiated in turn.

    It leaves their `grad` alone.
    """
    tensors = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    if traced := [x for x in (output, *tensors) if isinstance(x, StandIn)]:
        return traced[0]._recorder.call(Spelling("ef.grad", grad), (output, inputs), {})
    if strays := [x for x in (output, *tensors) if not isinstance(x, Tensor)]:
        raise GradientError(f"grad takes einfuse's tensors, not {type(strays[0]).__name__}")
    origins = [tensor._history() for tensor in tensors]
    if None in origins:
        raise GradientError(f"input {origins.index(None)} is a constant, which has no gradient")
    found = autograd.gradients(*output._seed(None), [origin for origin in origins if origin])
    results = [
        Tensor._of(found[origin])
        if origin in found
        else allocate(tensor.shape, tensor.dtype, tensor.device).fill_(0)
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
