"""The allocator of our results, in the form that NumPy takes. Any thread may call it at any time.

It wraps NumPy's own, to keep its cache of small blocks and its use of huge pages, and adds two
things. Blocks start on a cache line. And the last few large blocks are kept for reuse: the C library
soon returns those to the system, and faulting one in again takes longer than filling it.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

from einfuse.codegen.builder.ir import (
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
from einfuse.planning.target import CACHE_LINE
from einfuse.runtime.support import external, field, null, permanent, words

ALLOCATOR_FUNCTIONS = ("allocate", "allocate_zeros", "reallocate", "free_block")
SHELVES = (256 << 10, 8 << 20, 8), (8 << 20, 128 << 20, 2)
"""For keeping blocks: the bytes that they must exceed, the most that they may have, and how many."""

_CONTEXT, _MALLOC, _CALLOC, _, _FREE = range(5)
"""The words of NumPy's allocator."""
_SIZE, _BLOCK = -2, -1
"""The words before an aligned block: its size, and the address of the block that holds it."""
_EXTRA = 2 * WORD + CACHE_LINE


def new_context(inner_allocator: int) -> int:
    """The address of the allocator that we wrap, and then of the kept blocks, newest first."""
    return permanent(words(inner_allocator, *[0] * sum(blocks for *_, blocks in SHELVES)))


def emit_allocator(module: Module) -> None:
    with module.function("allocate", POINTER, [POINTER, I64]) as b:
        size = b.arguments[1]
        for least, most, slots in _shelves(b):
            with b.when((size > least * 4 // 5) & (size <= most)):
                for slot in slots:
                    kept = slot.exchange(null(b))
                    with b.when(kept.differs(0)):
                        have = field(kept, _SIZE, I64)
                        with b.when((size <= have) & (have <= size + (size >> 2))):
                            b.give(kept)
                        _free(b, slot.exchange(kept))
        _give_aligned(b, _inner(b, _MALLOC, size + _EXTRA), size)

    with module.function("allocate_zeros", POINTER, [POINTER, I64, I64]) as b:
        size = b.arguments[1] * b.arguments[2]
        _give_aligned(b, _inner(b, _CALLOC, size + _EXTRA, 1), size)

    with module.function("free_block", VOID, [POINTER, POINTER, I64]) as b:
        doomed = Variable(b.arguments[1])
        with b.when(doomed.value.differs(0), [doomed]):
            size = field(doomed.value, _SIZE, I64)
            for least, most, slots in _shelves(b):
                with b.when((size > least) & (size <= most), [doomed]):
                    for slot in slots:
                        with b.when(doomed.value.differs(0), [doomed]):
                            doomed.value = slot.exchange(doomed.value)
        _free(b, doomed.value)

    with module.function("reallocate", POINTER, [POINTER, POINTER, I64]) as b:
        context, old, size = b.arguments
        new = b.call(b.symbol("allocate"), POINTER, context, size)
        with b.when(new.differs(0) & old.differs(0)):
            external(b, "memmove", POINTER, new, old, b.minimum(size, field(old, _SIZE, I64)))
            b.call(b.symbol("free_block"), VOID, context, old, 0)
        b.give(new)


def _shelves(b: Builder) -> Iterator[tuple[int, int, list[Value]]]:
    places = count(1)
    for least, most, blocks in SHELVES:
        yield least, most, [b.arguments[0] + WORD * next(places) for _ in range(blocks)]


def _free(b: Builder, start: Value) -> None:
    with b.when(start.differs(0)):
        _inner(b, _FREE, field(start, _BLOCK), field(start, _SIZE, I64) + _EXTRA)


def _inner(b: Builder, function: int, *arguments: Index) -> Value:
    allocator = field(b.arguments[0], 0)
    returns = VOID if function == _FREE else POINTER
    return b.call(field(allocator, function), returns, field(allocator, _CONTEXT), *arguments)


def _give_aligned(b: Builder, block: Value, size: Value) -> None:
    with b.when(block.equals(0)):
        b.give(block)
    start = (block + 2 * WORD).aligned(CACHE_LINE)
    (start + WORD * _BLOCK).store(block)
    (start + WORD * _SIZE).store(size)
    b.give(start)
