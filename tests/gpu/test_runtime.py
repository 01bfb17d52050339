"""Devices, streams and lifetimes. The stand-in objects to any race, wrong context or use after free."""

import gc
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import einfuse as ef
from einfuse.runtime.cuda.device import get_device
from tests.gpu.machine import Violation
from tests.gpu.support import IS_REAL, download, needs_standin, upload
from tests.producers import DeviceArray, Producer
from tests.support import run_python

VALUES = np.arange(24.0).reshape(4, 6)
START = "" if IS_REAL else "from tests.gpu import standin; driver = standin.install()\n"


def foreign(driver, device=0):
    """Another library's array of VALUES, which is still being written on a stream of its own."""
    handle = driver.new_stream(device)
    stream = driver.stream(handle, device)
    address = driver.allocate(VALUES.nbytes, device, stream=stream)
    driver.copy(stream, address, VALUES.ctypes.data, VALUES.nbytes, [address])
    array = DeviceArray(typestr="<f8", data=(address, False), stream=handle)
    return SimpleNamespace(array=array, address=address, handle=handle, stream=stream)


def read(driver, stream, address, shape):
    """What another library sees, if it may look now."""
    seen = np.empty(shape)
    driver.copy(stream, seen.ctypes.data, address, seen.nbytes, [address])
    return seen


# Moving and making


def test_any_view_goes_there_and_back():
    there = ef.asarray(VALUES[::-1, 1::2], device="cuda")
    assert there.device == "cuda:0"
    assert there.mT[1:].to("cpu").tolist() == VALUES[::-1, 1::2].T[1:].tolist()
    assert np.from_dlpack(there, device="cpu").tolist() == VALUES[::-1, 1::2].tolist()
    assert there[0, 0].item() == 19
    with pytest.raises(BufferError, match="copy=False"):
        np.from_dlpack(there, device="cpu", copy=False)


def test_constructors_and_writes():
    tensor = ef.zeros((4, 6), "float32", device="cuda:0")
    tensor[1:3] = VALUES[0]
    tensor[0].fill_(7)
    tensor[3] += ef.ones(6, device="cuda")
    assert tensor.tolist() == [[7] * 6, list(range(6)), list(range(6)), [1] * 6]
    assert ef.empty((0, 3), device="cuda").sum().item() == 0


def test_gradients_cross_devices():
    x = ef.variable(VALUES)
    (x.to("cuda") * x.to("cuda")).sum().backward()
    assert (x.grad.device, x.grad.tolist()) == ("cpu", (2 * VALUES).tolist())


def test_pinned_and_managed_memory():
    pinned, managed = ef.cuda.empty_pinned((4, 6)), ef.cuda.empty_managed((4, 6))
    assert (pinned.device, managed.device) == ("cpu", "cuda:0")
    pinned.numpy()[...] = VALUES
    pinned.copy_(2 * managed.copy_(pinned))
    assert pinned.tolist() == (2 * VALUES).tolist()


@needs_standin
def test_each_device_has_its_own_context(driver):
    second = upload(VALUES).to("cuda:1")
    result = ef.einsum("ij,kj->ik", second, second)
    assert (result.device, driver.launched_on[-1].device) == ("cuda:1", 1)
    assert result.to("cuda:0").tolist() == (VALUES @ VALUES.T).tolist()
    assert set(driver.retained.values()) == {1}


@needs_standin
def test_the_callers_device_stays_current(driver):
    second = upload(VALUES, "cuda:1")
    with get_device(0).current():
        assert ef.einsum("ij->", second).item() == VALUES.sum()
        assert driver.contexts == [get_device(0).context]


# Streams


@needs_standin
def test_work_goes_on_the_lenders_stream_and_nothing_waits(driver):
    lent = foreign(driver)
    result = ef.einsum("ij,ij->i", lent.array, lent.array)
    assert driver.launched_on == [lent.stream]
    assert not [name for name in driver.calls if "Synchronize" in name]
    assert result.tolist() == (VALUES**2).sum(1).tolist()


@needs_standin
def test_operands_on_different_streams(driver):
    one, other = foreign(driver), foreign(driver)
    ef.einsum("ij,ij->ij", one.array, upload(VALUES), out=other.array)
    assert read(driver, other.stream, other.address, (4, 6)).tolist() == (VALUES**2).tolist()
    # Its lender may overwrite an operand at once.
    driver.copy(one.stream, one.address, VALUES.ctypes.data + 8, 8, [one.address])


@needs_standin
@pytest.mark.parametrize("is_named", [True, False])
def test_a_consumers_stream_waits_unless_it_declines(driver, is_named):
    result, handle = upload(VALUES) * 2, driver.new_stream()
    result.__dlpack__(stream=handle if is_named else -1)
    looking = driver, driver.stream(handle, 0), result.data_ptr(), (4, 6)
    if is_named:
        assert read(*looking).tolist() == (2 * VALUES).tolist()
    else:
        with pytest.raises(Violation, match="stream wait is missing"):
            read(*looking)


@needs_standin
def test_the_interface_names_a_stream_that_has_the_work(driver):
    interface = (ef.asarray(foreign(driver).array) + 1).__cuda_array_interface__
    seen = read(driver, driver.stream(interface["stream"], 0), interface["data"][0], (4, 6))
    assert seen.tolist() == (VALUES + 1).tolist()


@needs_standin
def test_borrowed_memory_is_kept_until_its_work_is_done(driver):
    lent = foreign(driver)
    alive = weakref.ref(lent.array)
    driver.is_running.clear()
    ef.einsum("ij->", lent.__dict__.pop("array"))
    gc.collect()
    assert alive() is not None
    driver.is_running.set()
    ef.cuda.synchronize()
    assert alive() is None


@needs_standin
def test_memory_is_released_though_its_stream_has_gone(driver):
    lent = foreign(driver)
    tensor, alive = ef.asarray(lent.array), weakref.ref(lent.array)
    tensor.sum()
    del driver.objects[lent.handle], lent.array, tensor
    ef.cuda.synchronize()
    assert alive() is None
    assert driver.violations.pop() == "cuStreamIsCapturing: no such stream"


@needs_standin
def test_a_deleter_may_free_at_once(driver):
    address, freed = driver.allocate(VALUES.nbytes, 0), threading.Event()
    tensor = ef.from_pointer(
        address, (4, 6), float, device="cuda", deleter=lambda at: (driver.free(at), freed.set())
    )
    total = tensor.fill_(1).sum()
    del tensor
    assert freed.wait(60)
    assert total.item() == 24


@needs_standin
def test_lent_memory_outlasts_the_borrowers_work(driver):
    tensor, handle = upload(VALUES), driver.new_stream()
    capsule = tensor.__dlpack__(stream=handle)
    read(driver, driver.stream(handle, 0), address := tensor.data_ptr(), (4, 6))
    del tensor, capsule
    ef.cuda.synchronize()
    assert driver.find(address).is_freed


@needs_standin
def test_nothing_is_left_allocated(driver):
    gc.collect()
    ef.cuda.synchronize()
    before, matrix = driver.live_bytes(), upload(np.eye(40))
    assert ef.einsum("ij,jk,kl->", matrix, matrix, matrix).item() == 40
    del matrix
    ef.cuda.synchronize()
    assert driver.live_bytes() == before


@needs_standin
def test_a_warm_call_can_be_captured(driver):
    lent, into = foreign(driver), foreign(driver)
    source, out = ef.asarray(lent.array), ef.asarray(into.array)
    ef.einsum("ij,kj,kl->il", source, source, source, out=out)
    ef.cuda.synchronize()
    lent.stream.graph = graph = []
    ef.einsum("ij,kj,kl->il", source, source, source, out=out)
    lent.stream.graph = None
    source.fill_(1)
    driver.replay(graph, lent.stream)
    ef.cuda.synchronize()
    assert out.tolist() == [[24] * 6] * 4


def test_threads_share_a_device():
    results = {}

    def work(n):
        results[n] = [ef.einsum("ij->", upload(VALUES * n)).item() for _ in range(5)]

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert results == {n: [276 * n] * 5 for n in range(4)}


# Starting


def test_a_foreign_capsule_starts_cuda_in_a_fresh_process():
    code = """
from cuda.bindings import driver as cuda
from tests.producers import Producer
cuda.cuInit(0)
cuda.cuCtxPushCurrent(cuda.cuDevicePrimaryCtxRetain(0)[1])
values, address = np.arange(6.0), int(cuda.cuMemAllocManaged(48, 1)[1])
cuda.cuMemcpyHtoDAsync(address, values.ctypes.data, 48, 1)
cuda.cuCtxPopCurrent()
tensor = ef.from_dlpack(Producer(data=address, device=(2, 0)).capsule())
print(ef.cuda.is_initialized(), ef.einsum("ij->j", tensor).tolist(), ef.cuda.is_initialized())
"""
    assert run_python(START + code) == "False [3.0, 5.0, 7.0] True"


def test_a_forked_child_is_told_what_to_do():
    code = """
import os
tensor = ef.ones(4, device="cuda")
tensor.sum()
if not os.fork():
    try:
        tensor.sum()
    except ef.DeviceError as error:
        del tensor
        print("'spawn'" in str(error), ef.einsum("i->", [1, 2]), flush=True)
    os._exit(0)
os.wait()
print(tensor.sum().item())
"""
    assert run_python(START + code).split() == ["True", "3", "4.0"]


@needs_standin
def test_no_driver():
    code = """
    from einfuse.runtime.cuda import driver
    driver.is_installed = lambda: False
    try:
        ef.zeros(3, device="cuda")
    except ef.DeviceError as error:
        print(ef.cuda.is_available(), ef.zeros(1).item(), error)
    """
    assert run_python(code).startswith("False 0.0 there is no CUDA driver")


# Bad input


def test_no_such_device():
    with pytest.raises(ef.DeviceError, match="there is no cuda:99; the last device is cuda:"):
        ef.zeros(3, device="cuda:99")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ef.einsum("ij,ij", x, VALUES), "operand 0 is on cuda:0 but operand 1 is on cpu"),
        (lambda x: ef.einsum("ij->ij", x, out=VALUES.copy()), "but out is on cpu"),
    ],
)
def test_operands_on_the_host_and_a_device(call, message):
    with pytest.raises(ef.DeviceError, match=message):
        call(upload(VALUES))


@needs_standin
def test_operands_on_two_devices():
    with pytest.raises(ef.DeviceError, match="cuda:0 but operand 1 is on cuda:1"):
        upload(VALUES) + upload(VALUES, "cuda:1")
    second = upload(VALUES, "cuda:1")
    with pytest.raises(ef.DeviceError, match="said to be on cuda:0, but is on cuda:1"):
        ef.from_pointer(second.data_ptr(), (4, 6), float, device="cuda:0").sum()


def test_a_host_address_is_not_a_devices():
    for tensor in (
        ef.from_pointer(VALUES.ctypes.data, (4, 6), float, device="cuda"),
        ef.asarray(Producer(device=(2, 0))),
    ):
        with pytest.raises(ef.DeviceError, match="not memory that any GPU can reach"):
            tensor.sum()
    assert upload(VALUES).sum().item() == 276


def test_a_misaligned_operand():
    block = ef.zeros(64, "uint8", device="cuda")
    with pytest.raises(ef.DeviceError, match="does not start at a multiple of 8"):
        ef.from_pointer(block.data_ptr() + 4, (4,), float, device="cuda").sum()


def test_more_than_the_device_has():
    vector = ef.ones(1 << 14, device="cuda")
    with pytest.raises(MemoryError, match="and cuda:0 has"):
        ef.einsum("i,j,k->ijk", vector, vector, vector)


@needs_standin
def test_out_of_memory(driver, monkeypatch):
    vector = ef.ones(1000, device="cuda")
    monkeypatch.setattr(driver, "capacity", driver.live_bytes() + (1 << 20))
    with pytest.raises(MemoryError, match="the GPU is out of memory"):
        ef.einsum("i,j->ij", vector, vector)
    assert download(ef.einsum("i,i->", vector, vector)) == 1000
