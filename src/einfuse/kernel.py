"""`compile`, and the Kernel that it gives: a computation that can be called and looked into."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from einfuse.creation import asarray
from einfuse.dynamo import is_compiling
from einfuse.errors import ArgumentError, EinfuseError
from einfuse.execute.binding import Options
from einfuse.execute.frameworks import framework_of, recorders
from einfuse.execute.site import Site, active_trace
from einfuse.functions.contractions import einsum, find_site, read_memory_limit
from einfuse.fused import Fused, Recording, record
from einfuse.inspection import Inspection
from einfuse.planning.gpu import GPU_SCHEDULES
from einfuse.planning.schedules import SCHEDULES
from einfuse.runtime import host
from einfuse.tracing.nesting import is_array, map_leaves
from einfuse.tracing.tape import replay_shapes

MAX_TRACES = 16
_EINSUM_OPTIONS = ("dtype", "order", "casting", "optimize")


class Kernel(Inspection):
    """A compiled computation. Operands unlike those that it was compiled for get more code."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class _EinsumKernel(Kernel):
    def __init__(
        self, subscripts: Any, operands: tuple[Any, ...], options: Options, keywords: dict[str, Any]
    ) -> None:
        site, operands = find_site(subscripts, operands, **keywords)
        self._site = replace(site, options=options)
        self._text, self._keywords = subscripts if isinstance(subscripts, str) else None, keywords
        super().__init__(self._site, operands)

    def __call__(self, *operands: Any, out: Any = None) -> Any:
        if is_compiling() and self._text is not None:
            limit = self._site.options.memory_limit
            return einsum(self._text, *operands, out=out, memory_limit=limit, **self._keywords)
        return self._site(operands, out)


@dataclass
class _Trace:
    """A recording, with all that it captured, and the arguments that it is right for."""

    form: object
    shapes: list[Any]
    recording: Recording
    captured: tuple[Any, ...]
    site: Site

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


class _FrozenKernel(Kernel):
    """Traced again only for arguments that the first trace would be wrong for."""

    def __init__(self, body: Callable[..., Any], args: Any, kwargs: Any, options: Options) -> None:
        self._body, self._options = body, options
        self._traces: list[_Trace] = []
        trace, operands = self._find(args, kwargs)
        super().__init__(trace.site, operands)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or active_trace.get():
            return self._body(*args, **kwargs)
        trace, operands = self._find(args, kwargs)
        return trace.recording.run(operands, trace.site)

    def _find(self, args: Any, kwargs: Any) -> tuple[_Trace, tuple[Any, ...]]:
        arrays: list[Any] = []

        def describe(leaf: Any) -> object:
            if is_array(leaf):
                arrays.append(leaf if hasattr(leaf, "shape") else asarray(leaf))
                return framework_of(leaf), arrays[-1].dtype, len(arrays[-1].shape)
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
        recording, operands = record(self._body, args, kwargs, apart=True)
        site = Site(recording.program, options=self._options)
        trace = _Trace(form, shapes, recording, operands[len(arrays) :], site)
        # What torch computed from a parameter inside the body belongs to this call's graph alone.
        if not any(getattr(x, "grad_fn", None) for x in trace.captured):
            self._traces = [*self._traces[:1], trace, *self._traces[1 : MAX_TRACES - 1]]
        return trace, (*arrays, *trace.captured)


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
    chosen = None if target is None else host.find_target(target)
    options = Options(chosen, schedule, read_memory_limit(memory_limit))
    if callable(computation):
        body = computation.body if isinstance(computation, Fused) else computation
        kernel: Kernel = _FrozenKernel(body, operands, keywords, options)
    elif unknown := keywords.keys() - _EINSUM_OPTIONS:
        raise ArgumentError(
            f"compile takes no {min(unknown)}=; its options are {', '.join(_EINSUM_OPTIONS)}"
        )
    else:
        kernel = _EinsumKernel(computation, operands, options, keywords)
    kernel._compile()
    return kernel
