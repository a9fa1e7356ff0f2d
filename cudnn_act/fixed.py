"""An op with its parameters fixed: what descriptors and layers share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from cudnn_act.op import Op
from cudnn_act.owner import Owner, Unique


class FixedOp(Unique):
    """Holds an op, the values of all its parameters but the inputs, and a resource to release."""

    _owner: Owner[Any]

    def _fix(self, op: Op, inputs: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Bind the parameters that follow the first ``inputs``."""
        self._op = op
        self._inputs = inputs
        self._parameters = tuple(op._definition.arguments((None,) * inputs + args, kwargs)[inputs:])

    def _validate(self, parameters: tuple[Any, ...]) -> None:
        """Refuse now what no dtype would accept. Each call checks again, in its own precision."""
        self._op._dry_run((*self._stand_ins((), np.float64), *parameters))

    def _stand_ins(self, shape: Sequence[int], dtype: type) -> list[Any]:
        """Inputs that take no memory."""
        dtypes = (
            bool if name == "condition" else dtype for name in self._op._names[: self._inputs]
        )
        return [np.broadcast_to(np.zeros((), each), shape) for each in dtypes]

    def _own(self, resource: Any, release: Callable[[Any], object]) -> None:
        self._owner = Owner(resource, release, type(self).__name__)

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

    def __repr__(self) -> str:
        named = zip(self._op._names[self._inputs :], self._parameters, strict=True)
        shown = [
            f"{name}={f'<array {value.shape}>' if getattr(value, 'shape', ()) else repr(value)}"
            for name, value in named
        ]
        listing = ", ".join([self._op.__name__, *shown, *["closed"] * self.closed])
        return f"<ca.{type(self).__name__} {listing}>"


def normalise(name: str) -> str:
    """A name without letter case or underscores, in which ``HardSigmoid`` is ``hard_sigmoid``."""
    return name.replace("_", "").lower()
