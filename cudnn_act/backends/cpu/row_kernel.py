"""Printing a program that reduces or rotates rows as LLVM functions. Start reading here.

A work item is a run of consecutive rows. ``kernel`` takes them a *tile* at a time: as many rows as
stay in the first cache level from one phase to the next. For each tile it calls these functions,
which follow the program's schedule from ``formula/phases.py`` and each go through all its rows:

- ``load`` copies the inputs that have one value per row to the tile's statistics.
- ``phase<n>`` sweeps over the elements of the rows. ``row_phase.py`` prints it.
- ``statistics<n>`` computes statistics from other statistics, with one row in each lane.
- ``store`` copies statistics to the outputs that have one value per row.

``row_job.py`` says where all of these find their data. An elementwise program with several values
per row may come here too, and then has one phase.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from cudnn_act.backends.cpu.builder import Function, Record, Word
from cudnn_act.backends.cpu.instructions import CHAINS, LONG_PROGRAM, Evaluator
from cudnn_act.backends.cpu.job import Job
from cudnn_act.backends.cpu.row_job import (
    MOST_ROWS_IN_A_TILE,
    RowJob,
    RowOperand,
    RowSignature,
    Tile,
)
from cudnn_act.backends.cpu.row_phase import Phase, print_folds, read_statistic
from cudnn_act.backends.cpu.vectors import STORED, Vector
from cudnn_act.formula.phases import Step
from cudnn_act.support.dtypes import DType


def print_row_kernel(signature: RowSignature) -> str:
    """A module whose entry point is ``kernel(call, item, scratch)``."""
    e, schedule = Evaluator(signature.target, signature.program.precision.width), signature.schedule
    if schedule.loads:
        _copy_statistics(e, e.begin("load", 4), signature, schedule.loads)
    for n, step in enumerate(schedule.steps):
        if step.per_row:
            _compute_statistics(e, e.begin(f"statistics{n}", 4), signature, step)
        else:
            Phase(e, e.begin(f"phase{n}", 4), signature, step).print()
    if schedule.stores:
        _copy_statistics(e, e.begin("store", 4), signature, schedule.stores)
    for_each_tile = [f.name for f in e.functions]
    for home in dict.fromkeys(place.home for step in schedule.steps for place in step.writes):
        if home.reduces:
            print_folds(e, home)
    internal = [str(f).replace("define", "define internal", 1) for f in e.functions]
    e.declare("declare i64 @memset(i64, i64, i64)")
    head = f"; vectors of {e.lanes} x {e.real} for {signature.target.cpu}"
    return "\n".join([head, *internal, str(_kernel(signature, for_each_tile)), e.declarations()])


def _kernel(signature: RowSignature, for_each_tile: Sequence[str]) -> Function:
    """Cut one work item into tiles, and call the named functions on each."""
    f, operands = Function("kernel", 3), len(signature.dtypes)
    call, item, scratch = f.parameters
    common, job = Record(Job, call[0]), Record(RowJob, call[0] + ctypes.sizeof(Job))
    table, size = job.address + ctypes.sizeof(RowJob), ctypes.sizeof(RowOperand)
    shape, rank, places = table + operands * size, job.rank, f.stack(16 * operands)
    strides = [shape + rank * (8 * n + 8) for n in range(operands)]
    group, part = item // common.parts, item % common.parts
    origins, first_sum = [], operands - signature.sums
    for n in range(operands):
        operand = Record(RowOperand, table + n * size)
        origins.append((call + 8 + common.uniforms_size)[operand.slot] + operand.offset)
        origins[n] += part * job.part_stride if n >= first_sum else 0
        places[operands + n] = strides[n][rank - 1]
    # Clear the statistics. Lanes past a tile's last row might otherwise hold slow subnormals.
    f.call("memset", scratch, 0, job.accumulators)
    first = part * job.share
    row, end = f.variable(first), f.least(first + job.share, job.rows)
    with f.repeat(lambda: row.get() < end):
        index = group * job.rows + row.get()
        rest, addresses = f.variable(index), list(map(f.variable, origins))
        with f.loop(0, rank) as from_inside:
            axis = rank - from_inside - 1
            coordinate = rest.get() % shape[axis]
            rest.set(rest.get() // shape[axis])
            for address, own_strides in zip(addresses, strides, strict=True):
                address.set(address.get() + coordinate * own_strides[axis])
        for n, address in enumerate(addresses):
            places[n] = address.get()
        for n in range(first_sum, operands):
            with f.when(row.get().equals(first)):
                f.call("memset", places[n], 0, job.width * (signature.program.precision.width // 8))
        # A tile's rows are evenly spaced, so it stops where the innermost of the outer axes ends.
        left_on_axis = shape[rank - 1] - index % shape[rank - 1]
        count = f.least(f.least(end - row.get(), job.tile), left_on_axis)
        for name in for_each_tile:
            f.call(name, call, scratch, places, count)
        row.set(row.get() + count)
    return f


def _copy_statistics(
    e: Evaluator, f: Function, signature: RowSignature, pairs: Sequence[tuple[int, int]]
) -> None:
    """For each pair of an operand and a statistic, copy from an input or to an output."""
    tile = Tile(f, signature)
    with f.loop(0, tile.count) as row:
        for operand, number in pairs:
            dtype = signature.dtypes[operand]
            dtype = DType.UINT8 if dtype.size == 1 else dtype  # a condition too is kept as bits
            element, statistic = tile.row(operand, row), tile.statistic(number, row)
            if operand < signature.program.inputs:
                e.store_first_lane(e.widen(e.load_scalar(element, STORED[dtype]), dtype), statistic)
            else:
                value = e.load_scalar(statistic, e.real if dtype.is_float else e.bits)
                e.store_first_lane(e.narrow(value, dtype), element)


def _compute_statistics(e: Evaluator, f: Function, signature: RowSignature, step: Step) -> None:
    """If the rows fill several vectors, those run as chains, which hides a division's latency."""
    tile, fixed = Tile(f, signature), e.invariants(step.program)

    def run(rows: list[Word]) -> None:
        """Run the step on one vector of statistics from each of these rows on."""

        def read(n: int) -> list[Vector]:
            addresses = (tile.statistic(step.reads[n].number, row) for row in rows)
            return [read_statistic(e, e.load, at, step.program, n) for at in addresses]

        results = e.evaluate(step.program, fixed, len(rows), read)
        for place, values in zip(step.writes, results, strict=True):
            for row, value in zip(rows, values, strict=True):
                e.store(value, tile.statistic(place.number, row))

    at_once = min(CHAINS * e.lanes, MOST_ROWS_IN_A_TILE)
    if len(step.program.instructions) <= LONG_PROGRAM:
        with f.when(tile.count > e.lanes):
            with f.loop(0, tile.count, at_once) as row:
                run([row + n for n in range(0, at_once, e.lanes)])
            f.leave()
    with f.loop(0, tile.count, e.lanes) as row:
        run([row])
