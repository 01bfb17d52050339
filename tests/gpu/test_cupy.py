"""CuPy's arrays: real ones on a GPU, and otherwise pretended ones over the stand-in."""

import sys
import weakref
from importlib import import_module
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einfuse as ef
from tests.gpu import libraries, pretend_cupy
from tests.gpu.libraries import CROSS, PRODUCT, assemble, assembled, factors, mesh, values
from tests.gpu.support import IS_REAL, download, needs_standin
from tests.support import numpy_type

cupy = import_module("cupy") if IS_REAL else pretend_cupy
SPIN = """
extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}
"""


@pytest.fixture(autouse=True)
def _imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", cupy)


def cuda(*arrays):
    """Ready for any stream."""
    uploaded = list(map(cupy.asarray, arrays))
    ef.cuda.synchronize("cuda:0")
    return uploaded if len(uploaded) > 1 else uploaded[0]


def assert_on_gpu(result, expected):
    assert type(result) is cupy.ndarray
    assert result.device.id == 0
    assert_array_equal(result.get(), expected, strict=True)


def side_stream():
    return cupy.cuda.Stream(non_blocking=True)


def delay():
    cupy.RawKernel(SPIN, "spin")((1,), (1,), (np.int64(libraries.DELAY_CYCLES),))


def write_slowly(target, source):
    delay()
    target[...] = source


def test_results_are_cupys_own_and_nothing_leaves_the_device():
    operands, arguments = cuda(*factors()), cuda(*mesh())
    for _ in ("cold", "warm"):
        with libraries.staying_on_device():
            product, total = ef.einsum(PRODUCT, *operands), assemble(*arguments)
        assert_on_gpu(product, np.einsum(PRODUCT, *factors()))
        assert_on_gpu(total, assembled(*mesh()))


def test_views_and_results_of_any_shape():
    x = cuda(host := values(8, 6))
    assert_on_gpu(ef.einsum("ij,ik", x[::-2, 1:], x[:4]), host[::-2, 1:].T @ host[:4])
    assert_on_gpu(ef.einsum("ij->", x), host.sum())
    assert_on_gpu(ef.einsum("ij->j", x[:0]), np.zeros(6, np.float32))
    assert_on_gpu(ef.einsum("ij->ji", x[:0]), host[:0].T)
    turned = ef.einsum("ij->ij", x, order="F")
    assert turned.strides == (4, 32)
    assert_on_gpu(turned, host)


def test_bfloat16():
    x = cuda(values(4, 5).astype(bfloat16 := numpy_type("bfloat16")))
    result = ef.einsum("ij->i", x)
    assert result.dtype == bfloat16
    assert_array_equal(result.get().astype(np.float32), values(4, 5).sum(1))


@needs_standin
def test_kernels_go_on_the_current_stream(driver):
    operands = cuda(*factors())
    for stream in (side_stream(), side_stream()):
        driver.launched_on.clear()
        with stream:
            ef.einsum(PRODUCT, *operands)
        assert set(driver.launched_on) == {stream.model}
    ef.cuda.synchronize()


@pytest.mark.parametrize("wrap", [lambda x: x, ef.asarray], ids=["array", "borrowed"])
def test_a_slow_producer_on_a_side_stream(wrap):
    left, right, new = cuda(*factors(), factors(1)[0])
    operand = wrap(left)
    ef.einsum(PRODUCT, operand, right)
    ef.cuda.synchronize()
    with side_stream():
        write_slowly(left, new)
        result = download(ef.asarray(ef.einsum(PRODUCT, operand, right)))
    assert_array_equal(result, np.einsum(PRODUCT, factors(1)[0], factors()[1]))


def test_an_operand_is_not_reused_while_another_stream_reads_it():
    left, right = cuda(*factors())
    ef.einsum(PRODUCT, left, right)
    ef.cuda.synchronize()
    with side_stream() as stream:
        delay()
        result = ef.einsum(PRODUCT, left, right)
    del left
    others = [cupy.asarray(factors(1)[0]) for _ in range(20)]
    with stream:
        assert_on_gpu(result, np.einsum(PRODUCT, *factors()))
    del others


def test_a_stream_lasts_until_what_was_borrowed_on_it_is_let_go():
    x = cuda(values(5))
    with side_stream() as stream:
        borrowed, alive = ef.asarray(x), weakref.ref(stream)
        assert download(borrowed * 2).tolist() == (2 * values(5)).tolist()
    del stream
    assert alive() is not None
    # This records an event on the stream, which would crash if CuPy had destroyed it.
    del borrowed
    ef.cuda.synchronize()
    assert alive() is None


def test_results_and_scratch_come_from_cupys_allocator(monkeypatch):
    arguments, pool = cuda(*mesh()), cupy.get_default_memory_pool()
    # The first call also tries CuPy's own operations on tiny arrays.
    assemble(*arguments)
    monkeypatch.setattr(cupy.cuda, "alloc", alloc := Mock(wraps=cupy.cuda.alloc))
    monkeypatch.setattr("einfuse.runtime.cuda.device.Device.allocate", None)
    result = assemble(*arguments)
    assert alloc.call_count == 2
    ef.cuda.synchronize()
    held = pool.used_bytes()
    del result
    assert pool.used_bytes() < held


def test_an_allocation_that_fails_is_tried_again(monkeypatch):
    x = cuda(values(5))
    outcomes = [MemoryError(), cupy.cuda.alloc(20)]
    monkeypatch.setattr(cupy.cuda, "alloc", Mock(side_effect=outcomes))
    assert_on_gpu(ef.einsum("i,i->i", x, x), values(5) ** 2)


def test_a_warm_call_is_captured_and_replayed():
    *arguments, new = cuda(*mesh(), mesh(1)[0])
    with side_stream() as stream:
        assemble(*arguments)
        ef.cuda.synchronize()
        stream.begin_capture()
        try:
            total = assemble(*arguments)
        finally:
            graph = stream.end_capture()
        # Nothing may be allocated from here on, since the graph's scratch is back in CuPy's pool.
        arguments[0][...] = new
        graph.launch()
        assert_on_gpu(total, assembled(*mesh(1)))


def test_out():
    x, wide = cuda(host := values(6, 6), np.zeros((6, 12), np.float32))
    out = wide[:, ::2]
    assert ef.einsum("ij,jk", x, x, out=out) is out
    assert_on_gpu(wide, np.stack([host @ host, 0 * host], 2).reshape(6, 12))
    with libraries.staying_on_device():
        ef.einsum("ij,jk", x, x, out=x)
    assert_on_gpu(x, host @ host)


def test_numbers_and_sparse_constants():
    x = cuda(host := values(7, 3))
    for number in (2, 0.5, -1.5, np.float32(4)):
        assert_on_gpu(ef.einsum("ni,->n", x, number), host.sum(1) * number)
    assert_on_gpu(ef.einsum("ijk,ni,j->nk", ef.sparse(CROSS), x, x[0]), np.cross(host, host[0]))
    assert_on_gpu(ef.maximum(x, ef.sparse([0, 2, 0])), np.maximum(host, np.float32([0, 2, 0])))


def test_operands_on_the_host_and_the_gpu_are_refused():
    x = cuda(values(3))
    with pytest.raises(ef.DeviceError, match="0 is on cuda:0 but operand 1 is on cpu"):
        ef.einsum("i,i", x, values(3))
    with pytest.raises(ef.DeviceError, match="out is on cpu"):
        ef.einsum("i->i", x, out=values(3))
    assert_on_gpu(ef.einsum("i,i", x, x), values(3) @ values(3))


def test_dlpack_from_cupy_follows_its_stream():
    x, new = cuda(values(6), values(6, seed=1))
    with side_stream():
        write_slowly(x, new)
        borrowed = ef.from_dlpack(x)
    assert (borrowed.device, borrowed._view.address) == ("cuda:0", x.data.ptr)
    assert_array_equal(download(borrowed), values(6, seed=1))


def test_dlpack_to_cupy_makes_its_stream_wait():
    ours = ef.asarray(values(6), device="cuda")
    ours * 2
    # Our own tensors work on the legacy stream, which is CuPy's default.
    delay()
    tripled = ours * 3
    with side_stream():
        theirs = cupy.from_dlpack(tripled)
        assert theirs.data.ptr == tripled._view.address
        assert_on_gpu(theirs, 3 * values(6))


def test_a_capsule_is_the_first_need_of_a_fresh_process():
    setup = "import cupy" if IS_REAL else "from tests.gpu import pretend_cupy as cupy"
    setup += "\ncapsule = cupy.asarray(np.arange(6.0)).__dlpack__()"
    assert libraries.capsule_in_fresh_process(setup) == 55
