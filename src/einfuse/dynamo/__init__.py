"""Keeps `torch.compile` from tracing into einfuse: it sees each call as one opaque function."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

FUNCTIONS: dict[str, Callable[..., Any]] = {}


def is_compiling() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def call_in_graph(name: str, *args: Any, **kwargs: Any) -> Any:
    # The tracer really runs an import, and that is what tells it how to treat the call.
    from einfuse.frameworks.torch import in_graph

    return in_graph.call(name, *map(in_graph.encode, args), **kwargs)


def device_in_graph() -> str | None:
    from einfuse.dynamo import devices

    device: str | None = devices.ambient_device()
    return device


def opaque[**P, Result](function: Callable[P, Result]) -> Callable[P, Result]:
    name = function.__name__
    FUNCTIONS[name] = function

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Result:
        return call_in_graph(name, *args, **kwargs) if is_compiling() else function(*args, **kwargs)

    return call
