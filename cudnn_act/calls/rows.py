"""Planning a pass along rows: bringing its operands into the form that a row kernel takes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from cudnn_act.backends.layout import Layout, Operand, collapse, is_contiguous
from cudnn_act.calls import dispatch
from cudnn_act.calls.call import Call
from cudnn_act.calls.passes import Pass
from cudnn_act.calls.runner import Command
from cudnn_act.formula.graph import Across, Graph, Leaf, collective
from cudnn_act.formula.phases import ROW_BLOCK
from cudnn_act.formula.precision import Precision
from cudnn_act.formula.program import Lowered, adding, extract, lower
from cudnn_act.support.sizes import Shape, ceil_div

#: A part adds up its rows one after another. With no more than these, little accuracy is lost.
_MOST_ROWS_IN_A_PART = 256


class RowPass:
    """A pass whose program reduces or rotates along the axes in ``row``, taken in that order.

    The layout's sums, such as the gradients of weights, add across rows. Each may sum a different
    set of the other axes.
    """

    def __init__(self, call: Call, backend: str, row: Sequence[int]) -> None:
        self._call, self._backend, self._row = call, backend, row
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
        copy = self._scratch(own, operand)
        if is_read:
            self._before.append(call.copy(self._backend, own, operand, copy))
        else:
            self._after.append(call.copy(self._backend, own, copy, operand))
        return self._flat(shape, copy, is_read=is_read)

    def _scratch(self, shape: Shape, like: Operand | None = None) -> Operand:
        whole = self._call.whole(self._call.scratch(shape, like.dtype if like else None))
        steps = zip(shape, whole.strides, strict=True)
        return whole._replace(strides=tuple(0 if size == 1 else step for size, step in steps))

    def _partial_sums(self, layout: Layout) -> tuple[tuple[Operand, ...], int]:
        """Allocate partial sums, which the kernel fills over the axes that every sum removes.

        Gives them and the number of parts. A second kernel adds the parts, and sums any other axes.
        """
        call, axes = self._call, range(len(layout.shape))
        kept = tuple(layout.shape[a] if any(o.strides[a] for o in layout.sums) else 1 for a in axes)
        groups, width = map(math.prod, _cut(kept, self._rank))
        rows = layout.size // (groups * width)
        wanted = max(dispatch.backend(self._backend).row_parts(groups, rows, width), 1)
        parts = ceil_div(rows, min(ceil_div(rows, wanted), _MOST_ROWS_IN_A_PART))
        partial = [self._scratch((parts, *kept)) for _ in layout.sums]
        patterns = [tuple(not step for step in total.strides) for total in layout.sums]
        for pattern in dict.fromkeys(patterns):
            chosen = [n for n, own in enumerate(patterns) if own == pattern]
            inputs = tuple(partial[n] for n in chosen)
            totals = tuple(_along(layout.sums[n], lambda strides: (0, *strides)) for n in chosen)
            last = Layout((parts, *kept), inputs, (), totals)
            if last.kept == last.size:
                last = last._replace(outputs=totals, sums=())
            program = adding(call.precision, 1, len(chosen))
            self._after += Pass(call, self._backend).plan(program, last)
        return tuple(_along(each, lambda strides: strides[1:]) for each in partial), parts

    def _kernels(self, lowered: Lowered, layout: Layout, parts: int = 1) -> list[Command]:
        """A row that is too long for one kernel may only be reduced, block by block."""
        *outer, width = layout.shape
        if width <= dispatch.backend(self._backend).longest_row:
            return [self._call.generated(self._backend, lowered, _collapsed(layout), parts)]
        blocks, rest = width // ROW_BLOCK, width % ROW_BLOCK
        shape = (*outer, ceil_div(width, ROW_BLOCK))
        totals = tuple(self._scratch(shape) for _ in layout.outputs)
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
