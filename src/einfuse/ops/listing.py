"""Writes the manual's page of operations from the table."""

from __future__ import annotations

from collections import defaultdict
from textwrap import fill

from einfuse.ops.table import OPERATIONS, Operation

_HEAD = """# Operations

A [fused function](fusion.md) records these, and leaves any other call to its library. Each is known by
its names in NumPy, torch and the array API standard, as a function, a method or an operator, and most by
JAX's. A call with an option that is not recorded, or of a type whose result would differ, also goes to the
library. Those in bold are functions of einfuse too. This page is made from the table in `ops/`.
"""


def _names(operation: Operation) -> str:
    """Its own, unless no library calls it that."""
    spelled = [word.rpartition(":") for word in operation.spelled.split()]
    names = [name.lstrip(".").rpartition(".")[2] for prefix, _, name in spelled if prefix != "lax"]
    name = operation.name if operation.name in names or not names else names[0]
    return f"**`{name}`**" if f"ef:{name}" in operation.spelled.split() else f"`{name}`"


def page() -> str:
    chapters = defaultdict(set)
    for operation in OPERATIONS.values():
        if any(not word.startswith("lax:") for word in operation.spelled.split()):
            chapters[operation.bind.__module__.rpartition(".")[2]].add(_names(operation))
    for names in chapters.values():
        # A library's function may have an entry apart from ours of the same name.
        names.difference_update([name.strip("*") for name in names if name[0] == "*"])
    sections = [
        f"## {chapter.capitalize()}\n\n{fill(', '.join(sorted(names, key=lambda n: n.strip('*`'))), 105)}\n"
        for chapter, names in sorted(chapters.items())
    ]
    return "\n".join([_HEAD, *sections])


if __name__ == "__main__":
    print(page(), end="")
