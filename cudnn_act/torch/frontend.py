"""The frontend of tensors that are more than memory.

Several of torch's layers may wrap a tensor at once. The outermost is handled first, by one of four
modules, which unwraps it and calls the operation again. From the outside in:

- ``exporting``: under export, torch's own ops stand in for the kernel.
- ``transforms``: a batch, or a tensor under a transform of ``torch.func``.
- ``autograd``: a tensor that autograd tracks gets a node.
- ``operators``: for a tensor without memory, the compiler records an operator.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cudnn_act.arrays import torch_internals
from cudnn_act.arrays.torch_internals import PRIVATE
from cudnn_act.arrays.torch_tensors import ORDINARY, TO_TORCH, is_tracked
from cudnn_act.calls.operation import CLAIMS, Operation, Options, Values, Wrt
from cudnn_act.frameworks.broadcasting import Broadcasting
from cudnn_act.support.dtypes import DType
from cudnn_act.support.sizes import Shape
from cudnn_act.torch import autograd, exporting, operators, transforms
from cudnn_act.torch.tensors import TENSORS, as_tensors, check_devices

ARRAYS = "tensors that have no memory or require grad; pass tensor.detach(), or use torch.no_grad()"


def forward(operation: Operation, values: Values, options: Options) -> object:
    layer = _outermost(values, options)
    if layer is autograd:
        return autograd.forward(operation, values, options)
    return layer.forward(operation, as_tensors(values), options.backend)


def _claim(operation: Operation, values: Values) -> object:
    """The usual call in training: a tensor requires grad, and only autograd is at work."""
    first: Any = values[0]
    if not (first.requires_grad and torch.is_grad_enabled()) or torch_internals.is_watched():
        return None
    for value in values:
        if type(value) not in _CLAIMED or (
            type(value) in ORDINARY and not PRIVATE.has_storage(value)
        ):
            return None
    return autograd.forward(operation, values, _NO_OPTIONS)


_CLAIMED, _NO_OPTIONS = {*ORDINARY, float, int, str, type(None)}, Options()
CLAIMS.update(dict.fromkeys(ORDINARY, _claim))


def backward(operation: Operation, dy: Any, values: Values, wrt: Wrt, options: Options) -> object:
    is_tuple = isinstance(dy, tuple | list) and TENSORS.trace(operation, values).is_tuple
    dys = tuple(dy) if is_tuple else (dy,)
    layer = _outermost(dys + values, options)
    if not all(dy is None or getattr(dy, "ndim", 0) for dy in dys):  # one may be a number
        both = as_tensors(dys + values)
        dys = TENSORS.array_dys(operation, both[len(dys) :], both[: len(dys)], _full)
    if layer is autograd:
        return autograd.backward(operation, dys, is_tuple, values, wrt, options)
    both = as_tensors(dys + values)
    dys, values = both[: len(dys)], both[len(dys) :]
    call = Broadcasting(TENSORS, operation, values)
    if layer is operators:
        names = tuple(operation.names[n] for n in call.targets(dys, is_tuple, wrt))
        found = operators.backward(operation, dys, is_tuple, values, names, options.backend)
        return found if isinstance(wrt, tuple) else found[0]
    return call.backward(dys, is_tuple, wrt)


def _full(shape: Shape, number: float, dtype: DType, beside: Tensor) -> Tensor:
    return torch.full(shape, number, dtype=TO_TORCH[dtype], device=beside.device)


def _outermost(values: Values, options: Options) -> Any:
    layer: Any = operators
    if (out := options.out) is not None:
        values += tuple(out) if isinstance(out, tuple | list) else (out,)
    for value in values:
        if isinstance(value, Tensor):
            if not PRIVATE.has_storage(value):
                layer = transforms
                break
            if is_tracked(value):
                layer = autograd
    if torch_internals.is_watched():
        if torch.compiler.is_exporting() or PRIVATE.is_tracing():
            layer = exporting
        elif PRIVATE.is_transforming():
            layer = transforms
    if layer is autograd and options.out is not None:
        raise ValueError(f"out= cannot be used with {ARRAYS}")
    if layer is not autograd and not (options.out is None and options.stream is None):
        raise TypeError(
            "out= and stream= cannot be used with tensors that have no memory, as on the meta "
            "device and under torch's tracers and transforms"
        )
    if layer is not autograd:  # its node calls the operation again, which checks them
        check_devices(values)
    return layer
