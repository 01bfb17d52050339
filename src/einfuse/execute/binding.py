"""Finds the kernel for a Program on particular layouts, and works out its arguments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

from einfuse.errors import AllocationError, TargetError
from einfuse.execute.variants import Specialiser, specialiser
from einfuse.memory import layouts
from einfuse.memory.devices import CPU, device_index
from einfuse.planning.signature import Layout
from einfuse.planning.sizes import evaluate
from einfuse.planning.target import Gpu, Settings, Target
from einfuse.program.dimensions import Dimensions
from einfuse.program.graph import Pointwise, Program
from einfuse.runtime import host, jit, pool
from einfuse.runtime.cuda.code import DeviceCode
from einfuse.runtime.cuda.device import get_device
from einfuse.runtime.kernels import Executable, Recipe

LONG_CALL_STEPS = 4096
"""A call whose extents multiply to more than this releases the GIL, and may use threads."""
SCRATCH_SHARE = 2
"""With no limit given, intermediates may take one part in this many of the machine's memory."""


uses_tf32 = False


class Options(NamedTuple):
    """The caller's say in planning."""

    target: Target | None = None
    schedule: str | None = None
    memory_limit: int | None = None
    by_value: tuple[int, ...] = ()
    may_start_generic: bool = True
    sharers: int = 1
    """How many calls like this one may be running at once, and so share the threads."""

    def on(self, gpu: Gpu, by_value: tuple[int, ...] = ()) -> Options:
        """For a call on a GPU. A target that was asked for must be one that it can run."""
        asked = self.target or gpu
        if not isinstance(asked, Gpu) or asked.capability > gpu.capability:
            raise TargetError(
                f"the operands are on an {gpu.name}, which cannot run code for {asked.name}"
            )
        if asked.name == gpu.name and not asked.is_present:
            # The device's own figures are better than those of a typical one.
            asked = gpu
        target = replace(asked, is_present=True, tf32=uses_tf32)
        return self._replace(target=target, by_value=by_value)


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
    """The address of the threads that run its stages; on a GPU, of their kernels."""


def find_specialiser(problem: Problem, options: Options) -> Specialiser:
    target, limit = options.target or host.find_target(), options.memory_limit
    if isinstance(target, Gpu):
        memory, threads = target.memory_bytes, target.processors
    else:
        memory, threads = host.memory_bytes(), max(pool.get_num_threads() // options.sharers, 1)
    limit = memory // SCRATCH_SHARE if limit is None else limit
    settings = Settings(target, threads, options.schedule, limit, options.by_value)
    return specialiser(*problem, settings)


def find_recipe(problem: Problem, kernels: Specialiser) -> tuple[Recipe, list[int]]:
    with jit.lock:
        return kernels.choose(problem.dimensions, problem.layouts)


def bind(problem: Problem, kernels: Specialiser, team: int | None = None) -> Binding:
    """`team` is the address of a pool to use in place of our own."""
    recipe, values = find_recipe(problem, kernels)
    executable = recipe.executable()
    *offsets, scratch = executable.requirements.offsets(partial(evaluate, values=values))
    if isinstance(executable.code, DeviceCode):
        return Binding(executable, values + offsets, scratch, False, executable.code.kernels)
    return bind_on_host(problem, executable, values + offsets, scratch, team)


def bind_on_host(
    problem: Problem, executable: Executable, sizes: list[int], scratch: int, team: int | None
) -> Binding:
    require_memory(scratch, "the scratch space for intermediates")
    is_long = prod([extent or 1 for extent in problem.dimensions.extents]) > LONG_CALL_STEPS
    if is_long and team is None:
        pool.the_pool().grow(executable.requirements.threads)
    return Binding(executable, sizes, scratch, is_long, team or pool.the_pool().address)


def require_memory(size: int, subject: str, device: str = CPU) -> None:
    if device == CPU:
        owner, memory = "this machine", host.memory_bytes()
    else:
        owner, memory = device, get_device(device_index(device)).target.memory_bytes
    if size > memory:
        raise AllocationError(f"{subject} needs {size:,} bytes, and {owner} has {memory:,}")


def overlap_spans(problem: Problem) -> list[int]:
    """For each argument, the bytes that it uses, and whether it may be the very same as `out`."""
    program, (*inputs, out) = problem.program, problem.layouts
    words = []
    for position, layout in enumerate(inputs):
        is_replaceable = layout == out and _is_read_in_place(program, position)
        words += [
            *(layouts.span(layout) if position in program.needed else (1 << 62, -1 << 62)),
            is_replaceable,
        ]
    return [*words, *layouts.span(out), False]


def _is_read_in_place(program: Program, position: int) -> bool:
    """Whether each element of an input goes only to the result's element in the same place."""
    reached = {position}
    for index in sorted(program.needed):
        if not reached.isdisjoint((node := program.nodes[index]).operands):
            if not isinstance(node, Pointwise):
                return False
            reached.add(index)
    return len(reached) > 1
