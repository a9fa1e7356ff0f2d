"""The size from which a region is worth its call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from cudnn_act.torch.compiler.functions.entry import Expansion

#: The host's time for one of our calls, without and with autograd, in calls of one of torch's ops.
_OURS, _OURS_WITH_AUTOGRAD = 3, 10
#: The passes of a region that is recomputed: forward, again, and backward.
_PASSES_IN_A_STEP = 3
#: From this many elements on, writing over a dead input is faster than allocating.
WORTH_REUSING = 1 << 14


class Costs(NamedTuple):
    #: How many elements the device adds in the time that the host takes to call one of torch's ops.
    elements_per_call: int
    #: Whether every op takes as long as an addition, because memory is all that it waits for.
    is_memory_bound: bool
    #: How many of our calls a batch or group norm counts as. It takes several passes, with small
    #: kernels in between. A GPU's queue is assumed to hide most of that.
    channel_norm: int


#: A GPU's row is an estimate from an H100's bandwidth and 4 us for a call. It is not measured.
COSTS = {"cpu": Costs(4_000, False, 16), "cuda": Costs(1_000_000, True, 2)}


def may_gain_by_a_loss(logits: Tensor) -> bool:
    """Whether a cross entropy is large enough to pay for the small ops on its labels too."""
    size = math.prod(logits.shape)
    least = _OURS_WITH_AUTOGRAD * COSTS[logits.device.type].elements_per_call
    return not isinstance(size, int) or size >= least


def most_slices(elements: int, device: str) -> int:
    """Into how many slices an output head may cut its gradient before their calls slow it down."""
    return max(1, elements // max(1, 4 * _OURS_WITH_AUTOGRAD * COSTS[device].elements_per_call))


def least_elements(
    steps: Sequence[Expansion],
    device: str,
    needs_gradient: bool,
    saves_memory: bool,
    is_padded: bool,
) -> float:
    """The size from which fusing is faster. The fused kernel is taken to cost one addition.

    A region that lets a tensor be dropped is worth a call even if it spares no pass. It is then
    fused once the device takes as long for it as the host does.
    """
    costs = COSTS[device]
    spared_passes = sum(min(s.cost, 1) if costs.is_memory_bound else s.cost for s in steps) - 1
    spared_passes += is_padded
    ours = _OURS_WITH_AUTOGRAD if needs_gradient else _OURS
    if any(step.is_channel_norm for step in steps):
        ours *= costs.channel_norm
    extra_calls = ours - len(steps)
    if saves_memory:
        spared_passes = max(spared_passes, _PASSES_IN_A_STEP)
    return extra_calls * costs.elements_per_call / spared_passes if spared_passes > 0 else math.inf
