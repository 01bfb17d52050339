"""Schedules. Each proposes drafts for the groups of steps that it suits, and the cheapest wins."""

from collections.abc import Callable, Iterator

from einfuse.planning.draft import Draft, Group
from einfuse.planning.schedules import lanes, stream, tiles

SCHEDULES: dict[str, Callable[[Group], Iterator[Draft]]] = {
    "stream": stream.propose,
    "lanes": lanes.propose,
    "tiles": tiles.propose,
}
