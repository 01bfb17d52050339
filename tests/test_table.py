"""The table of operations is whole, and the manual lists it."""

import operator
from functools import reduce
from pathlib import Path

import array_api_strict
import jax
import jax.extend
import numpy as np
import pytest
import scipy.special
import torch

import einfuse as ef
from einfuse.ops import listing
from einfuse.ops.table import OPERATIONS

HOMES = {
    "numpy": (np, np.ndarray),
    "torch": (torch, torch.Tensor),
    "standard": (array_api_strict, type(array_api_strict.asarray(0))),
    "scipy": (scipy.special, None),
    "ef": (ef, ef.Tensor),
}


def exists(prefix, name):
    if prefix == "operator":
        return hasattr(operator, f"__{name}__")
    if prefix == "lax":
        return hasattr(jax.lax, f"{name}_p") or hasattr(jax.extend.core.primitives, f"{name}_p")
    module, kind = HOMES[prefix]
    owner = kind if name[0] == "." else module
    return (
        reduce(lambda x, part: getattr(x, part, None), name.lstrip(".").split("."), owner)
        is not None
    )


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_spelling_names_something(name):
    for spelling in OPERATIONS[name].spelled.split():
        prefix, _, word = spelling.rpartition(":")
        homes = [prefix] if prefix else ["numpy", "torch", "standard"]
        assert any(exists(home, word) for home in homes), spelling


def test_the_manual_lists_the_table():
    page = Path(__file__).parents[1] / "docs/operations.md"
    assert page.read_text() == listing.page(), (
        "run: python -m einfuse.ops.listing > docs/operations.md"
    )
