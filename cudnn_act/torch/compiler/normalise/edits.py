"""What the edits of a graph have in common: when they are safe, and how they change nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from cudnn_act.arrays import torch_internals
from cudnn_act.torch.compiler.effects import (
    call_of,
    effect_of,
    family_of,
    memories_of,
    name_of,
    reshaped_by,
)
from cudnn_act.torch.compiler.functions.entry import Effect, Family
from cudnn_act.torch.compiler.metadata import example, function_of, is_alias, is_dense, storage


def between(first: Node, last: Node) -> Iterator[Node]:
    while (first := first.next) is not last:
        yield first


def may_change_a_mode(node: Node) -> bool:
    return effect_of(node) is Effect.UNKNOWN and not isinstance(example(node), torch.Tensor)


def is_exposed(source: Node, reader: Node) -> bool:
    """Whether anything may write to ``source``, or change a mode, before ``reader`` runs."""
    effects = Effect.UNKNOWN, Effect.UPDATING
    if not (writers := [node for node in between(source, reader) if effect_of(node) in effects]):
        return False
    if effect_of(source) is Effect.UNKNOWN:  # it works in place, so older views have its memory too
        return True
    own = memories_of(source)
    inputs = {storage(node) for node in source.graph.nodes if not node.op.startswith("call")}
    if own & inputs:  # in another call, any two of the graph's inputs may share their memory
        own |= inputs
    written = (memories_of(given) for node in writers for given in node.all_input_nodes)
    return any(map(may_change_a_mode, writers)) or not all(map(own.isdisjoint, written))


def _is_reshaped(node: Node) -> bool:
    """Whether any op reshapes it in place, so that its example value does not describe it."""
    changed = (given for each in node.graph.nodes for given in reshaped_by(each))
    return any(example(given) is example(node) for given in changed)


def is_move(node: Node) -> bool:
    """``view`` may also take the bits for another dtype."""
    return (
        family_of(node) is Family.MOVE
        and example(node).dtype is example(node.all_input_nodes[0]).dtype
    )


def is_idle_cast(node: Node) -> bool:
    return family_of(node) is Family.CAST and is_alias(node)


def may_join_a_region(node: Node) -> bool:
    return (call := call_of(node)) is not None and call.entry.is_fusible and is_dense(node)


def only_feeds(node: Node, reader: Node) -> bool:
    """Whether no other node reads more of it than its sizes."""
    return all(user is reader or effect_of(user) is Effect.QUERY for user in node.users)


def look_alike(node: Node, is_alike: Callable[[Tensor, Tensor], bool]) -> Node:
    """An earlier tensor that is like ``node`` and that no region holds, or else ``node`` itself.

    To ask ``node`` for its shape would force a region to store it.
    """
    found, value = [node], example(node)
    for each in found:
        if may_join_a_region(each):
            found += [given for given in each.all_input_nodes if given not in found]
        elif (
            is_dense(each)
            and example(each).device == value.device
            and is_alike(example(each), value)
            and not _is_reshaped(each)
        ):
            return each
    return node


def insert(before: Node, function: str | Callable[..., Any], *args: Any, value: object) -> Node:
    """A new call, with this example value, and with the source line and stream of ``before``."""
    with before.graph.inserting_before(before):
        op = "call_method" if isinstance(function, str) else "call_function"
        node = before.graph.create_node(op, function, args)
    node.meta = dict(before.meta)
    torch_internals.set_example_value(node, value)
    return node


def describe(node: Node, like: Node) -> None:
    """Give a new node its example value, and the source line and stream of an old one."""
    args: Any = map_arg(node.args, example)
    with torch.set_grad_enabled(example(like).requires_grad):
        value = function_of(node)(*args, **map_arg(node.kwargs, example))
    node.meta = dict(like.meta)
    torch_internals.set_example_value(node, value)


def erase_if_unused(nodes: Sequence[Node]) -> None:
    """Also erase what only they use, as far as that just moves values or asks for sizes."""
    spelling = "getitem", "chunk", "split", "neg", "stack", "log_softmax"
    pending = set(nodes)
    while pending:
        node = pending.pop()
        is_idle = name_of(node) in spelling or family_of(node) in (Family.MOVE, Family.CAST)
        if (is_idle or effect_of(node) is Effect.QUERY) and not node.users:
            pending.update(node.all_input_nodes)
            node.graph.erase_node(node)
