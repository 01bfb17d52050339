"""Reads `optimize=`: one of NumPy's strategies, an explicit path, or another library's optimiser."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Hashable, Sequence
from inspect import ismethod
from typing import Any
from weakref import WeakMethod, ref

from einfuse.caches import budgeted
from einfuse.errors import ArgumentError, PathError
from einfuse.lazy import load
from einfuse.planning.network import Network
from einfuse.program.graph import Label, Labels, Path

STRATEGIES = (True, False, None, "auto", "greedy", "optimal", "dp")
"""With these, the planner's own search is as good, and knows about memory too."""


def is_optimiser(optimize: Any) -> bool:
    """Whether it has to see the sizes to give a path."""
    return callable(optimize) or (isinstance(optimize, str) and optimize not in STRATEGIES)


def ask_optimiser(optimiser: Any, network: Network) -> Path:
    if isinstance(optimiser, type):
        raise ArgumentError(f"optimize takes an instance, as in {optimiser.__name__}()")
    problem = network.terms, network.output, tuple(network.sizes.items())
    if isinstance(optimiser, Hashable) and type(optimiser).__weakrefoffset__:
        # It may hold all its trials, so the cache must not keep it alive.
        return _remembered((WeakMethod if ismethod(optimiser) else ref)(optimiser), *problem)
    return (_remembered if isinstance(optimiser, Hashable) else _ask)(optimiser, *problem)


@budgeted(256)
def _remembered(optimiser: Any, *problem: Any) -> Path:
    return _ask(optimiser() if isinstance(optimiser, ref) else optimiser, *problem)


def _ask(
    optimiser: Any, terms: tuple[Labels, ...], output: Labels, sizes: tuple[tuple[Label, int], ...]
) -> Path:
    paths, get_symbol = load("opt_einsum.paths"), load("opt_einsum").get_symbol
    try:
        search = paths.get_path_fn(optimiser) if isinstance(optimiser, str) else optimiser
    except KeyError:
        raise _unknown(optimiser) from None
    *inputs, result = (frozenset(map(get_symbol, labels)) for labels in (*terms, output))
    extents = {get_symbol(label): extent for label, extent in sizes}
    path = search(inputs, result, extents) if len(terms) > 2 else [tuple(range(len(terms)))]
    if not isinstance(path, list | tuple):
        raise PathError(f"the optimiser gave {reprlib.repr(path)}, which is not a path")
    return tuple(path)


def read_path(optimize: Any, operands: int) -> Path | None:
    """The explicit path in an `optimize=` argument, or None if it leaves the order to us."""
    if hasattr(optimize, "get_path"):
        optimize = optimize.get_path()
    if not isinstance(optimize, list | tuple):
        if not isinstance(optimize, int | str | None) or optimize not in STRATEGIES:
            raise _unknown(optimize)
        return None
    entries: Sequence[Any] = optimize
    if entries and isinstance(entries[0], str):
        if entries[0] != "einsum_path":
            return read_path(entries[0], operands)
        entries = entries[1:]
    described = f"the path {reprlib.repr(optimize)}"
    try:
        path = tuple(tuple(map(operator.index, entry)) for entry in entries)
    except TypeError:
        raise PathError(f"{described} is not a list of tuples of positions") from None
    for entry in path:
        if not entry or len(set(entry)) < len(entry) or not all(0 <= n < operands for n in entry):
            raise PathError(f"{described} has the step {entry}, with {operands} operands left")
        operands -= len(entry) - 1
    if operands > 1:
        raise PathError(f"{described} leaves {operands} operands uncontracted")
    return path


def _unknown(optimize: Any) -> ArgumentError:
    return ArgumentError(
        "optimize must be a path, an optimiser of opt_einsum's or cotengra's, or one of "
        f"{STRATEGIES}, not {reprlib.repr(optimize)}"
    )
