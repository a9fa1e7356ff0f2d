"""What a node of a graph does, if it is not one of the primitives.

A node's ``op`` is a primitive's name, such as ``"add"``, or else an object of a class below.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from cudnn_act.support.dtypes import DType


@dataclass(frozen=True)
class Const:
    value: float


@dataclass(frozen=True)
class Number:
    """One of the numbers that the call passes, such as ``alpha``, by its place among them."""

    slot: int


@dataclass(frozen=True)
class Input:
    """An element of an array. ``leaf`` is an index into the graph's leaves."""

    leaf: int


@dataclass(frozen=True)
class Collective:
    """A reduction or a rotation: a value that needs other elements of its one argument.

    It has a leaf of its own, which says along which axes it works and gives it its shape.
    """

    leaf: int


@dataclass(frozen=True)
class Opaque:
    """A built-in op that is not written out, or its derivative for the arguments in ``wrt``."""

    name: str
    constants: tuple[object, ...]
    wrt: tuple[int, ...]


@dataclass(frozen=True)
class Transparent:
    """Its value is its first argument. The other arguments matter to derivatives and shapes."""


@dataclass(frozen=True)
class Alias(Transparent):
    """It has the shape that all its arguments broadcast to. A ``tag`` makes it a distinct node."""

    tag: int | None = None


@dataclass(frozen=True)
class Cast(Transparent):
    """Its arguments are the rounded or encoded value and, for a float type, the unrounded one."""

    dtype: DType


@dataclass(frozen=True)
class Derivative(Transparent):
    """``rule`` takes the other arguments, and gives the partial derivative for each."""

    rule: Callable[..., Any]


@dataclass(frozen=True)
class Shortenable(Transparent):
    """``short`` records the same op of the other arguments, just accurate enough for 16 bits."""

    short: Callable[..., Any]


NodeOp: TypeAlias = str | Const | Number | Input | Collective | Opaque | Transparent
