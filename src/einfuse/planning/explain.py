"""Describes a Plan for people."""

from __future__ import annotations

from einfuse.planning.plan import Nest, Operation, Plan, Stage
from einfuse.planning.sizes import expected


def explain(plan: Plan) -> str:
    """The order of the steps, how they are fused and scheduled, and what they cost."""
    needs = plan.requirements
    shared = sum(max(map(expected, slot)) for slot in needs.slots)
    lines = [
        f"target {plan.target.name}, up to {needs.threads} threads",
        f"{plan.flops:,} flops, {plan.bytes_moved:,} bytes read and written",
        f"scratch: {shared:,} bytes shared, {needs.local_bytes:,} bytes a thread",
    ]
    for number, stage in enumerate(plan.stages, 1):
        fused = f", {len(stage.steps)} steps fused" if len(stage.steps) > 1 else ""
        lines.append(f"stage {number}: {stage.schedule}{fused}")
        lines += [f"  {step}" for step in stage.steps]
        lines += _loops(stage, plan)
    return "\n".join(lines)


def _loops(stage: Stage, plan: Plan) -> list[str]:
    opening: list[str] = []
    closing: list[str] = []
    for depth, level in enumerate(stage.levels):
        indent = "  " * (depth + 2)
        opening += [indent + _operation(operation) for operation in level.before]
        closing[:0] = [indent + _operation(operation) for operation in level.after]
        for loop in stage.loops[depth : depth + 1]:
            extent = (
                f"{expected(loop.extent)}{'' if isinstance(loop.extent, int) else ' (variable)'}"
            )
            shared = "" if loop.max_parts == 1 else ", on threads"
            shared += f" in {loop.max_parts} partial sums" if loop.splits_sum else ""
            name = plan.names[loop.label]
            opening.append(f"{indent}for {name} to {extent} in blocks of {loop.block}{shared}:")
    return opening + closing


def _operation(operation: Operation) -> str:
    names = {"argument": "memory", "shared": "shared", "local": "cache"}
    into, *sources = (names[view.buffer.space] for view in operation.views)
    route = f"{', '.join(sources) or 'zero'} -> {into}"
    if not isinstance(operation, Nest):
        return f"transpose {route}"
    verb = "multiply" if len(sources) > 1 else "sum" if operation.summed else "copy"
    axes = [*operation.kept, *(axis for axis in operation.summed if axis.lanes)]
    tile = [
        f"{axis.unroll}x{axis.lanes} lanes" if axis.lanes > 1 else str(axis.unroll)
        for axis in axes
        if axis.unroll > 1 or axis.lanes > 1
    ]
    along = " along the sum" if any(axis.lanes > 1 for axis in operation.summed) else ""
    return f"{verb} {route}, tile {' by '.join(tile) or 1}{along}"
