"""What NVIDIA's assembler makes of a kernel's PTX. None of this needs a GPU."""

import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

import einfuse as ef

WHEEL_PATHS = ("nvidia/cuda_nvcc/bin", "nvidia/cu13/bin", "triton/backends/nvidia/bin")


class Usage(NamedTuple):
    """Of one kernel."""

    registers: int
    spill_bytes: int
    """Stored and loaded again for lack of registers."""
    shared_bytes: int


@cache
def find_ptxas():
    """One from a wheel, or else from the PATH, or else None."""
    folders = (Path(root, folder) for folder in WHEEL_PATHS for root in sys.path)
    found = (shutil.which("ptxas", path=folder) for folder in folders)
    return next(filter(None, found), None) or shutil.which("ptxas")


def assemble(ptx, target):
    """The usage of each kernel in some PTX. Raises RuntimeError if ptxas rejects it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels.ptx").write_text(ptx)
        command = [find_ptxas(), "--verbose", f"--gpu-name={target}", "kernels.ptx"]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if run.returncode:
        raise RuntimeError(f"ptxas failed for {target}:\n{run.stderr}")

    def total(pattern, text):
        return sum(map(int, re.findall(rf"(\d+) {pattern}", text)))

    return [
        Usage(total("registers", text), total("bytes spill", text), total("bytes smem", text))
        for text in run.stderr.split("Compiling entry function")[1:]
    ]


def compile_case(case, target, schedule=None):
    """Only shapes matter, so the operands' pages are never touched."""
    operands = [np.empty([case.sizes[n] for n in term], case.dtype) for term in case.terms]
    return ef.compile(case.subscripts, *operands, target=target, schedule=schedule)


def schedules(kernel):
    """Of each stage, in order."""
    return re.findall(r"stage \d+: (\w+)", kernel.explain())
