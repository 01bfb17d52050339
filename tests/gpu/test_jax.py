"""JAX's arrays on a GPU. With none, XLA's CPU backend calls our CUDA handler through a callback."""

import os
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einfuse as ef
from einfuse.frameworks.jax import framework as adapter
from tests.gpu import libraries, pretend_xla
from tests.gpu.libraries import CROSS, PRODUCT, assemble, assembled, factors, mesh, values
from tests.gpu.support import IS_REAL, download, needs_hardware, needs_standin

# Or else JAX takes most of the GPU from the other libraries.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
eager_and_jitted = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


@pytest.fixture
def stream():
    with nullcontext() if IS_REAL else pretend_xla.pretending() as stream, jax.enable_x64(False):
        yield stream


on_gpu = pytest.mark.usefixtures("stream")


def gpu():
    return jax.devices("gpu" if IS_REAL else "cpu")[0]


def cuda(*arrays):
    uploaded = [jax.device_put(array, gpu()) for array in arrays]
    return uploaded if len(uploaded) > 1 else uploaded[0]


def assert_on_gpu(result, expected):
    assert isinstance(result, jax.Array)
    assert result.devices() == {gpu()}
    assert_array_equal(np.asarray(result), expected, strict=True)


def product(left, right):
    return ef.einsum(PRODUCT, left, right)


def energy(field, matrices, cells):
    return jnp.square(assemble(field, matrices, cells)).sum()


@on_gpu
@eager_and_jitted
def test_results_are_jaxs_own_and_nothing_leaves_the_device(wrap):
    operands, arguments = cuda(*factors()), cuda(*mesh())
    with libraries.staying_on_device(), jax.transfer_guard_device_to_host("disallow"):
        results = jax.block_until_ready([wrap(product)(*operands), wrap(assemble)(*arguments)])
    assert_on_gpu(results[0], product(*factors()))
    assert_on_gpu(results[1], assembled(*mesh()))


@needs_standin
def test_kernels_go_on_xlas_stream(stream, driver):
    assert_on_gpu(product(*cuda(*factors())), product(*factors()))
    assert set(driver.launched_on) == {stream.model}


def test_the_lowering_for_cuda_is_one_call_with_no_python():
    text = jax.jit(assemble).trace(*mesh()).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @einfuse_run") == 1
    assert "callback" not in text


@on_gpu
@eager_and_jitted
def test_gradients(wrap):
    found = wrap(jax.grad(energy, (0, 1)))(*cuda(*mesh()))
    for gradient, expected in zip(found, libraries.assembled_gradients(*mesh()), strict=True):
        assert_on_gpu(gradient, expected)


@on_gpu
@eager_and_jitted
def test_vmap(wrap):
    mapped = wrap(jax.vmap(lambda left, right: ef.einsum("ij,jk", left, right)))
    assert_on_gpu(mapped(*cuda(*factors())), product(*factors()))


@on_gpu
def test_a_large_product_and_an_empty_one():
    x = cuda(host := values(side := 1024 if IS_REAL else 32, side))
    multiply = ef.compile("ij,jk->ik", x, x, schedule="cublas")
    assert_on_gpu(multiply(x, x), host @ host)
    assert_on_gpu(ef.einsum("ij->j", cuda(host[:0])), np.zeros(side, np.float32))


@on_gpu
@eager_and_jitted
def test_numbers_and_sparse_constants(wrap):
    x, cross, floor = cuda(host := values(7, 3)), ef.sparse(CROSS), ef.sparse([0, 2, 0])
    for number in (2, 0.5, -1.5):
        assert_on_gpu(wrap(lambda x: ef.einsum("ni,->n", x, number))(x), host.sum(1) * number)
    result = wrap(lambda x: ef.einsum("ijk,ni,j->nk", cross, x, x[0]))(x)
    assert_on_gpu(result, np.cross(host, host[0]))
    assert_on_gpu(wrap(lambda x: ef.maximum(x, floor))(x), np.maximum(host, np.float32([0, 2, 0])))


@on_gpu
def test_what_is_refused():
    x = cuda(values(3))
    with pytest.raises(ef.DeviceError, match="0 is on cuda:0 but operand 1 is on cpu"):
        ef.einsum("i,i", x, values(3))
    with pytest.raises(ef.DTypeError, match="wrap"):
        ef.gather(x, np.array(2**32 + 1))
    with pytest.raises(ef.OperandError, match="cannot be written"):
        ef.einsum("i->i", 1.0 * values(3), out=x)
    (gone := x + 1).delete()
    with pytest.raises(ef.OperandError, match="operand 1 has been deleted"):
        ef.einsum("i,i", x, gone)
    assert_on_gpu(ef.einsum("i,i", x, x), values(3) @ values(3))


@on_gpu
def test_a_bad_index_fails_the_next_call_and_no_other():
    x, good, bad = cuda(values(3), np.int32([2, 0]), np.int32([2, 3]))
    ef.gather(x, bad).block_until_ready()
    with pytest.raises(Exception, match="out of range in an earlier call"):
        ef.gather(x, good).block_until_ready()
    assert_on_gpu(ef.gather(x, good), values(3)[[2, 0]])


def test_a_gradient_on_the_host_when_the_default_device_is_a_gpu(monkeypatch):
    if not IS_REAL:
        # What JAX makes for itself goes to the default device, uncommitted.
        monkeypatch.setattr(adapter, "_place", lambda x: "cpu" if x.committed else "cuda:0")
    x = jax.device_put(values(3), cpu := jax.devices("cpu")[0])
    gradient = jax.grad(lambda x: ef.einsum("i,i,i->", x, x, values(3)))(x)
    assert gradient.devices() == {cpu}
    assert_array_equal(gradient, 2 * values(3) ** 2)
    # JAX would move this one too, but a plain call must not leave the GPU unasked.
    with pytest.raises(ef.DeviceError, match="0 is on cpu but operand 1 is on cuda:0"):
        ef.einsum("i,i", x, jnp.ones(3))


@needs_hardware
def test_arrays_that_are_committed_to_the_host():
    x, cpu = cuda(values(3)), jax.devices("cpu")[0]
    assert_on_gpu(ef.einsum("i,", x, jax.device_put(np.float32(2), cpu)), 2 * values(3))
    with pytest.raises(ef.DeviceError, match="0 is on cuda:0 but operand 1 is on cpu"):
        ef.einsum("i,i", x, jax.device_put(values(3), cpu))


@jax.jit
def slowly(x):
    """The same values, after some tens of milliseconds."""
    matrix = jnp.full((4096, 4096), x.ravel()[0])
    matrix = jax.lax.fori_loop(0, 100, lambda _, m: jnp.tanh(m @ m), matrix)
    return jnp.where(matrix.max() < 2, x, 99)


@needs_hardware
@pytest.mark.parametrize("wrap", [lambda x: x, ef.from_dlpack], ids=["array", "borrowed"])
def test_a_slow_producer(wrap):
    for seed in range(3):
        left, right = cuda(*factors(seed))
        result = product(wrap(slowly(left)), right)
        assert_array_equal(download(ef.asarray(result)), product(*factors(seed)))


@needs_hardware
def test_dlpack_both_ways():
    borrowed = ef.from_dlpack(x := cuda(values(6)))
    assert (borrowed.device, borrowed._view.address) == ("cuda:0", x.unsafe_buffer_pointer())
    tripled = borrowed * 3
    theirs = jax.dlpack.from_dlpack(tripled)
    assert theirs.unsafe_buffer_pointer() == tripled._view.address
    assert_on_gpu(theirs, 3 * values(6))


@on_gpu
def test_an_exporter_that_is_not_aligned_for_xla(monkeypatch):
    def from_dlpack(tensor):
        assert tensor._view.address % 16 == 0
        return cuda(download(tensor))

    if not IS_REAL:
        monkeypatch.setattr(jax.dlpack, "from_dlpack", from_dlpack)
    capsule = ef.asarray(values(9), device="cuda")[1:].__dlpack__()
    assert_on_gpu(ef.einsum("i,i", cuda(values(8)), capsule), values(8) @ values(9)[1:])


@needs_hardware
def test_out():
    x, ours = cuda(values(6)), ef.asarray(values(7), device="cuda")
    ef.einsum("i,i->i", x, x, out=ours[1:])
    assert_array_equal(download(ours[1:]), values(6) ** 2)
