"""A Program as text, for frameworks that keep their graphs between processes."""

from __future__ import annotations

import json
from base64 import b64decode, b64encode
from dataclasses import fields, is_dataclass
from typing import Any

from einfuse import dtypes
from einfuse.caches import budgeted
from einfuse.program import graph
from einfuse.program.graph import Program
from einfuse.program.pattern import Pattern

_RECORDS = {
    kind.__name__: kind
    for kind in (graph.Program, graph.Axis, graph.Span, *graph.Node.__subclasses__())
}


@budgeted(1024)
def to_text(program: Program) -> str:
    return json.dumps(_encode(program), separators=(",", ":"))


@budgeted(1024)
def from_text(text: str) -> Program:
    program: Program = _decode(json.loads(text))
    return program


def _encode(item: Any) -> Any:
    if isinstance(item, dtypes.DType):
        return {"dtype": item.name}
    if isinstance(item, Pattern):
        return {"pattern": [item.shape, item.dtype.name, b64encode(item.data).decode()]}
    if isinstance(item, complex):
        return {"complex": [item.real, item.imag]}
    if type(item) is tuple:
        return [_encode(element) for element in item]
    if is_dataclass(item) or hasattr(item, "_fields"):
        names = [field.name for field in fields(item)] if is_dataclass(item) else item._fields
        return {type(item).__name__: {name: _encode(getattr(item, name)) for name in names}}
    return item


def _decode(item: Any) -> Any:
    if isinstance(item, list):
        return tuple(map(_decode, item))
    if not isinstance(item, dict):
        return item
    ((kind, content),) = item.items()
    if kind == "dtype":
        return dtypes.BY_NAME[content]
    if kind == "pattern":
        shape, dtype, data = content
        return Pattern.of(tuple(shape), dtypes.BY_NAME[dtype], b64decode(data))
    if kind == "complex":
        return complex(*content)
    return _RECORDS[kind](**{name: _decode(value) for name, value in content.items()})
