"""The functions that a rewritten graph calls. They differ in where a region's result is written."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from cudnn_act.arrays import torch_internals
from cudnn_act.calls.operation import Operation
from cudnn_act.torch import dynamo
from cudnn_act.torch.compiler.metadata import hints

Launcher: TypeAlias = Callable[..., Any]


def allocating(operation: Operation) -> Launcher:
    def fused(*values: object) -> object:
        return operation.forward(values)

    return fused


def tracking(operation: Operation, steps: Sequence[str]) -> Launcher:
    """Run the region under autograd, whose node saves every argument.

    A tensor made in inference mode cannot be saved for backward, so it is cloned first.
    """
    checksum = zlib.crc32(" ".join(steps).encode())

    def fused_and_tracked(*values: Any) -> object:
        marker = _marker(checksum) if torch_internals.is_checkpointing() else None
        result = operation.forward(tuple([v.clone() if _is_frozen(v) else v for v in values]))
        if marker is not None and (
            node := (result[0] if isinstance(result, tuple) else result).grad_fn
        ):
            node.metadata["marker"] = marker  # `checkpoint` only compares what is still alive
        return result

    return fused_and_tracked


def _marker(checksum: int) -> torch.Tensor:
    """Save an empty tensor, whose shape stands for the region.

    ``checkpoint`` hands each node the tensors that its second pass saves in the same place, and
    only compares their shapes and dtypes. Should that pass run other code, as when Dynamo has given
    up on the function, the marker makes this an error and not a wrong gradient.
    """
    return torch.empty(0, checksum, device="cpu", requires_grad=True).sin()


def saving_result(key: str, in_place: bool, mode: str, parameters: Sequence[object]) -> Launcher:
    """A lone activation, whose gradient comes from its result as it does in torch."""

    def fused_and_saved(x: torch.Tensor) -> object:
        return dynamo.activation_node(key, in_place, mode, x, *parameters)

    return fused_and_saved


def _is_frozen(value: object) -> bool:
    """Whether it was made in inference mode, which is now off. Example values do not tell this."""
    is_inference = isinstance(value, torch.Tensor) and value.is_inference()
    return is_inference and not torch.is_inference_mode_enabled()


def overwriting(operation: Operation, results: int) -> Launcher:
    """The first result goes over the first argument."""
    rest = (None,) * (results - 1)

    def fused_in_place(*values: Any) -> object:
        if torch_internals.is_watched() or _is_frozen(values[0]):
            return operation.forward(values)
        out = values[0].detach()  # or the result could be a view, which autograd treats otherwise
        return operation.forward(values, (out, *rest) if rest else out)

    return fused_in_place


def padding(
    operation: Operation, amounts: Sequence[int], fill: float, like: torch.Tensor
) -> Launcher:
    """The result goes straight into the middle of what ``functional.pad`` would make of it.

    It has the first argument's shape. The padded one has the dtype and memory order of ``like``.
    """
    margins = list(enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1))
    dtype, strides = like.dtype, hints(like.stride())
    order = sorted(range(like.ndim), key=lambda axis: -strides[axis])

    def fused_and_padded(*values: Any) -> object:
        if torch_internals.is_watched():
            return torch.nn.functional.pad(operation.forward(values), amounts, value=fill)
        inner, shape = values[0].shape, list(values[0].shape)
        for back, margin in margins:
            shape[-back] += sum(margin)
        middle = padded = torch.empty_permuted(shape, order, dtype=dtype, device=values[0].device)
        for back, (before, after) in margins:
            for start, length in (0, before), (before + inner[-back], after):
                if length:
                    middle.narrow(-back, start, length).fill_(fill)
            middle = middle.narrow(-back, before, inner[-back])
        operation.forward(values, middle)
        return padded

    return fused_and_padded
