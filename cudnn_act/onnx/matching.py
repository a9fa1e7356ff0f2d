"""Finding activations in a scratch copy of a model, which is annotated freely."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from cudnn_act.decompositions import Activation, Equation, activations
from cudnn_act.onnx import constants
from cudnn_act.onnx.protos import STANDARD, bodies, one_line

#: The ops that activations are spelled with: each one's name in an equation, and its operands.
_SPELLINGS = {
    "Abs": ("abs", 1),
    "Add": ("add", 2),
    "Clip": ("relu6", 1),
    "Div": ("div", 2),
    "Elu": ("elu", 1),
    "Erf": ("erf", 1),
    "HardSigmoid": ("hardsigmoid", 1),
    "Mul": ("mul", 2),
    "Pow": ("pow", 2),
    "Sigmoid": ("sigmoid", 1),
    "Softplus": ("softplus", 1),
    "Sum": ("add", 2),
    "Tanh": ("tanh", 1),
}

#: The standard op for each of this library's that has one.
_OP_TYPES = {
    "celu": "Celu",
    "gelu": "Gelu",
    "hardswish": "HardSwish",
    "mish": "Mish",
    "silu": "Swish",
    "softsign": "Softsign",
    "swish": "Swish",
}

#: ``constants.meant`` undoes the rounding of each constant, so only float64's own errors remain.
_TOLERANCE = 1e-15


class Match(NamedTuple):
    """``nodes``, of which the first gives the result, mean ``op_type(x)`` from ``opset`` on."""

    op_type: str
    attributes: dict[str, float | str]
    x: ir.Value
    nodes: Sequence[ir.Node]
    opset: int


def analyse(light: onnx.ModelProto) -> ir.Model:
    """The model with its types inferred and its constants noted."""
    # Without types, less is fused; that is no reason to refuse the model.
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        light = onnx.shape_inference.infer_shapes(light)
    # onnx-ir skips sparse initializers, and would then complain of unknown values.
    for sparse in light.graph.sparse_initializer:
        if all(value.name != sparse.values.name for value in light.graph.input):
            light.graph.input.add(name=sparse.values.name)
    # It refuses sparse attributes. No pattern reads one, so only its name need stay.
    for body in bodies(light.graph, *light.functions):
        for attribute in (attribute for node in body.node for attribute in node.attribute):
            if attribute.type in (attribute.SPARSE_TENSOR, attribute.SPARSE_TENSORS):
                attribute.type = attribute.INT
    try:
        model = ir.serde.deserialize_model(light)
        graphs = [model.graph, *(function.graph for function in model.functions.values())]
        if model.functions:
            _type_function_inputs(model, graphs)
        for graph in graphs:
            _note_constants(graph)
    except (ir.serde.SerdeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ValueError(f"the model is malformed: {one_line(cause)}") from error
    return model


def _type_function_inputs(model: ir.Model, graphs: list[ir.Graph]) -> None:
    """A function's input has an element type, or a rank, if all calls agree on one."""
    calls = collections.defaultdict(list)
    for graph in graphs:
        for node in graph.all_nodes():
            calls[node.op_identifier()].append(node.inputs)
    progress = True
    while progress:  # one function may call another
        progress = False
        for identifier, function in model.functions.items():
            for formal, *actual in zip(function.inputs, *calls[identifier], strict=False):
                dtypes = {value and value.dtype for value in actual}
                if formal.dtype is None and len(dtypes) == 1 and (dtype := dtypes.pop()):
                    formal.dtype, progress = dtype, True
                ranks = set(map(_rank, actual))
                if formal.shape is None and len(ranks) == 1 and (rank := ranks.pop()):
                    formal.shape, progress = ir.Shape([None] * rank), True


def _rank(value: ir.Value | None) -> int:
    """As far as is known: any value may be a scalar."""
    return 0 if value is None or value.shape is None else value.shape.rank()


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type is ir.AttributeType.GRAPH and not attribute.is_ref():
            yield attribute.as_graph()
        elif attribute.type is ir.AttributeType.GRAPHS and not attribute.is_ref():
            yield from attribute.as_graphs()


def _note_constants(graph: ir.Graph) -> None:
    constants.note_initializers(graph)
    for node in graph:
        constants.note_output(node)
        for subgraph in subgraphs(node):
            _note_constants(subgraph)


def matches(graph: ir.Graph, opset: int, kept: Container[str | None]) -> Iterator[Match]:
    """The activations in one graph whose intermediate values are neither read nor ``kept``.

    No two of them have a node in common.
    """
    taken: set[ir.Node] = set()
    for found in activations(filter(None, map(_equation, graph)), constants.meant, _TOLERANCE):
        op_type, x, nodes = _OP_TYPES.get(found.op.__name__), found.x, _nodes_of(found)
        if op_type is None or not taken.isdisjoint(nodes) or _may_raise_rank(x, nodes):
            continue
        intermediates = (node.outputs[0] for node in nodes[1:])
        if any(value.name in kept or _is_read_outside(value, nodes) for value in intermediates):
            continue
        attributes, dtypes = _attributes(found, nodes), _possible_types(x, nodes, opset)
        needed = _first_opset(op_type, dtypes, opset)
        if attributes is not None and needed and not _onnxruntime_lacks(op_type, dtypes, needed):
            taken.update(nodes)
            yield Match(op_type, attributes, x, nodes, needed)


def _equation(node: ir.Node) -> Equation | None:
    """What the node computes, if it may be part of an activation."""
    if node.op_type not in _SPELLINGS or node.domain not in STANDARD or len(node.outputs) != 1:
        return None
    name, count = _SPELLINGS[node.op_type]
    operands, rest = node.inputs[:count], list(map(constants.meant, node.inputs[count:]))
    if len(operands) < count or None in operands or rest != ([0, 6] if name == "relu6" else []):
        return None
    if name == "elu" and not _attribute_is(node, "alpha", 1, default=1.0):
        return None
    if name == "hardsigmoid" and not (
        _attribute_is(node, "alpha", 1 / 6, default=0.2)
        and _attribute_is(node, "beta", 0.5, default=0.5)
    ):
        return None
    return Equation(node.outputs[0], name, operands)


def _attribute_is(node: ir.Node, name: str, ideal: float, default: float) -> bool:
    value = node.attributes[name].value if name in node.attributes else default
    return isinstance(value, float) and constants.stands_for(np.float32(value), ideal)


def _nodes_of(found: Activation) -> list[ir.Node]:
    """The nodes between the activation's input and its result, the result's own first."""
    nodes = [found.result.producer()]
    for node in nodes:  # the list grows
        for value in node.inputs:
            is_computed = value is not found.x and constants.of(value) is None
            if is_computed and value.producer() not in nodes:
                nodes.append(value.producer())
    return nodes


def _is_read_outside(value: ir.Value, nodes: Sequence[ir.Node]) -> bool:
    return value.is_graph_output() or any(use.node not in nodes for use in value.uses())


def _attributes(found: Activation, nodes: Sequence[ir.Node]) -> dict[str, float | str] | None:
    """The attributes of the standard op, or None if they cannot say exactly what the nodes do."""
    if not found.parameters:
        return {}
    (parameter,) = found.parameters
    if isinstance(parameter, str):
        return {"approximate": parameter}
    # The parameter is Celu's or Swish's alpha. It must be the nodes' one constant, and a float32.
    given = [v for node in nodes for v in node.inputs if v is not found.x]
    stored = {float(c.item()): v for v in given if (c := constants.of(v)) is not None}
    if len(stored) != 1:
        return None
    ((alpha, value),) = stored.items()
    is_float32 = abs(alpha) < 2.0**127 and float(np.float32(alpha)) == alpha
    is_parameter = math.isclose(constants.meant(value) or 0, parameter, rel_tol=_TOLERANCE)
    return {"alpha": alpha} if is_float32 and is_parameter else None


def _onnxruntime_lacks(op_type: str, dtypes: frozenset[str], opset: int) -> bool:
    """Whether it runs the pattern but not the op, so that a fused model would no longer load."""
    if op_type == "Swish":  # which it has only as ONNX's expansion for opset 24
        return opset > 24
    return op_type in ("Softsign", "HardSwish") and dtypes == {"tensor(double)"}


def _may_raise_rank(x: ir.Value, nodes: Sequence[ir.Node]) -> bool:
    operands = (constants.of(value) for node in nodes for value in node.inputs)
    return any(constant is not None and constant.ndim > _rank(x) for constant in operands)


def _possible_types(x: ir.Value, nodes: Sequence[ir.Node], opset: int) -> frozenset[str]:
    """The element type of ``x``, or where nothing tells it, all that these nodes accept."""
    alike: list[Any] = [x, *(v for node in nodes if node.op_type != "Pow" for v in node.inputs)]
    for value in alike:
        if value.dtype is not None:
            return frozenset([f"tensor({value.dtype.name.lower()})"])
    return frozenset.intersection(*(_accepted_types(node.op_type, opset) for node in nodes))


@functools.cache
def _accepted_types(op_type: str, opset: int) -> frozenset[str]:
    if not onnx.defs.has(op_type, opset):
        return frozenset()
    return frozenset(onnx.defs.get_schema(op_type, opset).inputs[0].types)


def _first_opset(op_type: str, dtypes: frozenset[str], start: int) -> int | None:
    later = range(start, onnx.defs.onnx_opset_version() + 1)
    return next((n for n in later if dtypes and dtypes <= _accepted_types(op_type, n)), None)
