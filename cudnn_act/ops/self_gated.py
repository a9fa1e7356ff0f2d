"""Activations of the form ``x * F(x)``, where ``F`` rises from 0 to 1.

For a symmetric ``F``, that is ``max(x, 0) - a * F(-a)`` with ``a = |x|``: only the left tail is
ever evaluated, where relative accuracy can be kept down to the last subnormal.
"""

from __future__ import annotations

from typing import Literal

from cudnn_act.formula import coefficients
from cudnn_act.formula.elementary import (
    SQRT_2PI,
    Decay,
    at_most,
    decay,
    exp_in_halves,
    exp_reach,
    mills,
    normal_vanishing_point,
    quotient,
    reciprocal,
    split,
)
from cudnn_act.formula.graph import Value, fma, precision, real, where
from cudnn_act.formula.parameters import Finite
from cudnn_act.ops.define import activation, derivative_of
from cudnn_act.ops.exponential import magnitude
from cudnn_act.ops.piecewise import safe_to_scale

Approximation = Literal["none", "tanh"]


def _logistic_gate(x: Value, a: Value, e: Decay) -> Value:
    """``x * sigmoid(t)`` for a ``t`` of the sign of ``x``, given ``e = exp(-|t|)``."""
    return where(x > 0, x, 0.0) - quotient(e.times(a), e.plus(1.0))


def _mirrored(x: Value, slope: Value) -> Value:
    """The derivative at ``x`` from the one at ``-|x|``. The two add up to 1."""
    return where(x > 0, 1 - slope, slope)


def _logistic_gate_slope(x: Value, e: Decay, growth: Value) -> Value:
    """The derivative of ``_logistic_gate``, where ``growth`` is ``|x| * dt/dx``."""
    r = reciprocal(e.plus(1.0))
    return _mirrored(x, e.times(r * fma(-growth, r, 1.0)))


@activation(max_ulp=4)
def silu(x: Value) -> Value:
    """Sigmoid linear unit: ``x * sigmoid(x)``.

    >>> ca.silu(np.array([-1.0, 1.0]))
    array([-0.26894142,  0.73105858])
    """
    a = magnitude(x)
    return _logistic_gate(x, a, decay(a))


@derivative_of(silu)
def _silu_slope(x: Value) -> Value:
    a = magnitude(x)
    return _logistic_gate_slope(x, decay(a), a)


@activation(max_ulp=4)
def swish(x: Value, alpha: Finite = 1.0) -> Value:
    """``x * sigmoid(alpha * x)``. With ``alpha=1.702`` it is QuickGELU.

    >>> ca.swish(np.array([-1.0, 1.0]), alpha=2.0)
    array([-0.11920292,  0.88079708])
    """
    # Unlike in silu, x may be huge while t is not, so x cannot be capped.
    t = where(real(alpha) == 0, 0.0, alpha * x)
    first, second = exp_in_halves(at_most(abs(t), exp_reach()), -1.0)
    weighted = where(t < 0, where(t < -exp_reach(), 0.0, first * x * second), x)
    below = fma(first, second, 1.0)
    return weighted * reciprocal(below) if precision().short else weighted / below


@derivative_of(swish)
def _(x: Value, alpha: Value) -> Value:
    return real(_silu_slope(alpha * safe_to_scale(x, alpha)))


def _tanh_gelu_parts(x: Value) -> tuple[Value, Decay]:
    """``a`` and ``exp(-a * (linear + cubic * a*a))``."""
    a = at_most(abs(x), precision().pick(11.25, 22.0))
    square = a * a
    if precision().short:
        return a, decay(
            a, times=fma(square, coefficients.GELU_CUBIC[0], coefficients.GELU_LINEAR[0])
        )
    # Each ULP lost in the exponent costs up to 128 in the result, so it is carried in two parts.
    # With so few bits in `linear`, the rounding error of `high` can be had exactly.
    form = precision()
    linear, linear_rest = split(*coefficients.GELU_LINEAR, bits=form.mantissa - 6)
    cubic, cubic_rest = split(*coefficients.GELU_CUBIC, bits=form.mantissa + 4)
    high = fma(square, cubic, linear)
    low = fma(square, cubic, linear - high) + fma(square, cubic_rest, linear_rest)
    low = fma(fma(a, a, -square), cubic, low)
    return a, decay(a, times=high, plus=a * low)


def _gelu_parts(x: Value) -> tuple[Value, Decay]:
    """``a`` and ``exp(-a*a / 2)``."""
    a = at_most(abs(x), normal_vanishing_point())
    return a, decay(a, -0.5, times=a)


@activation(max_ulp=4)
def gelu(x: Value, approximate: Approximation = "none") -> Value:
    """Gaussian error linear unit: ``x * Phi(x)``, or with ``"tanh"`` the usual approximation.

    >>> ca.gelu(np.array([-1.0, 1.0]))
    array([-0.15865525,  0.84134475])
    """
    if approximate == "tanh":
        return _logistic_gate(x, *_tanh_gelu_parts(x))
    a, e = _gelu_parts(x)
    return fma(-e.small, e.large * mills(a, a), where(x > 0, x, 0.0))


@derivative_of(gelu)
def _(x: Value, approximate: Approximation) -> Value:
    if approximate == "tanh":
        a, e = _tanh_gelu_parts(x)
        rate = fma(a * a, 3 * coefficients.GELU_CUBIC[0], coefficients.GELU_LINEAR[0])
        return _logistic_gate_slope(x, e, a * rate)
    a, e = _gelu_parts(x)
    return _mirrored(x, e.times(fma(a, -1 / SQRT_2PI, mills(a))))


def _mish_parts(x: Value) -> tuple[Value, Decay, Value, Value]:
    """``tanh(softplus(x))`` is ``rest / (rest + loss)``, times ``exp(x)`` if ``x < 0``."""
    a = magnitude(x)
    e = decay(a)
    u = e.value
    rest = u + where(x < 0, 2.0, 0.5)
    loss = u * (u + where(x < 0, 1.0, 0.0))
    return a, e, rest, loss


@activation(max_ulp=4)
def mish(x: Value) -> Value:
    """``x * tanh(softplus(x))``.

    >>> ca.mish(np.array([-1.0, 1.0]))
    array([-0.30340146,  0.86509839])
    """
    a, e, rest, loss = _mish_parts(x)
    return where(x < 0, e.times(-a), x) * fma(-loss, reciprocal(loss + rest), 1.0)


@derivative_of(mish)
def _(x: Value) -> Value:
    a, e, rest, loss = _mish_parts(x)
    r = reciprocal(loss + rest)
    slope = r * fma(a * e.plus(1.0) * r, where(x < 0, -4.0, loss), rest)
    return where(x < 0, e.times(slope), slope)
