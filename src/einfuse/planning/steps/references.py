"""Where a node's elements lie in an array. Slices, transposes and most reshapes only change this."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from einfuse.dtypes import DType
from einfuse.planning.plan import Buffer, View
from einfuse.planning.sizes import Size
from einfuse.planning.steps.step import Position, Value, stored
from einfuse.program.dimensions import Run
from einfuse.program.graph import Label, Span, Window

type Moves = dict[int, Size]
"""How far one step along an axis moves along each axis of an array."""


@dataclass(eq=False)
class Array:
    """An argument, whose one axis counts bytes, or an intermediate, whose axes are its labels."""

    dtype: DType
    buffer: Buffer | None = None
    whole: Value | None = None
    _values: dict[object, Value] = field(default_factory=dict)


class Reference(NamedTuple):
    array: Array
    axes: tuple[Moves, ...]
    offsets: Moves

    def sliced(self, window: Window, starts: Sequence[int]) -> Reference:
        axes: list[Moves] = []
        offsets, remaining = self.offsets, iter(zip(self.axes, starts, strict=True))
        for entry in window:
            moves, start = ({}, 0) if entry is None else next(remaining)
            offsets = total([offsets, scaled(moves, start)])
            if not isinstance(entry, int):
                axes.append(scaled(moves, entry.step or 1) if isinstance(entry, Span) else {})
        return Reference(self.array, tuple(axes), offsets)

    def reshaped(
        self, runs: Sequence[Run], before: Sequence[Size], after: Sequence[Size]
    ) -> Reference | None:
        """The same elements in another shape, if each run of axes is evenly spaced."""
        axes: list[Moves] = [{} for _ in after]
        for old, new in runs:
            for outer, inner in pairwise(old):
                if self.axes[outer] != scaled(self.axes[inner], before[inner]):
                    return None
            moves = self.axes[old[-1]]
            for axis in reversed(new):
                axes[axis], moves = moves, scaled(moves, after[axis])
        return Reference(self.array, tuple(axes), self.offsets)

    def moves_by_label(self, labels: Sequence[Label | None]) -> dict[Label, Moves]:
        """An axis with no label has size 1, and a repeated label walks a diagonal."""
        found: dict[Label, Moves] = {}
        for label, moves in zip(labels, self.axes, strict=True):
            if label is not None:
                found[label] = total([found.get(label, {}), moves])
        return found

    def value(self, moves: dict[Label, Moves]) -> Value:
        """The value that these labels walk. Equal ones are the same object."""
        array = self.array
        key = (
            frozenset((label, *sorted(step.items())) for label, step in moves.items()),
            *self.offsets.items(),
        )
        if key not in array._values:
            array._values[key] = self._new_value(moves)
        return array._values[key]

    def _new_value(self, moves: dict[Label, Moves]) -> Value:
        array, whole = self.array, self.array.whole
        if array.buffer is not None:
            strides = {label: step.get(0, 0) for label, step in moves.items()}
            return stored(View(array.buffer, array.dtype, strides, offset=self.offsets.get(0, 0)))
        assert whole is not None
        index: dict[Label, Position] = {
            axis: (
                self.offsets.get(axis, 0),
                {label: step[axis] for label, step in moves.items() if axis in step},
            )
            for axis in whole.labels
        }
        if len(moves) == len(index) and all(
            position == (0, {axis: 1}) for axis, position in index.items()
        ):
            return whole
        return Value(array.dtype, tuple(moves), None, whole, index)


def scaled(moves: Moves, factor: Size) -> Moves:
    return total([{axis: step * factor for axis, step in moves.items()}])


def total[Key](terms: Iterable[dict[Key, Size]]) -> dict[Key, Size]:
    result: dict[Key, Size] = {}
    for term in terms:
        for key, size in term.items():
            result[key] = result.get(key, 0) + size
    return {key: size for key, size in result.items() if size != 0}
