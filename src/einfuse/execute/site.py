"""A call site: one computation with its options, ready for operands of any kind and shape."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from einfuse import dtypes
from einfuse.caches import budgeted
from einfuse.errors import ArgumentError, DTypeError, ShapeError
from einfuse.execute import constants
from einfuse.execute.binding import Options, Problem, overlap_spans, require_memory
from einfuse.execute.device import Launch, as_device_array, common_device
from einfuse.execute.frameworks import (
    RAW_VIEWS,
    Framework,
    as_array,
    common_framework,
    describe_all,
    framework_of,
    shape_of,
)
from einfuse.execute.launcher import PREPARED, Record, launcher, make_header, records, remember
from einfuse.execute.warmup import bind_new_call
from einfuse.memory import layouts
from einfuse.memory.devices import CPU
from einfuse.memory.view import RawView
from einfuse.planning.signature import Layout
from einfuse.program.dimensions import infer_dimensions
from einfuse.program.graph import Input, Program
from einfuse.program.terms import MAX_NODES, Graph, Term

type Formula = Callable[[Graph, Input | None], Sequence[Term]]
"""Gives the results, in terms of the graph's inputs. It is also told the type of `out`, if any."""


class _Tracing(threading.local):
    """Not a context variable, which a new thread may inherit."""

    trace: Any = None
    """While the body of a fused function runs, what the calls of our operations are to be given to."""


active = _Tracing()


class Call(NamedTuple):
    """Operands that the launcher can read, or raw views of device memory."""

    framework: Framework
    arrays: tuple[Any, ...]
    out: Any = None
    constants: tuple[tuple[int, Input], ...] = ()
    """The positions of those that came from numbers or sparse constants, and what they were."""


@dataclass(frozen=True, eq=False)
class Site:
    """Calling one gives its result, or a tuple of them if it has several."""

    formula: Formula | Program
    order: str = "C"
    casting: str = "same_kind"
    """For the cast of the result to `out`."""
    options: Options = field(default_factory=Options)
    autocasts: bool = False
    """Whether torch's autocast lowers its precision, as it does a matrix product's."""
    differentiates_writes: bool = False
    """Whether `out` may take a result that needs a gradient, as an in-place operation may in torch."""

    def __call__(self, operands: tuple[Any, ...], out: Any = None) -> Any:
        result = launcher().launch(self, operands, out)
        return self.run(operands, out) if result is None else result

    def run(self, operands: tuple[Any, ...], out: Any) -> Any:
        """The call that the launcher could not make alone."""
        if len(operands) > MAX_NODES:
            raise ArgumentError(f"there are {len(operands)} operands; the limit is {MAX_NODES}")
        if out is None and operands:
            if (result := framework_of(operands[0]).shortcut(self, operands)) is not None:
                return result
        kinds = [framework_of(operand) for operand in (*operands, out)]
        framework = common_framework(kinds)
        if (result := framework.intercept(self, operands, out)) is not None:
            return result
        call = read_operands(framework, operands, out, kinds)
        if any(map(constants.may_not_fit, operands)):
            constants.check_integers(self._program_for(call), operands, framework.promotion)
        result = self.execute(call)
        if out is None:
            return result
        kinds[-1].note_write(out)
        return out

    def execute(self, call: Call) -> Any:
        framework, arrays, out, known = call
        launch, token = launcher().launch, self.token(framework, known)
        result = launch(token, arrays, out)
        if result is None:
            places = [framework_of(x).device(x) for x in (*arrays, out) if x is not None]
            if any([place != CPU for place in places]):
                result = self._execute_on_device(call, places)
            else:
                problem = self.check(call)
                if out is None or _has_native_order(out):
                    result = launch(token, arrays, out, self._record(call, problem))
            if result is None:
                assert out is not None
                _write_through_temporary(self._program_for(call), call)
        return result

    def _execute_on_device(self, call: Call, places: Sequence[str]) -> Any:
        framework, token = call.framework, self.token(call.framework, call.constants)
        given = [*call.arrays, call.out][: len(places)]
        arrays = [
            as_device_array(x, framework, place) for x, place in zip(given, places, strict=True)
        ]
        described = list(map(_layout, arrays))
        key = (token, *places, *described)
        if (record := records.get(key)) is None:
            device = common_device(self._program_for(call), places, described)
            problem = self.check(call, device)
            launch = Launch(framework, problem, self.options, places, device)
            finish = (
                _each(list(map(framework.finisher, problem.layouts[len(places) :])))
                if call.out is None
                else None
            )
            remember(key, record := Record(PREPARED, launch, finish, token))
        if call.out is None and (native := launcher().key(token, tuple(arrays), None)):
            remember(native, record._replace(prepare=framework.guarded(record.prepare)))
        assert record.prepare is not None
        result = record.prepare(
            arrays[: len(call.arrays)], None if call.out is None else arrays[-1]
        )
        return record.finish(result) if record.finish else result

    def token(self, framework: Framework, known: tuple[tuple[int, Input], ...] = ()) -> object:
        """What the launcher knows a call by, beyond what it can see in the arrays."""
        if framework.is_native and not known:
            return self
        return _token(self, framework, framework.promotion, known)

    @budgeted(8192)
    def program(
        self, promotion: dtypes.Promotion, inputs: tuple[Input, ...], out: Input | None = None
    ) -> Program:
        if isinstance(self.formula, Program):
            program = self.formula
        else:
            graph = Graph(inputs, promotion)
            program = graph.finish(self.formula(graph, out))
        dtype = program.nodes[program.results[0]].dtype
        if out is not None and not dtypes.can_cast(dtype, out.dtype, self.casting):
            raise DTypeError(
                f"the result cannot be cast from {dtype} to {out.dtype} with casting={self.casting!r}"
            )
        return program

    def recorded_program(
        self, promotion: dtypes.Promotion, operands: Sequence[Any], values: Sequence[Any], out: Any
    ) -> Program:
        """For a framework that records the call. `values` are the operands as its own arrays."""
        pairs = zip(operands, values, strict=True)
        inputs = describe_all([x if constants.is_constant(x) else value for x, value in pairs])
        inputs = with_unit_axes(promotion, zip(inputs, map(shape_of, values), strict=True))
        program = self.program(promotion, inputs, None if out is None else describe_all([out])[0])
        constants.check_integers(program, operands, promotion)
        return program

    def _program_for(self, call: Call) -> Program:
        inputs = [Input(layout.dtype, len(layout.shape)) for layout in map(_layout, call.arrays)]
        for position, constant in call.constants:
            inputs[position] = constant
        out = None if call.out is None else Input(_layout(call.out).dtype, len(call.out.shape))
        promotion, shapes = call.framework.promotion, [array.shape for array in call.arrays]
        return self.program(
            promotion, with_unit_axes(promotion, zip(inputs, shapes, strict=True)), out
        )

    def check(self, call: Call, device: str = CPU) -> Problem:
        program, inputs = self._program_for(call), list(map(_layout, call.arrays))
        dimensions = infer_dimensions(program, [layout.shape for layout in inputs])
        if call.out is not None:
            out = _layout(call.out)
            check_out_shape(out.shape, dimensions.shape(program.results[0]))
            check_distinct_elements(out)
            return Problem(program, dimensions, [*inputs, out])
        results = []
        for node in program.results:
            shape, dtype = dimensions.shape(node), program.nodes[node].dtype
            require_memory(
                prod(shape) * dtype.size, f"the result, of shape {shape} and type {dtype},", device
            )
            results.append(
                layouts.dense(
                    dtype, shape, layouts.axis_order(self.order, node, dimensions, inputs)
                )
            )
        return Problem(program, dimensions, inputs + results)

    def _record(self, call: Call, problem: Problem) -> Record:
        framework, results = call.framework, problem.layouts[len(call.arrays) :]
        prepare = finish = None
        if call.out is None:
            prepare, finish = (
                _joined(list(map(framework.allocator, results))),
                _each(list(map(framework.finisher, results))),
            )
        binding, meter = bind_new_call(problem, self.options, framework.team())
        header = make_header(
            binding, len(results), () if call.out is None else overlap_spans(problem)
        )
        # The key holds the token's address, so the record must keep the token.
        token = self.token(framework, call.constants)
        record = Record(header, framework.guarded(prepare), finish, (token, binding))
        key = launcher().key(token, call.arrays, call.out)
        assert key is not None
        remember(key, record._replace(prepare=_metered(record.prepare, meter)) if meter else record)
        return record


def read_operands(
    framework: Framework, operands: Sequence[Any], out: Any, kinds: Sequence[Framework]
) -> Call:
    """`kinds` are the frameworks of the operands, and then of `out`."""
    arrays, known = [], []
    for position, operand in enumerate(operands):
        if type(operand) in constants.TYPES:
            known.append((position, constants.constant_input(operand)))
            arrays.append(constants.constant_array(operand))
        else:
            arrays.append(kinds[position].readable(operand, f"operand {position}"))
    return Call(
        framework, tuple(arrays), None if out is None else kinds[-1].writable(out), tuple(known)
    )


def with_unit_axes(
    promotion: dtypes.Promotion, operands: Iterable[tuple[Input, Sequence[int]]]
) -> tuple[Input, ...]:
    """Some inputs, given with their shapes, with as much of those as the result's type depends on."""
    return tuple(
        [
            replace(node, unit_axes=tuple([n for n, extent in enumerate(shape) if extent == 1]))
            if promotion.widens_lone_sums and not node.dtype.is_inexact
            else node
            for node, shape in operands
        ]
    )


@budgeted(8192)
def _token(*_: object) -> object:
    return object()


def check_out_shape(shape: Sequence[int], wanted: Sequence[int]) -> None:
    if tuple(shape) != tuple(wanted):
        raise ShapeError(f"out has shape {tuple(shape)}, but the result has shape {tuple(wanted)}")


def check_distinct_elements(out: Layout) -> None:
    if layouts.repeats_elements(out):
        raise ArgumentError(
            f"elements to be written share memory (the strides are {out.strides} bytes)"
        )


@budgeted(2048)
def site_of(program: Program) -> Site:
    return Site(program, casting="unsafe")


def results_of(program: Program, outcome: Any) -> tuple[Any, ...]:
    """What a call gave, as a tuple even if there is one result."""
    return (outcome,) if len(program.results) == 1 else tuple(outcome)


def run_on_views(program: Program, views: Sequence[RawView]) -> tuple[RawView, ...]:
    return results_of(
        program, site_of(program).execute(Call(RAW_VIEWS, tuple(map(as_array, views))))
    )


COPY = Site(lambda graph, _: graph.inputs, casting="unsafe")
ASSIGN = replace(COPY, differentiates_writes=True)


def _write_through_temporary(program: Program, call: Call) -> None:
    """For an `out` that overlaps an operand, or has the other byte order."""
    result = as_array(site_of(program).execute(Call(RAW_VIEWS, call.arrays)))
    if _has_native_order(call.out):
        COPY.execute(Call(RAW_VIEWS, (result,), call.out))
    else:
        COPY.execute(Call(RAW_VIEWS, (result,), call.out.view(call.out.dtype.newbyteorder())))
        call.out.byteswap(inplace=True)


def _joined(allocators: Sequence[Callable[..., Any]]) -> Callable[[Any, Any], Any]:
    return (
        allocators[0] if len(allocators) == 1 else lambda *_: tuple([make() for make in allocators])
    )


def _metered(
    prepare: Callable[[Any, Any], Any] | None, meter: Callable[[], bool]
) -> Callable[[Any, Any], Any]:
    allowed = prepare or (lambda _, out: out)
    return lambda operands, out: allowed(operands, out) if meter() else None


def _each(finishers: Sequence[Callable[[Any], Any] | None]) -> Callable[[Any], Any] | None:
    if len(finishers) == 1 or not any(finishers):
        return finishers[0]
    return lambda results: tuple(
        [f(r) if f else r for f, r in zip(finishers, results, strict=True)]
    )


def _has_native_order(array: Any) -> bool:
    return not isinstance(array, np.ndarray) or array.dtype.isnative


def _layout(array: Any) -> Layout:
    return framework_of(array).layout(array)
