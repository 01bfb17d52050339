"""A function in a user's file, with arguments from the command line, run plain and fused."""

from __future__ import annotations

import re
import runpy
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import einfuse as ef
from einfuse import dtypes
from einfuse.cli import timing
from einfuse.errors import ArgumentError, EinfuseError
from einfuse.tracing.dialect import dialect_of
from einfuse.tracing.nesting import leaves

TOLERANCE = {2: 5e-2, 4: 3e-4, 8: 1e-8}
"""By the bytes in a real number, about the square root of its precision, since sums are reordered."""
_SHAPE = re.compile(r"(\w+=)?([1-9]\d*x(?:\d+x)*\d*)")


class Gain(NamedTuple):
    plain: float
    fused: float
    first_call: float
    flushes: list[str]


@dataclass(frozen=True)
class UserFunction:
    name: str
    body: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def read(cls, target: str, words: Sequence[str], dtype: str) -> UserFunction:
        path, _, name = target.rpartition(":")
        if not Path(path).is_file():
            raise ArgumentError(f"there is no file {path}")
        sys.path.insert(0, str(Path(path).resolve().parent))
        with _blaming(path):
            names = runpy.run_path(path)
        if not callable(function := names.get(name)):
            raise ArgumentError(f"{path} has no function {name!r}")
        rng, kind = np.random.default_rng(0), dtypes.parse(dtype).numpy
        scope = {
            "np": np,
            "rng": rng,
            **names,
            "_random": lambda n: np.asarray(rng.random(n), kind),
        }
        with _blaming("an argument"):
            call = ", ".join(map(_expression, words))
            args, kwargs = eval(f"(lambda *args, **kwargs: (args, kwargs))({call})", scope)
        return cls(name, ef.fuse(function).body, args, kwargs)

    def race(self, progress: timing.Progress) -> Gain:
        # Each has its own arguments, since the function may write to them.
        fused, given = ef.fuse(self.body), [deepcopy((self.args, self.kwargs)) for _ in range(2)]
        progress("running it plain")
        with _blaming(self.name):
            expected = _finished(self.body, *given[0])
        progress("compiling")
        start = time.perf_counter()
        found = _finished(fused, *given[1])
        first_call = time.perf_counter() - start
        if not _agree((found, given[1]), (expected, given[0])):
            raise EinfuseError(
                f"{self.name} gave other values when fused; "
                "unless it is random, has state or magnifies rounding, please report this"
            )
        ours, theirs = timing.race(
            {"fused": lambda: _finished(fused, *given[1])},
            {"plain": lambda: _finished(self.body, *given[0])},
            progress,
        )
        report = fused.explain(*self.args, **self.kwargs).splitlines()
        flushes = [line for line in report if line.startswith("flush")]
        return Gain(theirs["plain"], ours["fused"], first_call, flushes)


def _expression(word: str) -> str:
    if not (match := _SHAPE.fullmatch(word)):
        return word
    shape = [int(extent) for extent in match[2].split("x") if extent]
    return f"{match[1] or ''}_random({shape})"


@contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ArgumentError(f"{culprit} raised {type(error).__name__}: {error}") from error


def _finished(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """JAX returns before its work is done."""
    result = function(*args, **kwargs)
    return sys.modules["jax"].block_until_ready(result) if "jax" in sys.modules else result


def _agree(found: Any, expected: Any) -> bool:
    for ours, theirs in zip(*map(_numbers, (found, expected)), strict=True):
        held = dtypes.parse(theirs.dtype)
        rounding = TOLERANCE[held.real.size] if held.is_inexact else 0
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        if not np.allclose(ours, theirs, 0, rounding * float(largest), equal_nan=True):
            return False
    return True


def _numbers(nest: Any) -> list[Any]:
    arrays = [x.detach().cpu() if hasattr(x, "cpu") else x for x in leaves(nest)]
    return [np.asarray(x) for x in arrays if dialect_of(x) or isinstance(x, float | int)]
