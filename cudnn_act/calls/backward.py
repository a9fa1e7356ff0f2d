"""Planning the backward pass.

One kernel computes every gradient that has the result's shape, and sums those that share a set of
broadcast axes. Each further set of axes takes one more pass.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from cudnn_act.arrays.base import Spec
from cudnn_act.backends.layout import Layout, Operand, collapse
from cudnn_act.calls import cudnn
from cudnn_act.calls.call import Call, check_number_as_dy, dense_like
from cudnn_act.calls.passes import plan_pass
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
    #: For each axis, whether the array is broadcast along it, so that its gradient is summed.
    summed: tuple[bool, ...]
    #: The array that the term is written to, once ``_placed`` has chosen one.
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
    commands = cudnn.plan(call, targets[0], dys.get(0), y)
    if call.choice.name != "cudnn":
        plan = _through_reductions if call.trace.reduces else _elementwise
        commands = plan(call, gradients, arrays, targets)
    return call.recipe(targets, commands, call.request.several)


def _accept_dy(call: Call, n: int, dy: Spec) -> int:
    """The slot of result ``n``'s dy. For a result with one element, the dy may have no axes."""
    result = call.results[n]
    if not dy.shape and math.prod(result.shape) == 1:
        dy = dy._replace(shape=result.shape, strides=(dy.dtype.size,) * len(result.shape))
    slot = call.accept(dy, f"dy[{n}]" if call.trace.is_tuple else "dy", result, any_float=True)
    call.specs[slot] = call.with_reduced_axes(dy)
    return slot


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


def _elementwise(
    call: Call, gradients: Gradients, arrays: Sequence[int], targets: Sequence[int]
) -> list[Command]:
    """One pass for each set of summed axes. The last also writes the full-size gradients."""
    found = [[] if 0 in call.shape else _terms(call, gradients, a, call.shape) for a in arrays]
    patterns = sorted({term.summed for terms in found for term in terms if any(term.summed)})

    def can_write(term: _Term, shape: Shape) -> bool:
        """Whether a term may go straight to ``out``, which could be any input of its shape."""
        summed = any(term.summed)
        if summed and (len(patterns) > 1 or call.request.blend is not None):
            return False  # only a last, plain pass can blend
        return all(
            splits(call.leaves, leaf) == splits(call.leaves, term.leaf)
            and not (summed and call.shapes.of_leaf(leaf) != call.shapes.of_leaf(term.leaf))
            for leaf in call.trace.forward.leaves
            if call.arrays[call.leaves[leaf].array].shape == shape
        )

    def one_pass(full: list[_Term], summed: list[_Term]) -> list[Command]:
        groups = tuple(leaves for term in full + summed for leaves in term.pieces.values())
        lowered = gradients.lowered(groups)
        outputs, sums = (
            tuple(call.operand(term.leaf, term.slot, n) for term in terms for n in term.pieces)
            for terms in (full, summed)
        )
        inputs = tuple(map(call.operand, lowered.leaves))
        return plan_pass(call, lowered, Layout(call.shape, inputs, outputs, sums))

    placed, finish = _placed(call, found, targets, can_write)
    # Full-size gradients go last, because they may overwrite what the other passes read.
    full = [term for term in placed if not any(term.summed)]
    groups = [[term for term in placed if term.summed == pattern] for pattern in patterns]
    commands = [command for group in groups[:-1] for command in one_pass([], group)]
    if placed:
        commands += one_pass(full, groups[-1] if groups else [])
    return commands + finish


def _through_reductions(
    call: Call, gradients: Gradients, arrays: Sequence[int], targets: Sequence[int]
) -> list[Command]:
    """For a formula that reduces, the sums over broadcast axes are reductions like the others."""
    # Its gradients have added leaves to the graph: each dy, and further reductions.
    call.shapes = Shapes(call.trace.graph.leaves, [spec.shape for spec in call.specs], checked=0)
    found = [[] if 0 in call.arrays[a].shape else _terms(call, gradients, a, None) for a in arrays]
    # Any term may go straight to `out`, because `plan_reducing` itself guards the inputs.
    placed, finish = _placed(call, found, targets, lambda term, shape: True)
    groups: list[tuple[int, ...]] = []
    goals: list[Goal] = []
    for term in placed:
        spec = call.specs[term.slot]
        for piece, leaves in term.pieces.items():
            walk = call.shapes.walk(term.leaf, Walk(spec.shape, spec.strides), piece)
            kept = tuple(1 if gone else n for n, gone in zip(walk.shape, term.summed, strict=True))
            groups.append(leaves)
            goals.append(Goal(kept, Operand(term.slot, spec.dtype, walk.strides, walk.offset)))
    lowered = gradients.lowered(tuple(groups), tuple(spanned(goal.shape) for goal in goals))
    return plan_reducing(call, lowered, goals) + finish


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


def _placed(
    call: Call,
    found: Sequence[list[_Term]],
    targets: Sequence[int],
    can_write: Callable[[_Term, Shape], bool],
) -> tuple[list[_Term], list[Command]]:
    """The terms ``found`` for each target with their slots, and the commands to run after them.

    A gradient's only term goes straight to its target, if it ``can_write`` there. Other terms go
    to scratch arrays, and a command adds them up. With no terms, that fills the target with zeros.
    """
    placed: list[_Term] = []
    finish: list[Command] = []
    for terms, target in zip(found, targets, strict=True):
        shape = call.specs[target].shape
        if len(terms) == 1 and can_write(terms[0], shape):
            placed.append(terms[0]._replace(slot=target))
        elif 0 not in shape:
            slots = [call.scratch(shape) for _ in terms]
            placed += [term._replace(slot=slot) for term, slot in zip(terms, slots, strict=True)]
            layout = Layout(shape, tuple(map(call.whole, slots)), (call.whole(target),))
            finish.append(call.generated(adding(call.precision, len(slots), 1), collapse(layout)))
    return placed, finish
