"""Annotations that say what a built-in op's parameters are, and which values they accept."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeAlias

from cudnn_act.formula.graph import Value


class Domain(NamedTuple):
    """The numbers that a parameter accepts, after rounding to the arithmetic's precision."""

    wording: str
    accepts: Callable[[float], bool]


# A formula always receives a Value. `float` is in the union so that defaults type-check.
Finite: TypeAlias = Annotated[Value | float, Domain("finite", math.isfinite)]
NonZero: TypeAlias = Annotated[
    Value | float, Domain("finite and not 0", lambda value: math.isfinite(value) and value != 0)
]
NonNegative: TypeAlias = Annotated[Value | float, Domain("0 or more", lambda value: value >= 0)]
FiniteNonNegative: TypeAlias = Annotated[
    Value | float, Domain("finite and 0 or more", lambda value: 0 <= value < math.inf)
]
Bound: TypeAlias = Annotated[
    Value | float, Domain("a number or an infinity", lambda value: not math.isnan(value))
]

#: An array of integers, of which the formula receives the values as floats.
Labels: TypeAlias = Annotated[Value, "LABELS"]
#: An integer, or a number from 0 to 1, that selects a variant. The formula receives its value.
Integer: TypeAlias = Annotated[int, "INTEGER"]
Share: TypeAlias = Annotated[float, "SHARE"]
#: A bool array or a comparison.
Condition: TypeAlias = Annotated[Value, "CONDITION"]
#: May also be an 8-bit array, or what ``quantize`` gives.
Codes: TypeAlias = Annotated[Value | float, "CODES"]
#: One axis of the op's first argument, or several. The formula receives ``reductions.Axes``.
Axis: TypeAlias = Annotated[Any, "AXES"]
#: A NumPy or torch dtype, or a name.
DTypeLike: TypeAlias = Annotated[object, "DTYPE"]
