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
#: The same two limits for the sums of a row kernel, in work-groups and in rows.
_ENOUGH_GROUPS, _LEAST_ROWS = 1024, 16


class Tuning(NamedTuple):
    """How a kind of device likes its work."""

    #: The size of a vector of ``real``.
    vector_bytes: int
    #: Work-items per group. Left to choose, PoCL compiles again for each size that it picks, and
    #: every driver has to pick 1 for a prime count.
    group: int
    #: Whether a group's work-items run one after another, not side by side.
    on_cpu: bool
    #: The work-items that share a row.
    team: int

    def lanes(self, precision: Precision) -> int:
        return self.vector_bytes * 8 // precision.width


CPU = Tuning(vector_bytes=64, group=256, on_cpu=True, team=1)
GPU = Tuning(vector_bytes=16, group=256, on_cpu=False, team=64)


class Geometry(NamedTuple):
    items: int
    #: The kernel's ``Geometry``; see operands.cl.
    table: bytes


def parts(layout: Layout) -> int:
    terms = layout.size // layout.kept
    return max(min(_ENOUGH_TOTALS // layout.kept, terms // _LEAST_SHARE, _MOST_PARTS), 1)


def configure(task: Task, tuning: Tuning) -> Geometry:
    if task.program.is_rowwise:
        return _of_rows(task)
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
    fields = [elements, across, layout.kept, places, parts, steps, share, *strides]
    return Geometry(places * parts, _table(layout, fields, groups))


def row_parts(groups: int, rows: int) -> int:
    return min(ceil_div(_ENOUGH_GROUPS, groups), rows // _LEAST_ROWS)


def _of_rows(task: Task) -> Geometry:
    """``items`` counts work-groups here. Without sums, each has a row of its own."""
    layout, (groups, rows) = task.layout, task.rows
    parts, (last, *outer) = task.parts if layout.sums else rows, range(len(layout.shape))[::-1]
    fields = [layout.shape[-1], 0, layout.kept, groups, parts, rows, ceil_div(rows, parts), 0, 0]
    return Geometry(groups * parts, _table(layout, fields, [[last], outer]))


def _table(layout: Layout, fields: list[int], groups: list[list[int]]) -> bytes:
    """``fields``, and then each operand's walks along each group of axes."""
    walks = [_walk(layout, operand, axes) for operand in layout.operands for axes in groups]
    fields.append(depth := max(map(len, walks)))
    for walk in walks:
        for size, stride in walk + [(1, 0)] * (depth - len(walk)):
            shift = (size - 1).bit_length()
            fields += [size, ceil_div(1 << 63 + shift, size), shift, stride % (1 << 64)]
    return struct.pack(f"={len(fields)}Q", *fields)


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
