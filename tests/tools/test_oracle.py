"""The float64 oracle agrees with the definitions in mpmath, so it can judge float32."""

import mpmath as mp
import numpy as np
import pytest

import cudnn_act as ca
from testkit import oracle

POINTS = np.float32([1e-30, 1e-8, 0.3, 0.77, 1.9, 2.7, 4.1, 9.5, 14.2, 33, 87, 104, 1e6])
POINTS = np.concatenate([POINTS, -POINTS])


def test_it_covers_every_activation():
    assert {*oracle.ACTIVATIONS} == {*ca.ActivationMode, "gelu_tanh"}


@pytest.mark.parametrize("name", oracle.ACTIVATIONS)
def test_its_values_and_slopes_are_the_definitions(name):
    with mp.workdps(400):
        step = mp.mpf(10) ** -60
        values = [oracle.exact(name, x, np.float32) for x in POINTS.tolist()]
        ahead = [oracle.exact(name, x + step, np.float32) for x in POINTS.tolist()]
        slopes = [(after - before) / step for before, after in zip(values, ahead, strict=True)]
    for got, want in (oracle.value(name, POINTS), values), (oracle.slope(name, POINTS), slopes):
        np.testing.assert_allclose(got, [float(w) for w in want], rtol=1e-12, atol=1e-100)


def test_it_counts_ulps():
    got = np.float32([1 + 2**-23, 3 * 2.0**-149, np.inf, np.nan, np.nan, np.inf, 0])
    want = np.array([1, 2.0**-149, 1e39, np.nan, 1, 1, np.nan])
    assert oracle.ulps(got, want).tolist() == [1, 2, 0, 0, np.inf, np.inf, np.inf]
