"""Stand-ins that reach a kernel or a borrower directly, as after their call has returned."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from einfuse.execute.frameworks import FOREIGN_RANK, Framework, framework_of
from einfuse.execute.site import Site
from einfuse.program.graph import Input
from einfuse.tracing.spelling import Spelling
from einfuse.tracing.values import StandIn, real_of


class _Strays(Framework):
    name = "a stand-in"
    rank = FOREIGN_RANK + 2

    def intercept(self, site: Site, operands: Sequence[Any], out: Any) -> Any:
        trace = next(x for x in (*operands, out) if isinstance(x, StandIn))._recorder
        return trace.call(Spelling("a kernel", site, writes=out is not None), (operands, out), {})

    def describe(self, operand: Any, subject: str) -> Input:
        return framework_of(array := real_of(operand)).describe(array, subject)

    def readable(self, operand: Any, subject: str) -> Any:
        return framework_of(array := real_of(operand)).readable(array, subject)


FRAMEWORK = _Strays()
