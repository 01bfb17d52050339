"""Cuts a contraction into slices that run one after another, so that its intermediates are smaller."""

from __future__ import annotations

from collections.abc import Sequence
from math import isqrt, log

from einfuse.planning.steps.step import Space, Step
from einfuse.program.graph import Label

CANDIDATE_VALUES = 3
"""Labels to slice are sought in this many of the largest intermediates."""


def choose_slices(steps: Sequence[Step], space: Space, budget: int) -> dict[Label, int]:
    """Blocks that divide some labels' extents, and bring the intermediates of a tree within budget.

    Each round cuts the label that frees most memory for the least work repeated.
    """
    blocks: dict[Label, int] = {}
    sizes = dict(space.sizes)
    read = {factor: n for n, step in enumerate(steps) for factor in step.factors}
    lives = [(step.result, range(n, read[step.result] + 1)) for n, step in enumerate(steps[:-1])]
    trial = Space(space.extents, space.names, sizes)

    def bytes_of(labels: Sequence[Label]) -> int:
        return trial.volume(labels) * steps[-1].dtype.doubled.size

    def peak() -> tuple[int, int]:
        """The most that is held at once, and the sum of all that ever is."""
        changes = [0] * (len(steps) + 1)
        for value, life in lives:
            changes[life.start] += bytes_of(value.labels)
            changes[life.stop] -= bytes_of(value.labels)
        # A sum over slices may be totalled apart from the result.
        held = most = bytes_of(result) if set(blocks) - set(result) else 0
        for change in changes:
            held += change
            most = max(most, held)
        return most, most + sum(bytes_of(value.labels) for value, _ in lives)

    def work() -> int:
        repeats = space.volume(blocks) // trial.volume(blocks)
        return repeats * sum(trial.volume(step.labels) + 100 for step in steps)

    result = steps[-1].result.labels
    while (now := peak())[0] > budget:
        largest = sorted((value.labels for value, _ in lives), key=bytes_of)[-CANDIDATE_VALUES:]
        before, options = work(), []
        for label in {
            label for labels in (*largest, result) for label in labels if sizes[label] > 1
        }:
            old, was = sizes[label], dict(blocks)
            sizes[label] = blocks[label] = _divisor(
                space.sizes[label], old // min(now[0] // (budget + 1) + 2, 8)
            )
            freed = log((now[1] + 1) / (peak()[1] + 1))
            options.append((freed / (log(work() / before) + 0.02), label, sizes[label]))
            sizes[label], blocks = old, was
        if not options:
            break
        _, label, block = max(options)
        sizes[label] = blocks[label] = block
    return blocks


def _divisor(extent: int, most: int) -> int:
    """The largest divisor of `extent` that is at most `most`."""
    small = [n for n in range(1, isqrt(extent) + 1) if extent % n == 0]
    return max(n for n in (*small, *(extent // n for n in small)) if n <= max(most, 1))
