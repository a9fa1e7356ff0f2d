"""A call on a framework's own arrays, reduced to one in which only broadcasting is left.

The framework reshapes channel arrays and slices packed ones, which it knows how to batch, split and
differentiate. What remains means the same on a block as on the whole, and on a batch as on one of
its members. Its tangent and its pullback are such calls again.

A formula that reduces is the exception along the axes that it reduces. A block must hold all of
each of those, and its results may differ in shape.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from cudnn_act.calls.arguments import Abstract, is_number
from cudnn_act.calls.backward import wanted_arrays
from cudnn_act.calls.call import check_number_as_dy, check_tuple
from cudnn_act.calls.derived import Pullback, Separated
from cudnn_act.calls.operation import Operation, Values, Wrt
from cudnn_act.calls.trace import Trace
from cudnn_act.formula.reductions import spanned
from cudnn_act.support.dtypes import DType
from cudnn_act.support.sizes import Shape

#: Makes an array of a shape, a value and a dtype, on the device of the array that it is given last.
Full: TypeAlias = Callable[[Shape, float, DType, Any], object]
#: The shape that a call's arrays broadcast to, with None for each axis that must stay whole.
CommonShape: TypeAlias = Sequence[int | None]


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

    def array_dys(
        self, operation: Operation, values: Values, dys: Sequence[Any], full: Full
    ) -> Values:
        """``dys``, with an array of its result's shape in place of each number.

        An array without axes counts as a number, because ``jax.jit`` turns a number into one.
        """
        trace, shapes, _ = operation.infer(self.abstracted(values))
        if len(dys) != len(shapes) or not trace.floats:
            return tuple(dys)  # the call will be refused, with a better reason than any here
        arrays, dtype = list(dys), DType(trace.graph.precision.name)
        for n, (dy, shape) in enumerate(zip(dys, shapes, strict=True)):
            if is_number(dy):
                check_number_as_dy(shape)
                arrays[n] = full(shape, float(dy), dtype, values[trace.floats[0]])
            elif self.describe(dy) and not dy.ndim and shape and math.prod(shape) == 1:
                arrays[n] = dy.reshape(shape)
        return tuple(arrays)


class Use(NamedTuple):
    """Where an array of the reduced call comes from."""

    position: int
    #: Each move, with the shape before it.
    moves: list[tuple[Shape | slice, Shape]]


class Broadcasting:
    """``operation`` on ``values`` gives what the original call does."""

    def __init__(self, framework: Framework, operation: Operation, values: Sequence[Any]) -> None:
        self._framework, self._original, self._given = framework, operation, values
        self.trace, self.shapes, reads = operation.infer(framework.abstracted(values))
        trace, given = self.trace, len(self.trace.positions)
        placed = [n for n, leaf in enumerate(trace.leaves) if leaf.parent is not None]
        reads, placements = [*reads[:given], *(reads[n] for n in placed)], len(placed)
        ranks = tuple(values[n].ndim for n in trace.positions) if trace.reduces else ()
        self.operation = (
            operation.derived(Separated, placements, ranks) if placed or ranks else operation
        )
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
        pullback = pullback_of(self._framework, self.operation, self.values, kept, slots)
        shares = pullback.forward((*self.values, *(dys[n] for n in kept)))
        return [summed_to(s, self.values[n].shape) for n, s in zip(slots, shares, strict=True)]

    def targets(self, dys: Sequence[object], is_tuple: bool, wrt: Wrt) -> list[int]:
        """Check a backward call, and give the positions of the arguments that ``wrt`` names."""
        trace, name = self.trace, self._original.name
        if trace.is_tuple:
            check_tuple(name, "dy", len(trace.results), len(dys) if is_tuple else None)
        for dy, shape in zip(dys, self.shapes, strict=False):
            found = self._framework.describe(dy)
            if found is None and not (dy is None and is_tuple):
                raise TypeError(f"dy must be an array, got {type(dy).__name__}")
            if found and found.shape != shape:
                raise ValueError(f"dy has shape {found.shape}, but must have shape {shape}")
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


def pullback_of(
    framework: Framework,
    operation: Operation,
    values: Sequence[object],
    kept: tuple[int, ...],
    positions: tuple[int, ...],
) -> Operation:
    """The ``Pullback`` of a reduced call."""
    spans = tuple(
        spanned(found.shape if found else ()) for found in map(framework.describe, values)
    )
    return operation.derived(Pullback, kept, positions, spans)


def common_shape(trace: Trace, arrays: Iterable[Any]) -> CommonShape:
    """Along which axes a call on these arrays may be cut into blocks or shards.

    An axis must stay whole if the formula reduces it, or if two arrays that never meet differ in
    length along it. An elementwise call has no such axis.
    """
    shapes = [array.shape for array in arrays]
    common: list[int | None] = []
    for axis in range(-max(map(len, shapes), default=0), 0):
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        common.append(None if axis in trace.whole_axes or len(sizes) > 1 else max(sizes, default=1))
    return common


def summed_to(array: Any, shape: Shape) -> Any:
    """The sum over the axes along which ``shape`` was broadcast to the array's."""
    padded = (1,) * (array.ndim - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1 and array.shape[axis] != 1)
    return (array.sum(axes) if axes else array).reshape(shape)


def on_batch(
    framework: Framework,
    operation: Operation,
    values: Sequence[Any],
    axes: Sequence[int | None],
    run: Callable[[Values], Any],
) -> tuple[list[Any], list[int | None]]:
    """The results of a reduced call on a batch, and their batch axes, given each argument's.

    ``run`` makes the call on arguments that have the batch axis in front.
    """
    members, rank = list(framework.abstracted(values)), 0
    for n, each in enumerate(members):
        if isinstance(each, Abstract):
            if axes[n] is not None:  # the trace only needs a member's rank
                members[n] = Abstract(each.shape[1:], each.dtype)
            rank = max(rank, len(each.shape) + (axes[n] is None))
    # Axes of length 1 behind the batch axis keep it in front of those of every other argument.
    padded = (
        v if axis is None else framework.xp.moveaxis(v, axis, 0)[:, *[None] * (rank - v.ndim)]
        for v, axis in zip(values, axes, strict=True)
    )
    found = run(tuple(padded))
    results = list(found) if isinstance(found, tuple | list) else [found]
    batch_axes = [0 if result.ndim == rank else None for result in results]
    for n, own_rank in enumerate(operation.trace(tuple(members)).result_ranks):
        if len(shape := results[n].shape) > own_rank + 1:  # it has kept some of that padding
            results[n] = results[n].reshape(shape[0], *shape[rank - own_rank :])
    return results, batch_axes
