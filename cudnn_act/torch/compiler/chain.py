"""A region's formula, apart from the graph. Equal regions share it, and with it their kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cudnn_act.calls.definition import Definition
from cudnn_act.dtypes import DType
from cudnn_act.formula.conversions import cast, rounded
from cudnn_act.formula.graph import Value, dtype_of, real
from cudnn_act.formula.primitives import Kind
from cudnn_act.torch import keys
from cudnn_act.torch.compiler.calls import OWN
from cudnn_act.torch.functions import FROM_TORCH


class Ref(NamedTuple):
    """A value by its number. The arguments come first, and then the result of each link."""

    number: int


class Link(NamedTuple):
    """A call of one of torch's functions, of one of our ops, or of ``cast``."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: The dtypes to round its operands and its result to, if any.
    before: DType | None = None
    after: DType | None = None
    #: Whether ``before`` holds for its numbers too.
    rounds_numbers: bool = False


class Chain(Definition):
    def __init__(
        self,
        arguments: int,
        links: Sequence[Link],
        results: Sequence[tuple[Ref, DType]],
        leading: int,
    ) -> None:
        self.name, self.names = "region", tuple(f"argument {n}" for n in range(arguments))
        self._links, self._results, self.leading = links, results, leading

    def inline(self, values: Sequence[Any]) -> object:
        # torch takes a condition for 0 or 1, which our ops only do if it is not an argument.
        known = [~~value if value.kind is Kind.TRUTH else value for value in values]
        for link in self._links:
            known.append(_apply(link, known))
        results = tuple(cast(real(known[ref.number]), dtype) for ref, dtype in self._results)
        return results if len(results) > 1 else results[0]


def _apply(link: Link, known: Sequence[Value]) -> Any:
    def operand(given: Any) -> Any:
        value = known[given.number] if isinstance(given, Ref) else given
        if link.name == OWN:
            return keys.find(value)
        if link.before and link.rounds_numbers and isinstance(value, int | float):
            return rounded(real(value), link.before).attr
        is_rounded = isinstance(value, Value) and (value.leaves or link.rounds_numbers)
        return _rounded(value, link.before) if is_rounded else value

    args, kwargs = map(operand, link.args), {k: operand(v) for k, v in link.kwargs.items()}
    if link.name == "cast":
        return _rounded(real(*args), link.after)
    if link.name == "div" and link.after and link.args and not isinstance(link.args[0], Ref):
        number, divisor = args  # torch multiplies by the reciprocal, which it has stored
        return _rounded(_rounded(1 / real(divisor), link.after) * number, link.after)
    function = next(args) if link.name == OWN else FROM_TORCH[link.name].formula
    return _rounded(function(*args, **kwargs), link.after)


def _rounded(value: Any, dtype: DType | None) -> Any:
    if dtype is None or (isinstance(value, Value) and value.kind is not Kind.REAL):
        return value
    value = real(value)
    is_already = value.op in ("input", "cast") and dtype_of(value) is dtype
    return value if is_already else cast(value, dtype)
