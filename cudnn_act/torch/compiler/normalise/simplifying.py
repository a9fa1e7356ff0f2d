"""Edits of the graph that keep its meaning, and let regions grow."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.nn import functional

from cudnn_act.arrays import torch_internals
from cudnn_act.torch import exporting
from cudnn_act.torch.compiler import layouts
from cudnn_act.torch.compiler.effects import (
    NodeCall,
    call_of,
    effect_of,
    family_of,
    is_only_read,
    name_of,
    views_of,
)
from cudnn_act.torch.compiler.functions.entry import Effect, Family
from cudnn_act.torch.compiler.metadata import (
    elements,
    example,
    is_dense,
    laid_out_alike,
    same_shape,
)
from cudnn_act.torch.compiler.normalise import dropouts, edits, losses

#: Marks the casts that ``autocast`` would have made. Only a product ever reads their results.
AUTOCAST = "cudnn_act: autocast"


def simplify(graph: Graph, *, knows_autocast: bool) -> None:
    """``knows_autocast`` says that the graph runs under the autocast that it was traced with."""
    every = [_skip_if_idle, _fold_padding, _find_linear, _find_rotation, dropouts.part, losses.part]
    for edit in every + [_cast_early] * knows_autocast:
        for node in list(graph.nodes):
            if (call := call_of(node)) and call.args and is_dense(node):
                edit(node, call)


def _skip_if_idle(node: Node, call: NodeCall) -> None:
    """Models are full of dropouts and paddings that change nothing, and each would end a region."""
    given = call.args[0]
    if not (isinstance(given, Node) and is_dense(given)):
        return
    if call.name == "dropout":
        # Its example value is a copy. If that was written to, it is the only record of the write.
        is_idle = call.drops() is False and not torch_internals.writes_to(example(node))
    elif call.name == "pad":  # which copies, so neither tensor may be written to
        amounts = call.argument(1, "pad")
        is_idle = isinstance(amounts, tuple | list) and all(n == 0 for n in amounts)
        is_idle = is_idle and laid_out_alike(example(given), example(node))
        is_idle = is_idle and _may_replace(given, node) and is_only_read(node)
    else:
        return
    if is_idle:
        node.replace_all_uses_with(given)
        node.graph.erase_node(node)


def _fold_padding(convolution: Node, call: NodeCall) -> None:
    """Have a convolution add the zeros itself, if there are as many before as after."""
    pad, own = call.args[0], call.argument(4, "padding", 0)
    if (
        call.name not in ("conv1d", "conv2d", "conv3d")
        or name_of(pad) != "pad"
        or len(call.args) < 5
    ):
        return
    padding: Any = call_of(pad)
    given, amounts, axes = padding.args[0], padding.argument(1, "pad"), int(call.name[4])
    own = (own,) * axes if isinstance(own, int) else own
    if (
        padding.argument(2, "mode", "constant") == "constant"
        and padding.argument(3, "value") in (None, 0)
        and all(isinstance(each, tuple | list) for each in (amounts, own))
        and all(isinstance(n, int) and n >= 0 for n in (*amounts, *own))
        and len(amounts) == 2 * len(own) == 2 * axes
        and amounts[::2] == amounts[1::2]
        and len(pad.users) == convolution.args.count(pad) == 1
        and is_dense(given)
        and elements(given)
        and layouts.order_of(example(given)) == layouts.order_of(example(pad))
        and _may_replace(given, convolution)
    ):
        convolution.update_arg(0, given)
        convolution.update_arg(4, tuple(map(operator.add, own, amounts[::-2])))
        pad.graph.erase_node(pad)


def _find_linear(product: Node, call: NodeCall) -> None:
    """``x @ weight.T`` is a ``linear``, which is how an output head is recognised."""
    if call.name != "matmul" or call.in_place or call.kwargs or not all(map(is_dense, call.args)):
        return
    x, turned = call.args
    is_turned = name_of(turned) == "t" or (
        name_of(turned) == "getattr" and turned.args[1:] in ((), ("T",), ("mT",))
    )
    if (
        is_turned
        and example(turned).ndim == 2
        and turned.next is product
        and list(turned.users) == [product]
        and x is not turned
    ):
        product.op, product.target = "call_function", functional.linear
        product.args = x, turned.all_input_nodes[0]
        product.graph.erase_node(turned)


def _may_replace(given: Node, copy: Node) -> bool:
    """Whether a later op may read and save a tensor in place of its copy.

    It must be new memory that keeps its values and stays within the graph. No mode such as
    ``no_grad`` or ``inference_mode`` may have changed since it was made.
    """
    while edits.is_move(given):
        given = given.all_input_nodes[0]
    return (
        effect_of(given) in (Effect.FRESH, Effect.UPDATING)
        and is_only_read(given)
        and not any(map(edits.may_change_a_mode, edits.between(given, copy)))
    )


# Rotary embeddings


def _find_rotation(node: Node, call: NodeCall) -> None:
    """``cat((-x2, x1), -1)`` for halves, or ``stack((-x2, x1), -1).flatten(-2)`` for pairs."""
    interleaved, joined = call.name == "flatten", node
    if interleaved:
        ends = call.argument(1, "start_dim"), call.argument(2, "end_dim", -1)
        joined = call.args[0] if ends == (-2, -1) else node
    if name_of(joined) not in (("stack",) if interleaved else ("cat", "concat")):
        return
    joining: Any = call_of(joined)
    parts = joining.argument(0, "tensors")
    is_last = joining.argument(1, "dim") in (-1, example(joined).ndim - 1)
    if not (is_last and isinstance(parts, tuple | list) and len(parts) == 2):
        return
    if name_of(parts[0]) != "neg":
        return
    first, second = parts[1], parts[0].all_input_nodes[0]
    if (x := _whole_of(first, second, interleaved)) is None:
        return
    spelling = {first, second, parts[0], joined} - {node}
    users = (
        user for each in spelling for user in each.users if effect_of(user) is not Effect.QUERY
    )
    if not {*spelling, node}.issuperset(users):  # others would get no gradient from the rotation
        return
    between = edits.between(parts[0], node)
    if Effect.UNKNOWN in map(effect_of, between) or not same_shape(example(x), example(node)):
        return
    if any(example(each).requires_grad != example(x).requires_grad for each in (node, *parts)):
        return
    spelled = node.all_input_nodes
    node.op, node.target, node.args, node.kwargs = (
        "call_function",
        exporting.rotate,
        (x, interleaved),
        {},
    )
    edits.erase_if_unused(spelled)


def _whole_of(first: Node, second: Node, interleaved: bool) -> Node | None:
    """The tensor of whose last axis these are the two halves, or the even and the odd columns."""
    if not (name_of(first) == name_of(second) == "getitem" and first.args[0] is second.args[0]):
        return None
    whole: Any = first.args[0]
    indices: Any = first.args[1], second.args[1]
    if not same_shape(example(first), example(second)):
        return None
    if indices == (0, 1) and not interleaved and name_of(whole) in ("chunk", "split"):
        cutting: Any = call_of(whole)
        is_last = cutting.argument(2, "dim", 0) in (-1, example(first).ndim - 1)
        return cutting.args[0] if is_last else None
    if not is_dense(whole):
        return None
    one, other = (_last_slice(index, example(whole).ndim) for index in indices)
    if one is None or other is None or one.start not in (None, 0) or other.stop is not None:
        return None
    if interleaved:
        return whole if (one.stop, one.step, other.start, other.step) == (None, 2, 1, 2) else None
    return whole if one.step is other.step is None else None


def _last_slice(index: object, rank: int) -> slice | None:
    """What an index takes of the last axis, if it leaves the others whole."""
    if not (isinstance(index, tuple) and index and isinstance(last := index[-1], slice)):
        return None
    return last if index[:-1] in ((...,), (slice(None),) * (rank - 1)) else None


# Autocast


def _cast_early(product: Node, call: NodeCall) -> None:
    """Make the casts that autocast would make of a product's operands, right where those arise.

    A region can then write the 16-bit values itself. Each use of an operand gets a cast of its
    own, as it does from autocast, so that their gradients are added in float32.
    """
    dtype = example(product).dtype
    if family_of(product) is not Family.PRODUCT or dtype.itemsize != 2:
        return
    for operand in call.factors:
        if not is_dense(operand) or example(operand).dtype is not torch.float32:
            continue
        source, moves = operand, list[Node]()
        while edits.is_move(source) or edits.is_idle_cast(source):
            moves += [source] * (not edits.is_idle_cast(source))
            source = source.all_input_nodes[0]
        if not edits.may_join_a_region(source) or edits.is_exposed(source, product):
            continue
        if moves and not is_only_read(moves[-1]):  # a hook on a view would miss this gradient
            continue
        is_round_trip = _is_round_trip(source, dtype) and call.factors.count(operand) == 1
        value = source.all_input_nodes[0] if is_round_trip else _cast(source, dtype)
        for move in reversed(moves):
            value = _moved(move, value)
        _replace_once(product, operand, value)
        edits.erase_if_unused([operand])


def _replace_once(user: Node, old: Node, new: Node) -> None:
    news = iter([new])
    user.args, user.kwargs = map_arg(
        (user.args, user.kwargs), lambda node: next(news, old) if node is old else node
    )


def _is_round_trip(cast: Node, dtype: torch.dtype) -> bool:
    """Whether it only widens a tensor of that dtype, for the one op that will narrow it again."""
    given = cast.all_input_nodes[0]
    return (
        family_of(cast) is Family.CAST
        and len(cast.users) == 1
        and all(len(view.users) == 1 for view in views_of(cast))
        and (example(given).dtype, example(given).device) == (dtype, example(cast).device)
        and laid_out_alike(example(given), example(cast))
        and _may_replace(given, cast)
    )


def _cast(source: Node, dtype: torch.dtype) -> Node:
    with source.graph.inserting_after(source):
        cast = source.graph.call_method("to", (source, dtype))
    edits.describe(cast, source)
    cast.meta[AUTOCAST] = True
    # A question about its shape would keep the float32 tensor among the region's results.
    source.replace_all_uses_with(cast, lambda user: name_of(user) in ("size", "dim", "numel"))
    return cast


def _moved(move: Node, value: Node) -> Node:
    """The same move, of ``value``."""
    given = move.all_input_nodes[0]
    with move.graph.inserting_before(move):
        copy = move.graph.node_copy(move, lambda node: value if node is given else node)
    edits.describe(copy, move)
    return copy
