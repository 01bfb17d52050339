"""`Tensor`: a view of memory, ours or anyone's, on a CPU or a GPU."""

from __future__ import annotations

import builtins
import sys
import weakref
from collections.abc import Iterator
from importlib import import_module
from math import prod
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from einfuse import dtypes
from einfuse.errors import CopyError, ElementError, OperandError, ShapeError
from einfuse.execute import copies
from einfuse.memory import cuda_interface, devices, host
from einfuse.memory.borrow import borrow, borrowers
from einfuse.memory.view import RawView
from einfuse.program import indexing


class Tensor:
    """A view of memory that keeps the memory alive. Make one with `asarray` or `from_pointer`."""

    __slots__ = ("__weakref__", "_view")

    def __init__(self, view: RawView) -> None:
        self._view = view

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def ndim(self) -> int:
        return len(self._view.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return prod(self._view.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return self._view.element_strides

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._view.dtype.numpy

    @property
    def device(self) -> str:
        """`"cpu"` or `"cuda:N"`."""
        return self._view.storage.device

    @property
    def readonly(self) -> bool:
        return self._view.readonly

    def data_ptr(self) -> int:
        """The address of the first element. It is valid for as long as this tensor lives."""
        return self._view.address

    def __len__(self) -> int:
        if not self.shape:
            raise OperandError("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        details = f"dtype={self._view.dtype}" + ", readonly=True" * self.readonly
        if self.device != devices.CPU:
            return f"Tensor(shape={self.shape}, {details}, device={self.device!r})"
        values = np.array2string(host.as_ndarray(self._view), separator=", ", prefix="Tensor(")
        summarised = not 0 < self.size <= np.get_printoptions()["threshold"]
        return f"Tensor({values}, {f'shape={self.shape}, ' * summarised}{details})"

    # Views

    def __getitem__(self, key: Any) -> Tensor:
        return Tensor(self._view.picked(indexing.read_index(key, self.shape)))

    def reshape(self, *shape: Any, copy: bool = False) -> Tensor:
        """A view in another shape, or an error if there is none. `copy=True` always works."""
        wanted = indexing.read_reshape(shape[0] if len(shape) == 1 else shape, self.shape)
        view = (copies.copied(self._view) if copy else self._view).reshaped(wanted)
        if view is None:
            raise CopyError(
                f"shape {self.shape} with strides {self.strides} cannot be viewed as {wanted}; "
                "pass copy=True"
            )
        return Tensor(view)

    def transpose(self, *axes: Any) -> Tensor:
        """A view with the axes in this order; by default, reversed."""
        given = axes[0] if len(axes) == 1 else axes or None
        return Tensor(self._view.permuted(indexing.read_permutation(given, self.ndim)))

    @property
    def mT(self) -> Tensor:
        """A view with the last two axes swapped."""
        if self.ndim < 2:
            raise ShapeError(f"mT needs two axes, and the shape is {self.shape}")
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def relayout(self, source: str, target: str) -> Tensor:
        """A view with named axes reordered, as in `relayout("NHWC", "NCHW")`."""
        if (
            len(set(source)) != self.ndim
            or len(source) != self.ndim
            or sorted(source) != sorted(target)
        ):
            raise ShapeError(
                f"{source!r} and {target!r} must each name the {self.ndim} axes once, with the same letters"
            )
        return self.transpose([source.index(name) for name in target])

    # Copies and writes

    def to(self, device: Any) -> Tensor:
        """This tensor if it is on that device already, or else a copy there."""
        device = devices.parse_device(device)
        return self if device == self.device else Tensor(copies.moved(self._view, device))

    def astype(self, dtype: Any, *, copy: bool = True) -> Tensor:
        """A copy with another element type. With `copy=False`, this tensor if it has that type."""
        into = dtypes.parse(dtype, dtypes.STORABLE)
        return (
            self
            if into == self._view.dtype and not copy
            else Tensor(copies.copied(self._view, into))
        )

    def copy_(self, source: Any) -> Tensor:
        """Write `source` into this tensor's memory, broadcast and cast as needed."""
        copies.assign(self._view, borrow(source, dtype=self._view.dtype))
        return self

    def fill_(self, value: Any) -> Tensor:
        """Write one number into every element."""
        source = borrow(value, dtype=self._view.dtype)
        if prod(source.shape) != 1:
            raise ShapeError(f"fill_ takes one number, not data of shape {source.shape}; use copy_")
        copies.assign(self._view, source)
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key].copy_(value)

    # Values

    def item(self) -> Any:
        if self.size != 1:
            raise ShapeError(
                f"only a tensor of one element is a number, and the shape is {self.shape}"
            )
        return host.as_ndarray(self._view).item()

    def tolist(self) -> Any:
        return host.as_ndarray(self._view).tolist()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    # Lending

    def numpy(self) -> NDArray[Any]:
        """A NumPy array over the same memory."""
        self._view.storage.pin()
        return host.as_ndarray(self._view)

    def torch(self) -> Any:
        """A torch tensor over the same memory; a copy if that is read-only or has a negative stride."""
        safe = self if copies.suits_torch(self._view) else Tensor(copies.copied(self._view))
        return import_module("torch").from_dlpack(safe)

    def memoryview(self) -> builtins.memoryview:
        if self._view.dtype.is_foreign_to_numpy:
            raise ElementError(f"a memoryview cannot describe {self._view.dtype}; use numpy()")
        return self.numpy().data

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype, copy=copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return cuda_interface.describe(self._view)

    def __dlpack_device__(self) -> tuple[int, int]:
        return devices.to_dlpack_device(self.device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        # torch ends the process on a negative stride, and the protocol does not say who is asking.
        for_torch = sys._getframe(1).f_globals.get("__name__") == "torch.utils.dlpack"
        return copies.export(self._view, stream, max_version, dl_device, copy, for_torch=for_torch)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # As integers, which NumPy can pass out of band whatever the elements really are.
        array, dtype = self.numpy(), self._view.dtype
        plain = (
            array.view(dtypes.UNSIGNED[dtype.size].numpy) if dtype.is_foreign_to_numpy else array
        )
        return unpickle, (plain, dtype.name)

    def weak(self) -> WeakTensor:
        """A reference that keeps nothing alive."""
        return WeakTensor(self)


def unpickle(array: NDArray[Any], dtype: str) -> Tensor:
    """Stored pickles name this function, so its name and its arguments must stay as they are."""
    return Tensor(host.borrow_array(array, None)._replace(dtype=dtypes.STORABLE[dtype]))


class WeakTensor:
    """Gives a tensor back for as long as any of our views or exports of its storage lives."""

    __slots__ = ("_rest", "_storage")

    def __init__(self, tensor: Tensor) -> None:
        self._storage, self._rest = weakref.ref(tensor._view.storage), tensor._view[1:]

    def lock(self) -> Tensor | None:
        storage = self._storage()
        return None if storage is None else Tensor(RawView(storage, *self._rest))

    @property
    def expired(self) -> bool:
        return self._storage() is None

    def __repr__(self) -> str:
        return f"WeakTensor(shape={self._rest[2]}, expired={self.expired})"


borrowers[Tensor] = lambda tensor, _: tensor._view
