"""Checkpointing inside and outside a compiled function gives eager mode's gradients and memory."""

import functools
import gc
import weakref

import pytest

from testkit.helpers import python
from tests.torch.compiler.test_backend import assert_alike, fused

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def checkpoint(torch, need):
    return functools.partial(need("torch.utils.checkpoint").checkpoint, use_reentrant=False)


def gradient(torch, f, x):
    """Also the generator's next number, which shows whether its state was restored."""
    torch.manual_seed(0)
    x = x.detach().requires_grad_()
    y = f(x)
    y.sum().backward()
    return y, x.grad, torch.rand(1, device=x.device)


def watch(torch, f, x):
    """The bytes that a forward pass leaves allocated, and the ops of its backward pass."""
    memories, ops = {}, []

    class Watcher(torch.utils._python_dispatch.TorchDispatchMode):
        ignore_compile_internals = classmethod(lambda cls: True)

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            ops.append(str(op))
            if isinstance(result, torch.Tensor) and result.numel() >= x.numel():
                memory = result.untyped_storage()
                memories[id(memory)] = weakref.ref(memory)
            return result

    f(x)
    gc.disable()  # a cycle would hold memory until some later collection
    try:
        with Watcher():
            y = f(x)
            held = sum(
                memory.nbytes() for ref in memories.values() if (memory := ref()) is not None
            )
            ops.clear()
            y.sum().backward()
    finally:
        gc.enable()
    return held, [op for op in ops if "mm" in op or "sin" in op]


@pytest.mark.parametrize("options", [{}, {"use_reentrant": True}, {"preserve_rng_state": False}])
def test_dropout_in_a_block_has_eager_modes_masks(torch, usual, checkpoint, randn, options):
    def block(t):
        return torch.nn.functional.dropout(t.sin(), 0.5) * 3

    def function(x):
        return torch.utils.checkpoint.checkpoint(block, x, **{"use_reentrant": False, **options})

    x = randn(1 << 16)
    found = gradient(torch, usual(function, fullgraph=True), x)
    assert_alike(torch, found, gradient(torch, function, x))


def blocks(torch, w):
    from torch.utils import checkpoint as module

    def plain(x):
        return (torch.nn.functional.dropout((x @ w).sin(), 0.5) @ w).sin() @ w

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.saved_tensors[0].cos()

    def whole(x):
        return module.checkpoint(plain, x, use_reentrant=False)

    contexts = functools.partial(
        module.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]
    )
    return {
        "whole": whole,
        "selective": lambda x: module.checkpoint(
            plain, x, use_reentrant=False, context_fn=contexts
        ),
        "nested": lambda x: module.checkpoint(lambda t: whole(whole(t)), x, use_reentrant=False),
        "custom function": lambda x: module.checkpoint(
            lambda t: Sine.apply(Sine.apply(t @ w)), x, use_reentrant=False
        ),
        "sequential": lambda x: module.checkpoint_sequential(
            [plain] * 3, 3, x, use_reentrant=False
        ),
    }


@pytest.mark.parametrize("name", ["whole", "selective", "nested", "custom function", "sequential"])
def test_a_block_holds_and_recomputes_what_it_does_in_eager_mode(torch, usual, name):
    x, w = torch.randn(64, 16, requires_grad=True), torch.nn.Parameter(torch.randn(16, 16) / 4)
    function = blocks(torch, w)[name]
    compiled = usual(function)
    assert_alike(torch, gradient(torch, compiled, x), gradient(torch, function, x))
    found, want = watch(torch, compiled, x), watch(torch, function, x)
    assert found == want
    assert want[0] == {"selective": 3, "sequential": 8}.get(name, 1) * x.nbytes


def test_a_modules_state_is_neither_saved_nor_version_checked(torch, usual, checkpoint):
    def outcome(compile):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Tanh())
        x, saved = torch.randn(8, 4, requires_grad=True), []
        function = compile(lambda x: checkpoint(model, x))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = function(x) + function(x)
        y.square().sum().backward()
        return x.grad, model.state_dict(), [t.shape for t in saved if t.numel()]

    assert_alike(torch, outcome(usual), outcome(lambda f: f))


@pytest.mark.parametrize("is_allowed", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_with_a_side_effect_is_only_fused_if_the_user_allows_it(
    torch, fast, caplog, reentrant, is_allowed
):
    noted = []

    def block(t):
        noted.append(inner := torch.nn.functional.dropout(t.sin() * 2, 0.5))
        return inner.cos() * t

    def function(x):
        return torch.utils.checkpoint.checkpoint(block, x, use_reentrant=reentrant) + noted[-1]

    x = torch.randn(9)
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=is_allowed):
        found = gradient(torch, fast(function, fullgraph=False), x)
    assert (len(noted), len(fused(caplog))) == ((1, 2) if is_allowed and not reentrant else (2, 0))
    assert_alike(torch, found, gradient(torch, function, x))


@pytest.mark.parametrize("how", ["a result in a dict", "no argument requires grad"])
def test_a_reentrant_checkpoint_gives_no_more_gradients_than_in_eager_mode(torch, usual, how):
    layer, router = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)

    def block(t):
        return layer(t).sin(), {"loss": router(t).square()} if "dict" in how else {}

    def function(x, scale):
        y, extra = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=True)
        return (y * scale + extra.get("loss", 0)).sum()

    x, scale = torch.ones(2, 4, requires_grad=how.endswith("dict")), torch.ones(1).requires_grad_()
    with pytest.warns(UserWarning, match="pass use_reentrant=False"):
        usual(function)(x, scale).backward()
    assert router.weight.grad is None
    assert (layer.weight.grad is not None) == x.requires_grad


def test_using_the_backend_changes_no_setting_of_torchs(torch):
    python(
        """
        import torch, torch._dynamo, torch._functorch.config, torch._inductor.config
        from unittest import mock

        def settings():
            modules = torch._dynamo.config, torch._functorch.config, torch._inductor.config
            return [{k: repr(getattr(m, k)) for k in m._config} for m in modules]

        x = torch.ones(1 << 19)
        torch.compile(lambda x: x.cos() * 2, backend="eager")(x)
        before = settings()
        with mock.patch.object(torch._C._dynamo.eval_frame, "_set_lru_cache") as reorder:
            import cudnn_act.torch as cat

            for backend in "cudnn_act", cat.backend:
                torch.compile(lambda x: x.sin() * 2, backend=backend)(x)
            with torch.no_grad():
                torch.compile(lambda x: x.tan() * 2, backend=backend)(x.requires_grad_())
            assert not reorder.called
            torch.compile(lambda x: x.exp() * 2, backend=backend)(x)
            reorder.assert_called_once_with(False)
        assert settings() == before
        """
    )


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_backward_frees_a_blocks_input_while_the_loss_lives_on(torch, fast, checkpoint, where):
    def block(t):
        return ((t * 2 + 1) @ t).sin() * t

    x = torch.ones(4, 4, requires_grad=True) * 1
    f = fast(lambda t: checkpoint(block, t)) if where == "inside" else fast(block)
    loss, memory = (f(x) if where == "inside" else checkpoint(f, x)).sum(), x.untyped_storage()
    memory = weakref.ref(memory)
    del x
    loss.backward()
    gc.collect()
    assert memory() is None


def test_an_overwritten_input_of_a_block_is_an_error(torch, usual, checkpoint):
    x = torch.ones(4, requires_grad=True) * 1
    y = usual(lambda x: checkpoint(lambda t: (t * 2).sin(), x))(x)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_recomputing_leaves_no_mode_switched_on(torch, usual, checkpoint, where):
    attention = torch.nn.attention

    def block(t):
        with (
            torch.autocast("cpu", torch.bfloat16),
            attention.sdpa_kernel(attention.SDPBackend.MATH),
        ):
            return t @ t

    def modes():
        nesting = torch.autocast_increment_nesting()
        torch.autocast_decrement_nesting()
        return nesting, torch.is_autocast_enabled("cpu"), torch.backends.cuda.flash_sdp_enabled()

    x, before = torch.randn(4, 4, requires_grad=True), modes()
    if where == "inside":
        y = usual(lambda x: checkpoint(block, x), fullgraph=True)(x)
    else:
        y = checkpoint(usual(block, fullgraph=True), x)
    assert y.grad_fn._saved_self.dtype == torch.bfloat16  # which recomputes, on this thread
    assert modes() == before


def test_an_error_leaves_no_mode_switched_on(torch, usual):
    def function(x, index):
        with torch.no_grad(), torch.autocast("cpu"):
            y = x.index_select(0, index)
        with torch.inference_mode():
            return torch.vmap(torch.sin)(y)

    with pytest.raises((IndexError, RuntimeError), match="out of"):
        usual(function, fullgraph=True, dynamic=True)(torch.ones(3), torch.tensor([7, 8]))
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")
    assert not torch.is_inference_mode_enabled()


def test_a_reentrant_checkpoint_runs_its_whole_block_again(torch, usual):
    model = torch.nn.BatchNorm1d(4)

    def block(t):
        y = t.sin()
        model.running_mean.add_(1)
        return y

    f = usual(lambda x: torch.utils.checkpoint.checkpoint(block, x, use_reentrant=True))
    f(torch.ones(4, requires_grad=True)).sum().backward()
    assert model.running_mean.eq(2).all()


def test_offloading_may_change_the_strides_that_an_outer_checkpoint_recomputes_from(
    torch, fast, checkpoint, caplog
):
    def function(x, y):
        return y * x.sigmoid() + 1

    def gradients(f):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.contiguous(), lambda t: t):
            z = checkpoint(f, x.t(), y)
        return torch.autograd.grad(z.sum(), (x, y))

    x, y = (torch.randn(5, 5, requires_grad=True) for _ in range(2))
    torch.testing.assert_close(gradients(fast(function)), gradients(function))
    assert fused(caplog)
    assert len(torch._dynamo.eval_frame._debug_get_cache_entry_list(function)) == 2


@pytest.mark.parametrize("sizes", [(100, 200), (100, 70_000, 100), (70_000, 100, 80_000, 1)])
def test_sizes_may_change_before_backward_in_an_outer_checkpoint(
    torch, usual, checkpoint, caplog, sizes
):
    f = usual(lambda x: 2 * x.sigmoid() - 1)
    xs = [torch.full((size,), 3.0, requires_grad=True) for size in sizes]
    sum(checkpoint(f, x).sum() for x in xs).backward()
    for x in xs:
        assert_alike(torch, x.grad, torch.full_like(x, 0.0903533))
    assert bool(fused(caplog)) == (max(sizes) > 200)


def test_an_outer_checkpoint_recomputes_with_the_graph_that_it_ran(torch, fast, checkpoint):
    """The second graph is traced for a small slice of the table, and so has other regions."""
    table = torch.linspace(-3, 3, 8)

    def function(x):
        return (x + table[: x.size(0)]).sigmoid().sin() * x

    xs = [torch.linspace(0, 1, n, requires_grad=True) for n in (8, 2)]
    found, want = (
        torch.autograd.grad(sum(checkpoint(f, x).sum() for x in xs), xs)
        for f in (fast(function), function)
    )
    assert_alike(torch, found, want)


@pytest.mark.parametrize("stances", [("default", "force_eager"), ("force_eager", "default")])
def test_recomputing_with_other_code_is_an_error(torch, fast, checkpoint, stances):
    f, x = fast(lambda x: (2 * x.sigmoid() - 1).sin().sin()), torch.ones(9, requires_grad=True)
    with torch.compiler.set_stance(stances[0]):
        y = checkpoint(f, x)
    with (
        torch.compiler.set_stance(stances[1]),
        pytest.raises(torch.utils.checkpoint.CheckpointError),
    ):
        y.sum().backward()


def test_an_outer_selective_checkpoint_keeps_the_products(torch, fast, checkpoint, caplog):
    x, w = torch.randn(64, 16, requires_grad=True), torch.nn.Parameter(torch.randn(16, 16) / 4)
    contexts = functools.partial(
        torch.utils.checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]
    )

    def block(x):
        h = x @ w
        return torch.nn.functional.dropout(h * h.sigmoid(), 0.5) @ w

    found, want = (
        gradient(torch, functools.partial(checkpoint, f, context_fn=contexts), x)
        for f in (fast(block), block)
    )
    assert_alike(torch, found, want)
    assert fused(caplog)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gpt2_with_checkpointing_and_dropout_has_eager_modes_gradients(
    torch, need, fast, device, reentrant
):
    transformers = need("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=50, use_cache=False)
    model, tokens = transformers.GPT2Model(config).to(device), torch.randint(50, (2, 12)).to(device)
    model.double()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def gradients(f):
        torch.manual_seed(1)
        model.zero_grad()
        f(tokens).last_hidden_state.sin().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_alike(torch, gradients(fast(model, fullgraph=False)), gradients(model))
