"""Schedules. Each proposes drafts for the groups of steps that it suits, and the cheapest wins."""

from collections.abc import Callable, Iterator

from einfuse.planning.cpu import lanes, stream, tiles
from einfuse.planning.stages.draft import Draft, Group

SCHEDULES: dict[str, Callable[[Group], Iterator[Draft]]] = {
    "stream": stream.propose,
    "lanes": lanes.propose,
    "tiles": tiles.propose,
}
