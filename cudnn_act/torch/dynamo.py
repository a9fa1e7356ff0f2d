"""What ``torch.compile`` traces in place of an op's call: one node, which names the op by a key.

The compiler runs that node on fake tensors, and so learns the rest from the op's usual way.
"""

from __future__ import annotations

import operator
import types
from typing import Any

import torch
from torch import Tensor

from cudnn_act.arrays import torch_internals, untraced
from cudnn_act.op import BY_SERIAL, Op, operation_of
from cudnn_act.ops.define import of_result
from cudnn_act.torch import autograd, tensors
from cudnn_act.torch.operators import from_key, key_for

_PLAIN = (Tensor, int, float, str, torch.dtype, type(None))


class TracedOp:
    """Stands in for an op while it is traced."""

    def __init__(self, key: str) -> None:
        self.key = key

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        given = (*args, *kwargs.values())
        if (
            any(kwargs.get(name) is not None for name in ("out", "stream"))
            or not any(isinstance(value, Tensor) for value in given)
            or not all(isinstance(value, _PLAIN + _NAMED) or _is_axes(value) for value in given)
        ):
            return _between_graphs(self.key, args, kwargs)
        named = {name: _for_a_graph(value) for name, value in kwargs.items()}
        node = _dual_op_node if _is_dual() else op_node
        return node(self.key, *[_for_a_graph(value) for value in args], **named)

    def derivative(self, wrt: str | None = None) -> TracedOp:
        return TracedOp(_key_of_derivative(self.key, wrt))


def activate(op: Op, inplace: bool, mode: str | None, *values: object) -> Tensor:
    node = _dual_activation_node if _is_dual() else activation_node
    result: Tensor = node(key_of(op), inplace, mode, *values)
    return result


@untraced.untraced
def _between_graphs(key: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return from_key(key)(*args, **kwargs)


_NAMED = (Op, TracedOp, types.FunctionType, types.BuiltinFunctionType)


def _is_axes(value: object) -> bool:
    return isinstance(value, (tuple, list)) and all(type(each) is int for each in value)


def _for_a_graph(value: Any) -> object:
    if _is_axes(value):
        return tuple([operator.index(each) for each in value])  # which fixes a symbolic one
    if isinstance(value, (Op, TracedOp)):
        return key_of(value) if isinstance(value, Op) else value.key
    return value if isinstance(value, _PLAIN) else _key_of_function(value)


def key_of(op: Op) -> str:
    key: str = _key_of_serial(op._serial)
    return key


# The compiler runs these at once, and does not trace them.


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """torch's function of this name. In traced code, torch 2.11 takes that to be always true."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result
def has_kernels(device: torch.device) -> bool:
    return tensors.has_kernels(device)


@torch.compiler.assume_constant_result
def _is_dual() -> bool:
    return torch_internals.is_dual()


@torch.compiler.assume_constant_result
def _key_of_serial(serial: str) -> str:
    return key_for(BY_SERIAL[serial])


@torch.compiler.assume_constant_result
def _key_of_function(function: object) -> str:
    return key_for(function)


@torch.compiler.assume_constant_result
def _key_of_derivative(key: str, wrt: str | None) -> str:
    return key_for(from_key(key).derivative(wrt))


@torch.compiler.allow_in_graph
def op_node(key: str, /, *args: object, **kwargs: object) -> Any:
    return from_key(key)(*map(from_key, args), **{k: from_key(v) for k, v in kwargs.items()})


@torch.compiler.allow_in_graph
def activation_node(key: str, inplace: bool, mode: str | None, *values: object) -> Any:
    """A twin's call. ``mode`` names its gradient in terms of the result, if it saves that."""
    operation = operation_of(from_key(key))
    return autograd.activate(operation, values, inplace, of_result(mode) if mode else None)


@torch.compiler.allow_in_graph
def _dual_op_node(key: str, /, *args: object, **kwargs: object) -> Any:
    with torch_internals.in_dual_level():
        return op_node(key, *args, **kwargs)


@torch.compiler.allow_in_graph
def _dual_activation_node(key: str, inplace: bool, mode: str | None, *values: object) -> Any:
    with torch_internals.in_dual_level():
        return activation_node(key, inplace, mode, *values)


untraced.keep_compiler_out()
