"""Ops in torch's autograd."""

import weakref

import numpy as np
import pytest

import cudnn_act as ca
from cudnn_act import ops
from testkit.helpers import block, lstm_cell

# Forward mode loads parts of torch that use its own deprecated `torch.jit.script`.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

#: Where an op is defined, for those that are not defined everywhere.
DOMAINS = dict.fromkeys(
    ["sqrt", "rsqrt", "log", "log1p", "reciprocal", "acosh", "power"], (1.2, 4.0)
)
DOMAINS |= dict.fromkeys(["asin", "acos", "atanh", "tan"], (-0.9, 0.9))
PARAMETERS = {"power": (1.7, 0.8, 0.1), "exp": (0.5, 0.2), "clip": (-1.0, 2.0), "swish": (1.702,)}
PARAMETERS["cast"] = ("float64",)
EVERY_MODE = dict.fromkeys(
    ("check_forward_ad", "check_batched_grad", "check_batched_forward_grad"), True
)
#: Their derivatives are not the slopes of their values.
STEPPED = {"quantize", "quantize_dynamic", "dequantize", "stop_gradient"}


@pytest.mark.parametrize("name", sorted(set(ops.__all__) - STEPPED))
def test_gradcheck_passes_for_every_op(torch, device, name):
    op, inputs = getattr(ca, name), arguments(torch, device, name)
    assert torch.autograd.gradcheck(op, inputs, **EVERY_MODE)
    assert torch.autograd.gradgradcheck(op, inputs, fast_mode=True)


def arguments(torch, device, name):
    op, (low, high) = getattr(ca, name), DOMAINS.get(name, (-4.0, 7.0))
    shapes = [(2, 4)] * (1 if name == "cast" else op._definition.required)
    if name in ("prelu", "scale_shift"):
        shapes = [(2, 4), (4,), (4,)][: 2 + (name == "scale_shift")]
    random = np.random.default_rng(1)
    arrays = [torch.tensor(random.uniform(low, high, shape), device=device) for shape in shapes]
    inputs = [array.requires_grad_() for array in arrays]
    if name == "where":
        inputs[0] = inputs[0] > 1
    if name == "cross_entropy":
        inputs[1] = torch.tensor([3, 1], device=device)
    return (*inputs, *PARAMETERS.get(name, ()))


@ca.fuse
def broadcasting(x, row, column, alpha):
    return ca.celu(x * row, alpha) / (2 + ca.tanh(column)) + ca.gelu(row, "tanh")


@ca.fuse
def along_two_axes(x, w):
    return ca.prelu(ca.scale_shift(x, w, axis=0), w, axis=1)


@pytest.mark.parametrize(
    ("op", "shapes", "numbers"),
    [
        (block, [(2, 3, 2), (3,), (3, 2), (2,)], ()),
        (broadcasting, [(2, 1, 3), (3,), (4, 1)], (0.7,)),
        (along_two_axes, [(3, 3), (3,)], ()),
        (lstm_cell, [(2, 2)] * 4 + [(2,)], ()),
        (ca.snake, [(2, 3), (3,)], ()),
        (ca.packed(ca.clamped_swiglu, interleaved=True), [(2, 4)], (2.0,)),
    ],
)
def test_gradcheck_passes_for_fused_functions_that_broadcast(torch, randn, op, shapes, numbers):
    inputs = [randn(*shape, dtype=torch.float64, grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(op, (*inputs, *numbers), **EVERY_MODE)
    assert torch.autograd.gradgradcheck(
        op, (*inputs, *numbers), check_fwd_over_rev=True, check_batched_grad=True
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_autograd_gives_what_backward_gives_in_each_inputs_dtype(torch, randn, dtype):
    x, dy = (randn(4, 3, dtype=getattr(torch, dtype), grad=grad) for grad in (True, False))
    slope = randn(3, grad=True)
    ca.prelu(x, slope).backward(dy)
    want = ca.prelu.backward(dy, x.detach(), slope.detach(), wrt=("x", "slope"))
    torch.testing.assert_close((x.grad, slope.grad), want, rtol=0, atol=0)


def test_only_the_tensors_that_require_grad_get_one(torch, randn):
    x, weights, bias = randn(4, 3), randn(3), randn(3, grad=True)
    ca.scale_shift(x, weights, bias).sum().backward()
    assert (x.grad, weights.grad, bias.grad.tolist()) == (None, None, [4.0] * 3)


def test_a_tensor_that_is_passed_twice_gets_both_gradients(torch, randn):
    x = randn(5, grad=True)
    ours, theirs = (torch.autograd.grad(y.sum(), x) for y in (ca.glu(x, x), x.sigmoid() * x))
    torch.testing.assert_close(ours, theirs)


def test_descriptors_join_autograd(torch, randn):
    x = randn(5, grad=True)
    with ca.ActivationDescriptor("elu", 0.5) as act:
        y = act(x)
    want = torch.autograd.grad(torch.nn.functional.elu(x, 0.5).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), want)


def test_nothing_but_the_inputs_is_saved(torch, randn):
    inputs, saved = [randn(*shape, grad=True) for shape in ((2, 3), (3,), (3,), (2, 3))], []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        block(*inputs)
    assert [tensor.data_ptr() for tensor in saved] == [tensor.data_ptr() for tensor in inputs]


def test_an_input_is_released_by_the_backward_pass(randn):
    hidden = randn(4, grad=True) * 2
    alive, y = weakref.ref(hidden), ca.silu(hidden)
    del hidden
    y.sum().backward()
    assert alive() is None


def test_an_input_that_was_overwritten_is_noticed(randn):
    hidden = randn(4, grad=True) * 2
    y = ca.silu(hidden)
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_checkpointing_gives_the_same_gradient(torch, randn):
    from torch.utils.checkpoint import checkpoint

    x = randn(5, grad=True)
    y = checkpoint(lambda x: ca.mish(ca.silu(x)), x, use_reentrant=False)
    (want,) = torch.autograd.grad(ca.mish(ca.silu(x)).sum(), x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], want)


def test_derivatives_of_any_order_are_torchs(torch, randn):
    x = randn(4, dtype=torch.float64, grad=True)
    ours, theirs = ca.silu(x) + x * x, x * x.sigmoid() + x * x
    for _ in range(4):
        ours, theirs = (
            torch.autograd.grad(y.sum(), x, create_graph=True)[0] for y in (ours, theirs)
        )
        torch.testing.assert_close(ours, theirs)


def test_an_explicit_backward_can_be_differentiated(torch, randn):
    dy, x = (randn(4, dtype=torch.float64, grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(ca.silu.backward, (dy, x))


def test_a_tangent_is_carried_along(torch, randn):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        x = forward_ad.make_dual(randn(4), randn(4))
        ours, theirs = (forward_ad.unpack_dual(y).tangent for y in (ca.silu(x), x * x.sigmoid()))
    torch.testing.assert_close(ours, theirs)


def test_a_numpy_operand_that_changes_before_backward_is_the_one_that_was_used(torch):
    x, w = torch.ones(1, 2, requires_grad=True), np.float32([2, 3])
    y = ca.scale_shift(x, w)
    w[:] = 0
    y.sum().backward()
    assert x.grad.tolist() == [[2, 3]]


def test_an_incoming_gradient_may_be_a_zero_tensor_without_memory(torch, twins, randn):
    x = randn(3, grad=True)
    (torch.sgn(twins.Tanh()(x)) + x).sum().backward()
    assert x.grad.tolist() == [1, 1, 1]


def test_a_learned_parameter_is_not_told_to_become_a_float(torch, randn):
    with pytest.raises(TypeError, match=r"To learn it.*ca\.fuse") as raised:
        ca.swish(randn(3), randn(grad=True))
    assert "float(" not in str(raised.value)


def test_a_gradient_is_not_dropped_when_the_result_is_no_tensor(torch):
    with pytest.raises(TypeError, match="first array is no tensor"):
        ca.glu(np.ones(3), torch.ones(3, requires_grad=True))


@pytest.mark.parametrize(
    "call",
    [
        lambda tracked, plain: ca.relu(tracked, out=plain),
        lambda tracked, plain: ca.relu(plain, out=tracked),
        lambda tracked, plain: ca.relu.backward(plain, tracked, out=plain),
        lambda tracked, plain: ca.relu.bind(tracked, out=plain)(),
    ],
    ids=["input", "out", "backward", "bind"],
)
def test_out_and_bind_refuse_tensors_that_require_grad_in_grad_mode_only(torch, device, call):
    tracked = torch.full((4,), -1.0, device=device, requires_grad=True)
    plain = torch.full((4,), -1.0, device=device)
    with pytest.raises(ValueError, match=r"require grad; pass tensor\.detach\(\)"):
        call(tracked, plain)
    assert tracked.tolist() == plain.tolist() == [-1.0] * 4
    with torch.no_grad():
        assert call(tracked, plain).tolist() == [0.0] * 4


@pytest.mark.parametrize("grad", [False, True])
def test_a_wrong_dy_or_wrt_is_refused(randn, grad):
    x = randn(4, grad=grad)
    with pytest.raises(ValueError, match=r"dy has shape \(3,\)"):
        ca.relu.backward(randn(3), x)
    with pytest.raises(ValueError, match="wrt='bias'"):
        ca.relu.backward(randn(4), x, wrt="bias")
