"""Emits prefetches for the next block of a stage's innermost loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from einfuse.codegen.builder import I32, I64, VOID
from einfuse.codegen.scope import WORD, Scope
from einfuse.planning.plan import Loop, Prefetch
from einfuse.planning.target import CACHE_LINE

_READ, _KEEP_IN_ALL_CACHES, _DATA = 0, 3, 1


def start_prefetching(scope: Scope, prefetches: Sequence[Prefetch], loop: Loop) -> Callable[[], None]:
    """Start on a block. Gives a function that emits one tile's share of the prefetches.

    A prefetch never faults, so running past the end of an array is harmless.
    """
    b, size = scope.frame.b, scope.frame.size
    counter = b.reserve(WORD)
    counter.store(0)
    starts = [
        scope.address(prefetch.view).pointer + size(prefetch.view.strides[loop.label] * loop.block)
        for prefetch in prefetches
    ]
    hints = [b.constant(I32, hint) for hint in (_READ, _KEEP_IN_ALL_CACHES, _DATA)]

    def emit_share() -> None:
        tile = counter.load(I64)
        counter.store(tile + 1)
        for start, prefetch in zip(starts, prefetches, strict=True):
            first = tile * prefetch.pace // Prefetch.PACE
            for repeat in range(prefetch.repeats):
                chunk, pointer = first + repeat, start
                for count, stride in prefetch.axes[:-1]:
                    chunk, pointer = chunk // count, pointer + chunk % count * size(stride)
                pointer += chunk * size(prefetch.axes[-1][1])
                for line in range(prefetch.lines):
                    b.call("llvm.prefetch.p0", VOID, pointer + line * CACHE_LINE, *hints)

    return emit_share
