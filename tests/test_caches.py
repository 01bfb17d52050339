"""Caches let go of what users have dropped, and stay within their budgets."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einfuse as ef
from einfuse import caches
from einfuse.runtime import kernels

BUDGET = 1 << 18
SHAPE = (32, 32, 16)


@pytest.fixture
def held(monkeypatch):
    """Under a small budget, tells the bytes that have been allocated and are still in use."""

    def measure():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    monkeypatch.setattr(caches, "BUDGET_BYTES", BUDGET)
    caches.clear()
    yield measure
    tracemalloc.stop()


def coefficients(seed):
    generator = np.random.default_rng(seed)
    return generator.integers(1, 9, SHAPE) * (generator.random(SHAPE) < 0.5) * 1.0


def pointwise(constant):
    return ef.maximum(constant, np.zeros(SHAPE))


def fused(constant):
    return ef.fuse(lambda x: ef.maximum(constant, x))(np.zeros(SHAPE))


def gradient(constant):
    x = ef.variable(np.ones(SHAPE))
    (x * constant).sum().backward()
    return x.grad.numpy()


@pytest.mark.parametrize("use", [pointwise, fused, gradient])
def test_a_used_sparse_constant_goes_when_it_is_dropped(use):
    constant = ef.sparse(values := coefficients(0))
    assert_array_equal(use(constant), values)
    parts = weakref.ref(constant), weakref.ref(np.asarray(constant))
    del constant
    gc.collect()
    assert [part() for part in parts] == [None, None]


@pytest.mark.parametrize("use", [pointwise, fused, gradient])
@pytest.mark.parametrize("gather", [iter, list], ids=["one by one", "all made first"])
def test_dropped_sparse_constants_keep_no_more_than_the_budget(held, use, gather):
    """Each describes itself in 100 kB, so together they are six budgets."""
    use(ef.sparse(coefficients(0)))
    tracemalloc.start()
    constants = gather(ef.sparse(coefficients(seed)) for seed in range(1, 17))
    for seed, constant in enumerate(constants, 1):
        assert_array_equal(use(constant), coefficients(seed))
    del constants, constant
    assert held() < 2 * BUDGET


def test_making_the_same_constant_again_does_not_spend_the_budget(held, monkeypatch):
    cleared = []
    monkeypatch.setattr(caches, "on_clear", [*caches.on_clear, lambda: cleared.append(True)])
    for _ in range(20):
        pointwise(ef.sparse(coefficients(0)))
    assert not cleared


def long_subscripts(n):
    return ef.einsum("i," + " " * (4000 + n) + "i", np.ones(2), np.ones(2))


def many_sublists(n):
    labels = list(range(n, n + 20))
    return ef.einsum(np.full((1,) * 20, 2.0), labels, [])


@pytest.mark.parametrize(("call", "count"), [(long_subscripts, 120), (many_sublists, 400)])
def test_what_describes_calls_stays_near_the_budget(held, call, count):
    """Sizes are charged by estimate, so the bound has some room."""
    call(0)
    tracemalloc.start()
    for n in range(count):
        assert call(n) == 2
    assert held() < 4 * BUDGET


def test_calls_keep_neither_operands_nor_results(reference_counting_alone):
    a = np.ones((5, 5))
    function, kernel = ef.fuse(lambda x: x @ x + 1), ef.compile("ij,jk", a, a)
    calls = (lambda x: ef.einsum("ij,jk,kl", x, x, x), function, lambda x: kernel(x, x))
    for call in calls * 2:
        operand = a.copy()
        result = call(operand)
        references = weakref.ref(operand), weakref.ref(result)
        del operand, result
        gc.collect()
        assert [reference() for reference in references] == [None, None]


def test_a_dropped_fused_function_lets_go_of_what_it_captured():
    def use():
        weights = np.full((4, 4), 2.0)
        assert_array_equal(ef.fuse(lambda x: x @ weights)(np.ones(4)), [8] * 4)
        return weakref.ref(weights)

    weights = use()
    gc.collect()
    assert weights() is None


def test_an_optimiser_object_is_asked_once_and_is_not_kept():
    asked, a = [], np.ones((2, 2))

    class Optimiser:
        def __call__(self, *_):
            asked.append(True)
            return [(1, 2), (0, 1)]

    optimiser = Optimiser()
    for _ in range(2):
        assert_array_equal(ef.einsum("ij,jk,kl", a, a, a, optimize=optimiser), 4 * a)
    reference = weakref.ref(optimiser)
    del optimiser
    assert (len(asked), reference()) == (1, None)


def test_an_optimiser_function_is_not_kept():
    def optimiser(*_):
        return [(1, 2), (0, 1)]

    assert ef.einsum("i,i,i", [2], [3], [4], optimize=optimiser) == 24
    reference = weakref.ref(optimiser)
    del optimiser
    assert reference() is None


def test_emptying_the_caches_compiles_nothing_again_and_changes_no_bits(monkeypatch):
    a, b = np.random.default_rng(0).random((2, 9, 9))
    constant = ef.sparse(np.triu(a))
    function, kernel = ef.fuse(lambda x: ef.exp(x) @ x), ef.compile("ij,jk", a, b)

    def results():
        found = ef.einsum("ij,jk", constant, b), function(a), kernel(a, b)
        return [result.tobytes() for result in found]

    expected, compiled = results(), ef.cache_stats().compiled
    monkeypatch.setattr(caches, "BUDGET_BYTES", 0)
    caches.clear()
    assert [results(), results()] == [expected] * 2
    assert ef.cache_stats().compiled == compiled


def test_loaded_kernels_stay_within_their_bytes(monkeypatch):
    x = np.arange(6.0)

    def multiply(n):
        matrix = np.diag(np.arange(6.0) + n + 0.5)
        assert_array_equal(ef.einsum("ij,j->i", ef.sparse(matrix), x), matrix @ x)

    def loaded():
        gc.collect()
        return ef.cache_stats().loaded

    # With no room, each new kernel unloads half of the rest, until there are none.
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "MAX_CODE_BYTES", 0)
        for n in range(12):
            multiply(n)
    before = loaded()
    for n in range(12, 20):
        multiply(n)
    assert loaded() == before + 8
    # No object file is under 500 bytes.
    monkeypatch.setattr(kernels, "MAX_CODE_BYTES", 4 * 500)
    for n in [*range(20, 28), 0]:
        multiply(n)
    assert loaded() <= before + 4
