"""Joining the short launches that follow a sum, such as those for a batch norm's statistics."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from cudnn_act.backends.layout import Layout, Operand
from cudnn_act.calls.runner import Command
from cudnn_act.calls.trace import MAX_ARRAYS
from cudnn_act.formula.primitives import Kind
from cudnn_act.formula.program import Instruction, Program


def joined(commands: Sequence[Command]) -> list[Command]:
    """The same work. An elementwise pass along one axis goes into the launch before, if it can."""
    found: list[Command] = []
    for command in commands:
        if found and (both := _join(found[-1], command)):
            found[-1] = both
        else:
            found.append(command)
    return found


def _join(first: Command, second: Command) -> Command | None:
    """One launch for both, if ``first`` has a result for each index that ``second`` works on."""
    (before, layout, *_), (after, line, *_) = first.task, second.task
    kept = [axis for axis, is_summed in enumerate(layout.summed) if not is_summed]
    if (
        first.backend is not second.backend
        or before.is_rowwise
        or after.is_rowwise
        or line.sums
        or line.shape != tuple(layout.shape[axis] for axis in kept)
        or len(kept) != 1
        or (layout.sums and not _can_finish(first))
        or (before.uniforms and first.scalars != second.scalars)
        or len(layout.operands) + len(line.operands) > MAX_ARRAYS
    ):
        return None

    def spread(operand: Operand) -> Operand:
        steps = (0 if is_summed else operand.strides[0] for is_summed in layout.summed)
        return operand._replace(strides=tuple(steps))

    inputs, written = list(layout.inputs), layout.outputs + layout.sums
    sources: list[int | None] = []
    for operand in map(spread, line.inputs):
        if operand in written and operand.dtype == before.precision.name:
            sources.append(written.index(operand))
        elif any(operand.slot == each.slot for each in written):
            return None
        else:
            sources.append(None)
            inputs.append(operand)
    outputs = (*map(spread, line.outputs), *layout.outputs)
    task = first.task._replace(
        program=_one_after_another(before, after, tuple(sources)),
        layout=Layout(layout.shape, tuple(inputs), outputs, layout.sums),
    )
    return second._replace(task=task)


def _can_finish(command: Command) -> bool:
    """Whether a launch that sums could have outputs that follow from its totals; see ``Task``."""
    program, layout, parts, *_ = command.task
    terms = [program.instructions[n] for n in program.outputs[len(layout.outputs) :]]
    others = layout.inputs[len(terms) :] + layout.outputs
    return (
        command.backend.finishes_sums
        and parts == 1
        and any(layout.summed)
        and terms == [Instruction("input", Kind.REAL, (), n) for n in range(len(terms))]
        and all(layout.is_fixed(operand) for operand in others)
    )


@functools.lru_cache(maxsize=256)
def _one_after_another(first: Program, second: Program, sources: tuple[int | None, ...]) -> Program:
    """Each input of ``second`` is the output of ``first`` with that number, or for None a new one.

    The outputs of ``second`` come first.
    """
    instructions, inputs, moved = list(first.instructions), first.inputs, list[int]()
    for op, kind, args, attr in second.instructions:
        if op == "input" and (source := sources[attr]) is not None:
            moved.append(first.outputs[source])
            continue
        number = inputs + sources[:attr].count(None) if op == "input" else attr
        instructions.append(Instruction(op, kind, tuple(moved[n] for n in args), number))
        moved.append(len(instructions) - 1)
    return dataclasses.replace(
        second,
        instructions=tuple(instructions),
        outputs=(*(moved[n] for n in second.outputs), *first.outputs),
        inputs=inputs + sources.count(None),
    )
