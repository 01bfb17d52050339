"""A call on a GPU: which device it is on, and launching its kernels on the operands' stream."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from einfuse import caches
from einfuse.codegen.cpu.kernel import BAD_INDEX
from einfuse.codegen.gpu.launches import CUBLAS_ERRORS, MISALIGNED
from einfuse.errors import DeviceError
from einfuse.execute.binding import Options, Problem, bind, find_specialiser, overlap_spans
from einfuse.execute.frameworks import Framework, framework_of
from einfuse.memory import gpu, host
from einfuse.memory.borrow import borrow
from einfuse.memory.devices import CPU, device_index
from einfuse.memory.streams import Stream
from einfuse.memory.view import RawView
from einfuse.planning.signature import Layout
from einfuse.program.graph import Program
from einfuse.program.pattern import Pattern
from einfuse.runtime.cuda import cublas, driver
from einfuse.runtime.cuda.device import get_device
from einfuse.runtime.support import words

_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 5)
_uploads: WeakKeyDictionary[Pattern, dict[tuple[Layout, int], RawView]] = WeakKeyDictionary()


def is_uniform(layout: Layout) -> bool:
    """One on the host goes along with operands on any device."""
    return not any(layout.strides)


def common_device(program: Program, places: Sequence[str], layouts: Sequence[Layout]) -> str:
    """The device of some operands, and then of `out` if there is one."""
    count = len(program.inputs)
    found: dict[str, str] = {}
    for n, (place, layout) in enumerate(zip(places, layouts, strict=True)):
        is_free = n < count and (is_uniform(layout) or program.inputs[n].pattern is not None)
        if place != CPU or not is_free:
            found.setdefault(place, f"operand {n}" if n < count else "out")
    if len(found) > 1:
        where = " but ".join(f"{name} is on {place}" for place, name in list(found.items())[:2])
        raise DeviceError(
            f"{where}; move one first, with its library's own .to() or ef.asarray(x, device=)"
        )
    return next(iter(found), CPU)


class Launch:
    """Runs one kind of call. Its arrays on the device are raw views, or else the framework's own."""

    def __init__(
        self,
        framework: Framework,
        problem: Problem,
        options: Options,
        places: Sequence[str],
        device: str,
    ) -> None:
        program, count = problem.program, len(problem.program.inputs)
        self.framework, self.device = framework, get_device(device_index(device))
        on_host = [n for n in range(count) if places[n] == CPU]
        by_value = tuple([n for n in on_host if is_uniform(problem.layouts[n])])
        kernels = find_specialiser(problem, options.on(self.device.target, by_value))
        self.binding = bind(problem, kernels)
        self._entry, self._sizes = _Entry(self.binding.executable.entry), words(*self.binding.sizes)

        self._inputs = program.inputs
        touched = self.binding.executable.requirements.touched
        self._numbers = [n for n in by_value if n in touched]
        self._sparse = [
            (n, _uploaded(program.inputs[n].pattern, problem.layouts[n], self.device.index))
            for n in on_host
            if n in touched and n not in by_value
        ]
        self._on_device = [n for n in touched if n not in on_host]
        self._layouts, has_out = problem.layouts, len(places) > count
        self._spans = overlap_spans(problem) if has_out else ()
        self._makers: list[Callable[[Stream], Any]] = [
            framework.device_allocator(layout) for layout in problem.layouts[len(places) :]
        ]

    def __call__(self, operands: Sequence[Any], out: Any) -> Any:
        """Gives the result or results, or None if `out` overlaps an operand."""
        arrays = [*operands] if out is None else [*operands, out]
        lent = [x.storage for x in arrays if type(x) is RawView]
        stream = self.framework.stream(self.device.index) or gpu.leading_stream(lent)
        arrays += [make(stream) for make in self._makers]

        addresses, storages = array("q", bytes(8 * len(arrays))), []
        for n in self._numbers:
            addresses[n] = borrow(arrays[n]).address
        for n, address in self._sparse:
            addresses[n] = address
        for n in self._on_device:
            if type(x := arrays[n]) is RawView:
                addresses[n] = x.address
                storages.append(x.storage)
            else:
                addresses[n] = self.framework.address(x, stream)
        if self._spans and self._overlaps(addresses):
            return None
        if storages:
            with gpu.working_on(stream, storages):
                self._run(addresses, stream)
        else:
            self._run(addresses, stream)
        results = arrays[len(operands) :]
        return results[0] if len(results) == 1 else tuple(results)

    def _overlaps(self, addresses: Sequence[int]) -> bool:
        spans = self._spans
        *inputs, (start, stop) = [
            (a + spans[3 * n], a + spans[3 * n + 1]) for n, a in enumerate(addresses)
        ]
        return any(
            addresses[n] and low < stop and start < high and not (spans[3 * n + 2] and low == start)
            for n, (low, high) in enumerate(inputs)
        )

    def _run(self, addresses: array[int], stream: Stream) -> None:
        device, binding = self.device, self.binding
        driver.api()
        # The scratch is freed on return, in the stream's order.
        scratch, _owner = (
            stream.allocate(binding.scratch_bytes) if binding.scratch_bytes else (0, None)
        )
        queue = words(stream.handle, device.context, device.fault)
        if status := self._entry(
            addresses.buffer_info()[0], self._sizes, scratch, queue, binding.pool
        ):
            self._refuse(status, addresses[0])

    def _refuse(self, status: int, position: int) -> NoReturn:
        if status == BAD_INDEX:
            self.device.raise_faults()
            raise DeviceError("an index was out of range in an earlier call, in another thread")
        if status == MISALIGNED:
            subject = f"operand {position}" if position < len(self._inputs) else "out"
            raise DeviceError(
                f"{subject} does not start at a multiple of {self._layouts[position].dtype.size} bytes, "
                "which a GPU needs; copy it to memory that does"
            )
        if -status > CUBLAS_ERRORS:
            cublas.refuse(-status - CUBLAS_ERRORS)
        driver.refuse(-status, "launching a kernel")


def _uploaded(pattern: Pattern | None, layout: Layout, index: int) -> int:
    """The address of a sparse constant that a kernel reads as an array. It lasts as the pattern does.

    The upload has finished on return, so any stream can read it without waiting for another.
    """
    assert pattern is not None
    views = _uploads.setdefault(pattern, {})
    if (layout, index) not in views:
        values = pattern.dense().astype(layout.dtype.numpy)
        caches.charge(values.nbytes)
        view = gpu.allocate(layout, Stream(index))
        gpu.transfer(view, host.adopt(values))
        # As for lent memory, we do not know which streams are reading it when it goes.
        view.storage.pin()
        views.setdefault((layout, index), view)
    return views[layout, index].address


def as_device_array(array: Any, framework: Framework, place: str) -> Any:
    """Only the framework that leads a call can be trusted to have its arrays on the call's stream."""
    is_ready = place == CPU or type(array) is RawView or framework_of(array).name == framework.name
    return array if is_ready else borrow(array)
