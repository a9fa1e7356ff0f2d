"""Exponentials, logarithms and the normal distribution's tail, from primitives alone.

Being formulas and not library calls, they give the same bits on every backend. None of them has
a derivative: the ops that use them state their own.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from cudnn_act.formula import coefficients
from cudnn_act.formula.arithmetic import (
    at_least,
    at_most,
    biased_exponent,
    binade,
    divide,
    integer,
    odd,
    polynomial,
    power_of_two,
    quotient,
    split,
)
from cudnn_act.formula.graph import Real, Value, apply, fma, precision, real, where

SQRT_2PI = math.sqrt(2 * math.pi)

#: A constant factor of an exponent. It is taken as exact, and costs no instruction.
Rate: TypeAlias = float | Fraction


def fitted(table: Mapping[str, tuple[float, ...]]) -> tuple[float, ...]:
    """The row of a coefficient table for the current precision."""
    return table["short" if precision().short else precision().name]


def ln2(over: Rate = 1) -> tuple[float, float]:
    """``ln(2) / over`` in two parts. The first one's product with any exponent is exact."""
    exact = (Fraction(math.log(2)) + Fraction(coefficients.LN2_REMAINDER)) / Fraction(over)
    places = math.floor(math.log2(abs(float(over))))
    return split(exact, bits=int(precision().pick(15, 41)) + places)


def shifter() -> float:
    """Adding this rounds to an integer, and leaves that in the low bits."""
    return 1.5 * 2.0 ** precision().mantissa


def reduce(
    y: Value,
    rate: Rate,
    offset: Real,
    *,
    times: Value | None = None,
    plus: Value | None = None,
    near: bool = False,
    most: int | None = None,
) -> tuple[Value, Value]:
    """Write ``exp(rate * (y * times + plus))`` as ``2**k * exp(rate * r)``; give ``r`` and ``k``.

    The product is never rounded, which would cost up to ``|k|`` ULP. ``k + offset`` comes in the
    low bits of an integer; once it reaches ``most``, ``r`` takes the rest. ``near`` saves a step
    for callers that are insensitive to ``k`` tiny errors.
    """
    start = shifter() + offset
    argument = y if times is None else y * times
    shifted = fma(argument, rate / math.log(2), start)
    if most is not None:
        shifted = at_most(shifted, shifter() + most)
    k = shifted - start
    if near or precision().short:
        r = fma(k, -math.log(2) / rate, argument)
    else:
        high, low = ln2(over=rate)
        r = fma(k, -high, y) if times is None else fma(y, times, k * -high)
        r = fma(k, -low, r) if plus is None else r + fma(k, -low, plus)
    return r, apply("to_bits", shifted)


def _exp_reduced(r: Value, rate: Rate, scale: float = 1.0) -> Value:
    terms = (1.0, 1.0, *fitted(coefficients.EXPM1))
    return polynomial(r, [scale * term * rate**n for n, term in enumerate(terms)])


class Decay(NamedTuple):
    """An exponential of at most 1, as ``small * large``: normal numbers even where it is not."""

    small: Value
    large: Value

    @property
    def value(self) -> Value:
        return self.small * self.large

    def times(self, factor: Real) -> Value:
        """The product with ``|factor| < 2**60``, rounded once, also when it is subnormal."""
        return self.small * (self.large * factor)

    def plus(self, term: Real) -> Value:
        return fma(self.small, self.large, term)


def vanishing_point() -> float:
    """An ``a`` that ``decay`` still takes, at which even ``1000 * a * exp(-a)`` rounds to 0."""
    return precision().pick(120.0, 800.0)


def decay(
    y: Value, rate: Rate = -1.0, *, times: Value | None = None, plus: Value | None = None
) -> Decay:
    """``exp(rate * (y * times + plus))`` for an exponent from ``-vanishing_point()`` to 0."""
    lift = int(precision().pick(64, 512))
    r, k = reduce(y, rate, precision().bias + lift, times=times, plus=plus)
    return Decay(_exp_reduced(r, rate, 2.0**-lift), power_of_two(k))


def exp_below(x: Value, top: Value) -> Value:
    """``exp(x - top)`` for ``x <= top``, times a factor from 0.7 to 1.5 that ``top`` decides.

    Rounding ``x - top`` would cost up to 64 ULP. So it is only subtracted if it is large, and then
    the difference is exact wherever it matters. Otherwise its power of two is taken off instead.
    """
    taken = where(abs(top) < 2 * vanishing_point(), 0.0, top)
    rest, lift = top - taken, int(precision().pick(64, 512))
    offset = precision().bias + lift - apply("rint", rest * (1 / math.log(2)))
    r, k = reduce(at_least(x - taken, rest - vanishing_point()), 1.0, offset)
    return Decay(_exp_reduced(r, 1.0, 2.0**-lift), power_of_two(k)).value


def unit_for(divisor: Real) -> Value:
    """A ``unit`` for ``exp_in_units``, so small that what it drops is 0 over this divisor."""
    form = precision()
    return binade(at_most(abs(real(divisor)), form.largest) * (form.epsilon / 8))


def exp_in_units(y: Value, rate: float, unit: Value) -> Value:
    """``exp(rate * y) / unit`` for a ``rate`` of 1 or -1 and any exponent up to 0.

    ``unit`` is a power of two that is the same for the whole call. A result that would be
    subnormal may be 0.
    """
    offset = 2 * precision().bias - biased_exponent(apply("to_bits", unit))
    end = offset * (-rate * math.log(2))  # where the power's exponent field is 0
    r, k = reduce(at_least(y, end) if rate > 0 else at_most(y, end), rate, offset)
    return _exp_reduced(r, rate) * power_of_two(k)


def exp(x: Value) -> Value:
    """``exp(x)`` for any ``x``."""
    reach = precision().pick(176.0, 1418.0)
    return exp_of_product(at_most(at_least(x, -reach), reach))


def exp_of_product(y: Value, times: Value | None = None, plus: Value | None = None) -> Value:
    """``exp(y * times + plus)``, from two normal factors of about equal size."""
    r, k = reduce(y, 1.0, 2 * precision().bias, times=times, plus=plus)
    half = integer("shr", k, 1)
    return _exp_reduced(r, 1.0) * power_of_two(half) * power_of_two(integer("isub", k, half))


def _expm1(r: Value, k: Value, unit: Real) -> Value:
    power = power_of_two(k)
    return fma(power, fma(r * r, polynomial(r, fitted(coefficients.EXPM1)), r), power - unit)


def expm1_bounded(x: Value, *, near: bool = True) -> Value:
    """``expm1(x)`` for ``|x| <= 88`` (709 in float64).

    ``near`` is as accurate for a negative ``x``, and loses about ``x / 20`` ULP for a positive one.
    """
    return _expm1(*reduce(x, 1.0, precision().bias, near=near), 1.0)


def expm1_times(x: Value, unit: Value) -> Value:
    """``unit * expm1(x)``, as ``near``, for a power of two that is the same for the whole call.

    ``unit * exp(x)`` must not underflow. Past half the largest number the result is too small, but
    still rises to infinity.
    """
    offset = biased_exponent(apply("to_bits", unit))
    return _expm1(*reduce(x, 1.0, offset, near=True, most=2 * precision().bias), unit)


def saturation_point() -> float:
    """An ``a`` past which ``exp(-a)`` is lost beside 1."""
    return precision().pick(20.0, 40.0)


def headroom() -> float:
    """The factor by which ``raised_decay`` is scaled, so that it stays finite."""
    return precision().pick(2.0**-48, 2.0**-256)


def raised_decay(
    y: Value,
    term: float,
    rate: Rate = -1.0,
    *,
    times: Value | None = None,
    plus: Value | None = None,
) -> Value:
    """``headroom() * (term + exp(rate * (y * times + plus)))``.

    The exponent may be from ``-saturation_point()`` to ``vanishing_point()``.
    """
    offset = precision().bias + math.log2(headroom())
    r, k = reduce(y, rate, offset, times=times, plus=plus)
    return fma(_exp_reduced(r, rate), power_of_two(k), term * headroom())


def logistic(x: Value) -> Value:
    """``1 / (1 + exp(-x))``, with both terms scaled down so that the tail reaches subnormals."""
    x = at_most(at_least(x, -vanishing_point()), saturation_point())
    return divide(headroom(), raised_decay(x, 1.0))


def logistic_times(t: Value, factor: Value) -> Value:
    """``factor / (1 + exp(-t))`` for any two numbers. It is 0 where ``exp(t)`` is below 2**-250.

    No one scale suits every ``factor``. So once the exponential would overflow, and only then, the
    rest of its power of two divides the factor.
    """
    bias = precision().bias
    r, k = reduce(at_most(t, saturation_point()), -1.0, bias)
    kept = apply("to_bits", at_most(apply("from_bits", k), shifter() + 2 * bias - 3))
    rest = power_of_two(integer("iadd", integer("isub", kept, k), bias))
    below = fma(_exp_reduced(r, -1.0), power_of_two(kept), 1.0)
    return where(t < (4 - 2 * bias) * math.log(2), 0.0, divide(factor * rest, below))


def hyperbolic_tangent(x: Value) -> Value:
    """By the addition theorem, from ``t = tanh(r)`` and ``tanh(x - r) = (2**k - 1) / (2**k + 1)``.

    Negating ``x`` only scales both sides of the quotient, so the result is exactly odd.
    """
    cap = saturation_point() / 2
    r, k = reduce(at_most(at_least(x, -cap), cap), 2.0, precision().bias, near=True)
    t = odd(r, fitted(coefficients.TANH))
    less, more = power_of_two(k) - 1, power_of_two(k) + 1
    return quotient(fma(t, more, less), fma(t, less, more))


def log1p_in_units(scaled: Value, unit: Value) -> Value:
    """``log1p(u) / unit`` for ``0 <= u = scaled * unit <= 1``, even where ``u`` underflows."""
    u = scaled * unit
    return fma(scaled * u, polynomial(u, fitted(coefficients.LOG1P)), scaled)


def _toward_one(x: Value) -> Value:
    """Bits whose exponent is that of the power of two nearest to ``x``, by their ratio."""
    form = precision()
    return integer("iadd", apply("to_bits", x), form.to_bits(1.0) - form.to_bits(math.sqrt(0.5)))


def significand(x: Value) -> tuple[Value, Value]:
    """``f`` and ``k`` for ``x = 2**k * (1 + f) > 0``, with ``1 + f`` from sqrt(1/2) to sqrt(2)."""
    form = precision()
    tiny = x < form.smallest_normal
    moved = _toward_one(where(tiny, x * 2.0**form.mantissa, x))
    fraction = integer("iand", moved, (1 << form.mantissa) - 1)
    f = apply("from_bits", integer("iadd", fraction, form.to_bits(math.sqrt(0.5)))) - 1
    return f, biased_exponent(moved) - where(tiny, form.mantissa + form.bias, form.bias)


def _logarithm(f: Value, k: Value, correction: Value | None = None) -> Value:
    # log(1 + f) = 2 atanh(s) = f - s * (f - s*s * P(s*s)), because 2 s = f - s f.
    s = quotient(f, f + 2)
    high, low = ln2()
    rest = k * low if correction is None else fma(k, low, correction)
    rest = fma(s, fma(s * s, polynomial(s * s, fitted(coefficients.ATANH)), -f), rest)
    return fma(k, high, f + rest)


def log(x: Value, correction: Value | None = None) -> Value:
    """``log(x) + correction``, for a correction below one ULP of 1."""
    regular = _logarithm(*significand(x), correction)
    return where(x > 0, where(x < math.inf, regular, x), where(x == 0, -math.inf, math.nan))


def log1p_positive(y: Value, doublings: Real) -> Value:
    """``log1p(y) + doublings * ln(2)`` for ``0 <= y < 2**125``."""
    form = precision()
    moved = _toward_one(y + 1)
    exponent = integer("iand", moved, form.to_bits(math.inf))
    scale = apply("from_bits", integer("isub", 2 * form.to_bits(1.0), exponent))
    return _logarithm(fma(y, scale, scale - 1), biased_exponent(moved) - (form.bias - doublings))


def normal_vanishing_point() -> float:
    """The ``vanishing_point`` of ``exp(-a*a / 2)``."""
    return precision().pick(15.0, 39.0)


def mills(a: Value, factor: Real = 1.0) -> Value:
    """``factor * Phi(-a) * exp(a*a / 2)`` for ``0 <= a <= normal_vanishing_point()``."""
    above = polynomial(a, fitted(coefficients.MILLS_NUMERATOR))
    below = polynomial(a, fitted(coefficients.MILLS_DENOMINATOR))
    if precision().short:
        return quotient(above * factor, below)
    # The rational is only a correction here, so its rounding errors hardly reach the result.
    return quotient(real(factor), fma(a, SQRT_2PI - quotient(above, below), 2.0))
