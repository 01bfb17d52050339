"""Borrowing from torch, which can move a tensor's memory while we hold it."""

from __future__ import annotations

from functools import lru_cache

import torch

from einfuse import dtypes
from einfuse.errors import CopyError, ExchangeError
from einfuse.frameworks.torch import internals
from einfuse.lazy import on_own_thread
from einfuse.memory import dlpack, layouts
from einfuse.memory.devices import CPU
from einfuse.memory.storage import Storage
from einfuse.memory.streams import Stream
from einfuse.memory.view import RawView
from einfuse.planning.signature import Layout
from einfuse.runtime.support import capsule_pointer

_new_view = tuple.__new__


class TorchStream(Stream):
    keeper: torch.cuda.Stream
    is_librarys = True

    def current(self) -> Stream:
        return current_stream(self.index)

    def allocate(self, size: int) -> tuple[int, object]:
        block = torch.empty_strided((size,), (1,), dtype=torch.uint8, device=self.keeper.device)
        return block.data_ptr(), block


def current_stream(index: int) -> Stream:
    return _stream(index, internals.current_stream_handle(index))


@lru_cache(maxsize=256)
def _stream(index: int, handle: int) -> Stream:
    """The public way to ask takes microseconds."""
    return TorchStream.of(index, handle, torch.cuda.current_stream(index))


class TorchStorage(Storage):
    """Its owner is a detached alias of the tensor, which follows the memory and nothing else."""

    owner: torch.Tensor
    reach: int
    """Bytes from the tensor's first element to the end of its last."""

    def base(self) -> int:
        alias = self.owner
        if self.reach and not is_within_storage(alias, self.reach):
            raise ExchangeError("torch has freed or shrunk the memory that this tensor borrowed")
        return alias.data_ptr()

    @property
    def witness(self) -> torch.Tensor | None:
        return None if self.owner.is_inference() else self.owner

    @property
    def sees_writes(self) -> bool:
        # One that cannot be resized is shared with someone else, such as NumPy.
        return super().sees_writes and bool(self.owner.untyped_storage().resizable())

    def outlives_work(self) -> bool:
        assert isinstance(self.stream, TorchStream)
        self.owner.record_stream(self.stream.keeper)
        return True

    def pin(self) -> None:
        super().pin()
        # Lending to NumPy is how torch marks a storage as one that cannot be resized.
        if self.device == CPU and (storage := self.owner.untyped_storage()).resizable():
            torch.empty(0, dtype=torch.uint8, device=CPU).set_(storage).numpy()


def reach_of(tensor: torch.Tensor) -> int:
    return _describe(tensor.dtype, tensor.shape, tensor.stride())[-1]


def is_within_storage(tensor: torch.Tensor, reach: int) -> bool:
    start: int = tensor.storage_offset() * tensor.element_size()  # type: ignore[assignment]
    return start + reach <= tensor.untyped_storage().nbytes()


def borrow(tensor: torch.Tensor, copy: bool | None) -> RawView:
    if tensor.is_conj() or tensor.is_neg():
        if copy is False:
            raise CopyError(
                "the tensor is lazily conjugated or negated, so its memory does not hold its values, "
                "and copy=False forbids a copy"
            )
        view = borrow(tensor.detach().resolve_conj().resolve_neg(), None)
        view.storage.claim()
        return view
    try:
        alias = tensor.detach()
        address, described = alias.data_ptr(), (alias.dtype, alias.shape, alias.stride())
    except RuntimeError as error:
        raise ExchangeError(
            f"the tensor is not dense memory that can be borrowed: {error}"
        ) from None
    dtype, shape, strides, reach = _describe(*described)
    if reach and not address:
        raise ExchangeError(f"the tensor, on {alias.device}, has no memory to borrow")
    storage = TorchStorage(address, reach, alias) if alias.is_cpu else _on_device(alias, reach)
    storage.reach = reach
    return _new_view(RawView, (storage, 0, dtype, shape, strides, False))


@lru_cache(maxsize=256)
def _describe(
    kind: torch.dtype, shape: torch.Size, steps: tuple[int, ...]
) -> tuple[dtypes.DType, tuple[int, ...], tuple[int, ...], int]:
    dtype = dtypes.storable(str(kind).removeprefix("torch."))
    layout = Layout(dtype, tuple(shape), tuple(dtype.size * step for step in steps))
    return *layout, layouts.span(layout)[1]


def watched(tensor: torch.Tensor, storage: Storage) -> torch.Tensor:
    """A tensor over a storage, with the version counter that tells each side of the other's writes."""
    if tensor.is_inference() or (isinstance(storage, TorchStorage) and storage.witness is None):
        return tensor
    if storage.witness is None:
        storage.witness = tensor.new_empty(0)
    # An alias shares the counter, and keeps it when its data is replaced.
    alias: torch.Tensor = storage.witness.detach()
    alias.data = tensor
    return alias


def _on_device(alias: torch.Tensor, reach: int) -> TorchStorage:
    if not alias.is_cuda or torch.version.hip:
        raise ExchangeError(
            f"the tensor is on {alias.device}, which is neither a CPU nor a CUDA device"
        )
    stream = current_stream(alias.device.index)
    return TorchStorage(alias.data_ptr(), reach, alias, str(alias.device), stream)


def _legacy_deleter() -> int:
    capsule = torch.empty(1, device=CPU).__dlpack__()
    return dlpack.legacy_deleter(capsule_pointer(capsule, dlpack.LEGACY_NAME))


# This thread may be within a trace or a transform, whose tensors have no memory.
LEGACY_DELETER = on_own_thread(_legacy_deleter)
