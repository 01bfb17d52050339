"""Python's operators and NumPy's protocols, for tensors and tracers alike."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from math import inf
from typing import Any, Self

import numpy as np

from einfuse import formulas
from einfuse.errors import ShapeError
from einfuse.execute.site import Site
from einfuse.program.indexing import read_integers
from einfuse.program.pointwise import OPERATIONS

_UFUNC_NAMES = {"absolute": "abs", "conjugate": "conj", "invert": "bitwise_invert"}
_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
_COMPARISONS = {name for name, operation in OPERATIONS.items() if operation.gives == "bool"}


def find_operation(name: str, *operands: Any) -> tuple[Site, tuple[Any, ...]]:
    """The site for an operator or a ufunc, and the operands to give it."""
    if name in _MIRRORED:
        name, operands = _MIRRORED[name], operands[::-1]
    if name in _COMPARISONS and int in map(type, operands):
        operands = tuple(map(_comparable, operands, operands[::-1]))
    if name == "matmul":
        return formulas.matmul(), operands
    if name != "power":
        return formulas.pointwise(name), operands
    base, exponent = operands
    is_whole = (
        type(exponent) is float
        and exponent.is_integer()
        and abs(exponent) <= formulas.LARGEST_UNROLLED_POWER
    )
    if is_whole or (type(exponent) is int and abs(exponent) < 1 << 63):
        return formulas.whole_power(int(exponent), as_float=is_whole), (base,)
    if type(exponent) is float and exponent == 0.5:
        return formulas.root(), (base,)
    return formulas.power(), operands


def _comparable(number: Any, other: Any) -> Any:
    """To an array of integers, one that fits in no type is as good as infinite."""
    is_beyond = type(number) is int and not -(1 << 63) <= number < 1 << 64
    if is_beyond and "int" in str(getattr(other, "dtype", "")):
        return inf if number > 0 else -inf
    return number


def reduce_axes(name: str, x: Any, axis: Any, keepdims: bool) -> Any:
    axes = None if axis is None else read_integers(axis, "axes")
    return formulas.reduction(name, axes, keepdims=bool(keepdims))((x,))


def _operator(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Any, *others: Any) -> Any:
        if others and (others[0] is None or isinstance(others[0], str)):
            return NotImplemented
        site, operands = find_operation(name, *((*others, self) if reflected else (self, *others)))
        return site.run(operands, None)

    return method


def _operators(name: str) -> tuple[Callable[..., Any], ...]:
    """The plain, the reflected and the in-place form."""

    def in_place(self: Any, other: Any) -> Any:
        site, operands = find_operation(name, self, other)
        return site.run(operands, self)

    return _operator(name), _operator(name, reflected=True), in_place


class Operators:
    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __pow__, __rpow__, __ipow__ = _operators("power")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __neg__, __pos__, __abs__, __invert__ = map(
        _operator, ("negative", "positive", "abs", "bitwise_invert")
    )
    __lt__, __le__, __gt__, __ge__ = map(
        _operator, ("less", "less_equal", "greater", "greater_equal")
    )
    __eq__, __ne__ = map(_operator, ("equal", "not_equal"))
    __hash__ = object.__hash__

    @property
    def ndim(self) -> int:
        raise NotImplementedError

    def transpose(self, *axes: Any) -> Self:
        raise NotImplementedError

    def sum(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        return reduce_axes("sum", self, axis, keepdims)

    def mean(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        return reduce_axes("mean", self, axis, keepdims)

    def max(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        return reduce_axes("max", self, axis, keepdims)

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
        if not len(set(source)) == len(source) == self.ndim or sorted(source) != sorted(target):
            raise ShapeError(
                f"{source!r} and {target!r} must each name the {self.ndim} axes once, with the same letters"
            )
        return self.transpose([source.index(name) for name in target])

    def _values_for_numpy(self) -> Any:
        """As an array, for a NumPy function that we do not have, and so cannot record."""
        raise NotImplementedError

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = _UFUNC_NAMES.get(ufunc.__name__, ufunc.__name__)
        is_ours = name in OPERATIONS or name in _MIRRORED or name == "matmul"
        if is_ours and method == "__call__" and options.keys() <= {"out"}:
            site, operands = find_operation(name, *inputs)
            return site.run(operands, options.get("out", [None])[0])
        if any(isinstance(out, Operators) for out in options.get("out", ())):
            return NotImplemented
        return getattr(ufunc, method)(*_for_numpy(inputs), **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if ours := NUMPY_FUNCTIONS.get(function):
            try:
                inspect.signature(ours).bind(*args, **kwargs)
            except TypeError:
                pass
            else:
                return ours(*args, **kwargs)
        return function(
            *_for_numpy(args), **{name: _for_numpy(value) for name, value in kwargs.items()}
        )


NUMPY_FUNCTIONS: dict[object, Callable[..., Any]] = {}
"""Those of NumPy's functions that ours stand in for."""


def _for_numpy(item: Any) -> Any:
    if type(item) in (list, tuple):
        return type(item)(map(_for_numpy, item))
    return item._values_for_numpy() if isinstance(item, Operators) else item
