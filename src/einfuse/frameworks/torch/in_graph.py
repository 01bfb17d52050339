"""The one function that `torch.compile` puts in its graph. Its arguments must be tensors or plain data."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from einfuse.dynamo import FUNCTIONS
from einfuse.execute.constants import Sparse

_SPARSE = "sparse:"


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
    return FUNCTIONS[name](*map(_decode, args), **kwargs)
