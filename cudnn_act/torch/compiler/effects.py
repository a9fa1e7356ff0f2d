"""Which of torch's functions a node calls, and what is known about its effects.

Only what is listed here is trusted. Any other node may write to any tensor or change any mode.
"""

from __future__ import annotations

import enum
import inspect
import math
import operator
import types
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.nn import functional

from cudnn_act.arrays.torch_internals import PRIVATE
from cudnn_act.torch import dynamo
from cudnn_act.torch.compiler.metadata import example, hint, holds_a_number, storage
from cudnn_act.torch.functions import FROM_TORCH, SYNONYMS
from cudnn_act.torch.tensors import SYMBOLIC

CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")
#: The name of a call of one of this library's own ops, whose first argument is its key.
OWN = "own"


class Effect(enum.Enum):
    #: Reads nothing but sizes.
    QUERY = enum.auto()
    #: Gives new memory, and keeps no hold on its arguments but for autograd.
    FRESH = enum.auto()
    #: Gives new memory, and may update an argument, as batch norm does its statistics.
    UPDATING = enum.auto()
    #: Writes nothing, but what it gives may be its argument's memory.
    VIEW = enum.auto()
    UNKNOWN = enum.auto()


#: Matrix products, convolutions and attention. Autocast casts their operands.
PRODUCTS = frozenset(
    """linear matmul mm bmm addmm baddbmm scaled_dot_product_attention conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d""".split()  # noqa: SIM905
)
POOLS = frozenset(f"{kind}_pool{n}d" for kind in ("max", "avg") for n in (1, 2, 3))

_EFFECTS = {
    Effect.QUERY: "size dim numel stride sym_float sym_int",
    Effect.FRESH: f"""{OWN} {" ".join(PRODUCTS | POOLS)} layer_norm rms_norm group_norm normalize
        softmax log_softmax rotate adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
        interpolate pad sum mean var std amax amin argmax topk sort norm cumsum cat concat stack
        clone repeat gather index_select roll flip tril triu outer glu arange zeros ones full
        zeros_like ones_like full_like empty_like new_zeros new_ones new_full tensor rand randn
        rand_like randn_like item floordiv mod""",
    Effect.UPDATING: "batch_norm instance_norm embedding",
    Effect.VIEW: f"""{" ".join(CASTS)} view view_as reshape reshape_as flatten unflatten contiguous
        permute transpose t movedim squeeze unsqueeze expand expand_as narrow select chunk split
        unbind tensor_split long int bool getitem getattr detach einsum dropout""",
}
_BY_NAME = dict.fromkeys(FROM_TORCH, Effect.FRESH) | {
    name: effect for effect, names in _EFFECTS.items() for name in names.split()
}


def rotate(x: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """The quarter turn of a rotary embedding. It takes the place of the nodes that spell it out."""
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), -1)


def _spellings(name: str) -> dict[object, tuple[str, bool]]:
    """Each target by which a node can call it, with its usual name and whether that is in place."""
    usual, found = SYNONYMS.get(name, name), dict[object, tuple[str, bool]]()
    for spelled, in_place in ((name, False), (f"{name}_", True)):
        found[spelled] = usual, in_place  # a method
        for module in (torch, functional, torch.special, PRIVATE.nn):
            if callable(function := getattr(module, spelled, None)):
                found[function] = usual, in_place
    for spelled, in_place in ((name, False), (f"{name}_", False), (f"i{name}", True)):
        if function := getattr(operator, spelled, None):
            found[function] = usual, in_place
    return found


_TARGETS = {t: row for name in (*_BY_NAME, *SYNONYMS) for t, row in _spellings(name).items()}
_TARGETS |= {
    abs: ("abs", False),
    slice: ("getitem", False),
    getattr: ("getattr", False),
    "__eq__": ("eq", False),  # as torch 2.11 records `==`
    dynamo.op_node: (OWN, False),
    rotate: ("rotate", False),
}
# These have their parameters in another order than their namesakes in `functional`.
del _TARGETS[torch.batch_norm], _TARGETS[torch.instance_norm]


class NodeCall(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    in_place: bool = False
    #: For a twin, whether it saves its result.
    saves_result: bool = False

    def argument(self, position: int, name: str, default: object = None) -> Any:
        return self.args[position] if len(self.args) > position else self.kwargs.get(name, default)

    @property
    def effect(self) -> Effect:
        if self.in_place:
            return Effect.UNKNOWN
        return Effect.FRESH if self.drops() else _BY_NAME[self.name]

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


def factors_of(product: NodeCall) -> list[Node]:
    """The operands of one of ``PRODUCTS``, without its bias or its mask."""
    if "attention" in product.name:
        given = [product.argument(n, name) for n, name in enumerate(("query", "key", "value"))]
    else:
        first = int("add" in product.name)
        given = [product.argument(first, ""), product.argument(first + 1, "weight")]
    return [each for each in given if isinstance(each, Node)]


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
    while effect_of(node) is Effect.VIEW and node.all_input_nodes:
        given = node.all_input_nodes[0]
        if None not in (storage(given), storage(node)) and storage(given) is not storage(node):
            old, new = example(given), example(node)
            if (old.dtype, old.device) != (new.dtype, new.device) or _differ_in_size(old, new):
                break
        found.add(storage(node := given))
    return found - {None}


def _differ_in_size(a: torch.Tensor, b: torch.Tensor) -> bool:
    return hint(math.prod(a.shape)) != hint(math.prod(b.shape))  # type: ignore[no-any-return]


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
