"""What Dynamo leaves for AOTAutograd to interpret has eager mode's meaning, or is left to it."""

import contextlib
import gc
import weakref

import pytest

import cudnn_act as ca
from tests.torch.compiler.test_backend import assert_alike, fused

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def exponential(torch, wrap=lambda backward: backward):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            y = x.exp() * scale
            ctx.save_for_backward(x, y)
            ctx.ones, ctx.count = torch.ones_like(x), 2
            ctx.mark_non_differentiable(signs := x.sign())
            return y, signs

        @staticmethod
        @wrap
        def backward(ctx, dy, _):
            x, y = ctx.saved_tensors
            return dy * (y * ctx.ones + x * ctx.count), None  # a made-up slope, which has both

    return lambda x: torch.mul(*Exp.apply(x * 1, 3.0)) * x


def derivatives(torch, f, x, orders=3):
    torch.manual_seed(0)
    found = [f(x)]
    for _ in range(orders):
        found += torch.autograd.grad(found[-1].square().sum(), x, create_graph=True)
    return found


def test_a_custom_function_has_its_higher_derivatives(torch, fast):
    function, x = exponential(torch), torch.linspace(-1, 1, 6).double().requires_grad_()
    assert_alike(torch, derivatives(torch, fast(function), x), derivatives(torch, function, x))


@pytest.mark.parametrize("wrap", ["once_differentiable", "no_grad"])
def test_a_backward_that_sets_grad_mode_is_differentiated_only_once(torch, usual, wrap):
    if torch.__version__ < "2.13":
        pytest.skip("this torch's custom functions are left to eager mode")
    wrap = torch.no_grad() if wrap == "no_grad" else torch.autograd.function.once_differentiable
    function, x = exponential(torch, wrap), torch.linspace(-1, 1, 6).requires_grad_()
    found = derivatives(torch, usual(function, fullgraph=True), x, 1)
    assert_alike(torch, found, derivatives(torch, function, x, 1))
    with pytest.raises(ca.Error, match=r"double backward.*torch\.compiler\.disable"):
        torch.autograd.grad(found[-1].sum(), x)


def test_what_a_custom_function_saves_is_checked_and_released(torch, fast):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.ones = torch.ones_like(x)
            return x.sin()

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.saved_tensors[0].cos() * ctx.ones

    f, x = fast(lambda x: Sine.apply(x)), torch.ones(3, requires_grad=True) * 1
    y = f(x)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    gc.disable()
    try:
        y, memory = f(x), weakref.ref(x.untyped_storage())
        del x, y
        assert memory() is None
    finally:
        gc.enable()


def test_a_custom_function_may_alias_and_repeat_its_tensors(torch, usual):
    class Odd(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, other):
            ctx.save_for_backward(x.contiguous())
            ctx.y = (x * other).add_(1).to(x.dtype)
            return ctx.y

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.saved_tensors[0], dy * 5 * (ctx.y > 0)

    x = torch.linspace(-1, 1, 6, requires_grad=True)
    for f in (lambda x: Odd.apply(x, x) * 2), (lambda x: Odd.apply(x, x.sin()).mul_(2)):
        assert_alike(torch, derivatives(torch, usual(f), x, 1), derivatives(torch, f, x, 1))


def test_a_custom_function_keeps_its_backward_under_torch_func(torch, usual):
    class Round(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.round())
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, dy: dy)

    x = torch.linspace(-1, 1, 6, requires_grad=True)
    assert usual(torch.func.grad(lambda x: (Round.apply(x) * 3).sum()))(x).eq(3).all()
    usual(torch.vmap(lambda x: Round.apply(x) * 3))(x).sum().backward()
    assert x.grad.eq(3).all()


def programs(torch):
    functional, ops = torch.nn.functional, torch._higher_order_ops

    def block(t):
        return functional.dropout(t.sin(), 0.5) * t.cos()

    nested = torch.compiler.nested_compile_region(block)

    class InPlace(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            ctx.save_for_backward(x.exp_())
            return x

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.saved_tensors[0]

    def hooked(x):
        t = x.sin() * x
        t.register_hook(lambda dy: dy * 3)
        return t.cos() * t

    def annotated(x):
        with torch.fx.traceback.annotate({"stage": 1}):
            return block(x)

    def attention(x):
        from torch.nn.attention.flex_attention import flex_attention

        q = x.detach().view(1, 1, 2, 4).repeat(1, 1, 8, 4)
        return x * flex_attention(q, q, q, lambda score, *_: score.tanh() * 2).sum()

    def loop(x):
        start = torch.tensor(0), x.detach().clone()
        return x * torch.while_loop(lambda n, t: n < 3, lambda n, t: (n + 1, t.sin() * 2), start)[1]

    @torch._dynamo.nonstrict_trace
    def opaque(t):
        return block(t)

    return {
        "nested region": lambda x: nested(nested(x)),
        "cond on a size": lambda x: torch.cond(x.size(0) > 4, block, torch.cos, (x,)),
        "cond on a tensor": lambda x: torch.cond(x.sum() > 0, lambda t: t.sin(), torch.cos, (x,)),
        "while_loop": loop,
        "hook": hooked,
        "custom function in place": lambda x: (t := x.sin(), InPlace.apply(t))[0] * x,
        "annotation": annotated,
        "wrap": lambda x: ops.wrap.wrap(block, x),
        "nonstrict_trace": lambda x: opaque(x) * x,
        "flex_attention": attention,
        "torch.func": lambda x: torch.vmap(torch.func.grad(lambda t: t.sin() * t))(x),
    }


@pytest.mark.parametrize(
    "name",
    [
        *("nested region", "cond on a size", "cond on a tensor", "while_loop", "hook", "wrap"),
        *("custom function in place", "annotation", "nonstrict_trace", "torch.func"),
        pytest.param("flex_attention", marks=pytest.mark.slow),
    ],
)
def test_a_higher_order_op_has_eager_modes_derivatives(torch, fast, need, name):
    need("torch._higher_order_ops.wrap")
    function, x = programs(torch)[name], torch.linspace(-1, 2, 8).requires_grad_()
    x = x if name == "flex_attention" else x.detach().double().requires_grad_()
    orders = 1 if name == "cond on a tensor" else 2  # as many as eager mode has
    compiled = fast(function, dynamic=name == "cond on a size", fullgraph="in place" not in name)
    want = derivatives(torch, function, x, orders)
    assert_alike(torch, derivatives(torch, compiled, x, orders), want)


@pytest.mark.parametrize(
    "name", ["nested region", "cond on a size", "cond on a tensor", "while_loop", "wrap"]
)
def test_the_regions_of_a_subgraph_are_fused(torch, fast, need, caplog, name):
    need("torch._higher_order_ops.wrap")
    function, x = programs(torch)[name], torch.linspace(-1, 2, 8)
    with torch.profiler.profile() as profile:
        torch.manual_seed(0)
        found = fast(function, dynamic=name == "cond on a size")(x)
    torch.manual_seed(0)
    assert_alike(torch, found, function(x))
    assert any(event.name.startswith("cudnn_act::") for event in profile.events())


def test_a_subgraph_saves_no_input_that_the_graph_may_then_overwrite(torch, fast):
    nested = torch.compiler.nested_compile_region(lambda t: (t * 2).sin())

    def function(x):
        t = x @ x
        y = nested(t)
        t.zero_()
        return y

    x = torch.randn(3, 3, requires_grad=True)
    found, want = (torch.autograd.grad(f(x).sum(), x) for f in (fast(function), function))
    assert_alike(torch, found, want)


def test_each_op_that_dynamo_knows_is_handled_or_refused_on_purpose(torch, need):
    """A new torch that fails this needs a look at the op's eager kernels."""
    table = need("torch._dynamo.variables.higher_order_ops")._hop_name_to_variable_class
    replaced = {"tag_activation_checkpoint", "wrap_activation_checkpoint", "invoke_subgraph"}
    run_as_they_are = need("cudnn_act.torch.compiler.normalise.higher_order").AS_IN_EAGER_MODE
    assert table.keys() - replaced - run_as_they_are == {"local_map_hop"}


def test_an_unknown_higher_order_op_is_left_to_eager_mode(torch, usual, need, monkeypatch):
    monkeypatch.setattr(
        need("cudnn_act.torch.compiler.normalise.higher_order"), "AS_IN_EAGER_MODE", ()
    )
    wrap = need("torch._higher_order_ops.wrap").wrap
    with pytest.warns(UserWarning, match="to eager mode, because it has torch's higher-order op"):
        assert usual(lambda x: wrap(lambda t: t * 2, x) + 1)(torch.ones(1)) == 3


@pytest.fixture
def on_streams(torch, need, monkeypatch):
    """Two CPU streams, which only have names, and the stream on which each kernel or `flip` ran."""
    internals, launchers = need("cudnn_act.arrays.torch_internals"), []
    streams, current = {name: torch.Stream("cpu") for name in "ab"}, ["default"]
    find = internals.PRIVATE.object_of_graph

    @contextlib.contextmanager
    def enter(index):
        current.append(next(name for name, s in streams.items() if s is find(index)))
        try:
            yield
        finally:
            current.pop()

    class Watcher(torch.utils._python_dispatch.TorchDispatchMode):
        ignore_compile_internals = classmethod(lambda cls: True)

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            launchers.append((op.__name__.partition(".")[0], current[-1]))
            return op(*args, **(kwargs or {}))

    runner = need("cudnn_act.calls.runner").Runner
    launch = runner.launch
    monkeypatch.setattr(internals.PRIVATE, "object_of_graph", enter)
    monkeypatch.setattr(
        runner, "launch", lambda *args: launchers.append(("kernel", current[-1])) or launch(*args)
    )
    with Watcher():
        yield streams, launchers, current


def test_work_runs_on_its_stream_and_no_region_crosses_one(torch, fast, on_streams):
    (streams, ran, current), x = on_streams, torch.ones(4)
    a, b = streams.values()

    def function(x, index):
        t = x.sin() * 2
        with a:
            t = (t.cos() + 1).flip(0)
            with b:
                t = t.exp() * t
            t = t.index_select(0, index)
        return t.sin() - 1

    compiled, good, bad = fast(function), torch.tensor([1]), torch.tensor([9])
    ran.clear()
    found = compiled(x, good)
    assert [each for each in ran if each[0] in ("kernel", "flip", "index_select")] == [
        *(("kernel", "default"), ("kernel", "a"), ("flip", "a"), ("kernel", "b")),
        *(("index_select", "a"), ("kernel", "default")),
    ]
    assert_alike(torch, found, function(x, good))
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        compiled(x, bad)
    assert current == ["default"]


def test_a_tensor_that_crosses_streams_is_neither_freed_nor_reused_early(torch, fast, caplog):
    stream, alive = torch.Stream("cpu"), []

    @torch.compiler.allow_in_graph
    def note(t):
        if type(t) is torch.Tensor:
            alive.append(weakref.ref(t.untyped_storage()) if not alive else alive[0]() is not None)
        return t.clone()

    def function(x):
        t = x.flip(0)
        with stream:
            u = note(t)
        return note(u)

    fast(function)(torch.ones(4))
    assert alive[1] is True


def test_a_stream_inside_a_checkpoint_is_left_to_eager_mode(torch, fast):
    stream, checkpoint = torch.Stream("cpu"), torch.utils.checkpoint.checkpoint

    def inside(t):
        with stream:
            return t.sin()

    def around(x):
        with stream:
            return checkpoint(lambda t: t.sin(), x, use_reentrant=False)

    x = torch.ones(2, requires_grad=True)
    assert_alike(torch, torch.autograd.grad(fast(around)(x).sum(), x)[0], x.cos())
    with pytest.warns(UserWarning, match="to eager mode, because it has a stream"):
        y = fast(lambda x: checkpoint(inside, x, use_reentrant=False), fullgraph=False)(x)
    assert_alike(torch, torch.autograd.grad(y.sum(), x)[0], x.cos())


@pytest.mark.gpu
def test_a_cuda_stream_in_a_compiled_function_is_current_for_its_work(
    torch, torch_gpu, fast, caplog
):
    side, seen = torch.cuda.Stream(), []

    @torch.compiler.allow_in_graph
    def note(t):
        if type(t) is torch.Tensor:
            seen.append(torch.cuda.current_stream() == side)
        return t.clone()

    def function(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            t = note(x.sin() * 2)
        torch.cuda.current_stream().wait_stream(side)
        return note(t.cos() + 1)

    x = torch.randn(1 << 20, device=torch_gpu)
    assert_alike(torch, fast(function)(x), (x.sin() * 2).cos() + 1)
    assert seen == [True, False]
    assert len(fused(caplog)) == 2
