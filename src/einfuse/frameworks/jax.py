"""JAX arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from einfuse import dtypes
from einfuse.dtypes import DType
from einfuse.errors import GradientError, OperandError
from einfuse.execute.frameworks import FOREIGN_RANK, Exporters, Number
from einfuse.planning.signature import Layout


class Jax(Exporters):
    name = "JAX"
    rank = FOREIGN_RANK

    def readable(self, operand: Any, subject: str) -> Any:
        if isinstance(operand, jax.core.Tracer):
            raise GradientError(f"{subject} is being traced by JAX, and einfuse needs its values")
        return super().readable(operand, subject)

    def writable(self, out: Any) -> Any:
        raise OperandError("out cannot be a JAX array, because those never change")

    def promote(self, arrays: Sequence[tuple[DType, int]], numbers: Sequence[Number]) -> DType:
        common = jax.numpy.result_type(*(dtype.numpy for dtype, _ in arrays), *numbers)
        return dtypes.named(dtypes.numpy_name(common), "the result")

    def finisher(self, result: Layout) -> Callable[[Any], Any]:
        cpu = jax.devices("cpu")[0]
        return lambda array: jax.device_put(array, cpu, may_alias=True)


FRAMEWORK = Jax()
