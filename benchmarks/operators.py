"""Times whole operators against the same operator in JAX, torch and e3nn."""

import argparse
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import torch
from e3nn import o3

import einfuse as ef
from benchmarks import cases
from einfuse.cli import timing
from examples import equivariant, poisson


def _torch_scatter(values, indices, size):
    rows = values.flatten(0, indices.ndim - 1)
    return rows.new_zeros((size, *rows.shape[1:])).index_add(0, indices.flatten(), rows)


def _jax_scatter(values, indices, size):
    return jnp.zeros((size, *values.shape[indices.ndim :]), values.dtype).at[indices].add(values)


TORCH = SimpleNamespace(
    einsum=torch.einsum, gather=lambda x, at: x[at], scatter_add=_torch_scatter, concat=torch.cat
)
JAX = SimpleNamespace(
    einsum=jnp.einsum, gather=lambda x, at: x[at], scatter_add=_jax_scatter, concat=jnp.concatenate
)


def compare(name, ours, peers, tolerance):
    """Checks every peer's answer against ours, and prints the ratio to the fastest."""

    def flat(result):
        parts = result if isinstance(result, tuple | list) else [result]
        return np.concatenate(
            [np.ravel(p.detach() if isinstance(p, torch.Tensor) else p) for p in parts]
        )

    for interface, call in ours.items():
        result = flat(call())
        for peer, rival in peers.items():
            if not np.abs(flat(rival()) - result).max() <= tolerance * np.abs(result).max():
                raise SystemExit(f"{name}: {peer} disagrees with einfuse through {interface}")
    mine, theirs = timing.race(ours, peers)
    best = min(theirs, key=theirs.get)
    ratios = ", ".join(
        f"{interface} {t * 1e3:.2f} ms ({theirs[best] / t:.2f}x)" for interface, t in mine.items()
    )
    print(f"{name:34}{best + f' {theirs[best] * 1e3:.2f} ms':34}{ratios}", flush=True)


def jitted(function, arrays):
    compiled, values = jax.jit(function), list(map(jnp.asarray, arrays))
    return lambda: jax.block_until_ready(compiled(*values))


def factorised_laplacian(ops, u, dofs, basis, slope, metric):
    """With the one-dimensional products shared by hand, which some peers run faster."""
    local, einsum = ops.gather(u, dofs), ops.einsum
    b, s = (einsum("ck,eijk->eijc", matrix, local) for matrix in (basis, slope))
    bb, sb, bs = (einsum("bj,eijc->eibc", *pair) for pair in ((basis, b), (slope, b), (basis, s)))
    gradient = [einsum("ai,eibc->eabc", *pair) for pair in ((slope, bb), (basis, sb), (basis, bs))]
    flux = [
        metric[:, i] * gradient[0] + metric[:, j] * gradient[1] + metric[:, k] * gradient[2]
        for i, j, k in poisson.SYMMETRIC
    ]
    x, y, z = (
        einsum("ai,eabc->eibc", *pair) for pair in zip((slope, basis, basis), flux, strict=True)
    )
    xy, z = (
        einsum("bj,eibc->eijc", basis, x) + einsum("bj,eibc->eijc", slope, y),
        einsum("bj,eibc->eijc", basis, z),
    )
    return ops.scatter_add(
        einsum("ck,eijc->eijk", basis, xy) + einsum("ck,eijc->eijk", slope, z), dofs, u.shape[0]
    )


def laplacians(scale):
    for order in range(2, 8):
        space = poisson.Space(round(64 * scale ** (1 / 3) / order), order)
        arrays = (
            np.random.default_rng(0).random(len(space.nodes)),
            space.dofs,
            space.basis,
            space.slope,
            space.metric,
        )
        tensors = list(map(torch.from_numpy, arrays))
        fused, peers = ef.fuse(partial(poisson.laplacian, ef)), {}
        for form, function in (("", poisson.laplacian), (", factorised", factorised_laplacian)):
            peers[f"jax{form}"] = jitted(partial(function, JAX), arrays)
            peers[f"torch{form}"] = partial(function, TORCH, *tensors)
        torch.compiler.reset()
        peers["torch.compile"] = partial(
            torch.compile(partial(factorised_laplacian, TORCH)), *tensors
        )
        ours = {"NumPy": partial(fused, *arrays), "torch": partial(fused, *tensors)}
        ours["frozen"] = partial(ef.compile(fused, *arrays), *arrays)
        compare(f"Laplacian, order {order}, {len(space.dofs)} cells", ours, peers, 1e-12)


def convolution(scale):
    generator, edges, nodes, channels = (
        np.random.default_rng(0),
        round(20_000 * scale),
        round(500 * scale),
        32,
    )
    shapes = (nodes, 9 * channels), (edges, 9), (edges, len(equivariant.PATHS) * channels)
    arrays = [
        *(generator.standard_normal(shape, np.float32) for shape in shapes),
        *generator.integers(nodes, size=(2, edges)),
    ]
    dense = [coefficients.astype(np.float32) for coefficients in equivariant.COEFFICIENTS]
    in_torch = partial(equivariant.convolution, TORCH, list(map(torch.from_numpy, dense)))
    in_jax = partial(equivariant.convolution, JAX, dense)
    functions = {
        "e3nn": equivariant.e3nn_convolution(channels),
        "torch": in_torch,
        "torch.compile": torch.compile(in_torch),
    }

    tensors = list(map(torch.from_numpy, arrays))
    ours = {
        "NumPy": partial(equivariant.fused_convolution, *arrays),
        "torch": partial(equivariant.fused_convolution, *tensors),
    }
    peers = {name: partial(function, *tensors) for name, function in functions.items()}
    compare("convolution", ours, peers | {"jax": jitted(in_jax, arrays)}, 1e-5)

    leaves = [tensor.clone().requires_grad_(tensor.is_floating_point()) for tensor in tensors]
    seed = torch.randn_like(ours["torch"]())

    def trained(function):
        result = function(*leaves)
        return result, *torch.autograd.grad(result, leaves[:3], seed)

    def trained_in_jax(seed, *values):
        result, pull_back = jax.vjp(lambda *floats: in_jax(*floats, *values[3:]), *values[:3])
        return result, *pull_back(seed)

    peers = {name: partial(trained, function) for name, function in functions.items()}
    peers["jax"] = jitted(trained_in_jax, [seed.numpy(), *arrays])
    compare(
        "convolution with backward",
        {"torch": partial(trained, equivariant.fused_convolution)},
        peers,
        1e-5,
    )


def clebsch_gordan(scale):
    """Against our own kernels for the same coefficients as a dense array."""
    strided = np.zeros((len(equivariant.PATHS), 9, 9, 9))
    for block, path, values in zip(
        strided, equivariant.PATHS, equivariant.COEFFICIENTS, strict=True
    ):
        block[tuple(slice(degree**2, (degree + 1) ** 2) for degree in path)] = values
    real = {
        "e3nn_uvu": o3.wigner_3j(1, 2, 3).numpy(),
        "e3nn_uvw": o3.wigner_3j(1, 1, 2).numpy(),
        "allegro": strided,
    }
    for name, coefficients in real.items():
        (case,) = cases.load([name])
        case.sizes["z"] = round(case.sizes["z"] * scale)
        first, _, *others = case.operands()
        sparse, dense = (
            partial(ef.einsum, case.subscripts, first, constant, *others)
            for constant in (ef.sparse(coefficients), coefficients.astype(case.dtype))
        )
        compare(case.name, {"sparse": sparse}, {"our dense kernel": dense}, 1e-5)


def inverses(scale):
    matrices = np.random.default_rng(0).standard_normal((round(1e6 * scale), 3, 3)) + 6 * np.eye(3)
    peers = {"np.linalg.inv": partial(np.linalg.inv, matrices)}
    compare(f"{len(matrices):,} 3x3 inverses", {"NumPy": partial(ef.inv, matrices)}, peers, 1e-10)


def main():
    suites = {
        suite.__name__: suite for suite in (laplacians, convolution, clebsch_gordan, inverses)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(suites)} (default: all)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of each batch")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print(f"{'operator':34}{'fastest peer':34}einfuse")
    for name in options.names or suites:
        suites[name](options.scale)


if __name__ == "__main__":
    main()
