"""Folding accumulators to totals, in the order of ``formula/phases.py``."""

from __future__ import annotations

from cudnn_act.backends.cpu.builder import Operand, Word
from cudnn_act.backends.cpu.row_job import ACCUMULATOR_ROWS
from cudnn_act.backends.cpu.row_printer import RowPrinter
from cudnn_act.backends.cpu.vectors import Vector
from cudnn_act.formula.phases import ACCUMULATORS, Home

_NOTHING = {Home.SUM: "-0.0", Home.MAX: "0xFFF0000000000000"}
_NAN = "0x7FF8000000000000"


class FoldPrinter(RowPrinter):
    def _nothing(self, home: Home) -> Vector:
        return self._splat(self._real, _NOTHING[home])

    def _combined(self, home: Home, a: Vector, b: Vector) -> Vector:
        def emit(element: str, expression: str) -> Vector:
            return Vector(element, self._name(expression), a.lanes)

        if home is Home.SUM:
            return emit(a.element, f"fadd {a}, {b.name}")
        larger = emit(a.element, f"select {emit('i1', f'fcmp ogt {a}, {b.name}')}, {a}, {b}")
        is_nan = emit("i1", f"fcmp uno {a}, {b.name}")
        return emit(a.element, f"select {is_nan}, {a.type} splat ({a.element} {_NAN}), {larger}")

    def _halved(self, home: Home, vectors: list[Vector]) -> Vector:
        """Combine the upper half of the vectors with the lower, until one is left."""
        while (half := len(vectors) // 2) > 0:
            vectors = [self._combined(home, vectors[n], vectors[n + half]) for n in range(half)]
        return vectors[0]

    def _across_lanes(self, home: Home, vectors: list[Vector]) -> Vector:
        """The same within each vector. Lane ``n`` of the result has the total of vector ``n``."""
        half = self._lanes // 2
        while half:
            a, b = (vectors[::2], vectors[1::2]) if len(vectors) > 1 else (vectors, vectors)
            lower = [n for n in range(a[0].lanes * min(len(vectors), 2)) if not n & half]
            upper = [n + half for n in lower]
            vectors = [
                self._combined(home, self._shuffle(x, y, lower), self._shuffle(x, y, upper))
                for x, y in zip(a, b, strict=True)
            ]
            half //= 2
        return vectors[0]

    def _accumulator(self, start: Word, vector: Operand, row: Operand) -> Word:
        """For the ends of a tile's rows: all rows' first vectors, then their second, and so on."""
        size = self._lanes * self._word
        return start + vector * (ACCUMULATOR_ROWS * size) + row * size

    def _fold_functions(self, home: Home) -> None:
        self._fold_ends(home)
        self._fold_segments(home)

    def _fold_ends(self, home: Home) -> None:
        """``sum_ends(totals, accumulators, vectors, rows)``, with ``vectors`` filled per row."""
        f = self._start(f"{home.name.lower()}_ends", 4)
        totals, start, filled, rows = f.parameters
        for count in (1 << n for n in range(1, (ACCUMULATORS // self._lanes).bit_length())):
            with f.when((filled > count // 2) & (filled < count + 1)):
                with f.loop(filled, count) as vector, f.loop(0, rows) as row:
                    self._store(self._nothing(home), self._accumulator(start, vector, row))
                with f.loop(0, rows) as row:
                    places = [self._accumulator(start, n, row) for n in range(count)]
                    total = self._halved(home, [self._load(at, self._real) for at in places])
                    self._store(total, places[0])
        with f.loop(0, rows, self._lanes) as first:
            places = [self._accumulator(start, 0, first + n) for n in range(self._lanes)]
            found = self._across_lanes(home, [self._load(at, self._real) for at in places])
            self._store(found, totals + first * self._word)

    def _fold_segments(self, home: Home) -> None:
        """``sum_segments(totals, count)``, which leaves a row's total in the first of them."""
        name, word = home.name.lower(), self._word
        f = self._start(f"{name}_block", 3)
        totals, given, step = f.parameters
        count = f.variable(given)
        with f.repeat(lambda: count.get() > 1):
            self._globals["ctlz"] = "declare i64 @llvm.ctlz.i64(i64, i1)"
            zeros = f.value(f"call i64 @llvm.ctlz.i64(i64 {count.get() - 1}, i1 true)")
            half = f.value(f"lshr i64 {-(1 << 63)}, {zeros}")  # the largest power of two below it
            with f.loop(half, count.get()) as n:
                low, high = totals + (n - half) * step, totals + n * step
                a, b = (
                    Vector(self._real, str(at.load(f"<1 x {self._real}>")), 1) for at in (low, high)
                )
                self._store(self._combined(home, a, b), low)
            count.set(half)
        f = self._start(f"{name}_segments", 2)
        totals, segments = f.parameters
        with f.loop(0, segments, ACCUMULATORS) as first:
            f.call(
                f"{name}_block",
                totals + first * word,
                f.least(segments - first, ACCUMULATORS),
                word,
            )
        with f.when(segments > ACCUMULATORS):
            blocks = (segments + (ACCUMULATORS - 1)) // ACCUMULATORS
            f.call(f"{name}_block", totals, blocks, ACCUMULATORS * word)
