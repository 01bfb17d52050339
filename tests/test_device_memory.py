"""Memory on a GPU is wrapped, viewed and lent on, and the host never touches it."""

import pickle

import numpy as np
import pytest

import einfuse as ef
from tests.producers import DEVICE_ADDRESS, DeviceArray, Producer, read_capsule
from tests.support import run_python

MAKERS = {
    "pointer": lambda: ef.from_pointer(DEVICE_ADDRESS, (4, 6), "float32", device="cuda"),
    "interface": lambda: ef.asarray(DeviceArray()),
    "dlpack": lambda: ef.asarray(
        Producer((4, 6), data=DEVICE_ADDRESS, device=(2, 0), type=(2, 32, 1))
    ),
    "managed": lambda: ef.asarray(
        Producer((4, 6), data=DEVICE_ADDRESS, device=(13, 0), type=(2, 32, 1))
    ),
}


@pytest.fixture(params=MAKERS)
def tensor(request):
    return MAKERS[request.param]()


def test_views_and_exports(tensor):
    view = tensor.reshape(2, 2, 6)[1, :, ::2].mT
    assert repr(view) == "Tensor(shape=(3, 2), dtype=float32, device='cuda:0')"
    interface = view.__cuda_array_interface__
    assert (interface["data"], interface["strides"]) == ((DEVICE_ADDRESS + 48, False), (8, 24))
    capsule = view.__dlpack__(stream=1, max_version=(1, 0))
    assert [read_capsule(capsule)[key] for key in ("data", "device")] == [DEVICE_ADDRESS + 48, 2]
    assert (ef.from_dlpack(capsule).strides, view.__dlpack_device__()) == ((2, 6), (2, 0))


@pytest.mark.parametrize("read", [np.asarray, ef.Tensor.numpy, ef.Tensor.memoryview, pickle.dumps])
def test_sharing_with_the_host_is_refused(tensor, read):
    with pytest.raises(ef.DeviceError, match=r'\.to\("cpu"\)'):
        read(tensor)


@pytest.mark.parametrize(
    "use",
    [
        ef.Tensor.tolist,
        lambda t: t.fill_(0),
        lambda t: ef.zeros((4, 6)).copy_(t),
        lambda t: ef.einsum("ij->", t),
    ],
)
def test_memory_that_no_gpu_has_is_not_touched(tensor, use):
    with pytest.raises(ef.DeviceError, match=r"no CUDA driver|not memory that any GPU can reach"):
        use(tensor)


def test_host_tensors_have_no_cuda_interface():
    assert not hasattr(ef.zeros(1), "__cuda_array_interface__")


def test_the_stream_is_always_named_on_import():
    producer = Producer(data=DEVICE_ADDRESS, device=(2, 3))
    assert ef.asarray(producer).device == "cuda:3"
    assert producer.requests[0]["stream"] == 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mask": object()}, "mask"),
        ({"stream": 0}, "stream 0"),
        ({"version": 4}, "version 4"),
        ({"typestr": "<V2"}, "<V2"),
        ({"strides": (24, 3)}, "not whole"),
        ({"strides": (24,)}, "1 strides"),
        ({"data": (0, False)}, "null"),
        ({"data": None}, "malformed"),
    ],
)
def test_bad_interfaces(fields, message):
    with pytest.raises(ef.ExchangeError, match=message):
        ef.asarray(DeviceArray(**fields))


def test_cpu_work_loads_neither_cuda_nor_a_framework():
    code = """
    import sys
    np.from_dlpack(ef.einsum("ij,jk", ef.ones((99, 99)), np.ones((99, 99))))
    print("libcuda" in open("/proc/self/maps").read(), {"torch", "jax", "ml_dtypes"} & set(sys.modules))
    """
    assert run_python(code) == "False set()"
