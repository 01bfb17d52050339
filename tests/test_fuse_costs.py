"""What a fused function compiles and allocates."""

import tracemalloc

import array_api_strict
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import einfuse as ef
from benchmarks import everyday, tracing
from einfuse.tracing import repeats

pytestmark = pytest.mark.usefixtures("traced")
generator = np.random.default_rng(0)


def compiled_by(call):
    before = ef.cache_stats()
    call()
    after = ef.cache_stats()
    return after.compiled + after.disk_hits - before.compiled - before.disk_hits


def peak_bytes(call):
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _assigned(table, x):
    table[3] = x * 2 + 1


def _added(table, x):
    table[3] += np.sin(x)


def _replaced(table, x):
    table[3] = table[3] * x + 1


@pytest.mark.parametrize("body", [_assigned, _added, _replaced, lambda t, x: np.exp(x, out=t[3])])
def test_a_write_goes_straight_from_its_kernel(body):
    table, x = np.zeros((8, 100_000)), np.ones(100_000)
    assert peak_bytes(lambda: ef.fuse(body)(table, x)) < x.nbytes / 8
    assert table[3].all()
    assert not np.delete(table, 3, 0).any()


def _cached(x, position):
    scores = x * 2
    scores[:, position] = 0
    return scores[:, :position].sum(1)


@pytest.mark.parametrize(
    "body",
    [
        lambda x, position: x[position] * x[:position].sum(0),
        _cached,
        lambda x, count: np.stack([np.sin(row) for row in x[:count]]),
        lambda x, count: tracing.repeated(tracing.STEPS["x * 0.5"], count, np)(x, x),
    ],
)
def test_a_changing_integer_soon_compiles_nothing(body):
    fused, x = ef.fuse(body), generator.random((200, 64))

    def call(numbers):
        for n in numbers:
            assert_allclose(fused(x, n), body(x, n))

    call(range(1, 20))
    assert compiled_by(lambda: call(range(20, 60))) <= 3


@pytest.mark.parametrize("make", [np.ones, torch.ones, ef.ones])
def test_the_length_of_a_stack_compiles_nothing(make):
    pieces = [make(50)] * 40
    assert compiled_by(lambda: [ef.stack(pieces[:count]) for count in range(4, 40)]) == 0
    assert np.array_equal(ef.stack(pieces, 1), np.ones((50, 40)))
    with pytest.raises(ef.ShapeError):
        ef.stack([*pieces, make(49)])


@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        (tracing.write_elements, [(100, 10)]),
        (tracing.chain, [(1000,)]),
        (tracing.recurrence, [(50, 20, 8), (8, 8)]),
    ],
)
def test_a_long_loop_shares_its_kernels(body, shapes):
    arrays, found = [generator.random(shape) / 8 for shape in shapes], []
    assert compiled_by(lambda: found.append(ef.fuse(body)(*arrays))) <= 5
    assert_allclose(found[0], body(*arrays))


def test_a_long_loop_holds_few_arrays():
    x = np.ones(100_000)
    assert peak_bytes(lambda: ef.fuse(tracing.chain)(x)) < 6 * x.nbytes


def test_thousands_of_nested_views():
    def body(x):
        x = x * 2
        for _ in range(3000):
            x = x[1:]
        return x + 1

    assert ef.fuse(body)(np.arange(3002.0)).tolist() == [6001, 6003]


def test_loops_are_found_and_cut_at_their_passes():
    kinds = list("ab" + "xxy" * 40 + "x")
    assert list(repeats.loops(kinds)) == [(2, 3, 40)]
    assert repeats.cuts(kinds, [1] * len(kinds)) == [2, 26, 50, 74, 98, 122]
    assert repeats.until_next_pass(kinds) == 2
    assert repeats.cuts(kinds[:30], [1] * 30) == []


def softmax(xp, x):
    weights = xp.exp(x - xp.max(x, axis=1, keepdims=True))
    return weights / xp.sum(weights, axis=1, keepdims=True)


def test_numpy_needs_no_flush():
    x = generator.random((5, 4))
    assert_allclose(ef.fuse(softmax, strict=True)(np, x), softmax(np, x))


def test_an_array_of_the_standard_needs_no_flush():
    x = array_api_strict.asarray(generator.random((5, 4)))
    result = ef.fuse(lambda x: softmax(x.__array_namespace__(), x), strict=True)(x)
    assert type(result) is type(x)
    assert_allclose(result, softmax(array_api_strict, x))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, lambda f: jax.jit(jax.vmap(f))])
def test_jax_needs_no_flush(transform):
    def body(x):
        return jnp.where(x > 0.5, jnp.sin(x), x**2).sum(-1) * jnp.einsum("...i,...i", x, x)

    x = jnp.asarray(generator.random((5, 4)), "float32")
    assert_allclose(transform(ef.fuse(body, strict=True))(x), body(x), 1e-5)


@pytest.mark.parametrize("transform", [lambda f: f, torch.vmap])
def test_torch_needs_no_flush(transform):
    def body(x):
        return torch.where(x > 0.5, x.sin(), x**2).sum(dim=-1) * torch.einsum("...i,...i", x, x)

    x = torch.rand(5, 4)
    torch.testing.assert_close(transform(ef.fuse(body, strict=True))(x), body(x))


@pytest.mark.parametrize("name", everyday.PROGRAMS)
def test_everyday_programs(name):
    function, make = everyday.PROGRAMS[name]
    arguments = make(np.random.default_rng(0), 0.002)
    everyday.check(ef.fuse(function)(*arguments), function(*arguments))


def test_a_loop_whose_passes_differ_is_one_kernel():
    mixings = [ef.sparse(np.eye(3) * (n + 2)) for n in range(12)]

    def body(x):
        return sum(ef.einsum("ij,nj,nk->ni", mixing, x, x) for mixing in mixings)

    assert "flush" not in ef.fuse(body).explain(np.ones((5000, 3)))
