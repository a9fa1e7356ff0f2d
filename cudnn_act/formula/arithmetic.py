"""What the elementary functions are built from: clamps, divisions and work on a float's bits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

from cudnn_act.formula.graph import Real, Value, apply, current, fma, precision, real, truth
from cudnn_act.formula.nodes import Const
from cudnn_act.formula.primitives import Kind


def at_least(x: Real, bound: Real) -> Value:
    """``max(x, bound)`` in one instruction. NaN passes through; ``bound`` must not be 0 or NaN."""
    return apply("at_least", real(x), real(bound))


def at_most(x: Real, bound: Real) -> Value:
    """The counterpart of ``at_least``."""
    return apply("at_most", real(x), real(bound))


def reciprocal(d: Value) -> Value:
    """``1 / d`` for ``2**-126 <= |d| < 2**126``, which spares a GPU the division's slow path."""
    return apply("reciprocal", d)


def quotient(n: Value, d: Value) -> Value:
    """``n / d`` likewise, for ``|n| <= 2**64``.

    Where ``n`` or the quotient is below ``2**-100`` a correction may underflow. That is exact only
    if ``d`` is a power of two, or if ``|n| >= 1`` and the quotient is still a normal number.
    """
    return n * reciprocal(d) if precision().short else apply("quotient", n, d)


def divide(n: Real, d: Value) -> Value:
    """``n / d`` for any ``n``, and a ``d`` that ``reciprocal`` takes."""
    return n * reciprocal(d) if precision().short else n / d


def root(x: Value) -> Value:
    """``sqrt(x)`` for a finite ``x`` of at least ``2**-100``, which spares a GPU its slow path."""
    return apply("root", x)


def library(name: str, needed: Value | bool, otherwise: Value, *args: Value) -> Value:
    """The maths library's function where it is ``needed``."""
    return apply(f"library_{name}", truth(needed), otherwise, *args)


def integer(op: str, a: Value | int, b: Value | int) -> Value:
    args = (current().node(Const(n), kind=Kind.BITS) if isinstance(n, int) else n for n in (a, b))
    return apply(op, *args)


def copy_sign(magnitude: Value, source: Value) -> Value:
    """``magnitude``, whose sign bit must be clear, with the sign of ``source``."""
    sign = integer("iand", apply("to_bits", source), precision().sign_bit)
    return apply("from_bits", integer("ior", apply("to_bits", magnitude), sign))


def binade(x: Real) -> Value:
    """The largest power of two up to ``|x|``, or the smallest normal number if that is larger."""
    form = precision()
    bits = apply("to_bits", at_least(abs(real(x)), form.smallest_normal))
    return apply("from_bits", integer("iand", bits, form.to_bits(math.inf)))


def biased_exponent(bits: Value, less: int = 0) -> Value:
    """That of a positive number, as a float. Subtracting ``less`` from it costs nothing."""
    form = precision()
    shifter = 2.0**form.mantissa
    moved = integer("ior", integer("shr", bits, form.mantissa), form.to_bits(shifter))
    return apply("from_bits", moved) - (shifter + less)


def power_of_two(biased: Value) -> Value:
    return apply("from_bits", integer("shl", biased, precision().mantissa))


def normalise(x: Value) -> tuple[Value, Value]:
    """``m`` and ``k`` for ``x = m * 2**k``, exactly. For 0, infinities and NaN, ``m`` is ``x``.

    ``|m|`` is from 1 to 2, but up to 4 for the largest numbers and below 1 for subnormal ones.
    """
    form = precision()
    unit = apply("to_bits", binade(at_most(abs(x), 1 / form.smallest_normal)))
    inverse = apply("from_bits", integer("isub", 2 * form.to_bits(1.0), unit))
    return x * inverse, biased_exponent(unit, less=form.bias)


def scale(x: Value, k: Value) -> Value:
    """``x * 2**k`` for a whole ``k``, which counts as at most 252 in size (2044 in float64)."""
    form = precision()
    reach = 2.0 * (form.bias - 1)
    # The addition leaves the sum of two biased exponents in the low bits.
    shifted = at_most(at_least(k, -reach), reach) + (1.5 * 2.0**form.mantissa + 2 * form.bias)
    both = apply("to_bits", shifted)
    half = integer("shr", both, 1)
    return x * power_of_two(half) * power_of_two(integer("isub", both, half))


def polynomial(x: Value, terms: Sequence[float]) -> Value:
    """``terms[0] + terms[1] * x + ...`` by Horner's rule."""
    total = real(terms[-1])
    for term in reversed(terms[:-1]):
        total = fma(total, x, term)
    return total


def odd(x: Value, terms: Sequence[float], square: Value | None = None) -> Value:
    """``x + x**3 * P(x*x)``."""
    square = x * x if square is None else square
    return fma(x * square, polynomial(square, terms), x)


def split(exact: Fraction, *, bits: int) -> tuple[float, float]:
    """A multiple of ``2**-bits`` and a small rest."""
    value = float(exact)
    high = round(value * 2**bits) / 2**bits
    return high, (value - high) + float(exact - Fraction(value))
