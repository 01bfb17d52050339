"""Our own tape, and modules."""

import copy
import threading

import numpy as np
import pytest
import safetensors.numpy
import torch
from numpy.testing import assert_allclose

import einfuse as ef
from tests.support import run_python, slow

pytestmark = pytest.mark.usefixtures("reference_counting_alone")


def _in_place(x, y):
    z = x * y
    z *= z
    z[0] += y
    z[:, 1:] = x[:, :2]
    z /= 2
    return z


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (2 - x) / (y * y + 1) + 3 / (2 + x**2) - 1.5**y,
        lambda x, y: (x @ y)[::2, None] * abs(-x.mT).reshape(3, 1, 3)[1:] @ y,
        lambda x, y: x.sum(0, keepdims=True) * y.mean() * (x > 0),
        _in_place,
    ],
)
def test_gradients_agree_with_torch(function):
    data = [np.random.default_rng(0).standard_normal(shape) for shape in ((3, 3), 3)]
    ours, theirs = list(map(ef.variable, data)), [torch.tensor(x, requires_grad=True) for x in data]
    function(*ours).sum().backward()
    if function is _in_place:
        # torch refuses these, because it does not copy what it saves.
        x, y = theirs
        z = (x * y) ** 2 + torch.eye(3)[:, :1] * y
        (torch.cat([z[:, :1], x[:, :2]], 1) / 2).sum().backward()
    else:
        function(*theirs).sum().backward()
    for variable, tensor in zip(ours, theirs, strict=True):
        assert_allclose(variable.grad.numpy(), tensor.grad)


def test_gradients_accumulate_and_a_variable_stays_a_leaf():
    x = ef.variable([1.0, 2.0], "float32")
    assert x.grad is None
    loss = (x.astype(float) * x).sum()
    loss.backward()
    loss.backward()
    assert (x.grad.tolist(), x.grad.dtype) == ([4, 8], np.float32)
    with ef.no_grad():
        x -= 0.25 * x.grad
    x.grad = None
    (x + x.detach()).backward([1, 10])
    assert (x.tolist(), x.grad.tolist()) == ([0, 0], [1, 10])


def test_the_complex_convention_is_torchs():
    z = ef.variable(1 + 2j)
    (abs(z) ** 2).backward()
    assert z.grad.item() == pytest.approx(2 + 4j)


def test_foreign_data_is_copied_and_tensors_are_shared():
    batch, ours = np.ones(2), ef.ones(2)
    x, weight = ef.constant(batch), ef.variable(ours)
    loss = (x * weight * batch).sum()
    batch[:] = 9
    loss.backward()
    assert (weight.grad.tolist(), weight.data_ptr()) == ([1, 1], ours.data_ptr())


def test_no_grad_nests_is_per_thread_and_survives_an_exception():
    x, seen = ef.variable(1.0), []
    with pytest.raises(ZeroDivisionError), ef.no_grad():  # noqa: PT012
        with ef.no_grad():
            pass
        thread = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        thread.start()
        thread.join()
        seen.append((x * 2).requires_grad)
        raise ZeroDivisionError
    assert (seen, (x * 2).requires_grad) == ([True, False], True)


def test_a_value_is_freed_once_nothing_can_need_it():
    before = ef.memory_stats()
    x = ef.variable(np.ones(10))
    summed, squared = x + 1, x * 2
    unneeded, needed = summed.weak(), squared.weak()
    loss = (summed + squared * squared).sum()
    del summed, squared
    assert (unneeded.expired, needed.expired) == (True, False)
    loss.backward()
    del loss
    assert (needed.expired, ef.memory_stats().graph_nodes) == (True, before.graph_nodes)
    del x
    assert ef.memory_stats() == before


def test_a_long_graph_has_no_recursion_limit():
    x = total = ef.variable(1.0)
    for _ in range(20_000):
        total = total + x
    total.backward()
    assert x.grad.item() == 20_001


@pytest.mark.parametrize("mode", ["contextlib.nullcontext", "ef.no_grad"])
@slow
def test_a_hundred_thousand_batches_leave_memory_flat(mode):
    code = f"""
    import contextlib, gc, os
    gc.disable()
    weight, data = ef.variable(np.ones(4)), np.ones((8, 4))
    def train(count):
        for _ in range(count):
            with {mode}():
                loss = ef.einsum("ni,i->", ef.variable(data), weight)
            if loss.requires_grad:
                loss.backward()
        return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE"), ef.memory_stats()
    before, after = train(2000), train(100_000)
    print(after[0] - before[0] < 1_000_000, after[1] == before[1])
    """
    assert run_python(code) == "True True"


@pytest.mark.parametrize(
    "change",
    [
        lambda t, _: t.fill_(0),
        lambda t, _: t[1:].__iadd__(1),
        lambda t, _: ef.einsum("i->i", np.float32([1, 2]), out=t),
        lambda t, _: t.torch().zero_(),
        lambda _, lender: lender.zero_(),
    ],
)
def test_a_saved_value_that_changes_is_noticed(change):
    lender = torch.ones(2)
    x, saved = ef.variable([1.0, 2.0]), ef.asarray(lender)
    loss = x.sum() + (x * saved).sum()
    change(saved, lender)
    with pytest.raises(ef.GradientError, match="changed in place"):
        loss.backward()
    assert x.grad is None


def test_writes_are_seen_both_ways_through_a_torch_export():
    ours, x, weight = ef.ones(2), ef.variable([1.0, 2.0]), torch.ones(2, requires_grad=True)
    exported = ours.torch()
    our_loss, their_loss = (x * ours).sum(), (weight * exported).sum()
    ours.fill_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        their_loss.backward()
    our_loss = (x * ours).sum()
    exported.zero_()
    with pytest.raises(ef.GradientError, match="changed in place"):
        our_loss.backward()


def _write_through_a_view(x):
    buffer = ef.zeros(2)
    buffer[:1].copy_(x[:1])
    return buffer.sum()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda _: ef.variable([1, 2]), "int64 has no gradient"),
        (lambda _: ef.constant(1.0).backward(), "not computed from a variable"),
        (lambda _: ef.constant(1.0).grad, "is a constant"),
        (lambda x: (x * 2).grad, "use ef.grad"),
        (lambda x: (x * 2).backward(), "not one real number"),
        (lambda x: x.__iadd__(1), "only under no_grad"),
        (lambda x: x[0].fill_(1), "only under no_grad"),
        (lambda x: x * torch.ones(2, requires_grad=True), "torch's graph"),
        (lambda x: ef.einsum("i->i", x, out=np.zeros(2)), "would lose"),
        (np.cumsum, "would lose"),
        (_write_through_a_view, "through another view"),
    ],
)
def test_a_gradient_is_never_silently_missing(action, message):
    x = ef.variable([1.0, 2.0])
    with pytest.raises(ef.GradientError, match=message):
        action(x)
    assert x.tolist() == [1, 2]


class Network(ef.nn.Module):
    def __init__(self):
        self.layers = [ef.nn.Linear(3, 4), ef.nn.Linear(4, 2, bias=False)]

    def forward(self, x):
        return self.layers[1](ef.tanh(self.layers[0](x)))


@pytest.fixture
def source():
    module = torch.nn.Module()
    module.layers = torch.nn.ModuleList([torch.nn.Linear(3, 4), torch.nn.Linear(4, 2, bias=False)])
    return module


@pytest.mark.parametrize("way", ["state_dict", "named_parameters", "safetensors"])
def test_loading_copies_and_matches_torch(way, source):
    state = source.named_parameters() if way == "named_parameters" else source.state_dict()
    if way == "safetensors":
        state = safetensors.numpy.load(
            safetensors.numpy.save({k: v.numpy() for k, v in state.items()})
        )
    network, x = Network(), torch.randn(5, 3)
    assert network.load_state_dict(state) == ([], [])
    expected = source.layers[1](source.layers[0](x).tanh())
    assert_allclose(network(x).numpy(), expected.detach(), atol=1e-6)
    network(x).sum().backward()
    expected.sum().backward()
    with ef.no_grad():
        for ours, theirs in zip(network.parameters(), source.parameters(), strict=True):
            assert_allclose(ours.grad.numpy(), theirs.grad, atol=1e-5)
            ours -= 1
            assert_allclose(ours.numpy(), theirs.detach() - 1)


def test_loading_without_a_copy_shares(source):
    network = Network()
    network.load_state_dict(source.state_dict(), copy=False)
    assert network.layers[0].weight.data_ptr() == source.layers[0].weight.data_ptr()
    with pytest.raises(ef.GradientError, match="no_grad"):
        network.layers[0].weight.fill_(0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers.1.weight": np.ones((4, 2))}, r"'layers.1.weight': its shape is \(4, 2\)"),
        (
            {"layers.1.weight": np.ones((2, 4), complex)},
            "'layers.1.weight': its type is complex128",
        ),
        ({"layers.1.weight": "text"}, "'layers.1.weight'"),
        ({"extra": 1}, r"unexpected \['extra'\]"),
    ],
)
def test_loading_is_all_or_nothing(change, message, source):
    network = Network()
    before = copy.deepcopy(network)
    with pytest.raises(ef.EinfuseError, match=message):
        network.load_state_dict(source.state_dict() | change)
    assert [p.tolist() for p in network.parameters()] == [p.tolist() for p in before.parameters()]
    assert network.load_state_dict({"extra": 1}, strict=False) == (
        list(network.state_dict()),
        ["extra"],
    )


@pytest.mark.parametrize(
    "use",
    [
        lambda x: ef.einsum("i,i", [x[0], x[1]], x),
        lambda x: ef.sum([1.0, x[1]]),
        lambda x: (x * 1).copy_([x[1], x[0]]),
        lambda x: (x * 1).copy_(torch.ones(2, requires_grad=True)),
        lambda x: ef.grad(np.ones(()), x),
    ],
)
def test_a_gradient_is_not_dropped_on_the_way_in(use):
    with pytest.raises(ef.GradientError):
        use(ef.variable([1.0, 2.0]))


@pytest.mark.parametrize(
    "write",
    [
        lambda c: ef.einsum("i->i", [9.0, 9.0], out=c.numpy()),
        lambda c: torch.from_dlpack(c).add_(1),
        lambda c: ef.asarray(np.asarray(c)).fill_(9),
    ],
)
@pytest.mark.parametrize("make", [ef.ones, lambda n: ef.asarray(np.ones(n))])
def test_a_write_that_cannot_be_seen_cannot_spoil_a_gradient(make, write):
    c, x = make(2), ef.variable([1.0, 2.0])
    y = (c * x).sum()
    write(c)
    y.backward()
    assert x.grad.tolist() == [1, 1]
