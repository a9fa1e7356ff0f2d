"""Replacing decomposed activations by standard ops.

Matches are found in a scratch copy and then spliced into the protobuf itself. A round trip through
onnx-ir would also rename values and add value_info and metadata.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import onnx
import onnx_ir as ir

from cudnn_act.onnx import constants, matching, protos
from cudnn_act.onnx.matching import Match
from cudnn_act.onnx.protos import GraphOrFunction
from cudnn_act.onnx.upgrade import upgrade


class Report(NamedTuple):
    """Counts by op type. ``waiting`` has those that need a later opset, with that opset."""

    fused: collections.Counter[str]
    waiting: collections.Counter[tuple[int, str]]


def fuse(model: onnx.ModelProto, *, opset: int | None = None) -> onnx.ModelProto:
    """A copy of ``model`` with its decomposed activations replaced by standard ops.

    It recovers Celu, Gelu, HardSwish, Mish, Softsign and Swish, wherever the model's opset has
    them and the meaning stays the same. ``opset`` upgrades the copy first.
    """
    protos.check(model)
    result = protos.copy(model)
    rewrite(result, opset)
    return result


def rewrite(
    model: onnx.ModelProto,
    opset: int | None,
    load: Callable[[onnx.TensorProto], None] | None = None,
) -> Report:
    """``fuse`` in place. ``load`` fills in an external tensor, which a pattern may read."""
    if model.training_info:
        raise ValueError("the model has training graphs, which may read any value; remove them")
    if opset is not None:
        upgrade(model, opset)
    light = protos.without_weights(model)
    for tensor in protos.tensors(light):
        if load and protos.is_external(tensor) and math.prod(tensor.dims) == 1:
            load(tensor)
    scratch = matching.analyse(light)
    report = Report(collections.Counter(), collections.Counter())
    version = protos.opset_of(model)
    _rewrite_body(model.graph, scratch.graph, version, report)
    for function in model.functions:
        twin = scratch.functions[function.domain, function.name, function.overload]
        _rewrite_body(function, twin.graph, protos.opset_of(function), report)
    return report


def _rewrite_body(root: GraphOrFunction, twin: ir.Graph, opset: int | None, report: Report) -> None:
    if opset is None:
        return
    pairs = list(_pair(root, twin))
    annotated = {name for body, _ in pairs for name in _annotated(body)}
    chosen = []
    for _, graph in pairs:
        for match in matching.matches(graph, opset, annotated):
            if match.opset == opset:
                report.fused[match.op_type] += 1
                chosen.append(match)
            else:
                report.waiting[match.opset, match.op_type] += 1
    gone = collections.defaultdict(set)
    for value in _unread(chosen, annotated):
        gone[value.graph].add(value.name)
    by_root = {match.nodes[0]: match for match in chosen}
    for body, graph in reversed(pairs):
        for node, original in zip(graph, body.node, strict=True):
            if node in by_root:
                _replace(original, by_root[node])
        _remove(body, gone[graph])


def _pair(body: GraphOrFunction, graph: ir.Graph) -> Iterator[tuple[GraphOrFunction, ir.Graph]]:
    """Each graph of the protobuf with its twin in the scratch copy."""
    yield body, graph
    for original, node in zip(body.node, graph, strict=True):
        for pair in zip(protos.subgraphs(original), matching.subgraphs(node), strict=True):
            yield from _pair(*pair)


def _annotated(body: GraphOrFunction) -> Iterator[str]:
    """The values that quantisation parameters refer to."""
    for note in body.quantization_annotation if isinstance(body, onnx.GraphProto) else ():
        yield note.tensor_name
        yield from (entry.value for entry in note.quant_parameter_tensor_names)


def _unread(chosen: list[Match], keep: set[str]) -> Iterator[ir.Value]:
    """The values that go: intermediates, and the constants that only the matches read."""
    # Counted once, since `uses` copies them all and one constant may serve every match.
    readers = functools.cache(lambda value: len(value.uses()))
    lost = collections.Counter[ir.Value]()
    released: list[ir.Value | None] = []
    for match in chosen:
        lost[match.x] -= 1  # the new node reads it
        for node in match.nodes:
            released += node.inputs
        yield from (node.outputs[0] for node in match.nodes[1:])
    while released:
        value = released.pop()
        if value is None or constants.of(value) is None:
            continue
        lost[value] += 1
        if lost[value] == readers(value) and not (value.is_graph_output() or value.name in keep):
            yield value
            if producer := value.producer():
                released += producer.inputs


def _replace(node: onnx.NodeProto, match: Match) -> None:
    """The pattern's last node becomes the activation, so its name and metadata stay."""
    node.op_type = match.op_type
    node.input[:] = [match.x.name or ""]
    del node.attribute[:]
    node.attribute.extend(onnx.helper.make_attribute(*item) for item in match.attributes.items())


def _remove(body: GraphOrFunction, names: set[str | None]) -> None:
    protos.delete(body.node, lambda node: not names.isdisjoint(node.output))
    protos.delete(body.value_info, lambda value: value.name in names)
    if isinstance(body, onnx.GraphProto):
        protos.delete(body.initializer, lambda tensor: tensor.name in names)
