"""Reductions, norms and rotary embeddings in regions, beside eager mode."""

import copy

import pytest

import cudnn_act as ca
from tests.torch.compiler.test_backend import assert_alike, fused

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def calls(torch):
    """Each takes a tensor of shape (2, 6, 3, 4), and weights of lengths 6 and 4."""
    functional = torch.nn.functional

    def halves(x):
        return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)

    def chunks(x):
        first, second = x.chunk(2, -1)
        return torch.cat([-second, first], -1)

    def pairs(x):
        return torch.stack((-x[:, :, :, 1::2], x[:, :, :, ::2]), dim=-1).flatten(-2)

    return {
        "sum": lambda x, c, w: (x * x).sum(-1),
        "mean": lambda x, c, w: x - x.mean((0, 2), keepdim=True),
        "everything": lambda x, c, w: x.sin().mean(),
        "amax": lambda x, c, w: x / x.abs().amax(-1, keepdim=True),
        "amin": lambda x, c, w: x - x.amin(1, keepdim=True),
        "var": lambda x, c, w: x * torch.rsqrt(x.var(-1, keepdim=True) + 1) * w,
        "biased var": lambda x, c, w: x.sin().var((1, 2), correction=0),
        "softmax": lambda x, c, w: functional.softmax(x, dim=-1),
        "softmax of channels": lambda x, c, w: x.softmax(1).square(),
        "log_softmax": lambda x, c, w: torch.log_softmax(x, -1),
        "layer_norm": lambda x, c, w: functional.layer_norm(x, (4,), w, w),
        "bare layer_norm": lambda x, c, w: functional.layer_norm(x, (3, 4)) * (1 + w),
        "rms_norm": lambda x, c, w: functional.rms_norm(x, (4,), w),
        "group_norm": lambda x, c, w: functional.silu(functional.group_norm(x, 2, c, c)) * w,
        "instance_norm": lambda x, c, w: functional.instance_norm(x, weight=c).relu(),
        "batch_norm": lambda x, c, w: functional.batch_norm(x, None, None, c, c, True).relu(),
        "rope": lambda x, c, w: x * w.detach() + halves(x) * w.detach().cos(),
        "rope by chunks": lambda x, c, w: x * w + chunks(x) * w.cos(),
        "interleaved rope": lambda x, c, w: x * w + pairs(x) * 2,
        "own": lambda x, c, w: ca.rms_norm(x, w).tanh(),
    }


def three_orders(torch, f, leaves):
    """Of ``f(x + 2 * y)``, whose inputs the region has no need to save."""
    y = f(*leaves)
    found, total = [y], y.sin().sum()
    for _ in range(3):
        gradients = torch.autograd.grad(total, leaves, create_graph=True, materialize_grads=True)
        found.append([each.contiguous() for each in gradients])
        total = sum(each.sin().sum() for each in gradients) / 20
    return found


NAMES = list(calls(type("torch", (), {"nn": type("nn", (), {"functional": None})})))


@pytest.mark.parametrize("name", NAMES)
def test_values_and_three_derivatives_are_torchs(torch, fast, randn, caplog, name):
    call = calls(torch)[name]

    def function(x, y, c, w):
        return call(x + 2 * y, c, w)

    shapes = (2, 6, 3, 4), (2, 6, 3, 4), (6,), (4,)
    leaves = [randn(*shape, dtype=torch.float64, grad=True) for shape in shapes]
    if name.endswith(("instance_norm", "batch_norm", "layer_norm", "group_norm")):
        want = three_orders(torch, lambda *args: spelled_out(torch, function, *args), leaves)
    else:
        want = three_orders(torch, function, leaves)
    assert_alike(torch, three_orders(torch, fast(function), leaves), want)
    assert len(fused(caplog)) == 1
    assert not [message for message in caplog.messages if message.startswith("left")]


def spelled_out(torch, function, *args):
    """torch's own norms treat their saved statistics as constants from the third order on."""

    def standardised(x, axes):
        return (x - x.mean(axes, True)) * torch.rsqrt(x.var(axes, False, True) + 1e-5)

    def channels(y, weight, bias):
        return y * weight[:, None, None] + (0 if bias is None else bias[:, None, None])

    def layer_norm(x, shape, weight=1, bias=0):
        return standardised(x, tuple(range(-len(shape), 0))) * weight + bias

    norms = {
        "layer_norm": layer_norm,
        "group_norm": lambda x, n, w, b: channels(
            standardised(x.unflatten(1, (n, -1)), (2, 3, 4)).flatten(1, 2), w, b
        ),
        "instance_norm": lambda x, weight: channels(standardised(x, (2, 3)), weight, None),
        "batch_norm": lambda x, m, v, w, b, training: channels(standardised(x, (0, 2, 3)), w, b),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, norm in norms.items():
            patch.setattr(torch.nn.functional, name, norm)
        return function(*args)


@pytest.mark.parametrize("order", ["channels_last", "transposed"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_results_have_torchs_strides_and_dtypes(torch, fast, randn, order, dtype):
    every, dtype = list(calls(torch).values()), getattr(torch, dtype)

    def function(x, c, w):
        return [call(x * 2, c, w) for call in every]

    x, c, w = randn(2, 6, 3, 4, dtype=dtype), randn(6, dtype=dtype), randn(4, dtype=dtype)
    x = x.mT.contiguous().mT if order == "transposed" else x.to(memory_format=torch.channels_last)
    loose = {"atol": 0.15, "rtol": 0.05} if dtype.itemsize == 2 else {"atol": 2e-5, "rtol": 1e-5}
    assert_alike(torch, fast(function)(x, c, w), function(x, c, w), **loose)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("trains", [False, True])
def test_running_statistics_are_updated_once(torch, fast, randn, caplog, dynamic, momentum, trains):
    nn, x = torch.nn, randn(3, 2, 5, 5)
    shared = nn.BatchNorm2d(4, momentum=momentum)
    layers = nn.Conv2d(2, 4, 1), shared, nn.ReLU(True), shared, nn.ReLU6(), nn.Conv2d(4, 4, 1)
    model = nn.Sequential(*layers, nn.BatchNorm2d(4, affine=False)).to(x.device)
    twin = copy.deepcopy(model)

    def outcome(f, module):
        with torch.set_grad_enabled(trains):
            ys = [f(x), f(x[:2] * 2 + 1)]
        for _ in range(2 * trains):
            sum(y.sin().sum() for y in ys).backward(retain_graph=True)
        return ys, module.state_dict()

    compiled = fast(twin, dynamic=dynamic, fullgraph=momentum is not None)
    assert_alike(torch, outcome(compiled, twin), outcome(model, model))
    assert momentum is None or any("batch_norm" in message for message in fused(caplog))


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_running_statistics_may_have_another_dtype_and_gaps(torch, fast, randn, caplog, dtype):
    def function(x, mean, variance):
        return torch.nn.functional.batch_norm(x, mean, variance, training=True).relu()

    def outcome(f):
        wholes = x.new_ones(3, 2), x.new_ones(3)
        f(x, wholes[0][:, 1], wholes[1])
        return wholes

    x = randn(5, 3, 4, dtype=getattr(torch, dtype))
    assert_alike(torch, outcome(fast(function)), outcome(function))
    assert fused(caplog)


def test_statistics_that_other_ops_read_are_updated_by_torch(torch, fast, randn, caplog):
    def function(x, mean, variance):
        before = x.sin() * mean
        y = torch.nn.functional.batch_norm(x, mean, variance, training=True)
        return y.relu() + before + mean

    x = randn(5, 3)
    found, want = (
        (f(x, mean := x.new_ones(3), variance := x.new_ones(3)), mean, variance)
        for f in (fast(function), function)
    )
    assert_alike(torch, found, want)
    assert "other ops may see its running statistics" in caplog.text


@pytest.mark.parametrize("kind", ["BatchNorm1d", "LayerNorm"])
def test_a_mean_far_larger_than_the_spread_costs_no_accuracy(torch, fast, randn, kind):
    x = (randn(64, 64) + 1e4).requires_grad_()
    model = torch.nn.Sequential(getattr(torch.nn, kind)(64), torch.nn.Tanh()).to(x.device)

    def outcome(f, x):
        y = f(x)
        return y.double(), torch.autograd.grad(y.sin().sum(), x)[0].double()

    want = outcome(copy.deepcopy(model).double(), x.double())
    assert_alike(torch, outcome(fast(model), x), want, rtol=0, atol=2e-6)


@pytest.mark.parametrize("shape", [(3000, 4), (33, 4, 9, 70), (3, 4, 5000)], ids=str)
def test_a_batch_norm_is_as_accurate_from_a_sample_of_a_large_input(torch, fast, randn, shape):
    """The first sum only takes a sample. The channels are plain, skewed, constant and spiked."""
    x = randn(*shape)
    x[:, 1], x[:, 2], x[0, 3] = x[:, 1].exp(), 0.3, x[0, 3] + 30
    x += 1e4

    def function(x, mean, variance):
        return torch.nn.functional.batch_norm(x, mean, variance, training=True, momentum=1.0).neg()

    found, want = (
        [f(each, *(running := [each.new_zeros(4) for _ in range(2)])), *running]
        for f, each in ((fast(function), x), (function, x.double()))
    )
    assert_alike(torch, [each.double() for each in found], want, rtol=3e-7, atol=3e-7)


def test_what_only_looks_like_a_rotation_is_left_alone(torch, fast, randn, caplog):
    def function(x, y):
        others = (
            torch.cat((-x[..., :2], x[..., 2:]), -1),
            torch.cat((-x[..., 1:], x[..., :1]), -1),
            torch.cat((-x[..., 2:], y[..., :2]), -1),
            torch.cat((-x[2:], x[:2]), 0),
            torch.cat((-x[..., 1::2], x[..., ::2]), -1),
            torch.stack((-x[..., 2:], x[..., :2]), -1).flatten(-2),
            torch.cat((-x[..., 1:3], x[..., :2]), -1),
        )
        return [(each * y).sin() for each in others]

    x, y = randn(4, 4), randn(4, 4)
    assert_alike(torch, fast(function)(x, y), function(x, y))
    assert "rotate" not in caplog.text


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_the_default_epsilon_of_rms_norm_is_torchs(torch, fast, randn, caplog, dtype):
    def function(x):
        return torch.nn.functional.rms_norm(x, (8,)).neg()

    x = (randn(3, 8) * 1e-3).to(getattr(torch, dtype))
    assert_alike(torch, fast(function)(x), function(x))
    assert fused(caplog)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "softmax", "softmax and its maximum"])
def test_a_slice_or_a_transpose_is_fused(torch, fast, randn, caplog, name, trains):
    functional = torch.nn.functional

    def norm(x, w):
        if name.endswith("norm"):
            return [getattr(functional, name)(x, w.shape, w)]
        y = x.softmax(-1)
        return [y, (y * 2).amax(-1)] if "maximum" in name and not trains else [y]

    def function(packed, w):
        queries = packed[..., :16].unflatten(-1, (2, 8))
        views = queries, queries.transpose(1, 2), packed[:, :8].mT, packed[::2, :, :8]
        return [y for view in views for y in norm(view, w)]

    def outcome(f):
        ys = f(*args)
        loss = sum(y.sin().sum() for y in ys)
        return ys, trains and torch.autograd.grad(loss, args, materialize_grads=True)

    compiled = fast(function, dynamic=True)
    for length in 9, 11:
        args = randn(3, length, 48, grad=trains), randn(8, grad=trains)
        assert_alike(torch, outcome(compiled), outcome(function), rtol=1e-5, atol=1e-4)
    assert len(fused(caplog)) == 4
    assert not [message for message in caplog.messages if message.startswith("left")]


@pytest.fixture
def widening_autocast(torch):
    """Gives the CPU's autocast the rule that CUDA's has for norms: all in float32."""

    def widened(op):
        def call(*args):
            args = [v.float() if isinstance(v, torch.Tensor) else v for v in args]
            with torch.autocast("cpu", enabled=False):
                return op(*args)

        return call

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in "layer_norm", "group_norm":
            library.impl(name, widened(getattr(torch.ops.aten, name).default), "AutocastCPU")
        yield


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", ["layer_norm", "group_norm"])
def test_16_bit_weights_are_fused_where_autocast_widens_them(
    torch, fast, randn, caplog, widening_autocast, name, dtype
):
    def function(x, w, b):
        return getattr(torch.nn.functional, name)(x, [8] if "layer" in name else 2, w, b).sin()

    def outcome(f):
        with torch.autocast(args[0].device.type, torch.bfloat16):
            y = f(*args)
        return y, torch.autograd.grad(y.sum(), args)

    args = [randn(3, 8, 8, dtype=getattr(torch, dtype), grad=True)]
    args += [randn(8, dtype=torch.bfloat16, grad=True) for _ in range(2)]
    assert outcome(function)[0].dtype is torch.float32
    assert_alike(torch, outcome(fast(function)), outcome(function))
    assert fused(caplog)[0].startswith(f"fused {name}, sin")


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_norm_may_be_given_a_shape_that_changes(torch, fast, randn, caplog, name):
    def function(x):
        return getattr(torch.nn.functional, name)(x, x.shape[-1:]).sin()

    compiled = fast(function, dynamic=True)
    for width in 5, 7:
        assert_alike(torch, compiled(x := randn(3, width)), function(x))
    assert [message.partition(" at ")[0] for message in fused(caplog)] == [f"fused {name}, sin"]
