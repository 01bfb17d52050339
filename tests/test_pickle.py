"""Kernels and fused functions can be sent to other processes."""

import pickle
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch

import einfuse as ef
from tests import stored
from tests.support import run_python

scale = 2.0


@ef.fuse
def scaled_squares(x, power=2):
    return scale * ef.einsum("ni->n", x**power)


def again(item):
    return pickle.loads(pickle.dumps(item))


def test_a_fused_function_goes_by_name():
    assert again(scaled_squares)(np.ones((2, 3))).tolist() == [6, 6]
    assert again(ef.fuse(ef.exp))(np.zeros(1)) == 1


@pytest.mark.parametrize("make", [np.ones, torch.ones])
def test_a_frozen_function_keeps_what_it_captured(make, monkeypatch):
    frozen = ef.compile(scaled_squares, make((2, 3)), power=3)
    monkeypatch.setitem(globals(), "scale", 5.0)
    assert again(again(frozen))(make((4, 3)), power=3).tolist() == [6] * 4


def test_a_kernel_leaves_its_examples_and_its_code_behind():
    a = np.random.default_rng(0).random((500, 40, 40)).mT
    kernel = ef.compile(a, [0, 1, 2], a, [0, 2, 3], [0, 1, 3], dtype="complex128", schedule="tiles")
    assert len(pickle.dumps(kernel)) < 1000
    assert again(kernel).explain() == kernel.explain()
    np.testing.assert_array_equal(again(kernel)(a, a), kernel(a, a), strict=True)


def test_another_process_compiles_for_itself(tmp_path):
    offset = np.arange(3.0)
    fused = ef.fuse(lambda x: ef.einsum("ni->i", x) + offset)
    sent = fused, ef.compile(fused, np.ones((9, 3))), ef.compile("ni->i", np.ones((9, 3)))
    (tmp_path / "sent").write_bytes(cloudpickle.dumps(sent))
    code = f"""
    import pickle
    *_, kernel = sent = pickle.load(open({str(tmp_path / "sent")!r}, "rb"))
    print([f(np.ones((2, 3))).tolist() for f in sent], kernel.explain().splitlines()[0])
    """
    printed = run_python(code, EINFUSE_TARGET="sse2", EINFUSE_NUM_THREADS="1")
    assert printed == f"{[[2.0, 3.0, 4.0]] * 2 + [[2.0] * 3]} target sse2, up to 1 threads"


def test_a_stored_kernel_opens():
    stored = (
        b"ceinfuse.kernel\nmake_kernel\n((Vii\nceinfuse.kernel\nOutline\n)\x81(dVdtype\nVint8\nsVshape\n"
        b"(I2\nI2\ntsVstrides\n(I2\nI1\ntsbt(d(NNNttR."
    )
    kernel = pickle.loads(stored)
    assert kernel(np.eye(3)) == 3
    assert "stage 1" in kernel.explain()


def test_a_frozen_function_explains_itself_without_its_examples():
    frozen = ef.compile(scaled_squares, np.empty((10_000_000, 3)))
    assert again(frozen).explain() == frozen.explain()


def test_a_path_travels_in_place_of_its_optimiser():
    operands = np.ones(50), np.ones((50, 60)), np.ones((60, 70))
    kernel = ef.compile("i,ij,jk->k", *operands, optimize=lambda *_: [(1, 2), (0, 1)])
    assert again(kernel).explain() == kernel.explain()
    assert kernel.explain() != ef.compile("i,ij,jk->k", *operands).explain()


def test_what_the_first_release_stored_opens(monkeypatch):
    loaded = pickle.loads((Path(__file__).parent / "data/0.1.0.pickle").read_bytes())
    fresh, (x, rows) = stored.samples(), stored.arguments()
    for name in ("tensor", "bfloat16", "variable"):
        assert repr(loaded[name]) == repr(fresh[name])
    assert loaded["functions"] == {name: getattr(ef, name) for name in loaded["functions"]}
    assert (
        loaded["module"](x).tolist() == loaded["method"](x).tolist() == fresh["module"](x).tolist()
    )
    assert np.array_equal(loaded["sparse"], stored.TURN)
    assert "stream" in loaded["kernel"].explain()
    assert np.array_equal(loaded["kernel"](x.T, x), x.T @ x)
    assert np.array_equal(loaded["fused"](x, rows), stored.operator(x, rows))

    expected = stored.operator(x, rows, power=3)
    monkeypatch.setattr(stored, "SCALE", 5.0)
    monkeypatch.setattr(stored, "OFFSET", np.ones(3))
    for frozen in (again(loaded["frozen"]), loaded["frozen"], again(loaded["frozen"])):
        assert np.array_equal(frozen(x, rows, power=3), expected)
