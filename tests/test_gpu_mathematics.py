"""The GPU's stand-ins for the C library: run on the host against that library, and compiled to PTX."""

import ctypes
import functools
import itertools
import math
import shutil
import subprocess

import llvmlite.binding as llvm
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from einfuse.codegen.builder.elementary import LIBRARY_FUNCTIONS, library
from einfuse.codegen.builder.ir import F64, I64, IMPORT_PREFIX, POINTER, VOID, Module
from einfuse.codegen.builder.powers import power
from einfuse.codegen.gpu.mathematics import define_library
from einfuse.planning.target import TARGETS, Target
from einfuse.runtime import jit

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ARITIES = dict.fromkeys(LIBRARY_FUNCTIONS, 2) | {"sin": 1, "cos": 1, "pow": 2, "cpow": 4}
COMPLEX = ("cexp", "clog", "csqrt", "csin", "ccos", "ctanh")
GPU = Target("gpu", "nvptx64-nvidia-cuda", "sm_70", "", 8, 255)
COUNT = 20_000
LARGEST = np.finfo(float).max
SIZES = [0, 5e-324, 1e-310, 1e-200, 0.5, 1 - 2**-53, 1, 1 + 2**-52, 2, 2.5, 3, 710, 1400]
SIZES += [2**53 - 1, 2**53, 1e200, LARGEST, np.inf, np.nan]
SPECIAL = np.array([sign * size for size in SIZES for sign in (1.0, -1.0)])
SPECIAL_PAIRS = np.array(list(itertools.product(SPECIAL, SPECIAL))).T


def module_calling(*names):
    """Each function overwrites rows of arguments with their results."""
    module = Module()
    for name in names:
        with module.function(f"map_{name}", VOID, [POINTER, I64]) as b:
            rows, size = b.arguments
            with b.loop(0, size, 8 * ARITIES[name]) as row:
                cells = [rows + row + 8 * n for n in range(ARITIES[name])]
                values = [cell.load(F64) for cell in cells]
                is_complex = name in (*COMPLEX, "cpow")
                results = (
                    [power(*values)]
                    if name == "pow"
                    else library(name, values, is_complex=is_complex)
                )
                for cell, result in zip(cells, results, strict=False):
                    cell.store(result)
    define_library(module)
    return module


@functools.cache
def loaded(name):
    is_arm = llvm.get_process_triple().startswith("aarch64")
    if not is_arm and not llvm.get_host_cpu_features().get("avx2"):
        pytest.skip("needs a fused multiply-add")
    target = TARGETS["neon" if is_arm else "avx2"]
    return jit.Code(jit.compile_object(str(module_calling(name)), target), target)


def run(name, *columns):
    rows = np.column_stack(columns).astype(float)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    signature(loaded(name).address(f"map_{name}"))(rows.ctypes.data, rows.nbytes)
    return rows[:, 0] if name in ("sin", "cos", "pow") else rows.view(complex)[:, 0]


def extended(x, y):
    """x + iy in extended precision, without arithmetic that would spoil special values."""
    return np.column_stack([x, y]).astype(np.longdouble).view(np.clongdouble)[:, 0]


def ulps(actual, expected):
    """The worst error. Where the reference is not a finite double, the two must agree."""
    rounded = expected.astype(float)
    finite = np.isfinite(rounded)
    assert_array_equal(actual[~finite], rounded[~finite])
    spacing = np.spacing(np.minimum(abs(rounded), LARGEST / 1.5))
    return (abs(actual - expected) / spacing)[finite].max()


def spread(rng, low, high):
    """Numbers of both signs, from 2^low to 2^high in size."""
    sizes = np.ldexp(rng.uniform(1, 2, COUNT), rng.integers(low, high, COUNT))
    return sizes * rng.choice([-1, 1], COUNT)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sine_and_cosine_of_any_double(name):
    rng = np.random.default_rng(0)
    nearest_to_a_quarter_turn = [math.ldexp(6381956970095103, 797)]
    multiples = np.arange(COUNT) * (np.pi / 4)
    samples = [spread(rng, -1074, 1024), spread(rng, -3, 30), multiples, nearest_to_a_quarter_turn]
    x = np.concatenate([*samples, SPECIAL])
    actual, expected = run(name, x), getattr(np, name)(x.astype(np.longdouble))
    assert ulps(actual, expected) < 2
    assert_array_equal(np.signbit(actual[x == 0]), np.signbit(expected[x == 0]))


def test_pow_over_the_whole_range_of_results():
    rng = np.random.default_rng(1)
    x = abs(np.concatenate([spread(rng, -1074, 1024), spread(rng, -1, 1), 1 + spread(rng, -52, 0)]))
    y = rng.uniform(-760, 720, x.size) / np.log(x)
    x, y = np.concatenate([[x, y], [-x, np.rint(y)], SPECIAL_PAIRS], axis=1)
    actual, expected = run("pow", x, y), np.power(x.astype(np.longdouble), y)
    assert ulps(actual, expected) < 1
    known = ~np.isnan(expected)
    assert_array_equal(np.signbit(actual[known]), np.signbit(expected[known]))


def test_pow_is_exact_where_it_can_be():
    cases = [(x, n, x**n) for x in range(-300, 300) for n in range(40) if abs(x**n) < 2**53]
    cases += [(10, n, 10**n) for n in range(23)]
    cases += [(2, n, math.ldexp(1, n)) for n in range(-1074, 1024)]
    cases += [(3 * 2.0**-n, 5, math.ldexp(3**5, -5 * n)) for n in range(-200, 215)]
    cases += [(x**4, n / 4, x**n) for x in range(1, 1000) for n in range(1, 6)]
    x, y, expected = np.array(cases, float).T
    assert_array_equal(run("pow", x, y), expected)


@pytest.mark.parametrize("name", COMPLEX)
def test_each_part_of_a_complex_function(name):
    rng = np.random.default_rng(2)
    ranges = [(-1074, 1024), (-1074, -1000), (-30, 3), (-2, 2), (8, 11), (1020, 1024)]
    samples = [[spread(rng, *a), spread(rng, *b)] for a in ranges for b in ranges]
    turn = rng.uniform(-np.pi, np.pi, COUNT)
    samples = [np.array(sample)[:, : COUNT // 10] for sample in samples]
    x, y = np.concatenate([*samples, [np.cos(turn), np.sin(turn)]], axis=1)
    actual, expected = run(name, x, y), getattr(np, name[1:])(extended(x, y))
    assert ulps(actual.real, expected.real) < 10
    assert ulps(actual.imag, expected.imag) < 10


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_special_values_and_branch_cuts(name):
    x, y = SPECIAL_PAIRS
    actual, expected = run(name, x, y), getattr(np, name[1:])(extended(x, y))
    # C99 leaves signs open where an argument is NaN, or an angle is infinite.
    angle = {"cexp": y, "ctanh": y, "csin": x, "ccos": x}.get(name, 0)
    is_signed = ~np.isnan(x) & ~np.isnan(y) & np.isfinite(angle)
    for ours, theirs in ((actual.real, expected.real), (actual.imag, expected.imag)):
        assert ulps(abs(ours), abs(theirs)) < 10
        assert_array_equal(np.signbit(ours[is_signed]), np.signbit(theirs[is_signed]))


def test_cpow():
    x, y, u, v = np.random.default_rng(3).standard_normal((4, COUNT)) * 3
    exponent = extended(u, v) * np.log(extended(x, y))
    error = abs(run("cpow", x, y, u, v) / np.exp(exponent) - 1)
    # exp magnifies the rounding of its argument.
    assert (error / (1 + abs(exponent))).max() < 3 * 2.0**-52
    assert_array_equal(run("cpow", [0] * 3, [0] * 3, [0, 2, 2], [0, 0, 1]), [1, 0, 0])


def test_defines_only_what_is_called():
    assert str(module_calling()) == ""
    for name, needed in (("pow", set()), ("cpow", {"cpow", "sin", "cos"})):
        ir = str(module_calling(name))
        assert {n for n in LIBRARY_FUNCTIONS if f"@{IMPORT_PREFIX}{n}(" in ir} == needed


def test_compiles_to_ptx_that_needs_nothing_else(tmp_path):
    ptx = jit.compile_assembly(str(module_calling("pow", *LIBRARY_FUNCTIONS)), GPU)
    assert ".extern .func" not in ptx
    # ptxas may fuse operations that name no rounding, which would spoil the exact sums.
    assert not any(f"{opcode}.f64" in ptx for opcode in ("add", "sub", "mul"))
    if shutil.which("ptxas"):
        (tmp_path / "library.ptx").write_text(ptx)
        subprocess.run(["ptxas", "-arch=sm_80", "-c", "library.ptx"], cwd=tmp_path, check=True)
