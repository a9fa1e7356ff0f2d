"""Checking a region's real arguments against those that its kernel was planned for.

Dynamo guards the graph's inputs, but what lies between them is only predicted. If a prediction
turns out wrong, or a symbolic number has a value that the kernel refuses, torch's own ops run.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from cudnn_act.arrays import torch_internals
from cudnn_act.support.caches import Memo
from cudnn_act.torch.compiler import layouts, log
from cudnn_act.torch.compiler.launchers import Launcher
from cudnn_act.torch.compiler.metadata import example
from cudnn_act.torch.compiler.regions import Region


def unfused(
    nodes: Sequence[Node], args: Sequence[Node], results: Sequence[Node | None]
) -> Launcher:
    """A function of ``args`` that runs the nodes themselves. Few are ever called, so it is lazy."""

    @functools.cache
    def build() -> Callable[..., Any]:
        graph = Graph()
        new = {node: graph.placeholder(node.name) for node in args}
        for node in nodes:
            new[node] = graph.node_copy(node, new.__getitem__)
        graph.output(tuple(node and new[node] for node in results))
        return GraphModule(torch.nn.Module(), graph).forward

    return lambda *values: build()(*values)


def checking_tensors(
    region: Region, kernel: Launcher, torchs: Launcher, args: Sequence[Node]
) -> Launcher:
    """``kernel``, if each tensor has its example's dtype and memory order, and else ``torchs``.

    Those also run under a tracer or a transform.
    """
    expected = {
        n: (value.dtype, value.requires_grad, layouts.order_of(value))
        for n, (node, value) in enumerate(zip(args, map(example, args), strict=True))
        if isinstance(value, torch.Tensor) and not _is_fixed_by_dynamo(node, region)
    }
    places, chosen = tuple(expected), Memo[object, Launcher](256)
    whole = layouts.order_of(example(region.largest)).ones
    is_planned_untracked = not region.needs_gradient

    def choose(seen: Sequence[tuple[Any, ...]]) -> Launcher:
        for place, (dtype, is_tracked, shape, strides) in zip(places, seen, strict=True):
            planned, may_be_tracked, order = expected[place]
            found = layouts.order(shape, strides)
            if found.ones != whole:  # what is broadcast has no say in that
                found = found._replace(is_channels_last=order.is_channels_last)
            if dtype is not planned or found != order or (is_tracked and not may_be_tracked):
                log.left(region.shown, f"{args[place]} is not as torch predicted", " in this call")
                return torchs
        return kernel

    def fused(*values: Any) -> object:
        if torch_internals.is_transformed() or (is_planned_untracked and _is_tracked(values)):
            return torchs(*values)
        seen = tuple(
            [((t := values[n]).dtype, t.requires_grad, t.shape, t.stride()) for n in places]
        )
        return (chosen.get(seen) or chosen.remember(seen, choose(seen)))(*values)

    return fused


def _is_tracked(values: Sequence[object]) -> bool:
    """A function's backward graph is traced without autograd, but double backward runs it with."""
    return torch.is_grad_enabled() and any(getattr(v, "requires_grad", False) for v in values)


def _is_fixed_by_dynamo(node: Node, region: Region) -> bool:
    sizes = (*example(node).shape, *example(node).stride())
    return node in region.analysis.checked and all(isinstance(size, int) for size in sizes)


def checking_autocast(kernel: Launcher, torchs: Launcher, device: str) -> Launcher:
    """For a region whose mix of dtypes torch refuses, unless autocast converts them."""
    return lambda *values: (kernel if torch.is_autocast_enabled(device) else torchs)(*values)


def checking_numbers(kernel: Launcher, torchs: Launcher, places: slice, largest: float) -> Launcher:
    """For a region whose arguments at these places are numbers that only the call reveals.

    torch computes ``celu`` with an infinite alpha, which our op refuses. It may also refuse a
    number above ``largest``, which a kernel would take.
    """

    def fused_with_numbers(*values: Any) -> object:
        if not any(largest < abs(number) < math.inf for number in values[places]):
            try:
                return kernel(*values)
            except ValueError:  # numbers are checked before anything is written
                pass
        return torchs(*values)

    return fused_with_numbers
