"""Folds pointwise steps into the steps that read them, so that their results stay in registers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from einfuse.planning.bodies import Apply, Constant, Expression, applications
from einfuse.planning.steps.products import is_product
from einfuse.planning.steps.step import Step, Value

MAX_PRODUCT_FACTORS = 4
"""More factors in a sum save a trip through scratch, and crowd the registers."""
MAX_FACTORS, MAX_OPERATIONS = 16, 32


def inline(steps: Sequence[Step]) -> list[Step]:
    readers = Counter(factor.owner for step in steps for factor in step.factors)
    makers: dict[Value, Step] = {}
    result = []
    for step in steps:
        for factor in step.factors if step.is_plain else ():
            maker = makers.get(factor)
            if maker and factor in step.factors and _is_worthwhile(maker, step, readers[factor]):
                readers[factor] -= step.factors.count(factor)
                step = _substituted(step, maker)
        result.append(step)
        if step.result.is_movable and step.is_plain and not step.summed:
            makers[step.result] = step
    return _without_unread(result)


def _without_unread(steps: Sequence[Step]) -> list[Step]:
    read: set[object] = set()
    kept = []
    for step in reversed(steps):
        if step.result.view is not None or step.limit is not None or step.result.owner in read:
            read.update(factor.owner for factor in step.factors)
            kept.append(step)
    return kept[::-1]


def _is_worthwhile(maker: Step, step: Step, readers: int) -> bool:
    if step.is_sequential and step.body is None and len(step.factors) > 1:
        # That would change which of its multiplications is fused with the sum.
        return False
    if not maker.labels and not maker.factors:
        return step.body is not None or not step.summed
    # A step that reads a value twice, as a square does, computes it once: LLVM sees to that.
    uses = step.factors.count(maker.result)
    factors = len(step.factors) + len(maker.factors) - uses
    operations = sum(1 for body in (*[maker.body] * uses, step.body) for _ in applications(body))
    # Each of the maker's results must be needed once, or it would be computed again and again.
    return (
        readers == uses
        and (uses == 1 or not is_product(maker))
        and len(maker.labels) == len(step.labels)
        and set(step.summed) <= {label for factor in maker.factors for label in factor.labels}
        and factors <= (MAX_PRODUCT_FACTORS if step.summed else MAX_FACTORS)
        and operations < MAX_OPERATIONS
    )


def _substituted(step: Step, maker: Step) -> Step:
    others = [factor for factor in step.factors if factor is not maker.result]
    # Factors are multiplied from the left, and only a sum may regroup them.
    may_lead = not step.is_sequential if step.summed else maker.result in step.factors[:2]
    if is_product(step) and is_product(maker) and step.dtype == maker.dtype and may_lead:
        return replace(step, factors=(*maker.factors, *others))
    factors = list(dict.fromkeys([*maker.factors, *others]))
    inner = _rewritten(_expression(maker), lambda n: factors.index(maker.factors[n]))
    body = _rewritten(
        _expression(step),
        lambda n: inner if step.factors[n] is maker.result else factors.index(step.factors[n]),
    )
    assert not isinstance(body, int)
    return replace(step, factors=tuple(factors), body=body)


def _expression(step: Step) -> Expression:
    if step.body is None and len(step.factors) == 1:
        # A cast, which must not be lost when the step is.
        return Apply("positive", (step.dtype,), (0,))
    if step.body is None:
        positions: list[Expression] = list(range(len(step.factors)))
        return reduce(
            lambda one, other: Apply("multiply", (step.dtype,) * 2, (one, other)), positions
        )
    assert isinstance(step.body, Constant | Apply)
    return step.body


def _rewritten(expression: Expression, factor: Callable[[int], Expression]) -> Expression:
    if isinstance(expression, Apply):
        return replace(
            expression, operands=tuple(_rewritten(one, factor) for one in expression.operands)
        )
    return factor(expression) if isinstance(expression, int) else expression
