"""Runs a Program as a node of torch's graph, in every mode that torch has.

One custom operator takes the Program as text, which is what tracers and compilers see. It is wrapped
in an `autograd.Function`, because an operator's own autograd gives zeros in forward mode.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from einfuse.frameworks.torch.internals import (
    are_transforms_active,
    count_dispatch_modes,
    forward_mode_enabled,
    is_in_forward_mode,
    is_tracing,
)
from einfuse.frameworks.torch.kernels import PLAIN_TYPES, run_kernel
from einfuse.program.batching import batched_program
from einfuse.program.derivative import backward_program, reached_inputs, tangent_program
from einfuse.program.graph import Program
from einfuse.program.serial import from_text, to_text
from einfuse.program.shapes import infer_shapes


def is_watched() -> bool:
    """Whether torch is following operations in some way that reading memory would get around."""
    return are_transforms_active() or count_dispatch_modes() > 0 or is_tracing()


def needs_gradient(tensor: Tensor) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return is_in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None


def is_opaque(tensor: Tensor) -> bool:
    """Whether it is of a subclass that stands for something other than its memory."""
    kind = type(tensor)
    return kind not in PLAIN_TYPES and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def run(program: Program, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    if is_watched() or is_in_forward_mode() or any(map(is_opaque, tensors)):
        return _Anywhere.apply(program, *tensors)  # type: ignore[no-any-return]
    if any(map(needs_gradient, tensors)):
        return _Eagerly.apply(program, *_with_fewest_edges(program, tensors))  # type: ignore[no-any-return]
    return run_kernel(program, tensors)


def _with_fewest_edges(program: Program, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """A backward pass frees all of the graph that it can get to, even where it has no gradient to give."""
    wanted = tuple([tensor.requires_grad for tensor in tensors])
    reached = reached_inputs(program, wanted, program.differentiable)
    if reached == wanted or not any(reached):
        return tensors
    return [x if has else x.detach() for x, has in zip(tensors, reached, strict=True)]


@torch.library.custom_op("einfuse::run", mutates_args=(), device_types=("cpu", "cuda"))
def operator(program: str, operands: Sequence[Tensor]) -> list[Tensor]:
    return list(run_kernel(from_text(program), operands))


@operator.register_fake
def _(program: str, operands: Sequence[Tensor]) -> list[Tensor]:
    parsed = from_text(program)
    shapes = infer_shapes(parsed, [tuple(operand.shape) for operand in operands])
    leader = max(operands, key=lambda operand: operand.is_cuda)
    return [
        leader.new_empty(shapes[n], dtype=getattr(torch, parsed.nodes[n].dtype.name))
        for n in parsed.results
    ]


def _remember(
    ctx: Any, program: Program, tensors: Sequence[Tensor], results: Sequence[Tensor]
) -> None:
    ctx.program = program
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)
    ctx.mark_non_differentiable(
        *[r for r, has in zip(results, program.differentiable, strict=True) if not has]
    )


def _pull_back(
    ctx: Any, wanted: Sequence[bool], gradients: Sequence[Tensor | None]
) -> list[Tensor | None]:
    given = tuple(
        [
            g is not None and has
            for g, has in zip(gradients, ctx.program.differentiable, strict=True)
        ]
    )
    # A zero in place of None would let weight decay and momentum move an unused parameter.
    if not any(wanted := reached_inputs(ctx.program, tuple(wanted), given)):
        return [None] * len(wanted)
    seeds = [g for g, has in zip(gradients, given, strict=True) if has and g is not None]
    saved = getattr(ctx, "spared", None) or ctx.saved_tensors
    shares = iter(run(backward_program(ctx.program, wanted, given), [*saved, *seeds]))
    return [next(shares) if has else None for has in wanted]


def spare(node: Any) -> None:
    """Give a node of ours copies of what it saved, which may then be written."""
    if not hasattr(node, "spared"):
        # It raises if a backward pass has already freed them.
        with suppress(RuntimeError), torch.enable_grad():
            node.spared = [
                x.clone() if any(x.stride()) or not x.ndim else x for x in node.saved_tensors
            ]


def _operator_context(ctx: Any, inputs: Any, output: Any) -> None:
    _remember(ctx, from_text(inputs[0]), inputs[1], output)
    ctx.wanted = [tensor.requires_grad for tensor in inputs[1]]


operator.register_autograd(
    lambda ctx, seeds: (None, _pull_back(ctx, ctx.wanted, seeds)), setup_context=_operator_context
)


class _Eagerly(torch.autograd.Function):
    """For reverse mode alone. It costs less to call, and keeps only what the gradient needs."""

    @staticmethod
    def forward(ctx: Any, program: Program, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = run_kernel(program, tensors)
        needed = backward_program(program, ctx.needs_input_grad[1:], program.differentiable).needed
        kept = [
            t if n in needed else t.new_empty_strided(t.shape, (0,) * t.ndim)
            for n, t in enumerate(tensors)
        ]
        _remember(ctx, program, kept, results)
        if needed.isdisjoint(range(len(tensors))):
            # As with torch's own sums, a backward pass then frees nothing, and can be made again.
            ctx.spared = kept
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_pull_back(ctx, ctx.needs_input_grad[1:], gradients)


class _Anywhere(torch.autograd.Function):
    @staticmethod
    def forward(program: Program, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(operator(to_text(program), list(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _remember(ctx, inputs[0], inputs[1:], output)
        ctx.save_for_forward(*inputs[1:])

    backward = staticmethod(_Eagerly.backward)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = ctx.program.inputs
        given = tuple(
            t is not None and node.dtype.is_inexact
            for t, node in zip(tangents, inputs, strict=True)
        )
        # torch turns forward mode off in here, which would lose the tangents of any outer level.
        with forward_mode_enabled(True):
            primals = [forward_ad.unpack_dual(tensor).primal for tensor in ctx.saved_tensors]
            seeds = [tangent for tangent, has in zip(tangents, given, strict=True) if has]
            program = tangent_program(ctx.program, given)
            found = iter(run(program, primals + seeds) if program.results else ())
        return tuple(next(found) if has else None for has in ctx.program.differentiable)

    @staticmethod
    def vmap(
        info: Any, axes: Any, program: Program, *tensors: Tensor
    ) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        mapped = tuple(axis is not None for axis in axes[1:])
        moved = [
            t if axis is None else t.movedim(axis, 0)
            for t, axis in zip(tensors, axes[1:], strict=True)
        ]
        return run(batched_program(program, mapped), moved), (0,) * len(program.results)
