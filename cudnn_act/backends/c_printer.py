"""Printing a program as C, for CUDA and OpenCL alike.

The text relies on a prelude for the types ``real``, ``bits`` and ``truth``, which may be vectors,
and for each primitive of ``formula/primitives.py`` that C has no operator or function for.
Every name in it is made up here, so nothing that a user wrote reaches a compiler.
"""

from __future__ import annotations

import functools
import math
from importlib import resources

import numpy as np

from cudnn_act.formula.precision import Precision
from cudnn_act.formula.primitives import Kind
from cudnn_act.formula.program import Instruction, Program
from cudnn_act.support.dtypes import DType

_OPERATORS = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}"},
    **{"lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}", "ne": "{} != {}"},
    **{"and": "{} && {}", "or": "{} || {}", "not": "!{}", "select": "{} ? {} : {}"},
    **{"iadd": "{} + {}", "isub": "{} - {}", "iand": "{} & {}", "ior": "{} | {}"},
    **{"shl": "{} << {}", "shr": "{} >> {}", "abs": "fabs({})"},
}


@functools.cache
def template(path: str) -> str:
    """The text of a prelude or a skeleton, by its path within ``backends/``."""
    return resources.files(__package__).joinpath(path).read_text("utf-8")


def storage(dtype: DType) -> str:
    """A prelude's name for how a dtype is loaded and stored."""
    return "BYTE" if dtype.size == 1 else dtype.name


def print_statements(program: Program) -> str:
    """Statements that compute ``out[]`` from ``in[]`` and ``uniforms[]``, all arrays of ``real``.

    A condition comes in as 0 or not 0. An 8-bit value comes and goes as the low bits of a ``real``.
    """
    names: list[str] = []
    lines: list[str] = []
    for instruction in program.instructions:
        op, kind, args, attr = instruction
        if op == "const":
            names.append(_literal(instruction, program.precision))
            continue
        if op in ("input", "uniform"):
            source = f"{'in' if op == 'input' else 'uniforms'}[{attr}]"
            expression = source if kind is Kind.REAL else f"to_bits({source})"
            expression += " != (bits)0" if kind is Kind.TRUTH else ""
        else:
            call = f"{op}({', '.join('{}' for _ in args)})"
            expression = _OPERATORS.get(op, call).format(*(names[arg] for arg in args))
        names.append(f"v{len(lines)}")
        lines.append(f"const {kind.value} {names[-1]} = {expression};")
    for n, position in enumerate(program.outputs):
        is_real = program.instructions[position].kind is Kind.REAL
        lines.append(
            f"out[{n}] = {names[position] if is_real else f'from_bits({names[position]})'};"
        )
    return "\n".join(f"  {line}" for line in lines)


def _literal(constant: Instruction, precision: Precision) -> str:
    if constant.kind is Kind.TRUTH:
        return f"((bits){constant.attr} != (bits)0)"
    encoding = f"(bits){constant.attr:#x}{'u' if precision.width == 32 else 'ul'}"
    value = precision.from_bits(constant.attr)
    tiny = constant.attr % precision.sign_bit and abs(value) < precision.smallest_normal
    if constant.kind is Kind.BITS:
        return encoding
    if not math.isfinite(value) or tiny:
        return f"from_bits({encoding})"
    # Both are the shortest decimals that read back exactly.
    return f"(real){str(np.float32(value)) + 'f' if precision.width == 32 else repr(value)}"
