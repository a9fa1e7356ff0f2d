"""Small questions to ask of ONNX's protobuf messages."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import onnx

#: Whatever holds a list of nodes.
GraphOrFunction: TypeAlias = onnx.GraphProto | onnx.FunctionProto

#: The two spellings of the standard operators' domain.
STANDARD = ("", "ai.onnx")

#: Shape inference reads tensors that hold shapes, axes and pads. None is this large.
_LARGEST_READ = 1024


def check(model: object) -> None:
    """Protobuf parses an empty file, and many a truncated one, without complaint."""
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(
            f"model must be an onnx.ModelProto, got {type(model).__name__}; "
            "read a file with onnx.load"
        )
    for field in ("graph", "opset_import"):
        if not any(present.name == field for present, _ in model.ListFields()):
            raise ValueError(
                f"the model has no {field}, so it is empty, truncated or not ONNX; export it again"
            )
    if (opset := opset_of(model) or 0) > (latest := onnx.defs.onnx_opset_version()):
        raise ValueError(
            f"the model has opset {opset}, and onnx {onnx.__version__} knows only up to {latest}; "
            "upgrade onnx"
        )


def opset_of(owner: onnx.ModelProto | onnx.FunctionProto) -> int | None:
    """The version of the standard operators, if it imports them."""
    return next((entry.version for entry in owner.opset_import if entry.domain in STANDARD), None)


def describe(node: onnx.NodeProto) -> str:
    kind = node.op_type if node.domain in STANDARD else f"{node.domain}.{node.op_type}"
    if node.name or not node.output:
        return f"node {node.name!r} ({kind})"
    return f"the unnamed node that computes {node.output[0]!r} ({kind})"


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def bodies(*roots: GraphOrFunction) -> Iterator[GraphOrFunction]:
    """``roots`` and every graph nested in them, each before the ones that it holds."""
    for root in roots:
        yield root
        for node in root.node:
            yield from bodies(*subgraphs(node))


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every tensor that is stored anywhere in the model."""
    for body in bodies(model.graph, *model.functions):
        attributes = [attribute for node in body.node for attribute in node.attribute]
        sparse = []
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer
            sparse += body.sparse_initializer
        else:
            attributes += body.attribute_proto
        for attribute in attributes:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors
            if attribute.HasField("sparse_tensor"):
                sparse.append(attribute.sparse_tensor)
            sparse += attribute.sparse_tensors
        for tensor in sparse:
            yield from (tensor.values, tensor.indices)


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def copy(model: onnx.ModelProto) -> onnx.ModelProto:
    duplicate = onnx.ModelProto()
    duplicate.CopyFrom(model)
    return duplicate


def without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy for ONNX's C++ tools, which serialise what they get and stop at 2 GB."""
    light = copy(model)
    for tensor in tensors(light):
        if math.prod(tensor.dims) > _LARGEST_READ:
            outline = onnx.TensorProto(
                name=tensor.name,
                dims=tensor.dims,
                data_type=tensor.data_type,
                data_location=onnx.TensorProto.EXTERNAL,
            )
            tensor.CopyFrom(outline)
    return light


def delete(field: Any, unwanted: Callable[[Any], bool]) -> None:
    """Remove the items of a repeated field that satisfy ``unwanted``, without copying the rest."""
    if count := sum(map(unwanted, field)):
        field.sort(key=unwanted)  # stable, where one `del` after another would be quadratic
        del field[-count:]
