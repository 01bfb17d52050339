"""The contractions that users call."""

from __future__ import annotations

import reprlib
from functools import partial
from math import inf
from numbers import Real
from typing import Any

import numpy as np

from einfuse import caches, dtypes, formulas
from einfuse.caches import budgeted
from einfuse.dynamo import FUNCTIONS, call_in_graph, is_compiling, opaque
from einfuse.errors import ArgumentError, DTypeError, NotationError, OperandError
from einfuse.execute.binding import Options
from einfuse.execute.frameworks import shape_of
from einfuse.execute.launcher import launcher
from einfuse.execute.site import COPY, Site, active, check_out_shape
from einfuse.execute.slices import contract_in_slices
from einfuse.ops import paths
from einfuse.planning.network import Network
from einfuse.program.graph import Input, Path
from einfuse.program.indexing import read_integers
from einfuse.program.notation import Subscripts, parse_interleaved, parse_string
from einfuse.program.statements import parse_statement

MAX_SITES = 2048
_CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")

_plain_sites: dict[str, Site] = {}
"""The sites of calls with no options, which are most calls and must be the quickest."""
caches.on_clear.append(_plain_sites.clear)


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
    if is_compiling() and executor is None:
        options = {"dtype": dtype, "order": order, "casting": casting, "optimize": optimize}
        return call_in_graph(
            "einsum", subscripts, *operands, out=out, memory_limit=memory_limit, **options
        )
    plain = dtype is None and order == "C" and casting == "safe" and optimize is True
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
    result = None if active.trace else _launch(site, operands, out)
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


@budgeted(MAX_SITES)
def _statement_site(statement: str) -> tuple[Site, int]:
    parsed = parse_statement(statement)
    return formulas.statement(parsed), len(parsed.terms)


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
    subscripts, rest = read_subscripts(first, rest)
    if not isinstance(order := order or "C", str) or order.upper() not in ("C", "F", "A", "K"):
        raise ArgumentError(f"order must be 'C', 'F', 'A' or 'K', not {order!r}")
    if casting not in _CASTINGS:
        raise ArgumentError(f"casting must be one of {_CASTINGS}, not {casting!r}")
    dtype = None if dtype is None else dtypes.parse(dtype)
    path = find_path(subscripts, rest, optimize)
    return _site(
        subscripts, dtype, order.upper(), casting, path, read_memory_limit(memory_limit)
    ), rest


def read_subscripts(first: Any, rest: tuple[Any, ...]) -> tuple[str | Subscripts, tuple[Any, ...]]:
    """Also gives the operands."""
    if isinstance(first, str | bytes):
        return first.decode("latin-1") if isinstance(first, bytes) else str(first), rest
    return parse_interleaved((first, *rest))


def find_path(
    subscripts: str | Subscripts, operands: tuple[Any, ...], optimize: Any
) -> Path | None:
    if paths.is_optimiser(optimize):
        optimize = paths.ask_optimiser(optimize, _network(subscripts, operands))
    return paths.read_path(optimize, len(operands))


def _network(subscripts: str | Subscripts, operands: tuple[Any, ...]) -> Network:
    site = _site(subscripts, None, "C", "safe", None, None)
    # An unknown size of Dask's is a NaN, which the call itself will refuse.
    shapes = [tuple([1 if isinstance(n, float) else int(n) for n in shape_of(x)]) for x in operands]
    inputs = tuple([Input(dtypes.FLOAT64, len(shape)) for shape in shapes])
    network = Network.of(site.program(dtypes.NUMPY, inputs), shapes)
    assert network is not None
    return network


@budgeted(MAX_SITES)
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
