"""Whether a region is worth its call, and whether autograd can afford it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from torch.fx import Node

from cudnn_act.arrays import torch_internals
from cudnn_act.torch.compiler.metadata import elements, example, hint, storage
from cudnn_act.torch.compiler.regions import Region
from cudnn_act.torch.compiler.steps import Step
from cudnn_act.torch.functions import Saves

#: The host's time for one of our calls, without and with autograd, in calls of one of torch's ops.
_OURS, _OURS_WITH_AUTOGRAD = 3, 10


class Costs(NamedTuple):
    #: How many elements the device adds in the time that the host takes to call one of torch's ops.
    elements_per_call: int
    #: Whether every op takes as long as an addition, because memory is all that it waits for.
    is_memory_bound: bool


#: A GPU's row is an estimate from an H100's bandwidth and 4 us for a call. It is not measured.
COSTS = {"cpu": Costs(4_000, False), "cuda": Costs(1_000_000, True)}


def least_elements(region: Region) -> float:
    """The size from which fusing is faster. The fused kernel is taken to cost one addition."""
    costs, steps = COSTS[example(region.last).device.type], region.computed
    spared_passes = sum(1 if costs.is_memory_bound else step.row.cost for step in steps) - 1
    extra_calls = (_OURS_WITH_AUTOGRAD if region.needs_gradient else _OURS) - len(steps)
    return extra_calls * costs.elements_per_call / spared_passes if spared_passes > 0 else math.inf


def objection_of_autograd(region: Region, weights: Collection[object]) -> str | None:
    """Why autograd rules out fusing, if it does. A fused node saves all of the region's inputs,
    while torch's nodes save only what each op needs.

    ``weights`` has the memory of the graph's parameters, which is held in any case.
    """
    if not region.needs_gradient:
        return None
    own = [step.target for step in region.steps]  # which the kernel leaves as they are
    saved = [region.original(node) for step in region.computed for node in _saved_by(step)]
    for node in (*region.tensors, *(each for each in saved if each in region.results)):
        if node not in own and region.analysis.may_be_overwritten(node, region.last):
            return f"its gradient would need {node.name}, which may be overwritten"
    # A result does not count, because the next op may well save it too.
    theirs = {_memory(region, n): _bytes(region, n) for n in saved if n not in region.results}
    ours = {_memory(region, node): node for node in region.tensors}
    held = {memory for memory in (*ours, *theirs) if memory in weights}
    held |= {m for m, node in ours.items() if _is_small_leaf(region, node)}
    if sum(_bytes(region, node) for m, node in ours.items() if m not in held) > sum(
        size for memory, size in theirs.items() if memory not in held
    ):
        return "it would save more for the backward pass than torch does"
    return None


def _saved_by(step: Step) -> Iterator[Node]:
    if not example(step.node).requires_grad:
        return
    saves, tensors = step.row.saves, step.tensors
    wanted = [example(node).requires_grad for node in tensors]
    if saves.is_result(step.call.in_place):
        yield step.node
    elif saves is Saves.FACTORS and len(tensors) == 2:
        yield from (node for node, other in zip(tensors, wanted[::-1], strict=True) if other)
    elif saves is Saves.DIVISOR and len(tensors) == 2:
        yield from tensors[not wanted[1] :]
    elif saves in (Saves.INPUTS, Saves.RESULT_IF_IN_PLACE):
        yield from tensors
    elif step.call.name in ("where", "masked_fill"):
        yield from (node for node in tensors if not example(node).is_floating_point())


def _memory(region: Region, node: Node) -> object:
    """Views of one tensor keep the same memory alive."""
    return node if node in region.nodes else storage(node)


def _bytes(region: Region, node: Node) -> int:
    value = example(node)
    own = elements(node) * value.itemsize
    return int(own if node in region.nodes else hint(value.untyped_storage().nbytes()) or own)


def _is_small_leaf(region: Region, node: Node) -> bool:
    """Whether it is a bias or the like. Autograd holds such a leaf in any case."""
    base = torch_internals.base_of(example(node))
    return base.is_leaf and base.requires_grad and elements(node) < elements(region.last)
