"""A region's formula, apart from the graph. Equal regions share it, and with it their kernels.

The same statements serve three kernels, which differ in the values that they are given. The forward
one gets the arguments. A recomputation gets what was saved. The gradient's gets both, but of the
arguments that were not saved it only knows the shapes.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from cudnn_act.calls.definition import Definition
from cudnn_act.calls.operation import Operation
from cudnn_act.formula.conversions import cast, encode, rounded
from cudnn_act.formula.gradient import differentiated_as
from cudnn_act.formula.graph import Value, current, dtype_of, real
from cudnn_act.formula.nodes import Cast, Const, Input
from cudnn_act.formula.primitives import Kind
from cudnn_act.support.caches import Memo
from cudnn_act.support.dtypes import DType
from cudnn_act.torch.compiler.cut.drafts import ancestry
from cudnn_act.torch.compiler.functions.entry import Ref, Saves, Statement
from cudnn_act.torch.compiler.functions.table import ENTRIES


class Body(NamedTuple):
    """What the kernels of one region have in common, so that they compute the same bits."""

    name: str
    #: Statements by the numbers of their values.
    statements: Mapping[int, Statement]
    #: The dtype that an op takes its operand to have, when it chooses its polynomials.
    dtype: DType
    #: The values that are saved, with their dtypes. Later statements see them as they are stored.
    saved: Mapping[int, DType]
    #: Those of them whose statements take their derivatives from the result.
    by_result: Container[int] = ()


class RegionFormula(Definition):
    """Its parameters are the values ``given``. It returns a tuple, in which a condition is uint8.

    ``is_differentiated`` makes derivatives flow through each saved value, back to the arguments.
    That holds at every order, so a saved value is a constant to autograd.
    """

    def __init__(
        self,
        body: Body,
        given: Sequence[int],
        results: Sequence[tuple[int, DType]],
        leading: int,
        is_differentiated: bool,
    ) -> None:
        self.name, self.names = body.name, tuple(f"argument {n}" for n in range(len(given)))
        self._body, self._given, self._results, self.leading = body, given, results, leading
        self._is_differentiated = is_differentiated
        self.is_exportable = not (is_differentiated and body.saved)

    def inline(self, values: Sequence[Any]) -> object:
        body, graph = self._body, current()
        graph.dtype, graph.masks_totals = body.dtype, False  # torch does not mask them either
        # A norm over channels saves its statistics, so their bits need never be made again.
        graph.has_fixed_order = all(each.name != "gain" for each in body.statements.values())
        # torch takes a condition for 0 or 1, which our ops only do if it is not an argument.
        known = {
            number: ~~value if value.kind is Kind.TRUTH else value
            for number, value in zip(self._given, values, strict=True)
        }
        ends = () if self._is_differentiated else known.keys()
        for number in ancestry(body.statements, (number for number, _ in self._results), ends):
            if number in body.statements and number not in ends:
                known[number] = self._value(number, known)
        return tuple(_stored(known[number], dtype) for number, dtype in self._results)

    def _value(self, number: int, known: Mapping[int, Value]) -> Any:
        body, statement = self._body, self._body.statements[number]
        if number not in known:
            return _rounded(_apply(statement, known), body.saved.get(number))
        if known[number].kind is Kind.TRUTH:
            return known[number]
        if number in body.by_result:
            (x,), by_result = statement.operands, ENTRIES[statement.name].by_result
            assert by_result is not None
            return by_result(known[number], known[x], *statement.args[1:], **statement.kwargs)
        return differentiated_as(known[number], real(_apply(statement, known)))


_OPERATIONS: Memo[str, Operation] = Memo(1024)


def operation_of(
    body: Body,
    given: Sequence[int],
    results: Sequence[tuple[int, DType]],
    leading: int = 0,
    is_differentiated: bool = False,
    *,
    layouts: object = None,
) -> Operation:
    """Regions only share an operation, and its recorded calls, if they accept equal ``layouts``."""
    details = body, given, results, leading, is_differentiated
    if (key := repr((details, layouts))) not in _OPERATIONS:
        _OPERATIONS.remember(key, Operation(RegionFormula(*details), (operation_of, details)))
    return _OPERATIONS[key]


def _stored(value: Value, dtype: DType) -> Value:
    return encode(real(value), DType.UINT8) if dtype is DType.BOOL else cast(real(value), dtype)


def _apply(statement: Statement, known: Mapping[int, Value]) -> Any:
    def operand(given: Any) -> Any:
        value = known[given.number] if isinstance(given, Ref) else given
        if statement.before and statement.rounds_numbers and isinstance(value, int | float):
            constant = rounded(real(value), statement.before).op
            return constant.value if isinstance(constant, Const) else value
        is_rounded = isinstance(value, Value) and (value.leaves or statement.rounds_numbers)
        return _rounded(value, statement.before) if is_rounded else value

    args = map(operand, statement.args)
    kwargs = {name: operand(given) for name, given in statement.kwargs.items()}
    entry = ENTRIES[statement.name]
    if entry.saves is Saves.DIVISOR and statement.after and not isinstance(statement.args[0], Ref):
        number, divisor = args  # torch multiplies by the reciprocal, which it has stored
        return _rounded(_rounded(1 / real(divisor), statement.after) * number, statement.after)
    assert entry.formula
    return _rounded(entry.formula(*args, **kwargs), statement.after)


def _rounded(value: Any, dtype: DType | None) -> Any:
    if dtype is None or (isinstance(value, Value) and value.kind is not Kind.REAL):
        return value
    value = real(value)
    is_already = isinstance(value.op, Input | Cast) and dtype_of(value) is dtype
    return value if is_already else cast(value, dtype)
