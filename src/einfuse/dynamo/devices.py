"""Where a temporary belongs, when `torch.compile` is tracing the body that makes it.

This reads the tracer's own frames. Having each fused function note its device would be a side effect,
which the tracer refuses within `checkpoint` and `cond`.
"""

from __future__ import annotations

import torch

from einfuse.internals import dynamo


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def ambient_device() -> str | None:
    """That of the innermost function with tensors; a GPU if any of them is on one."""
    for tensors in dynamo.tensors_by_frame():
        # A number on the host goes along with any device.
        if devices := [x.device for x in tensors if x.ndim or x.device.type != "cpu"]:
            return str(max(devices, key=lambda device: device.type != "cpu"))
    return None
