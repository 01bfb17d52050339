"""Looks up the stack, at the body that is being traced."""

from __future__ import annotations

import dis
import linecache
import sys
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType

_LIBRARIES = ("einfuse", "numpy", "torch", "jax", "cupy", "contextlib")
_LOAD_ATTR, _STORE_SUBSCR = dis.opmap["LOAD_ATTR"], dis.opmap["STORE_SUBSCR"]


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _frames() -> Iterator[FrameType]:
    """Outwards, as far as the call of the body."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != "einfuse.tracing.calls":
        yield frame
        frame = frame.f_back


def line_of_body() -> str:
    for frame in _frames():
        if _package(frame) not in _LIBRARIES:
            path, number = frame.f_code.co_filename, frame.f_lineno
            text = linecache.getline(path, number).strip()
            return f"{Path(path).name}, line {number}" + f" ({text})" * bool(text)
    return "at the return"


def is_spelled_out(frame: FrameType) -> bool:
    """Whether a frame is reading an attribute by a dot, and not asking whether there is one."""
    return frame.f_code.co_code[frame.f_lasti] == _LOAD_ATTR


def is_storing_item(frame: FrameType) -> bool:
    return frame.f_code.co_code[frame.f_lasti] == _STORE_SUBSCR


def comparison_in(frame: FrameType) -> str | None:
    """The symbol of the one that a frame is making."""
    return _comparisons(frame.f_code).get(frame.f_lasti)


@lru_cache(maxsize=1024)
def _comparisons(code: CodeType) -> dict[int, str]:
    return {x.offset: x.argval for x in dis.get_instructions(code) if x.opname == "COMPARE_OP"}


def is_within_try() -> bool:
    """Whether the body could catch an exception that is raised now. A `with` counts."""
    return any(_package(f) != "einfuse" and _is_covered(f.f_code, f.f_lasti) for f in _frames())


@lru_cache(maxsize=1024)
def _is_covered(code: CodeType, offset: int) -> bool:
    """Comprehensions and generators have handlers too, which only tidy up and raise again."""
    bytecode = dis.Bytecode(code)
    catches = {step.offset for step in bytecode if step.opname == "PUSH_EXC_INFO"}
    entries = bytecode.exception_entries  # type: ignore[attr-defined]
    for _ in entries:
        handler = next(
            (entry.target for entry in entries if entry.start <= offset < entry.end), None
        )
        if handler is None or handler in catches:
            return handler is not None
        offset = handler
    return False
