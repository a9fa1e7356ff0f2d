"""Choosing a module's kernel for given addresses, and its grid and run-time arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from cudnn_act.backends.cuda.form import VECTOR_BYTES, Access, EntryPoint, Form, in_tiles, lanes_of
from cudnn_act.backends.cuda.source import Signature
from cudnn_act.backends.layout import Layout, Operand, is_contiguous
from cudnn_act.support.sizes import ceil_div

#: About one wave of blocks on the largest GPUs. A constant, so that sums do not depend on the card.
_WAVE = 1024
#: A team adds up at least this many vectors per member before more threads are put to work.
_SHARE = 4
#: With fewer groups of rows than this, their totals would be a large share of all the traffic.
_LEAST_GROUPS = 16


class Geometry(NamedTuple):
    entry: EntryPoint
    grid: tuple[int, ...]
    #: The kernel's ``Arguments`` between ``data`` and ``uniforms``.
    fields: list[int]


def configure(
    signature: Signature, layout: Layout, parts: int, addresses: Sequence[int]
) -> Geometry:
    """Only the low four bits of each operand's address matter."""
    check_alignment(layout, addresses)
    if signature.form.tile:
        layout = in_tiles(layout) or layout
    entry, head = next(
        (entry, head)
        for entry in signature.form.entries
        if (head := _head(signature.form, entry, layout, addresses)) is not None
    )
    axes: list[int | None]
    grid: tuple[int, ...]
    if layout.sums:
        half, numbers = signature.form.rank // 2, range(len(layout.shape))
        halves = [[a for a in numbers if layout.summed[a] == gone] for gone in (False, True)]
        axes = [axis for group in halves for axis in [None] * (half - len(group)) + group]
        grid, fields = _summing(layout, entry.lanes, parts, signature.tuning.block)
    else:
        rank = signature.form.rank
        axes = [*[None] * rank, *range(len(layout.shape))][-rank:]
        grid, fields = (
            _tiled(signature, entry, layout.shape)
            if signature.form.tile
            else _elementwise(signature, entry, layout.size, head)
        )
    return Geometry(entry, grid, fields + axes_and_strides(signature.form, layout, axes))


def check_alignment(layout: Layout, addresses: Sequence[int]) -> None:
    for operand, address in zip(layout.operands, addresses, strict=True):
        if any(value % operand.dtype.size for value in (address, *operand.strides)):
            raise ValueError(
                f"a {operand.dtype} array on the GPU is not aligned to its element size; copy it"
            )


def axes_and_strides(form: Form, layout: Layout, axes: Sequence[int | None]) -> list[int]:
    """Those fields of ``Arguments``. None is an axis of length 1 that only fills up the rank."""
    fields = []
    for axis in axes:
        fields += divisor(form, 1 if axis is None else layout.shape[axis])
    for operand in layout.operands:
        fields += [0 if axis is None else operand.strides[axis] % (1 << 64) for axis in axes]
    return fields


def divisor(form: Form, size: int) -> list[int]:
    """An ``Axis`` of operands.cuh."""
    shift = (size - 1).bit_length()
    return [size, ceil_div(1 << (63 if form.is_large else 31) + shift, size), shift]


def _head(form: Form, entry: EntryPoint, layout: Layout, addresses: Sequence[int]) -> int | None:
    """How many elements come before the first vector; None if ``entry`` cannot run this layout."""
    if entry.lanes == 1:
        return 0
    flat, head, last = entry.straddle or form.rank == 1, 0, len(layout.shape) - 1
    rows_differ = any(any(o.strides[:-1]) for o in layout.inputs if not layout.is_dense(o))
    if entry.straddle and rows_differ and layout.shape[-1] < entry.lanes:
        return None
    if flat:
        head = -addresses[len(layout.inputs)] // layout.outputs[0].size % entry.lanes
    elif _run(form, layout) % entry.lanes and (last or layout.sums):
        return None
    for n, (operand, access) in enumerate(zip(layout.operands, form.accesses, strict=True)):
        steps: Sequence[int] = operand.strides[:-1] if access is Access.ROWS else ()
        if access is Access.ROWS and form.shifts and n < len(layout.inputs):
            continue  # it is loaded at any alignment
        if access is Access.HELD and form.is_skinny:
            steps = operand.strides[:-2]
        elif access is Access.HELD and form.tile:
            steps = (*operand.strides[:-2], operand.strides[-1])
            if layout.shape[-2] % entry.lanes:
                return None
        elif access is Access.HELD:
            if form.inner_summed or n < len(layout.inputs):
                continue  # it is read or written one element at a time
            if not _follows_kept_axes(layout, operand):
                return None
        elif access is not Access.DENSE and (access is not Access.ROWS or flat):
            continue
        size = min(entry.lanes * operand.size, VECTOR_BYTES)
        if any(step % size for step in (addresses[n] + head * operand.size, *steps)):
            return None
    return min(head, layout.size)


def _run(form: Form, layout: Layout) -> int:
    """The elements that have to be a whole number of vectors: a row, or all the kept ones."""
    is_simple = set(form.accesses) <= {Access.DENSE, Access.HELD}
    return (
        layout.kept
        if is_simple and layout.sums and not any(layout.summed[1:])
        else layout.shape[-1]
    )


def _follows_kept_axes(layout: Layout, total: Operand) -> bool:
    kept = [axis for axis, summed in enumerate(layout.summed) if not summed]
    sizes, steps = ([values[axis] for axis in kept] for values in (layout.shape, total.strides))
    return is_contiguous(sizes, steps, total.size)


def _tiled(
    signature: Signature, entry: EntryPoint, shape: Sequence[int]
) -> tuple[tuple[int], list[int]]:
    form, (*planes, rows, columns) = signature.form, shape
    # A multiple of 64 starts each skinny tile at a whole cache line of 16-bit elements.
    width = form.tile**2 // rows // 64 * 64 if form.is_skinny else form.tile
    down, across = ceil_div(rows, form.tile), ceil_div(columns, width)
    tiles = math.prod(planes) * down * across
    fields = [field for n in (across, down, width // entry.lanes) for field in divisor(form, n)]
    return (min(tiles, signature.tuning.grid),), [*fields, tiles]


def _elementwise(
    signature: Signature, entry: EntryPoint, count: int, head: int
) -> tuple[tuple[int], list[int]]:
    block, per_thread = signature.tuning.block, signature.in_flight(entry)
    vectors = (count - head) // entry.lanes
    edges = count - vectors * entry.lanes
    # A small array is done sooner by more blocks than by fewer that do more each.
    tiles = vectors // (block * per_thread) if vectors >= block * _WAVE // 4 else 0
    blocks = tiles + ceil_div(vectors - tiles * block * per_thread + edges, block)
    return (min(blocks, signature.tuning.grid),), [head, vectors, edges, tiles, blocks]


def _in_vectors(layout: Layout, lanes: int) -> tuple[int, int]:
    """The kept and the summed extents, the one that holds the inner axis counted in vectors."""
    kept, summed = layout.kept, layout.size // layout.kept
    return (kept, summed // lanes) if layout.summed[-1] else (kept // lanes, summed)


def _team(layout: Layout, lanes: int, block: int) -> int:
    """The largest team that has enough to do, and leaves room for coalescing across totals."""
    kept, summed = _in_vectors(layout, lanes)
    most = block if layout.summed[-1] else block // min(32, 1 << (kept - 1).bit_length())
    return min(most, 1 << max(summed // _SHARE, 1).bit_length() - 1)


def group(layout: Layout) -> int:
    """For sums over rows that are no whole number of vectors: ``Backend.group``."""
    lanes, (count, *_) = lanes_of(layout), layout.shape
    if not (layout.shape[-1] % lanes and layout.summed[0]) or len(layout.shape) == 1:
        return 0
    if any(o.strides[0] and not layout.is_dense(o) for o in layout.operands):
        return 0
    size = next(n for n in (1, 2, 4, 8, 16) if layout.size // count * n % lanes == 0)
    return size if count >= _LEAST_GROUPS * size else 0


def parts(form: Form, layout: Layout, block: int) -> int:
    lanes = 1 if _run(form, layout) % form.lanes else form.lanes
    (kept, summed), team = _in_vectors(layout, lanes), _team(layout, lanes, block)
    to_fill_the_gpu = ceil_div(_WAVE, ceil_div(kept * team, block))
    to_keep_scratch_small = layout.size // layout.kept // 64
    return max(min(to_fill_the_gpu, summed // (team * _SHARE), to_keep_scratch_small), 1)


def _summing(
    layout: Layout, lanes: int, parts: int, block: int
) -> tuple[tuple[int, int], list[int]]:
    (kept, summed), team = _in_vectors(layout, lanes), _team(layout, lanes, block)
    share = ceil_div(summed, parts)
    while team < block and share > team * _SHARE and kept * team * parts < block * _WAVE // 8:
        team *= 2  # too few blocks, as when the parts themselves are added up
    per_part = share * (lanes if layout.summed[-1] else 1)
    fields = [layout.kept, layout.size // layout.kept, per_part, team.bit_length() - 1]
    return (ceil_div(kept * team, block), parts), fields
