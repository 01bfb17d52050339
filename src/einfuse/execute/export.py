"""`__dlpack__`: what a consumer may ask for, and when that takes a copy."""

from __future__ import annotations

from einfuse.errors import ArgumentError, CopyError, ExchangeError
from einfuse.execute.copies import copied, moved
from einfuse.memory import devices, dlpack, gpu
from einfuse.memory.devices import CPU
from einfuse.memory.dlpack_export import make_capsule
from einfuse.memory.view import RawView
from einfuse.runtime.cuda.device import LEGACY_STREAM

_NO_SYNCHRONISATION = -1


def unfit_for_torch(view: RawView) -> str | None:
    """What torch would get wrong about some memory, if anything."""
    if view.readonly:
        return "torch has no read-only tensors"
    if min(view.strides, default=0) < 0:
        return "torch has no negative strides"
    if not view.is_aligned:
        return f"torch needs {view.dtype} to start at a multiple of {view.dtype.size} bytes"
    return None


def export(
    view: RawView,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
    *,
    for_torch: bool,
) -> object:
    for name, pair in (("max_version", max_version), ("dl_device", dl_device)):
        # Not a TypeError, which tells a consumer that the keyword is unknown.
        if pair is not None and not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise ArgumentError(f"{name} must be a pair of integers, not {pair!r}")
    here = view.storage.device
    there = here if dl_device is None else devices.from_dlpack_device(*dl_device)
    if there not in (here, CPU):
        raise ExchangeError(f"a tensor on {here} cannot be exported to {there}")
    if there == CPU and stream is not None:
        raise ArgumentError(f"stream must be None for memory on the CPU, not {stream!r}")
    if stream is not None and (not isinstance(stream, int) or stream == 0 or stream < -1):
        raise ArgumentError(f"a CUDA stream must be None, -1, 1, 2 or a handle, not {stream!r}")

    reason = None
    if there != here:
        reason = f"the tensor is on {here}"
    elif here != CPU and not view.is_aligned:
        gpu.refuse_misaligned(view)
    elif for_torch:
        reason = unfit_for_torch(view)
    if reason and copy is False:
        raise CopyError(f"{reason}, and copy=False forbids a copy")
    is_copy = bool(reason or copy)
    if is_copy:
        view = copied(view) if there == here else moved(view, there)

    versioned = max_version is not None and max_version[0] >= dlpack.VERSION[0]
    if view.readonly and not versioned:
        raise ExchangeError(
            "the tensor is read-only, which an unversioned DLPack capsule cannot say; "
            "ask with max_version=(1, 0), or with copy=True"
        )
    if there != CPU and stream != _NO_SYNCHRONISATION:
        gpu.hand_over(view.storage, stream or LEGACY_STREAM)
    flags = dlpack.READ_ONLY * view.readonly | dlpack.IS_COPIED * is_copy
    return make_capsule(view, flags if versioned else None)
