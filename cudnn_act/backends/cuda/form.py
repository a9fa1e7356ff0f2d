"""What a layout asks of the generated code, as opposed to what it passes at run time."""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Iterable
from typing import NamedTuple

from cudnn_act.backends.layout import SQUARE_SIDE, Layout, Operand
from cudnn_act.support.dtypes import DType

VECTOR_BYTES = 16
#: An address has one term per axis, for each operand that is not dense. Vectors and unrolling copy
#: them some twenty times, so past this many terms NVRTC would take more than a few seconds.
_MOST_TERMS = 96
_SHARED_BYTES = 48 << 10
#: In rows of this length, as of a vocabulary, few vectors lie at an end. So it pays to treat those
#: apart, and to access the others whole even where a row is not aligned.
LONG_ROW = 2048


class RowTuning(NamedTuple):
    """The launch parameters of one kind of row kernel. A team is the threads that share a row."""

    #: Small teams share a block of at least this many threads.
    block: int
    #: A larger team is halved, by giving each thread twice the elements.
    team: int
    #: The registers that a thread needs for arithmetic, besides those for the values that it holds.
    #: If two blocks then do not fit on a multiprocessor, the kernel prefetches instead.
    spare: int
    #: The most values that are kept from one phase for the next, instead of being recomputed.
    carried: int
    #: The most blocks for each multiprocessor, if a team takes several rows in turn.
    waves: int


class Tuning(NamedTuple):
    """The launch parameters that ``make gpu-report`` sweeps."""

    #: Threads per block; a power of two.
    block: int = 256
    #: 16-byte loads that a thread has in flight.
    vectors: int = 4
    #: Threads per multiprocessor that the register allocation must leave room for.
    resident: int = 1024
    #: The most blocks in a grid. Beyond that each block loops.
    grid: int = (1 << 31) - 1
    #: Whether dense operands are marked evict-first.
    streaming: bool = False

    #: The row kernels, without and with sums over rows. Each block of the second kind leaves
    #: partial totals, so those blocks are few and large.
    rows: RowTuning = RowTuning(block=128, team=512, spare=40, carried=2, waves=4)
    summing_rows: RowTuning = RowTuning(block=256, team=384, spare=40, carried=2, waves=2)


class Access(enum.Enum):
    """See prelude.cuh."""

    DENSE = enum.auto()
    ROWS = enum.auto()
    SPLAT = enum.auto()
    STRIDED = enum.auto()
    HELD = enum.auto()


class EntryPoint(NamedTuple):
    """One kernel of a module. All are compiled together, so no size or address compiles anew."""

    name: str
    lanes: int
    straddle: bool = False


class Form(NamedTuple):
    dtypes: tuple[DType, ...]
    accesses: tuple[Access, ...]
    #: Those of the inputs, and those of the outputs.
    widths: tuple[tuple[int, ...], tuple[int, ...]]
    rank: int
    #: Elements in a full vector.
    lanes: int
    #: Loads per vector: those of the full-size inputs, and one for all the broadcast ones together.
    streams: int
    #: The widest first.
    entries: tuple[EntryPoint, ...]
    #: Whether indices and offsets take 64 bits, which costs three times as many instructions.
    is_large: bool = False
    sums: int = 0
    inner_summed: bool = False
    #: The side of a tile, if some operands pass through shared memory.
    tile: int = 0
    #: Whether a tile is a few long rows instead, of about the same area; see ``Layout.skinny``.
    is_skinny: bool = False
    #: Whether inputs with long rows are loaded in vectors at any alignment; see ``load_shifted``.
    shifts: bool = False
    #: See ``Task.compensated``.
    compensated: bool = False


def form_of(layout: Layout, word: int) -> Form:
    """``word`` is the size of the arithmetic's numbers."""
    form = summing(layout) if layout.sums else _tiled(layout, word) or _elementwise(layout)
    computed = [
        operand
        for operand, access in zip(layout.operands, form.accesses, strict=True)
        if access is not Access.DENSE or layout.sums
    ]
    if computed and (layout.size >= 1 << 31 or not all(is_near(layout, o) for o in computed)):
        form = form._replace(is_large=True)
    if form.rank * len(computed) <= _MOST_TERMS:
        return form
    # Only the scalar kernel. Its many operands keep enough loads in flight without unrolling.
    return form._replace(entries=form.entries[-1:], streams=len(form.accesses))


def is_near(layout: Layout, operand: Operand) -> bool:
    """Whether each of its offsets is an unsigned 32-bit number."""
    reach = sum((size - 1) * step for size, step in zip(layout.shape, operand.strides, strict=True))
    return all(step >= 0 for step in operand.strides) and reach < 1 << 32


def _along_rows(operand: Operand) -> Access:
    if operand.strides[-1] == 0:
        return Access.SPLAT
    return Access.ROWS if operand.strides[-1] == operand.size else Access.STRIDED


def lanes_of(layout: Layout) -> int:
    sizes = (o.dtype.size for o in layout.operands if o.strides[-1] and o.dtype is not DType.BOOL)
    return VECTOR_BYTES // min(sizes, default=4)


def _form(layout: Layout, accesses: Iterable[Access], rank: int, *between: EntryPoint) -> Form:
    """``between`` are the kernels to try after the widest and before the scalar one."""
    accesses, lanes = tuple(accesses), lanes_of(layout)
    dtypes = tuple(operand.dtype for operand in layout.operands)
    widths = tuple(o.width for o in layout.inputs), tuple(o.width for o in layout.outputs)
    full = [layout.elements(operand) == layout.size for operand in layout.inputs]
    # Beside 8-bit data, or in pairs, a vector takes several loads.
    loads = (o.size if lanes == VECTOR_BYTES else o.width for o in layout.inputs)
    held = (access is Access.HELD for access in accesses)
    streams = max(
        sum(itertools.compress(loads, full)) + (not all(map(operator.or_, full, held))), 1
    )
    vectors = () if Access.STRIDED in accesses else (EntryPoint("wide", lanes), *between)
    return Form(dtypes, accesses, widths, rank, lanes, streams, (*vectors, EntryPoint("single", 1)))


def _elementwise(layout: Layout) -> Form:
    operands, lanes = layout.operands, lanes_of(layout)
    accesses = [Access.DENSE if layout.is_dense(o) else _along_rows(o) for o in operands]
    if set(accesses) == {Access.DENSE}:
        return _form(layout, accesses, 1)
    between = [EntryPoint("narrow", lanes // 2)] if lanes > 2 else []
    if all(layout.is_dense(operand) for operand in layout.outputs):
        # Reading element by element is cheap for a small operand that stays in the L1 cache.
        gapped = any(layout.elements(o) == layout.size and not layout.is_dense(o) for o in operands)
        between.insert(len(between) if gapped else 0, EntryPoint("straddle", lanes, straddle=True))
    form = _form(layout, accesses, max(3, len(layout.shape)), *between)
    steps = (step for o in layout.inputs if o.strides[-1] for step in o.strides[:-1])
    fits_narrow = not (layout.shape[-1] % (lanes // 2) or any(step % 8 for step in steps))
    is_long = layout.shape[-1] >= LONG_ROW and Access.ROWS in accesses
    return form._replace(shifts=is_long and not fits_narrow)


def summing(layout: Layout) -> Form:
    summed = layout.summed

    def access(operand: Operand) -> Access:
        if layout.is_fixed(operand) and (any(summed) or operand not in layout.outputs):
            return Access.HELD
        return Access.DENSE if layout.is_dense(operand) else _along_rows(operand)

    rank = 2 * max(2, sum(summed), len(summed) - sum(summed))
    form = _form(layout, map(access, layout.operands), rank)
    return form._replace(sums=len(layout.sums), inner_summed=summed[-1])


def in_tiles(layout: Layout) -> Layout | None:
    """The same work with the axes of a tile last, if it has operands that are worth tiling."""
    if (axis := layout.crossing) is None:
        return None
    is_broad = min(layout.shape[axis], layout.shape[-1]) >= SQUARE_SIDE
    return layout.turned(axis) if is_broad else layout.skinny


def _tiled(layout: Layout, word: int) -> Form | None:
    if (turned := in_tiles(layout)) is None:
        return None
    accesses = [Access.HELD if o.crosses(-2) else _along_rows(o) for o in turned.operands]
    held = accesses.count(Access.HELD) * word
    side = next((n for n in (64, 32) if held * n * (n + 1) <= _SHARED_BYTES), None)
    if side is None:
        return None
    form = _form(turned, accesses, max(3, len(turned.shape)))
    return form._replace(tile=side, is_skinny=turned.shape[-2] < SQUARE_SIDE)
