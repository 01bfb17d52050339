"""Emits a nest that multiplies by a sparse constant: unrolled if it is small, or else from tables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, product

from einfuse.codegen.builder.casts import held_as
from einfuse.codegen.builder.ir import I64, WORD, Index, Value
from einfuse.codegen.builder.numbers import Number
from einfuse.codegen.nest import NestEmitter, Point, Tile, Total
from einfuse.codegen.scope import scaled
from einfuse.planning.bodies import Sparse
from einfuse.planning.plan import View
from einfuse.planning.sizes import Size


class SparseEmitter(NestEmitter):
    body: Sparse

    def emit_tile(self, tile: Tile, points: Sequence[Point], is_first: Value | None) -> None:
        size = (self.body.terms + len(self.body.rows)) * len(points) * self.nest.dtype.parts**2
        if size <= self.target.sparse_unroll_budget and not self.nest.summed:
            self._unrolled(tile, points, is_first)
        else:
            self._from_tables(tile, points, is_first)

    def _unrolled(self, tile: Tile, points: Sequence[Point], is_first: Value | None) -> None:
        dtype = self.nest.dtype
        self.loaded = {}
        for place, terms in self.body.rows:
            totals = self._zeros(points)
            for position, value in terms:
                offsets = [self._offset(view, position) for view in self.nest.views]
                coefficient = Number.constant(self.b, dtype, value, self.lanes)
                self._add_term(tile, points, totals, coefficient, offsets)
            self._write_row(tile, points, totals, self._offset(self.nest.views[0], place), is_first)

    def _from_tables(self, tile: Tile, points: Sequence[Point], is_first: Value | None) -> None:
        b, dtype, rows = self.b, self.nest.dtype, self.body.rows
        positions, values = zip(
            *(term for _, terms in rows for term in terms),
            ((0,) * len(self.body.core), 0),
            strict=True,
        )
        bounds = b.table(I64, [0, *accumulate(len(terms) for _, terms in rows)])
        element = held_as(dtype)
        parts = [
            b.table(element, column)
            for column in zip(*(Number.split(v, dtype) for v in values), strict=True)
        ]
        row_offset = self._table(self.nest.views[0], [place for place, _ in rows])
        term_offsets = [self._table(view, positions) for view in self.nest.views[1:]]
        with b.loop(0, len(rows)) as row:
            totals = self._zeros(points)
            carrying = [part for total in totals for part in total.parts]
            first, stop = ((bounds + (row + n) * WORD).load(I64) for n in (0, 1))
            with b.loop(first, stop, carrying=carrying) as term:
                loaded = [(part + term * (element.bits // 8)).load(element) for part in parts]
                coefficient = Number(dtype, tuple(loaded)).splat(self.lanes)
                offsets = [0, *(offset(term) for offset in term_offsets)]
                for inner in self.tiles(tile, self.nest.summed, carrying):
                    for step in product(*inner.spots[len(tile.spots) :]):
                        self.loaded = {}
                        self._add_term(
                            inner, [point + step for point in points], totals, coefficient, offsets
                        )
            self._write_row(tile, points, totals, row_offset(row), is_first)

    def _zeros(self, points: Sequence[Point]) -> list[Total]:
        return [Total(Number.constant(self.b, self.nest.dtype, 0, self.lanes)) for _ in points]

    def _offset(self, view: View, position: Sequence[int]) -> Index:
        total: Index = 0
        for label, at in zip(self.body.core, position, strict=False):
            total = total + scaled(at, self.scope.frame.size(view.strides.get(label, 0)))
        return total

    def _table(self, view: View, positions: Sequence[Sequence[int]]) -> Callable[[Index], Index]:
        """Gives the offset in a view of the nth position. Constant strides share one table."""
        columns: dict[Size, list[int]] = {}
        for axis, label in enumerate(self.body.core[: len(positions[0])]):
            stride = view.strides.get(label, 0)
            scale, factor = (1, stride) if isinstance(stride, int) else (stride, 1)
            if stride != 0:
                column = columns.get(scale, [0] * len(positions))
                columns[scale] = [
                    old + p[axis] * factor for old, p in zip(column, positions, strict=True)
                ]
        tables = [
            (self.b.table(I64, column), self.scope.frame.size(scale))
            for scale, column in columns.items()
        ]
        return lambda n: sum(
            ((table + n * WORD).load(I64) * scale for table, scale in tables), start=0
        )

    def _add_term(
        self,
        tile: Tile,
        points: Sequence[Point],
        totals: Sequence[Total],
        coefficient: Number,
        offsets: Sequence[Index],
    ) -> None:
        # The factors that vary least in the tile come first, so that their product is shared.
        views = sorted(
            range(1, len(self.nest.views)),
            key=lambda view: len({self.key(p, view) for p in points}),
        )
        products: dict[object, Number] = {}
        for point, total in zip(points, totals, strict=True):
            partial, key = coefficient, ()
            for view in views[:-1]:
                key += (self.key(point, view),)  # type: ignore[assignment]
                if key not in products:
                    products[key] = partial * self.read(tile, point, view, offsets[view])
                partial = products[key]
            if views:
                total.set(
                    total.get().plus_product(
                        partial, self.read(tile, point, views[-1], offsets[views[-1]])
                    )
                )
            else:
                total.set(total.get() + partial)

    def _write_row(
        self,
        tile: Tile,
        points: Sequence[Point],
        totals: Sequence[Total],
        offset: Index,
        is_first: Value | None,
    ) -> None:
        row = Tile([tile.addresses[0].plus(offset)], tile.spots)
        self.write(
            row, {point: total.get() for point, total in zip(points, totals, strict=True)}, is_first
        )
