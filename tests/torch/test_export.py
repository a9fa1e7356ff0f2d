"""Exported and traced programs hold torch's own ops, and compute what the kernels do."""

import numpy as np
import pytest

import cudnn_act as ca
from cudnn_act import ops
from testkit.helpers import python
from tests.torch.test_autograd import arguments
from tests.torch.test_compile import many_ops
from tests.torch.test_modules import TWINS

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)


@pytest.fixture
def module(torch):
    class Function(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def forward(self, *args):
            return self.function(*args)

    return Function


def exported(torch, model, args, **options):
    program = torch.export.export(model, args, **options)
    assert "cudnn_act" not in program.graph_module.code
    return program.module()


@pytest.mark.parametrize("name", [name for name in ops.__all__ if "quantize" not in name])
def test_every_op_has_its_values_and_gradients_in_torchs_ops(torch, module, name):
    op, given = getattr(ca, name), arguments(torch, "cpu", name)
    tensors = tuple(filter(torch.is_tensor, given))
    model = module(lambda *tensors: op(*tensors, *given[len(tensors) :]))
    floats = [tensor for tensor in tensors if tensor.requires_grad]
    if hasattr(torch.jit, "trace"):  # which is the quicker of the two
        traced = torch.jit.trace(model, tensors)
        assert "cudnn_act::" not in str(traced.graph) and "PythonOp" not in str(traced.graph)  # noqa: PT018
    else:
        traced = exported(torch, model, tensors)
    found, want = (
        (y := f(*tensors), torch.autograd.grad((y + 0 * sum(map(torch.sum, floats))).sum(), floats))
        for f in (traced, model)
    )
    torch.testing.assert_close(found, want, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("strict", [False, True])
def test_fused_functions_export_with_a_dynamic_batch(torch, module, strict):
    def function(x, w):
        y = ca.snake(x, w) + ca.gelu.derivative()(x) + ca.silu_and_mul(x).sum(-1, keepdim=True)
        return ca.dequantize(ca.quantize(y, 0.25, 3, "uint8"), 0.25, 3), ca.cast(y, "float16")

    shapes = (({0: torch.export.Dim("batch")}, None),)
    w, x = torch.linspace(1, 2, 4), torch.linspace(-3, 3, 28).view(7, 4)
    program = exported(torch, module(function), (x[:3], w), dynamic_shapes=shapes, strict=strict)
    torch.testing.assert_close(program(x, w), function(x, w))


def test_tuples_variants_and_stated_derivatives_export_their_values(torch, module):
    x, w = torch.linspace(-3, 3, 12).view(3, 4), torch.linspace(1, 2, 4)
    torch.testing.assert_close(exported(torch, module(many_ops), (x, w))(-x, w), many_ops(-x, w))


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_an_exported_quantize_saturates_and_a_result_is_never_its_input(torch, module, dtype):
    def function(x, w):
        return ca.quantize(x, 0.5, dtype=dtype), ca.identity(x), ca.fuse(lambda x, w: (w, x))(x, w)

    x, w = torch.tensor([-1e9, 0.25, 0.75, torch.inf]), torch.ones(1)
    q, same, (spread, _) = exported(torch, module(function), (x, w))(x, w)
    assert torch.equal(q.float(), function(x, w)[0].float())
    assert same.data_ptr() != x.data_ptr()
    assert spread.tolist() == [1] * 4


@pytest.fixture
def every_twin(torch, twins):
    others = [twins.ThresholdedReLU(0.1), twins.ScaleShift(4), twins.ELU(0.5, True, saves="output")]
    return torch.nn.Sequential(*others, *(getattr(twins, name)() for name in reversed(TWINS)))


@pytest.mark.parametrize("tracer", ["export", "strict export", "make_fx", "trace", "script", "fx"])
def test_a_model_of_twins_computes_on_new_input(torch, every_twin, tracer, request):
    from torch.fx.experimental.proxy_tensor import make_fx

    model, example = every_twin[:8], torch.zeros(2, 4)
    model = every_twin if tracer in ("script", "fx", "export") else model
    traced = {
        "export": lambda: exported(torch, model, (example,)),
        "strict export": lambda: exported(torch, model, (example,), strict=True),
        "make_fx": lambda: make_fx(model)(example),
        "trace": lambda: request.getfixturevalue("torchscript").trace(model, example),
        "script": lambda: request.getfixturevalue("torchscript").script(model),
        "fx": lambda: torch.fx.symbolic_trace(model),
    }[tracer]()
    x = torch.linspace(-2, 9, 8).view(2, 4)
    torch.testing.assert_close(traced(x), model(x))
    assert all(type(each).__module__ == "cudnn_act.torch.modules" for each in model)


@pytest.mark.parametrize("form", ["export", "TorchScript"])
def test_saved_programs_load_without_this_library(torch, twins, module, tmp_path, form, request):
    model = torch.nn.Sequential(twins.SiLU(), twins.ScaleShift(2), module(ca.gelu))
    x, path = torch.ones(1, 2), str(tmp_path / "model.pt2")
    if form == "export":
        torch.export.save(torch.export.export(model, (x,)), path)
        loaded = f"torch.export.load({path!r}).module()"
    else:
        request.getfixturevalue("torchscript").trace(model, x).save(path)
        loaded = f"torch.jit.load({path!r})"
    python(f"""
        import sys, torch
        sys.modules["cudnn_act"] = None
        torch.testing.assert_close({loaded}(torch.ones(1, 2)), torch.tensor({model(x).tolist()}))
    """)


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_export_gives_standard_ops(torch, twins, module, need, tmp_path, dynamo):
    need("onnxscript")
    fused = ca.fuse(lambda x: ca.where(x > 0, ca.celu(x, 2.0), ca.silu(x)) ** 2)
    model = torch.nn.Sequential(twins.PReLU(4), twins.ScaleShift(4), twins.GELU(), module(fused))
    x, path = torch.linspace(-2, 2, 8).view(2, 4), str(tmp_path / "model.onnx")
    torch.onnx.export(model.eval(), (x,), path, input_names=["x"], dynamo=dynamo, verbose=False)
    (found,) = need("onnxruntime").InferenceSession(path).run(None, {"x": -x.numpy()})
    np.testing.assert_allclose(found, model(-x).detach(), rtol=1e-5, atol=1e-6)
