"""`compile`, and the Kernel that it gives: a computation that can be called and looked into."""

from __future__ import annotations

import mmap
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from einfuse import dtypes
from einfuse.api.compiling import call_compiled, is_compiling
from einfuse.api.frozen import Frozen, is_array
from einfuse.api.functions import einsum
from einfuse.api.fuse import Fused, FusedMethod
from einfuse.errors import ArgumentError
from einfuse.execute.binding import Options
from einfuse.execute.frameworks import framework_of
from einfuse.execute.inspection import Inspection
from einfuse.execute.site import active
from einfuse.memory import layouts
from einfuse.memory.borrow import borrow
from einfuse.ops.subscripts import find_path, find_site, read_memory_limit, read_subscripts
from einfuse.planning.cpu.schedules import SCHEDULES
from einfuse.planning.gpu.schedules import GPU_SCHEDULES
from einfuse.planning.signature import Layout
from einfuse.runtime import host
from einfuse.tracing.nesting import map_leaves
from einfuse.tracing.rehearsal import Report

_EINSUM_OPTIONS = ("dtype", "order", "casting", "optimize")

type How = tuple[str | None, str | None, int | None]
"""The target, the schedule and the memory limit that were asked for."""


@dataclass(frozen=True)
class Outline:
    """Stands for an example array. Stored pickles name this class and its fields."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(leaf: Any) -> Any:
        if not is_array(leaf):
            return leaf
        dtype, shape, strides = borrow(leaf).layout
        return Outline(dtype.name, shape, strides)

    @staticmethod
    def fill(leaf: Any) -> Any:
        """Zeros, which take no memory until they are written."""
        if not isinstance(leaf, Outline):
            return leaf
        dtype = dtypes.BY_NAME[leaf.dtype]
        low, high = layouts.span(Layout(dtype, leaf.shape, leaf.strides))
        memory = mmap.mmap(-1, high - low + 1, flags=mmap.MAP_PRIVATE | mmap.MAP_NORESERVE)
        return np.ndarray(leaf.shape, dtype.numpy, memory, -low, leaf.strides)


def _is_lazy(leaf: Any) -> bool:
    return framework_of(leaf).name == "Dask"


def _uncomputed(leaf: Any) -> Any:
    """For a Dask array, an example of what computing it would give."""
    if not _is_lazy(leaf):
        return leaf
    dtype, shape, strides = layouts.dense(
        framework_of(leaf).describe(leaf, "an example").dtype, leaf.shape
    )
    return Outline.fill(Outline(dtype.name, shape, strides))


class Kernel:
    """A compiled computation. Operands unlike those that it was compiled for get more code.

    It can be pickled. Its code stays behind, and is compiled again where it is called.
    """

    def __init__(self, arguments: tuple[Any, ...], keywords: dict[str, Any], how: How) -> None:
        target, schedule, limit = self._how = how
        chosen = None if target is None else host.find_target(target)
        self._options = Options(chosen, schedule, limit, may_start_generic=False)
        self._examples = map_leaves(Outline.of, (arguments, keywords))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _inspect(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Report:
        raise NotImplementedError

    @cached_property
    def _inspection(self) -> Report:
        return self._inspect(*map_leaves(Outline.fill, self._examples))

    def explain(self) -> str:
        """The order of the steps, their fusion and schedules, and the flops and bytes."""
        return self._inspection.explain()

    def source(self, language: str = "llvm") -> str:
        """The generated code, as `"llvm"` or `"asm"`. For a GPU, `"ptx"` is the same as `"asm"`."""
        return "\n".join(
            dict.fromkeys([kernel.source(language) for kernel in self._inspection.kernels])
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return make_kernel, (*self._examples, self._how)


class _EinsumKernel(Kernel):
    def __init__(self, arguments: tuple[Any, ...], keywords: dict[str, Any], how: How) -> None:
        if unknown := keywords.keys() - _EINSUM_OPTIONS:
            raise ArgumentError(
                f"compile takes no {min(unknown)}=; its options are {', '.join(_EINSUM_OPTIONS)}"
            )
        first, *rest = map_leaves(Outline.fill, arguments)
        if "optimize" in keywords:
            # The path is what travels, so that no worker searches again.
            path = find_path(*read_subscripts(first, tuple(rest)), keywords["optimize"])
            keywords = keywords | {"optimize": path}
        super().__init__(arguments, keywords, how)
        self._site = replace(find_site(first, tuple(rest), **keywords)[0], options=self._options)
        self._text, self._keywords = read_subscripts(first, tuple(rest))[0], keywords

    def _inspect(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Report:
        return Report([Inspection(self._site, read_subscripts(arguments[0], arguments[1:])[1])])

    def __call__(self, *operands: Any, out: Any = None) -> Any:
        if isinstance(self._text, str) if is_compiling() else active.trace:
            limit = self._site.options.memory_limit
            return einsum(self._text, *operands, out=out, memory_limit=limit, **self._keywords)
        return self._site(operands, out)


class _FrozenKernel(Kernel):
    """Traced again only for arguments that the first trace would be wrong for."""

    def __init__(self, arguments: tuple[Any, ...], keywords: dict[str, Any], how: How) -> None:
        super().__init__(arguments, keywords, how)
        function = arguments[0]
        self._function = Frozen(
            function.body if isinstance(function, Fused | FusedMethod) else function, self._options
        )

    def _inspect(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Report:
        return self._function.report(arguments[1:], keywords)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return call_compiled(self._function.body, args, kwargs)
        return self._function(args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        frozen = self._function
        return *super().__reduce__(), {
            "versions": frozen.versions,
            "state": frozen.state,
            "_frozen": frozen.first_release,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        frozen = self._function
        frozen.versions, frozen.state = state.get("versions", []), state.get("state", frozen.state)
        frozen.first_release = state["_frozen"]


def make_kernel(arguments: tuple[Any, ...], keywords: dict[str, Any], how: How) -> Kernel:
    """Stored pickles name this function, so its name and its arguments must stay as they are."""
    return (_FrozenKernel if callable(arguments[0]) else _EinsumKernel)(arguments, keywords, how)


def compile(
    computation: Any,
    /,
    *operands: Any,
    target: str | None = None,
    schedule: str | None = None,
    memory_limit: int | None = None,
    **keywords: Any,
) -> Kernel:
    """Compile an einsum, or freeze a fused function, for operands like these. Nothing is run.

    A frozen function is not traced at each call. It keeps copies of the numbers and the arrays that it
    captured, except for arrays that need a gradient.

    Args:
        computation: Subscripts as for `einsum`, or a function.
        *operands: Examples. Of arrays, only the types, shapes and strides are used.
        target: `"avx512"`, `"avx2"`, `"sse2"`, `"neon"`, or a GPU such as `"sm_90"`; by default,
            the operands' device.
        schedule: Use `"lanes"`, `"tiles"` or `"stream"` wherever it applies, to compare them. A GPU
            has `"thread"`, `"block"`, `"stream"` and `"cublas"`.
        memory_limit: The most bytes of scratch space to use for intermediates.
        **keywords: The other options of `einsum`, except `out`; or the function's keyword arguments.
    """
    if schedule is not None and schedule not in (
        known := dict.fromkeys([*SCHEDULES, *GPU_SCHEDULES])
    ):
        raise ArgumentError(f"there is no schedule {schedule!r}; they are {', '.join(known)}")
    arguments, keywords = map_leaves(_uncomputed, ((computation, *operands), keywords))
    kernel = make_kernel(arguments, keywords, (target, schedule, read_memory_limit(memory_limit)))
    kernel._inspection = kernel._inspect(arguments, keywords)
    for each in kernel._inspection.kernels:
        each.compile()
    return kernel
