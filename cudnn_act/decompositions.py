"""Finding the activations that a model spells out, however it orders their sums and products.

Each has the form ``p(x) + q(x) * f(r)``, for polynomials ``p`` and ``q``, one function ``f``, and
an ``r`` of the same form. So a graph's values are multiplied out into that form, and the
coefficients are compared. The compile backend and the ONNX rewriter both describe their graphs to
this module, and each decides for itself whether a match may be replaced.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from cudnn_act import ops
from cudnn_act.op import Op

#: The irrational and recurring numbers in the formulas below, which no dtype holds exactly.
_ROOT_HALF, _GELU_LINEAR, _GELU_CUBIC = math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715
INEXACT_NUMBERS = (math.sqrt(2), _ROOT_HALF, _GELU_LINEAR, _GELU_CUBIC, 1 / 6)

#: No activation needs more terms or a longer chain of equations. Limits keep the search linear.
_MOST_TERMS = 4
_MOST_DEPTH = 16


class Equation(NamedTuple):
    """``result = name(*operands)``. A graph's values may be any hashable objects.

    The name is ``add``, ``mul``, ``div``, ``pow`` or ``square``, or else that of an elementwise
    function of one operand, with torch's meaning and defaults.
    """

    result: Any
    name: str
    operands: Sequence[Any]


class Activation(NamedTuple):
    """The finding that ``result`` equals ``op(x, *parameters)``."""

    result: Any
    op: Op
    x: Any
    parameters: tuple[Any, ...]


class _Polynomial(NamedTuple):
    #: Coefficients, by the powers of ``x`` and of the function's value.
    terms: dict[tuple[int, int], float]
    #: The function's name and argument.
    function: tuple[str, _Polynomial] | None = None

    def agrees(self, other: _Polynomial, tolerance: float) -> bool:
        if self.terms.keys() != other.terms.keys():
            return False
        if self.function and other.function:
            (name, inner), (other_name, other_inner) = self.function, other.function
            if name != other_name or not inner.agrees(other_inner, tolerance):
                return False
        pairs = ((value, other.terms[key]) for key, value in self.terms.items())
        return all(math.isclose(a, b, rel_tol=tolerance) for a, b in pairs)


def _constant(number: float) -> _Polynomial:
    return _Polynomial({(0, 0): number})


def _line(slope: float) -> _Polynomial:
    return _Polynomial({(1, 0): slope})


def _applied(name: str, argument: _Polynomial, factor: float = 1.0) -> _Polynomial:
    """``factor * name(argument)``"""
    return _Polynomial({(0, 1): factor}, (name, argument))


def _gated(name: str, argument: _Polynomial, factor: float = 1.0) -> _Polynomial:
    """``factor * x * name(argument)``"""
    return _Polynomial({(1, 1): factor}, (name, argument))


_X = _line(1.0)
_HALVES = {(1, 0): 0.5, (1, 1): 0.5}
_CUBIC = _Polynomial({(1, 0): _GELU_LINEAR, (3, 0): _GELU_LINEAR * _GELU_CUBIC})
_X_PLUS_THREE = _Polynomial({(1, 0): 1.0, (0, 0): 3.0})
_ABS_PLUS_ONE = _Polynomial({(0, 1): 1.0, (0, 0): 1.0}, ("abs", _X))

#: An op's formula, the op and its parameters.
_Candidate = tuple[_Polynomial, Op, tuple[Any, ...]]
#: The activations that have no free parameter, by the name of their outermost function.
_CANDIDATES: dict[str, list[_Candidate]] = {
    "erf": [(_Polynomial(_HALVES, ("erf", _line(_ROOT_HALF))), ops.gelu, ())],
    "hardsigmoid": [(_gated("hardsigmoid", _X), ops.hardswish, ())],
    "reciprocal": [(_gated("reciprocal", _ABS_PLUS_ONE), ops.softsign, ())],
    "relu6": [(_gated("relu6", _X_PLUS_THREE, 1 / 6), ops.hardswish, ())],
    "sigmoid": [
        (_gated("sigmoid", _X), ops.silu, ()),
        (_gated("sigmoid", _line(1.702)), ops.quick_gelu, ()),
    ],
    "tanh": [
        (_Polynomial(_HALVES, ("tanh", _CUBIC)), ops.gelu, ("tanh",)),
        (_gated("tanh", _applied("softplus", _X)), ops.mish, ()),
    ],
}


def _recognised(polynomial: _Polynomial, tolerance: float) -> _Candidate | None:
    if polynomial.function is None:
        return None
    name, argument = polynomial.function
    candidates = list(_CANDIDATES.get(name, []))
    slope = argument.terms.get((1, 0), math.nan)
    if name == "sigmoid" and math.isfinite(slope):
        candidates.append((_gated(name, _line(slope)), ops.swish, (slope,)))
    if name == "elu" and 0 < slope < math.inf:  # a negative slope would bend the other half of x
        candidates.append((_applied(name, _line(slope), 1 / slope), ops.celu, (1 / slope,)))
    for candidate in candidates:
        if polynomial.agrees(candidate[0], tolerance):
            return candidate
    return None


def _combined(
    a: _Polynomial, b: _Polynomial, terms: Iterable[tuple[tuple[int, int], float]]
) -> _Polynomial | None:
    total: dict[tuple[int, int], float] = {}
    for key, value in terms:
        total[key] = total.get(key, 0.0) + value
    if len(total) > _MOST_TERMS or (a.function and b.function and a.function != b.function):
        return None
    return _Polynomial(total, a.function or b.function)


def _product(a: _Polynomial | None, b: _Polynomial) -> _Polynomial | None:
    if a is None:
        return None
    pairs = [(m, n) for m in a.terms.items() for n in b.terms.items()]
    return _combined(a, b, [((i + k, j + n), u * v) for ((i, j), u), ((k, n), v) in pairs])


def _multiplied_out(name: str, operands: Sequence[_Polynomial]) -> _Polynomial | None:
    if len(operands) == 1:
        (a,) = operands
        return _product(a, a) if name == "square" else _applied(name, a)
    if len(operands) != 2:
        return None
    a, b = operands
    number = b.terms.get((0, 0)) if len(b.terms) == 1 else None
    if name == "add":
        return _combined(a, b, [*a.terms.items(), *b.terms.items()])
    if name == "div":
        return _product(a, _constant(1 / number) if number else _applied("reciprocal", b))
    if name == "pow" and number in (2, 3):
        return _product(_product(a, a), a) if number == 3 else _product(a, a)
    return _product(a, b) if name == "mul" else None


class _Expanded(NamedTuple):
    """A value as a polynomial in some ``x``, which lies ``depth`` equations before it."""

    polynomial: _Polynomial
    depth: int


_ITSELF = _Expanded(_X, 0)


def _expanded(name: str, operands: Sequence[Any]) -> _Expanded | None:
    """``operands`` has None for each one that has no expansion in this ``x``."""
    if None in operands:
        return None
    polynomials, depths = zip(*operands, strict=True)
    depth = 1 + max(depths)
    polynomial = _multiplied_out(name, polynomials) if depth <= _MOST_DEPTH else None
    return polynomial and _Expanded(polynomial, depth)


def activations(
    equations: Iterable[Equation], number_of: Callable[[Any], float | None], tolerance: float
) -> Iterator[Activation]:
    """The activations among ``equations``, which come in the order of their computation.

    ``number_of`` gives the number that an operand always is, or None. ``tolerance`` is relative,
    and applies to each coefficient. Where a result is an activation of several values, as of both
    ``x`` and ``x * 1``, the earliest of them comes first.
    """
    # For each value, its expansions by their x. Every value is also an x itself.
    known: dict[Any, dict[Any, _Expanded]] = {}
    # For each operand that is a number, its expansion in any other x.
    numbers: dict[Any, _Expanded] = {}
    for result, name, operands in equations:
        xs: dict[Any, _Expanded] = {}
        for operand in operands:
            if operand not in known:
                known[operand] = {operand: _ITSELF}
                if (number := number_of(operand)) is not None:
                    numbers[operand] = _Expanded(_constant(number), 0)
            xs |= known[operand]
        found = {}
        for x in xs:
            parts = [known[each].get(x) or numbers.get(each) for each in operands]
            if expansion := _expanded(name, parts):
                found[x] = expansion
        known[result] = found | {result: _ITSELF}
        if len(operands) == 2:  # a function alone is already one op
            for x in sorted(found, key=lambda x: -found[x].depth):
                if candidate := _recognised(found[x].polynomial, tolerance):
                    _, op, parameters = candidate
                    yield Activation(result, op, x, parameters)
