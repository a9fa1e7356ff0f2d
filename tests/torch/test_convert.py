"""`convert` and `revert`."""

import copy
import pickle

import pytest

from testkit.helpers import python
from tests.torch.test_modules import IN_PLACE, TWINS, outcome, ran_a_kernel, saved_by

PIECEWISE = ("Hardshrink", "Hardsigmoid", "Hardswish", "Hardtanh", "LeakyReLU", "PReLU", "ReLU")
PIECEWISE += ("ReLU6", "Softshrink")


def kept(torch, module, x):
    """Which of the input, the result and other memory autograd holds."""
    x = x.clone().requires_grad_() + 0
    y, saved = saved_by(torch, module, x)
    names = {x.data_ptr(): "input", y.data_ptr(): "output"}
    storages = {t.untyped_storage().data_ptr() for t in saved if t.numel() > 1}
    return sorted(names.get(pointer, "other") for pointer in storages)


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in TWINS] + [(name, {"inplace": True}) for name in IN_PLACE],
    ids=str,
)
def test_a_converted_module_agrees_and_saves_what_the_original_did(
    torch, twins, randn, name, options
):
    original, x = getattr(torch.nn, name)(**options), randn(3, 4)
    module = twins.convert(copy.deepcopy(original.to(x.device)))
    assert type(module) is getattr(twins, name)
    found = outcome(module, x)
    assert ran_a_kernel(found[0]) == (name not in PIECEWISE)
    torch.testing.assert_close(found, outcome(original, x))
    composite = name in ("LogSigmoid", "Softsign", "Tanhshrink")
    assert kept(torch, module, x) == (["input"] if composite else kept(torch, original, x))


@pytest.mark.parametrize("name", PIECEWISE)
def test_a_converted_piecewise_module_runs_a_kernel_only_where_that_gains(
    torch, twins, need, monkeypatch, name
):
    monkeypatch.setattr(need("cudnn_act.torch.twins"), "_ALWAYS_NEW_PAGES", 1 << 20)
    operation, ran = need("cudnn_act.calls.operation").Operation, []
    forward = operation.forward
    monkeypatch.setattr(operation, "forward", lambda *a, **k: ran.append(1) or forward(*a, **k))
    for count, dtype, trains, gains in (
        (1 << 10, torch.bfloat16, False, False),
        (1 << 17, torch.bfloat16, False, True),
        (1 << 17, torch.float32, False, False),
        (1 << 17, torch.float32, True, name == "PReLU"),
        (1 << 18, torch.float32, True, True),
    ):
        original = getattr(torch.nn, name)().to(dtype)
        x = torch.linspace(-7, 7, count, dtype=dtype, requires_grad=trains)
        ran.clear()
        torch.testing.assert_close(twins.convert(copy.deepcopy(original))(x), original(x))
        assert bool(ran) == gains


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_a_glu_gives_a_tensor_of_its_own_with_torchs_gradient(torch, twins, randn, dim):
    x = randn(2, 4, 6, grad=True)
    found, want = (m(x) for m in (twins.convert(torch.nn.GLU(dim)), torch.nn.GLU(dim)))
    assert not found._is_view()
    both = [(y, torch.autograd.grad(y, x, want.detach())) for y in (found, want)]
    torch.testing.assert_close(*both, check_stride=True)


def test_everything_else_about_a_model_is_kept_and_revert_undoes_it(torch, twins):
    class Own(torch.nn.ReLU):
        pass

    shared, calls = torch.nn.PReLU(2), []
    shared.register_forward_hook(lambda *_: calls.append(1))
    model = torch.nn.Sequential(shared, torch.nn.Tanh(), shared, Own(), twins.SiLU()).eval()
    before = [type(each) for each in model], [dict(vars(each)) for each in model]
    weight, keys = shared.weight, list(model.state_dict())
    assert twins.convert(twins.convert(model)) is model
    assert [type(each) for each in model] == [twins.PReLU, twins.Tanh, twins.PReLU, Own, twins.SiLU]
    model(torch.ones(1, 2))
    assert (model[2].weight is weight, list(model.state_dict()), calls) == (True, keys, [1, 1])
    assert not model[1].training
    assert twins.revert(model) is model
    assert ([type(each) for each in model], [vars(each) for each in model]) == before


def test_every_activation_of_transformers_converts_and_agrees(torch, twins, need, randn):
    table, x = need("transformers.activations").ACT2FN, 3 * randn(5, 8)
    assert len(table) > 20
    for name in table:
        original = table[name].to(x.device, torch.float32)
        module = pickle.loads(pickle.dumps(twins.convert(copy.deepcopy(original))))
        assert type(module).__module__.startswith("cudnn_act"), name
        assert isinstance(module, type(original))
        found, want = (outcome(each, x) for each in (module, original))
        assert ran_a_kernel(found[0]) or type(original).__name__ in (*PIECEWISE, "LinearActivation")
        torch.testing.assert_close(found, want, rtol=2e-5, atol=2e-5, msg=lambda m, n=name: n + m)
        assert len(kept(torch, module, x)) <= len(kept(torch, original, x)), name
        assert (
            module(x.bfloat16() if name != "prelu" else x).dtype
            == original(x.bfloat16() if name != "prelu" else x).dtype
        )
        assert type(twins.revert(module)) is type(original)


def test_a_converted_model_compiles_into_one_graph(torch, twins, need, compiled):
    table, x = need("transformers.activations").ACT2FN, torch.linspace(-3, 3, 9)
    modules = twins.convert(torch.nn.ModuleList(table[name].float() for name in table))

    def every(x):
        return [module(x) for module in modules]

    found = compiled(every, fullgraph=True, dynamic=True)(x)
    torch.testing.assert_close(found, every(x), rtol=0, atol=0)


def test_transformers_is_not_imported_and_only_modules_are_taken(torch, twins):
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, got dict"):
        twins.convert({})
    python("""
        import sys, torch, cudnn_act.torch as cat
        cat.convert(torch.nn.ReLU())
        assert "transformers" not in sys.modules
    """)
