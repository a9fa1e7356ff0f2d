"""Planning the forward pass."""

from __future__ import annotations

from cudnn_act.backends.layout import Layout, Operand
from cudnn_act.calls import cudnn
from cudnn_act.calls.call import Call, dense_like
from cudnn_act.calls.passes import plan_pass
from cudnn_act.calls.reducing import Goal, plan_reducing
from cudnn_act.calls.runner import Command, Recipe
from cudnn_act.formula.channels import splits


def plan_forward(call: Call) -> Recipe:
    call.measure()
    is_tuple = call.trace.is_tuple
    outs = call.per_result("out", call.added) if call.request.tuples or any(call.added) else []
    given = {
        n: call.accept(out, f"out[{n}]" if is_tuple else "out", call.results[n])
        for n, out in enumerate(outs)
        if out
    }
    targets = [given[n] if n in given else call.allocate(r) for n, r in enumerate(call.results)]
    commands = cudnn.plan(call, targets[0])
    if call.trace.reduces:
        specs = {slot: call.with_reduced_axes(call.specs[slot]) for slot in targets}
        goals = [Goal(s.shape, Operand(slot, s.dtype, s.strides)) for slot, s in specs.items()]
        return call.recipe(targets, plan_reducing(call, call.trace.forward, goals), is_tuple)
    if call.choice.name != "cudnn":
        lowered = call.trace.forward
        copies, commands = _set_aside(call) if given else ({}, [])
        inputs = (call.operand(n, copies.get(call.leaves[n].array)) for n in lowered.leaves)
        layout = Layout(call.shape, tuple(inputs), tuple(map(call.whole, targets)))
        commands += plan_pass(call, lowered, layout)
    runs = call.request.dry or 0 not in call.shape
    return call.recipe(targets, commands if runs else [], is_tuple)


def _set_aside(call: Call) -> tuple[dict[int, int], list[Command]]:
    """Copy each input that a call in place could overwrite before it has been read.

    That needs a packed array with the result's shape, so one of two columns whose halves broadcast
    back to both. Gives the slot of each such input's copy, and the commands that fill them.
    """
    copies: dict[int, int] = {}
    commands = []
    for leaf in call.trace.forward.leaves:
        array = call.leaves[leaf].array
        spec = call.arrays[array]
        if splits(call.leaves, leaf) and spec.shape == call.shape and array not in copies:
            copies[array] = call.allocate(dense_like(call.results[0], spec.shape, spec.dtype))
            source, copy = call.whole(array), call.whole(copies[array])
            commands.append(call.copy(spec.shape, source, copy))
    return copies, commands
