"""The gradient from the result alone, as after a forward pass in place."""

import numpy as np
import pytest

import cudnn_act as ca
from cudnn_act import compat
from testkit import oracle
from testkit.helpers import assert_same_bits, normal

MODES = (
    *("identity", "relu", "relu6", "clipped_relu", "leaky_relu", "thresholded_relu", "clip"),
    *("sigmoid", "tanh", "hardsigmoid", "elu", "celu", "selu", "softplus"),
)
X, DY = 2 * normal((6, 50)), normal((6, 50), seed=1) / 8


@pytest.mark.parametrize("mode", MODES)
def test_it_is_the_gradient_on_every_backend_and_layout(rig, mode):
    act = ca.ActivationDescriptor(mode)
    for x, dy in (X, DY), (X[:, ::2], DY[:, ::2]):
        want, y = dy * oracle.slope(mode, x), rig.put(x)
        act(y, out=y)
        for arrays in (None, y), (y, y), (y[:], y):
            np.testing.assert_allclose(rig.get(act.backward(rig.put(dy), *arrays)), want, atol=1e-6)
        assert_same_bits(rig.run(act.backward, dy, None, act(x)), act.backward(dy, None, act(x)))


@pytest.mark.parametrize(
    ("mode", "parameters"),
    [
        ("clip", (-0.3, 0.7)),
        ("clipped_relu", (0.1,)),
        ("leaky_relu", (0.0,)),
        ("hardsigmoid", (-0.3, 0.2)),
        ("elu", (0.0,)),
        ("elu", (1.3,)),
        ("celu", (-9.0,)),
        ("selu", (0.5, -2.0)),
        ("softplus", (-0.5,)),
    ],
)
@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_other_parameters_and_results_that_were_rounded(mode, parameters, dtype):
    """A ceiling of 0.1 is stored as a 16-bit number below it, and still means a clipped value."""
    act, x = ca.ActivationDescriptor(mode, *parameters), np.arange(-6.375, 6, 0.75).astype(dtype)
    got, want = (act.backward(np.ones_like(x), *a).astype("f8") for a in ((None, act(x)), (x,)))
    eps = 2.0 ** -{2: 7, 4: 23, 8: 52}[dtype.itemsize]
    np.testing.assert_allclose(got, want, rtol=0, atol=4 * eps)


def test_the_sigmoid_in_place_has_the_same_gradient_everywhere(rig):
    y, ones = rig.put(np.float32([-2, 0, 3])), rig.put(np.ones(3, "f4"))
    ca.ActivationDescriptor("sigmoid")(y, out=y)
    dx = compat.activation_backward(y, y, ones, compat.CUDNN_ACTIVATION_SIGMOID)
    np.testing.assert_allclose(rig.get(dx), [0.105, 0.25, 0.045], atol=5e-4)


@pytest.mark.parametrize(
    ("mode", "parameters"),
    [
        *((mode, ()) for mode in ca.ActivationMode if mode not in MODES),
        *((mode, (-0.5,)) for mode in ("leaky_relu", "elu", "selu", "thresholded_relu")),
    ],
)
def test_a_result_that_does_not_determine_the_gradient_is_refused(mode, parameters):
    act, out = ca.ActivationDescriptor(mode, *parameters), np.zeros_like(X)
    for x in None, X:
        with pytest.raises(ValueError, match=r"not enough for its gradient|from its result alone"):
            act.backward(DY, x, X, out)
    assert not out.any()


def test_an_input_that_the_result_has_partly_overwritten_is_refused():
    act, memory = ca.ActivationDescriptor("relu"), np.ones(5)
    with pytest.raises(ValueError, match="y overlaps x"):
        act.backward(np.ones(4), memory[1:], memory[:4])
    with pytest.raises(TypeError, match="got neither"):
        act.backward(np.ones(4), None)
