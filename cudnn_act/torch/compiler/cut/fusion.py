"""The record of all that has been decided about one region."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch.fx import Node

from cudnn_act.torch.compiler import cost_model
from cudnn_act.torch.compiler.cut import placing, saving
from cudnn_act.torch.compiler.cut.drafts import Draft
from cudnn_act.torch.compiler.cut.placing import Destination
from cudnn_act.torch.compiler.cut.saving import Cut, Memory
from cudnn_act.torch.compiler.functions.entry import Objection
from cudnn_act.torch.compiler.group.heads import Head
from cudnn_act.torch.compiler.group.regions import Region
from cudnn_act.torch.compiler.metadata import elements, example


class NoGain(Objection):
    """The region's parts would gain no more than the whole, so they are not tried."""


@dataclass(eq=False)
class Fusion:
    region: Region
    #: What it computes, where it writes that, and what it saves if it needs a gradient.
    draft: Draft
    destination: Destination
    cut: Cut | None
    #: The nodes whose values its call gives. A padding takes the place of the region's result.
    results: list[Node]
    thresholds: cost_model.Thresholds
    #: If it ends in a loss, the output head that makes its logits.
    head: Head | None

    @property
    def nodes(self) -> list[Node]:
        """All that its call replaces."""
        return [step.node for step in self.region.steps] + self._pads

    @property
    def shown(self) -> list[Node]:
        """The nodes by which the log knows it."""
        return self.region.shown + self._pads

    @property
    def _pads(self) -> list[Node]:
        return self.results if self.destination.padding else []

    @property
    def args(self) -> list[Node]:
        """The kernel's arguments, and then those that only torch's ops would need."""
        return [*self.draft.args, *self.region.others]

    @property
    def elements(self) -> int | torch.SymInt:
        return math.prod(example(self.region.largest).shape)

    @property
    def recomputable(self) -> list[tuple[Node, list[Node]]]:
        """Each result that need not be held, with the later ops that would save it."""
        by_number = dict(zip(self.draft.results, self.results, strict=True))
        return [(by_number[n], ops) for n, ops in self.cut.consumers.items()] if self.cut else []

    @property
    def remarks(self) -> list[str]:
        """What is special about its kernel, for the log."""
        template, overwrites, padding, _ = self.destination
        remarks = [f"as {name}" for name in self.draft.recovered]
        return (
            remarks
            + [f"over {template.name}"] * overwrites
            + ["written into its padding"] * bool(padding)
            + ["gradient in slices"] * bool(self.head)
        )


def decide(region: Region, memory: Memory, head: Head | None, eager_rounding: bool) -> Fusion:
    """Raises an ``Objection`` if the region is better left to torch."""
    if not region.results:
        raise NoGain("nothing uses its result")
    pad, padding = placing.padding(region)
    results = [pad] if pad else region.results

    def thresholds(dropped: Iterable[Node]) -> cost_model.Thresholds:
        size = sum(elements(node) * example(node).itemsize for node in dropped)
        found = cost_model.thresholds(
            region.computed,
            example(region.last).device.type,
            region.needs_gradient,
            is_padded=bool(pad),
            dropped=size / max(elements(region.largest), 1),
        )
        if found.to_fuse == math.inf:
            raise NoGain(
                "a kernel would neither spare a pass over memory nor let a tensor be dropped"
            )
        return found

    thresholds(filter(memory.consumers, results if region.needs_gradient else ()))  # at best
    destination = placing.destination(region, padding)
    # Autograd saves the tensors in this order. For `checkpoint`, it must not follow strides.
    tensors = region.tensors if region.needs_gradient else [destination.template, *region.tensors]
    draft = Draft(region, [*dict.fromkeys(tensors), *region.scalars], eager_rounding)
    cut = (
        saving.cut(draft, memory, results, head and head.logits) if region.needs_gradient else None
    )
    pairs = zip(draft.results, results, strict=True)
    least = thresholds(node for number, node in pairs if cut and number in cut.consumers)
    return Fusion(region, draft, destination, cut, results, least, head)
