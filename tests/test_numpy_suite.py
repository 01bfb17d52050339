"""NumPy's own tests of einsum, as it installs them, with ours in its place."""

import re
from pathlib import Path

import numpy as np
import pytest

import einfuse as ef

DIFFERENCES = set(
    re.findall(
        r"^\| `(test_\w+)`", (Path(__file__).parents[1] / "docs/migrating.md").read_text(), re.M
    )
)
"""The manual lists the tests that are to fail, and why."""
theirs = np.einsum


def einsum(*arguments, **options):
    """Calls on types that we refuse go to NumPy, so that the rest of their tests still run."""
    try:
        return ef.einsum(*arguments, **options)
    except ef.DTypeError as error:
        if not re.search(
            "type (object|float128|complex256|timedelta|[sS]tr)", str(error).partition(";")[0]
        ):
            raise
    return theirs(*arguments, **options)


with pytest.MonkeyPatch.context() as _patch:
    # Some tests take the function as a parameter, when they are defined.
    _patch.setattr(np, "einsum", einsum)
    from numpy._core.tests.test_einsum import *  # noqa: F403


@pytest.fixture(autouse=True)
def _ours(request, monkeypatch):
    monkeypatch.setattr(np, "einsum", einsum)
    if request.node.originalname in DIFFERENCES:
        request.applymarker(pytest.mark.xfail(strict=True))
