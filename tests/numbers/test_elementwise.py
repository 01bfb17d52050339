"""The elementwise functions against their libraries, and against mpmath."""

import operator

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F

import einfuse as ef

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
floats = pytest.mark.parametrize("dtype", [np.float32, np.float64])

ULPS = {
    **dict.fromkeys(["power", "log2", "log10", "cbrt"], 1),
    **dict.fromkeys(["exp2", "expm1", "log1p", "cosh", "hypot", "erf"], 2),
    **dict.fromkeys(["arcsin", "arccos", "arctan", "arctan2", "sinh"], 3),
    **dict.fromkeys(["arcsinh", "arccosh", "arctanh"], 3),
    "tan": 4,
}
EXACT = ["floor", "ceil", "trunc", "rint", "round", "sign", "fabs", "square", "reciprocal"]
EXACT += ["signbit", "isnan", "isinf", "isfinite"]
EXACT_PAIRS = "remainder fmod floor_divide copysign logical_and logical_or logical_xor".split()  # noqa: SIM905
PAIRS = {"power", "hypot", "arctan2", "logaddexp", *EXACT_PAIRS}
REFERENCES = {
    "log2": lambda x: mp.log(x, 2),
    "exp2": lambda x: 2**x,
    "cbrt": lambda x: mp.sign(x) * mp.cbrt(abs(x)),
}
SMOOTH = [name for name in (*ULPS, "logaddexp") if name != "cbrt"]
STEPS = ["floor", "ceil", "trunc", "round", "sign", "fmod", "remainder", "copysign"]
DIFFERENTIATED = {*SMOOTH, *STEPS, "cbrt", "rint", "floor_divide", "signed_remainder"}
DIFFERENTIATED |= {"half_power", "at_least", "at_most", "rising_abs"}


def edges(dtype):
    info = np.finfo(dtype)
    sizes = [
        0,
        0.1,
        0.5,
        1,
        1.5,
        2,
        2.5,
        3,
        27,
        1000,
        1 - info.epsneg,
        1 + info.eps,
        1 / info.eps + 1,
    ]
    sizes += [info.smallest_subnormal, info.smallest_normal, info.max, np.inf, np.nan]
    sizes += [np.log(info.max) + step for step in (-0.1, 0.5, 1)]
    return np.array([sign * size for size in sizes for sign in (1.0, -1.0)], dtype)


def samples(dtype, count, seed=0):
    rng, top = np.random.default_rng(seed), np.finfo(dtype).maxexp
    wide = [np.exp2(rng.uniform(-n, n, count)) * rng.choice([-1, 1], count) for n in (8, top - 1)]
    return np.concatenate([rng.uniform(-1, 1, count), rng.uniform(-4, 4, count), *wide]).astype(
        dtype
    )


def operands(name, dtype, count=2000):
    ends = edges(dtype)
    grid = [x.ravel() for x in np.meshgrid(ends, ends)] if name in PAIRS else [ends]
    return [np.concatenate([x, samples(dtype, count, seed)]) for seed, x in enumerate(grid)]


def fused(function):
    return ef.fuse(function, strict=True)


def assert_same(actual, expected, ulps=0, *, zeros=True, floor=0.0):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.dtype == expected.dtype
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    info = np.finfo(expected.dtype)
    tolerances = {"rtol": ulps * info.eps, "atol": ulps * info.smallest_subnormal + floor}
    np.testing.assert_allclose(actual, expected, **tolerances)
    if zeros:
        np.testing.assert_array_equal(*[np.signbit(x[expected == 0]) for x in (actual, expected)])


def in_numpy(name):
    return getattr(scipy.special if name in ("erf", "expit") else np, name)


@floats
@pytest.mark.parametrize(
    "name", [*ULPS, *EXACT, *EXACT_PAIRS, "logaddexp", "radians", "degrees", "logical_not"]
)
def test_values_are_those_of_numpy(name, dtype):
    function, args = in_numpy(name), operands(name, dtype)
    ulps = 0 if name in (*EXACT, *EXACT_PAIRS) else 6
    floor = np.finfo(dtype).eps * (name == "logaddexp")
    assert_same(fused(function)(*args), function(*args), ulps, floor=floor)


def worst_error(name, dtype, count):
    args = [samples(dtype, count, seed) for seed in range(1 + (name in PAIRS))]
    if name == "power":
        # Results all over the range, since the error of the logarithm grows with them.
        size = np.log(np.finfo(dtype).max) * np.random.default_rng(2).uniform(-1, 1, 4 * count)
        args = abs(args[0]), (size / np.log(abs(args[0]))).astype(dtype)
    reference = REFERENCES.get(name) or getattr(mp, name.replace("arc", "a"))
    results, worst = fused(in_numpy(name))(*args), 0.0
    with mp.workprec(100):
        for result, *point in zip(results, *args, strict=True):
            if (
                np.isfinite(result)
                and result
                and not (name in ("erf", "expm1") and abs(point[0]) > 1e3)
            ):
                error = abs(reference(*[mp.mpf(float(x)) for x in point]) - float(result))
                worst = max(worst, float(error / float(np.spacing(abs(result)))))
    return worst


@floats
@pytest.mark.parametrize("name", ULPS)
def test_accuracy(name, dtype):
    assert worst_error(name, dtype, 150) <= ULPS[name]


@floats
def test_results_that_can_be_exact_are(dtype):
    n = np.arange(11, dtype=dtype)
    tens, twos = (10 ** np.arange(11)).astype(dtype), (2 ** np.arange(11)).astype(dtype)
    results = fused(
        lambda n, t, w: (10**n, np.log10(t), np.exp2(n), np.log2(w), np.cbrt(n * n * n))
    )
    for actual, expected in zip(results(n, tens, twos), (tens, n, twos, n, n), strict=True):
        assert_same(actual, expected)


@floats
@pytest.mark.parametrize("exponent", [-4.5, -1.5, -0.5, 1.5, 2.5])
def test_half_powers(exponent, dtype):
    (x,) = operands("", dtype)
    assert_same(fused(lambda x: x**exponent)(x), x**exponent, 3)
    x = torch.from_numpy(edges(dtype))
    assert_same(fused(lambda x: x**exponent)(x), x**exponent, 3)


@floats
@pytest.mark.parametrize("decimals", [-2, 3])
def test_decimals(decimals, dtype):
    x = samples(dtype, 500)
    assert_same(fused(lambda x: x.round(decimals))(x), x.round(decimals))
    x = torch.from_numpy(x)
    assert_same(fused(lambda x: torch.round(x, decimals=decimals))(x), x.round(decimals=decimals))


def integer_pairs(dtype):
    info = np.iinfo(dtype)
    values = np.array([0, 1, 2, 7, 8, 31, 64, -1, -2, -7]).astype(dtype)
    values = np.append(values, np.array([info.min, info.max], dtype))
    return [x.ravel() for x in np.meshgrid(values, values)]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_integers_in_numpy(dtype):
    def body(a, b):
        powers = [a**b] if a.dtype.kind == "u" else []
        return (
            a // b,
            a % b,
            np.fmod(a, b),
            a << b,
            a >> b,
            np.sign(a),
            a.clip(2, b),
            np.isinf(a),
            *powers,
        )

    args = integer_pairs(dtype)
    for pair in zip(fused(body)(*args), body(*args), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64])
def test_integers_in_torch(dtype):
    def body(a, b):
        return a // 3, a % -3, a.fmod(7), a << b, a >> b, a**b, a.sign(), a.relu(), a.floor()

    a, b = map(torch.from_numpy, integer_pairs(dtype))
    for pair in zip(fused(body)(a, b), body(a, b), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (operator.mod, (torch.arange(4), torch.arange(4))),
        (operator.floordiv, (torch.arange(4), 0)),
        (operator.mod, (torch.arange(4, dtype=torch.uint8), 256)),
        (operator.pow, (np.arange(4), np.arange(4) - 1)),
    ],
)
def test_errors_of_the_library_stay(function, args, monkeypatch):
    monkeypatch.setenv("EINFUSE_ALWAYS_TRACE", "1")
    with pytest.raises((RuntimeError, ValueError)) as plain:
        function(*args)
    with pytest.raises(plain.type):
        ef.fuse(function)(*args)


def test_clip():
    def body(x, low, high):
        return (
            np.clip(x, low, high),
            x.clip(None, high),
            x.clip(min=0),
            np.clip(x, a_min=-1, a_max=2.5),
        )

    args = [x.ravel() for x in np.meshgrid(*[[-np.inf, -1, 0, 2, 3, np.nan]] * 3)]
    for pair in zip(fused(body)(*args), body(*args), strict=True):
        assert_same(*pair)
    small = np.arange(200, dtype=np.uint8)
    assert_same(ef.fuse(lambda x: np.clip(x, -5, 300))(small), small)


IN_TORCH = {name: getattr(torch, name.replace("power", "pow")) for name in (*SMOOTH, *STEPS)} | {
    **{name: getattr(F, name) for name in ("relu", "silu", "gelu", "softplus", "leaky_relu")},
    **{name: getattr(torch, name) for name in ("rsqrt", "square", "reciprocal", "deg2rad")},
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "steep softplus": lambda x: F.softplus(x, 3, 5),
    "clamp": lambda x: x.clamp(-1, 2),
    "clamp by tensors": lambda x: torch.clamp(x, min=x * x - 2, max=x * 0.5 + 1),
    "clamp by equal tensors": lambda x: x.clamp(x * x, x * x),
    "half power": lambda x: x**-1.5,
}


@pytest.mark.parametrize("name", IN_TORCH)
def test_values_and_two_derivatives_are_those_of_torch(name):
    def derivatives(function):
        rng, points = np.random.default_rng(0), [-2, -1, 0, 0.5, 1, 2, 25]
        grid = [x.ravel() for x in np.meshgrid(*[points] * (1 + (name in PAIRS)))]
        args = [torch.tensor([*x, *rng.uniform(-3, 3, 50)], requires_grad=True) for x in grid]
        value = function(*args)
        first = torch.autograd.grad(value.sum(), args, create_graph=True)
        total = sum([(x * x).sum() for x in (*first, *args)])
        return [x.detach().numpy() for x in (value, *first, *torch.autograd.grad(total, args))]

    ours, theirs = derivatives(fused(IN_TORCH[name])), derivatives(IN_TORCH[name])
    assert_same(ours[0], theirs[0], 8, floor=1e-15, zeros=name in STEPS)
    is_known = np.isfinite(theirs).all(axis=0)
    if name == "power":
        # The base 0 has limits of its own, which test_derivatives.py checks.
        is_known[:49] = False
    np.testing.assert_allclose(
        np.array(ours)[:, is_known], np.array(theirs)[:, is_known], 1e-9, 1e-12
    )


@pytest.mark.parametrize(
    "name",
    "abs cbrt floor round sign arctan2 log1p sinh fmod remainder floor_divide square".split(),  # noqa: SIM905
)
def test_values_and_gradients_are_those_of_jax(name):
    function = getattr(jnp, name)
    x = jnp.array([-2.5, -0.75, -0.0, 0, 0.5, 1.5, 4])
    args = (x, x[::-1] + 0.25)[: 1 + (name in PAIRS)]
    assert_same(fused(function)(*args), function(*args), 4, zeros=False)
    ours, theirs = [
        jax.grad(lambda *a, f=f: f(*a).sum())(*args) for f in (fused(function), function)
    ]
    assert_same(ours, theirs, 8, zeros=False)


def test_integers_in_jax():
    def body(a, b):
        return jax.lax.rem(a, b), a % b, a << b, a >> b

    args = [jnp.asarray(x) for x in integer_pairs(np.int32)]
    for pair in zip(fused(body)(*args), body(*args), strict=True):
        assert_same(*pair)


def test_tensors_have_the_operators():
    x = np.arange(-4, 5)
    for function in (operator.mod, operator.floordiv, operator.lshift, operator.rshift):
        assert_same(function(ef.asarray(x), 3), function(x, 3))
    np.testing.assert_allclose(np.arcsin(ef.asarray(x * 1j)), np.arcsin(x * 1j))


@pytest.mark.parametrize("target", ["sse2", "neon", "sm_90"])
def test_other_processors_need_no_library(target):
    def body(*arrays):
        results = []
        for x in arrays:
            names = [
                name
                for name in (*ULPS, "floor", "rint", "remainder", "floor_divide")
                if name != "tan"
            ]
            results.append(
                sum([in_numpy(name)(*[x, x + 1][: 1 + (name in PAIRS)]) for name in names])
            )
        return results

    kernel = ef.compile(body, np.ones(99), np.ones(99, np.float32), target=target)
    assert not any(
        name in kernel.source("asm") for name in ("einfuse_pow", "floor", "rint", "fmod")
    )
