"""``base ** exponent`` for any two numbers, with the special cases of C's ``pow``."""

from __future__ import annotations

import math

from cudnn_act.formula import coefficients
from cudnn_act.formula.arithmetic import at_most, copy_sign, polynomial, reciprocal
from cudnn_act.formula.elementary import exp_of_product, fitted, ln2, log, significand
from cudnn_act.formula.graph import Value, apply, fma, precision, where
from cudnn_act.formula.trigonometric import single_only


def multiplied(base: Value, count: int) -> Value:
    """``base ** count`` for a positive integer, by repeated squaring."""
    result = base
    for digit in f"{count:b}"[1:]:
        result = result * result * base if digit == "1" else result * result
    return result


def in_quarters(x: Value, y: Value) -> tuple[Value, Value]:
    """``first`` and ``rest`` for ``x ** y = first * rest**3``, even if that is out of range.

    If it is a normal number, ``rest`` is 1. Otherwise both have the size of its fourth root.
    """
    form, a = precision(), abs(x)
    logarithm = y * log(a)
    lowest, highest = math.log(form.smallest_normal), math.log(form.largest) - 2.0**-14
    is_finite = (a > 0) & (a < math.inf) & (abs(y) < math.inf)
    is_far = is_finite & ((logarithm < lowest) | (logarithm > highest))
    size = pow(a, where(is_far, 0.25 * y, y))
    root = at_most(size, form.largest)  # kept finite, so that its product with 0 is 0
    return _signed(where(is_far, root, size), x, y), where(is_far, root, 1.0)


def _logarithm(x: Value) -> tuple[Value, Value]:
    """``log(x)`` in two parts. An exponential magnifies its error up to a hundred times."""
    f, k = significand(x)
    inverse = reciprocal(f + 2)
    s = f * inverse  # log(1 + f) = 2 atanh(s)
    z, s_rest = s * s, fma(-s, f, fma(s, -2.0, f)) * inverse
    high, low = ln2()
    head = fma(k, high, s + s)
    small = fma(k, low, fma(k, high, -head) + (s + s))
    small = fma(s_rest + s_rest, z + 1, small)
    tail = fma(s * z, polynomial(z, [2 * c for c in fitted(coefficients.PRECISE_ATANH)]), small)
    total = head + tail
    return total, head - total + tail


@single_only
def pow(x: Value, y: Value) -> Value:
    a = abs(x)
    logarithm, rest = _logarithm(a)
    rough = y * where(a == 0, -math.inf, where(a < math.inf, logarithm, a))
    size = where(
        abs(rough) < 110,
        exp_of_product(y, logarithm, y * rest),
        where(rough < 0, 0.0, rough * math.inf),
    )
    size = where((y == 0) | (a == 1) & ((x > 0) | (y == y)), 1.0, size)
    return _signed(size, x, y)


def _signed(size: Value, x: Value, y: Value) -> Value:
    """``size`` with the sign of ``x ** y``, or NaN if that is not a real number."""
    whole, half = apply("rint", y) == y, y * 0.5
    # Not a choice between the signed and the plain size, which PoCL 3 miscompiles for AVX-512.
    signed = copy_sign(abs(size), where(whole & (apply("rint", half) != half), x, 1.0))
    return where(~whole & (x < 0) & (x > -math.inf), math.nan, signed)
