"""What a GPU does in its own way: cuBLAS, scatters, bad indices, inverses and sparse constants."""

from functools import partial

import numpy as np
import pytest

import einfuse as ef
from tests.gpu.support import download, in_every_order, needs_standin, small_gpu, upload
from tests.support import assert_matches

generator = np.random.default_rng(0)


@needs_standin
@pytest.mark.parametrize("is_allowed", [False, True])
def test_large_products_go_to_cublas_with_tf32_only_if_asked(driver, is_allowed):
    operands = list(generator.random((2, 600, 600), np.float32))
    ef.cuda.set_tf32(is_allowed)
    try:
        result = download(ef.einsum("ij,kj->ik", *map(upload, operands)))
    finally:
        ef.cuda.set_tf32(False)
    assert [product.is_tf32 for product in driver.products] == [is_allowed]
    assert_matches(result, "ij,kj->ik", operands)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "int16", "bool"])
def test_scatters_give_the_same_bits_in_any_order(dtype):
    values = generator.standard_normal((900, 3)) * 10.0 ** generator.integers(-3, 3, (900, 1))
    values, indices = values.astype(dtype), generator.integers(0, 7, 900)
    expected = np.zeros((9, 3), dtype)
    np.add.at(expected, indices, values)
    result = in_every_order(partial(ef.scatter_add, upload(values), upload(indices), size=9))
    np.testing.assert_allclose(result, expected, rtol=1e-12 if dtype == "float64" else 1e-3)


def test_a_scatter_keeps_each_sum_to_its_own_scale():
    values = np.array([1e300, 1e-300, 2e-300, np.inf, 1, np.nan, np.inf, -np.inf])
    result = ef.scatter_add(upload(values), upload(np.array([0, 1, 1, 2, 2, 3, 4, 4])), size=6)
    np.testing.assert_allclose(download(result), [1e300, 3e-300, np.inf, np.nan, np.nan, 0], 1e-15)


@pytest.mark.parametrize("index", [-1, 5, 1 << 40])
@pytest.mark.parametrize("operation", [ef.gather, partial(ef.scatter_add, size=5)])
def test_a_bad_index_is_masked_and_raised_at_the_next_wait(operation, index):
    values = upload(np.ones(5))
    operation(values, upload(np.array([0, 1, index, 2, 3])))
    with pytest.raises(IndexError, match=f"index {index} was out of range for an axis of size 5"):
        ef.cuda.synchronize()
    assert operation(values, upload(np.arange(5))).tolist() == [1] * 5


@pytest.mark.parametrize("size", [1, 3, 6])
def test_inverses(size):
    matrices = generator.standard_normal((70, size, size))
    inverse, determinant = in_every_order(partial(ef.inv_det, upload(matrices)))
    np.testing.assert_allclose(inverse, np.linalg.inv(matrices), 1e-8, 1e-10)
    np.testing.assert_allclose(determinant, np.linalg.det(matrices), 1e-9)


def test_numbers_and_sparse_constants_go_along():
    coefficients = generator.standard_normal((3, 4, 5)) * (generator.random((3, 4, 5)) < 0.2)
    x, y = generator.random((50, 3)), generator.random((50, 4))
    for subscripts in ("ijk,ni,nj,->nk", "ijk,ni,nj,->ijk"):
        result = ef.einsum(subscripts, ef.sparse(coefficients), upload(x), upload(y), 0.5)
        assert_matches(download(result), subscripts, [coefficients, x, y, 0.5])


def test_out_may_overlap_an_operand():
    values = generator.random((40, 40))
    tensor = upload(values)
    ef.einsum("ij,jk->ki", tensor, tensor, out=tensor)
    np.testing.assert_allclose(download(tensor), (values @ values).T)


@needs_standin
def test_the_memory_limit_holds(driver, monkeypatch):
    operands = list(generator.random((4, 14, 14, 14)))
    arrays, subscripts = list(map(upload, operands)), "abc,cde,eaf,fbd->"
    monkeypatch.setattr(driver, "capacity", driver.live_bytes() + 60_000)
    with small_gpu():
        result = ef.einsum(subscripts, *arrays, memory_limit=50_000)
    assert_matches(download(result), subscripts, operands)
