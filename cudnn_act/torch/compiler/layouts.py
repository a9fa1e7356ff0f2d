"""What decides the memory order of an op's result, and whether an example value has it right.

Dynamo's example values are fake tensors. They get their strides from other code than real tensors
do, and the two can disagree: a real batch norm makes a transposed input contiguous, for one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from cudnn_act.torch.compiler.functions.entry import Expansion
from cudnn_act.torch.compiler.metadata import example, function_of, hint, hints, is_channels_last


class Order(NamedTuple):
    """All that an elementwise op's choice of strides depends on, whatever the sizes are."""

    #: Per axis, whether its length is 1.
    ones: tuple[bool, ...]
    #: The other axes, from the smallest stride to the largest, and those with stride 0.
    axes: tuple[int, ...]
    broadcast: tuple[int, ...]
    #: Axes of length 1 count for this too.
    is_channels_last: bool


def order(shape: Sequence[int], strides: Sequence[int]) -> Order:
    axes = [a for a, n in enumerate(shape) if n != 1]
    return Order(
        tuple(n == 1 for n in shape),
        tuple(a for a in _innermost_first(shape, strides) if a in axes and strides[a]),
        tuple(a for a in axes if not strides[a]),
        is_channels_last(shape, strides),
    )


def order_of(tensor: Tensor) -> Order:
    return order(hints(tensor.shape), hints(tensor.stride()))


def _innermost_first(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    return sorted(range(len(shape)), key=lambda axis: (strides[axis], shape[axis] != 1, -axis))


def has_its_real_order(node: Node, meaning: Expansion | None = None) -> bool:
    """Whether the node's real function gives the order that its example value has.

    This calls the function on tiny tensors that are laid out like its inputs. So it holds for the
    installed torch and the tensors' device, and needs no table.
    """
    result = example(node)
    tensors = [v for v in (result, *map(example, node.all_input_nodes)) if isinstance(v, Tensor)]
    if all(_is_row_major(order_of(each)) for each in tensors):
        return True

    def stand_in(given: Node) -> Any:
        value = example(given)
        return _miniature(value, result.dtype) if isinstance(value, Tensor) else hint(value)

    args: Any = map_arg(node.args, stand_in)
    if meaning and (meaning.groups or meaning.is_given_its_shape) and len(args) > 1:
        sizes = 1 if meaning.groups else args[0].shape[-len(args[1]) :]
        args = (args[0], sizes, *args[2:])
    try:
        return order_of(function_of(node)(*args, **map_arg(node.kwargs, stand_in))) == order_of(
            result
        )
    except (RuntimeError, TypeError, ValueError):
        return False


def _is_row_major(found: Order) -> bool:
    is_sorted = list(found.axes) == sorted(found.axes, reverse=True)
    return is_sorted and not (found.broadcast or found.is_channels_last)


def _miniature(tensor: Tensor, result: torch.dtype) -> Tensor:
    """At most two elements along each axis, with the same order of strides and the same gaps.

    Floats get the result's dtype, because autocast may have made a mixed call possible.
    """
    shape, strides = hints(tensor.shape), hints(tensor.stride())
    small, step, dense = [0] * len(shape), 1, 1
    for axis in _innermost_first(shape, strides):
        if strides[axis]:
            small[axis] = step if strides[axis] == dense else 2 * step
            if shape[axis] != 1:
                step, dense = 2 * small[axis], strides[axis] * shape[axis]
    dtype = result if result.is_floating_point and tensor.is_floating_point() else tensor.dtype
    memory = torch.ones(step, dtype=dtype, device=tensor.device)
    return memory.as_strided([min(n, 2) for n in shape], small)
