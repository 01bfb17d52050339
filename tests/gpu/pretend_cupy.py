"""As much of CuPy as einfuse and its tests use, over the stand-in's memory."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np

import einfuse as ef
from einfuse.memory import layouts
from einfuse.memory.dlpack_export import make_capsule
from einfuse.planning.signature import Layout
from tests.gpu import pretend
from tests.gpu.support import driver


class Stream(pretend.Stream):
    ptr = property(lambda self: self.handle)

    def __init__(self, handle=None, *, non_blocking=True):
        super().__init__(handle)
        self.graph = pretend.Graph()

    def __del__(self):
        driver().objects.pop(self.handle, None)

    def begin_capture(self):
        self.graph.begin()

    def end_capture(self):
        self.graph.end()
        return SimpleNamespace(launch=self.graph.replay)


class ndarray:
    __module__ = "cupy"
    device = SimpleNamespace(id=0)

    def __init__(self, shape, dtype, memptr=None, strides=None):
        assert memptr is None or isinstance(memptr, pretend.Block | SimpleNamespace)
        like = np.empty(shape, dtype)
        self.shape, self.dtype, self.ndim = like.shape, like.dtype, like.ndim
        self.data = memptr or pretend.Block(like.nbytes)
        self.strides = like.strides if strides is None else strides

    def _on_host(self):
        low, high = layouts.span(Layout(ef.dtypes.parse(self.dtype), self.shape, self.strides))
        memory = pretend.bytes_at(self.data.ptr + low, high - low)
        return np.ndarray(self.shape, self.dtype, memory, -low, self.strides)

    def __getitem__(self, key):
        view = self._on_host()[key]
        pointer = SimpleNamespace(ptr=view.ctypes.data, base=self)
        return ndarray(view.shape, view.dtype, pointer, view.strides)

    def __setitem__(self, key, source):
        with pretend.working([self.data.ptr, source.data.ptr]):
            self._on_host()[key] = source._on_host()

    def __mul__(self, number):
        with pretend.working([self.data.ptr]):
            return asarray(self._on_host() * number)

    __rmul__ = __mul__

    def get(self):
        with pretend.working([self.data.ptr]):
            values = self._on_host().copy()
        Stream.current().synchronize()
        return values

    def __dlpack__(self, *, stream=None):
        driver().stream(stream or 0, 0).clock |= Stream.current().model.clock
        steps = [stride // self.dtype.itemsize for stride in self.strides]
        lent = ef.from_pointer(self.data.ptr, self.shape, self.dtype, steps, "cuda:0", self)
        return make_capsule(lent._view, None)


def asarray(values):
    array = ndarray(values.shape, values.dtype)
    with pretend.working([array.data.ptr]):
        array._on_host()[...] = values
    return array


def from_dlpack(lender):
    view = ef.from_dlpack(lender.__dlpack__(stream=Stream.current().ptr or 1))._view
    pointer = SimpleNamespace(ptr=view.address, base=view)
    return ndarray(view.shape, view.dtype.numpy, pointer, view.strides)


def RawKernel(source, name):
    """Only for the kernel that wastes time."""
    return lambda grid, block, arguments: None


def get_default_memory_pool():
    return SimpleNamespace(
        used_bytes=lambda: sum(driver().find(at).size for at in list(pretend.Block.live))
    )


cuda = SimpleNamespace(
    Stream=Stream,
    Device=lambda index: nullcontext(),
    get_current_stream=Stream.current,
    alloc=pretend.Block,
)
