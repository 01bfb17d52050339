"""CuPy's arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import cupy

from einfuse.execute.frameworks import FOREIGN_RANK, Exporters
from einfuse.frameworks.cupy.memory import current_stream
from einfuse.memory.devices import device_index
from einfuse.memory.streams import Stream
from einfuse.memory.view import RawView
from einfuse.planning.signature import Layout


class Cupy(Exporters):
    name = "CuPy"
    rank = FOREIGN_RANK

    def stream(self, index: int) -> Stream:
        return current_stream(index)

    def joined(self, arrays: Sequence[Any], axis: int, stacks: bool) -> Any:
        return cupy.ascontiguousarray((cupy.stack if stacks else cupy.concatenate)(arrays, axis))

    def finisher(self, result: Layout) -> Callable[[RawView], Any]:
        def finish(view: RawView) -> Any:
            with cupy.cuda.Device(device_index(view.storage.device)):
                pointer = view.storage.owner if view.address else None
                strides = result.strides if view.address else None
                return cupy.ndarray(result.shape, result.dtype.numpy, pointer, strides)

        return finish


FRAMEWORK = Cupy()
