"""The machine that this process runs on."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from functools import cache
from math import ceil
from pathlib import Path

import llvmlite.binding as llvm

from einfuse.errors import ArgumentError, TargetError
from einfuse.planning.target import GPUS, TARGETS, Gpu, Target
from einfuse.runtime import jit

_NEEDED_FEATURES = {
    "avx512": {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
    "avx2": {"avx2", "fma", "f16c", "bmi2"},
    "sse2": {"sse2"},
}


@cache
def runnable_targets() -> dict[str, Target]:
    """The targets that this processor can run, best first, with its own cache sizes."""
    # A fork waits for our lock. Otherwise the child could find llvmlite's held for ever.
    with jit.lock:
        triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
        cpu = llvm.get_host_cpu_name()
    present = {name for name, enabled in features.items() if enabled}
    names = [name for name, needed in _NEEDED_FEATURES.items() if needed <= present]
    if triple.startswith(("aarch64", "arm64")):
        names = ["neon"]
    if not names:
        raise TargetError(f"einfuse runs on x86-64 and AArch64, and this machine is {triple}")
    targets = {name: _with_host_caches(replace(TARGETS[name], triple=triple)) for name in names}
    best = targets[names[0]]
    targets[best.name] = replace(best, cpu=cpu, features=features.flatten())
    return targets


def best_target() -> Target:
    return next(iter(runnable_targets().values()))


def find_target(name: str | None = None) -> Target:
    """A target by name; by default the one in `EINFUSE_TARGET`, or the best for this processor."""
    runnable = runnable_targets()
    name = name or os.environ.get("EINFUSE_TARGET") or next(iter(runnable))
    if name not in (known := TARGETS | GPUS | runnable):
        raise ArgumentError(f"there is no target {name!r}; the targets are {', '.join(known)}")
    return known[name]


def is_runnable(target: Target) -> bool:
    return target.is_present if isinstance(target, Gpu) else target.name in runnable_targets()


def require_runnable(target: Target) -> None:
    if isinstance(target, Gpu) and not target.is_present:
        raise TargetError(
            f"code for {target.name} needs operands on a GPU; its source() and explain() still work"
        )
    if not is_runnable(target):
        raise TargetError(
            f"this processor cannot run code for {target.name}, only for "
            f"{', '.join(runnable_targets())}; its source() and explain() still work"
        )


def _with_host_caches(target: Target) -> Target:
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(OSError, ValueError):
            level, kind, size = (_read(folder / name) for name in ("level", "type", "size"))
            size_bytes = int(size.removesuffix("K")) << 10
            if kind != "Instruction" and level == "1":
                target = replace(target, l1_bytes=size_bytes)
            elif level == "2":
                target = replace(target, l2_bytes=size_bytes)
    return target


def _read(path: Path) -> str:
    return path.read_text().strip()


def _cgroup_folders(root: Path, controller: str) -> list[Path]:
    """This process's control group and those above it, in both versions of the hierarchy."""
    folders: list[Path] = []
    with suppress(OSError):
        for line in _read(root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                # Version 1 names a mount after all its controllers. A link for each is optional.
                names = {controllers, ",".join(controllers.split(",")[::-1]), controller}
                for name in names if controllers else [""]:
                    folders += [
                        root / "sys/fs/cgroup" / name / part for part in (own, *own.parents)
                    ]
    return folders


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may use: the least of its affinity and its CPU quotas."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for folder in _cgroup_folders(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join(_read(folder / name) for name in names).split())
                cores = min(cores, ceil(quota / period)) if quota > 0 else cores
    return cores


@cache
def memory_bytes(root: Path = Path("/")) -> int:
    """The most memory that this process could have."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for folder in _cgroup_folders(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                total = min(total, int(_read(folder / name)))
    return total
