"""From an ONNX model to assignments. Whatever depends on constants alone is computed here, once."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import cudnn_act as ca
from cudnn_act.onnx import operators, protos
from cudnn_act.onnx.assignments import (
    BOOL,
    DOUBLE,
    SINGLE,
    Assignment,
    BoundFormula,
    FusedGroup,
    Tensor,
)
from cudnn_act.onnx.operators import FORMULAS, PREDICATES, VARIADIC, Formula

_FIRST_OPSET = 6
_TYPES = ("FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE", "BOOL")
_DTYPES = [helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(t)) for t in _TYPES]

#: Up to here, repeated multiplication is about as exact as ``pow``, and far faster.
_LARGEST_MULTIPLIED_POWER = 4

_Scope = MutableMapping[str, Tensor]


class Lowering:
    """``stored`` has the tensors that must reach memory, and so end a kernel."""

    def __init__(self, model: onnx.ModelProto) -> None:
        protos.check(model)
        self._context = onnx.checker.C.CheckerContext()
        self._context.ir_version = model.ir_version
        self._use_opset(protos.opset_of(model) or onnx.defs.onnx_opset_version())
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._active: set[tuple[str, str, str]] = set()
        self.assignments: list[Assignment] = []
        self.stored: set[Tensor] = set()
        try:
            self._lower(model)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise ValueError(f"the model is not valid ONNX: {protos.one_line(error)}") from error

    def _use_opset(self, opset: int) -> None:
        self._opset = opset
        self._context.opset_imports = {"": opset}

    def _lower(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self._refuse_other_ops(graph)
        initializers = _initializers(graph)
        # Before IR version 4, every initializer had to be listed as an input.
        declared = [v for v in graph.input if model.ir_version >= 4 or v.name not in initializers]
        self.inputs = {value.name: Tensor(_declared_dtype(value)) for value in declared}
        self.defaults: dict[str, Any] = {
            name: initializers[name].data for name in self.inputs if name in initializers
        }
        self.outputs: list[Tensor] = []
        for value, result in zip(
            graph.output, self._graph(graph, initializers | self.inputs), strict=True
        ):
            _check_dtype(result.dtype, f"output {value.name!r}")
            output = result
            if not result.computed or result in self.outputs:  # the caller may write to it
                output = Tensor(result.dtype, computed=True)
                self.assignments.append(
                    Assignment(BoundFormula(ca.identity), (result,), output, value.name)
                )
            self.outputs.append(output)
        self.stored.update(self.outputs)
        light = protos.without_weights(model)
        onnx.shape_inference.infer_shapes(light, check_type=True, strict_mode=True)

    def _refuse_other_ops(self, root: protos.GraphOrFunction) -> None:
        for body in protos.bodies(root):
            for node in body.node:
                supported = node.domain in protos.STANDARD and node.op_type in SUPPORTED
                if not supported and _callee(node) not in self._functions:
                    raise NotImplementedError(
                        f"cannot run {protos.describe(node)}: this backend has only elementwise "
                        "ops; cut the part that it can run out with onnx.utils.extract_model"
                    )

    def _graph(self, graph: protos.GraphOrFunction, scope: _Scope) -> list[Tensor]:
        for node in graph.node:
            self._origin = origin = protos.describe(node)
            try:
                inputs = [_look_up(scope, name) if name else None for name in node.input]
                if _callee(node) in self._functions:
                    scope.update(zip(node.output, self._call(node, inputs), strict=False))
                elif node.op_type == "If":
                    scope.update(zip(node.output, self._branch(node, inputs, scope), strict=True))
                else:
                    onnx.checker.check_node(node, self._context)
                    scope[node.output[0]] = self._node(node, inputs)
            except (NotImplementedError, ValueError, TypeError) as error:
                kind = NotImplementedError if isinstance(error, NotImplementedError) else ValueError
                raise kind(f"cannot run {origin}: {error}") from error
        return [_look_up(scope, v if isinstance(v, str) else v.name) for v in graph.output]

    def _call(self, node: onnx.NodeProto, inputs: list[Any]) -> list[Tensor]:
        """onnx.inliner drops a function's default attributes, and skips one of another opset."""
        callee, opset = _callee(node), self._opset
        if callee in self._active:
            raise ValueError("a function must not be recursive")
        function = _with_attributes(self._functions[callee], node)
        if len(inputs) > len(function.input) or len(node.output) > len(function.output):
            raise ValueError(
                f"it has {len(inputs)} inputs and {len(node.output)} outputs, but its function "
                f"has only {len(function.input)} and {len(function.output)}"
            )
        self._refuse_other_ops(function)
        self._active.add(callee)
        self._use_opset(protos.opset_of(function) or opset)
        results = self._graph(function, dict(itertools.zip_longest(function.input, inputs)))
        self._use_opset(opset)
        self._active.remove(callee)
        if None in results:
            raise ValueError("its function returns an input that is not given")
        return results

    def _branch(self, node: onnx.NodeProto, inputs: list[Any], scope: _Scope) -> list[Tensor]:
        (condition,) = inputs
        if condition is None or condition.data is None:
            raise NotImplementedError("its condition is not a constant; use Where instead")
        name = "then_branch" if condition.data.item() else "else_branch"
        branch = helper.get_node_attr_value(node, name)
        return self._graph(branch, collections.ChainMap(_initializers(branch), scope))

    def _node(self, node: onnx.NodeProto, inputs: list[Any]) -> Tensor:
        op_type, attributes = node.op_type, _attributes(node, self._opset)
        if (
            any(node.output[1:])
            or attributes.get("training_mode")
            or attributes.get("is_test") == 0
        ):
            raise NotImplementedError("only inference is supported; export the model in eval mode")
        if op_type in VARIADIC:
            return self._variadic(op_type, inputs)
        if special := _SPECIAL.get(op_type):
            return special(self, *inputs, **attributes)
        return self._plain(op_type, *inputs, **attributes)

    def _plain(self, op_type: str, /, *inputs: Tensor, **attributes: Any) -> Tensor:
        formula = FORMULAS[op_type]
        dtype = BOOL if op_type in PREDICATES else inputs[op_type == "Where"].dtype
        axis = attributes.pop("axis", None)
        if attributes.pop("broadcast", False) and axis is not None:
            self.stored.add(inputs[1])  # laying an expression along an axis would repeat it
            formula, attributes = operators.aligned_at_axis, {"formula": formula, "axis": axis}
        return self._emit(formula, dtype, *inputs, **attributes)

    def _emit(
        self, formula: Formula, dtype: np.dtype[Any], /, *inputs: Tensor, **attributes: Any
    ) -> Tensor:
        for tensor in inputs:
            _check_dtype(tensor.dtype, "an input")
        operation = BoundFormula(formula, tuple(sorted(attributes.items())))
        assignment = Assignment(operation, inputs, Tensor(dtype, computed=True), self._origin)
        assignment.flops()  # refuses invalid attributes now, and not at the first run
        if any(tensor.data is None for tensor in inputs):
            self.assignments.append(assignment)
            return assignment.output
        kernel = FusedGroup([assignment])
        result = kernel(np.empty((), kernel.dtype), [tensor.data for tensor in kernel.inputs])
        return _constant(result.astype(dtype, copy=False))

    def _variadic(self, op_type: str, inputs: list[Tensor]) -> Tensor:
        if None in inputs:
            raise ValueError("one of its inputs has no name")
        result = inputs[0]
        for operand in inputs[1:]:
            result = self._plain(op_type, result, operand)
        if op_type == "Mean":
            return self._plain("Div", result, _constant(np.float32(len(inputs))))
        return result

    def _cast(self, x: Tensor, dtype: np.dtype[Any]) -> Tensor:
        _check_dtype(dtype, "its result")
        if x.dtype == dtype:
            return x
        if x.data is not None and x.dtype.kind in "iu":
            return self._cast(
                _constant(x.data.astype(SINGLE if dtype == SINGLE else DOUBLE)), dtype
            )
        if x.dtype == DOUBLE and dtype.itemsize == 2:  # a kernel would round to float32 on the way
            x = self._emit(operators.rounded_to, DOUBLE, x, dtype=dtype)
        result = self._emit(operator.pos, dtype, x)
        if dtype.itemsize == 2:  # only a store rounds to 16 bits
            self.stored.add(result)
        return result

    def _cast_to(self, x: Tensor, to: int, **float8_options: Any) -> Tensor:
        return self._cast(x, _dtype(to))

    def _cast_like(self, x: Tensor, like: Tensor, **float8_options: Any) -> Tensor:
        return self._cast(x, like.dtype)

    def _literal(self, **attributes: Any) -> Tensor:
        ((name, value),) = attributes.items()
        if name == "value":
            return _stored(value)
        if not name.startswith(("value_float", "value_int")):
            raise NotImplementedError(f"{name} is not supported; use a dense tensor of numbers")
        return _constant(np.array(value, np.float32 if "float" in name else np.int64))

    def _clip(
        self, x: Tensor, low: Tensor | None = None, high: Tensor | None = None, **bounds: float
    ) -> Tensor:
        if bounds:  # attributes, before opset 11
            return self._plain("Clip", x, **bounds)
        x = x if low is None else self._plain("Max", x, low)
        return x if high is None else self._plain("Min", x, high)

    def _pow(self, x: Tensor, exponent: Tensor, **broadcasting: int) -> Tensor:
        if exponent.data is not None and exponent.data.ndim == 0:
            power = float(exponent.data)
            if power.is_integer() and 0 < abs(power) <= _LARGEST_MULTIPLIED_POWER:
                return self._emit(operators.integer_power, x.dtype, x, exponent=int(power))
        if (n := exponent.data) is not None and exponent.dtype.kind in "iu":
            if np.all(abs(n.astype(DOUBLE)) < 2**24):
                return self._plain("Pow", x, self._cast(exponent, SINGLE))
            # float64 holds both parts of any 64-bit integer, and so keeps it odd or even.
            wide, low = self._cast(x, DOUBLE), np.fmod(n, 2048)
            factors = [self._pow(wide, _constant(part.astype(DOUBLE))) for part in (n - low, low)]
            return self._cast(self._plain("Mul", *factors), x.dtype)
        wide = self._cast(x, DOUBLE) if exponent.dtype == DOUBLE else x
        return self._cast(self._plain("Pow", wide, exponent, **broadcasting), x.dtype)

    def _prelu(self, x: Tensor, slope: Tensor) -> Tensor:
        if self._opset >= 7:
            return self._plain("PRelu", x, slope)
        self.stored.add(slope)
        return self._emit(ca.prelu, x.dtype, x, slope, axis=1)

    def _batch_normalization(self, x: Tensor, *statistics: Tensor, **attributes: Any) -> Tensor:
        gamma, beta, mean, variance = statistics
        dtype, epsilon = DOUBLE if x.dtype == DOUBLE else SINGLE, attributes["epsilon"]
        scale = self._emit(operators.normalising_scale, dtype, gamma, variance, epsilon=epsilon)
        shift = self._emit(operators.normalising_shift, dtype, beta, mean, scale)
        return self._emit(ca.scale_shift, x.dtype, x, scale, shift, axis=1)


_SPECIAL: dict[str, Callable[..., Tensor]] = {
    "BatchNormalization": Lowering._batch_normalization,
    "Cast": Lowering._cast_to,
    "CastLike": Lowering._cast_like,
    "Clip": Lowering._clip,
    "Constant": Lowering._literal,
    "Identity": lambda lowering, x: x,
    "Pow": Lowering._pow,
    "PRelu": Lowering._prelu,
}

SUPPORTED = frozenset([*FORMULAS, *_SPECIAL, "If"])


def _callee(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def _with_attributes(function: onnx.FunctionProto, call: onnx.NodeProto) -> onnx.FunctionProto:
    """A copy in which each reference has the call's value, or the default, or else is gone."""
    given = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
    if any(each.HasField("g") for each in given.values()):
        raise NotImplementedError("it takes a graph as an attribute; inline it with onnx.inliner")
    bound = onnx.FunctionProto()
    bound.CopyFrom(function)
    for node in (node for body in protos.bodies(bound) for node in body.node):
        for attribute in node.attribute:
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
        protos.delete(node.attribute, lambda attribute: bool(attribute.ref_attr_name))
    return bound


def _attributes(node: onnx.NodeProto, opset: int) -> dict[str, Any]:
    """The node's own, over the defaults of its opset."""
    if opset < _FIRST_OPSET <= onnx.defs.get_schema(node.op_type, _FIRST_OPSET).since_version:
        raise NotImplementedError(
            f"its form in opset {opset} is not supported; convert the model to opset "
            f"{_FIRST_OPSET} or later with onnx.version_converter"
        )
    declared = onnx.defs.get_schema(node.op_type, opset).attributes
    given = {name: each.default_value for name, each in declared.items() if each.default_value.type}
    given.update((each.name, each) for each in node.attribute if each.name in declared)
    values = {name: helper.get_attribute_value(each) for name, each in given.items()}
    return {name: v.decode() if isinstance(v, bytes) else v for name, v in values.items()}


def _look_up(scope: _Scope, name: str) -> Tensor:
    if name not in scope:
        raise ValueError(f"{name!r} is not an input, an initializer or an earlier node's output")
    return scope[name]


def _constant(data: Any) -> Tensor:
    return Tensor(data.dtype, np.asarray(data))


def _stored(tensor: onnx.TensorProto) -> Tensor:
    if protos.is_external(tensor):
        raise ValueError(
            f"the external data of {tensor.name!r} is not loaded; "
            "read the model with onnx.load(path, load_external_data=True)"
        )
    _dtype(tensor.data_type)
    return _constant(numpy_helper.to_array(tensor))


def _initializers(graph: onnx.GraphProto) -> dict[str, Tensor]:
    return {tensor.name: _stored(tensor) for tensor in graph.initializer}


def _dtype(code: int) -> np.dtype[Any]:
    if code not in helper.get_all_tensor_dtypes():
        raise ValueError(f"{code} is not one of ONNX's element types")
    return helper.tensor_dtype_to_np_dtype(code)


def _declared_dtype(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    if not value.type.tensor_type.elem_type:
        raise NotImplementedError(f"input {value.name!r} must be a tensor with an element type")
    dtype = _dtype(value.type.tensor_type.elem_type)
    _check_dtype(dtype, f"input {value.name!r}")
    return dtype


def _check_dtype(dtype: np.dtype[Any], subject: str) -> None:
    if dtype not in _DTYPES:
        raise NotImplementedError(
            f"{subject} has dtype {dtype}, but must have one of {', '.join(map(str, _DTYPES))}"
        )
