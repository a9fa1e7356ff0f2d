"""torch's elementwise functions and this library's ops, each in terms of the other.

The compiler backend reads the table from torch's side, and export from ours. A formula here has the
parameters of torch's function, and its derivatives at kinks.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from cudnn_act import ops
from cudnn_act.calls.builtin import BuiltIn
from cudnn_act.formula.graph import Real, Value, real, where, with_derivative
from cudnn_act.formula.monomials import power_of
from cudnn_act.formula.parameters import Bound, NonZero
from cudnn_act.op import Op
from cudnn_act.ops.define import FROM_RESULT, builtin, definition_of, from_result
from cudnn_act.torch import kinks
from cudnn_act.torch.kinks import clamp


@builtin
def _softplus_with_threshold(x: Value, beta: NonZero, threshold: Bound) -> Value:
    return where(beta * x > threshold, x, ops.softplus(x, beta))


@from_result(_softplus_with_threshold)
def _(y: Value, beta: NonZero, threshold: Bound) -> Any:
    return where(beta * y > threshold, 1.0, -ops.expm1(-beta * y))


softplus_with_threshold = _softplus_with_threshold

#: The ops that torch has under the same name, with the same parameters.
_ACTIVATIONS = ("celu", "elu", "gelu", "logsigmoid", "mish", "silu", "softsign", "tanhshrink")
_MATHS = (
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
    *("erf", "expm1", "log", "log1p", "rsqrt", "sigmoid", "tanh"),
)
_PIECEWISE = ("hardswish", "leaky_relu", "relu", "relu6")


# From this library to torch


def _selu(x: Tensor, alpha: float, gamma: float) -> Tensor:
    return gamma * functional.elu(x, alpha)


def _squareplus(x: Tensor, b: float) -> Tensor:
    mean = (torch.where(x > 0, x, -x) + torch.sqrt(x * x + b)) / 2
    return torch.where(x > 0, mean, b / 4 / mean) if b else functional.relu(x)


#: The ops that export takes whole. The others are made of these and of arithmetic.
TO_TORCH: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(functional, name) for name in _ACTIVATIONS + _PIECEWISE},
    **{name: getattr(torch, name) for name in (*_MATHS, "minimum", "maximum", "pow")},
    "_relative_exp": lambda x, top: torch.exp(x - top),
    "_sine_squared": lambda x: torch.sin(x) ** 2,
    "clip": torch.clamp,
    "clipped_relu": lambda x, ceiling: functional.hardtanh(x, 0.0, ceiling),
    "exp": lambda x, scale, shift: torch.exp(x if (scale, shift) == (1, 0) else scale * x + shift),
    "gelu": lambda x, approximate: functional.gelu(x, approximate=approximate),
    "hardsigmoid": lambda x, alpha, beta: functional.hardtanh(alpha * x + beta, 0.0, 1.0),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "selu": _selu,
    "softplus": lambda x, beta: functional.softplus(x, beta, 40.0),
    "squareplus": _squareplus,
    "stop_gradient": torch.detach,
    "swish": lambda x, alpha: x * torch.sigmoid(alpha * x),
}


# From torch to this library


class Saves(enum.Enum):
    """What torch's function keeps for the backward pass. Twins and regions both go by this."""

    NOTHING = enum.auto()
    INPUTS = enum.auto()
    RESULT = enum.auto()
    #: Its inputs, but in place its result.
    RESULT_IF_IN_PLACE = enum.auto()
    #: Each factor, if the other requires grad.
    FACTORS = enum.auto()
    #: The divisor, and if that requires grad also the dividend.
    DIVISOR = enum.auto()
    #: A value in between. A kernel needs the inputs in its place.
    INTERMEDIATE = enum.auto()

    def is_result(self, in_place: bool) -> bool:
        return self is Saves.RESULT or (in_place and self is Saves.RESULT_IF_IN_PLACE)


class Row(NamedTuple):
    formula: Callable[..., Any]
    saves: Saves = Saves.INPUTS
    #: Its time in torch on a CPU, as a multiple of an addition's.
    cost: int = 1
    #: It compares or rounds, so its operands must be exactly torch's, rounded to their dtype.
    is_exact: bool = False
    #: Takes a saved result and then the formula's arguments. Gives that result, with derivatives
    #: that do not read the input's value.
    by_result: Callable[..., Value] | None = None
    #: It reduces. Its result is small and costs a sweep, so it is saved and never computed again.
    is_statistic: bool = False
    #: It gives NaN or has a pole for some finite operands.
    has_limited_domain: bool = False
    #: The name of a parameter that is only added to the rest, so that no derivative needs it.
    addend: str | None = None


@dataclass(frozen=True)
class ByResult:
    """A ``Row.by_result``, for a function whose slope is ``slope(result, *numbers)``."""

    slope: Callable[..., Real]
    numbers: tuple[Real, ...] = ()

    def __call__(self, saved: Value, input: Value, *numbers: Real, **named: Real) -> Value:
        given = (*numbers, *named.values())
        rule = ByResult(self.slope, given + self.numbers[len(given) :])._partials
        return with_derivative(saved, rule, real(input), saved)

    def _partials(self, input: Value, saved: Value) -> tuple[Real, float]:
        return self.slope(self(saved, input), *map(real, self.numbers)), 0.0


def _by_result(op: Op) -> ByResult:
    own = FROM_RESULT[op.__name__].definition
    assert isinstance(own, BuiltIn)
    return ByResult(cast("Any", own.body.rule), definition_of(op).defaults[1:])


def _unary(op: Op) -> Callable[..., Any]:
    return lambda input: op(input)


def _scaled(other: Value, alpha: object) -> Any:
    return other if isinstance(alpha, int) and alpha == 1 else real(other) * real(alpha)


def _pow(input: Value, exponent: Any) -> Any:
    roots = {0.5: ops.sqrt, -0.5: ops.rsqrt}
    if isinstance(exponent, float) and exponent in roots:
        return roots[exponent](input)
    return real(input) ** exponent


def _flat_at_nan(y: Value) -> Value:
    """``y``, with a slope of 0 where it is NaN. ``kinks.py`` says why."""
    return where(y == y, y, ops.stop_gradient(y))


def _batch_norm(
    input: Value,
    running_mean: Value,
    running_var: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    scale = (1.0 if weight is None else weight) * ops.rsqrt(running_var + eps)
    return ops.scale_shift(input, scale, (0.0 if bias is None else bias) - running_mean * scale)


_SLOW = 4
_CHEAP = Saves.NOTHING
_LIMITED = ("asin", "acos", "acosh", "atanh", "log", "log1p")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def _comparison(name: str) -> Row:
    compare = getattr(operator, name)
    return Row(lambda input, other: compare(real(input), other), Saves.NOTHING, is_exact=True)


def _steps(formula: Callable[..., Any], saves: Saves = Saves.INPUTS) -> Row:
    return Row(formula, saves, is_exact=True)


def _saving_result(op: Op, slope: Callable[[Value], Real], cost: int = 1) -> Row:
    return Row(_unary(op), Saves.RESULT, cost, by_result=ByResult(slope))


def _power(op: Op, slope: Callable[[Value], Real]) -> Row:
    return _saving_result(op, slope)._replace(has_limited_domain=True)


def _exponential_unit(op: Op, formula: Callable[..., Any]) -> Row:
    return Row(formula, Saves.RESULT_IF_IN_PLACE, _SLOW, by_result=_by_result(op))


FROM_TORCH: dict[str, Row] = {
    **{name: Row(_unary(getattr(ops, name)), cost=_SLOW) for name in _ACTIVATIONS + _MATHS},
    **{
        name: Row(_unary(getattr(ops, name)), cost=_SLOW, has_limited_domain=True)
        for name in _LIMITED
    },
    "tanhshrink": Row(_unary(ops.tanhshrink), Saves.INTERMEDIATE, _SLOW),
    "exp": _saving_result(ops.exp, lambda y: y, _SLOW),
    "expm1": _saving_result(ops.expm1, lambda y: y + 1, _SLOW),
    "tan": _saving_result(ops.tan, lambda y: 1 + y * y, _SLOW),
    "sigmoid": _saving_result(ops.sigmoid, _by_result(ops.sigmoid).slope, _SLOW),
    "tanh": _saving_result(ops.tanh, _by_result(ops.tanh).slope, _SLOW),
    "reciprocal": _power(ops.reciprocal, lambda y: -(y * y)),
    # The cube alone leaves the range for a norm of very large or very small values.
    "rsqrt": _power(ops.rsqrt, lambda y: power_of(y, 3, -0.5).record()),
    "sqrt": _power(ops.sqrt, lambda y: 0.5 / y),
    **{name: _steps(_unary(getattr(ops, name)), _CHEAP) for name in ("ceil", "floor", "round")},
    **{name: _comparison(name) for name in _COMPARISONS},
    "relu": Row(_unary(kinks.relu), Saves.RESULT, by_result=_by_result(kinks.relu)),
    "relu6": Row(lambda input: _flat_at_nan(ops.relu6(input))),
    "hardswish": Row(_unary(ops.hardswish)),
    "hardsigmoid": Row(_unary(kinks.hardsigmoid)),
    "hardtanh": Row(
        lambda input, min_val=-1.0, max_val=1.0: kinks.clip_with_flat_ends(input, min_val, max_val)
    ),
    "hardshrink": _steps(lambda input, lambd=0.5: _flat_at_nan(ops.shrink(input, lambd))),
    "softshrink": Row(lambda input, lambd=0.5: _flat_at_nan(ops.shrink(input, lambd, lambd))),
    "threshold": _steps(
        lambda input, threshold, value: where(input <= threshold, value, input),
        Saves.RESULT_IF_IN_PLACE,
    ),
    "leaky_relu": Row(
        lambda input, negative_slope=0.01: kinks.leaky_relu(input, negative_slope),
        Saves.RESULT_IF_IN_PLACE,
        by_result=_by_result(kinks.leaky_relu),
    ),
    "elu": _exponential_unit(ops.elu, lambda input, alpha=1.0: ops.elu(input, alpha)),
    "celu": _exponential_unit(ops.celu, lambda input, alpha=1.0: ops.celu(input, alpha)),
    "selu": _exponential_unit(ops.selu, _unary(ops.selu)),
    "gelu": Row(lambda input, approximate="none": ops.gelu(input, approximate), cost=_SLOW),
    "softplus": Row(
        lambda input, beta=1.0, threshold=20.0: softplus_with_threshold(input, beta, threshold),
        cost=_SLOW,
    ),
    "prelu": Row(lambda input, weight: ops.prelu(input, weight)),
    "batch_norm": Row(_batch_norm, cost=2, addend="bias"),
    "add": Row(lambda input, other, *, alpha=1: real(input) + _scaled(other, alpha), _CHEAP),
    "sub": Row(lambda input, other, *, alpha=1: real(input) - _scaled(other, alpha), _CHEAP),
    "rsub": Row(lambda input, other, *, alpha=1: real(other) - _scaled(input, alpha), _CHEAP),
    "mul": Row(lambda input, other: real(input) * other, Saves.FACTORS),
    "div": Row(lambda input, other: real(input) / other, Saves.DIVISOR, has_limited_domain=True),
    "neg": Row(lambda input: -input, _CHEAP),
    "abs": Row(lambda input: _flat_at_nan(abs(input))),
    "sign": _steps(lambda input: real(input > 0) - (input < 0), _CHEAP),
    "square": Row(lambda input: input * input),
    "pow": Row(_pow, has_limited_domain=True),
    "addcmul": Row(
        lambda input, tensor1, tensor2, *, value=1: input + _scaled(tensor1, value) * tensor2,
        Saves.FACTORS,
        addend="input",
    ),
    "minimum": Row(lambda input, other: ops.minimum(input, other)),
    "maximum": Row(lambda input, other: ops.maximum(input, other)),
    "clamp": _steps(clamp),
    "clamp_min": _steps(lambda input, min: clamp(input, min)),
    "clamp_max": _steps(lambda input, max: clamp(input, None, max)),
    "where": Row(lambda condition, input, other: where(condition, input, other), _CHEAP),
    "masked_fill": Row(lambda input, mask, value: where(mask, value, input), _CHEAP),
    "logical_and": Row(lambda input, other: input & other, _CHEAP),
    "logical_or": Row(lambda input, other: input | other, _CHEAP),
    "logical_xor": Row(lambda input, other: input ^ other, _CHEAP),
    "logical_not": Row(lambda input: ~input, _CHEAP),
}
#: Those whose result is a condition.
CONDITIONS = frozenset(_COMPARISONS) | {name for name in FROM_TORCH if name.startswith("logical")}

#: torch's and Python's other names for them.
SYNONYMS = {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div"},
    **{"truediv": "div", "negative": "neg", "absolute": "abs", "clip": "clamp", "expit": "sigmoid"},
    **{"min": "minimum", "max": "maximum", "less": "lt", "less_equal": "le", "greater": "gt"},
    **{"greater_equal": "ge", "not_equal": "ne", "invert": "logical_not"},
    **{f"arc{name[1:]}": name for name in _MATHS if name.startswith("a")},
    **{f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "xor", "not")},
    **{name: f"logical_{name}" for name in ("and", "or", "xor")},
}
