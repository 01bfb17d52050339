"""A fused function does what its body would do unfused."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import einfuse as ef

pytestmark = pytest.mark.usefixtures("both_ways")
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
def test_a_captured_array_can_be_written(make):
    captured = make(2)

    def body(x):
        before = x * captured
        ef.contract("T_i += X_i", captured[:2], before * 2)
        after = x * captured
        captured[...] = after + 2
        return before, after

    assert [x.tolist() for x in (*ef.fuse(body)(make(2)), captured)] == [[1, 1], [3, 3], [5, 5]]


def test_a_container_can_be_changed():
    @ef.fuse
    def step(state):
        state["old"] = state["u"]
        state["u"] = state["u"] + 1
        state["log"].append(state["u"].sum())
        return state

    u, log = np.zeros(2), []
    state = {"u": u, "log": log}
    assert step(state) is state
    assert (state["old"] is u, state["log"] is log, type(log[0])) == (True, True, np.float64)
    assert state["u"].tolist() == [1, 1]


def test_asarray_shares_a_traced_array():
    x = np.zeros(2)
    ef.fuse(lambda x: ef.asarray(x).fill_(3))(x)
    assert x.tolist() == [3, 3]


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


def test_a_constant_and_a_variable_can_be_made_in_the_body():
    def body(x):
        y = ef.variable(x * 2)
        return ef.grad((y * y * ef.constant([2.0, 3.0])).sum(), y)

    assert ef.fuse(body)(np.ones(2)).tolist() == [8, 12]


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, jnp.asarray, ef.asarray])
def test_a_temporary_and_a_tensors_methods_serve_any_library(convert):
    @ef.fuse
    def body(x):
        work = ef.zeros((2, 3), "float32")
        for row in work:
            row += x[0].detach().astype("float32")
        work[1].fill_(7)
        return work.relayout("ij", "ji"), hasattr(x, "detach")

    for _ in range(2):
        result, has_detach = body(x := convert(VALUES))
        assert (type(result), has_detach) == (type(x), hasattr(x, "detach"))
        assert result.tolist() == [[1, 7], [-2, 7], [3, 7]]
