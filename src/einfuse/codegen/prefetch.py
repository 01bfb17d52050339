"""Emits prefetches for the next block of a stage's loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from einfuse.codegen.builder import I1, I32, I64, VOID, Value
from einfuse.codegen.scope import WORD, Scope, scaled
from einfuse.planning.plan import Loop, Prefetch
from einfuse.planning.target import CACHE_LINE
from einfuse.program.graph import Label

_READ, _KEEP_IN_ALL_CACHES, _DATA = 0, 3, 1


def start_prefetching(
    scope: Scope, prefetches: Sequence[Prefetch], loops: Sequence[Loop]
) -> Callable[[], None]:
    """Start on a block. Gives a function that emits one tile's share of the prefetches.

    A prefetch never faults, so running past the end of an array is harmless.
    """
    b, size = scope.frame.b, scope.frame.size
    counter = b.reserve(WORD)
    counter.store(0)
    moves = _next_pass(scope, loops)
    starts = []
    for view in (prefetch.view for prefetch in prefetches):
        offsets = (scaled(move, size(view.strides.get(label, 0))) for label, move in moves.items())
        starts.append(sum(offsets, scope.address(view).pointer))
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


def _next_pass(scope: Scope, loops: Sequence[Loop]) -> dict[Label, Value]:
    """How far each label moves between this pass of the loops and the next."""
    b, moves = scope.frame.b, {}
    advances = b.constant(I1, 1)
    for loop in reversed(loops):
        block = scope.blocks[loop.label]
        start = b.word(block.start)
        wraps = advances & (start + loop.block >= block.stop) if loop is not loops[0] else None
        moves[loop.label] = b.select(advances, loop.block, 0)
        if wraps is not None:
            moves[loop.label], advances = (
                b.select(wraps, block.first - start, moves[loop.label]),
                wraps,
            )
    return moves
