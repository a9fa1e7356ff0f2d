"""The rules by which a channel array is laid along an input."""

from fractions import Fraction

import numpy as np
import pytest

import cudnn_act as ca
from testkit import oracle
from testkit.helpers import normal

X = (2, 3, 4, 5)


@pytest.mark.parametrize(
    ("x_shape", "given", "axis", "meant"),
    [
        (X, (), 1, ()),
        (X, (1, 1, 1, 1, 1, 1), 9, ()),
        (X, (3,), 1, (3, 1, 1)),
        (X, (3, 1, 1), 1, (3, 1, 1)),
        (X, (1, 3), 1, (3, 1, 1)),
        (X, (12,), 1, (3, 4, 1)),
        (X, (3, 4), 1, (3, 4, 1)),
        (X, (60,), 1, (3, 4, 5)),
        (X, (3, 1, 4, 1, 5), 1, (3, 4, 5)),
        (X, (6,), 0, (2, 3, 1, 1)),
        (X, (5,), -1, (5,)),
        (X, (20,), -2, (4, 5)),
        (X, (2, 1, 1, 5), 1, (2, 1, 1, 5)),
        (X, (3, 1, 1, 1), 1, (3, 1, 1)),
        ((3, 3), (3, 1), 1, (3, 1)),  # x's rank, so NumPy's rule comes first
        ((4, 6), (6,), 1, (6,)),
        ((7,), (7,), 1, (7,)),
        ((2, 1, 4), (4,), 1, (4,)),
        ((2, 0, 4), (0,), 1, (0, 1)),
    ],
)
def test_the_first_rule_that_fits_decides(x_shape, given, axis, meant):
    x, w, dy = normal(x_shape, "f8"), normal(given, "f8", 1), normal(x_shape, "f8", 2)
    spread = w.reshape(meant)
    np.testing.assert_array_equal(ca.scale_shift(x, w, axis=axis), x * spread)
    np.testing.assert_array_equal(ca.scale_shift(x, bias=w, axis=axis), x + spread)
    np.testing.assert_array_equal(ca.prelu(x, w, axis), np.where(x > 0, x, x * spread))
    expected = np.zeros(w.size)
    np.add.at(expected, np.broadcast_to(np.arange(w.size).reshape(meant), x_shape), x * dy)
    got = ca.scale_shift.backward(dy, x, w, axis=axis, wrt="weights")
    np.testing.assert_allclose(got, expected.reshape(given), rtol=1e-13, strict=True)


@pytest.mark.parametrize(
    ("given", "axis"),
    [((4,), 1), ((5,), 1), ((4, 3), 1), ((3, 20), 1), ((3,), 4), ((3,), -5), ((2, 3, 4, 5, 2), 0)],
)
def test_an_array_that_fits_no_rule_is_refused_with_both_shapes(given, axis):
    with pytest.raises(ValueError) as caught:
        ca.scale_shift(np.ones(X), np.ones(given), axis=axis)
    assert f"weights of shape {given} does not fit x of shape {X}" in str(caught.value)


def test_a_channel_array_never_enlarges_x():
    with pytest.raises(ValueError, match="does not fit"):
        ca.prelu(np.ones((1, 3)), np.ones((2, 3)))


def test_a_strided_flat_channel_array_is_split_without_a_copy():
    x, w = normal(X), normal(24, seed=1)[::-2]
    np.testing.assert_array_equal(ca.scale_shift(x, w), x * w.reshape(3, 4, 1))


@pytest.mark.slow_on_opencl
@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_scale_shift_rounds_once_to_the_arithmetic_and_once_to_the_result(rig, dtype):
    x, w, b = normal(X, dtype), normal(3, "f8", 1), normal((3, 4), np.float16, 2)
    wide = np.float64 if dtype == np.float64 else np.float32
    fraction = np.frompyfunc(lambda value: Fraction(float(value)), 1, 1)
    exact = fraction(x) * fraction(w.astype(wide))[:, None, None] + fraction(b)[:, :, None]
    assert oracle.ulps(rig.run(ca.scale_shift, x, w, b), exact.astype("f8")).max() <= 1
    if dtype != np.float64:
        np.testing.assert_array_equal(ca.scale_shift(x, w, b), exact.astype(wide).astype(dtype))


def test_scale_shift_needs_something_to_apply():
    with pytest.raises(TypeError, match="weights, a bias or both"):
        ca.scale_shift(np.ones(3))


@pytest.mark.parametrize("axis", [1.5, "1", None, True])
def test_an_axis_must_be_an_integer(axis):
    with pytest.raises(TypeError, match="axis must be an integer"):
        ca.prelu(np.ones(X), np.ones(3), axis)
