"""What `torch.compile` traces in place of our functions. Arguments in its graph are tensors or plain data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from einfuse.execute.constants import Sparse
from einfuse.lazy import load

_SPARSE = "sparse:"

_devices: list[str | None] = [None]
"""That of the arguments of each fused function that is being traced. Only one thread compiles at a time."""


def encode(argument: Any) -> Any:
    if isinstance(argument, np.ndarray):
        return torch.from_numpy(argument)
    return _SPARSE + argument.digest if isinstance(argument, Sparse) else argument


def _decode(argument: Any) -> Any:
    if isinstance(argument, str) and argument.startswith(_SPARSE):
        return Sparse.known[argument.removeprefix(_SPARSE)]
    return float(argument) if isinstance(argument, torch.SymFloat) else argument


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call(name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(load("einfuse"), name)(*map(_decode, args), **kwargs)


# The tracer runs these while it compiles and records nothing, so it allows them within `checkpoint`.


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _enter(device: str | None) -> None:
    _devices[:] = [*_devices[-64:], device or _devices[-1]]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _leave() -> None:
    _devices[:] = _devices[:-1] or [None]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _device() -> str | None:
    return _devices[-1]


def run_body(body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A number on the host goes along with any device."""
    devices = [x.device for x in _tensors([args, kwargs]) if x.ndim or x.device.type != "cpu"]
    _enter(str(max(devices, key=lambda device: device.type != "cpu")) if devices else None)
    result = body(*args, **kwargs)
    _leave()
    return result


def _tensors(item: Any) -> list[torch.Tensor]:
    if isinstance(item, list | tuple | dict):
        return [
            x
            for inner in (item.values() if isinstance(item, dict) else item)
            for x in _tensors(inner)
        ]
    return [item] if isinstance(item, torch.Tensor) else []


def full(shape: Any, value: Any, dtype: Any, device: Any) -> torch.Tensor:
    sizes = shape if isinstance(shape, list | tuple) else [shape]
    kind = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    return torch.full(sizes, value, dtype=kind, device=_device() if device is None else device)
