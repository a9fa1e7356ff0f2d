"""A call on a framework's own arrays, reduced to one in which only broadcasting is left.

The framework reshapes channel arrays and slices packed ones, which it knows how to batch, split and
differentiate. What remains means the same on a block as on the whole, and on a batch as on one of
its members. Its tangent and its pullback are such calls again.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from cudnn_act.calls.arguments import Abstract
from cudnn_act.calls.backward import wanted_arrays
from cudnn_act.calls.call import check_tuple
from cudnn_act.calls.derived import Pullback, Separated
from cudnn_act.calls.operation import Operation, Values, Wrt
from cudnn_act.calls.trace import Trace
from cudnn_act.support.sizes import Shape


class Framework:
    """What has to be known about a framework's arrays."""

    #: Its module with ``moveaxis``, ``stack`` and ``zeros_like``.
    xp: Any

    def describe(self, value: object) -> Abstract | None:
        """None for whatever is no array."""
        raise NotImplementedError

    def blank(self, array: Any) -> object:
        """A stand-in with the dtype of an array that is not read."""
        raise NotImplementedError

    def converted(self, array: Any, like: Any) -> Any:
        return array.astype(like.dtype)

    def moved(self, array: Any, move: Shape | slice) -> Any:
        return array[..., move] if isinstance(move, slice) else array.reshape(move)

    def moved_back(self, gradient: Any, move: Shape | slice, shape: Shape) -> Any:
        """The gradient for an array before a move. The other half of a packed one gets zeros."""
        if isinstance(move, slice):
            halves = [gradient, self.xp.zeros_like(gradient)][:: -1 if move.start else 1]
            gradient = self.xp.stack(halves, -1 if move.step else -2)
        return gradient.reshape(shape)

    def abstracted(self, values: Sequence[object]) -> Values:
        return tuple(self.describe(value) or value for value in values)

    def trace(self, operation: Operation, values: Sequence[object]) -> Trace:
        return operation.trace(self.abstracted(values))


class Use(NamedTuple):
    """Where an array of the reduced call comes from."""

    position: int
    #: Each move, with the shape before it.
    moves: list[tuple[Shape | slice, Shape]]


class Broadcasting:
    """``operation`` on ``values`` gives what the original call does."""

    def __init__(self, framework: Framework, operation: Operation, values: Sequence[Any]) -> None:
        self._framework, self._original, self._given = framework, operation, values
        self.trace, self.shape, reads = operation.infer(framework.abstracted(values))
        if not any(leaf.placement for leaf in self.trace.leaves):
            del reads[len(self.trace.positions) :]  # what an earlier separation has left unused
        placements = len(reads) - len(self.trace.positions)
        self.operation = operation.derived(Separated, placements) if placements else operation
        self.values: list[Any] = [*values, *[None] * placements]
        #: By their places in ``values``, the arrays that are read.
        self.uses: dict[int, Use] = {}
        slots = [*self.trace.positions, *range(len(values), len(self.values))]
        for slot, (position, moves) in zip(slots, reads, strict=True):
            array = values[position]
            if moves is not None:
                self.uses[slot] = Use(position, [])
                for move in moves:
                    self.uses[slot].moves.append((move, array.shape))
                    array = framework.moved(array, move)
            self.values[slot] = framework.blank(array) if moves is None else array

    def backward(self, dys: Values, is_tuple: bool, wrt: Wrt) -> Any:
        """``Operation.backward``. ``is_tuple`` says whether the caller gave ``dys`` as a tuple."""
        positions = self.targets(dys, is_tuple, wrt)
        slots = tuple(slot for slot, use in self.uses.items() if use.position in positions)
        flows = slots and any(dy is not None for dy in dys)
        terms = dict(zip(slots, self.gradients(slots, dys), strict=False)) if flows else {}
        found = tuple(self._total(terms, position) for position in positions)
        return found if isinstance(wrt, tuple) else found[0]

    def gradients(self, slots: tuple[int, ...], dys: Values) -> Sequence[Any]:
        """For these arrays of ``values``: the pullback at each element, summed by the framework."""
        kept = tuple(n for n, dy in enumerate(dys) if dy is not None)
        pullback = self.operation.derived(Pullback, kept, slots)
        shares = pullback.forward((*self.values, *(dys[n] for n in kept)))
        return [summed_to(s, self.values[n].shape) for n, s in zip(slots, shares, strict=True)]

    def targets(self, dys: Sequence[object], is_tuple: bool, wrt: Wrt) -> list[int]:
        """Check a backward call, and give the positions of the arguments that ``wrt`` names."""
        trace, name = self.trace, self._original.name
        if trace.is_tuple:
            check_tuple(name, "dy", len(trace.results), len(dys) if is_tuple else None)
        for dy in dys:
            found = self._framework.describe(dy)
            if found is None and not (dy is None and is_tuple):
                raise TypeError(f"dy must be an array, got {type(dy).__name__}")
            if found and found.shape != self.shape:
                raise ValueError(f"dy has shape {found.shape}, but must have shape {self.shape}")
        floats = {self._original.names[n]: n for n in trace.floats}
        return wanted_arrays(name, floats, wrt if isinstance(wrt, tuple) else (wrt,))

    def _total(self, terms: dict[int, Any], position: int) -> Any:
        """The gradient for an original argument, given those for the arrays in ``values``."""
        framework, like, parts = self._framework, self._given[position], []
        for slot, term in terms.items():
            if self.uses[slot].position == position:
                parts.append(term)
                for move, shape in reversed(self.uses[slot].moves):
                    parts[-1] = framework.moved_back(parts[-1], move, shape)
        if not parts:
            return framework.xp.zeros_like(like)
        return framework.converted(functools.reduce(operator.add, parts), like)


def summed_to(array: Any, shape: Shape) -> Any:
    """The sum over the axes along which ``shape`` was broadcast to the array's."""
    padded = (1,) * (array.ndim - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1 and array.shape[axis] != 1)
    return (array.sum(axes) if axes else array).reshape(shape)


def batches_first(
    framework: Framework, values: Sequence[Any], axes: Sequence[int | None]
) -> Values:
    """The arguments of a reduced call on a batch, given each one's batch axis if it has one."""
    pairs = list(zip(values, axes, strict=True))
    rank = max(v.ndim + (axis is None) for v, axis in pairs if framework.describe(v))
    return tuple(
        v if axis is None else framework.xp.moveaxis(v, axis, 0)[:, *[None] * (rank - v.ndim)]
        for v, axis in pairs
    )
