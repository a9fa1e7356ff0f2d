"""The recipe that a planner makes for a call, and the runner that carries it out.

A recipe holds all that can be decided from the arrays' shapes, strides and dtypes. What is left for
each call is the runner's work: check the addresses and the numbers, allocate, and launch.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from cudnn_act.arrays import overlap
from cudnn_act.arrays.base import Spec
from cudnn_act.backends.base import Backend, Launch, Task
from cudnn_act.calls.arguments import Arguments
from cudnn_act.calls.dispatch import Choice
from cudnn_act.devices.base import Device, Queue
from cudnn_act.support.caches import Memo
from cudnn_act.support.owner import Owner
from cudnn_act.support.sizes import later

#: Checks a call's numbers, such as ``alpha``, and turns them into a launch's scalar arguments.
Packer: TypeAlias = Callable[[Sequence[float]], object]


class Command(NamedTuple):
    """One kernel or cuDNN call of a recipe, before it is compiled."""

    backend: Backend
    task: Task
    scalars: Packer


class Recipe(NamedTuple):
    """The arrays of a call are numbered by *slot*: first those given, then those to allocate."""

    device: Device
    choice: Choice
    specs: list[Spec]
    #: The names of the given arrays, for errors.
    names: list[str]
    results: list[int]
    commands: list[Command]
    #: One per command. An empty call has no command, and one packer that only checks its numbers.
    packers: list[Packer]
    #: Whether the call returns a tuple.
    is_tuple: bool


def as_floats(numbers: Sequence[object]) -> bytes:
    """The numbers as doubles. As a key, this tells 0.0 from -0.0, which a tuple would not."""
    try:
        return struct.pack("d" * len(numbers), *numbers)
    except (OverflowError, struct.error):
        raise ValueError("an integer parameter is too large for a float; pass a float") from None


def evaluate(packers: Sequence[Packer], floats: bytes) -> list[object]:
    numbers = memoryview(floats).cast("d").tolist()
    return [pack(numbers) for pack in packers]


class Invariants:
    """What does not depend on sizes. The runners for all of a call's shapes share one of these."""

    def __init__(self, recipe: Recipe) -> None:
        self.device, self.names, self.packers = recipe.device, recipe.names, recipe.packers
        self.is_cudnn = recipe.choice.name == "cudnn"
        self.given = given = len(recipe.names)
        self.libraries = [spec.library for spec in recipe.specs]
        self.clients = self.libraries[:given]
        self.results, self.is_tuple = recipe.results, recipe.is_tuple
        #: For each ``out`` whose library must be told of a write: its slot, and what to call.
        self.written = [
            (slot, written)
            for slot in recipe.results
            if slot < given and (written := self.libraries[slot].written)
        ]
        self.is_replayable = given and all(x.constructor or x.reader for x in self.libraries)
        #: Each launch's scalar arguments, by the numbers that they were computed from.
        self.scalars: Memo[bytes, list[object]] = Memo(256)


def compiled(recipe: Recipe) -> Runner:
    hazards = list(_hazards(recipe.specs, [n for n in recipe.results if n < len(recipe.names)]))
    launches = [each.backend.prepare(each.task, recipe.device) for each in recipe.commands]
    return later(Runner, Invariants(recipe), recipe.specs, launches, hazards)


def _hazards(specs: Sequence[Spec], outs: Sequence[int]) -> Iterator[overlap.Hazard]:
    """For each ``out`` and each array before it, the distances at which the two could overlap."""
    for out in outs:
        overlap.refuse_if_it_overlaps_itself(specs[out])
        for other in range(out):
            if 0 not in specs[out].shape and 0 not in specs[other].shape:
                mine, theirs = overlap.extent(specs[out]), overlap.extent(specs[other])
                same = other not in outs and overlap.same_elements(specs[out], specs[other])
                yield overlap.Hazard(out, other, theirs[0] - mine[1], theirs[1] - mine[0], same)


class Runner:
    """A compiled recipe. It serves one call after another, so it holds no array itself."""

    __slots__ = ("_harmless", "hazards", "invariants", "launches", "missing", "specs")

    def __init__(
        self,
        invariants: Invariants,
        specs: list[Spec],
        launches: list[Launch],
        hazards: list[overlap.Hazard],
    ) -> None:
        self.invariants, self.specs = invariants, specs
        self.launches, self.hazards = launches, hazards
        #: The arrays to allocate: results that were not given, and scratch.
        self.missing = specs[invariants.given :]
        self._harmless: tuple[tuple[int, int, int], ...] = ()

    def check(self, arguments: Arguments) -> list[object]:
        """Refuse overlaps and bad numbers. Gives each launch's scalar arguments."""
        pointers, known = arguments.pointers, self.invariants.scalars
        for out, other, low, high, may_coincide in self.hazards:
            distance = pointers[out] - pointers[other]
            if low < distance < high and (distance or not may_coincide):
                self._check_interleaving(out, other, distance)
        floats = as_floats(arguments.numbers)
        return known.get(floats) or known.remember(
            floats, evaluate(self.invariants.packers, floats)
        )

    def launch(
        self,
        scalars: list[object],
        pointers: list[int],
        arrays: list[Any],
        stream: object,
        descriptor: Owner[int] | None,
    ) -> Any:
        """Run a call that has passed ``check``. cuDNN is given ``descriptor``, if there is one."""
        fixed = self.invariants
        if descriptor is not None and fixed.is_cudnn:
            scalars = [(descriptor, *each[1:]) for each in scalars if isinstance(each, tuple)]
        queue = fixed.device.submit(fixed.clients, arrays, stream)
        try:
            if self.missing:
                self._allocate(pointers, arrays, queue)
            for slot, written in fixed.written:
                written(arrays[slot])
            for launch, values in zip(self.launches, scalars):  # noqa: B905  # `strict` is slow
                launch(pointers, values, queue)
            for slot in fixed.results:
                if slot >= fixed.given and (hand_over := fixed.libraries[slot].hand_over):
                    arrays[slot] = hand_over(arrays[slot], queue)
        finally:
            queue.close()
        if not fixed.given:  # a call on numbers gives numbers
            arrays = [array[()] for array in arrays]
        if fixed.is_tuple:
            return tuple([arrays[slot] for slot in fixed.results])
        return arrays[fixed.results[0]]

    def bind(self, arguments: Arguments, stream: object) -> Callable[[object], None]:
        """Check and allocate now, which extends ``arguments``. The result launches on a stream."""
        fixed, pointers, arrays = self.invariants, arguments.pointers, arguments.arrays
        scalars = self.check(arguments)
        borrow, clients, given = fixed.device.borrow, fixed.clients, tuple(arrays)
        with borrow(clients, given, stream) as queue:
            self._allocate(pointers, arrays, queue)
            pairs = zip(self.launches, scalars, strict=False)
            steps = [launch.bind(pointers, values, queue) for launch, values in pairs]
        for slot in fixed.results:
            if written := fixed.libraries[slot].written:
                steps.insert(0, functools.partial(_report_write, written, arrays[slot]))

        def run(chosen: object) -> None:
            queue = borrow(clients, given, stream if chosen is None else chosen)
            try:
                for step in steps:
                    step(queue)
            finally:
                queue.close()

        return run

    def _allocate(self, pointers: list[int], arrays: list[object], queue: Queue) -> None:
        for spec in self.missing:
            pointer, array = spec.library.empty(spec, queue)
            pointers.append(pointer)
            arrays.append(array)

    def _check_interleaving(self, out: int, other: int, distance: int) -> None:
        """The two arrays' extents overlap. That is fine if their elements only alternate."""
        if (out, other, distance) in self._harmless:
            return
        if overlap.share_memory(self.specs[other], self.specs[out], distance):
            names = self.invariants.names
            raise ValueError(
                f"{names[out]} overlaps {names[other]}; out must be exactly an input or share no "
                "memory with the other arrays, so pass a copy of one of them"
            )
        self._harmless = ((out, other, distance), *self._harmless[:15])


def _report_write(written: Callable[[object], object], array: object, queue: Queue) -> None:
    written(array)
