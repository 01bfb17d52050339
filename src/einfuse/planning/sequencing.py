"""Fixes the order of a small call's arithmetic, so that any kernel for it gives the same bits.

Each product gets a path, and each sum adds its terms one by one. That leaves the planner less choice,
so it is done only where it costs next to nothing. It looks at this call's operands and nothing else.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

from einfuse.caches import budgeted
from einfuse.planning.network import Network, Pair
from einfuse.planning.signature import Layout
from einfuse.planning.stages.blocking import UNBLOCKED_SUM_FACTOR
from einfuse.planning.steps.order import EXHAUSTIVE_OPERANDS, first_path
from einfuse.planning.target import Gpu, Settings, Target
from einfuse.program import graph
from einfuse.program.dimensions import Dimensions
from einfuse.program.graph import Contraction, Label, Path, Program

MOST_WORK = 1 << 25
"""Multiply-adds. Past this, threads may need to share a sum, and caches to cut it."""
LARGEST_OPERAND = 1 << 20
"""Elements. A larger one comes from memory, and the order that it is read in matters."""
MOST_CHAINED_WORK = 1 << 20
"""The same for several products, whose order and fusion the planner would otherwise weigh."""
SMALL_PROBLEM = 64
"""A step of so few multiply-adds for each of a batch is as well done in order, whatever the batch."""
SHORT_SUM = 16
TINY_SUM, TINY_WORK = 64, 4096
"""A sum up to so long, in a step up to so large, takes less time than the call."""
WIDE_RUN = 16
"""So many results side by side fill a vector."""
REUSE = 8
"""An operand whose elements are each used so often repays being packed."""
LONGEST_SUM = 1 << 14
_ROOM_BYTES = 128 << 20
"""More scratch than so small a call has a use for."""


def sequenced(
    program: Program, dimensions: Dimensions, layouts: Sequence[Layout], settings: Settings
) -> Program | None:
    """The Program with nothing left that a plan could round differently, or None if that would cost."""
    positions = list(_sensitive(program, dimensions))
    if not positions:
        return program
    # Slices change the order of a sum too.
    is_cramped = settings.memory_limit is not None and settings.memory_limit < _ROOM_BYTES
    if isinstance(settings.target, Gpu) or settings.schedule or is_cramped:
        return None
    paths, work, steps = [], 0, 0
    for position in positions:
        node = program.nodes[position]
        if not isinstance(node, Contraction) or not _is_plain(node, program):
            return None
        shapes = list(map(dimensions.shape, node.operands))
        network = Network.of_node(node, shapes, dimensions.shape(position))
        network = replace(
            network, path=node.path or first_path(network.output, network.terms, network.sizes)
        )
        fastest = [
            _fastest_label(t, layouts, n, program)
            for t, n in zip(network.terms, node.operands, strict=True)
        ]
        fits = max(map(prod, shapes)) <= LARGEST_OPERAND
        is_batch = len(positions) == 1 and _is_batch_of_small_problems(network)
        for pair in network.steps:
            work, steps = work + network.volume(pair.labels), steps + 1
            is_small = is_batch or (
                fits and work <= (MOST_WORK if steps == 1 else MOST_CHAINED_WORK)
            )
            if not is_small or not _is_cheap_in_order(pair, network, fastest, settings.target):
                return None
        paths.append((position, network.path))
    return _with_paths(program, tuple(paths))


def _sensitive(program: Program, dimensions: Dimensions) -> Iterator[int]:
    """The nodes whose bits can depend on a plan."""
    for position in sorted(program.needed):
        node = program.nodes[position]
        if isinstance(node, graph.Scatter) and node.dtype.is_inexact:
            yield position
        elif isinstance(node, Contraction) and node.dtype.is_inexact:
            kept = {n for n, d in zip(node.output, dimensions.axes[position], strict=True) if d}
            sums = any(
                d and label not in kept
                for term, operand in zip(node.terms, node.operands, strict=True)
                for label, d in zip(term, dimensions.axes[operand], strict=True)
            )
            if sums or len(node.operands) > 2 or not _is_plain(node, program):
                yield position


def _is_plain(node: Contraction, program: Program) -> bool:
    is_sparse = any([getattr(program.nodes[n], "pattern", None) for n in node.operands])
    return not is_sparse and len(node.operands) <= EXHAUSTIVE_OPERANDS


def _is_batch_of_small_problems(network: Network) -> bool:
    batch = max(network.output, key=network.sizes.__getitem__, default=None)
    return all(
        network.volume(n for n in pair.labels if n != batch) <= SMALL_PROBLEM
        for pair in network.steps
    )


def _fastest_label(
    term: Sequence[Label], layouts: Sequence[Layout], node: int, program: Program
) -> Label | None:
    """The one that an operand is contiguous along. An intermediate is taken to be in C order."""
    if node >= len(program.inputs):
        return term[-1] if term else None
    dtype, shape, strides = layouts[node]
    axes = zip(term, shape, strides, strict=True)
    return next((label for label, n, stride in axes if n > 1 and stride == dtype.size), None)


def _is_cheap_in_order(
    pair: Pair, network: Network, fastest: Sequence[Label | None], target: Target
) -> bool:
    """Whether vectors would do as well along its results as along its sum."""
    depth = network.volume(label for label in pair.labels if label not in pair.kept)
    dtype = network.dtype.arithmetic
    if depth > (
        LONGEST_SUM if dtype == dtype.doubled else UNBLOCKED_SUM_FACTOR * target.single_sum_terms
    ):
        return False
    work = network.volume(pair.labels)
    if depth <= SHORT_SUM or (depth <= TINY_SUM and work <= TINY_WORK):
        return True
    largest = max(pair.one, pair.other, key=lambda n: network.volume(network.tensors[n]))
    if work >= REUSE * network.volume(network.tensors[largest]):
        return True
    label = fastest[largest] if largest < len(fastest) else None
    return label in pair.kept and network.sizes[label] >= WIDE_RUN


@budgeted(1024)
def _with_paths(program: Program, paths: tuple[tuple[int, Path | None], ...]) -> Program:
    nodes = list(program.nodes)
    for position, path in paths:
        nodes[position] = replace(nodes[position], path=path, in_order=True)  # type: ignore[call-arg]
    return Program(tuple(nodes), program.results)
