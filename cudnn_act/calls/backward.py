"""Planning the backward pass.

One kernel computes every gradient that has the result's shape, and sums those that share a set of
broadcast axes. Each further set of axes takes one more pass.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cudnn_act.arrays.base import c_strides
from cudnn_act.backends.layout import Layout, Operand, collapse
from cudnn_act.calls import cudnn, dispatch
from cudnn_act.calls.call import Call, dense_like
from cudnn_act.calls.runner import Command, Recipe
from cudnn_act.calls.trace import Gradients
from cudnn_act.formula.channels import Walk, splits
from cudnn_act.formula.program import Lowered, adding
from cudnn_act.support.dtypes import DType
from cudnn_act.support.sizes import Shape


class _Term(NamedTuple):
    """Leaves that look at one array in the same way, so that their gradients simply add.

    A packed array is seen in pieces, which together cover it. Any other is one piece.
    """

    #: One that stands for them all.
    leaf: int
    #: By the number of each piece, the leaves that read it.
    pieces: dict[int, tuple[int, ...]]
    summed: tuple[bool, ...]
    slot: int = -1


def plan_backward(call: Call) -> Recipe:
    call.measure()
    wrt = call.request.wrt
    *incoming, result = call.added[: -len(wrt)]
    arrays = wanted_arrays(call.definition.name, {call.names[n]: n for n in call.floats}, wrt)
    dys = {
        n: call.accept(
            dy, f"dy[{n}]" if call.trace.is_tuple else "dy", call.results[n], any_float=True
        )
        for n, dy in enumerate(call.per_result("dy", incoming))
        if dy
    }
    gradients = call.trace.gradients(tuple(dys), frozenset(arrays))
    y = None if result is None else call.accept(result, "y", call.results[0])
    given = {
        array: call.accept(out, f"out for {call.names[array]}", call.arrays[array])
        for array, out in zip(arrays, call.added[-len(wrt) :], strict=True)
        if out
    }
    targets = [
        given.get(a) or call.allocate(dense_like(spec, spec.shape, spec.dtype))
        for a, spec in ((a, call.arrays[a]) for a in arrays)
    ]
    choice, commands = cudnn.plan(call, targets[0], dys.get(0), y)
    if choice.name != "cudnn":
        commands = _Passes(call, choice.name, gradients).plan(arrays, targets)
    return call.recipe(choice, targets, commands, call.request.several)


def wanted_arrays(op: str, floats: Mapping[str, int], wrt: Sequence[str | None]) -> list[int]:
    """The numbers that ``floats`` gives to the names in ``wrt``. None is the first."""
    for name in wrt:
        if name not in floats and not (name is None and floats):
            raise ValueError(
                f"wrt={name!r} is not a float array of this call to {op}; "
                f"there are gradients for {tuple(floats)}"
            )
    if len(set(wrt)) < len(wrt):
        raise ValueError(f"wrt names an input twice: {wrt}")
    return [floats[name or next(iter(floats))] for name in wrt]


class _Passes:
    def __init__(self, call: Call, backend: str, gradients: Gradients) -> None:
        self._call = call
        self._backend = backend
        self._gradients = gradients

    def plan(self, arrays: Sequence[int], targets: Sequence[int]) -> list[Command]:
        call = self._call
        found = [self._terms(array) for array in arrays]
        patterns = sorted({term.summed for terms in found for term in terms if any(term.summed)})
        placed: list[_Term] = []
        finish: list[Command] = []
        for terms, target in zip(found, targets, strict=True):
            shape = call.specs[target].shape
            if len(terms) == 1 and self._can_write(terms[0], shape, len(patterns)):
                placed.append(terms[0]._replace(slot=target))
            elif 0 not in shape:
                pieces = [call.scratch(shape) for _ in terms]
                placed += [t._replace(slot=slot) for t, slot in zip(terms, pieces, strict=True)]
                layout = Layout(shape, tuple(map(call.whole, pieces)), (call.whole(target),))
                program = adding(call.precision, len(pieces), 1)
                finish.append(call.generated(self._backend, program, collapse(layout)))

        # Full-size gradients go last, because they may overwrite what the other passes read.
        full = [term for term in placed if not any(term.summed)]
        groups = [[term for term in placed if term.summed == pattern] for pattern in patterns]
        commands = [command for group in groups[:-1] for command in self._pass([], group)]
        if placed:
            commands += self._pass(full, groups[-1] if groups else [])
        return commands + finish

    def _terms(self, array: int) -> list[_Term]:
        call = self._call
        if 0 in call.shape:
            return []
        terms: list[tuple[list[Walk], _Term]] = []
        for leaf in sorted(n for n in self._gradients.by_leaf if call.leaves[n].array == array):
            own, *walks = (
                call.shapes.walk(leaf, call.dense(leaf), piece).broadcast_to(call.shape)
                for piece in (None, *range(1 << len(splits(call.leaves, leaf))))
            )
            term = next((term for others, term in terms if others == walks), None)
            if term is None:
                summed = tuple(
                    n > 1 and not s for n, s in zip(call.shape, own.strides, strict=True)
                )
                term = _Term(leaf, {walks.index(walk): () for walk in walks}, summed)
                terms.append((walks, term))
            term.pieces[walks.index(own)] += (leaf,)
        return [term for _, term in terms]

    def _can_write(self, term: _Term, shape: Shape, passes: int) -> bool:
        """Whether a term may go straight to ``out``, which could be any input of its shape."""
        call, summed = self._call, any(term.summed)
        if summed and (passes > 1 or call.request.blend is not None):
            return False  # only a last, plain pass can blend
        return all(
            splits(call.leaves, leaf) == splits(call.leaves, term.leaf)
            and not (summed and call.shapes.of_leaf[leaf] != call.shapes.of_leaf[term.leaf])
            for leaf in call.trace.forward.leaves
            if call.arrays[call.leaves[leaf].array].shape == shape
        )

    def _pass(self, full: list[_Term], summed: list[_Term]) -> list[Command]:
        call, backend = self._call, self._backend
        groups = tuple(leaves for term in full + summed for leaves in term.pieces.values())
        lowered = self._gradients.lowered(groups)
        outputs, sums = (
            tuple(call.operand(term.leaf, term.slot, n) for term in terms for n in term.pieces)
            for terms in (full, summed)
        )
        layout = Layout(call.shape, tuple(map(call.operand, lowered.leaves)), outputs, sums)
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
                copy = collapse(Layout(layout.shape, (each,), (inputs[n],)))
                commands.append(call.generated(backend, adding(call.precision, 1, 1), copy))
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
