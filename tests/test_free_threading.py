"""Many threads call at once. Without the GIL, these find whatever leans on it.

Free-threaded Python has few libraries, so this file needs only NumPy and pytest.
"""

import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einfuse as ef

pytestmark = pytest.mark.usefixtures("traced")
THREADS = 8
_labels = map(chr, count(0x4E00))


@pytest.fixture(autouse=True)
def _frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def together(work):
    """Run `work(number, generator)` on each thread, all from the same moment."""
    start = threading.Barrier(THREADS)

    def run(number):
        start.wait()
        return work(number, np.random.default_rng(number))

    with ThreadPoolExecutor(THREADS) as executor:
        return list(executor.map(run, range(THREADS)))


def integers(generator, *shape):
    """Floats whose sums are exact in any order."""
    return generator.integers(-3, 4, shape).astype(float)


@pytest.mark.parametrize("step", [0, 37], ids=["same shape", "own shapes"])
def test_calls_that_need_scratch(step):
    def work(number, generator):
        size = 24 + step * (number % 2)
        a, b, c = integers(generator, 3, size, size)
        expected = (a @ b @ c).tobytes()
        for _ in range(2000):
            assert ef.einsum("ij,jk,kl->il", a, b, c).tobytes() == expected

    together(work)


def test_small_calls_on_shared_operands_and_into_out():
    shared = integers(np.random.default_rng(THREADS), 4, 4)
    references = sys.getrefcount(shared)

    def work(_, generator):
        own, out = integers(generator, 4), np.empty(4)
        expected = (shared @ own).tobytes()
        for _ in range(5000):
            assert ef.einsum("ij,j->i", shared, own).tobytes() == expected
            assert ef.einsum("ij,j->i", shared, own, out=out).tobytes() == expected

    together(work)
    assert sys.getrefcount(shared) == references


def test_first_calls_of_the_same_and_of_different_contractions():
    labels = [next(_labels) for _ in range(8)]

    def work(number, generator):
        for n, label in enumerate(labels):
            rows = 2 + n + number % 2
            a, x = integers(generator, rows, 5), integers(generator, 5)
            for own in (label, chr(ord(label) + 1000 * (number + 1))):
                assert_array_equal(ef.einsum(f"i{own},{own}->i", a, x), a @ x)

    together(work)


def test_one_compiled_kernel_on_shapes_that_it_has_not_seen():
    kernel = ef.compile(
        "nij,njk,nk->ni", np.ones((100, 3, 3)), np.ones((100, 3, 3)), np.ones((100, 3))
    )

    def work(number, generator):
        for batch in (100, 101 + number, 3000 + number):
            (a, b), x = integers(generator, 2, batch, 3, 3), integers(generator, batch, 3)
            expected = (a @ b @ x[..., None]).tobytes()
            for _ in range(100):
                assert kernel(a, b, x).tobytes() == expected

    together(work)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_one_fused_function(is_frozen):
    weights = integers(np.random.default_rng(THREADS), 6, 6)

    def layer(x, total):
        y = ef.maximum(x @ weights, 0)
        total += y.sum(0)
        return y * 2, y.max(1)

    fused = ef.compile(layer, np.ones((70, 6)), np.ones(6)) if is_frozen else ef.fuse(layer)

    def work(number, generator):
        x, total = integers(generator, 70 + number, 6), np.zeros(6)
        y = np.maximum(x @ weights, 0)
        for _ in range(60):
            doubled, largest = fused(x, total)
            assert (doubled.tobytes(), largest.tobytes()) == ((y * 2).tobytes(), y.max(1).tobytes())
        assert_array_equal(total, 60 * y.sum(0))

    together(work)


def test_a_trace_and_no_grad_belong_to_their_own_thread():
    inside, outside = threading.Barrier(THREADS), threading.Barrier(THREADS)

    @ef.fuse
    def waiting(x):
        inside.wait(60)
        outside.wait(60)
        return x * 2

    def work(number, generator):
        x = integers(generator, 5)
        if number % 2:
            with ef.no_grad():
                return assert_array_equal(waiting(x), x * 2)
        inside.wait(60)
        try:
            variable = ef.variable(x)
            (variable * variable).sum().backward()
        finally:
            outside.wait(60)
        return assert_array_equal(variable.grad.numpy(), x * 2)

    together(work)


def test_gradients_of_a_shared_variable_and_of_private_ones():
    values = integers(np.random.default_rng(THREADS), 5, 5)
    shared = ef.variable(values)

    def work(number, generator):
        x = integers(generator, 80 + number, 5)
        own = ef.variable(x)
        for _ in range(60):
            y = ef.einsum("ni,ij->nj", own, shared)
            of_own, of_shared = ef.grad((y * y).sum(), [own, shared])
            assert_array_equal(of_own.detach().numpy(), 2 * x @ values @ values.T)
            assert_array_equal(of_shared.detach().numpy(), 2 * x.T @ x @ values)

    together(work)


def test_calls_while_the_records_of_calls_are_thrown_away():
    before = ef.get_num_threads()

    def work(number, generator):
        a, b = integers(generator, 2, 30, 30)
        expected = (a @ b @ a).tobytes()
        for n in range(300):
            if not number:
                ef.set_num_threads(1 + n % 2)
            assert ef.einsum("ij,jk,kl->il", a, b, a).tobytes() == expected

    try:
        together(work)
    finally:
        ef.set_num_threads(before)


def test_no_two_threads_get_the_same_recycled_block():
    def work(number, _):
        source = np.full(600_000, float(number))
        for _ in range(40):
            result = ef.einsum("i,->i", source, 2.0)
            assert result.min() == result.max() == 2 * number

    together(work)


def test_exports_that_many_threads_take_and_drop_are_released_once():
    memory, freed = np.arange(4.0), []
    tensors = [
        ef.from_pointer(memory.ctypes.data, 4, float, deleter=freed.append) for _ in range(500)
    ]
    copies = [list(tensors) for _ in range(THREADS)]
    del tensors

    def work(number, _):
        while copies[number]:
            assert np.from_dlpack(copies[number].pop()[1:]).sum() == 6

    together(work)
    gc.collect()
    assert len(freed) == 500


FIRST_CALLS = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np
had_gil = sys._is_gil_enabled()
import einfuse as ef

a, start = np.arange(9.0).reshape(3, 3), threading.Barrier(8)
def gradient():
    x = ef.variable(a)
    (x * x).sum().backward()
    return x.grad.numpy()
calls = [
    lambda: ef.einsum("ij,->ij", a, 2.0),
    lambda: ef.fuse(lambda x: x + x)(a),
    lambda: 2 * np.from_dlpack(ef.asarray(a)),
    gradient,
]
def run(call):
    start.wait()
    return call()
with ThreadPoolExecutor(8) as executor:
    assert all((result == 2 * a).all() for result in executor.map(run, calls * 2))
assert sys._is_gil_enabled() == had_gil
"""


def test_the_first_calls_of_a_process(tmp_path):
    environment = os.environ | {"EINFUSE_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", FIRST_CALLS], env=environment, timeout=120, check=True)
