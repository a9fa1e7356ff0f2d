"""Transposing in vector registers.

Each function takes ``to, source, to_pitch, pitch, rows, columns``. It writes ``rows`` rows of
``columns`` elements, from ``columns`` rows of ``rows`` elements. A pitch is the bytes between two
rows. The last block of a direction may overlap the one before, so nothing is left over.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from cudnn_act.backends.cpu import jit
from cudnn_act.backends.cpu.builder import Function, Word
from cudnn_act.support.caches import built_once

#: The sizes of the elements that are transposed in registers.
WIDTHS = (1, 2, 4, 8)
#: The least bytes in a row that is moved as vectors.
VECTOR_BYTES = 32


def prefetch(start: Word, size: Word) -> None:
    """Ask for these bytes early. The processor's own prefetcher needs longer runs to start."""
    f = start.function
    with f.loop(start & -64, start + size, 64) as line:
        f.emit(f"call void @llvm.prefetch.p0({line.pointer}, i32 0, i32 3, i32 1)")


def _vector(lanes: int, width: int) -> str:
    return f"<{lanes} x i{8 * width}>"


def _shuffled(type: str, a: Word, b: Word, lanes: Iterable[int]) -> Word:
    mask = [f"i32 {lane}" for lane in lanes]
    picks = f"<{len(mask)} x i32> <{', '.join(mask)}>"
    return a.function.value(f"shufflevector {type} {a}, {type} {b}, {picks}")


def in_squares(width: int) -> Function:
    """By blocks of two squares, one in each half of a vector, where shuffles are cheap."""
    f = Function(f"transpose{width}", 6)
    to, source, to_pitch, pitch, rows, columns = f.parameters
    side = VECTOR_BYTES // 2 // width
    half, whole = _vector(side, width), _vector(2 * side, width)

    def zipped(a: Word, b: Word, start: int) -> Word:
        lanes = [start + n // 2 + n % 2 * 2 * side for n in range(side)]
        return _shuffled(whole, a, b, lanes + [lane + side for lane in lanes])

    with f.loop(0, columns, 2 * side) as left:
        column = f.least(left, columns - 2 * side)
        with f.loop(4 * side, 6 * side) as ahead:  # the blocks after next
            prefetch(source + (column + ahead) * pitch, rows * width)
        with f.loop(0, rows, side) as top:
            row = f.least(top, rows - side)
            here = source + column * pitch + row * width
            there = to + row * to_pitch + column * width
            lines = [(here + pitch * n).load(half) for n in range(2 * side)]
            block = [
                _shuffled(half, lines[n], lines[n + side], range(2 * side)) for n in range(side)
            ]
            for _ in range(side.bit_length() - 1):
                pairs = zip(block, block[side // 2 :], strict=False)
                block = [zipped(a, b, start) for a, b in pairs for start in (0, side // 2)]
            for n, line in enumerate(block):
                (there + to_pitch * n).store(line, whole)
    return f


class Skinny(NamedTuple):
    """A transposition between a few long rows and one run in which their elements alternate."""

    width: int
    ways: int
    #: Whether it goes from the run to the rows.
    splits: bool


def _skinny(skinny: Skinny) -> Function:
    f = Function("skinny", 6)
    to, source, to_pitch, pitch, rows, columns = f.parameters
    (width, ways, splits), lanes = skinny, VECTOR_BYTES // skinny.width
    line, run = _vector(lanes, width), _vector(ways * lanes, width)
    length = columns if splits else rows
    with f.when(length < lanes):
        with f.loop(0, rows) as row, f.loop(0, columns) as column:
            element = (source + column * pitch + row * width).load(f"i{8 * width}")
            (to + row * to_pitch + column * width).store(element, f"i{8 * width}")
        f.leave()
    with f.loop(0, length, lanes) as start:
        at = f.least(start, length - lanes) * width
        if splits:
            block = (source + at * ways).load(run)
            for n in range(ways):
                picked = _shuffled(run, block, block, range(n, ways * lanes, ways))
                (to + to_pitch * n + at).store(picked, line)
        else:
            parts, size = [(source + pitch * n + at).load(line) for n in range(ways)], lanes
            while len(parts) > 2:  # a shuffle reads only two vectors
                pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
                parts = [_shuffled(_vector(size, width), a, b, range(2 * size)) for a, b in pairs]
                size *= 2
            order = (n % ways * lanes + n // ways for n in range(ways * lanes))
            block = _shuffled(_vector(size, width), parts[0], parts[1], order)
            (to + at * ways).store(block, run)
    return f


@built_once(None)
def transposer(skinny: Skinny, target: jit.Target) -> jit.Code:
    """There are about a hundred, so each is compiled when it is first needed, and then stays."""
    source = f"{_skinny(skinny)}\n{target.attributes}"
    return jit.Code(jit.compile_object(source, target, optimise=True), "skinny")
