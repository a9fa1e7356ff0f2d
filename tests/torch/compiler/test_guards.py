"""The backend where real tensors, sizes and numbers differ from what the graph was traced for."""

import functools
import itertools
import math
import operator
import sys

import pytest

import cudnn_act as ca
from tests.torch.compiler.test_backend import assert_alike, calls_of_every_function, fused

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def layouts(torch, device):
    """Pairs of tensors that broadcast, each with 3 channels."""
    new = functools.partial(torch.rand, device=device)
    last = torch.channels_last
    return {
        "transposed": (new(2, 4, 3).transpose(1, 2), new(2, 3, 4)),
        "channels_last": (new(2, 3, 4, 5).to(memory_format=last), new(3, 1, 5)),
        "permuted with gaps": (new(5, 4, 3, 4).permute(3, 2, 0, 1)[::2], new(2, 3, 5, 4)),
        "expanded": (new(4, 3).t().expand(2, 3, 4), new(4, 3, 2).permute(2, 1, 0)),
    }


@pytest.mark.parametrize(
    "layout", ["transposed", "channels_last", "permuted with gaps", "expanded"]
)
def test_every_function_gives_eager_modes_strides(torch, fast, device, caplog, layout):
    functional, w = torch.nn.functional, torch.rand(3, device=device) + 1
    calls = [
        *calls_of_every_function(torch),
        lambda x, y: functional.batch_norm(x, w, w, w, w),
        lambda x, y: functional.prelu(x, w),
        lambda x, y: x.masked_fill(y > 0.5, 0),
        lambda x, y: x.half(),
        lambda x, y: y.double() * x.double(),
        lambda x, y: ca.swiglu(y, x),
        lambda x, y: functional.pad(x * 3 + 1, (1, 1)),
    ]

    def function(x, y):
        return [(f(x, y) * 2).neg() for f in calls]

    x, y = layouts(torch, device)[layout]
    assert_alike(torch, fast(function)(x, y), function(x, y), rtol=2e-3, atol=1e-4)
    assert len(fused(caplog)) > len(calls) * 3 // 4


def test_batch_norm_of_a_transposed_input_can_be_viewed_and_written_through(torch, usual):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(64), torch.nn.ReLU()).eval()

    def function(x):
        y = model(x) * 2 + 1
        y.flatten()[0] = 7
        return y

    x = torch.randn(8, 128, 64).transpose(1, 2)
    with torch.no_grad():
        assert usual(model)(x).stride() == (8192, 128, 1)
        assert_alike(torch, usual(function)(x), function(x))


def test_a_pooled_image_keeps_the_order_that_later_ops_go_by(torch, fast):
    def function(x):
        pooled = torch.nn.functional.adaptive_avg_pool2d(x, 1)
        return torch.nn.functional.interpolate(pooled.sigmoid() * pooled + 1, scale_factor=2)

    x = torch.randn(4, 8, 2, 2).to(memory_format=torch.channels_last)
    assert_alike(torch, fast(function)(x), function(x))


@pytest.mark.parametrize("surprise", ["strides", "dtype"])
@pytest.mark.parametrize("trains", [False, True])
def test_an_input_that_is_not_as_predicted_gets_torchs_ops(torch, fast, caplog, surprise, trains):
    @torch.compiler.allow_in_graph
    def fickle(t):
        if type(t) is not torch.Tensor:
            return t * 1
        return t.t().contiguous().t() if surprise == "strides" else t.bfloat16()

    def function(x):
        t = fickle(x)
        return (x.sin() * t).cos() * x, (t * t).float().sin() * t.float(), t.sigmoid()

    x = torch.randn(4, 5, requires_grad=trains)
    found, want = (
        (ys, trains and torch.autograd.grad(sum(ys).sum(), x))
        for ys in (fast(function)(x), function(x))
    )
    assert_alike(torch, found, want, rtol=0, atol=0)
    assert "is not as torch predicted" in caplog.text


@pytest.mark.parametrize("trains", [False, True])
def test_a_symbolic_number_that_our_op_refuses_gets_torchs_value(torch, fast, caplog, trains):
    functional = torch.nn.functional
    x = torch.linspace(-2, 2, 8, requires_grad=trains)
    for f, numbers in (
        (functional.celu, (1.5, 2.5, math.inf, -math.inf)),
        (functional.softplus, (1.5, 2.5, 0.0, math.inf)),
        (functional.leaky_relu, (1.5, 2.5, math.inf, math.nan)),
    ):

        def function(x, number, f=f):
            return f(x.sin(), number) * x

        torch.compiler.reset()
        compiled = fast(function, dynamic=True)
        for number in numbers:
            assert_alike(torch, compiled(x, number), function(x, number))
    assert len(fused(caplog)) >= 3


def test_a_symbolic_number_that_torch_refuses_is_still_an_error(torch, fast):
    compiled = fast(lambda x, fill: (x * 2).masked_fill(x > 0, fill), dynamic=True)
    x = torch.ones(3, dtype=torch.float16)
    assert compiled(x, -1.5).eq(-1.5).all()
    with pytest.raises(RuntimeError, match="overflow"):
        compiled(x, -1e9)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_gradients_at_a_bound_are_the_installed_torchs(torch, fast, device, caplog, dtype):
    functional, dtype = torch.nn.functional, getattr(torch, dtype)
    calls = [
        *(lambda x, a, b: x.clamp(max=0.3), lambda x, a, b: x.clamp_min(0.7)),
        *(lambda x, a, b: x.clamp(0.3, 0.7), lambda x, a, b: x.clamp(0.3, 0.3)),
        *(lambda x, a, b: x.clamp(0.7, 0.3), lambda x, a, b: x.clamp(a, b)),
        *(lambda x, a, b: x.clamp(min=a), lambda x, a, b: x.clamp_max(b)),
        *(lambda x, a, b: torch.maximum(x, a), lambda x, a, b: x.abs() + x.relu()),
        *(lambda x, a, b: functional.hardtanh(x, 0.3, 0.7), lambda x, a, b: functional.relu6(x)),
        *(lambda x, a, b: functional.hardshrink(x, 0.3), lambda x, a, b: functional.hardsigmoid(x)),
        *(lambda x, a, b: functional.softshrink(x, 0.3), lambda x, a, b: functional.hardswish(x)),
        *(lambda x, a, b: functional.threshold(x, 0.3, 5), lambda x, a, b: x.clamp(min=a.new(
            [0.3]).float()[0])),
    ]  # fmt: skip
    bounds = torch.tensor([0, 0.3, 0.7], dtype=dtype, device=device)
    edges = torch.cat([bounds, bounds.new([3, 6])])
    edges = torch.cat([edges, edges[1:].nextafter(edges[:1]), edges[1:].nextafter(edges[1:] * 2)])
    grid = torch.cartesian_prod(torch.cat([edges, -edges]), bounds, bounds).t()
    groups = [[row.clone().requires_grad_() for row in grid] for _ in calls]

    def function(groups):  # the products have torch save every input, as a kernel does
        return [f(x, a, b) * 2 + x * a * b * 0 for f, (x, a, b) in zip(calls, groups, strict=True)]

    for n, both in enumerate(
        zip(fast(function, fullgraph=False)(groups), function(groups), strict=True)
    ):
        found, want = ((y, torch.autograd.grad(y.sum(), groups[n])) for y in both)
        assert_alike(torch, found, want, msg=lambda message, n=n: f"call {n}: {message}")
    assert len(fused(caplog)) >= len(calls)


@pytest.fixture
def launches(need, monkeypatch, without_replays):
    """The shapes of the first arguments of all calls of a kernel."""
    operation, seen = need("cudnn_act.calls.operation").Operation, []
    forward = operation.forward

    def counted(self, values, *rest):
        seen.append(tuple(values[0].shape))
        return forward(self, values, *rest)

    monkeypatch.setattr(operation, "forward", counted)
    return seen


@pytest.fixture
def costs_of(need, monkeypatch):
    """Has the CPU decide as another device would."""
    table = need("cudnn_act.torch.compiler.cost_model").COSTS
    return lambda device: monkeypatch.setitem(table, "cpu", table[device])


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(("costs", "least"), [("cpu", 3_000), ("cuda", 3_250_000)])
def test_the_real_sizes_and_the_device_decide_what_is_fused(
    torch, usual, costs_of, launches, dynamic, costs, least
):
    costs_of(costs)
    compiled = usual(lambda x, y: (x * 2 + 1, y * 3 - 1), dynamic=dynamic)
    for rows, length in itertools.product((2, least // 8), (least, least - 1)):
        launches.clear()
        compiled(torch.ones(rows, 8), torch.ones(length))
        assert launches == [s for s in ((rows, 8), (length,)) if math.prod(s) >= least]


def written_out_norm(x):
    x = x + 1
    return (x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * 3 - 1).tanh() * 2


@pytest.mark.parametrize(
    ("costs", "function", "size", "verdict"),
    [
        ("cpu", lambda x: x.sin() * 2, 1 << 10, "too small to gain"),
        ("cpu", lambda x: x.sin() * 2, 1 << 17, "for speed"),
        ("cpu", lambda x: x.sin() * 2, 1 << 18, "for speed; recomputed for linear"),
        ("cuda", lambda x: x.sin(), 1 << 21, "too small to gain"),
        ("cuda", lambda x: x.sin(), 1 << 22, "for memory; recomputed for linear"),
        ("cuda", written_out_norm, 1 << 10, "for speed"),
        ("cuda", written_out_norm, 1 << 21, "for speed; recomputed for linear"),
    ],
)
def test_the_report_says_whether_a_region_gains_time_or_memory(
    torch, twins, usual, costs_of, costs, function, size, verdict
):
    costs_of(costs)
    x, weight = (torch.randn(n, 16, requires_grad=True) for n in (size // 64, 2))
    compiled = usual(lambda x: torch.nn.functional.linear(function(x), weight))
    with twins.report() as report:
        y = compiled(x * 1)
        found = torch.autograd.grad(y.sum(), (x, weight))
    (note,) = report.notes
    assert (note.is_fused, note.reason) == (verdict.startswith("for"), verdict)
    assert report.dropped == size * ("recomputed" in verdict)
    want = torch.autograd.grad((function(x) @ weight.T).sum(), (x, weight))
    assert_alike(torch, found, want, rtol=1e-3, atol=1e-2)


def test_without_recomputing_no_region_is_fused_for_memory(torch, twins, usual, costs_of):
    costs_of("cuda")
    x, weight = (torch.randn(n, 16, requires_grad=True) for n in (1 << 16, 2))
    with twins.report() as report:
        usual(lambda x: x.sin() @ weight.T, options={"recompute": False})(x * 1)
    assert [note.reason for note in report.notes] == ["nothing would be dropped"]


def test_without_kernels_for_a_device_torchs_ops_run(torch, fast, need, monkeypatch, launches):
    monkeypatch.setattr(
        need("cudnn_act.torch.compiler.metadata"), "has_kernels", lambda device: False
    )
    x = torch.randn(8)
    assert torch.equal(fast(lambda x: x.sin() * x + 1)(x), x.sin() * x + 1)
    assert not launches


def test_a_mode_is_accepted_with_one_warning(torch, usual, need, recwarn):
    need("cudnn_act.torch.compiler")._warn_of.cache_clear()
    x = torch.randn(1 << 16)
    for f in (lambda x: x.sin() * 2), (lambda x: x.cos() * 2):
        assert_alike(torch, usual(f, mode="reduce-overhead")(x), f(x))
    assert [str(w.message) for w in recwarn if "mode=" in str(w.message)] == [
        "mode='reduce-overhead' has no effect with the cudnn_act backend"
    ]


def test_a_gradient_inside_a_compiled_function_is_not_traced(torch, twins, fast):
    counters, twin = torch._dynamo.utils.counters, twins.Tanh(saves="output")

    def loss(x, activation):
        u = torch.nn.functional.silu(x * 2) * x + activation(x)
        (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0] * 2

    def outcome(backend, activation):
        torch.compiler.reset()
        counters.clear()
        value = fast(loss, backend=backend, fullgraph=False)(x, activation)
        return value, sum(counters["graph_break"].values()), counters["frames"]["total"]

    x = torch.linspace(-1, 1, 8, requires_grad=True)
    assert_alike(torch, outcome("cudnn_act", twin), outcome("eager", torch.tanh))


def test_a_derivative_with_too_many_arrays_for_a_kernel_is_left_to_torch(torch, fast, caplog):
    def product(*xs):
        return functools.reduce(operator.mul, xs)

    def derivatives(f):
        y = f(*xs).sum()
        for _ in range(5):
            y = sum(g.square().sum() for g in torch.autograd.grad(y, xs, create_graph=True)).sqrt()
            yield y

    first, *rest = torch.linspace(0.8, 1.2, 33, dtype=torch.float64).view(11, 3).requires_grad_()
    xs = [first, *rest, first.sin()]  # a gradient for `first` must count the last one only once
    assert_alike(torch, list(derivatives(fast(product))), list(derivatives(product)))
    assert len(fused(caplog)) == 1


def test_planning_takes_as_many_steps_for_each_node_however_long_the_graph(torch, twins):
    """It counts Python's calls, which unlike a time do not depend on the machine."""

    def calls(length):
        def function(x, y):
            for _ in range(length):
                x = (x + y) + 1
            return x

        def counting(*args):
            counter = itertools.count()
            sys.setprofile(lambda *event: next(counter))
            try:
                return twins.backend(*args)
            finally:
                sys.setprofile(None)
                found.append(next(counter))

        found = []
        torch.compiler.reset()
        torch.compile(function, backend=counting)(*torch.ones(2, 4, requires_grad=True))
        return found[0]

    calls(1)
    assert calls(192) < 4.2 * calls(48)
