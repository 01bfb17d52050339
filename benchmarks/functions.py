"""Times every computing function against each library's own, through that library's arrays.

An `ef.Tensor` races NumPy. JAX races twice: eagerly, and with both sides under `jit`.
"""

import argparse
import statistics
from functools import partial

import jax
import numpy as np
import torch

import einfuse as ef
from einfuse import dtypes
from einfuse.cli import timing
from einfuse.cli.contest import closeness

SIDES = {"tiny": 4, "middling": 192, "large": 1536}
LAYOUTS = {
    "sliced": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "reversed": lambda x: x[::-1, ::-1],
    "fortran": np.asfortranarray,
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
}
TYPES = ["float32", "float16", "int32", "int8"]
WHOLE_TYPES = {
    "einsum",
    "rows",
    "matmul",
    "transpose",
    "sum",
    "max",
    "maximum",
    "add",
    "gather",
    "concat",
}
"""The functions that are also timed on other layouts and types."""


def call(name, *arguments, **options):
    return lambda library, a, b, *_: getattr(library, name)(
        *[{"a": a, "b": b}.get(x, x) for x in arguments], **options
    )


def scatter_add(library, a, _, indices, __):
    if library is ef:
        return ef.scatter_add(a, indices, len(a))
    if library is np:
        np.add.at(total := np.zeros_like(a), indices, a)
        return total
    zeros = library.zeros_like(a)
    return zeros.index_add_(0, indices, a) if library is torch else zeros.at[indices].add(a)


def transpose(library, a, *_):
    if library in (np, torch):
        return a.T.copy() if library is np else a.T.clone(memory_format=torch.contiguous_format)
    return library.transpose(a)


def sigmoid(library, a, *_):
    own = {ef: ef.sigmoid, torch: torch.sigmoid, jax.numpy: jax.nn.sigmoid}
    return own[library](a) if library in own else 1 / (1 + np.exp(-a))


def inverse(name, library, *operands):
    return getattr(getattr(library, "linalg", library), name)(operands[-1])


FUNCTIONS = {
    "einsum": call("einsum", "ij,ij->j", "a", "b"),
    "rows": call("einsum", "ij,ij->i", "a", "b"),
    "matmul": call("matmul", "a", "b"),
    "tensordot": call("tensordot", "a", "b", 2),
    "transpose": transpose,
    **{name: call(name, "a") for name in ("exp", "log", "sqrt", "sin", "cos", "tanh", "abs")},
    "sigmoid": sigmoid,
    **{name: call(name, "a", "b") for name in ("maximum", "minimum")},
    "add": lambda library, a, b, *_: np.add(a, b) if library is np else a + b,
    "where": lambda library, a, b, *_: library.where(a < b, a, b),
    "sum": call("sum", "a", 1),
    "mean": call("mean", "a", 0),
    "max": lambda library, a, *_: (library.max if library is ef else library.amax)(a, 1),
    **{
        name: lambda library, a, b, *_, name=name: getattr(library, name)([a, b])
        for name in ("concat", "stack")
    },
    "gather": lambda library, a, _, indices, __: (
        ef.gather(a, indices) if library is ef else a[indices]
    ),
    "scatter_add": scatter_add,
    **{name: partial(inverse, name) for name in ("inv", "det")},
}
INTERFACES = {
    "NumPy": (np, np.asarray, np.asarray),
    "Tensor": (np, ef.asarray, np.asarray),
    "torch": (torch, torch.from_numpy, torch.from_numpy),
    "JAX": (jax.numpy, jax.numpy.asarray, jax.numpy.asarray),
    "jit": (jax.numpy, jax.numpy.asarray, jax.numpy.asarray),
}


def operands(side, dtype, layout):
    generator = np.random.default_rng(0)
    a, b = (layout((0.5 + 2 * generator.random((side, side))).astype(dtype)) for _ in range(2))
    matrices = generator.random((side * side // 9, 3, 3)) + 3 * np.eye(3)
    return a, b, generator.integers(0, side, side), matrices.astype(dtype)


def ratio(name, interface, arrays):
    """The library's time over ours, or None where the operators are the library's own."""
    library, for_us, for_them = INTERFACES[interface]
    if name == "add" and interface != "Tensor":
        return None
    calls = []
    for owner, convert in ((ef, for_us), (library, for_them)):
        function = partial(FUNCTIONS[name], owner)
        calls.append(
            partial(jax.jit(function) if interface == "jit" else function, *map(convert, arrays))
        )
    ours, theirs = (np.asarray(each()) for each in calls)
    dtype = dtypes.parse(arrays[0].dtype)
    expected = theirs.astype(dtype.doubled.numpy)
    if not (closeness(expected, dtype)(ours) if dtype.is_inexact else (ours == theirs).all()):
        raise SystemExit(f"{name}: the results differ, through {interface}")
    if library is jax.numpy:
        calls = [partial(lambda each: each().block_until_ready(), each) for each in calls]
    # Long enough for a short call to settle on its last kernel, and for XLA to compile it.
    timing.median_seconds(calls[0], budget=0.1)
    ours, theirs = (timing.median_seconds(each, budget=0.03) for each in calls)
    return theirs / ours


def table(title, names, columns):
    """Each column is an interface, and the operands to give it."""
    print(f"\n{title:14}" + "".join(f"{heading:>11}" for heading in columns))
    rows = []
    for name in names:
        rows.append([ratio(name, *column) for column in columns.values()])
        print(f"{name:14}" + "".join(f"{r:11.2f}" if r else " " * 11 for r in rows[-1]), flush=True)
    means = [
        statistics.geometric_mean([r for r in column if r] or [1])
        for column in zip(*rows, strict=True)
    ]
    print(f"{'mean':14}" + "".join(f"{mean:11.2f}" for mean in means))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="functions (default: all)")
    parser.add_argument("--sizes", nargs="+", choices=SIDES, default=list(SIDES))
    options = parser.parse_args()
    names = options.names or list(FUNCTIONS)
    jax.config.update("jax_enable_x64", True)
    for size in options.sizes:
        side = SIDES[size]
        arrays = operands(side, "float64", np.asarray)
        table(size, names, {interface: (interface, arrays) for interface in INTERFACES})
        columns = {name: ("NumPy", operands(side, "float64", f)) for name, f in LAYOUTS.items()}
        columns |= {name: ("torch", operands(side, name, np.asarray)) for name in TYPES}
        if size != "tiny":
            table(size, [name for name in names if name in WHOLE_TYPES], columns)


if __name__ == "__main__":
    main()
