"""The private names of torch that we use."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter

import torch

from einfuse.runtime.internals import Library

LIBRARY = Library("torch")
_find = LIBRARY.find


def _perhaps() -> bool:
    """Any call may go through torch's dispatcher, which is slower and right in every mode."""
    return True


_TRANSFORMS = "torch._C:_are_functorch_transforms_active"
_MODES = "torch._C:_len_torch_dispatch_stack"
are_transforms_active: Callable[[], bool] = _find(_TRANSFORMS, _perhaps)
count_dispatch_modes: Callable[[], int] = _find(_MODES, _perhaps)


def require_certainty() -> None:
    """For a call that cannot go through the dispatcher, so that "perhaps" is no answer."""
    for path in (_TRANSFORMS, _MODES):
        if not LIBRARY.found[path]:
            LIBRARY.refusal(path)()


# torch is removing TorchScript. With neither name left, nothing can be tracing.
is_tracing: Callable[[], bool] = _find(
    "torch._C:_is_tracing", getattr(torch.jit, "is_tracing", bool)
)
is_autocasting: Callable[[], bool] = _find(
    "torch._C:_is_any_autocast_enabled",
    lambda: torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"),
)

_forward_ad = torch.autograd.forward_ad
_find("torch.autograd.forward_ad:_current_level")


def is_in_forward_mode() -> bool:
    return getattr(_forward_ad, "_current_level", 0) >= 0


forward_mode_enabled = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled")

is_lazy_zero: Callable[[torch.Tensor], bool] = _find(
    "torch:Tensor._is_zerotensor", lambda tensor: not tensor.data_ptr()
)
_version = _find("torch:Tensor._version")
version_of: Callable[[torch.Tensor], int] = _version if callable(_version) else _version.__get__

EXTENSION_FILE: str = _find("torch._C:__file__", "")
"""A shared library through which torch's OpenMP runtime can be found."""
LIBRARY.require("torch:Tensor.__dlpack_c_exchange_api__")


def _current_stream_handle(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


current_stream_handle: Callable[[int], int] = (
    _find("torch._C:_cuda_getCurrentRawStream", _current_stream_handle)
    if torch.version.cuda
    else _current_stream_handle
)

make_wrapper = _find("torch:Tensor._make_wrapper_subclass")
transform_level: Callable[[], int | None] = _find("torch._C:_functorch.maybe_current_level", object)
"""Without it no two levels seem alike, so nothing is put off."""
has_tangents: Callable[[], bool] = _find("torch._C:_is_fwd_grad_enabled", _perhaps)
"""torch turns this off within the `forward` of an `autograd.Function`."""
base_of: Callable[[torch.Tensor], torch.Tensor | None] = attrgetter("_base")
_find("torch:Tensor._base")


def as_no_view(view: torch.Tensor) -> torch.Tensor:
    """The same memory and gradient, as a tensor that autograd takes to have no base."""
    return torch.ops.aten._unsafe_view.default(view, view.shape)  # type: ignore[no-any-return]
