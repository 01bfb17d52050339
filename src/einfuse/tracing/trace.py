"""One run of a fused function's body. While it lasts, it takes every call in place of a framework."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from einfuse import formulas
from einfuse.errors import GradientError, TracingError
from einfuse.execute import constants
from einfuse.execute.frameworks import EXPORTERS, FOREIGN_RANK, Framework, framework_of, recorders
from einfuse.execute.site import Site
from einfuse.program.terms import MAX_NODES
from einfuse.tracing.extents import Extent
from einfuse.tracing.tape import Entry, Slot, detached, form_of, outcome
from einfuse.tracing.tracer import Tracer


class Trace:
    def __init__(self, framework: Framework, closely: bool) -> None:
        self.framework = framework
        """That of the arguments."""
        self._closely = closely
        """Whether to watch the arguments too, and the whole of large arrays, for changes."""
        self._recorders = recorders()
        self._join(framework)
        self._arguments: int | None = None
        self._stamps: dict[int, object] = {}
        self.entries: list[Entry] = []
        self.operands: list[Any] = []
        """The arguments, and then whatever the body captured, in the order of `inputs`."""
        self.inputs: list[Slot] = []
        self.written: dict[int, Tracer] = {}
        """By position, the operands that the body wrote to."""
        self.read_extents: dict[tuple[int, int], int] = {}
        """For a slot and an axis, the length that the body used as a number."""
        self._slots = 0
        self._tracers: dict[int, tuple[Any, Tracer]] = {}
        self._positions: dict[Tracer, int] = {}

    def _join(self, framework: Framework) -> None:
        """Promote, and record gradients, as this framework would from here on."""
        self._leader, self._promotion = framework, framework.promotion
        self._was_recording = framework.name in self._recorders

    def end_arguments(self) -> None:
        """Whatever is lifted after this is captured."""
        self._arguments = len(self.operands)

    def check_captured(self) -> None:
        for key in self._stamps:
            self._check_unchanged(key)

    def _check_unchanged(self, key: int) -> None:
        operand = self._tracers[key][0]
        if key in self._stamps and self._stamps[key] != framework_of(operand).stamp(
            operand, self._closely
        ):
            raise TracingError(
                "a fused function changed an array that it had used, and its kernel runs only "
                "afterwards; make a new array, or a temporary with ef.zeros"
            )

    def close(self) -> None:
        """Tracers refer to their trace, so let go of them, and of the operands, at once."""
        self._tracers, self._positions, self.written, self.operands = {}, {}, {}, []

    def lift(self, operand: Any, *, apart: bool = False) -> Tracer:
        """The tracer for an array or a number. An array gets the same one again, unless `apart`."""
        if isinstance(operand, Tracer):
            if operand._trace is not self:
                _refuse_stray()
            return operand
        operand = int(operand) if isinstance(operand, Extent) else operand
        is_number = type(operand) in constants.NUMBER_INPUTS
        if id(operand) in self._tracers:
            self._check_unchanged(id(operand))
            return self._tracers[id(operand)][1]
        framework, subject = framework_of(operand), "an operand of the fused function"
        array = (
            operand
            if is_number or hasattr(operand, "shape")
            else framework.readable(operand, subject)
        )
        shape = () if is_number else tuple(array.shape)
        slot = Slot(self._slots, form_of(framework_of(array).describe(array, subject), shape))
        self._slots += 1
        tracer = Tracer(self, slot)
        self._positions[tracer] = len(self.operands)
        # A list may be changed and used again, and an argument of a frozen function may be replaced.
        if not (is_number or apart or isinstance(operand, list)):
            self._tracers[id(operand)] = operand, tracer
            if self._closely or self._arguments is not None:
                self._stamps[id(operand)] = framework.stamp(operand, self._closely)
        if framework.rank > max(self._leader.rank, EXPORTERS.rank):
            self._join(framework)
        self.entries.append(None)
        self.inputs.append(slot)
        self.operands.append(operand if hasattr(operand, "__dlpack__") else array)
        return tracer

    def note_write(self, out: Any) -> None:
        if (position := self._positions.get(out)) is not None:
            if position >= (self._arguments or 0):
                # The write would happen only afterwards, unseen by the rest of the body.
                raise TracingError(
                    "a fused function can write only to its arguments and its temporaries; "
                    "pass this array as an argument, or make it with ef.zeros"
                )
            check_writable(self.operands[position])
            self.written[position] = out

    def intercept(self, site: Site, operands: Sequence[Any], out: Any) -> Any:
        if len(self.entries) > MAX_NODES:
            raise TracingError(
                f"the fused function has more than {MAX_NODES} operations, which is the limit"
            )
        slots = [self.lift(operand)._read() for operand in operands]
        target = None if out is None else self.lift(out)
        written = None if target is None else target._read().form
        program, forms = outcome(site, self._promotion, written, *[slot.form for slot in slots])
        if any(map(constants.may_not_fit, operands)):
            constants.check_integers(program, operands, self._promotion)
        if self._was_recording and not self._leader.is_recording():
            program = detached(program)
        self.entries.append((program, tuple([slot.number for slot in slots])))
        results = [
            Tracer(self, Slot(number, form)) for number, form in enumerate(forms, self._slots)
        ]
        self._slots += len(forms)
        if target is None or written is None:
            return results[0] if len(results) == 1 else tuple(results)
        target._write(self.intercept(formulas.cast(written.input.dtype), results, None)._read())
        return out


def check_writable(operand: Any) -> None:
    if getattr(operand, "requires_grad", False) and framework_of(operand).is_recording():
        raise GradientError("a fused function cannot write to an array that needs a gradient")
    framework_of(operand).writable(operand)


def _refuse_stray() -> NoReturn:
    raise TracingError(
        "a traced array was used outside the call of the fused function that made it"
    )


class _Strays(Framework):
    """Outside any trace, this is the framework of a tracer."""

    rank = FOREIGN_RANK + 2

    def intercept(self, site: Site, operands: Sequence[Any], out: Any) -> NoReturn:
        _refuse_stray()


FRAMEWORK = _Strays()
