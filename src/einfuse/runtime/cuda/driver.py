"""Calls the driver through NVIDIA's bindings, and turns its errors into ours."""

from __future__ import annotations

import ctypes
import os
from functools import cache
from typing import Any, NoReturn

from einfuse.errors import AllocationError, DeviceError
from einfuse.lazy import load

OLDEST_VERSION = 12_000
"""The first that loads code for every device at once."""
OUT_OF_MEMORY, _NOT_INITIALIZED, _STUB_LIBRARY, _NO_DEVICE = 2, 3, 34, 100
_NO_DRIVER = "there is no CUDA driver (libcuda.so.1); install NVIDIA's driver, or use the CPU"
_FORKED = (
    "CUDA cannot be used in a process that was forked after CUDA had started; "
    "start processes with multiprocessing's 'spawn' or 'forkserver' method"
)
_ADVICE = {
    _NOT_INITIALIZED: _FORKED,
    _STUB_LIBRARY: _NO_DRIVER,
    _NO_DEVICE: "there is no CUDA device; check nvidia-smi and CUDA_VISIBLE_DEVICES",
}

_bindings: Any = None
_is_forked = False


def is_installed() -> bool:
    """Whether there is a driver. With none, no work can be waiting on any device."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def is_started() -> bool:
    """Whether we have started it, in this very process."""
    return _bindings is not None


def api() -> Any:
    """NVIDIA's module, once the driver has started."""
    global _bindings  # noqa: PLW0603
    if _bindings is None:
        if _is_forked or not is_installed():
            raise DeviceError(_FORKED if _is_forked else _NO_DRIVER)
        try:
            bindings = load("cuda.bindings.driver")
        except ImportError:
            raise DeviceError(
                "a GPU needs NVIDIA's bindings: pip install 'einfuse[cuda]'"
            ) from None
        if status := bindings.cuInit(0)[0]:
            _refuse(bindings, status, "cuInit")
        if (version := bindings.cuDriverGetVersion()[1]) < OLDEST_VERSION:
            raise DeviceError(f"the driver is for CUDA {version // 1000}; update it to 12 or later")
        _bindings = bindings
    return _bindings


def _forget() -> None:
    global _bindings, _is_forked
    _bindings, _is_forked = None, _is_forked or _bindings is not None


os.register_at_fork(after_in_child=_forget)


def call(name: str, *arguments: Any) -> Any:
    """Gives the function's first result, if it has any."""
    status, *results = getattr(api(), name)(*arguments)
    if status:
        refuse(status, name)
    return results[0] if results else None


def refuse(status: int, doing: str) -> NoReturn:
    _refuse(api(), status, doing)


def _refuse(bindings: Any, status: int, doing: str) -> NoReturn:
    if status == OUT_OF_MEMORY:
        raise AllocationError(
            f"the GPU is out of memory (in {doing}); free some, use smaller operands, "
            "or pass memory_limit="
        )
    names = {int(result): result.name for result in bindings.CUresult}
    raise DeviceError(_ADVICE.get(status) or f"{doing} failed with {names.get(status, status)}")


@cache
def function_address(name: str) -> int:
    """For native code. A handle of 0 means the legacy stream to these."""
    return int(call("cuGetProcAddress", name.encode(), OLDEST_VERSION, 0))
