"""A formula with named parameters, and binding a call's arguments to them."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence

from cudnn_act.backends.base import Native
from cudnn_act.errors import shown
from cudnn_act.formula import advice
from cudnn_act.formula.graph import NotANumberError, Value, real
from cudnn_act.formula.nodes import Cast

RESERVED = ("out", "stream", "backend", "wrt")

_REQUIRED = inspect.Parameter.empty


class Definition:
    """What an op computes."""

    name: str
    #: The names of its parameters.
    names: tuple[str, ...]
    #: Its mode in cuDNN, if it has one.
    native: Native | None = None
    #: Which of a call's float arrays gives the results their library, dtype and memory order.
    leading = 0
    #: False if its derivatives would be wrong once it is written out in a framework's own ops.
    is_exportable = True
    #: False if its one result loses the axes that it reduces. The formula itself keeps them.
    keepdims = True
    #: The position of its labels, where a list or a number has to be read as integers.
    labels: int | None = None

    def inline(self, values: Sequence[object]) -> object:
        """Record the formula in the current graph."""
        raise NotImplementedError


def results_of(definition: Definition, returned: object) -> list[Value]:
    """What a formula has returned, as a list of traced values."""
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if not results or any(r is None or isinstance(r, tuple | list | dict) for r in results):
        raise TypeError(
            f"{definition.name}() must return one value or a tuple of values, got {shown(returned)}"
        )
    return [r if isinstance(r, Value) and isinstance(r.op, Cast) else real(r) for r in results]


class PythonFunction(Definition):
    """A formula that is a Python function. Its arguments are whatever the call passes."""

    def __init__(
        self, formula: Callable[..., object], signature: inspect.Signature | None = None
    ) -> None:
        self.formula = formula
        self.name = getattr(formula, "__name__", type(formula).__name__)
        self.signature = inspect.signature(formula) if signature is None else signature
        parameters = self.signature.parameters.values()
        for parameter in parameters:
            if parameter.name in RESERVED:
                raise TypeError(
                    f"{self.name}() has a parameter named {parameter.name}, which every op takes "
                    f"itself; rename it, for example to {parameter.name}_"
                )
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise TypeError(f"{self.name}() takes {parameter}; name each parameter instead")
        self.names = tuple(self.signature.parameters)
        self.defaults = tuple(parameter.default for parameter in parameters)
        self._positional = sum(p.kind is not p.KEYWORD_ONLY for p in parameters)
        self.required = max(
            (n + 1 for n, default in enumerate(self.defaults) if default is _REQUIRED), default=0
        )
        #: The defaults that complete a call with this many arguments by position and none by name.
        self.defaults_after = {
            given: self.defaults[given:] for given in range(self.required, self._positional + 1)
        }
        self._keywords = {
            p.name: n for n, p in enumerate(parameters) if p.kind != p.POSITIONAL_ONLY
        }

    def arguments(
        self, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> tuple[object, ...]:
        """One value per parameter. ``Signature.bind`` is slow, so it is only used for errors."""
        given = len(args)
        if not kwargs and given in self.defaults_after:
            return args + self.defaults_after[given]
        if given <= self._positional:
            values = [*args, *self.defaults[given:]]
            for name, value in kwargs.items():
                if (position := self._keywords.get(name, -1)) < given:
                    break
                values[position] = value
            else:
                if given >= self.required or all(value is not _REQUIRED for value in values):
                    return tuple(values)
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError as error:
            message = f"{self.name}({', '.join(self.names)}): {error!s:.200}"
            if self.name in advice.OPS and "axis" in self.names:
                for keyword in filter(advice.KEYWORDS.__contains__, kwargs):
                    message += f"; for {keyword}=, call ca.{self.name} {advice.KEYWORDS[keyword]}"
            raise TypeError(message) from None
        raise AssertionError("the fast path refused a valid call")

    def inline(self, values: Sequence[object]) -> object:
        return self.call(self.formula, values)

    def call(self, function: Callable[..., object], values: Sequence[object]) -> object:
        """Call a function that has this one's parameters."""
        keywords = zip(self.names[self._positional :], values[self._positional :], strict=True)
        try:
            return function(*values[: self._positional], **dict(keywords))
        except TypeError as error:
            if (remedy := _for_another_library(error)) is None:
                raise
            raise TypeError(
                f"{self.name}() passes a traced value to {remedy}. A fused function can only use "
                "this library's ops, such as ca.exp in place of np.exp"
            ) from error


def _for_another_library(error: Exception) -> str | None:
    """If another library's function has refused a traced value: its name, and what to write."""
    # Such an error is in that library's own words, which only name the value's class.
    if not (isinstance(error, NotANumberError) or re.search(r"\bValue\b", str(error))):
        return None
    if (name := advice.failed_call(error)) is None:
        return None
    found = advice.spelling(name)
    return f"{name}(); write {found}" if found else "another library's function"
