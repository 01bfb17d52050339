"""Emits the generic kernel for one element type. It is called as a Plan's kernel is.

A task works out where its block's elements lie, gathers them into panels, and multiplies those.
"""

from __future__ import annotations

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
from einfuse.codegen.builder.numbers import SCALAR, Address, Number, Width
from einfuse.codegen.cpu.kernel import DONE, ENTRY, INTERRUPTED
from einfuse.codegen.nest import Total
from einfuse.codegen.scope import STOP
from einfuse.dtypes import DType
from einfuse.planning.cpu import generic
from einfuse.planning.cpu.generic import (
    BATCH,
    BLOCK,
    COLUMNS,
    DEPTH,
    LEFT,
    RESULT,
    RIGHT,
    ROWS,
    TILE_VECTORS,
)
from einfuse.planning.target import Target


def emit_generic(dtype: DType, target: Target) -> Module:
    module = Module()
    with module.function("locate", VOID, [POINTER, I64, I64, POINTER], internal=True) as b:
        _emit_locate(b)
    with module.function("task", VOID, [POINTER, I64, I64], internal=True) as b:
        _Task(b, dtype, target).emit()
    with module.function(ENTRY, I64, [POINTER] * 5) as b:
        _emit_entry(b)
    return module


def _word(base: Value, index: Index) -> Value:
    return (base + WORD * index).load(I64)


def _group(product: Value, group: int) -> Value:
    return product + WORD * (3 + generic.GROUP_WORDS * group)


def _blocks(product: Value, group: int) -> Value:
    return (_word(_group(product, group), 0) + (BLOCK - 1)) // BLOCK


def _emit_entry(b: Builder) -> None:
    """A task's context is the addresses of the three tensors, the product, and the scratch."""
    pointers, sizes, scratch, watch, pool = b.arguments
    context, threads = b.reserve(5 * WORD), _word(sizes, generic.THREADS)
    with b.loop(0, _word(sizes, generic.COUNT)) as number:
        product = sizes + WORD * (generic.PRODUCTS + number * generic.PRODUCT_WORDS)
        for tensor in (LEFT, RIGHT, RESULT):
            place = _word(product, tensor)
            argument = (pointers + WORD * b.maximum(place, 0)).load(POINTER)
            (context + WORD * tensor).store(b.select(place < 0, scratch + ~place, argument))
        (context + WORD * 3).store(product)
        (context + WORD * 4).store(scratch)
        tasks = (
            _word(_group(product, BATCH), 0) * _blocks(product, ROWS) * _blocks(product, COLUMNS)
        )
        b.call(pool.load(POINTER), VOID, pool, b.symbol("task"), context, tasks, threads, watch)
        with b.when(_word(watch, STOP).differs(0)):
            b.give(INTERRUPTED)
    b.give(DONE)


def _emit_locate(b: Builder) -> None:
    """`locate(group, start, count, table)` lists each point's offset in each of the three tensors.

    The last point is repeated past the end, so that a partial tile reads only what exists.
    """
    group, start, count, table = b.arguments
    with b.loop(0, count) as n:
        rest = Variable(b.word(b.minimum(start + n, _word(group, 0) - 1)))
        offsets = [Variable(b.word(0)) for _ in (LEFT, RIGHT, RESULT)]
        with b.loop(0, _word(group, 1), carrying=[rest, *offsets]) as axis:
            words = group + WORD * (2 + generic.AXIS_WORDS * axis)
            extent = _word(words, 0)
            rest.value, index = rest.value // extent, rest.value % extent
            for tensor, offset in enumerate(offsets):
                offset.value += index * _word(words, 1 + tensor)
        for tensor, offset in enumerate(offsets):
            (table + WORD * (3 * n + tensor)).store(offset.value)


class _Task:
    def __init__(self, b: Builder, dtype: DType, target: Target) -> None:
        self.b, self.dtype = b, dtype
        self.tile = generic.tile_for(dtype, target)
        context, self.number, worker = b.arguments
        *self.tensors, self.product, scratch = (
            (context + WORD * n).load(POINTER) for n in range(5)
        )
        self.tables = [b.reserve(3 * WORD * BLOCK) for _ in (BATCH, ROWS, COLUMNS, DEPTH)]
        own, area = scratch + worker * generic.local_bytes(dtype), BLOCK * BLOCK
        self.blocks = [
            Address(own + n * area * dtype.size, dtype, area * dtype.real.size) for n in range(3)
        ]

    def emit(self) -> None:
        b, tile = self.b, self.tile
        across, down = (_blocks(self.product, group) for group in (COLUMNS, ROWS))
        self._locate(BATCH, self.number // across // down, 1, 1)
        height = self._locate(ROWS, self.number // across % down * BLOCK, BLOCK, tile.rows)
        width = self._locate(COLUMNS, self.number % across * BLOCK, BLOCK, tile.columns)
        with b.loop(0, _word(_group(self.product, DEPTH), 0), BLOCK) as start:
            depth = self._locate(DEPTH, start, BLOCK, 1)
            self._pack(LEFT, ROWS, height, tile.rows, depth)
            self._pack(RIGHT, COLUMNS, width, tile.columns, depth)
            with b.loop(0, width, tile.columns) as column, b.loop(0, height, tile.rows) as row:
                self._multiply(row, column, depth, b.word(start).equals(0))
        with b.loop(0, height) as row:
            line = self._start(RESULT).plus(self._offset(ROWS, row, RESULT))
            with b.loop(0, width) as column:
                total = self._in_block(RESULT, row * BLOCK + column).load(SCALAR)
                place = line.plus(self._offset(COLUMNS, column, RESULT))
                place.store(total, SCALAR)

    def _locate(self, group: int, start: Index, most: int, multiple: int) -> Value:
        """Fill a group's table, in whole tiles. Gives how many of its points exist."""
        b, words = self.b, _group(self.product, group)
        count = b.word(b.minimum(_word(words, 0) - start, most))
        padded = (count + (multiple - 1)) // multiple * multiple
        b.call(b.symbol("locate"), VOID, words, start, padded, self.tables[group])
        return count

    def _offset(self, group: int, point: Index, tensor: int) -> Value:
        return _word(self.tables[group], 3 * point + tensor)

    def _start(self, tensor: int) -> Address:
        return Address(self.tensors[tensor] + self._offset(BATCH, 0, tensor), self.dtype)

    def _in_block(self, tensor: int, element: Index) -> Address:
        block = self.blocks[tensor]
        return block.plus(element * block.dtype.real.size)

    def _pack(self, tensor: int, group: int, count: Value, side: int, depth: Value) -> None:
        b, start = self.b, self._start(tensor)
        with b.loop(0, count, side) as first:
            offsets = [self._offset(group, first + lane, tensor) for lane in range(side)]
            with b.loop(0, depth) as k:
                source = start.plus(self._offset(DEPTH, k, tensor))
                into = self._in_block(tensor, first * BLOCK + k * side)
                for lane, offset in enumerate(offsets):
                    element = source.plus(offset).load(SCALAR)
                    into.plus(lane * self.dtype.real.size).store(element, SCALAR)

    def _multiply(self, row: Index, column: Index, depth: Value, is_first: Value) -> None:
        b, (rows, lanes), size = self.b, self.tile, self.dtype.real.size
        width, zero = Width(lanes, lanes), Number.constant(b, self.dtype, 0, lanes)
        # Only a negative zero leaves every product as it is, where there is nothing to sum.
        start = (-zero).where(_word(_group(self.product, DEPTH), 1).equals(0), zero)
        corner = self._in_block(RESULT, row * BLOCK + column)
        places = [(i, j * lanes) for i in range(rows) for j in range(TILE_VECTORS)]
        homes = {(i, j): corner.plus((i * BLOCK + j) * size) for i, j in places}
        sums = {at: Total(start.where(is_first, homes[at].load(width))) for at in places}
        with b.loop(
            0, depth, carrying=[part for total in sums.values() for part in total.parts]
        ) as k:
            left = self._in_block(LEFT, row * BLOCK + k * rows)
            right = self._in_block(RIGHT, column * BLOCK + k * self.tile.columns)
            factors = [left.plus(i * size).load(SCALAR).splat(lanes) for i in range(rows)]
            vectors = {j: right.plus(j * size).load(width) for _, j in places[:TILE_VECTORS]}
            for i, j in places:
                sums[i, j].set(sums[i, j].get().plus_product(factors[i], vectors[j]))
        for at in places:
            homes[at].store(sums[at].get(), width)
