"""The warm call, in native code: read the operands, find their record, allocate, and run.

A call's key spells out its site and every operand's kind, type, shape and strides. A record is
stored under a key only after Python has checked such a call, so finding one is the whole check.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence, Sized
from time import CLOCK_MONOTONIC
from typing import Any, NamedTuple, NoReturn

from einfuse import caches
from einfuse.codegen.builder.ir import (
    I1,
    I8,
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
from einfuse.codegen.scope import STOP
from einfuse.dtypes import UNSIGNED
from einfuse.errors import IndexingError
from einfuse.execute.binding import Binding
from einfuse.memory import ndarray
from einfuse.planning.signature import Layout
from einfuse.program.notation import MAX_RANK
from einfuse.program.terms import MAX_NODES
from einfuse.runtime import jit, kernels, pool, support
from einfuse.runtime.support import address_of, external, field, none, null, release, retain

MAX_RECORDS = 4096
KEPT_SCRATCH_BYTES = 64 << 20
"""Scratch up to this size is kept for the next call, which saves faulting its pages in again."""

POLL_NANOSECONDS = 100_000_000

_NEXT_POLL = 2
"""The word of a watch that holds when to poll next."""
_OPERAND_BYTES = WORD * (3 + 2 * MAX_RANK)
_ENTRY, _POOL, _SCRATCH_BYTES, _IS_LONG, _RESULTS, _SPANS, _SIZES = range(7)
"""The words of a record's header."""
_RECORDS, _EXPORTERS, _NEW_SCRATCH, _SPARE, _REFUSE_INDEX = range(5)
"""The items of the launcher's state."""


class Record(NamedTuple):
    """How to run one kind of call."""

    header: bytes
    prepare: Callable[[Any, Any], Any] | None
    """Given the operands and `out`, gives the result or results, or None to leave the warm path."""
    finish: Callable[[Any], Any] | None
    keep: object


PREPARED = support.words(0)
"""The header of a record whose `prepare` makes the whole call."""


def make_header(binding: Binding, results: int, spans: Sequence[int]) -> bytes:
    """With an `out`, `spans` has each argument's bounds, and whether `out` may be that very array."""
    executable, sizes, scratch, is_long, threads = binding
    fixed = (
        executable.entry,
        threads,
        scratch,
        is_long,
        results,
        WORD * (_SIZES + len(sizes)),
    )
    return support.words(*fixed, *sizes, *spans)


def call_entry(header: Value, addresses: Value, scratch: Value, watched: Sequence[Index]) -> Value:
    """Emit the call of a header's kernel, given the words of its watch or queue. Gives its status."""
    b = header.b
    watch = b.reserve(WORD * len(watched))
    for n, value in enumerate(watched):
        (watch + WORD * n).store(value)
    return b.call(
        field(header, _ENTRY),
        I64,
        addresses,
        header + WORD * _SIZES,
        scratch,
        watch,
        field(header, _POOL),
    )


records: dict[object, Record] = {}
exporters: dict[type, bytes] = {}
"""For a type with DLPack's exchange table, the address of its function that lends a DLTensor."""
spare_scratch: list[object] = [None]
kernels.on_eviction.append(records.clear)
pool.on_change.append(records.clear)
caches.on_clear.append(records.clear)


def remember(key: Sized, record: Record) -> None:
    caches.charge(len(key) + len(record.header))
    if len(records) >= MAX_RECORDS:
        records.clear()
    records[key] = record


class Launcher(NamedTuple):
    launch: Callable[..., Any]
    """`launch(site, operands, out)` gives the result, or None if it has no record for the call.
    A fourth argument is the record to use."""
    key: Callable[[object, tuple[Any, ...], Any], bytes | None]


@jit.once
def launcher() -> Launcher:
    module = Module()
    _emit_describe(module)
    _emit_key(module)
    _emit_poll(module)
    _emit_run(module)
    _emit_launch(module)
    code = support.load_routines(module, ndarray.api_addresses())
    state = (records, exporters, _new_scratch, spare_scratch, refuse_index)
    return Launcher(*(support.make_builtin(code, name, state) for name in ("launch", "key")))


def _new_scratch(size: int) -> object:
    return ndarray.allocator(Layout(UNSIGNED[1], (size,), (1,)))()


def refuse_index(index: int, size: int) -> NoReturn:
    raise IndexingError(f"index {index} is out of range for an axis of size {size}")


def _item(instance: Value, index: Value | int) -> Value:
    return field(support.tuple_items(instance), index)


def _emit_describe(module: Module) -> None:
    """`describe(state, array, key, address)` stores an array's address and appends it to a key.

    It gives the new end of the key, or null for an array that it cannot read.
    """
    with module.function("describe", POINTER, [POINTER] * 4, internal=True) as b:
        state, array, key, address = b.arguments

        def append(kind: Value, rank: Value, data: Value, shape: Value, strides: Value) -> None:
            address.store(data)
            key.store(kind)
            (key + WORD).store(rank << 1 | data.equals(0).cast("zext", I64))
            with b.loop(0, rank) as axis:
                (key + WORD * (2 + 2 * axis)).store(field(shape, axis, I64))
                (key + WORD * (3 + 2 * axis)).store(field(strides, axis, I64))
            b.give(key + WORD * (2 + 2 * rank))

        def number(base: Value, offset: int, type: Any = I32) -> Value:
            return (base + offset).load(type).cast("zext", I64)

        with b.when(support.type_of(array).equals(address_of(b, "PyArray_Type"))):
            descriptor = (array + ndarray.DESCRIPTOR).load(POINTER)
            kind = number(descriptor, ndarray.TYPE_NUMBER) << 32
            kind |= number(descriptor, ndarray.BYTE_ORDER, I8) << 16
            kind |= number(array, ndarray.FLAGS) & ndarray.WRITEABLE
            fields = (ndarray.DATA, ndarray.SHAPE, ndarray.STRIDES)
            append(kind, number(array, ndarray.RANK), *((array + n).load(POINTER) for n in fields))

        lender = external(
            b, "PyDict_GetItem", POINTER, _item(state, _EXPORTERS), support.type_of(array)
        )
        with b.when(lender.equals(0)):
            b.give(lender)
        tensor = b.reserve(48)
        with b.when(
            b.call(support.bytes_data(lender).load(POINTER), I32, array, tensor).differs(0)
        ):
            external(b, "PyErr_Clear", VOID)
            b.give(null(b))
        rank = number(tensor, 16)
        with b.when(rank > MAX_RANK):
            b.give(null(b))
        kind = number(tensor, 20) << 32 | number(tensor, 12) << 16 | number(tensor, 8) << 1 | 1
        data = field(tensor, 0) + field(tensor, 5, I64)
        append(kind, rank, data, field(tensor, 3), field(tensor, 4))


def _describe_call(b: Builder, state: Value, arguments: Value) -> tuple[Value, Value]:
    """The key of a call, and a new block that starts with its addresses. Returns if there is none."""
    site, operands, out = (field(arguments, n) for n in range(3))
    count = support.length_of(operands)
    with b.when(count > MAX_NODES):
        b.give(retain(none(b)))
    block = external(b, "PyMem_Malloc", POINTER, (count + 2) * _OPERAND_BYTES)
    with b.when(block.equals(0)):
        b.give(external(b, "PyErr_NoMemory", POINTER))
    start = block + WORD * (count + 1)
    start.store(site)
    (start + WORD).store(count)
    end = Variable(start + 2 * WORD)
    with b.loop(0, count + out.differs(none(b)).cast("zext", I64), carrying=[end]) as n:
        array = Variable(out)
        with b.when(count > n, [array]):
            array.value = _item(operands, n)
        end.value = b.call(
            b.symbol("describe"), POINTER, state, array.value, end.value, block + WORD * n
        )
        with b.when(end.value.equals(0)):
            external(b, "PyMem_Free", VOID, block)
            b.give(retain(none(b)))
    length = end.value.cast("ptrtoint", I64) - start.cast("ptrtoint", I64)
    key = external(b, "PyBytes_FromStringAndSize", POINTER, start, length)
    with b.when(key.equals(0)):
        external(b, "PyMem_Free", VOID, block)
        b.give(key)
    return key, block


def _emit_key(module: Module) -> None:
    with module.function("key", POINTER, support.BUILTIN_PARAMETERS) as b:
        key, block = _describe_call(b, *b.arguments[:2])
        external(b, "PyMem_Free", VOID, block)
        b.give(key)


def _emit_launch(module: Module) -> None:
    with module.function("launch", POINTER, support.BUILTIN_PARAMETERS) as b:
        state, arguments, given = b.arguments
        key, addresses = _describe_call(b, state, arguments)
        found = Variable(null(b))
        with b.when(given > 3, [found]):
            found.value = retain(field(arguments, 3))
        with b.when(given <= 3, [found]):
            # A reference of our own, since another thread may empty the records at any time.
            found.value = external(b, "PyObject_GetItem", POINTER, _item(state, _RECORDS), key)
            with b.when(found.value.equals(0)):
                external(b, "PyErr_Clear", VOID)
        record, block = found.value, Variable(addresses)

        def leave_if(condition: Value, outcome: Callable[[], Value], *held: Value) -> None:
            with b.when(condition):
                value = outcome()
                external(b, "PyMem_Free", VOID, block.value)
                release(key, record, *held)
                b.give(value)

        def miss() -> Value:
            return retain(none(b))

        leave_if(record.equals(0), miss)
        header, prepare, finish = (_item(record, n) for n in range(3))
        header, operands, out = support.bytes_data(header), field(arguments, 1), field(arguments, 2)
        count, has_out = support.length_of(operands), out.differs(none(b))
        with b.when(has_out):
            leave_if(_overlaps(b, addresses, header + field(header, _SPANS, I64), count), miss)

        prepared = Variable(retain(out))
        with b.when(prepare.differs(none(b)), [prepared]):
            release(out)
            prepared.value = support.call_object(prepare, operands, out)
        result = prepared.value
        is_prepared = field(header, _ENTRY).equals(0)
        leave_if(result.equals(0) | result.equals(none(b)) | is_prepared, lambda: result)
        with b.when(~has_out, [block]):
            results = field(header, _RESULTS, I64)
            with b.when(results > 1, [block]):
                size = WORD * (count + results) + _OPERAND_BYTES
                grown = external(b, "PyMem_Realloc", POINTER, block.value, size)
                leave_if(grown.equals(0), lambda: external(b, "PyErr_NoMemory", POINTER), result)
                block.value = grown
            with b.loop(0, results) as n:
                array = Variable(result)
                with b.when(results > 1, [array]):
                    array.value = _item(result, n)
                slot, spare = (
                    block.value + WORD * (count + n),
                    block.value + WORD * (count + results),
                )
                described = b.call(b.symbol("describe"), POINTER, state, array.value, spare, slot)
                leave_if(described.equals(0), miss, result)

        succeeded = b.call(b.symbol("run"), I1, state, header, block.value)
        leave_if(~succeeded, lambda: null(b), result)
        leave_if(finish.equals(none(b)), lambda: result)
        leave_if(b.constant(I1, 1), lambda: support.call_object(finish, result), result)


def _overlaps(b: Builder, addresses: Value, spans: Value, count: Value) -> Value:
    """Whether the last of the arrays may share memory with any of the `count` before it."""

    def bounds(n: Value | int) -> list[Value]:
        return [field(addresses, n, I64) + field(spans, 3 * n + side, I64) for side in (0, 1)]

    start, stop = bounds(count)
    found = Variable(b.constant(I1, 0))
    with b.loop(0, count, carrying=[found]) as n:
        low, high = bounds(n)
        is_replaced = field(spans, 3 * n + 2, I64).differs(0) & low.equals(start)
        found.value |= (low < stop) & (start < high) & ~is_replaced
    return found.value


def _emit_run(module: Module) -> None:
    """`run(state, header, addresses)` calls a kernel with scratch, and says whether it succeeded."""
    with module.function("run", I1, [POINTER] * 3, internal=True) as b:
        state, header, addresses = b.arguments
        size = field(header, _SCRATCH_BYTES, I64)
        scratch, data = Variable(null(b)), Variable(null(b))

        def swap_spare(array: Value) -> Value:
            """Trade one reference for another in one step, so that no two threads get the same."""
            return support.list_items(_item(state, _SPARE)).exchange(array)

        with b.when(size > 0, [scratch, data]):
            kept = swap_spare(retain(none(b)))
            with b.when(kept.differs(none(b)), [scratch]):
                with b.when((kept + ndarray.SHAPE).load(POINTER).load(I64) >= size, [scratch]):
                    scratch.value = retain(kept)
            release(kept)
            with b.when(scratch.value.equals(0), [scratch]):
                boxed = external(b, "PyLong_FromLongLong", POINTER, size)
                with b.when(boxed.differs(0), [scratch]):
                    scratch.value = support.call_object(_item(state, _NEW_SCRATCH), boxed)
                release(boxed)
                with b.when(scratch.value.equals(0)):
                    b.give(b.constant(I1, 0))
            data.value = (scratch.value + ndarray.DATA).load(POINTER)

        thread, is_long = Variable(null(b)), field(header, _IS_LONG, I64).differs(0)
        with b.when(is_long, [thread]):
            thread.value = external(b, "PyEval_SaveThread", POINTER)
        status = call_entry(header, addresses, data.value, (0, b.symbol("poll"), 0))
        with b.when(is_long):
            external(b, "PyEval_RestoreThread", VOID, thread.value)
        with b.when((size > 0) & (size <= KEPT_SCRATCH_BYTES)):
            release(swap_spare(retain(scratch.value)))
        release(scratch.value)
        with b.when(status.equals(BAD_INDEX)):
            details = [
                external(b, "PyLong_FromLongLong", POINTER, field(addresses, n, I64))
                for n in (0, 1)
            ]
            with b.when(details[0].differs(0) & details[1].differs(0)):
                support.call_object(_item(state, _REFUSE_INDEX), *details)
            release(*details)
        b.give(status.equals(DONE))


def _emit_poll(module: Module) -> None:
    """Runs Python's signal handlers now and then, and stops the call if one raises."""
    with module.function("poll", VOID, [POINTER], internal=True) as b:
        (watch,), time = b.arguments, b.reserve(2 * WORD)
        external(b, "clock_gettime", I32, b.c_int(CLOCK_MONOTONIC), time)
        now, due = field(time, 0, I64) * 10**9 + field(time, 1, I64), field(watch, _NEXT_POLL, I64)
        with b.when((now >= due) & field(watch, STOP, I64).equals(0)):
            (watch + WORD * _NEXT_POLL).store(now + POLL_NANOSECONDS)
            with b.when(due.differs(0)):
                held = external(b, "PyGILState_Ensure", I32)
                watch.store(external(b, "PyErr_CheckSignals", I32).differs(0).cast("zext", I64))
                external(b, "PyGILState_Release", VOID, held)
