"""`fuse`, and the function that it gives."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial, update_wrapper
from operator import attrgetter
from types import MethodType
from typing import Any

from numpy import generic, ndarray

from einfuse.api.compiling import call_compiled, is_compiling
from einfuse.errors import OperandError
from einfuse.execute.site import active
from einfuse.tracing import calls
from einfuse.tracing.dialect import dialect_of
from einfuse.tracing.nesting import map_leaves
from einfuse.tracing.rehearsal import Observed, Report, copy_of
from einfuse.tracing.trace import SMALL_WORK, Trace

MAX_SKETCHES = 256
_BY_VALUE = frozenset([bool, str, type(None)])


class Fused:
    """A function made by `fuse`."""

    def __init__(self, body: Callable[..., Any], strict: bool = False) -> None:
        self.body, self.strict = body, strict
        self._too_small: set[Hashable] = set()
        """Sketches of the arguments of calls in which nothing was worth recording."""
        # Its body would run after the call had returned.
        self._is_lazy = inspect.isgeneratorfunction(body) or inspect.iscoroutinefunction(body)
        update_wrapper(self, body, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "torch" in sys.modules and is_compiling():
            return call_compiled(self.body, args, kwargs)
        sketch = tuple([x.shape if type(x) is ndarray else _sketch(x) for x in args])
        if kwargs:
            sketch = sketch, _sketch(kwargs)
        if sketch in self._too_small or active.trace or self._is_lazy:
            return self.body(*args, **kwargs)
        always = self.strict or os.environ.get("EINFUSE_ALWAYS_TRACE", "0") != "0"
        trace = Trace(self.body, always, self.strict)
        result = calls.run(trace, args, kwargs)
        if not (
            not trace.small_work
            or trace.has_recorded
            or any([form.size > SMALL_WORK for form in trace.arguments])
        ):
            if len(self._too_small) >= MAX_SKETCHES:
                self._too_small.clear()
            self._too_small.add(sketch)
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return partial(self.__call__, instance) if is_compiling() else FusedMethod(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        module, name = (getattr(self, key, "") for key in ("__module__", "__qualname__"))
        with suppress(AttributeError, KeyError):
            if attrgetter(name)(sys.modules[module]).body is self.body:
                # As a decorator we took its name, so this is where pickle can find it.
                self.body.__qualname__ = f"{name}.body"
        return partial(fuse, strict=True) if self.strict else fuse, (self.body,)

    def explain(self, *args: Any, **kwargs: Any) -> str:
        """The kernels of a call, and each flush with its line and its reason.

        It runs the function, on copies of the arguments, and records even what is too small to gain.
        """
        copies: dict[int, Any] = {}
        args, kwargs = map_leaves(lambda x: copies.setdefault(id(x), copy_of(x)), (args, kwargs))
        calls.run(Observed(self.body, report := Report()), args, kwargs)
        return report.explain()


class FusedMethod(partial[Any]):
    """A fused function that is bound to an instance."""

    func: Fused

    @property
    def body(self) -> Callable[..., Any]:
        return MethodType(self.func.body, *self.args)

    def explain(self, *args: Any, **kwargs: Any) -> str:
        return Fused.explain(self.func, *self.args, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.func, name)


def _sketch(item: Any) -> Any:
    """Equal for arguments that lead to about as much work."""
    kind = type(item)
    if kind is float or issubclass(kind, generic):
        return kind
    if kind is int:
        return item.bit_length()
    if kind in _BY_VALUE:
        return kind, item
    if dialect_of(item):
        return kind, getattr(item, "shape", None)
    if kind in (list, tuple, dict) and len(item) <= MAX_SKETCHES:
        return kind, *map(_sketch, item.values() if kind is dict else item)
    return kind, id(item)


def fuse(function: Callable[..., Any] | None = None, /, *, strict: bool = False) -> Any:
    """Make a function of arrays run in as few kernels as its data flow allows. It does what it did before.

    The body runs at every call, on stand-ins that put their work off until a value is needed.

    Args:
        function: Any function of NumPy, torch, JAX, CuPy or array-API arrays, or of our tensors.
        strict: Raise a `TracingError` at anything that the library would have to do.

    >>> import numpy as np
    >>> @fuse
    ... def energy(x, stiffness):
    ...     return 0.5 * np.einsum("ni,ij,nj->n", x, stiffness, x).sum()
    >>> float(energy(np.ones((4, 3)), np.eye(3)))
    6.0
    """
    if function is None and strict:
        return partial(fuse, strict=strict)
    if not callable(function):
        raise OperandError(f"fuse takes a function, not {type(function).__name__}")
    if isinstance(function, Fused | FusedMethod):
        return function if function.strict or not strict else Fused(function.body, strict)
    return Fused(function, strict)
