"""What regions save, and results that are dropped and computed again."""

import contextlib
import copy
import functools
import gc
import types
import weakref
from unittest import mock

import pytest

import cudnn_act as ca
from testkit.helpers import python
from tests.torch.compiler.test_backend import assert_alike, calls_of_every_function, fused, kinks
from tests.torch.test_modules import saved_by

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def sizes_saved(torch, f, *args):
    """In bytes for each element of the first argument, apart from small tensors."""
    saved = {t.untyped_storage().data_ptr(): t for t in saved_by(torch, f, *args)[1]}
    return sorted(t.itemsize for t in saved.values() if t.numel() == args[0].numel())


def cuts(torch):
    return {
        "nothing": (lambda a, b, c: a + b * 2 - c / 3, []),
        "a result": (lambda a, b, c: (a + b + c).relu(), [4]),
        "a sum": (lambda a, b, c: (a + b + c).sin() * 2, [4]),
        "a narrow value": (lambda a, b, c: (a + b).bfloat16().sin().float() + c, [2]),
        "an input": (lambda a, b, c: a.sin().cos() * a + b + c, [4]),
        "a condition": (lambda a, b, c: torch.where(a * b > c, a + b, c * 2), [1]),
        "a softmax": (lambda a, b, c: (a + b * 2 + c).softmax(-1), [4]),
        "a norm's input": (lambda a, b, c: torch.nn.functional.layer_norm(a + b + c, (8,)), [4]),
    }


@pytest.mark.parametrize("name", cuts(None))
def test_a_region_saves_its_cheapest_cut(torch, fast, randn, caplog, name):
    (function, want), args = cuts(torch)[name], [randn(5, 8, grad=True) for _ in range(3)]
    compiled = fast(function, options={"eager_rounding": True})
    assert sizes_saved(torch, compiled, *args) == want
    assert len(fused(caplog)) == 1
    found, eager = (torch.autograd.grad(f(*args).sin().sum(), args) for f in (compiled, function))
    assert_alike(torch, found, eager, atol=1e-2 if "narrow" in name else 1e-5, rtol=1e-2)


@pytest.mark.parametrize("moving", ["x", "y", "both"])
def test_no_derivative_reads_a_value_that_was_not_saved(torch, fast, caplog, moving):
    """Each function's operands are sums, which cost more to save than whatever it needs."""
    functional = torch.nn.functional
    calls = [
        *(f for f in calls_of_every_function(torch) if f.__defaults__ != ("hardsigmoid",)),
        *(lambda x, y, f=f: f(x) for f in (functional.elu_, functional.celu_, functional.selu_)),
        lambda x, y: functional.leaky_relu(x, 0.3, inplace=True),
        lambda x, y: functional.elu(x, 0.5, inplace=True),
    ]
    x, y = kinks(torch, torch.float64)
    flags = moving != "y", moving != "x"
    groups = [
        [(each / 2).requires_grad_(flag) for each, flag in zip((x, y), flags, strict=True)]
        for _ in calls
    ]

    def function(groups, zero):
        return [
            f(x + x + zero, y + y + zero) + x + y for f, (x, y) in zip(calls, groups, strict=True)
        ]

    def derivatives(z, leaves):
        first = torch.autograd.grad(z.sum(), leaves, create_graph=True)
        total = sum((g * leaf).sum() for g, leaf in zip(first, leaves, strict=True))
        return torch.stack([*first, *torch.autograd.grad(total, leaves)])

    both = fast(function)(groups, zero := torch.zeros_like(x)), function(groups, zero)
    for n, (ours, theirs) in enumerate(zip(*both, strict=True)):
        leaves = [each for each in groups[n] if each.requires_grad]
        found, want = derivatives(ours, leaves), derivatives(theirs, leaves)
        defined = want.isfinite().all(0) & theirs.isfinite() & (x != 0) & (y != 0)
        defined &= (
            x != 0.5
        )  # where torch's softplus has one side's slope, and the other's curvature
        assert_alike(torch, found[:, defined], want[:, defined], msg=lambda m, n=n: f"{n}: {m}")
    assert len(fused(caplog)) == len(calls)


def test_a_region_that_saves_nothing_needs_no_retain_graph(torch, fast, randn, caplog):
    a, b = randn(3, grad=True), randn(3, grad=True)
    y = fast(lambda a, b: a + b - a.neg())(a, b)
    for _ in range(2):
        y.sum().backward()
    assert (a.grad.tolist(), b.grad.tolist(), len(fused(caplog))) == ([4] * 3, [2] * 3, 1)


def test_an_input_on_which_only_an_unused_result_depends_gets_no_gradient(torch, fast, randn):
    def function(x, y):
        t = x.sin() * 2
        return (t * y).cos().clone(), (t + 1).cos().clone()

    x, y = randn(4, grad=True), randn(4, grad=True)
    fast(function)(x, y)[1].sum().backward()
    assert y.grad is None


def block(torch, device):
    """A norm with three consumers, a gated activation, and a convolution's batch norm."""
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.wide = nn.LayerNorm(16), nn.ModuleList(nn.Linear(16, 32) for _ in "abc")
            self.down, self.batch_norm = nn.Linear(32, 16), nn.BatchNorm1d(6)
            self.convolution = nn.Conv1d(6, 6, 3)

        def forward(self, x):
            h = self.norm(nn.functional.dropout(x, 0.1) + x)
            gate, up, other = (layer(h) for layer in self.wide)
            h = self.down(nn.functional.silu(gate) * up) + other[..., :16]
            h = nn.functional.pad(self.batch_norm(h).tanh(), (1, 1), value=0.5)
            return self.convolution(h)

    torch.manual_seed(0)
    return Block().to(device), torch.randn(4, 6, 16).to(device).requires_grad_()


class Offloading:
    """Hooks that copy each tensor, and hand it out only once."""

    def __init__(self, torch):
        self.stored = {}
        self.context = torch.autograd.graph.saved_tensors_hooks(self.pack, self.stored.pop)

    def pack(self, tensor):
        self.stored[key := object()] = tensor.detach().clone()
        return key


def ways_to_train(torch, device):
    checkpoint = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)

    def twice(f, x):
        loss = f(x).sin().sum()
        loss.backward(retain_graph=True)
        loss.backward()

    def penalty(f, x):
        (slope,) = torch.autograd.grad(f(x).sin().sum(), x, create_graph=True)
        slope.square().mean().backward()

    def offloaded(f, x):
        with Offloading(torch).context:
            loss = f(x).sin().sum()
        loss.backward()

    def batched(f, x):
        y = f(x)
        (x.grad,) = (
            g.sum(0)
            for g in torch.autograd.grad(y, x, torch.stack([y, -y.sin()]), is_grads_batched=True)
        )

    def without_hooks(f, x):
        with torch.autograd.graph.disable_saved_tensors_hooks("not here"):
            f(x).sin().sum().backward()

    return {
        "plain": lambda f, x: f(x).sin().sum().backward(),
        "retain_graph": twice,
        "double backward": penalty,
        "several passes": lambda f, x: (f(x).sum() * f(x[:3] * 2).mean() + f(x).std()).backward(),
        "offloaded": offloaded,
        "checkpointed": lambda f, x: checkpoint(f, x).sin().sum().backward(),
        "batched": batched,
        "hooks disabled": without_hooks,
    }


WAYS = ["plain", "retain_graph", "double backward", "several passes", "offloaded", "checkpointed"]


@pytest.mark.parametrize("casts", [False, True])
@pytest.mark.parametrize("way", [*WAYS, "batched", "hooks disabled"])
def test_recomputing_changes_no_bit(torch, need, fast, caplog, device, way, casts):
    need("torch.utils.checkpoint")
    model, x = block(torch, device)

    def outcome(compile, dtype=torch.float32):
        own, given = copy.deepcopy(model).to(dtype), x.detach().to(dtype).requires_grad_()
        compiled = compile(own)

        def forward(x):
            torch.manual_seed(1)
            with torch.autocast(device.type, torch.bfloat16, casts and dtype is torch.float32):
                return compiled(x).to(dtype)

        ways_to_train(torch, device)[way](forward, given)
        found = [given.grad, *(p.grad for p in own.parameters()), own.batch_norm.running_var]
        return torch.cat([each.flatten().double() for each in found if each is not None])

    kept = outcome(functools.partial(fast, options={"recompute": False}))
    assert "recomputed" not in caplog.text
    assert torch.equal(outcome(fast), kept)
    for consumers in ("linear, linear, linear", "linear)", "conv1d"):
        assert f"recomputed for {consumers}" in caplog.text
    eager, exact = outcome(lambda f: f), outcome(lambda f: f, torch.float64)
    assert (kept - exact).norm() <= 1.25 * (eager - exact).norm() + 1e-6 * exact.norm()


@contextlib.contextmanager
def made_by_kernels(need):
    """The memory of each result that a kernel allocates or fills in this context."""
    operation, memories = need("cudnn_act.calls.operation").Operation, []
    forward = operation.forward

    def noted(*args, **kwargs):
        results = forward(*args, **kwargs)
        if not kwargs:  # or it is the same call again, on its way to be recorded
            memories.append(weakref.ref(results[0].untyped_storage()))
        return results

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operation, "forward", noted)
        gc.disable()  # a cycle would hold memory until some later collection
        try:
            yield memories
        finally:
            gc.enable()


@pytest.mark.usefixtures("without_replays")
@pytest.mark.parametrize("hooks", [False, True])
def test_three_consumers_share_one_recomputation_and_nothing_holds_on(
    torch, need, fast, randn, hooks
):
    def function(x, weights):
        h = torch.nn.functional.gelu(x * 2)
        return sum((h @ weight).trace() for weight in weights)

    compiled, weights = fast(function), [randn(8, 8, grad=True) for _ in range(3)]
    with made_by_kernels(need) as memories:
        compiled(x := randn(8, 8, grad=True) * 1, weights)
        source = weakref.ref(x.untyped_storage())
        memories.clear()
        with Offloading(torch).context if hooks else contextlib.nullcontext():
            loss = compiled(x, weights)
        del x
        assert [ref() for ref in memories] == [None]
        assert (source() is None) == hooks
        loss.backward(retain_graph=not hooks)
        assert [ref() for ref in memories] == [None, None]
        del loss
        assert source() is None


@pytest.mark.parametrize("hooks", [False, True])
@pytest.mark.parametrize("written", ["x", "weight"])
def test_an_overwritten_tensor_is_an_error(torch, fast, randn, caplog, written, hooks):
    def function(x, bias, weight):
        return (x.sin() * x + bias) @ weight

    given = {"x": randn(4, 8, grad=True) * 1, "bias": randn(8), "weight": randn(8, 2, grad=True)}
    as_it_is = torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda t: t)
    with as_it_is if hooks and written != "weight" else contextlib.nullcontext():
        y = fast(function)(**given)
    assert "recomputed" in caplog.text
    with torch.no_grad():
        given[written].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y.sum(), [given["x"], given["weight"]][written != "weight"])


def test_a_result_that_the_caller_gets_is_saved_as_in_eager_mode(torch, fast, randn):
    def function(x, weight):
        h = x.sin() * x
        total = x + x * 2
        return h @ weight, h, total, (total * 3).sin().clone()

    x, weight = randn(4, 8, grad=True), randn(8, 2, grad=True)
    y, h, total, other = fast(function)(x, weight)
    total.zero_()  # which torch has not saved
    assert_alike(torch, *torch.autograd.grad(other.sum(), x), 9 * (9 * x).cos(), atol=1e-4, rtol=0)
    h.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_weight_gets_its_gradient_after_the_region_has_run_backward(torch, fast, randn):
    def function(x, a, b):
        h = x.sin() * x
        return (h @ a).trace(), (h @ b).trace()

    x, a, b = (randn(4, 4, grad=True) for _ in range(3))
    first, second = fast(function)(x, a, b)
    first.backward()
    assert_alike(torch, *torch.autograd.grad(second, b), (x.sin() * x).t().contiguous())


def test_a_long_chain_of_regions_is_freed_without_recursion():
    python("""
        import torch
        cell = torch.compile(lambda h, x: (h + x * 2 + 1).tanh(), backend="cudnn_act")
        from cudnn_act.torch.compiler import cost_model
        cost_model._OURS_WITH_AUTOGRAD = 0
        h = x = torch.zeros(2, requires_grad=True)
        for _ in range(50_000):
            h = cell(h, x)
        assert "Region" in h.grad_fn.name()
        del h
    """)


def test_autocasts_cast_is_left_where_something_lies_between(torch, fast, randn, device):
    def function(x, weight):
        h, other = x.sin() * 2, x.cos() * 2
        h.data.mul_(3)
        with torch.no_grad():
            frozen = other @ weight
        with torch.autocast(device.type, enabled=False):
            wide = other @ weight
        return h.view(2, 2, 8) @ weight, frozen, wide

    x, weight = randn(4, 8, grad=True), randn(8, 2, grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        found, want = fast(function)(x, weight), function(x, weight)
    assert_alike(torch, found, want)
    assert [each.requires_grad for each in found] == [True, False, True]


def seen_by_others(torch):
    """In each, something else sees a tensor that an edit of the graph might have bypassed."""
    functional = torch.nn.functional

    def a_view_is_hooked(x, w):
        view = (x.tanh() * 2).view(2, 2, 8)
        y = functional.linear(view, w)
        view.register_hook(lambda dy: dy * 3)
        return y, x

    def a_view_is_returned(x, w):
        return functional.linear(view := (x.tanh() * 2).view(2, 2, 8), w), view

    def a_half_is_returned(x, w):
        half = x[..., 4:]
        return torch.cat((-half, x[..., :4]), -1) * 2 + x, half

    def the_stack_is_overwritten(x, w):
        rotated = (stacked := torch.stack((-x[..., 1::2], x[..., ::2]), -1)).flatten(-2)
        stacked.mul_(2)
        return rotated + 1, x

    def its_bits_are_viewed(x, w):
        bits = (w.detach() * 2 + 1).view(torch.int32).view(torch.float32)
        return functional.linear(x, bits), x

    def an_embedding_renormalises_it(x, w):
        table = w.detach() * 2 + 1
        rows = functional.embedding(torch.arange(3, device=x.device), table, max_norm=1.0)
        return functional.linear(x, table) + rows.sum(), x

    return {name: f for name, f in locals().items() if name not in ("torch", "functional")}


@pytest.mark.parametrize("name", seen_by_others(types.SimpleNamespace(nn=mock.Mock())))
def test_no_edit_hides_a_tensor_from_others(torch, fast, randn, device, name):
    function, x, w = seen_by_others(torch)[name], randn(4, 8, grad=True), randn(3, 8, grad=True)

    def outcome(f):
        with torch.autocast(device.type, torch.bfloat16):
            y, other = f(x, w)
        return y, torch.autograd.grad(y.float().sum(), other)

    assert_alike(torch, outcome(fast(function, fullgraph=False)), outcome(function))


def test_a_float32_mask_beside_16_bit_attention_is_not_cast(torch, fast, randn):
    def function(q, mask):
        return torch.nn.functional.scaled_dot_product_attention(q, q, q, (1 - mask) * -1e9)

    q, mask = randn(1, 1, 4, 4, dtype=torch.float16), randn(4, 4).fill_(1).tril(-1)
    assert_alike(torch, fast(function)(q, mask), function(q, mask))


def test_a_functions_backward_is_not_cast_as_its_forward_was(torch, fast, randn, device):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(w)
            return x @ w

        @staticmethod
        def backward(ctx, dy):
            return dy.float() @ (ctx.saved_tensors[0] * 2).t(), None

    def gradient(f):
        with torch.autocast(device.type, torch.bfloat16):
            y = f(x, w)
        return torch.autograd.grad(y.sum(), x)

    x, w, function = randn(4, 8, grad=True), randn(8, 3), lambda x, w: Product.apply(x, w)
    assert_alike(torch, gradient(fast(function, fullgraph=False)), gradient(function))


@pytest.mark.parametrize("recompute", [False, True])
def test_buffers_may_be_updated_before_the_backward_pass(torch, fast, randn, caplog, recompute):
    nn, x = torch.nn, randn(16, 4)

    class Centred(nn.Linear):
        def forward(self, x):
            return super().forward(x.sin() * x - self.centre)

    layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 4), Centred(4, 2)
    layers[-1].centre = nn.Buffer(torch.ones(4))
    model = nn.Sequential(*layers).to(x.device)

    def gradients(compile):
        own = copy.deepcopy(model).eval()
        loss = compile(own)(x).square().sum()
        own.train()(x * 3 + 5)
        own[-1].centre.data.mul_(7)
        return torch.autograd.grad(loss, [own[1].bias, own[3].weight, own[4].weight])

    found = gradients(functools.partial(fast, options={"recompute": recompute}))
    assert_alike(torch, found, gradients(lambda f: f), rtol=1e-5, atol=1e-4)
    assert len(fused(caplog)) == 2


@pytest.mark.parametrize("is_fused", [False, True])
def test_an_optimizer_may_step_a_parameter_that_torch_does_not_save(torch, fast, randn, is_fused):
    def function(x, b, w):
        return torch.nn.functional.silu(x + b) @ w

    x, start, w = randn(32, 4), randn(4), torch.nn.Parameter(randn(4, 2))

    def gradients(f):
        loss = f(x, b := torch.nn.Parameter(start.clone()), w).sum()
        loss.backward(retain_graph=True)
        torch.optim.AdamW([b], 0.5, fused=is_fused).step()
        slopes = torch.autograd.grad(loss, [b, w], create_graph=True)
        return slopes, torch.autograd.grad(slopes[0].sum(), b)

    assert_alike(torch, gradients(fast(function)), gradients(function), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("form", ["before a group norm", "after one", "padded", "plain"])
def test_accumulated_gradients_share_no_memory(torch, fast, randn, form):
    functional = torch.nn.functional
    function = {
        "before a group norm": lambda a, b: functional.group_norm(a + b, 2).tanh(),
        "after one": lambda a, b: functional.group_norm(a, 2).tanh() + b,
        "padded": lambda a, b: functional.pad(a.tanh() + b, (0, 0, 0, 0, 1, 1)),
        "plain": lambda a, b: (a + b).tanh() + a.detach(),
    }[form]
    values = randn(2, 2, 4, 8)

    def outcome(f):
        a, b = (each.clone().requires_grad_() for each in values)
        dy = function(*values).sin()
        for _ in range(3):
            f(a, b).backward(dy)
        batched = torch.autograd.grad(f(a, b), a, torch.stack([dy, -dy]), is_grads_batched=True)
        return a.grad, b.grad, dy, batched[0].contiguous()

    assert_alike(torch, outcome(fast(function)), outcome(function))


@pytest.mark.parametrize("amounts", [(0, 0), (1, 1)])
@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_a_padding_stays_where_its_copy_matters(torch, fast, randn, amounts, mode):
    functional = torch.nn.functional

    def function(x, w):
        if mode == "no_grad":
            h = x.sin()
            with torch.no_grad():
                padded = functional.pad(h, amounts)
        else:
            with torch.inference_mode():
                h = x.sin()
            padded = functional.pad(h, amounts)
        return functional.conv1d(padded, w, None, 1, 0).sum() + x.sum()

    args = randn(1, 2, 5, grad=True), randn(3, 2, 3, grad=True)
    found, want = (torch.autograd.grad(f(*args), args) for f in (fast(function), function))
    assert_alike(torch, found, want)


def test_a_product_holds_autocasts_copy_and_not_its_operand(torch, fast, randn, device):
    def function(x, b, w):
        return x @ w + (x * 2 + b) @ w

    args = randn(5, 8, grad=True), randn(8, grad=True), randn(8, 2, grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        assert sizes_saved(torch, fast(function), *args) == [2, 2]


def test_a_result_that_only_a_product_needs_is_saved_once(torch, fast, randn, caplog):
    compiled = fast(lambda a, b, w: (a * 2 + b) @ w)
    args = randn(5, 8, grad=True), randn(5, 8, grad=True), randn(8, 2, grad=True)
    assert sorted(t.shape for t in saved_by(torch, compiled, *args)[1]) == [(5, 8), (8, 2)]
    assert fused(caplog)


def test_a_factor_may_be_given_by_its_name(torch, fast, randn, caplog):
    def function(x, w):
        a, b, c = (x.sin() * x * n for n in (2, 3, 4))
        return a.matmul(other=w), b.bmm(mat2=w), torch.baddbmm(x, batch1=c, batch2=w)

    fast(function)(randn(2, 4, 4, grad=True), randn(2, 4, 4, grad=True))
    assert caplog.text.count("recomputed for") == 3


def test_a_reshaped_result_is_no_view(torch, fast, randn):
    def function(x):
        return (x * x).sum(1), torch.nn.functional.group_norm(x, 2).relu()

    for result in fast(function)(randn(3, 4, 8, grad=True)):
        assert not result.detach_().requires_grad


def test_the_profiler_names_each_kernel(torch, fast, randn):
    compiled = fast(lambda x, w: ca.mish((x.sin() * x) @ w))
    args = randn(4, 4, grad=True), randn(4, 4, grad=True)
    compiled(*args)
    with torch.profiler.profile() as profile:
        compiled(*args).sum().backward()
    assert [event.name for event in profile.events() if "cudnn_act::" in event.name] == [
        "cudnn_act::sin, mul",
        "cudnn_act::mish",
        "cudnn_act::mish (backward)",
        "cudnn_act::sin, mul (recomputed)",
        "cudnn_act::sin, mul (backward)",
    ]


WORKER = """
import copy, logging, os, sys, torch
from tests.torch.compiler.test_training import block
from cudnn_act.torch.compiler import cost_model

def work(rank, folder):
    cost_model._OURS_WITH_AUTOGRAD = 0
    torch.set_num_threads(1)
    torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = 1  # so that Dynamo cuts the graph at buckets
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model, x = block(torch, "cpu")
    model, x, found, messages = model.double(), x.detach().double() + rank, [], []
    logging.getLogger("cudnn_act").setLevel("INFO")
    logging.getLogger("cudnn_act").addFilter(lambda record: messages.append(record.getMessage()))
    for options in None, {"recompute": False}, {}:
        own = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=0.004)
        f = own if options is None else torch.compile(own, backend="cudnn_act", options=options)
        optimizer = torch.optim.SGD(own.parameters(), 0.1)
        torch.manual_seed(rank)
        for _ in range(3):
            optimizer.zero_grad()
            f(x).sin().mean().backward()
            optimizer.step()
        found.append(own.state_dict())
    assert sum("recomputed" in message for message in messages) == 3
    torch.testing.assert_close(found[2], found[0])
    torch.testing.assert_close(found[2], found[1], rtol=0, atol=0)
    # torch's teardown can deadlock: it joins gloo's threads and holds the GIL, which they need.
    store = torch.distributed.FileStore(f"{folder}/done")
    store.set(str(rank), "done")
    store.wait(["0", "1"])
    os._exit(0)

if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, (sys.argv[1],), 2, start_method="fork")
"""


def test_two_processes_train_as_they_do_in_eager_mode(torch, tmp_path):
    if not torch.distributed.is_available() or not torch.distributed.is_gloo_available():
        pytest.skip("torch has no gloo")
    python(f"import sys; sys.argv[1:] = [{str(tmp_path)!r}]\n{WORKER}", GLOO_SOCKET_IFNAME="lo")
