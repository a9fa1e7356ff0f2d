"""Planning one pass over memory, which may take sums. Those can need a kernel before or after."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TypeAlias

from cudnn_act.arrays.base import c_strides
from cudnn_act.backends.layout import Layout, Operand, collapse
from cudnn_act.calls.call import Call
from cudnn_act.calls.runner import Command
from cudnn_act.formula.program import Lowered, adding
from cudnn_act.support.dtypes import DType
from cudnn_act.support.sizes import Shape

#: The layout and the number of parts of each launch that makes partial totals.
_Launches: TypeAlias = list[tuple[Layout, int]]
#: The program and the layout of each pass that adds up partial totals.
Additions: TypeAlias = list[tuple[Lowered, Layout]]


def plan_pass(
    call: Call, lowered: Lowered, layout: Layout, *, compensated: bool = False
) -> list[Command]:
    """The commands that run a program over a layout. ``compensated`` is as for a ``Task``."""
    copies, layout = _in_one_order(call, collapse(layout))
    hoisted, lowered, layout = call.hoist(lowered, layout)
    kernel = functools.partial(call.generated, compensated=compensated)
    if layout.sums and (group := call.backend.group(layout)):
        launches, additions = _in_groups(call, layout, group)
    elif layout.sums and (parts := call.backend.parts(layout)) != 1:
        launches, additions = _in_parts(call, layout, parts)
    else:
        return [*copies, *hoisted, kernel(lowered, layout)]
    first = [kernel(lowered, *launch) for launch in launches]
    return [*copies, *hoisted, *first, *(kernel(add, collapse(last)) for add, last in additions)]


def partial_totals(
    call: Call, shape: Shape, totals: Sequence[Operand]
) -> tuple[list[Operand], Additions]:
    """Allocate an array of ``shape`` for the partial totals of each of ``totals``.

    Gives those arrays, and the passes that add them up. ``totals`` have a stride for
    each axis of ``shape``, and each is the sum over the axes along which its stride is 0.
    """
    partials = [call.temporary(shape) for _ in totals]
    patterns = [tuple(not step for step in total.strides) for total in totals]
    additions = []
    for pattern in dict.fromkeys(patterns):
        chosen = [n for n, own in enumerate(patterns) if own == pattern]
        inputs, sums = (tuple(operands[n] for n in chosen) for operands in (partials, totals))
        layout = Layout(shape, inputs, (), sums)
        if layout.kept == layout.size:  # each total has one term, which only has to be copied
            layout = Layout(shape, inputs, sums)
        additions.append((adding(call.precision, 1, len(chosen)), layout))
    return partials, additions


def _in_one_order(call: Call, layout: Layout) -> tuple[list[Command], Layout]:
    """Commands that copy inputs in another memory order to the one in which sums are taken.

    A copy goes into a gradient that this call allocates, if one fits, and the pass then runs
    in place. An array that the caller gave will not do, as it may be an input too.
    """
    axis = layout.crossing if layout.sums else None
    if axis is None or not call.backend.wants_one_order(layout):
        return [], layout
    commands, inputs = [], list(layout.inputs)
    spare = {o.dtype: o for o in layout.outputs if o.slot >= len(call.names) and layout.is_dense(o)}
    for n, each in enumerate(inputs):
        if each.dtype.is_float and each.crosses(axis) and layout.elements(each) == layout.size:
            room = spare.pop(each.dtype, None)
            inputs[n] = room or call.whole(call.scratch(layout.shape, each.dtype))
            commands.append(call.copy(layout.shape, each, inputs[n]))
    return commands, collapse(layout._replace(inputs=tuple(inputs)))


def _in_parts(call: Call, layout: Layout, parts: int) -> tuple[_Launches, Additions]:
    """Sum into one row of partial totals for each part, and add up the rows in a second kernel."""
    kept = [axis for axis, gone in enumerate(layout.summed) if not gone]
    totals = [o._replace(strides=(0, *(o.strides[axis] for axis in kept))) for o in layout.sums]
    shape = (parts, *(layout.shape[axis] for axis in kept))
    rows, additions = partial_totals(call, shape, totals)
    steps = dict(zip(kept, rows[0].strides[1:], strict=True))
    spread = tuple(steps.get(axis, 0) for axis in range(len(layout.shape)))
    first = layout._replace(sums=tuple(row._replace(strides=spread) for row in rows))
    return [(first, parts)], additions


def _in_groups(call: Call, layout: Layout, group: int) -> tuple[_Launches, Additions]:
    """Sum over whole groups along the first axis only, and leave the rest to a second kernel.

    What is left over after the last whole group gets a launch and rows of its own.
    """
    count, *inner = layout.shape

    def grouped(shape: Shape, rows: Sequence[Operand], start: int, first_row: int) -> Layout:
        inputs, outputs = (
            tuple(_split(operand, group * operand.strides[0], start) for operand in operands)
            for operands in (layout.inputs, layout.outputs)
        )
        return Layout(shape, inputs, outputs, tuple(_split(row, 0, first_row) for row in rows))

    whole, rest = (count // group, group, *inner), count % group
    row = Operand(0, DType(call.precision.name), c_strides(layout.shape, call.precision.width // 8))
    parts = call.backend.parts(grouped(whole, [row], 0, 0))
    rows, additions = partial_totals(call, (parts * group + rest, *inner), layout.sums)
    # A single row has the stride 0, which would make the group's axis look like one to sum over.
    rows = [each._replace(strides=row.strides) for each in rows]
    launches = [(grouped(whole, rows, 0, 0), parts)]
    if rest:
        launches.append((grouped((1, rest, *inner), rows, count - rest, parts * group), 1))
    return launches, additions


def _split(operand: Operand, stride: int, start: int) -> Operand:
    """From ``start`` on along its first axis, and with one more axis before that."""
    offset = operand.offset + start * operand.strides[0]
    return operand._replace(strides=(stride, *operand.strides), offset=offset)
