"""Estimates the time of a whole stage with given blocks: arithmetic, caches and threads."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

from einfuse.planning.sizes import ceil_div, expected
from einfuse.planning.stages.costs import Blocks, action_cycles, volume
from einfuse.planning.stages.draft import SHALLOW_SUM, Action, Draft
from einfuse.planning.stages.places import Place
from einfuse.planning.stages.prefetch import STREAMING_REUSE
from einfuse.planning.target import CACHE_LINE, Settings, Target
from einfuse.program.graph import Label, Labels

STAGE_CYCLES = 40
WRITE_WEIGHT = 1.5
"""A line that is written is also read first."""
OVERLAP_LOSS = 0.7
"""Of arithmetic and distant memory, the share of the shorter that the longer does not hide."""
NEAR_EXPOSED, NEAR_EXPOSED_IN_SUMS = 1.0, 0.4
"""The weight of traffic to nearby caches, which a long sum mostly hides."""
BURST_BYTES = 8192
"""The requests for a block this small are all in flight at once, whichever action issues them."""
L3_SLOWDOWN = 8
"""How much longer arithmetic takes for each cycle a byte that its operands are further than L2."""
USABLE_L1, USABLE_L2, USABLE_L3 = 0.5, 0.7, 0.7
"""The share of a cache that a block can fill, beside the next block and with some sets unlucky."""
TILE_BYTES = 3 * CACHE_LINE
"""About how much of a row a register tile touches."""
SCATTERED_PENALTY = 3
"""How much longer memory takes to read a line here and a line there."""
UNAIDED_RUN_FACTOR = 4
"""A new run costs this much more where only the processor's own prefetcher follows it."""


class Sharing(NamedTuple):
    """How threads divide a stage. Loops that are not named stay whole."""

    parts: dict[Label, int | None]
    split_sum: Label | None = None


class Estimate(NamedTuple):
    cycles: float
    """From start to end, on all threads."""
    work: float
    """Cycles on one thread, if every block fitted in cache."""
    footprint: int
    """Bytes touched in one pass of the innermost loop."""
    scratch: int
    """Those of them that are in the thread's own scratch."""
    setup: float
    """Cycles that every task repeats."""
    sharing: Sharing


class _Touch(NamedTuple):
    """An action's use of a place in memory."""

    labels: Labels
    size: int
    penalty: float
    continued_by: Label | None
    weight: float


class _Block(NamedTuple):
    """One action on one block."""

    cycles: float
    scratch: int
    touches: list[_Touch]
    exposed: float


class Model:
    """Prices the blockings of one draft. `order` is the nesting of its loops, outermost first."""

    def __init__(self, draft: Draft, order: Labels, settings: Settings) -> None:
        self.actions, self.order = draft.actions, order
        self.sizes, self.target = draft.group.space.sizes, settings.target
        self.threads = settings.threads
        self.summed = {label for action in self.actions for label in action.summed}
        memory = {place for action in self.actions for place in action.places if place.view}
        self.far_rate = _rate(self.target, sum(draft.memory_bytes()))
        largest = max(volume(place.labels, self.sizes) for place in memory)
        steps = sum(volume(step.labels + step.core, self.sizes) for step in draft.group.steps)
        is_streaming = steps <= STREAMING_REUSE * largest
        self.run_start = self.target.run_start_bytes * (UNAIDED_RUN_FACTOR if is_streaming else 1)
        self.written = [action.places[0] for action in self.actions if action.places[0].view]
        self._first_use = {p.view: action for action in self.actions[::-1] for p in action.places}
        """Later actions find the block in cache."""
        self.crowd = self._crowd()
        self._known: list[dict[tuple[int, ...], _Block]] = [{} for _ in self.actions]

    def estimate(self, blocks: Blocks) -> Estimate:
        loops = [label for label in self.order if blocks[label] < self.sizes[label]]
        trips = [ceil_div(self.sizes[label], blocks[label]) for label in loops]
        depths = [depth_of(action, loops) for action in self.actions]
        pieces = [self._block(n, blocks) for n in range(len(self.actions))]
        crowd = sum([self._bytes(place, blocks) for place in self.crowd])
        footprint = scratch = max(crowd, *[piece.scratch for piece in pieces])
        for piece, depth in zip(pieces, depths, strict=True):
            if depth == len(loops):
                footprint += sum(touch.size for touch in piece.touches)
            elif len(pieces) > 2:
                footprint += piece.scratch // 2

        near_rate, cached_rate = _rate(self.target, footprint), self.target.l2_cycles_per_byte
        # Register tiles read their operands many times over, which is free only from L2.
        slowdown = 1 + L3_SLOWDOWN * max(near_rate - cached_rate, 0)
        by_depth = [0.0] * (len(loops) + 1)
        far_by_depth, work = by_depth.copy(), 0.0
        for piece, depth in zip(pieces, depths, strict=True):
            runs = prod(trips[:depth])
            near, far = float(runs * piece.scratch), 0.0
            for touch in piece.touches:
                again, cycles = self._stream(touch, loops[:depth], trips[:depth])
                near, far = near + again, far + cycles
            work += runs * piece.cycles + near * cached_rate * piece.exposed + far
            by_depth[depth] += runs * piece.cycles * slowdown + near * near_rate * piece.exposed
            far_by_depth[depth] += far
        burst = min(
            sum([touch.size for piece in pieces for touch in piece.touches]) / BURST_BYTES, 1
        )
        loss = OVERLAP_LOSS * ((1 + burst) / 2 if len(pieces) > 1 else 1)
        hidden = (1 - loss) * min(by_depth[-1] / (sum(far_by_depth) + 1), 1)
        by_depth = [
            near + far * (1 - hidden) for near, far in zip(by_depth, far_by_depth, strict=True)
        ]
        cycles, sharing = self._share(loops, trips, by_depth)
        return Estimate(STAGE_CYCLES + cycles, work, footprint, scratch, by_depth[0], sharing)

    def _crowd(self) -> list[Place]:
        """The places in scratch that are in use when most is, if no action uses them all."""
        uses: dict[Place, list[int]] = {}
        for time, action in enumerate(self.actions):
            for place in action.places:
                if place.view is None:
                    uses.setdefault(place.whole, []).append(time)
        blocks = self.sizes | dict.fromkeys(self.order, 1)
        crowds = [
            [p for p, times in uses.items() if times[0] <= now <= times[-1]]
            for now in range(len(self.actions))
        ]
        crowd = max(crowds, key=lambda places: sum(self._bytes(place, blocks) for place in places))
        return crowd if len(crowd) > 4 else []

    def _block(self, position: int, blocks: Blocks) -> _Block:
        action = self.actions[position]
        key = tuple([blocks[label] for label in action.labels])
        known = self._known[position].get(key)
        if known is None:
            scratch = sum([self._bytes(p, blocks) for p in action.places if p.view is None])
            fetched = [p for p in action.places if p.view and self._first_use[p.view] is action]
            touches = [self._touch(action, p, blocks) for p in fetched]
            is_deep = len(action.places) > 2 and volume(action.summed, blocks) >= SHALLOW_SUM
            exposed = NEAR_EXPOSED_IN_SUMS if is_deep else NEAR_EXPOSED
            known = _Block(action_cycles(action, blocks, self.target), scratch, touches, exposed)
            self._known[position][key] = known
        return known

    def _bytes(self, place: Place, blocks: Blocks) -> int:
        return volume(place.labels, blocks) * place.dtype.size

    def _touch(self, action: Action, place: Place, blocks: Blocks) -> _Touch:
        assert place.view is not None
        strides = place.view.strides
        # A gap shorter than a cache line is fetched along with the elements around it.
        run, rows, continued_by = place.dtype.size, volume(place.labels, blocks), None
        for label in place.labels[::-1]:
            stride = abs(expected(strides[label]))
            if stride - run >= CACHE_LINE:
                break
            run, rows = max(run, stride * blocks[label]), rows // blocks[label]
            if blocks[label] < self.sizes[label]:
                continued_by = label
                break
        # Rows seldom start on a line, and what is fetched of the lines at their ends goes unused.
        size = rows * (run + (CACHE_LINE - place.dtype.size) * (rows > 1))
        if rows > 2 * self.target.prefetch_streams or (rows > 1 and run < TILE_BYTES):
            continued_by = None
        # A register tile walks down the summed labels before it moves along the run.
        walked = [
            label
            for label in action.summed
            if abs(expected(strides.get(label, 0))) > 8 * CACHE_LINE and label != place.labels[-1]
        ]
        penalty = self._penalty(run)
        lost = max(1 - self.target.prefetch_streams / volume(walked, blocks), 0)
        inner = place.labels[-1:]
        width = (
            volume(inner, blocks) * place.dtype.size
            if set(inner) <= set(action.summed)
            else TILE_BYTES
        )
        weight = WRITE_WEIGHT if place is action.places[0] else 1
        weight *= 1 + lost * max(self._penalty(width) - penalty, 0)
        return _Touch(place.labels, size, penalty, continued_by, weight)

    def _penalty(self, run: int) -> float:
        """How much longer memory takes to read in runs of this many bytes."""
        return self.run_start / (run + self.run_start / SCATTERED_PENALTY)

    def _stream(
        self, touch: _Touch, loops: Sequence[Label], trips: Sequence[int]
    ) -> tuple[float, float]:
        """Bytes read again straight away, and cycles spent on all the other reads."""
        followed = bool(loops) and loops[-1] == touch.continued_by
        weight = touch.weight * (1 if followed else 1 + touch.penalty)
        again, far = 0.0, 0.0
        swept, outside = touch.size, prod(trips)
        for label, count in zip(loops[::-1], trips[::-1], strict=True):
            outside //= count
            if label in touch.labels:
                swept *= count
            elif swept == touch.size:
                again += (count - 1) * outside * swept
            else:
                far += (count - 1) * outside * swept * _rate(self.target, 2 * swept)
        return again, weight * (far + swept * self.far_rate)

    def _share(
        self, loops: Sequence[Label], trips: Sequence[int], by_depth: Sequence[float]
    ) -> tuple[float, Sharing]:
        """The best way to divide the loops between threads, and the time that it takes."""
        total, setup = sum(by_depth), by_depth[0]
        # Dividing a loop repeats the work that was hoisted out of it.
        hoisted = [sum(by_depth[1 : depth + 1]) for depth in range(len(loops))]
        kept = [n for n, label in enumerate(loops) if label not in self.summed]
        free: dict[Label, int | None] = {loops[n]: None for n in kept if not hoisted[n]}
        tasks = prod([trips[n] for n in kept if not hoisted[n]])
        if self.threads == 1 or total < 2 * self.target.task_cycles:
            return total, Sharing(free)

        def elapsed(count: int, extra: float) -> float:
            rounds = ceil_div(count, self.threads)
            # Few, large tasks leave threads idle whenever one core is slower.
            unevenness = 1 + 0.04 / rounds
            return (
                self.target.handoff_cycles
                + setup
                + (total - setup + extra) * unevenness * rounds / count
            )

        options = [(elapsed(tasks, 0), Sharing(free))]
        if tasks >= self.threads * self.target.tasks_per_thread:
            return options[0]
        for n, label in enumerate(loops):
            parts = min(trips[n], self.threads // gcd(tasks, self.threads))
            if label in free or parts == 1:
                continue
            if label in self.summed:
                # Adding up the parts must be a shorter sum, or that would be split in turn.
                if volume(self.summed, self.sizes) < 2 * parts:
                    continue
                views = [
                    place.view for place in self.written if place.view and label not in place.labels
                ]
                partial = sum(volume(view.strides, self.sizes) * view.dtype.size for view in views)
                merge = partial * 4 * self.target.l3_cycles_per_byte
                if (merge + hoisted[n] + setup) * 400 < total and trips[n] >= 16 * parts:
                    parts *= 4
                extra = hoisted[n] * (parts - 1) + merge * parts + self.target.handoff_cycles
                sharing = Sharing({**free, label: parts}, label)
            else:
                extra, sharing = hoisted[n] * (parts - 1), Sharing({**free, label: parts})
            uneven = ceil_div(trips[n], parts) * parts / trips[n]
            options.append((elapsed(tasks * parts, extra) * uneven, sharing))
        return min(options, key=lambda option: option[0])


def least_cycles(draft: Draft, settings: Settings) -> float:
    """The time of a draft if its blocks cost nothing: all data is read once, and threads are even."""
    sizes, target = draft.group.space.sizes, settings.target
    arithmetic = sum(action_cycles(action, sizes, target) for action in draft.actions)
    read, written = draft.memory_bytes()
    memory = (read + WRITE_WEIGHT * written) * _rate(target, read + written)
    total = max(arithmetic, memory) + OVERLAP_LOSS * 0.75 * min(arithmetic, memory)
    return STAGE_CYCLES + total / (settings.threads if total > target.task_cycles else 1)


def _rate(target: Target, footprint: int) -> float:
    """Cycles for each byte that is read again after `footprint` other bytes."""
    rate, previous = 0.0, 0.0
    for capacity, missed in (
        (target.l1_bytes * USABLE_L1, target.l2_cycles_per_byte),
        (target.l2_bytes * USABLE_L2, target.l3_cycles_per_byte),
        (target.l3_bytes * USABLE_L3, target.memory_cycles_per_byte),
    ):
        excess = footprint / capacity - 1
        if excess <= 0:
            break
        rate, previous = rate + (missed - previous) * min(excess, 1), missed
    return rate


def depth_of(action: Action, loops: Sequence[Label]) -> int:
    """How many loops an action must lie in. It is hoisted out of the rest."""
    depth = len(loops)
    while depth and loops[depth - 1] not in action.labels:
        depth -= 1
    return depth
