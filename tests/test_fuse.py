"""Fused functions: tracing, writes, freezing, and never going stale."""

import collections
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import einfuse as ef

generator = np.random.default_rng(0)


def operator(u, dofs, basis, weights):
    at_points = ef.einsum("qi,ei->eq", basis, ef.gather(u, dofs)) * weights
    return ef.scatter_add(ef.einsum("qi,eq->ei", basis, at_points), dofs, size=u.shape[0])


def operands(elements):
    dofs = generator.integers(2 * elements, size=(elements, 4))
    return (
        generator.random(2 * elements),
        dofs,
        generator.random((5, 4)),
        generator.random((elements, 5)),
    )


def expected(u, dofs, basis, weights):
    return np.bincount(dofs.ravel(), ((u[dofs] @ basis.T * weights) @ basis).ravel(), len(u))


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, jnp.asarray, ef.asarray])
def test_an_operator_on_each_kind_of_array(convert):
    arrays = operands(50)
    result = ef.fuse(operator)(*map(convert, arrays))
    assert type(result) is type(convert(arrays[0]))
    assert_allclose(np.asarray(result), expected(*arrays), rtol=1e-5)


def test_gather_to_scatter_is_one_stage_for_any_batch():
    fused = ef.fuse(operator)
    assert "5 steps fused" in fused.explain(*operands(20_000))
    fused(*operands(20_000))
    before = ef.cache_stats().compiled
    for elements in (20_001, 15_003, 31_000):
        arrays = operands(elements)
        assert_allclose(fused(*arrays), expected(*arrays))
    assert ef.cache_stats().compiled == before


def test_a_repeated_subexpression_is_computed_once():
    text = ef.fuse(lambda x: ef.exp(x) * 2 + ef.exp(x)).explain(np.ones(100))
    assert text.count("exp") == 1


def test_nothing_goes_stale_and_a_new_number_compiles_nothing():
    class Stepper:
        dt, offset = 0.5, np.ones(3)

        @ef.fuse
        def step(self, x, scale):
            return x * self.dt * scale + self.offset

    stepper, x = Stepper(), np.full(3, 2.0)
    assert_array_equal(stepper.step(x, 1), [2, 2, 2])
    before = ef.cache_stats().compiled
    stepper.dt, stepper.offset = 3.0, np.arange(3.0)
    assert_array_equal(stepper.step(x, 2), [12, 13, 14])
    assert ef.cache_stats().compiled == before


def test_a_captured_parameter_gets_its_gradient():
    weight = torch.nn.Parameter(torch.ones(2))
    ef.fuse(lambda x: ef.sum(x * weight))(torch.tensor([3.0, 4.0])).backward()
    assert weight.grad.tolist() == [3, 4]


def test_nested_structures_and_nested_functions():
    Pair = collections.namedtuple("Pair", "low high")
    double = ef.fuse(lambda x: 2 * x)

    @ef.fuse
    def function(state, *, label):
        a, b = state["arrays"]
        return {"pair": Pair(double(a), [a + b, a]), "label": label, "length": a.shape[0]}

    a = np.ones(2)
    result = function({"arrays": (a, a)}, label="kept")
    assert (result["label"], result["length"]) == ("kept", 2)
    assert_array_equal([result["pair"].low, *result["pair"].high], [[2, 2], [2, 2], [1, 1]])
    assert not np.shares_memory(result["pair"].high[1], a)


def _writes(library, x, y):
    work = library.zeros((x.shape[0], 2, 3))
    early = work[:, 0]
    work[:, 0] = x
    seen = early * 1
    work.transpose(2, 1, 0)[1:, 1] += 5
    work.reshape(-1, 6)[:, ::2] *= x
    y[1:] = y[:-1] + early[1:]
    x -= y
    return seen, work, early, x


@pytest.mark.parametrize("convert", [np.array, torch.tensor, lambda x: ef.asarray(x, copy=True)])
def test_writes_happen_in_program_order(convert):
    arrays = generator.random((2, 70, 3))
    ours, theirs = list(map(convert, arrays)), list(arrays.copy())
    results = ef.fuse(_writes)(ef, *ours)
    assert results[-1] is ours[0]
    for mine, wanted in zip([*results, *ours], [*_writes(np, *theirs), *theirs], strict=True):
        assert_allclose(np.asarray(mine), wanted)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda a: (jnp.asarray(a), a), ef.OperandError, "JAX array cannot be written"),
        (lambda a: (torch.tensor(a, requires_grad=True), a), ef.GradientError, "needs a gradient"),
        (lambda a: (ef.variable(a), a), ef.GradientError, "needs a gradient"),
        (lambda a: (np.broadcast_to(a, 4), a + 1), ef.ReadOnlyError, "read-only"),
        (lambda a: (a[::-1], a), ef.ArgumentError, "shares memory"),
    ],
)
def test_writes_that_are_refused_leave_everything_unwritten(make, error, message):
    @ef.fuse
    def update(first, target, source):
        first += 1
        target += source

    first, data = np.zeros(4), np.ones(4)
    with pytest.raises(error, match=message):
        update(first, *make(data))
    assert (first.sum(), data.sum()) == (0, 4)


@pytest.mark.parametrize(
    "body", [lambda x: 1 if x.sum() > 0 else 2, float, np.asarray, np.cumsum, lambda x: x.item()]
)
def test_asking_for_a_traced_value_says_why_there_is_none(body):
    with pytest.raises(ef.TracingError, match=r"no values yet.*ef\.where"):
        ef.fuse(body)(np.ones(1))


def test_a_tracer_cannot_escape_and_operands_are_not_kept():
    kept, array = [], np.ones(2)
    alive = weakref.ref(array)
    ef.fuse(lambda x: kept.append(x) or x + 1)(array)
    del array
    assert alive() is None
    with pytest.raises(ef.TracingError, match="outside the call"):
        kept[0] + 1


def test_a_frozen_function_is_traced_once():
    calls, settings = [], {"scale": 2.0}

    def body(*arrays):
        calls.append(1)
        return operator(*arrays) * settings["scale"]

    frozen = ef.compile(ef.fuse(body), *operands(100))
    settings["scale"] = 9.0
    for elements in (100, 100, 170):
        arrays = operands(elements)
        assert_allclose(frozen(*arrays), 2 * expected(*arrays))
    assert len(calls) == 1
    assert "scatter" in frozen.explain()


def test_a_frozen_function_is_traced_again_where_it_would_be_wrong():
    x = np.ones(4)
    frozen = ef.compile(lambda a, b, step: (a + b)[: len(a) // 2] * step / a.shape[0], x, x, 1.0)
    assert_array_equal(frozen(x, 3 * x, 1.0), [1, 1])
    assert_array_equal(frozen(x, x, 4.0), [2, 2])
    assert_array_equal(frozen(np.ones(2), np.ones(2), 1.0), [1])
    assert frozen(x.astype(np.float32), x.astype(np.float32), 1.0).dtype == np.float32


@pytest.mark.parametrize("is_argument", [False, True])
def test_a_change_to_one_element_of_a_large_array_is_caught(is_argument):
    values = np.ones(5000)

    def body(x):
        total = ef.sum(x * values)
        values[1] += 1
        return total

    with pytest.raises(ef.TracingError, match="changed an array"):
        ef.fuse(body)(values if is_argument else np.ones(1))
