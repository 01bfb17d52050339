"""Makes JAX's first CPU device count as `cuda:0`, and run our CUDA handler over the stand-in.

A callback plays XLA's part: it puts the operands on the device, and builds a call frame as
xla/ffi/api/c_api.h has it.
"""

import ctypes
from contextlib import contextmanager
from ctypes import POINTER, Structure, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from unittest.mock import patch

import jax
import numpy as np
from jax.interpreters import mlir

from einfuse.frameworks.jax import framework as adapter
from einfuse.frameworks.jax import xla
from einfuse.runtime.cuda.device import get_device
from tests.gpu import pretend

CONTEXT = 0xC0DE


def _structure(**fields):
    head = [("struct_size", c_size_t), ("extension_start", c_void_p)]
    return type("Structure", (Structure,), {"_fields_": [*head, *fields.items()]})


class Scalar(Structure):
    _fields_ = (("dtype", c_int), ("value", POINTER(c_int64)))


Buffer = _structure(dtype=c_int, data=c_void_p, rank=c_int64, dims=c_void_p)
Buffers = _structure(size=c_int64, types=c_void_p, items=POINTER(POINTER(Buffer)))
Attributes = _structure(
    size=c_int64, types=c_void_p, names=c_void_p, items=POINTER(POINTER(Scalar))
)
CreateError = ctypes.CFUNCTYPE(c_void_p, POINTER(_structure(message=c_char_p, errc=c_int)))
GetStream = ctypes.CFUNCTYPE(c_void_p, POINTER(_structure(ctx=c_void_p, stream=c_void_p)))
Api = _structure(
    version=_structure(major=c_int, minor=c_int),
    internal=c_void_p,
    create_error=CreateError,
    others=c_void_p * 3,
    get_stream=GetStream,
)
Frame = _structure(
    api=POINTER(Api), ctx=c_void_p, stage=c_int, args=Buffers, rets=Buffers, attrs=Attributes
)


def _buffers(blocks):
    items = [ctypes.pointer(Buffer(data=block.ptr)) for block in blocks]
    return Buffers(size=len(items), items=(POINTER(Buffer) * len(items))(*items))


def _execute(stream, shapes, kernel, *operands):
    errors, operands = [], list(map(np.asarray, operands))

    def get_stream(request):
        request[0].stream = stream.handle if request[0].ctx == CONTEXT else None

    api = Api(
        create_error=CreateError(lambda request: errors.append(request[0].message.decode()) or 1),
        get_stream=GetStream(get_stream),
    )
    results = [np.empty(shape.shape, shape.dtype) for shape in shapes]
    with stream, get_device(0).current():
        inputs, outputs = ([pretend.Block(x.nbytes) for x in xs] for xs in (operands, results))
        for block, x in zip(inputs, operands, strict=True):
            with pretend.working([block.ptr]):
                ctypes.memmove(block.ptr, x.tobytes(), x.nbytes)
        scalar = ctypes.pointer(Scalar(value=ctypes.pointer(c_int64(kernel))))
        frame = Frame(
            api=ctypes.pointer(api),
            ctx=CONTEXT,
            args=_buffers(inputs),
            rets=_buffers(outputs),
            attrs=Attributes(size=1, items=ctypes.pointer(scalar)),
        )
        if ctypes.CFUNCTYPE(c_void_p, POINTER(Frame))(xla.handler("cuda"))(frame):
            raise RuntimeError(*errors)
        for block, x in zip(outputs, results, strict=True):
            with pretend.working([block.ptr]):
                ctypes.memmove(x.ctypes.data, block.ptr, x.nbytes)
    return results


def _lower_as(platform):
    rule = mlir.lower_fun(partial(xla.call_kernel, platform=platform), multiple_results=True)
    mlir.register_lowering(adapter.primitive, rule, platform="cpu")
    jax.clear_caches()


@contextmanager
def pretending():
    """Gives the stream that XLA works on."""
    stream = pretend.Stream()

    def ffi_call(target, shapes):
        return lambda *operands, kernel: jax.pure_callback(
            partial(_execute, stream, shapes, int(kernel)), shapes, *operands
        )

    def place(value):
        return "cuda:0" if isinstance(value, jax.Array) else "cpu"

    _lower_as("cuda")
    try:
        with patch.object(jax.ffi, "ffi_call", ffi_call), patch.object(adapter, "_place", place):
            yield stream
    finally:
        _lower_as("cpu")
