"""Finding the activations that a model spells out, however it orders their sums and products.

Each has the form ``p(x) + q(x) * f(r)``, for polynomials ``p`` and ``q``, one function ``f``, and
an ``r`` of the same form. So statements are multiplied out into it, and the coefficients compared.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cudnn_act import ops
from cudnn_act.op import Op
from cudnn_act.torch.compiler.effects import OWN
from cudnn_act.torch.compiler.region_formula import Ref, Statement
from cudnn_act.torch.operators import key_for

_FUNCTIONS = ("elu", "erf", "sigmoid", "softplus", "tanh")
_MOST_TERMS = 4


class _Polynomial(NamedTuple):
    #: Coefficients, by the powers of ``x`` and of the function's value.
    terms: dict[tuple[int, int], float]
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


_X = _Polynomial({(1, 0): 1.0})


def _constant(number: float) -> _Polynomial:
    return _Polynomial({(0, 0): number})


def _combined(
    a: _Polynomial, b: _Polynomial, terms: Sequence[tuple[tuple[int, int], float]]
) -> _Polynomial | None:
    total: dict[tuple[int, int], float] = collections.defaultdict(float)
    for key, value in terms:
        total[key] += value
    if len(total) > _MOST_TERMS or (a.function and b.function and a.function != b.function):
        return None
    return _Polynomial(dict(total), a.function or b.function)


def _product(a: _Polynomial | None, b: _Polynomial | None) -> _Polynomial | None:
    if a is None or b is None:
        return None
    pairs = [(m, n) for m in a.terms.items() for n in b.terms.items()]
    return _combined(a, b, [((i + k, j + n), u * v) for ((i, j), u), ((k, n), v) in pairs])


def _polynomial_of(statement: Statement, known: dict[int, _Polynomial]) -> _Polynomial | None:
    def operand(given: object) -> _Polynomial | None:
        if isinstance(given, Ref):
            return known.get(given.number)
        return _constant(given) if isinstance(given, int | float) else None

    name, args = statement.name, statement.args
    if name == "elu" and args[1:] == (1.0,):
        args = args[:1]
    forms = [form for form in map(operand, args) if form is not None]
    if statement.kwargs or statement.before or statement.after or len(forms) != len(args):
        return None
    if name in _FUNCTIONS and len(forms) == 1:
        return _Polynomial({(0, 1): 1.0}, (name, forms[0]))
    if name == "square":
        return _product(forms[0], forms[0])
    if len(forms) != 2:
        return None
    a, b = forms
    if name == "add":
        return _combined(a, b, [*a.terms.items(), *b.terms.items()])
    if name == "div" and not isinstance(args[1], Ref) and args[1]:
        return _product(a, _constant(1 / args[1]))
    if name == "pow" and args[1] in (2, 3):
        return functools.reduce(_product, [a] * (int(args[1]) - 1), a)  # type: ignore[arg-type]
    return _product(a, b) if name == "mul" else None


def _candidates(slope: float) -> list[tuple[_Polynomial, Op, tuple[Any, ...]]]:
    """``slope`` is the coefficient of ``x`` in the function's argument."""
    root, line = math.sqrt(2 / math.pi), _Polynomial({(1, 0): slope})
    halves, gated = {(1, 0): 0.5, (1, 1): 0.5}, {(1, 1): 1.0}
    cubic = _Polynomial({(1, 0): root, (3, 0): root * 0.044715})
    return [
        (_Polynomial(halves, ("tanh", cubic)), ops.gelu, ("tanh",)),
        (_Polynomial(halves, ("erf", _Polynomial({(1, 0): math.sqrt(0.5)}))), ops.gelu, ()),
        (_Polynomial(gated, ("sigmoid", _X)), ops.silu, ()),
        (_Polynomial(gated, ("sigmoid", _Polynomial({(1, 0): 1.702}))), ops.quick_gelu, ()),
        (_Polynomial(gated, ("sigmoid", line)), ops.swish, (slope,)),
        (_Polynomial(gated, ("tanh", _Polynomial({(0, 1): 1.0}, ("softplus", _X)))), ops.mish, ()),
        # With a negative factor, celu would take the other branch than elu.
        (
            _Polynomial({(0, 1): 1 / abs(slope)}, ("elu", _Polynomial({(1, 0): abs(slope)}))),
            ops.celu,
            (1 / slope,),
        ),
    ]


def recovered(
    statements: Sequence[Statement], arguments: int, tolerance: float
) -> tuple[list[Statement], list[str]]:
    """Replace the last statement of each pattern by its op. Also gives the names of those ops."""
    found, names = list(statements), []
    for x in range(arguments + len(statements)):
        known = {x: _X}
        for number, statement in enumerate(statements, arguments):
            if number <= x or (form := _polynomial_of(statement, known)) is None:
                continue
            known[number] = form
            if form.function and statement.name not in _FUNCTIONS:
                for pattern, op, rest in _candidates(form.function[1].terms.get((1, 0)) or 1.0):
                    if form.agrees(pattern, tolerance):
                        found[number - arguments] = Statement(OWN, (key_for(op), Ref(x), *rest), {})
                        names.append(op.__name__)
                        break
    return found, names
