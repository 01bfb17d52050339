"""Arrays inside nested lists, tuples and dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from einfuse.execute.frameworks import NUMPY, framework_of


def is_array(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray):
        return True
    return not isinstance(leaf, str | bytes | type) and framework_of(leaf) is not NUMPY


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)([map_leaves(function, item) for item in tree])
    if isinstance(tree, tuple) and hasattr(tree, "_make"):
        return tree._make([map_leaves(function, item) for item in tree])
    return function(tree)


def leaves(tree: Any) -> Iterator[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return iter(found)
