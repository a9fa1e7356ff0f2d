"""A result with one element takes a number as its dy, on every kind of array."""

import ml_dtypes
import numpy as np
import pytest

import cudnn_act as ca
from testkit.helpers import assert_same_bits, normal

LOSS = ca.fuse(lambda x, t, k=1.0: k * ca.reduce_mean((x - t) ** 2, None))
LOSS_AND_MAP = ca.fuse(lambda x, t: (x * t, ca.reduce_sum(x * x, None), ca.reduce_sum(x, None)))
X, T = normal((3, 4)), normal((3, 4), seed=1)
NUMBERS = [2.0, 2, np.float32(2), np.float64(2), np.int8(2), ml_dtypes.bfloat16(2)]


def assert_close(got, want):
    np.testing.assert_allclose(np.asarray(got), want, rtol=1e-5, atol=1e-6, strict=True)


def of_loss(dy):
    return np.float32(dy) * (X - T) / 6


@pytest.fixture(params=["numpy", "torch", "autograd", "jax.numpy", "dask.array"])
def library(request, need):
    """A function that makes the library's array from NumPy's, and one that goes back."""
    if request.param != "autograd":
        return need(request.param).asarray, np.asarray
    torch = need("torch")
    return lambda x: torch.tensor(x, requires_grad=True), lambda x: x.detach().numpy()


def test_each_library_takes_each_kind_of_number(library):
    put, get = library
    for dy in *NUMBERS, put(np.array(2, "f4")):
        dx = LOSS.backward(dy, put(X), put(T))
        assert type(dx) is type(put(X))
        assert_close(get(dx), of_loss(2))
        for shape in (), (1,), (1, 1):
            assert_close(
                get(ca.relu2.backward(dy, put(np.full(shape, 3.0, "f4")))).sum(), np.float32(12)
            )


def test_numbers_arrays_and_none_share_a_tuple(library):
    put, get = library
    cases = [
        ((None, 2.0, None), 4 * X),
        ((None, None, 2.0), 0 * X + 2),
        ((put(T), 0.5, 3), T * T + X + 3),
        ([None, 0.5, put(np.full((1, 1), 3, "f4"))], X + 3),
    ]
    for dy, want in cases * 3:
        assert_close(get(LOSS_AND_MAP.backward(dy, put(X), put(T))), want)


def test_a_larger_result_says_what_to_pass(library):
    x, t = map(library[0], (X, T))
    calls = [
        lambda: ca.relu.backward(1.0, x),
        lambda: ca.softmax.backward(1, x),
        lambda: LOSS_AND_MAP.backward((1.0, 1.0, None), x, t),
    ]
    for call in calls:
        with pytest.raises(TypeError, match=r"shape, \(3, 4\).*pass dy \* ones_like\(result\)"):
            call()
    with pytest.raises(TypeError, match="dy must be a tuple"):
        LOSS_AND_MAP.backward(1.0, x, t)


def test_a_number_is_not_rounded_to_the_arrays_dtype(library):
    put, get = library
    x = put(np.full(1, 2.0**-10, "f2"))
    assert get(ca.relu2.backward(2.0**20, x)).tolist() == [2048]


def test_a_replayed_call_follows_its_numbers(rig):
    x, t = rig.put(X), rig.put(T)
    for dy, k in [(1.0, 2.0)] * 4 + [(2.0, 1.0), (3.0, 2.0), (-1, 2.0), (0.0, 2.0)] * 4:
        dx, dt = LOSS.backward(dy, x, t, k, wrt=("x", "t"))
        assert_close(rig.get(dx), of_loss(dy * k))
        assert_close(rig.get(dt), -of_loss(dy * k))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_a_number_gives_the_bits_of_an_array(rig, dtype):
    x, t, one = X.astype(dtype), T.astype(dtype), np.full(1, 0.7, dtype)
    quotient = ca.fuse(lambda a, b: ca.sqrt(a) / b)
    cases = [
        (LOSS, (x, t), (1, 1)),
        (ca.reduce_sum, (x[0],), (1,)),
        (ca.reduce_max, (x, (0, 1)), (1, 1)),
        (ca.identity, (one,), (1,)),
        (quotient, (one, one), (1,)),
    ]
    for op, args, shape in cases:
        want = rig.run(op.backward, np.full(shape, 0.3), *args)
        assert_same_bits(rig.run(op.backward, 0.3, *args), want)
        assert_same_bits(rig.run(op.backward, np.array(0.3), *args), want)


def test_descriptors_and_layers(rig):
    x, y = rig.put(np.float32([-1])), rig.put(np.float32([np.expm1(-1)]))
    slope, act = np.exp(np.float32([-1])), ca.ActivationDescriptor("elu")
    for dy in 2.0, 2.0, 2.0, 3.0:
        for given in (x,), (x, y), (None, y):
            assert_close(rig.get(act.backward(dy, *given)), dy * slope)
        out = rig.put(np.float32([10]))
        act.backward(dy, x, out=out, blend=(5.0, 0.5))
        assert_close(rig.get(out), 5 * dy * slope + 5)
        found = ca.Layer("PReLU", slope=[0.25]).backward(dy, x, wrt=("x", "slope"))
        assert [rig.get(each).tolist() for each in found] == [[dy / 4], [-dy]]


def test_a_number_needs_no_upload_so_the_call_can_be_captured(cuda):
    x, out = cuda.put(np.float32([3])), cuda.put(np.float32([0]))
    ca.relu2.backward(1.0, x, out=out)
    cuda.cupy.cuda.Device().synchronize()
    with cuda.cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        ca.relu2.backward(2.0, x, out=out)
        stream.end_capture().launch(stream)
        assert cuda.get(out).tolist() == [12]


def test_autograd_and_torchs_transforms_go_through_it(torch):
    x, t = torch.tensor(X, requires_grad=True), torch.tensor(T)
    LOSS.backward(3.0, x, t).sum().backward()
    assert_close(x.grad, np.full_like(X, 0.5))
    batch = torch.func.vmap(lambda x: LOSS.backward(3.0, x, t))(x.detach().expand(2, 3, 4))
    assert_close(batch[1], of_loss(3))
    assert LOSS.backward(3.0, x.detach().to("meta"), t.to("meta")).shape == (3, 4)


def test_jaxs_transforms_go_through_it(jax):
    x, t = map(jax.numpy.asarray, (X, T))
    assert_close(jax.jit(lambda x: LOSS.backward(3.0, x, t))(x), of_loss(3))
    assert_close(jax.jit(LOSS.backward)(3.0, x, t), of_loss(3))
    assert_close(jax.grad(lambda x: LOSS.backward(3.0, x, t).sum())(x), np.full_like(X, 0.5))
    with pytest.raises(TypeError, match="ones_like"):
        jax.jit(lambda x: ca.relu.backward(1.0, x))(x)
