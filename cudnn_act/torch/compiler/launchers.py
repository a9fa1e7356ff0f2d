"""The functions that a rewritten graph calls. Each takes a region's arguments and gives a tuple."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from cudnn_act.arrays import torch_internals
from cudnn_act.calls.operation import Operation
from cudnn_act.formula.reductions import Axes

Launcher: TypeAlias = Callable[..., Any]


class Padding(NamedTuple):
    """A call of ``functional.pad`` with a constant, whose middle a kernel writes."""

    #: For each axis from the last, the lengths before and after.
    margins: Sequence[tuple[int, int]]
    fill: float
    #: The dtype of its result, and its axes from the outermost in memory.
    dtype: torch.dtype
    order: list[int]

    def empty(self, like: Tensor) -> Tensor:
        shape = list(like.shape)
        for back, margin in enumerate(self.margins, 1):
            shape[-back] += sum(margin)
        return torch.empty_permuted(shape, self.order, dtype=self.dtype, device=like.device)

    def inside(self, padded: Tensor, *, fills: bool = False) -> Tensor:
        for back, (before, after) in enumerate(self.margins, 1):
            length = padded.shape[-back] - before - after
            for start, width in (0, before), (before + length, after):
                if fills and width:
                    padded.narrow(-back, start, width).fill_(self.fill)
            padded = padded.narrow(-back, before, length) if before or after else padded
        return padded


class Result(NamedTuple):
    """One of a region's results, which may have another shape than the kernel gives it."""

    #: Its place among what the kernel stores. Autocast's casts of one value share one.
    place: int
    #: Views: from what is stored to the result, and back, which serves for its gradient too.
    shown: Callable[[Tensor], Tensor] | None = None
    as_stored: Callable[[Tensor], Tensor] | None = None

    def of(self, stored: Sequence[Tensor]) -> Tensor:
        """A tensor of its own, which autograd does not take for a view."""
        value = stored[self.place]
        return (self.shown(value) if self.shown else value).detach()


def allocating(operation: Operation) -> Launcher:
    def fused(*values: object) -> object:
        return operation.forward(values)

    return fused


def is_frozen(value: Tensor) -> bool:
    """Whether it was made in inference mode, which is now off. Example values do not tell this."""
    return value.is_inference() and not torch.is_inference_mode_enabled()


def overwriting(operation: Operation, stored: int) -> Launcher:
    """The first result goes over the first argument."""
    rest = (None,) * (stored - 1)

    def fused_in_place(*values: Any) -> object:
        if torch_internals.is_watched() or is_frozen(values[0]):
            return operation.forward(values)
        # Without `detach` the result could be a view, which autograd treats otherwise.
        return operation.forward(values, (values[0].detach(), *rest))

    return fused_in_place


def row_major(
    operation: Operation, model: int, results: Sequence[tuple[torch.dtype, Axes]], stored: int
) -> Launcher:
    """Each result has the shape of the argument at ``model``, with length 1 along its axes."""
    rest = (None,) * (stored - len(results))

    def fused_in_row_major_order(*values: Any) -> object:
        like = values[model]
        sizes = list(enumerate(like.shape, -like.ndim))
        outs = [
            like.new_empty([1 if axis in axes else n for axis, n in sizes], dtype=dtype)
            for dtype, axes in results
        ]
        return operation.forward(values, (*outs, *rest))

    return fused_in_row_major_order


def padded(operation: Operation, stored: int, padding: Padding, model: int) -> Launcher:
    """The first result goes straight into its padding. The argument at ``model`` has its shape."""
    rest = (None,) * (stored - 1)

    def fused_and_padded(*values: Any) -> object:
        whole = padding.empty(values[model])
        return whole, *operation.forward(values, (padding.inside(whole, fills=True), *rest))[1:]

    return fused_and_padded


def filling(operation: Operation, result: Result, padding: Padding | None) -> Launcher:
    """It takes the tensor to write, and then the arguments."""

    def recompute(out: Tensor, *values: object) -> None:
        if padding:
            out = padding.inside(out, fills=True)
        elif result.as_stored:
            out = result.as_stored(out)
        if torch_internals.is_transformed():
            out.copy_(operation.forward(values)[0])
        else:
            operation.forward(values, (out,))

    return recompute


def updating(kernel: Launcher, updates: Mapping[int, int]) -> Launcher:
    """Copy some of the stored values into arguments: the running statistics of a batch norm."""

    def fused_and_updated(*values: Tensor) -> object:
        stored = kernel(*values)
        for argument, new in updates.items():
            values[argument].data.copy_(stored[new].view(-1))  # torch's does not count that write
        return stored

    return fused_and_updated


def selecting(kernel: Launcher, results: Sequence[Result]) -> Launcher:
    def fused_and_selected(*values: object) -> object:
        stored = kernel(*values)
        return [result.of(stored) for result in results]

    return fused_and_selected


def split_shape(groups: int, axis: int, shape: Sequence[int]) -> tuple[int, ...]:
    before, (channels, *after) = shape[:axis], shape[axis:]
    return (*before, *((groups, channels // groups) if channels > 1 else (1, 1)), *after)


def split(groups: int, axis: int, value: Any) -> Any:
    """A view in which the channels at ``axis`` are cut into groups."""
    return value.view(split_shape(groups, axis, value.shape))


def grouping(kernel: Launcher, groups: int, axis: int, arguments: Collection[int]) -> Launcher:
    def fused_in_groups(*values: Any) -> object:
        return kernel(
            *[split(groups, axis, v) if n in arguments else v for n, v in enumerate(values)]
        )

    return fused_in_groups
