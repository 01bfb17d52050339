"""Emits a gather or a scatter. Its indices have been checked by then."""

from __future__ import annotations

from collections.abc import Sequence

from einfuse.codegen.builder.ir import Value
from einfuse.codegen.indices import row_of
from einfuse.codegen.nest import NestEmitter, Point, Tile
from einfuse.planning.bodies import Lookup

_INDICES = 2


class LookupEmitter(NestEmitter):
    body: Lookup

    def emit_tile(self, tile: Tile, points: Sequence[Point], is_first: Value | None) -> None:
        table = 0 if self.body.scatters else 1
        stride = self.scope.frame.size(self.nest.views[table].strides.get(self.body.label, 0))
        offsets: dict[object, Value] = {}
        self.loaded = {}
        # One element after another, because two indices may be the same.
        for point in sorted(points, key=lambda point: [spot.offset for spot in point]):
            if (key := self.key(point, _INDICES)) not in offsets:
                address, _ = self.locate(tile, point, _INDICES)
                offsets[key] = row_of(self.scope.frame, self.body, address.load_index()) * stride
            value = self.read(tile, point, 1, 0 if self.body.scatters else offsets[key])
            into = tile.addresses[0].plus(offsets[key] if self.body.scatters else 0)
            self.write(Tile([into], tile.spots), {point: value}, None)
