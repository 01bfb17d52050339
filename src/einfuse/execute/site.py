"""A call site: one computation with its options, ready for operands of any kind and shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from einfuse import dtypes
from einfuse.dtypes import DType
from einfuse.errors import AllocationError, ArgumentError, DTypeError, ShapeError
from einfuse.execute.frameworks import NUMBER_TYPES, Framework, common_framework, framework_of
from einfuse.execute.launcher import Record, launcher, make_header, remember
from einfuse.execute.variants import specialiser
from einfuse.memory import layouts
from einfuse.planning.signature import Layout
from einfuse.planning.sizes import evaluate, round_up
from einfuse.planning.target import CACHE_LINE, Settings, Target
from einfuse.program.graph import Input, Program, copy_program
from einfuse.program.shapes import Dimensions, infer_dimensions
from einfuse.runtime import host, jit, pool
from einfuse.runtime.kernels import Recipe

LONG_CALL_STEPS = 4096
"""A call whose extents multiply to more than this releases the GIL, and may use threads."""

ProgramMaker = Callable[[tuple[Input, ...], DType], Program]


class Call(NamedTuple):
    """Operands that the launcher can read."""

    framework: Framework
    arrays: tuple[Any, ...]
    out: Any


class Problem(NamedTuple):
    """A call that has passed every check. Its layouts are the inputs', then the result's."""

    program: Program
    dimensions: Dimensions
    layouts: list[Layout]


@dataclass(frozen=True, eq=False)
class Site:
    make_program: ProgramMaker
    dtype: DType | None = None
    order: str = "C"
    casting: str = "safe"
    target: Target | None = None
    schedule: str | None = None
    memory_limit: int | None = None
    _programs: dict[object, Program] = field(default_factory=dict, init=False)
    _tokens: dict[Framework, object] = field(default_factory=dict, init=False)

    def __call__(self, operands: tuple[Any, ...], out: Any = None) -> Any:
        result = launcher().launch(self, operands, out)
        return self.run(operands, out) if result is None else result

    def run(self, operands: Sequence[Any], out: Any) -> Any:
        """The call that the launcher could not make alone."""
        call = self.read(operands, out)
        launch, token = launcher().launch, self._token(call.framework)
        result = launch(token, call.arrays, call.out)
        if result is None:
            problem = self.check(call)
            if call.out is None or _is_native(call.out):
                result = launch(token, call.arrays, call.out, self._record(call, problem))
            if result is None:
                self._write_through_temporary(call, problem)
        if out is None:
            return result
        framework_of(out).note_write(out)
        return out

    def _token(self, framework: Framework) -> object:
        """What the launcher knows this site by, for operands that it gets as NumPy's."""
        return self if framework.is_native else self._tokens.setdefault(framework, object())

    def read(self, operands: Sequence[Any], out: Any = None) -> Call:
        *kinds, out_kind = frameworks = [framework_of(operand) for operand in (*operands, out)]
        framework = common_framework(frameworks)
        arrays = [
            operand
            if type(operand) in NUMBER_TYPES
            else kind.readable(operand, f"operand {position}")
            for position, (kind, operand) in enumerate(zip(kinds, operands, strict=True))
        ]
        if out is not None:
            out = out_kind.writable(out)
        if numbers := [array for array in arrays if type(array) in NUMBER_TYPES]:
            others = [
                _layout(a) for a in (*arrays, out) if type(a) not in NUMBER_TYPES and a is not None
            ]
            typed = [(self.dtype, 1)] if self.dtype else [(o.dtype, len(o.shape)) for o in others]
            dtype = framework.promote(typed, numbers)
            arrays = [_as_array(a, dtype) if type(a) in NUMBER_TYPES else a for a in arrays]
        return Call(framework, tuple(arrays), out)

    def check(self, call: Call) -> Problem:
        inputs = [_layout(array) for array in call.arrays]
        out = None if call.out is None else _layout(call.out)
        typed = tuple([(layout.dtype, len(layout.shape)) for layout in inputs])
        key = (call.framework, typed, out and (out.dtype, len(out.shape)))
        if (program := self._programs.get(key)) is None:
            program = self._programs[key] = self._program(call.framework, typed, out)
        dimensions = infer_dimensions(program, [layout.shape for layout in inputs])
        (node,) = program.results
        shape, dtype = dimensions.shape(node), program.nodes[node].dtype
        if out is None:
            out = layouts.dense(
                dtype, shape, layouts.axis_order(self.order, node, dimensions, inputs)
            )
            require_memory(
                prod(shape) * dtype.size, f"the result, of shape {shape} and type {dtype},"
            )
        elif out.shape != shape:
            raise ShapeError(f"out has shape {out.shape}, but the result has shape {shape}")
        elif layouts.repeats_elements(out):
            raise ArgumentError(
                f"elements of out share memory (its strides are {out.strides} bytes)"
            )
        return Problem(program, dimensions, [*inputs, out])

    def _program(
        self, framework: Framework, typed: Sequence[tuple[DType, int]], out: Layout | None
    ) -> Program:
        # As in NumPy, a wider `out` widens the arithmetic too.
        voters = [*typed, (out.dtype, len(out.shape))] if out else typed
        dtype = self.dtype or (framework.promote(voters, ()) if voters else dtypes.FLOAT64)
        program = self.make_program(tuple(Input(*pair) for pair in typed), dtype)
        # A framework's own promotion is always allowed, even where NumPy would not call it safe.
        promoted = self.dtype is None and self.casting not in ("no", "equiv")
        casts = [] if promoted else [(f"operand {n}", t, dtype) for n, (t, _) in enumerate(typed)]
        for subject, source, into in casts + ([("the result", dtype, out.dtype)] if out else []):
            if not dtypes.can_cast(source, into, self.casting):
                raise DTypeError(
                    f"{subject} cannot be cast from {source} to {into} with casting={self.casting!r}"
                )
        return program

    def recipe(self, problem: Problem) -> tuple[Recipe, list[int]]:
        target = self.target or host.find_target()
        settings = Settings(target, pool.get_num_threads(), self.schedule, self.memory_limit)
        with jit.lock:
            return specialiser(problem.program, settings).choose(
                problem.dimensions, problem.layouts
            )

    def _record(self, call: Call, problem: Problem) -> Record:
        recipe, values = self.recipe(problem)
        executable = recipe.executable()
        needs, sizes, scratch = executable.requirements, list(values), 0
        for slot in needs.slots:
            sizes.append(scratch)
            scratch += round_up(max(evaluate(size, values) for size in slot), CACHE_LINE)
        sizes.append(scratch)
        scratch += needs.local_bytes * needs.threads
        require_memory(scratch, "the scratch space for intermediates")

        long = prod(problem.dimensions.extents) > LONG_CALL_STEPS
        if long:
            pool.the_pool().grow(needs.threads)
        new = problem.layouts[-1] if call.out is None else None
        spans = (
            [] if new else [bound for layout in problem.layouts for bound in layouts.span(layout)]
        )
        header = make_header(executable.entry, sizes, scratch, 1, spans, long=long)
        finish = call.framework.finisher(new) if new else None
        record = Record(header, call.framework.preparer(new), finish, (self, executable))
        key = launcher().key(self._token(call.framework), call.arrays, call.out)
        assert key is not None
        remember(key, record)
        return record

    def _write_through_temporary(self, call: Call, problem: Problem) -> None:
        """For an `out` that overlaps an operand, or has the other byte order."""
        dtype = problem.program.nodes[-1].dtype
        result = _with_dtype(self, dtype)(call.arrays)
        if _is_native(call.out):
            COPY((result,), call.out)
        else:
            COPY((result,), call.out.view(call.out.dtype.newbyteorder()))
            call.out.byteswap(inplace=True)


COPY = Site(lambda inputs, _: copy_program(inputs[0].dtype, inputs[0].rank), casting="unsafe")


@lru_cache(maxsize=256)
def _with_dtype(site: Site, dtype: DType) -> Site:
    return replace(site, dtype=dtype, casting="unsafe")


def _is_native(array: Any) -> bool:
    return not isinstance(array, np.ndarray) or array.dtype.isnative


def _layout(array: Any) -> Layout:
    return framework_of(array).layout(array)


def _as_array(number: complex, dtype: DType) -> Any:
    try:
        return np.array(number, dtype.numpy)
    except OverflowError:
        raise ArgumentError(f"the number {number} does not fit in {dtype}; pass dtype=") from None


def require_memory(size: int, subject: str) -> None:
    if size > host.memory_bytes():
        raise AllocationError(
            f"{subject} needs {size:,} bytes, and this machine has {host.memory_bytes():,}"
        )
