"""Random expressions, layouts and types against NumPy, with each schedule and target forced."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import einfuse as ef
from einfuse import dtypes
from einfuse.planning.cpu.schedules import SCHEDULES
from einfuse.planning.target import TARGETS
from tests.strategies import INEXACT, Contraction, contractions, machines
from tests.support import (
    LAYOUTS,
    assert_matches,
    assert_rounds_to,
    cramped,
    laid_out,
    planned_for,
    random_values,
    roundings,
    schedules_used,
    shaped_like,
    site_for,
    threads,
)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("schedule", SCHEDULES)
@given(case=contractions(), tight=st.booleans(), count=st.sampled_from([1, 2, 3]))
def test_every_schedule_on_every_target(schedule, target, case, tight, count):
    target = cramped(shaped_like(target)) if tight else shaped_like(target)
    operands = case.operands()
    site = site_for(case.subscripts, len(operands), target, schedule)
    with threads(count):
        result, used = site(tuple(operands)), schedules_used(site, operands)
    assert_matches(result, case.subscripts, operands)
    # With one result, or nothing to read, there may be no label for vectors to lie along.
    assert schedule in used or result.size <= 1 or any(x.size <= 1 for x in operands)


@given(case=contractions(), layout=st.sampled_from(LAYOUTS[:-1]), where=machines)
def test_out_in_any_layout(case, layout, where):
    operands = case.operands()
    fresh = np.asarray(ef.einsum(case.subscripts, *operands))
    out = laid_out(np.random.default_rng(case.seed), np.ones_like(fresh), layout)
    site = site_for(case.subscripts, len(operands), *where)
    assert site(tuple(operands), out) is out
    assert_matches(out, case.subscripts, operands)


@given(case=contractions(largest=30_000), tight=st.booleans())
@patch("einfuse.execute.variants.LARGE_EXTENT", 1)
def test_kernels_with_variable_extents(case, tight):
    target = cramped(shaped_like("avx2")) if tight else shaped_like("avx512")
    site = site_for(case.subscripts, len(case.shapes), target)
    generator = np.random.default_rng(case.seed)
    extents = {extent for shape in case.shapes for extent in shape}
    for _ in range(3):
        moved = {n: n if n < 2 else max(round(n * generator.uniform(0.4, 1.6)), 2) for n in extents}
        shapes = [tuple(moved[n] for n in shape) for shape in case.shapes]
        operands = replace(case, shapes=shapes).operands()
        assert_matches(site(tuple(operands)), case.subscripts, operands)


def double_gradients(subscripts, arrays):
    """From torch. The last array is the gradient of the result."""
    *tensors, seed = (torch.tensor(x.copy(), requires_grad=True) for x in arrays)
    return [
        x.numpy(force=True)
        for x in torch.autograd.grad(torch.einsum(subscripts, *tensors), tensors, seed)
    ]


@settings(max_examples=settings().max_examples // 2)
@given(
    case=contractions(largest=50_000),
    dtype=st.sampled_from(INEXACT),
    layout=st.sampled_from(LAYOUTS),
    where=machines,
)
def test_gradients(case, dtype, layout, where):
    operands = replace(case, types=[dtype] * len(case.types)).operands()
    variables = [ef.variable(ef.asarray(x)) for x in operands]
    generator = np.random.default_rng(case.seed)
    target, schedule = where
    with planned_for(target, case.seed % 3 + 1):
        result = site_for(case.subscripts, len(operands), target, schedule)(tuple(variables))
        seed = laid_out(generator, random_values(generator, result.shape, dtype), layout)
        result.backward(ef.asarray(seed))
    element = dtypes.BY_NAME[dtype]
    wide = [x.astype(element.doubled.numpy) for x in (*operands, seed)]
    expected = double_gradients(case.subscripts, wide)
    scales = double_gradients(case.subscripts, [np.asarray(abs(x)) for x in wide])
    counts = double_gradients(case.subscripts, [np.ones(x.shape) for x in wide])
    for variable, exact, scale, terms in zip(variables, expected, scales, counts, strict=True):
        assert variable.grad.dtype == variable.dtype
        allowed = roundings([*operands, seed], terms.max(initial=0))
        assert_rounds_to(np.asarray(variable.grad), exact, scale, element, allowed)


@pytest.mark.parametrize("target", TARGETS)
@given(case=contractions(largest=20_000))
def test_every_target_compiles(target, case):
    assembly = ef.compile(case.subscripts, *case.operands(), target=target).source("asm")
    assert "run:" in assembly
    # Helper routines, which the JIT lacks, all have names that start like this.
    assert not [line for line in assembly.splitlines() if "__" in line or "memset" in line]


def test_the_sum_of_partial_sums_is_not_split_without_end():
    case = Contraction(
        "ecb,bde->bcd", [(8, 4, 5), (5, 3, 8)], ["uint16"] * 2, ["F", "gapped"], 956484931
    )
    operands, site = (
        case.operands(),
        site_for(case.subscripts, 2, cramped(shaped_like("avx512")), "lanes"),
    )
    with threads(3):
        assert_matches(site(tuple(operands)), case.subscripts, operands)
