"""A one-input op as a module calls it: in place or not, and saving its input or its result."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cudnn_act.arrays import torch_internals, torch_tensors
from cudnn_act.calls.operation import Operation, Values


def activate(
    operation: Operation, values: Values, inplace: bool, from_result: Operation | None
) -> Any:
    """``from_result`` gives the gradient in terms of the result, if that is the one to save."""
    x: Any = values[0]
    backend = backend_for(x)
    if not (inplace or from_result):
        return operation.forward(values, None, None, backend)
    if not torch_tensors.is_real(x) or torch_internals.is_dual() or (inplace and _is_fixed(x)):
        if not inplace:
            return operation.forward(values, None, None, backend)
        return x.copy_(operation.forward((x.clone(), *values[1:]), None, None, backend))
    if not torch_tensors.is_tracked(x):
        return operation.forward(values, x if inplace else None, None, backend)
    before = None if from_result else [x.clone()]
    return _apply(x, operation, values[1:], inplace, from_result or operation, before)


def backend_for(x: Tensor) -> str | None:
    """A module never runs through cuDNN, whose ELU is about 1% off near 0, unlike torch's."""
    return "cuda" if x.is_cuda else None


def _is_fixed(x: Tensor) -> bool:
    """Whether autograd forbids writing to it. The node would only say so after it has written."""
    return torch_tensors.is_tracked(x) and torch_internals.base_of(x).is_leaf


class Activation(torch.autograd.Function):
    """One node with one input, as torch's own is, so that backward hooks see the same.

    ``before`` hides a copy of the input in a list, which keeps it from being a second input.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        operation: Operation,
        parameters: Values,
        inplace: bool,
        gradient: Operation,
        before: list[Tensor] | None,
    ) -> Tensor:
        backend = backend_for(x)
        y: Tensor = operation.forward((x, *parameters), x if inplace else None, None, backend)
        if inplace:
            ctx.mark_dirty(x)
        ctx.gradient, ctx.parameters, ctx.backend = gradient, parameters, backend
        ctx.save_for_backward(before[0] if before else y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        values = ctx.saved_tensors + ctx.parameters
        return ctx.gradient.backward(dy, values, None, None, None, ctx.backend), *[None] * 5


_apply = torch_internals.bare_apply(Activation)
# A compiled function may call `torch.autograd.grad`, and Dynamo would then trace this.
torch_internals.never_compile([Activation.backward.__code__])
torch_internals.never_compile([Activation.backward.__code__])
