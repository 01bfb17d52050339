"""Emits prefetches for the next block of a stage's loops."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from einfuse.codegen.builder.ir import I1, I32, I64, VOID, WORD, Index, Value
from einfuse.codegen.scope import Scope, scaled
from einfuse.planning.plan import Loop, Prefetch
from einfuse.planning.target import CACHE_LINE
from einfuse.program.graph import Label

_READ, _KEEP_IN_ALL_CACHES, _DATA = 0, 3, 1


def start_prefetching(scope: Scope, prefetches: Sequence[Prefetch], loops: Sequence[Loop]) -> None:
    """At the start of a block, aim some prefetches at the next, and hand them to their nests."""
    b, size, moves = scope.frame.b, scope.frame.size, _next_pass(scope, loops)
    for prefetch in prefetches:
        view, counter = prefetch.view, b.reserve(WORD)
        counter.store(0)
        offsets = (scaled(move, size(view.strides.get(label, 0))) for label, move in moves.items())
        emit = partial(
            _emit_share, scope, prefetch, sum(offsets, scope.address(view).pointer), counter
        )
        for nest in prefetch.hosts:
            scope.on_tile.setdefault(nest, []).append(emit)


def _emit_share(scope: Scope, prefetch: Prefetch, start: Index, counter: Value) -> None:
    """One tile's share. A prefetch never faults, so running past the end of an array is harmless."""
    b, size = scope.frame.b, scope.frame.size
    hints = [b.constant(I32, hint) for hint in (_READ, _KEEP_IN_ALL_CACHES, _DATA)]
    progress = counter.load(I64)
    counter.store(progress + prefetch.pace)
    for repeat in range(prefetch.repeats):
        chunk, pointer = progress // Prefetch.PACE + repeat, b.word(start)
        for count, stride in prefetch.axes[:-1]:
            chunk, pointer = chunk // count, pointer + chunk % count * size(stride)
        pointer += chunk * size(prefetch.axes[-1][1])
        for line in range(prefetch.lines):
            b.call("llvm.prefetch.p0", VOID, pointer + line * CACHE_LINE, *hints)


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
