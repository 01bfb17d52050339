"""The table's operations as public functions, and the few that need more than the table has."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from einfuse import caches
from einfuse.api.compiling import call_in_graph, is_compiling
from einfuse.errors import DTypeError, GradientError
from einfuse.execute.constants import Sparse
from einfuse.execute.frameworks import NUMPY
from einfuse.execute.launcher import launcher
from einfuse.execute.site import COPY, Site, active, check_out_shape
from einfuse.execute.slices import contract_in_slices
from einfuse.ops.subscripts import MAX_SITES, find_site
from einfuse.ops.table import OPERATIONS
from einfuse.tensor.creation import asarray

_plain_sites: dict[str, Site] = {}
"""The sites of calls with no options, which are most calls and must be the quickest."""
caches.on_clear.append(_plain_sites.clear)


def public(name: str) -> Callable[..., Any]:
    operation = OPERATIONS[name]

    @wraps(operation.bind)
    def function(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return call_in_graph(name, *args, **kwargs)
        if kwargs or active.trace or not is_simple:
            return operation(*args, **kwargs)
        site, operands = bind(*args)
        return site(operands)

    bind, is_simple = operation.bind, operation.role != "update" and not operation.instead
    function.__module__, function.__qualname__ = "einfuse", name
    return function


def einsum(
    subscripts: Any = (),
    /,
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    order: str = "C",
    casting: str = "safe",
    optimize: Any = True,
    memory_limit: int | None = None,
    executor: Any = None,
) -> Any:
    """Evaluate an Einstein summation, as `numpy.einsum` does, in one compiled kernel.

    Operands are read where they lie, at any strides. The result is a new array of the operands'
    own kind, or `out`.

    Args:
        subscripts: Such as `"ij,jk->ik"`. Or leave it out, and follow each operand with a list of
            integer labels: `einsum(a, [0, 1], b, [1, 2], [0, 2])`.
        *operands: Arrays, tensors, lists or numbers.
        out: Where to write the result. It may be strided, and may overlap an operand.
        dtype: The type that every operand is cast to before any arithmetic.
        order: The layout of a new result: `"C"`, `"F"`, `"A"` or `"K"`.
        casting: Which casts to `dtype` and to `out` are allowed, as in NumPy.
        optimize: The order of contraction is planned, unless this is an explicit path, or an
            optimiser of opt_einsum's or cotengra's.
        memory_limit: The most bytes of scratch space to use for intermediates.
        executor: A `concurrent.futures` executor, to spread slices of the work over.

    >>> einsum("ij,j->i", [[1, 2], [3, 4]], [1, 1])
    array([3, 7])
    """
    plain = dtype is None and order == "C" and casting == "safe" and optimize is True
    if (is_compiling() and executor is None) or active.trace:
        given = {"out": out, "dtype": dtype, "memory_limit": memory_limit, "executor": executor}
        options = {name: value for name, value in given.items() if value is not None}
        options |= {} if plain else {"order": order, "casting": casting, "optimize": optimize}
        if is_compiling():
            return call_in_graph("einsum", subscripts, *operands, **options)
        return active.trace.call_ours(
            einsum, OPERATIONS["einsum"], (subscripts, *operands), options
        )
    if plain and memory_limit is None and executor is None and type(subscripts) is str:
        site = _plain_sites.get(subscripts) or _plain_site(subscripts)
    else:
        site, operands = find_site(
            subscripts, operands, dtype, order, casting, optimize, memory_limit
        )
        if executor is not None:
            return contract_in_slices(site, operands, out, executor)
        if type(out) is np.ndarray and casting == "safe" and optimize in ("greedy", "optimal"):
            return _write_if_exact(site, operands, out)
    result = _launch(site, operands, out)
    return site.run(operands, out) if result is None else result


def _launch(*arguments: Any) -> Any:
    """Stands in for the native launcher until the first call, so that importing compiles nothing."""
    global _launch  # noqa: PLW0603
    _launch = launcher().launch
    return _launch(*arguments)


def _write_if_exact(site: Site, operands: tuple[Any, ...], out: Any) -> Any:
    """Given a strategy, NumPy casts to `out` whatever that loses. We do so if it loses nothing."""
    try:
        return site(operands, out)
    except DTypeError:
        result = site(operands)
        check_out_shape(out.shape, result.shape)
        narrowed = COPY((result,), np.empty_like(out))
        if not np.array_equal(narrowed, result):
            raise
    return COPY((narrowed,), out)


def _plain_site(subscripts: str) -> Site:
    if len(_plain_sites) >= MAX_SITES:
        _plain_sites.clear()
    site = _plain_sites[subscripts] = find_site(subscripts, ())[0]
    return site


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
