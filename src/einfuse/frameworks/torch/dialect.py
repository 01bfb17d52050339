"""Stand-ins for torch's tensors.

They are real subclasses with no memory, because torch's C code takes whatever passes `isinstance` to be one.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from types import GetSetDescriptorType
from typing import Any
from weakref import ref

import numpy as np
import torch

from einfuse.caches import budgeted
from einfuse.errors import TracingError
from einfuse.execute.site import active
from einfuse.frameworks.torch import graph, internals
from einfuse.frameworks.torch.framework import FRAMEWORK
from einfuse.frameworks.torch.kernels import PLAIN_TYPES, TYPES, has_its_memory
from einfuse.memory.devices import CPU
from einfuse.program.graph import Input
from einfuse.program.notation import MAX_RANK
from einfuse.tracing.dialect import Dialect, Scope
from einfuse.tracing.handover import lent
from einfuse.tracing.nesting import leaves, map_leaves
from einfuse.tracing.reach import Reach
from einfuse.tracing.spelling import Attribute, Method, Spelling
from einfuse.tracing.standins import stand_in_class
from einfuse.tracing.values import Form, StandIn, form_of

_KEYWORDS = {"dim": "axis", "dims": "axes", "keepdim": "keepdims", "dim0": "axis1", "dim1": "axis2"}
_BYPASSING = frozenset(
    "checkpoint checkpoint_sequential func vmap cond compile jit ops as_tensor "  # noqa: SIM905
    "functional_call jacobian hessian jvp vjp make_dual".split()
)
"""Names in torch that lead past `__torch_function__`, where a stand-in would lose its gradient."""
_BYPASSING_MODULES = (
    "torch._functorch",
    "torch.utils.checkpoint",
    "torch.autograd.function",
    "torch.jit",
    "torch._dynamo",
    "torch._ops",
)


def _transforms() -> Hashable:
    """What torch is doing to each operation, apart from recording it."""
    return (
        internals.transform_level(),
        internals.count_dispatch_modes(),
        internals.is_in_forward_mode(),
        torch.is_inference_mode_enabled(),
    )


def _is_followed() -> bool:
    """Whether any tensor may have a gradient or a tangent that it does not show."""
    return graph.is_watched() or internals.is_in_forward_mode()


class _TorchScope(Scope):
    is_modal = True

    def __post_init__(self) -> None:
        self._transforms, self._is_followed = _transforms(), _is_followed()
        self._was_inferring = torch.is_inference_mode_enabled()
        if self._is_followed:
            # A small tensor may stand for a large batch.
            self.trace.small_work = 0
        self._has_tangents = internals.has_tangents()
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        self._nodes: list[tuple[ref[Any], set[int]]] = []
        """Of the graph, each with the storages that it has saved."""

    def mode(self) -> Hashable:
        is_recording = torch.is_grad_enabled()
        if not is_recording:
            self.check_not_bypassed()
        if not self._is_as_at_first() or (not is_recording and internals.is_in_forward_mode()):
            return None
        return is_recording, torch.get_default_dtype()

    def _is_on_its_stream(self) -> bool:
        return self._stream is None or torch.cuda.current_stream() == self._stream

    def check_not_bypassed(self) -> None:
        is_in_function = self._has_tangents and not internals.has_tangents()
        if is_in_function and not torch.is_inference_mode_enabled() and self._may_lose_gradient():
            raise _bypassed()

    def _may_lose_gradient(self) -> bool:
        return active.trace is self.trace and any(form.is_tracked for form in self.trace.arguments)

    def admit(self, reach: Reach) -> bool:
        return self._is_admitted

    @cached_property
    def _is_admitted(self) -> bool:
        reach = self.trace.reach
        if not (torch.is_grad_enabled() or self._is_followed):
            return True
        found = reach.objects.values()
        named = reach.names & _BYPASSING if id(torch) in reach.objects else ()
        culprits = [*named, *[getattr(x, "__name__", "a function") for x in found if _bypasses(x)]]
        if culprits or not reach.is_whole:
            culprit = min(culprits, default="too many objects")
            self.trace.note(f"torch's tensors get no stand-ins, since the body can reach {culprit}")
        return reach.is_whole and not culprits

    def shows_values(self) -> bool:
        return not self._is_followed

    def may_wrap(self) -> bool:
        return self._is_admitted and _transforms() == self._transforms

    def flushing(self) -> AbstractContextManager[object]:
        return (
            nullcontext()
            if torch.is_grad_enabled() and self._is_as_at_first()
            else self._restored()
        )

    def _is_as_at_first(self) -> bool:
        return (
            _transforms() == self._transforms
            and not internals.is_autocasting()
            and self._is_on_its_stream()
        )

    @contextmanager
    def _restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._was_inferring))
            for place in ("cpu", "cuda"):
                if torch.is_autocast_enabled(place):
                    stack.enter_context(torch.autocast(place, enabled=False))
            if self._stream is not None and not self._is_on_its_stream():
                stack.callback(torch.cuda.current_stream().wait_stream, self._stream)
                stack.enter_context(torch.cuda.stream(self._stream))
            yield

    def note_launch(self, operands: Sequence[Any], result: torch.Tensor) -> None:
        if not self._is_followed and (node := result.grad_fn) is not None:
            if len(self._nodes) % 256 == 255:
                self._nodes = [entry for entry in self._nodes if entry[0]() is not None]
            self._nodes.append(
                (
                    ref(node),
                    {x.untyped_storage().data_ptr() for x in operands if type(x) in PLAIN_TYPES},
                )
            )

    def spare(self, array: torch.Tensor) -> None:
        if self._nodes and DIALECT.form(array):
            storage = array.untyped_storage().data_ptr()
            for weak, saved in self._nodes:
                if storage in saved and (node := weak()) is not None:
                    graph.spare(node)


def _bypasses(item: object) -> bool:
    if isinstance(item, type) and issubclass(item, torch.autograd.Function):
        return True
    return callable(item) and str(getattr(item, "__module__", "")).startswith(_BYPASSING_MODULES)


def _bypassed() -> TracingError:
    return TracingError(
        "a stand-in was given to a part of torch that would lose its gradient, such as an "
        "autograd.Function or a transform; make that call outside the fused function"
    )


class Torch(Dialect):
    prefix, framework, module, scope = "torch", FRAMEWORK, torch, _TorchScope
    allows_overlap, zeroes_overwritten, keywords = False, True, _KEYWORDS
    atoms = torch.dtype, torch.device, torch.layout, torch.Size, torch.autograd.graph.Node
    described = frozenset(
        "shape ndim size dim ndimension numel nelement dtype itemsize element_size nbytes device layout __len__ "  # noqa: SIM905
        "is_cuda is_cpu is_meta is_sparse is_nested is_quantized is_floating_point is_complex requires_grad".split()
    )

    def form(self, array: torch.Tensor) -> Form | None:
        if type(array) not in PLAIN_TYPES or array.layout != torch.strided or array.is_nested:
            return None
        if array.is_conj() or array.is_neg():
            return None
        is_tracked = array.requires_grad or _is_followed()
        if is_tracked and not (array.is_floating_point() or array.is_complex()):
            # An assignment can give integers a place in the graph.
            if array.requires_grad:
                return None
            is_tracked = False
        return _form(
            type(array), array.dtype, array.shape, array.stride(), array.device, is_tracked
        )

    def array(self, values: np.ndarray[Any, Any], form: Form) -> torch.Tensor:
        """Its values are ones."""
        size = values.size if any(values.strides) else 1
        memory = torch.ones(size, dtype=getattr(torch, values.dtype.name), device=form.device)
        if form.is_tracked and not _is_followed() and not torch.is_inference_mode_enabled():
            with torch.enable_grad():
                # Not a leaf, which could not be written.
                memory = memory.requires_grad_().clone()
                return memory.as_strided(
                    values.shape, [step // values.itemsize for step in values.strides]
                )
        return memory.as_strided(values.shape, [step // values.itemsize for step in values.strides])

    def address(self, array: torch.Tensor) -> int | None:
        return None if _is_followed() or not has_its_memory(array) else array.data_ptr()

    def owner(self, array: torch.Tensor) -> object:
        if _is_followed():
            return array if (base := internals.base_of(array)) is None else base
        return array.untyped_storage()

    def copy(self, array: torch.Tensor) -> torch.Tensor:
        return array.clone()

    def permuted(self, array: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
        return internals.as_no_view(array.permute(*axes))

    def adopt(self, result: torch.Tensor, form: Form) -> torch.Tensor:
        return result.detach() if not form.is_tracked and result.requires_grad else result

    def kind_of_ours(self, rank: int, dtype: Any) -> type:
        return torch.Tensor

    def recording(self, is_on: bool) -> AbstractContextManager[object]:
        return torch.set_grad_enabled(is_on)

    def base_class(self, kind: type) -> type:
        return kind

    def names(self, kind: type) -> Iterable[str]:
        """The rest come to `__torch_function__`."""
        in_place = [f"{name}_" for name, operation in self.methods.items() if operation.takes_out]
        asked = [
            "__bool__",
            "__int__",
            "__float__",
            "__index__",
            "__repr__",
            "__format__",
            "__deepcopy__",
            "__reduce_ex__",
        ]
        lending = ["__array__", "__dlpack__", "data_ptr"]
        return [
            name
            for name in (*self.described, *self.methods, *in_place, *asked, *lending)
            if hasattr(kind, name)
        ]

    def method_spelling(
        self, name: str, function: Callable[..., Any], *, lends: bool = False
    ) -> Spelling:
        # Only these store their result. Others, such as `unsqueeze_`, change the tensor itself.
        plain = self.methods.get(name[:-1]) if name.endswith("_") else None
        writes = plain is not None and plain.takes_out
        operation = self.methods.get(name[:-1] if writes else name)
        return Spelling(f".{name}", function, operation, writes, lends=lends, keywords=_KEYWORDS)

    def spelling(self, function: Any, name: str = "") -> Spelling:
        return self.functions.get(function) or _other_spelling(function)

    def members(self, kind: type) -> dict[str, Any]:
        swap = self.method_spelling("transpose", Method("transpose"))

        def transpose(self: Any, *axes: Any, **named: Any) -> Any:
            """As torch has it, and otherwise as NumPy does."""
            if len(axes) + len(named) == 2:
                return self._recorder.call(swap, (self, *axes), named)
            self._recorder.has_recorded = True
            return self.permute(*axes or range(self.ndim)[::-1])

        def copy_(self: Any, source: Any, *options: Any, **named: Any) -> Any:
            # Assignment takes a tensor with no axes as a number, by rules of its own.
            is_number = (
                isinstance(source, torch.Tensor) and not source.ndim and source.dtype != self.dtype
            )
            if options or named or is_number or getattr(source, "ndim", 0) > self.ndim:
                return self._recorder.call(
                    _other_spelling(torch.Tensor.copy_), (self, source, *options), named
                )
            self[...] = source
            return self

        return {
            "__torch_function__": classmethod(_torch_function),
            "__torch_dispatch__": classmethod(_torch_dispatch),
            "transpose": transpose,
            "copy_": copy_,
        }

    def allocator(self, form: Form) -> Callable[[], Any]:
        dtype, kind = getattr(torch, form.input.dtype.name), stand_in_class(self, form.kind)
        return partial(
            internals.make_wrapper, kind, form.shape, dtype=dtype, device=torch.device(form.device)
        )


DIALECT = Torch()


@budgeted(8192)
def _form(
    kind: type,
    dtype: torch.dtype,
    shape: torch.Size,
    strides: tuple[int, ...],
    device: torch.device,
    is_tracked: bool,
) -> Form | None:
    is_usable = device.type == "cpu" or (device.type == "cuda" and not torch.version.hip)
    if (element := TYPES.get(dtype)) is None or not is_usable or len(shape) > MAX_RANK:
        return None
    steps, place = (
        tuple([step * element.size for step in strides]),
        CPU if device.type == "cpu" else str(device),
    )
    return form_of(
        DIALECT, kind, Input(element, len(shape)), tuple(shape), steps, place, is_tracked
    )


@budgeted(1024)
def _other_spelling(function: Any) -> Spelling:
    name = getattr(function, "__name__", str(function))
    if name == "__get__" and isinstance(function.__self__, GetSetDescriptorType):
        return DIALECT.method_spelling(name := function.__self__.__name__, Attribute(name))
    if function == getattr(torch.Tensor, name, name):
        return DIALECT.method_spelling(name, function)
    return Spelling(f"torch.{name}", function)


def call(trace: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    spelling = DIALECT.spelling(function)
    if spelling.name.rpartition(".")[2] in DIALECT.described:
        return trace.describe(spelling.function, args, kwargs)
    return trace.call(spelling, args, kwargs)


def _torch_function(
    _: type,
    function: Any,
    types: Any,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    first = args[0] if args and isinstance(args[0], StandIn) else None
    if first is None:
        first = next(x for x in _all_leaves((args, kwargs)) if isinstance(x, StandIn))
    return call(first._recorder, function, args, kwargs or {})


def _all_leaves(tree: Any) -> Iterator[Any]:
    yield from leaves(tree)
    raise TracingError(
        "a StandIn reached torch inside a container that einfuse cannot open; use a list or a tuple"
    )


def _torch_dispatch(
    _: type,
    function: Any,
    types: Any,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    """Below autograd, which some of torch's C code goes to without asking."""

    def real(leaf: Any) -> Any:
        if not isinstance(leaf, StandIn):
            return leaf
        tensor = lent(leaf)
        if (
            tensor.requires_grad
            and torch.is_grad_enabled()
            and function is not torch.ops.aten.detach.default
        ):
            raise _bypassed()
        return tensor

    args, kwargs = map_leaves(real, (args, kwargs or {}))
    return function(*args, **kwargs)


class FollowingParameters(torch.overrides.TorchFunctionMode):
    """While a function is frozen, records what it does to tensors that need gradients, which stay live."""

    def __torch_function__(
        self,
        function: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if (trace := active.trace) and not trace.is_busy:
            if any(type(x) in PLAIN_TYPES and x.requires_grad for x in leaves((args, kwargs))):
                return call(trace, function, args, kwargs or {})
        return function(*args, **kwargs or {})
