"""Graphs that real exporters wrote."""

import collections
import io

import numpy as np
import onnx
import pytest

from cudnn_act.cli import main
from cudnn_act.onnx import fuse
from testkit.onnx_models import X, op_types


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dynamo", "opset"), [(False, 11), (False, 17), (True, 18)])
def test_what_torch_exports_is_recovered(need, judge, dynamo, opset):
    torch = need("torch")
    functional = torch.nn.functional

    class Activations(torch.nn.Module):
        def forward(self, x):
            x = functional.gelu(x) + 1
            x = functional.gelu(x, approximate="tanh") - 2
            x = 0.5 * x * (1 + torch.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) * 9
            x = functional.silu(x) + 1
            x = x * torch.sigmoid(1.702 * x) - 2
            x = functional.mish(x) * 7
            x = functional.hardswish(x) - 1
            x = x * functional.relu6(x + 3) / 6 - 1
            x = 2 * functional.elu(x / 2)
            return functional.softsign(x)

    file = io.BytesIO()
    options = {"input_names": ["x"], "opset_version": opset, "dynamo": dynamo, "verbose": False}
    target = None if dynamo else file
    program = torch.onnx.export(Activations().eval(), (torch.from_numpy(X),), target, **options)
    before = program.model_proto if dynamo else onnx.load_from_string(file.getvalue())
    after = fuse(before, opset=24)
    found = collections.Counter(op_types(after))
    expected = {"Gelu": 3, "Swish": 2, "Mish": 1, "HardSwish": 2, "Celu": 1, "Softsign": 1}
    assert {op_type: found[op_type] for op_type in expected} == expected
    onnx.checker.check_model(after, full_check=True)
    np.testing.assert_allclose(judge(after, x=X), judge(before, x=X), atol=1e-5)


def test_the_six_gelus_of_minilm_are_found_and_its_outputs_stay(download, judge, tmp_path, capsys):
    source = download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx") / "onnx/model.onnx"
    output = tmp_path / "fused.onnx"
    assert main(["fuse", str(source), "-o", str(output), "--opset", "20"]) == 0
    assert "Fused 6 Gelu\n" in capsys.readouterr().out
    after = onnx.load(output)
    assert "Erf" not in op_types(after)
    assert after.graph.initializer == onnx.load(source).graph.initializer
    tokens = np.random.default_rng(0).integers(1000, 20000, (2, 16))
    inputs = {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}
    np.testing.assert_allclose(judge(output, **inputs), judge(source, **inputs), atol=1e-5)
    output.unlink()  # 90 MB, and pytest keeps the folders of its last runs
