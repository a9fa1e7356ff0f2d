"""Shapes: NumPy broadcasting, channel arrays laid along an input's axes, and packed halves.

A trace knows no shapes. It only records placements, which ``Shapes`` works out for each call.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from cudnn_act.formula.graph import Half, Leaf, Placement, Value, current, members, substituted
from cudnn_act.formula.primitives import Kind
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
        raise TypeError(f"axis must be an integer, got {axis!r}")
    return _moved(
        channels, Placement(_shaping(channels), _shaping(target), operator.index(axis), label)
    )


def halves(packed: Value, interleaved: bool) -> tuple[Value, Value]:
    """The two halves of the last axis of any expression, or its even and its odd columns."""
    if not packed.leaves:
        raise TypeError("a packed op needs an array that holds both halves, got a number")
    first, second = (_moved(packed, Half(_shaping(packed), n, interleaved)) for n in range(2))
    return first, second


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

    (placed,) = substituted([value], read)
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
    """The shape of every leaf of a trace, for arrays of given shapes."""

    def __init__(self, leaves: Sequence[Leaf], arrays: Sequence[Shape]) -> None:
        self._leaves = leaves
        self._moves: dict[int, tuple[Shape, Shape]] = {}
        self.of_leaf: list[Shape] = []
        for index, leaf in enumerate(leaves):
            if leaf.placement is None:
                self.of_leaf.append(arrays[leaf.array])
            elif isinstance(leaf.placement, Half):
                given = self.broadcast(leaf.placement.whole)
                if not given or given[-1] % 2:
                    raise ValueError(
                        f"the last axis holds both gate and up, so its length must be even; "
                        f"{leaf.name} gives the shape {given}"
                    )
                self._moves[index] = given, (*given[:-1], given[-1] // 2)
                self.of_leaf.append(self._moves[index][1])
            else:
                channels, target, axis, label = leaf.placement
                given = self.broadcast(channels)
                placed = channel_shape(given, self.broadcast(target), axis, label)
                self._moves[index] = given, placed
                self.of_leaf.append(placed)

    def broadcast(self, mask: int) -> Shape:
        """The shape of an expression of the leaves in ``mask``."""
        shapes = [self.of_leaf[index] for index in members(mask)]
        result = []
        for axis in range(-max(map(len, shapes), default=0), 0):
            sizes = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
            if any(size != sizes[0] for size in sizes):
                listing = ", ".join(
                    f"{self._leaves[index].name} {self.of_leaf[index]}" for index in members(mask)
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
        given, placed = self._moves[index]
        if not isinstance(placement, Half):
            return _reshape(self.walk(parent, array, piece).broadcast_to(given), placed)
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
        if not self.walk(parent, array).broadcast_to(self._moves[index][0]).strides[-1]:
            return moves
        which, size = placement.which, shape[-1]
        every_other = placement.interleaved
        return [
            *moves,
            slice(which, None, 2)
            if every_other
            else later(slice, which * size, (which + 1) * size),
        ]


def channel_shape(given: Shape, target: Shape, axis: int, label: str) -> Shape:
    """The shape of ``target``'s rank that a channel array stands for."""
    rank = len(target)
    if math.prod(given) == 1:
        return (1,) * rank
    if len(given) == rank and all(g in (1, t) for g, t in zip(given, target, strict=True)):
        return given
    mismatch = f"{label} of shape {given} does not fit x of shape {target}"
    if not -rank <= axis < rank:
        raise ValueError(f"{mismatch}: axis={axis} is out of range for {rank} dimensions")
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


def _reshape(walk: Walk, shape: Shape) -> Walk:
    """Move axes of length 1 about, or split a flat array. Neither ever needs a copy."""
    steps = [step for size, step in zip(walk.shape, walk.strides, strict=True) if size != 1]
    sizes = _squeeze(shape)
    if len(steps) != len(sizes):
        steps = [steps[0] * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    remaining = iter(steps)
    return Walk(shape, tuple(0 if size == 1 else next(remaining) for size in shape), walk.offset)
