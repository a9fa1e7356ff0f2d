"""ONNX's own node cases: every one with only elementwise ops and float or bool tensors."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from cudnn_act.onnx import Backend
from testkit.onnx_models import op_types

#: Written out, so that an op which the backend loses does not take its cases with it.
OPS = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BatchNormalization Cast CastLike Ceil Celu Clip
    Constant Cos Cosh Div Elu Equal Erf Exp Expm1 Floor GeGLU Gelu Greater GreaterOrEqual
    HardSigmoid HardSwish Identity If IsInf IsNaN LeakyRelu Less LessOrEqual Log Log1p Max Mean Min
    Mish Mul Neg Not Or PRelu Pow Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus
    Softsign Sqrt Sub Sum SwiGLU Swish Tan Tanh ThresholdedRelu Where Xor
"""
TYPES = ("FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE", "BOOL")


def is_elementwise(model):
    graph = model.graph
    types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    inputs = {value.name for value in graph.input}
    return (
        set(op_types(model)) <= set(OPS.split())
        and types <= set(map(onnx.TensorProto.DataType.Value, TYPES))
        # Training computes statistics, and a branch on an input is control flow.
        and not any(a.name == "training_mode" and a.i for n in graph.node for a in n.attribute)
        and not any(node.op_type == "If" and node.input[0] in inputs for node in graph.node)
    )


@pytest.fixture(scope="module")
def cases():
    """Generating them takes seconds, which is why they are not parameters of the tests."""
    with warnings.catch_warnings(action="ignore"):
        return [c for c in load_model_tests(kind="node") if c.model and is_elementwise(c.model)]


def arrays(values):
    return [numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values]


def check(case, device):
    prepared = Backend.prepare(case.model, device)
    for inputs, outputs in case.data_sets:
        for got, want in zip(prepared.run(arrays(inputs)), arrays(outputs), strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            # These are the tolerances of ONNX's own runner.
            rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(got.astype(float), want.astype(float), rtol, case.atol)


def failures(cases, device):
    found = {}
    for case in cases:
        try:
            check(case, device)
        except Exception as error:
            found[case.name] = error
    return found


def test_the_selection_is_complete(cases):
    if not onnx.__version__.startswith("1.24."):
        pytest.skip("each version of onnx has its own cases, and the count is 1.24's")
    # 228 compute floats from floats; the other 71 cast, compare, select or give a constant.
    assert len(cases) == 299


def test_every_case_passes_on_the_cpu(cases):
    assert cases
    assert failures(cases, "CPU") == {}


def test_every_case_passes_on_cuda(cases, cuda):
    assert cases
    assert failures(cases, "CUDA") == {}
