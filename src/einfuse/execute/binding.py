"""Finds the kernel for a Program on particular layouts, and works out its arguments."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import NamedTuple

from einfuse.errors import AllocationError
from einfuse.execute.variants import specialiser
from einfuse.planning.signature import Layout
from einfuse.planning.sizes import evaluate
from einfuse.planning.target import Settings, Target
from einfuse.program.dimensions import Dimensions
from einfuse.program.graph import Program
from einfuse.runtime import host, jit, pool
from einfuse.runtime.kernels import Executable, Recipe

LONG_CALL_STEPS = 4096
"""A call whose extents multiply to more than this releases the GIL, and may use threads."""
SCRATCH_SHARE = 2
"""With no limit given, intermediates may take one part in this many of the machine's memory."""


class Options(NamedTuple):
    """The caller's say in planning."""

    target: Target | None = None
    schedule: str | None = None
    memory_limit: int | None = None


class Problem(NamedTuple):
    """A call that has passed every check. Its layouts are the inputs', then the results'."""

    program: Program
    dimensions: Dimensions
    layouts: Sequence[Layout]


class Binding(NamedTuple):
    executable: Executable
    sizes: list[int]
    scratch_bytes: int
    is_long: bool
    pool: int


def find_recipe(problem: Problem, options: Options) -> tuple[Recipe, list[int]]:
    limit = (
        host.memory_bytes() // SCRATCH_SHARE
        if options.memory_limit is None
        else options.memory_limit
    )
    settings = Settings(
        options.target or host.find_target(), pool.get_num_threads(), options.schedule, limit
    )
    with jit.lock:
        return specialiser(problem.program, settings).choose(problem.dimensions, problem.layouts)


def bind(problem: Problem, options: Options, team: int | None = None) -> Binding:
    """`team` is the address of a pool to use in place of our own."""
    recipe, values = find_recipe(problem, options)
    executable = recipe.executable()
    *offsets, scratch = executable.requirements.offsets(partial(evaluate, values=values))
    require_memory(scratch, "the scratch space for intermediates")
    is_long = prod([extent or 1 for extent in problem.dimensions.extents]) > LONG_CALL_STEPS
    if is_long and team is None:
        pool.the_pool().grow(executable.requirements.threads)
    return Binding(executable, values + offsets, scratch, is_long, team or pool.the_pool().address)


def require_memory(size: int, subject: str) -> None:
    if size > host.memory_bytes():
        raise AllocationError(
            f"{subject} needs {size:,} bytes, and this machine has {host.memory_bytes():,}"
        )
