"""A pytest plugin that makes a long run of the random tests, with one test item for each case.

So the count that pytest prints is of cases, they spread over every core, and the name of one that
fails or crashes its worker holds its seed. To run `test_values[seed1234]` again:

    .venv/bin/python -m pytest -p tests.fuzz.differential --seed 1234 --cases 1 'FILE::test_values[seed1234]'
"""

import random
from math import ceil, prod

import pytest
from hypothesis import given

from einfuse.execute import launcher, variants

SHARES = {
    "test_random.test_every_schedule_on_every_target": 30,
    "test_random.test_out_in_any_layout": 10,
    "test_random.test_kernels_with_variable_extents": 5,
    "test_random.test_gradients": 12,
    "test_resources.test_random_contractions_within_a_limit": 3,
    "test_generic.test_random_contractions": 15,
    "test_random_functions.test_values": 4,
    "test_random_functions.test_every_schedule_type_and_layout": 8,
    "test_random_functions.test_gradients_in_torch": 3,
    "test_random_functions.test_second_derivatives_on_our_tape": 1,
    "test_random_functions.test_forward_mode_and_vmap_in_torch": 1,
    "test_random_functions.test_gradients_in_jitted_jax": 1,
    "test_kernels.test_every_schedule": 3,
    "test_kernels.test_out_in_any_layout": 1,
    "test_kernels.test_kernels_with_variable_extents": 1,
    "test_kernels.test_fused_functions": 1.5,
    "test_kernels.test_first_and_second_derivatives": 0.5,
}
"""Each test's part of the cases."""


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, required=True, help="that of each test's first case")
    parser.addoption("--cases", type=int, required=True, help="the fewest to make in all")


def _share(function):
    return SHARES.get(f"{function.__module__.rpartition('.')[2]}.{function.__name__}")


@pytest.fixture(autouse=True)
def fuzz_seed(request):
    # The kernels of earlier cases would steer this one's, and then it could not be run alone.
    launcher.records.clear()
    variants.specialiser.cache_clear()
    return request.param


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    if share := _share(metafunc.function):
        forms = prod(len(mark.args[1]) for mark in metafunc.definition.iter_markers("parametrize"))
        first, cases = map(metafunc.config.getoption, ("seed", "cases"))
        seeds = range(first, first + ceil(cases * share / sum(SHARES.values()) / forms))
        metafunc.parametrize("fuzz_seed", seeds, indirect=True, ids="seed{}".format)


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if _share(item.function)]
    # Each stretch of the run, and each worker, gets some of everything.
    random.Random(0).shuffle(items)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test, finished = pyfuncitem.function.hypothesis, []
    fixed = {name: x for name, x in pyfuncitem.callspec.params.items() if name != "fuzz_seed"}

    @given(**test._given_kwargs)
    def run(**drawn):
        test.inner_test(**fixed, **drawn)
        finished.append(True)

    run.hypothesis.fuzz_one_input(random.Random(pyfuncitem.name).randbytes(1024))
    if not finished:
        pytest.skip("the test does not apply to this case")
    return True
