"""Kinds of array. NumPy's is here; the others are loaded by name once their arrays are seen."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from importlib import import_module
from operator import itemgetter
from typing import Any

import numpy as np

from einfuse import dtypes
from einfuse.dtypes import DType
from einfuse.errors import DeviceError, OperandError, ReadOnlyError
from einfuse.memory import host, ndarray
from einfuse.memory.borrow import MAX_KNOWN_TYPES, borrow, is_exporter
from einfuse.memory.devices import CPU
from einfuse.memory.view import RawView
from einfuse.planning.signature import Layout

Number = bool | int | float | complex
NUMBER_TYPES = (bool, int, float, complex)
FOREIGN_RANK = 2

_ADAPTERS = {
    ("torch", "Tensor"): "einfuse.frameworks.torch",
    ("jax", "Array"): "einfuse.frameworks.jax",
    ("einfuse.tensor", "Tensor"): "einfuse.frameworks.own",
}
"""For the module and name of an array class, the module that defines its `FRAMEWORK`."""


class Framework:
    """How to read, promote and allocate one kind of array. This one is NumPy."""

    name = "NumPy"
    rank = 0
    """The operand of the highest rank decides the kind of the result."""
    is_native = True
    """Whether the launcher reads its arrays as they are, and so can tell them from others."""

    def readable(self, operand: Any, subject: str) -> Any:
        """The operand as an array that the launcher can read. `subject` names it in errors."""
        if type(operand) in (list, tuple):
            operand = host.read_sequence(operand, subject)
        elif type(operand) is not np.ndarray:
            operand = np.asanyarray(operand)
            host.refuse_masked(operand, subject)
            operand = np.asarray(operand)
        dtype = dtypes.named(dtypes.numpy_name(operand.dtype), subject)
        return operand if operand.dtype.isnative else operand.astype(dtype.numpy)

    def writable(self, out: Any) -> Any:
        """`out` as an array that the launcher can read, which shares its memory."""
        if not isinstance(out, np.ndarray):
            raise OperandError(f"out must be an array, not {type(out).__name__}")
        if not out.flags.writeable:
            raise ReadOnlyError("out is read-only")
        host.refuse_masked(out, "out")
        dtypes.named(dtypes.numpy_name(out.dtype), "out")
        return np.asarray(out)

    def note_write(self, out: Any) -> None:
        """Called once a result has been written to `out`."""

    def layout(self, array: Any) -> Layout:
        return Layout(dtypes.BY_NAME[dtypes.numpy_name(array.dtype)], array.shape, array.strides)

    def promote(self, arrays: Sequence[tuple[DType, int]], numbers: Sequence[Number]) -> DType:
        """The common type of some arrays, given as types and ranks, and some Python numbers."""
        kinds = sorted({dtype for dtype, _ in arrays})
        if dtypes.BFLOAT16 not in kinds:
            common = np.result_type(*(dtype.numpy for dtype in kinds), *numbers)
            return dtypes.named(dtypes.numpy_name(common), "the result")
        # NumPy has no rule for bfloat16, so it goes as float16 does, and the two make float32.
        stand_ins = [(dtypes.FLOAT16 if dtype == dtypes.BFLOAT16 else dtype, 1) for dtype in kinds]
        promoted = self.promote(stand_ins, numbers)
        if promoted != dtypes.FLOAT16:
            return promoted
        return dtypes.FLOAT32 if dtypes.FLOAT16 in kinds else dtypes.BFLOAT16

    def preparer(self, result: Layout | None) -> Callable[[Any, Any], Any] | None:
        """A record's `prepare`, for a new result with this layout, or for `out`."""
        return None if result is None else ndarray.allocator(result)

    def finisher(self, result: Layout) -> Callable[[Any], Any] | None:
        """A record's `finish`, for a new result."""
        return None if result.shape else itemgetter(())


class Exporters(Framework):
    """Whatever lends its memory through a protocol. Alone, such operands give our own tensors."""

    name = "a bare exporter"
    rank = 1
    is_native = False

    def readable(self, operand: Any, subject: str) -> Any:
        return super().readable(self._on_host(borrow(operand), subject), subject)

    def writable(self, out: Any) -> Any:
        return super().writable(self._on_host(borrow(out, copy=False), "out"))

    def _on_host(self, view: RawView, subject: str) -> Any:
        if view.storage.device != CPU:
            raise DeviceError(
                f'{subject} is on {view.storage.device}, and einfuse computes on the CPU; use .to("cpu")'
            )
        return host.as_ndarray(view)

    def finisher(self, result: Layout) -> Callable[[Any], Any] | None:
        return _adapter("einfuse.frameworks.own").finisher(result)


NUMPY, EXPORTERS = Framework(), Exporters()
_NUMPY_TYPES = (np.ndarray, list, tuple, type(None), *NUMBER_TYPES)
_by_type: dict[type, Framework] = dict.fromkeys(_NUMPY_TYPES, NUMPY)


def _adapter(module: str) -> Framework:
    framework: Framework = import_module(module).FRAMEWORK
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
    rivals = sorted({framework.name for framework in frameworks if framework.rank == FOREIGN_RANK})
    if len(rivals) > 1:
        raise OperandError(
            f"one call cannot mix {' and '.join(rivals)} arrays; convert one to the other"
        )
    return max(frameworks, key=lambda framework: framework.rank)
