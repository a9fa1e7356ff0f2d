"""Repeating a call that has been made before, at about half the cost.

The first call checks everything. If a later one has the same numbers, and arrays that look the same
at a glance, only its addresses can be new, so only overlaps are checked again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cudnn_act.arrays.base import Glance, View
from cudnn_act.calls.recipe import Recipe
from cudnn_act.locks import Memo

#: By exact type, for the kinds of array that have turned up.
_GLANCES: dict[type, Glance] = {}
_PLAIN = frozenset((float, int, str, type(None)))


def signature(values: Sequence[Any], out: Any, options: Any) -> tuple[Any, list[int]]:
    """What identifies a call but for its addresses, and those. None if a glance cannot tell."""
    key, pointers = [options], []
    for value in values:
        if type(value) in _PLAIN:
            key.append(value or (repr(value),))  # 0.0 and -0.0 are equal, but not the same
        elif (glance := _GLANCES.get(type(value))) is not None:
            key.append(glance[0](value))
            pointers.append(glance[2](value))
        else:
            return None, pointers
    if out is not None:
        if (glance := _GLANCES.get(type(out))) is None:
            return None, pointers
        key.append(glance[1](out))
        pointers.append(glance[2](out))
    return tuple(key), pointers


class Shortcut:
    """A recipe of one launch and one result, with its numbers in place."""

    __slots__ = ("_hazards", "_launch", "_library", "_queue", "_recipe", "_result", "_scalars")

    def __init__(self, recipe: Recipe, scalars: Any) -> None:
        ((slot, self._library, _),) = recipe.results
        (self._launch,) = recipe.launches()
        self._recipe = recipe
        self._scalars = scalars
        self._hazards = recipe.hazards
        self._queue = recipe.device.ready
        self._result = recipe.slots.specs[slot]

    def run(self, pointers: list[int], out: Any, stream: object, native: Any) -> Any:
        """The result, or None if this call needs ordering or another device and has not run."""
        if (queue := self._queue(self._library, stream)) is None:
            return None
        for target, other, low, high in self._hazards:
            if low < (distance := pointers[target] - pointers[other]) < high:
                self._recipe.check_overlap(target, other, distance)
        if out is None:
            pointer, _, out = self._library.empty(self._result, queue)
            pointers.append(pointer)
        own = native is not None and self._recipe.choice[0] == "cudnn"
        self._launch(pointers, native if own else self._scalars, queue)
        return out


class Shortcuts(Memo[object, Shortcut]):
    def learn(
        self, key: object, pointers: list[int], recipe: Recipe, views: list[View], numbers: Any
    ) -> None:
        """Note a call that has just run. Without a key, note the kinds of its arrays."""
        if key is None:
            for _, spec, _ in views:
                if glance := spec.library.glance:
                    _GLANCES[glance.type] = glance
        # An array that had to be converted was read at another address than its own.
        elif views and len(recipe.steps) == 1 and pointers == [view.pointer for view in views]:
            (scalars,) = recipe.check(pointers, numbers)
            self.remember(key, Shortcut(recipe, scalars))
