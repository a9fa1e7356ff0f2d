"""A request, and the recipe for it: all that is decided before addresses and numbers are known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from cudnn_act.arrays.base import Spec
from cudnn_act.backends.base import Backend, Task
from cudnn_act.calls.dispatch import Choice
from cudnn_act.devices.base import Device

#: Checks a call's numbers, and turns them into what a launch takes.
Packer: TypeAlias = Callable[[Sequence[float]], object]


class Request(NamedTuple):
    """What a call asks of a formula, apart from its arguments."""

    backend: object = None
    #: The inputs whose gradients are wanted, None meaning the first. It is empty for the result.
    wrt: tuple[str | None, ...] = ()
    #: Set for a blend, whose factors are the last two numbers. It says whether ``out`` is read.
    blend: bool | None = None
    #: ``out``, or for gradients ``dy``, is a tuple with an array or None for each result.
    tuples: bool = False
    #: Nothing will run, so the backend may be absent or belong to another device.
    dry: bool = False
    #: ELU's alpha, in a request for a gradient that cuDNN might take. Its value decides that.
    alpha: float | None = None


class Step(NamedTuple):
    """One launch."""

    backend: Backend
    task: Task
    scalars: Packer


class Recipe(NamedTuple):
    """The arrays of a call are numbered by *slot*: first those given, then those to allocate."""

    device: Device
    choice: Choice
    specs: list[Spec]
    #: Those of the given arrays.
    names: list[str]
    results: list[int]
    steps: list[Step]
    #: Those of the steps, and one more if no step would check the numbers.
    packers: list[Packer]
    #: Whether the formula returns a tuple.
    is_tuple: bool
