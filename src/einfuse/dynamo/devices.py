"""Where a temporary belongs, when `torch.compile` is tracing the body that makes it.

This reads the tracer's own frames. Having each fused function note its device would be a side effect,
which the tracer refuses within `checkpoint` and `cond`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from einfuse.internals import dynamo


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def ambient_device() -> str | None:
    """That of the innermost function with tensors; a GPU if any of them is on one."""
    frame: Any = dynamo.current_translator().output.current_tx
    while frame is not None:
        tensors = [x for local in frame.symbolic_locals.values() for x in _tensors(local)]
        # A number on the host goes along with any device.
        if devices := [x.device for x in tensors if x.ndim or x.device.type != "cpu"]:
            return str(max(devices, key=lambda device: device.type != "cpu"))
        frame = getattr(frame, "parent", None)
    return None


def _tensors(variable: Any) -> Iterator[Any]:
    if type(variable) is dynamo.LazyVariable:
        # Realising makes it a condition of the graph, which suits a tensor but not an unused number.
        if variable.is_realized() or any(
            map(torch.is_tensor, dynamo.tree_leaves(variable.peek_value()))
        ):
            variable = variable.realize()
    # isinstance would realise one that is still lazy.
    if issubclass(kind := type(variable), dynamo.TensorVariable):
        yield variable
    elif issubclass(kind, dynamo.ListVariable | dynamo.DictVariable):
        items = variable.items
        for item in items.values() if isinstance(items, dict) else items:
            yield from _tensors(item)
