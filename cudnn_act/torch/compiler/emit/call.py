"""What the rewritten graph calls in place of a region's nodes.

Dynamo guards the graph's inputs, but what lies between them is only predicted. So each call first
checks its real arguments against those that the kernel was planned for. If they differ, the
*fallback* runs the region's original nodes.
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
from cudnn_act.torch.compiler import layouts, log, notes
from cudnn_act.torch.compiler.cut.fusion import Fusion
from cudnn_act.torch.compiler.cut.saving import Memory
from cudnn_act.torch.compiler.emit.gradient import Gradient
from cudnn_act.torch.compiler.emit.head import HeadCall
from cudnn_act.torch.compiler.emit.kernel import RegionKernel
from cudnn_act.torch.compiler.metadata import example


class RegionCall:
    """``inputs_are_guarded`` says that Dynamo checks the graph's inputs. A subgraph's are not."""

    def __init__(self, fusion: Fusion, memory: Memory, *, inputs_are_guarded: bool) -> None:
        region, args = fusion.region, fusion.draft.args
        self.fusion, self._kernel = fusion, RegionKernel(fusion)
        self._gradient = Gradient(fusion, fusion.cut, self._kernel) if fusion.cut else None
        head = fusion.head
        self.head = head and HeadCall(head, is_borrowed=memory.is_borrowed(head.logits))
        self._count = len(args)
        #: The positions of the tensors to check, and the verdict on each layout of those so far.
        self._checked = [
            args.index(node)
            for node in region.tensors
            if not (inputs_are_guarded and _is_an_input_of_fixed_size(node))
        ]
        self._verdicts = Memo[object, bool](256)
        #: Those that must not require grad, when grad mode is off and when it is on. A function's
        #: backward graph is traced without autograd, but double backward runs it with.
        untracked = [n for n in self._checked if not example(args[n]).requires_grad]
        self._untracked = untracked, untracked if self._gradient else self._checked
        #: The positions of the numbers that only a call reveals, and the largest that torch takes.
        self._scalars = list(map(args.index, region.scalars))
        dtypes = (step.dtype for step in region.steps if step.scalars)
        self._largest = min((torch.finfo(dtype).max for dtype in dtypes), default=math.inf)
        needs_autocast = any(step.needs_autocast for step in region.steps)
        self._autocast_device = example(region.last).device.type if needs_autocast else None

    def fused(self, recomputes: bool, *values: Any) -> Sequence[object]:
        """Takes the fusion's ``args``. Gives its results, and then any recomputations."""
        # A tracer or a transform has to see torch's ops.
        if (is_observed := torch_internals.is_observed()) and torch_internals.is_transformed():
            return self._fallback(*values)
        if self._autocast_device and not torch.is_autocast_enabled(self._autocast_device):
            return self._fallback(*values)
        for n in self._untracked[torch.is_grad_enabled()]:
            if values[n].requires_grad:
                self._say_unpredicted(n)
                return self._fallback(*values)
        own = values[: self._count]
        if grouped := self._kernel.grouped:
            own = tuple(
                [self._kernel.in_groups(v) if n in grouped else v for n, v in enumerate(own)]
            )
        try:
            launched = self._kernel.launch(own, lambda: self._fits(values), is_observed)
        except ValueError:
            if not self._scalars:
                raise
            launched = None  # our op has refused a number, as `celu` does an infinite alpha
        if launched is None:
            return self._fallback(*values)
        return self._gradient.track(own, *launched, recomputes) if self._gradient else launched[0]

    def _fits(self, values: Sequence[Any]) -> bool:
        if any(self._largest < abs(values[n]) < math.inf for n in self._scalars):
            return False
        seen = tuple([((t := values[n]).dtype, t.shape, t.stride()) for n in self._checked])
        if (verdict := self._verdicts.get(seen)) is None:
            verdict = all(self._is_as_predicted(n, values[n]) for n in self._checked)
            self._verdicts.remember(seen, verdict)
        return verdict

    def _is_as_predicted(self, position: int, tensor: torch.Tensor) -> bool:
        region, node = self.fusion.region, self.fusion.draft.args[position]
        predicted = example(node)
        order, found = layouts.order_of(predicted), layouts.order_of(tensor)
        if found.ones != layouts.order_of(example(region.largest)).ones:
            found = found._replace(is_channels_last=order.is_channels_last)  # it is broadcast
        if tensor.dtype is not predicted.dtype or found != order:
            self._say_unpredicted(position)
            return False
        return True

    def _say_unpredicted(self, position: int) -> None:
        reason = f"in this call, {self.fusion.draft.args[position]} is not as torch predicted"
        notes.say([log.left(self.fusion.region.shown, reason)])

    @functools.cached_property
    def _fallback(self) -> Callable[..., Sequence[object]]:
        """Few calls ever need it, so it is only built then."""
        fusion, graph = self.fusion, Graph()
        new = {node: graph.placeholder(node.name) for node in fusion.args}
        for node in fusion.nodes:
            new[node] = graph.node_copy(node, new.__getitem__)
        graph.output((*map(new.get, fusion.results), *[None] * len(fusion.recomputable)))
        return GraphModule(torch.nn.Module(), graph).forward


def _is_an_input_of_fixed_size(node: Node) -> bool:
    sizes = (*example(node).shape, *example(node).stride())
    return node.op == "placeholder" and all(isinstance(size, int) for size in sizes)
