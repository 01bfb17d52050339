"""Reads the arguments of `einsum`, and gives the site for them."""

from __future__ import annotations

from collections import Counter
from functools import partial
from math import inf
from numbers import Real
from typing import Any

from einfuse import dtypes
from einfuse.caches import budgeted
from einfuse.dtypes import DType
from einfuse.errors import ArgumentError, DTypeError
from einfuse.execute.binding import Options
from einfuse.execute.frameworks import shape_of
from einfuse.execute.site import Site
from einfuse.ops import paths
from einfuse.planning.network import Network
from einfuse.program.graph import Input, Path
from einfuse.program.notation import Subscripts, parse_interleaved, parse_string
from einfuse.program.terms import Graph, Term

MAX_SITES = 2048
_CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")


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
    if isinstance(first, Subscripts):
        return first, rest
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
    formula = partial(_formula, parsed, dtype, casting, path)
    autocasts = dtype is None and len(parsed.terms) > 1
    return Site(formula, order, casting, Options(memory_limit=memory_limit), autocasts)


def _formula(
    subscripts: Subscripts,
    dtype: DType | None,
    casting: str,
    path: Path | None,
    g: Graph,
    out: Input | None,
) -> list[Term]:
    # A framework's own promotion is always allowed, even where NumPy would not call it safe.
    checked = dtype is not None or casting in ("no", "equiv")
    if dtype is None:
        dtype = g.common_type(g.inputs, [(out.dtype, out.rank)] if out else [])
        if not out and g.promotion.widens_lone_sums and _has_lone_sum(subscripts, g):
            dtype = g.promotion.of_sum(dtype)
        # As in NumPy, a wider `out` widens the arithmetic too.
        dtype = out.dtype if out and dtypes.can_cast(dtype, out.dtype, "safe") else dtype
    node = subscripts.contract([term.node for term in g.inputs], dtype, path)
    for position, term in enumerate(g.inputs if checked else ()):
        source = g.common_type([term], [(dtype, 1)]) if term.is_weak else term.dtype
        if not dtypes.can_cast(source, dtype, casting):
            raise DTypeError(
                f"operand {position} cannot be cast from {source} to {dtype} with casting={casting!r}"
            )
    return [g.add(node)]


def _has_lone_sum(subscripts: Subscripts, g: Graph) -> bool:
    """Whether it sums a label that only one operand has. With several, an axis of size 1 is passed over."""
    inputs = [node for node in g.nodes if isinstance(node, Input)]
    node = subscripts.contract(inputs, dtypes.BOOL, None)
    uses = Counter(
        label
        for term, operand in zip(node.terms, inputs, strict=True)
        for label in {
            label for n, label in enumerate(term) if len(inputs) == 1 or n not in operand.unit_axes
        }
    )
    return any(count == 1 and label not in node.output for label, count in uses.items())
