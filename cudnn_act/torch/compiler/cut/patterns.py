"""Replacing the activations that a region's statements spell out by this library's ops."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_act.decompositions import Equation, activations
from cudnn_act.torch.compiler.functions.entry import Ref, Statement
from cudnn_act.torch.compiler.functions.table import OWN
from cudnn_act.torch.operators import key_for

#: abs, relu6 and hardsigmoid are left out, so that the slopes at their kinks stay torch's.
_NAMES = ("add", "mul", "div", "pow", "square", "elu", "erf", "sigmoid", "softplus", "tanh")


def recover(statements: dict[int, Statement], tolerance: float) -> list[str]:
    """Replace the last statement of each activation by its op, and give the names of those ops.

    The earlier statements stay, since others may read their values.
    """
    found = list(activations(_equations(statements), _number_of, tolerance))
    for result, op, x, parameters in found:
        statements[result.number] = Statement(OWN, (key_for(op), x, *parameters), {})
    return [op.__name__ for _, op, _, _ in found]


def _equations(statements: dict[int, Statement]) -> Iterator[Equation]:
    for number, statement in statements.items():
        name, args = statement.name, statement.args
        if name in _NAMES and not (statement.kwargs or statement.before or statement.after):
            is_plain_elu = name == "elu" and args[1:] == (1.0,)
            yield Equation(Ref(number), name, args[:1] if is_plain_elu else args)


def _number_of(operand: object) -> float | None:
    return operand if isinstance(operand, int | float) else None
