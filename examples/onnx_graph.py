"""Recover a CELU from the nodes that an exporter wrote, and run the graph as one kernel."""

import numpy as np
import onnx.parser

from cudnn_act.onnx import Backend, fuse

exported = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["": 17]>
    block (float[N] x, float[N] skip) => (float[N] y) <float alpha = {2}> {
        scaled = Div(x, alpha)
        bent = Elu(scaled)
        activated = Mul(alpha, bent)
        y = Add(activated, skip)
    }
""")
fused = fuse(exported)

device = "CUDA" if Backend.supports_device("CUDA") else "CPU"
inputs = {"x": np.linspace(-4, 4, 5, dtype=np.float32), "skip": np.ones(5, np.float32)}
for model in (exported, fused):
    outputs = Backend.prepare(model, device).run(inputs)
    nodes = ", ".join(node.op_type for node in model.graph.node)
    print(f"{nodes:<18} on {device}: {outputs['y']}")
