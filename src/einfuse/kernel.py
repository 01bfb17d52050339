"""`compile`, and the Kernel that it gives: a computation that can be called and looked into."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

from einfuse.codegen.kernel import emit_kernel
from einfuse.errors import ArgumentError
from einfuse.execute.site import Site
from einfuse.functions import find_site
from einfuse.planning.explain import explain
from einfuse.planning.plan import Plan
from einfuse.planning.planner import make_plan
from einfuse.planning.schedules import SCHEDULES
from einfuse.runtime import host, jit


class Kernel:
    """A compiled computation. Operands unlike those that it was compiled for get more code."""

    def __init__(self, site: Site, operands: tuple[Any, ...]) -> None:
        self._site = site
        self._recipe, _ = site.recipe(site.check(site.read(operands)))
        if self._recipe.settings.target.name in host.runnable_targets():
            self._recipe.executable()

    def __call__(self, *operands: Any, out: Any = None) -> Any:
        return self._site(operands, out)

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


def compile(
    subscripts: Any,
    /,
    *operands: Any,
    target: str | None = None,
    schedule: str | None = None,
    **options: Any,
) -> Kernel:
    """Compile an einsum for operands like these, without running it.

    Args:
        subscripts: As for `einsum`.
        *operands: Examples. Only their types, shapes and strides are used.
        target: `"avx512"`, `"avx2"`, `"sse2"` or `"neon"`; by default, this processor.
        schedule: Use `"lanes"`, `"tiles"` or `"stream"` wherever it applies, to compare them.
        **options: `dtype`, `order`, `casting`, `optimize` and `memory_limit`, as for `einsum`.
    """
    if schedule is not None and schedule not in SCHEDULES:
        raise ArgumentError(f"there is no schedule {schedule!r}; they are {', '.join(SCHEDULES)}")
    site, operands = find_site(subscripts, operands, **options)
    return Kernel(replace(site, target=host.find_target(target), schedule=schedule), operands)
