"""Our own tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from einfuse import dtypes
from einfuse.execute import constants
from einfuse.execute.frameworks import (
    FOREIGN_RANK,
    RAW_VIEWS,
    Exporters,
    as_array,
    framework_of,
)
from einfuse.execute.launcher import launcher
from einfuse.execute.site import COPY, Site, check_out_shape
from einfuse.memory import host
from einfuse.memory.borrow import borrow
from einfuse.memory.devices import CPU
from einfuse.memory.view import RawView
from einfuse.planning.signature import Layout
from einfuse.program.graph import Input
from einfuse.tensor import autograd
from einfuse.tensor.autograd import Tracked
from einfuse.tensor.tensor import Tensor


class Own(Exporters):
    name = "einfuse"
    rank = FOREIGN_RANK + 1

    def shortcut(self, site: Site, operands: Sequence[Any]) -> Any:
        arrays = []
        for x in operands:
            if type(x) is not Tensor or x._origin or x._view.storage.recorded:
                return None
            arrays.append(x._array)
        return launcher().launch(site.token(self), tuple(arrays), None)

    def intercept(self, site: Site, operands: Sequence[Any], out: Any) -> Any:
        tensors = [x for x in (*operands, out) if isinstance(x, Tensor)]
        if not autograd.is_recording() or not any([tensor._history() for tensor in tensors]):
            return None
        tracked = [_track(operand, f"operand {n}", out) for n, operand in enumerate(operands)]
        values = [Tensor._over(operand.view) for operand in tracked]
        program = site.recorded_program(dtypes.NUMPY, operands, values, out)
        results = [Tensor._of(result) for result in autograd.run(program, tracked)]
        if out is None:
            return results[0] if len(results) == 1 else tuple(results)
        if isinstance(out, Tensor):
            check_out_shape(out.shape, results[0].shape)
            return out.copy_(results[0])
        results[0]._refuse_losing_gradient()
        return COPY((results[0].detach(),), out)

    def is_recording(self) -> bool:
        return autograd.is_recording()

    def joined(self, arrays: Sequence[Any], axis: int, stacks: bool) -> Any:
        if any(x.device != CPU or x._history() for x in arrays):
            return None
        joined = super().joined([self.readable(x, "an operand") for x in arrays], axis, stacks)
        return Tensor._over(host.adopt(joined))

    def describe(self, operand: Tensor, subject: str) -> Input:
        return Input(dtypes.named(operand._view.dtype.name, subject), operand.ndim)

    def readable(self, operand: Tensor, subject: str) -> Any:
        if (array := operand._array) is None:
            self.describe(operand, subject)
            array = as_array(operand._view)
            operand._array = array if operand._view.storage.is_settled else None
        return array

    def note_write(self, out: Tensor) -> None:
        out._view.storage.note_write()

    def finisher(self, result: Layout) -> Callable[[Any], Tensor]:
        view_of = RAW_VIEWS.finisher(result)

        def finish(array: Any) -> Tensor:
            tensor = Tensor._over(view_of(array))
            tensor._array = array
            return tensor

        return finish


def _track(operand: Any, subject: str, out: Any) -> Tracked:
    if isinstance(operand, Tensor):
        FRAMEWORK.describe(operand, subject)
        # What is about to be overwritten has to be saved as a copy.
        survives = not isinstance(out, Tensor) or out._view.storage is not operand._view.storage
        return Tracked(operand._view, operand._history(), survives)
    if constants.is_constant(operand):
        return Tracked(host.adopt(constants.constant_array(operand)))
    array = framework_of(operand).readable(operand, subject)
    return Tracked(array if type(array) is RawView else borrow(array))


FRAMEWORK = Own()
