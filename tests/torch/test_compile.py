"""Modules and plain ops under torch's compiler and tracers."""

import pytest

import cudnn_act as ca
from testkit.helpers import block, lstm_cell, python
from tests.torch.test_modules import TWINS, outcome


@pytest.fixture
def every_module(torch, twins, device):
    class Branches(torch.nn.ModuleList):
        def forward(self, x):
            return torch.cat([module(x * 1).flatten() for module in self])

    def make():
        others = [twins.ThresholdedReLU(), twins.SiLU(inplace=True), twins.PReLU(4)]
        others += [twins.ScaleShift(4), twins.ScaleShift(4, bias=False), twins.CELU(2)]
        return Branches([getattr(twins, name)() for name in TWINS] + others).to(device)

    return make


@pytest.fixture
def network(torch, twins, device):
    def make():
        torch.manual_seed(0)
        layers = torch.nn.Conv2d(3, 4, 1), twins.PReLU(4), twins.SELU(inplace=True), twins.GLU(1)
        return torch.nn.Sequential(*layers, twins.Softplus()).to(device)

    return make


def test_every_module_compiles_into_one_graph(torch, compiled, every_module, randn):
    x = randn(2, 4, 6)
    found = outcome(compiled(every_module(), fullgraph=True), x)
    torch.testing.assert_close(found, outcome(every_module(), x))


def test_every_module_is_a_kernel_in_the_graph(torch, every_module, randn):
    def backend(graph, examples):
        modules.extend(getattr(node.target, "__module__", None) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    model, modules = every_module(), []
    torch.compile(model, backend=backend, fullgraph=True, dynamic=True)(randn(2, 4, 6))
    assert modules.count("cudnn_act.torch.dynamo") == len(model)


def test_the_compiler_stays_out_of_a_twins_backward(torch, twins, randn):
    from torch._dynamo.utils import counters

    def frames(module):
        torch.compiler.reset()
        counters.clear()
        x = randn(4, grad=True)
        y = module(x).sum()
        torch.compile(lambda: torch.autograd.grad(y, x), backend="eager")()
        return counters["frames"]["total"]

    frames(torch.nn.Tanh())  # the first time, torch 2.11 also counts `typing` filling its cache
    assert frames(twins.Tanh(saves="output")) == frames(torch.nn.Tanh())


def test_a_network_compiles_once_for_any_batch_size(torch, compiled, network, randn):
    eager, model = network(), compiled(network(), fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch in (2, 7):
            x = randn(batch, 3, 5, 5)
            torch.testing.assert_close(outcome(model, x), outcome(eager, x))


def test_a_network_compiles_under_autocast(torch, compiled, network, randn, device):
    x = randn(2, 3, 5, 5)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(compiled(network(), fullgraph=True)(x), network()(x))


@pytest.mark.slow
def test_inductor_trains_a_channels_last_network(torch, network, randn):
    torch.compiler.reset()
    x = randn(2, 3, 5, 5, dtype=torch.float64).to(memory_format=torch.channels_last)
    model = torch.compile(network().double(), fullgraph=True)
    torch.testing.assert_close(outcome(model, x), outcome(network().double(), x))


def recorded(torch, function, *args):
    """The calls of our operator that `function` makes, with real arguments."""
    from torch.fx.experimental.proxy_tensor import make_fx

    calls = []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "cudnn_act":
                calls.append(args)
            return super().call_function(target, args, kwargs)

    Recorder(make_fx(function)(*args)).run(*args)
    return calls


@pytest.mark.parametrize(
    "cut",
    [
        lambda x: x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
        lambda x: x.permute(2, 1, 0, 3)[::2],
        lambda x: x[:1].expand(3, -1, -1, -1),
        lambda x: x[:0],
    ],
    ids=["channels_last", "strided", "expanded", "empty"],
)
def test_opcheck_passes_for_results_and_gradients_whatever_the_layout(torch, twins, randn, cut):
    def function(x, w):
        h, c = lstm_cell(x, x, x, x, block(x, w, 0.5, x))
        return ca.silu_and_mul(h), block.backward(c, x, w, 0.5, x, wrt=("x", "w"))

    calls = recorded(torch, function, cut(randn(2, 4, 3, 6)), randn(4))
    assert len(calls) == 4
    for args in calls:
        torch.library.opcheck(torch.ops.cudnn_act.call, args)


def test_opcheck_passes_for_a_stored_operator(torch, twins, randn):
    torch.library.opcheck(
        torch.ops.cudnn_act.prelu, (randn(2, 3, grad=True), randn(3, grad=True), 1)
    )


def test_an_operator_has_a_second_derivative(torch, twins, randn):
    x = randn(4, dtype=torch.float64, grad=True)
    assert torch.autograd.gradgradcheck(torch.ops.cudnn_act.silu, (x,))


@ca.fuse
def repeated(x, activation, times, scale=1.0):
    for _ in range(times):
        x = activation(x * scale)
    return x


STRAIGHT_THROUGH = ca.fuse(lambda x: ca.round(x), derivative=lambda x: 2.0)


def many_ops(x, weights):
    y = block(ca.silu(x * 2) + 1, weights, 0.5, x) + ca.gelu.derivative()(x, approximate="tanh")
    h, c = lstm_cell(x, y, x, y, weights)
    y = repeated(h, ca.mish, 2, scale=x.shape[0]) + repeated(c, abs, 1) + STRAIGHT_THROUGH(x)
    return ca.cast(ca.silu_and_mul(y), x.dtype)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_any_op_joins_one_graph_for_every_size(torch, randn, backend):
    torch.compiler.reset()
    model = torch.compile(many_ops, backend=backend, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows, columns in (3, 4), (5, 6):
            args = randn(rows, columns, grad=True), randn(columns, grad=True)
            found, want = (f(*args) for f in (model, many_ops))
            assert backend == "inductor" or torch.equal(found, want)
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), args) for y in (found, want)))


def test_an_op_may_be_a_modules_attribute(torch, compiled, randn):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return self.activation(x)

    layer, x = Layer(), randn(3)
    layer.activation = ca.gelu
    assert torch.equal(compiled(layer, fullgraph=True)(x), ca.gelu(x))


def test_another_op_in_the_same_place_is_noticed(torch, compiled, randn):
    apply, x = compiled(lambda op, x: op(x) + repeated(x, op, 1), fullgraph=True), randn(4)
    for op in (ca.silu, ca.tanh, ca.fuse(lambda x: x * 2), ca.fuse(lambda x: x * 3)):
        assert torch.equal(apply(op, x), 2 * op(x))


@pytest.mark.parametrize("backend", ["aot_eager", "cudnn_act"])
@pytest.mark.parametrize("name", ["twin", "op", "stored operator"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiled_transforms_keep_their_derivatives(torch, twins, backend, name):
    tanh = {"twin": twins.Tanh(), "op": ca.tanh, "stored operator": torch.ops.cudnn_act.tanh}[name]

    def slopes(x):
        tangent = torch.func.jvp(lambda x: tanh(x), (x,), (torch.ones_like(x),))[1]
        return tangent, torch.vmap(torch.func.grad(lambda x: tanh(x)))(x)

    torch.compiler.reset()
    x = torch.tensor([0.0, 1.0])
    for found in (*slopes(x), *torch.compile(slopes, backend=backend, fullgraph=True)(x)):
        torch.testing.assert_close(found, 1 - x.tanh() ** 2)


def test_ops_infer_shapes_on_the_meta_device(torch):
    x = torch.empty(2, 6, device="meta", requires_grad=True)
    y = many_ops(x, torch.empty(6, device="meta"))
    assert (y.is_meta, y.shape, torch.autograd.grad(y.sum(), x)[0].shape) == (True, (2, 3), (2, 6))
    assert ca.quantize(x.detach(), 0.5).dtype == torch.int8


def test_layers_descriptors_plans_and_out_work_in_a_compiled_function(torch, compiled, randn):
    layer, act = ca.Layer("PReLU", slope=[0.1, 0.2, 0.3]), ca.ActivationDescriptor("celu")
    x, buffer = randn(2, 3), randn(2, 3)
    plan = ca.mish.bind(buffer)

    def function(x):
        total = layer(x) + act(x) + ca.gelu.backward(x, x)
        buffer.copy_(total)
        y = plan() - 1
        ca.selu(y, out=y)
        return y * 2

    torch.testing.assert_close(compiled(function)(x), function(x))


def test_many_ops_in_a_compiled_function_cause_no_recompiling(torch, compiled, randn):
    def function(x):
        for op in (ca.elu, ca.selu, ca.silu):
            x = op(x)
        return x

    x = randn(3)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert torch.equal(compiled(function)(x), function(x))


def test_fullgraph_says_which_calls_cannot_join_a_graph(torch, compiled):
    with pytest.raises(torch._dynamo.exc.Unsupported, match="without out="):
        compiled(lambda x: ca.silu(x, out=x) + 1, fullgraph=True)(torch.ones(3))


@pytest.mark.slow
@pytest.mark.parametrize("function", ["lambda x: ca.silu(x * 1)", "ca.silu"])
def test_the_first_call_of_a_process_may_be_a_compiled_one(torch, function):
    python(f"""
        import cudnn_act as ca, torch
        x = torch.linspace(-2, 2, 5)
        y = torch.compile({function}, backend="aot_eager")(x)
        torch.testing.assert_close(y, torch.nn.functional.silu(x))
    """)
