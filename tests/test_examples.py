"""The examples solve their problems, and agree with code that we did not write."""

import numpy as np
import pytest
import torch

from examples import digits, equivariant, poisson


def test_poisson_agrees_with_scikit_fem():
    assert poisson.distance_from_scikit_fem(4) < 1e-10


def test_poisson_is_real_and_in_double_precision():
    arrays = [x for x in vars(poisson.Space(2, 4)).values() if isinstance(x, np.ndarray)]
    assert {x.dtype.name for x in arrays if x.dtype.kind not in "bi"} == {"float64"}


@pytest.mark.parametrize("order", [1, 3])
def test_poisson_converges_at_the_expected_order(order):
    assert np.log2(poisson.error(4, order) / poisson.error(8, order)) == pytest.approx(
        order + 1, abs=0.25
    )


@pytest.mark.filterwarnings("ignore")
def test_the_convolution_matches_e3nn_and_trains():
    torch.set_default_dtype(torch.float64)
    try:
        differences, losses = equivariant.main(channels=4, steps=40)
    finally:
        torch.set_default_dtype(torch.float32)
    assert max(differences) < 1e-10
    assert losses[-1] < losses[0] / 10


def test_a_torch_network_goes_on_training_here():
    difference, before, after = digits.main(epochs=5)
    assert difference < 1e-5
    assert after > max(before, 0.85)
