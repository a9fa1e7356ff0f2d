"""The source and the launch geometry of a row kernel; see rows.cu."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from cudnn_act.backends.base import Task
from cudnn_act.backends.c_printer import template
from cudnn_act.backends.cuda import geometry, source
from cudnn_act.backends.cuda.form import (
    VECTOR_BYTES,
    Access,
    EntryPoint,
    Form,
    Tuning,
    is_near,
    lanes_of,
)
from cudnn_act.backends.layout import Operand
from cudnn_act.formula.phases import ACCUMULATORS, SEGMENT, Home, Place, Schedule, schedule
from cudnn_act.formula.program import Program
from cudnn_act.support.sizes import ceil_div, fixed

_WARP = 32


class RowSignature(NamedTuple):
    """All that a row kernel's source depends on. Of a row's length that is only its team."""

    program: Program
    form: Form
    #: The threads that share a row, and the vectors that each holds.
    team: int
    vectors: int
    tuning: Tuning

    @property
    def block(self) -> int:
        return math.lcm(self.team, _WARP if _WARP % self.team else self.tuning.shared_block)

    @property
    def schedule(self) -> Schedule:
        per_row = tuple(access is Access.SPLAT for access in self.form.accesses)
        is_cramped = self.form.sums and self.block > self.tuning.roomy_block
        return schedule(self.program, per_row, 0 if is_cramped else self.tuning.carried)


def _rotates_halves(program: Program) -> bool:
    return any(step.op == "rotate_halves" for step in program.instructions)


def _team(width: int, lanes: int, program: Program, tuning: Tuning) -> tuple[int, int]:
    """The threads for a row, and the vectors of each. Lengths that are alike share a kernel."""
    if width <= SEGMENT:
        room = max(1 << fixed((width - 1).bit_length()), lanes)
        return min(room, ACCUMULATORS) // lanes, ceil_div(room, ACCUMULATORS)
    threads = ceil_div(width, SEGMENT) * (ACCUMULATORS // lanes)
    team = ceil_div(threads, _WARP) * _WARP if threads > _WARP else 1 << (threads - 1).bit_length()
    # Where rounding up would idle many threads, as for 768 elements, teams straddle warps instead.
    # A block of those would need too much shared memory to rotate its rows.
    if 8 * threads < 7 * team and not _rotates_halves(program):
        team = threads if math.lcm(fixed(threads), _WARP) <= tuning.roomy_block else team
    return fixed(team), SEGMENT // ACCUMULATORS


def signature_of(task: Task, tuning: Tuning) -> RowSignature:
    layout = task.layout

    def access(operand: Operand) -> Access:
        if not operand.strides[-1]:
            return Access.SPLAT
        return Access.HELD if layout.elements(operand) == layout.size else Access.ROWS

    lanes = min(max(lanes_of(layout), 4), 512 // task.program.precision.width)
    if _team(layout.shape[-1], lanes, task.program, tuning)[0] > tuning.largest_team:
        lanes *= 2
    form = Form(
        tuple(operand.dtype for operand in layout.operands),
        tuple(map(access, layout.operands)),
        ((1,) * len(layout.inputs), (1,) * len(layout.outputs)),
        len(layout.shape),
        lanes,
        streams=1,
        entries=(EntryPoint("wide", lanes), EntryPoint("single", 1)),
        is_large=layout.size >= 1 << 31 or not all(is_near(layout, o) for o in layout.operands),
        sums=len(layout.sums),
    )
    team, vectors = _team(layout.shape[-1], lanes, task.program, tuning)
    return RowSignature(task.program, form, team, vectors, tuning)


def parts(groups: int, rows: int, width: int, tuning: Tuning) -> int:
    threads = ceil_div(width, SEGMENT) * 8
    return min(ceil_div(tuning.wave, groups * threads), rows // tuning.least_share)


def configure(signature: RowSignature, task: Task, addresses: Sequence[int]) -> geometry.Geometry:
    layout, form, (groups, rows) = task.layout, signature.form, task.rows
    geometry.check_alignment(layout, addresses)
    pieces = 2 if _rotates_halves(signature.program) else 1
    is_wide = layout.shape[-1] % (pieces * form.lanes) == 0 and not any(
        step % min(form.lanes * operand.size, VECTOR_BYTES)
        for operand, address in zip(layout.operands, addresses, strict=True)
        if operand.strides[-1]
        for step in (address, *(operand.strides[:-1] if layout.size > layout.shape[-1] else ()))
    )
    parts = task.parts if layout.sums else rows
    fields = [
        *geometry.divisor(form, parts),
        groups * parts,
        rows,
        ceil_div(rows, parts),
        layout.kept,
    ]
    fields += geometry.axes_and_strides(form, layout, range(form.rank))
    grid = ceil_div(groups * parts, signature.block // signature.team)
    return geometry.Geometry(form.entries[0 if is_wide else -1], (grid,), fields)


def _print_places(places: Sequence[Place]) -> str:
    return (
        f"Places<{', '.join(f'Place<{_NAMES.get(home, home.name)}, {n}>' for home, n in places)}>"
    )


#: Renamed in C++, where ``CARRIED`` is already the number of carried values.
_NAMES = {Home.CARRIED: "KEPT"}


def print_module(signature: RowSignature) -> str:
    program, form, team, vectors, tuning = signature
    plan = signature.schedule
    steps = "".join(
        f"""
struct Step{n} : Library {{
  static constexpr bool PER_ROW = {str(step.per_row).lower()};
  using Reads = {_print_places(step.reads)};
  using Writes = {_print_places(step.writes)};
{source.print_operator(step.program)}
}};
"""
        for n, step in enumerate(plan.steps)
    )
    statistic_of = dict(plan.loads + plan.stores)
    statistics = ", ".join(str(statistic_of.get(n, 0)) for n in range(len(form.dtypes)))
    holds_sums = 0 < form.sums <= tuning.held_sums and signature.block <= tuning.roomy_block
    entries = "".join(
        f'extern "C" __global__ void __launch_bounds__(BLOCK, 1)\n'
        f"{entry.name}(const Arguments<Geometry> a) {{\n"
        f"  kernel<{str(entry.lanes > 1).lower()}>(a);\n}}\n"
        for entry in form.entries
    )
    return f"""\
{source.print_prelude(program, form)}
enum Home {{ {", ".join(_NAMES.get(home, home.name) for home in Home)} }};
template <Home H, int K> struct Place {{
  static constexpr Home home = H;
  static constexpr int number = K;
}};
template <class...> struct Places {{}};
{steps}
using Steps = Places<{", ".join(f"Step{n}" for n in range(len(plan.steps)))}>;

{source.print_operands(program, form, signature.block, streaming=False)}\
constexpr int TEAM = {team}, VECTORS = {vectors}, LANES = {form.lanes};
constexpr int STATISTICS = {plan.statistics}, CARRIED = {plan.carried};
constexpr int STATISTIC_NUMBERS[] = {{{statistics}}};
template <int K> constexpr int STATISTIC_OF = STATISTIC_NUMBERS[K];
constexpr bool HOLDS_SUMS = {str(holds_sums).lower()};
constexpr bool ROTATES_HALVES = {str(_rotates_halves(signature.program)).lower()};

{template("cuda/operands.cuh")}
{template("cuda/rows.cu")}
{entries}"""
