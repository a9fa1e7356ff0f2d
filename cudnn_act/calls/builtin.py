"""A formula of the catalogue, whose annotations say what each argument may be."""

from __future__ import annotations

import enum
import functools
import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Literal, get_args, get_origin

import numpy as np

from cudnn_act.backends.base import Native
from cudnn_act.calls.definition import PythonFunction, results_of
from cudnn_act.errors import shown
from cudnn_act.formula.conversions import cast, decode
from cudnn_act.formula.gradient import Closure, Differentiable, opaque, without_derivative
from cudnn_act.formula.graph import (
    ArrayAsAxisError,
    Check,
    Partials,
    Value,
    current,
    dtype_of,
    precision,
    real,
    truth,
    uncast,
)
from cudnn_act.formula.nodes import Alias, Input, Shortenable
from cudnn_act.formula.parameters import Domain
from cudnn_act.formula.precision import SHORT, SINGLE
from cudnn_act.formula.primitives import Kind
from cudnn_act.formula.reductions import AxisTuple, axes_of
from cudnn_act.support.dtypes import DType


class Takes(enum.Enum):
    """What a parameter takes."""

    ARRAY = enum.auto()  # or a number
    OPTIONAL_ARRAY = enum.auto()
    CONDITION = enum.auto()
    NUMBER = enum.auto()
    AXIS = enum.auto()
    AXES = enum.auto()  # of the first argument
    FLAG = enum.auto()
    CHOICE = enum.auto()
    CODES = enum.auto()  # an 8-bit array, or what ``ARRAY`` takes
    DTYPE = enum.auto()
    LABELS = enum.auto()
    INTEGER = enum.auto()
    SHARE = enum.auto()


def _takes(annotation: object) -> Takes:
    if annotation in (int, bool):
        return Takes.AXIS if annotation is int else Takes.FLAG
    if get_origin(annotation) is Literal:
        return Takes.CHOICE
    if rules := getattr(annotation, "__metadata__", ()):
        return Takes.NUMBER if isinstance(rules[0], Domain) else Takes[rules[0]]
    return Takes.OPTIONAL_ARRAY if type(None) in get_args(annotation) else Takes.ARRAY


class BuiltIn(PythonFunction):
    def __init__(
        self,
        formula: Callable[..., Partials],
        *,
        has_short_form: bool = False,
        max_ulp: float | None = None,
        native: Native | None = None,
    ) -> None:
        super().__init__(formula)
        self.body = Differentiable(formula)
        #: True if shorter polynomials are accurate enough where its result is stored in 16 bits.
        self.has_short_form = has_short_form
        #: The largest error in float32 at default parameters, in ULP, if the op declares one.
        self.max_ulp = max_ulp
        self.native = native

    @functools.cached_property
    def annotations(self) -> list[object]:
        found = inspect.get_annotations(self.formula, eval_str=True)
        return [found[name] for name in self.names]

    @functools.cached_property
    def takes(self) -> list[Takes]:
        return list(map(_takes, self.annotations))

    def inline(self, values: Sequence[object]) -> Value | tuple[Value, ...]:
        admitted = list(map(self._admit, self.names, self.takes, self.annotations, values))
        if Takes.AXES in self.takes:
            n = self.takes.index(Takes.AXES)
            admitted[n] = axes_of(real(admitted[0]), admitted[n], f"{self.name}: axis")
        if (whole := opaque(self.name, *admitted)) is not None:
            return whole
        result, *others = results_of(self, self.body(*admitted))
        if others:
            return result, *others
        traced = [value for value in admitted if isinstance(value, Value)]
        narrow = all(dtype_of(value).size == 2 for value in traced if value.leaves)
        if self.has_short_form and narrow and precision() is SINGLE:
            # The result may be rounded to 16 bits next, which is not known yet. So record the
            # accurate form, and leave a way for that cast to switch to the shorter polynomials.
            short = Closure(self.body, tuple(admitted[len(traced) :]), SHORT)
            return current().node(Shortenable(short), result, *traced)
        return result if Takes.DTYPE in self.takes else uncast(result)

    def _admit(self, name: str, takes: Takes, annotation: object, value: object) -> object:
        label = f"{self.name}: {name}"
        if takes is Takes.AXIS:  # checked here too, because an op without weights never reads it
            if isinstance(value, Value) and isinstance(value.op, Input):
                array = current().leaves[value.op.leaf].array
                raise ArrayAsAxisError(array, "axis must be an integer")
            if isinstance(value, AxisTuple | tuple | list | range):
                raise TypeError(f"axis must be an integer, got {shown(value)}")
        if takes in (Takes.AXIS, Takes.AXES, Takes.DTYPE):
            return value
        if takes is Takes.OPTIONAL_ARRAY and value is None:
            return value
        if takes is Takes.FLAG:
            if not isinstance(value, bool | np.bool_):
                raise TypeError(f"{label} must be True or False")
            return bool(value)
        if takes is Takes.CODES and isinstance(value, Value) and value.kind is Kind.BITS:
            return value
        if takes is Takes.CHOICE:
            if not (isinstance(value, str) and value in get_args(annotation)):
                choices = " or ".join(map(repr, get_args(annotation)))
                raise ValueError(f"{label} must be {choices}, got {shown(value)}")
            return value
        if takes is Takes.LABELS:
            return _labels(label, value)
        if takes in (Takes.INTEGER, Takes.SHARE):
            return _selecting(label, takes, value)
        if takes is Takes.CONDITION:
            return truth(value)
        if value is None or isinstance(value, str | bool) or callable(value):
            wanted = "a number" if takes is Takes.NUMBER else "an array or a number"
            raise TypeError(f"{label} must be {wanted}, got {shown(value)}")
        traced = real(value)
        if takes is not Takes.NUMBER:
            return traced
        if traced.leaves:
            raise TypeError(
                f"{label} must be a number, got an array. To learn it, or to vary it by element, "
                "write the formula with @ca.fuse, whose arguments may all be arrays, as in "
                "x * ca.sigmoid(alpha * x). If it is one fixed value, pass a Python number"
            )
        domain: Domain = get_args(annotation)[1]
        current().checks.append(Check(traced, domain.accepts, f"{label} must be {domain.wording}"))
        return without_derivative(
            traced, f"{label} is a parameter, for which there is no derivative"
        )


class Loss(BuiltIn):
    """A formula of logits and labels. Its result has torch's shape, and at least 32 bits."""

    keepdims = False
    labels = 1

    def inline(self, values: Sequence[object]) -> Value:
        return cast(real(super().inline(values)), DType(precision().name))


def _labels(label: str, value: object) -> Value:
    if not isinstance(value, Value):
        raise TypeError(f"{label} must be an array of integers, got {shown(value)}")
    if not isinstance(value.op, Input):
        raise TypeError(f"{label} must be an array of integers, as it was passed in the call")
    if (dtype := dtype_of(value)).is_index:
        return current().node(Alias(), value)  # `real` would refuse the array itself
    if dtype not in (DType.INT8, DType.UINT8):
        raise TypeError(
            f"{label} must be an array of integers, got {dtype}; pass each row's class number. "
            "For probabilities as targets, write the sum with ca.log_softmax"
        )
    return decode(value)


def _selecting(label: str, takes: Takes, value: object) -> float:
    """A number whose value the formula needs. ``str`` has the call traced again with that value."""
    if isinstance(value, Value):
        str(value)
    is_integer = takes is Takes.INTEGER
    wanted = "an integer" if is_integer else "a number from 0 to 1"
    if isinstance(value, bool) or not isinstance(
        value, numbers.Integral if is_integer else numbers.Real
    ):
        given = "an array" if isinstance(value, Value) else shown(value)
        raise TypeError(f"{label} must be {wanted}, got {given}")
    if not (is_integer or 0 <= float(value) <= 1):
        raise ValueError(f"{label} must be {wanted}, got {shown(value)}")
    return int(value) if isinstance(value, numbers.Integral) else float(value)
