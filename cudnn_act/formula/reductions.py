"""Recording sums, maxima and rotations, and knowing along which axes a value varies.

Axes are counted from the last, which is -1. So they keep their meaning when a value is broadcast,
or when a framework puts a batch axis in front.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from cudnn_act.errors import shown
from cudnn_act.formula.graph import (
    Across,
    ArrayAsAxisError,
    Value,
    across_of,
    alias,
    collective,
    current,
    members,
    real,
    where,
)
from cudnn_act.formula.nodes import Input
from cudnn_act.formula.primitives import REDUCTIONS
from cudnn_act.support.sizes import Shape

Axes: TypeAlias = tuple[int, ...]

#: No array has more axes than this, so a longer list of them is refused without being read.
MOST_AXES = 64

_NO_AXES = Across(0, (), "sum")


@dataclass(frozen=True)
class AxisTuple:
    """A tuple of axes as a call's argument. A plain tuple of numbers would be read as an array."""

    axes: Axes

    def __repr__(self) -> str:
        return repr(self.axes)


def axes_of(x: Value, axis: Any, label: str) -> Axes:
    """What a caller gave as ``axis=`` for ``x``: one integer, several, or None for all."""
    graph = current()
    rank = graph.rank(x.leaves)
    if isinstance(axis, Value) and isinstance(axis.op, Input):
        rule = "an axis must be an integer or a tuple of integers"
        raise ArrayAsAxisError(graph.leaves[axis.op.leaf].array, rule)
    axis = axis.axes if isinstance(axis, AxisTuple) else axis
    axis = range(rank) if axis is None else axis
    given = axis[: MOST_AXES + 1] if isinstance(axis, tuple | list | range) else [axis]
    if len(given) > MOST_AXES:
        raise ValueError(f"{label} names more than {MOST_AXES} axes, of an array with {rank}")
    if any(isinstance(each, bool) or not hasattr(each, "__index__") for each in given):
        raise TypeError(f"{label} must be an integer or a tuple of integers, got {shown(axis)}")
    numbers = tuple(map(operator.index, given))
    for number in numbers:
        if not -rank <= number < rank:
            raise ValueError(
                f"{label} {shown(number)} is out of range for an array with {rank} axes"
            )
    axes = tuple(sorted({number % rank - rank for number in numbers}))
    if len(axes) < len(numbers):
        raise ValueError(f"{label} names an axis twice, in {numbers} for {rank} axes")
    return axes


def total(x: Value, axes: Axes) -> Value:
    return collective(x, Across(x.leaves, axes, "sum"))


def count(x: Value, axes: Axes) -> Value:
    """The number of elements in each total: a sum of ones, which the planner makes a number."""
    return total(alias(real(1.0), x), axes)


def sampled_mean(x: Value, axes: Axes) -> Value:
    """An estimate of the mean from a sample of the elements, which takes no pass over ``x``."""
    across = Across(x.leaves, axes, "sum", is_sampled=True)
    return collective(x * (1 / collective(alias(real(1.0), x), across)), across)


def largest(x: Value, axes: Axes, *, needs_elements: bool = False) -> Value:
    """The maximum, or NaN if any element is. That of no elements is ``-inf``.

    Backends may compare in any order, so where zeros of both signs tie it may be either.
    """
    return collective(x, Across(x.leaves, axes, "max", needs_elements))


def ties(maximum: Value) -> Value:
    """How many elements have the value of a result of ``largest``. It is NaN if that is."""
    (x,), across = maximum.args, across_of(maximum)
    assert across is not None
    return total(where(x < maximum, 0.0, where(x == maximum, 1.0, math.nan)), across.axes)


def rotated(x: Value, interleaved: bool) -> Value:
    """``(-b, a)`` for the halves ``(a, b)`` of the last axis, or for each pair of its columns."""
    kind = "rotate_pairs" if interleaved else "rotate_halves"
    return collective(x, Across(x.leaves, (-1,), kind))


def classes(labels: Value, logits: Value, axis: int, ignore_index: int) -> Value:
    """Each logit's class: 0, 1, 2 and so on along ``axis``.

    It takes the labels only so that the host can check them against the number of classes.
    """
    both = alias(labels, logits)
    return collective(both, Across(both.leaves, (axis,), "classes", ignore_index=ignore_index))


def is_statistic(value: Value) -> bool:
    """Whether it is computed from the results of reductions alone."""
    found = list(map(value.graph.across, members(value.leaves)))
    return bool(found) and all(across and across.kind in REDUCTIONS for across in found)


def spanned(shape: Shape) -> frozenset[int]:
    """The axes of a shape that are not broadcast."""
    return frozenset(axis for axis, size in enumerate(shape, -len(shape)) if size != 1)


class Spans:
    """The axes that each value spans, given those of the leaves that read arrays.

    That is all that a gradient has to know of shapes. Each of ``seeds`` is a result and its dy.
    """

    def __init__(
        self, of_leaf: Mapping[int, frozenset[int]], seeds: Iterable[tuple[Value, Value]]
    ) -> None:
        self._graph, self._of_leaf = current(), dict(of_leaf)
        self._gone: dict[int, frozenset[int]] = {}
        for result, dy in seeds:
            self._of_leaf |= dict.fromkeys(members(dy.leaves), self.of(result))

    def of(self, value: Value) -> frozenset[int]:
        return self._of(value.leaves)

    def _of(self, leaves: int) -> frozenset[int]:
        for leaf in members(leaves):
            if leaf not in self._of_leaf and (across := self._graph.across(leaf)):
                gone = across.axes if across.kind in REDUCTIONS else ()
                self._of_leaf[leaf] = self._of(across.operand).difference(gone)
        return frozenset().union(*(self._of_leaf.get(leaf, ()) for leaf in members(leaves)))

    def summed(self, value: Value, kept: frozenset[int]) -> Value:
        """``value``, summed over each of its axes that is not ``kept``.

        A row kernel can sum along a row or across rows, but not both in one reduction. So the sum
        is split in two. The rows are those of the formula's first collective.
        """
        collectives = filter(None, map(self._graph.across, range(len(self._graph.leaves))))
        spans = self.of(value)
        axes, row = spans - kept, spans.intersection(next(collectives, _NO_AXES).axes)
        first = row if row <= axes else axes - row
        for step in filter(None, (first, axes - first)):
            value = total(value, tuple(sorted(step)))
        return value

    def reduced_in(self, value: Value) -> frozenset[int]:
        """The axes that a value lacks because a reduction has removed them."""
        return self._reduced(value.leaves) - self.of(value)

    def _reduced(self, leaves: int) -> frozenset[int]:
        for leaf in members(leaves):
            if leaf not in self._gone and (across := self._graph.across(leaf)):
                self._gone[leaf] = self._reduced(across.operand).union(across.axes)
        return frozenset().union(*(self._gone.get(leaf, ()) for leaf in members(leaves)))
