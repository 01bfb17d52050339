"""Kinds of array. NumPy's is here; the others are loaded by name once their arrays are seen."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from einfuse import dtypes
from einfuse.errors import OperandError, ReadOnlyError
from einfuse.execute.constants import (
    NUMBER_INPUTS,
    Sparse,
    constant_array,
    constant_input,
    is_constant,
)
from einfuse.lazy import load
from einfuse.memory import gpu, host, layouts, ndarray
from einfuse.memory.borrow import MAX_KNOWN_TYPES, borrow, is_exporter
from einfuse.memory.devices import CPU
from einfuse.memory.streams import Stream
from einfuse.memory.view import RawView
from einfuse.planning.signature import Layout
from einfuse.program.graph import Input

if TYPE_CHECKING:
    from einfuse.execute.site import Site

FOREIGN_RANK = 2

_ADAPTERS = {
    ("einfuse.tracing.values", "StandIn"): "einfuse.tracing.strays",
    ("torch", "Tensor"): "einfuse.frameworks.torch.framework",
    ("jax", "Array"): "einfuse.frameworks.jax.framework",
    ("cupy", "ndarray"): "einfuse.frameworks.cupy.framework",
    ("dask.array", "Array"): "einfuse.frameworks.dask",
    ("einfuse.tensor.tensor", "Tensor"): "einfuse.tensor.framework",
}
"""For the module and name of an array class, the module that defines its `FRAMEWORK`."""


class Framework:
    """How to read, promote and allocate one kind of array. This one is NumPy."""

    name = "NumPy"
    rank = 0
    """The operand of the highest rank decides the kind of the result."""
    is_native = True
    """Whether the launcher reads its arrays as they are, and so can tell them from others."""

    @property
    def promotion(self) -> dtypes.Promotion:
        return dtypes.NUMPY

    def shortcut(self, site: Site, operands: Sequence[Any]) -> Any:
        """Repeat a call whose operands are all of its own plain kind. Gives None if it cannot."""

    def intercept(self, site: Site, operands: Sequence[Any], out: Any) -> Any:
        """Make a call that has to be recorded and not just run. Gives None for any other."""

    def is_recording(self) -> bool:
        """Whether its operations are being recorded for their gradients."""
        return False

    def joined(self, arrays: Sequence[Any], axis: int, stacks: bool) -> Any:
        """Arrays of one kind and type, joined with no kernel of ours; or None if that cannot be."""
        if type(first := arrays[0]) is not np.ndarray or not first.dtype.isnative:
            return None
        pieces = [np.expand_dims(x, axis) for x in arrays] if stacks else arrays
        shape = list(pieces[0].shape)
        shape[axis] = sum([x.shape[axis] for x in pieces])
        dtype = dtypes.named(dtypes.numpy_name(first.dtype), "operand 0")
        return np.concat(pieces, axis, out=self.allocator(layouts.dense(dtype, tuple(shape)))())

    def describe(self, operand: Any, subject: str) -> Input:
        """An operand's type and rank, even if it has no values. `subject` names it in errors."""
        if is_constant(operand):
            return constant_input(operand)
        array = self.readable(operand, subject)
        return Input(framework_of(array).layout(array).dtype, len(array.shape))

    def readable(self, operand: Any, subject: str) -> Any:
        """The operand as an array that the launcher can read."""
        if type(operand) is not np.ndarray:
            if hasattr(operand, "__array__"):
                operand = np.asanyarray(operand)
                host.refuse_masked(operand, subject)
                operand = np.asarray(operand)
            else:
                operand = host.read_sequence(operand, subject)
        dtype = dtypes.named(dtypes.numpy_name(operand.dtype), subject)
        return operand if operand.dtype.isnative else operand.astype(dtype.numpy)

    def writable(self, out: Any) -> Any:
        """`out` as an array that the launcher can read, which shares its memory."""
        if not isinstance(out, np.ndarray):
            raise OperandError(f"out must be an array, not {type(out).__name__}")
        if not out.flags.writeable:
            raise ReadOnlyError("the array to be written is read-only")
        host.refuse_masked(out, "out")
        dtypes.named(dtypes.numpy_name(out.dtype), "out")
        return np.asarray(out)

    def note_write(self, out: Any) -> None:
        """Called once a result has been written to `out`."""

    def layout(self, array: Any) -> Layout:
        return Layout(dtypes.BY_NAME[dtypes.numpy_name(array.dtype)], array.shape, array.strides)

    def device(self, array: Any) -> str:
        return CPU

    def stream(self, index: int) -> Stream | None:
        """Its current stream on a GPU, if it has such a thing."""

    def address(self, array: Any, stream: Stream) -> int:
        """That of one of its own arrays on a GPU, which must outlast the work that the stream is given."""
        raise NotImplementedError

    def device_allocator(self, result: Layout) -> Callable[[Stream], Any]:
        return partial(gpu.allocate, result)

    def team(self) -> int | None:
        """The address of a pool that runs on the framework's own threads, if those are to be used."""

    def allocator(self, result: Layout) -> Callable[..., Any]:
        """Makes a new result that the launcher can read, whatever it is called with."""
        return ndarray.allocator(result)

    def guarded(
        self, prepare: Callable[[Any, Any], Any] | None
    ) -> Callable[[Any, Any], Any] | None:
        """A record's `prepare`, with any checks that the launcher cannot make by itself."""
        return prepare

    def finisher(self, result: Layout) -> Callable[[Any], Any] | None:
        """What turns a new result into the caller's kind, if anything has to."""
        return None if result.shape else _as_scalar


def _as_scalar(array: Any) -> Any:
    return array[()]


class Exporters(Framework):
    """Whatever lends its memory through a protocol. Alone, such operands give our own tensors."""

    name = "a bare exporter"
    rank = 1
    is_native = False

    def readable(self, operand: Any, subject: str) -> Any:
        view = borrow(operand)
        dtypes.named(view.dtype.name, subject)
        return as_array(view)

    def writable(self, out: Any) -> Any:
        view = borrow(out, copy=False)
        if view.readonly:
            raise ReadOnlyError("the array to be written is read-only")
        dtypes.named(view.dtype.name, "out")
        return as_array(view)

    def finisher(self, result: Layout) -> Callable[[Any], Any] | None:
        return _adapter("einfuse.tensor.framework").finisher(result)


class RawViews(Framework):
    """For our own calls, whose operands have been through `as_array`."""

    is_native = False

    def readable(self, operand: RawView, subject: str) -> RawView:
        return operand

    def layout(self, array: RawView) -> Layout:
        return array.layout

    def device(self, array: RawView) -> str:
        return array.storage.device

    def finisher(self, result: Layout) -> Callable[[Any], RawView]:
        adopt = host.adopter(result)
        return lambda array: array if type(array) is RawView else adopt(array)


def as_array(view: RawView) -> Any:
    """What a call takes: an array for the launcher to read, or the view itself if it is on a GPU."""
    return host.as_ndarray(view) if view.storage.device == CPU else view


NUMPY, EXPORTERS, RAW_VIEWS = Framework(), Exporters(), RawViews()
_by_type: dict[type, Framework] = {
    RawView: RAW_VIEWS,
    **dict.fromkeys((np.ndarray, list, tuple, type(None), Sparse, *NUMBER_INPUTS), NUMPY),
}


def _adapter(module: str) -> Framework:
    framework: Framework = load(module).FRAMEWORK
    return framework


def framework_of(operand: object) -> Framework:
    kind = type(operand)
    if known := _by_type.get(kind):
        return known
    for (module, name), adapter in _ADAPTERS.items():
        # An array cannot exist unless its library has been imported, so this imports none.
        if isinstance(operand, getattr(sys.modules.get(module), name, ())):
            framework = _adapter(adapter)
            if len(_by_type) < MAX_KNOWN_TYPES:
                _by_type[kind] = framework
            return framework
    return EXPORTERS if is_exporter(operand) else NUMPY


def common_framework(frameworks: Collection[Framework]) -> Framework:
    """NumPy's operands, and bare exporters, go along with any one other kind."""
    best = NUMPY
    for framework in frameworks:
        best = framework if framework.rank > best.rank else best
    if (
        best.rank >= FOREIGN_RANK
        and len(rivals := {f.name for f in frameworks if f.rank == FOREIGN_RANK}) > 1
    ):
        raise OperandError(
            f"one call cannot mix {' and '.join(sorted(rivals))} arrays; convert one to the other"
        )
    return best


def as_readable(operand: Any, subject: str) -> Any:
    """An operand of any kind, a constant included, as an array that the launcher can read."""
    if is_constant(operand):
        return constant_array(operand)
    return framework_of(operand).readable(operand, subject)


def shape_of(operand: Any) -> tuple[Any, ...]:
    return tuple(
        (operand if hasattr(operand, "shape") else as_readable(operand, "an operand")).shape
    )


def describe_all(operands: Sequence[Any]) -> tuple[Input, ...]:
    return tuple([framework_of(x).describe(x, f"operand {n}") for n, x in enumerate(operands)])
