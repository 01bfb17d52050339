"""Traces that are made to be looked at, and not for their results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from textwrap import indent
from typing import Any, cast

from einfuse.execute.binding import Options
from einfuse.execute.inspection import Inspection
from einfuse.execute.site import Site, site_of
from einfuse.program.graph import Program
from einfuse.tracing.dialect import describe
from einfuse.tracing.frames import line_of_body
from einfuse.tracing.handover import may_write
from einfuse.tracing.nesting import leaves, map_leaves
from einfuse.tracing.runner import Runner
from einfuse.tracing.spelling import Spelling
from einfuse.tracing.tape import Tape
from einfuse.tracing.trace import Trace
from einfuse.tracing.values import Value, real_of


@dataclass
class Report:
    """The kernels of one call, and its flushes, in order."""

    events: list[Inspection | str] = field(default_factory=list)

    @property
    def kernels(self) -> list[Inspection]:
        return [event for event in self.events if isinstance(event, Inspection)]

    def explain(self) -> str:
        if len(self.events) == len(self.kernels) == 1:
            return self.kernels[0].explain()
        counts: Counter[str] = Counter(
            [event if isinstance(event, str) else event.explain() for event in self.events]
        )
        lines, numbers = [], count(1)
        flushes = {event for event in self.events if isinstance(event, str)}
        for text, times in counts.items():
            again = f", {times} times" * (times > 1)
            lines.append(
                f"flush{again}: {text}"
                if text in flushes
                else f"kernel {next(numbers)}{again}:\n{indent(text, '  ')}"
            )
        return "\n".join(lines) or "no kernel: the function computes nothing"


class _Watcher(Runner):
    trace: Observed

    def _launch(self, tape: Tape, inputs: Sequence[Value], roots: Sequence[Value]) -> None:
        self._look(self._site(tape), tuple([value.array for value in inputs]))
        if not self.trace.is_dry:
            super()._launch(tape, inputs, roots)
        for root in roots if self.trace.is_dry else ():
            assert root.form.dialect
            root.settle(root.form.dialect.copy(root.form.blank))

    def launch(self, site: Site, operands: tuple[Any, ...]) -> Any:
        # The site may be for another machine.
        return site_of(cast("Program", site.formula))(operands)

    def store(self, site: Site, operands: tuple[Any, ...], out: Any) -> None:
        self._look(site, operands)
        self.trace.store(site_of(cast("Program", site.formula)), operands, out)

    def _look(self, site: Site, operands: tuple[Any, ...]) -> None:
        if self.trace.report is not None:
            self.trace.report.events.append(Inspection(site, operands))


class Observed(Trace):
    """Runs as any other, and reports what it does."""

    def __init__(
        self,
        body: Callable[..., Any],
        report: Report | None,
        options: Options | None = None,
        *,
        strict: bool = False,
    ) -> None:
        super().__init__(body, always=True, strict=strict)
        self.options, self.report, self.is_dry = options, report, False

    @property
    def runner(self) -> Runner:
        return _Watcher(self)

    def note(self, reason: str, *, is_for_write: bool = False) -> None:
        super().note(reason, is_for_write=is_for_write)
        if self.report is not None and not self.is_closed:
            self.report.events.append(f"{line_of_body()}: {reason}")

    def store(self, site: Site, operands: tuple[Any, ...], out: Any) -> None:
        site(operands, out)

    def origin(self) -> None:
        return None


class Rehearsal(Observed):
    """Changes no array that it is given, and computes only what a call of the library needs."""

    def finish(self) -> None:
        self.is_dry = True
        super().finish()

    def store(self, site: Site, operands: tuple[Any, ...], out: Any) -> None:
        self.skip_write(out)

    def write_by_library(
        self, spelling: Spelling, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        for target in leaves(kwargs.get("out", args[isinstance(args[0], str)])):
            self.skip_write(real_of(target))

    def skip_write(self, array: Any) -> None:
        """Told of each array that would have been written."""

    def ask_library(self, spelling: Spelling, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call that is not in the table may write to what it is given, so that is copied."""
        if spelling.operation and not may_write(spelling, kwargs):
            return spelling.function(*args, **kwargs)
        originals: dict[int, Any] = {}

        def spare(leaf: Any) -> Any:
            if (copy := copy_of(leaf)) is not leaf:
                originals[id(copy)] = leaf
            return copy

        copies, named = map_leaves(spare, (args, kwargs))
        result = spelling.function(*copies, **named)
        return originals.get(id(result), result)


def copy_of(leaf: Any) -> Any:
    form = describe(leaf)
    return form.dialect.copy(leaf) if form and form.dialect and form.dialect.is_mutable else leaf
