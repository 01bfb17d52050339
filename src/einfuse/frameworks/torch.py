"""PyTorch tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import Any

import torch
from torch.autograd import forward_ad

from einfuse import dtypes
from einfuse.dtypes import DType
from einfuse.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    GradientError,
    OperandError,
    ReadOnlyError,
)
from einfuse.execute import launcher
from einfuse.execute.frameworks import FOREIGN_RANK, Framework, Number
from einfuse.memory import dlpack, ndarray
from einfuse.memory.allocator import RECYCLED_FROM_BYTES
from einfuse.planning.signature import Layout
from einfuse.runtime.support import words

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

_transforms_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_tracing = torch._C._is_tracing


def _is_watched() -> bool:
    """Whether torch is recording operations in some way that reading memory would get around."""
    return _transforms_active() or _dispatch_modes() > 0 or _is_tracing()


def _needs_gradient(tensor: torch.Tensor) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def _are_plain(operands: Sequence[Any]) -> bool:
    """Whether the tensors among these mean just what their memory holds."""
    if _is_watched():
        return False
    for operand in operands:
        if type(operand) in _PLAIN_TYPES and (
            _needs_gradient(operand) or operand.is_neg() or operand.is_conj()
        ):
            return False
    return True


def _our_type(dtype: torch.dtype, subject: str) -> DType:
    return dtypes.named(str(dtype).removeprefix("torch."), subject)


class Torch(Framework):
    name = "torch"
    rank = FOREIGN_RANK

    def readable(self, operand: torch.Tensor, subject: str) -> torch.Tensor:
        return self._checked(operand, subject).resolve_conj().resolve_neg()

    def writable(self, out: torch.Tensor) -> torch.Tensor:
        if out.is_conj() or out.is_neg():
            raise ArgumentError(
                "out is a lazily conjugated or negated view, which cannot be written"
            )
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise ReadOnlyError(
                "out is an inference tensor, so it is read-only outside inference_mode"
            )
        return self._checked(out, "out")

    def note_write(self, out: torch.Tensor) -> None:
        torch.autograd.graph.increment_version(out)

    def _checked(self, tensor: torch.Tensor, subject: str) -> torch.Tensor:
        if _is_watched() or _needs_gradient(tensor):
            raise GradientError(
                f"{subject} needs a gradient, or is being traced, and einfuse cannot differentiate "
                "it; detach() it, or call under torch.no_grad()"
            )
        if tensor.device.type != "cpu":
            raise DeviceError(f"{subject} is on {tensor.device}, and einfuse runs on the CPU")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise OperandError(f"{subject} is not a dense tensor; call .to_dense() on it")
        _our_type(tensor.dtype, subject)
        if tensor.numel() and not tensor.data_ptr():
            raise OperandError(f"{subject} is a {type(tensor).__name__} with no memory of its own")
        return tensor if type(tensor) in _PLAIN_TYPES else tensor.as_subclass(torch.Tensor)

    def layout(self, array: torch.Tensor) -> Layout:
        dtype = _our_type(array.dtype, "the tensor")
        return Layout(dtype, tuple(array.shape), tuple([n * dtype.size for n in array.stride()]))

    def promote(self, arrays: Sequence[tuple[DType, int]], numbers: Sequence[Number]) -> DType:
        if len({dtype for dtype, _ in arrays}) == 1 and not numbers:
            return arrays[0][0]
        # Tensors with axes outrank those without, which outrank numbers.
        samples: list[Any] = []
        try:
            for shape in ((1,), ()):
                found = [
                    getattr(torch, dtype.name)
                    for dtype, rank in arrays
                    if min(rank, 1) == len(shape)
                ]
                if found:
                    samples.append(
                        torch.empty(shape, dtype=reduce(torch.promote_types, found), device="meta")
                    )
            common = samples[0]
            for other in (*samples[1:], *numbers):
                common = common.to(torch.result_type(common, other))
        except RuntimeError as error:
            raise DTypeError(
                f"torch has no common type for these operands; pass dtype= ({error})"
            ) from None
        return _our_type(common.dtype, "the result")

    def preparer(self, result: Layout | None) -> Callable[[Any, Any], Any]:
        if result is None:
            return _prepare_out
        shape, dtype = result.shape, getattr(torch, result.dtype.name)
        strides = tuple(stride // result.dtype.size for stride in result.strides)
        empty, cpu = torch.empty_strided, torch.device("cpu")

        if (size := prod(shape) * result.dtype.size) >= RECYCLED_FROM_BYTES:
            # torch would map a block this large afresh each time, and fault it in page by page.
            raw = ndarray.allocator(Layout(dtypes.UNSIGNED[1], (size,), (1,)))

            def prepare_large(operands: Sequence[Any], _: None) -> torch.Tensor | None:
                if not _are_plain(operands):
                    return None
                storage = torch.from_numpy(raw()).untyped_storage()
                return empty((0,), (1,), dtype=dtype, device=cpu).set_(storage, 0, shape, strides)

            return prepare_large

        def prepare(operands: Sequence[Any], _: None) -> torch.Tensor | None:
            return empty(shape, strides, dtype=dtype, device=cpu) if _are_plain(operands) else None

        return prepare

    def finisher(self, result: Layout) -> None:
        return None


def _prepare_out(operands: Sequence[Any], out: Any) -> Any:
    if not _are_plain((*operands, out)):
        return None
    if isinstance(out, torch.Tensor):
        if out.is_inference() and not torch.is_inference_mode_enabled():
            return None
        torch.autograd.graph.increment_version(out)
    return out


FRAMEWORK = Torch()

_lend = words(dlpack.table_function(torch.Tensor, dlpack.LEND_SLOT))
launcher.exporters.update(dict.fromkeys(_PLAIN_TYPES, _lend))
