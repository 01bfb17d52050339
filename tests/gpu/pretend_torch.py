"""Gives any build of torch real `cuda` tensors, over the stand-in's memory. It cannot be undone.

Their operations run torch's CPU kernels, as work on the current stream.
"""

import ctypes
import subprocess
import tempfile
import warnings
from functools import cache, partial
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map

import einfuse as ef
from einfuse.frameworks.torch import internals
from einfuse.memory.dlpack_export import make_capsule
from tests.gpu import pretend
from tests.gpu.support import driver

_GUARD = """
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
using namespace c10;
struct Guard : impl::DeviceGuardImplInterface {
    DeviceType type() const override { return kCUDA; }
    Device getDevice() const override { return {kCUDA, 0}; }
    Device exchangeDevice(Device) const override { return getDevice(); }
    void setDevice(Device) const override {}
    void uncheckedSetDevice(Device) const noexcept override {}
    DeviceIndex deviceCount() const noexcept override { return 1; }
    Stream getStream(Device) const override { return Stream(Stream::DEFAULT, getDevice()); }
    Stream exchangeStream(Stream stream) const override { return stream; }
    void record(void **, const Stream &, DeviceIndex, EventFlag) const override {}
    void block(void *, const Stream &) const override {}
};
impl::DeviceGuardImplRegistrar cuda(kCUDA, new Guard);

// Autograd's engine needs CUDA to be the accelerator. torch has made its default hooks already.
struct Hooks : at::CUDAHooksInterface {
    bool isBuilt() const override { return true; }
    bool hasPrimaryContext(DeviceIndex) const override { return true; }
    void init() const override {}
};
auto hooks = new ((void *)&at::detail::getCUDAHooks()) Hooks;
"""
"""As far as torch's C++ knows, there is one device with one stream."""
aten = torch.ops.aten
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_VIEWS = "as_strided", "view", "_reshape_alias", "view_as_real", "view_as_complex"


class Stream(pretend.Stream):
    device = torch.device("cuda:0")
    cuda_stream = property(lambda self: self.handle)


class Capture(Stream):
    def __init__(self, graph):
        super().__init__()
        self.graph = graph

    def __enter__(self):
        ef.cuda.synchronize()
        super().__enter__()
        self.graph.begin()

    def __exit__(self, *_):
        self.graph.end()
        super().__exit__()


def _empty_strided(shape, strides, dtype=None, **_):
    like = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    size = max(like.untyped_storage().nbytes(), like.element_size())
    block = pretend.Block(size)
    name = str(like.dtype).removeprefix("torch.")
    flat = ef.from_pointer(block.ptr, size // like.element_size(), name, None, "cuda:0", block)
    return torch._C._from_dlpack(make_capsule(flat._view, 0)).as_strided(shape, strides)


def _empty(shape, dtype=None, memory_format=None, **_):
    like = torch.empty(shape, device="meta", memory_format=memory_format)
    return _empty_strided(shape, like.stride(), dtype)


def _on_host(x):
    if isinstance(x, torch.device):
        return torch.device("cpu")
    if not (torch.is_tensor(x) and x.is_cuda):
        return x
    if not x.numel():
        return torch.empty(x.shape, dtype=x.dtype)
    storage = x.untyped_storage()
    flat = torch.from_numpy(pretend.bytes_at(storage.data_ptr(), storage.nbytes()))
    alias = flat.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())
    return alias.conj() if x.is_conj() else alias


def _compute(operator, *args, **kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
    if operator is not aten.copy_.default and any(x.is_cpu and x.ndim for x in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
    originals = {}

    def to_host(x):
        alias = _on_host(x)
        originals[id(alias)] = x, alias
        return alias

    def to_device(x):
        if id(x) in originals:
            return originals[id(x)][0]
        return _empty(x.shape, x.dtype).copy_(x) if torch.is_tensor(x) else x

    with pretend.working([x.data_ptr() for x in tensors if x.is_cuda]):
        results = operator(*tree_map(to_host, args), **tree_map(to_host, kwargs))
    return tree_map(to_device, results)


def _copy(target, source, non_blocking=False):
    _compute(aten.copy_.default, target, source)
    if target.device != source.device:
        Stream.current().synchronize()
    return target


def _record_stream(tensor, stream):
    pretend.Block.live.get(tensor.untyped_storage().data_ptr(), set()).add(stream.model)


def _in_place_of_real_kernels():
    """A CUDA build has kernels of its own, which come before any fallback, and need a driver."""
    for full_name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        space, _, name = full_name.partition("::")
        if space == "aten":
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(aten, packet), overload or "default")
            if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
                yield name, partial(_compute, operator)


def _register_guard():
    root = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "guard.so")
        command = ["c++", "-shared", "-fPIC", "-std=c++20", "-o", path, "-xc++", "-"]
        command += [f"-I{root / 'include'}", f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"]
        subprocess.run(command, input=_GUARD, text=True, check=True)
        ctypes.CDLL(str(path))


@cache
def install():
    """Gives the registrations, which last as long as the cache holds them."""
    _register_guard()

    kernels, fallbacks = (torch.library.Library(space, "IMPL") for space in ("aten", "_"))
    own = {"empty_strided": _empty_strided, "empty.memory_format": _empty, "copy_": _copy}
    for name in _VIEWS:
        own[name] = partial(getattr(aten, name).default.redispatch, _CPU_KEY)
    with warnings.catch_warnings(action="ignore"):
        for name, kernel in (dict(_in_place_of_real_kernels()) | own).items():
            kernels.impl(name, kernel, "CUDA", allow_override=True)
    fallbacks.fallback(_compute, "CUDA")

    torch.Tensor.record_stream = _record_stream
    internals.current_stream_handle = lambda index: Stream.current().handle
    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        _sleep=lambda cycles: None,
        current_device=lambda: 0,
        current_stream=Stream.current,
        stream=lambda stream: stream,
        synchronize=lambda *_: ef.cuda.synchronize("cuda:0"),
        memory_allocated=lambda: sum(driver().find(at).size for at in pretend.Block.live),
        Stream=Stream,
        CUDAGraph=pretend.Graph,
        graph=Capture,
    )
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    return kernels, fallbacks
