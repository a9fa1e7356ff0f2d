"""Dealing a rowwise task out to work items, in the form that its kernel reads.

An item is a run of consecutive rows. The kernel takes them a *tile* at a time: as many as stay in
the first cache level from one phase to the next. The statistics of a tile's rows fill vectors.
"""

from __future__ import annotations

import ctypes

from cudnn_act.backends.base import Task
from cudnn_act.backends.cpu.builder import flatten, words
from cudnn_act.backends.cpu.job import ITEM, SUM_ITEMS, Image, Job
from cudnn_act.backends.cpu.kernel import BYTES_AHEAD
from cudnn_act.formula.phases import ACCUMULATORS, ROW_BLOCK, SEGMENT, Schedule
from cudnn_act.support.sizes import ceil_div

#: A row of float32 that is this long still fits the second or third cache level.
LONGEST_ROW = 16 * ROW_BLOCK
MOST_ROWS_IN_A_TILE = 32
#: With room for a power of two, all of a row's accumulators would share a few sets of the cache.
ACCUMULATOR_ROWS = MOST_ROWS_IN_A_TILE + 2

_TILE_BYTES = 16 << 10
#: Prefetching a whole row that is longer than this would push the present one out of the cache.
_PREFETCHED_BYTES = 32 << 10
#: A part of a sum has this many rows, which keeps the scratch small beside the arrays. To have a
#: few parts at all, it may have fewer.
_USUAL_SHARE, _LEAST_SHARE, _FEW_PARTS = 32, 4, 4


class Rows(ctypes.Structure):
    """Memory holds a ``Job``, this header, one ``RowOperand`` per operand, the shape and strides.

    ``rows`` is the number in each group that has sums of its own, and ``share`` that in a part.
    A thread's scratch starts with its statistics, and the fields of the second line are offsets in
    it. Carried rows lie ``pitch`` bytes apart. Inputs are prefetched a tile or some bytes ahead.
    """

    _fields_ = (
        *words("width rows share tile rank part_stride segments pitch rows_ahead bytes_ahead"),
        *words("accumulators totals carried"),
    )


class RowOperand(ctypes.Structure):
    _fields_ = words("slot offset")


def parts(groups: int, rows: int, width: int) -> int:
    by_rows = max(rows // _USUAL_SHARE, min(rows // _LEAST_SHARE, _FEW_PARTS // groups))
    return min(ceil_div(SUM_ITEMS, groups), rows * width // ITEM, by_rows)


def describe(task: Task, schedule: Schedule, threads: int, **fields: int) -> Image:
    """The job, for at most ``threads`` threads, with the ``fields`` that its kernel decides."""
    layout, word = task.layout, task.program.precision.width // 8
    (*outer, width), (groups, rows) = layout.shape, task.rows
    along_rows = sum(each.strides[-1] for each in layout.inputs if any(each.strides[:-1]))
    row_bytes = width * max(along_rows + schedule.carried * word, 1)
    tile = max(min(_TILE_BYTES // row_bytes, MOST_ROWS_IN_A_TILE), 1)
    tile = tile // 4 * 4 or tile  # the ends of four rows are taken together
    is_long = row_bytes > _PREFETCHED_BYTES
    if layout.sums:
        share = ceil_div(rows, task.parts)
    else:
        share = ceil_div(ceil_div(ITEM, width), tile) * tile
    parts, segments = ceil_div(rows, share), ceil_div(width, SEGMENT)
    reductions = schedule.most_reductions
    accumulators = schedule.statistics * MOST_ROWS_IN_A_TILE * word
    totals = accumulators + reductions * ACCUMULATORS * ACCUMULATOR_ROWS * word
    carried = totals + _in_lines(reductions * segments * word)
    pitch = _in_lines(width * word)
    job = flatten(
        Job,
        **fields,
        **dict.fromkeys(("extents", "cut_by", "lengths", "total_steps"), [0] * 3),
        whole_items=1,
        threads=min(threads, groups * parts),
        items=groups * parts,
        parts=parts,
        scratch=carried + schedule.carried * tile * pitch,
    )
    job += flatten(
        Rows,
        width=width,
        rows=rows,
        share=share,
        tile=tile,
        rank=len(outer),
        part_stride=layout.kept * word if layout.sums else 0,
        segments=segments,
        rows_ahead=0 if is_long else 1,
        bytes_ahead=BYTES_AHEAD if is_long else 0,
        accumulators=accumulators,
        totals=totals,
        carried=carried,
        pitch=pitch,
    )
    for operand in layout.operands:
        job += flatten(RowOperand, slot=operand.slot, offset=operand.offset)
    strides = [step for operand in layout.operands for step in operand.strides[:-1]]
    return Image([*job, *outer, *strides], [], [])


def _in_lines(size: int) -> int:
    return ceil_div(size, 64) * 64
