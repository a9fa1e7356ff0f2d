"""The decorators that turn a formula into a built-in op, and the catalogue that they fill."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

from cudnn_act.backends.base import Native
from cudnn_act.calls.builtin import BuiltIn, Loss
from cudnn_act.calls.operation import Operation
from cudnn_act.formula.gradient import Differentiable
from cudnn_act.formula.graph import Partials, Real, Value, where, with_derivative
from cudnn_act.formula.parameters import Axis
from cudnn_act.formula.reductions import Axes
from cudnn_act.op import Op, operation_of

Formula: TypeAlias = Callable[..., Partials]

#: Every public op, by name. The package's exports are made from it.
CATALOGUE: dict[str, Op] = {}
#: The one-input activations among them, which are also the modes of a descriptor.
ACTIVATIONS: dict[str, Op] = {}
#: Per activation whose result determines its slope, an op of that result with this slope.
FROM_RESULT: dict[str, Operation] = {}


def _register(definition: BuiltIn, *catalogues: dict[str, Op]) -> Op:
    op = Op(definition)
    if not definition.name.startswith("_"):
        for catalogue in (CATALOGUE, *catalogues):
            catalogue[definition.name] = op
    return op


def definition_of(op: Op) -> BuiltIn:
    definition = operation_of(op).definition
    assert isinstance(definition, BuiltIn)
    return definition


def builtin(formula: Formula, max_ulp: float | None = None) -> Op:
    return _register(BuiltIn(formula, max_ulp=max_ulp))


def gated(formula: Formula) -> Op:
    """An activation times another array."""
    return _register(BuiltIn(formula, has_short_form=True))


def activation(*, max_ulp: float, cudnn: Native | None = None) -> Callable[[Formula], Op]:
    """A one-input activation, its error bound in float32, and its cuDNN mode if there is one."""
    return lambda formula: _register(
        BuiltIn(formula, has_short_form=True, max_ulp=max_ulp, native=cudnn), ACTIVATIONS
    )


def bounded(*, max_ulp: float, has_short_form: bool = False) -> Callable[[Formula], Op]:
    """An op of whole rows, with its error bound in float32."""
    return lambda f: _register(BuiltIn(f, has_short_form=has_short_form, max_ulp=max_ulp))


def loss(*, max_ulp: float) -> Callable[[Formula], Op]:
    """An op of logits and labels, with the error bound of a row's loss in float32."""
    return lambda formula: _register(Loss(formula, max_ulp=max_ulp))


#: Marks a piece of other formulas that is given a derivative of its own.
differentiable = Differentiable


def derivative_of(op: Op | Differentiable) -> Callable[[Formula], Differentiable]:
    """State a derivative, where the chain rule would be wrong or would lose precision.

    The rule takes the op's arguments and returns the partial derivative for the first, or a tuple
    for the first few. Written as ``where(flat, 0, slope)``, it is exactly 0 there for any ``dy``.

    A slope is an op in turn. The chain rule gives the next derivative if the slope is written with
    operators and other ops. One that uses the elementary functions needs a rule of its own.
    """

    def attach(rule: Formula) -> Differentiable:
        body = op if isinstance(op, Differentiable) else definition_of(op).body
        body.rule = slope = Differentiable(rule)
        return slope

    return attach


def from_result(op: Op, *, cudnn: bool = True) -> Callable[[Formula], None]:
    """State an activation's slope in terms of its result, for the parameters that allow it."""

    def attach(rule: Formula) -> None:
        own = definition_of(op)
        formula = functools.wraps(rule)(lambda y, *parameters: y)
        formula.__name__ = f"the gradient of {own.name} from its result alone"
        native = own.native._replace(from_result=True) if own.native and cudnn else None
        definition = BuiltIn(formula, native=native)
        definition.body.rule = rule
        FROM_RESULT[own.name] = Operation(definition, (of_result, (own.name,)))

    return attach


def from_result_and_statistic(
    op: Op, statistic: Callable[[Value, Axes], Value]
) -> Callable[[Formula], None]:
    """``from_result`` for an op of a row, whose result also moves with a statistic of the row.

    Only the derivative of ``statistic(y, axes)`` matters. The rule takes ``y`` and that statistic,
    and gives the slope for each.
    """

    def attach(rule: Formula) -> None:
        def formula(y: Value, axis: Axis) -> Value:
            return with_derivative(y, rule, y, statistic(y, axis))

        name = definition_of(op).name
        formula.__name__ = f"the gradient of {name} from its result alone"
        FROM_RESULT[name] = Operation(BuiltIn(formula), (of_result, (name,)))

    return attach


def of_result(mode: str) -> Operation:
    """An op of an activation's result, whose gradient is the activation's."""
    if mode not in FROM_RESULT:
        raise ValueError(
            f"the result of {mode} is not enough for its gradient, so backward needs the original "
            "x: do not overwrite it. The result is enough for "
            f"{', '.join(sorted(FROM_RESULT.keys() & ACTIVATIONS))}"
        )
    return FROM_RESULT[mode]


def nan_or(x: Value, slope: Real) -> Value:
    """``slope``, or NaN for a NaN ``x``: the derivative of a straight piece."""
    return where(x != x, math.nan, slope)
