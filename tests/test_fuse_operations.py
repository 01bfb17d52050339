"""Reductions, products, lookups and rearrangements are recorded, and give their library's results."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import einfuse as ef

# Of x and y, 5 by 3; i, 4 indices into their first axis; and xp, their library.
EVERYWHERE = [
    "xp.amin(x, 0)",
    "x.min()",
    "x.prod(1)",
    "(x > 0).any(0)",
    "(x > 0).all()",
    "xp.count_nonzero(x > y)",
    "x.argmin(1)",
    "x.argmax(0)",
    "x.argmax()",
    "xp.dot(x[0], y[1])",
    "xp.vdot(x[:, 0], y[:, 1])",
    "xp.outer(x[:, 0], y[1])",
    "xp.trace(x.T @ y)",
    "xp.linalg.cross(x, y)",
    "xp.hstack([x, y])",
    "xp.vstack([x[0], y[1]])",
    "xp.column_stack([x[:, 0], y[:, 1]])",
    "xp.squeeze(x[:, :1] + 1)",
    "xp.moveaxis(x[None] + 1, 0, -1)",
    "xp.flip(x + y, (0,))",
    "(x + y).flatten()",
    "xp.roll(x, 2, 0)",
    "xp.roll(x, (-1, 4), (0, 1))",
    "xp.tile(x, (2, 1, 2))",
    "xp.tril(x, -1)",
    "xp.triu(x)",
    "xp.zeros_like(x) + y",
    "xp.ones_like(x) * y",
    "xp.full_like(x, 3) * y",
    "x[i] * 2",
    "(x + y)[i]",
    "x[~i] * 2",
    "x[i, i * 0 - 2] * 2",
]
INEXACT = ["x.var(0)", "x.std()", "xp.linalg.norm(x)", "xp.linalg.vector_norm(x)"]
NUMPY = [
    "np.pad(x, 1)",
    "np.pad(x, ((2, 0), (1, 3)), constant_values=7)",
    "np.pad(x, (1, 2), 'edge')",
    "np.pad(x, 2, 'wrap')",
    "np.take(x, i, axis=0)",
    "np.take_along_axis(x, y.argmax(1)[:, None], 1)",
    "np.expand_dims(x + y, 1)",
    "np.vecdot(x, y)",
    "x.argmin(0, keepdims=True)",
    "x.T[:, i]",
]
TORCH = [
    "torch.softmax(x, 0)",
    "x.log_softmax(-1)",
    "torch.bmm(x[None], y.T[None])",
    "x.var(1, keepdim=True, correction=0)",
    "x.masked_fill(y > 0, 2.0)",
]
WRITES = ["np.add.at(x, i, y[:4])", "np.add.at(x, i, 1)", "x.__setitem__(y > 0, 3)"]


@pytest.fixture(autouse=True)
def traced(monkeypatch):
    monkeypatch.setenv("EINFUSE_ALWAYS_TRACE", "1")


def function_of(text, xp):
    return eval(f"lambda x, y, i: {text}", {"xp": xp, "np": np, "torch": torch})


def arguments(dtype="float64"):
    """With ties and zeros."""
    x, y = np.random.default_rng(3).integers(-3, 4, (2, 5, 3)).astype(dtype)
    return x, y, np.array([4, 0, 2, 4])


def assert_same(found, expected):
    assert type(found) is type(expected)
    found, expected = (
        np.asarray(x.detach() if torch.is_tensor(x) else x) for x in (found, expected)
    )
    rounding = 8 * np.finfo(expected.dtype).eps if expected.dtype.kind == "f" else 0
    np.testing.assert_allclose(found, expected, rounding, rounding, strict=True)


@pytest.mark.parametrize("text", EVERYWHERE + INEXACT + NUMPY)
def test_numpy(text):
    body, (x, y, i) = function_of(text, np), arguments()
    fused = ef.fuse(body, strict=True)
    assert_same(fused(x, y, i), body(x, y, i))
    x[1, 1], x[3, 0], y[2, 2] = np.nan, np.inf, -np.inf
    with np.errstate(all="ignore"):
        assert_same(fused(x, y, i - 5), body(x, y, i - 5))


@pytest.mark.parametrize("text", EVERYWHERE + INEXACT + NUMPY)
def test_narrow_integers(text):
    body, given = function_of(text, np), arguments("int8")
    assert_same(ef.fuse(body)(*given), body(*given))


@pytest.mark.parametrize("text", EVERYWHERE + INEXACT + TORCH)
def test_torch_with_gradients(text):
    body, outcomes = function_of(text, torch), []
    for function in (ef.fuse(body), body):
        x, y, i = map(torch.from_numpy, arguments())
        result = function(x.requires_grad_(), y.requires_grad_(), i)
        if result.requires_grad:
            result.backward(torch.arange(1.0, result.numel() + 1).double().reshape(result.shape))
        outcomes.append([result, *[own.grad for own in (x, y) if own.grad is not None]])
    for found, expected in zip(*outcomes, strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize("text", EVERYWHERE + INEXACT)
def test_jax(text):
    body, given = function_of(text, jnp), jax.tree.map(jnp.asarray, arguments("float32"))
    assert_same(ef.fuse(body)(*given), body(*given))


@pytest.mark.parametrize("text", WRITES)
def test_writes(text):
    body, (found, y, i), (expected, *_) = function_of(text, np), arguments(), arguments()
    ef.fuse(body)(found, y, i)
    body(expected, y, i)
    assert_same(found, expected)


@pytest.mark.parametrize("text", ["x[i] * 2", "np.take(x, i, axis=0)", "np.add.at(x, i, 1)"])
@pytest.mark.parametrize("index", [5, -6])
def test_an_index_out_of_range_raises_and_writes_nothing(text, index):
    x, y, i = arguments()
    i[2] = index
    with pytest.raises(IndexError):
        ef.fuse(function_of(text, np))(x, y, i)
    assert_same(x, arguments()[0])


def test_a_bad_index_is_named():
    for index in (5, -6, 2**63 - 1, -(2**63)):
        with pytest.raises(IndexError, match=f"index {index} is out of range"):
            ef.fuse(lambda x, i: x[i] * 2)(np.ones(5), np.array([4, index, -5]))


def test_what_jax_is_not_differentiating_can_be_read():
    def body(x):
        square, scale = x * x, ef.full(2, 3.0, "float32") + 1
        return (np.asarray(scale)[0] * square).sum()

    assert jax.grad(ef.fuse(body))(jnp.ones(2, "float32")).tolist() == [8, 8]


SHIFTED = [
    "np.roll(x, 1, 0) + np.roll(x, -2, 1) * x",
    "np.roll(x, (3, -1), (0, 1)) * y[:1] + y[0] + y[:, :1]",
    "(np.roll(x, 1, 1) - x * y) * np.stack([x, y])",
    "np.roll(np.roll(x, 1, 0), 1, 1) + np.roll(x, 1, 0) + np.roll(x, 2, 0) + np.roll(y, -1, 0)",
    "(p := np.pad(x, 1))[2:, 1:-1] + p[1:-1, :-2] - 4 * x",
    "(p := np.pad(x, 2, 'edge'))[4:, 4:] * p[:-4, 1:-3] + p[::2, ::2].sum()",
    "(p := np.pad(x, (1, 2), 'wrap'))[3:, :1] + p[:-3, 3:] + p[1, 3:]",
    "((v := np.roll(x, 1, 0) * y) + np.roll(v, -1, 1)) * v.max()",
    "(np.roll(x, 1, 0) > y).sum(0)",
]


@pytest.mark.parametrize("text", SHIFTED)
def test_large_shifted_arrays(text):
    body, (x, y) = function_of(text, np), np.random.default_rng(0).integers(-9, 9, (2, 300, 250))
    assert_same(ef.fuse(body, strict=True)(x, y, None), body(x, y, None))


@pytest.mark.parametrize("text", [SHIFTED[0], SHIFTED[4]])
def test_a_shifted_array_is_not_made(text):
    report = ef.fuse(function_of(text, np)).explain(*np.ones((3, 300, 250)))
    assert int(re.search(r"([\d,]+) bytes shared", report)[1].replace(",", "")) < 20_000


def test_a_gradient_crosses_seams():
    def body(x):
        return ((torch.roll(x, 1, 0) - torch.roll(x, -1, 1)) ** 2 * x).sum()

    x = (
        torch.arange(300.0 * 250, dtype=torch.float64)
        .reshape(300, 250)
        .remainder(7)
        .requires_grad_()
    )
    assert torch.equal(*[torch.autograd.grad(f(x), x)[0] for f in (ef.fuse(body), body)])
