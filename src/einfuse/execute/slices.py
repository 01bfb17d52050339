"""Cuts a contraction into slices, and spreads them over an executor."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from itertools import pairwise, product
from math import prod
from typing import Any

import numpy as np

from einfuse.errors import GradientError, OperandError
from einfuse.execute.constants import check_integers
from einfuse.execute.frameworks import common_framework, framework_of
from einfuse.execute.pieces import Piece
from einfuse.execute.site import COPY, Call, Site, read_operands
from einfuse.memory import host
from einfuse.memory.borrow import borrow
from einfuse.planning.network import Network
from einfuse.program.graph import Label

FEWEST_SLICES, MOST_SLICES = 8, 512
SLICE_WORK = 1 << 28
"""Multiply-adds that are worth sending to another machine."""
REPEATED_WORK = 1.5
"""A label is cut in two only if the work grows by less than this."""
PENDING_BYTES = 1 << 30
"""Slices are submitted until their operands and results come to this much."""


def contract_in_slices(site: Site, operands: Sequence[Any], out: Any, executor: Any) -> Any:
    if isinstance(executor, type) or not hasattr(executor, "submit"):
        raise OperandError(f"the executor must be an instance with submit(), not {executor!r:.80}")
    kinds = [framework_of(x) for x in (*operands, out)]
    framework = common_framework(kinds)
    if any(kind.name == "Dask" for kind in kinds):
        raise OperandError("Dask arrays run on Dask's own scheduler; leave out executor=")
    if framework.is_recording() and any(
        getattr(x, "requires_grad", False) for x in (*operands, out)
    ):
        raise GradientError("an executor's workers record no gradient; detach() the operands")
    call = read_operands(framework, operands, out, kinds)
    problem = site.check(call)
    check_integers(problem.program, operands, framework.promotion)
    arrays = [host.as_ndarray(borrow(array)) for array in call.arrays]
    network = Network.of(problem.program, [array.shape for array in arrays])
    assert network is not None
    total = _total(network, arrays, executor, site.options.memory_limit)
    if out is not None:
        return COPY((total,), out)
    result, finish = (
        framework.allocator(problem.layouts[-1])(),
        framework.finisher(problem.layouts[-1]),
    )
    COPY.execute(Call(framework, (total,), result))
    return finish(result) if finish else result


def choose_parts(network: Network) -> dict[Label, int]:
    """How many parts to cut each label into: those that repeat the least work, and then the least data."""
    parts = dict.fromkeys(network.sizes, 1)
    wanted = min(max(network.work({}) // SLICE_WORK, FEWEST_SLICES), MOST_SLICES)

    def cost(parts: dict[Label, int]) -> tuple[int, float]:
        sent = [
            network.volume(labels) / prod([parts[label] for label in set(labels)])
            for labels in (*network.terms, network.output)
        ]
        return network.work(parts), sum(sent)

    while prod(parts.values()) < wanted:
        finer = [parts | {n: 2 * p} for n, p in parts.items() if 2 * p <= network.sizes[n]]
        best = min(finer, key=cost, default=None)
        if best is None or network.work(best) > REPEATED_WORK * network.work(parts):
            break
        parts = best
    return parts


def _total(
    network: Network, arrays: Sequence[Any], executor: Executor, memory_limit: int | None
) -> Any:
    """Shares are added in the order of their slices, so the workers' timing changes nothing."""
    parts, shape = choose_parts(network), [network.sizes[label] for label in network.output]
    piece = Piece.of(network, prod(parts.values()), memory_limit)
    total = np.zeros(shape, network.dtype.arithmetic.numpy)
    cuts = [
        [
            slice(*ends)
            for ends in pairwise(network.sizes[label] * n // count for n in range(count + 1))
        ]
        for label, count in parts.items()
    ]
    pending: deque[tuple[Future[Any], Any, int]] = deque()

    def collect() -> None:
        future, place, _ = pending.popleft()
        np.add(place, future.result(), out=place)

    try:
        for windows in product(*cuts):
            window = dict(zip(parts, windows, strict=True))
            keys: list[Any] = [
                (*map(window.get, labels), ...) for labels in (*network.terms, network.output)
            ]
            *blocks, place = (array[key] for array, key in zip((*arrays, total), keys, strict=True))
            size = sum(block.nbytes for block in (*blocks, place))
            pending.append((executor.submit(piece, *blocks), place, size))
            while len(pending) > FEWEST_SLICES and sum(row[2] for row in pending) > PENDING_BYTES:
                collect()
        while pending:
            collect()
    finally:
        for future, _, _ in pending:
            future.cancel()
    return total
