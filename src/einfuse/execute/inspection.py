"""Looks into the kernel for a call, without running it."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from einfuse.codegen.cpu.kernel import emit_kernel
from einfuse.codegen.gpu.launches import emit_launches
from einfuse.errors import ArgumentError
from einfuse.execute.binding import find_recipe, find_specialiser
from einfuse.execute.device import common_device, is_uniform
from einfuse.execute.frameworks import NUMPY, as_array, common_framework, framework_of
from einfuse.execute.site import Site, read_operands
from einfuse.memory.borrow import borrow
from einfuse.memory.devices import CPU, device_index
from einfuse.planning.explain import explain
from einfuse.planning.plan import Plan
from einfuse.planning.target import Gpu
from einfuse.runtime import host, jit
from einfuse.runtime.cuda.device import get_device


class Inspection:
    def __init__(self, site: Site, operands: tuple[Any, ...]) -> None:
        # Only types, shapes and strides matter, so a tensor that needs a gradient is as good as any.
        kinds = list(map(framework_of, operands))
        arrays = [
            x if kind is NUMPY else as_array(borrow(x))
            for x, kind in zip(operands, kinds, strict=True)
        ]
        call = read_operands(common_framework(kinds), arrays, None, list(map(framework_of, arrays)))
        places = [framework_of(array).device(array) for array in call.arrays]
        device, options = max(places, default=CPU), site.options
        if options.target is not None:
            # It may be for a machine other than this one.
            device = CPU
        problem = site.check(call, device)
        inputs = problem.layouts[: len(places)]
        numbers = tuple(
            n for n, place in enumerate(places) if place == CPU and is_uniform(inputs[n])
        )
        if common_device(problem.program, places, inputs) == device != CPU:
            options = options.on(get_device(device_index(device)).target, numbers)
        elif isinstance(options.target, Gpu):
            options = options._replace(by_value=numbers)
        self._recipe, self._symbols = find_recipe(problem, find_specialiser(problem, options))

    def compile(self) -> None:
        if host.is_runnable(self._recipe.settings.target):
            self._recipe.executable()

    @cached_property
    def plan(self) -> Plan:
        with jit.lock:
            return self._recipe.plan()

    def explain(self) -> str:
        return explain(self.plan, self._symbols)

    def source(self, language: str) -> str:
        plan = self.plan
        is_gpu = isinstance(plan.target, Gpu)
        if language not in (languages := ["llvm", "asm", *["ptx"] * is_gpu]):
            raise ArgumentError(
                f"the source for {plan.target.name} is {' or '.join(map(repr, languages))}, not {language!r}"
            )
        ir = emit_launches(plan).device if is_gpu else emit_kernel(plan)
        return ir if language == "llvm" else jit.compile_assembly(ir, plan.target)
