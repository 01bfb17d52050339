"""Compiles IR to object code, and loads object code into this process."""

from __future__ import annotations

import ctypes
import os
import struct
import threading
import weakref
from collections.abc import Callable, Collection, Mapping
from functools import cache, wraps
from typing import Any

import llvmlite.binding as llvm

from einfuse.errors import TargetError
from einfuse.lazy import on_own_thread, with_large_stack
from einfuse.planning.target import Gpu, Target

LLVM_VERSION = ".".join(map(str, llvm.llvm_version_info))

LONG_IR = 200_000
"""Characters that take LLVM about 0.1 s."""

_compiling = threading.RLock()
"""Makes a fork wait for a compilation whose caller was interrupted. It is taken after `lock`."""
os.register_at_fork(
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)

lock = threading.RLock()
"""Held while planning, compiling or changing a cache, and so that a fork finds all of them whole."""
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

_retired: list[Any] = []
"""Engines whose code is no longer used. Closing one takes locks, so it waits for the next load."""


def once[**P, Result](make: Callable[P, Result]) -> Callable[P, Result]:
    """`functools.cache`, for what must not be made twice even when threads race."""
    remembered: Any = cache(make)

    @wraps(make)
    def locked(*args: P.args, **kwargs: P.kwargs) -> Any:
        with lock:
            return remembered(*args, **kwargs)

    return cache(locked)  # type: ignore[return-value]


def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        backend = llvm.Target.from_triple(target.triple)
    except RuntimeError:
        raise TargetError(f"this build of llvmlite cannot compile for {target.name}") from None
    options = {"codemodel": "default"} if isinstance(target, Gpu) else {"jit": True}
    return backend.create_target_machine(cpu=target.cpu, features=target.features, opt=2, **options)


def compile_object(ir: str, target: Target) -> bytes:
    return bytes(_compile(ir, target, llvm.TargetMachine.emit_object))


def compile_assembly(ir: str, target: Target) -> str:
    return str(_compile(ir, target, llvm.TargetMachine.emit_assembly))


def _compile(ir: str, target: Target, emit: Callable[[Any, Any], Any]) -> Any:
    def work() -> Any:
        # A context keeps every constant that it has seen, so each module gets its own.
        with _compiling, _machine(target) as machine, llvm.create_context() as context:
            header = (
                f'target datalayout = "{machine.target_data}"\ntarget triple = "{machine.triple}"\n'
            )
            with llvm.parse_assembly(header + ir, context) as module:
                module.verify()
                return emit(machine, module)

    # LLVM overflows a small stack, and is deaf to Ctrl-C.
    with lock:
        return with_large_stack(work) if len(ir) < LONG_IR else on_own_thread(work)


class Code:
    """Loaded object code, which is unloaded once nothing refers to it."""

    def __init__(self, image: bytes, target: Target, imports: Mapping[str, int] = {}) -> None:
        check_imports(image, imports)
        self.size = len(image)
        with lock:
            while _retired:
                _retired.pop().close()
            for name, address in imports.items():
                llvm.add_symbol(name, address)
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(image))
            self._engine.finalize_object()
        weakref.finalize(self, _retired.append, self._engine).atexit = False

    def address(self, function: str) -> int:
        with lock:
            return int(self._engine.get_function_address(function))

    def keep_forever(self) -> None:
        """For code that other threads and libraries may still call as the process exits."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


def check_imports(image: bytes, allowed: Collection[str]) -> None:
    """Refuse code that calls a routine which we did not provide; the loader would abort on it."""
    if not image.startswith(b"\x7fELF"):
        return
    with lock, llvm.ObjectFileRef.from_data(image) as file:
        # The iterator hands out one object again and again, so read each section at once.
        tables = {
            s.name(): s.data() for s in file.sections() if s.name() in (b".symtab", b".strtab")
        }
    for start, _, _, section, _, _ in struct.iter_unpack("<IBBHQQ", tables.get(b".symtab", b"")):
        name = tables[b".strtab"][start : tables[b".strtab"].index(0, start)].decode()
        if name and section == 0 and name not in allowed and name != "_GLOBAL_OFFSET_TABLE_":
            raise TargetError(f"the generated code needs {name!r}, which einfuse does not provide")
