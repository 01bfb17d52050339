"""The thread pool."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import einfuse as ef
from einfuse.runtime import host
from tests.support import assert_matches, run_python, threads

COUNT_THREADS = """
import os
def threads():
    return len(os.listdir("/proc/self/task"))
big = np.ones((300, 300))
"""


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("subscripts", ["ij,ij->", "ij,ik->jk", "ij,ij->i"])
def test_the_same_thread_count_gives_the_same_bits(subscripts, count):
    operands = np.random.default_rng(0).standard_normal((2, 60_000, 9), np.float32)
    with threads(count):
        results = [ef.einsum(subscripts, *operands) for _ in range(30)]
    assert_matches(results[0], subscripts, operands)
    assert len({result.tobytes() for result in results}) == 1


def test_many_python_threads_compile_and_call_at_once():
    def work(seed):
        operands = np.random.default_rng(seed).random((3, 3000, 2 + seed % 4, 2 + seed % 4))
        expected = operands[0] @ operands[1] @ operands[2]
        return all(
            np.allclose(ef.einsum("nij,njk,nkl->nil", *operands), expected) for _ in range(30)
        )

    with ThreadPoolExecutor(16) as executor:
        assert all(executor.map(work, range(32)))


def test_the_gil_is_released():
    a, out = np.ones((1500, 1500)), np.zeros((1500, 1500))
    ef.compile("ij,jk->ik", a, a)
    caller = threading.Thread(target=ef.einsum, args=("ij,jk->ik", a, a), kwargs={"out": out})
    caller.start()
    seen_half_done = False
    while caller.is_alive():
        first, last = out[0, 0], out[-1, -1]
        seen_half_done |= first != 0 and last == 0
    assert seen_half_done


def test_small_jobs_start_no_threads_and_large_ones_keep_theirs():
    code = """
before = threads()
ef.einsum("ij,jk", big[:4, :4], big[:4, :4])
print(threads() - before)
for _ in range(3):
    ef.einsum("ij,jk", big, big)
print(threads() - before)
"""
    assert run_python(COUNT_THREADS + code, EINFUSE_NUM_THREADS="3").split() == ["0", "2"]


def test_a_forked_child_gets_workers_of_its_own():
    code = """
ef.einsum("ij,jk", big, big)
if (child := os.fork()) == 0:
    right = (ef.einsum("ij,jk", big, big) == 300).all() and ef.einsum("ii", big) == 300
    os._exit(0 if right and threads() == 3 else 1)
print(os.waitpid(child, 0)[1], ef.einsum("ij,jk", big, big).min())
"""
    assert run_python(COUNT_THREADS + code, EINFUSE_NUM_THREADS="3") == "0 300.0"


def test_threads_follow_affinity():
    code = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(ef.get_num_threads())"
    assert run_python(code, EINFUSE_NUM_THREADS="") == "1"


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        (
            "3:cpu,cpuacct:/x",
            {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"},
            3,
        ),
        *[
            (
                f"3:{listed}:/x",
                {"cpu,cpuacct/x/cpu.cfs_quota_us": "50", "cpu,cpuacct/x/cpu.cfs_period_us": "10"},
                5,
            )
            for listed in ("cpu,cpuacct", "cpuacct,cpu")
        ],
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_threads_follow_the_containers_quota(tmp_path, monkeypatch, membership, files, quota):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host.usable_cores(tmp_path) == quota


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", 10**6])
def test_bad_thread_counts(count):
    with pytest.raises(ef.ArgumentError, match="number of threads"):
        ef.set_num_threads(count)
