"""Ops that scale and shift, and activations whose parameters are learned arrays."""

from __future__ import annotations

import math

from cudnn_act.formula.channels import along
from cudnn_act.formula.graph import Value, fma, real, where
from cudnn_act.formula.parameters import Finite
from cudnn_act.formula.trigonometric import sine_and_cosine
from cudnn_act.ops.blocks import minimum
from cudnn_act.ops.define import builtin, derivative_of, differentiable
from cudnn_act.ops.maths import expm1, natural_exp, reciprocal
from cudnn_act.ops.piecewise import safe_to_scale


@builtin
def scale_shift(
    x: Value, weights: Value | None = None, bias: Value | None = None, axis: int = 1
) -> Value:
    """``fma(x, weights, bias)`` with channel arrays, of which one may be absent.

    A channel array is one value, or has ``x``'s rank and broadcasts, or covers the run of axes
    that starts at ``axis`` and holds as many elements as it does.

    >>> ca.scale_shift(np.ones((1, 2, 2)), np.array([2.0, 3.0]), 0.5)
    array([[[2.5, 2.5],
            [3.5, 3.5]]])
    """
    if bias is None:
        if weights is None:
            raise TypeError("scale_shift needs weights, a bias or both, got neither")
        return x * along(weights, x, axis, "weights")
    if weights is None:
        return x + along(bias, x, axis, "bias")
    return fma(x, along(weights, x, axis, "weights"), along(bias, x, axis, "bias"))


@builtin
def prelu(x: Value, slope: Value, axis: int = 1) -> Value:
    """``x`` if ``x > 0``, else ``x * slope``, with a channel array as in ``scale_shift``.

    >>> ca.prelu(np.array([[-1.0, -1.0, 4.0]]), np.array([0.1, 0.2, 0.3]))
    array([[-0.1, -0.2,  4. ]])
    """
    return where(x > 0, x, x * along(slope, x, axis, "slope"))


@builtin
def _sine_squared(x: Value) -> Value:
    return sine_and_cosine(x)[0] ** 2


@derivative_of(_sine_squared)
def _sine_of_twice(x: Value) -> Value:
    sine, cosine = sine_and_cosine(x)
    return (sine + sine) * cosine


@derivative_of(_sine_of_twice)
def _(x: Value) -> Value:
    return fma(_sine_squared(x), -4.0, 2.0)


@differentiable
def _height(beta: Value) -> Value:
    return real(reciprocal(beta))


# The square is taken once per channel. The slope of ``reciprocal`` would guard its range at every
# element, and the gradient of snake would no longer keep up with a GPU's memory.
@derivative_of(_height)
def _(beta: Value) -> Value:
    return -(_height(beta) ** 2)


@builtin
def snake(x: Value, alpha: Value, beta: Value | None = None, axis: int = 1) -> Value:
    """``x + sin(alpha * x) ** 2 / (beta + 1e-9)``, with channel arrays.

    ``beta`` defaults to ``alpha``. This is the activation of the BigVGAN vocoder.

    >>> ca.snake(np.array([[1.0, 1.0]]), np.array([1.0, 2.0]))
    array([[1.70807342, 1.41341091]])
    """
    alpha = along(alpha, x, axis, "alpha")
    height = _height((alpha if beta is None else along(beta, x, axis, "beta")) + 1e-9)
    angle = alpha * x
    is_lost = (abs(angle) == math.inf) | (abs(x) == math.inf)  # any ripple vanishes beside x
    return fma(_sine_squared(where(is_lost, 0.0, angle)), height, x)


@builtin
def xielu(
    x: Value, alpha_p: Value, alpha_n: Value, beta: Finite = 0.5, eps: Finite = -1e-6
) -> Value:
    """``beta*x`` plus ``alpha_p*x*x`` if ``x > 0``, else ``alpha_n * (expm1(min(x, eps)) - x)``.

    The alphas may be arrays, and are used as given.

    >>> ca.xielu(np.array([-1.0, 2.0]), 0.8, 0.8)
    array([-0.20569645,  4.2       ])
    """
    curve = fma(alpha_n, expm1(minimum(x, eps)), (beta - alpha_n) * x)
    return where(x > 0, x * fma(alpha_p, x, beta), curve)


def _line(x: Value, scale: Finite, shift: Finite) -> Value:
    return fma(scale, safe_to_scale(x, scale), shift)


@builtin
def power(x: Value, exponent: Finite = 1.0, scale: Finite = 1.0, shift: Finite = 0.0) -> Value:
    """``(scale * x + shift) ** exponent``.

    >>> ca.power(np.array([1.0, 2.0]), exponent=2.0, shift=1.0)
    array([4., 9.])
    """
    base = _line(x, scale, shift)
    # A general power is not exact even for these two, and the first is the default.
    return where(exponent == 1, base, where(exponent == 2, base * base, base**exponent))


@builtin
def exp(x: Value, scale: Finite = 1.0, shift: Finite = 0.0) -> Value:
    """``e ** (scale * x + shift)``.

    >>> ca.exp(np.array([0.0, 1.0]))
    array([1.        , 2.71828183])
    """
    return natural_exp(_line(x, scale, shift))
