"""The sizes from which a region is worth the host's time.

Times are in microseconds. The host's are measured by ``region_cost`` in ``benchmarks/host.py``, and
a GPU's launch by ``benchmarks/gpu_call_path.py``.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from cudnn_act.torch.compiler.functions.entry import Expansion

#: The host's time for one of torch's ops and for a region. With autograd it is for both passes.
_TORCHS, _TORCHS_WITH_AUTOGRAD = 2.5, 12
_OURS, _OURS_WITH_AUTOGRAD = 8, 80
#: What dropping a result and computing it again adds to that, as a share.
_RECOMPUTING = 0.75
#: From this many elements on, writing over a dead input is faster than allocating.
WORTH_REUSING = 1 << 14


class Costs(NamedTuple):
    #: How many elements the device adds in a microsecond.
    elements: int
    #: How many bytes must be dropped for each microsecond that it costs the host.
    bytes: int
    #: The host's time for our launch of a kernel beyond that for torch's, as a share of ``_OURS``.
    launch: float
    #: Whether every op takes as long as an addition, because memory is all that it waits for.
    is_memory_bound: bool
    #: How many regions a batch or group norm counts as. It takes several passes, with small
    #: kernels in between. A GPU's queue is assumed to hide most of that.
    channel_norm: int


#: A CPU spends on dropping a tensor at most the time of one pass over it. A GPU's speed is an
#: estimate from an H100's bandwidth, and is not measured.
COSTS = {"cpu": Costs(1_000, 4_000, 0, False, 8), "cuda": Costs(250_000, 20_000, 1.25, True, 2)}


class Choice(NamedTuple):
    """Whether fusing a region saves time, and whether dropping its results is worth the time."""

    is_faster: bool
    recomputes: bool


class Thresholds(NamedTuple):
    """Each is a region's number of elements."""

    #: From here on the step gets faster by fusing it.
    for_speed: float
    #: From here on the bytes that it drops are worth all that it costs.
    for_memory: float
    #: From here on, if it is fused anyway, they are worth their recomputation.
    to_recompute: float

    @property
    def to_fuse(self) -> float:
        return min(self.for_speed, self.for_memory)

    def choice(self, elements: int) -> Choice:
        is_faster = elements >= self.for_speed
        return Choice(is_faster, elements >= (self.to_recompute if is_faster else self.for_memory))


def thresholds(
    steps: Sequence[Expansion], device: str, needs_gradient: bool, is_padded: bool, dropped: float
) -> Thresholds:
    """``dropped`` is the bytes for each element that later ops need not hold.

    The fused kernel is taken to cost one addition.
    """
    costs, passes = COSTS[device], 1 + needs_gradient
    launch = costs.launch * _OURS
    ours = (_OURS_WITH_AUTOGRAD if needs_gradient else _OURS) + passes * launch
    if any(step.is_channel_norm for step in steps):
        ours *= costs.channel_norm
    extra = ours - len(steps) * (_TORCHS_WITH_AUTOGRAD if needs_gradient else _TORCHS)
    additions = sum(min(s.cost, 1) if costs.is_memory_bound else s.cost for s in steps)
    spared = passes * (additions + is_padded - 1) / costs.elements
    again = _RECOMPUTING * _OURS_WITH_AUTOGRAD + launch
    return Thresholds(
        extra / spared if spared > 0 else math.inf,
        (max(extra, 0) + again) * costs.bytes / dropped if dropped else math.inf,
        again * costs.bytes / dropped if dropped else math.inf,
    )


def may_gain_by_a_loss(logits: Tensor) -> bool:
    """Whether a cross entropy is large enough to pay for the small ops on its labels too."""
    size = math.prod(logits.shape)
    least = _OURS_WITH_AUTOGRAD * COSTS[logits.device.type].elements
    return not isinstance(size, int) or size >= least


def most_slices(elements: int, device: str) -> int:
    """Into how many slices an output head may cut its gradient before their calls slow it down."""
    return max(1, elements // max(1, _OURS_WITH_AUTOGRAD * COSTS[device].bytes))
