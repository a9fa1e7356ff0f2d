"""Each private name of torch's that the package uses exists, and does what it is taken to."""

import re

import pytest

import cudnn_act as ca
from testkit.helpers import ROOT


@pytest.fixture
def internals(torch, need):
    return need("cudnn_act.arrays.torch_internals")


def test_every_name_exists(torch, internals):
    import torch._dynamo

    for name in internals.PATHS:
        if name != "raw_stream" or torch.version.cuda:
            assert getattr(internals.PRIVATE, name) is not None


def test_a_name_that_has_gone_is_reported(internals, monkeypatch):
    monkeypatch.setitem(internals.PATHS, "gone", "_C._gone")
    with pytest.raises(ca.BackendUnavailableError, match=r"lacks torch\._C\._gone"):
        internals.PRIVATE.gone()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_modes_and_transforms_are_noticed(torch, internals):
    from torch.fx.experimental.proxy_tensor import make_fx

    seen, x = [], torch.ones(1)

    def look(x):
        asked = (
            internals.is_watched,
            internals.is_recording,
            internals.is_dual,
            internals.PRIVATE.is_transforming,
        )
        seen.append([bool(ask()) for ask in asked])
        return x + 1

    look(x), make_fx(look)(x), torch.vmap(look)(x)
    with torch.autograd.forward_ad.dual_level():
        look(x)
    assert seen == [[0, 0, 0, 0], [1, 1, 0, 0], [1, 0, 0, 1], [1, 0, 1, 0]]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_torchscripts_tracer_is_noticed(torch, torchscript, internals):
    seen = []

    def look(x):
        asked = internals.is_watched, internals.is_recording, internals.PRIVATE.is_tracing
        seen.append([bool(ask()) for ask in asked])
        return x + 1

    look(torch.ones(1)), torchscript.trace(look, torch.ones(1), check_trace=False)
    assert seen == [[0, 0, 0], [1, 1, 1]]


def test_no_other_file_uses_torchs_private_names():
    private = re.compile(r"\b(torch|forward_ad)(\.\w+)*\._[a-zA-Z]")
    files = {
        path.name for path in ROOT.glob("cudnn_act/**/*.py") if private.search(path.read_text())
    }
    assert files <= {"torch_internals.py"}


def test_no_other_file_spells_one_in_a_string_or_reads_dynamos_notes(internals):
    names = {*internals.AS_IN_EAGER_MODE, *internals.CHECKPOINTS, internals.GRAD_MODE_DECORATOR}
    names |= {internals.CUSTOM_FUNCTION, internals.NESTED_REGION, "example_value"}
    spelled = "|".join(name for name in names if "_" in name)
    private = re.compile(
        rf'"({spelled}|_(torch)?dynamo\w*)"|\.node\.(hint|expr)|node\.meta\.get|_erased'
    )
    files = ROOT.glob("cudnn_act/**/*.py")
    # `untraced.py` marks functions before torch is imported.
    assert {path.name for path in files if private.search(path.read_text())} == {
        "torch_internals.py",
        "untraced.py",
    }


def traced(torch, function, *args, look=lambda module: list(module.graph.nodes), **options):
    """What `look` makes of the graph that Dynamo hands to a backend."""
    seen = []
    torch.compiler.reset()
    backend = lambda module, inputs: seen.append(look(module)) or module.forward  # noqa: E731
    torch.compile(function, backend=backend, fullgraph=True, **options)(*args)
    return seen[0]


def test_dynamos_notes_on_a_node_are_read(torch, internals):
    layer, stream = torch.nn.BatchNorm1d(3).eval(), torch.Stream("cpu")

    def function(x):
        with stream:
            y = layer(x)
        return y.sin()

    nodes = traced(torch, function, torch.ones(5, 3), dynamic=True)
    norm, sine = (next(n for n in nodes if name in str(n.target)) for name in ("batch_norm", "sin"))
    rows = internals.example_value(sine).shape[0]
    assert internals.is_fake(internals.example_value(sine))
    assert (internals.size_hint(rows), internals.size_formula(rows).is_Symbol) == (5, True)
    assert [internals.stream_index(node) is None for node in (norm, sine)] == [False, True]
    assert list(map(internals.is_module_state, norm.all_input_nodes[:5])) == [False] + [True] * 4
    assert any(internals.reads_object_table(node.target) for node in nodes)


def modes(torch):
    attention = torch.nn.attention
    return {
        "no_grad": torch.no_grad,
        "inference_mode": lambda: torch.inference_mode(),
        "autocast": lambda: torch.autocast("cpu"),
        "sdpa_kernel": lambda: attention.sdpa_kernel(attention.SDPBackend.MATH),
        "dual_level": lambda: torch.autograd.forward_ad.dual_level(),
        "hooks": lambda: torch.autograd.graph.disable_saved_tensors_hooks("not here"),
    }


@pytest.mark.parametrize(
    "name", ["no_grad", "inference_mode", "autocast", "sdpa_kernel", "dual_level", "hooks"]
)
def test_each_change_of_mode_in_a_graph_is_recognised(torch, need, internals, name):
    need("torch.nn.attention")
    mode = modes(torch)[name]

    def function(x):
        with mode():
            return x.sin()

    calls = [n.target for n in traced(torch, function, torch.ones(2)) if n.op == "call_function"]
    assert len(calls) >= 2
    assert all(map(internals.may_change_a_mode, calls))
    assert any(map(internals.opens_dual_level, calls)) == (name == "dual_level")
    assert any(map(internals.sets_grad_mode, calls)) == (name == "no_grad")
    assert not internals.may_change_a_mode(torch.sin)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["grad", "jvp", "vmap"])
def test_each_transform_in_a_graph_is_recognised(torch, internals, name):
    function = {
        "grad": lambda x: torch.func.grad(torch.sum)(x),
        "jvp": lambda x: torch.func.jvp(torch.sin, (x,), (x,)),
        "vmap": lambda x: torch.vmap(torch.sin)(x),
    }[name]
    targets = [node.target for node in traced(torch, function, torch.ones(2))]
    assert sum(map(internals.opens_transform, targets)) == 1
    nesting = [target for target in targets if "nesting" in str(target)]
    assert all(map(internals.may_change_a_mode, nesting))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_higher_order_ops_have_the_names_that_are_looked_for(torch, need, internals):
    checkpoint = need("torch.utils.checkpoint").checkpoint
    nested = torch.compiler.nested_compile_region(lambda t: t.sin())

    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(torch.no_grad()(lambda ctx, dy: dy * 2))

    def contexts():
        return torch.utils.checkpoint.create_selective_checkpoint_contexts([])

    def function(x):
        x = checkpoint(lambda t: t.cos(), x, use_reentrant=False, context_fn=contexts)
        return torch.cond(
            x.sum() > 0, lambda t: t * 2, lambda t: t * 3, (nested(nested(Double.apply(x))),)
        )

    def look(module):
        ops = {internals.higher_order_name(node.target): node for node in module.graph.nodes}
        variables = [name for code in internals.traced_code() for name in code.co_freevars]
        return ops, variables, list(map(internals.checkpoint_context, module.children()))

    ops, variables, given = traced(torch, function, torch.ones(2, requires_grad=True), look=look)
    _, first, *others = ops
    assert first in internals.CHECKPOINTS
    assert others == [internals.CUSTOM_FUNCTION, internals.NESTED_REGION, internals.BRANCHES[0]]
    assert internals.ContextSettings(**ops[internals.CUSTOM_FUNCTION].kwargs)
    assert internals.GRAD_MODE_DECORATOR in variables
    assert contexts in given


def test_checkpoints_hooks_are_told_from_others(torch, need, internals):
    seen = []

    def block(x):
        seen.append(internals.is_checkpointing())
        return x.sin()

    x = torch.ones(1, requires_grad=True)
    need("torch.utils.checkpoint").checkpoint(block, x, use_reentrant=False).backward()
    with torch.autograd.graph.save_on_cpu():
        block(x)
    assert seen == [True, True, False]


def test_the_profiler_is_noticed(torch, internals):
    with torch.profiler.profile():
        assert internals.is_profiling()
    assert not internals.is_profiling()
