"""However large a wrong argument is, its refusal is quick and short."""

import numpy as np
import pytest

import cudnn_act as ca
from cudnn_act import compat

X, W = np.ones((2, 4), "f4"), np.ones(4, "f4")
MANY = 10**6
WITH_AXES = [
    name for name in ca.ops.__all__ if "axis" in getattr(ca, name).__signature__.parameters
]
#: The arrays of the ops that take more than X.
ARRAYS = dict.fromkeys(("prelu", "snake", "scale_shift", "quantize"), (X, W))
ARRAYS["dequantize"] = X.astype("i1"), W
ARRAYS["cross_entropy"] = X, np.zeros(2, int)


class Unread(list):
    """A long list that fails a test if it is read through, which is what takes the time."""

    def __iter__(self):
        for n, item in enumerate(super().__iter__()):
            assert n < 1000, "the whole list was read"
            yield item

    def __repr__(self):
        return "[0, 0, ...]"


def refusal(call):
    with pytest.raises((TypeError, ValueError)) as caught:
        call()
    assert len(str(caught.value)) < 1500
    return str(caught.value)


@pytest.mark.parametrize("name", WITH_AXES)
def test_too_many_axes(name):
    op, arrays = getattr(ca, name), ARRAYS.get(name, (X,))
    (x, other, *_), count = (*arrays, W), len(arrays)
    # No machine could hold the range as an array.
    for axes in (0,) * MANY, Unread([0] * MANY), range(10**15), range(10**30):
        calls = [
            lambda axes=axes: op(*arrays, axis=axes),
            lambda axes=axes: op.explain(*arrays, axis=axes),
            lambda axes=axes: op.backward(X, *arrays, axis=axes),
            lambda axes=axes: ca.fuse(lambda a, b: op(*(a, b)[:count], axis=axes))(x, other),
            lambda axes=axes: ca.fuse(lambda a, b, n: op(*(a, b)[:count], axis=n))(x, other, axes),
        ]
        for call in calls:
            message = refusal(call)
            assert "more than 64 axes" in message or "axis must be an integer, got" in message
            assert len(message) < 150


@pytest.mark.parametrize("library", ["torch", "jax.numpy", "dask.array"])
def test_too_many_axes_of_a_frameworks_array(need, library):
    x = need(library).asarray(X)
    assert "more than 64 axes" in refusal(lambda: ca.softmax(x, range(10**15)))


def test_too_many_axes_where_the_op_has_no_use_for_them():
    assert "axis must be an integer" in refusal(lambda: ca.scale_shift(X, axis=Unread([0] * MANY)))


def test_too_many_axes_of_a_layer():
    assert "more than 64 axes" in refusal(lambda: ca.Layer("Softmax", axis=range(10**15)))
    assert "at most 64" in refusal(lambda: ca.Layer("Relu").flops(range(1, 10**15)))


@pytest.mark.parametrize("kind", [tuple, list, lambda numbers: numbers])
def test_a_long_sequence_is_still_an_array_and_a_short_one_axes(kind):
    op = ca.fuse(lambda x, axes: ca.reduce_sum(x, axes))
    for count in 65, 66, 5000:
        assert op(kind(range(count)), kind(range(1))).tolist() == [count * (count - 1) // 2]
    assert ca.relu([*range(100), 0.5]).tolist() == [*range(100), 0.5]
    assert ca.reduce_sum(X, kind(range(2))).tolist() == [[8]]


CALLS = {
    "x": lambda v: ca.relu({0: v}),
    "axis": lambda v: ca.softmax(X, v),
    "channel axis": lambda v: ca.prelu(X, W, v),
    "axis in a formula": lambda v: ca.fuse(lambda x: ca.softmax(x, [v]))(X),
    "parameter": lambda v: ca.elu(X, v),
    "choice": lambda v: ca.gelu(X, v),
    "dtype": lambda v: ca.cast(X, v),
    "dtype in a formula": lambda v: ca.fuse(lambda x: ca.cast(x, v))(X),
    "keyword": lambda v: ca.relu(X, **{str(v): 1}),
    "backend": lambda v: ca.relu(X, backend=v),
    "stream": lambda v: ca.relu(X, stream=[v]),
    "wrt": lambda v: ca.relu.backward(X, X, wrt=v),
    "wrt twice": lambda v: ca.relu.backward(X, X, wrt=("x",) * 5000),
    "wrt without its outs": lambda v: ca.relu.backward(X, X, wrt=(v,), out=X),
    "derivative": ca.relu.derivative,
    "derivative for a constant": lambda v: ca.gelu.derivative("approximate")(X, v),
    "fuse": ca.fuse,
    "rule": lambda v: ca.fuse(abs, v),
    "operand": lambda v: ca.fuse(lambda x: x + {0: v})(X),
    "result": lambda v: ca.fuse(lambda x: (x, [v]))(X),
    "packed": ca.packed,
    "interleaved": lambda v: ca.packed(ca.glu, v),
    "mode": ca.ActivationDescriptor,
    "cuDNN's mode": lambda v: ca.ActivationDescriptor(f"CUDNN_ACTIVATION_{v}"),
    "propagate_nan": lambda v: ca.ActivationDescriptor("relu", propagate_nan=v),
    "blend": lambda v: ca.ActivationDescriptor("relu")(X, blend=v),
    "layer": ca.Layer,
    "shape": lambda v: ca.Layer("Relu").flops([v, -1]),
    "threads": ca.set_num_threads,
    "compat mode": lambda v: compat.activation_forward(X, v),
    "compat coef": lambda v: compat.activation_forward(X, 1, v),
}
LARGE = {"text": "a" * 50_000, "names": ("a",) * 50_000, "nested": [[[["a" * 99] * 7] * 7] * 7] * 7}


@pytest.mark.parametrize("value", LARGE.values(), ids=LARGE)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_no_message_grows_with_its_argument(call, value):
    assert refusal(lambda: call(value))
