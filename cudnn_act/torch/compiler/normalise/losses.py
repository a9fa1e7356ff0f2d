"""Parting a cross entropy into each row's loss, which a region can hold, and the work on labels.

Models cast, shift, flatten or transpose their logits for the loss. Each of those would end a region
or copy the logits. So the rows' losses are taken of the logits as they were before, and the labels
are moved to their rows.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from cudnn_act.torch.compiler import cost_model
from cudnn_act.torch.compiler.effects import NodeCall, call_of, family_of, name_of
from cudnn_act.torch.compiler.functions import slow_rows, spellings
from cudnn_act.torch.compiler.functions.entry import Family
from cudnn_act.torch.compiler.metadata import (
    elements,
    example,
    hints,
    is_alias,
    is_always,
    is_dense,
    same_shape,
    storage,
)
from cudnn_act.torch.compiler.normalise import edits

#: A kernel compares labels as float32, which holds the integers up to this.
_MOST_CLASSES = 1 << 24
_RESHAPES = "view", "reshape", "flatten", "contiguous"


class _Logits(NamedTuple):
    """Where a loss's input comes from. Its rows are those of ``node[rows]``, in their order."""

    node: Node
    #: The axis of the classes, counted from the last.
    axis: int
    rows: spellings.Index = ()
    #: Whether ``node`` is the result of a ``log_softmax`` that has yet to be found.
    is_normalised: bool = False


def part(node: Node, call: NodeCall) -> None:
    if call.name not in ("cross_entropy", "nll_loss") or not (settings := _settings(call)):
        return
    given, labels = call.args[0], call.argument(1, "target")
    if not _are_usual(given, labels):
        return
    found = _Logits(given, 1 - example(given).ndim, is_normalised=call.name == "nll_loss")
    reader = node
    while edits.only_feeds(found.node, reader) and (earlier := _earlier(found)):
        if not is_dense(earlier.node) or edits.is_exposed(earlier.node, node):
            break
        reader, found = found.node, earlier
    logits = example(found.node)
    if found.is_normalised or slow_rows.why_torch_is_faster("cross_entropy", logits, (found.axis,)):
        return
    if cost_model.may_gain_by_a_loss(logits):
        _replace(node, found, labels, *settings)


def _settings(call: NodeCall) -> tuple[int, str, float] | None:
    """The ignored label, the reduction and the smoothing. None for what stays torch's."""
    weight, size_average, ignored, reduce, reduction, smoothing = (
        call.argument(position, name, default)
        for position, (name, default) in enumerate(_PARAMETERS.items(), 2)
    )
    is_plain = weight is size_average is reduce is None and type(ignored) is int
    is_plain = is_plain and isinstance(smoothing, int | float) and 0 <= smoothing <= 1
    is_plain = is_plain and reduction in ("none", "sum", "mean")
    return (ignored, reduction, smoothing) if is_plain else None


_PARAMETERS = {
    "weight": None,
    "size_average": None,
    "ignore_index": -100,
    "reduce": None,
    "reduction": "mean",
    "label_smoothing": 0.0,
}


def _are_usual(given: Node, labels: Node) -> bool:
    """Whether there are rows of floats, and a class number for each."""
    if not (is_dense(given) and storage(labels) is not None):
        return False
    logits, value = example(given), example(labels)
    return (
        (value.dtype, value.device) == (torch.int64, logits.device)
        and logits.is_floating_point()
        and logits.ndim > 1
        and hints(value.shape) == hints((logits.shape[0], *logits.shape[2:]))
        and 1 < hints(logits.shape)[1] <= _MOST_CLASSES
        and elements(given) > 0
    )


def _earlier(logits: _Logits) -> _Logits | None:
    """The same logits one op earlier, if that op can be done without."""
    node, axis, index, is_normalised = logits
    call: Any = call_of(node)
    if not (name_of(node) and call.args and isinstance(given := call.args[0], Node)):
        return None
    after, before, found = example(node), example(given), logits._replace(node=given)
    if not (isinstance(before, torch.Tensor) and before.is_floating_point() and before.ndim):
        return None
    is_widened = after.dtype is torch.float32 and before.itemsize == 2
    if after.device != before.device or not (after.dtype is before.dtype or is_widened):
        return None
    if family_of(node) is Family.CAST:
        return found if is_widened or is_alias(node) else None
    if call.name == "log_softmax":
        is_along_classes = call.argument(1, "dim") in (axis, axis + after.ndim)
        return found._replace(is_normalised=False) if is_normalised and is_along_classes else None
    if call.name == "contiguous":
        return found
    if index or not is_always(before.shape[-1] == after.shape[axis]):
        return None
    if call.name in _RESHAPES:
        return found if axis == -1 else None
    if call.name == "getitem":
        index = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
        is_slices = all(each is ... or _is_slice(each) for each in index)
        is_most = 4 * elements(node) >= 3 * elements(given)  # the other rows are wasted work
        return found._replace(rows=index) if axis == -1 and is_slices and is_most else None
    order = list(range(before.ndim - 1))
    order.insert(axis + before.ndim, before.ndim - 1)
    return found._replace(axis=-1) if _order_of_axes(node, call) == order else None


def _is_slice(index: object) -> bool:
    return isinstance(example(index) if isinstance(index, Node) else index, slice)


def _order_of_axes(node: Node, call: NodeCall) -> list[int] | None:
    """For a transposition of fixed axes, the axis of its input that each axis of its result is."""
    if call.name not in ("transpose", "permute", "movedim") or len(node.all_input_nodes) > 1:
        return None
    lengths = range(2, 2 + example(node).ndim)
    moved = getattr(torch.empty(*lengths, device="meta"), call.name)(*call.args[1:], **call.kwargs)
    return list(map(lengths.index, moved.shape))


def _replace(
    node: Node, logits: _Logits, labels: Node, ignored: int, reduction: str, smoothing: float
) -> None:
    x, axis, index, _ = logits
    like, value = edits.look_alike(x, same_shape), example(x)
    shape = [1 if a == axis else n for a, n in enumerate(value.shape, -value.ndim)]
    wide = torch.promote_types(value.dtype, torch.float32)
    empty = value.new_empty(shape, dtype=torch.float32)
    size = edits.insert(node, "size", like, value=value.shape)
    own = edits.insert(node, spellings.row_labels, labels, size, axis, index, ignored, value=empty)
    empty = value.new_empty([value.shape[axis], *[1] * (-1 - axis)], dtype=torch.float32)
    classes = edits.insert(node, spellings.class_numbers, like, axis, value=empty)
    empty = value.new_empty(shape, dtype=wide, requires_grad=example(node).requires_grad)
    losses = edits.insert(node, spellings.row_losses, x, own, classes, smoothing, axis, value=empty)
    spelled = node.all_input_nodes
    node.op, node.target, node.kwargs = "call_function", spellings.reduced_loss, {}
    node.args = losses, labels, index, ignored, reduction, example(node).dtype  # type: ignore[assignment]
    edits.erase_if_unused(spelled)
