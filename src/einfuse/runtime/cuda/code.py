"""Compiles and loads a Plan for a GPU. Its image is PTX, a zero, and the object code that launches it."""

from __future__ import annotations

import re

from einfuse.codegen.builder.ir import IMPORT_PREFIX
from einfuse.codegen.gpu.launches import KERNEL_PREFIX, Sources
from einfuse.planning.target import Target
from einfuse.runtime import jit
from einfuse.runtime.cuda import cublas, driver
from einfuse.runtime.host import best_target
from einfuse.runtime.support import permanent, words

_DRIVER_FUNCTIONS = ("cuCtxPushCurrent", "cuCtxPopCurrent", "cuLaunchKernel")
_handles: dict[bytes, int] = {}
"""Kernels are never unloaded, because a captured graph may launch them at any time."""


def compile_image(sources: Sources, gpu: Target) -> bytes:
    ptx = jit.compile_assembly(sources.device, gpu)
    return ptx.encode() + b"\0" + jit.compile_object(sources.host, best_target())


class DeviceCode(jit.Code):
    def __init__(self, image: bytes) -> None:
        ptx, _, launcher = image.partition(b"\0")
        imports = {name: driver.function_address(name) for name in _DRIVER_FUNCTIONS}
        imports |= cublas.routines() if b"take_cublas" in launcher else {}
        super().__init__(
            launcher, best_target(), {IMPORT_PREFIX + n: a for n, a in imports.items()}
        )
        if ptx not in _handles:
            _handles[ptx] = permanent(words(*_load(ptx)))
        self.kernels = _handles[ptx]
        """The address of their handles, which serve every device."""


def _load(ptx: bytes) -> list[int]:
    if not (count := len(re.findall(rb"\.entry ", ptx))):
        return []
    library = driver.call("cuLibraryLoadData", ptx + b"\0", [], [], 0, [], [], 0)
    names = (f"{KERNEL_PREFIX}{n}".encode() for n in range(count))
    return [int(driver.call("cuLibraryGetKernel", library, name)) for name in names]
