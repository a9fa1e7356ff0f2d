"""Without ONNX's packages these tests are left out, except in CI, where that is an error."""

import importlib.util
import os

import pytest

if not (os.environ.get("CI") or importlib.util.find_spec("onnxscript")):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def judge(need):
    """Runs a model or a file in onnxruntime, node by node as it is written."""
    runtime = need("onnxruntime")

    def run(model, **inputs):
        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        source = model if isinstance(model, os.PathLike) else model.SerializeToString()
        return runtime.InferenceSession(source, options).run(None, inputs)

    return run
