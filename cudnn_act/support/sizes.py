"""Doing a computation on sizes once, for all the sizes that it would treat alike.

Planning a call is mostly decisions, and a new sequence length changes none of them. So the planner
is run once on ``Size`` objects, which behave as integers and write down what is done with them.
That gives a short function of the sizes: it checks that every comparison still comes out the same
way, and then repeats only the arithmetic. The planner needs no second, faster copy of its rules.

A ``Size`` cannot be hashed or turned into an ``int``, so nothing can depend on one unnoticed.
Work that needs real integers, such as filling a table, is handed to ``later``.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import ParamSpec, TypeAlias, TypeVar, cast

Shape: TypeAlias = tuple[int, ...]

P = ParamSpec("P")
T = TypeVar("T")

_recording: ContextVar[_Recorder | None] = ContextVar("recorder", default=None)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def fixed(size: int) -> int:
    """A real integer. Within ``generalise``, the result then only holds for this value of it."""
    if isinstance(size, Size):
        size.recorder.require(f"{size.recorder.text(size)} == {size.value}")
        return size.value
    return size


def generalise(
    compute: Callable[[list[int]], T], example: Sequence[int], varying: Sequence[bool]
) -> Callable[[Sequence[int]], T | None]:
    """``compute``, for numbers that differ from ``example`` only where ``varying`` says.

    The result gives None for numbers on which ``compute`` would decide anything differently.
    """
    recorder, names = _Recorder(), [f"n{place}" for place in range(len(example))]
    recorder.lines.append(f"[{', '.join(names)}] = numbers")
    sizes: dict[int, Size] = {}
    arguments: list[object] = []
    for name, value, varies in zip(names, example, varying, strict=True):
        # Equal numbers are one size, which makes most comparisons between them trivial.
        size = sizes.setdefault(value, Size(recorder, value, name)) if varies else value
        recorder.require(f"{name} == {recorder.text(size)}", recorder.text(size) != name)
        arguments.append(size)
    token = _recording.set(recorder)
    try:
        result = recorder.text(compute(cast("list[int]", arguments)))
    finally:
        _recording.reset(token)
    # The text holds nothing but operators, integers and names that were made up here.
    body = "\n  ".join([*recorder.lines, *recorder.postponed, f"return {result}"])
    exec(f"def repeat(numbers):\n  {body}", recorder.constants)
    return cast("Callable[[Sequence[int]], T | None]", recorder.constants["repeat"])


def later(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """``function(*args)``. Within ``generalise`` that is put off until the sizes are integers.

    Sizes may be nested in tuples and lists. The result may only be returned or passed to ``later``.
    """
    recorder = _recording.get()
    if recorder is None or not _varies(args):
        return function(*args, **kwargs)
    assert not kwargs
    call = f"{recorder.text(function)}({', '.join(map(recorder.text, args))})"
    name = f"r{len(recorder.postponed)}"
    recorder.postponed.append(f"{name} = {call}")
    return cast("T", _Unknown(name))


class _Unknown:
    """A value that the recorder only has when it runs."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, name: str) -> None:
        self.name = name


def _varies(value: object) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_varies, value))
    return isinstance(value, _Unknown)


class _Recorder:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.postponed: list[str] = []
        self.constants: dict[str, object] = {"new": tuple.__new__}
        self.sizes: dict[tuple[object, ...], Size] = {}
        self._required: set[str] = set()

    def require(self, condition: str, matters: bool = True) -> None:
        if matters and condition not in self._required:
            self._required.add(condition)
            self.lines.append(f"if not ({condition}): return None")

    def text(self, value: object) -> str:
        """An expression for ``value``. Arithmetic is written down when it is first needed."""
        if isinstance(value, Size) and value.pending:
            (form, operands), value.pending = value.pending, None
            self.lines.append(f"{value.name} = {form.format(*map(self.text, operands))}")
        if isinstance(value, _Unknown):
            return value.name
        if type(value) is int:
            return f"({value})"
        if isinstance(value, tuple | list) and _varies(value):
            items = "".join(f"{self.text(item)}, " for item in value)
            if type(value) in (tuple, list):
                return f"({items})" if type(value) is tuple else f"[{items}]"
            return f"new({self.text(type(value))}, ({items}))"
        self.constants[name := f"c{len(self.constants)}"] = value
        return name


def _value(number: Size | int) -> int:
    return number.value if isinstance(number, Size) else number


def _arithmetic(
    symbol: str, function: Callable[[int, int], int], *, swapped: bool = False
) -> Callable[[Size, Size | int], Size | int]:
    neutral = (
        {"+": 0, "*": 1}.get(symbol) if swapped else {"+": 0, "-": 0, "*": 1, "//": 1}.get(symbol)
    )

    def method(self: Size, other: Size | int) -> Size | int:
        if not isinstance(other, Size):
            other = operator.index(other)  # a float or a sequence is a mistake
            if other == neutral:
                return self
        a, b = (other, self) if swapped else (self, other)
        return self.derive(f"{{}} {symbol} {{}}", function(_value(a), _value(b)), a, b)

    return method


def _comparison(
    symbol: str, function: Callable[[int, int], bool]
) -> Callable[[Size, object], bool]:
    def method(self: Size, other: object) -> bool:
        if not isinstance(other, Size | int):
            return cast("bool", NotImplemented)
        outcome, text = function(self.value, _value(other)), self.recorder.text
        condition = f"{text(self)} {symbol} {text(other)}"
        self.recorder.require(condition if outcome else f"not {condition}", other is not self)
        return outcome

    return method


class Size(_Unknown):
    """An integer whose uses are recorded. ``value`` is what it is in the example."""

    def __init__(self, recorder: _Recorder, value: int, name: str) -> None:
        super().__init__(name)
        self.recorder = recorder
        self.value = value
        #: The expression and operands that give it, until the recorder has a line for it.
        self.pending: tuple[str, tuple[Size | int, ...]] | None = None

    def derive(self, form: str, value: int, *operands: Size | int) -> Size:
        known = self.recorder.sizes
        key = (form, *(each.name if isinstance(each, Size) else each for each in operands))
        if key not in known:
            known[key] = Size(self.recorder, value, f"v{len(known)}")
            known[key].pending = form, operands
        return known[key]

    __add__, __radd__ = (_arithmetic("+", operator.add, swapped=s) for s in (False, True))
    __sub__, __rsub__ = (_arithmetic("-", operator.sub, swapped=s) for s in (False, True))
    __mul__, __rmul__ = (_arithmetic("*", operator.mul, swapped=s) for s in (False, True))
    __mod__, __rmod__ = (_arithmetic("%", operator.mod, swapped=s) for s in (False, True))
    __lshift__, __rlshift__ = (_arithmetic("<<", operator.lshift, swapped=s) for s in (False, True))
    __floordiv__ = _arithmetic("//", operator.floordiv)
    __rfloordiv__ = _arithmetic("//", operator.floordiv, swapped=True)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __neg__(self) -> Size:
        return self.derive("-{}", -self.value, self)

    def __abs__(self) -> Size:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return self != 0

    def bit_length(self) -> Size:
        return self.derive("{}.bit_length()", self.value.bit_length(), self)

    def __repr__(self) -> str:
        return repr(self.value)
