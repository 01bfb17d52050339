"""Pointwise functions, reductions, and the functions that rearrange arrays, against NumPy."""

import operator

import numpy as np
import pytest
import scipy.special
import torch
from numpy.testing import assert_allclose, assert_array_equal

import einfuse as ef
from einfuse.planning.target import TARGETS

pytestmark = pytest.mark.usefixtures("traced")

REFERENCES = {
    name: getattr(np, name) for name in ("exp", "log", "sqrt", "sin", "cos", "tanh", "abs", "conj")
}
REFERENCES["sigmoid"] = lambda x: 1 / (1 + np.exp(-x))
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def draw(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", REFERENCES)
def test_real_functions_are_good_to_a_few_units_everywhere(name, dtype):
    info = np.finfo(dtype)
    sizes = np.geomspace(info.smallest_subnormal, info.max / 2, 20_000, dtype=np.longdouble)
    spread = [
        sizes,
        -sizes,
        np.linspace(-800, 800, 20_001),
        np.linspace(0.5, 2, 5000),
        np.arange(3000) * np.pi / 2,
    ]
    x = np.concatenate([*spread, [0, -0.0, np.inf, -np.inf, np.nan]]).astype(dtype)
    wide = x.astype(np.longdouble)
    expected = (scipy.special.expit if name == "sigmoid" else REFERENCES[name])(wide).astype(dtype)
    result = getattr(ef, name)(x)
    assert_allclose(
        result, expected, rtol=4 * info.eps, atol=2 * info.smallest_subnormal, strict=True
    )
    assert_array_equal(np.signbit(result[-5:-3]), np.signbit(expected[-5:-3]))


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("name", REFERENCES)
def test_complex_functions(name, dtype):
    z = (draw(2, 101) * 3).T.copy().view(complex).astype(dtype)
    assert_allclose(
        getattr(ef, name)(z),
        REFERENCES[name](z),
        rtol=30 * np.finfo(dtype).eps,
        atol=np.finfo(dtype).eps,
        strict=True,
    )


@pytest.mark.parametrize("target", TARGETS)
def test_every_body_compiles_for_every_target(target):
    def everything(x, indices):
        total = sum(getattr(ef, name)(x) for name in REFERENCES) ** x
        rows = ef.einsum("ij,njk->nik", ef.sparse(np.eye(3)), ef.gather(ef.inv(total), indices))
        return ef.max(ef.scatter_add(rows, indices, 5), 0)

    kernel = ef.compile(
        everything, np.ones((40, 3, 3), np.float32), np.zeros(70, int), target=target
    )
    assert "__" not in kernel.source("asm")


BINARY = ["add", "sub", "mul", "truediv", "lt", "le", "gt", "ge", "eq", "ne"]


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float16", "float32", "complex128"])
@pytest.mark.parametrize("name", BINARY)
def test_operators(name, dtype):
    a, b = (np.abs(draw(*shape) * 60).astype(dtype) for shape in ((3, 1, 19), (2, 19)))
    a, function = (a + 1j * b[0] if "complex" in dtype else a), getattr(operator, name)
    if "complex" in dtype and name in BINARY[4:8]:
        with pytest.raises(ef.DTypeError, match="not defined for complex128"):
            function(ef.asarray(a), b)
        return
    for left, right in ((a, b), (a, 3), (2.5, b)):
        expected = function(left, right)
        ours = function(
            *(ef.asarray(x) if x is a or (x is b and left is not a) else x for x in (left, right))
        )
        assert_allclose(
            ours.numpy(), expected, rtol=1e-3 if dtype == "float16" else 1e-6, strict=True
        )


@pytest.mark.parametrize("exponent", [0, 1, 2, 7, -3, 2.0, 0.5, 1.7, np.arange(4.0)])
def test_powers(exponent):
    x = np.abs(draw(5, 4))
    assert_allclose((ef.asarray(x) ** exponent).numpy(), x**exponent, strict=True)


def test_integer_and_reflected_powers_and_masks():
    numbers = ef.asarray([2, 3])
    assert_array_equal((numbers**39).numpy(), np.array([2, 3]) ** 39, strict=True)
    assert_allclose((2.0**numbers).numpy(), [4.0, 8.0], strict=True)
    assert (~(numbers > 2) | (numbers == 5) & (numbers < 9)).tolist() == [True, False]
    with pytest.raises(ef.DTypeError, match="negative power"):
        numbers**-1


def test_complex_division_does_not_overflow():
    z = np.array([1e300 + 1e300j, 3e-300 - 4e-300j])
    assert_allclose((ef.asarray(z) / z[:, None]).numpy().diagonal(), [1, 1])
    assert_allclose(ef.abs(z), np.abs(z))


def test_nan_wins_every_extreme():
    x = draw(70, 40)
    x[3, 39] = x[69, 0] = np.nan
    for axis in (0, 1, None):
        assert_array_equal(ef.max(x, axis), x.max(axis))
    assert_array_equal(ef.maximum(x, x[::-1]), np.maximum(x, x[::-1]))
    assert_array_equal(ef.minimum(0, x), np.minimum(0, x))
    assert_array_equal(ef.where(x > 0, x, 1), np.where(x > 0, x, 1))


@pytest.mark.parametrize("dtype", ["bool", "int8", "float32"])
@pytest.mark.parametrize(
    ("axis", "keepdims"), [(None, False), (1, True), ((0, -1), False), ((), False)]
)
@pytest.mark.parametrize("name", ["sum", "mean", "max"])
def test_reductions(name, axis, keepdims, dtype):
    x = (draw(5, 37, 3) * 40 - 20).clip(-120, 120).astype(dtype)
    expected = getattr(np, name)(x, axis=axis, keepdims=keepdims)
    assert_allclose(
        getattr(ef, name)(x, axis=axis, keepdims=keepdims),
        expected,
        rtol=1e-5,
        atol=1e-4,
        strict=True,
    )


def test_a_long_maximum_on_threads():
    x = -np.abs(draw(3_000_000))
    assert ef.max(x) == x.max()


@pytest.mark.parametrize(
    "shapes", [((3,), (3,)), ((2, 3), (3,)), ((3,), (4, 3, 2)), ((5, 1, 2, 3), (4, 3, 2))]
)
def test_matmul(shapes):
    a, b = (draw(*shape) for shape in shapes)
    assert_allclose(ef.matmul(a, b), a @ b, strict=True)
    assert_allclose((a @ ef.asarray(b)).numpy(), a @ b)


@pytest.mark.parametrize("axes", [0, 1, 2, (0, 1), ([2, 0], [0, 1])])
def test_tensordot(axes):
    a = draw(3, 3, 3)
    assert_allclose(ef.tensordot(a, a[0], axes), np.tensordot(a, a[0], axes), strict=True)


def test_joining_and_transposing():
    a, b = draw(4, 3), np.ones((4, 2), np.float32)
    assert_array_equal(ef.concat([a, b, a[:, :0]], axis=-1), np.hstack([a, b]), strict=True)
    assert_array_equal(ef.concat([a, [1, 2]], axis=None), [*a.ravel(), 1, 2])
    assert_array_equal(ef.stack([a, -a], axis=1), np.stack([a, -a], axis=1), strict=True)
    assert_array_equal(ef.transpose(a), a.T)
    assert ef.stack([torch.ones(2), [1, 2]]).dtype == torch.float32


def test_numpy_functions_on_our_tensors():
    x = ef.asarray([1.0, 4.0])
    assert isinstance(np.einsum("i,i", x, x), ef.Tensor)
    assert isinstance(np.ones(2) * np.sqrt(x), ef.Tensor)
    assert_array_equal(np.floor(x), np.cumsum(x) - [0, 1], strict=True)
    assert 4 in x


@pytest.mark.parametrize(
    ("action", "builtin", "message"),
    [
        (
            lambda: ef.maximum(draw(2, 3), draw(2)),
            ValueError,
            r"\(2, 3\) and \(2,\) cannot be broadcast",
        ),
        (lambda: ef.matmul(draw(2, 1), draw(3, 2)), ValueError, "'j' is 1 in operand 0"),
        (lambda: ef.tensordot(draw(2, 3), draw(1, 2), 1), ValueError, "is 3 in operand 0"),
        (lambda: ef.max(draw(0, 3), 0), ValueError, "empty axis"),
        (lambda: ef.sum(draw(2), 1), IndexError, "not all in range"),
        (lambda: ef.concat([]), ValueError, "no arrays"),
        (lambda: ef.concat([draw(2, 3), draw(2, 4)]), ValueError, r"piece 1 has shape \(2, 4\)"),
        (lambda: ef.stack([draw(2), draw(2, 1)]), ValueError, r"\[1, 2\] axes"),
        (lambda: -ef.asarray([True]), TypeError, "not defined for bool"),
        (lambda: ef.asarray([1], "uint8") + 256, ValueError, "does not fit in uint8"),
        (lambda: ef.asarray([1]).__iadd__(0.5), TypeError, "cannot be cast from float64 to int64"),
    ],
)
def test_mistakes(action, builtin, message):
    with pytest.raises(builtin, match=message) as raised:
        action()
    assert isinstance(raised.value, ef.EinfuseError)


def test_joining_long_arrays_writes_each_element_once():
    a, b = np.ones((2, 600, 700))
    plan = ef.compile(lambda a, b: ef.concat([a, b]), a, b).explain()
    assert f"{4 * a.nbytes:,} bytes read and written" in plan
