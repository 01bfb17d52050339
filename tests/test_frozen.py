"""A frozen function is a snapshot."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import einfuse as ef

KINDS = [np.array, torch.tensor, jnp.asarray, lambda x: ef.asarray(x, copy=True)]
WEIGHTS = np.array([1.0, 2.0, 3.0])


def test_it_is_traced_once_for_any_batch():
    calls, settings = [], {"scale": 2.0}

    def body(x, rows):
        calls.append(1)
        work = ef.zeros((rows.shape[0], 2))
        work[:, 1] = ef.gather(x, rows) * settings["scale"]
        return ef.scatter_add(work.reshape(rows.shape[0], -1), rows, x.shape[0]) / x.shape[0]

    frozen = ef.compile(ef.fuse(body), np.ones(100), np.arange(70))
    settings["scale"] = 9.0
    for size in (100, 100, 170):
        assert_allclose(frozen(np.ones(size), np.arange(size)), [[0, 2 / size]] * size)
    assert len(calls) == 1
    assert "scatter" in frozen.explain()


def test_it_is_traced_again_where_it_would_be_wrong():
    x = np.ones(4)
    frozen = ef.compile(lambda a, b, step: (a + b)[: len(a) // 2] * step / a.shape[0], x, x, 1.0)
    assert_array_equal(frozen(x, 3 * x, 1.0), [1, 1])
    assert_array_equal(frozen(x, x, 4.0), [2, 2])
    assert_array_equal(frozen(np.ones(2), np.ones(2), 1.0), [1])
    assert frozen(x.astype(np.float32), x.astype(np.float32), 1.0).dtype == np.float32


@pytest.mark.parametrize("make", [KINDS[0], KINDS[1], KINDS[3]])
def test_it_copies_what_it_captures_and_will_not_mix_old_with_new(make):
    weights = make(WEIGHTS)
    frozen = ef.compile(lambda x, n: (x * weights * n + weights[::1], weights), make(WEIGHTS), 1)
    weights += 1
    for _ in range(2):
        total, same = frozen(make(WEIGHTS), 1)
        assert (total.tolist(), same.tolist()) == ([2, 6, 12], [1, 2, 3])
        same += 1
    with pytest.raises(ef.TracingError, match="captured has changed"):
        frozen(make(WEIGHTS), 2)


def test_a_parameter_stays_live():
    layer = torch.nn.Linear(2, 2, bias=False)
    with torch.no_grad():
        frozen = ef.compile(lambda x: (x @ layer.weight.T.exp()).sum(), x := torch.ones(2))
        layer.weight.zero_()
        assert frozen(x).item() == 4
    frozen(x).backward()
    assert layer.weight.grad.tolist() == [[1, 1], [1, 1]]


def test_arguments_are_bound_by_name_and_key():
    calls = []

    def body(a, b, named):
        calls.append(1)
        return a - b + named["p"] - named["q"]

    a, b, p, q = np.eye(4)
    frozen = ef.compile(body, a, b, {"p": p, "q": q})
    assert frozen(named={"q": q, "p": p}, b=b, a=a).tolist() == [1, -1, 1, -1]
    assert len(calls) == 1
    in_order = ef.compile(lambda named: np.subtract(*named.values()), {"p": p, "q": q})
    assert_array_equal(in_order({"q": q, "p": p}), q - p)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda x: x if x.sum() > 0 else -x, "as a branch"),
        (lambda x: x * float(x[0]), "as a branch"),
        (np.asarray, "as a branch"),
        (lambda x: np.add(x, 1, out=WEIGHTS), "writes to an array that it captured"),
        (lambda x, kept=[]: kept.append(x + 1), "stores an array"),
    ],
)
def test_what_cannot_be_frozen_is_said(body, reason):
    with pytest.raises(ef.TracingError, match=reason):
        ef.compile(body, np.ones(3))
    assert WEIGHTS.tolist() == [1, 2, 3]


@dataclasses.dataclass
class State:
    spectrum: np.ndarray
    view: np.ndarray


def unknown_calls_and_writes(x, y):
    x[1:] += y[:-1] * WEIGHTS[1:]
    y.sort()
    return State(np.fft.fft(x * y[0]), x[::2])


def test_unknown_calls_writes_and_aliases_are_as_in_the_plain_function():
    examples = np.ones(3), -WEIGHTS
    frozen = pickle.loads(pickle.dumps(ef.compile(unknown_calls_and_writes, *examples)))
    assert [x.tolist() for x in examples] == [[1, 1, 1], [-1, -2, -3]]
    ours, theirs = np.array([[4.0, 1.0, 3.0, 2.0]] * 2)
    found, expected = frozen(ours[:3], ours[1:]), unknown_calls_and_writes(theirs[:3], theirs[1:])
    assert_allclose(found.spectrum, expected.spectrum)
    assert_array_equal(ours, theirs)
    assert np.shares_memory(found.view, ours)
    assert "numpy.fft.fft is not in the table" in frozen.explain()


@pytest.mark.parametrize("make", KINDS)
def test_it_can_be_called_within_a_fused_function(make):
    scale = [2.0]
    frozen = ef.compile(lambda x: x * scale[0], make(WEIGHTS))
    scale[0] = 5.0
    assert ef.fuse(lambda x: frozen(x + 1) + 1, strict=True)(make(WEIGHTS)).tolist() == [5, 7, 9]


def test_under_jax_transformations():
    frozen = ef.compile(lambda x: (jnp.sin(x) * x).sum(), x := jnp.asarray(WEIGHTS))
    assert_allclose(jax.jit(jax.grad(frozen))(x), np.sin(WEIGHTS) + WEIGHTS * np.cos(WEIGHTS), 1e-5)
