"""Where a region's results go: in which memory order, over which input, or into which padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from cudnn_act.arrays import numpy_arrays, torch_tensors
from cudnn_act.arrays.base import Spec, c_strides
from cudnn_act.calls.call import dense_like
from cudnn_act.devices.base import HOST
from cudnn_act.support.sizes import Shape
from cudnn_act.torch.compiler import cost_model, layouts
from cudnn_act.torch.compiler.effects import call_of
from cudnn_act.torch.compiler.functions.entry import Effect, Objection
from cudnn_act.torch.compiler.group.regions import Region
from cudnn_act.torch.compiler.group.steps import Analysis
from cudnn_act.torch.compiler.metadata import (
    elements,
    example,
    has_strides,
    hints,
    laid_out_alike,
    same_shape,
)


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


class Destination(NamedTuple):
    """By default, a kernel allocates its results in the memory order of ``template``, an input."""

    template: Node
    #: The first result goes over the template.
    overwrites: bool = False
    #: The only result goes into this.
    padding: Padding | None = None
    #: The results are row-major, and only take their shape from the template.
    is_row_major: bool = False


def destination(region: Region, padding: Padding | None) -> Destination:
    if not padding and (dead := _dead_input(region)):
        return Destination(dead, overwrites=True)
    for node in sorted(region.tensors, key=elements, reverse=True):
        if _sets_order(node, region):
            return Destination(node, padding=padding)
    if template := _row_major_template(region):
        return Destination(template, padding=padding, is_row_major=True)
    raise Objection("its result would not have the strides that torch gives it")


def kernels_shape(region: Region, result: Node) -> Shape:
    """A kernel keeps the reduced axes, with length 1."""
    step = region.analysis.steps[result]
    if not step.is_squeezed:
        return hints(example(result).shape)
    shape = hints(example(step.tensors[0]).shape)
    return tuple(1 if axis in step.axes else n for axis, n in enumerate(shape, -len(shape)))


def _sets_order(node: Node, region: Region) -> bool:
    """Whether results in the memory order of this input have the strides that torch's have."""
    value = example(node)
    dtype = torch_tensors.dtype_of(value)
    strides = tuple(step * dtype.size for step in hints(value.stride()))
    template = Spec(numpy_arrays.LIBRARY, HOST, dtype, hints(value.shape), strides)

    def fits(result: Node) -> bool:
        shape, step = kernels_shape(region, result), region.analysis.steps[result]
        if value.ndim > len(shape):
            return False
        found = enumerate(dense_like(template, shape, dtype).strides, -len(shape))
        kept = (n for axis, n in found if not (step.is_squeezed and axis in step.axes))
        return has_strides(example(result), [n // dtype.size for n in kept])

    is_split_otherwise = region.groups and node in region.parameters
    return dtype.is_float and not is_split_otherwise and all(map(fits, region.results))


def _row_major_template(region: Region) -> Node | None:
    """If all results are row-major, an input that has the shape over which the kernel runs.

    torch's norms and softmax give such results for a transposed input too.
    """

    def is_plain(result: Node) -> bool:
        shape = hints(example(result).shape)
        return has_strides(example(result), c_strides(shape, 1))

    whole = example(region.largest)
    templates = (node for node in region.tensors if same_shape(example(node), whole))
    floats = (node for node in templates if example(node).is_floating_point())
    return next(floats, None) if all(map(is_plain, region.results)) else None


def _dead_input(region: Region) -> Node | None:
    """An input that has the first result's layout, and whose memory nothing else can reach."""
    result = example(region.results[0])
    size = math.prod(result.shape)
    if region.needs_gradient or (isinstance(size, int) and size < cost_model.WORTH_REUSING):
        return None
    if any(step.axes != (-1,) for step in region.rowwise):  # it may take several passes
        return None
    for node in region.tensors:
        value = example(node)
        fits = value.dtype is result.dtype and laid_out_alike(value, result)
        if fits and _is_only_for(region.analysis, node, region.nodes) and _sets_order(node, region):
            return node
    return None


def _is_only_for(analysis: Analysis, node: Node, readers: set[Node]) -> bool:
    others = (analysis.effects[user] for user in node.users if user not in readers)
    if example(node).requires_grad or any(effect is not Effect.QUERY for effect in others):
        return False
    if node.op == "call_method" and node.target in ("view", "reshape"):
        return _is_only_for(analysis, node.all_input_nodes[0], {node})
    return analysis.is_fresh(node)


def padding(region: Region) -> tuple[Node, Padding] | tuple[None, None]:
    """If all that happens to the region's one result is constant padding: its node, and that."""
    analysis, (result, *other_results) = region.analysis, region.results
    pad, *other_users = result.users
    call = call_of(pad)
    if other_results or other_users or region.groups or not call or call.name != "pad":
        return None, None
    amounts, fill, value = call.argument(1, "pad"), call.argument(3, "value"), example(pad)
    fill = 0 if fill is None else fill
    if not (
        call.argument(2, "mode", "constant") == "constant"
        and isinstance(amounts, tuple | list)
        and all(isinstance(n, int) and n >= 0 for n in amounts)
        and isinstance(fill, int | float)
        and analysis.epoch[pad] == analysis.epoch[result]
        and not (analysis.is_reshaped(pad) or analysis.steps[result].is_squeezed)
        and any(same_shape(example(node), example(result)) for node in region.tensors)
        and 1 not in hints(value.shape)[1:]  # so that its strides tell its order
        and layouts.has_its_real_order(pad)
    ):
        return None, None
    strides = hints(value.stride())
    order = sorted(range(value.ndim), key=lambda axis: -strides[axis])
    margins = list(zip(amounts[::2], amounts[1::2], strict=True))
    return pad, Padding(margins, fill, value.dtype, order)
