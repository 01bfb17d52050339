"""Checks einfuse and every installed peer on one contraction, and then times them."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod, sqrt
from typing import Any

import numpy as np
import opt_einsum

from einfuse import dtypes
from einfuse.cli import peers, timing
from einfuse.cli.case import Array, Case
from einfuse.cli.timing import Call, Progress
from einfuse.errors import EinfuseError

TOLERANCE = {2: 2e-2, 4: 2e-5, 8: 1e-12}
"""Of the largest error over the largest value, by the bytes in a real number."""


@dataclass(frozen=True)
class Outcome:
    ours: dict[str, float]
    theirs: dict[str, float]
    first_call: float
    left_out: dict[str, str]
    """Peers that failed, and how."""

    @property
    def peer(self) -> str:
        return min(self.theirs, key=self.theirs.__getitem__)


def checker(case: Case, arrays: list[Array]) -> Callable[[Any], bool]:
    """Says whether a result is within rounding of one that NumPy computes in double precision."""
    dtype = dtypes.BY_NAME[case.dtype]
    wide = [array.astype(dtype.doubled.numpy) for array in arrays]
    path = peers.best_path(case.subscripts, wide)
    expected = np.asarray(opt_einsum.contract(case.subscripts, *wide, optimize=path))
    if not dtype.is_inexact:
        return lambda result: np.array_equal(result, expected)
    # A lone sum may happen to cancel.
    typical = sqrt(prod(n for label, n in case.sizes.items() if label not in case.output))
    return closeness(expected, dtype, typical)


def closeness(expected: Array, dtype: dtypes.DType, typical: float = 0) -> Callable[[Any], bool]:
    limit = TOLERANCE[dtype.real.size] * max(np.abs(expected).max(), typical)

    def is_right(result: Any) -> bool:
        found = np.asarray(result).astype(expected.dtype)
        # Half precision overflows, where it has to.
        rounded = np.where(np.isinf(found), expected.astype(dtype.numpy), expected)
        return found.shape == expected.shape and np.allclose(found, rounded, 0, limit)

    return is_right


def contest(
    case: Case,
    arrays: list[Array],
    ours: Mapping[str, Call],
    *,
    compiled: bool = False,
    progress: Progress = str,
) -> Outcome:
    """With `compiled`, torch.compile is one of the peers."""
    progress("compiling")
    time.sleep(timing.QUIET_SECONDS)
    start = time.perf_counter()
    next(iter(ours.values()))()
    first_call = time.perf_counter() - start
    progress("checking against NumPy")
    is_right = checker(case, arrays)
    for name, call in ours.items():
        if not is_right(call()):
            raise EinfuseError(
                f"the result through {name} is wrong, for {case}; please report this"
            )

    rivals, left_out = {}, {}
    for library, contenders in peers.installed(compiled=compiled).items():
        progress(f"checking {library}")
        try:
            for name, call in contenders(case, arrays):
                if is_right(call()):
                    rivals[name] = call
                else:
                    left_out[name] = "its result is not close enough"
        except Exception as error:
            left_out[library] = " ".join(f"{error!r:.120}".split())
    return Outcome(*timing.race(ours, rivals, progress), first_call, left_out)
