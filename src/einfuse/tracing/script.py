"""A frozen body: the calls that it made, with copies of what it captured, ready to be made again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property
from typing import Any, NamedTuple

from einfuse.errors import TracingError
from einfuse.lazy import load
from einfuse.tracing.nesting import is_plain_tuple, rebuilt


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for an argument, a constant or a step's result; or for one extent of a shape in that."""

    number: int
    axis: int | None = None


class Step(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    """The slots to fill, nested as the result is."""
    recording: tuple[tuple[str, bool], ...] = ()
    """By the module of its dialect, each library whose recording of gradients the body had changed."""


class Mismatch(TracingError):
    """A size that the body used as a number is not what it was."""


@dataclass
class Script:
    arguments: int
    steps: list[Step] = field(default_factory=list)
    constants: dict[int, Any] = field(default_factory=dict)
    """By slot. Those that need a gradient are the very arrays."""
    sizes: dict[int, dict[int, int]] = field(default_factory=dict)
    """For a slot that holds a shape, the extents that the body used as numbers."""
    returned: Any = None

    def play(self, *arrays: Any) -> Any:
        """Takes the arguments, and then the constants."""
        slots = dict(zip([*range(self.arguments), *self.constants], arrays, strict=True))

        def fill(leaf: Any) -> Any:
            if type(leaf) is not Slot:
                return leaf
            return slots[leaf.number] if leaf.axis is None else slots[leaf.number][leaf.axis]

        for (function, args, kwargs, result, recording), spent in zip(
            self.steps, self._spent, strict=True
        ):
            given, named = map_parts(fill, args), kwargs and map_parts(fill, kwargs)
            if recording:
                with ExitStack() as stack:
                    for home, is_on in recording:
                        stack.enter_context(load(home).DIALECT.recording(is_on))
                    self._store(slots, result, function(*given, **named))
            else:
                self._store(slots, result, function(*given, **named))
            del given, named
            for number in spent:
                del slots[number]
        return map_parts(fill, self.returned)

    def _store(self, slots: dict[int, Any], where: Any, found: Any) -> None:
        if type(where) is Slot:
            slots[where.number] = found
            for axis, size in self.sizes.get(where.number, {}).items():
                if found[axis] != size:
                    raise Mismatch(
                        f"a frozen function used the size {size} as a number, and the values have made it {found[axis]}"
                    )
        elif isinstance(where, list | tuple):
            if len(where) != len(found):
                raise Mismatch(
                    f"a call in a frozen function gave {len(where)} results, and now gives {len(found)}"
                )
            for inner, item in zip(where, found, strict=True):
                self._store(slots, inner, item)

    @cached_property
    def _spent(self) -> list[list[int]]:
        """For each step, the slots that nothing later uses. A stand-in that is let go need not be computed."""
        last = {
            slot.number: n for n, step in enumerate(self.steps) for slot in _slots_in(step[1:4])
        }
        spent: list[list[int]] = [[] for _ in self.steps]
        for number in last.keys() - {slot.number for slot in _slots_in(self.returned)}:
            spent[last[number]].append(number)
        return spent


def map_parts(function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of some nested containers, slices and dataclasses, with other leaves."""
    kind = type(tree)
    if kind is Slot:
        return function(tree)
    if kind is tuple or kind is list:
        return kind([map_parts(function, item) for item in tree])
    if issubclass(kind, dict):
        changed = tree.copy()
        changed.update([(key, map_parts(function, item)) for key, item in tree.items()])
        return changed
    if kind is slice:
        return slice(*map_parts(function, (tree.start, tree.stop, tree.step)))
    if is_plain_tuple(tree):
        return rebuilt(tree, [map_parts(function, item) for item in tree])
    if is_dataclass(kind):
        changed = copy(tree)
        for name in [each.name for each in fields(kind)]:
            object.__setattr__(changed, name, map_parts(function, getattr(tree, name)))
        return changed
    return function(tree)


def parts_of(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_parts(found.append, tree)
    return found


def _slots_in(tree: Any) -> Sequence[Slot]:
    return [leaf for leaf in parts_of(tree) if type(leaf) is Slot]
