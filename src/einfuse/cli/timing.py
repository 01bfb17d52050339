"""Times contenders so that none is helped or hindered by the one before."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from math import inf

QUIET_SECONDS = 0.15
"""Long enough for the last contender's threads to stop spinning."""
TRIAL_SECONDS, TRIAL_CALLS = 0.15, 7
LONG_SECONDS = 2.0
"""A trial that has taken this long needs only two calls."""
LEADERS = 3

type Call = Callable[[], object]
type Progress = Callable[[str], object]


def median_seconds(call: Call, budget: float = TRIAL_SECONDS, give_up: float = inf) -> float:
    """The median of warm calls. Stops after two if even the faster takes longer than `give_up`."""
    time.sleep(QUIET_SECONDS)
    times: list[float] = []
    deadline = time.perf_counter() + budget
    while len(times) < TRIAL_CALLS or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        if len(times) == 2 and (min(times) > give_up or sum(times) > LONG_SECONDS):
            return min(times)
    return statistics.median(times)


def race(
    ours: Mapping[str, Call], peers: Mapping[str, Call], progress: Progress = str
) -> tuple[dict[str, float], dict[str, float]]:
    """Seconds for each call. Ours and the leading peers get the best of two turns."""
    mine: dict[str, float] = {}
    theirs: dict[str, float] = {}

    def turn(calls: Mapping[str, Call], found: dict[str, float], patience: float = inf) -> None:
        for name, call in calls.items():
            progress(f"timing {name}{' again' * (name in found)}")
            seconds = median_seconds(call, give_up=patience * min(found.values(), default=inf))
            found[name] = min(found.get(name, inf), seconds)

    turn(peers, theirs, patience=4)
    turn(ours, mine)
    turn({name: peers[name] for name in sorted(theirs, key=theirs.__getitem__)[:LEADERS]}, theirs)
    turn(ours, mine)
    return mine, theirs
