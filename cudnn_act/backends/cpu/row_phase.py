"""Printing one phase of a row kernel, which is a sweep over all rows of a tile.

``formula/phases.py`` fixes the order of addition: a row is cut into segments, a segment is added to
64 accumulators, and those are *folded* to one total. A phase treats a row in two pieces.

- The whole segments are taken row by row, four vectors at a time. If four vectors hold all the
  accumulators, those stay in registers and the row is read in order. Narrower vectors would not
  fit, so there the four are all the terms of one vector of accumulators.
- The *end* is what follows the last whole segment, and is all of a short row. An end with a
  term for every accumulator is taken along the row, with the accumulators in registers. Shorter
  ends are taken down the tile's columns. Both leave vectors in the scratch, whose lanes are then
  folded together, with one row in each lane.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from cudnn_act.backends.cpu.builder import Function, Variable, Word, WordLike
from cudnn_act.backends.cpu.instructions import LONG_PROGRAM, Evaluator
from cudnn_act.backends.cpu.row_job import ACCUMULATOR_ROWS, RowSignature, Tile
from cudnn_act.backends.cpu.vectors import STORED, Emitter, Vector
from cudnn_act.formula.phases import ACCUMULATORS, SEGMENT, Home, Place, Step
from cudnn_act.formula.primitives import Kind
from cudnn_act.formula.program import Program
from cudnn_act.support.dtypes import DType

#: A phase runs one chain for each term that an accumulator gets from a segment.
_CHAINS = SEGMENT // ACCUMULATORS
#: The term that changes no total: -0 for a sum, and -inf for a maximum.
_NEUTRAL = {Home.SUM: "-0.0", Home.MAX: "0xFFF0000000000000"}
_NAN = "0x7FF8000000000000"


class _TileRow(NamedTuple):
    """One row of a tile, as a phase sees it."""

    #: The addresses at which its operands and carried values start.
    starts: dict[Place, Word]
    #: Its statistics, by their numbers among the phase's inputs.
    statistics: dict[int, Vector]
    #: The addresses to prefetch from, each with the size of its elements.
    ahead: list[tuple[Word, int]]


#: For each chain, the row and the first column of its vector.
_Positions: TypeAlias = Sequence[tuple[_TileRow, Word]]


def read_statistic(
    e: Emitter, load: Callable[[Word, str], Vector], address: Word, program: Program, input: int
) -> Vector:
    """Load a statistic as that input of ``program``. A condition is stored as 0 or not 0."""
    kind = next(i.kind for i in program.instructions if i.op == "input" and i.attr == input)
    value = load(address, e.real if kind is Kind.REAL else e.bits)
    return e.binary("icmp ne", value, 0) if kind is Kind.TRUTH else value


def _hidden(counter: Word) -> Word:
    """A loop's counter, behind an empty instruction that hides it from LLVM.

    LLVM would otherwise keep a running address for each operand, and run out of registers.
    """
    return counter.function.value(f'call i64 asm "", "=r,0"(i64 {counter}) nounwind memory(none)')


class Phase:
    """Prints ``step`` as the body of ``f``."""

    def __init__(self, e: Evaluator, f: Function, signature: RowSignature, step: Step) -> None:
        self._emitter, self._function, self._signature, self._step = e, f, signature, step
        self._word = e.width // 8
        self._reductions = [place for place in step.writes if place.home.reduces]
        self._tile = tile = Tile(f, signature)
        self._fixed, job = e.invariants(step.program), tile.job
        #: Where the carried values start, and the bytes from one to the next, and between rows.
        self._carried = tile.scratch + job.carried, job.tile * job.pitch, job.pitch
        self._rows_ahead, self._bytes_ahead = job.tiles_ahead * tile.count, job.bytes_ahead
        self._width = job.width
        #: The number of columns in whole segments.
        self._whole = self._width & -SEGMENT

    def print(self) -> None:
        f = self._function
        with f.when(self._whole < self._width):
            self._ends()
        with f.when(self._whole), f.loop(0, self._tile.count) as number:
            self._segments(number)
        for place in self._step.writes:
            if place.home.rotates:
                with f.loop(0, self._tile.count) as number:
                    self._rotate(place.home, self._row(number).starts[place])

    def _row(self, number: Word, further: int = 0) -> _TileRow:
        """Row ``number + further`` of the tile."""
        e, tile, step, row = self._emitter, self._tile, self._step, _TileRow({}, {}, [])
        carried, per_value, per_row = self._carried
        for n, place in enumerate(step.reads + step.writes):
            if place.home is Home.STATISTIC:
                at = tile.statistic(place.number, number + further)
                row.statistics[n] = read_statistic(e, e.load_scalar, at, step.program, n)
            elif place.home is Home.OPERAND:
                row.starts[place] = tile.row(place.number, number, further)
            elif not place.home.reduces:
                first_row = carried + per_value * place.number
                row.starts[place] = first_row + per_row * number + per_row * further
        inputs = self._signature.program.inputs
        for operand in self._prefetched():
            if Place(Home.OPERAND, operand) in step.writes or operand < inputs:
                start = tile.row(operand, number + self._rows_ahead, further) + self._bytes_ahead
            else:
                start = tile.row(operand, number, further)
            row.ahead.append((start, self._signature.dtypes[operand].size))
        return row

    def _prefetched(self) -> list[int]:
        """The operands that this phase prefetches: the next tile's inputs, and this one's outputs.

        Only the first phase reads from memory, and only the last writes to it. To keep memory busy
        meanwhile, the phase with the most arithmetic prefetches. For outputs that is not the last,
        unless it is the only one. Then it prefetches those of the next tile.
        """
        phases = [step for step in self._signature.schedule.steps if not step.per_row]

        def heaviest(steps: Sequence[Step]) -> Step | None:
            return max(steps, key=lambda step: step.program.flops, default=None)

        inputs = self._signature.program.inputs
        return [
            operand
            for operand in sorted(self._signature.streamed)
            if self._step is heaviest(phases[::-1] if operand < inputs else phases[:-1] or phases)
        ]

    def _prefetch(self, row: _TileRow, column: Word, vectors: int = _CHAINS) -> None:
        """Prefetch as many elements as one turn of a loop takes."""
        e = self._emitter
        for start, size in row.ahead:
            for offset in range(0, vectors * e.lanes * size, 64):
                e.prefetch((start + column * size + offset).pointer.removeprefix("ptr "))

    def _segments(self, number: Word) -> None:
        """Run the whole segments of one row, and leave the row's totals in its statistics."""
        e, f, tile, row = self._emitter, self._function, self._tile, self._row(number)
        lanes, word, whole = e.lanes, self._word, self._whole
        if not self._reductions:
            with f.loop(0, whole, _CHAINS * lanes) as column:
                self._prefetch(row, column)
                self._run([(row, column + chain * lanes) for chain in range(_CHAINS)])
            return
        homes = [place.home for place in self._reductions]
        segments, first_total = tile.job.segments, tile.scratch + tile.job.totals
        # Each reduction has an array of its segments' totals.
        totals = [first_total + segments * (n * word) for n in range(len(homes))]
        with f.loop(0, whole, SEGMENT) as first:
            vectors = self._segment(row, first)
            for home, vector, own_totals in zip(homes, vectors, totals, strict=True):
                total = _fold_lanes(e, home, [vector])
                e.store_first_lane(total, own_totals + first // SEGMENT * word)
        for (home, statistic), own_totals in zip(self._reductions, totals, strict=True):
            at = tile.statistic(statistic, number)
            with f.when(whole < self._width):  # the total of the row's end is the last segment's
                (own_totals + whole // SEGMENT * word).store(at.load(e.real), e.real)
            f.call(f"{home.name.lower()}_segments", own_totals, segments)
            at.store(own_totals.load(e.real), e.real)

    def _segment(self, row: _TileRow, first: Word) -> list[Vector]:
        """``_along`` for one segment. With narrow vectors, it takes one accumulator at a time."""
        e, f, lanes, word = self._emitter, self._function, self._emitter.lanes, self._word
        if _CHAINS * lanes == ACCUMULATORS:
            return self._along(row, first, first + SEGMENT)
        homes = [place.home for place in self._reductions]
        slots = [f.allocate(f"[{ACCUMULATORS} x {e.real}], align 64") for _ in homes]
        accumulators = [f.value(f"ptrtoint ptr {slot} to i64") for slot in slots]
        with f.loop(0, ACCUMULATORS, lanes) as column:
            self._prefetch(row, first + column * _CHAINS)
            positions = [(row, first + column + n * ACCUMULATORS) for n in range(_CHAINS)]
            for home, terms, at in zip(homes, self._run(positions), accumulators, strict=True):
                total = functools.reduce(functools.partial(_combined, e, home), terms)
                e.store(total, at + column * word)
        offsets = range(0, ACCUMULATORS * word, lanes * word)
        return [
            _fold_vectors(e, home, [e.load(at + offset, e.real) for offset in offsets])
            for home, at in zip(homes, accumulators, strict=True)
        ]

    def _ends(self) -> None:
        """Run the ends of all rows, and leave the totals of the ends in the rows' statistics."""
        e, f, tile, lanes = self._emitter, self._function, self._tile, self._emitter.lanes
        first, length = tile.scratch + tile.job.accumulators, self._width - self._whole
        areas = [
            _accumulator(e, first, n * ACCUMULATORS // lanes, 0)
            for n in range(len(self._reductions))
        ]
        numbers = Vector("i64", f"<{', '.join(f'i64 {n}' for n in range(lanes))}>", lanes)
        mask = e.binary("icmp slt", numbers, e.broadcast("i64", length & lanes - 1))
        with f.when(length < ACCUMULATORS):
            self._down_the_columns(areas, mask)
        with f.when(length >= ACCUMULATORS), f.loop(0, tile.count) as counter:
            row = self._row(number := _hidden(counter))
            vectors = self._along(row, self._whole, self._width, mask)
            for vector, area in zip(vectors, areas, strict=True):
                e.store(vector, _accumulator(e, area, 0, number))
        filled = f.choose(length < ACCUMULATORS, (length + (lanes - 1)) // lanes, 1)
        for (home, statistic), at in zip(self._reductions, areas, strict=True):
            totals = tile.statistic(statistic, Word(f, "0"))
            f.call(f"{home.name.lower()}_ends", totals, at, filled, tile.count)

    def _along(
        self, row: _TileRow, start: Word, stop: Word, last_mask: Vector | None = None
    ) -> list[Vector]:
        """Run a segment, or with a mask an end. Gives each reduction's terms, added to a vector."""
        e, f, lanes = self._emitter, self._function, self._emitter.lanes
        homes = [place.home for place in self._reductions]
        neutrals = [e.splat(e.real, _NEUTRAL[home]) for home in homes]
        accumulators = [
            [f.variable(each.name, each.type) for _ in range(0, ACCUMULATORS, lanes)]
            for each in neutrals
        ]

        def value(variable: Variable) -> Vector:
            return Vector(e.real, str(variable.get()), lanes)

        def run(column: Word, chains: int, mask: Vector | None = None) -> None:
            self._prefetch(row, column, chains)
            found = self._run([(row, column + chain * lanes) for chain in range(chains)], mask)
            # A branch picks the accumulators. With an index, they could not stay in registers.
            for first in range(0, ACCUMULATORS // lanes, chains):
                with f.when((column & ACCUMULATORS - chains * lanes).equals(first * lanes)):
                    for home, own, terms in zip(homes, accumulators, found, strict=True):
                        for total, term in zip(own[first:], terms, strict=False):
                            total.set(_combined(e, home, value(total), term).name)

        chained = stop & -(_CHAINS * lanes)
        with f.loop(start, chained, _CHAINS * lanes) as column:
            run(column, _CHAINS)
        if last_mask:
            with f.loop(chained, stop & -lanes, lanes) as column:
                run(column, 1)
            with f.when(stop & lanes - 1):
                run(stop & -lanes, 1, last_mask)
        pairs = zip(homes, accumulators, strict=True)
        return [_fold_vectors(e, home, list(map(value, own))) for home, own in pairs]

    def _down_the_columns(self, areas: list[Word], last_mask: Vector) -> None:
        """Run ends so short that each term is an accumulator. The chains are in different rows."""
        e, f, lanes = self._emitter, self._function, self._emitter.lanes
        count, width = self._tile.count, self._width

        def run(start: WordLike, chains: int, column: Word, mask: Vector | None = None) -> None:
            """Run the vector at ``column`` of the rows from ``start`` on, ``chains`` at a time."""
            vector = (column & ACCUMULATORS - 1) // lanes
            with f.loop(start, count - (chains - 1), chains) as counter:
                number = _hidden(counter)
                rows = [self._row(number, chain) for chain in range(chains)]
                for row in rows if chains > 1 else ():
                    self._prefetch(row, column, 1)
                found = self._run([(row, column) for row in rows], mask)
                for area, terms in zip(areas, found, strict=True):
                    for chain, term in enumerate(terms):
                        e.store(term, _accumulator(e, area, vector, number + chain))

        with f.loop(self._whole, width & -lanes, lanes) as column:
            run(0, _CHAINS, column)
            run(count & -_CHAINS, 1, column)
        with f.when(width & lanes - 1):
            run(0, 1, width & -lanes, last_mask)

    def _run(self, positions: _Positions, mask: Vector | None = None) -> list[list[Vector]]:
        """Run the program at each position and store its results. Gives each reduction's terms.

        A ``mask`` has the lanes that are inside the row. The terms in other lanes are neutral.
        """
        step = self._step
        if len(positions) > 1 and len(step.program.instructions) > LONG_PROGRAM:
            each = [self._run([one], mask) for one in positions]
            return [[term for (term,) in terms] for terms in zip(*each, strict=True)]

        def read(n: int) -> list[Vector]:
            if (place := step.reads[n]).home is Home.STATISTIC:
                return [row.statistics[n] for row, _ in positions]
            return [self._read(place, row.starts[place], column, mask) for row, column in positions]

        outputs = self._emitter.evaluate(step.program, self._fixed, len(positions), read)
        results = list(zip(step.writes, outputs, strict=True))
        first_sum = len(self._signature.dtypes) - self._signature.sums
        for place, values in results:
            if place.home is Home.OPERAND and place.number >= first_sum:
                self._add_to_sum(place, positions, values, mask)
            elif not place.home.reduces:
                for (row, column), value in zip(positions, values, strict=True):
                    self._write(place, row.starts[place], column, value, mask)
        e, totals = self._emitter, [each for each in results if each[0].home.reduces]
        return [
            [e.select(mask, v, e.splat(e.real, _NEUTRAL[home])) if mask else v for v in values]
            for (home, _), values in totals
        ]

    def _add_to_sum(
        self, place: Place, positions: _Positions, terms: list[Vector], mask: Vector | None
    ) -> None:
        """Add to a sum over rows. Chains in one column share a load and a store of its totals."""
        e, (first_row, _) = self._emitter, positions[0]
        pairs = zip((column for _, column in positions), terms, strict=True)
        for column, in_column in itertools.groupby(pairs, lambda pair: pair[0]):
            total = e.load(address := first_row.starts[place] + column * self._word, e.real, mask)
            for _, term in in_column:
                total = e.binary("fadd", total, term)
            e.store(total, address, mask)

    def _read(self, place: Place, start: Word, column: Word, mask: Vector | None) -> Vector:
        e = self._emitter
        if place.home is Home.CARRIED:  # a carried row is padded to whole vectors, so no mask
            return e.load(start + column * self._word, e.real)
        dtype = self._signature.dtypes[place.number]
        return e.widen(e.load(start + column * dtype.size, STORED[dtype], mask), dtype)

    def _write(
        self, place: Place, start: Word, column: Word, value: Vector, mask: Vector | None
    ) -> None:
        e, program, dtypes = self._emitter, self._signature.program, self._signature.dtypes
        if place.home is not Home.OPERAND:
            return e.store(value, start + column * self._word)
        dtype = dtypes[place.number]
        at = start + column * dtype.size
        if {dtype, *dtypes[: program.inputs]} == {DType.BFLOAT16} and e.width == 32:
            return e.store(e.to_bfloat16(value), at, mask)
        return e.store(e.narrow(value, dtype), at, mask)

    def _rotate(self, home: Home, start: Word) -> None:
        """Rotate the carried row at ``start`` in place, from ``(a, b)`` to ``(-b, a)``."""
        e, f, lanes, word = self._emitter, self._function, self._emitter.lanes, self._word
        if home is Home.ROTATE_PAIRS:
            with f.loop(0, self._width, lanes) as column:
                pairs = e.load(at := start + column * word, e.real)
                order = [n - 1 if n % 2 else lanes + n + 1 for n in range(lanes)]
                e.store(e.shuffle(pairs, e.apply("neg", [pairs]), order), at)
            return
        half = self._width // 2
        for first, stop, count in (0, half & -lanes, lanes), (half & -lanes, half, 1):
            with f.loop(first, stop, count) as column:
                low, high = start + column * word, start + (column + half) * word
                type = f"<{count} x {e.real}>"
                a, b = low.load(type), high.load(type)
                low.store(f.value(f"fneg {type} {b}"), type)
                high.store(a, type)


# Folding. ``home`` says whether the reduction is a sum or a maximum.


def _combined(e: Emitter, home: Home, a: Vector, b: Vector) -> Vector:
    """The sum of two vectors, or their maximum, which is NaN where either is."""
    if home is Home.SUM:
        return e.binary("fadd", a, b)
    larger = e.select(e.binary("fcmp ogt", a, b), a, b)
    nan = a._replace(name=f"splat ({a.element} {_NAN})")
    return e.select(e.binary("fcmp uno", a, b), nan, larger)


def _fold_vectors(e: Emitter, home: Home, vectors: list[Vector]) -> Vector:
    """Combine the upper half of the vectors with the lower, until one is left."""
    while (half := len(vectors) // 2) > 0:
        vectors = [_combined(e, home, vectors[n], vectors[n + half]) for n in range(half)]
    return vectors[0]


def _fold_lanes(e: Emitter, home: Home, vectors: list[Vector]) -> Vector:
    """Fold the lanes of each vector. Lane ``n`` of the result has the total of vector ``n``."""
    half = e.lanes // 2
    while half:
        a, b = (vectors[::2], vectors[1::2]) if len(vectors) > 1 else (vectors, vectors)
        lower = [n for n in range(a[0].lanes * min(len(vectors), 2)) if not n & half]
        upper = [n + half for n in lower]
        vectors = [
            _combined(e, home, e.shuffle(x, y, lower), e.shuffle(x, y, upper))
            for x, y in zip(a, b, strict=True)
        ]
        half //= 2
    return vectors[0]


def _accumulator(e: Emitter, start: Word, vector: WordLike, row: WordLike) -> Word:
    """The address of a vector of accumulators for a row's end.

    From ``start`` on lie the first vectors of all rows, then their second vectors, and so on.
    """
    size = e.lanes * e.width // 8
    return start + vector * (ACCUMULATOR_ROWS * size) + row * size


def print_folds(e: Emitter, home: Home) -> None:
    """The functions that phases call to finish a sum, or with ``max`` in their names a maximum."""
    name = home.name.lower()
    _fold_ends(e, e.begin(f"{name}_ends", 4), home)
    _fold_block(e, e.begin(f"{name}_block", 3), home)
    _fold_segments(e.begin(f"{name}_segments", 2), f"{name}_block", e.width // 8)


def _fold_ends(e: Emitter, f: Function, home: Home) -> None:
    """Fold the accumulators of each row's end, of which ``filled`` vectors are in use."""
    totals, start, filled, rows = f.parameters
    # Pad each row's vectors to a power of two with neutral terms, and fold them to the first.
    for count in (1 << n for n in range(1, (ACCUMULATORS // e.lanes).bit_length())):
        with f.when((filled > count // 2) & (filled < count + 1)):
            with f.loop(filled, count) as vector, f.loop(0, rows) as row:
                e.store(e.splat(e.real, _NEUTRAL[home]), _accumulator(e, start, vector, row))
            with f.loop(0, rows) as row:
                addresses = [_accumulator(e, start, n, row) for n in range(count)]
                total = _fold_vectors(e, home, [e.load(at, e.real) for at in addresses])
                e.store(total, addresses[0])
    with f.loop(0, rows, e.lanes) as first:
        addresses = [_accumulator(e, start, 0, first + n) for n in range(e.lanes)]
        of_rows = _fold_lanes(e, home, [e.load(at, e.real) for at in addresses])
        e.store(of_rows, totals + first * (e.width // 8))


def _fold_block(e: Emitter, f: Function, home: Home) -> None:
    """Fold the ``given`` number of totals, which lie ``step`` bytes apart, to the first."""
    totals, given, step = f.parameters
    count = f.variable(given)
    with f.repeat(lambda: count.get() > 1):
        e.declare("declare i64 @llvm.ctlz.i64(i64, i1)")
        zeros = f.value(f"call i64 @llvm.ctlz.i64(i64 {count.get() - 1}, i1 true)")
        half = f.value(f"lshr i64 {-(1 << 63)}, {zeros}")  # the largest power of two below count
        with f.loop(half, count.get()) as n:
            low, high = totals + (n - half) * step, totals + n * step
            a, b = (Vector(e.real, str(at.load(f"<1 x {e.real}>")), 1) for at in (low, high))
            e.store(_combined(e, home, a, b), low)
        count.set(half)


def _fold_segments(f: Function, fold_block: str, word: int) -> None:
    """Fold the totals of a row's segments to the first: within each block, and then the blocks."""
    totals, segments = f.parameters
    with f.loop(0, segments, ACCUMULATORS) as first:
        f.call(fold_block, totals + first * word, f.least(segments - first, ACCUMULATORS), word)
    with f.when(segments > ACCUMULATORS):
        blocks = (segments + (ACCUMULATORS - 1)) // ACCUMULATORS
        f.call(fold_block, totals, blocks, ACCUMULATORS * word)
