"""Small models, from ONNX's text format."""

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

from cudnn_act.onnx import protos

X = np.linspace(-5, 5, 24, dtype=np.float32).reshape(2, 3, 4)

GELU = """
    scaled = Div(x, root2)  erf = Erf(scaled)  gate = Add(erf, one)
    twice = Mul(x, gate)  y = Mul(twice, half)
"""
GELU_CONSTANTS = {"root2": 2**0.5, "one": 1, "half": 0.5}


def model(
    nodes,
    opset=24,
    *,
    inputs="float[2,3,4] x",
    outputs="float[2,3,4] y",
    functions="",
    **initializers,
):
    """An initializer that is not a NumPy array or scalar becomes float32."""
    local = ', "local": 1' if functions else ""
    made = parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}{local}]>'
        f"main ({inputs}) => ({outputs}) {{ {nodes} }} {functions}"
    )
    for name, value in initializers.items():
        array = np.asarray(value, getattr(value, "dtype", np.float32))
        made.graph.initializer.append(numpy_helper.from_array(array, name))
    return made


def op_types(made):
    """Of every node, in subgraphs and functions too."""
    return [n.op_type for body in protos.bodies(made.graph, *made.functions) for n in body.node]


def chain_of_gelus(count, opset=20):
    """Five nodes for each."""
    made = model("", opset, outputs=f"float[2,3,4] y{count}", **GELU_CONSTANTS)
    x = "x"
    for n in range(1, count + 1):
        made.graph.node.extend(
            [
                helper.make_node("Div", [x, "root2"], [f"a{n}"]),
                helper.make_node("Erf", [f"a{n}"], [f"b{n}"]),
                helper.make_node("Add", [f"b{n}", "one"], [f"c{n}"]),
                helper.make_node("Mul", [x, f"c{n}"], [f"d{n}"]),
                helper.make_node("Mul", [f"d{n}", "half"], [x := f"y{n}"]),
            ]
        )
    return made


def save_with_external_data(made, path):
    onnx.save(
        protos.copy(made), path, save_as_external_data=True, location="weights", size_threshold=0
    )
