"""Checks of both notations that hold for any text. With atheris, this module fuzzes one:

    .venv/bin/python -m tests.fuzz.notations einsum -max_total_time=60

A failure leaves its input in a file, which can be given in place of the time to run it again.
"""

import re
import sys

import numpy as np

from einfuse import NotationError, dtypes
from einfuse.program import graph, notation, statements

_TERM = r"[A-Z][a-z0-9]*(?:_[a-z0-9]+)*"


def check_einsum(text, hidden=1):
    """We take what NumPy takes and mean the same by it, and refuse only with a NotationError."""
    terms = text.partition("->")[0].split(",")
    ranks = [len(re.sub(r"[\s.]", "", term)) + hidden * ("..." in term) for term in terms]
    try:
        inputs = [graph.Input(dtypes.BY_NAME["int64"], rank) for rank in ranks]
        node = notation.parse_string(text).contract(inputs, inputs[0].dtype, None)
    except NotationError:
        node = None
    if sum(ranks) > 12 or len(terms) > 8 or not (text.isascii() and text.isprintable()):
        return
    generator = np.random.default_rng(0)
    operands = [generator.integers(-99, 99, [2] * rank) for rank in ranks]
    try:
        expected = np.einsum(text, *operands)
    except ValueError as error:
        # Only we sum an ellipsis that the output leaves out.
        if node is None or "no '...' ellipsis provided" in str(error):
            return
        raise
    assert node is not None
    pairs = [x for pair in zip(operands, map(list, node.terms), strict=True) for x in pair]
    np.testing.assert_array_equal(np.einsum(*pairs, list(node.output)), expected, strict=True)


def check_statement(text):
    """The parser takes just what the grammar does, and loses nothing of it."""
    bare = "".join(text.split())
    is_valid = re.fullmatch(rf"{_TERM}[-+]?=(?:{_TERM})+", bare) is not None
    try:
        parsed = statements.parse_statement(text)
    except NotationError:
        assert not is_valid
        return
    first, *rest = ("_".join([n, *t]) for n, t in zip(parsed.names, parsed.terms, strict=True))
    assert is_valid
    assert first + parsed.operator + "".join(rest) == bare


PIECES = {
    "einsum": ["i", "j", "k", "A", "z", ",", ",", "->", "...", " ", ".", "-", ">", "é"],
    "statement": ["A", "B2", "_i", "_j1", "_", "=", "+=", "-=", "+", " ", "\n", "x", "é"],
}
CHECKS = {"einsum": check_einsum, "statement": check_statement}


def main(name, *options):
    import atheris

    for module in (notation, statements):
        for function in vars(module).values():
            if hasattr(function, "__code__") and function.__module__ == module.__name__:
                atheris.instrument_func(function)
    pieces = PIECES[name]

    def run(data):
        CHECKS[name](data.decode(errors="surrogateescape"))
        # Raw bytes are seldom well formed.
        CHECKS[name]("".join(pieces[byte % len(pieces)] for byte in data))

    atheris.Setup([name, "-max_len=64", "-verbosity=0", "-print_final_stats=1", *options], run)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
