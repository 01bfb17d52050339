"""What the tests of torch, CuPy and JAX on a GPU have in common."""

from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np

import einfuse as ef
from tests.gpu.support import driver
from tests.support import run_python

PRODUCT = "nij,njk->nik"
ROWS = 11
CROSS = np.cross(np.eye(3)[:, None], np.eye(3))
"""The coefficients of the cross product."""
DELAY_CYCLES = 200_000_000
"""About a tenth of a second, in which a kernel that failed to wait would have run."""


def values(*shape, seed=0):
    """Small whole numbers, so that sums are exact in any order, and even in TF32."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(np.float32)


def factors(seed=0):
    return values(9, 3, 4, seed=seed), values(9, 4, 2, seed=seed)


def mesh(seed=0):
    """The arguments of `assemble`."""
    cells = np.random.default_rng(0).integers(0, ROWS, (20, 3)).astype(np.int32)
    return values(ROWS, seed=seed), values(20, 3, 3), cells


@ef.fuse
def assemble(field, matrices, cells):
    """Its scatter needs scratch, and several kernels."""
    local = ef.einsum("eij,ej->ei", matrices, ef.gather(field, cells))
    return ef.scatter_add(2.0 * local, cells, field.shape[0])


def assembled(field, matrices, cells):
    total = np.zeros_like(field)
    np.add.at(total, cells, 2 * np.einsum("eij,ej->ei", matrices, field[cells]))
    return total


def assembled_gradients(field, matrices, cells):
    """Of the sum of the result's squares, for the field and the matrices."""
    seed = 2 * assembled(field, matrices, cells)
    return assembled(seed, matrices.mT, cells), 2 * seed[cells][:, :, None] * field[cells][:, None]


@contextmanager
def staying_on_device():
    """einfuse must neither copy to or from the host, nor wait for the whole device."""
    with patch("einfuse.memory.gpu.transfer", side_effect=AssertionError("a copy")):
        before = len(driver().calls) if driver() else 0
        yield
    if driver():
        assert not {"cuCtxSynchronize", "cuStreamSynchronize"} & set(driver().calls[before:])


def capsule_in_fresh_process(setup):
    """`setup` makes `capsule`, of 0 to 5. Gives the sum of their squares, by einfuse's first call."""
    code = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
{setup}
assert not ef.cuda.is_initialized()
x = ef.from_dlpack(capsule)
result = ef.einsum("i,i", x, x)
assert result.device == "cuda:0"
print(result.item())
"""
    return float(run_python(code).splitlines()[-1])
