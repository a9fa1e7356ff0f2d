"""A call without its arrays. A framework keeps one, and later runs it on the arrays that it has."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from cudnn_act.calls.operation import Operation, Values


class Hole(enum.Enum):
    """Marks an argument that is given later."""

    ARRAY = enum.auto()
    NUMBER = enum.auto()


@dataclass(unsafe_hash=True)  # never changed, but a frozen one takes three times as long to make
class CallTemplate:
    operation: Operation
    #: The op's arguments. For gradients, each dy comes before them.
    arguments: Values
    backend: str | None = None
    #: For gradients, the names of the inputs that they are for.
    wrt: tuple[str, ...] = ()
    #: Whether the formula returns a tuple.
    is_tuple: bool = False

    def fill(self, arrays: Iterable[object], numbers: Iterable[object] = ()) -> Values:
        given = {Hole.ARRAY: iter(arrays), Hole.NUMBER: iter(numbers)}
        return tuple([next(given[v]) if type(v) is Hole else v for v in self.arguments])

    def split(self, arguments: Values) -> tuple[Values, Values]:
        """Each dy, and the op's own arguments."""
        count = len(arguments) - len(self.operation.names)
        return arguments[:count], arguments[count:]

    def run(self, arguments: Values, out: Any = None, stream: Any = None) -> tuple[Any, ...]:
        """All results or gradients, for what ``fill`` gave. ``out`` has an array for each."""
        (dys, values), operation, backend = self.split(arguments), self.operation, self.backend
        if self.wrt:
            dy = dys if self.is_tuple else dys[0]
            return tuple(operation.backward(dy, values, self.wrt, out, stream, backend))
        if self.is_tuple:
            return tuple(operation.forward(values, out, stream, backend))
        return (operation.forward(values, out and out[0], stream, backend),)
