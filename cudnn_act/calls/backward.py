"""Planning the backward pass.

One kernel computes every gradient that has the result's shape, and sums those that share a set of
broadcast axes. Each further set of axes takes one more pass.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cudnn_act.arrays.base import Spec
from cudnn_act.backends.layout import Layout, Operand, collapse
from cudnn_act.calls import cudnn
from cudnn_act.calls.call import Call, check_number_as_dy, dense_like
from cudnn_act.calls.passes import Pass
from cudnn_act.calls.reducing import Goal, plan_reducing
from cudnn_act.calls.runner import Command, Recipe
from cudnn_act.calls.trace import Gradients
from cudnn_act.errors import shown
from cudnn_act.formula.channels import Shapes, Walk, splits
from cudnn_act.formula.program import adding
from cudnn_act.formula.reductions import spanned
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
    dys = {n: _accept_dy(call, n, dy) for n, dy in enumerate(call.per_result("dy", incoming)) if dy}
    for n in call.number_dys:
        check_number_as_dy(call.results[n].shape)
    gradients = call.trace.gradients(tuple(dys), call.number_dys, frozenset(arrays), call.shapes)
    y = None if result is None else call.accept(result, "y", call.results[0])
    given = {
        array: call.accept(out, f"out for {call.names[array]}", call.arrays[array])
        for array, out in zip(arrays, call.added[-len(wrt) :], strict=True)
        if out
    }
    others = [call.specs[slot] for slot in (*dys.values(), *call.floats)]
    targets = [given.get(a) or call.allocate(_gradient_for(call.arrays[a], others)) for a in arrays]
    choice, commands = cudnn.plan(call, targets[0], dys.get(0), y)
    if call.trace.reduces:
        commands = _through_reductions(call, choice.name, gradients, arrays, targets)
    elif choice.name != "cudnn":
        commands = _Passes(call, choice.name, gradients).plan(arrays, targets)
    return call.recipe(choice, targets, commands, call.request.several)


def _accept_dy(call: Call, n: int, dy: Spec) -> int:
    """The slot of result ``n``'s dy. For a result with one element, the dy may have no axes."""
    result = call.results[n]
    if not dy.shape and math.prod(result.shape) == 1:
        dy = dy._replace(shape=result.shape, strides=(dy.dtype.size,) * len(result.shape))
    return call.accept(dy, f"dy[{n}]" if call.trace.is_tuple else "dy", result, any_float=True)


def _gradient_for(array: Spec, others: Sequence[Spec]) -> Spec:
    """It has the array's memory order. One expanded value has none, so another array's is taken."""
    model = array
    if not any(array.strides):
        model = next((o for o in others if o.shape == array.shape and any(o.strides)), array)
    return dense_like(model, array.shape, array.dtype)._replace(library=array.library)


def wanted_arrays(op: str, floats: Mapping[str, int], wrt: Sequence[str | None]) -> list[int]:
    """The numbers that ``floats`` gives to the names in ``wrt``. None is the first."""
    for name in wrt:
        if name not in floats and not (name is None and floats):
            raise ValueError(
                f"wrt={shown(name)} is not a float array of this call to {op}; "
                f"there are gradients for {tuple(floats)}"
            )
    if len(set(wrt)) < len(wrt):
        raise ValueError(f"wrt names an input twice: {shown(wrt)}")
    return [floats[name or next(iter(floats))] for name in wrt]


class _Passes:
    def __init__(self, call: Call, backend: str, gradients: Gradients) -> None:
        self._call = call
        self._backend = backend
        self._gradients = gradients

    def plan(self, arrays: Sequence[int], targets: Sequence[int]) -> list[Command]:
        call = self._call
        found = [
            [] if 0 in call.shape else _terms(call, self._gradients, array, call.shape)
            for array in arrays
        ]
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
                finish.append(_adding_terms(call, self._backend, pieces, target))

        # Full-size gradients go last, because they may overwrite what the other passes read.
        full = [term for term in placed if not any(term.summed)]
        groups = [[term for term in placed if term.summed == pattern] for pattern in patterns]
        commands = [command for group in groups[:-1] for command in self._pass([], group)]
        if placed:
            commands += self._pass(full, groups[-1] if groups else [])
        return commands + finish

    def _can_write(self, term: _Term, shape: Shape, passes: int) -> bool:
        """Whether a term may go straight to ``out``, which could be any input of its shape."""
        call, summed = self._call, any(term.summed)
        if summed and (passes > 1 or call.request.blend is not None):
            return False  # only a last, plain pass can blend
        return all(
            splits(call.leaves, leaf) == splits(call.leaves, term.leaf)
            and not (summed and call.shapes.of_leaf(leaf) != call.shapes.of_leaf(term.leaf))
            for leaf in call.trace.forward.leaves
            if call.arrays[call.leaves[leaf].array].shape == shape
        )

    def _pass(self, full: list[_Term], summed: list[_Term]) -> list[Command]:
        call = self._call
        groups = tuple(leaves for term in full + summed for leaves in term.pieces.values())
        lowered = self._gradients.lowered(groups)
        outputs, sums = (
            tuple(call.operand(term.leaf, term.slot, n) for term in terms for n in term.pieces)
            for terms in (full, summed)
        )
        layout = Layout(call.shape, tuple(map(call.operand, lowered.leaves)), outputs, sums)
        return Pass(call, self._backend).plan(lowered, layout)


def _through_reductions(
    call: Call, backend: str, gradients: Gradients, arrays: Sequence[int], targets: Sequence[int]
) -> list[Command]:
    """For a formula that reduces, the sums over broadcast axes are reductions like the others."""
    groups: list[tuple[int, ...]] = []
    goals: list[Goal] = []
    finish: list[Command] = []
    # Its gradients have added leaves to the graph: each dy, and further reductions.
    call.shapes = Shapes(call.trace.graph.leaves, [spec.shape for spec in call.specs], checked=0)
    for array, target in zip(arrays, targets, strict=True):
        if 0 in (shape := call.specs[target].shape):
            continue
        terms = _terms(call, gradients, array, None)
        slots = [target] if len(terms) == 1 else [call.scratch(shape) for _ in terms]
        if len(terms) != 1:
            finish.append(_adding_terms(call, backend, slots, target))
        for term, slot in zip(terms, slots, strict=True):
            spec = call.specs[slot]
            for piece, leaves in term.pieces.items():
                walk = call.shapes.walk(term.leaf, Walk(spec.shape, spec.strides), piece)
                kept = tuple(
                    1 if gone else n for n, gone in zip(walk.shape, term.summed, strict=True)
                )
                groups.append(leaves)
                goals.append(Goal(kept, Operand(slot, spec.dtype, *walk[1:])))
    lowered = gradients.lowered(tuple(groups), tuple(spanned(goal.shape) for goal in goals))
    return plan_reducing(call, backend, lowered, goals) + finish


def _terms(call: Call, gradients: Gradients, array: int, shape: Shape | None) -> list[_Term]:
    """The terms of an array's gradient, over the index space of ``shape`` or each over its own."""
    terms: list[tuple[list[Walk], _Term]] = []
    for leaf in sorted(n for n in gradients.by_leaf if call.leaves[n].array == array):
        space = call.shapes.of_leaf(leaf) if shape is None else shape
        own, *walks = (
            call.shapes.walk(leaf, call.dense(leaf), piece).broadcast_to(space)
            for piece in (None, *range(1 << len(splits(call.leaves, leaf))))
        )
        term = next((term for others, term in terms if others == walks), None)
        if term is None:
            summed = tuple(n != 1 and not s for n, s in zip(space, own.strides, strict=True))
            term = _Term(leaf, {walks.index(walk): () for walk in walks}, summed)
            terms.append((walks, term))
        term.pieces[walks.index(own)] += (leaf,)
    return [term for _, term in terms]


def _adding_terms(call: Call, backend: str, slots: Sequence[int], target: int) -> Command:
    """With no terms, this fills the target with zeros."""
    layout = Layout(call.specs[target].shape, tuple(map(call.whole, slots)), (call.whole(target),))
    return call.generated(backend, adding(call.precision, len(slots), 1), collapse(layout))
