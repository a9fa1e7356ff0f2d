"""What a row kernel is given: its signature, its job, and a tile's place in memory.

``describe`` writes the job in Python, and the code from ``row_kernel.py`` reads it through
``Tile``. That module's docstring explains the words.
"""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from cudnn_act.backends.base import Task
from cudnn_act.backends.cpu.builder import Function, Record, Word, WordLike, flatten, words
from cudnn_act.backends.cpu.instructions import CHAINS
from cudnn_act.backends.cpu.jit import Target
from cudnn_act.backends.cpu.job import ITEM, SUM_ITEMS, Image, Job, whole_lines
from cudnn_act.backends.cpu.kernel import BYTES_AHEAD
from cudnn_act.formula.phases import ACCUMULATORS, ROW_BLOCK, SEGMENT, Schedule, schedule
from cudnn_act.formula.program import Program
from cudnn_act.support.dtypes import DType
from cudnn_act.support.sizes import ceil_div

#: A row of float32 that is this long still fits the second or third cache level.
LONGEST_ROW = 16 * ROW_BLOCK
MOST_ROWS_IN_A_TILE = 32
#: The rows that the accumulators have room for. Were this a power of two, all the accumulators of
#: one row would fall into the same few sets of the cache.
ACCUMULATOR_ROWS = MOST_ROWS_IN_A_TILE + 2

#: The most values that one phase keeps for a later one. They take room in a cache and not in
#: registers, so there can be more than on a GPU.
_MOST_CARRIED = 4
#: The bytes of a tile's inputs and carried values, which stay in the first cache level.
_TILE_BYTES = 16 << 10
#: Prefetching a whole row that is longer than this would push the present one out of the cache.
_PREFETCHED_BYTES = 32 << 10
#: A sum over rows, such as a weight's gradient, is cut into parts that each have a row of partial
#: totals. A part usually adds up this many rows, which keeps those totals small beside the arrays.
_USUAL_SHARE = 32
#: Where that would leave fewer than ``_FEW_PARTS`` for the threads, parts shrink to this many rows.
_LEAST_SHARE, _FEW_PARTS = 4, 4


class RowSignature(NamedTuple):
    """All that a row kernel depends on. Its last ``sums`` operands are sums over rows."""

    program: Program
    dtypes: tuple[DType, ...]
    per_row: tuple[bool, ...]
    #: The operands that differ from row to row, and so come from memory and not from a cache.
    streamed: frozenset[int]
    sums: int
    target: Target

    @classmethod
    def of(cls, task: Task, target: Target) -> RowSignature:
        layout = task.layout
        dtypes = tuple(operand.dtype for operand in layout.operands)
        moving = (n for n, o in enumerate(layout.inputs + layout.outputs) if all(o.strides[-2:]))
        return cls(task.program, dtypes, task.per_row, frozenset(moving), len(layout.sums), target)

    @property
    def schedule(self) -> Schedule:
        return schedule(self.program, self.per_row, _MOST_CARRIED)

    @property
    def chains(self) -> int:
        return CHAINS


class RowJob(ctypes.Structure):
    """In memory this follows a ``Job``. Then come the ``RowOperand``s, the shape and the strides.

    A thread's scratch has four areas: the tile's statistics, the accumulators for the ends of its
    rows, the totals of one row's segments, and the carried values.
    """

    _fields_ = (
        *words("width"),
        *words("rows share tile"),  # the rows in a group with sums of its own, an item and a tile
        *words("rank"),  # the number of axes before the last
        *words("part_stride"),  # the bytes between two parts of a sum over rows
        *words("segments"),  # in one row, counting its end as one
        *words("pitch"),  # the bytes between two rows of a carried value
        *words("tiles_ahead bytes_ahead"),  # how far inputs are prefetched
        *words("accumulators totals carried"),  # where these areas start in the scratch
    )


class RowOperand(ctypes.Structure):
    _fields_ = words("slot offset")


class Tile:
    """The parameters of a step's function, which are ``call, scratch, places, count``.

    ``count`` is the number of rows. The array ``places`` has each operand's address in the first
    row, and then each operand's stride from one row to the next.
    """

    def __init__(self, f: Function, signature: RowSignature) -> None:
        call, self.scratch, places, self.count = f.parameters
        self.job = Record(RowJob, call[0] + ctypes.sizeof(Job))
        self._word, count = signature.program.precision.width // 8, len(signature.dtypes)
        self._operands = [(places[n], places[count + n]) for n in range(count)]
        f.emit(f"%uniforms = inttoptr i64 {call + 8} to ptr")

    def row(self, operand: int, row: WordLike, further: int = 0) -> Word:
        """The address of an operand's row number ``row + further``."""
        first, step = self._operands[operand]
        return first + step * row + step * further

    def statistic(self, number: int, row: Word) -> Word:
        """The address of a row's statistic. The same statistic of the next row follows it."""
        return self.scratch + (row + number * MOST_ROWS_IN_A_TILE) * self._word


def parts(groups: int, rows: int, width: int) -> int:
    """``Backend.row_parts``."""
    by_rows = max(rows // _USUAL_SHARE, min(rows // _LEAST_SHARE, _FEW_PARTS // groups))
    return min(ceil_div(SUM_ITEMS, groups), rows * width // ITEM, by_rows)


def describe(task: Task, schedule: Schedule, threads: int, **fields: int) -> Image:
    """The job, for at most ``threads`` threads, with the ``fields`` that its kernel decides."""
    layout, word = task.layout, task.program.precision.width // 8
    (*outer, width), (groups, rows) = layout.shape, task.rows
    per_column = sum(each.strides[-1] for each in layout.inputs if any(each.strides[:-1]))
    row_bytes = width * max(per_column + schedule.carried * word, 1)
    tile = max(min(_TILE_BYTES // row_bytes, MOST_ROWS_IN_A_TILE), 1)
    tile = tile // 4 * 4 or tile  # a phase takes the last vectors of four rows together
    is_long = row_bytes > _PREFETCHED_BYTES
    if layout.sums:
        share = ceil_div(rows, task.parts)
    else:
        share = ceil_div(ceil_div(ITEM, width), tile) * tile
    parts, segments = ceil_div(rows, share), ceil_div(width, SEGMENT)
    reductions = schedule.most_reductions
    accumulators = schedule.statistics * MOST_ROWS_IN_A_TILE * word
    totals = accumulators + reductions * ACCUMULATORS * ACCUMULATOR_ROWS * word
    carried = totals + whole_lines(reductions * segments * word)
    pitch = whole_lines(width * word)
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
        RowJob,
        width=width,
        rows=rows,
        share=share,
        tile=tile,
        rank=len(outer),
        part_stride=layout.kept * word if layout.sums else 0,
        segments=segments,
        tiles_ahead=0 if is_long else 1,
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
