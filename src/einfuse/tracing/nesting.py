"""Things inside nested lists, tuples and dicts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import is_
from typing import Any

from einfuse.tracing.reach import NUMBERS


def rebuilt(model: tuple[Any, ...], items: Sequence[Any]) -> tuple[Any, ...]:
    """A tuple of another's type, which may be a named tuple or one of torch's."""
    return packed(type(model), items)


def packed(kind: Any, items: Sequence[Any]) -> tuple[Any, ...]:
    return kind._make(items) if hasattr(kind, "_make") else kind(items)  # type: ignore[no-any-return]


def is_plain_tuple(item: object) -> bool:
    kind = type(item)
    return kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "__match_args__"))


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A part in which no leaf changes is given back as it is."""
    kind = type(tree)
    if kind in NUMBERS:
        return function(tree)
    if kind is list or is_plain_tuple(tree):
        items = [map_leaves(function, item) for item in tree]
        return (
            tree if all(map(is_, items, tree)) else items if kind is list else rebuilt(tree, items)
        )
    if issubclass(kind, dict):
        items = [map_leaves(function, item) for item in tree.values()]
        if all(map(is_, items, tree.values())):
            return tree
        changed = tree.copy()
        changed.update(zip(tree, items, strict=True))
        return changed
    if kind is slice:
        ends = tree.start, tree.stop, tree.step
        return tree if (items := map_leaves(function, ends)) is ends else slice(*items)
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(lambda leaf: found.append(leaf) or leaf, tree)  # type: ignore[func-returns-value]
    return found
