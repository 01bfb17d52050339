"""Stand-ins for NumPy's arrays and scalars."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from functools import cache, lru_cache
from typing import Any

import numpy as np

from einfuse.caches import budgeted
from einfuse.execute.frameworks import NUMPY
from einfuse.memory import ndarray
from einfuse.memory.devices import CPU
from einfuse.ops.table import spellings
from einfuse.program.graph import Input
from einfuse.runtime.internals.numpy import error_state
from einfuse.tracing.dialect import Dialect, Scope, host_dtype
from einfuse.tracing.frames import is_storing_item
from einfuse.tracing.handover import has_stand_ins
from einfuse.tracing.spelling import Spelling
from einfuse.tracing.standins import LEND
from einfuse.tracing.values import Form, StandIn, form_of

_INT, _FLOAT = Spelling(".__int__", int), Spelling(".__float__", float)
_SPECIAL = dict(spellings("scipy"))
_DESCRIBING = frozenset(
    [np.shape, np.ndim, np.size, np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj]
)


class _NumpyScope(Scope):
    def mode(self) -> Hashable:
        return _mode_in(error_state())


@lru_cache(maxsize=16)
def _mode_in(state: object) -> Hashable:
    """Kernels raise no floating-point errors, so NumPy does the work if it is to."""
    return None if {"raise", "call", "log"} & set(np.geterr().values()) else True


class Numpy(Dialect):
    prefix, framework, module, scope = "numpy", NUMPY, np, _NumpyScope

    def form(self, array: Any) -> Form | None:
        return _form(type(array), array.dtype, array.shape, array.strides)

    def array(self, values: np.ndarray[Any, Any], form: Form) -> Any:
        return values if form.kind is np.ndarray else values[()]

    def address(self, array: Any) -> int | None:
        return ndarray.routines().address(np.asarray(array))

    def owner(self, array: Any) -> object:
        while isinstance(array.base, np.ndarray):
            array = array.base
        return array

    def is_unshared(self, stand_in: StandIn) -> bool:
        """A view holds a reference to its base. Ours are the stand-in's, its value's, and the call's."""
        is_whole = (
            type(stand_in._real) is np.ndarray
            and stand_in._real.flags.owndata
            and stand_in._real.flags.writeable
        )
        return is_whole and sys.getrefcount(stand_in._real) == 2 + bool(stand_in._now)

    def is_constant(self, array: Any) -> bool:
        while isinstance(array, np.ndarray) and not array.flags.writeable:
            array = array.base
        return array is None or type(array) is bytes

    def adopt(self, result: Any, form: Form) -> Any:
        return result if form.shape or form.kind is not np.ndarray else np.array(result)

    def kind_of_ours(self, rank: int, dtype: Any) -> type:
        return np.ndarray if rank else dtype.numpy.type

    def spelling(self, function: Any, name: str = "") -> Spelling:
        own = getattr(function, "__name__", "")
        # SciPy is noticed only once the user has imported it.
        if own in _SPECIAL and function is getattr(sys.modules.get("scipy.special"), own, None):
            return _special_spelling(function)
        return super().spelling(function, name)

    def members(self, kind: type) -> dict[str, Any]:
        found = protocols(self) | {"__array_priority__": 0.0}
        own = (
            {"__int__": _as_int, "__float__": _as_float}
            if kind is np.ndarray
            else {"__buffer__": _buffer_of_scalar}
        )
        return found | own


@cache
def _special_spelling(function: np.ufunc) -> Spelling:
    return Spelling(f"scipy.special.{function.__name__}", function, _SPECIAL[function.__name__])


def _as_int(stand_in: Any) -> int:
    """NumPy asks this of anything but a real array that is stored to one element of integers."""
    if stand_in.ndim and is_storing_item(sys._getframe(1)):
        raise ValueError("setting an array element with a sequence.")
    return stand_in._recorder.call(_INT, (stand_in,), {})  # type: ignore[no-any-return]


def _as_float(stand_in: Any) -> float:
    """The same for floats. A store drops an imaginary part, which `float` refuses to."""
    if stand_in.dtype.kind == "c" and is_storing_item(sys._getframe(1)):
        stand_in = stand_in.astype(float)
    return stand_in._recorder.call(_FLOAT, (stand_in,), {})  # type: ignore[no-any-return]


def _buffer_of_scalar(stand_in: StandIn, flags: int) -> memoryview:
    """That of a copy, since `np.asarray` uses it, and the scalar's own is read-only."""
    return memoryview(stand_in._recorder.call(LEND, (stand_in,), {}).__array__())


@budgeted(8192)
def _form(
    kind: type, dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...]
) -> Form | None:
    if (element := host_dtype(dtype)) is None or kind not in (np.ndarray, dtype.type):
        return None
    return form_of(DIALECT, kind, Input(element, len(shape)), shape, strides, CPU, False)


DIALECT = Numpy()


def protocols(dialect: Dialect) -> dict[str, Callable[..., Any]]:
    """Through these, NumPy's functions come to a stand-in."""

    def array_ufunc(self: StandIn, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "at" and (spelling := DIALECT.functions.get(ufunc.at)):
            self._recorder.call(spelling, args, kwargs)
            return None
        if method == "__call__":
            return self._recorder.call(DIALECT.spelling(ufunc), args, kwargs)
        return self._recorder.call(
            Spelling(f"numpy.{ufunc.__name__}.{method}", getattr(ufunc, method)), args, kwargs
        )

    def array_function(self: StandIn, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if (
            function in _DESCRIBING
            and not kwargs
            and not has_stand_ins([x for x in args if type(x) in (list, tuple)])
        ):
            return self._recorder.describe(function, args, kwargs)
        if function not in DIALECT.functions and not has_stand_ins((args, kwargs)):
            # It came by `like=`, or in a container that we do not open, and so would come again.
            return getattr(function, "__wrapped__", function)(*args, **kwargs)
        return self._recorder.call(DIALECT.spelling(function), args, kwargs)

    return {
        "__array_ufunc__": array_ufunc,
        "__array_function__": array_function,
        "__array_namespace__": lambda *_, **__: dialect.module,
    }
