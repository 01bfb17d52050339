"""Proposes orders in which to multiply a product's factors. The planner prices the best few."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from einfuse.lazy import load
from einfuse.program.graph import Label, Path

type Merges = tuple[tuple[int, int], ...]
"""Pairs to multiply. The factors are numbered from 0, and each pair's result gets the next number."""

# The exact searches take exponential time, so each has a largest number of operands.
EXHAUSTIVE_OPERANDS = 8
DYNAMIC_OPERANDS = 11

ELEMENT_WEIGHTS = (3, 32)
"""What an element of an intermediate costs, in multiply-adds: in cache, and in memory."""


def propose_orders(
    result: Collection[Label], factors: Sequence[Collection[Label]], sizes: Mapping[Label, int]
) -> list[Merges]:
    paths = _paths(result, factors, sizes)
    return list(dict.fromkeys(follow_path(path, len(factors)) for path in paths))


def first_path(
    result: Collection[Label], factors: Sequence[Collection[Label]], sizes: Mapping[Label, int]
) -> Path:
    """The most promising, for those who will not price several."""
    return next(_paths(result, factors, sizes))


def _paths(
    result: Collection[Label], factors: Sequence[Collection[Label]], sizes: Mapping[Label, int]
) -> Iterator[Path]:
    if len(factors) <= 2:
        return iter([(tuple(range(len(factors))),)])
    paths = load("opt_einsum.paths")
    problem: tuple[Any, Any, Any] = (
        [frozenset(labels) for labels in factors],
        frozenset(result),
        sizes,
    )
    searches: list[Any] = [paths.greedy]
    if len(factors) <= DYNAMIC_OPERANDS:
        outer = len(factors) <= EXHAUSTIVE_OPERANDS
        searches[:0] = [
            paths.DynamicProgramming(minimize=f"combo-{weight}", search_outer=outer)
            for weight in ELEMENT_WEIGHTS
        ]
    else:
        searches += [_randomised(len(factors))]
    return (tuple(search(*problem)) for search in searches)


def _randomised(factors: int) -> Any:
    """Greedy searches with seeded noise, fewer of them for larger networks."""
    return load("opt_einsum.path_random").RandomGreedy(max_repeats=max(2, min(32, 4000 // factors)))


def follow_path(path: Path, factors: int) -> Merges:
    pool, merges = list(range(factors)), []
    for positions in path:
        first, *others = (pool[position] for position in positions)
        for position in sorted(positions, reverse=True):
            del pool[position]
        for other in others:
            merges.append((first, other))
            first = factors + len(merges) - 1
        pool.append(first)
    return tuple(merges)


def rerooted(merges: Merges, leaves: Sequence[int]) -> Merges:
    """The same tree, to compute another of the network's tensors from all the rest.

    In the old numbering, the result is the leaf after the last factor. `leaves` gives the old number
    of each new factor, and then of the new result. The two orders then share most intermediates.
    """
    count = len(merges) + 1
    members = [frozenset([leaf]) for leaf in range(count)]
    for one, other in merges:
        members.append(members[one] | members[other])
    everything = frozenset(range(count + 1))
    clusters = [everything - group if leaves[-1] in group else group for group in members]
    number = {leaf: position for position, leaf in enumerate(leaves[:-1])}
    result: list[tuple[int, int]] = []
    for cluster in sorted(clusters, key=len):
        if len(parts := sorted({number[leaf] for leaf in cluster})) == 2:
            result.append((parts[0], parts[1]))
            number.update(dict.fromkeys(cluster, count + len(result) - 1))
    return tuple(result)
