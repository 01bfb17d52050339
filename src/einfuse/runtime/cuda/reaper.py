"""Keeps objects alive until a device has finished with them, without making the caller wait."""

from __future__ import annotations

import sys
import threading
from collections import deque
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from einfuse.errors import DeviceError
from einfuse.runtime import jit
from einfuse.runtime.cuda import driver
from einfuse.runtime.cuda.device import Device

_waiting: SimpleQueue[tuple[Device, Any, list[object]] | threading.Event] = SimpleQueue()
"""A finaliser may put to this kind of queue, whatever its thread was in the middle of."""
_postponed: deque[tuple[Device, int | None, object]] = deque()
"""Those whose streams were being captured, and so could not be waited for."""


@jit.once
def start() -> threading.Thread:
    """This must come before `keep`, which is called where starting a thread is not safe."""
    thread = threading.Thread(target=_run, name="einfuse-reaper", daemon=True)
    thread.start()
    return thread


def keep(device: Device, stream: int | None, kept: object) -> None:
    """Until the work that a stream has now is done; with no stream, until all the device's is."""
    if driver.is_started() and not sys.is_finalizing():
        _postponed.append((device, stream, kept))
        _submit()


def _submit() -> None:
    # An IndexError means that another thread took the last.
    with suppress(IndexError):
        for _ in range(len(_postponed)):
            device, stream, kept = entry = _postponed.popleft()
            event = None
            # If its owner has destroyed the stream, only the whole device can be waited for.
            with suppress(DeviceError):
                if stream is not None and device.is_capturing(stream):
                    _postponed.append(entry)
                    continue
                event = None if stream is None else device.mark(stream)
            _waiting.put((device, event, [kept]))


def drain() -> None:
    """Wait until all that is kept has been let go."""
    if threading.current_thread() is not start():
        _submit()
        _waiting.put(done := threading.Event())
        done.wait()


def _run() -> None:
    while True:
        entry = _waiting.get()
        if isinstance(entry, threading.Event):
            entry.set()
            continue
        device, event, kept = entry
        # An error here has ended the context, and its work with it.
        with suppress(DeviceError), device.current():
            if event is None:
                driver.call("cuCtxSynchronize")
            else:
                driver.call("cuEventSynchronize", event)
                driver.call("cuEventDestroy", event)
            # A deleter may need the context.
            kept.clear()
        kept.clear()
