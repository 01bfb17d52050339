"""Proposes contraction orders. The planner prices each, with its fusion and schedules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from einfuse.planning.steps import Space, Value
from einfuse.program.graph import Path

# The exact searches take exponential time, so each has a largest number of operands.
EXHAUSTIVE_OPERANDS = 8
DYNAMIC_OPERANDS = 12

ELEMENT_WEIGHTS = (3, 32)
"""What an element of an intermediate costs, in multiply-adds: in cache, and in memory."""


def propose_paths(result: Value, operands: Sequence[Value], space: Space) -> list[Path]:
    if len(operands) <= 2:
        return [(tuple(range(len(operands))),)] if operands else [()]
    from opt_einsum import paths

    terms: list[Any] = [frozenset(operand.labels) for operand in operands]
    problem: tuple[Any, Any, Any] = (terms, frozenset(result.labels), space.sizes)
    searches: list[Any] = [paths.greedy]
    if len(operands) <= DYNAMIC_OPERANDS:
        outer = len(operands) <= EXHAUSTIVE_OPERANDS
        searches[:0] = [
            paths.DynamicProgramming(minimize=f"combo-{weight}", search_outer=outer)
            for weight in ELEMENT_WEIGHTS
        ]
    return list(dict.fromkeys(tuple(map(tuple, search(*problem))) for search in searches))
