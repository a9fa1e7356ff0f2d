"""Elementary functions, as in NumPy and SciPy."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable

from cudnn_act.formula import (
    arithmetic,
    coefficients,
    elementary,
    gradient,
    hyperbolic,
    monomials,
    trigonometric,
)
from cudnn_act.formula.arithmetic import at_least, at_most, polynomial
from cudnn_act.formula.elementary import fitted, saturation_point
from cudnn_act.formula.graph import Real, Value, apply, fma, real, where
from cudnn_act.op import Op
from cudnn_act.ops.define import builtin, derivative_of, differentiable

Function = Callable[[Value], Real]


def _function(
    name: str,
    meaning: str,
    value: Function | str,
    slope: Function | None,
    max_ulp: float | None = None,
) -> Op:
    """A one-input op from a formula, or from the name of a primitive."""

    def formula(x: Value) -> Real:
        return apply(value, x) if isinstance(value, str) else value(x)

    formula.__name__ = formula.__qualname__ = name
    formula.__doc__ = meaning
    op = builtin(formula, max_ulp)
    if slope is not None:
        derivative_of(op)(slope)
    return op


def _flat(x: Value) -> float:
    return 0.0


def _power_slope(power: float) -> Function:
    return lambda x: monomials.power_of(x, power - 1, power).record()


@differentiable
def natural_exp(x: Value) -> Value:
    return elementary.exp(x)


derivative_of(natural_exp)(natural_exp)


def _expm1(x: Value) -> Value:
    cap = saturation_point()
    moderate = elementary.expm1_bounded(at_most(at_least(x, -cap), cap), near=False)
    return where(x > cap, elementary.exp(x), moderate)


def _log1p(x: Value) -> Value:
    u = 1 + x
    return elementary.log(u, correction=(x - (u - 1)) / u)  # what rounding `u` lost


def _log1p_slope(x: Value) -> Value:
    return monomials.power_of(1 + x, -1).record()


def _erf(x: Value) -> Value:
    a = at_most(builtins.abs(x), 7.0)
    near_zero = fma(a, polynomial(a * a, fitted(coefficients.ERF)), a)
    tail = elementary.decay(a, times=a).times(elementary.mills(a * math.sqrt(2), 2.0))
    return arithmetic.copy_sign(where(a < 1, near_zero, 1 - tail), x)


@differentiable
def _erf_slope(x: Value) -> Value:
    a = at_most(builtins.abs(x), math.sqrt(elementary.vanishing_point()))
    return elementary.decay(a, times=a).times(2 / math.sqrt(math.pi))


@derivative_of(_erf_slope)
def _(x: Value) -> Value:
    return -2 * (at_most(at_least(x, -99.0), 99.0) * _erf_slope(x))


# At -1 and 1 the chain rule would add infinities of both signs, or multiply one by 0.
@differentiable
def _asin_slope(x: Value) -> Value:
    return 1 / real(sqrt((1 - x) * (1 + x)))


@derivative_of(_asin_slope)
def _(x: Value) -> Value:
    return x * _asin_slope(x) ** 3


@differentiable
def _asinh_slope(x: Value) -> Value:
    return 1 / where(builtins.abs(x) > 2.0**30, builtins.abs(x), sqrt(fma(x, x, 1.0)))


@derivative_of(_asinh_slope)
def _(x: Value) -> Value:
    return -(x * _asinh_slope(x)) * _asinh_slope(x) ** 2


@differentiable
def _acosh_slope(x: Value) -> Value:
    return 1 / real(sqrt(x - 1) * sqrt(x + 1))


@derivative_of(_acosh_slope)
def _acosh_curvature(x: Value) -> Value:
    return -(x * _acosh_slope(x)) * _acosh_slope(x) ** 2


@derivative_of(_acosh_curvature)
def _(x: Value) -> Value:
    return _acosh_slope(x) ** 3 * fma(_acosh_slope(x) ** 2, 3.0, 2.0)


@differentiable
def _atanh_slope(x: Value) -> Value:
    return 1 / ((1 - x) * (1 + x))


@derivative_of(_atanh_slope)
def _(x: Value) -> Value:
    return 2 * (x * _atanh_slope(x)) * _atanh_slope(x)


@differentiable
def _atan_slope(x: Value) -> Value:
    return 1 / fma(x, x, 1.0)


@derivative_of(_atan_slope)
def _(x: Value) -> Value:
    return -2 * (x * _atan_slope(x)) * _atan_slope(x)  # in this order nothing overflows


abs = _function("abs", "The absolute value.", "abs", None)
sign = _function("sign", "-1, 0 or 1, and NaN for NaN.", gradient.sign, _flat)
floor = _function("floor", "The largest integer not above ``x``.", "floor", _flat)
ceil = _function("ceil", "The smallest integer not below ``x``.", "ceil", _flat)
round = _function("round", "The nearest integer, and the even one for a tie.", "rint", _flat)
sqrt: Op = _function("sqrt", "The square root.", "sqrt", _power_slope(0.5))
rsqrt: Op = _function("rsqrt", "``1 / sqrt(x)``.", lambda x: 1 / sqrt(x), _power_slope(-0.5))
reciprocal: Op = _function("reciprocal", "``1 / x``.", lambda x: 1 / x, _power_slope(-1))
expm1 = _function("expm1", "``exp(x) - 1``, accurate near 0.", _expm1, natural_exp)
log = _function("log", "The natural logarithm.", monomials.log, None)
log1p = _function("log1p", "``log(1 + x)``, accurate near 0.", _log1p, _log1p_slope)
erf = _function("erf", "The error function.", _erf, _erf_slope)

# The last number is the bound in float32, in ULP, which `make accuracy` checks on every input.
sin = _function("sin", "The sine.", trigonometric.sin, lambda x: cos(x), 2.5)
cos: Op = _function("cos", "The cosine.", trigonometric.cos, lambda x: -sin(x), 2.5)
tan: Op = _function("tan", "The tangent.", trigonometric.tan, lambda x: 1 + tan(x) ** 2, 3.5)
asin = _function("asin", "The inverse sine.", trigonometric.asin, _asin_slope, 2.5)
acos = _function("acos", "The inverse cosine.", trigonometric.acos, lambda x: -_asin_slope(x), 1.5)
atan = _function("atan", "The inverse tangent.", trigonometric.atan, _atan_slope, 2)
sinh = _function("sinh", "The hyperbolic sine.", hyperbolic.sinh, lambda x: cosh(x), 3)
cosh: Op = _function("cosh", "The hyperbolic cosine.", hyperbolic.cosh, lambda x: sinh(x), 2.5)
asinh = _function("asinh", "The inverse hyperbolic sine.", hyperbolic.asinh, _asinh_slope, 2)
acosh = _function("acosh", "The inverse hyperbolic cosine.", hyperbolic.acosh, _acosh_slope, 2.5)
atanh = _function("atanh", "The inverse hyperbolic tangent.", hyperbolic.atanh, _atanh_slope, 2.5)
