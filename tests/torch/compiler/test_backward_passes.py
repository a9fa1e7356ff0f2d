"""Each backward pass runs the nodes, and calls the hooks, that it does in eager mode."""

import itertools
import sys

import pytest

from tests.torch.compiler.test_backend import assert_alike, fused
from tests.torch.compiler.test_training import Offloading

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def two_losses(torch):
    def a_target_is_shared(u, v, t):
        t = t.detach() * 2 - 1
        return (u.tanh() - t) ** 2, (v.tanh() - t) ** 2

    def a_sum_is_shared(u, v, t):
        t = t + t - 1
        return (u.tanh() - t) ** 2, (v.tanh() - t) ** 2

    def all_inputs_are_shared(u, v, t):
        t = u + v - t
        return t.sin() * 2, t.cos() * 2

    def a_comparison_is_shared(u, v, t):
        mask = t.sin() > 0
        return torch.where(mask, u.sin(), 0.0), torch.where(mask, v.sin(), 0.0)

    def products_follow(u, v, t):
        t = t + 1
        return (u + t).sin() @ u, (v + t).sin() @ v

    return {name: f for name, f in locals().items() if name != "torch"}


@pytest.mark.parametrize("name", two_losses(None))
def test_two_losses_take_two_backward_calls(torch, fast, randn, caplog, name):
    function, values = two_losses(torch)[name], randn(3, 4, 4)

    def outcome(f):
        leaves, seen = [each.clone().requires_grad_() for each in values], []
        results = f(*leaves)
        for n, tensor in enumerate((*leaves, *results)):
            tensor.register_hook(lambda dy, n=n: seen.append((n, dy.clone())))
        for result in results:
            result.sum().backward()
            yield sorted(seen, key=lambda call: call[0])

    assert_alike(torch, list(outcome(fast(function))), list(outcome(function)))
    assert len(fused(caplog)) >= 2


@pytest.mark.parametrize("name", two_losses(None))
def test_an_unused_network_gets_no_gradient_under_a_reentrant_checkpoint(torch, fast, randn, name):
    function, (u, v, t) = two_losses(torch)[name], randn(3, 4, 4)

    def gradients(f):
        leaves = [each.clone().requires_grad_() for each in (u, v)]
        ends = (torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=True) for x in leaves)
        f(*ends, t)[0].sum().backward()
        return [leaf.grad for leaf in leaves]

    assert_alike(torch, gradients(fast(function)), gradients(function))


def test_a_hook_on_an_unused_result_of_a_region_is_not_called(torch, fast, randn, caplog):
    def function(x):
        t = x.sin() * 2
        return t.cos() * 3, t.sigmoid() * 3

    seen, (first, second) = [], fast(function)(x := randn(4, grad=True))
    second.register_hook(seen.append)
    assert_alike(torch, *(torch.autograd.grad(y.sum(), x) for y in (first, function(x)[0])))
    assert (seen, len(fused(caplog))) == ([], 1)


def test_what_only_shifts_a_result_has_no_second_derivative(torch, fast, randn, caplog):
    def function(x, bias):
        return x.sin() * 2 + bias

    def outcome(f):
        (slope,) = torch.autograd.grad(f(*args).sum(), args[0], create_graph=True)
        return torch.autograd.grad(slope.sum(), args, allow_unused=True)

    args = randn(3, 4, grad=True), randn(4, grad=True)
    assert outcome(function)[1] is None
    assert_alike(torch, outcome(fast(function)), outcome(function))
    assert fused(caplog)


@pytest.mark.parametrize("spelling", ["method", "attribute"])
def test_a_custom_function_gets_none_for_an_unused_result(torch, usual, spelling):
    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if spelling == "method":
                ctx.set_materialize_grads(False)
            else:
                ctx.materialize_grads = False
            ctx.save_for_backward(x)
            return 2 * x, x.sqrt()

        @staticmethod
        def backward(ctx, first, second):
            return 2 * first + (0 if second is None else second / (2 * ctx.saved_tensors[0].sqrt()))

    x = torch.tensor([0.0, 1.0], requires_grad=True)
    usual(lambda x: Both.apply(x)[0] * 3)(x).sum().backward()
    assert x.grad.tolist() == [6, 6]


@pytest.mark.parametrize("offloads", [False, True])
def test_an_interrupt_at_any_line_leaves_no_hooks_behind(torch, need, fast, caplog, offloads):
    saved_hooks = need("cudnn_act.arrays.torch_internals").saved_hooks
    f = fast(lambda x, w: (x.sin() * x) @ w)
    args = torch.ones(4, 4, requires_grad=True), torch.ones(4, 4, requires_grad=True)

    def is_interrupted(at):
        events = itertools.count()

        def trace(frame, event, argument):
            if not frame.f_code.co_filename.endswith(("recomputing.py", "autograd/graph.py")):
                return None
            if next(events) == at:
                raise KeyboardInterrupt
            return trace

        before = saved_hooks(), sys.gettrace()
        sys.settrace(trace)
        try:
            f(*args)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before[1])
            assert saved_hooks() == before[0], at
        return False

    with Offloading(torch).context if offloads else torch.enable_grad():
        f(*args)
        assert sum(1 for _ in itertools.takewhile(is_interrupted, itertools.count())) > 20
    assert "recomputed" in caplog.text
