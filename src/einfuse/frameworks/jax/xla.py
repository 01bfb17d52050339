"""Runs a kernel from inside a compiled JAX function, through XLA's foreign function interface."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from einfuse import dtypes
from einfuse.codegen.builder.ir import (
    I32,
    I64,
    POINTER,
    VOID,
    WORD,
    Builder,
    Index,
    Module,
    Value,
    Variable,
)
from einfuse.codegen.cpu.kernel import BAD_INDEX, DONE
from einfuse.execute.binding import Binding, Options, Problem, bind, find_specialiser
from einfuse.execute.launcher import call_entry, make_header
from einfuse.memory import layouts
from einfuse.planning.target import CACHE_LINE
from einfuse.program.dimensions import infer_dimensions
from einfuse.program.graph import Program
from einfuse.program.serial import to_text
from einfuse.runtime import disk, jit, support
from einfuse.runtime.cuda.device import Device, get_device
from einfuse.runtime.support import address_of, external, field, null

TARGET = "einfuse_run"

# Words of the structures in xla/ffi/api/c_api.h.
_EXTENSION, _API, _CONTEXT = 1, 2, 3
_ARGUMENTS, _RESULTS, _ATTRIBUTES = 5, 10, 15
_LIST_SIZE, _LIST_ITEMS, _ATTRIBUTE_ITEMS = 2, 4, 5
_BUFFER_DATA, _SCALAR_VALUE = 3, 1
_EXTENSION_TYPE, _EXTENSION_METADATA = 1, 3
_METADATA_VERSION, _METADATA_TRAITS, _VERSION_NUMBERS = 1, 4, 2
_API_ERROR_CREATE, _API_STREAM_GET = 6, 10
_METADATA_EXTENSION, _OUT_OF_RANGE, _OUT_OF_MEMORY, _INTERNAL = 1, 11, 8, 13
_API_VERSION = (0, 3)

_NOT_PREPARED = 9
_BUCKETS = 1024
_NEXT, _NAME, _HEADER = range(3)
"""The words of an entry in a bucket's list."""

_table = (ctypes.c_int64 * _BUCKETS).from_address(support.permanent(bytes(WORD * _BUCKETS)))
"""Finds a header by name. An address would be no name, since XLA's code can outlive the process."""
_pinned: dict[tuple[int, bytes], Binding] = {}
"""XLA never says when it is done with a kernel, so each header and its code stay loaded."""


def call_kernel(*operands: Any, program: Program, platform: str) -> Sequence[Any]:
    """Trace the call of a Program's kernel. XLA provides the scratch, as one more result."""
    options = Options() if platform == "cpu" else Options().on(_device().target)
    handler(platform)
    dimensions = infer_dimensions(program, [operand.shape for operand in operands])
    inputs = [layouts.dense(dtypes.parse(operand.dtype), operand.shape) for operand in operands]
    results = [layouts.dense(program.nodes[n].dtype, dimensions.shape(n)) for n in program.results]
    problem = Problem(program, dimensions, inputs + results)
    binding = bind(problem, find_specialiser(problem, options))
    name = _publish(binding, len(results), to_text(program), inputs, platform)
    shapes = [jax.ShapeDtypeStruct(layout.shape, layout.dtype.numpy) for layout in results]
    shapes.append(jax.ShapeDtypeStruct((binding.scratch_bytes + CACHE_LINE,), np.uint8))
    # An operand that is there only for its shape, or is in the code, need not be computed or uploaded.
    touched = binding.executable.requirements.touched
    needed = [operand if n in touched else jnp.zeros(()) for n, operand in enumerate(operands)]
    found: Sequence[Any] = jax.ffi.ffi_call(TARGET, shapes)(*needed, kernel=np.int64(name))
    return found[:-1]


def _publish(binding: Binding, results: int, *call: object) -> int:
    described = *call, binding.scratch_bytes, binding.executable.requirements.touched
    name, header = int(disk.make_key(*described)[:15], 16), make_header(binding, results, ())
    with jit.lock:
        if (name, header) not in _pinned:
            _pinned[name, header], bucket = binding, name % _BUCKETS
            _table[bucket] = support.permanent(support.words(_table[bucket], name) + header)
    return name


def _device() -> Device:
    """XLA does not say yet where the code will run, but takes all its GPUs to be alike."""
    return get_device(jax.local_devices()[0].local_hardware_id or 0)


@jit.once
def handler(platform: str) -> int:
    """The address of the function that XLA calls, which this also registers."""
    module = Module()
    with module.function("ignore", VOID, [POINTER], internal=True):
        pass
    with module.function("handle", POINTER, [POINTER]) as b:
        _answer_metadata(b)
        _emit_call(b, on_gpu=platform != "cpu")
    messages = {
        "bad_index": b"einfuse: an index is out of range",
        "earlier_index": b"einfuse: an index was out of range in an earlier call on the GPU",
        "no_launch": b"einfuse: the CUDA driver or cuBLAS refused a launch",
        "unknown": b"einfuse: this code was compiled by another process; trace the function here too",
        "no_memory": b"einfuse: out of memory",
    }
    provided = {name: support.permanent(text) for name, text in messages.items()}
    provided["table"] = ctypes.addressof(_table)
    provided |= {} if platform == "cpu" else {"fault": _device().fault}
    address = support.load_routines(module, provided).address("handle")
    name = "cpu" if platform == "cpu" else "CUDA"
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(address), platform=name)
    return address


def _answer_metadata(b: Builder) -> None:
    """XLA first calls a handler to ask which version of the interface it was written for."""
    extension = field(b.arguments[0], _EXTENSION)
    with (
        b.when(extension.differs(0)),
        b.when(field(extension, _EXTENSION_TYPE, I32).equals(_METADATA_EXTENSION)),
    ):
        metadata = field(extension, _EXTENSION_METADATA)
        version = metadata + WORD * _METADATA_VERSION
        version.store(b.word(3 * WORD))
        (version + WORD * _EXTENSION).store(null(b))
        (metadata + WORD * _METADATA_TRAITS).store(b.c_int(0))
        for n, number in enumerate(_API_VERSION):
            (version + WORD * _VERSION_NUMBERS + 4 * n).store(b.c_int(number))
        b.give(null(b))


def _emit_call(b: Builder, *, on_gpu: bool) -> None:
    (frame,) = b.arguments

    def fail_if(condition: Value, message: str, code: int) -> None:
        with b.when(condition):
            request = b.reserve(4 * WORD)
            for n, value in enumerate(
                (b.word(4 * WORD), null(b), address_of(b, message), b.word(code))
            ):
                (request + WORD * n).store(value)
            b.give(b.call(field(field(frame, _API), _API_ERROR_CREATE), POINTER, request))

    attribute = field(field(frame, _ATTRIBUTES + _ATTRIBUTE_ITEMS), 0)
    name = field(attribute, _SCALAR_VALUE).load(I64)
    entry = Variable(address_of(b, "table") + WORD * (name % _BUCKETS))
    with b.repeat([entry]) as again:
        entry.value = field(entry.value, _NEXT)
        fail_if(entry.value.equals(0), "unknown", _NOT_PREPARED)
        again.value = field(entry.value, _NAME, I64).differs(name)

    watch: Sequence[Index] = (0, b.symbol("ignore"), 0)
    if on_gpu:
        # XLA has made its context current.
        watch = (_stream(b), 0, address_of(b, "fault"))
    inputs, outputs = (field(frame, start + _LIST_SIZE, I64) for start in (_ARGUMENTS, _RESULTS))
    pointers = external(b, "malloc", POINTER, (inputs + outputs) * WORD)
    fail_if(pointers.equals(0), "no_memory", _OUT_OF_MEMORY)
    for start, count, into in (
        (_ARGUMENTS, inputs, pointers),
        (_RESULTS, outputs, pointers + inputs * WORD),
    ):
        with b.loop(0, count) as n:
            (into + n * WORD).store(
                field(field(field(frame, start + _LIST_ITEMS), n), _BUFFER_DATA)
            )
    scratch = field(pointers, inputs + outputs - 1).aligned(CACHE_LINE)
    status = call_entry(entry.value + WORD * _HEADER, pointers, scratch, watch)
    external(b, "free", VOID, pointers)
    if on_gpu:
        with b.when(status.equals(BAD_INDEX)):
            address_of(b, "fault").store(0)
    fail_if(status.equals(BAD_INDEX), "earlier_index" if on_gpu else "bad_index", _OUT_OF_RANGE)
    fail_if(status.differs(DONE), "no_launch", _INTERNAL)
    b.give(null(b))


def _stream(b: Builder) -> Value:
    (frame,), request = b.arguments, b.reserve(4 * WORD)
    for n, value in enumerate((b.word(4 * WORD), null(b), field(frame, _CONTEXT), null(b))):
        (request + WORD * n).store(value)
    error = b.call(field(field(frame, _API), _API_STREAM_GET), POINTER, request)
    with b.when(error.differs(0)):
        b.give(error)
    return field(request, 3)
