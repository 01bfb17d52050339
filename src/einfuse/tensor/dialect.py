"""Stand-ins for our own tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from einfuse.dtypes import BY_NAME
from einfuse.execute import copies
from einfuse.memory import host
from einfuse.memory.devices import CPU
from einfuse.ops.table import OPERATIONS
from einfuse.program.graph import Input
from einfuse.tensor import autograd
from einfuse.tensor.framework import FRAMEWORK
from einfuse.tensor.operators import Operators
from einfuse.tensor.tensor import Tensor
from einfuse.tracing import standins
from einfuse.tracing.dialect import Dialect, Scope
from einfuse.tracing.spelling import Spelling
from einfuse.tracing.values import Form, form_of


class _OwnScope(Scope):
    is_modal = True

    def mode(self) -> Hashable:
        return autograd.is_recording()

    def flushing(self) -> AbstractContextManager[object]:
        return autograd.recording(True)

    def spare(self, array: Tensor) -> None:
        for saver in list(array._view.storage.savers or ()):
            saver.let_go()


class Own(Dialect):
    prefix, framework, scope = "numpy", FRAMEWORK, _OwnScope
    operators_are_ours = True
    described = Dialect.described | {"requires_grad"}

    def form(self, array: Tensor) -> Form | None:
        storage, _, dtype, shape, strides, _ = array._view
        if dtype.name not in BY_NAME or array._recorded != storage.recorded:
            return None
        return form_of(
            self,
            type(array),
            Input(dtype, len(shape)),
            shape,
            strides,
            storage.device,
            array.requires_grad,
        )

    def array(self, values: np.ndarray[Any, Any], form: Form) -> Tensor:
        view = host.borrow_array(values, None)
        if form.device != CPU:
            view = copies.allocate(view.dtype, (), form.device).broadcast(view.shape)
        tensor = Tensor._over(view)
        return tensor._as_variable() if form.is_tracked else tensor

    def address(self, array: Tensor) -> int | None:
        return array._view.address

    def owner(self, array: Tensor) -> object:
        return array._view.storage

    def copy(self, array: Tensor) -> Tensor:
        return array.astype(array.dtype)

    def adopt(self, result: Tensor, form: Form) -> Tensor:
        return result.detach() if result.requires_grad and not form.is_tracked else result

    def kind_of_ours(self, rank: int, dtype: Any) -> type:
        return Tensor

    def recording(self, is_on: bool) -> AbstractContextManager[object]:
        return autograd.recording(is_on)

    def method_spelling(
        self, name: str, function: Callable[..., Any], *, lends: bool = False
    ) -> Spelling:
        operation = OPERATIONS["detach"] if name == "detach" else self.methods.get(name)
        return Spelling(f".{name}", function, operation, lends=lends)

    def members(self, kind: type) -> dict[str, Any]:
        """Those of a Tensor that only call our operations, or its other methods, serve as they are."""
        own = ("sum", "mean", "max", "relayout", "__array_ufunc__", "__array_function__")
        found = {name: vars(Operators)[name] for name in own}
        return found | {"astype": standins.astype, "copy_": Tensor.copy_}


DIALECT = Own()
