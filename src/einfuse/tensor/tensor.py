"""`Tensor`: a view of memory, ours or anyone's, on a CPU or a GPU."""

from __future__ import annotations

import builtins
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import wraps
from inspect import BufferFlags
from math import prod
from types import FrameType
from typing import Any, SupportsIndex, cast

import numpy as np
from numpy.typing import NDArray

from einfuse import dtypes
from einfuse.errors import (
    CopyError,
    ElementError,
    ExchangeError,
    GradientError,
    OperandError,
    ShapeError,
)
from einfuse.execute import copies
from einfuse.execute.export import export, unfit_for_torch
from einfuse.execute.site import Site, active
from einfuse.lazy import load
from einfuse.memory import cuda_interface, devices, host
from einfuse.memory.borrow import borrow
from einfuse.memory.view import RawView
from einfuse.ops import views
from einfuse.ops.table import site as site_for
from einfuse.program import indexing
from einfuse.program.graph import Input
from einfuse.program.terms import Term
from einfuse.tensor import autograd
from einfuse.tensor.autograd import Leaf, Origin, Tracked
from einfuse.tensor.operators import Operators
from einfuse.tracing.spelling import Spelling
from einfuse.tracing.values import StandIn

_new = object.__new__
_ASSIGNMENT = Spelling("an assignment to a captured tensor", operator.setitem, writes=True)


def _followed[Function: Callable[..., Any]](method: Function) -> Function:
    """While a function is being frozen, its views of a captured variable are recorded, since that may change."""

    @wraps(method)
    def call(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (
            (trace := active.trace)
            and self._origin
            and (stand_in := trace.follow(self)) is not None
        ):
            return getattr(stand_in, method.__name__)(*args, **kwargs)
        return method(self, *args, **kwargs)

    return cast("Function", call)


class Tensor(Operators):
    """A view of memory that keeps the memory alive. Make one with `asarray` or `from_pointer`."""

    _view: RawView
    _origin: Origin | None = None
    _array: Any = None
    """Its memory as a call takes it, kept if that cannot move."""
    _recorded = 0
    """How many recorded writes its storage had had when `_origin` was set."""

    def __init__(self, *_: Any, **__: Any) -> None:
        raise OperandError("make a Tensor with asarray, from_pointer, zeros or variable")

    @staticmethod
    def _over(view: RawView) -> Tensor:
        tensor = _new(Tensor)
        tensor._view = view
        return tensor

    @staticmethod
    def _of(tracked: Tracked) -> Tensor:
        tensor = Tensor._over(tracked.view)
        tensor._origin, tensor._recorded = tracked.origin, tracked.view.storage.recorded
        return tensor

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
        self._view.storage.pin()
        return self._view.address

    def __len__(self) -> int:
        if not self.shape:
            raise OperandError("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return value in self._values()

    def __repr__(self) -> str:
        details = (
            f"dtype={self._view.dtype}"
            + ", readonly=True" * self.readonly
            + ", requires_grad=True" * self.requires_grad
        )
        if self.device != devices.CPU:
            return f"Tensor(shape={self.shape}, {details}, device={self.device!r})"
        values = np.array2string(host.as_ndarray(self._view), separator=", ", prefix="Tensor(")
        summarised = not 0 < self.size <= np.get_printoptions()["threshold"]
        return f"Tensor({values}, {f'shape={self.shape}, ' * summarised}{details})"

    # Views

    def _derived(self, view: RawView, site: Callable[[], Site]) -> Tensor:
        """A view or a copy of this tensor. `site` says what it is, in case that has to be recorded."""
        origin = self._history() if autograd.is_recording() else None
        if origin is not None:
            program = site().program(dtypes.NUMPY, (Input(self._view.dtype, self.ndim),))
            (origin,) = autograd.record(program, [Tracked(self._view, origin)])
        return Tensor._of(Tracked(view, origin))

    @_followed
    def __getitem__(self, key: Any) -> Tensor:
        window = indexing.read_window(key, self.ndim)
        return self._derived(
            self._view.sliced(window), lambda: site_for(Term.sliced, window=window)
        )

    @_followed
    def reshape(self, *shape: Any, copy: bool = False) -> Tensor:
        """A view in another shape, or an error if there is none. `copy=True` always works."""
        wanted = indexing.read_reshape(shape[0] if len(shape) == 1 else shape, self.shape)
        view = (copies.copied(self._view) if copy else self._view).reshaped(wanted)
        if view is None:
            raise CopyError(
                f"shape {self.shape} with strides {self.strides} cannot be viewed as {wanted}; "
                "pass copy=True"
            )
        return self._derived(view, lambda: views.reshape.bind(self, wanted)[0])

    @_followed
    def transpose(self, *axes: Any) -> Tensor:
        """A view with the axes in this order; by default, reversed."""
        order = indexing.read_transpose(axes, self.ndim)
        return self._derived(
            self._view.permuted(order), lambda: views.transpose.bind(self, order)[0]
        )

    # Copies and writes

    def to(self, device: Any) -> Tensor:
        """This tensor if it is on that device already, or else a copy there."""
        device = devices.parse_device(device)
        if device == self.device:
            return self
        origin = self._history() if autograd.is_recording() else None
        return Tensor._of(autograd.move(Tracked(self._view, origin), device))

    @_followed
    def astype(self, dtype: Any, *, copy: bool = True) -> Tensor:
        """A copy with another element type. With `copy=False`, this tensor if it has that type."""
        into = dtypes.parse(dtype, dtypes.STORABLE)
        if into == self._view.dtype and not copy:
            return self
        return self._derived(
            copies.copied(self._view, into), lambda: site_for(Term.cast, dtype=into)
        )

    def copy_(self, source: Any) -> Tensor:
        """Write `source` into this tensor's memory, broadcast and cast as needed."""
        self[...] = source
        return self

    def fill_(self, value: Any) -> Tensor:
        """Write one number into every element."""
        source = (
            value
            if isinstance(value, Tensor)
            else Tensor._over(borrow(value, dtype=self._view.dtype))
        )
        if source.size != 1:
            raise ShapeError(f"fill_ takes one number, not data of shape {source.shape}; use copy_")
        return self.copy_(source)

    @_followed
    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(value, StandIn):
            value._recorder.call(_ASSIGNMENT, (self, key, value), {})
            return
        window = indexing.read_window(key, self.ndim)
        part, storage = self._view if key is ... else self._view.sliced(window), self._view.storage
        source = Tracked(borrow(value, dtype=self._view.dtype))
        origin = None
        if autograd.is_recording() and self._view.dtype.is_inexact:
            if isinstance(value, Tensor):
                source = Tracked(source.view, value._history())
                # `x[key] += y` has just written this very part, through a view.
                if source.view == part and self._recorded + 1 == storage.recorded:
                    self._recorded += 1
            elif getattr(value, "requires_grad", False) and self._history():
                raise GradientError(
                    "a torch tensor that needs a gradient cannot be written into a tensor that has one; detach() it"
                )
            if storage.has_variable and (self._history() or source.origin):
                raise GradientError("a variable can be changed in place only under no_grad()")
            if self._history() or source.origin:
                source = autograd.move(source, self.device)
                inputs = tuple(
                    Input(view.dtype, len(view.shape)) for view in (self._view, source.view)
                )
                program = site_for(views.put, window=window).program(dtypes.NUMPY, inputs)
                (origin,) = autograd.record(program, [Tracked(self._view, self._origin), source])
        copies.assign(part, source.view)
        if origin is not None:
            storage.recorded += 1
            self._origin, self._recorded = origin, storage.recorded

    # Gradients

    @property
    def requires_grad(self) -> bool:
        """Whether it is a variable, or was computed from one."""
        return self._origin is not None

    def _history(self) -> Origin | None:
        if self._recorded != self._view.storage.recorded:
            raise GradientError(
                "this tensor's memory was changed through another view, by an operation that needs a "
                "gradient; assign to the tensor itself, as in x[key] = value, or detach() it"
            )
        return self._origin

    def _as_variable(self) -> Tensor:
        if not self._view.dtype.is_inexact:
            raise GradientError(
                f"{self._view.dtype} has no gradient; give the data a float or a complex type"
            )
        self._origin, self._recorded = self._origin or Leaf(), self._view.storage.recorded
        self._view.storage.has_variable, self._array = True, None
        return self

    def _leaf(self) -> Leaf:
        if not isinstance(self._origin, Leaf):
            kind = (
                "was computed from a variable; use ef.grad for it"
                if self._origin
                else "is a constant"
            )
            raise GradientError(f"only a variable has a grad, and this tensor {kind}")
        return self._origin

    @property
    def grad(self) -> Tensor | None:
        """The sum of a variable's gradients since this was last set to None."""
        gradient = self._leaf().gradient
        return None if gradient is None else Tensor._of(Tracked(gradient))

    @grad.setter
    def grad(self, value: Any) -> None:
        leaf = self._leaf()
        leaf.gradient = None if value is None else self._like_self(value)

    def _like_self(self, gradient: Any) -> RawView:
        view = borrow(gradient)
        if view.shape != self.shape:
            raise ShapeError(
                f"the gradient has shape {view.shape}, and the tensor has {self.shape}"
            )
        result = copies.allocate(self._view.dtype, self.shape, self.device)
        copies.assign(result, view)
        return result

    def _seed(self, gradient: Any) -> tuple[Origin, Tracked]:
        if (origin := self._history()) is None:
            raise GradientError(
                "this tensor has no gradient: it was not computed from a variable, or was under no_grad()"
            )
        if gradient is None and (self.size != 1 or self._view.dtype.kind != "float"):
            raise GradientError(
                f"a gradient must be given for shape {self.shape} of {self._view.dtype}, which is not one real number"
            )
        return origin, Tracked(
            self._like_self(np.ones(self.shape) if gradient is None else gradient)
        )

    def backward(self, gradient: Any = None) -> None:
        """Add to the `grad` of each variable that this was computed from. If it raises, none has changed."""
        with autograd.recording(False):
            for leaf, share in autograd.gradients(*self._seed(gradient)).items():
                assert isinstance(leaf, Leaf)
                leaf.gradient = autograd.add(leaf.gradient and Tracked(leaf.gradient), share).view

    @_followed
    def detach(self) -> Tensor:
        """The same memory, with no gradient."""
        return Tensor._of(Tracked(self._view))

    def _values_for_numpy(self) -> NDArray[Any]:
        self._refuse_losing_gradient()
        return self.numpy()

    def _refuse_losing_gradient(self) -> None:
        if autograd.is_recording() and self._history():
            raise GradientError(
                "NumPy, or a list, would lose this tensor's gradient; use einfuse's functions, such as stack, "
                "or detach() it"
            )

    # Values

    def item(self) -> Any:
        if self.size != 1:
            raise ShapeError(
                f"only a tensor of one element is a number, and the shape is {self.shape}"
            )
        return self._values().item()

    def tolist(self) -> Any:
        return self._values().tolist()

    def _values(self) -> NDArray[Any]:
        view = self._view
        return host.as_ndarray(
            view if self.device == devices.CPU else copies.moved(view, devices.CPU)
        )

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
        """A torch tensor over the same memory; a copy if that is read-only, misaligned or reversed."""
        view = copies.copied(self._view) if unfit_for_torch(self._view) else self._view
        tensor = load("torch").from_dlpack(Tensor._over(view))
        return load("einfuse.frameworks.torch.memory").watched(tensor, view.storage)

    def memoryview(self) -> builtins.memoryview:
        if self._view.dtype.is_foreign_to_numpy:
            raise ElementError(f"a memoryview cannot describe {self._view.dtype}; use numpy()")
        return self.numpy().data

    def __buffer__(self, flags: int, /) -> builtins.memoryview:
        # `torch.asarray` asks like this, and would drop the shape or misread the elements.
        if flags == BufferFlags.WRITABLE and (self.ndim, self._view.dtype.name) != (1, "uint8"):
            raise ExchangeError(
                "a writable buffer was asked for with neither a shape nor a type; pass "
                "t.memoryview() for the bytes, or use torch.as_tensor for a torch tensor"
            )
        return self.memoryview()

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
        # torch writes to read-only memory and crashes on some other, and the protocol does not say
        # who is asking.
        for_torch = bool(unfit_for_torch(self._view)) and _is_torch_asking()
        return export(self._view, stream, max_version, dl_device, copy, for_torch=for_torch)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # As integers, which NumPy can pass out of band whatever the elements really are.
        array, dtype = self.numpy(), self._view.dtype
        plain = (
            array.view(dtypes.UNSIGNED[dtype.size].numpy) if dtype.is_foreign_to_numpy else array
        )
        return unpickle, (plain, dtype.name, self.readonly, isinstance(self._origin, Leaf))

    def weak(self) -> WeakTensor:
        """A reference that keeps nothing alive."""
        return WeakTensor(self)


def _is_torch_asking() -> bool:
    """Looks up the stack, past any wrappers of `__dlpack__`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and "dlpack" in frame.f_code.co_name:
        if frame.f_globals.get("__name__") == "torch.utils.dlpack":
            return True
        frame = frame.f_back
    return False


def unpickle(
    array: NDArray[Any], dtype: str, readonly: bool = False, is_variable: bool = False
) -> Tensor:
    """Stored pickles name this function, so its name and its arguments must stay as they are."""
    view = host.borrow_array(array, None)
    tensor = Tensor._over(
        view._replace(dtype=dtypes.STORABLE[dtype], readonly=readonly or view.readonly)
    )
    return tensor._as_variable() if is_variable else tensor


class WeakTensor:
    """Gives a tensor back for as long as any of our views or exports of its storage lives."""

    __slots__ = ("_rest", "_storage")

    def __init__(self, tensor: Tensor) -> None:
        self._storage, self._rest = weakref.ref(tensor._view.storage), tensor._view[1:]

    def lock(self) -> Tensor | None:
        storage = self._storage()
        return None if storage is None else Tensor._of(Tracked(RawView(storage, *self._rest)))

    @property
    def expired(self) -> bool:
        return self._storage() is None

    def __repr__(self) -> str:
        return f"WeakTensor(shape={self._rest[2]}, expired={self.expired})"
