"""Ops under `torch.func`, beside the same formulas in torch's own ops."""

import numpy as np
import pytest

import cudnn_act as ca
from testkit.helpers import block, lstm_cell

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def silu(x):
    return x * x.sigmoid()


def torch_lstm(x, w):
    c = x.sigmoid() * w + x.sigmoid() * x.tanh()
    return x.sigmoid() * c.tanh() * c


#: Ours and torch's, for x of shape (2, 4, 4) and w of shape (4,).
PAIRS = {
    "channels": (lambda x, w: block(x, w, 0.5, w), lambda x, w: silu(x * w[:, None] + 0.5) + w),
    "tuple": (lambda x, w: (pair := lstm_cell(x, x, x, x, w))[0] * pair[1], torch_lstm),
    "packed": (
        ca.fuse(lambda x, w: ca.packed(ca.swiglu, True)(x + w) + ca.silu_and_mul(x)),
        lambda x, w: silu((x + w)[..., ::2]) * (x + w)[..., 1::2] + silu(x[..., :2]) * x[..., 2:],
    ),
    "unused": (ca.fuse(lambda x, w: ca.sin(x) ** 2), lambda x, w: x.sin() ** 2),
    "stated": (
        ca.fuse(lambda x, w: ca.round(x), derivative=lambda x, w: (x * w, 0)),
        lambda x, w: x.round() + (half := x * x * w.detach() / 2) - half.detach(),
    ),
}


def transforms(func, f):
    def loss(x, w):
        return f(x, w).square().sum()

    def batch(tensor, axis):
        return tensor.unsqueeze(axis).repeat_interleave(3, axis).cumsum(axis)

    both = (0, 1)
    return {
        "vmap": lambda x, w: func.vmap(f, (2, None))(batch(x, 2), w),
        "vmap of weights": lambda x, w: func.vmap(f, (None, 1))(x, batch(w, 1)),
        "nested vmap": lambda x, w: func.vmap(func.vmap(f, (0, None)), (None, 0))(
            batch(x, 0), batch(w, 0)
        ),
        "per-sample gradients": lambda x, w: func.vmap(func.grad(loss, both), (0, None))(
            batch(x, 0), w
        ),
        "gradient of vmap": lambda x, w: func.grad(
            lambda w: func.vmap(loss, (0, None))(batch(x, 0), w).sum()
        )(w),
        "jvp": lambda x, w: func.jvp(f, (x, w), (x.cos(), w.cos())),
        "vjp": lambda x, w: (pair := func.vjp(f, x, w))[1](pair[0]),
        "hessian": func.hessian(loss),
        "forward twice": func.jacfwd(func.jacfwd(loss)),
        "reverse twice": func.jacrev(func.jacrev(loss)),
    }


@pytest.mark.parametrize("pair", PAIRS)
def test_every_transform_gives_torchs_values(torch, randn, pair):
    x, w = randn(2, 4, 4, dtype=torch.float64), randn(4, dtype=torch.float64)
    ours, theirs = (transforms(torch.func, f) for f in PAIRS[pair])
    for name in ours:
        torch.testing.assert_close(
            ours[name](x, w), theirs[name](x, w), msg=lambda m, n=name: n + m
        )


def test_autograd_outside_a_transform_reaches_through_it(torch, randn):
    x = randn(3, 2, dtype=torch.float64, grad=True)
    assert torch.autograd.gradcheck(torch.vmap(torch.func.grad(lambda x: ca.gelu(x).sum())), x)


def test_vmap_over_the_backward_pass_of_an_ordinary_call(torch, randn):
    x, w, dys = randn(2, 3, grad=True), randn(3, grad=True), randn(4, 2, 3)
    y = ca.prelu(x, w)
    want = [torch.autograd.grad(y, (x, w), dy, retain_graph=True) for dy in dys]
    want = tuple(map(torch.stack, zip(*want, strict=True)))
    batched = torch.vmap(lambda dy: torch.autograd.grad(y, (x, w), dy, retain_graph=True))(dys)
    torch.testing.assert_close(batched, want)
    torch.testing.assert_close(torch.autograd.grad(y, (x, w), dys, is_grads_batched=True), want)


def test_a_constant_tensor_a_numpy_array_and_a_twin_inside_a_transform(torch, twins):
    fixed, x = torch.tensor([[1.0, 2.0]]), torch.tensor([[-1.0, 3.0]])
    relu = twins.ReLU(inplace=True, saves="output")
    slope = torch.func.grad(
        lambda x: relu(ca.scale_shift(x * ca.relu2(fixed), np.float32([2, 3]))).sum()
    )
    assert slope(x).tolist() == [[0, 12]]


def test_out_is_refused_under_a_transform(torch):
    with pytest.raises(TypeError, match="out= and stream= cannot be used"):
        torch.vmap(lambda x: ca.relu(x, out=x))(torch.ones(2, 2))
