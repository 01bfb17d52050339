"""NumPy's einsum notation, as a string or as lists of integers."""

from __future__ import annotations

import operator
import reprlib
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from einfuse import caches
from einfuse.caches import budgeted
from einfuse.dtypes import DType
from einfuse.errors import NotationError, OperandError
from einfuse.program.graph import Contraction, Node, Path

ELLIPSIS = "..."
MAX_OPERANDS = 4096
MAX_RANK = 64
MAX_LENGTH = 1 << 20
MAX_LABEL = (1 << 63) - 1
_LABEL_BYTES = 60

type Term = tuple[str, ...]


class Subscripts(NamedTuple):
    """Parsed subscripts, with an implicit output written out and ellipses still folded."""

    terms: tuple[Term, ...]
    output: Term

    def contract(self, inputs: Sequence[Node], dtype: DType, path: Path | None) -> Contraction:
        """The node that contracts a Program's inputs."""
        if len(inputs) != len(self.terms):
            raise NotationError(
                f"the subscripts have {len(self.terms)} terms, but {len(inputs)} operands were given"
            )
        hidden = [_hidden_axes(n, self.terms[n], one.rank) for n, one in enumerate(inputs)]
        numbers: dict[str, int] = {}

        def number(term: Term, hidden_axes: int) -> tuple[int, ...]:
            # Counted from the right, which is how broadcast axes line up.
            unfolded = [f"...{-axis}" for axis in range(hidden_axes, 0, -1)]
            names = [name for one in term for name in (unfolded if one == ELLIPSIS else [one])]
            return tuple(numbers.setdefault(name, len(numbers)) for name in names)

        terms = tuple(map(number, self.terms, hidden))
        output = number(self.output, max(hidden))
        if len(output) > MAX_RANK:
            raise NotationError(
                f"the result would have {len(output)} axes; the limit is {MAX_RANK}"
            )
        operands = tuple(range(len(inputs)))
        names = tuple(numbers)
        return Contraction(
            dtype, len(output), operands, terms=terms, output=output, names=names, path=path
        )


def parse_string(text: str) -> Subscripts:
    """Parse subscripts such as `"...ij,jk->...ik"`."""
    if len(text) > MAX_LENGTH:
        raise NotationError(f"the subscripts are {len(text)} long; the limit is {MAX_LENGTH}")
    caches.charge(len(text))
    terms: list[list[str]] = [[]]
    explicit = False
    column = 0
    while column < len(text):
        token = next((t for t in (ELLIPSIS, "->") if text.startswith(t, column)), text[column])
        if token in (",", "->") and not explicit:
            explicit = token == "->"
            terms.append([])
        elif token == ELLIPSIS or _is_label(token):
            terms[-1].append(token)
        elif not token.isspace():
            problem = _MISPLACED.get(token, "is not a letter")
            raise NotationError(
                f"{token!r} at column {column + 1} of the subscripts {reprlib.repr(text)} {problem}"
            )
        column += len(token)
    output = terms.pop() if explicit else None
    return _complete(terms, output, sorted({name for term in terms for name in term}))


def parse_interleaved(arguments: Sequence[Any]) -> tuple[Subscripts, tuple[Any, ...]]:
    """Split `a, [0, 1], b, [1, 2], [0, 2]` into subscripts and operands."""
    if len(arguments) < 2:
        raise NotationError(
            "einsum takes subscripts and then operands, or each operand and then its list of labels"
        )
    _check_count(len(arguments) // 2)
    count = len(arguments) // 2
    sublists = *arguments[1::2], *arguments[2 * count :]
    return _from_sublists(tuple(map(_read_sublist, sublists)), count), tuple(
        arguments[: 2 * count : 2]
    )


@budgeted(1024)
def _from_sublists(sublists: tuple[tuple[Any, ...], ...], count: int) -> Subscripts:
    terms = list(map(_name_labels, sublists))
    names = sorted({name for term in terms[:count] for name in term} - {ELLIPSIS}, key=int)
    return _complete(terms[:count], terms[count] if terms[count:] else None, names)


_MISPLACED = {
    ",": "is in the output, which is a single term",
    "->": "is a second arrow",
    ".": "is not part of an ellipsis '...'",
    "-": "is not part of an arrow '->'",
    ">": "is not part of an arrow '->'",
}


def _is_label(character: str) -> bool:
    # Path optimisers name labels by counting code points up from 'À', letters or not.
    return character.isalpha() or character >= "À"


def _read_sublist(sublist: Iterable[Any]) -> tuple[Any, ...]:
    try:
        # Room for an ellipsis, and for one too many. The list may be an endless iterator.
        given = islice(sublist, MAX_RANK + 2)
        return tuple([label if label is ... else operator.index(label) for label in given])
    except TypeError:
        raise OperandError(
            "the first argument is not a string, so each operand must be followed by a list of "
            f"integers and Ellipsis, not {reprlib.repr(sublist)}"
        ) from None


def _name_labels(labels: tuple[Any, ...]) -> list[str]:
    if len(labels) > MAX_RANK + (... in labels):
        raise NotationError(f"a list has too many labels; the limit is {MAX_RANK}")
    if any(label is not ... and abs(label) > MAX_LABEL for label in labels):
        raise NotationError(f"a label is too large; the limit is {MAX_LABEL}")
    if any(label is not ... and label < 0 for label in labels):
        raise NotationError(f"labels cannot be negative, as in {reprlib.repr(list(labels))}")
    return [ELLIPSIS if label is ... else str(label) for label in labels]


def _check_count(operands: int) -> None:
    if operands > MAX_OPERANDS:
        raise NotationError(f"there are {operands} operands; the limit is {MAX_OPERANDS}")


def _complete(terms: list[list[str]], output: list[str] | None, names: list[str]) -> Subscripts:
    _check_count(len(terms))
    caches.charge(_LABEL_BYTES * sum(map(len, terms)))
    for position, term in enumerate(terms):
        if term.count(ELLIPSIS) > 1:
            raise NotationError(f"the term for operand {position} has more than one ellipsis")
    uses = Counter(name for term in terms for name in term if name != ELLIPSIS)
    if output is None:
        output = [ELLIPSIS, *(name for name in names if uses[name] == 1)]
    for name, count in Counter(output).items():
        if count > 1:
            raise NotationError(f"the output has {name!r} more than once")
        if name != ELLIPSIS and name not in uses:
            raise NotationError(f"the output has label {name!r}, which no operand has")
    return Subscripts(tuple(map(tuple, terms)), tuple(output))


def _hidden_axes(position: int, term: Term, rank: int) -> int:
    """How many axes of an operand its ellipsis stands for."""
    labelled = len(term) - term.count(ELLIPSIS)
    if labelled > rank or (labelled < rank and ELLIPSIS not in term):
        raise NotationError(
            f"operand {position} has {rank} axes, but its term "
            f"{reprlib.repr(''.join(term))} has {labelled} labels"
        )
    return rank - labelled
