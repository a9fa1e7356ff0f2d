"""Cutting a layout into tiles and work items, in the form that the runtime reads.

A tile is up to three innermost axes, of which only the outermost may be cut short. An operand that
is contiguous over a tile is used where it lies; any other is staged through a buffer that stays in
the L1 cache, and a broadcast one is staged again only when its address changes.

An NHWC operand beside NCHW ones needs many rows at a time, or most of each cache line would go
unused. If those rows are long, the tile is cut along both of its axes, and is run row by row.
"""

from __future__ import annotations

import array
import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple

from cudnn_act.backends.cpu import sliding_windows, transposing
from cudnn_act.backends.cpu.builder import flatten, words
from cudnn_act.backends.cpu.kernel import MAX_STEP, Signature
from cudnn_act.backends.layout import SQUARE_SIDE, Layout, Operand, is_contiguous
from cudnn_act.support.sizes import ceil_div, later

TILE_RANK = 3
#: Room after each buffer: for a padded last vector, and for splats that write whole vectors.
SLACK = MAX_STEP * 8

_STAGING_BYTES = 24 * 1024
#: Tiles are sized for loads of this many elements on any machine, so that sums do not depend on it.
_NOMINAL_WIDTH = 16
#: The elements of one work item: enough to hide fetching it, few enough to balance threads. It is
#: also the least that torch gives a thread, so both cut an array into the same shares.
ITEM = 1 << 15
#: The same for sums, where each item ends by folding its accumulators.
_SUM_ITEM = 1 << 16
#: The most elements in a tile that has staged operands.
_STAGED_TILE = 1 << 14
#: Rows with gaps are read in place from this length on. Shorter ones are gathered many at a time.
_LONG_ROW = 256
#: The columns of a tile that is run row by row, and the bytes of all its transposed operands.
#: With a power of two for the columns, all rows of a buffer would share a few sets of the L1 cache.
_COLUMNS, _TRANSPOSED_BYTES = 7 * MAX_STEP, 56 * 1024
#: Sums are dealt out to about this many items, whatever the thread count, so their bits repeat.
SUM_ITEMS = 64

_PerAxis = ctypes.c_int64 * TILE_RANK


class Array(ctypes.Structure):
    """One operand. A sum's ``buffer`` holds float64 accumulators, one per element of a tile."""

    _fields_ = (
        *words("slot offset size staged buffer"),
        ("strides", _PerAxis),
        ("extents", _PerAxis),  # those of the buffer
        *words("windows"),  # the address of a broadcast input's table, or 0
        *words("transposer"),  # the address of the code that stages a skinny operand, or 0
        *words("outer_strides"),  # the address of one stride per outer axis
        # For sums: the kernel that narrows totals, their size, and the bytes between parts.
        *words("narrow total_size part_stride"),
    )


class Job(ctypes.Structure):
    """A task. Tiles are numbered through the outer axes, the summed ones running fastest.

    Item ``i`` covers part ``i % parts`` of group ``i // parts``, a group being the tiles that add
    to the same totals. Without sums there is one group, and the parts just share out the work.

    A row kernel has no tiles. It runs ``whole_items`` by itself, and its job has no ``arrays``.
    """

    _fields_ = (
        *words("kernel lanes step uniforms_size streaming threads whole_items"),
        *words("arrays inputs first_sum operands scratch totals"),
        *words("items parts group_tiles part_tiles"),
        *words("outer_rank outer_shape by_rows"),
        ("extents", _PerAxis),
        ("cut_by", _PerAxis),  # the outer axis that cuts each axis of a tile, or -1
        ("lengths", _PerAxis),  # before that cut
        ("total_steps", _PerAxis),  # elements between totals along each axis; 0 if summed
    )


class Image(NamedTuple):
    """A job, its arrays and its lists in one row of words, before the row has an address."""

    words: list[int]
    #: The positions of the words that count bytes from the start of the row.
    links: list[int]
    #: Each table of windows, with the position of the word that is to point at it.
    tables: list[tuple[int, array.array[int]]]

    def load(self) -> Job:
        """The job keeps the row alive, and the caller the tables."""
        row = array.array("q", self.words)
        start, _ = row.buffer_info()
        for position in self.links:
            row[position] += start
        for position, table in self.tables:
            row[position], _ = table.buffer_info()
        return Job.from_buffer(row)


class Tiling:
    def __init__(self, layout: Layout) -> None:
        self.layout, self.by_rows = layout, False
        axis = None if layout.sums else layout.crossing
        if axis is None or not self._cut_into_rows(axis):
            budget = ITEM if all(map(layout.is_dense, layout.operands)) else _STAGED_TILE
            room = _STAGING_BYTES
            if axis is not None:
                budget, room = ITEM, _TRANSPOSED_BYTES
            self._cut_to(budget)
            while budget > 2 * MAX_STEP and self._staging_bytes() > room:
                self._cut_to(budget := budget // 2)
        layout, cut = self.layout, self.cut
        shape, summed = layout.shape, layout.summed
        #: The inputs that are broadcast within a tile.
        self.windowed = frozenset(n for n, o in enumerate(layout.inputs) if 0 in o.strides[cut:])
        #: Outer axes, outermost first, with a tile's steps along each, and the count of tiles.
        self.outer = sorted(range(cut + 1 + self.by_rows), key=lambda axis: summed[axis])
        self.steps = [self.extents[a - cut] if a >= cut else 1 for a in self.outer]
        self.counts = [ceil_div(shape[a], n) for a, n in zip(self.outer, self.steps, strict=True)]
        tiles = math.prod(self.counts)
        self.groups = 1
        if layout.sums:
            self.groups = math.prod(
                n for a, n in zip(self.outer, self.counts, strict=True) if not summed[a]
            )
        self.group_tiles = tiles // self.groups

    def _cut_into_rows(self, axis: int) -> bool:
        layout = self.layout
        is_next = axis == len(layout.shape) - 2
        if layout.shape[-1] <= (_COLUMNS if is_next else MAX_STEP):
            return False
        across = sum(o.size for o in layout.operands if o.strides[-1] not in (0, o.size))
        rows, columns = _TRANSPOSED_BYTES // (across * _COLUMNS) // 8 * 8, _COLUMNS
        if layout.skinny:
            rows = layout.shape[axis]
            columns = _STAGING_BYTES // (across * rows) // MAX_STEP * MAX_STEP
        elif layout.shape[axis] < 8:
            return False
        if not (rows and columns):
            return False
        self.layout, self.by_rows, self.cut = layout.turned(axis), True, len(layout.shape) - 2
        self.extents = [min(rows, layout.shape[axis]), columns]
        self.size = math.prod(self.extents)
        return True

    def _cut_to(self, budget: int) -> None:
        shape = self.layout.shape
        cut, inner = len(shape) - 1, 1
        while cut > max(0, len(shape) - TILE_RANK) and self._can_grow(cut, inner, budget):
            inner *= shape[cut]
            cut -= 1
        self.cut = cut
        self.extents = [self._chunk(shape[cut], inner, budget), *shape[cut + 1 :]]
        self.size = math.prod(self.extents)

    def _staging_bytes(self) -> int:
        layout = self.layout
        return 8 * self.size * len(layout.sums) + sum(
            math.prod(self._shrunk(o, _NOMINAL_WIDTH)) * o.size
            for o in layout.inputs + layout.outputs
            if not self._direct(o, self.cut)
        )

    def _shrunk(self, operand: Operand, width: int) -> list[int]:
        return sliding_windows.shrink(self.extents, operand.strides[self.cut :], width)

    def _can_grow(self, cut: int, inner: int, budget: int) -> bool:
        layout = self.layout
        row = inner * layout.shape[cut]
        gapped = any(
            layout.elements(o) == layout.size
            and self._direct(o, cut)
            and not self._direct(o, cut - 1)
            for o in layout.inputs + layout.outputs
        )
        return 2 * row <= budget and not (gapped and row >= _LONG_ROW)

    @staticmethod
    def _chunk(length: int, inner: int, budget: int) -> int:
        """Steps along the cut axis per tile: whole vectors if possible, to spare a tail."""
        most = budget // inner
        if length <= most:
            return length
        unit = next(1 << n for n in range(7) if (inner << n) % 64 == 0)
        return most // unit * unit or most

    def _direct(self, operand: Operand, cut: int) -> bool:
        return is_contiguous(self.layout.shape[cut:], operand.strides[cut:], operand.size)

    def _transposer(self, n: int, signature: Signature) -> int:
        """The address of the code that transposes operand ``n``, if one side of a tile is short."""
        layout, operand = self.layout, self.layout.operands[n]
        if len(self.extents) < 2 or not (operand.crosses(-2) and layout.skinny):
            return 0
        is_wide = layout.shape[-1] >= SQUARE_SIDE
        short = -2 if is_wide else -1
        if self.extents[short] != layout.shape[short]:
            return 0
        if is_wide and operand.strides[-1] != layout.shape[-2] * operand.size:
            return 0
        ways = next((k for k in range(2, SQUARE_SIDE) if k == layout.shape[short]), 0)
        skinny = transposing.Skinny(operand.size, ways, splits=is_wide == (n < len(layout.inputs)))
        return ways and transposing.transposer(skinny, signature.target).address

    def parts(self) -> int:
        wanted = min(
            ceil_div(SUM_ITEMS, self.groups),
            self.group_tiles * self.size // _SUM_ITEM,
            self.layout.size // self.layout.kept // 64,  # keeps scratch far below the input
        )
        return ceil_div(self.group_tiles, ceil_div(self.group_tiles, max(wanted, 1)))

    def describe(
        self, signature: Signature, parts: int, narrow: Sequence[int], threads: int, **fields: int
    ) -> Image:
        """The job, for at most ``threads`` threads, with the ``fields`` that its kernel decides."""
        layout = self.layout
        if not layout.sums:
            parts = ceil_div(self.group_tiles, max(ITEM // self.size, 1))
        arrays, staging = self._arrays(signature, narrow)
        totals, total_steps = self._totals()
        axes = range(self.cut, len(layout.shape))
        job = flatten(
            Job,
            **fields,
            threads=min(threads, self.groups * parts),
            lanes=signature.lanes,
            step=signature.step,
            arrays=_start_of(0),
            inputs=len(layout.inputs),
            first_sum=len(layout.inputs) + len(layout.outputs),
            operands=len(layout.operands),
            totals=staging,
            scratch=staging + (whole_lines(8 * totals) + SLACK if layout.sums else 0),
            items=self.groups * parts,
            parts=parts,
            group_tiles=self.group_tiles,
            part_tiles=ceil_div(self.group_tiles, parts),
            outer_rank=len(self.outer),
            outer_shape=_start_of(len(layout.operands)),
            by_rows=self.by_rows,
            cut_by=_padded([self.outer.index(a) if a in self.outer else -1 for a in axes], -1),
            lengths=_padded(layout.shape[self.cut :], 1),
            extents=_padded(self.extents, 1),
            total_steps=_padded(total_steps, 0),
        )
        links = [Job.arrays.offset // 8, Job.outer_shape.offset // 8]
        return Image(job + arrays.words, links + arrays.links, arrays.tables)

    def _arrays(self, signature: Signature, narrow: Sequence[int]) -> tuple[Image, int]:
        """The part of the image that follows the ``Job``, and the bytes of the operands' buffers.

        That part has each operand's ``Array``, then the outer shape, then each one's outer strides.
        """
        layout, cut, image = self.layout, self.cut, Image([], [], [])
        first_sum = len(layout.inputs) + len(layout.outputs)
        lists, staging = list(self.counts), 0
        for n, operand in enumerate(layout.operands):
            extents, is_sum = self.extents, n >= first_sum
            if n in self.windowed:
                extents = self._shrunk(operand, signature.load_width)
                table = later(
                    sliding_windows.table, tuple(self.extents), tuple(extents), signature.lanes
                )
                image.tables.append(((_start_of(n) + Array.windows.offset) // 8, table))
            size = 8 if is_sum else operand.size
            staged = is_sum or n in self.windowed or not self._direct(operand, cut + self.by_rows)
            image.links.append((_start_of(n) + Array.outer_strides.offset) // 8)
            fields = flatten(
                Array,
                slot=operand.slot,
                offset=operand.offset,
                size=size,
                staged=staged,
                buffer=staging,
                strides=_padded(operand.strides[cut:], 0),
                extents=_padded(extents, 1),
                transposer=self._transposer(n, signature),
                outer_strides=_start_of(len(layout.operands)) + 8 * len(lists),
                narrow=narrow[n - first_sum] if is_sum else 0,
                total_size=operand.size,
                part_stride=layout.kept * operand.size if is_sum else 0,
            )
            image.words.extend(fields)
            lists += [operand.strides[a] * n for a, n in zip(self.outer, self.steps, strict=True)]
            if staged:
                staging += whole_lines(math.prod(extents) * size) + SLACK
        image.words.extend(lists)
        return image, staging

    def _totals(self) -> tuple[int, list[int]]:
        """How many totals a tile adds to, and ``Job.total_steps``."""
        summed = self.layout.summed[self.cut :]
        kept = [1 if gone else n for n, gone in zip(self.extents, summed, strict=True)]
        steps = [0 if gone else math.prod(kept[n + 1 :]) for n, gone in enumerate(summed)]
        return math.prod(kept), steps


def _start_of(array: int) -> int:
    """The bytes in an image before the ``Array`` with this number."""
    return ctypes.sizeof(Job) + array * ctypes.sizeof(Array)


def _padded(values: Sequence[int], filler: int) -> list[int]:
    """One value for each of a tile's axes, with ``filler`` for the outer axes that it lacks."""
    return [filler] * (TILE_RANK - len(values)) + list(values)


def whole_lines(size: int) -> int:
    """``size`` bytes, rounded up to whole cache lines."""
    return ceil_div(size, 64) * 64
