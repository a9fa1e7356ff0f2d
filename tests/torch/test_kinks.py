"""At each kink and at its neighbours, a twin has the installed torch's value and gradient."""

import copy

import pytest

from tests.torch.test_modules import ran_a_kernel

pytestmark = pytest.mark.usefixtures("converts_to_kernels")

DTYPES = ["float16", "bfloat16", "float32", "float64"]
#: 0.3 rounds up to both 16-bit types, 0.1 down to float16, and 0.7 down to bfloat16.
BOUNDS = [0.1, 0.3, 0.7]
AT_ZERO = ["CELU", "ELU", "LeakyReLU", "LogSigmoid", "PReLU", "ReLU", "SELU", "Softsign"]
CASES = [
    *[(name, (), [0]) for name in AT_ZERO],
    *[(name, (), [3]) for name in ("Hardsigmoid", "Hardswish")],
    *[(name, (0.3,), [0]) for name in ("CELU", "ELU", "LeakyReLU")],
    *[(name, (b,), [b, 1]) for name in ("Hardshrink", "Softshrink") for b in (0, *BOUNDS)],
    *[("Hardtanh", (-b, b), [b]) for b in BOUNDS],
    *[("Softplus", (2, 2 * b), [b]) for b in BOUNDS],
    ("ReLU6", (), [0, 6]),
]


def around(torch, kinks, dtype, device):
    """Each kink and its negative, with the nearest numbers on both sides."""
    x = torch.tensor([*kinks, *(-kink for kink in kinks)], dtype=getattr(torch, dtype))
    x = torch.cat([x, x.nextafter(x + 1), x.nextafter(x - 1)])
    # torch's CPU kernels have one loop for whole vectors and another for the rest.
    return x.repeat(11).to(device)


def value_and_slope(torch, module, x):
    x = x.clone().requires_grad_()
    y = module(x * 1)
    return y, torch.autograd.grad(y.sum(), x)[0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "arguments", "kinks"), CASES, ids=str)
def test_a_twin_agrees_with_eager_torch(torch, twins, device, name, arguments, kinks, dtype):
    x = around(torch, kinks, dtype, device)
    theirs = getattr(torch.nn, name)(*arguments).to(device, x.dtype)
    for inplace in (False, True) if hasattr(theirs, "inplace") else (False,):
        theirs.inplace = inplace
        found = value_and_slope(torch, twins.convert(copy.deepcopy(theirs)), x)
        assert ran_a_kernel(found[0])
        torch.testing.assert_close(found, value_and_slope(torch, theirs, x))


@pytest.mark.parametrize("backend", ["aot_eager", "cudnn_act"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_compiled_twins_agree_with_eager_torch(torch, twins, device, dtype, backend):
    nn = torch.nn
    theirs = [nn.Hardshrink(0.3), nn.Softshrink(0.3), nn.Hardtanh(-0.7, 0.3), nn.Hardsigmoid()]
    ours = twins.convert(nn.ModuleList(copy.deepcopy(theirs)))
    x = around(torch, [0.3, 0.7, 3], dtype, device).repeat(len(ours), 400)

    def rows(modules):
        return lambda x: torch.stack([module(x[n]) * 2 for n, module in enumerate(modules)])

    torch.compiler.reset()
    compiled = torch.compile(rows(ours), backend=backend, dynamic=True, fullgraph=True)
    torch.testing.assert_close(*(value_and_slope(torch, f, x) for f in (compiled, rows(theirs))))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bound", [10, 10.3, 10.7])
def test_a_clipped_gelu_has_the_slope_of_torchs_clamp(torch, twins, need, device, bound, dtype):
    theirs = need("transformers.activations").ClippedGELUActivation(-bound, bound)
    x = around(torch, [bound], dtype, device)  # this far out, a GELU is its input or 0
    found = value_and_slope(torch, twins.convert(copy.deepcopy(theirs)), x)
    assert ran_a_kernel(found[0])
    torch.testing.assert_close(found, value_and_slope(torch, theirs, x))


@pytest.mark.parametrize("saves", ["input", "output"])
@pytest.mark.parametrize("name", ["ReLU", "LeakyReLU", "ReLU6", "Hardtanh", "Hardsigmoid"])
def test_a_twins_gradient_at_nan_is_torchs(torch, twins, name, saves):
    x = torch.full((256,), torch.nan)
    found = value_and_slope(torch, getattr(twins, name)(saves=saves), x)
    want = value_and_slope(torch, getattr(torch.nn, name)(), x)
    assert want[1].isfinite().all()
    torch.testing.assert_close(found, want, equal_nan=True)
