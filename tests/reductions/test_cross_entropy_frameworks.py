"""`cross_entropy` on the arrays of torch, JAX and Dask."""

import functools

import numpy as np
import pytest

import cudnn_act as ca
from testkit.helpers import normal
from tests.reductions.test_cross_entropy import LABELS, X, exact

REDUCTIONS = ["mean", "none", "sum"]


@pytest.fixture
def labels(torch, device):
    return torch.tensor(LABELS, device=device)


def with_gradient(torch, function, x, *rest, **options):
    loss = function(x, *rest, **options)
    return loss, torch.autograd.grad(loss.sum(), x)[0]


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_torchs_values_also_where_all_labels_are_ignored(
    torch, randn, labels, reduction, smoothing
):
    x, options = randn(5, 7, grad=True), {"reduction": reduction, "label_smoothing": smoothing}
    for given in (x, labels), (x, labels * 0 - 100), (x[:0], labels[:0]):
        got, want = (
            with_gradient(torch, function, *given, **options)
            for function in (ca.cross_entropy, torch.nn.functional.cross_entropy)
        )
        torch.testing.assert_close(got, want, equal_nan=True)


def test_only_the_logits_and_the_labels_are_saved(torch, randn, labels):
    x, saved = randn(5, 7, dtype=torch.bfloat16, grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = ca.cross_entropy(x, labels)
    assert [t.data_ptr() for t in saved] == [x.data_ptr(), labels.data_ptr()]
    loss /= 4  # as in gradient accumulation
    loss.backward()
    want = with_gradient(torch, torch.nn.functional.cross_entropy, x.float(), labels)
    torch.testing.assert_close((4 * loss, 4 * x.grad), (want[0], want[1].bfloat16()))


def test_three_orders_in_both_modes(torch, randn, device):
    x = randn(2, 3, 2, dtype=torch.float64, grad=True)
    labels = torch.tensor([[2, -100], [0, 1]], device=device)

    def loss(x):
        return ca.cross_entropy(x, labels, reduction="none", label_smoothing=0.2, axis=1)

    def gradient(x):
        return torch.autograd.grad(loss(x).square().sum(), x, create_graph=True)[0]

    assert torch.autograd.gradcheck(loss, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(loss, x, check_fwd_over_rev=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(gradient, x, fast_mode=True)


def test_torch_func(torch, randn, labels):
    x, func = randn(3, 5, 7), torch.func
    batch = torch.stack([labels, labels.flip(0), labels.roll(1)])
    got, want = (
        (
            func.vmap(func.grad_and_value(function))(x, batch),
            func.vmap(function, (None, 0))(x[0], batch),
            func.vmap(function, (1, None))(x.transpose(0, 1), labels),
            func.hessian(function)(x[0], labels),
        )
        for function in (ca.cross_entropy, torch.nn.functional.cross_entropy)
    )
    torch.testing.assert_close(got, want)


def test_backward_and_lists_beside_tracked_tensors(torch):
    x, dy = torch.tensor(X, requires_grad=True), [1.0, 2.0, 3.0, 4.0, 5.0]
    dx = ca.cross_entropy.backward(dy, x, LABELS.tolist(), reduction="none")
    assert dx.requires_grad
    want = exact(X, LABELS, reduction="none")[1] * np.c_[dy]
    np.testing.assert_allclose(dx.detach(), want, rtol=2e-6)
    with pytest.raises(ValueError, match="dy has 2 axes, but the result has 1"):
        ca.cross_entropy.backward(torch.ones(5, 1), x, LABELS, reduction="none")


@pytest.mark.parametrize(
    "backend", ["eager", "aot_eager", "cudnn_act", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_compiled_with_changing_sizes(torch, fast, backend):
    def step(function, x, labels):
        return function(torch.tanh(x * 2) * 3, labels, label_smoothing=0.1).exp() * 2

    ours = fast(functools.partial(step, ca.cross_entropy), backend=backend, dynamic=True)
    theirs = functools.partial(step, torch.nn.functional.cross_entropy)
    for rows, classes in (5, 7), (4, 9):
        x, labels = (
            torch.tensor(normal((rows, classes), "f8"), requires_grad=True),
            torch.tensor(LABELS),
        )
        got, want = (with_gradient(torch, f, x, labels[:rows]) for f in (ours, theirs))
        torch.testing.assert_close(got, want)
    with pytest.raises(ValueError, match="label 9 is out of range"):
        ours(x, torch.full((4,), 9))


def test_exported_with_a_dynamic_batch(torch):
    class Loss(torch.nn.Module):
        def forward(self, x, labels):
            return ca.cross_entropy(x, labels, label_smoothing=0.1, axis=1)

    x = torch.tensor(normal((5, 7, 3)), requires_grad=True)
    labels, batch = torch.tensor(np.c_[LABELS, LABELS[::-1], LABELS]), {0: torch.export.Dim("n")}
    program = torch.export.export(Loss(), (x, labels), dynamic_shapes=(batch, batch))
    assert "cudnn_act" not in program.graph_module.code
    theirs = functools.partial(torch.nn.functional.cross_entropy, label_smoothing=0.1)
    got, want = (with_gradient(torch, f, x[:3], labels[:3]) for f in (program.module(), theirs))
    torch.testing.assert_close(got, want)


def test_tensors_without_memory_get_the_same_shapes_and_errors(torch):
    x, labels = torch.empty(5, 7, device="meta").half(), torch.empty(5, dtype=int, device="meta")
    loss = ca.cross_entropy(x, labels, reduction="none")
    assert (loss.shape, loss.dtype) == ((5,), torch.float32)
    with pytest.raises(ValueError, match=r"must have shape \(5,\)"):
        ca.cross_entropy(x, labels[:4])
    with pytest.raises(TypeError, match=r"int64 are not supported.*x\.float\(\)"):
        ca.relu(labels)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_jaxs_transforms(jax, reduction):
    jnp = jax.numpy

    def theirs(x, labels):
        losses = -(jax.nn.log_softmax(x) * jax.nn.one_hot(labels, 7)).sum(-1)
        return losses if reduction == "none" else losses.sum() / (labels >= 0).sum()

    def transformed(function, x, labels):
        def total(x, labels=labels):
            return jnp.square(function(x, labels)).sum()

        return (
            function(x, labels),
            jax.jvp(lambda x: function(x, labels), (x,), (x[::-1],)),
            jax.vmap(jax.grad(total))(jnp.stack([x, -x]), jnp.stack([labels, labels[::-1]])),
            jax.jvp(jax.grad(total), (x,), (x[::-1],)),
        )

    ours, given = functools.partial(ca.cross_entropy, reduction=reduction), (X, LABELS)
    got, want = (jax.jit(functools.partial(transformed, f))(*given) for f in (ours, theirs))
    got, want = (*got, ours(*map(jnp.asarray, given))), (*want, want[0])
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_dask(need, reduction):
    da = need("dask.array")
    x, labels = da.from_array(X, (2, 3)), da.from_array(LABELS, 3)
    loss = ca.cross_entropy(x, labels, reduction=reduction)
    dx = ca.cross_entropy.backward(da.ones_like(loss), x, labels, reduction=reduction)
    for got, want in zip((loss, dx), exact(X, LABELS, reduction=reduction), strict=True):
        assert got.shape == want.shape
        np.testing.assert_allclose(got.compute(), want, rtol=2e-6)
