"""`packed`: one array that holds the gate and the up array."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cudnn_act as ca
from testkit.helpers import assert_same_bits, backward_recipe, normal

each_packing = pytest.mark.parametrize("interleaved", [False, True])


def parts(x, interleaved):
    return (x[..., ::2], x[..., 1::2]) if interleaved else np.split(x, 2, -1)


@each_packing
def test_values_and_gradients_are_those_of_the_two_parts(rig, interleaved):
    op = ca.packed(ca.clamped_swiglu, interleaved)

    @settings(max_examples=60 if rig.backend == "cpu" else 6)
    @given(st.integers(0, 5), st.integers(0, 70), st.integers(0, 3), st.sampled_from("CF"))
    def check(rows, width, start, order):
        x = np.asarray(normal((rows, 2 * width + 3), "f2"), order=order)[:, start:][:, : 2 * width]
        dy = normal((rows, width), "f2", seed=1)
        assert_same_bits(rig.run(op, x, 3.0), ca.clamped_swiglu(*parts(x, interleaved), 3.0))
        want = ca.clamped_swiglu.backward(dy, *parts(x, interleaved), 3.0, wrt=("gate", "up"))
        got = parts(rig.run(op.backward, dy, x, 3.0), interleaved)
        assert_same_bits(np.stack(got), np.stack(want))

    check()


@each_packing
def test_the_gradient_takes_one_pass_and_may_overwrite_the_input(rig, interleaved):
    op, x, dy = ca.packed(ca.swiglu, interleaved), normal((8, 64)), normal((8, 32), seed=1)
    assert len(backward_recipe(op, dy, (x,), ("x",), rig.backend).commands) == 1
    there = rig.put(x)
    op.backward(rig.put(dy), there, out=there)
    assert_same_bits(rig.get(there), op.backward(dy, x))


@each_packing
def test_a_bias_before_the_split_gets_its_summed_gradient(rig, interleaved):
    biased = ca.fuse(lambda x, bias: ca.packed(ca.geglu, interleaved)(x + bias))
    x, bias, dy = normal((6, 20)), normal(20, seed=1), normal((6, 10), seed=2)
    want = ca.packed(ca.geglu, interleaved).backward(dy, x + bias)
    dx, dbias = rig.run(biased.backward, dy, x, bias, wrt=("x", "bias"))
    assert_same_bits(dx, want)
    np.testing.assert_allclose(dbias, want.sum(0), rtol=1e-5, atol=1e-5)


def test_the_names_of_other_libraries():
    x = normal((3, 10), "f2")
    assert_same_bits(ca.silu_and_mul(x), ca.swiglu(x[:, :5], x[:, 5:]))
    assert_same_bits(ca.gelu_and_mul(x, "tanh"), ca.geglu(x[:, :5], x[:, 5:], "tanh"))


def test_bad_input():
    with pytest.raises(ValueError, match="must be even"):
        ca.silu_and_mul(np.ones((2, 3)))
    with pytest.raises(ValueError, match="must be even"):
        ca.silu_and_mul(np.ones(()))
    with pytest.raises(TypeError, match="of two arrays"):
        ca.packed(ca.relu)
    with pytest.raises(ValueError, match="no one derivative"):
        ca.silu_and_mul.derivative()(np.ones(2))
    x = np.ones((4, 6))
    with pytest.raises(ValueError, match="overlap"):
        ca.silu_and_mul(x, out=x.reshape(-1)[:12].reshape(4, 3))


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_in_place_on_pairs_whose_halves_broadcast_back_to_both_columns(rig, dtype):
    product = ca.packed(ca.fuse(lambda a, b: a * b))

    def grown(x):
        return x + product(x)

    def grown_codes(q):
        return ca.quantize(grown(ca.dequantize(q, 1)), 1)

    x = (np.arange(40_000) % 7 - 3).astype(dtype).reshape(2, -1).T
    array = rig.put(x)
    ca.fuse(grown_codes if dtype is np.int8 else grown)(array, out=array)
    np.testing.assert_array_equal(rig.get(array), x + x.prod(1, keepdims=True))
