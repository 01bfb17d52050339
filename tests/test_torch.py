"""einsum on torch tensors."""

import numpy as np
import pytest
import torch
from hypothesis import given
from torch.autograd import forward_ad
from torch.testing import assert_close

import einfuse as ef
from tests.strategies import contractions
from tests.support import assert_matches, run_python, threads

TYPES = ["bool", "uint8", "int32", "int64", "float16", "float32", "float64", "complex64"]


@given(case=contractions(types=TYPES, layouts=("F", "shuffled", "gapped")))
def test_random_contractions(case):
    arrays = [array.astype(case.types[0]) for array in case.operands()]
    result = ef.einsum(case.subscripts, *map(torch.from_numpy, arrays))
    assert result.is_contiguous()
    assert_matches(result.numpy(), case.subscripts, arrays)


def test_numpy_operands_and_numbers_go_along():
    result = ef.einsum("i,i,i,->i", np.float32([1, 2]), torch.tensor([3, 4]), [1, 1], 0.5)
    assert_close(result, torch.tensor([1.5, 4.0]))


@pytest.mark.parametrize(
    "pair",
    [
        (torch.ones(2, dtype=torch.int64), torch.ones(2, dtype=torch.float16)),
        (torch.ones(2, dtype=torch.bfloat16), torch.ones(2, dtype=torch.float16)),
        (torch.ones(2), torch.ones((), dtype=torch.float64)),
        (torch.ones(2, dtype=torch.int32), 0.5),
        (torch.ones(2, dtype=torch.bfloat16), 2),
    ],
)
def test_promotion_is_torchs(pair):
    assert_close(ef.einsum("...,...", *pair), pair[0] * pair[1])


def test_lazy_conjugates_and_negations_are_seen_after_a_warm_call():
    z = torch.tensor([1 + 2j, 3 + 4j])
    for plain, lazy in ((z, z.conj()), (z.imag, z.conj().imag)):
        assert_close(ef.einsum("i->", plain), plain.sum())
        assert_close(ef.einsum("i->", lazy), lazy.sum())


def test_a_gradient_is_never_dropped_after_a_warm_call():
    a = torch.ones(3)
    assert ef.einsum("i,i", a, a) == 3
    assert ef.einsum("i,i", a, torch.ones(3, requires_grad=True)).requires_grad
    with forward_ad.dual_level():
        assert (
            forward_ad.unpack_dual(
                ef.einsum("i,i", a, forward_ad.make_dual(torch.ones(3), a))
            ).tangent
            == 3
        )
    assert_close(torch.func.grad(lambda x: ef.einsum("i,i", x, a))(a), a)
    with torch.no_grad():
        assert ef.einsum("i,i", a, torch.nn.Parameter(a)) == 3


def test_a_view_of_a_freed_storage_is_refused_after_a_warm_call():
    whole = torch.ones(1000)
    views = whole[:990], whole[10:]
    assert [ef.einsum("i->", view) for view in views] == [990, 990]
    whole.untyped_storage().resize_(0)
    for position in range(2):
        with pytest.raises(ef.OperandError, match="freed or shrunk"):
            ef.einsum("i->", views[position])


def test_a_number_is_not_rounded_to_half_precision_first():
    small = torch.full((3,), 1e-3, dtype=torch.half)
    assert_close(ef.einsum("i,->i", small, 1e5), small * 1e5)


def test_kernels_run_on_torchs_threads_and_survive_a_fork():
    code = """
    import os, torch
    big = torch.ones(300, 300)
    (big @ big).sin()
    before = len(os.listdir("/proc/self/task"))
    print(ef.einsum("ij,jk", big, big).min().item(), len(os.listdir("/proc/self/task")) - before)
    if (child := os.fork()) == 0:
        os._exit(int(ef.einsum("ij,jk", big, big).numpy().min() != 300))
    print(os.waitpid(child, 0)[1])
    """
    assert run_python(code, OMP_NUM_THREADS="2").split() == ["300.0", "0", "0"]


def test_out_bumps_the_version_counter():
    weight, saved = torch.ones(2, requires_grad=True), torch.ones(2)
    for _ in range(2):
        loss = (weight * saved).sum()
        assert ef.einsum("ij->i", torch.ones(2, 3), out=saved) is saved
        assert saved.tolist() == [3, 3]
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_out_may_overlap_and_may_be_numpy():
    a = torch.arange(9.0).reshape(3, 3)
    expected, out = a @ a, np.zeros((3, 3), np.float32)
    assert ef.einsum("ij,jk", a, a, out=out) is out
    ef.einsum("ij,jk", a, a, out=a)
    assert_close(a, expected)
    assert_close(torch.from_numpy(out), expected)


def test_workers_flush_denormals_when_the_caller_does():
    tiny = np.full(1_000_000, 1e-30, np.float32)
    with threads(2):
        assert ef.einsum("i,->i", tiny, 1e-10).all()
        torch.set_flush_denormal(True)
        results = [ef.einsum("i,->i", tiny, 1e-10) for _ in range(20)]
        torch.set_flush_denormal(False)
    assert not np.any(results)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.ones(2, device="meta"), "on meta"),
        (torch.ones(2).to_sparse(), "not a dense tensor"),
        (torch.ones(2).to(torch.float8_e5m2), "type float8_e5m2"),
    ],
)
def test_tensors_that_cannot_be_read(tensor, message):
    with pytest.raises(ef.EinfuseError, match=message):
        ef.einsum("i->", tensor)


@pytest.mark.parametrize("step", [1, 2])
def test_a_warm_call_sees_that_a_storage_has_shrunk(step):
    x, out = torch.ones(64)[::step], torch.empty(64)[::step]
    for _ in range(2):
        ef.einsum("i->i", x, out=out)
    for tensor in (out, x):
        tensor.untyped_storage().resize_(200)
        with pytest.raises(ef.OperandError, match="freed or shrunk"):
            ef.einsum("i->i", x, out=out)


def test_a_warm_call_follows_the_default_type():
    assert [ef.exp(torch.arange(3)).dtype for _ in range(2)] == [torch.float32] * 2
    torch.set_default_dtype(torch.float64)
    try:
        assert ef.exp(torch.arange(3)).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_gradient_survives_a_write_through_numpy_to_torchs_memory():
    values, x = np.ones(3), ef.variable(np.ones(3))
    loss = (x * ef.asarray(torch.from_numpy(values))).sum()
    values[:] = 7
    loss.backward()
    assert x.grad.tolist() == [1, 1, 1]


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_fused_body_may_change_what_counts_no_writes(is_ours, traced):
    with torch.inference_mode():
        values = np.ones(3) if is_ours else torch.ones(3)
        captured = ef.asarray(values) if is_ours else values

        def body(x):
            total = x * captured
            values[:] = 7
            return total

        assert ef.fuse(body)(np.ones(3)).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("matrix", "cofactors"),
    [
        ([[0]], [[1]]),
        ([[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
        ([[1, 2, 3], [2, 4, 6], [0, 1, 5]], [[14, -10, 2], [-7, 5, -1], [0, 0, 0]]),
    ],
)
def test_the_gradient_of_a_singular_determinant(matrix, cofactors):
    x = torch.tensor([matrix] * 2, dtype=torch.float64, requires_grad=True)
    ef.det(x).sum().backward()
    assert x.grad.tolist() == [cofactors] * 2
    assert torch.autograd.gradgradcheck(ef.det, x)
