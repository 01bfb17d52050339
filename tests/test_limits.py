"""Input at each limit works, and input past it is refused, under a cap on memory and time."""

import itertools
import random

import numpy as np
import pytest

import einfuse as ef
from tests.fuzz import notations
from tests.support import run_python, slow

CAPPED = """
import itertools, resource
resource.setrlimit(resource.RLIMIT_DATA, ({megabytes} << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, ({seconds},) * 2)
x, ones = np.ones(2), np.ones([1] * 64)

def chain(count):
    return ef.einsum(*[item for n in range(count) for item in (np.eye(2), [n, n + 1])])

def repeated(count, step=ef.abs):
    def body(x):
        for _ in range(count):
            x = step(x)
        return x
    return ef.fuse(body)(x)

def nested(depth):
    rows = []
    for _ in range(depth):
        rows = [rows]
    return rows
"""


def run_capped(code, megabytes, seconds):
    prelude = CAPPED.format(megabytes=megabytes, seconds=seconds)
    # Each thread's stack and buffers count as data.
    return run_python(prelude + code, 10 * seconds, OMP_NUM_THREADS="1")


PAST = {
    "chain(4097)": "the limit is 4096",
    "ef.einsum(',' * 4096, x)": "the limit is 4096",
    "ef.einsum('i' * (2**20 + 1), x)": "the limit is 1048576",
    "ef.einsum('i' * 2**20, x)": "has 1048576 labels",
    "ef.einsum('i', *[x] * 10**6)": "the limit is 20000",
    "ef.einsum(*[x, [0]] * 10**6)": "the limit is 4096",
    "ef.einsum(x, itertools.count())": "the limit is 64",
    "ef.einsum(x, [10**5000])": "a label is too large",
    "ef.einsum(ones, range(64), x, [64])": "the limit is 64",
    "ef.einsum('...', nested(100_000))": "operand 0",
    "ef.stack([ones])": "the limit is 64",
    "ef.stack([x] * 10**6 + [[1, 1]])": "the limit is 20000",
    "ef.gather(ones, [[0]])": "the limit is 64",
    "ef.contract('A=' + 'B' * 4096, x, x)": "the limit is 4096",
    "ef.contract(' ' * (2**20 + 1), x, x)": "the limit is 1048576",
    "ef.inv(np.eye(257))": "256",
    "ef.sparse(np.ones(2**18 + 1))": "262,144",
}


def test_past_each_limit_the_refusal_is_quick_and_short():
    code = f"""
for call in {list(PAST)}:
    try:
        eval(call)
    except ef.EinfuseError as error:
        print(repr(error))
"""
    for message, expected in zip(
        run_capped(code, 800, 30).splitlines(), PAST.values(), strict=True
    ):
        assert expected in message
        assert len(message) < 300


@pytest.mark.parametrize(
    "check",
    [
        "ef.einsum('i,i' + ' ' * (2**20 - 3), x, x) == 2",
        "ef.einsum(ones, [..., *range(64)], range(63, -1, -1)).shape == ones.shape",
        pytest.param("(chain(4096) == np.eye(2)).all()", marks=slow),
        pytest.param("ef.einsum(','.join('i' * 4096), *[x] * 4096) == 2", marks=slow),
        "(repeated(30_000) == 1).all()",
        pytest.param("ef.stack([x] * 5000).sum() == 10_000", marks=slow),
    ],
)
def test_at_each_limit(check):
    assert run_capped(f"print({check})", 800, 120) == "True"


@pytest.mark.parametrize("target", ["avx2", "sm_80"])
def test_labels_and_names_reach_neither_code_nor_file_names(target, tmp_path, monkeypatch):
    monkeypatch.setenv("EINFUSE_CACHE_DIR", str(tmp_path))

    def telltale(telltale_argument):
        total = ef.zeros(3)
        ef.contract("Telltale_telltale1 += B_telltale1_j", total, telltale_argument)
        return ef.einsum("ж,жщ->щ", total, telltale_argument)

    a = np.ones((3, 70))
    for kernel in (
        ef.compile("жщ,ющ", a, a, target=target),
        ef.compile(telltale, a, target=target),
    ):
        source = kernel.source("llvm")
        assert source.isascii()
        assert "elltale" not in source
    assert all(set(path.name) <= set("0123456789abcdef") for path in tmp_path.glob("*/**/*"))


@pytest.mark.parametrize("name", notations.CHECKS)
def test_random_text_in_each_notation(name):
    generator, pieces = random.Random(0), notations.PIECES[name]
    short = itertools.product(pieces, repeat=3)
    for text in (*short, *(generator.choices(pieces, k=7) for _ in range(3000))):
        notations.CHECKS[name]("".join(text))
