"""The other einsums, each with its plan or trace already made.

Each runs in its own contraction order, and in the cheaper of opt_einsum's `dp` and `greedy`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from math import prod
from typing import Any

import numpy as np
import opt_einsum

from einfuse.cli.case import Array, Case
from einfuse.cli.timing import Call

LONGEST_NAIVE_LOOP = 3e8
"""NumPy is not asked to run a loop of more steps than this, which would take seconds."""
DYNAMIC_OPERANDS = 16
"""The exact search takes exponential time."""

type Contenders = Iterator[tuple[str, Call]]


def best_path(subscripts: str, arrays: Sequence[Any]) -> Any:
    ways = ["dp"] * (len(arrays) <= DYNAMIC_OPERANDS) + ["greedy"]
    found = [opt_einsum.contract_path(subscripts, *arrays, optimize=way) for way in ways]
    return min(found, key=lambda pair: pair[1].opt_cost)[0]


def _orders(name: str, case: Case, arrays: Sequence[Array]) -> list[tuple[str, Any]]:
    own, _ = opt_einsum.contract_path(case.subscripts, *arrays)
    best = best_path(case.subscripts, arrays)
    return [(name, own), *([(f"{name}, best order", best)] if best != own else [])]


def _is_view(case: Case) -> bool:
    """Whether other libraries give a view, which is not yet a result."""
    return len(case.terms) == 1 and set(case.terms[0]) == set(case.output)


def _numpy(case: Case, arrays: Sequence[Array]) -> Contenders:
    def run(optimize: Any) -> Any:
        result = np.einsum(case.subscripts, *arrays, optimize=optimize)
        return result.copy() if is_view else result

    is_view, path = _is_view(case), best_path(case.subscripts, arrays)
    yield "numpy, best order", partial(run, ["einsum_path", *path])
    own, _ = np.einsum_path(case.subscripts, *arrays, optimize=True)
    is_short = prod(case.sizes.values()) <= LONGEST_NAIVE_LOOP
    if own[1:] != path and (is_short or max(map(len, own[1:])) <= 2):
        yield "numpy", partial(run, own)
    if is_short:
        yield "numpy, unoptimised", partial(run, False)


def _opt_einsum(case: Case, arrays: Sequence[Array]) -> Contenders:
    for name, order in [] if _is_view(case) else _orders("opt_einsum", case, arrays):
        expression = opt_einsum.contract_expression(case.subscripts, *case.shapes, optimize=order)
        yield name, partial(expression, *arrays)


def torch_functions(case: Case, arrays: Sequence[Any], path: Any) -> dict[str, Callable[..., Any]]:
    """Functions of tensors, by the order that they contract in."""
    import torch

    def own(*tensors: Any) -> Any:
        result = torch.einsum(case.subscripts, *tensors)
        return result.clone(memory_format=torch.contiguous_format) if is_view else result

    is_view = _is_view(case)
    _, plan = opt_einsum.contract_path(case.subscripts, *arrays, optimize=path)
    steps = [(positions, equation) for positions, _, equation, *_ in plan.contraction_list]

    def ordered(*tensors: Any) -> Any:
        pool = list(tensors)
        for positions, equation in steps:
            pool.append(torch.einsum(equation, *[pool.pop(n) for n in positions]))
        return pool[0]

    return {"": own, ", best order": ordered} if len(arrays) > 2 else {"": own}


def _torch(case: Case, arrays: Sequence[Array], *, compiled: bool = False) -> Contenders:
    import torch

    tensors = [torch.from_numpy(array) for array in arrays]
    if compiled:
        torch.compiler.reset()
    path = best_path(case.subscripts, arrays)
    for order, function in torch_functions(case, arrays, path).items():
        if compiled:
            yield f"torch.compile{order}", partial(torch.compile(function, dynamic=False), *tensors)
        else:
            yield f"torch{order}", partial(function, *tensors)


def _jax(case: Case, arrays: Sequence[Array]) -> Contenders:
    import jax

    jax.config.update("jax_enable_x64", True)
    values = jax.device_put(arrays, jax.devices("cpu")[0])
    for name, order in _orders("jax", case, arrays):
        jitted = jax.jit(partial(jax.numpy.einsum, case.subscripts, optimize=order))
        yield name, partial(lambda function: function(*values).block_until_ready(), jitted)


def _pytblis(case: Case, arrays: Sequence[Array]) -> Contenders:
    import pytblis

    path = ["einsum_path", *best_path(case.subscripts, arrays)]
    if not _is_view(case):
        yield "pytblis", partial(pytblis.einsum, case.subscripts, *arrays, optimize=path)


type Maker = Callable[[Case, Sequence[Array]], Contenders]
LIBRARIES: dict[str, Maker] = {
    "numpy": _numpy,
    "opt_einsum": _opt_einsum,
    "torch": _torch,
    "jax": _jax,
    "pytblis": _pytblis,
}


def installed(*, compiled: bool = False) -> dict[str, Maker]:
    found = {name: maker for name, maker in LIBRARIES.items() if find_spec(name)}
    return found | ({"torch.compile": partial(_torch, compiled=True)} if compiled else {})
