"""The private names of `torch.compile`'s tracer that we use. Importing it takes seconds."""

from __future__ import annotations

from einfuse.internals import Library

LIBRARY = Library("torch")
_require = LIBRARY.require

current_translator = _require("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")
DictVariable = _require("torch._dynamo.variables.dicts:ConstDictVariable")
LazyVariable = _require("torch._dynamo.variables.lazy:LazyVariableTracker")
ListVariable = _require("torch._dynamo.variables.lists:BaseListVariable")
TensorVariable = _require("torch._dynamo.variables.tensor:TensorVariable")
tree_leaves = _require("torch.utils._pytree:tree_leaves")
