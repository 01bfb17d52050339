"""Our own tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from einfuse.execute.frameworks import FOREIGN_RANK, Exporters
from einfuse.memory import host
from einfuse.planning.signature import Layout
from einfuse.tensor import Tensor


class Own(Exporters):
    name = "einfuse"
    rank = FOREIGN_RANK + 1

    def note_write(self, out: Tensor) -> None:
        out._view.storage.note_write()

    def finisher(self, result: Layout) -> Callable[[Any], Tensor]:
        return lambda array: Tensor(host.adopt(array))


FRAMEWORK = Own()
