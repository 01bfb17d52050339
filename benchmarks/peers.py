"""The other einsums, each with its plan or trace already made.

Each runs in its own contraction order, and in the cheaper of opt_einsum's `dp` and `greedy`.
"""

from functools import partial
from importlib.util import find_spec
from math import prod

import numpy as np
import opt_einsum

LONGEST_NAIVE_LOOP = 3e8
"""NumPy is not asked to run a loop of more steps than this, which would take seconds."""


def best_path(subscripts, arrays):
    found = [
        opt_einsum.contract_path(subscripts, *arrays, optimize=way) for way in ("dp", "greedy")
    ]
    return min(found, key=lambda pair: pair[1].opt_cost)[0]


def _numpy(case, arrays, path):
    def run(optimize):
        result = np.einsum(case.subscripts, *arrays, optimize=optimize)
        # A pure permutation gives a view, which is not yet a result.
        return result.copy() if is_view else result

    is_view = _is_permutation(case)
    yield "numpy, best order", partial(run, ["einsum_path", *path])
    own, _ = np.einsum_path(case.subscripts, *arrays, optimize=True)
    is_short = prod(case.sizes.values()) <= LONGEST_NAIVE_LOOP
    if own[1:] != path and (is_short or max(map(len, own[1:])) <= 2):
        yield "numpy", partial(run, own)
    if is_short:
        yield "numpy, unoptimised", partial(run, False)


def _opt_einsum(case, arrays, path):
    if _is_permutation(case):
        return
    shapes = [array.shape for array in arrays]
    own, _ = opt_einsum.contract_path(case.subscripts, *arrays)
    for name, order in _orders("opt_einsum", own, path):
        yield (
            name,
            partial(
                opt_einsum.contract_expression(case.subscripts, *shapes, optimize=order), *arrays
            ),
        )


def torch_functions(case, arrays, path):
    """Functions of tensors, by the order that they contract in."""
    import torch

    def own(*tensors):
        result = torch.einsum(case.subscripts, *tensors)
        return result.contiguous() if _is_permutation(case) else result

    _, plan = opt_einsum.contract_path(case.subscripts, *arrays, optimize=path)
    steps = [(positions, equation) for positions, _, equation, *_ in plan.contraction_list]

    def ordered(*tensors):
        pool = list(tensors)
        for positions, equation in steps:
            pool.append(torch.einsum(equation, *[pool.pop(n) for n in positions]))
        return pool[0]

    return {"": own} | ({", best order": ordered} if len(arrays) > 2 else {})


def _torch(case, arrays, path, compiled=False):
    import torch

    tensors = [torch.from_numpy(array) for array in arrays]
    if compiled:
        torch.compiler.reset()
    for order, function in torch_functions(case, arrays, path).items():
        if compiled:
            yield f"torch.compile{order}", partial(torch.compile(function, dynamic=False), *tensors)
        else:
            yield f"torch{order}", partial(function, *tensors)


def _jax(case, arrays, path):
    import jax

    jax.config.update("jax_enable_x64", True)
    values = [jax.numpy.asarray(array) for array in arrays]
    own, _ = opt_einsum.contract_path(case.subscripts, *arrays)
    for name, order in _orders("jax", own, path):
        jitted = jax.jit(partial(jax.numpy.einsum, case.subscripts, optimize=order))
        yield name, lambda jitted=jitted: jitted(*values).block_until_ready()


def _pytblis(case, arrays, path):
    import pytblis

    if not _is_permutation(case):
        yield (
            "pytblis",
            partial(pytblis.einsum, case.subscripts, *arrays, optimize=["einsum_path", *path]),
        )


def _orders(name, own, best):
    return [(name, own), *([(f"{name}, best order", best)] if best != own else [])]


def _is_permutation(case):
    return len(case.terms) == 1 and sorted(case.terms[0]) == sorted(case.subscripts.split("->")[1])


def contenders(case, arrays, compiled=False):
    """Calls for every peer that is installed."""
    makers = {
        "numpy": _numpy,
        "opt_einsum": _opt_einsum,
        "torch": _torch,
        "jax": _jax,
        "pytblis": _pytblis,
    }
    makers = [maker for module, maker in makers.items() if find_spec(module)]
    if compiled:
        makers.append(partial(_torch, compiled=True))
    path = best_path(case.subscripts, arrays)
    return {name: call for maker in makers for name, call in maker(case, arrays, path)}
