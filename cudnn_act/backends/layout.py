"""A call's index space, reduced to as few axes as its arrays allow."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from cudnn_act.support.dtypes import DType
from cudnn_act.support.sizes import Shape

#: Arrays are transposed in square blocks if both sides have this length, and otherwise as skinny.
SQUARE_SIDE = 16
#: A skinny transposition only pays for rows of at least this length.
_LONG_ROW = 256


class Operand(NamedTuple):
    """An array as a kernel walks it: ``offset`` bytes into the call's array number ``slot``."""

    slot: int
    dtype: DType
    strides: Shape
    offset: int = 0
    #: The neighbouring elements that it has at each index; see ``interleaving.py``.
    width: int = 1

    @property
    def size(self) -> int:
        """The bytes at each index."""
        return self.dtype.size * self.width

    def shifted(self, offset: int) -> Operand:
        """The same walk, from this many bytes further on."""
        return self._replace(offset=self.offset + offset)

    def crosses(self, axis: int) -> bool:
        """Whether it is contiguous along ``axis``, and has gaps along the last one."""
        return self.width == 1 and self.strides[axis] == self.size < abs(self.strides[-1])


class Layout(NamedTuple):
    """Axes, outermost first, and three groups of operands with a stride in bytes for each axis.

    ``outputs`` get one element per index. ``sums`` get the total over the ``summed`` axes.
    """

    shape: Shape
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    sums: tuple[Operand, ...] = ()

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.inputs + self.outputs + self.sums

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def summed(self) -> tuple[bool, ...]:
        if not self.sums:
            return (False,) * len(self.shape)
        return tuple(step == 0 for step in self.sums[0].strides)

    @property
    def kept(self) -> int:
        """How many totals each of ``sums`` has."""
        return math.prod(n for n, summed in zip(self.shape, self.summed, strict=True) if not summed)

    @property
    def bytes(self) -> int:
        """The least memory traffic: every element of every operand once."""
        return sum(self.elements(o) * o.size for o in self.operands) if self.size else 0

    def elements(self, operand: Operand) -> int:
        return math.prod(n for n, step in zip(self.shape, operand.strides, strict=True) if step)

    @property
    def crossing(self) -> int | None:
        """An axis other than the last along which a full-size operand is contiguous, if any.

        That is how an NHWC array lies beside NCHW ones.
        """
        axes = range(len(self.shape) - 1)
        full = [o for o in self.inputs + self.outputs if self.elements(o) == self.size]
        return next((axis for o in full for axis in axes if o.crosses(axis)), None)

    def turned(self, rows: int, columns: int = -1) -> Layout:
        """The same work, with these two axes as the last."""
        last = [axis % len(self.shape) for axis in (rows, columns)]
        return self.permuted([n for n in range(len(self.shape)) if n not in last] + last)

    def permuted(self, order: Sequence[int]) -> Layout:
        """The same work, with its axes in this order."""
        moved = [o._replace(strides=tuple(o.strides[n] for n in order)) for o in self.operands]
        return _regroup(self, tuple(self.shape[n] for n in order), moved)

    @property
    def skinny(self) -> Layout | None:
        """The same work as a few long rows, if the crossing operands interleave those without gaps.

        That is how an RGB image in NHWC order lies beside the three planes of an NCHW one.
        """
        if (axis := self.crossing) is None:
            return None
        turned = self.turned(-1, axis) if self.shape[-1] < SQUARE_SIDE else self.turned(axis)
        rows, columns = turned.shape[-2:]
        if rows >= SQUARE_SIDE or columns < _LONG_ROW:
            return None
        gapless = [o.strides[-1] == rows * o.size for o in turned.operands if o.crosses(-2)]
        return turned if gapless and all(gapless) else None

    def is_fixed(self, operand: Operand) -> bool:
        """Whether the operand stays the same along the summed axes."""
        return not any(itertools.compress(operand.strides, self.summed))

    def is_dense(self, operand: Operand) -> bool:
        """Whether the operand's elements follow one another in the order of the index space."""
        return is_contiguous(self.shape, operand.strides, operand.size)


def is_contiguous(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    for size, step in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and step != itemsize:
            return False
        itemsize *= size
    return True


def collapse(layout: Layout) -> Layout:
    """The same work, walked in memory order, with neighbouring axes merged wherever all can."""
    shape, operands = layout.shape, layout.operands
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    if not axes or not layout.size:
        flat = [o._replace(strides=(o.size,)) for o in operands]
        return _regroup(layout, (layout.size,), flat)

    # Scattered writes cost more than scattered reads, so an output sets the order if there is one.
    guide = max((*layout.outputs, *layout.inputs, *layout.sums), key=layout.elements)
    axes.sort(key=lambda axis: -abs(guide.strides[axis]))
    offsets = [operand.offset for operand in operands]
    sizes: list[int] = []
    columns: list[list[int]] = []
    for axis in axes:
        size, steps = shape[axis], [operand.strides[axis] for operand in operands]
        if guide.strides[axis] < 0:
            offsets = [at + (size - 1) * step for at, step in zip(offsets, steps, strict=True)]
            steps = [-step for step in steps]
        if columns and columns[-1] == [step * size for step in steps]:
            sizes[-1], columns[-1] = sizes[-1] * size, steps
        else:
            sizes.append(size)
            columns.append(steps)
    rows = zip(operands, zip(*columns, strict=True), offsets, strict=True)
    moved = [operand._replace(strides=strides, offset=at) for operand, strides, at in rows]
    return _regroup(layout, tuple(sizes), moved)


def _regroup(layout: Layout, shape: Shape, operands: Sequence[Operand]) -> Layout:
    first, second = len(layout.inputs), len(layout.inputs) + len(layout.outputs)
    flat = tuple(operands)
    return Layout(shape, flat[:first], flat[first:second], flat[second:])
