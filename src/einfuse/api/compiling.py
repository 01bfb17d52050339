"""Our functions under `torch.compile`, which sees each as one opaque call."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

# The imports are within functions because the tracer really runs an import. That is what tells it how to
# treat the call, and it must not happen sooner, since it takes seconds.


def is_compiling() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def call_in_graph(name: str, *args: Any, **kwargs: Any) -> Any:
    from einfuse.frameworks.torch import in_graph

    return in_graph.call(name, *map(in_graph.encode, args), **kwargs)


def call_compiled(body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    from einfuse.frameworks.torch import in_graph

    return in_graph.run_body(body, args, kwargs)


def temporary_in_graph(shape: Any, value: Any, dtype: Any, device: Any) -> Any:
    from einfuse.frameworks.torch import in_graph

    return in_graph.full(shape, value, dtype, device)
