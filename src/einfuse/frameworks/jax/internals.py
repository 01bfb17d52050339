"""The names of JAX that we use and that its compatibility policy does not cover."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import jax

from einfuse.runtime.internals import Library

LIBRARY = Library("jax")
_require = LIBRARY.require

Tracer = _require("jax.core:Tracer")
ShapedArray = _require("jax.core:ShapedArray")
Primitive = _require("jax.extend.core:Primitive")
Zero = _require("jax.interpreters.ad:Zero")
is_undefined_primal = _require("jax.interpreters.ad:is_undefined_primal")
jvp_rules = _require("jax.interpreters.ad:primitive_jvps")
transpose_rules = _require("jax.interpreters.ad:primitive_transposes")
batching_rules = _require("jax.interpreters.batching:primitive_batchers")
lower_function = _require("jax.interpreters.mlir:lower_fun")
register_lowering = _require("jax.interpreters.mlir:register_lowering")

ConcreteArray = LIBRARY.find("jax._src.array:ArrayImpl")
"""Without it no operand is known to be concrete at a glance, and each call takes the long way."""
type_of = attrgetter("aval") if hasattr(jax.Array, "aval") else jax.typeof

Trace = _require("jax.core:Trace")
eval_context = _require("jax.core:eval_context")
eval_jaxpr = _require("jax.core:eval_jaxpr")
set_current_trace = _require("jax.extend.core:set_current_trace")
_find_top_trace = _require("jax.extend.core:find_top_trace")
_primitives = _require("jax.extend.core:primitives")


def current_trace() -> Any:
    return _find_top_trace(())


def lax_primitive(name: str) -> Any:
    return getattr(jax.lax, f"{name}_p", None) or getattr(_primitives, f"{name}_p")
