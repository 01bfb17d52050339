"""Fused functions: tracing, writes, freezing, and never going stale."""

import collections
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from numpy.testing import assert_allclose, assert_array_equal

import einfuse as ef

pytestmark = pytest.mark.usefixtures("both_ways")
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
    assert result["pair"].high[1] is a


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
        (lambda a: torch.tensor(a, requires_grad=True), RuntimeError, "a leaf Variable"),
        (ef.variable, ef.GradientError, "only under no_grad"),
        (lambda a: np.broadcast_to(a, 4), ValueError, "read-only"),
    ],
)
def test_the_library_refuses_a_write_and_earlier_ones_stay(make, error, message):
    @ef.fuse
    def update(first, target):
        first += 1
        target += target * 2

    first, data = np.zeros(4), np.ones(4)
    with pytest.raises(error, match=message):
        update(first, make(data))
    assert (first.sum(), data.sum()) == (4, 4)


@pytest.mark.parametrize(
    "ask",
    [
        lambda x: 1 if x.sum() > 0 else 2,
        repr,
        np.asarray,
        np.cumsum,
        lambda x: x.item(),
        np.fft.fft,
    ],
)
def test_asking_for_a_value_gives_it(ask):
    assert ef.fuse(lambda x: ask(x * 3))(np.ones(1)) == ask(np.full(1, 3.0))


def test_stand_ins_become_arrays_wherever_they_are_left():
    class Holder:
        __slots__ = ("__dict__", "slot")

    holder, listed, cell = Holder(), [], None

    def body(x):
        nonlocal cell
        holder.plain, holder.slot, cell = x + 1, (x + 2,), x + 3
        listed.append({"deep": x + 4})
        return lambda later=x + 5: later

    later = ef.fuse(body)(np.zeros(2))
    found = holder.plain, *holder.slot, cell, listed[0]["deep"]
    assert [(type(x), x[0]) for x in found] == [(np.ndarray, n) for n in (1, 2, 3, 4)]
    assert np.cumsum(later() * 2).tolist() == [10, 20]


def test_a_call_keeps_nothing(reference_counting_alone):
    array = np.ones(2)
    alive, fused = weakref.ref(array), ef.fuse(lambda x: (x + 1)[::-1] * x)
    result = weakref.ref(fused(array))
    del array
    assert (alive(), result()) == (None, None)


@pytest.mark.parametrize("size", [5, 50_000])
@pytest.mark.parametrize("is_argument", [False, True])
def test_an_array_is_read_as_it_is_at_each_line(is_argument, size):
    values, step = np.ones(size), 0

    @ef.fuse
    def body(x):
        before = (x * values).sum()
        values[1] += step
        return before, (x * values).sum()

    # The write changes nothing at first.
    assert body(values if is_argument else np.ones(size)) == (size, size)
    step = 1
    assert body(values if is_argument else np.ones(size)) == (size, size + 1 + 2 * is_argument)


def test_code_that_demands_a_real_array_is_told_the_remedy():
    with pytest.raises(TypeError, match=r"np\.asarray\(x\)"):
        ef.fuse(lambda x: torch.from_numpy(x * 2))(np.ones(2))


def test_explain_tells_each_flush_with_its_line_and_its_reason():
    table = np.ones(100_000)

    def body(x):
        x[0] = 5
        spectrum = np.fft.fft(x * 2)
        return spectrum * table + 1

    x = np.ones(100_000)
    text = ef.fuse(body).explain(x)
    assert "(spectrum = np.fft.fft(x * 2)): numpy.fft.fft is not in the table" in text
    assert "as an argument" in text
    assert text.count("kernel ") == 3
    assert x[0] == 1


def test_strict_allows_writes_and_no_other_flush():
    @ef.fuse(strict=True)
    def body(x, peeks):
        before = x * 2
        x += 1
        return before if not peeks or before.sum() > 0 else None

    x = np.ones(2)
    assert (body(x, False).tolist(), x.tolist()) == ([2, 2], [2, 2])
    with pytest.raises(ef.TracingError, match=r"line \d+ \(return before.*__bool__"):
        body(x, True)


def test_a_bad_index_raises_at_its_line_or_else_from_the_call():
    def caught(x, rows):
        try:
            return ef.gather(x * 2, rows)
        except IndexError:
            return "caught"

    def unused(x, rows):
        ef.gather(x, rows)
        try:
            x += 1
        except IndexError:
            return "caught"

    x, rows = np.zeros(2), np.array([2])
    assert ef.fuse(caught)(x, rows) == "caught"
    with pytest.raises(IndexError):
        ef.fuse(unused)(x, rows)
    assert not x.any()


def test_numpy_raises_floating_point_errors_when_it_is_asked_to():
    def body(x):
        with np.errstate(divide="raise"):
            return 1 / (x - 1)

    with pytest.raises(FloatingPointError):
        ef.fuse(body)(np.ones(2))


def test_a_gradient_reaches_one_result_from_another():
    def body(x):
        hidden = x * 3
        row = hidden[0]
        return hidden, row, (row * row).sum()

    hidden, row, total = ef.fuse(body)(torch.ones(2, 2, requires_grad=True))
    found = torch.autograd.grad(total, [hidden, row])
    assert [x.tolist() for x in found] == [[[6, 6], [0, 0]], [6, 6]]


@pytest.mark.parametrize("how", ["function", "checkpoint"])
def test_torch_code_that_takes_no_stand_ins_keeps_its_gradient(how):
    class Triple(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: x * 3)

    def function(x):
        return Triple.apply(x * 2).sum()

    def checkpoint(x):
        return torch.utils.checkpoint.checkpoint(lambda y: y * 3, x * 2, use_reentrant=True).sum()

    x = torch.ones(2, requires_grad=True)
    ef.fuse({"function": function, "checkpoint": checkpoint}[how])(x).backward()
    assert x.grad.tolist() == [6, 6]


def test_threads_of_the_body_share_its_stand_ins():
    def body(x):
        doubled = x * 2
        with ThreadPoolExecutor(4) as pool:
            return sum(pool.map(lambda n: ef.sum(doubled + n) + float(doubled[0]), range(40)))

    assert ef.fuse(body)(np.ones(3)) == body(np.ones(3))
