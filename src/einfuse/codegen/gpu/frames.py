"""How a kernel learns of its call: each thing that it asks for becomes one of its parameters."""

from __future__ import annotations

from collections.abc import Callable

from einfuse.codegen.builder.ir import I64, POINTER, WORD, Builder, Index, Value, integer
from einfuse.codegen.scope import Frame
from einfuse.planning.plan import View

STREAM, CONTEXT, FAULT = range(3)
"""The words of a queue. The last is the address of two words that both host and device can reach:
one more than the size that an index was outside of, or else zero; and that index."""


class HostFrame(Frame):
    """Its `watch` is a queue. Launching takes no time to speak of, so there is nothing to poll for."""

    def poll(self) -> None:
        pass

    def argument(self, view: View) -> Value:
        return (self.pointers + WORD * view.buffer.position).load(POINTER)

    def queued(self, word: int) -> Value:
        return (self.watch + WORD * word).load(POINTER)


class DeviceFrame(Frame):
    def __init__(self, b: Builder, host: HostFrame) -> None:
        super().__init__(b, host.plan, *[b.constant(POINTER, 0)] * 4)
        self.host = host
        self.passed: list[Value] = []
        """The host's value for each parameter."""
        self._asked: dict[object, Value] = {}

    def receive(self, value: Index) -> Index:
        """A value of the host's."""
        return value if isinstance(value, int) else self._parameter(value)

    def _parameter(self, value: Value) -> Value:
        self.passed.append(value)
        self.b.arguments.append(Value(self.b, value.type, f"%a{len(self.b.arguments)}"))
        return self.b.arguments[-1]

    def _once(self, key: object, make: Callable[[], Value]) -> Value:
        if key not in self._asked:
            self._asked[key] = make()
        return self._asked[key]

    def symbol(self, number: int) -> Value:
        return self._once(("symbol", number), lambda: self._parameter(self.host.symbol(number)))

    def slot(self, slot: int) -> Value:
        return self._once(("slot", slot), lambda: self._parameter(self.host.slot(slot)))

    def argument(self, view: View) -> Value:
        position = view.buffer.position
        if position in self.plan.by_value:
            return self._once(position, lambda: self._copy_of(view))
        return self._once(position, lambda: self._parameter(self.host.argument(view)))

    def _copy_of(self, view: View) -> Value:
        """A number on the host comes as its bits, and is given an address that costs nothing to read."""
        source, size = self.host.argument(view), view.dtype.size
        copy = self.b.reserve(max(size, WORD))
        with self.b.prologue():
            for start in range(0, size, WORD):
                bits = (source + start).load(integer(8 * min(size, WORD))).cast("zext", I64)
                (copy + start).store(self._parameter(bits))
        return copy

    def report(self, index: Value, limit: Index) -> None:
        fault = self._once("fault", lambda: self._parameter(self.host.queued(FAULT)))
        (fault + WORD).store(index)
        fault.store(limit + 1)
