"""Taking two operands that alternate in memory as one operand of pairs, which is contiguous."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from cudnn_act.backends.base import Task
from cudnn_act.backends.layout import Operand
from cudnn_act.formula.program import Program


def paired_up(task: Task) -> Task:
    """``task`` with an operand of width 2 for each two that are the even and odd columns of one.

    The program's inputs then start with the first element of each operand, and go on with the
    second of each that has one. So do its outputs. A task with sums stays as it is.
    """
    layout = task.layout
    (inputs, read), (outputs, written) = _pair(layout.inputs), _pair(layout.outputs)
    if layout.sums or len(inputs) + len(outputs) == len(layout.operands):
        return task
    program = _reordered(task.program, read, written)
    return task._replace(program=program, layout=layout._replace(inputs=inputs, outputs=outputs))


def _pair(operands: Sequence[Operand]) -> tuple[tuple[Operand, ...], tuple[int, ...]]:
    """The new operands, and the numbers of the old ones in the program's new order."""
    odd: dict[int, int] = {}
    for n, even in enumerate(operands):
        if even.strides[-1] == 2 * even.dtype.size and n not in odd.values():
            partner = even.shifted(even.dtype.size)
            later = (k for k in range(n + 1, len(operands)) if k not in odd.values())
            if (found := next((k for k in later if operands[k] == partner), None)) is not None:
                odd[n] = found
    kept = [n for n in range(len(operands)) if n not in odd.values()]
    return tuple(operands[n]._replace(width=1 + (n in odd)) for n in kept), (*kept, *odd.values())


@functools.lru_cache(maxsize=256)
def _reordered(program: Program, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Program:
    instructions = tuple(
        each._replace(attr=inputs.index(each.attr)) if each.op == "input" else each
        for each in program.instructions
    )
    results = tuple(program.outputs[n] for n in outputs)
    return dataclasses.replace(program, instructions=instructions, outputs=results)


def elements(widths: Sequence[int]) -> list[tuple[int, int]]:
    """For each of a program's inputs or outputs, its operand and its place in that one's pair."""
    return [(n, place) for place in range(2) for n, width in enumerate(widths) if place < width]
