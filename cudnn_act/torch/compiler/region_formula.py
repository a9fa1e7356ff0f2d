"""A region's formula, apart from the graph. Equal regions share it, and with it their kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cudnn_act.calls.definition import Definition
from cudnn_act.formula.conversions import cast, rounded
from cudnn_act.formula.graph import Value, dtype_of, real
from cudnn_act.formula.nodes import Cast, Const, Input
from cudnn_act.formula.primitives import Kind
from cudnn_act.support.dtypes import DType
from cudnn_act.torch.compiler.effects import OWN
from cudnn_act.torch.functions import FROM_TORCH
from cudnn_act.torch.operators import from_key


class Ref(NamedTuple):
    """A value by its number. The arguments come first, and then the result of each statement."""

    number: int


class Statement(NamedTuple):
    """A call of one of torch's functions, of one of our ops, or of ``cast``."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: The dtypes to round its operands and its result to, if any.
    before: DType | None = None
    after: DType | None = None
    #: Whether ``before`` holds for its numbers too.
    rounds_numbers: bool = False


class RegionFormula(Definition):
    def __init__(
        self,
        arguments: int,
        statements: Sequence[Statement],
        results: Sequence[tuple[Ref, DType]],
        leading: int,
    ) -> None:
        self.name, self.names = "region", tuple(f"argument {n}" for n in range(arguments))
        self._statements, self._results, self.leading = statements, results, leading

    def inline(self, values: Sequence[Any]) -> object:
        # torch takes a condition for 0 or 1, which our ops only do if it is not an argument.
        known = [~~value if value.kind is Kind.TRUTH else value for value in values]
        for statement in self._statements:
            known.append(_apply(statement, known))
        results = tuple(cast(real(known[ref.number]), dtype) for ref, dtype in self._results)
        return results if len(results) > 1 else results[0]


def _apply(statement: Statement, known: Sequence[Value]) -> Any:
    def operand(given: Any) -> Any:
        value = known[given.number] if isinstance(given, Ref) else given
        if statement.name == OWN:
            return from_key(value)
        if statement.before and statement.rounds_numbers and isinstance(value, int | float):
            constant = rounded(real(value), statement.before).op
            return constant.value if isinstance(constant, Const) else value
        is_rounded = isinstance(value, Value) and (value.leaves or statement.rounds_numbers)
        return _rounded(value, statement.before) if is_rounded else value

    args, kwargs = (
        map(operand, statement.args),
        {k: operand(v) for k, v in statement.kwargs.items()},
    )
    if statement.name == "cast":
        return _rounded(real(*args), statement.after)
    if (
        statement.name == "div"
        and statement.after
        and statement.args
        and not isinstance(statement.args[0], Ref)
    ):
        number, divisor = args  # torch multiplies by the reciprocal, which it has stored
        return _rounded(_rounded(1 / real(divisor), statement.after) * number, statement.after)
    function = next(args) if statement.name == OWN else FROM_TORCH[statement.name].formula
    return _rounded(function(*args, **kwargs), statement.after)


def _rounded(value: Any, dtype: DType | None) -> Any:
    if dtype is None or (isinstance(value, Value) and value.kind is not Kind.REAL):
        return value
    value = real(value)
    is_already = isinstance(value.op, Input | Cast) and dtype_of(value) is dtype
    return value if is_already else cast(value, dtype)
