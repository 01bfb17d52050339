"""torch's tensors on a GPU. With no GPU, one test runs the rest in a process that pretends to have one."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.utils.checkpoint import checkpoint

import einfuse as ef
from tests.gpu import libraries, pretend_torch
from tests.gpu.libraries import CROSS, PRODUCT, assemble, assembled, factors, mesh, values
from tests.gpu.support import IS_REAL, download, needs_hardware, needs_standin

IS_PRETENDING = bool(os.environ.get("EINFUSE_PRETEND_TORCH"))
BACKENDS = ["aot_eager", pytest.param("inductor", marks=needs_hardware)]


def cuda(*arrays):
    tensors = [torch.from_numpy(array).to("cuda:0") for array in arrays]
    return tensors if len(tensors) > 1 else tensors[0]


def assert_on_gpu(result, expected):
    assert type(result) is torch.Tensor
    assert result.device == torch.device("cuda:0")
    assert_array_equal(result.detach().cpu().numpy(), expected, strict=True)


def side_stream():
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return stream


def write_slowly(target, source):
    torch.cuda._sleep(libraries.DELAY_CYCLES)
    target.copy_(source)


@pytest.mark.skipif(IS_REAL or IS_PRETENDING, reason="they run in this process")
def test_all_on_a_pretended_gpu():
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"EINFUSE_PRETEND_TORCH": "1", "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout


@pytest.fixture(autouse=True)
def _gpu():
    if IS_PRETENDING:
        pretend_torch.install()


class TestOnGpu:
    __test__ = IS_REAL or IS_PRETENDING

    def test_results_are_torchs_own_and_nothing_leaves_the_device(self):
        operands, arguments = cuda(*factors()), cuda(*mesh())
        for _ in ("cold", "warm"):
            with libraries.staying_on_device():
                product, total = ef.einsum(PRODUCT, *operands), assemble(*arguments)
            assert_on_gpu(product, np.einsum(PRODUCT, *factors()))
            assert_on_gpu(total, assembled(*mesh()))

    def test_views_and_empty_tensors(self):
        x = cuda(host := values(8, 6))
        assert_on_gpu(ef.einsum("ij,ik", x[1::2, 1:].T, x.T[:5]), host[1::2, 1:] @ host.T[:5])
        assert_on_gpu(ef.einsum("ij->j", x[:0]), np.zeros(6, np.float32))
        assert_on_gpu(ef.einsum("ij->ji", x[:0]), host[:0].T)
        assert_on_gpu(ef.einsum("ij,i->j", x[:0], torch.ones(1).expand(0)), np.zeros(6, np.float32))
        z = cuda(host := host + 1j * host[::-1])
        assert_on_gpu(ef.einsum("ij,ij->i", z.conj(), z), (host.conj() * host).sum(1))

    def test_a_call_on_the_host_is_not_taken_for_one_on_the_gpu(self):
        on_host = list(map(torch.from_numpy, factors()))
        for _ in ("cold", "warm"):
            assert_on_gpu(ef.einsum(PRODUCT, *cuda(*factors())), ef.einsum(PRODUCT, *on_host))

    @needs_standin
    def test_kernels_go_on_the_current_stream_alone(self, driver):
        operands, table = cuda(*factors()), ef.sparse(values(3, 4))
        for stream in (side_stream(), side_stream()):
            driver.launched_on.clear()
            driver.calls.clear()
            with torch.cuda.stream(stream):
                ef.einsum(PRODUCT, *operands)
                ef.maximum(operands[0], table)
            assert set(driver.launched_on) == {stream.model}
        assert set(driver.calls) == {"cuCtxPushCurrent", "cuLaunchKernel", "cuCtxPopCurrent"}

    @pytest.mark.parametrize("wrap", [lambda x: x, ef.asarray], ids=["tensor", "borrowed"])
    def test_a_slow_producer_on_a_side_stream(self, wrap):
        (left, right), new = cuda(*factors()), cuda(factors(1)[0])
        operand = wrap(left)
        ef.einsum(PRODUCT, operand, right)
        with torch.cuda.stream(side_stream()):
            write_slowly(left, new)
            result = ef.einsum(PRODUCT, operand, right)
            result = result if operand is left else result.torch()
            assert_on_gpu(result, np.einsum(PRODUCT, factors(1)[0], factors()[1]))
        torch.cuda.synchronize()

    def test_an_operand_is_not_reused_while_another_stream_reads_it(self):
        left, right = cuda(*factors())
        ef.einsum(PRODUCT, left, right)
        with torch.cuda.stream(stream := side_stream()):
            torch.cuda._sleep(libraries.DELAY_CYCLES)
            result = ef.einsum(PRODUCT, left, right)
        del left
        others = [torch.full((9, 3, 4), 99.0, device="cuda:0") for _ in range(20)]
        torch.cuda.current_stream().wait_stream(stream)
        assert_on_gpu(result, np.einsum(PRODUCT, *factors()))
        del others

    def test_results_and_scratch_come_from_torchs_allocator(self, monkeypatch):
        arguments, sizes = cuda(*mesh()), []
        assemble(*arguments)
        stream = type(ef.asarray(arguments[0])._view.storage.stream)
        allocate = stream.allocate
        monkeypatch.setattr(stream, "allocate", lambda s, n: sizes.append(n) or allocate(s, n))
        monkeypatch.setattr("einfuse.runtime.cuda.device.Device.allocate", None)
        result = assemble(*arguments)
        assert sizes, "the call needed no scratch"
        held = torch.cuda.memory_allocated()
        del result
        assert torch.cuda.memory_allocated() < held

    @pytest.mark.parametrize("schedule", [None, "cublas"])
    def test_a_warm_call_is_captured_and_replayed(self, schedule):
        square, arguments = cuda(values(64, 64)), cuda(*mesh())
        multiply = ef.compile("ij,jk->ik", square, square, schedule=schedule)

        def calls():
            return assemble(*arguments), multiply(square, square)

        calls()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            total, product = calls()
        for seed in (1, 2):
            arguments[0].copy_(cuda(mesh(seed)[0]))
            square.copy_(cuda(host := values(64, 64, seed=seed)))
            graph.replay()
            assert_on_gpu(total, assembled(*mesh(seed)))
            assert_on_gpu(product, host @ host)

    def test_gradients(self):
        field, matrices, cells = cuda(*mesh())
        leaves = field.requires_grad_(), matrices.requires_grad_()
        with libraries.staying_on_device():
            found = torch.autograd.grad(assemble(*leaves, cells).square().sum(), leaves)
        for gradient, expected in zip(found, libraries.assembled_gradients(*mesh()), strict=True):
            assert_on_gpu(gradient, expected)

    def test_the_gradient_of_a_number_on_the_host_is_on_the_host(self):
        scale = torch.tensor(2.0, requires_grad=True)
        ef.einsum("i,->", cuda(values(7)), scale).backward()
        assert scale.grad.is_cpu
        assert scale.grad.item() == values(7).sum()

    def test_vmap_and_forward_mode(self):
        def product(left, right):
            return ef.einsum("ij,jk,->ik", left, right, 2)

        left, right = cuda(*factors())
        expected = 2 * np.einsum(PRODUCT, *factors())
        assert_on_gpu(torch.vmap(product)(left, right), expected)
        _, tangent = torch.func.jvp(lambda x: product(x, right[0]), (left[1],), (left[0],))
        assert_on_gpu(tangent, expected[0])

    @pytest.mark.parametrize("backend", BACKENDS)
    def test_torch_compile(self, backend):
        cross = ef.sparse(CROSS)

        @ef.fuse
        def turned(vectors, axis):
            padded = ef.zeros((5, 3), "float32")
            padded[:, :2] = vectors
            return ef.einsum("ijk,ni,j,->nk", cross, padded, axis, 0.5)

        torch.compiler.reset()
        compiled = torch.compile(lambda x, y: turned(x + 1, y) * 2, fullgraph=True, backend=backend)
        vectors, axis = cuda(values(5, 2), values(3))
        result = compiled(vectors.requires_grad_(), axis)
        assert_on_gpu(result, np.cross(np.pad(values(5, 2) + 1, [(0, 0), (0, 1)]), values(3)))
        expected = np.cross(values(3), np.ones((5, 3), np.float32))[:, :2]
        assert_on_gpu(torch.autograd.grad(result.sum(), vectors)[0], expected)

    def test_a_compiled_temporary_is_made_beside_the_arguments(self):
        class Layer:
            @ef.fuse
            def ones(self, scale, named):
                return ef.ones(2, "float32"), ef.ones(2, "float32", "cpu")

        def function(x, y, layer=Layer()):  # noqa: B008
            there = checkpoint(lambda y: layer.ones(2, {"y": [y]})[0] * y, y, use_reentrant=False)
            return there, layer.ones(2, {"y": [y]})[1], layer.ones(2, {"x": x})[0]

        torch.compiler.reset()
        compiled = torch.compile(function, fullgraph=True, backend="eager")
        results = compiled(torch.ones(2), cuda(values(2)))
        assert [result.device.type for result in results] == ["cuda", "cpu", "cpu"]
        assert all(result.is_cpu for result in compiled(torch.ones(2), torch.ones(2)))

    def test_autocast(self):
        left, right = cuda(*factors())
        ef.einsum(PRODUCT, left, right)
        with torch.autocast("cpu"):
            assert ef.einsum(PRODUCT, left, right).dtype == torch.float32
        with torch.autocast("cuda", torch.float16):
            result = ef.einsum(PRODUCT, left.requires_grad_(), right)
        assert_on_gpu(result, np.einsum(PRODUCT, *factors()).astype(np.float16))
        result.sum().backward()
        assert_on_gpu(left.grad, np.ones((9, 3, 2), np.float32) @ factors()[1].mT)

    def test_out(self):
        x, wide = cuda(host := values(6, 6), np.zeros((6, 12), np.float32))
        out = wide[:, ::2]
        for _ in ("cold", "warm"):
            versions = x._version, out._version
            assert ef.einsum("ij,jk", x, x, out=out) is out
            assert x._version == versions[0]
            assert out._version > versions[1]
        assert_on_gpu(wide, np.stack([host @ host, 0 * host], 2).reshape(6, 12))
        with libraries.staying_on_device():
            ef.einsum("ij,jk", x, x, out=x)
        assert_on_gpu(x, host @ host)

    @pytest.mark.parametrize("requires_grad", [False, True])
    def test_numbers_and_sparse_constants(self, requires_grad):
        x = cuda(host := values(7, 3)).requires_grad_(requires_grad)
        for number in (2, 0.5, -1.5, np.float32(4), torch.tensor(3.0), torch.tensor(-2.0)):
            assert_on_gpu(ef.einsum("ni,->n", x, number), host.sum(1) * float(number))
        result = ef.einsum("ijk,ni,j->nk", ef.sparse(CROSS), x, x[0])
        assert_on_gpu(result, np.cross(host, host[0]))
        assert_on_gpu(ef.maximum(x, ef.sparse([0, 2, 0])), np.maximum(host, np.float32([0, 2, 0])))

    @pytest.mark.parametrize("requires_grad", [False, True])
    def test_operands_on_the_host_and_the_gpu_are_refused(self, requires_grad):
        x = cuda(values(3)).requires_grad_(requires_grad)
        for other in (torch.ones(3), np.ones(3, np.float32)):
            with pytest.raises(ef.DeviceError, match="0 is on cuda:0 but operand 1 is on cpu"):
                ef.einsum("i,i", x, other)
        with pytest.raises(ef.DeviceError, match="out is on cpu"):
            ef.einsum("i->i", x.detach(), out=torch.empty(3))
        assert_on_gpu(ef.einsum("i,i", x, x), values(3) @ values(3))

    def test_dlpack_from_torch_follows_its_stream(self):
        x, new = cuda(values(6), values(6, seed=1))
        borrowed = ef.from_dlpack(x)
        assert (borrowed.device, borrowed._view.address) == ("cuda:0", x.data_ptr())
        with torch.cuda.stream(side_stream()):
            write_slowly(x, new)
            borrowed = ef.from_dlpack(x)
        assert_array_equal(download(borrowed), values(6, seed=1))

    def test_dlpack_to_torch_makes_its_stream_wait(self):
        ours, stream = ef.asarray(values(6), device="cuda"), side_stream()
        ours * 2
        # Our own tensors work on the legacy stream, which is torch's default.
        torch.cuda._sleep(libraries.DELAY_CYCLES)
        tripled = ours * 3
        with torch.cuda.stream(stream):
            theirs = torch.from_dlpack(tripled)
            assert theirs.data_ptr() == tripled._view.address == tripled.torch().data_ptr()
            assert_on_gpu(theirs, 3 * values(6))
        torch.cuda.synchronize()

    def test_a_capsule_is_the_first_need_of_a_fresh_process(self):
        setup = "" if IS_REAL else "from tests.gpu import pretend_torch; pretend_torch.install()\n"
        setup += "import torch; capsule = torch.to_dlpack(torch.arange(6.0).cuda())"
        assert libraries.capsule_in_fresh_process(setup) == 55

    @needs_hardware
    def test_another_gpu_than_the_current_one(self):
        if torch.cuda.device_count() < 2:
            pytest.skip("needs two GPUs")
        result = ef.einsum(PRODUCT, *[x.to("cuda:1") for x in cuda(*factors())])
        assert (result.device.index, torch.cuda.current_device()) == (1, 0)
        assert_array_equal(result.cpu().numpy(), np.einsum(PRODUCT, *factors()))
