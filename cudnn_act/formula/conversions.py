"""Rounding to a narrower float type, and the encodings of the 8-bit types.

All are formulas, so a backend only moves bytes. An 8-bit value is held as an integer, of which only
the low byte counts.
"""

from __future__ import annotations

import math

from cudnn_act.errors import shown
from cudnn_act.formula.arithmetic import at_least, at_most, copy_sign, integer
from cudnn_act.formula.gradient import NO_GRADIENT, opaque, without_derivative
from cudnn_act.formula.graph import (
    Real,
    Value,
    apply,
    current,
    dtype_of,
    fma,
    precision,
    real,
    where,
)
from cudnn_act.formula.nodes import Cast, Shortenable
from cudnn_act.formula.primitives import Kind
from cudnn_act.support import dtypes
from cudnn_act.support.dtypes import DType


def cast(x: Value, dtype: DType) -> Value:
    """``x`` rounded to a float type. As a result it has that dtype, and its gradient passes."""
    if isinstance(x.op, Shortenable) and dtype.size == 2:
        x = x.op.short(*x.args[1:])
    return current().node(Cast(dtype), rounded(x, dtype), x)


def as_result(x: Value) -> Value:
    """A formula's result has the call's dtype, unless it is a cast."""
    return x if isinstance(x.op, Cast) else cast(x, current().dtype)


def stored(result: Value) -> Value:
    """What a kernel has to compute for a result of ``cast`` or ``encode``.

    The store rounds by itself, but from float64 to 16 bits it would round twice.
    """
    twice = precision().width == 64 and dtype_of(result).size == 2
    return result if twice else result.args[-1]


def _grid(size: Value, dtype: DType) -> Value:
    """The power of two that has the same last place in ``dtype`` as ``size``, a magnitude."""
    bits = apply("to_bits", at_least(size, 2.0 ** (1 - dtype.bias)))
    return apply("from_bits", integer("iand", bits, precision().to_bits(math.inf)))


def rounded(x: Value, dtype: DType) -> Value:
    """The nearest number of a float type, and the even one for a tie."""
    form = precision()
    dropped = form.mantissa - dtype.mantissa
    if dropped <= 0:
        return x
    if dtype.bias == form.bias:  # only the fraction is shorter
        bits = apply("to_bits", x)
        odd = integer("iand", integer("shr", bits, dropped), 1)
        carried = integer("iadd", integer("iadd", bits, (1 << dropped - 1) - 1), odd)
        kept = integer("iand", carried, (1 << form.width) - (1 << dropped))
        return where(x != x, x, apply("from_bits", kept))
    # Adding a number that is 2**dropped times as large rounds away as many bits.
    size = at_most(abs(x), 2 * dtype.largest)
    shifter = _grid(size, dtype) * 2.0**dropped
    size = size + shifter - shifter
    return copy_sign(where(size > dtype.largest, math.inf, abs(size)), x)


def least(dtype: DType) -> float:
    """The most negative value of an 8-bit type."""
    return -dtype.largest if dtype.mantissa else dtype.largest - 255


def encode(x: Value, dtype: DType) -> Value:
    """The nearest value of an 8-bit type, or the one at the end of its range.

    For an integer type ``x`` must not be NaN.
    """
    if (whole := opaque("encode", x, dtype)) is not None:
        code = whole
    elif dtype.mantissa:
        code = apply(f"to_{dtype}", x, _to_float8(x, dtype))
    else:
        clamped = where(x < least(dtype), least(dtype), at_most(x, dtype.largest))
        code = apply("to_bits", clamped + 1.5 * 2.0 ** precision().mantissa)
    return current().node(Cast(dtype), code, kind=Kind.BITS)


def _to_float8(x: Value, dtype: DType) -> Value:
    form = precision()
    dropped = form.mantissa - dtype.mantissa
    # The number that the code 0x7f would stand for, were it not NaN.
    last = (2 - 2.0**-dtype.mantissa) * 2.0 ** (dtype.bias + 1)
    x = where(x != x, last, at_most(at_least(x, -dtype.largest), dtype.largest))
    grid = _grid(abs(x), dtype)
    steps = apply("to_bits", abs(x) + grid * 2.0**dropped)  # of the grid, in the low bits
    first = form.to_bits(2.0 ** (1 - dtype.bias))
    exponent = integer("shr", integer("isub", apply("to_bits", grid), first), dropped)
    sign = integer("iand", integer("shr", apply("to_bits", x), form.width - 8), 0x80)
    return integer("ior", integer("iadd", steps, exponent), sign)


def decode(code: Value) -> Value:
    """The number that an 8-bit value stands for."""
    dtype, form = dtype_of(code), precision()
    if (whole := opaque("decode", code)) is not None:
        number = whole
    elif dtype.mantissa:
        number = apply(f"from_{dtype}", code, _from_float8(code, dtype))
    else:
        shifter, offset = 2.0**form.mantissa, int(-least(dtype))
        unsigned = integer("iand", integer("iadd", code, offset), 0xFF)
        number = apply("from_bits", integer("ior", unsigned, form.to_bits(shifter)))
        number -= shifter + offset
    return without_derivative(number, NO_GRADIENT, code)


def _from_float8(code: Value, dtype: DType) -> Value:
    form, smallest = precision(), 2.0 ** (1 - dtype.bias)
    moved = integer("shl", integer("iand", code, 0x7F), form.mantissa - dtype.mantissa)
    size = apply("from_bits", integer("iadd", moved, form.to_bits(smallest / 2)))
    size = where(size < smallest, fma(size, 2.0, -smallest), size)  # a subnormal has no leading 1
    beyond: Real = math.nan
    if dtype is DType.FLOAT8_E5M2:
        beyond = where(size == 2.0 ** (dtype.bias + 1), math.inf, math.nan)
    sign = apply("from_bits", integer("shl", code, form.width - 8))
    return copy_sign(where(size > dtype.largest, beyond, size), sign)


def number_of(value: Value | float) -> Value:
    """``value`` as a float, decoded if it has an 8-bit type."""
    return decode(value) if isinstance(value, Value) and value.kind is Kind.BITS else real(value)


def parse(dtype: object, label: str, *, quantized: bool) -> DType:
    """What a caller gave as a dtype, which has to be of one of the two groups."""
    choices = [each for each in DType if (each.is_quantized if quantized else each.is_float)]
    name = dtypes.name_of(None if isinstance(dtype, Value) else dtype)
    if name not in choices:
        given = "an array or a number" if isinstance(dtype, Value) else shown(dtype)
        raise ValueError(f"{label} must be one of {', '.join(choices)}, got {given}")
    return DType(name)
