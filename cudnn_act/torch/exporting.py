"""A call as torch's own ops, so that an exported or traced program loads without this library."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cudnn_act.arrays.torch_tensors import TO_TORCH as DTYPES
from cudnn_act.calls.derived import Undecomposed
from cudnn_act.calls.operation import Operation, Values
from cudnn_act.calls.trace import Read
from cudnn_act.formula.conversions import least
from cudnn_act.formula.graph import Across, Value, across_of, ancestry, dtype_of, members
from cudnn_act.formula.nodes import Cast, Collective, Const, Input, Number, Opaque, Transparent
from cudnn_act.formula.primitives import ROTATIONS, Kind, meaning
from cudnn_act.support.dtypes import DType
from cudnn_act.torch.tensors import TENSORS, concrete, is_number


def _selu(x: Tensor, alpha: float, gamma: float) -> Tensor:
    return gamma * functional.elu(x, alpha)


def _squareplus(x: Tensor, b: float) -> Tensor:
    mean = (torch.where(x > 0, x, -x) + torch.sqrt(x * x + b)) / 2
    return torch.where(x > 0, mean, b / 4 / mean) if b else functional.relu(x)


def rotate(x: Tensor, interleaved: bool) -> Tensor:
    """The quarter turn of a rotary embedding."""
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


#: The ops that torch has under the same name, with the same parameters.
_ACTIVATIONS = "celu elu hardswish leaky_relu logsigmoid mish relu relu6 silu softsign tanhshrink"
_MATHS = """sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf expm1 log log1p rsqrt
    sigmoid minimum maximum pow"""
#: The ops that export takes whole. The others are made of these and of arithmetic.
_WHOLE: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(functional, name) for name in _ACTIVATIONS.split()},
    **{name: getattr(torch, name) for name in _MATHS.split()},
    "_relative_exp": lambda x, top: torch.exp(x - top),
    "_sine_squared": lambda x: torch.sin(x) ** 2,
    "clip": torch.clamp,
    "clipped_relu": lambda x, ceiling: functional.hardtanh(x, 0.0, ceiling),
    "exp": lambda x, scale, shift: torch.exp(x if (scale, shift) == (1, 0) else scale * x + shift),
    "gelu": lambda x, approximate: functional.gelu(x, approximate=approximate),
    "hardsigmoid": lambda x, alpha, beta: functional.hardtanh(alpha * x + beta, 0.0, 1.0),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "selu": _selu,
    "softplus": lambda x, beta: functional.softplus(x, beta, 40.0),
    "squareplus": _squareplus,
    "stop_gradient": torch.detach,
    "swish": lambda x, alpha: x * torch.sigmoid(alpha * x),
}
_OPAQUE = frozenset((*_WHOLE, "encode", "decode"))
_PRIMITIVES: dict[str, Callable[..., Tensor]] = {
    **{n: getattr(torch, n) for n in ("add", "sub", "mul", "div", "neg", "abs", "sqrt")},
    **{n: getattr(torch, n) for n in ("floor", "ceil", "lt", "le", "eq", "ne")},
    **{"and": operator.and_, "or": operator.or_, "not": torch.logical_not},
    **{"select": torch.where, "rint": torch.round, "fma": lambda a, b, c: a * b + c},
    **{"at_least": torch.clamp_min, "at_most": torch.clamp_max},
}


def forward(operation: Operation, values: Values, backend: str | None) -> object:
    values = tuple(map(concrete, values))
    trace, _, reads = operation.derived(Undecomposed, _OPAQUE).infer(TENSORS.abstracted(values))
    numbers = [float(value) for value in values if is_number(value)]  # type: ignore[arg-type]
    operation.check(TENSORS.abstracted(values))
    inputs = [_read(values[read.position], read) for read in reads]
    translation = _Translation(inputs, numbers, DTYPES[DType(trace.graph.precision.name)])
    results = tuple(map(translation.result, trace.results))
    return results if trace.is_tuple else results[0]


def _read(tensor: Any, read: Read) -> Tensor | None:
    if read.moves is None:
        return None
    for move in read.moves:
        if isinstance(move, slice) and not move.step:  # so that a trace does not fix the length
            tensor = tensor.chunk(2, -1)[move.stop != tensor.shape[-1] // 2]
        else:
            tensor = TENSORS.moved(tensor, move)
    found: Tensor = tensor
    return found


class _Translation:
    """Gives each node as a tensor in the arithmetic's dtype, or as a number if it is one."""

    def __init__(
        self, inputs: Sequence[Tensor | None], numbers: Sequence[float], dtype: torch.dtype
    ) -> None:
        self._inputs, self._numbers, self._dtype = inputs, numbers, dtype
        self._read = [tensor for tensor in inputs if tensor is not None]
        self._known: dict[int, Any] = {}

    def result(self, node: Value) -> Tensor:
        value = self._tensor(self._value(node.args[-1]))
        if node.graph.reduces:
            value = self._with_its_shape(node, value)
            return _as(
                value.clone() if value._is_view() or any(value is t for t in self._read) else value,
                DTYPES[dtype_of(node)],
            )
        # The result must have the shape of every input, used or not, and must not be an input.
        entering = [each for each in _needed(node.args[-1], {}) if isinstance(each.op, Input)]
        if len(entering) < len(self._read) or any(value is tensor for tensor in self._read):
            value = torch.broadcast_tensors(value, *self._read)[0].clone()
        return _as(value, DTYPES[dtype_of(node)])

    def _with_its_shape(self, node: Value, value: object) -> Tensor:
        """The value of ``node``, broadcast against the arrays and reductions that only shape it."""
        sources = {
            each.op.leaf: each
            for each in ancestry([node], elementwise=True)
            if isinstance(each.op, Input | Collective)
        }
        entering = {each.index for each in ancestry([node], lowered=True, elementwise=True)}
        others = [sources[n] for n in members(node.leaves) if sources[n].index not in entering]
        tensors = map(self._tensor, (value, *map(self._value, others)))
        found: Tensor = torch.broadcast_tensors(*tensors)[0] if others else next(tensors)
        return found

    def _value(self, root: Value) -> Any:
        for node in _needed(root, self._known):
            self._known[node.index] = self._apply(node, [self._known[a.index] for a in _args(node)])
        return self._known[root.index]

    def _apply(self, node: Value, args: list[Any]) -> Any:
        precision = node.graph.precision
        if isinstance(node.op, Const):
            return node.op.value
        if isinstance(node.op, Number):
            return precision.round(self._numbers[node.op.slot])
        if isinstance(node.op, Input):
            tensor = self._inputs[node.op.leaf]
            assert tensor is not None
            return _as(tensor, self._dtype) if node.kind is Kind.REAL else tensor
        if isinstance(node.op, Cast) and node.kind is Kind.REAL and node.leaves:
            return _as(_as(self._tensor(args[0]), DTYPES[node.op.dtype]), self._dtype)
        if isinstance(node.op, Transparent):
            return args[0]
        if across := across_of(node):
            return _collective(across, self._with_its_shape(node.args[0], args[0]))
        if isinstance(node.op, Opaque):
            return self._opaque(node.op, args)
        assert isinstance(node.op, str)
        if node.op == "select" and not isinstance(args[0], Tensor):
            return args[1] if args[0] else args[2]
        if not any(isinstance(arg, Tensor) for arg in args):
            return meaning(node.op, precision)(*args)
        return _PRIMITIVES[node.op](*map(self._tensor, args))

    def _opaque(self, op: Opaque, args: list[Any]) -> Tensor:
        name, constants, wrt = op.name, op.constants, op.wrt
        args = [self._tensor(args[0]), *args[1:]]
        if name == "decode":
            return _as(args[0], self._dtype)
        if name == "encode":
            (dtype,) = constants
            assert isinstance(dtype, DType)
            return _as(args[0].clamp(least(dtype), dtype.largest), DTYPES[dtype])
        if name in ("minimum", "maximum") or (name == "pow" and wrt):
            args = list(torch.broadcast_tensors(*map(self._tensor, args)))
        function = _WHOLE[name]
        for position in wrt:
            function = _derivative(function, position)
        return function(*args, *constants)

    def _tensor(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value
        dtype = torch.bool if isinstance(value, bool) else self._dtype
        return torch.full((), float(value), dtype=dtype, device=self._read[0].device)


def _collective(across: Across, x: Tensor) -> Tensor:
    if across.kind in ROTATIONS:
        return rotate(x, across.kind == "rotate_pairs")
    if across.kind == "classes":
        (axis,) = across.axes
        numbers = torch.arange(x.shape[axis], dtype=x.dtype, device=x.device)
        return numbers.reshape(-1, *[1] * (-axis - 1)).expand_as(x)
    if not across.axes:  # which torch would take for all
        return x
    if across.kind == "max" and any(x.shape[axis] == 0 for axis in across.axes):
        return x.sum(across.axes, keepdim=True) - math.inf
    return (x.sum if across.kind == "sum" else x.amax)(across.axes, keepdim=True)


def _derivative(function: Callable[..., Tensor], position: int) -> Callable[..., Tensor]:
    def slope(*args: Any) -> Tensor:
        with torch.enable_grad():
            x = (
                args[position]
                if args[position].requires_grad
                else args[position].detach().requires_grad_()
            )
            y = function(*args[:position], x, *args[position + 1 :])
            found = (
                y.requires_grad
                and torch.autograd.grad(y.sum(), x, create_graph=True, allow_unused=True)[0]
            )
        return found if isinstance(found, Tensor) else torch.zeros_like(x)

    return slope


def _args(node: Value) -> Sequence[Value]:
    """The arguments that its value needs. A cast needs the unrounded one, as torch rounds it."""
    if isinstance(node.op, Cast) and node.leaves:
        return node.args[-1:]
    return node.args[:1] if isinstance(node.op, Transparent) else node.args


def _needed(root: Value, known: dict[int, Any]) -> list[Value]:
    found: dict[int, Value] = {}
    pending = [root]
    while pending:
        if (node := pending.pop()).index not in found and node.index not in known:
            found[node.index] = node
            pending += _args(node)
    return [found[index] for index in sorted(found)]


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
