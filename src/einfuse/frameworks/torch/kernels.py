"""Runs kernels on torch's memory, with no regard for its graph."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import cache, reduce
from math import prod
from typing import Any

import torch

from einfuse import dtypes
from einfuse.dtypes import DType
from einfuse.errors import DeviceError, DTypeError, OperandError, ShapeError
from einfuse.execute import launcher
from einfuse.execute.frameworks import Framework
from einfuse.execute.site import Call, results_of, site_of
from einfuse.frameworks.torch.internals import EXTENSION_FILE, is_lazy_zero
from einfuse.frameworks.torch.memory import current_stream, is_within_storage, reach_of
from einfuse.memory import dlpack, ndarray
from einfuse.memory.devices import CPU
from einfuse.memory.streams import Stream
from einfuse.planning.signature import Layout
from einfuse.program.graph import Input, Program
from einfuse.program.notation import MAX_RANK
from einfuse.runtime import pool
from einfuse.runtime.support import words

MAPPED_FROM_BYTES = 30 << 20
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
TYPES = {getattr(torch, name): dtype for name, dtype in dtypes.BY_NAME.items()}
_CPU, _FIRST_PROCESS = torch.device("cpu"), os.getpid()

launcher.exporters.update(
    dict.fromkeys(PLAIN_TYPES, words(dlpack.table_function(torch.Tensor, dlpack.LEND_SLOT)))
)


class TorchPromotion(dtypes.Promotion):
    """Tensors with axes outrank those without, which outrank numbers."""

    compares_exactly, widens_lone_sums = False, True
    inverse_roots_are_powers, has_negative_integer_powers = False, True
    integer_division_by_zero, signs_zero_remainders = "error", False
    # Releases differ on this, so earlier ones do their own clipping of floats.
    clip_ties = "flat at numbers" if torch.__version__ >= "2.16" else "unknown"

    def common(self, arrays: Sequence[tuple[DType, int]], numbers: Sequence[complex]) -> DType:
        tiers = [
            [getattr(torch, t.name) for t, rank in arrays if bool(rank) == has]
            for has in (True, False)
        ]
        default = torch.get_default_dtype()
        kinds = {bool: torch.bool, int: torch.int64, float: default, complex: default.to_complex()}
        try:
            found = [
                reduce(torch.promote_types, tier)
                for tier in (*tiers, [kinds[type(n)] for n in numbers])
                if tier
            ]
            common = reduce(_outranking, found, found[0] if found else default)
        except RuntimeError as error:
            raise DTypeError(
                f"torch has no common type for these operands; pass dtype= ({error})"
            ) from None
        return our_type(common, "the result")

    def inexact(self, dtype: DType) -> DType:
        return dtype if dtype.is_inexact else TYPES[torch.get_default_dtype()]

    floating = inexact

    def wraps_numbers(self, operation: str) -> bool:
        return operation not in (
            "where",
            "maximum",
            "minimum",
            "at_least",
            "at_most",
            "whole_power",
        )

    def rounds_scalars(self, operation: str) -> bool:
        return operation not in ("multiply", "divide")

    def of_sum(self, dtype: DType) -> DType:
        return dtype if dtype.is_inexact else dtypes.SIGNED[8]


def _outranking(higher: torch.dtype, lower: torch.dtype) -> torch.dtype:
    """A lower tier counts only if it is of a more general kind."""
    kinds = [
        3 if t.is_complex else 2 if t.is_floating_point else int(t != torch.bool)
        for t in (higher, lower)
    ]
    if kinds[1] <= kinds[0]:
        return higher
    return torch.promote_types(higher, torch.complex64) if kinds == [2, 3] else lower


def our_type(dtype: torch.dtype, subject: str) -> DType:
    return TYPES.get(dtype) or dtypes.named(str(dtype).removeprefix("torch."), subject)


def has_its_memory(tensor: torch.Tensor) -> bool:
    """A storage can be freed or shrunk under a tensor, as sharded training does."""
    reach = tensor.nbytes if tensor.is_contiguous() else reach_of(tensor)
    return not reach or is_within_storage(tensor, reach)


@cache
def _openmp_team() -> int | None:
    library = ctypes.CDLL(EXTENSION_FILE or None)
    if not torch.backends.openmp.is_available() or not hasattr(library, "GOMP_parallel"):
        return None
    functions = library.GOMP_parallel, library.omp_get_thread_num
    return pool.the_pool().team(
        *(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
    )


class TorchKernels(Framework):
    name = "torch"
    is_native = False
    _promotions = {dtype: TorchPromotion() for dtype in TYPES if dtype.is_floating_point}  # noqa: RUF012

    @property
    def promotion(self) -> dtypes.Promotion:
        # Programs are remembered by promotion, and the default type is part of it.
        return self._promotions[torch.get_default_dtype()]

    def describe(self, operand: torch.Tensor, subject: str) -> Input:
        if not operand.is_cpu and (not operand.is_cuda or torch.version.hip):
            raise DeviceError(
                f"{subject} is on {operand.device}, which is neither a CPU nor a CUDA device"
            )
        if operand.layout != torch.strided or operand.is_nested:
            raise OperandError(f"{subject} is not a dense tensor; call .to_dense() on it")
        if operand.ndim > MAX_RANK:
            raise ShapeError(f"{subject} has {operand.ndim} axes; the limit is {MAX_RANK}")
        return Input(our_type(operand.dtype, subject), operand.ndim)

    def readable(self, operand: torch.Tensor, subject: str) -> torch.Tensor:
        self.describe(operand, subject)
        tensor = operand.clone() if is_lazy_zero(operand) else operand.resolve_conj().resolve_neg()
        if tensor.numel() and not (has_its_memory(tensor) and tensor.data_ptr()):
            raise OperandError(
                f"{subject} has no memory for its elements; its storage was freed or shrunk"
            )
        return tensor if type(tensor) in PLAIN_TYPES else tensor.as_subclass(torch.Tensor)

    def layout(self, array: torch.Tensor) -> Layout:
        dtype = our_type(array.dtype, "the tensor")
        return Layout(dtype, tuple(array.shape), tuple([n * dtype.size for n in array.stride()]))

    def device(self, array: torch.Tensor) -> str:
        return str(array.device) if array.is_cuda else CPU

    def stream(self, index: int) -> Stream:
        return current_stream(index)

    def address(self, array: torch.Tensor, stream: Any) -> int:
        # It may have been allocated on another stream, which would reuse it without waiting.
        array.record_stream(stream.keeper)
        return array.data_ptr()

    def device_allocator(self, result: Layout) -> Callable[[Any], torch.Tensor]:
        shape, strides, dtype = _in_torchs_terms(result)
        return lambda stream: torch.empty_strided(
            shape, strides, dtype=dtype, device=stream.keeper.device
        )

    def team(self) -> int | None:
        # An OpenMP runtime hangs in a forked child, and restarts threads if its team changes size.
        is_usable = (
            os.getpid() == _FIRST_PROCESS and torch.get_num_threads() == pool.get_num_threads()
        )
        return _openmp_team() if is_usable else None

    def allocator(self, result: Layout) -> Callable[..., torch.Tensor]:
        (shape, strides, dtype), empty = _in_torchs_terms(result), torch.empty_strided
        if (size := prod(shape) * result.dtype.size) < MAPPED_FROM_BYTES:
            return lambda *_: empty(shape, strides, dtype=dtype, device=_CPU)
        # torch would map a block this large afresh each time, and fault it in page by page.
        raw = ndarray.allocator(Layout(dtypes.UNSIGNED[1], (size,), (1,)))

        def allocate(*_: Any) -> torch.Tensor:
            storage = torch.from_numpy(raw()).untyped_storage()
            return empty((0,), (1,), dtype=dtype, device=_CPU).set_(storage, 0, shape, strides)

        return allocate

    def finisher(self, result: Layout) -> None:
        return None


def _in_torchs_terms(layout: Layout) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    strides = tuple(stride // layout.dtype.size for stride in layout.strides)
    return layout.shape, strides, getattr(torch, layout.dtype.name)


KERNELS = TorchKernels()


def run_kernel(program: Program, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    site = site_of(program)
    if all(
        [
            type(t) in PLAIN_TYPES and not (t.is_conj() or t.is_neg()) and has_its_memory(t)
            for t in tensors
        ]
    ):
        if (
            outcome := launcher.launcher().launch(site.token(KERNELS), tuple(tensors), None)
        ) is not None:
            return results_of(program, outcome)
    arrays = tuple([KERNELS.readable(tensor, f"operand {n}") for n, tensor in enumerate(tensors)])
    return results_of(program, site.execute(Call(KERNELS, arrays)))
