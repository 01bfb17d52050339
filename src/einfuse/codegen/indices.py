"""Reads the indices of gathers and scatters."""

from __future__ import annotations

from einfuse.codegen.builder.ir import Value
from einfuse.codegen.scope import Frame, Scope
from einfuse.planning.bodies import Lookup
from einfuse.planning.plan import Guard


def row_of(frame: Frame, lookup: Lookup, index: Value) -> Value:
    if not lookup.wraps:
        return index
    return frame.b.select(index < 0, index + frame.size(lookup.limit), index)


def worst_index(frame: Frame, guard: Guard) -> tuple[Value, Value]:
    """The index that is nearest to being out of range, and whether it is."""
    index = distance = Scope(frame, {}).address(guard.largest).load_index()
    if guard.is_zigzag:
        distance = index >> 1
        index = distance ^ -(index & 1)
    return index, distance.compare(">=", frame.size(guard.limit), unsigned=True)
