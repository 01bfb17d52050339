"""Random fused functions and their derivatives against torch's own operations."""

import re
from functools import partial

import jax
import pytest
import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st

import einfuse as ef
from tests.programs import OURS, RandomFunction
from tests.strategies import machines
from tests.support import LAYOUTS, cramped, laid_out, planned_for, shaped_like

pytestmark = pytest.mark.usefixtures("traced")

seeds = st.integers(0, 2**32)
fewer = settings(max_examples=settings().max_examples // 3)


def machine(seed):
    """A target and a number of threads that depend on the seed."""
    target = shaped_like(["avx2", "avx512", "neon"][seed % 3])
    return planned_for(cramped(target) if seed % 2 else target, 1 + seed % 5 % 3)


def prepare(seed, length=None):
    function = RandomFunction(seed, length)
    note(function)
    return (
        function,
        ef.fuse(partial(function, OURS)),
        [torch.tensor(x, requires_grad=True) for x in function.inputs],
    )


def loss(results, sin):
    return sum(sin(result).sum() for result in results)


def torch_gradients(value, tensors):
    if not value.requires_grad:
        return [torch.zeros_like(tensor) for tensor in tensors]
    return torch.autograd.grad(value, tensors, create_graph=True, materialize_grads=True)


def gradients(function, *tensors):
    return torch_gradients(loss(function(*tensors), torch.sin), tensors)


def second_gradients(function, *tensors):
    return gradients(partial(gradients, function), *tensors)


def tangents(function, *tensors):
    primals = tuple(x.detach() for x in tensors)
    return torch.func.jvp(function, primals, primals)[1]


@settings(max_examples=settings().max_examples * 3)
@given(seeds)
def test_values(seed):
    function, fused, _ = prepare(seed)
    with machine(seed):
        function.check(fused(*function.inputs))


@fewer
@given(seeds, st.sampled_from(["float32", "float64"]), machines)
def test_every_schedule_type_and_layout(seed, dtype, where):
    function, (target, schedule) = RandomFunction(seed), where
    note(function)

    def place(x):
        return laid_out(function.random, x.astype(dtype), function.pick(LAYOUTS))

    inputs = function.inputs = list(map(place, function.inputs))
    with planned_for(target, 1 + seed % 3):
        kernel = ef.compile(partial(function, OURS), *inputs, schedule=schedule)
        function.check(kernel(*inputs), dtype=dtype)
    # This is the one schedule that applies to any step.
    assert schedule != "stream" or set(re.findall(r"stage \d+: (\w+)", kernel.explain())) <= {
        "stream"
    }


@given(seeds)
def test_gradients_in_torch(seed):
    function, fused, tensors = prepare(seed)
    with machine(seed):
        function.check(gradients(fused, *tensors), gradients)


@fewer
@given(seeds)
def test_second_derivatives_on_our_tape(seed):
    function, fused, _ = prepare(seed, 3)
    variables = list(map(ef.variable, function.inputs))
    with machine(seed):
        ours = ef.grad(loss(fused(*variables), ef.sin), variables)
        function.check(ours, gradients)
        function.check(ef.grad(loss(ours, ef.sin), variables), second_gradients)


@fewer
@given(seeds)
def test_forward_mode_and_vmap_in_torch(seed):
    function, fused, tensors = prepare(seed, 4)
    first, *rest = (x.detach() for x in tensors)

    def row_by_row(plain, first, *rest):
        return list(
            map(torch.stack, zip(plain(first, *rest), plain(first * 0.5, *rest), strict=True))
        )

    with machine(seed):
        function.check(tangents(fused, *tensors), tangents)
        mapped = torch.vmap(lambda x: fused(x, *rest))(torch.stack([first, first * 0.5]))
    function.check(mapped, row_by_row)


@fewer
@given(seeds)
def test_gradients_in_jitted_jax(seed):
    function, fused, _ = prepare(seed, 4)
    with jax.enable_x64(), machine(seed):
        ours = jax.jit(jax.grad(lambda xs: loss(fused(*xs), jax.numpy.sin)))(function.inputs)
    function.check(ours, gradients)


def test_a_copy_that_broadcasts_can_be_priced():
    given(st.just(1576187391))(test_gradients_in_torch.hypothesis.inner_test)()
