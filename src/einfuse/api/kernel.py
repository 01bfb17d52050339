"""`compile`, and the Kernel that it gives: a computation that can be called and looked into."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from einfuse import dtypes
from einfuse.dynamo import is_compiling
from einfuse.errors import ArgumentError, EinfuseError
from einfuse.execute.binding import Options
from einfuse.execute.frameworks import NUMPY, framework_of, recorders
from einfuse.execute.inspection import Inspection
from einfuse.execute.site import Site, active
from einfuse.functions.contractions import (
    einsum,
    find_path,
    find_site,
    read_memory_limit,
    read_subscripts,
)
from einfuse.fused import Fused, Recording, record
from einfuse.memory import layouts
from einfuse.memory.borrow import borrow
from einfuse.planning.cpu.schedules import SCHEDULES
from einfuse.planning.gpu.schedules import GPU_SCHEDULES
from einfuse.runtime import host
from einfuse.tensor.creation import asarray
from einfuse.tracing.nesting import is_array, map_leaves
from einfuse.tracing.tape import replay_shapes

MAX_TRACES = 16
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
        """An array that must not be read."""
        if not isinstance(leaf, Outline):
            return leaf
        return as_strided(np.empty(1, dtypes.BY_NAME[leaf.dtype].numpy), leaf.shape, leaf.strides)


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

    def _inspect(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Inspection:
        raise NotImplementedError

    @cached_property
    def _inspection(self) -> Inspection:
        return self._inspect(*map_leaves(Outline.fill, self._examples))

    def explain(self) -> str:
        """The order of the steps, their fusion and schedules, and the flops and bytes."""
        return self._inspection.explain()

    def source(self, language: str = "llvm") -> str:
        """The generated code, as `"llvm"` or `"asm"`. For a GPU, `"ptx"` is the same as `"asm"`."""
        return self._inspection.source(language)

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
        self._text, self._keywords = first if isinstance(first, str) else None, keywords

    def _inspect(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Inspection:
        return Inspection(self._site, read_subscripts(arguments[0], arguments[1:])[1])

    def __call__(self, *operands: Any, out: Any = None) -> Any:
        if is_compiling() and self._text is not None:
            limit = self._site.options.memory_limit
            return einsum(self._text, *operands, out=out, memory_limit=limit, **self._keywords)
        return self._site(operands, out)


@dataclass
class _Trace:
    """A recording, with all that it captured, and the arguments that it is right for."""

    form: Any
    shapes: list[Any]
    recording: Recording
    captured: tuple[Any, ...]
    site: Site

    @property
    def occasion(self) -> str:
        """What it was traced for, in words that are the same in any process."""
        form, _, _ = self.form
        return repr((form, sorted(self.recording.read_extents.values()), len(self.captured)))

    def suits(self, form: object, shapes: list[Any]) -> bool:
        if form != self.form:
            return False
        if shapes == self.shapes:
            return True
        try:
            found = replay_shapes(
                self.recording.entries,
                (*shapes, *[tuple(getattr(x, "shape", ())) for x in self.captured]),
            )
        except EinfuseError:
            return False
        return all(
            found[slot][axis] == size for (slot, axis), size in self.recording.read_extents.items()
        )


class _Identity:
    """Compares an argument by identity, since its `==` may be anything."""

    def __init__(self, item: object) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.item is self.item

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return type(self.item).__name__


class _FrozenKernel(Kernel):
    """Traced again only for arguments that the first trace would be wrong for."""

    def __init__(self, arguments: tuple[Any, ...], keywords: dict[str, Any], how: How) -> None:
        super().__init__(arguments, keywords, how)
        self._body = arguments[0].body if isinstance(arguments[0], Fused) else arguments[0]
        self._traces: list[_Trace] = []
        self._frozen: dict[str, tuple[Any, ...]] = {}
        """What it had captured in the process that pickled it."""

    def _inspect(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Inspection:
        trace, operands = self._find(arguments[1:], keywords)
        return Inspection(trace.site, operands)

    def __reduce__(self) -> tuple[Any, ...]:
        frozen = self._frozen | {trace.occasion: trace.captured for trace in self._traces[:1]}
        return *super().__reduce__(), {"_frozen": frozen}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or active.trace:
            return self._body(*args, **kwargs)
        trace, operands = self._find(args, kwargs)
        return trace.recording.run(operands, trace.site)

    def _find(self, args: Any, kwargs: Any) -> tuple[_Trace, tuple[Any, ...]]:
        arrays: list[Any] = []

        def describe(leaf: Any) -> object:
            if is_array(leaf):
                arrays.append(leaf if hasattr(leaf, "shape") else asarray(leaf))
                # A Dask array is computed, and so suits what was traced for NumPy's.
                kind = NUMPY if _is_lazy(leaf) else framework_of(leaf)
                return kind.name, arrays[-1].dtype, len(arrays[-1].shape)
            return (
                (type(leaf), repr(leaf))
                if isinstance(leaf, int | float | complex | str)
                else _Identity(leaf)
            )

        form = map_leaves(describe, (args, kwargs)), list(kwargs), recorders()
        shapes = [tuple(array.shape) for array in arrays]
        for trace in self._traces:
            if trace.suits(form, shapes):
                return trace, (*arrays, *trace.captured)
        recording, operands = record(self._body, args, kwargs, apart=True, closely=True)
        site = Site(recording.program, options=self._options)
        trace = _Trace(form, shapes, recording, operands[len(arrays) :], site)
        trace.captured = self._frozen.get(trace.occasion, trace.captured)
        # What torch computed from a parameter inside the body belongs to this call's graph alone.
        if not any(getattr(x, "grad_fn", None) for x in trace.captured):
            self._traces = [*self._traces[:1], trace, *self._traces[1 : MAX_TRACES - 1]]
        return trace, (*arrays, *trace.captured)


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

    A frozen function is not traced at each call, so the numbers that it captured stay as they are now.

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
    kernel._inspection.compile()
    return kernel
