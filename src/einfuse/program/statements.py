"""Acrotensor's notation, such as `S_i_j += A_n_i_j B_n`."""

from __future__ import annotations

import re
import reprlib
from typing import NamedTuple

from einfuse.errors import NotationError
from einfuse.program.notation import MAX_LENGTH, MAX_OPERANDS

_NAME, _INDEX, _OPERATOR = map(re.compile, (r"[A-Z][a-z0-9]*", r"[a-z0-9]+", r"[-+]?="))


class Statement(NamedTuple):
    names: tuple[str, ...]
    """Of the tensors, the output's first."""
    terms: tuple[tuple[str, ...], ...]
    operator: str


def parse_statement(source: str) -> Statement:
    if len(source) > MAX_LENGTH:
        raise NotationError(f"the statement is {len(source)} long; the limit is {MAX_LENGTH}")
    columns = [column for column, character in enumerate(source) if not character.isspace()]
    text, at = "".join(source[column] for column in columns), 0

    def take(pattern: re.Pattern[str], expected: str | None = None) -> re.Match[str] | None:
        nonlocal at
        if match := pattern.match(text, at):
            at = match.end()
        elif expected:
            column = columns[at] if at < len(text) else len(source.rstrip())
            found = repr(text[at]) if at < len(text) else "the end"
            shown = re.sub(r"\s", " ", source[max(column - 40, 0) : column + 40])
            raise NotationError(
                f"expected {expected} at column {column + 1}, but found {found}\n"
                f"  {shown}\n  {' ' * min(column, 40)}^"
            )
        return match

    names: list[str] = []
    terms: list[tuple[str, ...]] = []
    operator = ""
    while at < len(text) or len(terms) < 2:
        name = take(_NAME, "a tensor's name, which starts with a capital letter")
        indices = []
        while text.startswith("_", at):
            at += 1
            index = take(_INDEX, "an index, of lower-case letters and digits")
            indices.append(index[0] if index else "")
        names.append(name[0] if name else "")
        terms.append(tuple(indices))
        if not operator and (match := take(_OPERATOR, "'=', '+=' or '-='")):
            operator = match[0]
    if len(terms) > MAX_OPERANDS:
        raise NotationError(
            f"{reprlib.repr(source)} has {len(terms)} tensors; the limit is {MAX_OPERANDS}"
        )
    return Statement(tuple(names), tuple(terms), operator)
