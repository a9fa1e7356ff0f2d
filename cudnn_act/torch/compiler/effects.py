"""Which of torch's functions a node calls, and what that does to memory.

Only the table's functions are trusted. Any other node may write to any tensor or change any mode.
"""

from __future__ import annotations

import inspect
import math
import operator
import types
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.nn import functional

from cudnn_act.arrays.torch_internals import PRIVATE
from cudnn_act.torch import dynamo, exporting
from cudnn_act.torch.compiler.functions import spellings
from cudnn_act.torch.compiler.functions.entry import Effect, Entry, Family
from cudnn_act.torch.compiler.functions.table import FUNCTIONS, OWN, RESHAPING
from cudnn_act.torch.compiler.metadata import example, hint, holds_a_number, storage
from cudnn_act.torch.tensors import SYMBOLIC


def _spellings(name: str) -> dict[object, bool]:
    """Each target by which a node can call a function, and whether that works in place."""
    found = dict[object, bool]()
    for spelled, in_place in ((name, False), (f"{name}_", True)):
        found[spelled] = in_place  # a method
        for module in (torch, functional, torch.special, PRIVATE.nn):
            if callable(function := getattr(module, spelled, None)):
                found[function] = in_place
    for spelled, in_place in ((name, False), (f"{name}_", False), (f"i{name}", True)):
        if function := getattr(operator, spelled, None):
            found[function] = in_place
    return found


_TARGETS = {
    target: (name, in_place)
    for name, entry in FUNCTIONS.items()
    for spelled in (name, *entry.aliases)
    for target, in_place in _spellings(spelled).items()
} | {
    abs: ("abs", False),
    slice: ("getitem", False),
    getattr: ("getattr", False),
    "__eq__": ("eq", False),  # as torch 2.11 records `==`
    # As torch 2.16 records `x.T` and `x.mT`.
    **dict.fromkeys((torch.ops.aten.numpy_T, torch.ops.aten.mT), ("getattr", False)),
    dynamo.op_node: (OWN, False),
    exporting.rotate: ("rotate", False),
    **{function: (name, False) for name, function in spellings.FUNCTIONS.items()},
}
# These have their parameters in another order than their namesakes in `functional`.
del _TARGETS[torch.batch_norm], _TARGETS[torch.instance_norm], _TARGETS[PRIVATE.nn.nll_loss]


class NodeCall(NamedTuple):
    """A node's call, however it is spelled. ``name`` is that of its entry in the table."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    in_place: bool = False
    #: For a twin, whether it saves its result.
    saves_result: bool = False

    def argument(self, position: int, name: str, default: object = None) -> Any:
        return self.args[position] if len(self.args) > position else self.kwargs.get(name, default)

    @property
    def entry(self) -> Entry:
        return FUNCTIONS[self.name]

    @property
    def factors(self) -> list[Node]:
        """The operands of a product, without its bias or its mask."""
        given = (self.argument(*factor) for factor in self.entry.factors)
        return [each for each in given if isinstance(each, Node)]

    @property
    def effect(self) -> Effect:
        if self.in_place:
            return Effect.UNKNOWN
        return Effect.FRESH if self.drops() else self.entry.effect

    def may_draw(self) -> bool:
        """Whether it may advance a random generator."""
        if self.name == "scaled_dot_product_attention":
            return bool(self.argument(4, "dropout_p", 0) != 0)
        return self.name.startswith(("rand", "draw")) or self.name == "dropout"

    def drops(self) -> bool | None:
        """For a dropout, whether it drops anything. If not, it returns its very input.

        None if that is only known when the graph runs, and for any other function.
        """
        if self.name != "dropout":
            return None
        share, trains = self.argument(1, "p", 0.5), self.kwargs.get("train", True)
        trains = self.argument(2, "training", trains)
        if trains is False or share == 0:
            return False
        return (trains is True and isinstance(share, int | float)) or None


def call_of(node: Node) -> NodeCall | None:
    """None if it is none of the functions that are known."""
    args, kwargs = node.args, dict(node.kwargs)
    if node.target is dynamo.activation_node:
        key, in_place, mode, *values = args
        return NodeCall(OWN, (key, *values), {}, bool(in_place), mode is not None)
    if node.op not in ("call_function", "call_method") or kwargs.pop("out", None) is not None:
        return None
    if (found := _TARGETS.get(node.target)) is None:
        return None
    name, in_place = found
    if isinstance(node.target, types.FunctionType) and name != OWN:
        bound = inspect.signature(node.target).bind(*args, **kwargs)
        in_place = bool(bound.arguments.pop("inplace", in_place))
        if bound.arguments.pop("out", None) is not None:
            return None
        args, kwargs = bound.args, bound.kwargs
    if not args and "input" in kwargs:
        args = (kwargs.pop("input"),)
    if in_place and args and holds_a_number(args[0]):
        in_place = False  # `size *= tensor` writes to nothing
    if name == "where" and node.op == "call_method" and len(args) > 1:
        args = (args[1], args[0], *args[2:])
    return NodeCall(name, args, kwargs, in_place)


def name_of(node: object) -> str | None:
    """The usual name of a known function that does not work in place."""
    call = call_of(node) if isinstance(node, Node) else None
    return call.name if call and not call.in_place else None


def family_of(node: object) -> Family | None:
    return FUNCTIONS[name].family if (name := name_of(node)) else None


def views_of(node: Node) -> list[Node]:
    """The node, and all later ones that may have its memory."""
    found = [node]
    for each in found:
        views = (user for user in each.users if effect_of(user) is Effect.VIEW)
        found += [view for view in views if view not in found]
    return found


def memories_of(node: Node) -> set[object]:
    """The storages that a tensor may really have.

    Example values can show a copy where there is none: for a dropout that drops nothing, and for a
    reshape whose input has other strides than predicted.
    """
    found = {storage(node)}
    while (given := viewed_by(node)) and not (is_shown_to_copy(node) and _converts(node, given)):
        found.add(storage(node := given))
    return found - {None}


def viewed_by(node: Node) -> Node | None:
    """The tensor, or the tuple of tensors, whose memory ``node`` may have."""
    return next(iter(node.all_input_nodes), None) if effect_of(node) is Effect.VIEW else None


def is_shown_to_copy(view: Node) -> bool:
    """Whether its example value has other memory than that of its input."""
    own, given = storage(view), storage(view.all_input_nodes[0])
    return None not in (own, given) and own is not given


def _converts(node: Node, given: Node) -> bool:
    kinds = {(v.dtype, v.device, hint(math.prod(v.shape))) for v in map(example, (node, given))}
    return len(kinds) > 1


def reshaped_by(node: Node) -> list[Node]:
    """The tensors whose shapes or strides it may change in place."""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    if name.partition(".")[0] in RESHAPING or node.kwargs.get("out") is not None:
        return node.all_input_nodes
    return []


def is_only_read(node: Node) -> bool:
    """Whether all that ever gets its memory is known to only read it. The caller is not."""
    harmless = Effect.QUERY, Effect.FRESH, Effect.VIEW
    return all(effect_of(user) in harmless for view in views_of(node) for user in view.users)


def effect_of(node: Node) -> Effect:
    if node.op in ("placeholder", "get_attr"):
        return Effect.VIEW
    inputs = node.all_input_nodes
    if isinstance(example(node), SYMBOLIC) and inputs and all(map(holds_a_number, inputs)):
        return Effect.QUERY  # arithmetic on sizes, which a graph for fixed sizes would not have
    call = call_of(node)
    return call.effect if call else Effect.UNKNOWN
