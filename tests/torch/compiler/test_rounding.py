"""Narrow types and extreme scales give no NaN, infinity or lost digit that eager mode does not."""

import pytest

from tests.torch.compiler.test_backend import assert_alike, calls_of_every_function, fused

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def sharp_programs(torch):
    """In each, a value that was rounded for one use and not for another would show."""

    def a_comparison_guards_a_root(x):
        y = x * 1.1
        return torch.where(y <= 1, (1 - y).sqrt(), 0)

    def the_value_is_computed_twice(x):
        return torch.where(x * 1.1 * 2 <= 2, (1 - x * 1.1).sqrt(), 0)

    def a_fractional_part(x):
        y = x * 11.1
        return y - y.floor()

    def a_fractional_part_of_two_products(x):
        return x * 11.1 - (11.1 * x).floor()

    def the_floor_is_taken_in_float32(x):
        y = x * 11.1
        return y.float() - y.float().floor()

    def min_max_scaling(x):
        y = x * 1.1 + 0.3
        low, high = y.amin(-1, keepdim=True), y.amax(-1, keepdim=True)
        return ((y - low) / (high - low)).sqrt()

    def only_the_domain_ends(x):
        return (x / 1.1 * 1.1 / x).acos()

    def a_divisor_cancels(x):
        return x / (x * 1.1 - x * 1.101)

    def the_root_is_torchs(x):
        y = x * 1.1
        return torch.where(y <= 1, (1 - y).flip(0).sqrt().flip(0), 0)

    def integers_are_made(x):
        return (x * 50.1 + 0.3).long()

    def the_caller_gets_both(x):
        y = x * 1.1
        return y, 1 - y

    return {name: f for name, f in locals().items() if name != "torch"}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", sharp_programs(None))
def test_all_that_see_a_rounded_value_see_the_same(torch, fast, randn, caplog, name, dtype):
    function, x = sharp_programs(torch)[name], randn(256, 64, dtype=getattr(torch, dtype))
    exact = {"rtol": 0, "atol": 0} if name.startswith(("a_frac", "the_floor", "the_caller")) else {}
    assert_alike(torch, fast(function)(x), function(x), **exact)
    assert fused(caplog)


@pytest.mark.parametrize("shift", [0, 1])
def test_no_function_jumps_or_leaves_its_domain_for_an_unrounded_operand(torch, fast, shift):
    """This fails for an entry of the table that lacks `is_exact` or `edges`."""
    calls, x = list(calls_of_every_function(torch)), torch.arange(-768, 768).bfloat16() / 256

    def function(xs):  # no two calls share an expression, which would be rounded for both
        return [f(x * 1.1 - shift, x.flip(0) * 0.7) for f, x in zip(calls, xs, strict=True)]

    xs = [x.clone() for _ in calls]
    for n, (ours, theirs) in enumerate(zip(fast(function)(xs), function(xs), strict=True)):
        ours, theirs = ours[theirs.isfinite()], theirs[theirs.isfinite()]  # noqa: PLW2901
        assert_alike(torch, ours, theirs, rtol=0.05, atol=0.08, msg=lambda m, n=n: f"{n}: {m}")


def test_min_max_scaling_leaves_no_nan_in_a_weights_gradient(torch, fast, randn):
    def function(x, w):
        y = x * 1.1
        low, high = y.amin(-1, keepdim=True), y.amax(-1, keepdim=True)
        return ((y - low) / (high - low)) ** w

    x, w = randn(256, 64, dtype=torch.bfloat16), randn(64, dtype=torch.bfloat16).abs() + 1
    w.requires_grad_()
    found, want = (torch.autograd.grad(f(x, w).sum(), w) for f in (fast(function), function))
    assert want[0].isfinite().all()
    assert_alike(torch, found, want)


@pytest.mark.parametrize("form", ["expanded", "both factors", "widened for two products"])
def test_gradients_that_autocast_adds_in_float32_do_not_overflow(torch, fast, device, form):
    def function(q, w):
        if form == "expanded":
            return torch.nn.functional.linear((q.tanh() * 1e-3).expand(16, -1, -1), w)
        if form == "both factors":
            return (h := q[0].tanh() * 1e-3 + 1) @ h
        h = ((q.half() * 1e-3).tanh() + 1).float().view(8, 8)
        return h @ w + h @ w - h @ w - h @ w

    q, w = torch.ones(1, 8, 8, device=device, requires_grad=True), torch.ones(8, 8, device=device)

    def gradient(f):
        with torch.autocast(device.type, torch.float16):
            y = f(q, w)
        return torch.autograd.grad(y, q, torch.full_like(y, 4096))[0]

    want = gradient(function)
    assert want.isfinite().all()
    assert_alike(torch, gradient(fast(function)), want)


def norms(torch):
    functional = torch.nn.functional
    return {
        "layer_norm": lambda x, eps: functional.layer_norm(x, [64], eps=eps),
        "rms_norm": lambda x, eps: functional.rms_norm(x, [64], eps=eps),
        "group_norm": lambda x, eps: functional.group_norm(x, 4, eps=eps),
        "instance_norm": lambda x, eps: functional.instance_norm(x, eps=eps),
        "batch_norm": lambda x, eps: functional.batch_norm(x, None, None, training=True, eps=eps),
    }


@pytest.mark.parametrize(
    "name", ["layer_norm", "rms_norm", "group_norm", "instance_norm", "batch_norm"]
)
def test_a_norm_has_its_gradient_at_extreme_scales(torch, fast, randn, caplog, name):
    def function(x):
        return norms(torch)[name](x, 1e-35).tanh()

    def outcome(f, x):
        y = f(x.requires_grad_())
        return y.double(), torch.autograd.grad(y, x, dy.to(y.dtype))[0].double() * scale

    compiled, dy = fast(function), randn(32, 8, 64)
    for scale in (1e-16, 1e-13, 1e15, 1e17, *[1e18] * (name in ("instance_norm", "batch_norm"))):
        x = randn(32, 8, 64) * scale
        want = outcome(function, x.double())
        assert_alike(torch, outcome(compiled, x), want, rtol=1e-5, atol=1e-5)
    assert any(name in message for message in fused(caplog))


@pytest.mark.parametrize("axes", [None, 0, 1])
def test_a_variance_is_right_wherever_it_is_in_range(torch, fast, randn, caplog, axes):
    def function(x):
        return (x * 2).var(axes)

    def outcome(f, x):
        y = f(x.requires_grad_())
        return y.double() / scale**2, torch.autograd.grad(y.sum(), x)[0].double() / scale

    compiled = fast(function)
    for scale in 1e-18, 1, 1e17, 2e18:
        x = randn(256, 512) * scale
        assert_alike(
            torch, outcome(compiled, x), outcome(function, x.double()), rtol=1e-5, atol=1e-7
        )
    assert fused(caplog)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("correction", [3.5, 4, 9])
def test_a_variance_may_lack_degrees_of_freedom(torch, fast, randn, correction, dynamic):
    def function(x):
        return (x * 2).var(-1, correction=correction)

    compiled = fast(function, dynamic=dynamic)
    for length in 12, 4, 3:
        x = randn(5, length, grad=True)
        found, want = ((y := f(x), torch.autograd.grad(y.sum(), x)) for f in (compiled, function))
        assert_alike(torch, found, want)


def test_a_single_value_has_torchs_variance(torch, fast, randn):
    def function(x):
        return (x * 2).var(-1)

    x = randn(5, 1, grad=True)
    found, want = ((y := f(x), torch.autograd.grad(y.sum(), x)) for f in (fast(function), function))
    assert_alike(torch, found, want)
