"""Bad input raises at once, names its cause, and writes nothing."""

import numpy as np
import pytest

import einfuse as ef

A, B = np.ones((2, 3)), np.ones((3, 4))


@pytest.mark.parametrize(
    ("arguments", "options", "builtin", "message"),
    [
        (("ij,j$->i", A, B), {}, ValueError, r"'\$' at column 5"),
        (("ij,j1->i", A, B), {}, ValueError, "'1' at column 5 .* not a letter"),
        (("i..,jk", A, B), {}, ValueError, "not part of an ellipsis"),
        (("ij,jk-ik", A, B), {}, ValueError, "not part of an arrow"),
        (("ij,jk->i->k", A, B), {}, ValueError, "second arrow"),
        (("ij,jk->i,k", A, B), {}, ValueError, "single term"),
        (("...i...,jk", A, B), {}, ValueError, "more than one ellipsis"),
        (("ij,jk->ii", A, B), {}, ValueError, "'i' more than once"),
        (("ij,jk->iz", A, B), {}, ValueError, "'z', which no operand has"),
        (("ij->ij", A, B), {}, ValueError, "1 terms, but 2 operands"),
        (("ij",), {}, ValueError, "1 terms, but 0 operands"),
        (("ijl,jk->ik", A, B), {}, ValueError, "operand 0 has 2 axes, but its term 'ijl' has 3"),
        (
            ("ij,kj->ik", A, B),
            {},
            ValueError,
            r"'j' is 3 in operand 0 \(shape \(2, 3\)\) but 4 in operand 1",
        ),
        (("ii->i", np.ones((1, 3))), {}, ValueError, "'i' is 1 in operand 0 .* but 3 in operand 0"),
        ((A,), {}, ValueError, "subscripts and then operands"),
        ((A, "ij"), {}, TypeError, "list of integers"),
        ((A, [0, -1]), {}, ValueError, "negative"),
        (("i", np.array(["a"])), {}, TypeError, "operand 0 has type str"),
        (("i", np.array([1], object)), {}, TypeError, "operand 0 has type object"),
        (("i", np.array([1], "datetime64[s]")), {}, TypeError, "datetime64"),
        (("", None), {}, TypeError, "operand 0 has type object"),
        (("ij", [[1], [2, 3]]), {}, ValueError, "operand 0 is not an array"),
        (("i", np.ma.array([1, 2], mask=[0, 1])), {}, ValueError, "masked"),
        (
            ("i,", np.ones(2, np.uint8), 300),
            {"dtype": "uint8"},
            ValueError,
            "300 does not fit in uint8",
        ),
        (("ij,jk", A, B), {"dtype": "nonsense"}, TypeError, "nonsense"),
        (("ij,jk", A, B), {"dtype": np.float32}, TypeError, "operand 0 .* float64 to float32"),
        (("ij,jk", A, B.astype(int)), {"casting": "no"}, TypeError, "operand 1 .* casting='no'"),
        (("ij,jk", A, B), {"casting": "never"}, ValueError, "casting must be"),
        (("ij,jk", A, B), {"order": "X"}, ValueError, "order must be"),
        (("ij,jk", A, B), {"optimize": "fastest"}, ValueError, "optimize must be"),
        (("ij,jk", A, B), {"optimize": [(0, 2)]}, ValueError, r"step \(0, 2\)"),
        (("ij,jk", A, B), {"optimize": []}, ValueError, "uncontracted"),
        (("ij,jk", A, B), {"memory_limit": -1}, ValueError, "memory_limit"),
        (("i," * 5000, *[A] * 5001), {}, ValueError, "limit is 4096"),
    ],
)
def test_bad_calls(arguments, options, builtin, message):
    out = np.full((2, 4), 7.0)
    with pytest.raises(ef.EinfuseError, match=message) as raised:
        ef.einsum(*arguments, out=out, **options)
    assert isinstance(raised.value, builtin)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (
            np.zeros((4, 2)),
            ef.ShapeError,
            r"out has shape \(4, 2\), but the result has shape \(2, 4\)",
        ),
        (np.zeros((2, 4), np.float32), ef.DTypeError, "the result cannot be cast"),
        (np.frombuffer(bytes(64)).reshape(2, 4), ef.ReadOnlyError, "read-only"),
        (
            np.lib.stride_tricks.as_strided(np.zeros(4), (2, 4), (0, 8)),
            ef.ArgumentError,
            "share memory",
        ),
        ([[0.0] * 4] * 2, ef.OperandError, "must be an array, not list"),
    ],
)
def test_bad_out(out, error, message):
    ef.einsum("ij,jk->ik", A, B, out=np.empty((2, 4)))
    with pytest.raises(error, match=message):
        ef.einsum("ij,jk->ik", A, B, out=out)
    assert not np.any(out)


@pytest.mark.parametrize("length", [10**5, 10**7])
def test_a_result_too_large_for_memory_is_refused_before_compiling(length):
    line = np.broadcast_to(1.0, length)
    before = ef.cache_stats().compiled
    with pytest.raises(MemoryError, match="the result, of shape") as raised:
        ef.einsum("i,j,k->ijk", line, line, line)
    assert isinstance(raised.value, ef.EinfuseError)
    assert ef.cache_stats().compiled == before


def test_a_strategy_narrows_to_out_only_if_nothing_is_lost():
    out = np.array([0])
    assert ef.einsum("ij->i", [[1.5, 1.5]], out=out, optimize="greedy").tolist() == [3]
    with pytest.raises(ef.DTypeError, match="cannot be cast from float64 to int64"):
        ef.einsum("ij->i", [[1.5, 1.0]], out=out, optimize="greedy")
    assert out.tolist() == [3]
