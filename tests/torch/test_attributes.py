"""A twin reads its parent's attributes at each call, and does as torch does with any of them."""

import copy
import functools
import math

import pytest

from tests.torch.test_modules import outcome, ran_a_kernel

pytestmark = pytest.mark.usefixtures("converts_to_kernels")

INF, NAN = math.inf, math.nan
NUMBERS = {
    "CELU": ["alpha"],
    "ELU": ["alpha"],
    "Hardshrink": ["lambd"],
    "Hardtanh": ["min_val", "max_val"],
    "LeakyReLU": ["negative_slope"],
    "ReLU6": ["min_val", "max_val"],
    "Softplus": ["beta", "threshold"],
    "Softshrink": ["lambd"],
}
ATTRIBUTES = [(name, attribute) for name, own in NUMBERS.items() for attribute in own]
UNUSUAL = [INF, -INF, NAN, 0.0, -0.5, 2, True, 1e-42, 1e-60, 1e38, 1e300]


def attempt(module, x):
    """`outcome`, or None if that is refused."""
    try:
        return outcome(module, x)
    except (RuntimeError, TypeError, ValueError):
        return None


def assert_same(torch, found, want, note):
    assert (found is None) == (want is None), note
    torch.testing.assert_close(found, want, equal_nan=True, msg=lambda text: f"{note}: {text}")


@pytest.fixture
def pair(torch, twins):
    """A converted copy of a module, and the module itself."""
    return lambda module: (twins.convert(copy.deepcopy(module)), module)


@pytest.fixture
def x(torch, device):
    return torch.tensor([-4.0, -1.5, -0.25, 0.0, 0.25, 1.5, 4.0, 7.0], device=device).repeat(3, 1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("name", "attribute"), ATTRIBUTES)
def test_any_number_gives_torchs_result_or_is_refused_by_both(
    torch, pair, x, name, attribute, dtype
):
    modules, x = pair(getattr(torch.nn, name)()), x.to(getattr(torch, dtype))
    for value in [*UNUSUAL, x.new_tensor(0.75), None]:
        for module in modules:
            setattr(module, attribute, value)
        assert_same(torch, *(attempt(module, x) for module in modules), value)


@pytest.mark.parametrize("backend", ["aot_eager", "cudnn_act"])
@pytest.mark.parametrize(
    ("name", "attribute", "values"),
    [
        ("CELU", "alpha", [2.0, INF, 1e-35, 0.5]),
        ("ELU", "alpha", [INF, 0.5, NAN]),
        ("Hardshrink", "lambd", [0.3, INF]),
        ("Hardtanh", "max_val", [2.0, INF, 0.5]),
        ("LeakyReLU", "negative_slope", [0.2, INF, -0.5]),
        ("Softplus", "beta", [2.0, 0.0, INF, 0]),
        ("Softshrink", "lambd", [0.3, 2.0]),
    ],
)
def test_a_compiled_twin_follows_its_numbers(torch, pair, x, name, attribute, values, backend):
    torch.compiler.reset()
    ours, theirs = pair(getattr(torch.nn, name)())
    compiled = torch.compile(lambda x: ours(x), backend=backend, dynamic=True, fullgraph=True)
    compiled.parameters = ours.parameters
    for value in values:
        for module in ours, theirs:
            setattr(module, attribute, value)
        assert_same(torch, outcome(compiled, x), outcome(theirs, x), value)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    ("name", "attribute", "value"),
    [("ELU", "alpha", -0.5), ("LeakyReLU", "negative_slope", -0.5), ("Softplus", "threshold", 1.0)],
)
def test_the_input_is_saved_once_the_result_no_longer_tells_the_slope(
    torch, twins, compiled, x, name, attribute, value, compiles
):
    ours, theirs = getattr(twins, name)(saves="output"), getattr(torch.nn, name)()
    run = compiled(ours, dynamic=True, fullgraph=True) if compiles else ours
    outcome(run, x)
    for module in ours, theirs:
        setattr(module, attribute, value)
    x = x / 2  # a softplus of 0.75 is above the threshold, though 0.75 is below it
    found = outcome(run, x)
    assert compiles or ran_a_kernel(found[0])
    torch.testing.assert_close(found, outcome(theirs, x))


@pytest.mark.parametrize("name", ["CELU", "ELU", "LeakyReLU", "SELU"])
def test_a_result_may_be_overwritten_once_a_converted_module_is_not_in_place(torch, pair, x, name):
    found = []
    for module in pair(getattr(torch.nn, name)(inplace=True)):
        module.inplace = False
        found.append(outcome(torch.nn.Sequential(module, torch.nn.Hardswish(inplace=True)), x))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("shape", [(2,), (1,), ()])
def test_prelu_has_as_many_slopes_as_its_weight(torch, pair, compiled, randn, shape, compiles):
    (ours, theirs), weight, x = pair(torch.nn.PReLU(4)), randn(*shape), randn(3, 2, 5)
    for module in ours, theirs:
        module.weight = torch.nn.Parameter(weight.clone())
    found = outcome(compiled(ours, dynamic=True, fullgraph=True) if compiles else ours, x)
    assert compiles or ran_a_kernel(found[0])
    torch.testing.assert_close(found, outcome(theirs, x))


@pytest.mark.parametrize(
    ("slopes", "shape"), [((6,), (1, 2, 3)), ((2, 3), (1, 2, 3)), ((2,), (2,))]
)
def test_prelu_refuses_the_weights_that_torch_does(torch, pair, slopes, shape):
    for module in pair(torch.nn.PReLU()):
        module.weight = torch.nn.Parameter(torch.ones(slopes))
        with pytest.raises((RuntimeError, ValueError), match=r"slopes|prelu|Mismatch"):
            module(torch.ones(shape))


@pytest.mark.parametrize("converted_first", [False, True])
def test_a_parametrized_module_converts_and_reverts(torch, twins, converted_first):
    from torch.nn.utils import parametrize

    def parametrized(module):
        return parametrize.register_parametrization(module, "weight", torch.nn.Softplus())

    theirs, x = parametrized(torch.nn.PReLU(2)), torch.tensor([[-1.0, -2.0]])
    if converted_first:
        ours = parametrized(twins.convert(torch.nn.PReLU(2)))
    else:
        ours = twins.convert(copy.deepcopy(theirs))
    found, want = outcome(ours, x), outcome(theirs, x)
    assert (ran_a_kernel(found[0]), ran_a_kernel(want[0])) == (True, False)
    torch.testing.assert_close(found, want)
    y = twins.revert(ours)(x)
    assert (ran_a_kernel(y), y.tolist()) == (False, want[0].tolist())
    assert type(parametrize.remove_parametrizations(ours, "weight")) is torch.nn.PReLU


def test_a_pruned_prelu_has_its_mask(torch, pair):
    from torch.nn.utils import prune

    modules, x = pair(torch.nn.PReLU(2)), torch.tensor([[-1.0, -2.0]])
    for module in modules:
        prune.custom_from_mask(module, "weight", torch.tensor([0, 1]))
    torch.testing.assert_close(*(outcome(module, x) for module in modules))


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    ("name", "attribute", "value"),
    [
        ("gelu", "act", "relu"),
        ("gelu", "act", "mish"),
        ("gelu_pytorch_tanh", "act", "exact gelu"),
        ("mish", "act", "relu"),
        ("gelu_accurate", "precomputed_constant", 0.5),
        ("gelu_10", "max", 1.0),
        ("gelu_10", "max", None),
        ("gelu_10", "max", -20.0),
        ("gelu_10", "min", NAN),
    ],
)
def test_transformers_twins_follow_their_attributes(
    torch, pair, need, compiled, x, name, attribute, value, compiles
):
    functional = torch.nn.functional
    acts = {"relu": functional.relu, "mish": functional.mish}
    acts["exact gelu"] = functools.partial(functional.gelu, approximate="none")
    ours, theirs = pair(need("transformers.activations").ACT2FN[name])
    run = compiled(ours, dynamic=True, fullgraph=True) if compiles else ours
    outcome(run, x)
    for module in ours, theirs:
        setattr(module, attribute, acts.get(value, value))
    assert_same(torch, outcome(run, x), outcome(theirs, x), value)
