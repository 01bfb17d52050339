"""The names of JAX that we use and that its compatibility policy does not cover."""

from __future__ import annotations

from operator import attrgetter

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
