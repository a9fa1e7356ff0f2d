"""Reference values, sharing no code with the package.

Each activation is one `Row` of functions of x and `p`; test_oracle.py checks them against each
other. Parameters are the defaults as the arithmetic rounds them, which `p` does.
"""

import functools
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import ml_dtypes
import mpmath as mp
import numpy as np
from scipy import special

FLOATS = [np.dtype(t) for t in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]
HALVES = FLOATS[:2]
SELU_ALPHA, SELU_GAMMA = 1.6732632423543772, 1.0507009873554805


def _clip(x, low, high):
    return min(max(x, low), high)


def _sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def _tanh_gelu(x):  # (1 + tanh(u)) / 2 is sigmoid(2 u), which needs no thousand digits
    return x * _sigmoid(2 * mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))


def _elu(x, alpha=1.0):
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def _softplus(x):
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _gated(gate):
    """x * gate(x), whose limit at -inf is 0."""
    return lambda x, p: np.maximum(x, -1e4) * gate(x)


def _cubic(x):
    return np.sqrt(8 / np.pi) * (x + 0.044715 * x * x * x)


def _bell(x):
    return special.expit(x) * special.expit(-x)


def _mish_slope(x):
    t = np.tanh(_softplus(x))
    return t + x * special.expit(x) / np.cosh(np.minimum(_softplus(x), 300)) ** 2


def _hardsigmoid_slope(x, p):
    line, kinks = p(p(0.2) * x + 0.5), abs(abs(x) - 2.5) < 1e-3
    # There the line must be rounded only once, as by an fma.
    line[kinks] = [float(Fraction(float(p(0.2))) * Fraction(v) + Fraction(1, 2)) for v in x[kinks]]
    return p(0.2) * ((line > 0) & (line < 1))


def _tanh_gelu_slope(x):
    growth = np.sqrt(8 / np.pi) * (1 + 3 * 0.044715 * x * x)
    return special.expit(_cubic(x)) + x * growth * _bell(_cubic(x))


def _exact_tanhshrink(x, p):
    with mp.extraprec(2200):  # at the least float64, that many bits cancel
        return x - mp.tanh(x)


def _tanhshrink(x):
    z = x * x
    series = x * z * (1 / 3 - z * (2 / 15 - z * (17 / 315 - z * (62 / 2835 - z * 1382 / 155925))))
    return np.where(np.abs(x) < 0.05, series, x - np.tanh(x))


def _squareplus(x):
    larger = np.abs(x) / 2 + np.hypot(x / 2, 1)
    return np.where(x > 0, larger, 1 / larger)


class Row(NamedTuple):
    #: The definition as the textbook has it, for mpmath.
    exact: Callable
    #: The same in float64, in a form that does not cancel.
    fast: Callable
    #: The derivative in float64, for finite or NaN x, with torch's values at the kinks.
    slope: Callable
    #: Whether the slope grows without limit. If not, it is taken at no more than 1e60.
    is_steep: bool = False


ROWS = {
    "identity": Row(lambda x, p: x, lambda x, p: x, lambda x, p: np.ones_like(x)),
    "relu": Row(lambda x, p: max(x, 0), lambda x, p: np.maximum(x, 0), lambda x, p: x > 0),
    "clipped_relu": Row(
        lambda x, p: _clip(x, 0, 6), lambda x, p: np.clip(x, 0, 6), lambda x, p: (x > 0) & (x < 6)
    ),
    "relu6": Row(
        lambda x, p: _clip(x, 0, 6), lambda x, p: np.clip(x, 0, 6), lambda x, p: (x > 0) & (x < 6)
    ),
    "relu2": Row(
        lambda x, p: max(x, 0) ** 2,
        lambda x, p: np.maximum(x, 0) ** 2,
        lambda x, p: 2 * np.maximum(x, 0),
        is_steep=True,
    ),
    "clip": Row(lambda x, p: x, lambda x, p: x, lambda x, p: np.ones_like(x)),
    "leaky_relu": Row(
        lambda x, p: x if x > 0 else p(0.01) * x,
        lambda x, p: np.where(x > 0, x, p(0.01) * x),
        lambda x, p: np.where(x > 0, 1, p(0.01)),
    ),
    "thresholded_relu": Row(
        lambda x, p: x if x > 1 else 0, lambda x, p: np.where(x <= 1, 0, x), lambda x, p: x > 1
    ),
    "shrink": Row(
        lambda x, p: x if abs(x) > 0.5 else 0,
        lambda x, p: np.where(np.abs(x) <= 0.5, 0, x),
        lambda x, p: np.abs(x) > 0.5,
    ),
    "hardsigmoid": Row(
        lambda x, p: _clip(p(0.2) * x + 0.5, 0, 1),
        lambda x, p: np.clip(p(0.2) * x + 0.5, 0, 1),
        _hardsigmoid_slope,
    ),
    "hardswish": Row(
        lambda x, p: x * _clip(x + 3, 0, 6) / 6,
        _gated(lambda x: np.clip(x + 3, 0, 6) / 6),
        lambda x, p: np.where(x <= -3, 0, np.where(x >= 3, 1, (2 * x + 3) / 6)),
    ),
    "elu": Row(
        lambda x, p: x if x > 0 else mp.expm1(x),
        lambda x, p: _elu(x),
        lambda x, p: np.exp(np.minimum(x, 0)),
    ),
    "celu": Row(
        lambda x, p: x if x > 0 else mp.expm1(x),
        lambda x, p: _elu(x),
        lambda x, p: np.exp(np.minimum(x, 0)),
    ),
    "selu": Row(
        lambda x, p: p(SELU_GAMMA) * (x if x > 0 else p(SELU_ALPHA) * mp.expm1(x)),
        lambda x, p: p(SELU_GAMMA) * _elu(x, p(SELU_ALPHA)),
        lambda x, p: p(SELU_GAMMA) * np.where(x > 0, 1, p(SELU_ALPHA) * np.exp(x)),
    ),
    "sigmoid": Row(lambda x, p: _sigmoid(x), lambda x, p: special.expit(x), lambda x, p: _bell(x)),
    "tanh": Row(lambda x, p: mp.tanh(x), lambda x, p: np.tanh(x), lambda x, p: 4 * _bell(2 * x)),
    "softplus": Row(
        lambda x, p: mp.log1p(mp.exp(x)), lambda x, p: _softplus(x), lambda x, p: special.expit(x)
    ),
    "logsigmoid": Row(
        lambda x, p: -mp.log1p(mp.exp(-x)),
        lambda x, p: -_softplus(-x),
        lambda x, p: special.expit(-x),
    ),
    "softsign": Row(
        lambda x, p: x / (1 + abs(x)),
        lambda x, p: np.where(np.isinf(x), np.sign(x), x / (1 + np.abs(x))),
        lambda x, p: (1 / (1 + np.abs(x))) ** 2,
    ),
    "silu": Row(
        lambda x, p: x * _sigmoid(x),
        _gated(special.expit),
        lambda x, p: special.expit(x) + x * _bell(x),
    ),
    "swish": Row(
        lambda x, p: x * _sigmoid(x),
        _gated(special.expit),
        lambda x, p: special.expit(x) + x * _bell(x),
    ),
    "gelu": Row(
        lambda x, p: x * mp.ncdf(_clip(x, -1000, 1000)),
        _gated(special.ndtr),
        lambda x, p: special.ndtr(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi),
    ),
    "gelu_tanh": Row(
        lambda x, p: _tanh_gelu(x),
        _gated(lambda x: special.expit(_cubic(x))),
        lambda x, p: _tanh_gelu_slope(x),
    ),
    "quick_gelu": Row(
        lambda x, p: x * _sigmoid(mp.mpf("1.702") * x),
        _gated(lambda x: special.expit(1.702 * x)),
        lambda x, p: special.expit(1.702 * x) + 1.702 * x * _bell(1.702 * x),
    ),
    "tanhshrink": Row(_exact_tanhshrink, lambda x, p: _tanhshrink(x), lambda x, p: np.tanh(x) ** 2),
    "squareplus": Row(
        lambda x, p: (x + mp.hypot(x, 2)) / 2 if x > 0 else 2 / (mp.hypot(x, 2) - x),
        lambda x, p: _squareplus(x),
        lambda x, p: _squareplus(x) / np.hypot(x, 2),
    ),
    "mish": Row(
        lambda x, p: x * mp.tanh(mp.log1p(mp.exp(x))),
        _gated(lambda x: np.tanh(_softplus(x))),
        lambda x, p: _mish_slope(x),
    ),
}
ACTIVATIONS = list(ROWS)
#: The maths functions that declare a bound. NumPy and mpmath have them by these names.
MATHS = ["sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"]


def rounding(dtype):
    return np.float64 if dtype == np.float64 else lambda v: np.float64(np.float32(v))


def value(name, x):
    with np.errstate(all="ignore"):
        if name in MATHS:
            return getattr(np, name)(x.astype(np.float64))
        return ROWS[name].fast(x.astype(np.float64), rounding(x.dtype))


def slope(name, x):
    with np.errstate(all="ignore"):
        wide = x.astype(np.float64)
        wide = wide if ROWS[name].is_steep else np.clip(wide, -1e60, 1e60)
        result = np.asarray(ROWS[name].slope(wide, rounding(x.dtype)), np.float64)
    return result if name == "identity" else np.where(np.isnan(wide), np.nan, result)


def exact(name, x, dtype=np.float64):
    """An mpmath number. Call it inside `mp.workdps`."""
    return mp.mpf(ROWS[name].exact(mp.mpf(x), lambda v: mp.mpf(float(rounding(dtype)(v)))))


def ulps(got, want):
    """The error in units of the last place of `got`'s dtype at the float64 value `want`."""
    info = ml_dtypes.finfo(got.dtype)
    with np.errstate(all="ignore"):
        wide = got.astype(np.float64)
        binade = (np.asarray(want).view(np.uint64) & np.uint64(0x7FF << 52)).view(np.float64)
        unit = np.maximum(binade, float(info.smallest_normal)) * float(info.eps)
        error = np.abs(wide - want) / unit
        if (odd := ~np.isfinite(error)).any():  # an infinity is right if `want` rounds to it
            same = (want.astype(got.dtype) == got) | (np.isnan(want) & np.isnan(wide))
            error = np.where(odd, np.where(same, 0, np.inf), error)
    return error


def every_value(dtype):
    return np.arange(1 << 16, dtype=np.uint16).view(dtype)


@functools.cache
def sample(dtype, count=1 << 16):
    """All values of a 16-bit type. Else edge cases, random encodings, and the tails."""
    dtype = np.dtype(dtype)
    if dtype.itemsize == 2:
        return every_value(dtype)
    rng, info = np.random.default_rng(7), np.finfo(dtype)
    edges = [0, np.inf, np.nan, info.max, info.smallest_normal, info.smallest_subnormal]
    edges = np.array([*edges, 0.5, 1, 2.5, 3, 6, 88.8, 709.9], dtype)
    with np.errstate(all="ignore"):
        edges = np.concatenate([edges, np.nextafter(edges, np.inf), np.nextafter(edges, 0)])
    encodings = np.frombuffer(rng.bytes(count // 4 * dtype.itemsize), dtype)
    reach = -1.1 * np.log(float(info.smallest_subnormal))
    ranges = [rng.uniform(-r, r, count // 4).astype(dtype) for r in (3, 3 * reach**0.4, reach)]
    return np.concatenate([edges, -edges, encodings, *ranges])
