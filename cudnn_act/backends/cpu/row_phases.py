"""Printing one phase of a row kernel: a sweep over all rows of a tile.

Whole segments are taken row by row, four vectors at a time. Those four add to the same
accumulators, so no sum has to wait for an earlier turn of the loop. What is left at the ends of the
rows, which is all of a short row, goes to accumulators that the tile's rows then fold together. Its
last few vectors are taken column by column, four rows at a time.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from cudnn_act.backends.cpu.builder import Function, Word
from cudnn_act.backends.cpu.row_folds import FoldPrinter
from cudnn_act.backends.cpu.row_printer import MOST_CHAINED, Tile, kinds
from cudnn_act.backends.cpu.vectors import STORED, Vector
from cudnn_act.formula.phases import ACCUMULATORS, SEGMENT, Home, Place, Step
from cudnn_act.support.dtypes import DType

_CHAINS = SEGMENT // ACCUMULATORS


class _Row(NamedTuple):
    """One row of a tile, as a phase sees it."""

    #: The addresses of its operands and carried values.
    starts: dict[Place, Word]
    #: Its statistics, by their numbers among the phase's inputs.
    statistics: dict[int, Vector]
    #: The addresses to prefetch from, each with the size of its elements.
    ahead: list[tuple[Word, int]]


class PhasePrinter(FoldPrinter):
    def _phase(self, f: Function, step: Step) -> None:
        self._step, self._tile = step, Tile(f, self._signature)
        self._fixed, job = self._invariants(step.program), self._tile.job
        self._reductions = [place for place in step.writes if place.home.reduces]
        self._carried = self._tile.scratch + job.carried, job.tile * job.pitch, job.pitch
        self._distance = job.rows_ahead * self._tile.count, job.bytes_ahead
        width = job.width
        whole = width & -SEGMENT
        with f.when(whole < width):
            self._ends(f, whole, width)
        with f.when(whole), f.loop(0, self._tile.count) as row:
            self._segments(f, row, whole, width)
        for place in step.writes:
            if place.home.rotates:
                with f.loop(0, self._tile.count) as row:
                    self._rotate(f, place.home, self._row(row).starts[place], width)

    def _row(self, row: Word, further: int = 0) -> _Row:
        tile, step, found = self._tile, self._step, _Row({}, {}, [])
        carried, per_value, per_row = self._carried
        for n, place in enumerate(step.reads + step.writes):
            if place.home is Home.STATISTIC:
                at, kind = tile.statistic(place.number, row + further), kinds(step.program)[n]
                found.statistics[n] = self._as_kind(self._scalar, at, kind)
            elif place.home is Home.OPERAND:
                found.starts[place] = tile.row(place.number, row, further)
            elif not place.home.reduces:
                found.starts[place] = (
                    carried + per_value * place.number + per_row * row + per_row * further
                )
        rows, size = self._distance
        for operand in self._prefetched():
            is_input = operand < self._signature.program.inputs
            start = tile.row(operand, row + rows) + size if is_input else tile.row(operand, row)
            found.ahead.append((start, self._signature.dtypes[operand].size))
        return found

    def _prefetched(self) -> list[int]:
        """Only the first phase reads from memory, and only the last writes to it.

        So the phases with the most arithmetic fetch the next tile's inputs, and this one's outputs.
        """
        phases = [step for step in self._schedule.steps if not step.per_row]

        def heaviest(steps: Sequence[Step]) -> Step | None:
            return max(steps, key=lambda step: step.program.flops, default=None)

        inputs = self._signature.program.inputs
        return [
            operand
            for operand in sorted(self._signature.streamed)
            if self._step is heaviest(phases[::-1] if operand < inputs else phases[:-1])
        ]

    def _segments(self, f: Function, number: Word, whole: Word, width: Word) -> None:
        tile, lanes, word, row = self._tile, self._lanes, self._word, self._row(number)
        if not self._reductions:
            with f.loop(0, whole, _CHAINS * lanes) as column:
                self._prefetch(row, column, _CHAINS * lanes)
                self._run([(row, column + chain * lanes) for chain in range(_CHAINS)])
            return
        segments, totals = tile.job.segments, tile.scratch + tile.job.totals
        totals_of = [totals + segments * (n * word) for n in range(len(self._reductions))]
        rooms = [f.allocate(f"[{ACCUMULATORS} x {self._real}], align 64") for _ in totals_of]
        accumulators = [f.value(f"ptrtoint ptr {room} to i64") for room in rooms]
        with f.loop(0, whole, SEGMENT) as first:
            with f.loop(0, ACCUMULATORS, lanes) as column:
                self._prefetch(row, first + column * _CHAINS, _CHAINS * lanes)
                terms = self._run(
                    [(row, first + column + n * ACCUMULATORS) for n in range(_CHAINS)]
                )
                for (home, _), own, at in zip(self._reductions, terms, accumulators, strict=True):
                    total = functools.reduce(functools.partial(self._combined, home), own)
                    self._store(total, at + column * word)
            for (home, _), at, own_totals in zip(
                self._reductions, accumulators, totals_of, strict=True
            ):
                offsets = range(0, ACCUMULATORS * word, lanes * word)
                total = self._halved(home, [self._load(at + n, self._real) for n in offsets])
                self._store_first(
                    self._across_lanes(home, [total]), own_totals + first // SEGMENT * word
                )
        for (home, statistic), own_totals in zip(self._reductions, totals_of, strict=True):
            at = tile.statistic(statistic, number)
            with f.when(whole < width):
                (own_totals + whole // SEGMENT * word).store(at.load(self._real), self._real)
            f.call(f"{home.name.lower()}_segments", own_totals, segments)
            at.store(own_totals.load(self._real), self._real)

    def _ends(self, f: Function, whole: Word, width: Word) -> None:
        """Run the columns after the last whole segment, and make their totals statistics."""
        tile, lanes, count = self._tile, self._lanes, self._tile.count
        first, every = tile.scratch + tile.job.accumulators, ACCUMULATORS // lanes
        accumulators = [
            self._accumulator(first, n * every, 0) for n in range(len(self._reductions))
        ]

        def run(at: list[tuple[_Row, Word]], number: Word, mask: Vector | None = None) -> None:
            """``at`` is neighbouring vectors of row ``number``, or one each of it and the next."""
            terms, (row, column) = self._run(at, mask), at[0]
            vector = (column & ACCUMULATORS - 1) // lanes
            steps = [(n, 0) if own is row else (0, n) for n, (own, _) in enumerate(at)]
            for (home, _), values, start in zip(self._reductions, terms, accumulators, strict=True):
                places = [self._accumulator(start, vector + a, number + b) for a, b in steps]
                self._accumulate(f, home, values, places, column - whole < ACCUMULATORS, mask)

        def down(start: Word | int, chains: int, column: Word, mask: Vector | None = None) -> None:
            with f.loop(start, count - (chains - 1), chains) as counter:
                # Hidden from LLVM, which would keep more addresses than there are registers.
                number = f.value(f'call i64 asm "", "=r,0"(i64 {counter}) nounwind memory(none)')
                rows = [self._row(number, chain) for chain in range(chains)]
                run([(row, column) for row in rows], number, mask)

        chained = width & -(_CHAINS * lanes)
        with f.when(whole < chained), f.loop(0, count) as number:
            row = self._row(number)
            with f.loop(whole, chained, _CHAINS * lanes) as column:
                self._prefetch(row, column, _CHAINS * lanes)
                run([(row, column + chain * lanes) for chain in range(_CHAINS)], number)
        with f.loop(chained, width & -lanes, lanes) as column:
            down(0, _CHAINS, column)
            down(count & -_CHAINS, 1, column)
        with f.when(left := width & lanes - 1):
            numbers = Vector("i64", f"<{', '.join(f'i64 {n}' for n in range(lanes))}>", lanes)
            down(
                0, 1, width - left, self._binary("icmp slt", numbers, self._broadcast("i64", left))
            )
        filled = f.least((width - whole + (lanes - 1)) // lanes, every)
        for (home, statistic), at in zip(self._reductions, accumulators, strict=True):
            totals = tile.statistic(statistic, Word(f, "0"))
            f.call(f"{home.name.lower()}_ends", totals, at, filled, count)

    def _accumulate(
        self,
        f: Function,
        home: Home,
        values: list[Vector],
        places: list[Word],
        is_fresh: Word,
        mask: Vector | None,
    ) -> None:
        if mask:
            values = [self._select(mask, value, self._nothing(home)) for value in values]
        totals = [f.variable(value.name, value.type) for value in values]
        with f.when(is_fresh.equals(0)):
            for total, value, at in zip(totals, values, places, strict=True):
                total.set(self._combined(home, self._load(at, self._real), value).name)
        for total, at in zip(totals, places, strict=True):
            at.store(total.get(), values[0].type)

    def _prefetch(self, row: _Row, column: Word, elements: int) -> None:
        for start, size in row.ahead:
            for offset in range(0, elements * size, 64):
                self._fetch((start + column * size + offset).pointer.removeprefix("ptr "))

    def _run(
        self, at: Sequence[tuple[_Row, Word]], mask: Vector | None = None
    ) -> list[list[Vector]]:
        """Run the phase on a vector at each row and column. Gives the terms of each reduction."""
        step = self._step
        if len(at) > 1 and len(step.program.instructions) > MOST_CHAINED:
            each = [self._run([one], mask) for one in at]
            return [[term for (term,) in terms] for terms in zip(*each, strict=True)]

        def read(n: int) -> list[Vector]:
            if (place := step.reads[n]).home is Home.STATISTIC:
                return [row.statistics[n] for row, _ in at]
            return [self._read(place, row.starts[place], column, mask) for row, column in at]

        results = list(
            zip(step.writes, self._evaluate(step.program, self._fixed, len(at), read), strict=True)
        )
        first_sum = len(self._signature.dtypes) - self._signature.sums
        for place, values in results:
            if place.home is Home.OPERAND and place.number >= first_sum:
                self._add_to_sum(place, at, values, mask)
            elif not place.home.reduces:
                for (row, column), value in zip(at, values, strict=True):
                    self._write(place, row.starts[place], column, value, mask)
        return [values for place, values in results if place.home.reduces]

    def _add_to_sum(
        self,
        place: Place,
        at: Sequence[tuple[_Row, Word]],
        terms: list[Vector],
        mask: Vector | None,
    ) -> None:
        """All rows of a tile add to the same totals, so one column takes one load and one store."""
        start = at[0][0].starts[place]
        for column, own in itertools.groupby(zip(at, terms, strict=True), lambda pair: pair[0][1]):
            total = self._load(address := start + column * self._word, self._real, mask)
            for _, term in own:
                total = self._binary("fadd", total, term)
            self._store(total, address, mask)

    def _read(self, place: Place, start: Word, column: Word, mask: Vector | None) -> Vector:
        if place.home is Home.CARRIED:  # its rows are padded to whole vectors
            return self._load(start + column * self._word, self._real)
        dtype = self._signature.dtypes[place.number]
        return self._widen(self._load(start + column * dtype.size, STORED[dtype], mask), dtype)

    def _write(
        self, place: Place, start: Word, column: Word, value: Vector, mask: Vector | None
    ) -> None:
        if place.home is not Home.OPERAND:
            return self._store(value, start + column * self._word)
        program, dtypes = self._signature[:2]
        dtype = dtypes[place.number]
        at = start + column * dtype.size
        if {dtype, *dtypes[: program.inputs]} == {DType.BFLOAT16} and self._width == 32:
            return self._store(self._to_bfloat16(value), at, mask)
        return self._store(self._narrow(value, dtype), at, mask)

    def _rotate(self, f: Function, home: Home, row: Word, width: Word) -> None:
        """Rotate a carried row where it is."""
        lanes, word = self._lanes, self._word
        if home is Home.ROTATE_PAIRS:
            with f.loop(0, width, lanes) as column:
                pairs = self._load(at := row + column * word, self._real)
                order = [n - 1 if n % 2 else lanes + n + 1 for n in range(lanes)]
                self._store(self._shuffle(pairs, self._apply("neg", [pairs]), order), at)
            return
        half = width // 2
        for start, stop, count in (0, half & -lanes, lanes), (half & -lanes, half, 1):
            with f.loop(start, stop, count) as column:
                low, high, type = (
                    row + column * word,
                    row + (column + half) * word,
                    f"<{count} x {self._real}>",
                )
                a, b = low.load(type), high.load(type)
                low.store(f.value(f"fneg {type} {b}"), type)
                high.store(a, type)
