"""`ca.Layer`."""

import copy

import numpy as np
import pytest

import cudnn_act as ca
from testkit.helpers import assert_same_bits, normal

X, W = normal((2, 3, 4, 4)), normal(3, seed=1)


@pytest.mark.parametrize(
    ("name", "parameters", "expected"),
    [
        ("Celu", {"alpha": 2.0}, lambda: ca.celu(X, 2.0)),
        ("HardSigmoid", {}, lambda: ca.hardsigmoid(X, 0.2, 0.5)),
        ("Selu", {}, lambda: ca.selu(X, 1.67326319217681884765625, 1.05070102214813232421875)),
        ("ThresholdedRelu", {}, lambda: ca.thresholded_relu(X, 1.0)),
        ("TanH", {}, lambda: ca.tanh(X)),
        ("AbsVal", {}, lambda: abs(X)),
        ("BNLL", {}, lambda: ca.softplus(X)),
        ("ReLU6", {}, lambda: ca.relu6(X)),
        ("GeluApproximation", {}, lambda: ca.gelu(X, "tanh")),
        ("Gelu", {"approximate": "tanh"}, lambda: ca.gelu(X, "tanh")),
        ("Power", {"exponent": 2, "shift": 1}, lambda: (X + 1) ** 2),
        ("PReLU", {"slope": W}, lambda: ca.prelu(X, W, 1)),
        ("PRelu", {"slope": W}, lambda: ca.prelu(X, W, 1)),
        ("ChannelsPReLU", {"slope": 0.5}, lambda: ca.leaky_relu(X, 0.5)),
        ("Scale", {"bias": W.tolist()}, lambda: X + W[:, None, None]),
        ("scale_shift", {"weights": X[0, 0], "axis": 2}, lambda: X * X[0, 0]),
    ],
)
def test_a_layer_is_made_by_any_of_its_names(name, parameters, expected):
    assert_same_bits(ca.Layer(name, **parameters).forward(X), expected())


def test_a_layer_copies_its_weights_from_any_device_and_runs_on_any(rig):
    host = normal(6, seed=1)[::-2]
    weights = rig.put(host)
    layer = ca.Layer("Scale", weights=weights, bias=W)
    ca.scale_shift(weights, 0.0, out=weights)
    assert_same_bits(rig.run(layer, X), ca.scale_shift(X, host, W))
    assert_same_bits(layer(X), ca.scale_shift(X, host, W))
    got = rig.run(layer.backward, X, X, wrt=("x", "bias"))
    np.testing.assert_array_equal(got[0], X * host[:, None, None])
    np.testing.assert_allclose(got[1], X.sum((0, 2, 3)), rtol=1e-5)


@pytest.mark.simulated
def test_weights_are_uploaded_once_per_device_and_are_ready_for_any_stream(machine):
    from testkit.rigs import CudaRig

    rig, layer = CudaRig(), ca.Layer("PReLU", slope=W)
    for device in (0, 1):
        with rig.cupy.cuda.Device(device):
            x, before = rig.put(X), machine.calls["memcpyAsync"]
            layer(x)
            with rig.cupy.cuda.Stream(non_blocking=True):
                y = layer(x)
                assert machine.calls["memcpyAsync"] == before + 1
                assert_same_bits(rig.get(y), ca.prelu(X, W))


def test_closing_a_layer_does_not_disturb_its_queued_work(cuda):
    x, stream = cuda.put(X), cuda.cupy.cuda.Stream(non_blocking=True)
    with ca.Layer("PReLU", slope=W) as layer:
        layer(x)
        with stream:
            y = layer(x)
    others = [cuda.put(W * 0) for _ in range(8)]
    with stream:
        assert_same_bits(cuda.get(y), ca.prelu(X, W))
    assert not any(cuda.get(other).any() for other in others)


def test_a_bare_scale_layer_takes_its_weights_as_a_second_input():
    layer = ca.Layer("Scale", axis=1)
    assert_same_bits(layer.forward(X, W), ca.scale_shift(X, W))
    assert layer.backward(X, X, W, wrt="weights").shape == (3,)
    with pytest.raises(TypeError, match=r"inputs \(x, weights\), got 1"):
        layer.forward(X)


def test_a_layer_may_have_several_inputs():
    assert_same_bits(ca.Layer("Where")(X > 0, X, 0.0), ca.relu(X))
    assert_same_bits(ca.Layer("SwiGLU")(X, X), ca.swiglu(X, X))


def test_flops_grow_with_the_shape_and_the_formula():
    assert ca.Layer("Scale", weights=W, bias=W).flops((2, 3, 5)) == 60
    assert ca.Layer("Relu").flops((10,)) < ca.Layer("Gelu").flops((10,))
    assert ca.Layer("Gelu").flops((1 << 40,)) == ca.Layer("Gelu").flops((1,)) << 40


@pytest.mark.parametrize(
    ("shape", "error"),
    [(None, TypeError), ((None, 3), TypeError), (("N", 3), TypeError), ((-1, 3), ValueError)],
    ids=str,
)
def test_flops_need_a_shape_whose_sizes_are_known(shape, error):
    with pytest.raises(error, match="shape must be") as caught:
        ca.Layer("Relu").flops(shape)
    assert repr(shape) in str(caught.value)


@pytest.mark.parametrize(
    ("name", "parameters", "error", "message"),
    [
        ("Conv", {}, ValueError, "no layer 'Conv'"),
        (ca.relu, {}, TypeError, "must be a string"),
        ("PReLU", {}, TypeError, "slope"),
        ("PReLU", {"slope": np.ones(3, int)}, TypeError, "astype"),
        ("PReLU", {"slope": W, "axis": 0.5}, TypeError, "axis"),
        ("Celu", {"alpha": 0}, ValueError, "alpha"),
        ("Celu", {"alpha": W}, TypeError, "alpha"),
        ("Celu", {"beta": 1}, TypeError, "beta"),
    ],
)
def test_a_bad_layer_is_refused_at_once(name, parameters, error, message):
    with pytest.raises(error, match=message):
        ca.Layer(name, **parameters)


def test_a_parameter_without_a_default_can_be_fixed(rig):
    x, alpha = np.float32([[-1.26, 0.5, 300]]), np.float32([0.5, 1, 2])
    for layer, want in [
        (ca.Layer("Cast", dtype="float16"), x.astype("f2")),
        (ca.Layer("quantize", scale=alpha), np.int8([[-3, 0, 127]])),
        (ca.Layer("Max", b=0.0), np.maximum(x, 0)),
        (ca.Layer("snake", alpha=alpha), x + np.sin(alpha * x) ** 2 / alpha),
    ]:
        got = rig.run(layer.forward, x)
        assert got.dtype == want.dtype
        np.testing.assert_allclose(got, want, rtol=1e-6)


def test_a_layer_has_a_descriptors_lifetime():
    with ca.Layer("PReLU", slope=W) as layer, pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(layer)
    assert layer.closed
    with pytest.raises(ca.ClosedError, match="Layer is closed"):
        layer.forward(X)
