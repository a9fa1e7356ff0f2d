"""Planning a pass along rows: bringing its operands into the form that a row kernel takes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from cudnn_act.backends.layout import Layout, Operand, collapse, is_contiguous
from cudnn_act.calls.call import Call
from cudnn_act.calls.passes import partial_totals, plan_pass
from cudnn_act.calls.runner import Command
from cudnn_act.formula.graph import Across, Graph, Leaf, collective
from cudnn_act.formula.phases import ROW_BLOCK
from cudnn_act.formula.precision import Precision
from cudnn_act.formula.program import Lowered, extract, lower
from cudnn_act.support.sizes import Shape, ceil_div


class RowPass:
    """A pass whose program reduces or rotates along the axes in ``row``, taken in that order.

    The layout's sums, such as the gradients of weights, add across rows. Each may sum a different
    set of the other axes.
    """

    def __init__(self, call: Call, row: Sequence[int]) -> None:
        self._call, self._row = call, row
        self._before: list[Command] = []
        self._after: list[Command] = []

    def plan(self, lowered: Lowered, layout: Layout) -> list[Command]:
        outer = [axis for axis in range(len(layout.shape)) if axis not in self._row]
        layout = layout.permuted([*outer, *self._row])
        shape, self._rank = layout.shape, len(outer)
        partial, parts = self._partial_sums(layout) if layout.sums else ((), 1)
        flat = Layout(
            (*shape[: self._rank], math.prod(shape[self._rank :])),
            tuple(self._flat(shape, each, is_read=True) for each in layout.inputs),
            tuple(self._flat(shape, each, is_read=False) for each in layout.outputs),
            tuple(self._flat(shape, each, is_read=False) for each in partial),
        )
        return [*self._before, *self._kernels(lowered, flat, parts), *self._after]

    def _flat(self, shape: Shape, operand: Operand, *, is_read: bool) -> Operand:
        """The operand with its row as one axis. One that has gaps there goes through a copy."""
        call, (outer, inner) = self._call, _cut(operand.strides, self._rank)
        if not any(inner):
            return operand._replace(strides=(*outer, 0))
        if is_contiguous(shape[self._rank :], inner, operand.size):
            return operand._replace(strides=(*outer, operand.size))
        own = (
            *(n if step else 1 for n, step in zip(shape, outer, strict=False)),
            *shape[self._rank :],
        )
        copy = call.temporary(own, operand.dtype)
        if is_read:
            self._before.append(call.copy(own, operand, copy))
        else:
            self._after.append(call.copy(own, copy, operand))
        return self._flat(shape, copy, is_read=is_read)

    def _partial_sums(self, layout: Layout) -> tuple[tuple[Operand, ...], int]:
        """Allocate partial sums, which the kernel fills over the axes that every sum removes.

        Gives them and the number of parts. A second kernel adds the parts, and sums any other axes.
        """
        call, axes = self._call, range(len(layout.shape))
        kept = tuple(layout.shape[a] if any(o.strides[a] for o in layout.sums) else 1 for a in axes)
        groups, width = map(math.prod, _cut(kept, self._rank))
        rows = layout.size // (groups * width)
        parts = call.backend.row_parts(groups, rows, width)
        totals = [_along(total, lambda strides: (0, *strides)) for total in layout.sums]
        partial, additions = partial_totals(call, (parts, *kept), totals)
        for add, last in additions:  # there may be enough parts to be worth splitting again
            self._after += plan_pass(call, add, last, compensated=True)
        return tuple(_along(each, lambda strides: strides[1:]) for each in partial), parts

    def _kernels(self, lowered: Lowered, layout: Layout, parts: int = 1) -> list[Command]:
        """A row that is too long for one kernel may only be reduced, block by block."""
        *outer, width = layout.shape
        if width <= self._call.backend.longest_row:
            return [self._call.generated(lowered, _collapsed(layout), parts, compensated=True)]
        blocks, rest = width // ROW_BLOCK, width % ROW_BLOCK
        shape = (*outer, ceil_div(width, ROW_BLOCK))
        totals = tuple(self._call.temporary(shape) for _ in layout.outputs)
        whole = Layout(
            (*outer, blocks, ROW_BLOCK),
            tuple(_along(o, lambda s: (*s[:-1], s[-1] * ROW_BLOCK, s[-1])) for o in layout.inputs),
            tuple(_along(o, lambda s: (*s, 0)) for o in totals),
        )
        commands = self._kernels(lowered, whole)
        if rest:
            inputs = tuple(_from_column(o, blocks * ROW_BLOCK) for o in layout.inputs)
            ends = (_along(_from_column(o, blocks), lambda s: (*s[:-1], 0)) for o in totals)
            commands += self._kernels(lowered, Layout((*outer, rest), inputs, tuple(ends)))
        program = lowered.program
        kinds = tuple(program.instructions[n].op for n in program.outputs)
        last = Layout(shape, totals, layout.outputs)
        return commands + self._kernels(_reducing(program.precision, kinds), last)


def _cut(values: Shape, rank: int) -> tuple[Shape, Shape]:
    return values[:rank], values[rank:]


def _along(operand: Operand, change: Callable[[Shape], Shape]) -> Operand:
    return operand._replace(strides=change(operand.strides))


def _from_column(operand: Operand, column: int) -> Operand:
    return operand.shifted(column * operand.strides[-1])


def _collapsed(layout: Layout) -> Layout:
    """``collapse`` for all axes but the last. Those that are summed then go next to it."""
    groups = layout.inputs, layout.outputs, layout.sums
    outer = collapse(
        Layout(layout.shape[:-1], *(tuple(_along(o, lambda s: s[:-1]) for o in g) for g in groups))
    )
    outer = outer.permuted(sorted(range(len(outer.shape)), key=outer.summed.__getitem__))
    steps = (operand.strides[-1] for operand in layout.operands)
    return Layout(
        (*outer.shape, layout.shape[-1]),
        *(
            tuple(o._replace(strides=(*o.strides, next(steps))) for o in group)
            for group in (outer.inputs, outer.outputs, outer.sums)
        ),
    )


@functools.lru_cache(maxsize=64)
def _reducing(precision: Precision, kinds: tuple[str, ...]) -> Lowered:
    """Each output is a reduction of an input of its own."""
    graph = Graph(precision)
    with graph.recording():
        inputs = [graph.read(Leaf(n, "")) for n in range(len(kinds))]
        pairs = zip(inputs, kinds, strict=True)
        lowered = lower(graph, [collective(x, Across(x.leaves, (-1,), kind)) for x, kind in pairs])
    return lowered._replace(program=extract(lowered.program, lowered.program.outputs, {})[0])
