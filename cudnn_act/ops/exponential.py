"""The ELU family, and activations that saturate.

Tails are written in ``a = |x|`` and ``exp(-a)``, which neither overflows nor cancels.
"""

from __future__ import annotations

from cudnn_act.backends.base import Native
from cudnn_act.formula.elementary import (
    at_least,
    at_most,
    copy_sign,
    decay,
    exp,
    exp_in_halves,
    exp_reach,
    expm1_bounded,
    hyperbolic_tangent,
    log1p_unit,
    logistic,
    quotient,
    reciprocal,
    saturation_point,
    vanishing_point,
)
from cudnn_act.formula.graph import Real, Value, fma, precision, real, where
from cudnn_act.formula.parameters import Finite, NonZero
from cudnn_act.ops.define import activation, derivative_of


def magnitude(x: Value) -> Value:
    """``|x|``, capped where ``exp(-|x|)`` has long vanished, so that it is never infinite."""
    return at_most(abs(x), vanishing_point())


def _over(value: Value, divisor: Real, factor: float = 1.0) -> Value:
    """``factor * value / divisor`` by a reciprocal, which must not overflow for a tiny divisor."""
    lift = where(abs(real(divisor)) < precision().smallest_normal, 2.0**64, 1.0)
    return value * lift * (factor / (divisor * lift))


@activation(max_ulp=1.5, cudnn=Native("elu"))
def elu(x: Value, alpha: Finite = 1.0) -> Value:
    """Exponential linear unit: ``x`` if ``x > 0``, else ``alpha * expm1(x)``.

    >>> ca.elu(np.array([-1.0, 2.0]))
    array([-0.63212056,  2.        ])
    """
    return where(x > 0, x, alpha * expm1_bounded(at_least(x, -saturation_point())))


@derivative_of(elu)
def _(x: Value, alpha: Value) -> Value:
    return where(x > 0, 1.0, exp(x, alpha))


@activation(max_ulp=3)
def selu(x: Value, alpha: Finite = 1.6732632423543772, gamma: Finite = 1.0507009873554805) -> Value:
    """Scaled ELU, for self-normalising networks: ``gamma * elu(x, alpha)``.

    >>> ca.selu(np.array([-1.0, 2.0]))
    array([-1.11133074,  2.10140197])
    """
    return real(gamma * elu(x, alpha))


@activation(max_ulp=2.5)
def celu(x: Value, alpha: NonZero = 1.0) -> Value:
    """Continuously differentiable ELU: ``x`` if ``x > 0``, else ``alpha * expm1(x / alpha)``.

    >>> ca.celu(np.array([-1.0, 2.0]), alpha=2.0)
    array([-0.78693868,  2.        ])
    """
    # expm1(t) = m (m + 2) for m = expm1(t / 2). A small negative alpha goes in between the two
    # factors, or their product would overflow before the result does.
    reach = precision().pick(88.0, 709.0)
    m = expm1_bounded(at_most(at_least(_over(x, alpha, 0.5), -saturation_point()), reach))
    # Near 0 the result is x itself, and x / alpha may have underflowed.
    linear = x >= -abs(real(alpha)) * (precision().epsilon / 8)
    return where(linear, x, alpha * m * (m + 2))


@derivative_of(celu)
def _(x: Value, alpha: Value) -> Value:
    return where(x > 0, 1.0, exp(_over(x, alpha)))


@activation(max_ulp=3, cudnn=Native("sigmoid"))
def sigmoid(x: Value) -> Value:
    """The logistic function: ``1 / (1 + exp(-x))``.

    >>> ca.sigmoid(np.array([-1.0, 0.0]))
    array([0.26894142, 0.5       ])
    """
    return logistic(x)


def _bell(x: Value, height: float) -> Value:
    """``height * sigmoid(x) * sigmoid(-x)``."""
    e = decay(magnitude(x))
    r = reciprocal(e.plus(1.0))
    return e.times(height * r * r)


@derivative_of(sigmoid)
def _(x: Value) -> Value:
    return _bell(x, 1.0)


@activation(max_ulp=3, cudnn=Native("tanh"))
def tanh(x: Value) -> Value:
    """The hyperbolic tangent.

    >>> ca.tanh(np.array([-1.0, 0.0]))
    array([-0.76159416,  0.        ])
    """
    return hyperbolic_tangent(x)


@derivative_of(tanh)
def _(x: Value) -> Value:
    return _bell(2 * x, 4.0)


@activation(max_ulp=3)
def softplus(x: Value, beta: NonZero = 1.0) -> Value:
    """``log1p(exp(beta * x)) / beta``, exact for large ``x`` without a threshold.

    >>> ca.softplus(np.array([0.0, 100.0]))
    array([  0.69314718, 100.        ])
    """
    t = beta * x
    # For a small beta the tail is a normal number long after the exponential has underflowed.
    first, second = exp_in_halves(at_most(abs(t), exp_reach()), -1.0)
    return fma(_over(log1p_unit(first, second), beta), second, where(t > 0, x, 0.0))


@derivative_of(softplus)
def _(x: Value, beta: Value) -> Value:
    return logistic(beta * x)


@activation(max_ulp=3)
def logsigmoid(x: Value) -> Value:
    """``log(sigmoid(x))``.

    >>> ca.logsigmoid(np.array([0.0, -100.0]))
    array([  -0.69314718, -100.        ])
    """
    return real(softplus(x, -1.0))


@activation(max_ulp=2.5)
def softsign(x: Value) -> Value:
    """``x / (1 + |x|)``.

    >>> ca.softsign(np.array([-1.0, 3.0]))
    array([-0.5 ,  0.75])
    """
    a = at_most(abs(x), 2.0**60)
    return copy_sign(quotient(a, a + 1), x)


@derivative_of(softsign)
def _(x: Value) -> Value:
    r = reciprocal(at_most(abs(x), precision().pick(2.0**100, 2.0**600)) + 1)
    return r * r
