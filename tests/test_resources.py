"""Memory limits, the caches of kernels, and interruption."""

import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import opt_einsum
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import einfuse as ef
from einfuse.execute import launcher
from einfuse.runtime import disk, host
from tests.strategies import contractions
from tests.support import assert_matches, run_python

TRANSFORM = "pa,qb,pqrs,rc,sd->abcd"


def scratch_used(call):
    call()
    launcher.spare_scratch[0] = None
    tracemalloc.start()
    result = call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, peak - result.nbytes


@pytest.mark.parametrize("limit", [400_000, 50_000, 15_000])
def test_memory_limit_holds(limit):
    operands = [
        np.random.default_rng(0).random([24] * len(term)) for term in TRANSFORM[:-6].split(",")
    ]
    result, used = scratch_used(lambda: ef.einsum(TRANSFORM, *operands, memory_limit=limit))
    # The call itself needs about a kilobyte for each operand.
    assert used <= limit + 9000
    assert_matches(result, TRANSFORM, operands)


@given(contractions(largest=40_000), st.sampled_from([2000, 5000, 20_000]))
def test_random_contractions_within_a_limit(case, limit):
    operands = case.operands()
    assert_matches(
        ef.einsum(case.subscripts, *operands, memory_limit=limit), case.subscripts, operands
    )


def test_a_plan_too_large_for_the_machine_is_sliced(monkeypatch):
    monkeypatch.setattr(host, "memory_bytes", lambda: 300_000)
    edges = list(np.random.default_rng(0).random((10, 26, 26)))
    subscripts = "ab,ac,ad,ae,bc,bd,be,cd,ce,de->"
    assert "slices of" in ef.compile(subscripts, *edges).explain()
    assert_allclose(ef.einsum(subscripts, *edges), opt_einsum.contract(subscripts, *edges))


def test_a_limit_that_cannot_be_met_says_what_is_needed():
    with pytest.raises(MemoryError, match=r"need \d+ bytes, and the limit is 0"):
        ef.einsum("ij,jk,kl", *np.ones((3, 9, 9)), memory_limit=0)


def test_a_network_of_four_hundred_tensors():
    generator, side = np.random.default_rng(0), 4
    bonds = [[] for _ in range(400)]
    pairs = [
        (n, n + step)
        for n in range(400)
        for step in (1, side)
        if n + step < 400 and (step > 1 or (n + 1) % side)
    ]
    for label, pair in enumerate(pairs):
        for tensor in pair:
            bonds[tensor].append(label)
    arguments = [
        item
        for labels in bonds
        for item in (generator.uniform(0.2, 0.4, [2] * len(labels)), labels)
    ]
    assert_allclose(ef.einsum(*arguments), opt_einsum.contract(*arguments, optimize="greedy"))


CALL = """
print(ef.einsum("ni,ij,nj->", np.ones((900, 3)), np.ones((3, 3)), np.ones((900, 3))), *ef.cache_stats()[:2])
"""


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_second_process_compiles_nothing(tmp_path):
    assert run_python(CALL, EINFUSE_CACHE_DIR=str(tmp_path)) == "8100.0 1 0"
    assert run_python(CALL, EINFUSE_CACHE_DIR=str(tmp_path)) == "8100.0 0 1"
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


def test_damaged_entries_are_rewritten(tmp_path):
    run_python(CALL, EINFUSE_CACHE_DIR=str(tmp_path))
    for path in entries(tmp_path):
        path.write_bytes(path.read_bytes()[:-9])
    assert run_python(CALL, EINFUSE_CACHE_DIR=str(tmp_path)) == "8100.0 1 0"
    assert run_python(CALL, EINFUSE_CACHE_DIR=str(tmp_path)) == "8100.0 0 1"


def test_code_for_another_processor_is_not_found(tmp_path):
    for target in host.runnable_targets():
        assert (
            run_python(CALL, EINFUSE_CACHE_DIR=str(tmp_path), EINFUSE_TARGET=target) == "8100.0 1 0"
        )


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    assert (
        run_python(CALL + CALL, EINFUSE_CACHE_DIR=str(tmp_path / "file")).splitlines()
        == ["8100.0 1 0"] * 2
    )


def test_a_cache_that_others_can_write_is_not_trusted(tmp_path):
    run_python(CALL, EINFUSE_CACHE_DIR=str(tmp_path))
    next(tmp_path.iterdir()).chmod(0o777)
    assert run_python(CALL, EINFUSE_CACHE_DIR=str(tmp_path)) == "8100.0 1 0"


def test_many_processes_fill_one_cache(tmp_path):
    with ThreadPoolExecutor(6) as executor:
        outputs = list(
            executor.map(lambda _: run_python(CALL, EINFUSE_CACHE_DIR=str(tmp_path)), range(6))
        )
    assert {output.split()[0] for output in outputs} == {"8100.0"}
    assert run_python(CALL, EINFUSE_CACHE_DIR=str(tmp_path)) == "8100.0 0 1"


def test_the_disk_cache_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("EINFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(disk, "MAX_BYTES", 1 << 20)
    for number in range(300):
        disk.write(key := disk.make_key(number), os.urandom(10_000))
        assert disk.read(key) is not None
    assert 1 << 19 < sum(path.stat().st_size for path in entries(tmp_path)) <= 1 << 20


def test_the_cache_in_memory_is_bounded():
    code = """
    import gc
    from einfuse.runtime import kernels
    gc.disable()
    kernels.MAX_KERNELS, most = 8, 0
    for size in [*range(2, 60), 2]:
        label = chr(300 + size)
        assert ef.einsum(f"{label},{label}", np.ones(size), np.ones(size)) == size
        most = max(most, ef.cache_stats().loaded)
    print(most)
    """
    assert int(run_python(code)) <= 9


def test_large_results_are_recycled_without_being_shared():
    line = np.arange(2100.0)
    first, second = ef.einsum("i,j", line, line), ef.einsum("i,j", line, -line)
    address = first.ctypes.data
    del first
    third = ef.einsum("i,j", line, line + 1)
    assert third.ctypes.data == address
    assert (second[-1, -1], third[-1, -1]) == (-(2099**2), 2099 * 2100)


@pytest.mark.parametrize("count", ["1", "2"])
def test_an_interrupt_stops_a_long_call_and_leaves_the_library_usable(count):
    code = """
    import signal
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    windows = np.lib.stride_tricks.sliding_window_view(np.ones(1 << 22), 1 << 21)
    kernel = ef.compile("ij,ij->", windows, windows)
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    try:
        kernel(windows, windows)
    except KeyboardInterrupt:
        print(ef.einsum("ij->", windows[:100]))
    """
    # Left alone, the call would take many minutes.
    assert run_python(code, timeout=30, EINFUSE_NUM_THREADS=count) == str(100.0 * 2**21)


def test_a_frozen_function_takes_a_memory_limit():
    def chain(a, b, c):
        return ef.tanh(a @ b) @ c

    operands = np.random.default_rng(0).normal(size=(3, 300, 300))
    with pytest.raises(MemoryError, match="the limit is 20,000"):
        ef.compile(chain, *operands, memory_limit=20_000)
    a, b, c = operands
    limited = ef.compile(chain, a, b, c, memory_limit=2_000_000)
    np.testing.assert_allclose(limited(a, b, c), np.tanh(a @ b) @ c, atol=1e-9)


def test_a_plain_sum_needs_almost_no_scratch():
    values = np.ones((70, 4, 7, 12), order="F")
    assert (ef.einsum("bcda->bd", values, memory_limit=2000) == 48).all()
