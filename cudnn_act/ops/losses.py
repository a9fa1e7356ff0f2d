"""Cross entropy."""

from __future__ import annotations

import math
from typing import Literal

from cudnn_act.formula.channels import across_rows
from cudnn_act.formula.gradient import Closure, differentiated_as
from cudnn_act.formula.graph import (
    Real,
    Value,
    current,
    dtype_of,
    fma,
    precision,
    real,
    where,
    with_derivative,
)
from cudnn_act.formula.parameters import Integer, Labels, Share
from cudnn_act.formula.precision import SHORT, SINGLE
from cudnn_act.formula.reductions import Axes, axes_of, classes, count, total
from cudnn_act.ops.blocks import stop_gradient
from cudnn_act.ops.define import loss
from cudnn_act.ops.maths import expm1, log1p, natural_exp
from cudnn_act.ops.rowwise import _relative_exp, known_as, row_top


@loss(max_ulp=6)
def cross_entropy(
    logits: Value,
    labels: Labels,
    ignore_index: Integer = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: Share = 0.0,
    axis: int = -1,
) -> Value:
    """``-log_softmax(logits, axis)`` at each row's label, reduced over the rows as in torch.

    ``labels`` are integers, and have the logits' shape without ``axis``. A row whose label is
    ``ignore_index`` has the loss 0, and does not count for the mean. The result is float32, or
    float64 for float64 logits.

    >>> ca.cross_entropy(np.array([[0.0, 0.0], [9.0, 1.0]]), [1, -100], reduction="none")
    array([0.69314718, 0.        ])
    """
    if axis is None:
        raise TypeError("axis must be an integer, got None")
    (axis,) = axes = axes_of(logits, axis, "cross_entropy: axis")
    label, every = across_rows(labels, logits, axis), axes_of(logits, None, "")
    is_counted = label != ignore_index
    # Reductions are planned in this order, and the gradient's kernel needs this one beforehand.
    counted = total(real(is_counted), every) if reduction == "mean" else None
    is_label = classes(label, logits, axis, ignore_index) == label
    top = row_top(logits, axes)
    smoothing = real(label_smoothing) if label_smoothing else None

    def of_rows() -> Value:
        log_sum = _log_sum_beside(logits, top, is_label, axes)
        return row_loss(logits, top, log_sum, is_label, smoothing, axes)

    losses = of_rows()
    if dtype_of(logits).size == 2 and precision() is SINGLE:
        with current().using(SHORT):  # the gradient has 16 bits, so shorter polynomials will do
            losses = differentiated_as(losses, of_rows())
    # A bad label gives NaN. As a factor, that reaches the row's gradient too.
    is_bad = is_counted & ((label < 0) | (label >= count(logits, axes)))
    losses = where(is_counted, losses * where(is_bad, math.nan, 1.0), 0.0)
    if reduction == "none":
        return losses
    return total(losses, every) if counted is None else total(losses, every) / counted


def _log_sum_beside(x: Value, top: Value, is_label: Value, axes: Axes) -> Value:
    """``log_sum_about``, with one sum less, because ``row_loss`` takes the second one anyway.

    This leaves the label's weight out of the sum, in place of the largest. Where those differ the
    result loses its digits near 0, but then the loss is at least ``log(2)``.
    """
    others = total(where(is_label, 0.0, _relative_exp(x, top)), axes) / _relative_exp(top, top)
    return real(log1p(others + expm1(-total(where(is_label, top - x, 0.0), axes))))


def row_loss(
    x: Value,
    top: Value,
    log_sum: Value,
    is_label: Value,
    smoothing: Value | None,
    axes: Axes,
    length: Value | None = None,
) -> Value:
    """Each row's cross entropy, given its ``row_top`` and ``log_sum_about``.

    No derivative flows through those two. So with both at hand, the gradient takes no reduction,
    and can be made for any part of a row. ``length`` is then that of the whole row.
    """
    # The target gives each class the probability `spread`, and the label `1 - taken`.
    if smoothing is None:
        spread = taken = real(0.0)
        terms = where(is_label, top - x, 0.0)
    else:
        spread = smoothing / (count(x, axes) if length is None else length)
        taken = smoothing - spread
        terms = (top - x) * where(is_label, 1 - taken, spread)
    constants = real(stop_gradient(top)), real(stop_gradient(log_sum)), is_label, spread, taken
    ruled = with_derivative(terms, Closure(_slope, (axes,), precision()), x, *constants)
    return differentiated_as(total(terms, axes) + log_sum, total(ruled, axes))


def _slope(
    x: Value, top: Value, log_sum: Value, is_label: Value, spread: Value, taken: Value, axes: Axes
) -> tuple[Real, ...]:
    """The softmax less the target, and no slope for the other arguments."""
    weights, unit = real(_relative_exp(x, top)), real(_relative_exp(top, top))
    scale = natural_exp(-log_sum) / unit
    # At the label this is `softmax - 1`, as two negative terms. Subtracting 1 would lose a small
    # gradient where the label's probability is near 1.
    offset = where(is_label, expm1(-log_sum) + taken, 0 - spread)
    slope = fma(weights - where(is_label, unit, 0.0), scale, offset)
    softmax = weights * scale / known_as(1.0, total(weights * scale, axes))
    return differentiated_as(slope, softmax), 0.0, 0.0, 0.0, 0.0, 0.0
