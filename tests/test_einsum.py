"""einsum's notation, options and numbers."""

import itertools
import tracemalloc

import ml_dtypes
import numpy as np
import opt_einsum
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einfuse as ef
from benchmarks import cases
from einfuse import dtypes
from einfuse.execute import launcher
from tests.support import assert_matches, numpy_type, random_values, shaped_like, site_for


def draw(*shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape) for shape in shapes]


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("ba", [(2, 3)]),
        ("aB", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("iij->ij", [(3, 3, 4)]),
        (" i j , j k -> k i ", [(2, 3), (3, 4)]),
        ("...ij,...jk", [(5, 1, 2, 3), (4, 3, 2)]),
        ("i...j,j...->...i", [(2, 5, 3), (3, 4, 1)]),
        ("ij,jk->ik", [(2, 1), (3, 4)]),
        ("ij,ij,j->i", [(1, 3), (4, 1), (3,)]),
        (",i->i", [(), (3,)]),
        ("", [()]),
        ("ij,jk->ik", [(2, 0), (0, 4)]),
        ("ij,jk->ik", [(0, 3), (3, 4)]),
        ("ij,j->i", [(2, 1), (0,)]),
    ],
)
def test_notation(subscripts, shapes):
    operands = draw(*shapes)
    assert_allclose(ef.einsum(subscripts, *operands), np.einsum(subscripts, *operands), strict=True)


def test_an_ellipsis_left_out_of_the_output_is_summed():
    (a,) = draw((2, 3, 4))
    assert_allclose(ef.einsum("i...->i", a), a.sum(axis=(1, 2)))


def test_unicode_labels():
    a, b = draw((2, 3), (3, 4))
    assert_allclose(ef.einsum("αβ,β字->字α", a, b), (a @ b).T)


def test_interleaved_form():
    a, b = draw((5, 2, 3), (3, 4))
    assert_allclose(ef.einsum(a, [..., 100, 1], b, [1, 20]), (a @ b).mT)
    assert_allclose(ef.einsum(a, (0, 1, 2), b, np.array([2, 3]), [3, 0]), (a @ b).sum(1).T)


def test_hundreds_of_operands_and_labels():
    matrices = [np.linalg.qr(matrix)[0] for matrix in draw(*[(3, 3)] * 200)]
    arguments = [item for n, matrix in enumerate(matrices) for item in (matrix, [n, n + 1])]
    assert_allclose(ef.einsum(*arguments), np.linalg.multi_dot(matrices), atol=1e-12)


def test_lists_and_numbers():
    assert_array_equal(ef.einsum("i,->i", [1, 2], 3), [3, 6], strict=True)
    assert_array_equal(ef.einsum("i,->i", [1, 2], 0.5), [0.5, 1.0], strict=True)
    assert ef.einsum("i,->i", np.ones(2, np.float32), 0.5).dtype == np.float32
    assert ef.einsum("i,->i", np.ones(2, np.float32), np.float64(0.5)).dtype == np.float64
    assert ef.einsum("i,->i", np.ones(2, np.float32), 1j).dtype == np.complex64
    assert type(ef.einsum(",", 2, 3.0)) is np.float64


def test_subclasses_and_the_other_byte_order():
    a, b = draw((2, 3), (3, 4))
    result = ef.einsum("ij,jk->ik", np.ma.array(a), b.astype(">f8"))
    assert_allclose(result, a @ b, strict=True)
    out = np.zeros((2, 4), ">c16")
    assert ef.einsum("ij,jk->ik", a, b, out=out) is out
    assert_allclose(out, a @ b)


def test_results_are_new_aligned_and_own_their_memory():
    (a,) = draw((3, 5))
    result = ef.einsum("ij->ji", a)
    assert not np.shares_memory(result, a)
    assert result.flags.c_contiguous
    assert result.flags.owndata
    assert result.ctypes.data % 64 == 0
    result.resize((5000, 3), refcheck=False)
    assert_array_equal(result[:5], a.T)


@pytest.mark.parametrize(
    ("order", "operand_order", "expected"),
    [
        ("C", "F", "C"),
        ("F", "C", "F"),
        ("A", "F", "F"),
        ("A", "C", "C"),
        ("K", "F", "F"),
        ("k", "C", "C"),
    ],
)
def test_order(order, operand_order, expected):
    a, b = (np.asarray(x, order=operand_order) for x in draw((2, 3), (3, 4)))
    result = ef.einsum("ij,jk->ik", a, b, order=order)
    assert result.flags[f"{expected}_CONTIGUOUS"]
    assert_allclose(result, a @ b)


def test_out_may_overlap_an_operand_even_after_a_call_where_it_did_not():
    a, b, spare = draw((40, 40), (40, 40), (40, 40))
    expected = a @ b
    ef.einsum("ij,jk->ik", a, b, out=spare)
    assert ef.einsum("ij,jk->ik", a, b, out=a) is a
    assert_allclose(a, expected)
    line = np.arange(100.0)
    ef.einsum("i->i", line[:-1], out=line[:0:-1])
    assert_array_equal(line[1:], np.arange(99.0)[::-1])


def test_an_explicit_path_is_honoured():
    # The first product overflows only if the two large factors meet.
    operands = [np.full((2, 2), value, np.float32) for value in (1e30, 1e30, 1e-30)]
    assert np.isinf(ef.einsum("ij,jk,kl->il", *operands, optimize=[(0, 1), (0, 1)])).all()
    path = ["einsum_path", (1, 2), (0, 1)]
    assert_allclose(ef.einsum("ij,jk,kl->il", *operands, optimize=path), 4e30, rtol=1e-6)


@pytest.mark.parametrize(
    "optimize", [False, "greedy", ("optimal", 100), [(0, 1, 2)], [(2,), (0, 2), (1, 0)]]
)
def test_other_ways_to_write_optimize(optimize):
    a, b, c = draw((2, 3), (3, 4), (4, 5))
    assert_allclose(ef.einsum("ij,jk,kl->il", a, b, c, optimize=optimize), a @ b @ c)


@pytest.mark.parametrize(("narrow", "value", "count"), [(bool, True, 3), (np.int8, 100, 3)])
def test_promotion_comes_before_a_lone_sum(narrow, value, count):
    result = ef.einsum("i,j->j", np.full(count, value, narrow), np.ones(2, np.float32))
    assert_array_equal(result, np.full(2, value * count, np.float32), strict=True)


def test_dtype_and_a_wider_out_apply_to_every_intermediate():
    a = np.full((3, 3), 200, np.uint8)
    assert_array_equal(ef.einsum("ij,jk,kl->il", a, a, a), a @ a @ a, strict=True)
    assert (ef.einsum("ij,jk,kl->il", a, a, a, dtype=np.int64) == 9 * 200**3).all()
    assert (ef.einsum("ij,jk,kl->il", a, a, a, out=np.empty((3, 3), np.int64)) == 9 * 200**3).all()


def test_promotion_is_numpys():
    for pair in itertools.combinations(
        ["bool", "uint8", "int32", "uint64", "float16", "complex64"], 2
    ):
        assert ef.einsum("i,i", *(np.ones(2, name) for name in pair)).dtype == np.result_type(*pair)
    halves = np.ones(2, np.float16), np.ones(2, ml_dtypes.bfloat16)
    assert ef.einsum("i,i", *halves).dtype == np.float32


def test_bool_is_an_or_of_ands():
    a = np.array([[2, 0, 0], [0, 0, 1]], np.uint8).view(bool)
    assert_array_equal(ef.einsum("ij,j->i", a, [True, True, False]), [True, False], strict=True)
    assert ef.einsum("i->", np.ones(256, bool)) == np.True_


def test_infinities_and_signed_zeros_are_kept():
    a = np.zeros((20, 19))
    a[3, 18] = np.inf
    result = ef.einsum("ij,jk->ik", a, np.zeros((19, 5)))
    assert_array_equal(np.isnan(result).all(axis=1), np.arange(20) == 3)
    assert ef.einsum("i,j->", np.ones(19), np.full(3, np.inf)) == np.inf
    assert np.signbit(ef.einsum("i,->i", np.zeros(9), -1.0)).all()


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("i->", [(20_000_000,)]),
        ("ij->j", [(3_000_000, 4)]),
        ("ij,jk->ik", [(7, 400_000), (400_000, 16)]),
    ],
)
def test_long_single_precision_sums_stay_accurate(subscripts, shapes):
    operands = [np.full(shape, 0.1, np.float32) for shape in shapes]
    expected = np.einsum(subscripts, *operands, dtype=np.float64)
    assert_allclose(ef.einsum(subscripts, *operands), expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_half_precision_sums_in_single(name):
    assert ef.einsum("i->", np.ones(8192, numpy_type(name))) == 8192


@pytest.mark.parametrize("target", ["avx2", "sse2"])
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_every_half_value_and_every_tie_converts_exactly(name, target):
    def convert(values, dtype):
        site = site_for("i->i", 1, shaped_like(target), casting="unsafe")
        return site((values,), np.empty(values.shape, dtype))

    halves = np.arange(1 << 16, dtype=np.uint16).view(numpy_type(name))
    singles = halves.astype(np.float32)
    assert_array_equal(convert(halves, np.float32), singles)
    assert_array_equal(convert(singles, halves.dtype).astype(np.float32), singles)
    finite = np.unique(singles[np.isfinite(singles)]).astype(np.float64)
    ties = (finite[:-1] + finite[1:]) / 2
    assert_array_equal(convert(ties.astype(np.float32), halves.dtype), ties.astype(halves.dtype))
    # Rounding these to float32 first would turn them into ties.
    assert_array_equal(convert(np.nextafter(ties, np.inf), halves.dtype).astype(float), finite[1:])
    assert_array_equal(
        convert(np.nextafter(ties, -np.inf), halves.dtype).astype(float), finite[:-1]
    )


@pytest.mark.parametrize("name", dtypes.BY_NAME)
def test_transposes_of_short_rows(name):
    generator = np.random.default_rng(0)
    for length in (2, 3, 5):
        rows = random_values(generator, (40, 9), name)[:, :length]
        out = np.zeros((40, 9), rows.dtype)[:, :length]
        site_for("ni,i->ni", 2, schedule="lanes")((rows, rows[0]), out)
        assert_matches(out, "ni,i->ni", (rows, rows[0]))


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("source", dtypes.BY_NAME)
def test_casts_agree_with_numpy(source):
    values = np.linspace(0, 100, 37).astype(numpy_type(source))
    for name in dtypes.BY_NAME:
        result = ef.einsum("i->i", values, dtype=name, casting="unsafe")
        wide = values.astype(np.complex128 if "complex" in source else np.float64)
        assert_array_equal(
            result, (wide if "complex" in name else wide.real).astype(numpy_type(name)), strict=True
        )


@pytest.mark.parametrize("case", cases.load(), ids=lambda case: case.name)
def test_real_workloads(case):
    operands = case.operands()
    expected = opt_einsum.contract(case.subscripts, *operands, optimize="dp")
    tolerance = 500 * np.finfo(case.dtype).eps * np.abs(expected).max()
    assert np.abs(ef.einsum(case.subscripts, *operands) - expected).max() <= tolerance


def test_a_fused_chain_allocates_its_result_and_little_else():
    subscripts = "ai,bj,ck,eabc,al,bm,cn,elmn->eijk"
    operands = draw(*[(5, 4)] * 3, (3000, 5, 5, 5), *[(5, 4)] * 3, (3000, 4, 4, 4))
    assert_matches(ef.einsum(subscripts, *operands), subscripts, operands)
    launcher.spare_scratch[0] = None
    tracemalloc.start()
    result = ef.einsum(subscripts, *operands)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.nbytes <= peak < result.nbytes + ef.get_num_threads() * 100_000
