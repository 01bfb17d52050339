"""Stand-ins for JAX's arrays. They are tracers of JAX's own, since its functions take nothing else."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from einfuse.caches import budgeted
from einfuse.dtypes import BY_NAME
from einfuse.frameworks.jax import internals
from einfuse.frameworks.jax.framework import FRAMEWORK
from einfuse.memory import layouts
from einfuse.memory.devices import CPU
from einfuse.ops.table import OPERATIONS, spellings
from einfuse.program.graph import Input
from einfuse.tracing.dialect import Answer, Dialect, Scope
from einfuse.tracing.spelling import Arguments, Spelling
from einfuse.tracing.standins import LEND, stand_in_class
from einfuse.tracing.values import Form, StandIn, form_of, real_of

_PRIMITIVES = dict(spellings("lax")) | {"select_n": OPERATIONS["where"]}
_KEYWORDS = {"axes": "axis", "dimension": "axis", "permutation": "axes", "new_dtype": "dtype"}
_BY_POSITION = ("y", "new_sizes")
_CHECKED_BY_TYPE = ("preferred_element_type", "weak_type", "precision")
"""Parameters that change a result only if they change its type, which is compared."""


class _Interceptor(internals.Trace):  # type: ignore[misc]
    """JAX's current trace while a body runs. It passes on all that involves no stand-in."""

    def __init__(self, parent: Any) -> None:
        super().__init__()
        self.parent, self.requires_low = parent, parent.requires_low

    def stage_value(self, value: Any) -> Any:
        return value if isinstance(value, StandIn) else self.parent.stage_value(value)

    def process_primitive(
        self, primitive: Any, args: Sequence[Any], parameters: dict[str, Any]
    ) -> Any:
        with internals.set_current_trace(self):
            trace = next((x._recorder for x in args if isinstance(x, StandIn)), None)
            if trace and primitive.name == "jit" and _is_in_the_table(body := parameters["jaxpr"]):
                return internals.eval_jaxpr(body, body.consts, *args)
            if trace and primitive.name in _PRIMITIVES and not _needs_weak_number(args):
                operands = tuple(
                    [
                        x if isinstance(x, jax.Array) else np.asarray(x, jax.typeof(x).dtype)
                        for x in args
                    ]
                )
                return trace.call(
                    _spelling(primitive.name, tuple(parameters.items())), operands, {}
                )
            if trace:
                return trace.call(
                    Spelling(
                        f"JAX's {parameters.get('name', primitive.name)}",
                        partial(_bind, primitive, parameters),
                    ),
                    tuple(args),
                    {},
                )
        return self._pass_on("process_primitive", primitive, args, parameters)

    def _pass_on(self, name: str, *args: Any, **kwargs: Any) -> Any:
        real = [
            [real_of(x) for x in item] if type(item) in (list, tuple) else item for item in args
        ]
        return getattr(self.parent, name)(*real, **kwargs)

    def process_custom_jvp_call(self, *args: Any, **kwargs: Any) -> Any:
        return self._pass_on("process_custom_jvp_call", *args, **kwargs)

    def process_custom_vjp_call(self, *args: Any, **kwargs: Any) -> Any:
        return self._pass_on("process_custom_vjp_call", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("process_"):
            raise AttributeError(name)
        return partial(self._pass_on, name)


def _bind(primitive: Any, parameters: dict[str, Any], *args: Any) -> Any:
    return primitive.bind(*args, **parameters)


def _needs_weak_number(args: Sequence[Any]) -> bool:
    """Whether the result is weakly typed, and would not be if a number were given as an array."""
    has_number = not all([isinstance(x, jax.Array) for x in args])
    return has_number and all([jax.typeof(x).weak_type for x in args])


def _is_in_the_table(jaxpr: Any) -> bool:
    return all(
        _is_in_the_table(step.params["jaxpr"])
        if step.primitive.name == "jit"
        else step.primitive.name in _PRIMITIVES
        for step in jaxpr.eqns
    )


@dataclass(frozen=True)
class _Lax:
    """A primitive with its parameters, in a form that can be pickled."""

    name: str
    parameters: tuple[tuple[str, Any], ...]

    def __call__(self, *args: Any) -> Any:
        operands = args[0] if type(args[0]) is list else args
        return internals.lax_primitive(self.name).bind(*operands, **dict(self.parameters))

    def translate(self, args: tuple[Any, ...], _: dict[str, Any]) -> Arguments:
        given = {
            name: x for name, x in self.parameters if x is not None and name not in _CHECKED_BY_TYPE
        }
        if self.name == "select_n":
            args = (args[0], *args[:0:-1])
        elif _PRIMITIVES[self.name].role == "join":
            args = (args,)
        args += tuple([given.pop(name) for name in _BY_POSITION if name in given])
        return args, {_KEYWORDS.get(name, name): value for name, value in given.items()}


@budgeted(1024)
def _spelling(name: str, parameters: tuple[tuple[str, Any], ...]) -> Spelling:
    function = _Lax(name, parameters)
    return Spelling(f"JAX's {name}", function, _PRIMITIVES[name], translate=function.translate)


class _JaxScope(Scope):
    is_modal = True

    def __post_init__(self) -> None:
        self._interceptor = _Interceptor(internals.current_trace())
        with internals.eval_context():
            is_eager = internals.current_trace() is self._interceptor.parent
        # Under a transformation the body is traced once, and may be run on any batch.
        if not is_eager or jax.default_backend() != "cpu":
            self.trace.small_work = 0

    def _is_current(self) -> bool:
        return internals.current_trace() is self._interceptor

    def mode(self) -> Hashable:
        return FRAMEWORK.promotion if self._is_current() else None

    def may_wrap(self) -> bool:
        return self._is_current()

    def running(self) -> AbstractContextManager[object]:
        return internals.set_current_trace(self._interceptor)  # type: ignore[no-any-return]

    def flushing(self) -> AbstractContextManager[object]:
        return internals.set_current_trace(self._interceptor.parent)  # type: ignore[no-any-return]

    def aside(self) -> AbstractContextManager[object]:
        return self.flushing() if self._is_current() else nullcontext()


class Jax(Dialect):
    prefix, framework, scope = "numpy", FRAMEWORK, _JaxScope
    is_mutable = False
    attributes = frozenset(
        [
            "shape",
            "ndim",
            "size",
            "dtype",
            "weak_type",
            "itemsize",
            "nbytes",
            "T",
            "mT",
            "at",
            "real",
            "imag",
            "device",
            "sharding",
        ]
    )
    described = frozenset(["shape", "ndim", "size", "dtype", "weak_type", "__len__"])

    def form(self, array: Any) -> Form | None:
        if not isinstance(array, jax.Array) or not (kind := jax.typeof(array)).sharding.mesh.empty:
            return None
        device = ""
        if not isinstance(array, internals.Tracer):
            if array.is_deleted() or len(devices := array.devices()) > 1:
                return None
            if array.committed:
                device = (
                    str(home) if (home := next(iter(devices))).id or home.platform != "cpu" else CPU
                )
        return self._form(kind, device)

    def _form(self, described: Any, device: str) -> Form | None:
        shape = described.shape
        if (dtype := BY_NAME.get(str(described.dtype))) is None or any(
            type(n) is not int for n in shape
        ):
            return None
        node = Input(dtype, len(shape), weak=described.weak_type)
        return form_of(
            self, jax.Array, node, shape, layouts.dense(dtype, shape).strides, device, False
        )

    def array(self, values: np.ndarray[Any, Any], form: Form) -> Any:
        return jnp.zeros(values.shape, jax.dtypes.canonicalize_dtype(values.dtype))

    def is_abstract(self, array: Any) -> bool:
        return isinstance(array, internals.Tracer)

    def blank(self, form: Form) -> Any:
        return jax.ShapeDtypeStruct(form.shape, form.input.dtype.numpy, weak_type=form.input.weak)

    def ask(self, call: Callable[..., Any], forms: Sequence[Form], *, whole: bool) -> Answer:
        def on_tracers(arrays: list[Any]) -> Any:
            return call(
                *[
                    x if f.dialect in (self, None) else f.blank
                    for x, f in zip(arrays, forms, strict=True)
                ]
            )

        found = jax.eval_shape(
            on_tracers, [form.blank if form.dialect is self else None for form in forms]
        )
        return Answer(
            self._form(found, "") if isinstance(found, jax.ShapeDtypeStruct) else None, None
        )

    def address(self, array: Any) -> int | None:
        return None

    def copy(self, array: Any) -> Any:
        return array if isinstance(array, jax.Array) else jnp.zeros(array.shape, array.dtype)

    def kind_of_ours(self, rank: int, dtype: Any) -> type:
        return jax.Array

    def base_class(self, kind: type) -> type:
        return internals.Tracer  # type: ignore[no-any-return]

    def names(self, kind: type) -> Iterable[str]:
        return {*dir(jax.Array), *dir(internals.ConcreteArray), *self.attributes} - {"aval"}

    def members(self, kind: type) -> dict[str, Any]:
        return {
            "_trace": _ANY_TRACE,
            "full_lower": real_of,
            "to_concrete_value": _concrete_value,
            "__array_namespace__": lambda *_, **__: jnp,
            "__array_priority__": 100,
        }

    def allocator(self, form: Form) -> Callable[[], Any]:
        kind = stand_in_class(self, form.kind)
        described = internals.ShapedArray(
            form.shape, form.input.dtype.numpy, weak_type=form.input.weak
        )

        def allocate() -> Any:
            stand_in: Any = kind.__new__(kind)
            stand_in.aval = described
            return stand_in

        return allocate


def _concrete_value(stand_in: Any) -> Any:
    real = stand_in._recorder.call(LEND, (stand_in,), {})
    return real.to_concrete_value() if isinstance(real, internals.Tracer) else real


_ANY_TRACE = internals.Trace()
"""A tracer must name a trace that has not ended. A stand-in is good for ever."""
DIALECT = Jax()
