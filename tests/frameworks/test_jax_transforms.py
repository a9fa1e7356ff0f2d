"""Ops under JAX's transforms, beside the same formulas in JAX's own ops."""

import types

import numpy as np
import pytest

import cudnn_act as ca
from testkit import oracle
from testkit.helpers import assert_same_bits, block, lstm_cell, normal


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def jnp(request, jax):
    device = jax.devices("cpu")[0] if request.param == "cpu" else request.getfixturevalue("jax_gpu")
    with jax.default_device(device):
        yield jax.numpy


def pairs(jax):
    """Ours and JAX's, for x of shape (2, 4, 4) and w of shape (4,)."""
    silu, sigmoid, jnp = jax.nn.silu, jax.nn.sigmoid, jax.numpy

    def cell(x, w):
        c = sigmoid(x) * w + sigmoid(x) * jnp.tanh(x)
        return sigmoid(x) * jnp.tanh(c) * c

    return {
        "channels": (lambda x, w: block(x, w, 0.5, w), lambda x, w: silu(x * w[:, None] + 0.5) + w),
        "tuple": (lambda x, w: jnp.multiply(*lstm_cell(x, x, x, x, w)), cell),
        "packed": (
            ca.fuse(lambda x, w: ca.packed(ca.swiglu, True)(x + w)),
            lambda x, w: silu((x + w)[..., ::2]) * (x + w)[..., 1::2],
        ),
        "stated": (
            ca.fuse(lambda x, w: ca.round(x), derivative=lambda x, w: (x, 0)),
            lambda x, w: jnp.round(x) + x * x / 2 - jax.lax.stop_gradient(x * x / 2),
        ),
    }


def transforms(jax, f):
    def loss(x, w):
        return (f(x, w) ** 2).sum()

    def batch(array):
        return jax.numpy.stack([array, -array, array / 2], -1)

    return {
        "vmap": lambda x, w: jax.vmap(f, (None, 1))(x, batch(w)),
        "jvp": lambda x, w: jax.jvp(f, (x, w), (x + 1, w - 1)),
        "per-sample": lambda x, w: jax.vmap(jax.grad(loss, (0, 1)), (3, None))(batch(x), w),
        "hessian": jax.hessian(loss),
        "third": lambda x, w: jax.grad(jax.grad(jax.grad(lambda s: loss(s * x, s * w))))(0.9),
        "checkpoint": jax.grad(jax.checkpoint(loss), (0, 1)),
    }


@pytest.mark.parametrize("pair", ["channels", "tuple", "packed", "stated"])
def test_every_transform_gives_jaxs_values(jax, jnp, pair):
    with jax.enable_x64(True):
        x, w = jnp.array(normal((2, 4, 4), "f8")), jnp.array(normal(4, "f8", seed=1))
        ours, theirs = (transforms(jax, f) for f in pairs(jax)[pair])
        want = jax.jit(lambda x, w: {name: f(x, w) for name, f in theirs.items()})(x, w)
        jitted = jax.jit(lambda x, w: {name: f(x, w) for name, f in ours.items()})(x, w)
        jitted["at once"], want["at once"] = ours["per-sample"](x, w), want["per-sample"]
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-9, 1e-11), jitted, want)


@pytest.mark.parametrize("dtype", oracle.FLOATS[:3], ids=str)
def test_values_and_gradients_have_this_librarys_bits(jax, jnp, dtype):
    x = normal(999, dtype)
    y, pull = jax.vjp(jax.jit(ca.gelu), jnp.array(x))
    assert_same_bits(np.asarray(y), ca.gelu(x))
    assert_same_bits(np.asarray(pull(y)[0]), ca.gelu.backward(ca.gelu(x), x))


def test_shapes_and_dtypes_need_no_data(jax):
    both = ca.fuse(lambda x, w: (ca.quantize(x * w, 0.5), ca.cast(x, "bfloat16")))
    found = jax.eval_shape(both, jax.ShapeDtypeStruct((1 << 30, 1), "f4"), np.ones(8, "f4"))
    assert [(each.shape, each.dtype) for each in found] == [
        ((1 << 30, 8), t) for t in ("int8", "bfloat16")
    ]


def test_layers_descriptors_backward_conditions_and_empty_arrays(jax, jnp):
    layer, act = ca.Layer("PReLU", slope=[0.5, 2.0]), ca.ActivationDescriptor("celu", 2.0)

    def function(x):
        y = ca.where(x > 1, layer(x), act(x)) + ca.prelu.backward(
            x, x, np.float32([3, 4]), wrt="slope"
        )
        return y, ca.dequantize(ca.quantize(y, 0.5), 0.5), ca.relu(x[:0])

    x = normal((3, 2))
    for found, want in zip(jax.jit(function)(jnp.array(x)), function(x), strict=True):
        np.testing.assert_allclose(found, want, rtol=1e-6)


def test_a_flat_part_passes_no_infinite_gradient(jax, jnp):
    assert jax.grad(lambda x: jnp.sqrt(ca.relu(x)))(-1.0) == 0


def test_bad_input_is_refused_while_tracing(jax):
    x = np.ones(3, "f4")
    with pytest.raises(ValueError, match="alpha must be finite and not 0"):
        jax.jit(lambda x: ca.celu(x, 0.0)).trace(x)
    with pytest.raises(ValueError, match="out= cannot be used with JAX tracers"):
        jax.jit(lambda y: ca.relu(y, out=x)).trace(x)
    with pytest.raises(TypeError, match="jax_enable_x64"):
        jax.jit(lambda x: ca.cast(x, "float64")).trace(x)
    with pytest.raises(TypeError, match="quantize has no gradient"):
        jax.grad(lambda x: ca.dequantize(ca.quantize(x, 1, dtype="float8_e5m2"), 1).sum())(x)


def test_a_small_network_trains_as_with_jaxs_own_activation(jax, jnp):
    x = jnp.array(normal((64, 2)))
    target = jnp.sin(x[:, :1]) * x[:, 1:]

    def losses(activation):
        def loss(weights):
            return ((activation(x @ weights[0], weights[1]) @ weights[2] - target) ** 2).mean()

        def step(weights, _):
            value, slopes = jax.value_and_grad(loss)(weights)
            return [w - 0.03 * slope for w, slope in zip(weights, slopes, strict=True)], value

        start = [jnp.array(normal(s, seed=n) / 8) for n, s in enumerate([(2, 32), 32, (32, 1)])]
        return jax.jit(lambda weights: jax.lax.scan(step, weights, length=300)[1])(start)

    ours = losses(ca.fuse(lambda h, bias: ca.gelu(h + bias)))
    np.testing.assert_allclose(ours, losses(lambda h, b: jax.nn.gelu(h + b, False)), rtol=2e-3)
    assert ours[-1] < ours[0] / 2


@pytest.mark.simulated
def test_on_a_gpu_a_callback_runs_on_xlas_stream_and_memory(jax, machine, need):
    from cudnn_act.arrays.jax_arrays import borrowed
    from testkit.rigs import CudaRig

    rig, host = CudaRig(), normal(100)
    x, y, stream = (
        rig.put(host),
        rig.put(np.zeros_like(host)),
        rig.cupy.cuda.Stream(non_blocking=True),
    )
    with borrowed(types.SimpleNamespace(stream=stream.ptr), [x, y]) as (given, out):
        assert rig.cupy.cuda.get_current_stream().ptr == stream.ptr
        ca.gelu(given, out=out)
    stream.synchronize()
    assert_same_bits(rig.get(y), ca.gelu(host))
