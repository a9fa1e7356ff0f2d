"""Printing a program that reduces or rotates rows as LLVM functions.

``kernel`` runs one work item, tile by tile. It calls one function for each step of the program's
schedule, and each of those goes through all rows of the tile.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from cudnn_act.backends.cpu.builder import Function, Record, Word
from cudnn_act.backends.cpu.job import Job
from cudnn_act.backends.cpu.row_job import MOST_ROWS_IN_A_TILE, RowOperand, Rows
from cudnn_act.backends.cpu.row_phases import PhasePrinter
from cudnn_act.backends.cpu.row_printer import MOST_CHAINED, RowSignature, Tile, kinds
from cudnn_act.backends.cpu.vectors import STORED, Vector
from cudnn_act.formula.phases import Step
from cudnn_act.support.dtypes import DType


def print_row_kernel(signature: RowSignature) -> str:
    """``kernel(call, item, scratch)``."""
    return _Printer(signature).module()


class _Printer(PhasePrinter):
    def module(self) -> str:
        names = [self._moving("load", self._schedule.loads)] if self._schedule.loads else []
        for n, step in enumerate(self._schedule.steps):
            f = self._start(f"statistics{n}" if step.per_row else f"phase{n}", 4)
            (self._statistics if step.per_row else self._phase)(f, step)
            names.append(f.name)
        names += [self._moving("store", self._schedule.stores)] if self._schedule.stores else []
        for home in dict.fromkeys(p.home for s in self._schedule.steps for p in s.writes):
            if home.reduces:
                self._fold_functions(home)
        self._kernel(names)
        self._globals["memset"] = "declare i64 @memset(i64, i64, i64)"
        head = f"; vectors of {self._lanes} x {self._real} for {self._target.cpu}"
        functions = (str(f).replace("define", "define internal", 1) for f in self._functions[:-1])
        return "\n".join([head, *functions, str(self._functions[-1]), self._declarations()])

    def _kernel(self, steps: Sequence[str]) -> None:
        f, operands = self._start("kernel", 3), len(self._signature.dtypes)
        call, item, scratch = f.parameters
        whole, job = Record(Job, call[0]), Record(Rows, call[0] + ctypes.sizeof(Job))
        table, size = job.address + ctypes.sizeof(Rows), ctypes.sizeof(RowOperand)
        shape, rank, places = table + operands * size, job.rank, f.stack(16 * operands)
        strides = [shape + rank * (8 * n + 8) for n in range(operands)]
        group, part = item // whole.parts, item % whole.parts
        origins, first_sum = [], operands - self._signature.sums
        for n in range(operands):
            operand = Record(RowOperand, table + n * size)
            origins.append((call + 8 + whole.uniforms_size)[operand.slot] + operand.offset)
            origins[n] += part * job.part_stride if n >= first_sum else 0
            places[operands + n] = strides[n][rank - 1]
        f.call("memset", scratch, 0, job.accumulators)  # or idle lanes might hold slow subnormals
        first = part * job.share
        row, end = f.variable(first), f.least(first + job.share, job.rows)
        with f.repeat(lambda: row.get() < end):
            index = group * job.rows + row.get()
            rest, addresses = f.variable(index), list(map(f.variable, origins))
            with f.loop(0, rank) as from_inside:
                axis = rank - from_inside - 1
                coordinate = rest.get() % shape[axis]
                rest.set(rest.get() // shape[axis])
                for address, steps_of in zip(addresses, strides, strict=True):
                    address.set(address.get() + coordinate * steps_of[axis])
            for n, address in enumerate(addresses):
                places[n] = address.get()
            for n in range(first_sum, operands):
                with f.when(row.get().equals(first)):
                    f.call("memset", places[n], 0, job.width * self._word)
            in_line = shape[rank - 1] - index % shape[rank - 1]
            count = f.least(f.least(end - row.get(), job.tile), in_line)
            for name in steps:
                f.call(name, call, scratch, places, count)
            row.set(row.get() + count)

    def _moving(self, way: str, pairs: Sequence[tuple[int, int]]) -> str:
        """The function that loads or stores the operands which have one value per row."""
        tile = Tile(f := self._start(way, 4), self._signature)
        with f.loop(0, tile.count) as row:
            for operand, number in pairs:
                dtype = self._signature.dtypes[operand]
                dtype = DType.UINT8 if dtype.size == 1 else dtype
                there, here = tile.row(operand, row), tile.statistic(number, row)
                if way == "load":
                    self._store_first(self._widen(self._scalar(there, STORED[dtype]), dtype), here)
                else:
                    value = self._scalar(here, self._real if dtype.is_float else self._bits)
                    self._store_first(self._narrow(value, dtype), there)
        return way

    def _statistics(self, f: Function, step: Step) -> None:
        """Compute a tile's statistics, one row per lane. Chains hide a division's latency."""
        tile, fixed, lanes = Tile(f, self._signature), self._invariants(step.program), self._lanes

        def run(rows: list[Word]) -> None:
            def read(n: int) -> list[Vector]:
                number, kind = step.reads[n].number, kinds(step.program)[n]
                return [
                    self._as_kind(self._load, tile.statistic(number, row), kind) for row in rows
                ]

            results = self._evaluate(step.program, fixed, len(rows), read)
            for place, values in zip(step.writes, results, strict=True):
                for row, value in zip(rows, values, strict=True):
                    self._store(value, tile.statistic(place.number, row))

        chained = min(self._signature.chains * lanes, MOST_ROWS_IN_A_TILE)
        if len(step.program.instructions) <= MOST_CHAINED:
            with f.when(tile.count > lanes):
                with f.loop(0, tile.count, chained) as row:
                    run([row + n for n in range(0, chained, lanes)])
                f.leave()
        with f.loop(0, tile.count, lanes) as row:
            run([row])
