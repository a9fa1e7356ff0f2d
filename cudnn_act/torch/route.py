"""The route of tensors that are more than memory, and which way each of their calls takes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cudnn_act.arrays import torch_internals
from cudnn_act.arrays.torch_tensors import is_tracked
from cudnn_act.calls.broadcasting import Broadcasting
from cudnn_act.calls.operation import Operation, Options, Values, Wrt
from cudnn_act.torch import autograd, exporting, operators, transforms
from cudnn_act.torch.tensors import TENSORS, as_tensors, check_devices


class Route:
    """Each way takes off one layer and calls the operation again, until plain tensors are left.

    From the outermost layer in: under export, torch's own ops stand in for the kernel. A batch or a
    transform goes to ``transforms``, and a tensor that autograd tracks gets a node. For one without
    memory, the compiler records an operator.
    """

    arrays = (
        "tensors that have no memory or require grad; pass tensor.detach(), or use torch.no_grad()"
    )

    def forward(self, operation: Operation, values: Values, options: Options) -> object:
        layer = self._outermost(values, options)
        if layer is autograd:
            return autograd.forward(operation, values, options)
        return layer.forward(operation, as_tensors(values), options.backend)

    def backward(
        self, operation: Operation, dy: object, values: Values, wrt: Wrt, options: Options
    ) -> object:
        is_tuple = isinstance(dy, tuple | list) and TENSORS.trace(operation, values).is_tuple
        dys = tuple(dy) if is_tuple and isinstance(dy, tuple | list) else (dy,)
        layer = self._outermost(dys + values, options)
        if layer is autograd:
            return autograd.backward(operation, dys, is_tuple, values, wrt, options)
        both = as_tensors(dys + values)
        dys, values = both[: len(dys)], both[len(dys) :]
        call = Broadcasting(TENSORS, operation, values)
        if layer is operators:
            found = operators.backward(
                operation, dys, is_tuple, values, call.targets(dys, is_tuple, wrt), options.backend
            )
            return found if isinstance(wrt, tuple) else found[0]
        return call.backward(dys if is_tuple else dys[0], wrt)

    def _outermost(self, values: Values, options: Options) -> Any:
        layer: Any = operators
        if (out := options.out) is not None:
            values += tuple(out) if isinstance(out, tuple | list) else (out,)
        for value in values:
            if isinstance(value, Tensor):
                if not torch_internals.has_storage(value):
                    layer = transforms
                    break
                if is_tracked(value):
                    layer = autograd
        if torch_internals.is_watched():
            if torch.compiler.is_exporting() or torch_internals.is_tracing():
                layer = exporting
            elif torch_internals.is_transforming():
                layer = transforms
        if layer is autograd and options.out is not None:
            raise ValueError(f"out= cannot be used with {self.arrays}")
        if layer is not autograd and not (options.out is None and options.stream is None):
            raise TypeError(
                "out= and stream= cannot be used with tensors that have no memory, as on the meta "
                "device and under torch's tracers and transforms"
            )
        if layer is not autograd:  # whose node calls the operation again
            check_devices(values)
        return layer
