"""The private names of `torch.compile`'s tracer that we use. Importing it takes seconds."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from einfuse.runtime.internals import Library

LIBRARY = Library("torch")
_require = LIBRARY.require

current_translator = _require("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")
DictVariable = _require("torch._dynamo.variables.dicts:ConstDictVariable")
LazyVariable = _require("torch._dynamo.variables.lazy:LazyVariableTracker")
ListVariable = _require("torch._dynamo.variables.lists:BaseListVariable")
TensorVariable = _require("torch._dynamo.variables.tensor:TensorVariable")
tree_leaves = _require("torch.utils._pytree:tree_leaves")


def tensors_by_frame() -> Iterator[list[Any]]:
    """The tensors among the locals of each function that is being traced, innermost first.

    Each has a `device` and an `ndim`.
    """
    try:
        frame = current_translator().output.current_tx
        while frame is not None:
            yield [x for local in frame.symbolic_locals.values() for x in _tensors(local)]
            frame = getattr(frame, "parent", None)
    except AttributeError as error:
        LIBRARY.refusal(f"{type(error.obj).__name__}:{error.name}")()


def _tensors(variable: Any) -> Iterator[Any]:
    if type(variable) is LazyVariable:
        # Realising makes it a condition of the graph, which suits a tensor but not an unused number.
        if variable.is_realized() or any(map(torch.is_tensor, tree_leaves(variable.peek_value()))):
            variable = variable.realize()
    # isinstance would realise one that is still lazy.
    if issubclass(kind := type(variable), TensorVariable):
        yield variable
    elif issubclass(kind, ListVariable | DictVariable):
        items = variable.items
        for item in items.values() if isinstance(items, dict) else items:
            yield from _tensors(item)
