"""Describes a Plan for people."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from math import prod

from einfuse.planning.plan import Barrier, Gemm, Item, Nest, Operation, Plan, Repeat, Stage
from einfuse.planning.sizes import Size, evaluate
from einfuse.planning.target import Gpu

type Value = Callable[[Size], int]


def explain(plan: Plan, symbols: Sequence[int]) -> str:
    """The order of the steps, how they are fused and scheduled, and what they cost."""
    needs, value = plan.requirements, partial(evaluate, values=symbols)
    shared = needs.offsets(value)[-2]
    target, scratch = f"target {plan.target.name}", f"scratch: {shared:,} bytes"
    if not isinstance(plan.target, Gpu):
        target += f", up to {needs.threads} threads"
        scratch += f" shared, {needs.local_bytes:,} bytes a thread"
    lines = [
        target,
        f"{value(plan.flops):,} flops, {value(plan.bytes_moved):,} bytes read and written",
        scratch,
    ]
    return "\n".join([*lines, *_items(plan.items, plan, value, count(1))])


def _items(
    items: Sequence[Item], plan: Plan, value: Value, numbers: Iterator[int]
) -> Iterator[str]:
    for item in items:
        if isinstance(item, Repeat):
            yield f"for each of {item.count} slices of {item.name}:"
            yield from (f"  {line}" for line in _items(item.items, plan, value, numbers))
        elif isinstance(item, Stage):
            fused = f", {len(item.steps)} steps fused" if len(item.steps) > 1 else ""
            if item.threads > 1:
                fused += f", {item.threads} threads and {item.local_bytes:,} shared bytes a block"
            yield f"stage {next(numbers)}: {item.schedule}{fused}"
            yield from (f"  {step}" for step in item.steps)
            yield from _loops(item, plan, value)


def _loops(stage: Stage, plan: Plan, value: Value) -> list[str]:
    opening: list[str] = []
    closing: list[str] = []
    for depth, level in enumerate(stage.levels):
        indent = "  " * (depth + 2)
        opening += [indent + _operation(operation, plan, value) for operation in level.before]
        closing[:0] = [indent + _operation(operation, plan, value) for operation in level.after]
        for loop in stage.loops[depth : depth + 1]:
            extent = f"{value(loop.extent)}{'' if isinstance(loop.extent, int) else ' (variable)'}"
            shared = "" if loop.max_parts == 1 else ", on threads"
            shared += f" in {loop.max_parts} partial sums" if loop.splits_sum else ""
            name = plan.names[loop.label]
            opening.append(f"{indent}for {name} to {extent} in blocks of {loop.block}{shared}:")
    return opening + closing


def _operation(operation: Operation, plan: Plan, value: Value) -> str:
    if isinstance(operation, Barrier):
        return "barrier"
    if isinstance(operation, Gemm):
        sizes = operation.batch, operation.rows, operation.depth, operation.columns
        return "{} of {} by {} by {}".format(*map(value, sizes))
    names = {"argument": "memory", "shared": "shared", "local": "cache", "private": "registers"}
    if isinstance(plan.target, Gpu):
        names |= {"shared": "scratch", "local": "shared"}
    into, *sources = (names[view.buffer.space] for view in operation.views)
    route = f"{', '.join(sources) or 'constant'} -> {into}"
    if not isinstance(operation, Nest):
        return f"transpose {route}"
    verb = "multiply" if len(sources) > 1 else "sum" if operation.summed else "copy"
    verb = verb if operation.body is None else type(operation.body).__name__.lower()
    axes = [*operation.kept, *(axis for axis in operation.summed if axis.lanes)]
    tile = [
        f"{axis.unroll}x{axis.lanes} lanes" if axis.lanes > 1 else str(axis.unroll)
        for axis in axes
        if axis.unroll > 1 or axis.lanes > 1
    ]
    along = " along the sum" if any(axis.lanes > 1 for axis in operation.summed) else ""
    if (threads := prod(axis.threads for axis in operation.summed)) > 1:
        along = f", {threads} threads a sum"
    return f"{verb} {route}, tile {' by '.join(tile) or 1}{along}"
