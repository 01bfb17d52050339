"""Chooses a kernel's grid: the blocks of its labels, and which of its loops run side by side."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf, log, prod

from einfuse.planning.bodies import Tally
from einfuse.planning.gpu.drafts import GpuDraft, Private
from einfuse.planning.gpu.nests import SECTOR, Price, block_view, least_busy, make_nest
from einfuse.planning.plan import Level, Loop
from einfuse.planning.sizes import ceil_div, expected, power_of_two, round_up
from einfuse.planning.stages.blocking import UNBLOCKED_SUM_FACTOR, Blocking, loop_order
from einfuse.planning.stages.costs import Blocks, volume
from einfuse.planning.stages.places import Place, part_view
from einfuse.planning.stages.scratch import local_offsets
from einfuse.planning.stages.traffic import Estimate, Sharing, depth_of
from einfuse.planning.target import WARP
from einfuse.program.graph import Label

LARGEST_BLOCK = 1 << 19
"""Points in one block of a step."""
FEW_BLOCKS_EACH, SMALL_BLOCK = 2, 1024
"""Blocks stop growing once there are so few for each multiprocessor, unless they are this small."""
LAST_SUM_FACTOR = 8
"""They grow this much further if only sums are left to divide, which would take another kernel."""
TASK_START_CYCLES = 60
"""For a multiprocessor to start a task. It weighs against very many small ones."""
BLOCK_START_BYTES = 512
"""Starting on a block takes as long as moving this much."""
SHARED_WEIGHT = 1 / 16
"""What a byte of shared memory costs, in bytes of memory."""
SETUP_SHARE = 1 / 8
"""The most of a task that may go to work which every task repeats."""
OVERLAP_LOSS = 0.25
"""Of memory, instructions and waiting, the share of the lesser two that the greatest does not hide."""
SHORTEST_PART = 4
"""Of a sum that is split between blocks."""
MISSES = 2
"""From the largest blocks down, the search ends after so many that are no better."""
HOPELESS = 1.3
"""It also ends at once if it is this many times slower than another way."""
SHORT_EXTENT = 7
"""A label up to this long is not cut into blocks, except of one."""
MAX_REGISTERS = 255


@dataclass(frozen=True)
class Grid(Blocking):
    threads: int
    blocks_per_task: int


def choose_blocks(draft: GpuDraft, to_beat: float) -> Grid | None:
    """The best grid, if it takes fewer cycles than `to_beat`."""
    search, best, least, misses = _Search(draft), None, inf, 0
    if search.least_cycles(search.sizes) >= to_beat:
        return None
    for blocks in reversed(list(search.growth())):
        cycles = inf
        if search.least_cycles(blocks) < min(least, HOPELESS * to_beat):
            if (grid := search.price(blocks)) is None:
                continue
            if (cycles := grid.estimate.cycles) < min(least, to_beat):
                best = grid
        misses, least = misses + (cycles >= least), min(least, cycles)
        if misses == MISSES or HOPELESS * to_beat < least < inf:
            break
    return best


class _Search:
    def __init__(self, draft: GpuDraft) -> None:
        self.draft, self.gpu, self.space = draft, draft.gpu, draft.group.space
        self.order = loop_order(draft)
        if draft.whole_steps:
            self.order = tuple(label for label in self.order if label == draft.batch)
        places = [place for action in draft.actions for place in action.places]
        self.sizes = {
            label: self.space.sizes[label]
            for place in places
            for label in (*place.labels, *place.whole.labels)
        }
        self.summed = {
            label
            for action in draft.actions
            if not (action.step and isinstance(action.step.body, Tally))
            for label in action.summed
        }

    def growth(self) -> Iterator[Blocks]:
        """From the smallest blocks, keep doubling the one that saves most traffic."""
        if self.draft.whole_steps and not self.order:
            return
        smallest: Blocks = {
            label: 1
            if label in self.order
            else power_of_two(n)
            if self.space.is_variable(label)
            else n
            for label, n in self.sizes.items()
        }
        blocks = smallest if self._is_allowed(smallest) else None
        while blocks is not None:
            yield blocks
            points = max(volume(action.labels, blocks) for action in self.draft.actions)
            trips = self._trips(blocks)
            few = prod(trips.values()) < FEW_BLOCKS_EACH * self.gpu.processors
            small = SMALL_BLOCK * (LAST_SUM_FACTOR if trips.keys() <= self.summed else 1)
            if points >= (small if few else LARGEST_BLOCK):
                return
            blocks = self._grown(blocks)

    def _grown(self, blocks: Blocks) -> Blocks | None:
        before, options = self._traffic(blocks), []
        for label in self.order:
            if blocks[label] < self.sizes[label]:
                larger = {**blocks, label: self._doubled(label, blocks[label])}
                # Otherwise the longest jump would win for its length alone.
                gain = log(before / self._traffic(larger), larger[label] / blocks[label])
                options.append((gain, larger))
        options.sort(key=lambda option: -option[0])
        return next((larger for _, larger in options if self._is_allowed(larger)), None)

    def _doubled(self, label: Label, block: int) -> int:
        """About twice as large, and a divisor of the extent if one is near."""
        extent = self.sizes[label]
        if self.space.is_variable(label) or label == self.draft.batch:
            return 2 * block if self.space.is_variable(label) else min(2 * block, extent)
        if extent <= max(3 * block, SHORT_EXTENT):
            return extent
        near = sorted(range(block * 3 // 2 + 1, 3 * block), key=lambda n: abs(n - 2 * block))
        return next((n for n in near if extent % n == 0), 2 * block)

    def _is_allowed(self, blocks: Blocks) -> bool:
        gpu, batch = self.gpu, self.draft.batch
        if batch is not None and blocks[batch] > gpu.block_threads:
            return False
        for action in self.draft.actions:
            if action.step and action.step.is_plain and action.dtype.doubled != action.dtype:
                if volume(action.summed, blocks) > UNBLOCKED_SUM_FACTOR * gpu.single_sum_terms:
                    return False
            local = {p.whole for p in action.places if p.view is None}
            held = sum(_bytes(p, blocks) for p in local if not isinstance(p, Private))
            if held > gpu.shared_bytes:
                return False
        return True

    def _trips(self, blocks: Blocks) -> dict[Label, int]:
        counts = {label: ceil_div(self.sizes[label], blocks[label]) for label in self.order}
        return {label: count for label, count in counts.items() if count > 1}

    def _traffic(self, blocks: Blocks) -> float:
        """Bytes that all the blocks move, if none finds anything left by another."""
        trips = self._trips(blocks)
        total = float(BLOCK_START_BYTES * prod(trips.values()))
        for action in self.draft.actions:
            inner = [n for n in trips if n in action.labels or n not in self.summed]
            runs = prod([trips[label] for label in inner]) if trips.keys() & action.labels else 1
            for place in action.places:
                total += runs * (
                    _sectors(place, blocks) if place.view else SHARED_WEIGHT * _bytes(place, blocks)
                )
        return total

    def least_cycles(self, blocks: Blocks) -> float:
        """A floor for `price`, which is far quicker since it divides no work between threads."""
        trips, actions = self._trips(blocks), self.draft.actions
        runs = [prod(list(trips.values())[: depth_of(a, list(trips))]) for a in actions]
        busy = sum(n * least_busy(a, blocks, self.gpu) for n, a in zip(runs, actions, strict=True))
        times = [busy / self.gpu.processors, self._memory_cycles(blocks, runs)]
        return self.gpu.launch_cycles + _overlapped(times)

    def price(self, blocks: Blocks) -> Grid | None:
        draft, gpu, trips = self.draft, self.gpu, self._trips(blocks)
        prices, shared = self._nests(blocks, trips)
        registers = max(price.registers for price in prices) + self._private_registers(blocks)
        if shared > gpu.shared_bytes or registers > MAX_REGISTERS + gpu.registers:
            return None
        threads = min(round_up(max(price.tiles for price in prices), WARP), gpu.block_threads)
        resident = min(
            gpu.resident_blocks,
            gpu.resident_threads // threads,
            gpu.resident_bytes // (shared + 1024),
            gpu.resident_registers // (threads * min(registers, MAX_REGISTERS)),
        )
        spilling = max(registers / MAX_REGISTERS, 1) ** 4
        depths = [depth_of(action, list(trips)) for action in draft.actions]
        count, slots = prod(trips.values()), gpu.processors * resident
        once, each = (
            sum(price.busy for price, d in zip(prices, depths, strict=True) if bool(d) == inside)
            for inside in (False, True)
        )
        per_task = power_of_two(max(min(int(once / SETUP_SHARE / (each + 1)), count // slots), 1))

        def estimate(split: Label | None) -> Estimate:
            parts: dict[Label, int | None] = {n: None for n in trips if n not in self.summed}
            tasks, cycles = prod([trips[label] for label in parts]), float(gpu.launch_cycles)
            if split is not None:
                most = min(trips[split], self.sizes[split] // SHORTEST_PART)
                parts[split] = cut = max(min(most, ceil_div(slots, tasks)), 2)
                tasks *= cut
                cycles += self._merge_cycles(split, cut)
            tasks = max(min(tasks, count // per_task, gpu.processors * gpu.tasks_per_thread), 1)
            runs = [max(prod(list(trips.values())[:depth]), tasks) for depth in depths]
            pairs = list(zip(runs, prices, strict=True))
            busy = spilling * sum(n * price.busy for n, price in pairs) + tasks * TASK_START_CYCLES
            elapsed = sum(n * price.elapsed(threads) for n, price in pairs)
            times = [
                busy / tasks * ceil_div(tasks, gpu.processors),
                elapsed / min(tasks, slots),
                self._memory_cycles(blocks, runs),
            ]
            cycles += _overlapped(times)
            return Estimate(cycles, busy, shared, shared, once, Sharing(parts, split))

        sums = [n for n in trips if n in self.summed and self.sizes[n] >= 2 * SHORTEST_PART]
        longest = max(sums, key=trips.__getitem__, default=None)
        best = min(map(estimate, dict.fromkeys([None, longest])), key=lambda e: e.cycles)
        return Grid(draft, self.order, dict(blocks), best, threads, per_task)

    def _nests(self, blocks: Blocks, trips: Blocks) -> tuple[list[Price], int]:
        """The price of each action, and the shared memory that they need."""
        draft, extents = self.draft, self.space.extents
        loops = {
            label: Loop(label, extents[label], blocks[label], None)
            for label in self.order
            if label in trips or self.space.is_variable(label)
        }
        wholes = {place.whole for action in draft.actions for place in action.places}
        views = {place: place.view or block_view(place, blocks, self.gpu) for place in wholes}
        nests, prices = [], []
        for action in draft.actions:
            own = [
                part_view(views[p.whole], p.part_of[1]) if p.part_of else views[p]
                for p in action.places
            ]
            nest, price = make_nest(draft, action, own, loops, adds=False)
            nests.append(nest)
            prices.append(price)
        # What is made outside the innermost loop is live all through it.
        is_inner = [depth_of(action, list(loops)) == len(loops) for action in draft.actions]
        levels = [
            Level(
                tuple(nest for nest, has in zip(nests, is_inner, strict=True) if has == inside), ()
            )
            for inside in (False, True)
        ]
        return prices, local_offsets(levels)[1]

    def _private_registers(self, blocks: Blocks) -> int:
        def held(place: Place) -> int:
            return _bytes(place, blocks) // blocks[place.labels[-1]] // 4

        return max(
            sum(
                held(p)
                for p in {place.whole for place in action.places[1:]}
                if isinstance(p, Private)
            )
            for action in self.draft.actions
        )

    def _memory_cycles(self, blocks: Blocks, runs: list[int]) -> float:
        gpu, cycles = self.gpu, 0.0
        for action, count in zip(self.draft.actions, runs, strict=True):
            for place in action.places:
                if place.view is not None:
                    moved = count * _sectors(place, blocks)
                    size = _bytes(place, self.sizes)
                    first = min(size, moved) if size <= gpu.cache_bytes / 2 else moved
                    cycles += first * gpu.memory_cycles_per_byte
                    cycles += (moved - first) * gpu.l3_cycles_per_byte
                    if place is action.places[0]:
                        # Each later block of a sum first reads what the others left.
                        passes = prod([ceil_div(self.sizes[n], blocks[n]) for n in action.summed])
                        cycles += moved * (1 - 1 / passes) * gpu.l3_cycles_per_byte
        return cycles / gpu.processors

    def _merge_cycles(self, split: Label, parts: int) -> float:
        """To add up partial sums in another kernel."""
        gpu, cycles = self.gpu, 0.0
        for step in self.draft.group.steps:
            if split in step.summed and not isinstance(step.body, Tally):
                size = (
                    2 * parts * self.space.volume(step.result.labels) * step.dtype.arithmetic.size
                )
                cycles += gpu.launch_cycles + size * gpu.memory_cycles_per_byte / gpu.processors
        return cycles


def _overlapped(times: list[float]) -> float:
    return OVERLAP_LOSS * sum(times) + (1 - OVERLAP_LOSS) * max(times)


def _bytes(place: Place, blocks: Blocks) -> int:
    return volume(place.labels, blocks) * place.dtype.size


def _sectors(place: Place, blocks: Blocks) -> int:
    """The bytes that are moved for one block of a place in memory. A run wastes a little at each end."""
    assert place.view is not None
    run, rows = place.dtype.size, volume(place.labels, blocks)
    for label in reversed(place.labels):
        stride = abs(expected(place.view.strides[label]))
        if stride > max(run, SECTOR):
            break
        run, rows = max(run, stride * blocks[label]), rows // blocks[label]
    return rows * (round_up(run, SECTOR) + SECTOR // 2)
