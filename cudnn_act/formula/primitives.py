"""The primitives that every backend implements, and their meaning on single numbers.

The Python definitions fold constants and evaluate whatever depends on parameters alone, so that
kernels receive ``1 / alpha`` ready made. They never touch array data.
"""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from cudnn_act.formula.precision import Precision


class Kind(enum.Enum):
    """What a value holds: a float, an unsigned integer of the same width, or a condition."""

    REAL = "real"
    BITS = "bits"
    TRUTH = "truth"


#: Left to each platform's maths library, so their last bit may differ between backends.
LIBRARY_CALLS = (
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "asinh", "acosh", "atanh", "pow"),
)


def _fma(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact) if exact else a * b + c
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _ieee(function: Callable[..., Any]) -> Callable[..., float]:
    """Python raises where IEEE 754 gives an infinity or a NaN; NumPy does not."""

    def quietly(*args: float) -> float:
        with np.errstate(all="ignore"):
            return float(function(*args))

    return quietly


_divide = _ieee(np.divide)

_REAL: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "fma": _fma,
    "neg": operator.neg,
    "abs": abs,
    "sqrt": _ieee(np.sqrt),
    "floor": _ieee(np.floor),
    "ceil": _ieee(np.ceil),
    "rint": _ieee(np.rint),
    "reciprocal": lambda d: _divide(1.0, d),
    "quotient": _divide,
    "at_least": lambda x, bound: bound if x < bound else x,
    "at_most": lambda x, bound: bound if x > bound else x,
    "select": lambda condition, a, b: a if condition else b,
    "pow": _ieee(np.power),
    **{name: _ieee(getattr(np, name)) for name in LIBRARY_CALLS if name != "pow"},
}
_BITS: dict[str, Callable[..., Any]] = {
    "iadd": operator.add,
    "isub": operator.sub,
    "iand": operator.and_,
    "ior": operator.or_,
    "shl": operator.lshift,
    "shr": operator.rshift,
}
_TRUTH: dict[str, Callable[..., Any]] = {
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
}

RESULT_KIND = {
    **dict.fromkeys([*_REAL, "from_bits"], Kind.REAL),
    **dict.fromkeys([*_BITS, "to_bits"], Kind.BITS),
    **dict.fromkeys(_TRUTH, Kind.TRUTH),
}


def evaluate(primitive: str, args: Sequence[Any], precision: Precision) -> Any:
    """Apply a primitive to Python numbers, rounding as a kernel does."""
    if primitive == "to_bits":
        return precision.to_bits(args[0])
    if primitive == "from_bits":
        return precision.from_bits(args[0])
    if primitive in _REAL:
        return precision.round(_REAL[primitive](*args))
    if primitive in _BITS:
        return _BITS[primitive](*args) % (1 << precision.width)
    return _TRUTH[primitive](*args)
