"""`blend=(a, b)`: out = a * result + b * out."""

import numpy as np
import pytest

import cudnn_act as ca
from testkit import oracle
from testkit.helpers import normal
from testkit.rigs import CudaRig

X, DY, OLD = (normal((3, 5, 7), seed=seed) for seed in range(3))


def assert_close(got, want):
    np.testing.assert_allclose(got.astype("f8"), want, rtol=0, atol=64 * np.finfo(got.dtype).eps)


@pytest.mark.parametrize("mode", ["tanh", "selu"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_results_and_gradients_are_blended(rig, mode, dtype):
    act, (x, dy, old) = ca.ActivationDescriptor(mode), (a.astype(dtype) for a in (X, DY, OLD))
    value, slope = oracle.value(mode, x), oracle.slope(mode, x)
    on = rig.put(x)
    for a, b in (2, -0.5), (0.25, 1), (0, 1):
        kept = b * old.astype("f8")
        assert_close(rig.get(act(on, rig.put(old), blend=(a, b))), a * value + kept)
        assert_close(rig.get(act.bind(on, rig.put(old), blend=(a, b))()), a * value + kept)
        dx = act.backward(rig.put(dy), on, act(on), rig.put(old), blend=[a, b])
        assert_close(rig.get(dx), a * dy.astype("f8") * slope + kept)
    assert_close(rig.get(act(on, on, blend=(1, 1))), value + x)


@pytest.mark.parametrize("mode", ["tanh", "selu"])
def test_out_is_not_read_if_its_factor_is_zero(rig, mode):
    act, x, poison = ca.ActivationDescriptor(mode), rig.put(X), rig.put(X * np.nan)
    for out in poison, None:
        assert_close(rig.get(act(x, out, blend=(2, 0))), 2 * oracle.value(mode, X))
    assert act.explain(x, poison, blend=(2, 0), backend=rig.backend).bytes == 2 * X.nbytes
    assert act.explain(x, poison, blend=(2, 1), backend=rig.backend).bytes == 3 * X.nbytes


@pytest.mark.parametrize("shape", [(3, 5, 7), (40, 5, 1000)])
def test_a_layer_accumulates_summed_gradients(rig, shape):
    x, dy = normal(shape, np.float64), normal(shape, np.float64, 1)
    slope, outs = np.linspace(0.1, 0.5, 5), (rig.put(np.ones(shape)), rig.put(np.ones(5)))
    layer = ca.Layer("PReLU", slope=slope)
    layer.backward(rig.put(dy), rig.put(x), wrt=("x", "slope"), out=outs, blend=(2, 3))
    want = dy * np.where(x > 0, 1, slope[:, None]), (dy * np.minimum(x, 0)).sum((0, 2))
    for out, gradient in zip(outs, want, strict=True):
        np.testing.assert_allclose(rig.get(out), 2 * gradient + 3, rtol=1e-10, atol=1e-12)


@pytest.mark.simulated
def test_cudnn_blends_by_itself_in_one_launch(machine, libcudnn):
    act, x, out = ca.ActivationDescriptor("tanh"), CudaRig().put(X), CudaRig().put(OLD)
    act(x, out, blend=(2, 3))
    act.backward(x, None, x, out, blend=(2, 3))
    assert [name for name, *_ in machine.launches] == [
        "cudnnActivationForward",
        "cudnnActivationBackward",
    ]


@pytest.mark.parametrize(
    ("blend", "error", "message"),
    [
        (1.0, TypeError, "two numbers"),
        ((1, 2, 3), TypeError, "two numbers"),
        (("1", 0), TypeError, "two numbers"),
        ((np.nan, 0), ValueError, "finite"),
    ],
)
def test_a_bad_blend_is_refused_before_anything_is_written(blend, error, message):
    out = OLD.copy()
    with pytest.raises(error, match=message):
        ca.ActivationDescriptor("relu")(X, out, blend=blend)
    assert (out == OLD).all()


def test_a_blend_that_reads_out_needs_one():
    act = ca.ActivationDescriptor("relu")
    for call in act, act.bind, act.explain, lambda x, blend: act.backward(x, x, blend=blend):
        with pytest.raises(ValueError, match="needs out="):
            call(X, blend=(1, 1))


def test_a_blend_without_out_is_refused_on_lazy_arrays_too(need):
    lazy, act = need("dask.array").from_array(X), ca.ActivationDescriptor("relu")
    assert_close(act(lazy, blend=(2, 0)).compute(), 2 * np.maximum(X, 0))
    with pytest.raises(ValueError, match="needs out="):
        act(lazy, blend=(1, 1))
