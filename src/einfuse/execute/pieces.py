"""One piece of a contraction that has been cut up, in a form that can be sent to another process."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from einfuse.caches import budgeted
from einfuse.dtypes import DType
from einfuse.execute.binding import Options
from einfuse.execute.constants import Sparse
from einfuse.execute.site import Site
from einfuse.planning.network import Network
from einfuse.program.graph import Input, Labels, Path
from einfuse.program.terms import Graph, Term


@dataclass(frozen=True)
class Piece:
    """Called with blocks of the operands, it gives their share of the result, not yet rounded.

    The process that calls it compiles it, for its own processor and its share of the threads.
    """

    dtype: DType
    terms: tuple[Labels, ...]
    output: Labels
    path: Path | None
    sparse: tuple[int, ...]
    pieces: int
    memory_limit: int | None

    @staticmethod
    def of(network: Network, pieces: int, memory_limit: int | None) -> Piece:
        described = network.dtype.arithmetic, network.terms, network.output, network.path
        return Piece(*described, network.sparse, pieces, memory_limit)

    def __call__(self, *blocks: Any) -> Any:
        operands = [Sparse(x) if n in self.sparse else x for n, x in enumerate(blocks)]
        return _site(self)(tuple(operands))


@budgeted(256)
def _site(piece: Piece) -> Site:
    def formula(g: Graph, _: Input | None) -> list[Term]:
        return [g.contract(piece.dtype, g.inputs, piece.terms, piece.output, path=piece.path)]

    options = Options(memory_limit=piece.memory_limit, sharers=piece.pieces)
    return Site(formula, options=options)
