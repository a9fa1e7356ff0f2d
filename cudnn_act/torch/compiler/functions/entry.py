"""The form of an entry in the table, and of the statements that an entry writes."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from cudnn_act.formula.graph import Real, Value, real, with_derivative
from cudnn_act.formula.reductions import Axes
from cudnn_act.support.dtypes import DType


class Objection(Exception):  # noqa: N818  # it is logged, and never reaches the user's code
    """Why a call or a region is left to torch."""


class Effect(enum.Enum):
    """What a call may do to memory."""

    #: Reads nothing but sizes.
    QUERY = enum.auto()
    #: Gives new memory, and keeps no hold on its arguments but for autograd.
    FRESH = enum.auto()
    #: Gives new memory, and may update an argument, as batch norm does its statistics.
    UPDATING = enum.auto()
    #: Writes nothing, but what it gives may be its argument's memory.
    VIEW = enum.auto()
    UNKNOWN = enum.auto()


class Family(enum.Enum):
    """The families of functions that the stages treat in a way of their own."""

    OTHER = enum.auto()
    #: A matrix product, a convolution or attention. Autocast casts its factors.
    PRODUCT = enum.auto()
    POOLING = enum.auto()
    #: Rearranges elements, and changes none.
    MOVE = enum.auto()
    CAST = enum.auto()
    #: These two give a tensor of bools: from floats, and from bools.
    COMPARISON = enum.auto()
    LOGIC = enum.auto()


class Saves(enum.Enum):
    """What torch's function keeps for the backward pass. Twins and regions both go by this."""

    NOTHING = enum.auto()
    INPUTS = enum.auto()
    RESULT = enum.auto()
    #: Its inputs, but in place its result.
    RESULT_IF_IN_PLACE = enum.auto()
    #: Each factor, if the other requires grad.
    FACTORS = enum.auto()
    #: For a quotient of two arguments: the divisor, and if that requires grad also the dividend.
    DIVISOR = enum.auto()
    #: The tensor of bools by which it selects.
    CONDITION = enum.auto()
    #: Its inputs and its result.
    BOTH = enum.auto()
    #: A value in between. A kernel needs the inputs in its place.
    INTERMEDIATE = enum.auto()

    def is_result(self, in_place: bool) -> bool:
        return self is Saves.RESULT or (in_place and self is Saves.RESULT_IF_IN_PLACE)


class Entry(NamedTuple):
    """One of torch's functions. A region can hold it if it has a ``formula`` or can ``expand``."""

    #: Computes it from traced values, with this library's ops. It has torch's parameters.
    formula: Callable[..., Any] | None = None
    saves: Saves = Saves.INPUTS
    #: Its time in torch on a CPU, as a multiple of that of a kernel which does it alone.
    cost: int = 1
    effect: Effect = Effect.FRESH
    family: Family = Family.OTHER
    #: Its other names in torch and in Python's ``operator``.
    aliases: tuple[str, ...] = ()
    #: For a call that is more than one statement of ``formula``. It takes an ``Expansion`` to fill
    #: in, and then torch's parameters. It may raise an ``Objection``.
    expand: Callable[..., object] | None = None
    #: For a product, the position and the name of each factor.
    factors: tuple[tuple[int, str], ...] = ()

    #: Takes a saved result and then the formula's arguments. Gives that result, with derivatives
    #: that do not read the input's value. Without this, a region saves the input in any case.
    by_result: Callable[..., Value] | None = None
    #: The name of a parameter that is only added to the rest, so that no derivative needs it.
    addend: str | None = None
    #: It reduces. Its result is small and costs a sweep, so it is saved and never computed again.
    is_statistic: bool = False

    #: It compares or rounds, so its operands must be exactly torch's, rounded to their dtype.
    is_exact: bool = False
    #: Takes a call's arguments, and gives those in which it has a pole or an end of its domain. All
    #: that leads to such an operand is rounded as in eager mode.
    edges: Callable[..., Sequence[object]] | None = None
    #: Whether torch's CPU kernel first rounds a number to the dtype of a 16-bit tensor. By default
    #: the exact functions do, and no others.
    cpu_rounds_numbers: bool | None = None
    #: Whether torch takes a bool for 0 or 1 in it.
    takes_bools: bool = True
    #: Whether one of its operands lies along an axis, in place of being broadcast.
    has_channels: bool = False

    @property
    def is_fusible(self) -> bool:
        return bool(self.formula or self.expand)

    @property
    def gives_bools(self) -> bool:
        return self.family in (Family.COMPARISON, Family.LOGIC)


@dataclass(frozen=True)
class ByResult:
    """An ``Entry.by_result``, for a function whose slope is ``slope(result, *numbers)``."""

    slope: Callable[..., Real]
    numbers: tuple[Real, ...] = ()

    def __call__(self, saved: Value, input: Value, *numbers: Real, **named: Real) -> Value:
        given = (*numbers, *named.values())
        rule = ByResult(self.slope, given + self.numbers[len(given) :])._partials
        return with_derivative(saved, rule, real(input), saved)

    def _partials(self, input: Value, saved: Value) -> tuple[Real, float]:
        return self.slope(self(saved, input), *map(real, self.numbers)), 0.0


@dataclass(frozen=True)
class Ref:
    """An earlier value, by its number."""

    number: int


class Statement(NamedTuple):
    """A call of one entry's formula."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: The dtypes to round its operands and its result to, if any.
    before: DType | None = None
    after: DType | None = None
    #: Whether ``before`` holds for its numbers too.
    rounds_numbers: bool = False

    @property
    def operands(self) -> list[int]:
        return [v.number for v in (*self.args, *self.kwargs.values()) if isinstance(v, Ref)]


@dataclass(eq=False, kw_only=True)
class Expansion:
    """What one call means for a kernel. Axes are counted from the last, which is -1."""

    #: The dtype that torch computes it for: its own, or for a comparison that of its operands.
    dtype: torch.dtype
    cost: int
    #: The last one gives the result. An operand is a node, or a ``Ref`` to an earlier statement.
    statements: list[Statement] = field(default_factory=list)
    #: The axes along which it reduces or rotates, and whether torch's result lacks them.
    axes: Axes = ()
    is_squeezed: bool = False
    #: A norm's weight, bias and running statistics.
    parameters: tuple[Node, ...] = ()
    #: The running statistics that it updates, each with its new value.
    updates: dict[Node, Ref] = field(default_factory=dict)
    #: A group norm sees the channel axis as two, of which the first has this length.
    groups: int | None = None
    #: Whether it is a norm with statistics for each channel, which takes several passes.
    is_channel_norm: bool = False
    #: Whether its second argument is the shape of ``axes``.
    is_given_its_shape: bool = False
    #: Whether torch takes its mix of dtypes only under autocast.
    needs_autocast: bool = False
    #: Whether torch may work on copies of its tensors, and so save those in their place.
    saves_copies: bool = False

    def emit(self, name: str, /, *args: object, **kwargs: object) -> Ref:
        self.statements.append(Statement(name, args, kwargs))
        return Ref(len(self.statements) - 1)
