"""Devices, which are named by strings: `"cpu"`, or `"cuda:N"`."""

from __future__ import annotations

import re

from einfuse.errors import ArgumentError, ExchangeError

CPU = "cpu"
_DL_CPU, _DL_CUDA, _DL_PINNED, _DL_MANAGED = 1, 2, 3, 13


def parse_device(spec: object) -> str:
    """Read a `device=` argument: a name, or a torch or JAX device."""
    match = re.fullmatch(r"(cpu|cuda)(?::(\d{1,4}))?", str(spec).strip().lower())
    if match is None:
        raise ArgumentError(f"the device must be 'cpu', 'cuda' or 'cuda:N', not {spec!r}")
    return CPU if match[1] == CPU else f"cuda:{int(match[2] or 0)}"


def device_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def from_dlpack_device(kind: int, index: int) -> str:
    """Pinned memory is host memory to us, and managed memory is device memory."""
    if kind in (_DL_CPU, _DL_PINNED):
        return CPU
    if kind in (_DL_CUDA, _DL_MANAGED) and index >= 0:
        return f"cuda:{index}"
    raise ExchangeError(f"DLPack device ({int(kind)}, {index}) is neither a CPU nor a CUDA device")


def to_dlpack_device(device: str) -> tuple[int, int]:
    return (_DL_CPU if device == CPU else _DL_CUDA, device_index(device))
