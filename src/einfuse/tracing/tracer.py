"""What the body of a fused function gets in place of an array."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, NoReturn

from einfuse import dtypes, formulas
from einfuse.errors import OperandError, TracingError
from einfuse.execute.site import Site
from einfuse.program import indexing
from einfuse.program.graph import Axis
from einfuse.tensor.operators import Operators
from einfuse.tracing.extents import Extent, shape_operands
from einfuse.tracing.tape import Slot

if TYPE_CHECKING:
    from einfuse.tracing.trace import Trace


class Tracer(Operators):
    """A traced array. A write gives it a new slot, so that earlier readers keep the old one."""

    def __init__(self, trace: Trace, slot: Slot) -> None:
        self._trace, self._slot = trace, slot

    def _read(self) -> Slot:
        return self._slot

    def _write(self, slot: Slot) -> None:
        self._trace.note_write(self)
        self._slot = slot

    @property
    def shape(self) -> tuple[Any, ...]:
        slot, read = self._read(), self._trace.read_extents
        array = Tracer(self._trace, slot)
        return tuple(
            [
                Extent(array, n, size, partial(read.__setitem__, (slot.number, n), size))
                for n, size in enumerate(slot.form.shape)
            ]
        )

    @property
    def ndim(self) -> int:
        return len(self._slot.form.shape)

    @property
    def size(self) -> int:
        return prod(map(int, self.shape))

    @property
    def dtype(self) -> Any:
        return self._trace.framework.public_dtype(self._slot.form.input.dtype)

    def __len__(self) -> int:
        if not self.ndim:
            raise OperandError("an array with no axes has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tracer]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"Tracer(shape={self._slot.form.shape}, dtype={self.dtype})"

    def __getitem__(self, key: Any) -> Tracer:
        window = indexing.read_window(key, self.ndim)
        return _View(
            self, formulas.take(window), (), lambda new: formulas.put(window).run((self, new), None)
        )

    def __setitem__(self, key: Any, value: Any) -> None:
        window = indexing.read_window(key, self.ndim)
        self._write(formulas.put(window).run((self, value), None)._read())

    def reshape(self, *shape: Any, copy: bool = False) -> Any:
        """There is always a view, since a traced array has no strides."""
        if copy:
            return self.astype(self.dtype).reshape(*shape)
        extents, others = shape_operands(shape[0] if len(shape) == 1 else shape, 1, may_infer=True)
        back = formulas.reshape(tuple([Axis(1, n) for n in range(self.ndim)]))
        return _View(
            self, formulas.reshape(extents), others, lambda new: back.run((new, self), None)
        )

    def transpose(self, *axes: Any) -> Tracer:
        order = self._trace.framework.read_transpose(axes, self.ndim)
        back = formulas.transpose(tuple([order.index(axis) for axis in range(self.ndim)]))
        return _View(self, formulas.transpose(order), (), lambda new: back.run((new,), None))

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        into = dtypes.parse(dtype)
        if into == self._slot.form.input.dtype and not copy:
            return self
        return formulas.astype(into).run((self,), None)

    def detach(self) -> Any:
        return formulas.pointwise("detach").run((self,), None)

    def copy_(self, source: Any) -> Tracer:
        self[...] = source
        return self

    fill_ = copy_

    def _values_for_numpy(self, *_: Any, **__: Any) -> NoReturn:
        raise TracingError(
            "an array inside a fused function has no values yet, because the body only records what to "
            "compute; use ef.where in place of a branch, and ef functions in place of others"
        )

    __bool__ = __int__ = __float__ = __complex__ = __index__ = __array__ = _values_for_numpy
    item = tolist = numpy = _values_for_numpy


class _View(Tracer):
    """Follows its base, and writes to it. `undo` gives the base's value for a new value of the view."""

    def __init__(
        self, base: Tracer, site: Site, others: Any, undo: Callable[[Tracer], Any]
    ) -> None:
        self._trace, self._base, self._site, self._others, self._undo = (
            base._trace,
            base,
            site,
            others,
            undo,
        )
        self._seen: Slot | None = None
        self._read()

    def _read(self) -> Slot:
        if (current := self._base._read()) is not self._seen:
            self._seen, self._slot = (
                current,
                self._trace.intercept(self._site, (self._base, *self._others), None)._read(),
            )
        return self._slot

    def _write(self, slot: Slot) -> None:
        self._base._write(self._undo(Tracer(self._trace, slot))._read())
