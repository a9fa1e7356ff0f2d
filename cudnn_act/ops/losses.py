"""Cross entropy."""

from __future__ import annotations

from cudnn_act.formula.gradient import differentiated_as
from cudnn_act.formula.graph import Value, real, where
from cudnn_act.formula.reductions import Axes, count, total
from cudnn_act.ops.blocks import stop_gradient
from cudnn_act.ops.maths import log, natural_exp
from cudnn_act.ops.rowwise import known_as


def row_loss(
    x: Value, top: Value, log_sum: Value, is_label: Value, smoothing: Value | None, axes: Axes
) -> Value:
    """Each row's cross entropy, given its ``row_top`` and ``log_sum_about``.

    No derivative flows through those two. So with both at hand, the gradient takes no reduction,
    and can be made for any part of a row.
    """
    below, log_sum = top - x, real(stop_gradient(log_sum))
    distance = total(where(is_label, below, 0.0), axes)
    if smoothing is not None:
        distance = (1 - smoothing) * distance + smoothing / count(x, axes) * total(below, axes)
    probabilities = natural_exp(-below - log_sum)
    return distance + differentiated_as(
        log_sum, real(log(known_as(1.0, total(probabilities, axes))))
    )
