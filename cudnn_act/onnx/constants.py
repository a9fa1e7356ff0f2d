"""The single-valued constants of a graph, however an exporter spelled them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from cudnn_act.decompositions import INEXACT_NUMBERS
from cudnn_act.onnx.protos import STANDARD

_KEY = "cudnn_act.constant"
_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)
_NUMBERS = (*_FLOATS, ir.DataType.INT32, ir.DataType.INT64)


def of(value: ir.Value | None) -> NDArray[Any] | None:
    """The one-element array that ``value`` always holds, once it has been noted."""
    return None if value is None else value.meta.get(_KEY)


def meant(value: ir.Value | None) -> float | None:
    """The number that ``value`` always holds, or the number of a formula that it stands for.

    A float16 1.414 means √2. Comparing each constant in its own type is stricter than a tolerance
    for their products could be.
    """
    constant = of(value)
    return None if constant is None else _unrounded(constant.flat[0])


@functools.lru_cache(maxsize=256, typed=True)
def _unrounded(number: Any) -> float:
    return next((ideal for ideal in INEXACT_NUMBERS if stands_for(number, ideal)), float(number))


def stands_for(number: Any, ideal: float) -> bool:
    """Whether a NumPy scalar is ``ideal``, rounded up or down if its type cannot hold that."""
    if number.dtype.kind == "i":
        return bool(number == ideal)
    with np.errstate(all="ignore"):
        below, above = np.nextafter(number, np.array([-np.inf, np.inf], number.dtype))
    return float(below) < ideal < float(above)


def note_initializers(graph: ir.Graph) -> None:
    for value in graph.initializers.values():
        if not value.is_graph_input():  # otherwise it is a default that a caller may replace
            _note_stored(value)


def note_output(node: ir.Node) -> None:
    """Evaluate the node if it yields a constant. Its inputs must have been noted before."""
    if node.domain not in STANDARD or len(node.outputs) != 1:
        return
    (output,) = node.outputs
    if node.op_type == "Constant":
        if "sparse_value" not in node.attributes:
            _note_stored(output)
    elif node.inputs and (source := of(node.inputs[0])) is not None:
        with np.errstate(all="ignore"):
            if node.op_type == "Identity":
                output.meta[_KEY] = source
            elif node.op_type == "Sqrt":  # as in ONNX's own definition of Gelu
                output.meta[_KEY] = np.asarray(np.sqrt(source))
            elif node.op_type == "Cast" and (to := node.attributes.get("to")) is not None:
                if to.value in _FLOATS:
                    _note(output, source, ir.DataType(to.value))
            elif node.op_type == "CastLike" and (like := node.inputs[-1]) is not None:
                if like.dtype is None:
                    output.meta[_KEY] = source.astype(np.result_type(source, np.float32))
                elif like.dtype in _FLOATS:
                    _note(output, source, like.dtype)


def _note_stored(value: ir.Value) -> None:
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None or isinstance(tensor, ir.ExternalTensor):
        return
    if tensor.size == 1 and tensor.dtype in _NUMBERS:
        _note(value, tensor.numpy(), tensor.dtype)


def _note(value: ir.Value, constant: NDArray[Any], dtype: ir.DataType) -> None:
    value.meta[_KEY] = constant.astype(dtype.numpy())
    value.dtype = dtype
