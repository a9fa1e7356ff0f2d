"""`derivative` to any order, stated derivatives and `stop_gradient`."""

import functools
import itertools
import operator
import pickle

import mpmath as mp
import numpy as np
import pytest

import cudnn_act as ca
from testkit import oracle
from testkit.helpers import assert_same_bits, normal, op_named

FUNCTIONS = {
    **{name: getattr(mp, name) for name in (*oracle.MATHS, "exp", "expm1", "log", "log1p", "erf")},
    **{"sqrt": mp.sqrt, "rsqrt": lambda x: 1 / mp.sqrt(x), "reciprocal": lambda x: 1 / x},
}
DOMAINS = {
    **dict.fromkeys(("asin", "acos", "atanh"), (-1, 1)),
    **dict.fromkeys(("log", "sqrt", "rsqrt"), (0, np.inf)),
    **dict.fromkeys(("exp", "expm1", "sinh", "cosh"), (-88, 88)),
    **{"acosh": (1, np.inf), "log1p": (-1, np.inf), "erf": (-1e5, 1e5)},
}
SIZES = np.concatenate(
    [np.linspace(0.013, 6.3, 23), [1e-6, 1e-3, 0.999, 1.001, 9, 14, 21, 40, 87, 105, 700, 1e4]]
)
POINTS = np.concatenate([SIZES, -SIZES]).astype("f4")


def derivative(op, order):
    return functools.reduce(lambda op, _: op.derivative(), range(order), op)


@functools.cache
def exact(name, dtype):
    """The points in the domain, and the second and third derivatives there."""
    low, high = DOMAINS.get(name, (-np.inf, np.inf))
    x = POINTS[(low < POINTS) & (high > POINTS)].astype(dtype)
    function = FUNCTIONS.get(name) or functools.partial(oracle.exact, name, dtype=dtype)
    with mp.workdps(30):
        return x, np.array(
            [[float(d) for d in mp.diffs(function, mp.mpf(v), 3)] for v in x.tolist()]
        ).T


@pytest.mark.parametrize("name", [*oracle.ACTIVATIONS, *FUNCTIONS])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_second_and_third_are_mpmaths_and_never_nan(name, dtype):
    (op, rest), (x, wants) = op_named(name), exact(name, dtype)
    both = ca.fuse(lambda x: tuple(derivative(op, order)(x, *rest) for order in (2, 3)))
    for got, want in zip(both(x), wants[2:], strict=True):
        error = abs(got - want) / np.maximum(1, abs(want)) / np.finfo(dtype).eps
        assert error.max() <= 32, f"{error.max()} eps at {x[error.argmax()]}"
    (low, high), x = DOMAINS.get(name, (-np.inf, np.inf)), oracle.sample(dtype)
    if name in ("exp", "expm1", "sinh", "cosh", "erf"):
        low, high = -np.inf, np.inf
    x = x[(low < x) & (x < high)]
    for got in both(x):
        assert not np.isnan(got).any(), x[np.isnan(got)][:5]


@pytest.mark.parametrize("name", oracle.ACTIVATIONS)
def test_the_first_is_the_gradient_for_a_dy_of_one(name):
    (op, rest), x = op_named(name), oracle.sample(np.float32)
    np.testing.assert_array_equal(op.derivative()(x, *rest), op.backward(np.ones_like(x), x, *rest))


@pytest.mark.parametrize(
    "name",
    ["relu", "relu6", "leaky_relu", "elu", "celu", "selu", "hardswish", "softsign", "abs", "floor"],
)
def test_at_a_kink_the_second_is_torchs(need, name):
    torch, kinks = need("torch"), np.array([-3.0, 0.0, 3.0, 6.0])
    function = getattr(torch.nn.functional, name, None) or getattr(torch, name)
    x = torch.tensor(kinks, requires_grad=True)
    (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    (second,) = torch.autograd.grad((first + 0 * x).sum(), x)
    np.testing.assert_allclose(derivative(getattr(ca, name), 2)(kinks), second)


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "silu", "mish", "tanh", "softplus", "asinh"])
def test_code_grows_gently_with_the_order(name):
    (op, rest), x = op_named(name), np.ones(1, "f4")
    flops = [derivative(op, order).explain(x, *rest).flops for order in range(6)]
    assert flops[2] <= 6 * flops[0]
    assert all(after <= 2.5 * before for before, after in itertools.pairwise(flops[2:])), flops


def test_a_higher_derivative_has_the_same_bits_everywhere(accelerator):
    op, x = derivative(ca.mish, 3), oracle.sample(np.float32)
    assert_same_bits(accelerator.run(op, x), op(x))


def test_mixed_partials_of_a_fused_function_with_channel_arrays():
    x, alpha = normal((2, 3, 4), "f8"), np.array([0.5, 1.0, 2.0])
    mixed = ca.snake.derivative().derivative("alpha")(x, alpha, np.ones(3))
    a = alpha[:, None]
    np.testing.assert_allclose(mixed, np.sin(2 * a * x) + 2 * a * x * np.cos(2 * a * x), atol=1e-7)


def test_a_tuple_has_a_tuple_of_derivatives():
    pair = ca.fuse(lambda x, k: (x * x * k, ca.cast(k * x, "float16")))
    assert [(d.tolist(), d.dtype) for d in pair.derivative("k")(np.float32([3]), 2)] == [
        ([9], np.float32),
        ([3], np.float16),
    ]


def test_an_unknown_name_and_a_fixed_parameter_are_refused():
    with pytest.raises(ValueError, match="wrt must be one of"):
        ca.gelu.derivative("y")
    with pytest.raises(TypeError, match="alpha is a parameter"):
        ca.elu.derivative("alpha")(np.ones(1))


@ca.fuse(derivative=lambda x, scale: (ca.where(abs(x / scale) <= 127, 1.0, 0.0), 0))
def fake_quantize(x, scale):
    return ca.dequantize(ca.quantize(x, scale), scale)


def test_a_straight_through_estimator(rig):
    x, scale = np.float32([[0.3, 100], [-80, 0.6]]), np.float32([0.5, 1])
    assert rig.run(fake_quantize, x, scale).tolist() == [[0.5, 100], [-64, 1]]
    dx, dscale = rig.run(fake_quantize.backward, np.full_like(x, 2), x, scale, wrt=("x", "scale"))
    assert (dx.tolist(), dscale.tolist()) == ([[2, 2], [0, 2]], [0, 0])


def test_a_rule_holds_inside_other_functions_and_is_differentiated_in_turn():
    spike = ca.fuse(lambda x: ca.where(x > 0, 1.0, 0.0), derivative=lambda x: ca.sin(x))
    outer, x = ca.fuse(lambda x: 3 * spike(2 * x)), normal(9, "f8")
    np.testing.assert_allclose(outer.derivative()(x), 6 * np.sin(2 * x))
    np.testing.assert_allclose(derivative(outer, 2)(x), 12 * np.cos(2 * x))


def test_a_rule_of_the_wrong_length_is_an_error_and_not_a_zero():
    x, out = np.ones(2), np.zeros(2)
    with pytest.raises(ValueError, match="returned 2 values, but the call has 1 float array"):
        ca.fuse(lambda x: x, derivative=lambda x: (1, 1)).backward(x, x, out=out)
    with pytest.raises(TypeError, match="gives none for y"):
        ca.fuse(lambda x, y: x * y, derivative=lambda x, y: y).backward(x, x, x, wrt="y", out=out)
    with pytest.raises(TypeError, match="must be a function"):
        ca.fuse(lambda x: x, derivative=1.0)
    assert not out.any()


def test_stop_gradient_holds_to_any_order():
    square, x = ca.fuse(lambda x: x * x * ca.stop_gradient(x)), np.array([3.0])
    assert [derivative(square, order)(x)[0] for order in range(4)] == [27, 18, 6, 0]


def test_derived_ops_pickle():
    for op in (derivative(ca.gelu, 2), fake_quantize, ca.packed(ca.swiglu.derivative("up"), True)):
        assert pickle.loads(pickle.dumps(op)) is op


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ca.scale_shift.derivative("axis")(x, x[0]),
        lambda x: ca.fuse(lambda x, n: sum(x for _ in range(n))).derivative("n")(x, 2),
    ],
)
def test_the_derivative_for_an_axis_or_a_count_is_an_error_and_not_an_endless_loop(call):
    with pytest.raises(TypeError, match="a count has no derivative"):
        call(np.ones((2, 3)))


@pytest.mark.parametrize(
    ("name", "x", "second", "third"),
    [
        ("asin", [-1, 1], [-1, 1], [1, 1]),
        ("acos", [-1, 1], [1, -1], [-1, -1]),
        ("atanh", [-1, 1], [-1, 1], [1, 1]),
        ("acosh", [1], [-1], [1]),
    ],
)
def test_at_the_end_of_a_domain_the_second_and_third_are_infinite(name, x, second, third):
    for order, signs in ((2, second), (3, third)):
        got = derivative(getattr(ca, name), order)(np.float32(x))
        np.testing.assert_array_equal(got, np.multiply(signs, np.inf))


@pytest.mark.parametrize("order", [2, 3])
def test_squareplus_without_b_is_as_straight_as_a_relu(order):
    x = np.float32([0, 1e-45, -1e-45, 1e-25, -1, np.nan])
    np.testing.assert_array_equal(derivative(ca.squareplus, order)(x, 0.0), 0 * x)


def test_a_rule_holds_for_a_constant_result():
    penalty, x = ca.fuse(lambda x: 0.0, derivative=lambda x: 2 * x), np.array([1.0, -3.0])
    assert penalty.backward(np.ones(2), x).tolist() == [2, -6]
    outer = ca.fuse(lambda x: x + penalty(x))
    assert (outer(x).tolist(), outer.derivative()(x).tolist()) == ([1, -3], [3, -5])


@pytest.mark.parametrize("times", [operator.mul, ca.scale_shift])
def test_a_value_that_a_function_with_a_rule_captures_gets_an_error_and_not_a_zero(times):
    outer = ca.fuse(lambda x, w: ca.fuse(lambda y: times(y, w), derivative=lambda y: 5.0)(x))
    x, w = np.ones((1, 2)), np.array([2.0, 3.0])
    assert outer.backward(x, x, w).tolist() == outer.derivative()(x, w).tolist() == [[5, 5]]
    with pytest.raises(TypeError, match="enclosing scope"):
        outer.backward(x, x, w, wrt="w")
    with pytest.raises(TypeError, match="enclosing scope"):
        outer.derivative("w")(x, w)


def test_an_error_names_the_none_that_caused_it():
    x = np.ones((1, 2))
    with pytest.raises(TypeError, match="no derivative for bias, which is None"):
        ca.scale_shift.derivative("bias")(x, x)
    with pytest.raises(TypeError, match=r"rule of .* returned None"):
        ca.fuse(lambda x, y: x * y, derivative=lambda x, y: (y, None)).backward(x, x, x)


def test_a_rule_around_the_cast_of_a_16_bit_activation_captures_nothing():
    doubled = ca.fuse(lambda y: ca.cast(y, "float16"), derivative=lambda y: 2.0)
    x = np.zeros(1, np.float16)
    assert ca.fuse(lambda x: doubled(ca.tanh(x))).backward(x + 1, x).tolist() == [2]


def test_a_16_bit_derivative_has_the_same_bits_fused_as_alone():
    op, x = ca.swiglu.derivative("up"), normal(20_000, "f2")
    assert_same_bits(ca.fuse(lambda x: ca.cast(op(x, x), "float16"))(x), op(x, x))
    beside_float32 = ca.fuse(lambda wide, x: ca.cast(op(x, 2.0), "float16"))
    assert_same_bits(beside_float32(x.astype("f4"), x), op(x, 2.0))


def test_the_derivative_for_an_8_bit_array_is_refused_by_name():
    q = np.int8([1, 2])
    with pytest.raises(TypeError, match="no derivative for q, which is an 8-bit array"):
        ca.dequantize.derivative()(q, 0.5)
    assert ca.dequantize.derivative("scale")(q, 0.5).tolist() == [1, 2]
