"""Planning one pass over memory, which may take sums. Those can need a kernel before or after."""

from __future__ import annotations

from collections.abc import Sequence

from cudnn_act.arrays.base import c_strides
from cudnn_act.backends.layout import Layout, Operand, collapse
from cudnn_act.calls import dispatch
from cudnn_act.calls.call import Call
from cudnn_act.calls.runner import Command
from cudnn_act.formula.program import Lowered, adding
from cudnn_act.support.dtypes import DType
from cudnn_act.support.sizes import Shape


class Pass:
    def __init__(self, call: Call, backend: str) -> None:
        self._call, self._backend = call, backend

    def plan(self, lowered: Lowered, layout: Layout) -> list[Command]:
        call, backend, sums = self._call, self._backend, layout.sums
        copies, layout = self._in_one_order(collapse(layout))
        hoisted, lowered, layout = call.hoist(backend, lowered, layout)
        ahead = copies + hoisted
        if sums and (group := dispatch.backend(backend).group(layout)):
            return [*ahead, *self._in_groups(lowered, layout, group)]
        parts = dispatch.backend(backend).parts(layout) if sums else 1
        if parts == 1:
            return [*ahead, call.generated(backend, lowered, layout)]

        # Partial totals go to scratch, one row per part, and a second kernel adds up the rows.
        kept = [axis for axis, gone in enumerate(layout.summed) if not gone]
        shape = (parts, *(layout.shape[axis] for axis in kept))
        rows = tuple(call.whole(call.scratch(shape)) for _ in sums)
        steps = dict(zip(kept, rows[0].strides[1:], strict=True))
        spread = tuple(steps.get(axis, 0) for axis in range(len(layout.shape)))
        first = layout._replace(sums=tuple(Operand(row.slot, row.dtype, spread) for row in rows))
        totals = tuple(o._replace(strides=(0, *(o.strides[a] for a in kept))) for o in layout.sums)
        return [
            *ahead,
            call.generated(backend, lowered, first, parts),
            self._adding_up(shape, rows, totals),
        ]

    def _in_one_order(self, layout: Layout) -> tuple[list[Command], Layout]:
        """Commands that copy inputs in another memory order to the one in which sums are taken.

        A copy goes into a gradient that this call allocates, if one fits, and the pass then runs
        in place. An array that the caller gave will not do, as it may be an input too.
        """
        call, backend, axis = self._call, self._backend, layout.crossing
        if not layout.sums or axis is None or not dispatch.backend(backend).wants_one_order(layout):
            return [], layout
        commands, inputs = [], list(layout.inputs)
        spare = {
            o.dtype: o for o in layout.outputs if o.slot >= len(call.names) and layout.is_dense(o)
        }
        for n, each in enumerate(inputs):
            if each.dtype.is_float and each.crosses(axis) and layout.elements(each) == layout.size:
                room = spare.pop(each.dtype, None)
                inputs[n] = room or call.whole(call.scratch(layout.shape, each.dtype))
                commands.append(call.copy(backend, layout.shape, each, inputs[n]))
        return commands, collapse(layout._replace(inputs=tuple(inputs)))

    def _in_groups(self, lowered: Lowered, layout: Layout, group: int) -> list[Command]:
        """Sum over whole groups along the first axis only, and leave the rest to a second kernel.

        What is left over after the last whole group gets a launch and rows of its own.
        """
        call, (count, *inner) = self._call, layout.shape

        def grouped(shape: Shape, rows: Sequence[Operand], start: int, first_row: int) -> Layout:
            inputs, outputs = (
                tuple(_split(operand, group * operand.strides[0], start) for operand in operands)
                for operands in (layout.inputs, layout.outputs)
            )
            return Layout(shape, inputs, outputs, tuple(_split(row, 0, first_row) for row in rows))

        whole, rest = (count // group, group, *inner), count % group
        row = Operand(
            0, DType(call.precision.name), c_strides(layout.shape, call.precision.width // 8)
        )
        parts = dispatch.backend(self._backend).parts(grouped(whole, [row], 0, 0))
        shape = (parts * group + rest, *inner)
        rows = tuple(call.whole(call.scratch(shape)) for _ in layout.sums)
        commands = [call.generated(self._backend, lowered, grouped(whole, rows, 0, 0), parts)]
        if rest:
            last = grouped((1, rest, *inner), rows, count - rest, parts * group)
            commands.append(call.generated(self._backend, lowered, last))
        return [*commands, self._adding_up(shape, rows, layout.sums)]

    def _adding_up(
        self, shape: Shape, rows: tuple[Operand, ...], totals: tuple[Operand, ...]
    ) -> Command:
        program = adding(self._call.precision, 1, len(totals))
        return self._call.generated(
            self._backend, program, collapse(Layout(shape, rows, (), totals))
        )


def _split(operand: Operand, stride: int, start: int) -> Operand:
    """From ``start`` on along its first axis, and with one more axis before that."""
    offset = operand.offset + start * operand.strides[0]
    return operand._replace(strides=(stride, *operand.strides), offset=offset)
