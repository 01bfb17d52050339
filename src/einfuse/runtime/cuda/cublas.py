"""What a Plan's native code needs to call cuBLAS: one handle for each device, taken in turns."""

from __future__ import annotations

import ctypes
from typing import NoReturn

from einfuse.codegen.builder.ir import I32, I64, POINTER, VOID, WORD, Module, Value
from einfuse.errors import AllocationError, DeviceError
from einfuse.lazy import load
from einfuse.runtime import jit, support
from einfuse.runtime.cuda import driver
from einfuse.runtime.support import address_of, external

MAX_DEVICES = 1024
_NOT_INITIALIZED, _ALLOCATION_FAILED = 1, 3
_FULL_PRECISION_SUMS = 16
"""The mode in which a split sum of half-precision products is still totalled in float32."""
_FUNCTIONS = (
    "cublasCreate_v2",
    "cublasSetMathMode",
    "cublasSetStream_v2",
    "cublasSetWorkspace_v2",
    "cublasGemmStridedBatchedEx_64",
)


def find_library() -> ctypes.CDLL:
    """The one that the process has loaded already, if there is one."""
    finder = load("cuda.pathfinder")
    try:
        return ctypes.CDLL(finder.load_nvidia_dynamic_lib("cublas").abs_path)
    except finder.DynamicLibNotFoundError:
        raise DeviceError(
            "a large matrix product needs cuBLAS: pip install 'einfuse[cuda]'"
        ) from None


@jit.once
def routines() -> dict[str, int]:
    library = find_library()
    provided = {
        name: ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0 for name in _FUNCTIONS
    }
    provided |= {
        "cuCtxGetDevice": driver.function_address("cuCtxGetDevice"),
        "cublas_handles": support.permanent(bytes(WORD * MAX_DEVICES)),
        "cublas_lock": support.python_function("PyThread_allocate_lock", ctypes.c_void_p)(),
    }
    module = Module()
    _emit_take(module)
    with module.function("return_cublas", I32, [I32]) as b:
        external(b, "PyThread_release_lock", VOID, address_of(b, "cublas_lock"))
        b.give(b.arguments[0])
    code = support.load_routines(module, provided)
    return provided | {name: code.address(name) for name in ("take_cublas", "return_cublas")}


def _emit_take(module: Module) -> None:
    """`take_cublas(handle, stream, workspace, size)` gives a status. On success, call `return_cublas`."""
    with module.function("take_cublas", I32, [POINTER, POINTER, POINTER, I64]) as b:
        handle, stream, workspace, size = b.arguments

        def attempt(name: str, *arguments: Value) -> None:
            status = external(b, name, I32, *arguments)
            with b.when(status.differs(0)):
                b.give(b.call(b.symbol("return_cublas"), I32, status))

        device = b.reserve(WORD)
        with b.when(external(b, "cuCtxGetDevice", I32, device).differs(0)):
            b.give(b.c_int(_NOT_INITIALIZED))
        external(b, "PyThread_acquire_lock", I32, address_of(b, "cublas_lock"), b.c_int(1))
        slot = address_of(b, "cublas_handles") + device.load(I32).cast("zext", I64) * WORD
        with b.when(slot.load(POINTER).equals(0)):
            attempt("cublasCreate_v2", handle)
            attempt("cublasSetMathMode", handle.load(POINTER), b.c_int(_FULL_PRECISION_SUMS))
            slot.store(handle.load(POINTER))
        handle.store(own := slot.load(POINTER))
        # In this order, because setting the stream resets the workspace.
        attempt("cublasSetStream_v2", own, stream)
        attempt("cublasSetWorkspace_v2", own, workspace, size)
        b.give(b.c_int(0))


def refuse(status: int) -> NoReturn:
    if status == _ALLOCATION_FAILED:
        raise AllocationError("the GPU has too little memory left for cuBLAS; free some")
    raise DeviceError(f"cuBLAS failed with status {status}")
