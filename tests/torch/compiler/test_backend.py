"""The `torch.compile` backend: what it fuses, what it leaves, and that eager mode agrees."""

import re

import pytest

import cudnn_act as ca
from cudnn_act.backends.cpu import backend as cpu
from testkit.helpers import python
from tests.torch.test_modules import saved_by

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def fused(caplog):
    """A message for each region. The log has only one for those of a graph that are alike."""
    found = (re.fullmatch(r"(fused .*) \[(?:(\d+) x )?.*]", each) for each in caplog.messages)
    return [match[1] for match in found if match for _ in range(int(match[2] or 1))]


def assert_alike(torch, found, want, **tolerance):
    torch.testing.assert_close(found, want, check_stride=True, equal_nan=True, **tolerance)


def calls_of_every_function(torch):
    nn, functional = torch.nn, torch.nn.functional
    names = """abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor log log1p neg
        reciprocal relu round rsqrt sigmoid sign sin sinh sqrt square tan tanh"""
    yield from (lambda x, y, name=name: getattr(x, name)() for name in names.split())
    names = """celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish
        relu6 selu silu softplus softshrink softsign tanhshrink"""
    yield from (lambda x, y, name=name: getattr(functional, name)(x) for name in names.split())
    names = "add sub rsub mul div minimum maximum max pow"
    yield from (lambda x, y, name=name: getattr(torch, name)(x, y) for name in names.split())
    for module in (nn.GELU("tanh"), nn.Softplus(2, 1), nn.Threshold(0.1, 7), nn.Hardshrink(0.1)):
        yield lambda x, y, module=module: module(x)
    yield from (
        lambda x, y: torch.add(x, other=y, alpha=3),
        lambda x, y: 0.1 + x,
        lambda x, y: 0.1 - x,
        lambda x, y: 0.3 * x / 0.7,
        lambda x, y: 3 / x,
        lambda x, y: 2**x + x**3 + x**0 + x**0.5 + x**-2,
        lambda x, y: x.clamp(-0.1, 0.5) + x.clamp(min=y) + x.clamp_min(0) + x.clamp_max(y),
        lambda x, y: torch.where((x > 0.1) & ~(x == y) | (y <= 0), x, 0.1) + x.where(y < 1, y),
        lambda x, y: x.masked_fill(y.ne(0) ^ (x >= 3), -1) * (x < y),
        lambda x, y: torch.addcmul(x, x, y, value=0.5),
        lambda x, y: functional.leaky_relu(x, negative_slope=0.3) + functional.celu(y, 2.0),
    )


def kinks(torch, dtype):
    edges = [0, 0.1, 0.5, 1, 2.5, 3, 6, 0.77, 21]
    x = torch.tensor([*edges, *(-edge for edge in edges)], dtype=dtype)
    return [each.contiguous() for each in torch.meshgrid(x, x, indexing="ij")]


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_every_function_has_torchs_values_and_gradients(torch, fast, caplog, dtype):
    calls, (x, y) = list(calls_of_every_function(torch)), kinks(torch, getattr(torch, dtype))
    trains, copies = dtype == "float64", len(calls)
    xs, ys = ([each.clone().requires_grad_(trains) for _ in range(copies)] for each in (x, y))

    def function(xs, ys):  # the product has torch save both inputs, as a kernel does
        return [f(x, y) + x * y * 0 for f, x, y in zip(calls, xs, ys, strict=True)]

    found, want = fast(function, options={"eager_rounding": True})(xs, ys), function(xs, ys)
    assert len(fused(caplog)) == copies
    assert not [message for message in caplog.messages if message.startswith("left")]
    for n, (ours, theirs) in enumerate(zip(found, want, strict=True)):
        where = {"msg": lambda message, n=n: f"call {n}: {message}"}
        # torch's tanhshrink is two ops, and in 16 bits the second cancels.
        loose = (
            {"atol": 4e-3, "rtol": 2e-2}
            if calls[n].__defaults__ == ("tanhshrink",) and not trains
            else {}
        )
        assert_alike(torch, ours, theirs, **where, **loose)
        if trains:
            a, b = (
                torch.stack(torch.autograd.grad(z.sum(), (xs[n], ys[n]))) for z in (ours, theirs)
            )
            defined = b.isfinite() & theirs.isfinite()
            torch.testing.assert_close(a[defined], b[defined], **where)


@pytest.mark.parametrize("masked", [True, False])
def test_gradients_at_nan_are_finite_where_torchs_are(torch, fast, caplog, masked):
    """Some of torch's slopes at NaN differ between its own kernels, so those are only masked."""
    names = "relu leaky_relu" + masked * " relu6 hardsigmoid hardtanh hardshrink softshrink"
    calls = [getattr(torch.nn.functional, name) for name in names.split()]
    calls += [lambda x: x.clamp(-1, 1).square(), lambda x: x.clamp_min(0).square(), torch.abs]
    target = torch.tensor([0.25, torch.nan, -2.0, 0.75] * 16)
    xs = [torch.full((64,), 0.5, requires_grad=True) for _ in calls]

    def function(xs):  # the square has torch save as much as a kernel does
        return [f(x * x - target) + (x + 1).square() for f, x in zip(calls, xs, strict=True)]

    found, want = (
        torch.autograd.grad(ys, xs, [target.isfinite().float() + (not masked)] * len(xs))
        for ys in (fast(function)(xs), function(xs))
    )
    assert len(fused(caplog)) == len(calls)
    assert torch.stack(want).isfinite().all()
    assert_alike(torch, found, want)


def test_eager_rounding_gives_eager_modes_bits_for_arithmetic(torch, fast, randn):
    def function(x, y):
        return ((x + 0.1) * y - x / 3).clamp(max=1.1) * 0.7 + 0.3 / (0.3 - y).abs().clamp(min=0.1)

    x, y = (randn(4000, dtype=torch.bfloat16) for _ in range(2))
    assert torch.equal(fast(function, options={"eager_rounding": True})(x, y), function(x, y))
    exact = function(x.double(), y.double())
    ours, theirs = (
        (z - exact).abs().mean() for z in (fast(lambda x, y: function(x, y))(x, y), function(x, y))
    )
    assert ours < theirs


def decompositions(torch):
    root, functional = 0.7978845608028654, torch.nn.functional
    yield "gelu", lambda x: 0.5 * x * (1.0 + torch.tanh(root * (x + 0.044715 * torch.pow(x, 3.0))))
    yield "gelu", lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)))
    yield "gelu", lambda x: x * 0.5 * (1.0 + torch.erf(x / 2**0.5))
    yield "silu", lambda x: x.sigmoid() * x
    yield "quick_gelu", lambda x: x * torch.sigmoid(1.702 * x)
    yield "swish", lambda x: x * torch.sigmoid(x / 2)
    yield "mish", lambda x: x * torch.tanh(functional.softplus(x))
    yield "celu", lambda x: functional.elu(x / 2.0) * 2.0
    yield None, lambda x: functional.elu(x / -2.0) * -2.0
    yield None, lambda x: 0.5 * x * (1.0 + torch.tanh(root * (x + 0.0447 * x**3)))
    yield None, lambda x: x * torch.sigmoid(x + 1)


def test_well_known_decompositions_become_the_op_and_near_misses_do_not(torch, fast, randn, caplog):
    (names, functions), x = zip(*decompositions(torch), strict=True), randn(50)
    found = fast(lambda x: [function(x) for function in functions])(x)
    assert_alike(torch, found, [function(x) for function in functions])
    notes = [message.partition("; as ")[2].rstrip(")") or None for message in fused(caplog)]
    assert notes == list(names)
    assert torch.equal(found[0], ca.gelu(x, "tanh"))


def test_a_residual_block_is_one_kernel_that_writes_over_the_convolution(
    torch, fast, randn, caplog
):
    x = randn(2, 4, 5, 5).to(memory_format=torch.channels_last)
    conv, norm = torch.nn.Conv2d(4, 4, 1).to(x.device), torch.nn.BatchNorm2d(4).to(x.device).eval()
    norm.running_var += randn(4).abs()

    def block(x):
        out = norm(conv(x))
        out += conv(x * 1)
        return torch.nn.functional.relu(out, inplace=True)

    with torch.no_grad():
        before = x.clone()
        assert_alike(torch, fast(block)(x), block(x))
    assert torch.equal(x, before)
    (message,) = fused(caplog)
    assert message.count(",") == 2
    assert "; over " in message


def test_a_region_may_have_several_results_our_ops_and_twins(torch, twins, fast, randn, caplog):
    relu = twins.ReLU(inplace=True)

    def cell(gates, c):
        i, f, g, o = gates.chunk(4, 1)
        c = f.sigmoid() * c + ca.sigmoid(i) * g.tanh()
        return relu(o.sigmoid() * ca.celu(c, alpha=2.0)), c.clone()

    args = randn(3, 16, grad=True), randn(3, 4, grad=True)
    found, want = (
        (*ys, torch.autograd.grad(sum(ys).sum(), args)) for ys in (fast(cell)(*args), cell(*args))
    )
    assert_alike(torch, found, want)
    assert len(fused(caplog)) == 1


@pytest.mark.parametrize("amounts", [(0, 0, 0, 0), (1, 1, 1, 1), (0, 2), (0, 1, 3, 0, 1, 0)])
@pytest.mark.parametrize("order", ["contiguous_format", "channels_last"])
def test_a_result_is_written_straight_into_its_padding(torch, fast, randn, caplog, amounts, order):
    def function(x):
        padded = torch.nn.functional.pad((x * 2).relu(), amounts, value=7.0)
        return (padded + 1).sin(), torch.nn.functional.pad((x * 3).relu(), (1, -1))

    model = fast(function)
    for size in 5, 7, 6:
        x = randn(2, 3, size, 4).to(memory_format=getattr(torch, order))
        assert_alike(torch, model(x), function(x))
    assert caplog.text.count("into ") == any(amounts)


@pytest.mark.parametrize(
    ("amounts", "fill", "is_folded"),
    [
        ((2, 2, 1, 1), 0, True),
        ((2, 2, 1, 1), 1, False),
        ((0, 1, 0, 1), 0, False),
        ((1, 1), 0, False),
    ],
)
def test_a_convolution_takes_over_an_even_padding_with_zeros(
    torch, fast, randn, caplog, amounts, fill, is_folded
):
    def function(x, w):
        padded = torch.nn.functional.pad((x * 2).tanh(), amounts, value=fill)
        return torch.nn.functional.conv2d(padded, w, None, 2, (0, 1))

    args = randn(2, 3, 5, 6, grad=True), randn(4, 3, 3, 3, grad=True)
    found, want = (
        (y := f(*args), torch.autograd.grad(y.sum(), args)) for f in (fast(function), function)
    )
    assert_alike(torch, found, want, rtol=1e-5, atol=1e-4)
    assert ("tanh, pad" not in caplog.text) == is_folded


def hazards(torch):
    def an_input_is_overwritten_in_between(x, y):
        a = x.sin() + 1
        x.mul_(2)
        return a * x.cos()

    def through_a_view(x, y):
        t = x.sin() * 2
        view = t.view(-1)
        t += 1
        t.relu_()
        return view * 2 + 1, t

    def a_slice_is_assigned(x, y):
        t = x.exp() + y
        a = t.cos() * 2
        t[0] = 5
        return a + t.sin()

    def a_private_tensor_is_read_and_then_overwritten(x, y):
        t = x @ y
        a = t.sin() * 2
        t.mul_(t.sum())
        return a + (t @ y)

    def a_cast_does_nothing(x, y):
        t = x.float()
        t += 1
        return (t * 2).sin() + torch.nn.functional.dropout(x, 0.5, False)

    def a_view_outlives_the_last_reader(x, y):
        t = x @ y
        row = t[0]
        return t.sin() * 2, row

    def it_is_transposed_in_place(x, y):
        t = x.sin() * 2
        u = t + y
        t.t_()
        return u.cos() * t, t

    def grad_mode_changes(x, y):
        a = (x * y).sin()
        with torch.no_grad():
            b = a.cos() * 2
        return a * b, b

    def integers_and_options(x, y):
        return (x.long() * 2 + 1) / 3 + x.round(decimals=1) + torch.div(x, y, rounding_mode="floor")

    def mixed_orders_and_dtypes(x, y):
        return (x.t() * y.half()).sin() + y[0].double() * 2, (x.half() * y.sum().double()).cos()

    def a_condition_is_a_result(x, y):
        mask = x.sin() > y
        return mask, torch.where(mask, x, y) * 2, mask.float().mean(0).exp() * 2 + x

    def the_target_is_a_late_keyword(x, y):
        t, low = x * 2, y.sin()
        return torch.clamp_(min=low, input=t).cos(), low, t

    def the_padding_is_transposed_in_place(x, y):
        return torch.nn.functional.pad(x.sin() * y, (1, 1)).t_()

    def the_padding_is_negative_zero(x, y):
        return torch.nn.functional.pad(x.sin() * y, (1, 1), value=-0.0).signbit()

    def batch_norm_has_a_weight_with_more_axes(x, y):
        weight = y[1].view(1, 4, 1, 1)
        return torch.nn.functional.batch_norm(x.repeat(4, 4, 1, 1), y[0], y[2].exp(), weight).sin()

    def an_invalid_parameter_for_us(x, y):
        return torch.nn.functional.leaky_relu(x.sin(), float("inf")) * 2

    return {name: f for name, f in locals().items() if name != "torch"}


@pytest.mark.parametrize("name", hazards(None))
def test_eager_modes_effects_are_kept(torch, fast, randn, name):
    function, x, y = (
        hazards(torch)[name],
        randn(4, 4),
        randn(4, 4, grad=name == "grad_mode_changes"),
    )
    outcomes = []
    for f in fast(function), function:
        given = x.clone()
        results = f(given, y)
        results = results if isinstance(results, tuple) else (results,)
        memory = [each.untyped_storage().data_ptr() for each in (given, y, *results)]
        flags = [each.requires_grad for each in results]
        outcomes.append((given, results, [memory.index(m) for m in memory], flags))
    assert_alike(torch, *outcomes, rtol=2e-3, atol=2e-3)


def refusals(torch):
    return {
        "overflow": lambda x: (x.half() * 2).masked_fill(x > 0, -1e9),
        "bool tensor": lambda x: (1.0 - (x > 0)) * x,
        "mixed dtype": lambda x: torch.nn.functional.batch_norm(x, x[0].half(), x[1].half()).sin(),
    }


@pytest.mark.parametrize("message", refusals(None))
def test_what_only_torchs_kernel_refuses_is_still_an_error(torch, fast, message):
    for f in (function := refusals(torch)[message]), fast(function):
        with pytest.raises(RuntimeError, match=message):
            f(torch.ones(3, 3))


def test_a_result_does_not_require_grad_before_the_write_that_makes_it(torch, fast, randn):
    def function(x, w):
        twice = x * 2
        plain, tracked = twice + 1, (twice * w).sin() * w
        early = plain.flip(0)
        plain[0] = w[0]
        return early, tracked, plain

    found = fast(function)(randn(3, 3), randn(3, 3, grad=True))
    assert [each.requires_grad for each in found] == [False, True, True]


def test_a_size_that_is_updated_with_a_tensor_does_not_overwrite_it(torch, fast, randn):
    def function(x):
        t, total = x @ x, x.shape[0]
        total *= t
        return total.sin(), t

    x = randn(3, 3)
    assert_alike(torch, fast(function, dynamic=True)(x), function(x))


def test_a_tensor_that_is_only_compared_stays_out_of_autograd(torch, fast, randn, caplog):
    def function(x, y):
        padded = torch.nn.functional.pad((x > 1) * y.cos(), (1, 1))
        return (x > 0).float() * y.sin(), (x < 0) * (y @ y).sin(), padded

    x, y = randn(3, 3, grad=True), randn(3, 3)
    found = fast(function)(x, y)
    assert_alike(torch, found, function(x, y))
    assert not any(each.requires_grad for each in found)
    assert len(fused(caplog)) == 3


@pytest.mark.parametrize("way", ["clone", "contiguous", "to"])
def test_a_returned_intermediate_gets_its_whole_gradient(torch, fast, randn, way):
    def function(x, y):
        features = (x * y).sin() * y
        return features.cos() * x * y, getattr(features, way)()

    def gradients(f):
        out, features = f(x, y)
        return torch.autograd.grad((out + features).sum(), (features, x, y))

    x, y = randn(5, grad=True), randn(5, grad=True)
    assert_alike(torch, gradients(fast(function)), gradients(function))


def test_tensors_from_inference_mode_are_neither_saved_nor_overwritten(torch, fast, randn, caplog):
    def function(x, w):
        with torch.inference_mode():
            target, other = x @ x, x.flip(0)
        return (w - target).sin() * w.cos(), other.sin() * 2

    x, w = randn(3, 3), randn(3, 3, grad=True)
    found, want = (
        (ys := f(x, w), torch.autograd.grad(ys[0].sum(), w)) for f in (fast(function), function)
    )
    assert_alike(torch, found, want)
    assert len(fused(caplog)) == 2


@pytest.mark.parametrize("backend", ["cudnn_act", "aot_eager"])
def test_a_dual_level_that_the_graph_opens_keeps_its_tangents(torch, twins, fast, randn, backend):
    forward_ad, twin, x = torch.autograd.forward_ad, twins.Tanh(), randn(5)

    def slopes(x):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, torch.ones_like(x))
            return [forward_ad.unpack_dual(f(dual)).tangent for f in (torch.tanh, ca.tanh, twin)]

    found = torch.compile(slopes, backend=backend, fullgraph=True)(x)
    assert_alike(torch, found, [1 - x.tanh() ** 2] * 3)


@pytest.mark.parametrize("returned", [1, 2])
def test_an_input_that_only_an_unused_branch_saves_may_be_overwritten(torch, fast, randn, returned):
    def function(x, y):
        other, twice = x @ x, y + y
        branch, main = twice * other, twice + twice + twice
        other[0] = 0
        return (main, branch.clone())[:returned]

    x, y = randn(3, 3, grad=True), randn(3, 3, grad=True)
    (found,) = torch.autograd.grad(fast(function)(x, y)[0].sum(), y)
    assert found.eq(6).all()


def test_an_input_that_torch_does_not_save_may_be_overwritten_later(torch, fast, randn):
    def function(x):
        t = x @ x
        y = (t * 2 + 1).sin()
        t[0] = 0
        return y + t

    x = randn(3, 3, grad=True)
    assert_alike(torch, *(torch.autograd.grad(f(x).sum(), x) for f in (fast(function), function)))


def late_writes(torch):
    def through_data(x, m):
        y = (x * m).sin() * x
        m.data.mul_(0.5)
        return y

    def to_what_data_was_taken_from(x, m):
        y = (x - m.data).sin() * x
        m.mul_(0.5)
        return y

    def to_a_result_that_torch_saves(x, m):
        y = (x.sin() * x).sigmoid()
        y.data.clamp_(0.4, 0.6)
        return y

    def by_batch_norm(x, m):
        y = (x - m).sin() * x
        return y + torch.nn.functional.batch_norm(x, m, m.exp(), training=True)

    def by_the_next_call(x, m):
        m.data.mul_(0.5)
        return (x - m).sin() * x

    def by_foreach(x, m):
        y = (x - m).sin() * x
        torch._foreach_mul_([m], 0.5)
        return y

    def to_what_is_only_compared(x, m):
        t = x + x.flip(0)
        y = (t.sin() > 0) * x.sin()
        t[0] = 0
        return y + t

    return {name: f for name, f in locals().items() if name != "torch"}


@pytest.mark.parametrize("name", late_writes(None))
def test_a_write_before_the_backward_pass_does_not_change_the_gradient(torch, fast, randn, name):
    function, x, mean = late_writes(torch)[name], randn(4, 3, grad=True), randn(3)

    def gradient(f, m):
        return torch.autograd.grad((f(x, m) + f(x, m)).sum(), x), m

    assert_alike(torch, gradient(fast(function), mean.clone()), gradient(function, mean.clone()))


def saved_bytes(torch, function, *args):
    tensors = [
        t
        for t in saved_by(torch, function, *args)[1]
        if not isinstance(t._base if t._is_view() else t, torch.nn.Parameter)
    ]
    return sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()
    )


def test_less_is_saved_in_the_mlps_of_llama_and_gpt2(torch, fast, need):
    transformers = need("transformers")
    llama = transformers.models.llama.modeling_llama.LlamaMLP(
        transformers.LlamaConfig(hidden_size=24, intermediate_size=64, num_attention_heads=2)
    )
    gpt2 = transformers.models.gpt2.modeling_gpt2.GPT2MLP(
        96, transformers.GPT2Config(n_embd=24, resid_pdrop=0)
    )
    x = torch.ones(2, 8, 24, requires_grad=True)
    for model, share in (llama, 0.8), (gpt2, 0.5):
        assert saved_bytes(torch, fast(model), x) <= share * saved_bytes(torch, model, x)


@pytest.mark.parametrize("name", ["Tanh", "SiLU"])
def test_a_loss_with_second_derivatives_trains(torch, fast, caplog, name):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(1, 8), getattr(torch.nn, name)(), torch.nn.Linear(8, 1, bias=False)]
    model, x = torch.nn.Sequential(*layers).double(), torch.rand(9, 1).double().requires_grad_()

    def gradients(f):
        (slope,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return torch.autograd.grad(curvature.square().sum(), list(model.parameters()))

    assert_alike(torch, gradients(fast(model)), gradients(model))
    assert len(fused(caplog)) == 1
    assert saved_bytes(torch, fast(model), x) <= saved_bytes(torch, model, x)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_new_length_compiles_no_kernel(torch, fast, dynamic):
    def function(x, w):
        return torch.nn.functional.silu(x * w) * x.shape[1] + x.mean(-1, keepdim=True)

    model, w, counts = fast(function, dynamic=dynamic), torch.randn(8), []
    for length in (5, 9, 300, 17):
        x = torch.randn(2, length, 8)
        assert_alike(torch, model(x, w), function(x, w), rtol=1e-5, atol=1e-4)
        counts.append(cpu.compiled.cache_info().misses)
    assert len(set(counts[dynamic is None :])) == 1


def test_the_log_accounts_for_each_op_with_its_line_and_its_reason(torch, usual, caplog):
    def function(x, y):
        x += 1
        h = torch.nn.functional.pad((y * x.flip(0)).relu(), (1, 1))
        small, mask = y[0, :2].sin() * 2, x > 0
        h = torch.rand_like(h.t().contiguous() @ y)
        return torch.nn.functional.mse_loss(h + 1, h.view(302, 300)), small, mask

    usual(function)(torch.ones(300, 300), torch.ones(300, 300).requires_grad_())
    line = function.__code__.co_firstlineno
    want = {
        f"left add at {__file__}:{line + 1}": "others may see",
        f"left flip at {__file__}:{line + 2}": "no region takes this function",
        f"fused mul, relu, pad at {__file__}:{line + 2}": "into its padding",
        f"left sin, mul at {__file__}:{line + 3}": "too small",
        f"left gt at {__file__}:{line + 3}": "is a condition",
        f"left contiguous at {__file__}:{line + 4}": "copies",
        f"left rand_like at {__file__}:{line + 4}": "random",
        f"left add at {__file__}:{line + 5}": "neither spare a pass",
        f"left mse_loss at {__file__}:{line + 5}": "stay torch's",
    }
    assert len(caplog.messages) == len(want)
    for start, reason in want.items():
        assert any(m.startswith(start) and reason in m for m in caplog.messages), start


def test_the_log_says_what_is_wrong_with_a_tensor(torch, fast, caplog):
    def function(x):
        return x[x > 0].sin(), x.long() * 2, x.to("meta").cos()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast(function)(torch.ones(4))
    for op, reason in ("sin", "depends on data"), ("mul", "torch.int64"), ("cos", "is on meta"):
        assert any(m.startswith(f"left {op} ") and reason in m for m in caplog.messages), op


def test_an_unknown_option_is_refused(torch, fast):
    with pytest.raises(Exception, match="only the option eager_rounding"):
        fast(torch.sin, options={"max_autotune": True})(torch.ones(1))


def test_the_name_needs_no_import_and_the_backend_no_compiler(torch):
    python(
        """
        import torch
        x = torch.randn(1 << 16)
        y = torch.compile(lambda x: x * x.sigmoid(), backend="cudnn_act")(x)
        import cudnn_act as ca
        assert torch.equal(y, ca.silu(x))
        """,
        PATH="",
        CXX="/nonexistent",
    )
