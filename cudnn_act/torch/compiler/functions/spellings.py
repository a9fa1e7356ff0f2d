"""The functions into which a dropout and a cross entropy are taken apart.

A region can hold ``dropout`` and ``row_losses``. Their code here only runs where none does. The
other functions draw the mask, and deal with the labels.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

#: An index that keeps all of a tensor.
Index = tuple[object, ...]


def draw_mask(like: Tensor, share: float, dtype: torch.dtype | None) -> Tensor:
    """The elements that eager mode's dropout would keep. It leaves the generator as that does.

    ``like`` is the dropout's input. With a ``dtype``, it only has that input's shape and strides.
    """
    if like.is_cpu:
        return torch.empty_like(like, dtype=torch.bool).bernoulli_(1 - share)
    # A GPU's mask also depends on the input's dtype and alignment, though not on its values.
    like = torch.empty_like(like, dtype=dtype) if dtype else like.detach()
    return torch.native_dropout(like, share, True)[1]


def scale_of(share: float, like: Tensor) -> float:
    """The factor for the elements that are kept. A CPU rounds it to the tensor's dtype."""
    dtype = like.dtype if like.is_cpu else torch.promote_types(like.dtype, torch.float32)
    return float(torch.ones((), dtype=dtype, device="cpu").div_(1 - share))


def dropout(input: Tensor, p: float, *, mask: Tensor | None) -> Tensor:
    if mask is None:
        return functional.dropout(input, p)
    return (input * mask).mul_(scale_of(p, input))


def class_numbers(like: Tensor, axis: int) -> Tensor:
    """0, 1, 2 and so on, along an axis of ``like`` that is counted from the last."""
    numbers = torch.arange(like.shape[axis], dtype=torch.float32, device=like.device)
    return numbers.view(-1, *[1] * (-1 - axis))


def row_labels(labels: Tensor, size: torch.Size, axis: int, index: Index, ignored: int) -> Tensor:
    """A label for each row of logits of this size. ``labels`` has those of ``logits[index]``.

    They are floats. A row gets -1 if it has no label, or one that is ignored.
    """
    is_ignored = labels == ignored
    # torch's own loss gets the two extreme labels, so that a bad one fails as in eager mode.
    extremes = torch.stack(torch.aminmax(labels.masked_fill(is_ignored, 0)))
    unread = torch.empty(2, size[axis], dtype=torch.float32, device=labels.device)
    functional.nll_loss(unread, extremes, ignore_index=ignored)

    shape = list(size)
    shape[axis] = 1
    found = labels.new_full(shape, -1, dtype=torch.float32)
    inside = found[index]  # type: ignore[index]
    inside.copy_(labels.masked_fill(is_ignored, -1).reshape(inside.shape))
    return found


def row_losses(
    input: Tensor, labels: Tensor, classes: Tensor, smoothing: float, axis: int
) -> Tensor:
    """Each row's cross entropy, in float32 or float64. It has the shape of ``labels``."""
    input = input.masked_fill(labels < 0, 0)  # a row that the model has sliced off may hold NaN
    logits = input.to(torch.promote_types(input.dtype, torch.float32)).movedim(axis, -1)
    losses = functional.cross_entropy(
        logits.reshape(-1, logits.shape[-1]),
        labels.view(-1).long(),
        ignore_index=-1,
        reduction="none",
        label_smoothing=smoothing,
    )
    return losses.view(labels.shape)


def reduced_loss(
    losses: Tensor, labels: Tensor, index: Index, ignored: int, reduction: str, dtype: torch.dtype
) -> Tensor:
    if reduction == "none":
        kept = losses[index].reshape(labels.shape)  # type: ignore[index]
        return kept.to(dtype, memory_format=torch.contiguous_format, copy=True)
    total = losses.sum()
    return (total if reduction == "sum" else total / (labels != ignored).sum()).to(dtype)


#: Those that only serve the other two.
HELPERS = {each.__name__: each for each in (draw_mask, class_numbers, row_labels, reduced_loss)}
FUNCTIONS = HELPERS | {"dropout": dropout, "row_losses": row_losses}
