"""Times contenders so that none is helped or hindered by the one before."""

import statistics
import time

QUIET_SECONDS = 0.15
"""Long enough for the last contender's threads to stop spinning."""
TRIAL_SECONDS = 0.15
LEADERS = 3


def median_seconds(call, budget=TRIAL_SECONDS, give_up=float("inf")):
    """The median of warm calls. Stops after two if even the faster takes longer than `give_up`."""
    time.sleep(QUIET_SECONDS)
    times = []
    deadline = time.perf_counter() + budget
    while len(times) < 7 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        if len(times) == 2 and min(times) > give_up:
            return min(times)
    return statistics.median(times)


def race(ours, peers):
    """Seconds for each of two dicts of calls. Ours and the leading peers get the best of two turns."""
    theirs = {}
    for name, call in peers.items():
        theirs[name] = median_seconds(call, give_up=4 * min(theirs.values(), default=float("inf")))
    mine = {name: median_seconds(call) for name, call in ours.items()}
    for name in sorted(theirs, key=theirs.get)[:LEADERS]:
        theirs[name] = min(theirs[name], median_seconds(peers[name]))
    return {name: min(mine[name], median_seconds(call)) for name, call in ours.items()}, theirs
