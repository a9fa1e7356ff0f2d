"""The notes on a graph's nodes, for the log and the report."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

import torch
from torch.fx import Node

import cudnn_act
from cudnn_act.torch.compiler.effects import call_of, effect_of, family_of
from cudnn_act.torch.compiler.functions import spellings
from cudnn_act.torch.compiler.functions.entry import Effect, Family
from cudnn_act.torch.compiler.functions.table import OWN
from cudnn_act.torch.compiler.metadata import example, hint, is_dense, storage, tensors_of
from cudnn_act.torch.compiler.notes import Note
from cudnn_act.torch.operators import from_key

#: Marks the call of a subgraph, whose own nodes have notes. If they have none, it says why.
SUBGRAPH = "cudnn_act: subgraph"

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_LIBRARIES = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, cudnn_act))
#: Why a function is left to torch, by a pattern for its name.
_REASONS = {
    "^pad$": "a kernel only fills a constant padding of its region's one result",
    "dropout|^rand|bernoulli|multinomial|normal_?$|uniform|rrelu|gumbel": "it draws random numbers",
    "^(cross_entropy|nll_loss)$": (
        "it is small, has class weights or no plain labels, "
        "or torch's CPU kernel is faster on its layout"
    ),
    "loss|cross_entropy|kl_div": "losses other than cross entropy stay torch's",
}


def names(nodes: Sequence[Node]) -> str:
    return ", ".join(map(_name, nodes))


def _name(node: Node) -> str:
    spelled = str(getattr(node.target, "__name__", node.target))
    if node.target is spellings.row_losses:
        return "cross_entropy"
    if spelled not in ("min", "max") and (call := call_of(node)):
        return str(from_key(call.args[0]).__name__).lstrip("_") if call.name == OWN else call.name
    return spelled


def fused(nodes: Sequence[Node], remarks: Sequence[str]) -> Note:
    return left(nodes, "; ".join(remarks))._replace(is_fused=True)


def left(nodes: Sequence[Node], reason: str) -> Note:
    """Its place is the last node's line in the user's code or the model's."""
    frames = _FRAME.findall(nodes[-1].stack_trace or "")
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
    tensors = (each for node in nodes for given in _measured(node) for each in tensors_of(given))
    size = max((hint(each.numel() * each.itemsize) or 0 for each in tensors), default=0)
    return Note(False, names(nodes), ":".join(own[-1]) if own else "", reason, max(size, 1))


def _measured(node: Node) -> list[Node]:
    """An op is as large as its result, or as its first operand if it reduces that."""
    return [node, *node.all_input_nodes[: effect_of(node) is not Effect.VIEW]]


def left_if_memory_bound(node: Node, objection: str | None) -> Note | None:
    """For a node that is in no region. Products, views and calls of subgraphs go unmentioned."""
    if not node.op.startswith("call"):
        return None
    if SUBGRAPH in node.meta:
        return left([node], node.meta[SUBGRAPH]) if node.meta[SUBGRAPH] else None
    if family_of(node) is Family.PRODUCT:
        operands = filter(is_dense, node.all_input_nodes if is_dense(node) else ())
        if casts := sum(
            example(n).dtype not in (example(node).dtype, torch.bool) for n in operands
        ):
            note = left([node], f"no region makes {casts} of its operands")
            return note._replace(ops=f"autocast's casts for {note.ops}")
        return None
    name, is_view = _name(node), effect_of(node) is Effect.VIEW
    if not (tensors_of(node) or name == "setitem") or name in spellings.HELPERS:
        return None
    if is_view and not (isinstance(example(node), torch.Tensor) and _copies(node)):
        return None
    if objection:
        return left([node], objection)
    if is_view and name != "einsum":
        return left([node], "it copies or gathers elements, which no region does")
    reasons = (reason for pattern, reason in _REASONS.items() if re.search(pattern, name))
    return left([node], next(reasons, "no region takes this function"))


def _copies(view: Node) -> bool:
    return storage(view.all_input_nodes[0]) not in (None, storage(view))
