"""Assembling a kernel's OpenCL C from a program, its operands' dtypes and a skeleton."""

from __future__ import annotations

import functools
from importlib import resources
from typing import NamedTuple

from cudnn_act.backends.base import Task
from cudnn_act.backends.c_printer import print_statements, storage
from cudnn_act.formula.program import Program
from cudnn_act.support.dtypes import DType


class Module(NamedTuple):
    """All that a kernel's source depends on. Ranks, sizes, strides and numbers are not among it.

    A driver takes tenths of a second to build even an empty program, so kinds of layout are told
    apart at run time, by branches that all work-items take alike.
    """

    program: Program
    dtypes: tuple[DType, ...]
    sums: int
    #: Element ``i`` of every operand is its ``i``-th in memory.
    dense: bool


def module_of(task: Task) -> Module:
    layout = task.layout
    dtypes = tuple(operand.dtype for operand in layout.operands)
    dense = all(map(layout.is_dense, layout.operands))
    return Module(task.program, dtypes, len(layout.sums), dense)


@functools.cache
def _template(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def print_module(module: Module) -> str:
    program, dtypes, sums, dense = module
    listed = [f" DO({k}, {storage(dtype)})" for k, dtype in enumerate(dtypes)]
    first_sum = len(dtypes) - sums
    return f"""\
#define WIDTH {program.precision.width}

{_template("prelude.cl")}
// This kernel's formula and operands.

INLINE void formula(const real* in, const real* uniforms, real* out) {{
{print_statements(program)}
}}

enum {{ INPUTS = {program.inputs}, OUTPUTS = {first_sum - program.inputs}, SUMS = {sums} }};
enum {{ OPERANDS = {len(dtypes)}, UNIFORMS = {program.uniforms}, DENSE = {int(dense)} }};
#define EACH_INPUT(DO){"".join(listed[: program.inputs])}
#define EACH_OUTPUT(DO){"".join(listed[program.inputs : first_sum])}
#define EACH_SUM(DO){"".join(listed[first_sum:])}

{_template("addressing.cl")}
{_template("operands.cl")}
{_template("summing.cl" if sums else "elementwise.cl")}"""
