"""Tensors that are written to between the forward and the backward pass."""

import copy

import numpy as np
import pytest

from tests.torch.compiler.test_backend import assert_alike, calls_of_every_function, fused
from tests.torch.test_modules import saved_by

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.mark.parametrize("option", ["fused", "foreach"])
@pytest.mark.parametrize("norm", ["LayerNorm", "RMSNorm"])
def test_an_encoder_may_be_stepped_before_its_heads_backward_pass(
    torch, fast, randn, caplog, norm, option
):
    nn, x = torch.nn, randn(32, 8)
    layers = nn.Linear(8, 16), getattr(nn, norm)(16), nn.GELU(), nn.Linear(16, 4)
    model = nn.Sequential(*layers).to(x.device)

    def gradient(compile):
        own = copy.deepcopy(model)
        loss, encoder = compile(own)(x).square().sum(), list(own[:3].parameters())
        loss.backward(inputs=encoder, retain_graph=True)
        torch.optim.Adam(encoder, 0.1, **{option: True}).step()
        return torch.autograd.grad(loss, own[3].weight)

    assert_alike(torch, gradient(fast), gradient(lambda f: f), rtol=1e-5, atol=1e-4)
    assert "recomputed for linear" in caplog.text


@pytest.mark.parametrize("option", ["fused", "foreach"])
def test_a_latent_code_may_be_stepped_before_its_heads_backward_pass(
    torch, fast, randn, caplog, option
):
    start, weight = randn(8, 16), randn(16, 4, grad=True)

    def function(z):
        return (torch.nn.functional.gelu(z) @ weight).square().sum()

    def gradient(f):
        loss = f(z := start.clone().requires_grad_())
        loss.backward(inputs=[z], retain_graph=True)
        torch.optim.Adam([z], 0.1, **{option: True}).step()
        return torch.autograd.grad(loss, weight)

    assert_alike(torch, gradient(fast(function)), gradient(function), rtol=1e-5, atol=1e-3)
    assert "recomputed" in caplog.text


def test_an_ordinary_step_copies_no_large_leaf_that_torch_saves(torch, fast, randn, caplog):
    def function(gate, up, weight):
        return torch.nn.functional.linear(torch.nn.functional.silu(gate) * up, weight)

    compiled, args = fast(function), [randn(8, 8, grad=True) for _ in range(3)]
    compiled(*args)
    with torch.profiler.profile() as profile:
        compiled(*args).sum().backward()
    assert "recomputed" in caplog.text
    assert "aten::clone" not in [
        event.name
        for event in profile.events()
        if event.cpu_parent and "Region" in event.cpu_parent.name
    ]
    assert {t.data_ptr() for t in saved_by(torch, compiled, *args)[1]} == {
        t.data_ptr() for t in args
    }


@pytest.mark.parametrize("written", [0, 1])
@pytest.mark.parametrize("norm", ["instance_norm", "rms_norm"])
def test_what_torchs_norm_copies_may_be_rewritten(torch, fast, caplog, norm, written):
    functional, dtype = torch.nn.functional, torch.bfloat16 if norm == "rms_norm" else torch.float32
    x = torch.randn(2, 8, 4, 8).to(dtype, memory_format=torch.channels_last)
    values = x, torch.randn(8).to(dtype)

    def function(x, w):
        y = (
            functional.rms_norm(x, [8], w)
            if norm == "rms_norm"
            else functional.instance_norm(x, weight=w)
        )
        return y * 2

    def gradients(f, factor):
        leaves = [each.clone().requires_grad_() for each in values]
        y = f(*leaves)
        leaves[written].data.mul_(factor).add_(1 - factor)
        return torch.autograd.grad(y, leaves, x)[1 - written]

    compiled, is_safe = fast(function), torch.equal(gradients(function, 1), gradients(function, -2))
    assert is_safe or (norm, written) == ("rms_norm", 1)
    assert torch.equal(gradients(compiled, 1), gradients(compiled, -2)) or not is_safe
    assert any(norm in message for message in fused(caplog))


@pytest.mark.parametrize("is_counted", [False, True])
@pytest.mark.parametrize("followed", [False, True])
@pytest.mark.parametrize("norm", ["frozen", "training", "groups", "instances"])
def test_a_norms_bias_may_be_updated(torch, fast, randn, caplog, norm, followed, is_counted):
    nn, x = torch.nn, randn(4, 2, 5, 5)
    chosen = {
        "frozen": nn.BatchNorm2d(4).eval(),
        "training": nn.BatchNorm2d(4),
        "groups": nn.GroupNorm(2, 4),
        "instances": nn.InstanceNorm2d(4, affine=True),
    }[norm]
    rest = [nn.ReLU()] * followed + [nn.Conv2d(4, 2, 1)]
    model = nn.Sequential(nn.Conv2d(2, 4, 1, bias=False), chosen, *rest).to(x.device)

    def gradients(compile):
        own = copy.deepcopy(model)
        loss = compile(own)(x).sin().sum()
        with torch.no_grad():
            (own[1].bias if is_counted else own[1].bias.data).add_(0.5)
        return torch.autograd.grad(loss, list(own.parameters()))

    assert_alike(torch, gradients(fast), gradients(lambda f: f), rtol=1e-4, atol=1e-4)
    assert fused(caplog)


@pytest.mark.parametrize("view", ["whole", "sliced", "idle dropout"])
def test_numpy_may_refill_a_buffer_between_forward_passes(torch, fast, caplog, view):
    functional, rows = torch.nn.functional, np.empty((16, 8), np.float32)
    position, weight = (torch.nn.Parameter(torch.randn(n, 8)) for n in (1, 3))

    def function(x):
        x = x[:9] if view == "sliced" else x
        x = functional.dropout(x, 0.5, False).view(-1, 8) if view == "idle dropout" else x
        return functional.linear(functional.gelu(x + position), weight)

    def gradients(f):
        random, loss = np.random.default_rng(0), 0
        for _ in range(3):
            random.standard_normal(dtype=np.float32, out=rows)
            loss = loss + f(torch.from_numpy(rows)).sin().sum()
        return torch.autograd.grad(loss, (position, weight))

    assert_alike(torch, gradients(fast(function)), gradients(function), rtol=1e-5, atol=1e-4)
    assert "recomputed" in caplog.text


@pytest.mark.parametrize("kinds", ["parameter plain", "plain tracked", "tracked parameter"])
def test_no_function_sees_a_write_that_torchs_gradient_does_not(torch, twins, fast, caplog, kinds):
    """Each operand is rewritten behind autograd's back. It is a leaf of one of three kinds."""
    functional, relu = torch.nn.functional, twins.ReLU(saves="output")
    calls = [
        *calls_of_every_function(torch),
        *(lambda x, y: torch.addcmul(x, y, y), lambda x, y: relu(x), lambda x, y: x.softmax(-1)),
        *(lambda x, y: (x + y).sin(), lambda x, y: functional.layer_norm(x * 2, [4], y[0])),
    ]
    values = torch.linspace(0.1, 0.9, 16, dtype=torch.float64).view(2, 2, 4)

    def leaf(value, kind):
        if kind == "parameter":
            return torch.nn.Parameter(value.clone())
        return value.clone().requires_grad_(kind == "tracked")

    def function(pairs):
        return [(f(x, y) + x + y).exp() for f, (x, y) in zip(calls, pairs, strict=True)]

    def gradients(f, written):
        pairs = [list(map(leaf, values, kinds.split())) for _ in calls]
        results = f(pairs)
        for pair in pairs:
            if written is not None:
                pair[written].data.mul_(-0.5)
        moving = ([each for each in pair if each.requires_grad] for pair in pairs)
        found = zip(results, moving, strict=True)
        return [torch.stack(torch.autograd.grad(y.sum(), xs)).nan_to_num() for y, xs in found]

    compiled, want, compared = fast(function), gradients(function, None), 0
    for written in 0, 1:
        both = zip(gradients(compiled, written), gradients(function, written), strict=True)
        for n, (ours, theirs) in enumerate(both):
            # An input that torch saves must stay as it is, even if its slope reads only the sign.
            pair = list(map(leaf, values, kinds.split()))
            is_saved = any(t.is_set_to(pair[written]) for t in saved_by(torch, calls[n], *pair)[1])
            is_free = kinds.split()[written] == "parameter" or not is_saved
            if is_free and torch.equal(theirs, want[n]):
                compared += 1
                assert_alike(torch, ours, theirs, msg=lambda m, n=n: f"call {n}: {m}")
    assert compared > len(calls)
    assert len(fused(caplog)) >= len(calls)


def results_to_overwrite(torch):
    """Each gives a result that torch has not saved."""

    def a_padded_softmax(x):
        return torch.nn.functional.pad((x * 2).softmax(-1), (0, 1))

    def a_padded_relu(x):
        return torch.nn.functional.pad((x * 2).relu(), (0, 1))

    def a_divisor(x):
        y = x.sin() * x + 9
        return y, (2 / y * x).clone()

    return {name: f for name, f in locals().items() if name != "torch"}


@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize("name", results_to_overwrite(None))
def test_a_result_that_torch_does_not_save_may_be_overwritten(torch, fast, randn, name, where):
    chosen = results_to_overwrite(torch)[name]

    def make(x):
        results = chosen(x)
        return results if isinstance(results, tuple) else (results,)

    def write(results):
        results[0][:, -1] = 1
        return sum(each.sin().sum() for each in results)

    def function(x):
        return write(make(x))

    x = randn(4, 8, grad=True)
    loss = fast(function)(x) if where == "inside" else write(fast(make)(x))
    assert_alike(torch, torch.autograd.grad(loss, x), torch.autograd.grad(function(x), x))


@pytest.mark.parametrize("write", ["added to", "assigned to", "through a view"])
@pytest.mark.parametrize("idle", ["not training", "p=0", "torch.dropout"])
def test_a_dropout_that_drops_nothing_returns_its_input(torch, fast, randn, idle, write):
    def function(x, w):
        h = x @ w
        a = torch.nn.functional.gelu(h + 1) @ w
        if idle == "torch.dropout":
            d = torch.dropout(h, 0.5, train=False)
        else:
            d = torch.nn.functional.dropout(h, 0.0 if idle == "p=0" else 0.5, idle == "p=0")
        if write == "added to":
            d += a
        elif write == "assigned to":
            d[0] = a[1]
        else:
            d.view(-1).add_(a.view(-1))
        return d + h

    args = randn(4, 4, grad=True), randn(4, 4, grad=True)
    found, want = (
        (y := f(*args), torch.autograd.grad(y.sum(), args)) for f in (fast(function), function)
    )
    assert_alike(torch, found, want, rtol=1e-5, atol=1e-3)
