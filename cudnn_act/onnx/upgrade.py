"""Raising a model's opset.

ONNX's converter drops functions and the metadata of values, and rewrites declared shapes. So it
works on a scratch copy, and only the nodes that it has changed are taken over.
"""

from __future__ import annotations

import itertools
import operator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter

from cudnn_act.errors import shown
from cudnn_act.onnx import protos
from cudnn_act.onnx.protos import GraphOrFunction

#: A domain that the converter knows nothing of, and so leaves alone.
_HIDDEN = "cudnn_act.hidden"

#: The first opset that has CastLike.
_CAST_LIKE = 15

#: Clip's default bound before opset 11.
_LARGEST = float(np.finfo(np.float32).max)

_FAILURES = (
    *(RuntimeError, ValueError, IndexError, version_converter.ConvertError),
    *(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError),
)


def upgrade(model: onnx.ModelProto, opset: int) -> None:
    """Convert in place. After an error, the model is of no use."""
    if isinstance(opset, bool) or not hasattr(opset, "__index__"):
        raise TypeError(f"opset must be an integer or None, got {shown(opset)}")
    opset = operator.index(opset)
    current, latest = protos.opset_of(model) or 1, onnx.defs.onnx_opset_version()
    if opset == current:
        return
    if not current <= opset <= latest:
        raise ValueError(
            f"opset must be from {current}, the model's own, to {latest}, the latest that "
            f"onnx {onnx.__version__} knows; got {opset}"
        )
    light = protos.without_weights(model)
    try:
        _convert(model, model.graph, light, opset)
        for function, twin in zip(model.functions, light.functions, strict=True):
            _convert(function, function, _as_model(twin, light), opset)
    except _FAILURES as error:
        # The converter's assertions begin with their place in its C++ source.
        cause = protos.one_line(error).rpartition("` failed: ")[2]
        raise ValueError(
            f"cannot upgrade the model from opset {current} to {opset}: {cause.rstrip('.')}; "
            f"keep its opset, or export it again at opset {opset}"
        ) from error
    required = helper.find_min_ir_version_for([helper.make_opsetid("", opset)], True)
    model.ir_version = max(model.ir_version, required)


def _as_model(function: onnx.FunctionProto, within: onnx.ModelProto) -> onnx.ModelProto:
    inputs = [onnx.ValueInfoProto(name=name) for name in function.input]
    outputs = [onnx.ValueInfoProto(name=name) for name in function.output]
    graph = helper.make_graph(function.node, function.name, inputs, outputs)
    return helper.make_model(
        graph, opset_imports=function.opset_import, ir_version=within.ir_version
    )


def _convert(
    owner: onnx.ModelProto | onnx.FunctionProto,
    body: GraphOrFunction,
    light: onnx.ModelProto,
    opset: int,
) -> None:
    current = protos.opset_of(owner)
    if current is None:
        return
    light.opset_import.add(domain=_HIDDEN, version=1)
    stored, inputs = _stored(light.graph), {value.name for value in light.graph.input}
    for graph in protos.bodies(light.graph):
        for node in graph.node:
            since, change = _unconverted_change(node, stored, inputs)
            if current < since <= opset:
                raise ValueError(
                    f"{protos.describe(node)} {change} in opset {since}, "
                    "which ONNX's converter does not allow for"
                )
            if _has_references(node):
                _hide(node, current, opset)
    types: dict[str, int] = {}
    if 6 <= current < 11 <= opset:
        light = onnx.shape_inference.infer_shapes(light)
        types = _hide_clips_and_pads(light.graph, opset)
    converted = version_converter.convert_version(light, opset).graph
    if types:
        _convert_clips_and_pads(converted, types)
    _take_changes(body, converted)
    for entry in owner.opset_import:
        if entry.domain in protos.STANDARD:
            entry.version = opset


def _stored(root: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """The initializers and the tensors of Constant nodes, by the name of their value."""
    stored: dict[str, onnx.TensorProto] = {}
    for graph in protos.bodies(root):
        if isinstance(graph, onnx.GraphProto):
            stored.update((tensor.name, tensor) for tensor in graph.initializer)
        for node in graph.node:
            if node.op_type == "Constant":
                stored.update((node.output[0], a.t) for a in node.attribute if a.HasField("t"))
    return stored


def _unconverted_change(
    node: onnx.NodeProto, stored: dict[str, onnx.TensorProto], inputs: set[str]
) -> tuple[int, str]:
    """The opset from which the converted node would mean something else, and how. 0 if none."""
    op_type = node.op_type if node.domain in protos.STANDARD else None
    operand = stored.get(node.input[1]) if len(node.input) > 1 else None
    if op_type == "Scan":
        return 9, "loses its batch axis"
    if op_type == "GroupNormalization":
        return 21, "takes a scale and bias per channel instead of per group"
    if op_type == "PRelu" and (not operand or (len(operand.dims) == 1 and operand.dims[0] > 1)):
        return 7, "lays its slope along the last axis instead of axis 1"
    if op_type == "Resize" and all(a.s == b"nearest" for a in node.attribute if a.name == "mode"):
        if not operand or protos.is_external(operand) or node.input[1] in inputs:
            return 11, "has scales that may shrink an axis, and would then pick other elements"
        if (numpy_helper.to_array(operand) < 1).any():
            return 11, "picks other elements when it shrinks an axis"
    return 0, ""


def _hide_clips_and_pads(root: onnx.GraphProto, opset: int) -> dict[str, int]:
    """The converter gives them float32 operands, whatever the type of their data.

    Each that may have another type gets a unique op type. The result maps that to the element
    type, or to 0 if it is unknown.
    """
    hidden: dict[str, int] = {}
    for graph in protos.bodies(root):
        outputs = graph.output if isinstance(graph, onnx.GraphProto) else ()
        types = {v.name: v.type.tensor_type.elem_type for v in (*graph.value_info, *outputs)}
        for node in graph.node:
            if node.domain in protos.STANDARD and node.op_type in ("Clip", "Pad"):
                dtype = types.get(node.output[0], 0)
                if dtype != onnx.TensorProto.FLOAT and (dtype or opset >= _CAST_LIKE):
                    node.domain, node.op_type = _HIDDEN, f"{node.op_type}_{len(hidden)}"
                    hidden[node.op_type] = dtype
    return hidden


def _convert_clips_and_pads(root: onnx.GraphProto, types: dict[str, int]) -> None:
    """Turn the attributes of the hidden nodes into inputs, as opset 11 has them."""
    graphs = list(protos.bodies(root))
    taken = {name for g in graphs for node in g.node for name in (*node.input, *node.output)}
    taken.update(v.name for v in (*root.input, *root.initializer))

    def emit(op_type: str, *inputs: str, **attributes: Any) -> str:
        name = next(n for k in itertools.count(len(taken)) if (n := f"_operand_{k}") not in taken)
        taken.add(name)
        nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    for graph in reversed(graphs):
        nodes: list[onnx.NodeProto] = []
        for node in graph.node:
            if node.domain == _HIDDEN and node.op_type in types:
                dtype = types[node.op_type]
                node.domain, node.op_type = "", node.op_type.partition("_")[0]
                given = {a.name: helper.get_attribute_value(a) for a in node.attribute}
                protos.delete(node.attribute, lambda attribute: attribute.name != "mode")
                if node.op_type == "Clip":
                    numbers = [given.get("min", -_LARGEST), given.get("max", _LARGEST)]
                else:
                    pads = numpy_helper.from_array(np.array(given.get("pads", []), np.int64))
                    node.input.append(emit("Constant", value=pads))
                    numbers = [given.get("value", 0.0)]
                for number in numbers:
                    raw = emit("Constant", value=numpy_helper.from_array(np.array(number, "f4")))
                    node.input.append(
                        emit("Cast", raw, to=dtype)
                        if dtype
                        else emit("CastLike", raw, node.input[0])
                    )
            nodes.append(node)
        del graph.node[:]
        graph.node.extend(nodes)


def _has_references(node: onnx.NodeProto) -> bool:
    return any(attribute.ref_attr_name for attribute in node.attribute)


def _hide(node: onnx.NodeProto, current: int, opset: int) -> None:
    """The converter cannot see attributes that a function's caller gives, so none may change."""

    def interface(version: int) -> object:
        schema = onnx.defs.get_schema(node.op_type, version)
        defaults = {name: each.default_value for name, each in schema.attributes.items()}
        return len(schema.inputs), defaults

    convertible = node.domain in protos.STANDARD and node.op_type != "Constant"
    if convertible and interface(current) != interface(opset):
        raise ValueError(
            f"{protos.describe(node)} has changed since, and takes an attribute from the "
            "caller of its function (onnx.inliner can inline that)"
        )
    node.domain = _HIDDEN
    protos.delete(node.attribute, lambda attribute: bool(attribute.ref_attr_name))


def _settings(node: onnx.NodeProto) -> object:
    """What an adapter may change. The scratch copy lacks the contents of large tensors."""
    bulky = (onnx.AttributeProto.TENSOR, onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS)
    values = {a.name: a.type in bulky or helper.get_attribute_value(a) for a in node.attribute}
    return node.op_type, list(node.input), values


def _take_changes(body: GraphOrFunction, converted: onnx.GraphProto) -> None:
    originals = {tuple(node.output): node for node in body.node}
    nodes = []
    if isinstance(body, onnx.GraphProto):
        present = {tensor.name for tensor in body.initializer}
        body.initializer.extend(t for t in converted.initializer if t.name not in present)
    else:
        nodes += [
            helper.make_node("Constant", [], [t.name], value=t) for t in converted.initializer
        ]
    for new in converted.node:
        old = originals.get(tuple(new.output))
        if old is not None and (new.domain == _HIDDEN or _settings(old) == _settings(new)):
            graphs = {attribute.name: attribute.g for attribute in new.attribute}
            for attribute in old.attribute:
                if attribute.HasField("g"):
                    _take_changes(attribute.g, graphs[attribute.name])
            nodes.append(old)
        else:
            nodes.append(new)
    del body.node[:]
    body.node.extend(nodes)
