"""Taking the channel rules out of a call, so that it can be cut into blocks.

Those rules look at whole shapes, and one array may be laid along other axes in each of its uses.
Once every use is an argument of its own, of the result's rank, only broadcasting is left, and that
means the same on a block as on the whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cudnn_act.arrays.base import Shape, Spec, c_strides
from cudnn_act.calls.arguments import gather
from cudnn_act.calls.definition import Definition
from cudnn_act.calls.forward import Call
from cudnn_act.formula.channels import Window
from cudnn_act.formula.graph import Leaf, current, members
from cudnn_act.locks import BUILDING


class Separated(Definition):
    """A formula with one more parameter for each of its ``placements`` of a channel array."""

    def __init__(self, whole: Definition, placements: int) -> None:
        super().__init__(whole.formula)
        self._whole = whole
        self.names = (*whole.names, *(f"channel array {n}" for n in range(placements)))
        self.lone, self.native, self.static = whole.lone, whole.native, whole.static

    def inline(self, values: Sequence[Any]) -> Any:
        leaves = current().leaves
        given = len(leaves)
        result = self._whole.inline(values[: len(self._whole.names)])
        first = given - (len(self.names) - len(self._whole.names))
        leaves[given:] = [Leaf(first + n, leaf.name) for n, leaf in enumerate(leaves[given:])]
        return result


def uses(definition: Definition, values: Sequence[Any]) -> list[tuple[int, Shape | None]]:
    """What to pass for each array of the ``Separated`` call, in order.

    That is the position in ``values`` of the array to pass, and the shape to give it, or None
    where the formula does not read it.
    """
    arguments, _, _ = gather(definition, values)
    positions = [n for n, argument in enumerate(arguments) if isinstance(argument, Spec)]
    with BUILDING:
        call = Call(definition, arguments)
    # A result that depends on no array still takes its shape from the first.
    read = set(members(call.trace.result.leaves)) or set(call.floats[:1] or [0])
    found = []
    for index, leaf in enumerate(call.trace.graph.leaves[: call.trace.dy.attr]):
        shape = _reach(call, index, call.arrays[leaf.array].shape) if index in read else None
        found.append((positions[leaf.array], shape))
    return found


def _reach(call: Call, leaf: int, shape: Shape) -> Shape:
    """The result's shape, with 1 for each axis along which ``leaf`` repeats."""
    if 0 in call.shape:
        return call.shape
    window = call.shapes.window(leaf, Window(shape, c_strides(shape, 1))).broadcast_to(call.shape)
    return tuple(size if step else 1 for size, step in zip(*window, strict=True))
