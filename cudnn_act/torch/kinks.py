"""The formulas of the functions for which torch treats a kink in its own way.

A kink is a point at which the slope jumps. torch rounds some bounds to the input's dtype before it
compares, so that a bfloat16 0.3 is exactly at a bound of 0.3. Some details differ between its
releases, and are found out by asking the installed one.

At NaN, torch's piecewise functions have a finite slope, where that of our ops is NaN. A loss that
masks NaN targets afterwards relies on that.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import torch
from torch.nn import functional

from cudnn_act import ops
from cudnn_act.formula.conversions import rounded
from cudnn_act.formula.graph import Real, Value, current, real, where, with_derivative
from cudnn_act.formula.parameters import Bound, DTypeLike, Finite, NonNegative, NonZero
from cudnn_act.ops.define import builtin, derivative_of, from_result

#: Rounded up, so that the hard sigmoid reaches 0 at -3 in float64 as well.
SIXTH = math.nextafter(1 / 6, 1)


@functools.cache
def _ask(question: Callable[..., float], *args: object) -> float:
    """Run ``question`` on a new thread, which has none of the caller's modes, tracers or hooks."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(question, *args).result()


def _softshrink_rounds_on_the_cpu() -> bool:
    x = torch.tensor(0.3, dtype=torch.bfloat16, device="cpu")
    return functional.softshrink(x, 0.3).item() == 0


def _slope_of_clamp_at_a_bound(is_tensor: bool) -> float:
    x = torch.ones(1, device="cpu", requires_grad=True)
    return torch.autograd.grad(x.clamp_max(x.detach()) if is_tensor else x.clamp_max(1), x)[
        0
    ].item()


def clamp(input: Value, min: Any = None, max: Any = None) -> Value:
    """In torch 2.13 an input that equals a bound gets the whole gradient.

    In 2.16 it gets none if the bound is a number, and shares it equally with a tensor.
    """
    x = y = real(input)
    low, high = (None if bound is None else real(bound) for bound in (min, max))
    if low is not None:
        y = where((y < low) | (low != low), low, y)
    if high is not None:
        y = where((y > high) | (high != high), high, y)
    if low is None or high is None:
        bound, rule = (high, _below) if low is None else (low, _above)
        return with_derivative(y, rule, x, real(bound))
    return with_derivative(y, _between, x, low, high)


def _if(condition: Value, slope: Real = 1.0) -> Value:
    return where(~condition, 0.0, slope)


def _above(x: Value, low: Value) -> tuple[Value, Value]:
    """The partial derivatives of a clamp that has only a lower bound."""
    tie = _ask(_slope_of_clamp_at_a_bound, bool(low.leaves))
    if tie == 0.5:
        share = where(x == low, 0.5, 1.0)
        return where(x < low, 0.0, share), where(x > low, 0.0, share)
    return _if(x >= low if tie else x > low), _if(x < low)


def _below(x: Value, high: Value) -> tuple[Value, Value]:
    return _above(-x, -high)


def _between(x: Value, low: Value, high: Value) -> tuple[Value, Value, Value]:
    tie = _ask(_slope_of_clamp_at_a_bound, bool(low.leaves and high.leaves))
    if tie == 0.5:
        # Where the two bounds are equal too, the input keeps the whole gradient.
        at_low, at_high = (x == low) & (low < high), (x == high) & (low < high)
        return (
            where((x < low) | (x > high), 0.0, where(at_low | at_high, 0.5, 1.0)),
            _if(at_low | (x < low) & (low <= high), where(at_low, 0.5, 1.0)),
            _if(at_high | (x > high) & (low <= high) | (high < low), where(at_high, 0.5, 1.0)),
        )
    inside = (x >= low) & (x <= high) if tie else (x > low) & (x < high)
    return _if(inside), _if((x < low) & (low < high)), _if((x > high) | (high < low))


@builtin
def _relu(x: Value) -> Any:
    return ops.relu(x)


@derivative_of(_relu)
def _(x: Value) -> Value:
    return where(x <= 0, 0.0, 1.0)


@from_result(_relu)
def _(y: Value) -> Value:
    return where(y <= 0, 0.0, 1.0)


@builtin
def _leaky_relu(x: Value, alpha: Finite = 0.01) -> Any:
    return ops.leaky_relu(x, alpha)


@derivative_of(_leaky_relu)
def _(x: Value, alpha: Value) -> Value:
    return where(x > 0, 1.0, alpha)


@from_result(_leaky_relu)
def _(y: Value, alpha: NonNegative) -> Value:
    return where(y > 0, 1.0, alpha)


@builtin
def _clip_with_flat_ends(x: Value, low: Bound, high: Bound) -> Value:
    """The gradient of torch's hardtanh is 0 at both ends, where that of ``clip`` is 1."""
    return where(x <= low, low, where(x >= high, high, x))


@derivative_of(_clip_with_flat_ends)
def _(x: Value, low: Value, high: Value) -> Value:
    return _if((x > low) & (x < high))


@from_result(_clip_with_flat_ends)
def _(y: Value, low: Bound, high: Bound) -> Value:
    dtype = current().dtype
    return _if((y > rounded(real(low), dtype)) & (y < rounded(real(high), dtype)))


@builtin
def _softplus_with_threshold(x: Value, beta: NonZero, threshold: Bound) -> Value:
    return where(beta * x > threshold, x, ops.softplus(x, beta))


@from_result(_softplus_with_threshold)
def _(y: Value, beta: NonZero, threshold: Bound) -> Any:
    return where(beta * y > threshold, 1.0, -ops.expm1(-beta * y))


@builtin
def _hardshrink(x: Value, lambd: Finite, dtype: DTypeLike) -> Value:
    return where(abs(x) <= ops.cast(lambd, dtype), 0.0, x)


@builtin
def _softshrink(x: Value, lambd: Finite, dtype: DTypeLike, device: Literal["cpu", "cuda"]) -> Value:
    """The gradient always has the rounded bound. On a CPU, torch 2.13's value does not."""
    if device == "cuda" or _ask(_softshrink_rounds_on_the_cpu):
        lambd = ops.cast(lambd, dtype)
    return where(abs(x) <= lambd, 0.0, where(x < 0, x + lambd, x - lambd))


@derivative_of(_softshrink)
def _(x: Value, lambd: Value, dtype: object, device: str) -> Value:
    return _if(abs(x) > ops.cast(lambd, dtype))


@builtin
def _hardsigmoid(x: Value) -> Any:
    return ops.hardsigmoid(x, SIXTH, 0.5)


@derivative_of(_hardsigmoid)
def _(x: Value) -> Value:
    # Just below 3 the result has already rounded to 1, where ``ca.hardsigmoid`` is flat.
    return where(abs(x) < 3, SIXTH, 0.0)


@from_result(_hardsigmoid)
def _(y: Value) -> Value:
    return _if((y > 0) & (y < 1), SIXTH)


@builtin
def _clipped_gelu(x: Value, low: Finite, high: Finite, dtype: DTypeLike) -> Any:
    return clamp(*(ops.cast(value, dtype) for value in (ops.gelu(x), low, high)))


relu, leaky_relu, clip_with_flat_ends = _relu, _leaky_relu, _clip_with_flat_ends
hardshrink, softshrink, softplus = _hardshrink, _softshrink, _softplus_with_threshold
hardsigmoid, clipped_gelu = _hardsigmoid, _clipped_gelu
