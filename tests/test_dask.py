"""Dask's arrays, and slices spread over executors."""

import os
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from unittest.mock import patch

import dask
import dask.array as da
import distributed
import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import einfuse as ef
from tests.strategies import contractions
from tests.support import assert_matches
from tests.test_random_functions import fewer

generator = np.random.default_rng(0)


def refuse(*_, **__):
    raise AssertionError("something was computed")


@fewer
@given(contractions(largest=5000), st.data())
def test_random_contractions_in_random_chunks(case, data):
    operands = case.operands()
    lazy = [
        da.from_array(x, [data.draw(st.integers(-(-n // 2), n)) or 1 for n in x.shape])
        for x in operands
    ]
    with dask.config.set(scheduler=refuse):
        result = ef.einsum(case.subscripts, *lazy)
    computed = np.asarray(result.compute(scheduler="sync"))
    assert (computed.dtype, computed.shape) == (result.dtype, result.shape)
    assert computed.dtype == ef.einsum(case.subscripts, *operands).dtype
    assert_matches(computed, case.subscripts, operands)


def test_a_chain_is_taken_a_pair_at_a_time():
    matrices = list(generator.random((5, 12, 12)))
    result = ef.einsum("ab,bc,cd,de,ef->af", *[da.from_array(m, 3) for m in matrices])
    assert len(result.dask) < 4**6
    assert_matches(result.compute(), "ab,bc,cd,de,ef->af", matrices)


def test_half_precision_is_rounded_once():
    ones = da.ones(6000, "float16", chunks=2049)
    assert ef.einsum("i,i", ones, ones).compute() == 6000


def test_a_diagonal_whose_axes_are_chunked_differently():
    values = generator.random((5, 5))
    lazy = da.from_array(values, (2, 3))
    np.testing.assert_array_equal(ef.einsum("ii->i", lazy).compute(), values.diagonal())


@pytest.mark.parametrize(
    ("subscripts", "other", "options"),
    [
        ("ij,->ij", 1e5, {}),
        ("ij,jk->ik", ef.sparse(np.eye(4)), {}),
        ("ij,j->i", np.ones(4, complex), {"dtype": "float32", "casting": "unsafe"}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_pieces_agree_with_the_whole(subscripts, other, options):
    values = np.full((40, 4), 0.25, "float16")
    values[0, 0] = np.nan
    whole = ef.einsum(subscripts, values, other, **options)
    lazy = ef.einsum(subscripts, da.from_array(values, (20, 2)), other, **options)
    np.testing.assert_array_equal(lazy.compute(), whole, strict=True)
    with ThreadPoolExecutor(1) as executor:
        sliced = ef.einsum(subscripts, values, other, executor=executor, **options)
    np.testing.assert_array_equal(sliced, whole, strict=True)


def test_compiling_computes_nothing():
    lazy, scale = da.ones((3000, 3), chunks=1000), [2.0]
    with dask.config.set(scheduler=refuse):
        kernel = ef.compile("ij->j", lazy)
        frozen = ef.compile(lambda x: scale[0] * ef.sum(x), lazy)
    scale[0] = 5.0
    assert kernel(lazy).compute().tolist() == [3000] * 3
    assert frozen(lazy) == 18000


def test_other_operands_go_along(tmp_path):
    values = generator.random((6, 4))
    lazy, out = da.from_array(values, 2), np.empty(6)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        result = ef.einsum(
            "ij,ij,j,->i", lazy, file.create_dataset("x", data=values), [1, 2, 3, 4], 2
        )
        np.testing.assert_allclose(result.compute(), 2 * values**2 @ [1, 2, 3, 4])
    assert ef.einsum("ij->i", lazy, out=out) is out
    np.testing.assert_allclose(out, values.sum(1))
    np.testing.assert_allclose(ef.matmul(lazy.T, values).compute(), values.T @ values)
    np.testing.assert_allclose(ef.exp(lazy), np.exp(values))


def test_mistakes_are_raised_before_any_work():
    lazy = da.ones((4, 5), chunks=2)
    with pytest.raises(ef.ShapeError, match="label 'j' is 5"):
        ef.einsum("ij,jk", lazy, lazy)
    with pytest.raises(ef.ShapeError, match="compute_chunk_sizes"):
        ef.einsum("i->", lazy[lazy > 0])
    with pytest.raises(ef.OperandError, match="Dask and torch"):
        ef.einsum("ij,ij", lazy, torch.ones(4, 5))
    with pytest.raises(ef.ShapeError, match="compute_chunk_sizes"):
        ef.einsum("i->", lazy[lazy > 0], optimize="branch-2")
    with dask.config.set(scheduler=refuse), ThreadPoolExecutor(1) as executor:
        with pytest.raises(ef.OperandError, match="cannot be written"):
            ef.einsum("ij", lazy, out=lazy)
        with pytest.raises(ef.ReadOnlyError):
            ef.einsum("ij", lazy, out=np.broadcast_to(0.0, (4, 5)))
        with pytest.raises(ef.OperandError, match="leave out executor"):
            ef.einsum("ij", lazy, executor=executor)


class Counting(ThreadPoolExecutor):
    submitted = 0

    def submit(self, *arguments):
        self.submitted += 1
        return super().submit(*arguments)


@fewer
@given(contractions(largest=20_000))
def test_random_contractions_in_slices(case):
    operands = case.operands()
    with ThreadPoolExecutor(2) as executor:
        result = ef.einsum(case.subscripts, *operands, executor=executor)
    assert result.dtype == ef.einsum(case.subscripts, *operands).dtype
    assert_matches(result, case.subscripts, operands)


def test_slices_keep_the_kind_of_result_and_the_options():
    a = torch.rand(30, 30, dtype=torch.float64)
    with Counting(2) as executor:
        result = ef.einsum("ij,jk,kl->il", a, a, a, executor=executor, order="F", memory_limit=4000)
        assert executor.submitted >= 8
        assert result.T.is_contiguous()
        torch.testing.assert_close(result, a @ a @ a)
        assert ef.einsum("ij,jk,kl->il", a, a, a, executor=executor, out=a) is a
        torch.testing.assert_close(a, result)
        with pytest.raises(ef.GradientError, match="detach"):
            ef.einsum("ij->", a.requires_grad_(), executor=executor)
        with pytest.raises(ef.ArgumentError, match="1000 does not fit"):
            ef.einsum("i,", np.ones(3, "int8"), 1000, executor=executor)
    for mistake in (4, Counting):
        with pytest.raises(TypeError, match="submit"):
            ef.einsum("i->", [1], executor=mistake)


def test_slices_on_other_processes():
    operands = list(generator.random((4, 10, 10, 10)))
    with ProcessPoolExecutor(2, get_context("spawn")) as executor:
        result = ef.einsum("abc,cde,eaf,fbd->", *operands, executor=executor)
    assert_matches(result, "abc,cde,eaf,fbd->", operands)


def test_a_cluster_that_loses_a_worker(tmp_path):
    """2.3 GB of matrices pass through two workers, each of which is limited to 600 MB."""
    rows, chunks, pattern = 250_000, 128, generator.random((5, 3, 3))

    def block(block_id):
        if block_id[0] == chunks // 2 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return np.tile(pattern * (block_id[0] + 1), (rows // 5, 1, 1))

    matrices = da.map_blocks(block, chunks=((rows,) * chunks, 3, 3), meta=np.empty((0, 0, 0)))
    settings = {"threads_per_worker": 1, "memory_limit": "600MB", "dashboard_address": None}
    with (
        # Dask sets its workers' thread counts in this process's environment.
        patch.dict(os.environ),
        distributed.LocalCluster(2, local_directory=tmp_path, **settings) as cluster,
        distributed.Client(cluster) as client,
    ):
        result = ef.einsum("nij,nkj->ik", matrices, matrices).compute()
        weight = rows // 5 * sum(n**2 for n in range(1, chunks + 1))
        np.testing.assert_allclose(result, weight * np.einsum("nij,nkj->ik", pattern, pattern))
        assert (tmp_path / "killed").exists()

        assert client.submit(ef.get_num_threads).result() == 1
        sliced = ef.einsum("nij,njk->nik", pattern, pattern, executor=client.get_executor())
        np.testing.assert_allclose(sliced, pattern @ pattern)
        traces = ef.compile(ef.fuse(lambda x: ef.einsum("nii->n", x) * 2), pattern)
        mapped = da.from_array(pattern, (2, 3, 3)).map_blocks(traces, drop_axis=(1, 2), dtype=float)
        np.testing.assert_allclose(mapped.compute(), 2 * np.einsum("nii->n", pattern))
