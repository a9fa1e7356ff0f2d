"""An op with its parameters fixed: what descriptors and layers share."""

from __future__ import annotations

import math
import numbers
import types
from collections.abc import Mapping
from typing import Any, Generic, Self, TypeAlias, TypeVar

import numpy as np

from cudnn_act.calls.arguments import Abstract
from cudnn_act.calls.operation import Blend, Values
from cudnn_act.errors import shown
from cudnn_act.formula.graph import is_numpy_float
from cudnn_act.op import Op, operation_of
from cudnn_act.ops.define import definition_of
from cudnn_act.support.dtypes import DType
from cudnn_act.support.owner import Owner, Unique
from cudnn_act.support.sizes import Shape

T = TypeVar("T")

#: What ``blend=`` takes: cuDNN's alpha and beta.
Factors: TypeAlias = tuple[float, float] | list[float] | None

#: It has any axis that a parameter may name, and an even last one.
_ANY_SHAPE = (1,) * 15 + (2,)


class FixedOp(Unique, Generic[T]):
    """Holds an op, the values of all its parameters but the inputs, and a resource to release."""

    _owner: Owner[T]
    _named: Mapping[str, object] = types.MappingProxyType({})

    def _fix(self, op: Op, inputs: int, args: Values, kwargs: Mapping[str, object]) -> None:
        """Bind the parameters that follow the first ``inputs``."""
        self._operation = operation_of(op)
        self._inputs = self._operation.names[:inputs]
        self._parameters = definition_of(op).arguments((None,) * inputs + args, kwargs)[inputs:]
        parts = zip(self._operation.names[inputs:], map(_read_only, self._parameters), strict=True)
        self._named = types.MappingProxyType(dict(parts))

    def _validate(self, parameters: Values) -> None:
        """Refuse now what no dtype would accept. Each call checks again, in its own precision."""
        self._operation.recipe(self._stand_ins(_ANY_SHAPE, DType.FLOAT64) + parameters)

    def _stand_ins(self, shape: Shape, dtype: DType) -> Values:
        special = {"condition": DType.BOOL, "q": DType.INT8}
        return tuple(Abstract(shape, special.get(n, dtype)) for n in self._inputs)

    @property
    def parameters(self) -> Mapping[str, Any]:
        """The parameters by name, defaults included. Each is also a read-only attribute."""
        return self._named

    def __getattr__(self, name: str) -> Any:
        if name not in self._named:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self._named[name]

    def __setattr__(self, name: str, value: object) -> None:
        if name in self._named:
            raise AttributeError(f"{name} is read-only; make a new {type(self).__name__}")
        super().__setattr__(name, value)

    @property
    def closed(self) -> bool:
        return self._owner.closed

    def close(self) -> None:
        """Release what this object owns. Closing it again does nothing."""
        self._owner.close()

    def __enter__(self) -> Self:
        self._owner.get()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _settings(self) -> Mapping[str, object]:
        return self._named

    def __repr__(self) -> str:
        parts = [
            f"{name}={f'<array {value.shape}>' if isinstance(value, np.ndarray) else repr(value)}"
            for name, value in self._settings().items()
        ]
        listing = ", ".join([self._operation.name, *parts, *["closed"] * self.closed])
        return f"<ca.{type(self).__name__} {listing}>"


def _read_only(value: object) -> object:
    return np.broadcast_to(value, value.shape) if isinstance(value, np.ndarray) else value


def checked_blend(blend: object) -> Blend:
    """``blend=`` as two floats, or None if it changes nothing."""
    if blend is None:
        return None
    if not (
        isinstance(blend, tuple | list)
        and len(blend) == 2
        and all(isinstance(n, numbers.Real) or is_numpy_float(n) for n in blend)
    ):
        raise TypeError(
            f"blend must be two numbers, for out = a * result + b * out; got {shown(blend)}"
        )
    if not all(abs(factor) < math.inf for factor in blend):
        raise ValueError(f"blend must be two finite numbers, got {shown(blend)}")
    a, b = map(float, blend)
    return None if (a, b) == (1, 0) else (a, b)
