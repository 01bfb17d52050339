"""Python's operators and NumPy's protocols, for our tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, Self

import numpy as np

from einfuse.errors import DTypeError, ShapeError
from einfuse.execute.site import active
from einfuse.ops.table import OPERATIONS, Operation, spellings
from einfuse.program.indexing import read_relayout

_OPERATORS = dict(spellings("operator"))


def _operator(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    operation = _OPERATORS[name]

    def method(self: Any, *others: Any) -> Any:
        if others and (others[0] is None or isinstance(others[0], str)):
            return NotImplemented
        given = (*others, self) if reflected else (self, *others)
        if active.trace:
            return operation(*given)
        site, operands = operation.bind(*given)
        return site.run(operands, None)

    return method


def _operators(name: str) -> tuple[Callable[..., Any], ...]:
    """The plain, the reflected and the in-place form."""
    return (
        _operator(name),
        _operator(name, reflected=True),
        lambda self, other: _OPERATORS[name](self, other, out=self),
    )


@cache
def _for_numpy_function() -> dict[object, Operation]:
    """NumPy's ufuncs that are in the table, and those of its other functions that we have too."""
    found = {getattr(np, name): entry for name, entry in spellings("numpy") if hasattr(np, name)}
    ours = {entry for _, entry in spellings("ef") if entry.role != "view"} | {OPERATIONS["einsum"]}
    return {
        function: entry
        for function, entry in found.items()
        if isinstance(function, np.ufunc) or entry in ours
    }


class Operators:
    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("sub")
    __mul__, __rmul__, __imul__ = _operators("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floordiv")
    __mod__, __rmod__, __imod__ = _operators("mod")
    __lshift__, __rlshift__, __ilshift__ = _operators("lshift")
    __rshift__, __rrshift__, __irshift__ = _operators("rshift")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("and")
    __or__, __ror__, __ior__ = _operators("or")
    __xor__, __rxor__, __ixor__ = _operators("xor")
    __neg__, __pos__, __abs__, __invert__ = map(_operator, ("neg", "pos", "abs", "invert"))
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = map(_operator, ("eq", "ne"))
    __hash__ = object.__hash__

    @property
    def ndim(self) -> int:
        raise NotImplementedError

    def transpose(self, *axes: Any) -> Self:
        raise NotImplementedError

    def sum(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        return OPERATIONS["sum"](self, axis, keepdims=keepdims)

    def mean(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        return OPERATIONS["mean"](self, axis, keepdims=keepdims)

    def max(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        return OPERATIONS["max"](self, axis, keepdims=keepdims)

    @property
    def T(self) -> Self:
        """A view with the axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Self:
        """A view with the last two axes swapped."""
        if self.ndim < 2:
            raise ShapeError(f"mT needs two axes, and there are {self.ndim}")
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def relayout(self, source: str, target: str) -> Self:
        """A view with named axes reordered, as in `relayout("NHWC", "NCHW")`."""
        return self.transpose(read_relayout(source, target, self.ndim))

    def _values_for_numpy(self) -> Any:
        """As an array, for a NumPy function that we do not have, and so cannot record."""
        raise NotImplementedError

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if (
            (ours := _for_numpy_function().get(ufunc))
            and method == "__call__"
            and options.keys() <= {"out"}
        ):
            try:
                return ours(*inputs, **{name: out for name, (out,) in options.items()})
            except DTypeError:
                # NumPy has some for more types than we do, such as the arcsine of a complex number.
                if options:
                    raise
        if any(isinstance(out, Operators) for out in options.get("out", ())):
            return NotImplemented
        return getattr(ufunc, method)(*_for_numpy(inputs), **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if ours := _for_numpy_function().get(function):
            try:
                inspect.signature(ours.bind).bind(*args, **kwargs)
            except TypeError:
                pass
            else:
                return ours(*args, **kwargs)
        return function(
            *_for_numpy(args), **{name: _for_numpy(value) for name, value in kwargs.items()}
        )


def _for_numpy(item: Any) -> Any:
    if type(item) in (list, tuple):
        return type(item)(map(_for_numpy, item))
    return item._values_for_numpy() if isinstance(item, Operators) else item
