"""An operation's first and second derivatives are finite, and right, wherever the true ones are.

The reference is the textbook formula in mpmath, whose exponents have no bounds.
"""

from itertools import product
from math import inf, prod

import mpmath
import numpy as np
import pytest
import torch

import einfuse as ef
from einfuse.program.pointwise import PRIMITIVES
from tests.numbers import test_elementwise

pytestmark = pytest.mark.usefixtures("traced")

mp = mpmath.mp.clone()
mp.prec = 400
REAL, COMPLEX = [np.float32, np.float64], [np.complex64, np.complex128]
ROUNDINGS = 8
"""In epsilons: a formula has a few operations, and an elementary function is off by a few."""


def whole_power(n):
    return lambda x: x**n, lambda x: n * x ** (n - 1), lambda x: n * (n - 1) * x ** (n - 2)


def half_sech(x):
    return mp.sech(x / 2) / 2


HOLOMORPHIC = {
    "positive": (lambda x: +x, lambda x: 1, lambda x: 0),
    "negative": (lambda x: -x, lambda x: -1, lambda x: 0),
    "exp": (ef.exp, mp.exp, mp.exp),
    "log": (ef.log, lambda x: 1 / x, lambda x: -1 / x**2),
    "sqrt": (ef.sqrt, lambda x: 0.5 / mp.sqrt(x), lambda x: -0.25 / mp.sqrt(x) / x),
    "sin": (ef.sin, mp.cos, lambda x: -mp.sin(x)),
    "cos": (ef.cos, lambda x: -mp.sin(x), lambda x: -mp.cos(x)),
    "tanh": (ef.tanh, lambda x: mp.sech(x) ** 2, lambda x: -2 * mp.tanh(x) * mp.sech(x) ** 2),
    "sigmoid": (
        ef.sigmoid,
        lambda x: half_sech(x) ** 2,
        lambda x: -mp.tanh(x / 2) * half_sech(x) ** 2,
    ),
    "whole_power": whole_power(3),
    **{f"x**{n}": whole_power(n) for n in (-3, -1, 0, 1, 2)},
}
"""Each function, then its first and second derivatives."""
UNARY = HOLOMORPHIC | {
    "abs": (abs, mp.sign, lambda x: 0),
    "conj": (ef.conj, lambda x: 1, lambda x: 0),
    **{f"x**{n}": whole_power(n) for n in (-70, 7, 70, -0.5, 0.5, 1.5, 2.5)},
}


def constants(*values):
    return lambda a, b: values


def power_slopes(x, p):
    """By x and p, then by x twice, x and p, and p twice."""
    if x < 0 and not (mp.isint(p) and abs(p) < 2**1024):
        return [mp.nan] * 5
    # A power this far from 1 outweighs any factor, and a further one takes minutes to find.
    size = mp.exp(max(min(p * mp.log(abs(x)), 10**6), -(10**6)))
    value, log = (size, mp.log(x)) if x > 0 else (size * (-1) ** int(p), mp.nan)
    first = p * value / x, value * log
    return *first, p * (p - 1) * value / x**2, value / x * (1 + p * log), value * log**2


BINARY = {
    "add": (lambda a, b: a + b, constants(1, 1, 0, 0, 0)),
    "subtract": (lambda a, b: a - b, constants(1, -1, 0, 0, 0)),
    "multiply": (lambda a, b: a * b, lambda a, b: (b, a, 0, 1, 0)),
    "divide": (lambda a, b: a / b, lambda a, b: (1 / b, -a / b**2, 0, -1 / b**2, 2 * a / b**3)),
    "power": (lambda a, b: a**b, power_slopes),
}
CHOICES = {
    "maximum": (ef.maximum, lambda a, b: (a > b) + (a == b) / 2),
    "minimum": (ef.minimum, lambda a, b: (a < b) + (a == b) / 2),
    "where": (lambda a, b: ef.where(a < b, a, b), lambda a, b: 1.0 * (a < b)),
}
"""Each function, and the share of the gradient that its first operand has."""


def test_no_operation_is_left_out():
    inside_derivatives = {"power_term", "sigmoid_slope", "direction"}
    copies = {"detach", "round_to_float16", "round_to_bfloat16"}
    differentiable = {name for name, operation in PRIMITIVES.items() if operation.pull_back}
    tested = {*UNARY, *BINARY, *CHOICES, *test_elementwise.DIFFERENTIATED}
    assert differentiable - inside_derivatives - copies <= tested


def edge_values(dtype):
    """Where a value, its square, its cube or its exponential leaves the type."""
    info = np.finfo(dtype)
    ends = [float(x) for x in (info.smallest_subnormal, info.smallest_normal, info.max)]
    sizes = [0, 0.5, 1, 2, 3, 20, inf, *ends, *(np.log(ends[2]) + np.array([-1, 1]))]
    sizes += [end ** (1 / n) * factor for end in ends[1:] for n in (2, 3) for factor in (0.5, 2)]
    return np.array([sign * size for size in sizes for sign in (1, -1)], dtype)


def approaches(x):
    """The number itself or, for zero and infinity, two that are far nearer to it than any float."""
    if x != 0 and np.isfinite(x):
        return [mp.mpmathify(x.item())]
    return [mp.ldexp(np.copysign(1, x).item(), n if x else -n) for n in (4400, 22001)]


def limits(formula, *operands):
    """A row for each value of a formula. It has NaN where the limit depends on the approach."""
    dtype = operands[0].dtype

    def rounded(value):
        if dtype.kind == "c":
            return complex(value)
        return np.nan if mp.im(value) else float(mp.re(value))

    def limit(point):
        found = np.array([[*map(rounded, formula(*x))] for x in product(*map(approaches, point))])
        return np.where((found == found[0]).all(0), found[0], np.nan)

    with np.errstate(over="ignore"):
        return np.array([limit(point) for point in zip(*operands, strict=True)]).T.astype(dtype)


def assert_right_where_finite(results, expected, operands, roundings=ROUNDINGS, floor=1):
    """Below `floor` times the smallest normal number, a result may have lost its digits."""
    info, faults = np.finfo(operands[0].dtype), []
    assert np.isfinite(expected).any(1).all()
    for n, (result, true) in enumerate(zip(results, expected, strict=True)):
        assert result.dtype == true.dtype
        with np.errstate(all="ignore"):
            allowed = roundings * info.eps * abs(true) + floor * info.smallest_normal
            is_right = np.isfinite(result) & (abs(result - true) <= allowed)
        faults += [
            f"derivative {n} at {', '.join(str(x[i]) for x in operands)}: {result[i]!s}, not {true[i]!s}"
            for i in np.flatnonzero(np.isfinite(true) & ~is_right)
        ]
    assert not faults, "\n".join(faults)


def gradients(y, variables):
    """Of the sum of the real parts. A constant has none."""
    if not y.requires_grad:
        return [torch.zeros_like(x) for x in variables]
    return torch.autograd.grad(y.real.sum(), variables, create_graph=True, materialize_grads=True)


def derivatives(function, *operands):
    """Of a fused pointwise function: the gradient, then the rows of the Hessian."""
    variables = [torch.tensor(x, requires_grad=True) for x in operands]
    first = gradients(ef.fuse(function)(*variables), variables)
    second = [entry for slope in first for entry in gradients(slope, variables)]
    return [x.numpy(force=True) for x in (*first, *second)]


@pytest.mark.parametrize("dtype", REAL)
@pytest.mark.parametrize("name", UNARY)
def test_one_operand(name, dtype):
    function, *slopes = UNARY[name]
    x = edge_values(dtype)
    x = x[~np.signbit(x)] if name == "log" else x
    expected = limits(lambda x: [slope(x) for slope in slopes], x)
    if name == "abs":
        expected[0, x == 0] = 0
    # A power's factor comes after the power has been rounded.
    n = abs(float(name.removeprefix("x**"))) if "**" in name else 3
    assert_right_where_finite(derivatives(function, x), expected, [x], floor=(n + 1) ** 2)


def pairs_of_edge_values(dtype):
    return [x.ravel() for x in np.meshgrid(*[edge_values(dtype)] * 2, indexing="ij")]


@pytest.mark.parametrize("dtype", REAL)
@pytest.mark.parametrize("name", BINARY)
def test_two_operands(name, dtype):
    function, slopes = BINARY[name]
    a, b = pairs_of_edge_values(dtype)
    expected = limits(slopes, a, b)[[0, 1, 2, 3, 3, 4]]
    roundings, floor = ROUNDINGS, 1
    if name == "power":
        # The exponent is rounded when it is lowered, and the factors come after the power.
        log = np.nan_to_num(abs(np.log(np.where(a == 0, 1, abs(a)))), posinf=0)
        p = np.minimum(abs(b), 2 * np.finfo(dtype).maxexp) + 2
        roundings, floor = ROUNDINGS + np.where(b - 1 + 1 == b, 0, p * log), (p + log) ** 2
    assert_right_where_finite(derivatives(function, a, b), expected, [a, b], roundings, floor)


@pytest.mark.parametrize("dtype", REAL)
def test_a_small_factor_saves_a_power_that_overflows(dtype):
    x = np.array([(2 * mp.mpf(float(np.finfo(dtype).max))) ** (-1 / 1.75)], dtype)
    expected = limits(lambda x: [slope(x) for slope in whole_power(0.25)[1:]], x)
    assert_right_where_finite(derivatives(lambda x: x**0.25, x), expected, [x])


@pytest.mark.parametrize("dtype", REAL)
def test_a_whole_exponent_in_an_array_at_zero(dtype):
    p = np.arange(5, dtype=dtype)
    first, second = derivatives(lambda x: x ** torch.tensor(p), np.zeros_like(p))
    assert (first.tolist(), second.tolist()) == ([0, 1, 0, 0, 0], [0, 0, 2, 0, 0])


@pytest.mark.parametrize("dtype", REAL)
@pytest.mark.parametrize("name", CHOICES)
def test_a_choice_shares_the_gradient_in_a_tie(name, dtype):
    function, share = CHOICES[name]
    a, b = pairs_of_edge_values(dtype)
    expected = [share(a, b), 1 - share(a, b), *np.zeros((4, len(a)))]
    np.testing.assert_array_equal(derivatives(function, a, b), expected)


@pytest.mark.parametrize("dtype", REAL)
@pytest.mark.parametrize("axis", [0, 1])
def test_max_shares_the_gradient_in_a_tie(axis, dtype):
    a, b = pairs_of_edge_values(dtype)
    x = np.stack([a, b, a, a, b], axis)
    hits = x == x.max(axis, keepdims=True)
    first, second = derivatives(lambda x: ef.max(x, axis=axis), x)
    np.testing.assert_array_equal(first, (hits / hits.sum(axis, keepdims=True)).astype(dtype))
    assert not second.any()


def test_the_tape_has_a_second_derivative_where_the_first_overflows():
    x = ef.variable([2.0**600, 2.0])
    assert ef.grad(ef.grad((x**3).sum(), x).sum(), x).tolist() == [6 * 2.0**600, 12]
    assert ef.grad(ef.grad((-x).sum(), x).sum(), x).tolist() == [0, 0]


def test_the_second_derivative_through_a_tied_max():
    x = ef.variable([3.0, 1.0, 3.0])
    first = ef.grad(x.max() ** 2, x)
    assert (first.tolist(), ef.grad(first[0], x).tolist()) == ([3, 0, 3], [0.5, 0, 0.5])


@pytest.mark.parametrize("dtype", COMPLEX)
@pytest.mark.parametrize("name", [*HOLOMORPHIC, "abs"])
def test_one_complex_operand(name, dtype):
    sizes = edge_values(np.finfo(dtype).dtype)
    sizes = sizes[np.isfinite(sizes) & (abs(sizes) >= np.finfo(dtype).smallest_normal)]
    z = np.concat([sizes * dtype(0.75 + 0.5j), sizes + dtype(0.25j)])
    if name == "abs":
        function, slopes = abs, [mp.sign, lambda z: -1j * z * z.imag / abs(z) ** 3]
        expected = limits(lambda z: [slope(z) for slope in slopes], z)
    else:
        function, *slopes = HOLOMORPHIC[name]
        expected = limits(lambda z: [slope(z) for slope in slopes], z).conj()
    assert_right_where_finite(derivatives(function, z), expected, [z], floor=16)


def exact(matrix):
    return mp.matrix(matrix.tolist())


def as_array(matrix, dtype):
    return np.array(matrix.tolist(), dtype)


def cofactors_and_their_change(matrix, direction):
    """By central differences, a tiny step to either side, where the matrix has an inverse."""
    step = mp.ldexp(1, -80)
    sides = [exact(matrix) + exact(direction) * (sign * step) for sign in (1, -1)]
    after, before = (mp.det(side) * mp.inverse(side).T for side in sides)
    return (after + before) / 2, (after - before) / (2 * step)


def determinant_derivatives(matrices, directions, determinant=ef.det):
    x = ef.variable(matrices)
    first = ef.grad(determinant(x).sum(), x)
    second = ef.grad((first * directions).sum(), x)
    return first.detach().numpy(), second.detach().numpy()


def singular_matrices(generator, n):
    """Of whole numbers, so exactly singular. With two ranks lost, only the Hessian is left."""
    for rank in sorted({max(n - lost, 0) for lost in (1, 2, 3, n)}):
        yield generator.integers(-3, 4, (n, rank)) @ generator.integers(-3, 4, (rank, n))
    for place in (0, n - 1):
        matrix = generator.integers(1, 9, (n, n)) * generator.choice([-1, 1], (n, n))
        matrix[:, place] = 0
        yield from (matrix, matrix.T)
    yield np.diag(np.arange(n))
    yield np.eye(n, k=1)


@pytest.mark.parametrize(
    ("n", "dtype"), [*((n, np.float64) for n in range(1, 9)), (3, np.float32), (5, np.float32)]
)
def test_the_determinant_of_a_singular_matrix(n, dtype):
    generator, eps = np.random.default_rng(n), np.finfo(dtype).eps
    matrices = np.array([*singular_matrices(generator, n)], dtype)
    directions = generator.uniform(-1, 1, matrices.shape).astype(dtype)
    results = determinant_derivatives(matrices, directions)
    for matrix, direction, *found in zip(matrices, directions, *results, strict=True):
        # Elimination moves the matrix by n epsilons of its norm. What that does to a minor follows
        # from the largest singular values.
        values = np.linalg.svdvals(matrix.astype(float))
        moved = n * eps * max(values[0], 1)
        scales = [1, n * np.linalg.norm(direction, 2)]
        for order, true in enumerate(cofactors_and_their_change(matrix, direction)):
            allowed = moved * prod(values[: max(n - 2 - order, 0)] + moved) * scales[order]
            error = abs(found[order] - as_array(true, float)).max()
            assert error <= allowed, (order, matrix)


def test_an_unused_inverse_does_not_spoil_the_gradient_of_a_determinant():
    matrix, direction = np.diag([2.0, 3.0, 5.0, 0.0]), np.eye(4)
    first, second = determinant_derivatives(matrix, direction, lambda x: ef.inv_det(x)[1])
    np.testing.assert_array_equal(first, np.diag([0, 0, 0, 30]))
    np.testing.assert_array_equal(second, np.diag([15, 10, 6, 31]))


def equilibrated_condition(matrix):
    """What bounds the error once the rows, then the columns, are scaled to a largest entry of 1."""
    logs = np.log2(abs(matrix).astype(float))
    for axis in (1, 0):
        logs -= logs.max(axis, keepdims=True)
    return float(np.linalg.cond(np.sign(matrix) * 2**logs))


def badly_scaled(generator, n, dtype):
    """Well-conditioned matrices, with rows or columns scaled so that products of a few overflow."""
    most = np.finfo(dtype).maxexp - 8
    balanced = np.array([most] * (n // 2) + [0] * (n % 2) + [-most] * (n // 2))
    none, mixed = 0 * balanced, generator.permutation(balanced) // 2
    scalings = [(balanced, none), (-balanced, none), (none, balanced), (balanced // 2, mixed)]
    scalings += [(none + most, none), (none - most, none)]
    for rows, columns in scalings:
        parts = generator.uniform(-1, 1, (2, n, n))
        core = parts[0] + 1j * parts[1] if dtype in COMPLEX else parts[0]
        core = generator.permutation(core + 2 * n * np.eye(n)).astype(dtype)
        yield core, 2.0 ** (rows[:, None] + columns)


@pytest.mark.parametrize(
    ("n", "dtype"), [*product([2, 3, 4, 5, 8], REAL), (3, np.complex64), (6, np.complex128)]
)
def test_huge_and_tiny_entries(n, dtype):
    cores, scales = map(
        np.array, zip(*badly_scaled(np.random.default_rng(n), n, dtype), strict=True)
    )
    matrices, info = (cores * scales).astype(dtype), np.finfo(dtype)
    results = ef.det(matrices), ef.inv(matrices), *ef.inv_det(matrices)[::-1]
    slopes = determinant_derivatives(matrices, matrices)[0] if dtype in REAL else cores
    for i, (core, scale) in enumerate(zip(cores, scales, strict=True)):
        allowed = 2 * n * float(info.eps) * equilibrated_condition(matrices[i])
        determinant = mp.det(exact(core)) * mp.fprod(scale.diagonal().tolist())
        inverse = as_array(mp.inverse(exact(core)), complex)
        with np.errstate(over="ignore"):
            true = np.array(complex(determinant) if dtype in COMPLEX else float(determinant), dtype)
        for found in results[0::2]:
            if np.isfinite(true) or dtype in REAL:
                np.testing.assert_allclose(found[i], true, rtol=allowed, atol=0)
        for found in results[1::2]:
            assert abs(found[i] * scale.T - inverse).max() <= allowed * abs(inverse).max()
        if dtype in REAL and 0 < abs(true) < inf:
            with np.errstate(over="ignore"):
                size = float(determinant) * (abs(inverse).max() / scale)
            fits = abs(size) < info.max
            cofactors = size[fits] * (inverse.real.T / abs(inverse).max())[fits]
            assert (abs(slopes[i][fits] - cofactors) <= allowed * abs(size[fits])).all()
