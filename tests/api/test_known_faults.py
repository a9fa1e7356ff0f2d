"""Inputs that other libraries have got wrong, on every device. Each stands for a kind of fault."""

import array

import numpy as np
import pytest

import cudnn_act as ca
from testkit import oracle
from testkit.helpers import op_named

FLT_MAX = float(np.finfo(np.float32).max)


@pytest.mark.parametrize(
    ("op", "x", "parameters", "expected"),
    [
        (ca.gelu, -5, (), -1.4332579e-6),
        (ca.softplus, -12.3392, (), 4.3767584e-6),
        (ca.elu, -1e-8, (), -1e-8),
        (ca.gelu, FLT_MAX, (), FLT_MAX),
        (ca.softplus, 100, (), 100),
        (ca.gelu, 10.5, ("tanh",), 10.5),
        (ca.relu, 5.877472e-39, (), 5.877472e-39),
        (ca.celu, -0.49682534, (-0.5,), -0.85053862),
        (ca.selu, 1, (-2, -3), -3),
        (ca.selu, np.inf, (1, 0), 0),
        (ca.exp, np.inf, (0, 0), 1),
        (ca.power, -np.inf, (2, 0, 3), 9),
        (ca.gelu, -np.inf, (), 0),
        (ca.softsign, np.inf, (), 1),
        (ca.clip, 0, (2, 1), 1),
    ],
)
def test_tails_overflows_subnormals_and_negative_parameters(rig, op, x, parameters, expected):
    got = rig.run(op, np.full(37, x, np.float32), *parameters)
    np.testing.assert_allclose(got, np.float32(expected), rtol=4e-7, atol=0)


@pytest.mark.parametrize("name", oracle.ACTIVATIONS)
def test_nan_gives_nan_in_the_vector_body_and_in_the_tail(rig, name):
    op, rest = op_named(name)
    for count in (17, 149):
        x = np.full(count, np.nan, np.float32)
        assert np.isnan(rig.run(op, x, *rest)).all()
        gradient = rig.run(op.backward, np.ones_like(x), x, *rest)
        assert (gradient == 1).all() if name == "identity" else np.isnan(gradient).all()


def test_minimum_and_maximum_propagate_nan_from_either_side(rig):
    a, b = np.float32([np.nan, 1, 1, 3]), np.float32([1, np.nan, 2, 2])
    np.testing.assert_array_equal(rig.run(ca.minimum, a, b), [np.nan, np.nan, 1, 2])
    np.testing.assert_array_equal(rig.run(ca.maximum, a, b), [np.nan, np.nan, 2, 3])


def test_channel_arrays_may_span_axes_or_be_one_value(rig):
    got = rig.run(ca.prelu, -np.ones((1, 1, 2, 2), "f4"), np.float32([1, 2, 3, 4]))
    assert got.ravel().tolist() == [-1, -2, -3, -4]
    assert (rig.run(ca.scale_shift, np.ones((2, 3, 2), "f4"), np.float32([5])) == 5).all()


#: An op, its kinks and parameters, its slopes there, and the same function from torch's ops.
KINKS = [
    (ca.elu, [100, 0], (0.3,), [1, 0.3], lambda f, x: f.elu(x, 0.3)),
    (ca.hardswish, [-3, 3], (), [0, 1], lambda f, x: f.hardswish(x)),
    (ca.relu, [0, -0.0], (), [0, 0], lambda f, x: f.relu(x)),
    (ca.clipped_relu, [0, 4], (4,), [0, 0], lambda f, x: f.hardtanh(x, 0, 4)),
    (ca.relu6, [0, 6], (), [0, 0], lambda f, x: f.relu6(x)),
    (ca.clip, [-1, 2], (-1, 2), [1, 1], lambda f, x: x.clamp(-1, 2)),
    (ca.leaky_relu, [0], (0.3,), [0.3], lambda f, x: f.leaky_relu(x, 0.3)),
    (ca.prelu, [0], (0.3,), [0.3], lambda f, x: f.prelu(x, x.new_tensor([0.3]))),
    (ca.celu, [0], (0.3,), [1], lambda f, x: f.celu(x, 0.3)),
    (ca.selu, [0], (3, 0.5), [1.5], lambda f, x: 0.5 * f.elu(x, 3)),
    (ca.hardsigmoid, [-2, 2, 0], (0.25,), [0, 0, 0.25], lambda f, x: f.hardsigmoid(1.5 * x)),
    (ca.thresholded_relu, [1], (), [0], lambda f, x: f.threshold(x, 1, 0)),
    (ca.shrink, [-0.5, 0.5], (), [0, 0], lambda f, x: f.hardshrink(x)),
    (ca.abs, [0], (), [0], lambda f, x: x.abs()),
    (ca.minimum, [1, 0, 2], (1,), [0.5, 1, 0], lambda f, x: x.minimum(x.new_ones(()))),
    (ca.maximum, [1, 0, 2], (1,), [0.5, 0, 1], lambda f, x: x.maximum(x.new_ones(()))),
]
each_kink = pytest.mark.parametrize(
    ("op", "points", "parameters", "slopes", "in_torch"), KINKS, ids=[k[0].__name__ for k in KINKS]
)


@each_kink
def test_derivatives_at_kinks_are_as_documented(rig, op, points, parameters, slopes, in_torch):
    x = np.float32(points)
    got = rig.run(op.backward, np.ones_like(x), x, *parameters)
    np.testing.assert_array_equal(got, np.float32(slopes))


@each_kink
def test_derivatives_at_kinks_are_torchs(torch, op, points, parameters, slopes, in_torch):
    x = np.float32(points)
    tensor = torch.tensor(x, requires_grad=True)
    y = in_torch(torch.nn.functional, tensor)
    np.testing.assert_allclose(op(x, *parameters), y.detach(), rtol=1e-6)
    (slope,) = torch.autograd.grad(y.sum(), tensor)
    np.testing.assert_allclose(op.backward(np.ones_like(x), x, *parameters), slope, rtol=1e-6)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, n: x * 2 if n in {1, 2} else x,
        lambda x, n: x * {1: 2, 3: 1}[n],
        lambda x, n: x * (2 if f"{n}" == "1" else 1),
    ],
)
def test_a_number_in_a_set_a_key_or_a_text_is_its_value(formula):
    op = ca.fuse(formula)
    assert [op(np.ones(1), n)[0] for n in (1, 3, 1, 3)] == [2, 1, 2, 1]


def test_one_array_may_be_laid_along_a_result_any_number_of_times():
    @ca.fuse
    def chain(x, w):
        for _ in range(70):
            x = ca.scale_shift(x, w)
        return x

    assert chain(np.ones((1, 2)), np.array([2.0, 1.0])).tolist() == [[2.0**70, 1]]


class Column:
    """As a pandas Series presents itself."""

    def __array__(self, dtype=None, copy=None):
        return np.array([-1.0, 2.0])


@pytest.mark.parametrize(
    "x", [Column(), array.array("d", [-1, 2]), memoryview(np.array([-1.0, 2.0])), range(-1, 3, 3)]
)
def test_whatever_numpy_reads_as_floats_is_a_host_array(x):
    assert ca.relu(x).tolist() == [0, 2]


def test_a_buffer_can_be_out_and_one_of_integers_is_refused():
    out = array.array("f", [9, 9])
    assert ca.relu(np.float32([-1, 2]), out=out) is out
    assert out.tolist() == [0, 2]
    with pytest.raises(TypeError, match="int32"):
        ca.relu(array.array("i", [1]))


def test_a_list_of_gpu_arrays_is_not_sent_to_the_host(cuda):
    with pytest.raises(TypeError, match="stack function") as raised:
        ca.relu([cuda.put(np.ones(2))] * 2)
    assert ".get()" not in str(raised.value)


def test_a_planned_numpy_array_cannot_be_given_other_memory():
    x = np.ones(4)
    plan = ca.relu.bind(x)
    with pytest.raises(ValueError, match="resize"):
        x.resize(1 << 20, refcheck=False)
    assert plan().tolist() == [1] * 4
