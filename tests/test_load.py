"""Many threads and processes, small stacks, huge arrays and Ctrl-C. Each runs in a new process."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.support import run_python, slow

WORK = """
import os, signal, threading, time
from concurrent.futures import ThreadPoolExecutor

def work(number):
    '''A contraction of its own for each number, and a large one that all share.'''
    label = chr(300 + number)
    a, big = np.arange(12.0 * (2 + number % 7)).reshape(3, 4, -1), np.ones((200, 200))
    ours = ef.einsum(f"ij{label},kj{label}->ki", a, a + number)
    assert np.array_equal(ours, np.einsum("ijl,kjl->ki", a, a + number))
    assert (ef.einsum("ij,jk", big, big) == 200).all()
    return 1
"""


def run(code, **options):
    return run_python(WORK + textwrap.dedent(code), **options)


@pytest.mark.parametrize("generic", ["", pytest.param("0", marks=slow)])
def test_sixteen_threads_while_the_pool_is_resized(generic):
    code = """
    with ThreadPoolExecutor(16) as executor:
        calls = [executor.submit(work, n % 24) for n in range(400)]
        for n, call in enumerate(calls):
            call.result()
            ef.set_num_threads(1 + n // 5 % 3)
    print(sum(call.result() for call in calls))
    """
    assert run(code, EINFUSE_GENERIC=generic) == "400"


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=slow)])
def test_new_processes_while_other_threads_compile_and_call(method):
    code = f"""
    import itertools, multiprocessing
    def busy(first):
        for number in itertools.takewhile(lambda _: not done, itertools.count(first)):
            work(number)
    done, big = False, np.ones((150, 150))
    with ThreadPoolExecutor(2) as executor:
        others = [executor.submit(busy, first) for first in (0, 9000)]
        try:
            for _ in range(4):
                with multiprocessing.get_context({method!r}).Pool(1) as pool:
                    print(pool.apply_async(ef.einsum, ("ij,kj", big, big)).get(60).min())
        finally:
            done = True
    [other.result() for other in others]
    """
    assert run(code, EINFUSE_NUM_THREADS="2").split() == ["150.0"] * 4


def test_exit_while_a_daemon_thread_calls_and_exports_live():
    code = """
    kept = [np.from_dlpack(ef.ones(3)), ef.ones(3).__dlpack__()]
    def busy():
        while True:
            work(0)
    print(work(0))
    threading.Thread(target=busy, daemon=True).start()
    time.sleep(0.05)
    """
    assert run(code, EINFUSE_NUM_THREADS="2") == "1"


@slow
def test_eight_processes_share_a_cache_and_half_are_killed_while_writing(tmp_path):
    code = """
    import sys, tempfile
    from einfuse.runtime import disk
    writes, open_file = iter(range(int(sys.argv[1]), -999, -1)), tempfile.NamedTemporaryFile
    def die_half_way(**options):
        file = open_file(**options)
        if next(writes) == 0:
            os.write(file.fileno(), b"half of an entry")
            os.kill(os.getpid(), signal.SIGKILL)
        return file
    disk.tempfile.NamedTemporaryFile = die_half_way
    for number in range(40):
        work(number)
    """
    script = "import numpy as np, einfuse as ef" + WORK + textwrap.dedent(code)
    environment = os.environ | {"EINFUSE_CACHE_DIR": str(tmp_path)}
    processes = [
        subprocess.Popen([sys.executable, "-c", script, str(last)], env=environment)
        for last in (0, -1, 1, -1, 2, -1, 3, -1)
    ]
    statuses = [process.wait(300) for process in processes]
    assert statuses[1::2] == [0] * 4
    # One that comes late finds the cache full, and writes too little to be killed.
    assert {-9} <= set(statuses[::2]) <= {0, -9}
    check = "print(sum(map(work, range(40))), ef.cache_stats().compiled)"
    assert run(check, EINFUSE_CACHE_DIR=str(tmp_path)) == "40 0"


@slow
def test_more_elements_than_fit_in_32_bits():
    code = """
    size = 2**32 + 2**17
    x = np.zeros(size, np.int8)
    x[[5, 2**31 + 1, size - 1]] = 1, 2, 4
    rows = x.reshape(-1, 2**16)
    assert ef.einsum("i->", x) == ef.einsum("i->", x[::-1]) == 7
    assert ef.einsum("i,i", x, x) == 21
    assert np.flatnonzero(ef.einsum("ij->i", rows)).tolist() == [0, 2**15, 2**16 + 1]
    assert ef.einsum("ij,jk->ik", rows, np.ones((2**16, 2), np.int8))[-1].tolist() == [4, 4]
    assert ef.gather(x, [size - 1, 2**31 + 1]).tolist() == [4, 2]
    turned = ef.einsum("ij->ji", rows[: 2**15 + 1])
    assert (np.count_nonzero(turned), turned[5, 0], turned[1, -1]) == (2, 1, 2)
    del turned
    doubled = ef.fuse(lambda x: x + x)(x[: 2**31 + 9])
    print(np.count_nonzero(doubled), doubled[2**31 + 1])
    """
    assert run(code) == "2 4"


@slow
def test_two_thousand_kernels_leave_memory_flat():
    code = """
    import itertools, resource
    peaks, a = [], np.arange(2.0**7).reshape([2] * 7)
    orders = itertools.permutations(range(7))
    while ef.cache_stats().compiled < 2000 or len(peaks) < 4000:
        order = next(orders)
        assert np.array_equal(ef.einsum(a, range(7), order), a.transpose(order))
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
    print(peaks[-1] - peaks[len(peaks) * 3 // 5], peaks[-1], ef.cache_stats().loaded)
    """
    growth, peak, loaded = map(int, run(code, timeout=900).split())
    assert growth < 30
    assert peak < 1500
    assert loaded <= 513


@pytest.mark.parametrize("kibibytes", [64, pytest.param(256, marks=slow)])
def test_a_thread_with_a_small_stack_compiles_and_calls(kibibytes, tmp_path):
    code = f"""
    def deep(x):
        for _ in range(60):
            x = ef.maximum(x * 0.5, x)
        return x
    def everything():
        assert (ef.inv(np.eye(12) + np.zeros((200, 1, 1))) == np.eye(12)).all()
        assert (ef.fuse(deep)(np.ones(5)) == 1).all()
        assert ef.einsum("...,...->", *[np.ones([1] * 54 + [2] * 10)] * 2) == 1024
        return sum(map(work, range(8))), threading.stack_size() >> 10
    threading.stack_size({kibibytes} << 10)
    print(*ThreadPoolExecutor(1).submit(everything).result())
    """
    found = run(code, EINFUSE_CACHE_DIR=str(tmp_path))
    assert found == f"8 {kibibytes}"


INTERRUPT = """
def windows(*shape, dtype="f8"):
    '''A huge operand in little memory.'''
    line = np.ones(sum(shape), dtype)
    return np.lib.stride_tricks.as_strided(line, shape, line.strides * len(shape))

def interrupt(call, *operands):
    '''Prints the processor's seconds from signal to answer, which a busy machine does not lengthen.'''
    signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    start = time.process_time()
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.15)
    try:
        call(*operands)
    except KeyboardInterrupt:
        print(time.process_time() - start - 0.15)

def contract(computation, *operands, **options):
    interrupt(ef.compile(computation, *operands, **options), *operands)
"""
LONG_CALLS = [
    'contract("i->", np.broadcast_to(1.0, 1 << 42))',
    'contract("ij,jk->ik", windows(3000, 600_000), windows(600_000, 3000))',
    'contract("ijk->i", windows(4, 1 << 20, 1 << 20, dtype="i1"))',
    'contract("abcdefghijkl->", windows(*[13] * 12))',
    'contract("abcdefghijkl,lkjihgfedcba->a", *[windows(*[13] * 12, dtype="f4")] * 2)',
    'contract("nij,njk,nkl->il", *[windows(1 << 22, 60, 60)] * 3)',
    'contract("ab,ac,ad,bc,bd,cd->", *[windows(3000, 3000)] * 6, memory_limit=1 << 22)',
    "contract(lambda x: ef.sin(x).sum(), windows(1 << 20, 1 << 20))",
    "contract(lambda a, b: ef.tanh(a @ b).sum(), windows(2000, 1 << 20), windows(1 << 20, 2000))",
    'interrupt(ef.einsum, ",".join(chr(300 + n) + chr(301 + n) for n in range(4000)), *[np.eye(2)] * 4000)',
]


def assert_interrupted(calls, count):
    code = INTERRUPT + "".join(f"{call}\nwork(0)\n" for call in calls)
    delays = list(map(float, run(code, EINFUSE_NUM_THREADS=str(count)).split()))
    assert len(delays) == len(calls)
    assert max(delays) < count, delays


@pytest.mark.parametrize("count", [pytest.param(1, marks=slow), 2])
def test_ctrl_c_stops_every_kind_of_long_call(count):
    assert_interrupted(LONG_CALLS, count)


@slow
def test_ctrl_c_stops_a_call_on_the_threads_of_torch():
    call = """import torch; torch.set_num_threads(2); torch.ones(1 << 20).sum()
contract("ij,ij->", *[torch.ones(1 << 22).unfold(0, 1 << 21, 1)] * 2)"""
    assert_interrupted([call], 2)


def test_ctrl_c_does_not_wait_for_llvm_and_a_fork_does():
    code = """
    from einfuse.runtime import host, jit
    body = "".join(f"%v{n + 1} = udiv i64 %x, %v{n}\\n" for n in range(40))
    ir = "".join(f"define i64 @f{n}(i64 %x, i64 %v0) {{ {body} ret i64 %v40 }}" for n in range(250))
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    target = host.best_target()
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    try:
        jit.compile_object(ir, target)
    except KeyboardInterrupt:
        print(threading.active_count())
    if (child := os.fork()) == 0:
        os._exit(work(1) - 1)
    print(os.waitpid(child, 0)[1], work(2))
    """
    assert run(code).split() == ["2", "0", "1"]


def test_a_fork_while_another_thread_holds_a_lock_of_a_library():
    code = """
    import llvmlite.binding as llvm
    def pause():
        if threading.current_thread() is not threading.main_thread() and not paused.is_set():
            paused.set()
            time.sleep(0.3)
        return 1
    paused = threading.Event()
    llvm.ffi.register_lock_callback(pause, lambda: None)
    (thread := threading.Thread(target=work, args=[0])).start()
    paused.wait()
    if (child := os.fork()) == 0:
        signal.alarm(20)
        os._exit(work(0) - 1)
    print(os.waitpid(child, 0)[1])
    thread.join()
    """
    assert run(code) == "0"
