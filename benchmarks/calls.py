"""Times what should cost next to nothing: tiny calls, borrowing, and a second process's start."""

import compileall
import os
import subprocess
import sys
import tempfile
import timeit
from functools import partial

import numpy as np
import torch

import einfuse as ef
from einfuse.cli import timing

SECOND_PROCESS = """
import numpy as np, time
start = time.perf_counter()
import einfuse as ef
basis, values = np.ones((5, 4)), np.ones((1000, 4, 4, 4))
ef.einsum("ai,bj,ck,eijk->eabc", basis, basis, basis, values)
print(time.perf_counter() - start, ef.cache_stats().compiled)
"""


def microseconds(calls):
    """The best of many short turns, taken in rotation."""
    turns = [[timeit.timeit(call, number=2000) / 2000 * 1e6 for call in calls] for _ in range(25)]
    return np.min(turns, axis=0)


def report(name, peer, ours, theirs, unit):
    print(f"{name:36}{ours:9.2f} {unit}   {peer:20}{theirs:9.2f} {unit}{theirs / ours:8.2f}x")


def tiny_calls():
    array = np.random.default_rng(0).random((3, 3))
    for library, operand in ((np, array), (torch, torch.from_numpy(array))):
        for subscripts in ("ij,jk->ik", "ij,jk,kl->il"):
            operands = [operand] * (subscripts.count(",") + 1)
            calls = [partial(module.einsum, subscripts, *operands) for module in (ef, library)]
            np.testing.assert_allclose(*(np.asarray(call()) for call in calls))
            report(
                f"{subscripts}, 3x3, {library.__name__}",
                f"{library.__name__}.einsum",
                *microseconds(calls),
                "µs",
            )


def borrowing():
    for size in (10, 10**7):
        array, tensor = np.ones(size), torch.ones(size)
        for lender, other in ((array, torch), (tensor, np)):
            assert ef.asarray(lender).data_ptr() == np.asarray(lender.__array__()).ctypes.data
            times = microseconds([partial(ef.asarray, lender), partial(other.from_dlpack, lender)])
            report(
                f"borrow {size:,} from {type(lender).__module__}",
                f"{other.__name__}.from_dlpack",
                *times,
                "µs",
            )


def copies():
    source, into = np.random.default_rng(0).random((2, 12_500_000))
    tensor = ef.asarray(into)
    for name, ours, peer, theirs, expected in (
        (
            "copy 100 MB",
            partial(tensor.copy_, source),
            "np.copyto",
            partial(np.copyto, into, source),
            source,
        ),
        ("fill 100 MB", partial(tensor.fill_, 1.5), "ndarray.fill", partial(into.fill, 1.5), 1.5),
        ("zero 100 MB", partial(tensor.fill_, 0), "ndarray.fill", partial(into.fill, 0), 0),
    ):
        ours()
        assert (into == expected).all()
        mine, rivals = timing.race({name: ours}, {peer: theirs})
        report(name, peer, mine[name] * 1e3, rivals[peer] * 1e3, "ms")


def starts():
    # As pip does on installing it.
    compileall.compile_dir(ef.__path__[0], quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"EINFUSE_CACHE_DIR": folder}
        command = [sys.executable, "-c", SECOND_PROCESS]
        runs = [
            subprocess.check_output(command, env=environment, text=True).split() for _ in range(6)
        ]
    for name, (seconds, compiled) in (("empty", runs[0]), ("warm", sorted(runs[1:])[2])):
        print(f"import and first result, {name} cache: {float(seconds):.2f} s, {compiled} compiled")


if __name__ == "__main__":
    tiny_calls()
    borrowing()
    copies()
    starts()
