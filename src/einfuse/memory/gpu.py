"""Memory on a GPU: allocating it, ordering the work on it, and moving it.

Each storage has a home stream. Work on any other stream first waits for that one, and that one then
waits for the work. So the memory can be freed, or lent, in the order of its home alone.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

from einfuse.errors import DeviceError, ExchangeError
from einfuse.memory import layouts, leftovers
from einfuse.memory.devices import CPU, device_index
from einfuse.memory.storage import Release, Storage
from einfuse.memory.streams import Stream
from einfuse.memory.view import RawView
from einfuse.planning.signature import Layout
from einfuse.runtime.cuda import driver, reaper
from einfuse.runtime.cuda.device import Device, get_device, locate


class DeviceBlock(Storage):
    """Memory that we allocated on its home stream."""

    is_in_use = True

    def pin(self) -> None:
        if not self.is_lent:
            # A borrower does not say which of its streams are still reading when it lets go.
            release_after(self, home(self).device, None)
        super().pin()


def home(storage: Storage) -> Stream:
    return storage.stream or Stream(device_index(storage.device))


def allocate(layout: Layout, stream: Stream) -> RawView:
    """New memory for a dense layout."""
    stream, size = stream.lasting(), layouts.span(layout)[1]
    address, owner = stream.allocate(size) if size else (0, stream.device)
    storage = DeviceBlock(address, size, owner, f"cuda:{stream.index}", stream)
    storage.claim()
    return RawView(storage, 0, *layout, False)


def allocate_shared(layout: Layout, index: int, *, managed: bool) -> RawView:
    """Memory that the host can reach too: managed memory on a device, or pinned memory on the host."""
    device, size = get_device(index), layouts.span(layout)[1]
    address = (device.allocate_managed if managed else device.allocate_pinned)(max(size, 1))

    def free(address: int) -> None:
        if driver.is_started():
            device.call("cuMemFree" if managed else "cuMemFreeHost", address)

    storage = Storage(address, size, Release(free, address), f"cuda:{index}" if managed else CPU)
    storage.claim()
    return RawView(storage, 0, *layout, False)


def leading_stream(storages: Collection[Storage]) -> Stream:
    """Where to work on some storages: a library's current stream, or else one that a lender named."""
    streams = [home(storage).current() for storage in storages]
    return max(streams, key=lambda stream: (stream.is_librarys, stream != Stream(stream.index)))


def _handles(storage: Storage) -> set[int]:
    """The streams that may have work on a storage."""
    return {home(storage).handle, home(storage).current().handle}


@contextmanager
def working_on(stream: Stream, storages: Collection[Storage]) -> Iterator[None]:
    device = stream.device
    for storage in storages:
        if not storage.is_in_use:
            _begin_use(storage, device)
    others = set().union(*map(_handles, storages)) - {stream.handle}
    for handle in others:
        device.order(handle, stream.handle)
    try:
        yield
    finally:
        for handle in others:
            device.order(stream.handle, handle)


def hand_over(storage: Storage, handle: int) -> None:
    """Make a borrower's stream wait for the work on a storage."""
    if driver.is_installed():
        for own in _handles(storage) - {handle}:
            home(storage).device.order(own, handle)


def refuse_misaligned(view: RawView) -> NoReturn:
    """A borrower's first kernel would end the context, for every library in the process."""
    raise ExchangeError(
        f"{view.dtype} on a GPU must start at a multiple of {view.dtype.size} bytes to be lent; "
        'copy it there again, with .to("cpu").to("cuda")'
    )


def _begin_use(storage: Storage, device: Device) -> None:
    stream = home(storage)
    if storage.address and not stream.is_librarys:
        is_reachable, index = locate(storage.address)
        if not is_reachable or index not in (None, device.index):
            truth = f"on cuda:{index}" if is_reachable else "not memory that any GPU can reach"
            raise DeviceError(
                f"the address {storage.address:#x} was said to be on {storage.device}, but is {truth}; "
                'borrow it with its true device, and move it with .to("cuda:N")'
            )
    if not storage.outlives_work():
        release_after(storage, device, stream.handle)
    storage.is_in_use = True


def release_after(storage: Storage, device: Device, stream: int | None) -> None:
    """When a storage goes, keep its owner until the work on a stream, or on the device, is done."""
    reaper.start()
    keep, owner = partial(reaper.keep, device, stream), storage.owner
    if isinstance(owner, Release):
        # Merely holding it would not stop the cycle collector from calling its deleter.
        owner.deleter = partial(_delete_later, keep, owner.deleter, owner.owner)
    else:
        storage.hold = Release(keep, owner)


def _delete_later(
    keep: Callable[[object], None],
    deleter: Callable[[Any], object],
    owner: object,
    argument: object,
) -> None:
    keep(leftovers.surely(Release(deleter, argument, owner)))


def transfer(into: RawView, source: RawView) -> None:
    """Copy the bytes of one dense view to another, on another device."""
    size, ends = layouts.span(source.layout)[1], (into.storage, source.storage)
    if not size:
        return
    if CPU not in (storage.device for storage in ends):
        _between_devices(into, source, size)
        return
    (storage,) = (storage for storage in ends if storage.device != CPU)
    stream, name = home(storage).current(), "HtoD" if storage is into.storage else "DtoH"
    with working_on(stream, [storage]), stream.device.current():
        driver.call(f"cuMemcpy{name}Async", into.address, source.address, size, stream.handle)
        # Even an upload, since the host may change pinned memory as soon as we return.
        driver.call("cuStreamSynchronize", stream.handle)
    stream.device.raise_faults()


def _between_devices(into: RawView, source: RawView, size: int) -> None:
    there, here = (home(view.storage).current() for view in (into, source))
    with working_on(there, [into.storage]), working_on(here, [source.storage]):
        there.device.follow(there.handle, here.device.mark(here.handle))
        sides = into.address, there.device.context, source.address, here.device.context
        there.device.call("cuMemcpyPeerAsync", *sides, size, there.handle)
        here.device.follow(here.handle, there.device.mark(there.handle))
