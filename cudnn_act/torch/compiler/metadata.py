"""What Dynamo's example values tell about a node. Nothing here adds a guard to the graph."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from cudnn_act.arrays import torch_internals
from cudnn_act.backends.layout import is_contiguous
from cudnn_act.torch.tensors import FLOATS, SYMBOLIC, has_kernels

example = torch_internals.example_value


def tensors_of(given: object) -> list[Tensor]:
    """A node's example value if that is a tensor, or the tensors in it if it is a tuple."""
    value = example(given) if isinstance(given, Node) else None
    values = value if isinstance(value, tuple | list) else [value]
    return [each for each in values if isinstance(each, Tensor)]


def requires_grad(given: object) -> bool:
    return any(each.requires_grad for each in tensors_of(given))


def function_of(node: Node) -> Any:
    """What a node calls. A method takes its tensor as the first argument."""
    return getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target


def holds_a_number(given: object) -> bool:
    """Whether a node's argument is a number, which may be symbolic, and not a tensor."""
    return isinstance(example(given) if isinstance(given, Node) else given, (*SYMBOLIC, int, float))


def hint(size: Any) -> Any:
    """A size as it is in the call that is being compiled. None if it depends on data."""
    return torch_internals.size_hint(size) if isinstance(size, SYMBOLIC) else size


def hints(sizes: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(hint, sizes))


def elements(node: Node) -> int:
    return math.prod(hints(example(node).shape))


def storage(node: Node) -> object | None:
    """The memory of a plain tensor, which its views share. None for all else."""
    value = example(node)
    is_plain = torch_internals.is_fake(value) and value.layout is torch.strided
    return value.untyped_storage() if is_plain and not value.is_nested else None


def is_alias(cast: Node) -> bool:
    """Whether a cast is predicted to return its very input, which has that dtype already."""
    return example(cast) is example(cast.all_input_nodes[0])


def is_dense(node: Node) -> bool:
    """Whether it is a tensor of floats or conditions that a kernel can take as it is."""
    return why_not_dense(node) is None


def why_not_dense(node: Node) -> str | None:
    value = example(node)
    if storage(node) is None:
        return "is sparse, nested or a subclass"
    if value.dtype not in (*FLOATS, torch.bool):
        return f"has dtype {value.dtype}, and not floats or conditions"
    if not has_kernels(value.device):
        return f"is on {value.device}, which has no kernels"
    if None in hints((*value.shape, *value.stride())):
        return "has a size that depends on data"
    return None


def is_always(condition: bool | torch.SymBool) -> bool:
    """Whether a condition on sizes holds in every call of the graph."""
    # The twins need this module too, and should not have to wait for SymPy.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def same_shape(a: Tensor, b: Tensor) -> bool:
    sizes = zip(a.shape, b.shape, strict=False)
    return a.ndim == b.ndim and all(is_always(m == n) for m, n in sizes)


def has_strides(tensor: Tensor, strides: Sequence[int]) -> bool:
    """The stride of an axis of length 1 is ignored, unless torch tells channels_last by it."""
    shape, own = hints(tensor.shape), hints(tensor.stride())
    is_alike = all(a == b or n == 1 for n, a, b in zip(shape, own, strides, strict=True))
    return is_alike and is_channels_last(shape, own) == is_channels_last(shape, strides)


def is_row_major(tensor: Tensor) -> bool:
    return is_contiguous(hints(tensor.shape), hints(tensor.stride()), 1)


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether torch takes it for channels_last, and so gives that order to its convolution."""
    if len(shape) not in (4, 5) or not strides[1] or 0 in shape:
        return False
    least = 0
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def laid_out_alike(a: Tensor, b: Tensor) -> bool:
    return same_shape(a, b) and has_strides(a, hints(b.stride()))


def add_input(graph: Graph, name: str) -> Node:
    """Give the graph a last input."""
    inputs = graph.find_nodes(op="placeholder")
    with graph.inserting_after(inputs[-1]) if inputs else graph.inserting_before():
        return graph.placeholder(name)
