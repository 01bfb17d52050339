"""A seeded sample of random functions, run plain and fused. `make fuzz` runs many more."""

import pytest

from tests.fuzz.bodies import failure, random_case

CASES = {"numpy": 60, "torch": 40, "tensor": 10, "standard": 15, "jax": 10}


@pytest.mark.parametrize(
    ("library", "seed"),
    [(library, seed) for library, count in CASES.items() for seed in range(count)],
)
def test_a_fused_function_does_what_the_plain_one_does(library, seed):
    if report := failure(random_case(seed, library), compiles=True):
        pytest.fail(report, pytrace=False)
