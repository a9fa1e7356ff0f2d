"""A graph as a list of assignments, and the kernel that computes a run of them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import cudnn_act as ca
from cudnn_act.onnx.operators import Formula

BOOL, SINGLE, DOUBLE = np.dtype(np.bool_), np.dtype(np.float32), np.dtype(np.float64)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value of the graph. A constant has ``data``, and an assignment's result is ``computed``."""

    dtype: np.dtype[Any]
    data: NDArray[Any] | None = None
    computed: bool = False


class BoundFormula(NamedTuple):
    """A formula with its attributes."""

    formula: Formula
    attributes: tuple[tuple[str, Any], ...] = ()

    def __call__(self, *operands: Any) -> Any:
        return self.formula(*operands, **dict(self.attributes))


class Assignment(NamedTuple):
    """``output = operation(*inputs)``. ``origin`` names the node, for errors."""

    operation: BoundFormula
    inputs: tuple[Tensor, ...]
    output: Tensor
    origin: str

    @property
    def arithmetic(self) -> np.dtype[Any]:
        typed = self.inputs if self.output.dtype == BOOL else [self.output]
        return DOUBLE if any(tensor.dtype == DOUBLE for tensor in typed) else SINGLE

    def flops(self) -> int:
        """Working this out traces the formula, which refuses invalid attributes."""
        return _flops(_structure([self], self.inputs), self.arithmetic)


class _Structure(NamedTuple):
    """A kernel's code, without names. Operands are positions among the arguments and results."""

    #: Per argument its dtype's kind, and whether a kernel wrote it.
    arguments: tuple[tuple[str, bool], ...]
    #: Per assignment its operation, its operands, and whether it gives a bool.
    assignments: tuple[tuple[BoundFormula, tuple[int, ...], bool], ...]


class FusedGroup:
    """Computes the output of the last of ``assignments``. A bool is stored as a float, 0 or 1."""

    def __init__(self, assignments: Sequence[Assignment]) -> None:
        last = assignments[-1]
        self.inputs = tuple(free_inputs(assignments))
        self.output = last.output
        self.dtype = last.arithmetic if last.output.dtype == BOOL else last.output.dtype
        self._origin = last.origin
        self._op = _fused(_structure(assignments, self.inputs))

    def __call__(self, like: Any, arguments: Sequence[Any], out: Any = None) -> Any:
        """``like`` is never read, but gives the result its device and ``self.dtype``."""
        try:
            return self._op(like, *arguments, out=out)
        except ValueError as error:
            raise ValueError(f"cannot compute {self._origin}: {error}") from error


def free_inputs(assignments: Sequence[Assignment]) -> list[Tensor]:
    made = {assignment.output for assignment in assignments}
    return list(dict.fromkeys(t for each in assignments for t in each.inputs if t not in made))


def _structure(assignments: Sequence[Assignment], inputs: Sequence[Tensor]) -> _Structure:
    tensors = [*inputs, *(assignment.output for assignment in assignments)]
    position = {tensor: n for n, tensor in enumerate(tensors)}
    return _Structure(
        tuple((tensor.dtype.kind, tensor.computed) for tensor in inputs),
        tuple(
            (operation, tuple(position[t] for t in operands), output.dtype == BOOL)
            for operation, operands, output, _ in assignments
        ),
    )


@functools.lru_cache(maxsize=1024)
def _fused(structure: _Structure) -> ca.Op:
    """The pieces of a long, regular graph are equal, and so are traced only once."""

    def group(like: Any, *arguments: Any) -> Any:
        values = [
            value if kind != "b" else (value if computed else ca.where(value, 1.0, 0.0)) != 0
            for value, (kind, computed) in zip(arguments, structure.arguments, strict=True)
        ]
        for operation, operands, is_bool in structure.assignments:
            value = operation(*(values[position] for position in operands))
            values.append(value != 0 if is_bool else value)
        return values[-1]

    names = ["like", *(f"input{n}" for n in range(len(structure.arguments)))]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    vars(group)["__signature__"] = inspect.Signature(parameters)
    return ca.fuse(group)


@functools.lru_cache(maxsize=1024)
def _flops(structure: _Structure, arithmetic: np.dtype[Any]) -> int:
    dtypes = [BOOL if each == ("b", False) else arithmetic for each in structure.arguments]
    samples = [np.zeros(1, dtype) for dtype in (arithmetic, *dtypes)]
    return _fused(structure).explain(*samples).flops
