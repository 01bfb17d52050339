"""Stand-ins for CuPy's arrays."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np

from einfuse.execute.site import COPY
from einfuse.frameworks.cupy.framework import FRAMEWORK
from einfuse.frameworks.numpy import protocols
from einfuse.memory.devices import device_index
from einfuse.program.graph import Input
from einfuse.tracing.dialect import Dialect, Scope, host_dtype
from einfuse.tracing.reach import Reach
from einfuse.tracing.values import Form, form_of


class _CupyScope(Scope):
    is_modal = True

    def __post_init__(self) -> None:
        self._stream = cupy.cuda.get_current_stream()

    def mode(self) -> Hashable:
        return True if cupy.cuda.get_current_stream().ptr == self._stream.ptr else None

    @contextmanager
    def flushing(self) -> Iterator[None]:
        """Work runs on the stream that it was recorded on, and any other waits for it."""
        if self.mode():
            yield
        else:
            with self._stream:
                yield
            cupy.cuda.get_current_stream().wait_event(self._stream.record())

    def admit(self, reach: Reach) -> bool:
        """Many of CuPy's own functions take nothing but its arrays."""
        named = [
            getattr(item, "__module__", None) or getattr(item, "__name__", "")
            for item in reach.objects.values()
        ]
        return not any(str(name).partition(".")[0] in ("cupy", "cupyx") for name in named)

    def may_wrap(self) -> bool:
        return self.admit(self.trace.reach)


class Cupy(Dialect):
    prefix, framework, module, scope = "numpy", FRAMEWORK, np, _CupyScope

    def form(self, array: Any) -> Form | None:
        if type(array) is not cupy.ndarray or (dtype := host_dtype(array.dtype)) is None:
            return None
        described, device = Input(dtype, array.ndim), f"cuda:{array.device.id}"
        return form_of(self, cupy.ndarray, described, array.shape, array.strides, device, False)

    def array(self, values: np.ndarray[Any, Any], form: Form) -> Any:
        """Its values are zeros."""
        with cupy.cuda.Device(device_index(form.device)):
            memory = cupy.asarray(np.zeros(values.size if any(values.strides) else 1, values.dtype))
            return cupy.ndarray(values.shape, values.dtype, memory.data, values.strides)

    def address(self, array: Any) -> int | None:
        return int(array.data.ptr)

    def owner(self, array: Any) -> object:
        return array if (base := getattr(array, "base", None)) is None else base

    def copy(self, array: Any) -> Any:
        return COPY((array,))

    def kind_of_ours(self, rank: int, dtype: Any) -> type:
        return cupy.ndarray  # type: ignore[no-any-return]

    def members(self, kind: type) -> dict[str, Any]:
        return protocols(self)


DIALECT = Cupy()
