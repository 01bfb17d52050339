"""JAX arrays. Concrete ones are read where they lie; traced ones go through a primitive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from time import monotonic
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from einfuse import caches, dtypes
from einfuse.caches import budgeted
from einfuse.dtypes import DType
from einfuse.errors import DeviceError, DTypeError, GradientError, OperandError
from einfuse.execute.copies import copied
from einfuse.execute.device import common_device
from einfuse.execute.frameworks import EXPORTERS, FOREIGN_RANK, Framework, as_readable, framework_of
from einfuse.execute.site import Call, Site, results_of, site_of
from einfuse.frameworks.jax import internals
from einfuse.frameworks.jax.xla import call_kernel
from einfuse.memory import layouts
from einfuse.memory.devices import CPU
from einfuse.memory.view import RawView
from einfuse.planning.signature import Layout
from einfuse.program.batching import batched_program
from einfuse.program.derivative import backward_program, tangent_program
from einfuse.program.graph import Gather, Input, Program, Scatter
from einfuse.program.shapes import infer_shapes
from einfuse.tensor.tensor import Tensor

_ALIGNMENT = 16
SHORT_SECONDS, HABIT_CALLS, MAX_HABITS = 1e-3, 200, 1024
"""A short call that has been made so often repays being compiled by XLA."""

_habits: dict[object, int | Callable[..., Any]] = {}
"""For a site and the types of its operands, how often it has been called, and then its jitted form."""
caches.on_clear.append(_habits.clear)


class JaxPromotion(dtypes.Promotion):
    compares_exactly, roots_are_powers = False, True
    integer_division_by_zero, signs_zero_remainders, abs_rises_at_zero = "dividend", False, True

    def common(self, arrays: Sequence[tuple[DType, int]], numbers: Sequence[complex]) -> DType:
        known = [jax.dtypes.canonicalize_dtype(dtype.numpy) for dtype, _ in arrays]
        return dtypes.named(dtypes.numpy_name(jnp.result_type(*known, *numbers)), "the result")

    def inexact(self, dtype: DType) -> DType:
        return dtype if dtype.is_inexact else dtypes.FLOAT64 if dtype.size == 8 else dtypes.FLOAT32

    floating = inexact

    def wraps_numbers(self, operation: str) -> bool:
        return True

    def of_number(self, held: DType) -> DType:
        return self.common([], [0])

    def of_sum(self, dtype: DType) -> DType:
        return self.common([(super().of_sum(dtype), 1)], ())


class Jax(Framework):
    name = "JAX"
    rank = FOREIGN_RANK
    is_native = False
    _promotions = (JaxPromotion(), JaxPromotion())

    @property
    def promotion(self) -> dtypes.Promotion:
        # Programs are remembered by promotion, and 64-bit mode is part of it.
        return self._promotions[bool(jax.config.read("jax_enable_x64"))]

    def shortcut(self, site: Site, operands: Sequence[Any]) -> Any:
        """Reading and making JAX's arrays takes ten times as long as JAX's own dispatch of a call."""
        for x in operands:
            if type(x) is not internals.ConcreteArray or x.is_deleted():
                return None
        jitted = _habits.get((site, *map(internals.type_of, operands)))
        return jitted(*operands) if callable(jitted) else None

    def intercept(self, site: Site, operands: Sequence[Any], out: Any) -> Any:
        if out is not None:
            return None
        is_traced = any(isinstance(operand, internals.Tracer) for operand in operands)
        values = [
            x if isinstance(x, jax.Array) else _lent(as_readable(x, f"operand {n}"))
            for n, x in enumerate(operands)
        ]
        values = list(map(_for_tracing, values)) if is_traced else values
        program, start = site.recorded_program(self.promotion, operands, values, None), monotonic()
        results = (
            _bind(*values, program=program) if is_traced else _run_now(*values, program=program)
        )
        if not is_traced and monotonic() - start < SHORT_SECONDS:
            _note_habit(site, operands, program)
        return results[0] if len(results) == 1 else tuple(results)

    def joined(self, arrays: Sequence[Any], axis: int, stacks: bool) -> Any:
        return (jnp.stack if stacks else jnp.concat)(arrays, axis=axis)

    def describe(self, operand: Any, subject: str) -> Input:
        return Input(
            dtypes.named(str(operand.dtype), subject),
            operand.ndim,
            weak=jax.typeof(operand).weak_type,
        )

    def readable(self, operand: Any, subject: str) -> Any:
        if isinstance(operand, internals.Tracer):
            raise GradientError(
                f"{subject} is being traced by JAX, so the result must be a JAX array"
            )
        _require_alive(operand, subject)
        if _place(operand) != CPU:
            return EXPORTERS.readable(operand, subject)
        return super().readable(np.asarray(operand), subject)

    def writable(self, out: Any) -> Any:
        raise OperandError("a JAX array cannot be written, because those never change")

    def finisher(self, result: Layout) -> Callable[[Any], Any]:
        _require_representable(result.dtype)
        return _adopt


def _note_habit(site: Site, operands: Sequence[Any], program: Program) -> None:
    # XLA would report a bad index late, and in its own words.
    looks_up = any(isinstance(node, Gather | Scatter) for node in program.nodes)
    if looks_up or any(type(x) is not internals.ConcreteArray for x in operands):
        return
    if len(_habits) >= MAX_HABITS:
        _habits.clear()
    key = site, *map(internals.type_of, operands)
    if isinstance(count := _habits.get(key, 0), int):
        _habits[key] = count + 1 if count < HABIT_CALLS else jax.jit(lambda *xs: site.run(xs, None))


def _adopt(array: Any) -> Any:
    """It is not committed to a device, so it can go with arrays that are."""
    with jax.default_device(_first_cpu()):
        return jax.device_put(array, may_alias=True)


@cache
def _first_cpu() -> Any:
    return jax.devices("cpu")[0]


def _require_alive(value: Any, subject: str) -> None:
    if isinstance(value, jax.Array) and value.is_deleted():
        raise OperandError(f"{subject} has been deleted or donated")


def _first_device(array: Any) -> Any:
    """A sharded array counts as being on this one."""
    return min(array.devices(), key=lambda device: device.id)


def _place(value: Any) -> str:
    if not isinstance(value, jax.Array):
        return CPU
    device = _first_device(value)
    if device.platform not in ("cpu", "gpu"):
        raise DeviceError(f"an operand is on {device}, which is neither a CPU nor a CUDA device")
    return CPU if device.platform == "cpu" else f"cuda:{device.local_hardware_id}"


def _lent(array: Any) -> Any:
    """JAX takes only dense memory, and XLA refuses to run on any that is not aligned."""
    if not isinstance(array, RawView):
        return array
    is_usable = (
        layouts.is_dense(array.layout) and not array.readonly and not array.address % _ALIGNMENT
    )
    return jax.dlpack.from_dlpack(Tensor._over(array if is_usable else copied(array)))


def _for_tracing(value: Any) -> Any:
    _refuse_wrapping(value)
    if isinstance(value, np.ndarray) and value.size > 1 and not any(value.strides):
        return jnp.broadcast_to(value.flat[0], value.shape)
    return jnp.asarray(value)


def _refuse_wrapping(value: Any) -> None:
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        narrow = jax.dtypes.canonicalize_dtype(value.dtype)
        if not np.array_equal(value.astype(narrow), value):
            raise DTypeError(f"JAX would wrap these integers to {narrow}; turn on jax_enable_x64")


def _require_representable(dtype: DType) -> None:
    if jax.dtypes.canonicalize_dtype(dtype.numpy) != dtype.numpy:
        raise DTypeError(f"JAX would narrow a {dtype} result; turn on jax_enable_x64")


FRAMEWORK = Jax()
primitive = internals.Primitive("einfuse")
primitive.multiple_results = True


def _bind(*operands: Any, program: Program) -> Any:
    """Under `shard_map`, an operand that is the same on each device needs its gradient summed over them."""
    own = [jax.typeof(x).manual_axis_type.varying for x in operands]
    axes = frozenset().union(*own)
    alike = [
        jax.lax.pcast(x, tuple(axes - has), to="varying") if axes - has else x
        for x, has in zip(operands, own, strict=True)
    ]
    return primitive.bind(*alike, program=program)


def _run_now(*operands: Any, program: Program, may_move: bool = False) -> Sequence[Any]:
    for n, operand in enumerate(operands):
        _require_alive(operand, f"operand {n}")
    if set(places := list(map(_place, operands))) != {CPU}:
        places = _once_moved(operands, places) if may_move else places
        results: Sequence[Any] = _run_through_xla(program, operands, places)
        return results
    arrays = tuple([framework_of(x).readable(x, f"operand {n}") for n, x in enumerate(operands)])
    results = results_of(program, site_of(program).execute(Call(FRAMEWORK, arrays)))
    homes = [_first_device(x) for x in operands if getattr(x, "committed", False)]
    return jax.device_put(results, homes[0], may_alias=True) if homes else results


def _once_moved(operands: Sequence[Any], places: list[str]) -> list[str]:
    """JAX moves an array that is not committed to a device to those that are."""
    pairs = list(zip(operands, places, strict=True))
    held = [p for x, p in pairs if getattr(x, "committed", False) and (x.ndim or p != CPU)]
    return [p if getattr(x, "committed", True) or not held else held[0] for x, p in pairs]


def _run_through_xla(program: Program, operands: Sequence[Any], places: Sequence[str]) -> Any:
    """XLA owns the streams and the allocator, so on a GPU even an eager call goes through it."""
    shapes = [layouts.dense(dtypes.BOOL, np.shape(x)) for x in operands]
    shapes = [
        own._replace(strides=getattr(x, "strides", own.strides))
        for own, x in zip(shapes, operands, strict=True)
    ]
    if common_device(program, places, shapes) != CPU:
        # A number that is committed to the host could not follow the rest.
        operands = [
            np.asarray(x) if place == CPU else x for x, place in zip(operands, places, strict=True)
        ]
    for operand in operands:
        _refuse_wrapping(operand)
    with jax.disable_jit(False):
        return _jitted(program)(*operands)


@budgeted(1024)
def _jitted(program: Program) -> Any:
    return jax.jit(partial(primitive.bind, program=program))


def _abstract(*operands: Any, program: Program) -> list[Any]:
    shapes = infer_shapes(program, [operand.shape for operand in operands])
    for result in program.results:
        _require_representable(program.nodes[result].dtype)
    found = [
        internals.ShapedArray(shapes[n], program.nodes[n].dtype.numpy) for n in program.results
    ]
    if not operands or not (model := operands[0]).manual_axis_type.varying:
        return found
    return [
        result.update(
            manual_axis_type=model.manual_axis_type,
            sharding=model.sharding.update(spec=jax.P(*[None] * result.ndim)),
        )
        for result in found
    ]


def _push_forward(
    primals: Sequence[Any], tangents: Sequence[Any], *, program: Program
) -> tuple[Any, Any]:
    results = _bind(*primals, program=program)
    given = tuple(
        not isinstance(t, internals.Zero) and node.dtype.is_inexact
        for t, node in zip(tangents, program.inputs, strict=True)
    )
    linear = tangent_program(program, given)
    seeds = [tangent for tangent, has in zip(tangents, given, strict=True) if has]
    found = iter(_bind(*primals, *seeds, program=linear) if linear.results else ())
    return results, [
        next(found)
        if program.nodes[n].dtype.is_inexact
        else internals.Zero(jax.typeof(result).to_tangent_aval())
        for n, result in zip(program.results, results, strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, program: Program) -> list[Any]:
    """JAX transposes without conjugating, where our backward pass conjugates."""
    wanted, given = (
        tuple(map(internals.is_undefined_primal, operands)),
        tuple(not isinstance(c, internals.Zero) for c in cotangents),
    )
    # The Program is linear in the unknown operands, so only their shapes are used.
    known = [
        jnp.zeros(x.aval.shape, x.aval.dtype) if has else x
        for x, has in zip(operands, wanted, strict=True)
    ]
    seeds = [jnp.conj(cotangent) for cotangent, has in zip(cotangents, given, strict=True) if has]
    shares = iter(_bind(*known, *seeds, program=backward_program(program, wanted, given)))
    return [jnp.conj(next(shares)) if has else None for has in wanted]


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, program: Program) -> tuple[Any, Any]:
    moved = [
        x if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    mapped = batched_program(program, tuple(axis is not None for axis in axes))
    return _bind(*moved, program=mapped), [0] * len(program.results)


# Under a transformation, constants and seeds are made on the default device, wherever the rest are.
primitive.def_impl(partial(_run_now, may_move=True))
primitive.def_abstract_eval(_abstract)
internals.jvp_rules[primitive] = _push_forward
internals.transpose_rules[primitive] = _transpose
internals.batching_rules[primitive] = _batch
for _platform in ("cpu", "cuda"):
    _lowering = internals.lower_function(
        partial(call_kernel, platform=_platform), multiple_results=True
    )
    internals.register_lowering(primitive, _lowering, platform=_platform)
