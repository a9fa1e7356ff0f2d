"""Raising a model's opset.

ONNX's converter drops functions and the metadata of values, and rewrites declared shapes. So it
works on a scratch copy, and only the nodes that it has changed are taken over.
"""

from __future__ import annotations

import operator

import onnx
from onnx import helper, version_converter

from cudnn_act.onnx import protos
from cudnn_act.onnx.protos import Body

#: A domain that the converter knows nothing of, and so leaves alone.
_HIDDEN = "cudnn_act.hidden"

_FAILURES = (
    *(RuntimeError, ValueError, IndexError, version_converter.ConvertError),
    *(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError),
)


def upgrade(model: onnx.ModelProto, opset: int) -> None:
    """Convert in place. After an error, the model is of no use."""
    if isinstance(opset, bool) or not hasattr(opset, "__index__"):
        raise TypeError(f"opset must be an integer or None, got {opset!r}")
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
    owner: onnx.ModelProto | onnx.FunctionProto, body: Body, light: onnx.ModelProto, opset: int
) -> None:
    current = protos.opset_of(owner)
    if current is None:
        return
    light.opset_import.add(domain=_HIDDEN, version=1)
    for graph in protos.bodies(light.graph):
        for node in graph.node:
            if _has_references(node):
                _hide(node, current, opset)
    _take_changes(body, version_converter.convert_version(light, opset).graph)
    for entry in owner.opset_import:
        if entry.domain in protos.STANDARD:
            entry.version = opset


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


def _take_changes(body: Body, converted: onnx.GraphProto) -> None:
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
