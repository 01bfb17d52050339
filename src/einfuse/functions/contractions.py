"""The contractions that users call."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Sequence
from functools import lru_cache, partial
from math import inf
from numbers import Real
from typing import Any

from einfuse import dtypes, formulas
from einfuse.dynamo import FUNCTIONS, call_in_graph, is_compiling, opaque
from einfuse.errors import ArgumentError, NotationError, OperandError
from einfuse.execute.binding import Options
from einfuse.execute.launcher import launcher
from einfuse.execute.site import Site, active_trace
from einfuse.program.graph import Path
from einfuse.program.indexing import read_integers
from einfuse.program.notation import Subscripts, parse_interleaved, parse_string
from einfuse.program.statements import parse_statement

MAX_SITES = 2048
_CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")
_STRATEGIES = (True, False, None, "auto", "greedy", "optimal", "dp")

_active_trace = active_trace.get
_plain_sites: dict[str, Site] = {}
"""The sites of calls with no options, which are most calls and must be the quickest."""


def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    order: str = "C",
    casting: str = "safe",
    optimize: Any = True,
    memory_limit: int | None = None,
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
        optimize: The order of contraction is planned, unless this is an explicit path.
        memory_limit: The most bytes of scratch space to use for intermediates.

    >>> einsum("ij,j->i", [[1, 2], [3, 4]], [1, 1])
    array([3, 7])
    """
    if is_compiling():
        options = {"dtype": dtype, "order": order, "casting": casting, "optimize": optimize}
        return call_in_graph(
            "einsum", subscripts, *operands, out=out, memory_limit=memory_limit, **options
        )
    plain = dtype is None and order == "C" and casting == "safe" and optimize is True
    if plain and memory_limit is None and type(subscripts) is str:
        site = _plain_sites.get(subscripts) or _plain_site(subscripts)
    else:
        site, operands = find_site(
            subscripts, operands, dtype, order, casting, optimize, memory_limit
        )
    result = None if _active_trace() else _launch(site, operands, out)
    return site.run(operands, out) if result is None else result


FUNCTIONS["einsum"] = einsum


@opaque
def matmul(a: Any, b: Any, /) -> Any:
    """The matrix product, as `numpy.matmul`."""
    return formulas.matmul()((a, b))


@opaque
def tensordot(a: Any, b: Any, /, axes: Any = 2) -> Any:
    """The sum over the last `axes` axes of `a` and the first of `b`, or over a pair of lists of axes."""
    if not hasattr(axes, "__len__"):
        return formulas.tensordot(read_integers(axes, "axes")[0])((a, b))
    if len(axes) != 2:
        raise ArgumentError(f"axes must be a number or a pair, not {reprlib.repr(axes)}")
    return formulas.tensordot((read_integers(axes[0], "axes"), read_integers(axes[1], "axes")))(
        (a, b)
    )


@opaque
def contract(statement: str, output: Any, /, *inputs: Any) -> Any:
    """Run a statement in Acrotensor's notation, which writes its first tensor. Gives that tensor.

    An index that is only on the right is summed. One that is only on the left broadcasts, and one
    that repeats there writes a diagonal. The operator is `=`, `+=` or `-=`.

    >>> import numpy as np
    >>> total = np.ones(2)
    >>> contract("S_i += A_n_i B_n", total, [[1, 2], [3, 4]], [1, 1])
    array([5., 7.])
    """
    if not isinstance(statement, str):
        raise OperandError(f"the statement must be a string, not {type(statement).__name__}")
    site, count = _statement_site(statement)
    if count != len(inputs) + 1:
        raise NotationError(f"the statement has {count} tensors, but {len(inputs) + 1} were given")
    return site((output, *inputs), output)


@lru_cache(maxsize=MAX_SITES)
def _statement_site(statement: str) -> tuple[Site, int]:
    parsed = parse_statement(statement)
    return formulas.statement(parsed), len(parsed.terms)


def _launch(*arguments: Any) -> Any:
    """Stands in for the native launcher until the first call, so that importing compiles nothing."""
    global _launch  # noqa: PLW0603
    _launch = launcher().launch
    return _launch(*arguments)


def _plain_site(subscripts: str) -> Site:
    if len(_plain_sites) >= MAX_SITES:
        _plain_sites.clear()
    site = _plain_sites[subscripts] = _site(subscripts, None, "C", "safe", None, None)
    return site


def read_memory_limit(limit: Any) -> int | None:
    is_number = isinstance(limit, Real)
    if limit is not None and not (is_number and 0 <= limit < inf):
        raise ArgumentError(f"memory_limit must be a number of bytes, not {limit!r}")
    return None if limit is None else int(limit)


def find_site(
    first: Any,
    rest: tuple[Any, ...],
    dtype: Any = None,
    order: str | None = "C",
    casting: str = "safe",
    optimize: Any = True,
    memory_limit: int | None = None,
) -> tuple[Site, tuple[Any, ...]]:
    """The site and the operands of a call with `einsum`'s arguments."""
    subscripts: str | Subscripts
    if isinstance(first, str | bytes):
        subscripts = first.decode("latin-1") if isinstance(first, bytes) else str(first)
    else:
        subscripts, rest = parse_interleaved((first, *rest))
    if not isinstance(order := order or "C", str) or order.upper() not in ("C", "F", "A", "K"):
        raise ArgumentError(f"order must be 'C', 'F', 'A' or 'K', not {order!r}")
    if casting not in _CASTINGS:
        raise ArgumentError(f"casting must be one of {_CASTINGS}, not {casting!r}")
    dtype = None if dtype is None else dtypes.parse(dtype)
    path = _read_path(optimize, len(rest))
    return _site(
        subscripts, dtype, order.upper(), casting, path, read_memory_limit(memory_limit)
    ), rest


@lru_cache(maxsize=MAX_SITES)
def _site(
    subscripts: str | Subscripts,
    dtype: dtypes.DType | None,
    order: str,
    casting: str,
    path: Path | None,
    memory_limit: int | None,
) -> Site:
    parsed = parse_string(subscripts) if isinstance(subscripts, str) else subscripts
    formula = partial(formulas.einsum, parsed, dtype, casting, path)
    autocasts = dtype is None and len(parsed.terms) > 1
    return Site(formula, order, casting, Options(memory_limit=memory_limit), autocasts)


def _read_path(optimize: Any, operands: int) -> Path | None:
    """The explicit path in an `optimize=` argument, or None if it leaves the order to us."""
    if not isinstance(optimize, list | tuple):
        if optimize not in _STRATEGIES:
            raise ArgumentError(
                f"optimize must be a path or one of {_STRATEGIES}, not {optimize!r}"
            )
        return None
    entries: Sequence[Any] = optimize
    if entries and isinstance(entries[0], str):
        if entries[0] != "einsum_path":
            return _read_path(entries[0], operands)
        entries = entries[1:]
    described = f"the path {reprlib.repr(optimize)}"
    try:
        path = tuple(tuple(map(operator.index, entry)) for entry in entries)
    except TypeError:
        raise ArgumentError(f"{described} is not a list of tuples of positions") from None
    for entry in path:
        if not entry or len(set(entry)) < len(entry) or not all(0 <= n < operands for n in entry):
            raise ArgumentError(f"{described} has the step {entry}, with {operands} operands left")
        operands -= len(entry) - 1
    if operands > 1:
        raise ArgumentError(f"{described} leaves {operands} operands uncontracted")
    return path
