"""The decomposed forms of each activation, as patterns for onnxscript's matcher.

Every Add and Mul is written with its deepest operand first and a constant last. The graph is put
in the same order before matching, so one pattern stands for what would be up to 256 commuted ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter import pattern

from cudnn_act.onnx import constants

#: Builds a pattern from onnxscript's ``op`` and the activation's input.
Form = Callable[[Any, Any], Any]
Attributes = dict[str, float | str]


class Rule(NamedTuple):
    """``attributes`` gives those of the new node, or None if the match means something else."""

    op_type: str
    form: Form
    attributes: Callable[[pattern.MatchResult], Attributes | None] = lambda match: {}


def _number(ideal: float) -> pattern.Var:
    """onnxscript's own literals match loosely, and miss a constant behind CastLike."""
    return pattern.Var(
        None, check=lambda _, value: constants.stands_for(constants.of(value), ideal)
    )


def _alpha(match: pattern.MatchResult, name: str) -> float | None:
    """The constant of that name, if a float attribute can hold it exactly."""
    constant = constants.of(match.bindings[name])
    if constant is None:
        return None
    alpha = float(constant.item())
    return alpha if abs(alpha) < 2.0**127 and float(np.float32(alpha)) == alpha else None


def _attribute_is(match: pattern.MatchResult, name: str, ideal: float, default: float) -> bool:
    """Tests an attribute of the gate, which in these patterns feeds the last node directly."""
    gate: ir.Node = match.nodes[1]
    value = gate.attributes[name].value if name in gate.attributes else default
    return isinstance(value, float) and constants.stands_for(np.array(value, np.float32), ideal)


def _celu(op: Any, x: Any) -> Any:
    return op.Mul(op.Elu(op.Div(x, pattern.Var("divisor"))), pattern.Var("factor"))


def _celu_attributes(match: pattern.MatchResult) -> Attributes | None:
    alpha = _alpha(match, "factor")
    # With a negative divisor, Elu would bend the positive half instead.
    if alpha is None or alpha <= 0 or alpha != _alpha(match, "divisor"):
        return None
    return {"alpha": alpha} if _attribute_is(match, "alpha", 1, default=1.0) else None


def _hardswish_attributes(match: pattern.MatchResult) -> Attributes | None:
    slope = _attribute_is(match, "alpha", 1 / 6, default=0.2)
    return {} if slope and _attribute_is(match, "beta", 0.5, default=0.5) else None


def _swish(op: Any, x: Any) -> Any:
    return op.Mul(op.Sigmoid(op.Mul(x, pattern.Var("alpha"))), x)


def _swish_attributes(match: pattern.MatchResult) -> Attributes | None:
    alpha = _alpha(match, "alpha")
    return None if alpha is None else {"alpha": alpha}


def _divisions(divisor: float) -> tuple[Form, Form]:
    return lambda op, x: op.Div(x, _number(divisor)), lambda op, x: op.Mul(x, _number(1 / divisor))


def _gated(gate: Form, divisor: float) -> Iterator[Form]:
    """``x * gate(x) / divisor``, with the division at any point."""

    def placements(divide: Form) -> Iterator[Form]:
        yield lambda op, x: divide(op, op.Mul(gate(op, x), x))
        yield lambda op, x: op.Mul(divide(op, gate(op, x)), x)
        yield lambda op, x: op.Mul(gate(op, x), divide(op, x))

    for divide in _divisions(divisor):
        yield from placements(divide)


def _relu6_gate(op: Any, x: Any) -> Any:
    return op.Clip(op.Add(x, _number(3)), _number(0), _number(6))


def _erf_gate(divide: Form) -> Form:
    return lambda op, x: op.Add(op.Erf(divide(op, x)), _number(1))


def _tanh_gate(cubic: Form) -> Form:
    def gate(op: Any, x: Any) -> Any:
        argument = op.Mul(op.Add(cubic(op, x), x), _number(math.sqrt(2 / math.pi)))
        return op.Add(op.Tanh(argument), _number(1))

    return gate


_CUBIC = 0.044715
_CUBICS: tuple[Form, ...] = (
    lambda op, x: op.Mul(op.Pow(x, _number(3)), _number(_CUBIC)),
    lambda op, x: op.Mul(op.Mul(op.Mul(x, x), x), _number(_CUBIC)),
    lambda op, x: op.Mul(op.Mul(op.Mul(x, _number(_CUBIC)), x), x),
)

RULES = (
    Rule("Celu", _celu, _celu_attributes),
    Rule("HardSwish", lambda op, x: op.Mul(op.HardSigmoid(x), x), _hardswish_attributes),
    *(Rule("HardSwish", form) for form in _gated(_relu6_gate, 6)),
    Rule("Mish", lambda op, x: op.Mul(op.Tanh(op.Softplus(x)), x)),
    *(
        Rule("Gelu", form)
        for divide in _divisions(math.sqrt(2))
        for form in _gated(_erf_gate(divide), 2)
    ),
    *(
        Rule("Gelu", form, lambda match: {"approximate": "tanh"})
        for cubic in _CUBICS
        for form in _gated(_tanh_gate(cubic), 2)
    ),
    Rule("Swish", lambda op, x: op.Mul(op.Sigmoid(x), x)),
    Rule("Swish", _swish, _swish_attributes),
    Rule("Softsign", lambda op, x: op.Div(x, op.Add(op.Abs(x), _number(1)))),
)
