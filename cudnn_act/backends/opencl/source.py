"""Assembling a kernel's OpenCL C from a program, its operands' dtypes and a skeleton."""

from __future__ import annotations

from typing import NamedTuple

from cudnn_act.backends.base import Task
from cudnn_act.backends.c_printer import print_statements, storage, template
from cudnn_act.formula.phases import ROTATED_BYTES, Home, Place, Step, schedule
from cudnn_act.formula.program import Program
from cudnn_act.support.dtypes import DType


class Signature(NamedTuple):
    """All that a kernel's source depends on. Ranks, sizes, strides and numbers are not among it.

    A driver takes tenths of a second to build even an empty program, so kinds of layout are told
    apart at run time, by branches that all work-items take alike.
    """

    program: Program
    dtypes: tuple[DType, ...]
    sums: int
    #: Element ``i`` of every operand is its ``i``-th in memory.
    dense: bool
    #: For a program that reduces or rotates rows, ``Task.per_row``.
    per_row: tuple[bool, ...] = ()


def signature_of(task: Task) -> Signature:
    layout = task.layout
    dtypes = tuple(operand.dtype for operand in layout.operands)
    if task.program.is_rowwise:
        return Signature(task.program, dtypes, len(layout.sums), False, task.per_row)
    dense = all(map(layout.is_dense, layout.operands))
    return Signature(task.program, dtypes, len(layout.sums), dense)


def print_module(signature: Signature) -> str:
    program, dtypes, sums, dense, per_row = signature
    listed = [f" DO({k}, {storage(dtype)})" for k, dtype in enumerate(dtypes)]
    first_sum = len(dtypes) - sums
    formula = _print_schedule(signature) if per_row else _print_function("formula", program)
    skeleton = "rows.cl" if per_row else "summing.cl" if sums else "elementwise.cl"
    return f"""\
#define WIDTH {program.precision.width}

{template("opencl/prelude.cl")}
// This kernel's formula and operands.

{formula}

enum {{ INPUTS = {program.inputs}, OUTPUTS = {first_sum - program.inputs}, SUMS = {sums} }};
enum {{ OPERANDS = {len(dtypes)}, UNIFORMS = {program.uniforms}, DENSE = {int(dense)} }};
enum {{ ROWWISE = {int(bool(per_row))} }};
#define EACH_INPUT(DO){"".join(listed[: program.inputs])}
#define EACH_OUTPUT(DO){"".join(listed[program.inputs : first_sum])}
#define EACH_SUM(DO){"".join(listed[first_sum:])}

{template("opencl/addressing.cl")}
{template("opencl/operands.cl")}
{template("opencl/" + skeleton)}"""


def _print_function(name: str, program: Program) -> str:
    head = f"INLINE void {name}(const real* in, const real* uniforms, real* out)"
    return f"{head} {{\n{print_statements(program)}\n}}"


def _print_step(signature: Signature, index: int, step: Step) -> str:
    """A step's function, and the macro ``STEP`` with its number, which runs it; see rows.cl."""

    def access(way: str, n: int, place: Place) -> str:
        if place.home is not Home.OPERAND:
            return f"{way}_{place.home.name}({n}, {place.number})"
        way = "ADD" if place.number >= len(signature.dtypes) - signature.sums else way
        return f"{way}_OPERAND({n}, {place.number}, {storage(signature.dtypes[place.number])})"

    writes = list(enumerate(step.writes))
    lines = [
        "{" if step.per_row else f"PHASE(REDUCTIONS{index},",
        f"real in[{len(step.reads) + 1}], out[{len(writes)}];",
        *(access("READ", n, place) for n, place in enumerate(step.reads)),
        f"step{index}(in, uniforms, out);",
        *(access("WRITE", n, place) for n, place in writes),
        "}" if step.per_row else ")",
    ]
    reductions = (
        f" DO({n}, {number}, {home.name})" for n, (home, number) in writes if home.reduces
    )
    body = " \\\n  ".join(lines)
    return f"""\
{_print_function(f"step{index}", step.program)}
#define REDUCTIONS{index}(DO){"".join(reductions)}
#define STEP{index} {body}

"""


def _print_schedule(signature: Signature) -> str:
    plan = schedule(signature.program, signature.per_row, 0)
    types = list(map(storage, signature.dtypes))
    calls = [
        *(f"LOAD_STATISTIC({n}, {k}, {types[k]})" for k, n in plan.loads),
        *(f"STEP{index}" for index in range(len(plan.steps))),
        *(f"STORE_STATISTIC({n}, {k}, {types[k]})" for k, n in plan.stores),
    ]
    written = [place for step in plan.steps for place in step.writes]
    in_pairs = sum(1 << number for home, number in written if home is Home.ROTATE_PAIRS)
    return f"""\
{"".join(_print_step(signature, index, step) for index, step in enumerate(plan.steps))}\
#define EACH_STEP {" ".join(calls)}

enum {{ STATISTICS = {plan.statistics}, REDUCTIONS = {plan.most_reductions} }};
enum {{ ROTATED = {plan.carried}, ROTATED_BYTES = {ROTATED_BYTES}, IN_PAIRS = {in_pairs} }};"""
