"""Random fused functions and their derivatives against torch's own operations."""

from functools import partial

import jax
import numpy as np
import torch
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st

import einfuse as ef
from tests.programs import OURS, TORCH, RandomFunction
from tests.strategies import machines
from tests.support import LAYOUTS, cramped, laid_out, planned_for, shaped_like

seeds = st.integers(0, 2**32)
fewer = settings(max_examples=settings().max_examples // 3)


def machine(seed):
    """A target and a number of threads that depend on the seed."""
    target = shaped_like(["avx2", "avx512", "neon"][seed % 3])
    return planned_for(cramped(target) if seed % 2 else target, 1 + seed % 5 % 3)


def assert_all_close(ours, theirs):
    for mine, expected in zip(ours, theirs, strict=True):
        expected = expected.detach().numpy()
        mine = mine.detach().numpy() if isinstance(mine, torch.Tensor) else np.asarray(mine)
        np.testing.assert_allclose(
            mine, expected, rtol=1e-9, atol=1e-9 * (1 + np.abs(expected).max()), strict=True
        )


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


@settings(max_examples=settings().max_examples * 3)
@given(seeds)
def test_values(seed):
    function, fused, tensors = prepare(seed)
    with machine(seed):
        assert_all_close(fused(*function.inputs), function(TORCH, *tensors))


@fewer
@given(seeds, st.sampled_from(["float32", "float64"]), machines)
def test_every_schedule_type_and_layout(seed, dtype, where):
    function, (target, schedule) = RandomFunction(seed), where
    note(function)

    def place(x):
        return laid_out(function.random, x.astype(dtype), function.pick(LAYOUTS))

    inputs = list(map(place, function.inputs))
    body = partial(function, OURS)
    with planned_for(target, 1 + seed % 3):
        ours = ef.compile(body, *inputs, schedule=schedule)(*inputs)
    theirs = function(TORCH, *(torch.tensor(x.astype(float)) for x in inputs))
    tolerance = {"float32": 1e-3, "float64": 1e-9}[dtype]
    for mine, expected in zip(ours, map(np.asarray, theirs), strict=True):
        assert mine.shape == expected.shape
        np.testing.assert_allclose(mine, expected, 0, tolerance * (1 + np.abs(expected).max()))


@given(seeds)
def test_gradients_in_torch(seed):
    function, fused, tensors = prepare(seed)
    # The sine of a huge value depends on its last bit.
    assume(all(x.abs().max() < 1e5 for x in function(TORCH, *tensors)))
    with machine(seed):
        ours = torch_gradients(loss(fused(*tensors), torch.sin), tensors)
    assert_all_close(ours, torch_gradients(loss(function(TORCH, *tensors), torch.sin), tensors))


@fewer
@given(seeds)
def test_second_derivatives_on_our_tape(seed):
    function, fused, tensors = prepare(seed, 3)
    variables = list(map(ef.variable, function.inputs))
    first = torch_gradients(loss(function(TORCH, *tensors), torch.sin), tensors)
    with machine(seed):
        ours = ef.grad(loss(fused(*variables), ef.sin), variables)
        assert_all_close(ours, first)
        assert_all_close(
            ef.grad(loss(ours, ef.sin), variables), torch_gradients(loss(first, torch.sin), tensors)
        )


@fewer
@given(seeds)
def test_forward_mode_and_vmap_in_torch(seed):
    function, fused, _ = prepare(seed, 4)
    primals = tuple(map(torch.tensor, function.inputs))
    stacked = torch.stack([primals[0], primals[0] * 0.5])
    reference = partial(function, TORCH)
    with machine(seed):
        assert_all_close(*(torch.func.jvp(f, primals, primals)[1] for f in (fused, reference)))
        rows = [reference(row, *primals[1:]) for row in stacked]
        assert_all_close(
            torch.vmap(lambda x: fused(x, *primals[1:]))(stacked),
            map(torch.stack, zip(*rows, strict=True)),
        )


@fewer
@given(seeds)
def test_gradients_in_jitted_jax(seed):
    function, fused, tensors = prepare(seed, 4)
    with jax.enable_x64(), machine(seed):
        ours = jax.jit(jax.grad(lambda xs: loss(fused(*xs), jax.numpy.sin)))(function.inputs)
    assert_all_close(ours, torch_gradients(loss(function(TORCH, *tensors), torch.sin), tensors))


def test_a_copy_that_broadcasts_can_be_priced():
    given(st.just(1576187391))(test_gradients_in_torch.hypothesis.inner_test)()
