"""Stand-ins for the arrays of any library that follows the array API standard, and for bare exporters."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from einfuse.dtypes import BY_NAME
from einfuse.errors import EinfuseError
from einfuse.execute.frameworks import EXPORTERS
from einfuse.memory.borrow import borrow
from einfuse.memory.devices import CPU
from einfuse.program.graph import Input
from einfuse.tensor.dialect import DIALECT as OWN
from einfuse.tensor.tensor import Tensor
from einfuse.tracing.dialect import Dialect
from einfuse.tracing.nesting import leaves
from einfuse.tracing.values import Form, StandIn, form_of


class _Exporter(Dialect):
    """It only lends its memory. Within a fused function it has our operators, which give our tensors."""

    prefix, framework = "ef", EXPORTERS
    has_arithmetic = has_known_views = False
    operators_are_ours = True

    def form(self, array: Any) -> Form | None:
        try:
            view = borrow(array, copy=False)
        except (EinfuseError, BufferError, TypeError):
            return None
        if view.dtype.name not in BY_NAME:
            return None
        described = Input(view.dtype, len(view.shape))
        return form_of(
            self, type(array), described, view.shape, view.strides, view.storage.device, False
        )

    def array(self, values: np.ndarray[Any, Any], form: Form) -> Any:
        return OWN.array(values, form)

    def address(self, array: Any) -> int | None:
        return borrow(array).address

    def copy(self, array: Any) -> Any:
        return OWN.copy(Tensor._over(borrow(array)))

    def of_ours(self) -> Dialect:
        return OWN


class _Standard(_Exporter):
    prefix = "standard"
    has_arithmetic, operators_are_ours = True, False

    def __init__(self, module: Any) -> None:
        self.module = module

    def form(self, array: Any) -> Form | None:
        """A result is made on the default device, so an array on any other stays with its library."""
        found = super().form(array)
        return (
            found
            if found and found.device == CPU and array.device == _default_device(self.module)
            else None
        )

    def array(self, values: np.ndarray[Any, Any], form: Form) -> Any:
        return self.module.from_dlpack(values)  # type: ignore[union-attr]

    def owner(self, array: Any) -> object:
        return self.address(array)

    def copy(self, array: Any) -> Any:
        return self.module.asarray(array, copy=True)  # type: ignore[union-attr]

    def permuted(self, array: Any, axes: Any) -> Any:
        return self.module.permute_dims(array, tuple(axes))  # type: ignore[union-attr]

    def adopt(self, result: Any, form: Form) -> Any:
        return self.module.from_dlpack(result)  # type: ignore[union-attr]

    def kind_of_ours(self, rank: int, dtype: Any) -> type:
        return type(self.module.asarray(0))  # type: ignore[union-attr]

    def members(self, kind: type) -> dict[str, Any]:
        namespace = _Namespace(self)
        return {"__array_namespace__": lambda *_, **__: namespace}


class _Namespace:
    """The library's own, whose functions go through the trace of any stand-in that they are given."""

    def __init__(self, dialect: Dialect, module: Any = None) -> None:
        self._dialect, self._module = dialect, module or dialect.module

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._module, name)
        if type(found) is type(np):
            return _Namespace(self._dialect, found)
        is_function = callable(found) and not isinstance(found, type) and name[0] != "_"
        return partial(self._call, found) if is_function else found

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for item in leaves((args, kwargs)):
            if isinstance(item, StandIn):
                return item._recorder.call(self._dialect.spelling(function), args, kwargs)
        return function(*args, **kwargs)


@cache
def _default_device(module: Any) -> Any:
    return module.asarray(0).device


_EXPORTER, _standard = _Exporter(), cache(_Standard)


def dialect_for(array: Any) -> Dialect | None:
    if hasattr(array, "__array_namespace__"):
        return _standard(array.__array_namespace__())
    # Arithmetic of its own has rules of its own.
    return None if hasattr(array, "__sub__") else _EXPORTER
