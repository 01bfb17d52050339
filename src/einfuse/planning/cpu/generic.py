"""Describes a contraction to the generic kernel, which takes every size and stride as an argument.

The kernel does a list of batched matrix products. Each of the four loops of one is a group of labels.
It adds terms one by one, as a kernel for a sequenced Program does, so the two give the same bits.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from einfuse.dtypes import DType
from einfuse.planning.network import Network
from einfuse.planning.signature import Layout
from einfuse.planning.sizes import ceil_div, round_up
from einfuse.planning.target import CACHE_LINE, Target
from einfuse.program.graph import Label, Labels

BLOCK = 128
"""Each side of the block that one task makes, and the terms that it adds at a time."""
TILE_VECTORS = 2
MAX_OPERANDS, MAX_AXES = 8, 8

BATCH, ROWS, COLUMNS, DEPTH = range(4)
LEFT, RIGHT, RESULT = range(3)
AXIS_WORDS = 4
"""An extent, and a stride in each of the three tensors."""
GROUP_WORDS = 2 + AXIS_WORDS * MAX_AXES
"""A volume, a number of axes, and the axes from the innermost."""
PRODUCT_WORDS = 3 + 4 * GROUP_WORDS
"""Where the three tensors are, and the groups. A place is an argument's position, or the bitwise
complement of an offset into the scratch."""
COUNT, THREADS, PRODUCTS = range(3)
"""The kernel's sizes are the numbers of products and of threads, and then the products."""

_MOVE_CYCLES, _DIVISION_CYCLES, _CALL_CYCLES = 2, 12, 4000


class Tile(NamedTuple):
    rows: int
    lanes: int

    @property
    def columns(self) -> int:
        return TILE_VECTORS * self.lanes


def tile_for(dtype: DType, target: Target) -> Tile:
    """One that takes half of the registers."""
    return Tile(target.registers // (2 * TILE_VECTORS * dtype.parts), target.lanes(dtype))


def local_bytes(dtype: DType) -> int:
    """One thread's scratch: a block of each factor, and one of totals."""
    return 3 * BLOCK * BLOCK * dtype.size


class Description(NamedTuple):
    sizes: list[int]
    scratch_bytes: int
    threads: int
    cycles: float


class _Tensor(NamedTuple):
    place: int
    strides: Counter[Label]


def describe(
    network: Network, layouts: Sequence[Layout], target: Target, threads: int
) -> Description | None:
    """`layouts` are the operands' and then the result's. Gives None if the kernel cannot do it."""
    dtype, sizes = network.dtype, network.sizes
    is_uniform = {layout.dtype for layout in layouts} == {dtype} == {dtype.arithmetic}
    if not is_uniform or 0 in sizes.values() or not 1 < len(network.terms) <= MAX_OPERANDS:
        return None
    *tensors, last = (
        _Tensor(position, _strides(labels, layouts[position].strides))
        for position, labels in enumerate((*network.terms, network.output))
    )
    scratch, words, cycles, most_tasks = threads * local_bytes(dtype), [], float(_CALL_CYCLES), 1
    for pair in network.pairs:
        if pair is network.pairs[-1]:
            result = last
        else:
            dense = [dtype.size * network.volume(pair.kept[n + 1 :]) for n in range(len(pair.kept))]
            result = _Tensor(~scratch, _strides(pair.kept, dense))
            scratch += round_up(dtype.size * network.volume(pair.kept), CACHE_LINE)
        tensors.append(result)
        labels = [label for label in pair.labels if sizes[label] > 1]
        three, groups = _arrange(tensors[pair.one], tensors[pair.other], result, labels, dtype)
        if max(map(len, groups)) > MAX_AXES or not _rounds_alike(three, groups, dtype):
            return None
        words += [tensor.place for tensor in three]
        for group in groups:
            axes = [
                n for label in group for n in (sizes[label], *[t.strides[label] for t in three])
            ]
            words += [network.volume(group), len(group), *axes]
            words += [0] * (AXIS_WORDS * MAX_AXES - len(axes))
        tasks, each = _price(network, groups, tile_for(dtype, target))
        cycles += ceil_div(tasks, threads) * each
        most_tasks = max(most_tasks, tasks if tasks * each > target.task_cycles else 1)
    threads = min(threads, most_tasks)
    return Description([len(network.pairs), threads, *words], scratch, threads, cycles)


def _strides(labels: Labels, strides: Sequence[int]) -> Counter[Label]:
    found: Counter[Label] = Counter()
    for label, stride in zip(labels, strides, strict=True):
        found[label] += stride
    return found


def _arrange(
    left: _Tensor, right: _Tensor, result: _Tensor, labels: Sequence[Label], dtype: DType
) -> tuple[tuple[_Tensor, ...], list[list[Label]]]:
    """Puts the result's innermost label among the columns, and orders the results as memory is."""
    kept = sorted((n for n in labels if n in result.strides), key=lambda n: abs(result.strides[n]))
    batch = [label for label in kept if label in left.strides and label in right.strides]
    free = [label for label in kept if label not in batch]
    # A complex multiply-add rounds differently with its factors swapped.
    if free and free[0] in left.strides and dtype.parts == 1:
        left, right = right, left
    rows, columns = ([label for label in free if label in side.strides] for side in (left, right))
    depth = sorted((label for label in labels if label not in kept), reverse=True)
    return (left, right, result), [batch, rows, columns, depth]


def _rounds_alike(
    three: Sequence[_Tensor], groups: Sequence[Sequence[Label]], dtype: DType
) -> bool:
    """A plan sums a label that only one factor moves along first, and fuses nothing with no sum."""
    is_shared = all(tensor.strides[label] for tensor in three[:RESULT] for label in groups[DEPTH])
    return is_shared and (dtype.parts == 1 or bool(groups[DEPTH]))


def _price(network: Network, groups: Sequence[Sequence[Label]], tile: Tile) -> tuple[int, float]:
    """The number of tasks, and the cycles that each takes."""
    batch, height, width, depth = map(network.volume, groups)
    blocks = [ceil_div(extent, BLOCK) for extent in (height, width)]
    rows, columns = (
        round_up(ceil_div(extent, count), side)
        for extent, count, side in zip(
            (height, width), blocks, (tile.rows, tile.columns), strict=True
        )
    )
    products = rows * columns * depth * network.dtype.parts**2 / (2 * tile.lanes)
    moves = (rows + columns) * depth + rows * columns
    divisions = sum(len(g) * n for g, n in zip(groups, (1, rows, columns, depth), strict=True))
    return batch * prod(blocks), products + _MOVE_CYCLES * moves + _DIVISION_CYCLES * divisions
