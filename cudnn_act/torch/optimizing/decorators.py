"""Exchanging a function inside its decorators, without changing the decorated one."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any, TypeAlias

Function: TypeAlias = Callable[..., Any]


def layers(function: Function) -> list[Function]:
    """``function``, the function that it decorates, and so on, as far as each holds the next."""
    inner = getattr(function, "__wrapped__", None)
    if inner is not None and any(each is inner for each in _held_by(function)):
        return [function, *layers(inner)]
    return [function]


def replaced(function: Function, old: Function, new: Function) -> Function:
    """A copy of ``function`` that has ``new`` in place of ``old``, which is one of its layers."""
    if function is old:
        return new
    inner = layers(function)[1]
    inner_copy = replaced(inner, old, new)
    copy: Any
    if isinstance(function, types.FunctionType):
        cells = function.__closure__ or ()
        closure = [types.CellType(inner_copy) if _content(c) is inner else c for c in cells]
        copy = with_code(function, function.__code__, tuple(closure))
    else:
        copy = object.__new__(type(function))
    vars(copy).update({k: inner_copy if v is inner else v for k, v in vars(function).items()})
    return copy  # type: ignore[no-any-return]


def with_code(
    function: Any, code: types.CodeType, closure: tuple[types.CellType, ...] | None = None
) -> types.FunctionType:
    """A copy of ``function`` with this code, and with this closure if one is given."""
    closure = closure or function.__closure__
    copy = types.FunctionType(code, function.__globals__, function.__name__, None, closure)
    copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return copy


def _held_by(function: Function) -> list[object]:
    """A function's closure, or the attributes of a callable object."""
    if isinstance(function, types.FunctionType):
        return [_content(cell) for cell in function.__closure__ or ()]
    if isinstance(type(function).__call__, types.FunctionType):
        return [v for k, v in getattr(function, "__dict__", {}).items() if k != "__wrapped__"]
    return []


def _content(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None
