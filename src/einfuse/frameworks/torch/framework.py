"""PyTorch tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from einfuse.errors import ArgumentError, GradientError, ReadOnlyError
from einfuse.execute import constants
from einfuse.execute.copies import copied
from einfuse.execute.frameworks import FOREIGN_RANK, as_readable
from einfuse.execute.site import COPY, Site, check_out_shape
from einfuse.frameworks.torch import graph as torch_graph
from einfuse.frameworks.torch.graph import is_opaque, is_watched, needs_gradient
from einfuse.frameworks.torch.internals import is_autocasting, require_certainty
from einfuse.frameworks.torch.kernels import PLAIN_TYPES, TorchKernels, has_its_memory
from einfuse.memory.borrow import borrow
from einfuse.memory.view import RawView
from einfuse.tensor.tensor import Tensor

_default_type = torch.get_default_dtype


class Torch(TorchKernels):
    rank = FOREIGN_RANK
    is_native = True

    def intercept(self, site: Site, operands: Sequence[Any], out: Any) -> Any:
        tensors = [x for x in (*operands, out) if isinstance(x, torch.Tensor)]
        differentiates = any(map(needs_gradient, tensors))
        if not (differentiates or is_watched() or is_autocasting() or any(map(is_opaque, tensors))):
            return None
        if out is not None and differentiates and not site.differentiates_writes:
            raise GradientError(
                "out= cannot be used while a gradient is needed, as in torch's own functions"
            )
        values = [_as_tensor(operand, f"operand {n}") for n, operand in enumerate(operands)]
        place = "cuda" if any([tensor.is_cuda for tensor in tensors]) else "cpu"
        if site.autocasts and out is None and torch.is_autocast_enabled(place):
            values = [
                x if constants.is_constant(x) else _autocast(v, place)
                for x, v in zip(operands, values, strict=True)
            ]
            operands, values = values, [_as_tensor(value, "") for value in values]
        program = site.recorded_program(self.promotion, operands, values, out)
        if out is not None and differentiates:
            # It is about to be overwritten, and the gradient may need it as it is.
            values = [value.clone() if value is out else value for value in values]
        results = torch_graph.run(program, values)
        if out is None:
            return results if len(results) > 1 else _in_order(results[0], site.order)
        check_out_shape(out.shape, results[0].shape)
        return (
            out.copy_(results[0])
            if isinstance(out, torch.Tensor)
            else COPY((Tensor._over(borrow(self.readable(results[0], "the result"))),), out)
        )

    def is_recording(self) -> bool:
        return torch.is_grad_enabled()

    def joined(self, arrays: Sequence[Any], axis: int, stacks: bool) -> Any:
        # torch would pass over an empty vector, whatever the others' shapes.
        if any(x.ndim != arrays[0].ndim for x in arrays):
            return None
        return (torch.stack if stacks else torch.cat)(list(arrays), axis).contiguous()

    def readable(self, operand: torch.Tensor, subject: str) -> torch.Tensor:
        if is_watched() or is_opaque(operand) or needs_gradient(operand):
            require_certainty()
            raise GradientError(
                f"{subject} is on torch's graph, which a result that is not a torch tensor would lose; "
                "use torch tensors throughout, or detach() it"
            )
        return super().readable(operand, subject)

    def writable(self, out: torch.Tensor) -> torch.Tensor:
        if out.is_conj() or out.is_neg():
            raise ArgumentError(
                "out is a lazily conjugated or negated view, which cannot be written"
            )
        if _is_frozen(out):
            raise ReadOnlyError(
                "out is an inference tensor, so it is read-only outside inference_mode"
            )
        return self.readable(out, "out")

    def note_write(self, out: torch.Tensor) -> None:
        torch.autograd.graph.increment_version(out)

    def guarded(self, prepare: Callable[[Any, Any], Any] | None) -> Callable[[Any, Any], Any]:
        default, allowed = _default_type(), prepare or _prepare_out
        return lambda operands, out: (
            allowed(operands, out) if _are_plain(operands) and _default_type() is default else None
        )


def _is_frozen(tensor: torch.Tensor) -> bool:
    return tensor.is_inference() and not torch.is_inference_mode_enabled()


def _are_plain(operands: Sequence[Any]) -> bool:
    """Whether the tensors among these mean just what their memory holds."""
    if is_watched() or is_autocasting():
        return False
    for x in operands:
        if type(x) in PLAIN_TYPES and (
            needs_gradient(x) or x.is_neg() or x.is_conj() or not has_its_memory(x)
        ):
            return False
    return True


def _prepare_out(operands: Sequence[Any], out: Any) -> Any:
    if not _are_plain((out,)) or (isinstance(out, torch.Tensor) and _is_frozen(out)):
        return None
    if isinstance(out, torch.Tensor):
        torch.autograd.graph.increment_version(out)
    return out


def _as_tensor(operand: Any, subject: str) -> torch.Tensor:
    """Other arrays are copied, because torch could not tell if they changed before the backward pass."""
    if isinstance(operand, torch.Tensor):
        return operand
    array = as_readable(operand, subject)
    if isinstance(array, RawView):
        copy_there: torch.Tensor = Tensor._over(copied(array)).torch()
        return copy_there
    dtype = getattr(torch, borrow(array).dtype.name)
    if array.size and not any(array.strides):
        return torch.full((), array.flat[0].item(), dtype=dtype, device="cpu").expand(array.shape)
    copy = np.array(array, order="C")
    return (
        torch.from_numpy(copy.view(np.int16)).view(dtype)
        if dtype == torch.bfloat16
        else torch.from_numpy(copy)
    )


def _autocast(tensor: torch.Tensor, place: str) -> torch.Tensor:
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(place)) if is_eligible else tensor


def _in_order(result: torch.Tensor, order: str) -> torch.Tensor:
    backwards = list(range(result.ndim))[::-1]
    return result.permute(backwards).contiguous().permute(backwards) if order == "F" else result


FRAMEWORK = Torch()
