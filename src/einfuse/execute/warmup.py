"""Decides when a call is worth a kernel of its own.

A program that makes many different contractions in a rush would spend its time compiling. So those
start on the generic kernel, and each gets its own once it has cost as much as compiling would.
The two give the same bits, so the clock decides nothing but speed.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache
from math import inf
from time import monotonic

from einfuse.codegen.cpu.generic import emit_generic
from einfuse.codegen.cpu.kernel import ENTRY
from einfuse.dtypes import DType
from einfuse.execute.binding import Binding, Options, Problem, bind, bind_on_host, find_specialiser
from einfuse.execute.variants import Learner, Specialiser
from einfuse.planning.cpu import generic
from einfuse.planning.network import Network
from einfuse.planning.plan import Requirements
from einfuse.planning.target import Target
from einfuse.runtime import jit, support
from einfuse.runtime.kernels import Executable

COMPILE_CYCLES = 120_000_000
"""For each pair of operands."""
EXPECTED_CALLS = 32
"""A call is compiled at once if it would pay for that when repeated so often."""
RUSH_CALLS, RUSH_GAP_SECONDS = 3, 0.1
"""A rush is more than so many new calls, each this soon after the last. Each pause takes one off."""

_rush, _last_new_call = 0, -inf


def bind_new_call(
    problem: Problem, options: Options, team: int | None
) -> tuple[Binding, Callable[[], bool] | None]:
    """With the generic kernel comes a meter. Run it before each call, and bind again once it says no."""
    global _rush, _last_new_call  # noqa: PLW0603
    with jit.lock:
        is_soon = monotonic() - _last_new_call < RUSH_GAP_SECONDS
        _rush = min(_rush + 1, RUSH_CALLS + 1) if is_soon else max(_rush - 1, 1)
        kernels = find_specialiser(problem, options)
        may_wait = options.may_start_generic and _rush > RUSH_CALLS and options.memory_limit is None
        is_allowed = may_wait and os.environ.get("EINFUSE_GENERIC") != "0"
        found = _bind_generic(problem, kernels, team) if is_allowed else None
        found = found or (bind(problem, kernels, team), None)
        _last_new_call = monotonic()
        return found


def _bind_generic(
    problem: Problem, kernels: Specialiser, team: int | None
) -> tuple[Binding, Callable[[], bool] | None] | None:
    program, layouts = kernels.program, problem.layouts
    network = Network.of(program, [layout.shape for layout in layouts[: len(program.inputs)]])
    if network is None or network.sparse or not isinstance(kernels, Learner):
        return None
    if kernels.has(problem.dimensions, layouts):
        return None
    target = kernels.settings.target
    if (call := generic.describe(network, layouts, target, kernels.settings.threads)) is None:
        return None
    price = COMPILE_CYCLES * len(network.pairs)

    def meter() -> bool:
        kernels.generic_cycles += call.cycles
        return kernels.generic_cycles < price

    if call.cycles * EXPECTED_CALLS > price or not meter():
        kernels.generic_cycles = 0
        return None
    code = _code(network.dtype, target)
    needs = Requirements((), (), 0, call.threads, tuple(range(len(layouts))))
    executable = Executable(code.address(ENTRY), needs, code)
    return bind_on_host(problem, executable, call.sizes, call.scratch_bytes, team), meter


@cache
def _code(dtype: DType, target: Target) -> jit.Code:
    return support.load_routines(emit_generic(dtype, target))
