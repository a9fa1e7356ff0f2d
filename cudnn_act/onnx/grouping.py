"""Grouping assignments into kernels."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

from cudnn_act.onnx.assignments import Assignment, FusedGroup, Tensor

#: Compile time grows faster than a kernel's length, and one this long no longer waits for memory.
_MAX_FLOPS = 600

#: A kernel takes at most 64 arrays, of which one only gives the result its dtype.
_MAX_ARRAYS = 63

#: Every assignment counts for this much at least, since moves and selections are not FLOPs.
_MIN_FLOPS = 3


class _Group:
    """Assignments with one output among them, collected from the last to the first."""

    def __init__(self, last: Assignment) -> None:
        self.assignments: list[Assignment] = []
        self._arithmetic = last.arithmetic
        self._flops = 0
        self._arrays: set[Tensor] = set()
        self.add(last)

    def has_room_for(self, assignment: Assignment) -> bool:
        return (
            assignment.arithmetic == self._arithmetic
            and self._flops + assignment.flops() <= _MAX_FLOPS
            and len(self._arrays_with(assignment)) <= _MAX_ARRAYS
        )

    def add(self, assignment: Assignment) -> None:
        self.assignments.append(assignment)
        self._flops += max(assignment.flops(), _MIN_FLOPS)
        self._arrays = self._arrays_with(assignment)

    def _arrays_with(self, assignment: Assignment) -> set[Tensor]:
        read = {tensor for tensor in assignment.inputs if not is_number(tensor)}
        return self._arrays - {assignment.output} | read


def is_number(tensor: Tensor) -> bool:
    """Such a constant is passed as a run-time number, so its value compiles nothing."""
    return tensor.data is not None and tensor.data.ndim == 0 and tensor.dtype.kind != "b"


def kernels(
    assignments: Sequence[Assignment], outputs: Collection[Tensor], stored: Collection[Tensor]
) -> list[FusedGroup]:
    """The kernels for ``outputs``, in order. An assignment joins the group of all its readers."""
    groups = []
    readers: dict[Tensor, set[_Group]] = collections.defaultdict(set)
    for assignment in reversed(assignments):
        homes = readers.pop(assignment.output, set())
        if not homes and assignment.output not in outputs:
            continue
        group = homes.pop() if len(homes) == 1 and assignment.output not in stored else None
        if group and group.has_room_for(assignment):
            group.add(assignment)
        else:
            groups.append(group := _Group(assignment))
        for tensor in assignment.inputs:
            readers[tensor].add(group)
    return [FusedGroup(group.assignments[::-1]) for group in reversed(groups)]
