"""Looks into the kernel for a call, without running it."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from einfuse.codegen.kernel import emit_kernel
from einfuse.errors import ArgumentError
from einfuse.execute.binding import find_recipe
from einfuse.execute.frameworks import NUMPY, common_framework, framework_of
from einfuse.execute.site import Site, read_operands
from einfuse.memory import host as host_memory
from einfuse.memory.borrow import borrow
from einfuse.planning.explain import explain
from einfuse.planning.plan import Plan
from einfuse.planning.planner import make_plan
from einfuse.runtime import host, jit


class Inspection:
    def __init__(self, site: Site, operands: tuple[Any, ...]) -> None:
        # Only types, shapes and strides matter, so a tensor that needs a gradient is as good as any.
        kinds = list(map(framework_of, operands))
        arrays = [
            x if kind is NUMPY else host_memory.as_ndarray(borrow(x))
            for x, kind in zip(operands, kinds, strict=True)
        ]
        call = read_operands(common_framework(kinds), arrays, None, [NUMPY] * len(arrays))
        self._recipe, _ = find_recipe(site.check(call), site.options)

    def _compile(self) -> None:
        if self._recipe.settings.target.name in host.runnable_targets():
            self._recipe.executable()

    @cached_property
    def _plan(self) -> Plan:
        return make_plan(self._recipe.program, self._recipe.signature, self._recipe.settings)

    def explain(self) -> str:
        """The order of the steps, their fusion and schedules, and the flops and bytes."""
        return explain(self._plan)

    def source(self, language: str = "llvm") -> str:
        """The generated code, as `"llvm"` or `"asm"`."""
        if language not in ("llvm", "asm"):
            raise ArgumentError(f"a CPU kernel's source is 'llvm' or 'asm', not {language!r}")
        ir = emit_kernel(self._plan)
        return ir if language == "llvm" else jit.compile_assembly(ir, self._plan.target)
