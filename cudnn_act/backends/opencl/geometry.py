"""Dealing a layout out to work-items, and the table that tells a kernel of it."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import NamedTuple

from cudnn_act.backends.base import Task
from cudnn_act.backends.layout import Layout, Operand
from cudnn_act.formula.precision import Precision
from cudnn_act.support.sizes import ceil_div

#: Totals that fill a large GPU. A constant, so that ``parts`` depends on the layout alone.
_ENOUGH_TOTALS = 1 << 17
#: A part has at least this many terms, which keeps the scratch small beside the arrays.
_LEAST_SHARE = 256
#: One work-item adds up all the parts of a total.
_MOST_PARTS = 4096


class Tuning(NamedTuple):
    """How a kind of device likes its work."""

    #: The size of a vector of ``real``.
    vector_bytes: int
    #: Work-items per group. Left to choose, PoCL compiles again for each size that it picks, and
    #: every driver has to pick 1 for a prime count.
    group: int
    #: Whether a group's work-items run one after another, not side by side.
    on_cpu: bool

    def lanes(self, precision: Precision) -> int:
        return self.vector_bytes * 8 // precision.width


CPU = Tuning(vector_bytes=64, group=256, on_cpu=True)
GPU = Tuning(vector_bytes=16, group=256, on_cpu=False)


class Geometry(NamedTuple):
    items: int
    #: The kernel's ``Geometry``; see operands.cl.
    table: bytes


def parts(layout: Layout) -> int:
    terms = layout.size // layout.kept
    return max(min(_ENOUGH_TOTALS // layout.kept, terms // _LEAST_SHARE, _MOST_PARTS), 1)


def configure(task: Task, tuning: Tuning) -> Geometry:
    program, layout, parts = task[:3]
    across = layout.summed[-1]
    elements = layout.size // layout.kept if across else layout.kept
    vectors, rows = ceil_div(elements, tuning.lanes(program.precision)), layout.size // elements
    places, steps = (rows, vectors) if across else (vectors, rows)
    share = ceil_div(steps, parts)
    # Parts that run side by side take a row's vectors in turn. Otherwise each takes a block.
    strides = (1, parts) if across and not tuning.on_cpu else (share, 1)

    inward_out = range(len(layout.shape))[::-1]
    groups = [[a for a in inward_out if layout.summed[a] == kind] for kind in (across, not across)]
    walks = [_walk(layout, operand, axes) for operand in layout.operands for axes in groups]
    depth = max(map(len, walks))
    fields = [elements, across, layout.kept, places, parts, steps, share, *strides, depth]
    for walk in walks:
        for size, stride in walk + [(1, 0)] * (depth - len(walk)):
            shift = (size - 1).bit_length()
            fields += [size, ceil_div(1 << 63 + shift, size), shift, stride % (1 << 64)]
    return Geometry(places * parts, struct.pack(f"={len(fields)}Q", *fields))


def _walk(layout: Layout, operand: Operand, axes: Iterable[int]) -> list[tuple[int, int]]:
    """Sizes and strides along ``axes``, innermost first, merged wherever this operand allows."""
    walk: list[tuple[int, int]] = []
    for axis in axes:
        size, stride = layout.shape[axis], operand.strides[axis]
        if walk and stride == walk[-1][0] * walk[-1][1]:
            walk[-1] = walk[-1][0] * size, walk[-1][1]
        else:
            walk.append((size, stride))
    return walk or [(1, 0)]
