"""The twins' formulas where torch treats a kink in its own way.

A kink is a point at which the slope jumps. torch rounds some bounds to the input's dtype before it
compares, so that a bfloat16 0.3 is exactly at a bound of 0.3. Two such details differ between its
releases, and are found out by asking the installed one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import torch
from torch.nn import functional

from cudnn_act import ops
from cudnn_act.formula.graph import Value, where
from cudnn_act.formula.parameters import DTypeLike, Finite
from cudnn_act.ops.define import builtin, derivative_of
from cudnn_act.torch import functions


@functools.cache
def _ask(question: Callable[[], bool]) -> bool:
    """Run ``question`` on a new thread, where none of the caller's modes or tracers is active."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(question).result()


def _softshrink_rounds_on_the_cpu() -> bool:
    x = torch.tensor(0.3, dtype=torch.bfloat16, device="cpu")
    return functional.softshrink(x, 0.3).item() == 0


def _clamp_is_flat_at_a_bound() -> bool:
    x = torch.ones((), device="cpu", requires_grad=True)
    return torch.autograd.grad(x.clamp(0.0, 1.0), x)[0].item() == 0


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
    return where(abs(x) > ops.cast(lambd, dtype), 1.0, 0.0)


@builtin
def _hardsigmoid(x: Value, alpha: Finite = functions.SIXTH, beta: Finite = 0.5) -> Any:
    """It has the parameters of ``ca.hardsigmoid``, to share that op's gradient from the result."""
    return ops.hardsigmoid(x, alpha, beta)


@derivative_of(_hardsigmoid)
def _(x: Value, alpha: Value, beta: Value) -> Value:
    # Just below 3 the result has already rounded to 1, where ``ca.hardsigmoid`` is flat.
    return where(abs(x) < 3, alpha, 0.0)


@builtin
def _clipped_gelu(x: Value, low: Finite, high: Finite, dtype: DTypeLike) -> Any:
    """``torch.clamp`` of a GELU. Its slope at a bound is 1 in torch 2.13, and 0 in 2.16."""
    clip = functions.clip_with_flat_ends if _ask(_clamp_is_flat_at_a_bound) else ops.clip
    return clip(*(ops.cast(value, dtype) for value in (ops.gelu(x), low, high)))


hardshrink, softshrink = _hardshrink, _softshrink
hardsigmoid, clipped_gelu = _hardsigmoid, _clipped_gelu
