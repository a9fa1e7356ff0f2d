"""The source and the launch geometry of a row kernel; see rows.cu."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from cudnn_act.backends.base import MOST_ROWS_IN_A_PART, Task
from cudnn_act.backends.c_printer import template
from cudnn_act.backends.cuda import geometry, source
from cudnn_act.backends.cuda.form import (
    LONG_ROW,
    VECTOR_BYTES,
    Access,
    EntryPoint,
    Form,
    RowTuning,
    Tuning,
    is_near,
    lanes_of,
)
from cudnn_act.backends.layout import Operand
from cudnn_act.formula.phases import (
    ACCUMULATORS,
    ROTATED_BYTES,
    ROW_BLOCK,
    SEGMENT,
    Home,
    Place,
    Schedule,
    schedule,
)
from cudnn_act.formula.primitives import ROTATIONS
from cudnn_act.formula.program import Program
from cudnn_act.support.sizes import ceil_div, fixed

_WARP = 32
#: A warp adds up the totals of a row's blocks, so there could be 32. This is as on the CPU.
LONGEST_ROW = 16 * ROW_BLOCK
#: An H100's multiprocessors. This is not read from the device, so that sums have the same bits on
#: any card.
PROCESSORS = 132
#: A part's totals are written and read again. For a layer norm in 16 bits, that is under a tenth of
#: the traffic if a part has the first number of rows. To fill the GPU, it may have the second.
_USUAL_SHARE, _LEAST_SHARE = 27, 8


class RowSignature(NamedTuple):
    """All that a row kernel's source depends on. rows.cu explains the words."""

    program: Program
    form: Form
    tuning: RowTuning
    #: The threads that share a row, and the vectors that each holds.
    team: int
    vectors: int
    block: int
    sweeps: bool
    #: The most values to carry from one phase to the next.
    carried: int = 0
    holds_sums: bool = False

    @property
    def schedule(self) -> Schedule:
        per_row = tuple(access is Access.SPLAT for access in self.form.accesses)
        return schedule(self.program, per_row, self.carried)

    def fits(self, blocks: int) -> bool:
        """Whether this many blocks are likely to fit in the registers of a multiprocessor."""
        form, plan = self.form, self.schedule
        inputs = zip(form.dtypes[: self.program.inputs], form.accesses, strict=False)
        size = sum(dtype.size for dtype, access in inputs if access is Access.HELD)
        # Beside its sums, a thread that sweeps loads one vector at a time.
        held = size * (1 if self.sweeps and self.holds_sums else self.vectors) * form.lanes // 4
        vectors = self.vectors * (plan.carried + form.sums * self.holds_sums) + plan.most_reductions
        values = vectors * form.lanes + self.tuning.spare
        needed = held + values * self.program.precision.width // 32
        # Each of four schedulers has 512 registers for each lane, which its warps share.
        return needed <= min(512 // ceil_div(blocks * self.block, 4 * _WARP) // 8 * 8, 255)

    @property
    def takes_turns(self) -> bool:
        return bool(self.form.sums) or not (self.fits(2) or self.sweeps)


def _rotates_halves(program: Program) -> bool:
    return any(step.op == "rotate_halves" for step in program.instructions)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _team(width: int, lanes: int, program: Program) -> tuple[int, int]:
    """The threads for a row, and the vectors of each. Lengths that are alike share a kernel."""
    if width <= SEGMENT:
        room = max(fixed(_power_of_two(width)), lanes)
        return min(room, ACCUMULATORS) // lanes, ceil_div(room, ACCUMULATORS)
    threads = ceil_div(min(width, ROW_BLOCK), SEGMENT) * (ACCUMULATORS // lanes)
    team = ceil_div(threads, _WARP) * _WARP if threads > _WARP else _power_of_two(threads)
    # Where rounding up would idle many threads, as for 768 elements, teams straddle warps instead.
    # A block of those would need too much shared memory to rotate its rows.
    if 8 * threads < 7 * team and not _rotates_halves(program):
        team = threads if math.lcm(fixed(threads), _WARP) <= 8 * _WARP else team
    return fixed(team), SEGMENT // ACCUMULATORS


def _block(team: int, least: int) -> int:
    """Whole warps and whole teams. The number of teams is a power of two."""
    whole = math.lcm(team, _WARP)
    return whole * _power_of_two(ceil_div(least, whole))


def signature_of(task: Task, tunings: Tuning) -> RowSignature:
    program, layout, width = task.program, task.layout, task.layout.shape[-1]
    tuning = tunings.summing_rows if layout.sums else tunings.rows

    def access(operand: Operand) -> Access:
        if not operand.strides[-1]:
            return Access.SPLAT
        return Access.HELD if layout.elements(operand) == layout.size else Access.ROWS

    lanes = min(max(lanes_of(layout), 4), 512 // program.precision.width)
    if _team(width, lanes, program)[0] > tuning.team:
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
    sweeps = width > ROW_BLOCK or (width >= LONG_ROW and width % lanes != 0)
    return _fitted(program, form, tuning, *_team(width, lanes, program), sweeps, width <= ROW_BLOCK)


@functools.lru_cache(maxsize=512)
def _fitted(
    program: Program,
    form: Form,
    tuning: RowTuning,
    team: int,
    vectors: int,
    must_sweep: bool,
    is_one_span: bool,
) -> RowSignature:
    """Choose the block, and what its registers hold: sums first, then the row, then the carried."""
    if _block(team, tuning.block) > tuning.team > team:  # idle threads cost less than registers
        team = _power_of_two(team)
    # A rotated row is carried whole, and passes through shared memory.
    rotates = any(step.op in ROTATIONS for step in program.instructions)
    rotated = vectors * form.lanes * program.precision.width // 8 * _rotates_halves(program)
    must_sweep &= not rotates
    least = RowSignature(program, form, tuning, team, vectors, _block(team, 1), must_sweep)
    ways = [] if must_sweep else [(False, n) for n in reversed(range(tuning.carried + 1))]
    ways += [(True, 0)] * (must_sweep or (form.sums > 0 and not rotates))
    choices = (
        least._replace(block=block, sweeps=sweeps, carried=carried, holds_sums=form.sums > 0)
        for block in (_block(team, tuning.block), least.block)
        for sweeps, carried in ways
        if is_one_span and block * rotated <= 2 * ROTATED_BYTES
    )
    return next((choice for choice in choices if choice.fits(1)), least)


def parts(groups: int, rows: int, tuning: RowTuning) -> int:
    """Whole waves of blocks, if there are the rows for one."""
    wave = max(PROCESSORS // groups, 1)
    waves = max(min(rows // (wave * _USUAL_SHARE), tuning.waves), 1) if groups < PROCESSORS else 1
    waves = max(waves, ceil_div(rows, wave * MOST_ROWS_IN_A_PART))
    return max(min(wave * waves, rows // _LEAST_SHARE), 1)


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
    in_block, crew = signature.block // signature.team, 1
    most = signature.tuning.waves * PROCESSORS * in_block
    if signature.holds_sums:
        wanted = min(ceil_div(most, groups * task.parts), ceil_div(rows, task.parts))
        crew = min(_power_of_two(wanted), in_block)
    teams = task.parts * crew if layout.sums else min(rows, most) if signature.takes_turns else rows
    fields = [*geometry.divisor(form, teams), groups * teams, rows, ceil_div(rows, teams)]
    fields += [layout.kept, crew.bit_length() - 1]
    fields += geometry.axes_and_strides(form, layout, range(form.rank))
    grid = ceil_div(groups * teams, in_block)
    return geometry.Geometry(form.entries[0 if is_wide else -1], (grid,), fields)


def _print_places(places: Sequence[Place]) -> str:
    return (
        f"Places<{', '.join(f'Place<{_NAMES.get(home, home.name)}, {n}>' for home, n in places)}>"
    )


#: Renamed in C++, where ``CARRIED`` is already the number of carried values.
_NAMES = {Home.CARRIED: "KEPT"}


def print_module(signature: RowSignature) -> str:
    program, form, plan = signature.program, signature.form, signature.schedule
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
    # The kernel for rows that are not aligned takes more registers, and is not held to two blocks.
    blocks = 1 + signature.fits(2)
    entries = "".join(
        f'extern "C" __global__ void __launch_bounds__(BLOCK, {min(blocks, entry.lanes)})\n'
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
constexpr int TEAM = {signature.team}, VECTORS = {signature.vectors}, LANES = {form.lanes};
constexpr int STATISTICS = {plan.statistics}, CARRIED = {plan.carried};
constexpr int STATISTIC_NUMBERS[] = {{{statistics}}};
template <int K> constexpr int STATISTIC_OF = STATISTIC_NUMBERS[K];
constexpr bool SWEEPS = {str(signature.sweeps).lower()};
constexpr bool TAKES_TURNS = {str(signature.takes_turns).lower()};
constexpr bool HOLDS_SUMS = {str(signature.holds_sums).lower()};
constexpr bool ROTATES_HALVES = {str(_rotates_halves(signature.program)).lower()};

{template("cuda/operands.cuh")}
{template("cuda/rows.cu")}
{entries}"""
