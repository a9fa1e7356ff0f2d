"""Ops whose results depend on a whole row: the reductions, and what models make of them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from cudnn_act.formula import conversions, elementary
from cudnn_act.formula.arithmetic import at_most
from cudnn_act.formula.channels import over
from cudnn_act.formula.gradient import differentiated_as
from cudnn_act.formula.graph import Value, alias, current, fma, precision, real, where
from cudnn_act.formula.parameters import Axis, DTypeLike, FiniteNonNegative
from cudnn_act.formula.reductions import Axes, count, largest, rotated, total
from cudnn_act.ops.blocks import maximum, stop_gradient
from cudnn_act.ops.define import (
    bounded,
    builtin,
    derivative_of,
    differentiable,
    from_result_and_statistic,
)
from cudnn_act.ops.maths import log1p, natural_exp, rsqrt
from cudnn_act.ops.precisions import encoded
from cudnn_act.support.dtypes import DType


@builtin
def reduce_sum(x: Value, axis: Axis = -1) -> Value:
    """The sum over one axis or a tuple of axes, which stay with length 1.

    >>> ca.reduce_sum(np.array([[1.0, 2.0], [3.0, 4.0]]))
    array([[3.],
           [7.]])
    """
    return total(x, axis)


@builtin
def reduce_mean(x: Value, axis: Axis = -1) -> Value:
    """The mean, likewise. That of no elements is NaN.

    >>> ca.reduce_mean(np.array([[1.0, 2.0], [3.0, 4.0]]), axis=0)
    array([[2., 3.]])
    """
    return total(x, axis) / count(x, axis)


@builtin
def reduce_max(x: Value, axis: Axis = -1) -> Value:
    """The maximum, or NaN if any element is. Elements that tie share its gradient equally.

    >>> ca.reduce_max(np.array([[1.0, 2.0], [4.0, 3.0]]), axis=(0, 1))
    array([[4.]])
    """
    return largest(x, axis, needs_elements=True) + 0.0  # the same zero on every backend


@builtin
def reduce_min(x: Value, axis: Axis = -1) -> Value:
    """The minimum, likewise.

    >>> ca.reduce_min(np.array([2.0, 1.0, 3.0]))
    array([1.])
    """
    return 0.0 - largest(-x, axis, needs_elements=True)


@builtin
def _relative_exp(x: Value, top: Value) -> Value:
    """``exp(x - top)`` for ``x <= top``, times a factor near 1 that depends on ``top`` alone."""
    return elementary.exp_below(x, top)


@derivative_of(_relative_exp)
def _(x: Value, top: Value) -> tuple[Value, float]:
    return _relative_exp(x, top), 0.0  # its callers' results do not depend on `top`


@differentiable
def _divided(x: Value, divisor: Value, inverse: Value) -> Value:
    """``x / divisor``, given the row's ``1 / divisor``. That is cheaper, and rounds the same."""
    if current().opaque:  # for export
        return x / divisor
    rough = x * inverse
    if precision().short:
        return rough
    return fma(-inverse, fma(at_most(divisor, precision().largest), rough, -x), rough)


@derivative_of(_divided)
def _(x: Value, divisor: Value, inverse: Value) -> tuple[Value, float, Value]:
    return inverse, 0.0, x


@bounded(max_ulp=8, has_short_form=True)
def softmax(x: Value, axis: Axis = -1) -> Value:
    """``exp(x) / reduce_sum(exp(x), axis)``, without overflow. An ``x`` of ``-inf`` gives 0.

    >>> ca.softmax(np.array([1000.0, 1000.0, -np.inf]))
    array([0.5, 0.5, 0. ])
    """
    weights = _relative_exp(x, stop_gradient(largest(x, axis)))
    whole = total(weights, axis)
    return _divided(weights, whole, 1 / whole)


@bounded(max_ulp=6, has_short_form=True)
def log_softmax(x: Value, axis: Axis = -1) -> Value:
    """``log(softmax(x, axis))``. It is accurate near 0 too, where one element outweighs the rest.

    >>> ca.log_softmax(np.array([0.0, -50.0]))
    array([-1.92874985e-22, -5.00000000e+01])
    """
    top = row_top(x, axis)
    return x - top - log_sum_about(x, top, axis)


def row_top(x: Value, axes: Axes) -> Value:
    """The maximum, as a constant. It is only subtracted to keep exponentials in range."""
    return real(stop_gradient(largest(x, axes)))


def log_sum_about(x: Value, top: Value, axes: Axes) -> Value:
    """``log(reduce_sum(exp(x - top)))``, where ``top`` is the maximum."""
    weights, unit = _relative_exp(x, top), _relative_exp(top, top)
    # One largest weight is left out of the sum, in which it would swamp the others.
    tied, rest = (
        total(where(x < top, 0.0, weights), axes),
        total(where(x < top, weights, 0.0), axes),
    )
    return real(log1p((tied - unit + rest) / unit))


def known_as(number: float, value: Value) -> Value:
    """``value``, which is known to equal ``number`` and so need not be computed."""
    return differentiated_as(alias(real(number), value), value)


@differentiable
def _half_square(y: Value) -> Value:
    """Its slope is stated, because that of the product would be two terms at each element."""
    return y * y / 2


@derivative_of(_half_square)
def _(y: Value) -> Value:
    return y


@from_result_and_statistic(softmax, lambda y, axis: -total(_half_square(y), axis))
def _(y: Value, statistic: Value) -> tuple[Value, Value]:
    return y, y


@from_result_and_statistic(log_softmax, lambda y, axis: total(natural_exp(y), axis))
def _(y: Value, statistic: Value) -> tuple[float, float]:
    return 1.0, -1.0


@bounded(max_ulp=4)
def rms_norm(
    x: Value, weight: Value | None = None, eps: FiniteNonNegative = 1e-6, axis: Axis = -1
) -> Value:
    """``x * rsqrt(reduce_mean(x * x, axis) + eps) * weight``.

    ``weight`` has the shape of the reduced axes, or has ``x``'s rank and broadcasts to it.

    >>> ca.rms_norm(np.array([3.0, -3.0]), np.array([1.0, 2.0]), eps=0.0)
    array([ 1., -2.])
    """
    return affine(x * real(rsqrt(reduce_mean(x * x, axis) + eps)), x, weight, None, axis)


def _mean(x: Value, stages: Sequence[Axes]) -> Value:
    """The mean over some axes, then that of those means over others, and so on."""
    return functools.reduce(lambda value, axes: real(reduce_mean(value, axes)), stages, x)


def rough_mean(x: Value, axes: Axes) -> Value:
    """Rounding a large mean can lose much of the spread. ``mean_about`` gives what it has lost."""
    return real(stop_gradient(reduce_mean(x, axes)))


def mean_about(x: Value, rough: Value, *stages: Axes) -> Value:
    return _mean(x - rough, stages)


def variance_about(x: Value, rough: Value, missed: Value, *stages: Axes) -> Value:
    variance = _mean((x - rough) * (x - rough), stages) - missed * missed
    return differentiated_as(where(variance < 0, 0.0, variance), variance)


def standardised(x: Value, rough: Value, missed: Value, scale: Value) -> Value:
    # The gradient of the second form needs no sweep over the row after the variance is known.
    return differentiated_as((x - rough - missed) * scale, (x - rough) * scale - missed * scale)


def affine(y: Value, x: Value, weight: Value | None, bias: Value | None, axes: Axes) -> Value:
    """``y * weight + bias``, with both laid along these axes of ``x``."""
    if weight is not None and bias is not None:
        return fma(y, over(weight, x, axes, "weight"), over(bias, x, axes, "bias"))
    if weight is not None:
        return y * over(weight, x, axes, "weight")
    return y if bias is None else y + over(bias, x, axes, "bias")


@bounded(max_ulp=6)
def layer_norm(
    x: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: FiniteNonNegative = 1e-5,
    axis: Axis = -1,
) -> Value:
    """``(x - mean) * rsqrt(variance + eps) * weight + bias``, with weights as in ``rms_norm``.

    >>> ca.layer_norm(np.array([1e9, 1e9 + 2]), eps=0.0)
    array([-1.,  1.])
    """
    rough = rough_mean(x, axis)
    missed = mean_about(x, rough, axis)
    scale = real(rsqrt(variance_about(x, rough, missed, axis) + eps))
    return affine(standardised(x, rough, missed, scale), x, weight, bias, axis)


@builtin
def quantize_dynamic(
    x: Value, dtype: DTypeLike = "float8_e4m3fn", axis: Axis = -1, floor: FiniteNonNegative = 1e-10
) -> tuple[Value, Value]:
    """``(quantize(x, scale), scale)``, with the float32 scale at which each row fills the type.

    ``scale`` is ``max(reduce_max(abs(x), axis), floor)`` over the type's largest value.

    >>> ca.quantize_dynamic(np.array([[-254.0, 100.0]]), "int8")
    (array([[-127,   50]], dtype=int8), array([[2.]], dtype=float32))
    """
    target = conversions.parse(dtype, "quantize_dynamic: dtype", quantized=True)
    size = maximum(largest(abs(x), axis), floor)
    scale = conversions.cast(size / target.largest, DType.FLOAT32)
    lift = where(scale < 2.0**-64, 2.0**64, 1.0)  # or the inverse could overflow
    return encoded(_divided(x * lift, scale * lift, 1 / (scale * lift)), target), scale


@bounded(max_ulp=1)
def rope(x: Value, cos: Value, sin: Value, interleaved: bool = False) -> Value:
    """``x * cos + rotate(x) * sin``: the rotary embedding, along the last axis.

    For the halves ``(a, b)`` of that axis, ``rotate`` gives ``(-b, a)``. With ``interleaved`` it
    does so for each pair of columns.

    >>> ca.rope(np.array([1.0, 2.0, 3.0, 4.0]), 0.0, 1.0)
    array([-3., -4.,  1.,  2.])
    """
    return fma(x, cos, rotated(x, interleaved) * sin)
