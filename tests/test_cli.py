"""The command line."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import einfuse as ef
from einfuse.cli import main, peers, timing
from einfuse.cli.case import Case


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr(timing, "QUIET_SECONDS", 0)
    # JAX would be left in 64-bit mode for other tests.
    monkeypatch.delitem(peers.LIBRARIES, "jax")

    def run(line):
        main(line.split())
        return capsys.readouterr().out

    return run


def test_bench(run, monkeypatch):
    monkeypatch.setitem(
        peers.LIBRARIES, "json", lambda *_: [("careless", lambda: np.zeros((9, 9)))]
    )
    monkeypatch.setitem(peers.LIBRARIES, "absent", None)
    printed = run("bench nij,njk n = 1,000 --dtype float32 i,k=9 j=1e1")
    assert printed.startswith("nij,njk->ik, float32")
    assert re.search(r"einfuse +[\d.]+ .?s +1.00x", printed)
    assert re.search(r"torch +[\d.]+ .?s", printed)
    assert re.search("careless +left out", printed)
    assert "not installed: absent" in printed


def test_bench_refuses_to_time_a_wrong_answer(run, monkeypatch, capsys):
    monkeypatch.setattr(ef, "einsum", lambda _, x: x.sum() + 1)
    with pytest.raises(SystemExit):
        run("bench i-> i=5")
    assert "is wrong" in capsys.readouterr().err


USERS_FILE = """
import itertools
import numpy as np
calls = itertools.count()
def smooth(u, weights, steps=1):
    for _ in range(steps):
        u[1:] += np.sort(u[:-1] * weights) / 8
    return {"total": u.sum(), "name": "u"}
def counting(x):
    return x + next(calls)
"""


@pytest.fixture
def users_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(USERS_FILE)


@pytest.mark.usefixtures("users_file")
def test_bench_takes_a_function(run):
    printed = run("bench mine.py:smooth 3000x3 weights=3x steps=1+1 --dtype float32")
    assert re.search(r"plain +[\d.]+ .?s\n +fused +[\d.]+ .?s", printed)
    assert re.search(r"flush.*mine.py, line 7 .*numpy.sort", printed)


@pytest.mark.usefixtures("users_file")
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("mine.py", "name a function too"),
        ("absent.py:smooth", "there is no file absent.py"),
        ("mine.py:rough", "mine.py has no function 'rough'"),
        ("mine.py:smooth 9x3", "smooth raised TypeError"),
        ("mine.py:smooth 9by3", "an argument raised SyntaxError"),
        ("mine.py:counting 9x", "counting gave other values when fused"),
    ],
)
def test_bench_says_what_is_wrong_with_a_function(run, capsys, words, message):
    with pytest.raises(SystemExit):
        run(f"bench {words}")
    assert message in capsys.readouterr().err


def test_explain(run):
    assert "lanes" in run("explain nij,njk->nik n=100000 i=4 j=4 k=4")
    assert ".entry" in run("explain ij->ji i,j=999 --target sm_80 --source ptx")


def test_info_and_clearing_the_cache(run, tmp_path, monkeypatch):
    monkeypatch.setenv("EINFUSE_CACHE_DIR", str(tmp_path))
    (tmp_path / "notes").write_text("not ours")
    assert "deleted 0 files" in run("cache clear")
    run("explain uvw->wu u=3 v=11 w=7")
    assert re.search(r"threads +\d+\nCUDA .*\ncache +[1-9]\d* files", run("info"))
    run("cache clear")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["notes"]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("benc", "invalid choice: 'benc'"),
        ("bench", "required: subscripts"),
        ("cache empty", "invalid choice: 'empty'"),
        ("info now", "unrecognised arguments: now"),
        ("bench ij i=2 j=2 --fast", "--fast"),
        ("bench i+j i=2 j=2", "'+' at column 2"),
        ("bench ...i i=2", "no '...'"),
        ("bench ij i=2", "no size is given for j"),
        ("bench ij i=2 j=2 k=2", "'k', which no operand has"),
        ("bench ij i=2 j=2 j=3", "two sizes"),
        *[(f"bench i {word}", repr(word)) for word in ("i=two", "i=-1", "i=0", "i=2.5", "i", "=3")],
        *[(f"bench i {word}", repr(word)) for word in ("i=2,3", "i=1.000", "i=1.25e1", ",=3")],
        ("bench i i=1e15", "this machine has"),
        ("bench i i=2 --dtype f4,,", "'f4,,'"),
        ("bench i i=2 --dtype real", "'real'"),
        ("bench i,j i,j=1e9", "this machine has"),
        ("explain i i=2 --target pentium", "no target 'pentium'"),
        ("explain i i=2 --source ptx", "not 'ptx'"),
    ],
)
def test_a_mistake_gets_one_line(run, capsys, line, complaint):
    with pytest.raises(SystemExit) as caught:
        run(line)
    (message,) = capsys.readouterr().err.splitlines()
    assert caught.value.code == 2
    assert complaint in message


def test_the_installed_command():
    command = [Path(sys.executable).with_name("einfuse"), "--version"]
    assert subprocess.check_output(command, text=True).split() == ["einfuse", ef.__version__]


def test_ways_to_write_sizes():
    case = Case.read("i,j,k,l->", ["i=1.5e3,j=1,500,", "k,l=1_500"], "f4")
    assert case.sizes == dict.fromkeys("ijkl", 1500)


@pytest.mark.parametrize(("word", "status"), [("info", "141"), ("--help", "0")])
def test_a_closed_pipe_ends_it_quietly(monkeypatch, capsys, word, status):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patched:
        patched.setattr(sys, "stdout", pipe)
        with pytest.raises(SystemExit, match=status):
            main([word])
    assert not capsys.readouterr().err
