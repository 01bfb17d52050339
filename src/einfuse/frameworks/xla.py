"""Runs a kernel from inside a compiled JAX function, through XLA's foreign function interface."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from einfuse import dtypes
from einfuse.codegen.builder import I32, I64, POINTER, VOID, Builder, Module, Value
from einfuse.codegen.kernel import DONE
from einfuse.execute.binding import Binding, Options, Problem, bind
from einfuse.execute.launcher import call_entry, make_header
from einfuse.memory import layouts
from einfuse.planning.target import CACHE_LINE
from einfuse.program.dimensions import infer_dimensions
from einfuse.program.graph import Program
from einfuse.runtime import support
from einfuse.runtime.support import WORD, address_of, c_int, external, field, null

TARGET = "einfuse_run"

# Words of the structures in xla/ffi/api/c_api.h.
_EXTENSION, _API = 1, 2
_ARGUMENTS, _RESULTS, _ATTRIBUTES = 5, 10, 15
_LIST_SIZE, _LIST_ITEMS, _ATTRIBUTE_ITEMS = 2, 4, 5
_BUFFER_DATA, _SCALAR_VALUE = 3, 1
_EXTENSION_TYPE, _EXTENSION_METADATA = 1, 3
_API_ERROR_CREATE = 6
_METADATA_EXTENSION, _OUT_OF_RANGE, _OUT_OF_MEMORY = 1, 11, 8
_API_VERSION = (0, 3)

_pinned: dict[bytes, tuple[int, Binding]] = {}
"""XLA never says when it is done with a kernel, so each header and its code stay loaded."""


def call_kernel(*operands: Any, program: Program) -> Sequence[Any]:
    """Trace the call of a Program's kernel. XLA provides the scratch, as one more result."""
    _register()
    dimensions = infer_dimensions(program, [operand.shape for operand in operands])
    inputs = [layouts.dense(dtypes.parse(operand.dtype), operand.shape) for operand in operands]
    results = [layouts.dense(program.nodes[n].dtype, dimensions.shape(n)) for n in program.results]
    binding = bind(Problem(program, dimensions, inputs + results), Options())
    header = make_header(binding, len(results), ())
    if header not in _pinned:
        _pinned[header] = support.permanent(header), binding
    shapes = [jax.ShapeDtypeStruct(layout.shape, layout.dtype.numpy) for layout in results]
    shapes.append(jax.ShapeDtypeStruct((binding.scratch_bytes + CACHE_LINE,), np.uint8))
    # An operand that is there only for its shape need not be computed.
    needed = [
        operand if n in program.needed else jnp.zeros(()) for n, operand in enumerate(operands)
    ]
    found: Sequence[Any] = jax.ffi.ffi_call(TARGET, shapes)(
        *needed, header=np.int64(_pinned[header][0])
    )
    return found[:-1]


@cache
def _register() -> None:
    module = Module()
    with module.function("ignore", VOID, [POINTER], internal=True):
        pass
    with module.function("handle", POINTER, [POINTER]) as b:
        _answer_metadata(b)
        _emit_call(b)
    messages = {
        "bad_index": b"einfuse: an index is out of range",
        "no_memory": b"einfuse: out of memory",
    }
    code = support.load_routines(
        module, {name: support.permanent(text) for name, text in messages.items()}
    )
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(code.address("handle")), platform="cpu")


def _answer_metadata(b: Builder) -> None:
    """XLA first calls a handler to ask which version of the interface it was written for."""
    extension = field(b.arguments[0], _EXTENSION)
    with (
        b.when(extension.differs(0)),
        b.when(field(extension, _EXTENSION_TYPE, I32).equals(_METADATA_EXTENSION)),
    ):
        metadata = field(extension, _EXTENSION_METADATA)
        for offset, value in ((8, b.word(3 * WORD)), (16, null(b)), (32, c_int(b, 0))):
            (metadata + offset).store(value)
        for n, number in enumerate(_API_VERSION):
            (metadata + 24 + 4 * n).store(c_int(b, number))
        b.give(null(b))


def _emit_call(b: Builder) -> None:
    (frame,) = b.arguments

    def fail_if(condition: Value, message: str, code: int) -> None:
        with b.when(condition):
            request = b.reserve(4 * WORD)
            for n, value in enumerate(
                (b.word(4 * WORD), null(b), address_of(b, message), b.word(code))
            ):
                (request + WORD * n).store(value)
            b.give(b.call(field(field(frame, _API), _API_ERROR_CREATE), POINTER, request))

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
    scratch = field(pointers, inputs + outputs - 1)
    scratch += -scratch.cast("ptrtoint", I64) & (CACHE_LINE - 1)
    attribute = field(field(frame, _ATTRIBUTES + _ATTRIBUTE_ITEMS), 0)
    status = call_entry(
        field(attribute, _SCALAR_VALUE).load(POINTER), pointers, scratch, b.symbol("ignore")
    )
    external(b, "free", VOID, pointers)
    fail_if(status.differs(DONE), "bad_index", _OUT_OF_RANGE)
    b.give(null(b))
