"""What pretended torch and CuPy share: current streams, and a pool that reuses memory in their order."""

import ctypes
from contextlib import contextmanager

import numpy as np

from tests.gpu.machine import Violation
from tests.gpu.support import driver


class Stream:
    """Entering one makes it current."""

    stack = []  # noqa: RUF012

    def __init__(self, handle=None):
        self.handle = driver().new_stream() if handle is None else handle
        self.model = driver().stream(self.handle, 0)

    @classmethod
    def current(cls, *_):
        return cls.stack[-1] if cls.stack else cls(0)

    def __enter__(self):
        self.stack.append(self)
        return self

    def __exit__(self, *_):
        self.stack.pop()

    def wait_stream(self, other):
        self.model.clock |= other.model.clock

    def synchronize(self):
        driver().host_clock |= self.model.clock


class Block:
    """It is freed in the order of the stream that made it, and of those in `users`."""

    live = {}  # noqa: RUF012

    def __init__(self, size):
        self.stream = Stream.current().model
        self.in_graph = self.stream.graph is not None
        with driver()._lock:
            stream = None if self.in_graph else self.stream
            self.ptr = driver().allocate(max(size, 1), 0, stream=stream)
        self.users = self.live[self.ptr] = set()

    def __del__(self):
        del self.live[self.ptr]
        if not self.in_graph:
            with driver()._lock:
                for user in self.users:
                    self.stream.clock |= user.clock
                try:
                    driver().free(self.ptr, self.stream)
                except Violation as complaint:
                    driver().violations.append(f"the library's pool: {complaint}")


@contextmanager
def working(addresses):
    """A kernel of the library's, on its current stream. The host can touch the memory within."""
    with driver()._lock, driver().working(Stream.current().model, list(filter(None, addresses))):
        yield


def bytes_at(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


class Graph:
    def begin(self):
        self.work = Stream.current().model.graph = []

    def end(self):
        Stream.current().model.graph = None

    def replay(self):
        with driver()._lock:
            driver().replay(self.work, Stream.current().model)
