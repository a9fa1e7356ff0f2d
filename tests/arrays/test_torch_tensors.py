"""torch tensors as arrays: results, layouts, writes and refusals."""

import gc

import ml_dtypes
import numpy as np
import pytest

import cudnn_act as ca
from testkit.helpers import assert_same_bits, block, normal

DTYPES = ["float16", "bfloat16", "float32", "float64"]


def to_numpy(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    return tensor.detach().cpu().double().numpy().astype(getattr(ml_dtypes, name, name))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tensor_gives_a_tensor_with_the_bits_that_numpy_gets(torch, randn, dtype):
    shapes = (2, 3, 5), (3,), (3,), (2, 3, 5)
    tensors = [randn(*shape, dtype=getattr(torch, dtype)) for shape in shapes]
    y = block(*tensors)
    assert (type(y), y.device) == (torch.Tensor, tensors[0].device)
    assert_same_bits(to_numpy(y), block(*map(to_numpy, tensors)))


@pytest.mark.parametrize(
    "cut",
    [
        lambda x: x.T,
        lambda x: x[1:, 1::2],
        lambda x: x[:1].expand(3, -1),
        lambda x: x[2, 3],
        lambda x: x[:0],
        lambda x: x[4:, 6:],
    ],
    ids=["transposed", "strided", "expanded", "no axes", "empty", "empty with an offset"],
)
def test_a_view_gives_what_its_copy_gives(randn, cut):
    x = cut(randn(4, 6))
    assert_same_bits(to_numpy(ca.silu(x)), np.asarray(ca.silu(to_numpy(x))))


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 1, 1), (2, 1, 4, 5)])
def test_channels_last_is_kept_in_the_result_and_the_gradient(torch, randn, shape):
    x = randn(*shape).to(memory_format=torch.channels_last)
    slope = randn(shape[1])
    assert ca.prelu(x, slope).stride() == x.stride()
    assert ca.prelu.backward(randn(*shape), x, slope).stride() == x.stride()
    assert torch.equal(ca.prelu(x, slope), torch.prelu(x, slope))


def test_a_lazily_negated_view_is_read_as_negated_and_never_written(torch, randn):
    x = torch.complex(randn(5), randn(5)).conj().imag
    assert x.is_neg()
    ca.relu(plain := torch.complex(randn(5), randn(5)).imag)  # a shortcut must not take it for this
    ca.relu(randn(5), out=plain)
    assert torch.equal(ca.relu(x), x.relu())
    with pytest.raises(ValueError, match="resolve_neg"):
        ca.relu(randn(5), out=x)


def test_a_bool_tensor_is_a_condition(torch, randn):
    a, b = randn(7), randn(7)
    assert torch.equal(ca.where(a > b, a, b), torch.maximum(a, b))


def test_the_first_array_decides_between_torch_and_numpy(torch):
    x = normal(4)
    assert type(ca.glu(x, torch.from_numpy(x))) is np.ndarray
    assert type(ca.glu(torch.from_numpy(x), x)) is torch.Tensor


def test_the_default_device_does_not_move_the_result(torch):
    x = torch.ones(3)
    with torch.device("meta"):
        assert ca.relu(x).device == x.device


def test_out_is_written_through_a_view_and_returned(torch, randn):
    x, whole = randn(3), randn(3, 2)
    other, out = whole[:, 0].clone(), whole[:, 1]
    assert ca.relu(x, out=out) is out
    assert torch.equal(whole, torch.stack([other, x.relu()], 1))


@pytest.mark.parametrize(
    "write",
    [
        lambda x: ca.silu(x, out=x),
        lambda x: ca.silu(x[1:], out=x[1:]),
        lambda x: ca.silu.backward(x, x, out=x),
        lambda x: ca.silu.bind(x, out=x)(),
    ],
    ids=["forward", "view", "backward", "plan"],
)
def test_autograd_notices_a_write_to_a_tensor_that_it_saved(randn, write):
    weight, x = randn(4, grad=True), randn(4)
    write(randn(4))  # so that the next call takes a shortcut
    loss = (weight * x).sum()
    write(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_binding_and_refused_calls_leave_the_version_alone(randn):
    x = randn(4)
    before = x._version
    ca.silu.bind(x, out=x)
    with pytest.raises(ValueError, match="alpha"):
        ca.celu(x, 0.0, out=x)
    assert x._version == before


def test_an_inference_tensor_is_written_only_in_inference_mode(torch, randn):
    with torch.inference_mode():
        x = randn(4).clone()
        assert torch.equal(x.relu(), ca.relu(x, out=x))
    with pytest.raises(ValueError, match="inference_mode"):
        ca.relu(x, out=x)


def test_a_plan_reads_the_current_contents(torch, randn):
    x = randn(4)
    plan = ca.relu.bind(x)
    x.neg_()
    assert torch.equal(plan(), x.relu())


MOVES = {
    "data": lambda t: setattr(t, "data", t.clone()),
    "grow": lambda t: t.resize_(1 << 20),
    "shrink": lambda t: t.resize_(3),
    "free": lambda t: t.untyped_storage().resize_(0),
    "set": lambda t: t.set_(t.clone()),
    "transpose": lambda t: t.t_(),
    "share": lambda t: t.share_memory_() if t.is_cpu else t.set_(t.clone()),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
@pytest.mark.parametrize("name", ["x", "out", "the result"])
def test_a_plan_refuses_a_tensor_that_was_given_other_memory(torch, randn, move, name):
    x, out = randn(30, 30), None if name == "the result" else randn(30, 30)
    plan = ca.relu.bind(x, out=out)
    y = plan()
    assert torch.equal(y, x.relu())
    move(x if name == "x" else y)
    gc.collect()
    with pytest.raises(ValueError, match=f"{name} has been given other memory"):
        plan()


def freed(torch, start):
    x = torch.ones(4 + start)[start:]
    x.untyped_storage().resize_(0)
    return x


def fake(torch):
    with torch._subclasses.FakeTensorMode():
        return torch.ones(4)


REFUSED = {
    "sparse": (lambda t: t.ones(4).to_sparse(), "to_dense"),
    "sparse rows": (lambda t: t.ones(2, 2).to_sparse_csr(), "to_dense"),
    "quantized": (lambda t: t.quantize_per_tensor(t.ones(4), 0.1, 0, t.qint8), "dequantize"),
    "meta": (lambda t: t.ones(4, device="meta"), "meta device"),
    "nested": (lambda t: t.nested.nested_tensor([t.ones(2)], layout=t.jagged), r"values\(\)"),
    "integer": (lambda t: t.ones(4, dtype=t.int32), r"int32.*x\.float\(\)"),
    "complex": (lambda t: t.ones(4, dtype=t.complex64), r"x\.real"),
    "float8": (lambda t: t.ones(4).to(t.float8_e4m3fn), "float8_e4m3fn"),
    "fake": (fake, "no memory"),
    "freed": (lambda t: freed(t, 0), "no memory"),
    "freed with an offset": (lambda t: freed(t, 3), "no memory"),
}


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(("make", "remedy"), REFUSED.values(), ids=REFUSED)
def test_a_tensor_without_plain_float_memory_is_refused(torch, make, remedy):
    bad, good, other = make(torch), torch.full((4,), -7.0), torch.ones(4)
    ca.relu(other, out=other)  # a shortcut must not take it for these
    ca.relu.backward(other, other, out=other)
    with pytest.raises(TypeError, match=remedy):
        ca.relu(bad, out=good)
    # A converted copy would be of no use as out.
    converts = any(word in remedy for word in ("dequantize", "int32", "real"))
    with pytest.raises(TypeError, match="an out that has the result's" if converts else remedy):
        ca.relu(good, out=bad)
    with pytest.raises(TypeError, match=remedy):
        ca.relu.backward(bad, good, out=good)
    assert good.tolist() == [-7.0] * 4


def test_a_repeated_call_notices_autograd_and_tracers(torch, randn):
    x = randn(4, grad=True)
    with torch.no_grad():
        assert not any(ca.silu(tensor).requires_grad for tensor in (x, x, x.detach()))
    assert ca.silu(x).requires_grad
    assert torch.equal(torch.vmap(ca.silu)(x.expand(2, 4))[1], ca.silu(x))
    traced = torch.fx.experimental.proxy_tensor.make_fx(lambda t: ca.silu(t))(x.detach())
    assert torch.equal(traced(-x), ca.silu(-x))
    assert torch.equal(torch.autograd.grad(traced(x).sum(), x)[0], ca.silu.derivative()(x))
    assert torch.equal(torch.func.grad(lambda x: traced(x).sum())(x), ca.silu.derivative()(x))


def test_an_expanded_out_is_refused(randn):
    with pytest.raises(ValueError, match="overlaps itself"):
        ca.relu(randn(4), out=randn(1).expand(4))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_layer_copies_weights_that_are_a_parameter(torch, randn, dtype):
    slope = torch.nn.Parameter(randn(6, dtype=getattr(torch, dtype))[::2])
    x = randn(2, 3, 4)
    want = ca.prelu(x, slope.detach())
    layer = ca.Layer("PReLU", slope=slope)
    slope.data.zero_()
    assert torch.equal(layer(x), want)
    assert_same_bits(layer(to_numpy(x)), to_numpy(want))


def test_a_layer_gives_the_gradient_of_its_weights_as_a_tensor(torch, randn):
    x, dy = randn(4, 3), randn(4, 3)
    found = ca.Layer("Scale", weights=np.ones(3, np.float32)).backward(dy, x, wrt="weights")
    torch.testing.assert_close(found, (x * dy).sum(0))


def test_a_layer_first_used_for_inference_can_be_trained_through(torch, randn):
    layer, x = ca.Layer("Scale", weights=[2.0, 3.0]), randn(1, 2, grad=True)
    with torch.inference_mode():
        layer(x)
    layer(x).sum().backward()
    assert x.grad.tolist() == [[2.0, 3.0]]


@pytest.mark.parametrize("name", ["int8", "uint8", "float8_e4m3fn", "float8_e5m2"])
def test_8_bit_tensors_and_torchs_dtypes(torch, randn, name):
    dtype, x = getattr(torch, name), randn(50).abs()
    q = ca.quantize(x, 0.125, dtype=dtype)
    want = (x * 8 if dtype.is_floating_point else (x * 8).round()).to(dtype)
    assert q.dtype == dtype
    assert torch.equal(ca.dequantize(q, 1.0), want.float())
    assert torch.equal(ca.cast(x, torch.bfloat16), x.bfloat16())
