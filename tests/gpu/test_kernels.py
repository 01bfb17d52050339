"""The GPU's kernels on random contractions and fused functions, with threads in several orders."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

import einfuse as ef
from einfuse.planning.gpu import kernels
from einfuse.planning.gpu.schedules import GPU_SCHEDULES
from tests.gpu.support import download, in_every_order, needs_standin, small_gpu, upload
from tests.programs import OURS, RandomFunction
from tests.strategies import batches_of_small_problems, contractions, matrix_products
from tests.support import LAYOUTS, assert_matches, laid_out, schedules_used, site_for
from tests.test_random_functions import fewer, gradients, loss, second_gradients, seeds

pytestmark = pytest.mark.usefixtures("traced")

ALIGNED = [layout for layout in LAYOUTS if layout != "unaligned"]
cases = contractions(layouts=ALIGNED, largest=60_000)


SUITED = {
    "thread": batches_of_small_problems(layouts=ALIGNED),
    "cublas": matrix_products(ALIGNED),
}
"""Cases for the schedules that do not apply to every contraction."""


def run_forced(case, schedule, tight):
    """Checks the values, and gives the schedules that ran."""
    operands = case.operands()
    site, uploaded = (
        site_for(case.subscripts, len(operands), None, schedule),
        tuple(map(upload, operands)),
    )
    with small_gpu(tight):
        assert_matches(in_every_order(partial(site, uploaded)), case.subscripts, operands)
        return schedules_used(site, uploaded)


@pytest.mark.parametrize("schedule", GPU_SCHEDULES)
@given(case=cases, tight=st.booleans())
def test_every_schedule(schedule, case, tight):
    used = run_forced(case, schedule, tight)
    assert schedule in used or schedule in SUITED or any(0 in shape for shape in case.shapes)


@pytest.mark.parametrize("schedule", SUITED)
@fewer
@given(data=st.data())
def test_a_schedule_on_what_it_suits(schedule, data):
    case = data.draw(SUITED[schedule])
    assert schedule in run_forced(case, schedule, False) or any(0 in shape for shape in case.shapes)


@fewer
@given(case=cases, layout=st.sampled_from(ALIGNED[:-1]), schedule=st.sampled_from(GPU_SCHEDULES))
def test_out_in_any_layout(case, layout, schedule):
    operands = case.operands()
    fresh = np.asarray(ef.einsum(case.subscripts, *operands))
    out = upload(laid_out(np.random.default_rng(case.seed), np.ones_like(fresh), layout))
    with small_gpu():
        site = site_for(case.subscripts, len(operands), None, schedule)
        assert site(tuple(map(upload, operands)), out) is out
    assert_matches(download(out), case.subscripts, operands)


@fewer
@given(case=contractions(layouts=ALIGNED, largest=10_000), schedule=st.sampled_from(GPU_SCHEDULES))
@patch("einfuse.execute.variants.LARGE_EXTENT", 1)
def test_kernels_with_variable_extents(case, schedule):
    site = site_for(case.subscripts, len(case.shapes), None, schedule)
    generator = np.random.default_rng(case.seed)
    extents = {extent for shape in case.shapes for extent in shape}
    with small_gpu():
        for _ in range(3):
            moved = {
                n: n if n < 2 else max(round(n * generator.uniform(0.4, 1.6)), 2) for n in extents
            }
            shapes = [tuple(moved[n] for n in shape) for shape in case.shapes]
            operands = replace(case, shapes=shapes).operands()
            assert_matches(download(site(tuple(map(upload, operands)))), case.subscripts, operands)


def on_gpu(function):
    """The random function, with the indices and constants that it captures on the GPU too."""
    library = type(OURS)(**vars(OURS))
    library.constant = lambda x: upload(np.asarray(x))
    library.gather = lambda x, indices: ef.gather(x, upload(indices))
    library.scatter_add = lambda x, indices, size: ef.scatter_add(x, upload(indices), size=size)
    note(function)
    return partial(function, library)


@settings(max_examples=settings().max_examples * 3 // 2)
@given(seeds, st.sampled_from([None, *GPU_SCHEDULES]))
def test_fused_functions(seed, schedule):
    function = RandomFunction(seed)
    inputs = list(map(upload, function.inputs))
    with small_gpu(seed % 2):
        kernel = ef.compile(on_gpu(function), *inputs, schedule=schedule)
        ours = in_every_order(partial(kernel, *inputs))
    function.check(ours)


@fewer
@given(seeds)
def test_first_and_second_derivatives(seed):
    function = RandomFunction(seed, 3)
    variables = [ef.variable(upload(x)) for x in function.inputs]
    with small_gpu(seed % 2):
        ours = ef.grad(loss(ef.fuse(on_gpu(function))(*variables), ef.sin), variables)
        second = ef.grad(loss(ours, ef.sin), variables)
    function.check([download(x.detach()) for x in ours], gradients)
    function.check([download(x.detach()) for x in second], second_gradients)


@needs_standin
def test_the_emulator_shows_a_missing_barrier():
    matrix = upload(np.arange(67.0 * 131).reshape(67, 131))
    transpose = partial(site_for("ij->ji", 1, None, "block"), (matrix,))
    with (
        patch.object(kernels, "_with_barriers", lambda stage: stage),
        pytest.raises(AssertionError, match="race"),
    ):
        in_every_order(transpose)
