"""Ops that change an element's type."""

from __future__ import annotations

import math

from cudnn_act.formula import conversions
from cudnn_act.formula.channels import along
from cudnn_act.formula.graph import Check, Value, apply, current, dtype_of, where
from cudnn_act.formula.parameters import Codes, DTypeLike
from cudnn_act.formula.primitives import Kind
from cudnn_act.ops.define import builtin
from cudnn_act.support.dtypes import DType


@builtin
def cast(x: Value, dtype: DTypeLike) -> Value:
    """``x`` rounded once to a float dtype, to nearest even. As a result it has that dtype.

    >>> ca.cast(np.array([0.1, 1e9]), "float16")
    array([0.1, inf], dtype=float16)
    """
    return conversions.cast(x, conversions.parse(dtype, "cast: dtype", quantized=False))


def _affine(
    op: str, x: Value, scale: Value, zero_point: Value | float, dtype: DType, axis: int
) -> tuple[Value, Value]:
    """The scale and the zero point, checked if they are numbers, and laid along ``x``."""
    least, zero = conversions.least(dtype), conversions.number_of(zero_point)
    kind = "number" if dtype.mantissa else "whole number"

    def fits(value: float) -> bool:
        return least <= value <= dtype.largest and (dtype.mantissa > 0 or value.is_integer())

    checks = [
        Check(scale, lambda s: 0 < abs(s) < math.inf, f"{op}: scale must be finite and not 0"),
        Check(zero, fits, f"{op}: zero_point must be a {kind} from {least:g} to {dtype.largest:g}"),
    ]
    current().checks += [check for check in checks if not check.value.leaves]
    return along(scale, x, axis, "scale"), along(zero, x, axis, "zero_point")


@builtin
def quantize(
    x: Value, scale: Value, zero_point: Codes = 0, dtype: DTypeLike = "int8", axis: int = 1
) -> Value:
    """``x / scale + zero_point`` as int8, uint8, float8_e4m3fn or float8_e5m2, saturated.

    This is ONNX's QuantizeLinear. Ties go to even. NaN stays NaN in the float8 types, and gives
    ``zero_point`` in the others. ``scale`` and ``zero_point`` are numbers or channel arrays.

    >>> ca.quantize(np.array([0.25, 0.75, 1000.0]), 0.5)
    array([  0,   2, 127], dtype=int8)
    """
    target = conversions.parse(dtype, "quantize: dtype", quantized=True)
    scale, zero = _affine("quantize", x, scale, zero_point, target, axis)
    return encoded(x / scale, target, zero)


def encoded(steps: Value, dtype: DType, zero: Value | None = None) -> Value:
    """``steps + zero`` as an 8-bit type. For an integer type, ``steps`` is rounded first."""
    if not dtype.mantissa:
        steps = apply("rint", where(steps != steps, 0.0, steps))
    # Adding 0 would lose the sign of -0.
    return conversions.encode(steps if zero is None else steps - (0 - zero), dtype)


@builtin
def dequantize(q: Codes, scale: Value, zero_point: Codes = 0, axis: int = 1) -> Value:
    """``(q - zero_point) * scale``, for an 8-bit array or what ``quantize`` gives.

    >>> ca.dequantize(np.array([0, 255], np.uint8), 0.5, 128)
    array([-64. ,  63.5], dtype=float32)
    """
    if not (isinstance(q, Value) and q.kind is Kind.BITS):
        raise TypeError("dequantize: q must be an int8, uint8, float8_e4m3fn or float8_e5m2 array")
    scale, zero = _affine("dequantize", q, scale, zero_point, dtype_of(q), axis)
    return (conversions.decode(q) - zero) * scale
