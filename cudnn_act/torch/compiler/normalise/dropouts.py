"""Parting a dropout into a mask that torch draws, and a product that a region can hold."""

from __future__ import annotations

import torch
from torch.fx import Node

from cudnn_act.torch.compiler.effects import NodeCall, call_of, effect_of, family_of, name_of
from cudnn_act.torch.compiler.functions import spellings
from cudnn_act.torch.compiler.functions.entry import Effect, Family
from cudnn_act.torch.compiler.metadata import elements, example, is_dense, laid_out_alike
from cudnn_act.torch.compiler.normalise import edits


def part(node: Node, call: NodeCall) -> None:
    given, share = call.args[0], call.argument(1, "p", 0.5)
    if not (
        call.drops() and share < 1 and not call.in_place and is_dense(given) and elements(node)
    ):
        return
    _hoist(node)
    source = given
    while edits.is_idle_cast(source):
        source = source.all_input_nodes[0]
    # What works in place may be a view, whose alignment no other tensor would have.
    like = edits.look_alike(source, laid_out_alike) if name_of(source) else source
    dtype = None if like is source else example(given).dtype
    value = torch.empty_like(example(node), dtype=torch.bool)
    mask = edits.insert(node, spellings.draw_mask, like, share, dtype, value=value)
    node.op, node.target = "call_function", spellings.dropout
    node.args, node.kwargs = (given, share), {"mask": mask}


def _hoist(node: Node) -> None:
    """Move a dropout up to the op that makes its input, so that both can be in one region.

    In LoRA a product reads that input first, and would end the region. Dropouts keep their order.
    """
    moved = [node]
    while (
        family_of(source := moved[0].all_input_nodes[0]) is Family.CAST and len(source.users) == 1
    ):
        moved.insert(0, source)
    if not edits.may_join_a_region(source):
        return
    needed = {given for each in moved for given in each.all_input_nodes}.difference(moved)
    place = node
    while place in moved or not (place in needed or _is_a_barrier(place)):
        place = place.prev
    earlier = set(edits.between(place, node))
    for each in reversed(moved):
        if each is node or each in earlier:
            place.append(each)


def _is_a_barrier(node: Node) -> bool:
    """Whether it may write to a tensor, or draw random numbers."""
    call = call_of(node)
    return effect_of(node) in (Effect.UNKNOWN, Effect.UPDATING) or bool(call and call.may_draw())
