"""Shapes: NumPy broadcasting, channel arrays laid along an input's axes, and packed halves.

A trace knows no shapes. It only records placements, which ``Shapes`` works out for each call.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from cudnn_act.errors import shown
from cudnn_act.formula.graph import (
    NO_ARRAY,
    Across,
    Half,
    Leaf,
    Placement,
    Value,
    current,
    members,
    substituted,
)
from cudnn_act.formula.primitives import ROTATIONS, Kind
from cudnn_act.support.sizes import Shape, later


class Walk(NamedTuple):
    """A shape with strides: a way to walk through an array's memory."""

    shape: Shape
    strides: Shape
    offset: int = 0

    def broadcast_to(self, shape: Shape) -> Walk:
        own = (
            step if size != 1 else 0 for size, step in zip(self.shape, self.strides, strict=True)
        )
        return Walk(shape, (0,) * (len(shape) - len(self.shape)) + tuple(own), self.offset)


def along(channels: Value, target: Value, axis: int, label: str) -> Value:
    """``channels``, which may be any expression, laid along ``target`` from ``axis`` on."""
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(f"axis must be an integer, got {shown(axis)}")
    return over(channels, target, operator.index(axis), label)


def over(channels: Value, target: Value, axis: int | tuple[int, ...], label: str) -> Value:
    """``along``, which also takes a tuple of all the axes that ``channels`` covers."""
    graph = current()
    placement = Placement(_shaping(channels), _shaping(target), axis, label)
    if not _collectives_in(channels):
        return _moved(channels, placement)
    # A reduction keeps its axes, so its result is in place already. That only has to be checked.
    if graph.rank(channels.leaves) != graph.rank(target.leaves):
        raise TypeError(
            f"{label} comes from a reduction, so it must have as many axes as x; reshape the "
            "arrays that it is made of, or compute it in a call of its own"
        )
    graph.number(Leaf(NO_ARRAY, label, None, placement))
    return channels


def across_rows(labels: Value, logits: Value, axis: int) -> Value:
    """``labels``, which have the logits' shape without ``axis``, with that axis put in."""
    others = tuple(a for a in range(-current().rank(logits.leaves), 0) if a != axis)
    return _moved(labels, Placement(labels.leaves, _shaping(logits), others, "labels", True))


def halves(packed: Value, interleaved: bool) -> tuple[Value, Value]:
    """The two halves of the last axis of any expression, or its even and its odd columns."""
    if not packed.leaves:
        raise TypeError("a packed op needs an array that holds both halves, got a number")
    # A statistic of the whole row is the same for both halves.
    if any(a.kind in ROTATIONS or -1 not in a.axes for a in _collectives_in(packed)):
        raise TypeError(
            "a packed op cannot follow rope, or a reduction that leaves out the last axis, in one "
            "fused function; make two calls"
        )
    first, second = (_moved(packed, Half(_shaping(packed), n, interleaved)) for n in range(2))
    if first is packed:
        raise ValueError("a packed op needs a last axis of even length, but it was reduced to 1")
    return first, second


def _collectives_in(value: Value) -> list[Across]:
    return [across for leaf in members(value.leaves) if (across := value.graph.across(leaf))]


def splits(leaves: Sequence[Leaf], index: int | None) -> tuple[bool, ...]:
    """For each time that a leaf has been halved, whether that was into even and odd columns."""
    if index is None:
        return ()
    _, _, parent, placement = leaves[index]
    return splits(leaves, parent) + (
        (placement.interleaved,) if isinstance(placement, Half) else ()
    )


def _moved(value: Value, placement: Placement | Half) -> Value:
    """The same expression of leaves that read their arrays in another way."""
    graph = current()

    def read(leaf: int, kind: Kind) -> Value:
        return graph.read(graph.leaves[leaf]._replace(parent=leaf, placement=placement), kind)

    (placed,) = substituted([value], read, elementwise=True)
    graph.moved.append((value, placed))
    return placed


def _shaping(value: Value) -> int:
    """The leaves that decide its shape. A channel array beside its own target adds nothing.

    Leaving those out lets a chain of ops on one channel array read it as one leaf.
    """
    leaves, mask = value.graph.leaves, value.leaves
    for index in reversed(members(mask)):
        placement = leaves[index].placement
        if isinstance(placement, Placement) and placement.target and not placement.target & ~mask:
            mask &= ~(1 << index)
    return mask


class Shapes:
    """The shapes of a trace's leaves, for arrays of given shapes.

    The first ``checked`` leaves, by default all, are worked out at once, which raises any error.
    """

    def __init__(
        self, leaves: Sequence[Leaf], arrays: Sequence[Shape], checked: int | None = None
    ) -> None:
        self._leaves, self._arrays = leaves, arrays
        #: For a leaf that is placed or halved, the shape that it had until then.
        self._before: dict[int, Shape] = {}
        self._known: dict[int, Shape] = {}
        for index in range(len(leaves) if checked is None else checked):
            self.of_leaf(index)

    def of_leaf(self, index: int) -> Shape:
        if index not in self._known:
            self._known[index] = self._work_out(index)
        return self._known[index]

    def _work_out(self, index: int) -> Shape:
        array, name, _, placement = self._leaves[index]
        if placement is None:
            return () if array == NO_ARRAY else self._arrays[array]
        given = self.broadcast(placement[0])
        if isinstance(placement, Across):
            return _after(placement, given)
        if isinstance(placement, Half):
            if not given or given[-1] % 2:
                raise ValueError(
                    f"the last axis holds both gate and up, so its length must be even; "
                    f"{name} gives the shape {given}"
                )
            placed = (*given[:-1], given[-1] // 2)
        elif placement.is_exact:
            placed = _exactly_along(given, self.broadcast(placement.target), placement)
        else:
            target = self.broadcast(placement.target)
            placed = channel_shape(given, target, placement.axis, placement.label)
            if array == NO_ARRAY and placed != given:
                raise ValueError(
                    f"{name} comes from a reduction, so its shape {given} must broadcast to x's, "
                    f"{target}"
                )
        self._before[index] = given
        return placed

    def broadcast(self, mask: int) -> Shape:
        """The shape of an expression of the leaves in ``mask``."""
        shapes = [self.of_leaf(index) for index in members(mask)]
        result = []
        for axis in range(-max(map(len, shapes), default=0), 0):
            sizes = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
            if any(size != sizes[0] for size in sizes):
                listing = ", ".join(
                    f"{self._leaves[index].name} {self.of_leaf(index)}" for index in members(mask)
                )
                raise ValueError(
                    f"shapes do not broadcast: {listing}. Aligned from the right, sizes must be "
                    "equal or 1; reshape, or use ca.scale_shift(x, ..., axis=) for channel arrays"
                )
            result.append(sizes[0] if sizes else 1)
        return tuple(result)

    def walk(self, index: int, array: Walk, piece: int | None = None) -> Walk:
        """How leaf ``index`` walks through an array of its argument's shape.

        The bits of ``piece`` choose other halves than the leaf's own, the last halving lowest.
        """
        _, _, parent, placement = self._leaves[index]
        if parent is None:
            return array
        placed, given = self.of_leaf(index), self._before[index]
        if not isinstance(placement, Half):
            return reshaped(self.walk(parent, array, piece).broadcast_to(given), placed)
        which, rest = (placement.which, None) if piece is None else (piece % 2, piece // 2)
        _, (*outer, step), offset = self.walk(parent, array, rest).broadcast_to(given)
        start, step = (step, 2 * step) if placement.interleaved else (placed[-1] * step, step)
        return Walk(placed, (*outer, step), offset + which * start)

    def moves(self, index: int, array: Walk) -> list[Shape | slice]:
        """The reshapes, and the slices of the last axis, that give a leaf from a dense array."""
        _, _, parent, placement = self._leaves[index]
        if parent is None:
            return []
        moves, (shape, strides, _) = self.moves(parent, array), self.walk(index, array)
        if not isinstance(placement, Half):
            return [*moves, tuple(n if step else 1 for n, step in zip(shape, strides, strict=True))]
        if not self.walk(parent, array).broadcast_to(self._before[index]).strides[-1]:
            return moves
        which, size = placement.which, shape[-1]
        every_other = placement.interleaved
        return [
            *moves,
            slice(which, None, 2)
            if every_other
            else later(slice, which * size, (which + 1) * size),
        ]


def _exactly_along(given: Shape, target: Shape, placement: Placement) -> Shape:
    """``channel_shape`` for an array that may be neither flat nor broadcast."""
    axes = placement.axis
    assert isinstance(axes, tuple)
    if given != (wanted := tuple(target[axis] for axis in axes)):
        raise ValueError(
            f"{placement.label} has shape {given}, but must have shape {wanted}, which is the "
            f"logits' shape {target} without the axis of the classes; pass axis= if that is another"
        )
    return tuple(size if axis in axes else 1 for axis, size in enumerate(target, -len(target)))


def _after(across: Across, shape: Shape) -> Shape:
    """The shape of a collective of a value of ``shape``."""
    if across.kind == "classes":
        return shape
    if across.kind in ROTATIONS:
        if not shape or shape[-1] % 2:
            raise ValueError(
                f"rope turns pairs of columns, so the last axis must have an even length, got the "
                f"shape {shape}"
            )
        return shape
    numbered = list(enumerate(shape, -len(shape)))
    if across.needs_elements and any(axis in across.axes and not n for axis, n in numbered):
        raise ValueError(
            f"an empty axis has no maximum or minimum, and the shape {shape} is reduced over the "
            f"axes {across.axes}"
        )
    return tuple(1 if axis in across.axes else size for axis, size in numbered)


def channel_shape(given: Shape, target: Shape, axis: int | tuple[int, ...], label: str) -> Shape:
    """The shape of ``target``'s rank that a channel array stands for."""
    rank = len(target)
    # For a norm, (n,) in place of a weight is likely to be torch's `normalized_shape`.
    if math.prod(given) == 1 and not (given and isinstance(axis, tuple)):
        return (1,) * rank
    if len(given) == rank and all(g in (1, t) for g, t in zip(given, target, strict=True)):
        return given
    mismatch = f"{label} of shape {given} does not fit x of shape {target}"
    if isinstance(axis, tuple):
        placed = tuple(size if n in axis else 1 for n, size in enumerate(target, -rank))
        run, padded = tuple(target[n] for n in axis), (1,) * (rank - len(given)) + given
        if given in (run, _squeeze(run), (math.prod(run),)) or padded == placed:
            return placed
        raise ValueError(
            f"{mismatch}: pass an array of shape {run}, which the "
            f"reduced axes have, or one of rank {rank} that broadcasts to x"
        )
    if not -rank <= axis < rank:
        raise ValueError(f"{mismatch}: axis={shown(axis)} is out of range for {rank} dimensions")
    start = axis % rank
    runs = [target[start:stop] for stop in range(start + 1, rank + 1)]
    for run in runs:
        if _squeeze(given) in ((math.prod(run),), _squeeze(run)):
            return (1,) * start + run + (1,) * (rank - start - len(run))
    raise ValueError(
        f"{mismatch} at axis={axis}: pass one value, an array of rank {rank} that broadcasts to "
        f"x, or an array of shape {' or '.join(map(str, runs))}, flat or as shown"
    )


def _squeeze(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def reshaped(walk: Walk, shape: Shape) -> Walk:
    """Move axes of length 1 about, or split a flat array. Neither ever needs a copy."""
    steps = [step for size, step in zip(walk.shape, walk.strides, strict=True) if size != 1]
    sizes = _squeeze(shape)
    if len(steps) != len(sizes):
        steps = [steps[0] * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    remaining = iter(steps)
    return Walk(shape, tuple(0 if size == 1 else next(remaining) for size in shape), walk.offset)
