"""The user's own pointwise arithmetic is rounded as written, bit for bit as NumPy rounds it."""

import re

import ml_dtypes
import numpy as np
import pytest

import einfuse as ef

pytestmark = pytest.mark.usefixtures("traced")

FULL, HALF = [np.float32, np.float64], [np.float16, ml_dtypes.bfloat16]
LENGTH = 1003
"""Whole vectors and a remainder."""
FORMULAS = {
    "difference of squares": lambda a, b, c: a * a - b * b,
    "product plus": lambda a, b, c: a * b + c,
    "minus product": lambda a, b, c: c - a * b,
    "two products": lambda a, b, c: a * b + b * c,
    "products from the left": lambda a, b, c: a * b * c,
    "products from the right": lambda a, b, c: a * (b * c),
    "products in pairs": lambda a, b, c: (a * b) * (c * a),
    "sums from the left": lambda a, b, c: a + b + c,
    "sums from the right": lambda a, b, c: a + (b + c),
    "common factor": lambda a, b, c: a * b + a * c,
    "error of a sum": lambda a, b, c: b - ((a + b) - a),
    "quotient of a product": lambda a, b, c: a * b / c,
    "product of a quotient": lambda a, b, c: a / c * b,
    "two divisions": lambda a, b, c: a / b / c,
    "division by a number": lambda a, b, c: a / 3 + b,
    "two numbers": lambda a, b, c: a * 3 * 7 - b,
    "horner": lambda a, b, c: ((a * c + b) * c + a) * c + b,
    "square": lambda a, b, c: a**2 - b,
    "root": lambda a, b, c: np.sqrt(a * a + b * b) * c,
    "comparison": lambda a, b, c: np.where(a * b / b == a, a, c),
}


def random_arrays(dtype, *shapes):
    generator = np.random.default_rng(0)
    return [
        (generator.uniform(0.5, 2, shape) * generator.choice([-1, 1], shape)).astype(dtype)
        for shape in shapes
    ]


def assert_same_bits(result, expected, name=""):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape), name
    bits = [np.ascontiguousarray(x).view(np.uint8) for x in (result, expected)]
    np.testing.assert_array_equal(*bits, err_msg=name)


def every_formula(a, b, c):
    return {name: formula(a, b, c) for name, formula in FORMULAS.items()}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_alone(name):
    """Alone, no product has a second use, which would keep a compiler from fusing it."""
    operands = random_arrays(np.float32, LENGTH, LENGTH, LENGTH)
    assert_same_bits(ef.fuse(FORMULAS[name])(*operands), FORMULAS[name](*operands))


@pytest.mark.parametrize("dtype", FULL + HALF)
@pytest.mark.parametrize(
    "shapes", [[LENGTH] * 3, [(37, 19), (19,), (37, 1)]], ids=["flat", "broadcast"]
)
def test_every_formula_in_one_kernel(dtype, shapes):
    operands = random_arrays(dtype, *shapes)
    results = ef.fuse(every_formula)(*operands)
    for name, expected in every_formula(*operands).items():
        assert_same_bits(results[name], expected, name)


@pytest.mark.parametrize("dtype", FULL + HALF)
def test_equal_products_cancel(dtype):
    (a,) = random_arrays(dtype, LENGTH)
    result = ef.fuse(lambda a, b: ef.sqrt(a * a - b * b))(a, a.copy())
    assert_same_bits(result, np.zeros_like(a))


@pytest.mark.parametrize("dtype", FULL)
def test_the_terms_of_a_sum_are_rounded_as_written(dtype):
    (a,) = random_arrays(dtype, (9, LENGTH))
    result = ef.fuse(lambda a, b: (a * a - b * b).sum(1))(a, a.copy())
    assert_same_bits(result, np.zeros(9, dtype))


@pytest.mark.parametrize("dtype", FULL + HALF)
def test_grouping_decides_what_overflows(dtype):
    def products(large, other, small):
        return large * (other * small), large * other * small

    largest = ml_dtypes.finfo(dtype).max
    operands = [np.full(19, value, dtype) for value in (largest, 4, 0.25)]
    finite, infinite = ef.fuse(products)(*operands)
    assert_same_bits(finite, operands[0])
    assert_same_bits(infinite, np.full(19, np.inf, dtype))


@pytest.mark.parametrize(("dtype", "size"), [(np.float32, 1e11), (np.float64, 1e22)])
@pytest.mark.parametrize("shape", [(200, 16), (7, 301)])
def test_softmax_of_large_scores(dtype, size, shape):
    def softmax(x, scale):
        e = ef.exp(x * scale - ef.max(x * scale, axis=1, keepdims=True))
        return e / ef.sum(e, axis=1, keepdims=True)

    x = (size * np.random.default_rng(0).standard_normal(shape)).astype(dtype)
    assert_same_bits(ef.fuse(softmax)(x, 0.3), (x == x.max(1, keepdims=True)).astype(dtype))


@pytest.mark.parametrize("dtype", FULL)
def test_a_complex_product_rounds_each_real_product(dtype):
    """NumPy's own loop fuses them on some processors, so the formula is the reference."""
    a, b, c, d = random_arrays(dtype, *[LENGTH] * 4)
    z, w = a + 1j * b, c + 1j * d
    result = ef.fuse(lambda z, w: z * w)(z, w)
    assert_same_bits(result.real, a * c - b * d)
    assert_same_bits(result.imag, a * d + b * c)
    assert not ef.fuse(lambda z, w: z * ef.conj(w))(z, z.copy()).imag.any()


@pytest.mark.parametrize("half", HALF)
@pytest.mark.parametrize("operation", [np.add, np.subtract, np.multiply, np.divide])
def test_half_precision_is_rounded_after_each_operation(half, operation):
    def body(a, b):
        return operation(operation(a, b), b).astype(np.float32)

    every_value = np.arange(1 << 16, dtype=np.uint16).view(half)
    others = np.random.default_rng(0).permutation(every_value)
    with np.errstate(all="ignore"):
        expected = body(every_value, others)
    np.testing.assert_array_equal(ef.fuse(body)(every_value, others), expected, strict=True)


def float_instructions(body, dtype):
    x = np.empty(LENGTH, dtype)
    ptx = ef.compile(body, x, x.copy(), x.copy(), target="sm_90").source("ptx")
    return set(re.findall(r"\b((?:fma|mad|mul|add|sub)(?:\.\w+)*?)\.b?f\d+(?:x2)?\s", ptx))


@pytest.mark.parametrize("dtype", [*FULL, *HALF, np.complex64, np.complex128])
def test_ptx_leaves_the_assembler_nothing_to_fuse(dtype):
    """ptxas may fuse a `mul` with an `add` unless they name their rounding."""
    found = float_instructions(lambda a, b, c: a * a - b * b + a * c, dtype)
    assert found == {"mul.rn", "add.rn", "sub.rn"}


def test_ptx_of_a_sum_still_fuses():
    assert "fma.rn" in float_instructions(lambda a, b, c: ef.einsum("i,i->", a, b), np.float32)
