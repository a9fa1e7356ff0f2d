"""The decorators that turn a formula into a built-in op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cudnn_act.backends.base import Native
from cudnn_act.calls.definition import BuiltIn
from cudnn_act.formula.graph import Real, Value, where
from cudnn_act.op import Op

Formula = Callable[..., Any]

#: The one-input activations, by name.
ACTIVATIONS: dict[str, Op] = {}


def builtin(formula: Formula) -> Op:
    return Op(BuiltIn(formula))


def gated(formula: Formula) -> Op:
    """An activation times another array."""
    op = builtin(formula)
    op._definition.lone = True
    return op


def activation(*, max_ulp: float, cudnn: Native | None = None) -> Callable[[Formula], Op]:
    """A one-input activation, its error bound in float32, and its cuDNN mode if there is one."""

    def decorate(formula: Formula) -> Op:
        definition = BuiltIn(formula)
        definition.lone, definition.max_ulp, definition.native = True, max_ulp, cudnn
        op = Op(definition)
        if not definition.name.startswith("_"):
            ACTIVATIONS[definition.name] = op
        return op

    return decorate


def derivative_of(op: Op) -> Callable[[Formula], Formula]:
    """State an op's derivative, where the chain rule would be wrong or would lose precision.

    It takes the op's arguments and returns the partial derivative for the first, or a tuple for
    the first few. Written as ``where(flat, 0, slope)``, it gives exactly 0 for any ``dy`` there.
    """

    def attach(rule: Formula) -> Formula:
        assert isinstance(op._definition, BuiltIn)
        op._definition.derivative = rule
        return rule

    return attach


def nan_or(x: Value, slope: Real) -> Value:
    """``slope``, or NaN for a NaN ``x``: the derivative of a straight piece."""
    return where(x != x, x, slope)
