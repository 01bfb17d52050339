"""The generic kernel, and when a call leaves it for one of its own."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import einfuse as ef
from einfuse.execute import launcher, warmup
from einfuse.execute.binding import Options
from einfuse.execute.variants import Learner
from einfuse.planning.target import TARGETS
from tests.strategies import contractions
from tests.support import (
    LAYOUTS,
    assert_matches,
    laid_out,
    random_values,
    run_python,
    shaped_like,
    site_for,
)

TYPES = ["bool", "int8", "uint64", "float32", "float64", "complex64", "complex128"]


@pytest.fixture(autouse=True)
def _in_a_rush(monkeypatch):
    monkeypatch.setattr(warmup, "RUSH_CALLS", 0)
    yield
    launcher.records.clear()


def on_generic(subscripts, operands, out=None, target=None):
    """The result, or None if that took another kernel."""
    site = replace(site_for(subscripts, len(operands)), options=Options(target))
    with (
        patch.object(warmup, "COMPILE_CYCLES", 1 << 60),
        patch.object(Learner, "has", return_value=False),
        patch.object(warmup, "bind", side_effect=LookupError),
    ):
        try:
            return site(tuple(operands), out)
        except LookupError:
            return None


@given(
    contractions(),
    st.sampled_from(TYPES),
    st.sampled_from(LAYOUTS),
    st.sampled_from(list(TARGETS)),
    st.sampled_from([None, *LAYOUTS[:-1]]),
)
def test_random_contractions(case, dtype, layout, target, out_layout):
    generator = np.random.default_rng(case.seed)
    operands = [
        laid_out(generator, random_values(generator, s, dtype), layout) for s in case.shapes
    ]
    result = on_generic(case.subscripts, operands, target=shaped_like(target))
    assume(result is not None)
    if out_layout:
        out = laid_out(generator, np.ones_like(result), out_layout)
        result = on_generic(case.subscripts, operands, out, shaped_like(target))
        assume(result is not None)
    assert_matches(result, case.subscripts, operands)


@pytest.mark.parametrize("dtype", TYPES)
def test_many_blocks_into_a_strided_out(dtype):
    generator = np.random.default_rng(0)
    operands = [
        laid_out(generator, random_values(generator, shape, dtype), "reversed")
        for shape in [(2, 13, 21, 37, 9), (9, 2, 131, 37)]
    ]
    out = laid_out(generator, np.ones((131, 21, 2, 13), dtype), "gapped")
    assert on_generic("bijkl,lbmk->mjbi", operands, out) is out
    assert_matches(out, "bijkl,lbmk->mjbi", operands)


def test_a_long_single_precision_sum_is_left_to_a_kernel_that_adds_in_blocks():
    operands = [np.full(3_000_000, 0.1, np.float32), np.ones(3_000_000, np.float32)]
    assert on_generic("i,i->", operands) is None
    assert ef.einsum("i,i->", *operands) == pytest.approx(300_000, 1e-5)


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_call_is_compiled_once_it_has_cost_as_much(kind, monkeypatch):
    monkeypatch.setattr(warmup, "COMPILE_CYCLES", 400_000)
    a, counts = kind(np.ones((5, 7, 3 if kind is np.asarray else 4))), []
    for _ in range(120):
        before = ef.cache_stats().compiled
        assert (ef.einsum("xyz,wyz->wx", a, a) == 7 * a.shape[2]).all()
        counts.append(ef.cache_stats().compiled - before)
    assert sum(counts) == 1
    assert counts.index(1) > 30


def test_a_costly_call_is_compiled_at_once():
    a, before = np.ones((3, 3, 400_000)), ef.cache_stats().compiled
    ef.einsum("pqn,rqn->rpn", a, a)
    assert ef.cache_stats().compiled == before + 1


def test_only_a_rush_starts_on_it(tmp_path):
    code = """
    import itertools
    from einfuse.execute import warmup
    warmup.RUSH_GAP_SECONDS = {}
    a = np.ones((2, 3, 4))
    for output in itertools.permutations("ijl"):
        assert (ef.einsum("ijk,lk->" + "".join(output), a, np.ones((5, 4))) == 4).all()
    print(ef.cache_stats().compiled)
    """
    in_a_rush = int(run_python(code.format(1000), EINFUSE_CACHE_DIR=str(tmp_path / "rush")))
    at_leisure = int(run_python(code.format(0), EINFUSE_CACHE_DIR=str(tmp_path / "slow")))
    assert (in_a_rush, at_leisure) == (3, 6)
