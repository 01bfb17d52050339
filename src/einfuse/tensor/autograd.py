"""Our own tape. A node holds its parents and what its gradient needs, so it has no cycles, and goes
with the last value that was derived from it."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import compress, count
from threading import get_ident
from typing import NamedTuple
from weakref import WeakSet, ref

from einfuse import dtypes
from einfuse.errors import DeviceError, GradientError
from einfuse.execute import copies
from einfuse.execute.site import run_on_views
from einfuse.memory.devices import CPU
from einfuse.memory.storage import Storage
from einfuse.memory.view import RawView
from einfuse.ops.table import OPERATIONS
from einfuse.program.derivative import backward_program, reached_inputs
from einfuse.program.graph import Input, Program

_paused_thread: ContextVar[int | None] = ContextVar("paused_thread", default=None)
"""Not just a flag, because a new thread may inherit its maker's context."""
_serial_numbers = count()
_live: set[ref[Node]] = set()


def is_recording() -> bool:
    return _paused_thread.get() != get_ident()


@contextmanager
def recording(is_on: bool) -> Iterator[None]:
    token = _paused_thread.set(None if is_on else get_ident())
    try:
        yield
    finally:
        _paused_thread.reset(token)


def live_nodes() -> int:
    return len(_live)


class Leaf:
    """Where a variable's gradient collects."""

    __slots__ = ("gradient",)

    def __init__(self) -> None:
        self.gradient: RawView | None = None


type Origin = Leaf | tuple[Node | Move, int]
"""What a value's gradient flows to: a variable, or one of a node's results."""


class Tracked(NamedTuple):
    view: RawView
    origin: Origin | None = None
    survives: bool = True
    """Whether it is left as it is by the call that it is an operand of."""


class Saved:
    """An operand that a gradient needs. It is copied only if a write to it could go unseen."""

    __slots__ = ("__weakref__", "operand", "storage", "version")

    def __init__(self, operand: Tracked) -> None:
        self.operand = operand
        if not operand.survives:
            self.take_copy()
        storage = self.storage = self.operand.view.storage
        self.version = storage.version()
        if storage.sees_writes:
            storage.savers = storage.savers or WeakSet()
            storage.savers.add(self)
        else:
            self.take_copy()

    def take_copy(self) -> None:
        self.operand = Tracked(copies.copied(self.operand.view), self.operand.origin)

    def let_go(self) -> None:
        """Take a copy, after which the operand may be changed."""
        if self.storage.version() == self.version:
            self.take_copy()
            self.storage = self.operand.view.storage
            self.version = self.storage.version()

    def checked(self) -> Tracked:
        if self.storage.version() != self.version:
            raise GradientError(
                f"a tensor of shape {self.operand.view.shape} that the gradient needs was changed in "
                "place after it was used; change a copy, or change it after backward()"
            )
        return self.operand


class Node:
    __slots__ = ("__weakref__", "program", "saved", "serial", "shapes")

    def __init__(self, program: Program, operands: Sequence[Tracked]) -> None:
        self.program, self.serial = program, next(_serial_numbers)
        # One that gave only its shape gets no gradient: a zero might go on to meet an infinity.
        operands = [Tracked(x.view) if x.view.storage is _NOWHERE else x for x in operands]
        wanted = tuple([operand.origin is not None for operand in operands])
        needed = backward_program(program, wanted, program.differentiable).needed
        self.shapes = list(map(_without_values, operands))
        self.saved = {n: Saved(operand) for n, operand in enumerate(operands) if n in needed}
        _live.add(ref(self, _live.discard))

    def pull_back(self, gradients: dict[int, Tracked]) -> Iterator[tuple[Origin, Tracked]]:
        given = tuple([n in gradients for n in range(len(self.program.results))])
        origins = [operand.origin for operand in self.shapes]
        if not any(wanted := reached_inputs(self.program, tuple(map(bool, origins)), given)):
            return iter(())
        program = backward_program(self.program, wanted, given)
        operands = [
            self.saved[n].checked() if n in program.needed else operand
            for n, operand in enumerate(self.shapes)
        ]
        shares = run(program, [*operands, *(gradients[n] for n in sorted(gradients))])
        return zip(filter(None, compress(origins, wanted)), shares, strict=True)


class Move:
    """A copy from another device, to which its gradient goes back."""

    __slots__ = ("device", "origin", "serial")

    def __init__(self, origin: Origin, device: str) -> None:
        self.origin, self.device, self.serial = origin, device, next(_serial_numbers)

    def pull_back(self, gradients: dict[int, Tracked]) -> Iterator[tuple[Origin, Tracked]]:
        yield self.origin, move(gradients[0], self.device)


def move(operand: Tracked, device: str) -> Tracked:
    view, origin, _ = operand
    if view.storage.device == device:
        return operand
    node = Move(origin, view.storage.device) if origin and is_recording() else None
    return Tracked(copies.moved(view, device), (node, 0) if node else None)


_NOWHERE = Storage.__new__(Storage)
_NOWHERE.address, _NOWHERE.owner, _NOWHERE.device = 0, None, CPU


def _without_values(operand: Tracked) -> Tracked:
    view = operand.view
    return Tracked(
        RawView(_NOWHERE, 0, view.dtype, view.shape, (0,) * len(view.shape), True), operand.origin
    )


def record(program: Program, operands: Sequence[Tracked]) -> list[Origin | None]:
    """The origin of each of a Program's results, if they are to have any."""
    differentiable = program.differentiable
    if not (is_recording() and any(differentiable) and any(operand.origin for operand in operands)):
        return [None] * len(differentiable)
    node = Node(program, operands)
    return [(node, n) if has else None for n, has in enumerate(differentiable)]


def run(program: Program, operands: Sequence[Tracked]) -> list[Tracked]:
    views = run_on_views(program, [operand.view for operand in operands])
    device = views[0].storage.device if views else CPU
    for n, operand in enumerate(operands if device != CPU and is_recording() else ()):
        if (
            operand.origin
            and operand.view.storage.device != device
            and operand.view.storage is not _NOWHERE
        ):
            raise DeviceError(
                f'operand {n} needs a gradient, so move it with .to("{device}") first'
            )
    return list(map(Tracked, views, record(program, operands)))


def add(one: Tracked | None, other: Tracked) -> Tracked:
    if one is None:
        return other
    site, _ = OPERATIONS["add"].bind(one, other)
    inputs = (Input(other.view.dtype, len(other.view.shape)),) * 2
    return run(site.program(dtypes.NUMPY, inputs), [one, other])[0]


def gradients(
    root: Origin, seed: Tracked, watched: Collection[Origin] = ()
) -> dict[Origin, Tracked]:
    """The gradient of each variable that the root depends on, and of each `watched` origin.

    A node is made after its parents, so taking the newest first finishes each before it is needed.
    """
    found: dict[Origin, Tracked] = {}
    pending: dict[Node | Move, dict[int, Tracked]] = {}
    queue: list[tuple[int, Node | Move]] = []

    def send(origin: Origin, share: Tracked) -> None:
        if isinstance(origin, Leaf) or origin in watched:
            found[origin] = add(found.get(origin), share)
        if not isinstance(origin, Leaf):
            node, position = origin
            if node not in pending:
                heapq.heappush(queue, (-node.serial, node))
            totals = pending.setdefault(node, {})
            totals[position] = add(totals.get(position), share)

    send(root, seed)
    while queue:
        _, node = heapq.heappop(queue)
        for origin, share in node.pull_back(pending.pop(node)):
            send(origin, share)
    return found
