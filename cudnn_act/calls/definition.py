"""An op's formula with its signature, and the traces made from it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, get_args, get_origin

from cudnn_act.backends.base import Native
from cudnn_act.formula.gradient import gradients
from cudnn_act.formula.graph import Check, Graph, Leaf, Value, current, real, truth, with_derivative
from cudnn_act.formula.parameters import Domain
from cudnn_act.formula.precision import Precision
from cudnn_act.formula.primitives import Kind
from cudnn_act.formula.program import Lowered, lower
from cudnn_act.locks import Memo

RESERVED = ("out", "stream", "backend", "wrt")

#: Kernel arguments are limited to 4 KiB on a GPU, and a gradient has two operands per array.
MAX_ARRAYS = 64

_REQUIRED = inspect.Parameter.empty


class Constant(NamedTuple):
    """An argument that selects a variant. The type keeps ``True`` apart from ``1``."""

    type: type
    value: Any


#: How an argument is traced: a float or bool array, a run-time number, or a ``Constant``.
Role = Kind | Constant | None
NUMBER: Role = None


class Definition:
    """A formula that a user wrote. Its arguments are whatever the call passes."""

    #: Its result is all but exact however the 16-bit store rounds, so it may take short cuts.
    lone = False
    native: Native | None = None

    def __init__(self, formula: Callable[..., Any]) -> None:
        self.formula = formula
        self.name: str = getattr(formula, "__name__", type(formula).__name__)
        self.signature = inspect.signature(formula)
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
        self._defaults = tuple(parameter.default for parameter in parameters)
        self._positional = sum(p.kind is not p.KEYWORD_ONLY for p in parameters)
        self.required = max(
            (n + 1 for n, default in enumerate(self._defaults) if default is _REQUIRED), default=0
        )
        #: What completes a call that passes this many arguments by position, and none by name.
        self.tails = {n: self._defaults[n:] for n in range(self.required, self._positional + 1)}
        self._keywords = {
            p.name: n for n, p in enumerate(parameters) if p.kind != p.POSITIONAL_ONLY
        }
        #: Per parameter, whether a number there selects a variant. Tracing finds these out.
        self.static = [False] * len(self.names)
        self._traces: Memo[object, Trace] = Memo(64)

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        """One value per parameter. ``Signature.bind`` is slow, so it only words the errors."""
        given = len(args)
        if not kwargs and given in self.tails:
            return args + self.tails[given]
        if given <= self._positional:
            values = [*args, *self._defaults[given:]]
            for name, value in kwargs.items():
                if (position := self._keywords.get(name, -1)) < given:
                    break
                values[position] = value
            else:
                if given >= self.required or all(value is not _REQUIRED for value in values):
                    return values
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}({', '.join(self.names)}): {error}") from None
        raise AssertionError("the fast path refused a valid call")

    def inline(self, values: Sequence[Any]) -> Any:
        """Record the formula in the current graph."""
        keywords = zip(self.names[self._positional :], values[self._positional :], strict=True)
        return self.formula(*values[: self._positional], **dict(keywords))

    def trace(self, roles: tuple[Role, ...], precision: Precision) -> Trace:
        key = (roles, precision)
        return self._traces.get(key) or self._traces.remember(key, Trace(self, roles, precision))


class BuiltIn(Definition):
    """A formula of the catalogue. Its annotations say what each argument may be."""

    #: The largest error in float32 at default parameters, in ULP. Only activations declare one.
    max_ulp: float | None = None
    #: Takes the formula's arguments; None leaves it to the chain rule.
    derivative: Callable[..., Any] | None = None

    @functools.cached_property
    def annotations(self) -> list[Any]:
        found = inspect.get_annotations(self.formula, eval_str=True)
        return [found[name] for name in self.names]

    def inline(self, values: Sequence[Any]) -> Value:
        admitted = [
            self._admit(*each) for each in zip(self.names, self.annotations, values, strict=True)
        ]
        result = real(self.formula(*admitted))
        if self.derivative is None:
            return result
        traced = [value for value in admitted if isinstance(value, Value)]
        rule = functools.partial(_call_with_constants, self.derivative, admitted[len(traced) :])
        return with_derivative(result, rule, *traced)

    def _admit(self, name: str, annotation: Any, value: Any) -> Any:
        label = f"{self.name}: {name}"
        if annotation is int or (value is None and type(None) in get_args(annotation)):
            return value
        if get_origin(annotation) is Literal:
            if not (isinstance(value, str) and value in get_args(annotation)):
                choices = " or ".join(map(repr, get_args(annotation)))
                raise ValueError(f"{label} must be {choices}, got {value!r}")
            return value
        (rule,) = getattr(annotation, "__metadata__", (None,))
        if rule == "condition":
            return truth(value)
        if value is None or isinstance(value, str | bool) or callable(value):
            wanted = "a number" if rule else "an array or a number"
            raise TypeError(f"{label} must be {wanted}, got {value!r}")
        traced = real(value)
        if isinstance(rule, Domain):
            if traced.leaves:
                raise TypeError(f"{label} must be a number, got an array; pass float({name})")
            current().checks.append(Check(traced, rule.accepts, f"{label} must be {rule.wording}"))
        return traced


def _call_with_constants(function: Callable[..., Any], constants: Any, *traced: Value) -> Any:
    return function(*traced, *constants)


class Trace:
    """A formula's graph for one combination of roles, and the programs lowered from it."""

    def __init__(self, definition: Definition, roles: Sequence[Role], precision: Precision) -> None:
        self.graph = graph = Graph(precision)
        values = []
        arrays = numbers = 0
        with graph.recording():
            for name, role in zip(definition.names, roles, strict=True):
                if isinstance(role, Constant):
                    values.append(role.value)
                elif role is None:
                    values.append(graph.node("number", Kind.REAL, attr=numbers))
                    numbers += 1
                else:
                    values.append(graph.read(Leaf(arrays, name), role))
                    arrays += 1
            result = definition.inline(values)
            if result is None or isinstance(result, tuple | list | dict):
                raise TypeError(
                    f"{definition.name}() must return one value, got {type(result).__name__}; "
                    "write one fused function per result"
                )
            self.result = real(result)
        if self.result.leaves.bit_count() > MAX_ARRAYS:
            raise ValueError(
                f"{definition.name}() reads {self.result.leaves.bit_count()} arrays, and one "
                f"kernel takes at most {MAX_ARRAYS}; split it into several fused functions"
            )
        self.forward = lower(graph, [self.result])
        #: The leaf for the incoming gradient, whose array comes after the call's own.
        self.dy = graph.read(Leaf(arrays, "dy"))
        self._backward: Memo[object, Lowered] = Memo(64)

    @functools.cached_property
    def gradients(self) -> dict[int, Value]:
        self.graph.limit = len(self.graph.nodes) + 8 * self.graph.limit
        with self.graph.recording():
            return gradients(self.result, self.dy)

    def backward(self, groups: tuple[tuple[int, ...], ...]) -> Lowered:
        """A program with one output per group of leaves: the sum of their gradients."""
        if groups not in self._backward:
            found = self.gradients
            with self.graph.recording():
                totals = [sum((found[i] for i in rest), found[first]) for first, *rest in groups]
            return self._backward.remember(groups, lower(self.graph, totals))
        return self._backward[groups]
