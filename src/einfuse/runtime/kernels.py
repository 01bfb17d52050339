"""Gets the code for a Program: from memory, from disk, or by planning and compiling it."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import astuple, replace
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from einfuse.codegen.builder.elementary import LIBRARY_FUNCTIONS
from einfuse.codegen.builder.ir import IMPORT_PREFIX
from einfuse.codegen.cpu.kernel import ENTRY, emit_kernel
from einfuse.codegen.gpu.launches import emit_launches
from einfuse.planning.plan import Plan, Requirements
from einfuse.planning.planner import make_plan
from einfuse.planning.signature import Signature
from einfuse.planning.sizes import Known, Size, Symbolic
from einfuse.planning.target import Gpu, Settings
from einfuse.program.graph import Program
from einfuse.runtime import disk, jit
from einfuse.runtime.cuda import code as device_code
from einfuse.runtime.host import best_target, is_runnable, require_runnable
from einfuse.runtime.support import python_address

MAX_KERNELS, MAX_CODE_BYTES = 512, 64 << 20
"""Past either of these in memory, the half that was used longest ago is unloaded."""


class CacheStats(NamedTuple):
    """Kernels that this process has compiled, has read from disk, and holds in memory now."""

    compiled: int
    disk_hits: int
    loaded: int


class Executable(NamedTuple):
    entry: int
    requirements: Requirements
    code: jit.Code
    """Keeps `entry` loaded."""


_executables: dict[str, Executable] = {}
_loaded: WeakValueDictionary[str, jit.Code] = WeakValueDictionary()
_counts = {"compiled": 0, "disk_hits": 0}
on_eviction: list[Callable[[], None]] = []
"""Called so that holders of executables can let go of them."""


def cache_stats() -> CacheStats:
    """How many kernels this process has compiled, has read from disk, and holds in memory."""
    return CacheStats(_counts["compiled"], _counts["disk_hits"], len(_loaded))


class Recipe:
    """All that is needed to make one executable, at any time."""

    def __init__(
        self, program: Program, signature: Signature, settings: Settings, known: Known = ()
    ) -> None:
        self.known = known
        self.program, self.signature, self.settings = program, signature, settings
        self.key = disk.make_key(program, signature, settings, known, best_target())
        self._requirements: Requirements | None = None
        self._unbuilt: Plan | None = None

    def plan(self) -> Plan:
        """It can be large, so it is kept only until it has been compiled."""
        return self._unbuilt or replace(
            make_plan(self.program, self.signature, self.settings), known=self.known
        )

    def requirements(self) -> Requirements:
        """This may plan, but compiles nothing."""
        if self._requirements is None:
            if is_runnable(self.settings.target) and self.is_cached():
                self._requirements = self.executable().requirements
            else:
                self._unbuilt = self.plan()
                self._requirements = self._unbuilt.requirements
        return self._requirements

    def is_cached(self) -> bool:
        return self.key in _executables or disk.read(self.key) is not None

    def executable(self) -> Executable:
        with jit.lock:
            if (executable := _executables.pop(self.key, None)) is None:
                executable = self._from_disk() or self._build()
                _make_room()
            _executables[self.key] = executable
            return executable

    def _from_disk(self) -> Executable | None:
        require_runnable(self.settings.target)
        if (stored := disk.read(self.key)) is None:
            return None
        code_key, (ranges, slots, local_bytes, threads, touched) = json.loads(stored)
        if (code := self._load(code_key)) is None:
            return None
        ranges = tuple((_read_size(size), low, high) for size, low, high in ranges)
        slots = tuple(tuple(map(_read_size, slot)) for slot in slots)
        needs = Requirements(ranges, slots, local_bytes, threads, tuple(touched))
        return Executable(code.address(ENTRY), needs, code)

    def _build(self) -> Executable:
        target = self.settings.target
        plan, self._unbuilt = self.plan(), None
        is_gpu = isinstance(target, Gpu)
        ir: Any = emit_launches(plan) if is_gpu else emit_kernel(plan)
        # Plans for different sizes often come out as the same code.
        code_key = disk.make_key(ir, target, best_target())
        if (code := self._load(code_key)) is None:
            image = (device_code.compile_image if is_gpu else jit.compile_object)(ir, target)
            _counts["compiled"] += 1
            code = self._open(code_key, image)
            disk.write(code_key, image)
        disk.write(self.key, json.dumps([code_key, astuple(plan.requirements)]).encode())
        return Executable(code.address(ENTRY), plan.requirements, code)

    def _load(self, code_key: str) -> jit.Code | None:
        code = _loaded.get(code_key)
        if code is None and (image := disk.read(code_key)) is not None:
            _counts["disk_hits"] += 1
            code = self._open(code_key, image)
        return code

    def _open(self, code_key: str, image: bytes) -> jit.Code:
        target = self.settings.target
        code = _loaded[code_key] = (
            device_code.DeviceCode(image)
            if isinstance(target, Gpu)
            else jit.Code(image, target, _library())
        )
        return code


def _make_room() -> None:
    if (
        len(_executables) >= MAX_KERNELS
        or sum([code.size for code in {e.code for e in _executables.values()}]) > MAX_CODE_BYTES
    ):
        for key in list(_executables)[: (len(_executables) + 1) // 2]:
            del _executables[key]
        for release in on_eviction:
            release()


@cache
def _library() -> dict[str, int]:
    """All that a kernel may call."""
    return {IMPORT_PREFIX + name: python_address(name) for name in LIBRARY_FUNCTIONS}


def _read_size(stored: Any) -> Size:
    if isinstance(stored, int):
        return stored
    terms, value = stored
    return Symbolic(tuple((tuple(symbols), factor) for symbols, factor in terms), value)
