"""Sorting a call's arguments into arrays, numbers and constants. This runs on every call."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from cudnn_act.arrays import library_of
from cudnn_act.arrays.base import Detour, Library, Route, View
from cudnn_act.calls.definition import NUMBER, Constant, Definition
from cudnn_act.formula.graph import Value, is_numpy_float
from cudnn_act.locks import Memo

_NUMBER: Any = object()
_CONSTANT: Any = object()


class _Inline(Route):
    """Inside ``@fuse``, a call adds its formula to the graph being traced."""

    arrays = "traced values; call it on arrays, outside the fused function"

    def forward(self, op: Any, values: Sequence[Any], options: dict[str, Any]) -> Any:
        for name in ("out", "stream", "backend"):
            if options[name] is not None:
                raise TypeError(f"{name}= has no meaning inside @fuse; pass it to the outer call")
        return op._definition.inline(values)

    def backward(self, op: Any, dy: Any, values: Sequence[Any], options: dict[str, Any]) -> Any:
        raise TypeError("backward cannot be used inside @fuse; call the fused function's backward")


class _Traced(Library):
    def view(self, array: Any, write: bool) -> View:
        raise Detour(_Inline())


_BY_TYPE: Memo[type, Library] = Memo(256)


def _classify(value: object) -> Library | None:
    found: Library | None
    if isinstance(value, Value):
        found = _Traced()
    elif value is None or isinstance(value, str | bool | np.bool_ | enum.Enum):
        found = _CONSTANT
    elif isinstance(value, numbers.Real) or is_numpy_float(value):
        found = _NUMBER
    elif isinstance(value, np.generic):
        found = None
    else:
        found = library_of(value) or (_CONSTANT if callable(value) else None)
    return found and _BY_TYPE.remember(type(value), found)


def gather(
    definition: Definition, values: Sequence[Any]
) -> tuple[list[Any], list[View], list[Any]]:
    """Per argument a ``Spec``, ``NUMBER`` or a ``Constant``; then the arrays and the numbers."""
    key: list[Any] = []
    views, scalars = [], []
    for value in values:
        library = _BY_TYPE.get(type(value)) or _classify(value)
        if library is _NUMBER and not definition.static[len(key)]:
            scalars.append(value)
            key.append(NUMBER)
        elif library is _NUMBER or library is _CONSTANT:
            key.append(tuple.__new__(Constant, (type(value), value)))
        elif library is None:
            raise TypeError(
                f"{definition.name}: {definition.names[len(key)]} must be an array or a real "
                f"number, got {type(value).__name__}"
            )
        else:
            view = library.view(value, False)
            views.append(view)
            key.append(view[1])
    return key, views, scalars


def refuse_copies(definition: Definition, values: Sequence[Any]) -> None:
    for name, value in zip(definition.names, values, strict=True):
        library = _classify(value)
        if isinstance(library, Library) and library.is_copied(value):
            raise ValueError(
                f"{name} has to be converted, so a plan would not see later changes to it; "
                "bind a plain copy of it"
            )


def view_of(value: object, name: str, write: bool = False) -> View:
    """An argument that has to be an array."""
    library = _BY_TYPE.get(type(value)) or _classify(value)
    if library is None or library is _NUMBER or library is _CONSTANT:
        raise TypeError(f"{name} must be an array, got {type(value).__name__}")
    return library.view(value, write)
