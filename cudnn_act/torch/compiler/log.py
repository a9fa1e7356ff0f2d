"""What the logger ``cudnn_act`` says about a graph."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Sequence

import torch
from torch.fx import Node

import cudnn_act
from cudnn_act.torch.compiler.effects import call_of, effect_of, family_of
from cudnn_act.torch.compiler.functions.entry import Effect, Family
from cudnn_act.torch.compiler.functions.table import OWN
from cudnn_act.torch.compiler.metadata import example, is_dense, storage, tensors_of
from cudnn_act.torch.operators import from_key

#: Marks the call of a subgraph, whose own nodes the log accounts for.
SUBGRAPH = "cudnn_act: subgraph"

_LOG = logging.getLogger("cudnn_act")
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_LIBRARIES = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, cudnn_act))
_RANDOM = re.compile(r"dropout|^rand|bernoulli|multinomial|normal_?$|uniform|rrelu|gumbel")
_LOSSES = re.compile(r"loss|cross_entropy|kl_div")


def names(nodes: Sequence[Node]) -> str:
    return ", ".join(map(_name, nodes))


def _name(node: Node) -> str:
    spelled = str(getattr(node.target, "__name__", node.target))
    if spelled not in ("min", "max") and (call := call_of(node)):
        return str(from_key(call.args[0]).__name__).lstrip("_") if call.name == OWN else call.name
    return spelled


def fused(nodes: Sequence[Node], notes: Sequence[str]) -> None:
    if _LOG.isEnabledFor(logging.INFO):
        _LOG.info("fused %s%s", _described(nodes), f" ({'; '.join(notes)})" * bool(notes))


def left(nodes: Sequence[Node], reason: str, how: str = "") -> None:
    if _LOG.isEnabledFor(logging.INFO):
        _LOG.info("left %s%s: %s", _described(nodes) if nodes else "the whole graph", how, reason)


def untraced(place: str, reason: str) -> None:
    """For code that ``optimize`` runs eagerly. It is called each time that the code runs."""
    _LOG.info("left %s: %s", place, reason)


def _described(nodes: Sequence[Node]) -> str:
    """Their ops, and the last one's line in the user's code or the model's."""
    frames = _FRAME.findall(nodes[-1].stack_trace or "")
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
    return names(nodes) + (" at {}:{}".format(*own[-1]) if own else "")


def left_if_memory_bound(node: Node, objection: str | None) -> None:
    """For a node that is in no region. Products, views and calls of subgraphs go unmentioned."""
    if not _LOG.isEnabledFor(logging.INFO) or not node.op.startswith("call"):
        return
    name, value, is_product = _name(node), example(node), family_of(node) is Family.PRODUCT
    if is_product and is_dense(node):
        operands = filter(is_dense, node.all_input_nodes)
        if casts := sum(example(each).dtype not in (value.dtype, torch.bool) for each in operands):
            reason = f"no region makes {casts} of its operands"
            _LOG.info("left autocast's casts for %s: %s", _described([node]), reason)
    if is_product or SUBGRAPH in node.meta:
        return
    if not tensors_of(node) and name != "setitem":
        return
    is_view = effect_of(node) is Effect.VIEW
    if is_view:
        given = node.all_input_nodes[0]
        if not isinstance(value, torch.Tensor) or storage(given) in (None, storage(node)):
            return
    if objection:
        left([node], objection)
    elif name == "pad":
        left([node], "a kernel only fills a constant padding of its region's one result")
    elif _RANDOM.search(name):
        left([node], "dropout and other random numbers stay torch's")
    elif _LOSSES.search(name):
        left([node], "losses stay torch's")
    elif is_view and name != "einsum":
        left([node], "it copies or gathers elements, which no region does")
    else:
        left([node], "no region takes this function")
