"""Operands in awkward layouts, a reference to check against, and odd machines to plan for."""

import ctypes
import mmap
import os
import re
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import ml_dtypes
import numpy as np
import pytest

import einfuse as ef
from einfuse import dtypes
from einfuse.execute import launcher
from einfuse.execute.binding import Options
from einfuse.execute.inspection import Inspection
from einfuse.ops.subscripts import find_site
from einfuse.planning.target import TARGETS
from einfuse.runtime import host

LAYOUTS = ("C", "F", "shuffled", "gapped", "reversed", "unaligned", "broadcast")
UNLIMITED = ("greedy", 10**9)
slow = pytest.mark.skipif(not os.environ.get("EINFUSE_TEST_SLOW"), reason="see make fuzz")
_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def numpy_type(name):
    return dtypes.BY_NAME[name].numpy


def protect(start, size, is_open=False):
    assert _libc.mprotect(start, size, (mmap.PROT_READ | mmap.PROT_WRITE) * is_open) == 0


def guarded(size, at_end):
    """Bytes that touch an inaccessible page, so that going past them crashes."""
    page = mmap.PAGESIZE
    inner = -(-size // page) * page
    whole = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for start in (0, page + inner):
        protect(whole.ctypes.data + start, page)
    start = page + (inner - size if at_end else 0)
    return whole[start : start + size]


def random_values(generator, shape, dtype):
    kind = dtypes.BY_NAME[dtype].kind
    if kind == "bool":
        return np.asarray(generator.random(shape) < 0.3)
    if kind in ("int", "uint"):
        return np.asarray(generator.integers(-100, 100, shape)).astype(dtype)
    values = generator.uniform(-1, 1, shape)
    if kind == "complex":
        values = values + 1j * generator.uniform(-1, 1, shape)
    return np.asarray(values).astype(numpy_type(dtype))


def laid_out(generator, values, layout):
    """The values in another layout, next to a guard page. Broadcasting changes them."""
    rank = values.ndim
    order = {"C": range(rank), "F": range(rank)[::-1]}.get(layout) or generator.permutation(rank)
    steps = generator.choice({"gapped": [1, 2, 3], "reversed": [1, -1]}.get(layout, [1]), rank)
    shape = [values.shape[axis] * abs(steps[axis]) for axis in order]
    record = np.dtype([("pad", np.uint8, int(layout == "unaligned")), ("value", values.dtype)])
    memory = guarded(int(np.prod(shape)) * record.itemsize, generator.integers(2))
    array = memory.view(record).reshape(shape)["value"].transpose(np.argsort(order))
    array = array[(*(slice(None, None, step) for step in steps), ...)]
    array[...] = values
    if layout == "broadcast":
        cuts = [slice(0, 1) if generator.integers(2) else slice(None) for _ in range(rank)]
        array = np.broadcast_to(array[(*cuts, ...)], values.shape)
    return array


def assert_matches(result, subscripts, operands, dtype=None):
    """Integers must be exact. Floats must be within rounding of NumPy's double-precision result."""
    result = np.asarray(result)
    element = dtypes.BY_NAME[dtype or result.dtype.name]
    inexact = element.kind in ("float", "complex")
    wide = element.doubled.numpy if inexact else np.int64
    cast = [np.asarray(operand).astype(wide) for operand in operands]
    expected = np.einsum(subscripts, *cast, optimize=UNLIMITED)
    assert result.shape == expected.shape
    if not inexact:
        np.testing.assert_array_equal(result, expected.astype(element.numpy))
        return
    scale = np.einsum(subscripts, *map(np.abs, cast), optimize=UNLIMITED)
    terms = np.einsum(subscripts, *map(np.ones_like, cast), optimize=UNLIMITED).real.max(initial=0)
    assert_rounds_to(result, expected, scale, element, roundings(operands, terms))


def roundings(factors, terms):
    """How far a sum of products may be off, in epsilons of the sum of its terms' magnitudes.

    Each multiplication and addition is off by up to half of one, in the reference too. Those of a sum
    add like a random walk, unless a factor is broadcast: then equal terms can all round the same way.
    """
    repeats = any(
        n > 1 and not step
        for x in map(np.asarray, factors)
        for n, step in zip(x.shape, x.strides, strict=True)
    )
    return len(factors) + (terms / 2 if repeats else np.sqrt(terms))


def assert_rounds_to(result, expected, scale, element, roundings):
    """`scale` is the sum of the terms' magnitudes."""
    assert result.shape == expected.shape
    allowed = roundings * element.parts * np.finfo(element.arithmetic.numpy).eps * scale
    if element != element.arithmetic:
        stored = ml_dtypes.finfo(element.numpy)
        allowed = (
            allowed + float(stored.eps) / 2 * np.abs(expected) + float(stored.smallest_subnormal)
        )
    error = np.abs(result.astype(expected.dtype) - expected)
    assert np.all(error <= allowed), f"off by up to {np.nanmax(error)}"


def shaped_like(name):
    """A target that runs here: the named one, or its vectors and registers in this machine's code."""
    if name in host.runnable_targets():
        return host.find_target(name)
    model = TARGETS[name]
    return replace(host.find_target(), vector_bytes=model.vector_bytes, registers=model.registers)


def cramped(target):
    """So little cache, and so cheap a task, that small operands are blocked and threaded."""
    sizes = {"l1_bytes": 512, "l2_bytes": 4096, "l3_bytes": 1 << 15}
    return replace(target, **sizes, task_cycles=50, handoff_cycles=0, single_sum_terms=16)


def site_for(subscripts, count, target=None, schedule=None, **options):
    site, _ = find_site(subscripts, (None,) * count, **options)
    return replace(
        site, options=Options(target, schedule, site.options.memory_limit, may_start_generic=False)
    )


def schedules_used(site, operands):
    """Those of the stages that a call runs, in order."""
    return re.findall(r"stage \d+: (\w+)", Inspection(site, tuple(operands)).explain())


@contextmanager
def threads(count):
    before = ef.get_num_threads()
    ef.set_num_threads(count)
    try:
        yield
    finally:
        ef.set_num_threads(before)


@contextmanager
def planned_for(target, count):
    """Every kernel, those of gradients too, is for this target and number of threads."""
    launcher.records.clear()
    with patch.object(host, "find_target", lambda *_: target), threads(count):
        yield


def run_python(code, timeout=120, **environment):
    """Run code in a new process, which must end cleanly. Gives what it printed."""
    command = [sys.executable, "-c", "import numpy as np, einfuse as ef\n" + textwrap.dedent(code)]
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=timeout,
        env=os.environ | environment,
        check=False,
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stderr}"
    return done.stdout.strip()
