"""The primitives that every backend implements, and their meaning on single numbers.

The Python definitions fold constants and evaluate whatever depends on parameters alone, so that
kernels receive ``1 / alpha`` ready made. They never touch array data.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from cudnn_act.formula.precision import Precision


class Kind(enum.Enum):
    """What a value holds: a float, an unsigned integer of the same width, or a condition."""

    REAL = "real"
    BITS = "bits"
    TRUTH = "truth"


#: ``library_sin(needed, otherwise, x)`` is the platform's ``sin(x)`` if that is needed, and costs
#: next to nothing if not. Its last bit may differ between backends.
LIBRARY_CALLS = (
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "asinh", "acosh", "atanh", "pow"),
)
#: ``to_float8_e5m2(x, formula)`` is ``formula``, which a GPU may get from ``x`` in one instruction.
SHORTCUTS = {
    f"{way}_float8_{name}": kind
    for way, kind in (("to", Kind.BITS), ("from", Kind.REAL))
    for name in ("e4m3fn", "e5m2")
}

#: The instructions that need other elements than their own. Reductions give one value per row.
#: A rotation turns the two halves ``(a, b)`` of a row, or each pair of its columns, to ``(-b, a)``.
REDUCTIONS, ROTATIONS = ("sum", "max"), ("rotate_halves", "rotate_pairs")
#: ``classes`` is each element's place in its row. The planner reads that from a table.
COLLECTIVES = (*REDUCTIONS, *ROTATIONS, "classes")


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


def _ieee(function: Callable[..., float]) -> Callable[..., float]:
    """Python raises where IEEE 754 gives an infinity or a NaN; NumPy does not."""

    def quietly(*args: float) -> float:
        with np.errstate(all="ignore"):
            return float(function(*args))

    return quietly


_divide_quietly = _ieee(np.divide)


def _divide(a: float, b: float) -> float:
    return a / b if b else _divide_quietly(a, b)


def _if_needed(function: Callable[..., float]) -> Callable[..., float]:
    return lambda needed, otherwise, *args: function(*args) if needed else otherwise


#: Those whose result has to be rounded to the arithmetic's precision.
_ROUNDED: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "fma": _fma,
    "sqrt": _ieee(np.sqrt),
    "reciprocal": lambda d: _divide(1.0, d),
    "quotient": _divide,
    "root": _ieee(np.sqrt),
    **{f"library_{name}": _if_needed(_ieee(getattr(np, name))) for name in LIBRARY_CALLS},
}
_EXACT: dict[str, Callable[..., float]] = {
    "neg": operator.neg,
    "abs": abs,
    "floor": _ieee(np.floor),
    "ceil": _ieee(np.ceil),
    "rint": _ieee(np.rint),
    "at_least": lambda x, bound: bound if x < bound else x,
    "at_most": lambda x, bound: bound if x > bound else x,
    "select": lambda condition, a, b: a if condition else b,
    **dict.fromkeys(SHORTCUTS, lambda x, formula: formula),
}
_BITS: dict[str, Callable[..., int]] = {
    "iadd": operator.add,
    "isub": operator.sub,
    "iand": operator.and_,
    "ior": operator.or_,
    "shl": operator.lshift,
    "shr": operator.rshift,
}
_TRUTH: dict[str, Callable[..., bool]] = {
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
}

RESULT_KIND = {
    **dict.fromkeys([*_ROUNDED, *_EXACT, "from_bits"], Kind.REAL),
    **dict.fromkeys([*_BITS, "to_bits"], Kind.BITS),
    **dict.fromkeys(_TRUTH, Kind.TRUTH),
    **SHORTCUTS,
}


@functools.cache
def meaning(primitive: str, precision: Precision) -> Callable[..., float]:
    """A primitive as a function of Python numbers, which rounds as a kernel does."""
    if primitive in _ROUNDED:
        function, rounded = _ROUNDED[primitive], precision.round
        if primitive == "fma" and precision.width == 32:
            return lambda a, b, c: rounded(a * b + c)  # a double holds that product exactly
        return lambda *args: rounded(function(*args))
    if primitive in _BITS:
        operation, modulus = _BITS[primitive], 1 << precision.width
        return lambda a, b: operation(a, b) % modulus
    conversions = {"to_bits": precision.to_bits, "from_bits": precision.from_bits}
    return {**_EXACT, **_TRUTH, **conversions}[primitive]
