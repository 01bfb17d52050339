"""Functions that move elements about, and those on batches of small matrices."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from einfuse import formulas
from einfuse.dynamo import opaque
from einfuse.errors import ArgumentError, GradientError, ShapeError
from einfuse.execute.constants import Sparse
from einfuse.execute.frameworks import NUMPY, shape_of
from einfuse.program.indexing import read_axes, read_integers
from einfuse.tensor.creation import asarray
from einfuse.tracing.extents import shape_operands


@opaque
def transpose(x: Any, /, axes: Any = None) -> Any:
    """A new array with the axes in this order; by default, reversed."""
    return formulas.transpose(None if axes is None else read_integers(axes, "axes"))((x,))


@opaque
def concat(arrays: Sequence[Any], /, axis: int | None = 0) -> Any:
    """Join arrays along an axis that they have. With `axis=None` they are flattened first."""
    arrays = _some(arrays)
    if axis is None:
        arrays, axis = tuple(formulas.reshape((-1,))((x,)) for x in arrays), 0
    shapes = list(map(shape_of, arrays))
    (axis,) = read_axes([axis], min(map(len, shapes)))
    sizes = [operator.index(shape[axis]) for shape in shapes]
    return formulas.concat(axis, tuple(sizes))(arrays)


@opaque
def stack(arrays: Sequence[Any], /, axis: int = 0) -> Any:
    """Join arrays of one shape along a new axis."""
    return formulas.concat(read_integers([axis], "axis")[0], None)(_some(arrays))


def _some(arrays: Sequence[Any]) -> tuple[Any, ...]:
    if not (found := tuple(arrays)):
        raise ArgumentError("there are no arrays to join")
    return found


@opaque
def gather(source: Any, indices: Any) -> Any:
    """`source[indices]`, along axis 0. An index that is negative, or too large, raises an IndexError.

    >>> gather([10, 20, 30], [[2, 0], [0, 0]])
    array([[30, 10],
           [10, 10]])
    """
    return formulas.gather()((source, indices))


@opaque
def scatter_add(values: Any, indices: Any, size: int) -> Any:
    """The adjoint of `gather`: `size` rows of zeros, with `values[i]` added to row `indices[i]`.

    The same thread count gives the same bits each time.

    >>> scatter_add([1, 2, 3], [2, 0, 2], size=4)
    array([2, 0, 4, 0])
    """
    extents, others = shape_operands([size], 2)
    return formulas.scatter_add(extents)((values, indices, *others))


def sparse(coefficients: Any) -> Sparse:
    """An immutable copy of an array, to be compiled into the kernels that use it.

    A contraction multiplies only by the elements that are not zero. Like a Python number, the
    constant has no kind or precision of its own.
    """
    if isinstance(coefficients, Sparse):
        return coefficients
    if getattr(coefficients, "requires_grad", False):
        raise GradientError(
            "a sparse constant can have no gradient; detach() the coefficients first"
        )
    return Sparse(NUMPY.readable(asarray(coefficients).detach()._values(), "the coefficients"))


def _invert(matrices: Any, parts: tuple[int, ...]) -> Any:
    if len(shape := shape_of(matrices)) < 2:
        raise ShapeError(f"matrices need at least two axes, and the shape is {shape}")
    return formulas.invert(operator.index(shape[-1]), parts)((matrices,))


@opaque
def inv(matrices: Any) -> Any:
    """The inverse of each matrix in the last two axes. A singular one gives inf or NaN, for itself only."""
    return _invert(matrices, (0,))


@opaque
def det(matrices: Any) -> Any:
    """The determinant of each matrix in the last two axes."""
    return _invert(matrices, (1,))


@opaque
def inv_det(matrices: Any) -> tuple[Any, Any]:
    """Both `inv` and `det`, for the cost of one."""
    inverse, determinant = _invert(matrices, (0, 1))
    return inverse, determinant
