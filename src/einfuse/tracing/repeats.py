"""Finds the loops in a long run of operations, so that one kernel can serve every pass."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

FEWEST_PASSES = 4
LONGEST_PASS = 128
"""Operations. It is also the length of the pieces that a run with no loop is cut into."""
HEAVY, PIECE = 96, 24
"""A loop is cut if it weighs more than the first, into pieces that weigh about the second."""
LONG_RUN = 400


class Loop(NamedTuple):
    start: int
    period: int
    passes: int


def loops(kinds: Sequence[Hashable]) -> Iterator[Loop]:
    """From the left, each stretch that repeats, with the period that covers most of it."""
    numbers: dict[Hashable, int] = {}
    text = [numbers.setdefault(kind, len(numbers)) for kind in kinds]
    start = 0
    while start < len(text):
        best = Loop(start, 1, 1)
        for period in range(1, min(LONGEST_PASS, (len(text) - start) // FEWEST_PASSES) + 1):
            if text[start + period] == text[start] and (
                best.passes == 1 or period % best.period or period >= best.period * best.passes
            ):
                end = start + period
                while end < len(text) and text[end] == text[end - period]:
                    end += 1
                passes = (end - start) // period
                if passes >= FEWEST_PASSES and passes * period > best.passes * best.period:
                    best = Loop(start, period, passes)
        if best.passes > 1:
            yield best
        start += best.period * best.passes


def cuts(kinds: Sequence[Hashable], weights: Sequence[int], *, always: bool = False) -> list[int]:
    """Where to end each piece but the last. Light loops are left whole, unless `always`."""
    found = []
    for start, period, passes in loops(kinds):
        weight = sum(weights[start : start + period])
        if always or weight * passes > HEAVY:
            together = 1 if always else max(PIECE // weight, 1)
            whole = start + passes // together * together * period
            found += [
                *range(start, whole, together * period),
                *range(whole, start + passes * period + 1, period),
            ]
    ends = sorted({0, *found, len(kinds)})
    for start, end in pairwise(ends):
        found += range(start, end, LONGEST_PASS) if end - start > LONG_RUN else ()
    return sorted(set(found) - {0, len(kinds)})


def until_next_pass(kinds: Sequence[Hashable]) -> int:
    """How many more operations end the pass that a run stops in; or 0, if it is in no loop."""
    for start, period, passes in list(loops(kinds))[-1:]:
        if (left := len(kinds) - start - period * passes) < period:
            return -left % period
    return 0
