"""A fused function does what its body would do unfused, or says why it cannot."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import einfuse as ef

VALUES = np.array([[1.0, -2.0, 3.0], [0.5, 4.0, -1.0]])


@pytest.mark.parametrize(
    "body",
    [
        lambda x: (x * x).max(),
        lambda x: (x * x * x).max(1) * 2,
        lambda x: np.exp(x * 2 - (x * 2).max()),
        lambda x: x / np.sqrt(x.shape[0]) * round(x.shape[1]),
        lambda x: x * np.arange(x.shape[1]),
    ],
)
def test_values(body):
    assert_allclose(ef.fuse(body)(VALUES), body(VALUES))


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("source", [np.float64, np.float32, np.int32])
def test_a_cast_to_half_precision_rounds(source, half):
    x = np.array([1.0001, 2049, 70001, -0.3] * 5).astype(source)
    with np.errstate(over="ignore"):
        expected = x.astype(half).astype(np.float64)
    assert_array_equal(ef.fuse(lambda x: x.astype(half).astype("float64"))(x), expected)


def with_a_pause(pause):
    def body(x):
        with pause():
            square = x * x
        return (square * x).sum()

    return body


@pytest.mark.parametrize(
    "body",
    [
        with_a_pause(ef.no_grad),
        lambda x: (ef.constant(x * x) * x).sum(),
        lambda x: ((x * x).detach() * x).sum(),
    ],
)
@pytest.mark.parametrize("freeze", [False, True])
def test_a_gradient_can_be_stopped(body, freeze):
    x = ef.variable([2.0])
    with ef.no_grad():
        function = ef.compile(body, x) if freeze else ef.fuse(body)
    function(x).backward()
    assert x.grad.tolist() == [4]


@pytest.mark.parametrize(("pause", "expected"), [(torch.no_grad, 4), (ef.no_grad, 12)])
def test_each_framework_has_its_own_no_grad(pause, expected):
    x = torch.tensor([2.0], requires_grad=True)
    ef.fuse(with_a_pause(pause))(x).backward()
    assert x.grad.tolist() == [expected]


@pytest.mark.parametrize("make", [np.ones, torch.ones, ef.ones])
def test_a_captured_array_cannot_be_written(make):
    captured = make(2)

    def writes(x):
        ef.contract("T_i += X_i", captured[:2], x)

    def refills(x):
        y = x * captured
        captured[...] = 5
        return y

    with pytest.raises(ef.TracingError, match="only to its arguments"):
        ef.fuse(writes)(make(2))
    assert captured.tolist() == [1, 1]
    with pytest.raises(ef.TracingError, match=r"changed an array|only to its arguments"):
        ef.fuse(refills)(make(2))


def test_a_changed_container_is_refused():
    @ef.fuse
    def rebinds(state):
        state["u"] = state["u"] + 1

    @ef.fuse
    def adds(state):
        state["u"] += 1

    state = {"u": np.zeros(2)}
    with pytest.raises(ef.TracingError, match="a list or a dict"):
        rebinds(state)
    adds(state)
    assert state["u"].tolist() == [1, 1]


def test_asarray_shares_a_traced_array():
    x = np.zeros(2)
    ef.fuse(lambda x: ef.asarray(x).fill_(3))(x)
    assert x.tolist() == [3, 3]


def test_no_argument_is_written_unless_all_can_be():
    def body(a, b):
        a += 1
        b += 1

    a, b = np.zeros(2), np.lib.stride_tricks.as_strided(np.zeros(1), (2,), (0,))
    with pytest.raises(ef.ArgumentError, match="share memory"):
        ef.fuse(body)(a, b)
    assert not a.any()


@pytest.mark.parametrize(
    ("constant", "variable"),
    [(ef.constant, ef.variable), (torch.tensor, lambda x: torch.tensor(x, requires_grad=True))],
)
def test_an_overwritten_argument_still_serves_the_gradient(constant, variable):
    def scale(out, x):
        out *= x

    out, x = constant([2.0, 3.0]), variable([5.0, 7.0])
    ef.fuse(scale)(out, x)
    out.sum().backward()
    assert (out.tolist(), x.grad.tolist()) == ([10, 21], [2, 3])


def test_a_frozen_function_follows_views_and_casts_of_a_variable():
    w, x = ef.variable(VALUES), ef.ones(3)
    with ef.no_grad():
        frozen = ef.compile(lambda x: (x @ w.T.astype("float32")).sum(), x)
        w += 1
        assert frozen(x).item() == (VALUES + 1).sum()
    frozen(x).backward()
    assert_array_equal(w.grad.numpy(), np.ones((2, 3)))


def test_a_frozen_function_keeps_no_part_of_torchs_graph():
    w, x = torch.ones(2, requires_grad=True), torch.ones(2)
    frozen = ef.compile(lambda x: (x * (w * w)).sum(), x)
    for _ in range(2):
        frozen(x).backward()
    assert w.grad.tolist() == [4, 4]


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x.transpose(0, 1) * 2,
        lambda x: x[None].transpose(-1, 0) * 2,
        lambda x: x * (2 if x.dtype == torch.float64 else 3),
    ],
)
def test_a_traced_torch_tensor_acts_as_one(body):
    x = torch.tensor(VALUES)
    assert torch.equal(ef.fuse(body)(x), body(x))


def test_a_captured_torch_tensor_brings_its_promotion():
    w = torch.ones(2)
    assert ef.fuse(lambda x: x * w)(np.arange(2)).dtype == torch.float32


def test_a_method_and_a_numpy_constant_under_torch_compile():
    class Layer(torch.nn.Module):
        @ef.fuse
        def forward(self, x):
            return ef.einsum("ij,nj->ni", VALUES, x) * 2

    x = torch.rand(5, 3, dtype=torch.float64)
    compiled = torch.compile(Layer(), fullgraph=True, backend="aot_eager")
    assert_allclose(compiled(x), 2 * x.numpy() @ VALUES.T)


def test_jax_does_not_wrap_an_index():
    with jax.enable_x64(False), pytest.raises(ef.DTypeError, match="wrap"):
        jax.jit(lambda x: ef.gather(x, np.array([2**32 + 1])))(jnp.arange(2.0))


def test_a_constant_can_be_made_in_the_body_and_a_variable_cannot():
    assert ef.fuse(lambda x: x * ef.constant([2.0, 3.0]))(np.ones(2)).tolist() == [2, 3]
    with pytest.raises(ef.TracingError, match="outside"):
        ef.fuse(ef.variable)(np.ones(2))
