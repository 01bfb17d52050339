"""What each command does. Its docstring is its help."""

from __future__ import annotations

import sys
import time
from argparse import Namespace
from functools import partial
from importlib.util import find_spec

import numpy as np

import einfuse as ef
from einfuse import dtypes
from einfuse.cli.case import Case
from einfuse.cli.contest import contest
from einfuse.cli.peers import LIBRARIES
from einfuse.cli.program import UserFunction
from einfuse.cli.timing import Progress
from einfuse.runtime import disk, host, jit
from einfuse.runtime.cuda import driver
from einfuse.runtime.cuda.device import get_device

QUIET_SECONDS = 2
"""A run that is not on a terminal shows its progress once it has taken this long."""
LEVEL = 1.1
"""A ratio within this factor of 1 is noise."""


def bench(options: Namespace) -> None:
    """Time a contraction against the other einsums that are installed, or a function fused and plain."""
    start = time.monotonic()

    def progress(text: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
        elif text and time.monotonic() - start > QUIET_SECONDS:
            print(text, file=sys.stderr)

    (_bench_function if ".py" in options.subscripts else _bench_contraction)(options, progress)


def _bench_function(options: Namespace, progress: Progress) -> None:
    if ".py:" not in options.subscripts:
        raise ef.ArgumentError(f"name a function too, as in {options.subscripts}:step")
    function = UserFunction.read(options.subscripts, options.sizes, options.dtype)
    # One that writes to its arguments may overflow them when it is run so often.
    with np.errstate(all="ignore"):
        gain = function.race(progress)
    progress("")
    print(f"{function.name}, {ef.get_num_threads()} threads; answers checked\n")
    print(f"  plain{_duration(gain.plain):>12}\n  fused{_duration(gain.fused):>12}\n")
    print(f"Fused, it is {_verdict(gain.plain / gain.fused)} the plain function.")
    print(f"Its first call took {_duration(gain.first_call)}; kernels are cached on disk.")
    print("\n".join(gain.flushes) or "Nothing made it flush.")


def _bench_contraction(options: Namespace, progress: Progress) -> None:
    case = Case.read(options.subscripts, options.sizes, options.dtype)
    progress("making operands")
    arrays = case.operands()
    ours = {"einfuse": partial(ef.einsum, case.subscripts, *arrays)}
    # Half precision may overflow, and NumPy would warn of that among the results.
    with np.errstate(all="ignore"):
        outcome = contest(case, arrays, ours, progress=progress)
    progress("")
    mine = outcome.ours["einfuse"]
    print(f"{case.subscripts}, {case.dtype}, {ef.get_num_threads()} threads; answers checked\n")
    for name, seconds in sorted((outcome.ours | outcome.theirs).items(), key=lambda row: row[1]):
        print(f"  {name:24}{_duration(seconds):>10}{seconds / mine:9.2f}x")
    for name, reason in outcome.left_out.items():
        print(f"  {name:24}left out: {reason}")
    if absent := [name for name in LIBRARIES if not find_spec(name)]:
        print(f"  not installed: {', '.join(absent)}")
    if outcome.theirs:
        verdict = _verdict(outcome.theirs[outcome.peer] / mine)
        print(f"\neinfuse is {verdict} the fastest other, {outcome.peer.split(',')[0]}.")
    print(f"Its first call took {_duration(outcome.first_call)}; kernels are cached on disk.")


def _verdict(ratio: float) -> str:
    if ratio < 1 / LEVEL:
        return f"{1 / ratio:.1f}x slower than"
    return f"{ratio:.1f}x as fast as" if ratio > LEVEL else "level with"


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.2f} {unit}"


def explain(options: Namespace) -> None:
    """Show how a contraction would run."""
    case = Case.read(options.subscripts, options.sizes, options.dtype)
    arrays = [np.empty(shape, dtypes.BY_NAME[case.dtype].numpy) for shape in case.shapes]
    kernel = ef.compile(case.subscripts, *arrays, target=options.target)
    print(kernel.source(options.source) if options.source else kernel.explain())


def info(_: Namespace) -> None:
    """Show the target, the threads, the GPUs and the cache."""
    target = host.find_target()
    try:
        found = map(get_device, range(driver.call("cuDeviceGetCount")))
        gpus = ", ".join(f"cuda:{device.index} ({device.target.name})" for device in found)
    except ef.DeviceError as error:
        gpus = f"not available: {error}"
    print(f"einfuse  {ef.__version__}, with LLVM {jit.LLVM_VERSION}")
    print(f"target   {target.name} ({target.cpu})")
    print(f"threads  {ef.get_num_threads()}")
    print(f"CUDA     {gpus}")
    print(f"cache    {_usage()}")


def cache(_: Namespace) -> None:
    """`cache clear` deletes the compiled kernels on disk."""
    before = _usage()
    disk.clear()
    print(f"deleted {before}")


def _usage() -> str:
    count, size = disk.usage()
    return f"{count} files, {size / 1e6:.1f} MB, in {disk.folder()}"
