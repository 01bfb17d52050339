"""Comparisons, promotion and integer overflow in a fused function are those of the arrays' library.

The plain function is the reference. CI takes a seeded sample of the types, and the long run all.
"""

import operator
import random
from contextlib import contextmanager
from itertools import product
from math import inf, nan
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import einfuse as ef
from tests.support import slow

pytestmark = pytest.mark.usefixtures("traced")

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*ComplexHalf")

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
INEXACT = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
TYPES = ["bool", *INTEGERS, *INEXACT]
LIBRARIES = {
    "numpy": TYPES,
    "torch": TYPES,
    "jax": [name for name in TYPES if name not in ("int64", "uint64", "float64", "complex128")],
    "jax64": TYPES,
}
EDGES = 16
"""Values of each type. The same count lets kernels be shared."""
NUMBERS = [
    False,
    True,
    0,
    1,
    2,
    3,
    127,
    0.1,
    -0.0,
    0.5,
    2.0,
    2049.0,
    1e10,
    1e300,
    -inf,
    nan,
    2 - 1j,
]
WIDE_NUMBERS = [-1, -129, 128, 256, 2049, 2**24 + 1, 2**31, 2**53 + 1, -(2**63), 2**63, 2**64]
"""Each is beyond some integer type."""


def _operator(name):
    return lambda xp, a, b: getattr(operator, name)(a, b)


ORDERINGS = {name: _operator(name) for name in ("lt", "le", "gt", "ge")} | {
    "maximum": lambda xp, a, b: xp.maximum(a, b),
    "minimum": lambda xp, a, b: xp.minimum(a, b),
}
OPERATIONS = {
    **{name: _operator(name) for name in ("add", "sub", "mul", "truediv", "eq", "ne")},
    **{name: _operator(name) for name in ("and_", "or_", "xor")},
    **ORDERINGS,
    "where": lambda xp, a, b: xp.where(a != b, a, b),
    "wrapped": lambda xp, a, b: a + b == a,
}
POWER = {"pow": _operator("pow")}
UNARY = {
    "neg": lambda xp, a, _: -a,
    "abs": lambda xp, a, _: abs(a),
    "invert": lambda xp, a, _: ~a,
    "sqrt": lambda xp, a, _: xp.sqrt(a),
    "sum": lambda xp, a, _: a[:6].sum(),
}


def _clamp(function, bound):
    """torch's `maximum` takes no number, and its `clamp` does."""

    def extreme(a, b):
        a, b = (a, b) if torch.is_tensor(a) else (b, a)
        return function(a, b) if torch.is_tensor(b) else a.clamp(**{bound: b})

    return extreme


FUNCTIONS = {
    "numpy": np,
    "jax": jnp,
    "jax64": jnp,
    "torch": SimpleNamespace(
        maximum=_clamp(torch.maximum, "min"),
        minimum=_clamp(torch.minimum, "max"),
        where=torch.where,
        sqrt=torch.sqrt,
    ),
}


def edge_values(name):
    if name == "bool":
        values = [False, True]
    elif name in INTEGERS:
        info = np.iinfo(name)
        values = [0, 1, info.max, info.max - 1, info.min, 2, -1, -3, 100, 128, 255, 2049]
        values += [2**24 + 1, 2**31, 2**53 + 1, 2**63 - 1, 2**63]
        values = [n for n in dict.fromkeys(values) if info.min <= n <= info.max]
    elif "complex" in name:
        values = [0, 1, -1, 1j, 0.1, 2 - 1j, -0.3 + 2.5j, 100, 2**24, 2**53]
    else:
        info = ml_dtypes.finfo(name)
        values = [0.0, -0.0, 1, -1, 0.1, 2.5, 2048, 2**24, 2**31, 2**53, 2**63]
        values += [info.max, info.smallest_normal, inf, -inf, nan]
    return np.resize(np.array(values, name), EDGES)


def given_to(library, array):
    if library == "torch":
        bits = torch.from_numpy(array.reshape(-1).view(np.uint8).copy())
        return bits.view(getattr(torch, array.dtype.name)).reshape(array.shape)
    return array if library == "numpy" else jnp.asarray(array)


def as_numpy(x):
    if torch.is_tensor(x):
        name = str(x.dtype).removeprefix("torch.")
        return x.reshape(-1).view(torch.uint8).numpy().view(name).reshape(x.shape)
    return np.asarray(x)


def outcomes(xp, operations, a, b):
    """For each operation, its result or its error."""
    found = {}
    for name, operation in operations.items():
        try:
            found[name] = operation(xp, a, b)
        except Exception as error:
            found[name] = error
    return found


def is_number(x):
    return isinstance(x, int | float | complex)


def kind(x):
    name = type(x).__name__ if is_number(x) else str(x.dtype)
    return next((kind for kind in ("complex", "float") if kind in name), "integer")


def is_beyond_a_choice(name, a, b):
    """torch lets some numbers that do not fit into `clamp` and `where`. einfuse refuses them all."""
    number, array = (a, b) if is_number(a) else (b, a)
    if name not in ("where", "maximum", "minimum") or type(number) is not int:
        return False
    if kind(array) != "integer":
        return False
    info = torch.iinfo(torch.int64 if array.dtype == torch.bool else array.dtype)
    return not info.min <= number <= info.max


def assert_agrees(library, name, a, b, result, expected):
    is_ours = name in ("where", "maximum", "minimum")
    if is_ours and name != "where" and "complex" in (kind(a), kind(b)):
        assert isinstance(result, ef.EinfuseError), "it is supported now"
    elif library == "torch" and is_beyond_a_choice(name, a, b):
        assert isinstance(result, OverflowError), "it is accepted now"
    elif not isinstance(expected, Exception):
        assert not isinstance(result, Exception), f"refused: {result!r}"
        assert_same_values(library, name, a, b, result, expected)
    elif isinstance(result, Exception):
        # torch raises this for any refusal, where einfuse's errors are of NumPy's classes.
        is_generic = isinstance(expected, RuntimeError)
        # With a wrong type and a number that does not fit, either may be noticed first.
        has_both = isinstance(expected, OverflowError) and isinstance(result, ef.DTypeError)
        assert is_generic or has_both or isinstance(result, type(expected)), (
            f"{result!r} in place of {expected!r}"
        )
    else:
        assert library != "numpy", f"accepted, in place of {expected!r}"
        assert is_only_a_gap(name, a, b, result, expected), f"accepted, in place of {expected!r}"


def is_only_a_gap(name, a, b, result, error):
    """A library may lack a kernel, or a type for a number. Then a value will do, unless it wrapped."""
    if isinstance(error, NotImplementedError) or "is not supported" in str(error):
        return True
    if "overflow" not in repr(error).lower():
        return False
    if kind(result) != "integer" or {kind(a), kind(b)} != {"integer"}:
        return True
    exact = [x if is_number(x) else as_numpy(x).astype(object) for x in (a, b)]
    return np.array_equal((OPERATIONS | POWER)[name](np, *exact), as_numpy(result).astype(object))


def assert_same_values(library, name, a, b, result, expected):
    result, expected = as_numpy(result), as_numpy(expected)
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    if kind(expected) == "integer":
        np.testing.assert_array_equal(result, expected)
        return
    info, is_complex = ml_dtypes.finfo(expected.dtype), kind(expected) == "complex"
    result, expected = (x.astype(complex if is_complex else float) for x in (result, expected))
    if library.startswith("jax"):
        # XLA flushes subnormal numbers to zero.
        for parts in (x.reshape(-1).view(float) for x in (result, expected)):
            parts[abs(parts) < info.tiny] = 0
    if is_complex:
        # Libraries, and their devices, differ on which parts of an infinity are NaN.
        result, expected = (np.where(np.isfinite(x), x, inf) for x in (result, expected))
    roundings = roundings_allowed(library, name, a, b)
    error = np.where(result == expected, 0, abs(result - expected))
    allowed = roundings * (float(info.eps) * abs(expected) + float(info.smallest_subnormal))
    is_right = (error == 0) | (np.isfinite(expected) & (error <= allowed))
    is_right |= (np.isnan(result) & np.isnan(expected)) | (roundings * float(info.eps) >= 1)
    is_right |= is_the_librarys_slip(
        library, name, a, b, result, expected, roundings * float(info.eps)
    )
    wrong = [
        np.broadcast_to(as_numpy(x), result.shape)[~is_right][:3]
        for x in ((a, b, result, expected) if result.ndim else (result, expected))
    ]
    assert is_right.all(), " ".join(map(str, wrong))


def is_the_librarys_slip(library, name, a, b, result, expected, allowed):
    """Where einfuse gives what NumPy does, and not the artefact of another library's formula."""
    a, b = as_numpy(a), as_numpy(b)
    if library != "numpy" and name == "pow" and np.iscomplexobj(result):
        # They take the logarithm of a base of zero, or overflow on the way.
        error = abs(result - (true := a.astype(complex) ** b.astype(complex)))
        return np.isinf(expected) & (error <= allowed * abs(true))
    if library == "torch" and name == "pow" and a.itemsize == 2:
        # In half precision alone, it does not take this power for a root.
        return (a == -inf) & (b == 0.5) & np.isnan(result)
    if library.startswith("jax") and name in ("mul", "truediv"):
        # XLA turns a product with a boolean into a choice, so False beats an infinity.
        is_false = ((a == 0) & (a.dtype == bool)) | ((b == 0) & (b.dtype == bool))
        return is_false & (expected == 0) & ~np.isfinite(result)
    return False


def roundings_allowed(library, name, a, b):
    """In epsilons. One real operation has only one right result."""
    is_complex = "complex" in (kind(a), kind(b))
    if name == "pow" and is_complex:
        # It is exp(b log a), whose argument is rounded.
        a, b = (as_numpy(x).astype(complex) for x in (a, b))
        return 4 * (1 + np.nan_to_num(abs(b * np.log(np.where(a == 0, 1, a))), nan=inf))
    if name == "pow" and type(b) is int:
        # Each squaring doubles the error.
        return max(abs(b), 4)
    # torch divides a number by multiplying it with the reciprocal.
    is_reciprocal = library == "torch" and name == "truediv" and is_number(a)
    is_formula = is_complex and name in ("mul", "truediv", "abs")
    return 4 * (name in ("pow", "sqrt") or is_formula or is_reciprocal)


def disagreements(library, operations, a, b):
    expected = outcomes(FUNCTIONS[library], operations, a, b)
    results = ef.fuse(lambda a, b: outcomes(ef, operations, a, b))(a, b)
    if torch.is_tensor(expected.get("wrapped")) and "complex" in (kind(a), kind(b)):
        # Its sum multiplies one side by 1 + 0j, which makes NaN of an infinity.
        expected["wrapped"] = results["add"] == a
    if library == "numpy" and "pow" in operations and type(b) is int and a.dtype == bool:
        # For a square, NumPy's operator gives int8, against its own `power` and every other exponent.
        expected |= outcomes(np, {"pow": lambda xp, a, b: xp.power(a, b)}, a, b)
    if library == "torch" and "complex32" in str(getattr(expected.get("where"), "dtype", "")):
        # `ef.where` has no complex type of half precision.
        expected["where"] = expected["where"].to(torch.complex64)
    for name in operations:
        try:
            assert_agrees(library, name, a, b, results[name], expected[name])
        except AssertionError as error:
            operands = ", ".join(repr(x) if is_number(x) else str(x.dtype) for x in (a, b))
            yield f"{name}({operands}): {error}"


@contextmanager
def faults_in(library):
    faults = []
    with jax.enable_x64(library == "jax64"):
        yield faults
    assert not faults, "\n".join(faults)


def sampled(count, arity, always=(), libraries=LIBRARIES):
    """Each library with each choice of its types. All but `count` for each, and `always`, are slow."""
    for library in libraries:
        cases = list(product(LIBRARIES[library], repeat=arity))
        quick = {*random.Random(library).sample(cases, count), *always}
        for case in cases:
            yield pytest.param(library, *case, marks=() if case in quick else slow)


@pytest.mark.parametrize(
    ("library", "left", "right"),
    list(sampled(2, 2, [("int64", "uint64"), ("int32", "float16"), ("uint8", "int8")])),
)
def test_two_arrays(library, left, right):
    with faults_in(library) as faults:
        a = given_to(library, np.repeat(edge_values(left), EDGES))
        b = given_to(library, np.tile(edge_values(right), EDGES))
        faults += disagreements(library, OPERATIONS | POWER, a, b)


@pytest.mark.parametrize(
    ("library", "left", "right"),
    list(sampled(2, 2, [("uint8", "int64"), ("float16", "float64")], ["torch"])),
)
def test_a_tensor_with_no_axes(library, left, right):
    """In torch, it has less say in the type than one with axes."""
    with faults_in(library) as faults:
        for value in edge_values(right):
            a, b = given_to(library, edge_values(left)), given_to(library, np.asarray(value))
            faults += disagreements(library, OPERATIONS, a, b)
            faults += disagreements(library, OPERATIONS, b, a)


def with_numbers(library, name, operations, numbers):
    a = given_to(library, edge_values(name))
    for number in numbers:
        yield from disagreements(library, operations, a, number)
        yield from disagreements(library, operations, number, a)


@pytest.mark.parametrize(("library", "name"), list(sampled(0, 1, [("float16",)])))
def test_python_numbers(library, name):
    with faults_in(library) as faults:
        faults += with_numbers(library, name, OPERATIONS, NUMBERS)


@pytest.mark.parametrize(("library", "name"), list(sampled(0, 1, [("uint8",)])))
def test_python_integers_that_may_not_fit(library, name):
    with faults_in(library) as faults:
        faults += with_numbers(library, name, OPERATIONS, WIDE_NUMBERS)


@pytest.mark.parametrize(("library", "name"), list(sampled(0, 1, [("int8",)])))
def test_powers_with_python_numbers(library, name):
    with faults_in(library) as faults:
        faults += with_numbers(library, name, POWER, [0, 2, 3, -1, 300, 2.0, 0.5, 2.5])


@pytest.mark.parametrize(("library", "name"), list(sampled(1, 1, [("int8",)])))
def test_one_array(library, name):
    with faults_in(library) as faults:
        a = given_to(library, edge_values(name))
        faults += disagreements(library, UNARY, a, a)


CONTRACTIONS = [
    ("i->", [(300,)]),
    ("ij->j", [(300, 2)]),
    ("ij->i", [(3, 1)]),
    ("ij->ji", [(3, 2)]),
    ("ii->", [(3, 3)]),
    ("ii->i", [(3, 3)]),
    ("i,i->", [(300,), (300,)]),
    ("i,i->", [(1,), (1,)]),
    ("i,i->", [(300,), (1,)]),
    ("i,j->j", [(300,), (2,)]),
    ("i,j->j", [(1,), (2,)]),
    ("i,->", [(300,), ()]),
    ("ij,jk->ik", [(2, 300), (300, 2)]),
    ("ij,jk->k", [(2, 2), (2, 2)]),
    ("ii,i->", [(3, 3), (3,)]),
    ("...i,i->i", [(3, 2), (2,)]),
    ("i,i,i->", [(300,), (300,), (300,)]),
    ("ij,j,j->", [(3, 2), (2,), (2,)]),
]


@pytest.mark.parametrize(
    "name", ["uint8", *(pytest.param(n, marks=slow) for n in ("bool", "int8", "int16", "int32"))]
)
@pytest.mark.parametrize(("subscripts", "shapes"), CONTRACTIONS, ids=str)
def test_einsum_widens_integers_where_torch_does(subscripts, shapes, name):
    operands = [torch.full(shape, 101).to(getattr(torch, name)) for shape in shapes]
    result, fused = ef.einsum(subscripts, *operands), ef.fuse(ef.einsum)(subscripts, *operands)
    torch.testing.assert_close(fused, result)
    try:
        expected = torch.einsum(subscripts, *operands)
    except RuntimeError as error:
        # It has no product of booleans, nor of an operand that it widened with one that it did not.
        wide = torch.einsum(subscripts, *[x.long() for x in operands])
        expected = wide if "Long" in str(error) else wide.to(operands[0].dtype)
    torch.testing.assert_close(result, expected)
