"""Works out what an operation gives, and asks the library whether it agrees.

The library is the authority on types, on the order of a result's axes, and on what is refused. So its
own function is tried on tiny arrays, once for each kind of call. Any doubt leaves the call to it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from einfuse.caches import budgeted
from einfuse.errors import EinfuseError
from einfuse.execute.frameworks import FOREIGN_RANK
from einfuse.execute.site import Site, with_unit_axes
from einfuse.memory import layouts
from einfuse.memory.devices import CPU
from einfuse.memory.view import RawView
from einfuse.ops.creation import full
from einfuse.ops.joining import FEW_BLOCKS
from einfuse.ops.views import written_through
from einfuse.program import graph
from einfuse.program.graph import Input, Program
from einfuse.program.shapes import Shape, infer_shapes
from einfuse.program.terms import Graph
from einfuse.tracing.dialect import Answer, Dialect
from einfuse.tracing.spelling import Spelling
from einfuse.tracing.values import Form, Outcome, form_of, fragment_of


class Refusal(Exception):
    """Why a call cannot be put off, as words to follow its name."""


class Question(NamedTuple):
    """A call, for the library to try."""

    call: Callable[..., Any]
    """Takes an array for each of the forms, and then for `out`; and None for each constant."""
    forms: Sequence[Form]
    out: Form | None
    given: Sequence[Form]
    """Those that the body passed. The rest carry sizes and positions."""

    @property
    def everything(self) -> Sequence[Form]:
        return [*self.forms, self.out] if self.out else self.forms


def leader_of(forms: Sequence[Form]) -> Dialect:
    """The dialect whose rules a call follows."""
    found = {form.dialect for form in forms if form.dialect}
    if not found:
        raise Refusal("was given no array")
    if len({d.framework for d in found if d.framework.rank == FOREIGN_RANK}) > 1:
        raise Refusal("mixes libraries")
    return max(found, key=lambda dialect: dialect.framework.rank)


def work_out(spelling: Spelling, site: Site, question: Question) -> tuple[Outcome, ...]:
    """An outcome for each result; or none, if the result is the first operand itself."""
    operation, forms, out = spelling.operation, question.forms, question.out
    assert operation
    dialect, device = leader_of(question.everything), _common_device(question.everything)
    program, shapes = _program(site, dialect.of_ours() if spelling.is_ours else dialect, forms, out)
    shows = operation.role in ("window", "view") and not spelling.is_ours
    meets_gradient = operation.gradient != "stops" and any([form.is_tracked for form in forms])
    # JAX does not show which arrays it is differentiating.
    if operation.gradient == "unknown" and (meets_gradient or not dialect.is_mutable):
        raise Refusal("has no derivative in einfuse")
    is_tracked = meets_gradient and dialect.framework.is_recording()
    if shows and meets_gradient and not is_tracked:
        raise Refusal("takes a view while gradients are off")

    # A temporary is an array of the arguments' own library, even if it has no axes.
    is_temporary = operation is full and dialect.has_arithmetic
    outcomes, ours = [], dialect if is_temporary else dialect.of_ours()
    results, doubts = program.results, tuple[int, ...]()
    if operation.has_doubt:
        if device != CPU:
            raise Refusal("may raise, which only its library can do on this device")
        results, doubts = results[:-1], results[-1:]
    if operation.needs_regular:
        question = question._replace(call=partial(_with_regular, question.call, forms[0]))
    for position, result in enumerate(results):
        dtype, shape = program.nodes[result].dtype, shapes[result]
        strides = layouts.dense(
            dtype, shape, range(len(shape))[:: -1 if site.order == "F" else 1]
        ).strides
        kind, described = (
            ours.kind_of_ours(len(shape) or is_temporary, dtype),
            Input(dtype, len(shape)),
        )
        form = form_of(
            ours, kind, described, shape, strides, device, is_tracked and dtype.is_inexact
        )
        fragment = fragment_of(
            _alone(program, result, *doubts, detaches=meets_gradient and not is_tracked)
        )
        role: Any = (
            "join"
            if operation.role == "join"
            and sum(f.dialect is dialect for f in forms) == len(forms) > FEW_BLOCKS
            else "value"
        )
        outcome = Outcome(
            operation.name,
            fragment,
            form,
            role,
            work=_work(program, shapes),
            can_fail=operation.can_fail or operation.has_doubt,
            has_doubt=operation.has_doubt,
        )
        if shows:
            outcome = _as_view(outcome, operation.role == "window", shapes, dialect, question)
        elif len(results) > 1 and not spelling.is_ours:
            outcome = _as_one_of_several(outcome, position, dialect, question)
        elif not spelling.is_ours:
            if (checked := _as_the_library_has_it(outcome, dialect, question)) is None:
                return ()
            outcome = checked
        outcomes.append(outcome)
    return tuple(outcomes)


def _program(
    site: Site, dialect: Dialect, forms: Sequence[Form], out: Form | None
) -> tuple[Program, list[Shape]]:
    if site.options.memory_limit is not None or site.order not in "CF":
        raise Refusal("has options of its own")
    promotion = dialect.framework.promotion
    try:
        inputs = with_unit_axes(promotion, [(form.input, form.shape) for form in forms])
        program = site.program(promotion, inputs, out.input if out else None)
        shapes = infer_shapes(program, [form.shape for form in forms])
    except (EinfuseError, TypeError, ValueError, IndexError) as error:
        raise Refusal(f"is not one that einfuse can do here ({error})") from None
    if out and out.shape != shapes[program.results[0]]:
        raise Refusal("writes to an array of another shape")
    return program, shapes


def _common_device(forms: Sequence[Form]) -> str:
    """A number on the host goes along with any device, as does an array that only gives a length."""
    held = {form.device for form in forms if form.device != CPU or any(form.strides)} - {""}
    if len(held) > 1:
        raise Refusal("mixes devices")
    return (
        held.pop()
        if held
        else max([form.device for form in forms if form.dialect is leader_of(forms)])
    )


def _work(program: Program, shapes: Sequence[Shape]) -> int:
    most = max(map(prod, shapes))
    for node in program.nodes:
        if isinstance(node, graph.Contraction):
            axes = [
                zip(term, shapes[n], strict=True)
                for term, n in zip(node.terms, node.operands, strict=True)
            ]
            most = max(most, prod({label: n for own in axes for label, n in own if n > 1}.values()))
    return most


def _ask(dialect: Dialect, question: Question, *, whole: bool) -> Answer:
    with np.errstate(all="ignore"):
        return dialect.ask(question.call, question.everything, whole=whole)


def _as_the_library_has_it(
    outcome: Outcome, dialect: Dialect, question: Question
) -> Outcome | None:
    try:
        found, relation = _ask(dialect, question, whole=False)
    except Exception as error:
        if dialect.has_arithmetic and {form.dialect for form in question.given} <= {dialect, None}:
            raise Refusal(f"is refused by its library ({error})") from None
        if outcome.has_doubt:
            raise Refusal("mixes libraries") from None
        return replace(outcome, is_extension=True)
    if question.out:
        return outcome
    if relation == "first":
        return None
    form = outcome.form
    if found is None or relation == "view" or not _agree(found, form, dialect):
        raise Refusal("gives something else in its library than it would in einfuse")
    strides = layouts.dense(form.input.dtype, form.shape, found.axis_order).strides
    given = form_of(
        dialect, found.kind, form.input, form.shape, strides, form.device, form.is_tracked
    )
    return replace(outcome, form=given)


def _as_one_of_several(
    outcome: Outcome, position: int, dialect: Dialect, question: Question
) -> Outcome:
    kinds = []

    def picked(*arrays: Any) -> Any:
        kinds.append(type(results := question.call(*arrays)))
        return results[position]

    checked = _as_the_library_has_it(outcome, dialect, question._replace(call=picked))
    if checked is None or checked.is_extension or not issubclass(kinds[0], tuple):
        raise Refusal("gives something else in its library than it would in einfuse")
    return replace(checked, packing=kinds[0])


def _with_regular(call: Callable[..., Any], form: Form, ones: Any, *others: Any) -> Any:
    """Make a call with positive definite matrices in place of its first miniature."""
    assert form.dialect
    matrices = form.dialect.copy(ones)
    for k in range(matrices.shape[-1]):
        matrices[..., k, k] = 4
    return call(matrices, *others)


def _agree(found: Form, ours: Form, dialect: Dialect) -> bool:
    shapes = [[min(extent, 2) for extent in form.shape] for form in (found, ours)]
    return found.dialect is dialect and found.input == ours.input and shapes[0] == shapes[1]


def _as_view(
    outcome: Outcome, is_window: bool, shapes: Sequence[Shape], dialect: Dialect, question: Question
) -> Outcome:
    form, program = outcome.form, outcome.fragment.program
    try:
        found = _ask(dialect, question, whole=True).form if dialect.has_known_views else None
    except Exception as error:
        raise Refusal(f"is refused by its library ({error})") from None
    if found is None or found.shape != form.shape or not _agree(found, form, dialect):
        raise Refusal("gives something else in its library than it would in einfuse")
    strides = _strides(program, shapes, question.forms[0]) if dialect.is_mutable else form.strides
    kinds = found.kind, question.forms[0].kind
    is_view = strides is not None and not any([issubclass(kind, np.generic) for kind in kinds])
    shown = form_of(
        dialect,
        found.kind,
        form.input,
        form.shape,
        strides or form.strides,
        form.device,
        form.is_tracked,
    )
    return replace(
        outcome,
        form=shown,
        role="window" if is_window else "view" if is_view else "value",
        is_view=is_view,
    )


def _strides(program: Program, shapes: Sequence[Shape], source: Form) -> tuple[int, ...] | None:
    """Those of a view, or None if it has to be a copy."""
    view: RawView | None = RawView(None, 0, *source.layout, False)  # type: ignore[arg-type]
    for node, shape in zip(program.nodes, shapes, strict=True):
        if view and isinstance(node, graph.Slice):
            view = view.sliced(node.window)
        elif view and isinstance(node, graph.Reshape):
            view = view.reshaped(shape)
        elif view and isinstance(node, graph.Contraction):
            view = view.permuted(node.output)
    return view.strides if view else None


@budgeted(2048)
def _alone(program: Program, result: int, *doubts: int, detaches: bool) -> Program:
    """One result, as the array would hold it: half precision is worked out in float32, and then rounded."""
    g = Graph(program.inputs)
    terms = g.include(program, g.inputs)
    term = terms[result]
    if term.dtype != term.dtype.arithmetic and not all(
        [_only_moves(n, program) for n in program.nodes]
    ):
        term = term.rounded(term.dtype)
    return g.finish([term.detach() if detaches else term, *[terms[n] for n in doubts]])


def _only_moves(node: graph.Node, program: Program) -> bool:
    if isinstance(node, graph.Contraction):
        is_alone = [program.nodes[n].dtype for n in node.operands] == [node.dtype]
        return is_alone and set(node.terms[0]) <= set(node.output)
    if isinstance(node, graph.Pointwise):
        return node.operation == "detach"
    return not isinstance(node, graph.Scatter | graph.Invert)


@budgeted(2048)
def put_outcome(views: tuple[Outcome, ...], base: Form, values: Form) -> Outcome:
    """For writing some values to a view of a view of a pending array."""
    is_partial = any(view.role == "window" for view in views)
    path = [view.fragment.program for view in views]
    assert base.dialect
    reads_base = is_partial and base.is_tracked and base.dialect.zeroes_overwritten
    program = written_through(path, base.input, values.input, reads_base=reads_base)
    try:
        infer_shapes(program, [base.shape, values.shape])
    except EinfuseError as error:
        raise Refusal(f"is not one that einfuse can do here ({error})") from None
    is_tracked = base.is_tracked or (values.is_tracked and base.input.dtype.is_inexact)
    form = form_of(
        base.dialect, base.kind, base.input, base.shape, base.strides, base.device, is_tracked
    )
    return Outcome("put", fragment_of(program), form, "put" if is_partial else "value")


@budgeted(1024)
def copy_outcome(source: Form, into: Form) -> Outcome:
    return Outcome("copy", fragment_of(Program((source.input,), (0,))), into)


@budgeted(1024)
def tracked(view: Outcome) -> Outcome:
    """The same view, of an array that has come to need a gradient."""
    form = view.form
    return replace(
        view,
        form=form_of(
            form.dialect, form.kind, form.input, form.shape, form.strides, form.device, True
        ),
    )
