"""Grouping steps into kernels."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

from cudnn_act.onnx.steps import FusedRegion, Step, Tensor

#: Compile time grows faster than a kernel's length, and one this long no longer waits for memory.
_MAX_FLOPS = 600

#: A kernel takes at most 64 arrays, of which one only gives the result its dtype.
_MAX_ARRAYS = 63

#: Every step counts for this much at least, since moves and selections are not FLOPs.
_MIN_FLOPS = 3


class _Region:
    """Steps with one output among them, collected from the last to the first."""

    def __init__(self, last: Step) -> None:
        self.steps: list[Step] = []
        self._arithmetic = last.arithmetic
        self._flops = 0
        self._arrays: set[Tensor] = set()
        self.add(last)

    def has_room_for(self, step: Step) -> bool:
        return (
            step.arithmetic == self._arithmetic
            and self._flops + step.flops() <= _MAX_FLOPS
            and len(self._arrays_with(step)) <= _MAX_ARRAYS
        )

    def add(self, step: Step) -> None:
        self.steps.append(step)
        self._flops += max(step.flops(), _MIN_FLOPS)
        self._arrays = self._arrays_with(step)

    def _arrays_with(self, step: Step) -> set[Tensor]:
        return self._arrays - {step.output} | {t for t in step.inputs if not is_number(t)}


def is_number(tensor: Tensor) -> bool:
    """Such a constant is passed as a run-time number, so its value compiles nothing."""
    return tensor.data is not None and tensor.data.ndim == 0 and tensor.dtype.kind != "b"


def kernels(
    steps: Sequence[Step], outputs: Collection[Tensor], stored: Collection[Tensor]
) -> list[FusedRegion]:
    """The kernels for ``outputs``, in order. A step joins a region that has all its readers."""
    regions = []
    readers: dict[Tensor, set[_Region]] = collections.defaultdict(set)
    for step in reversed(steps):
        homes = readers.pop(step.output, set())
        if not homes and step.output not in outputs:
            continue
        region = homes.pop() if len(homes) == 1 and step.output not in stored else None
        if region and region.has_room_for(step):
            region.add(step)
        else:
            regions.append(region := _Region(step))
        for tensor in step.inputs:
            readers[tensor].add(region)
    return [FusedRegion(region.steps[::-1]) for region in reversed(regions)]
