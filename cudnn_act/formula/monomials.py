"""Products of powers, such as ``-dy * a / b**2``, in which no intermediate leaves the range.

The derivatives of quotients, powers, roots and logarithms all have this form. Any fixed order of
multiplying the factors overflows or underflows for some of them, although the product is an
ordinary number. So the factors' significands are multiplied and their exponents are added, and
the two are joined last. A monomial's derivatives are monomials, so this holds to any order.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from cudnn_act.formula import elementary, powers
from cudnn_act.formula.arithmetic import normalise, scale
from cudnn_act.formula.graph import (
    Real,
    Value,
    apply,
    current,
    is_constant,
    real,
    uncast,
    where,
    with_derivative,
)
from cudnn_act.formula.nodes import Derivative
from cudnn_act.formula.reductions import is_statistic

#: The product of significands may stray this many binades from 1 in float32, and stay normal.
_ROOM = 96
#: ``normalise`` leaves a subnormal number up to this many binades below 1. A second pass mends it.
_SUBNORMAL = 22
#: A chain of quotients and powers becomes one monomial, until that has this many factors.
_MOST_FACTORS = 6


class Factor(NamedTuple):
    """``base ** power``. The power is a multiple of a half, or else a traced value."""

    base: Value
    power: Real = 1


@dataclass(frozen=True, eq=False)
class Monomial:
    """``coefficient`` times its factors. It adds nothing to the graph until it is recorded."""

    coefficient: float
    factors: tuple[Factor, ...]

    @classmethod
    def of(cls, value: Value) -> Monomial | None:
        """The monomial that was recorded as ``value``, unless that is just one ordinary product."""
        if not isinstance(value.op, Derivative) or not isinstance(value.op.rule, _MonomialRule):
            return None
        found = value.op.rule.monomial(*value.args[1:])
        is_ordinary = len(found.factors) == 2 and found.is_one_step()
        return None if is_ordinary or found._divides_by_a_statistic() else found

    def times(self, value: Value) -> Value:
        """The product with ``value``. If that is a monomial too, their factors are joined."""
        other = Monomial.of(value)
        if other is None or len(other.factors + self.factors) > _MOST_FACTORS:
            other = Monomial(1.0, () if is_constant(value, 1.0) else (Factor(value),))
        return Monomial(other.coefficient * self.coefficient, other.factors + self.factors).record()

    def record(self) -> Value:
        """Its value, as a node that is differentiated as a monomial."""
        graph, before = current(), len(current().nodes)
        # A graph with opaque nodes is translated to a framework's ops, which cannot work on bits.
        if self.is_one_step() or self._divides_by_a_statistic() or graph.opaque:
            result = self._directly()
        else:
            result = self._scaled()
            graph.limit += len(graph.nodes) - before  # the caller's formula has not grown by these
        fixed = tuple(None if isinstance(p, Value) else p for _, p in self.factors)
        args = [part for factor in self.factors for part in factor if isinstance(part, Value)]
        return with_derivative(uncast(result), _MonomialRule(self.coefficient, fixed), *args)

    def is_one_step(self) -> bool:
        """Whether only one operation of ``_directly`` can leave the range, so that it will do."""
        if any(isinstance(power, Value) for _, power in self.factors):
            return False
        fixed = sorted(power for _, power in self.factors)
        if fixed in ([-0.5], [-0.5, 1]):  # a square root is far from both ends of the range
            return True
        if len(fixed) == 2 or fixed == [2]:
            return fixed in ([1, 1], [-1, 1], [2]) and abs(self.coefficient) in (1, 2)
        return fixed in ([], [1], [-1])

    def _divides_by_a_statistic(self) -> bool:
        """Whether it is one value over a power of a row's statistic, as in a norm's gradient.

        Dividing by the same number again and again only passes through sizes in between.
        """
        factors = [factor for factor in self.factors if not is_constant(factor.base, 1.0)]
        if len(factors) != 2 or any(isinstance(power, Value) for _, power in factors):
            return False
        divisor, value = sorted(factors, key=lambda factor: factor.power)
        return value.power == 1 and bool(divisor.power < 0) and is_statistic(divisor.base)

    def _directly(self) -> Value:
        if len(self.factors) == 1 and self.factors[0].power == -1:
            return self.coefficient / self.factors[0].base
        if self.factors and not any(isinstance(power, Value) for _, power in self.factors):
            *others, (base, power) = sorted(self.factors, key=lambda factor: -factor.power)
            if power == -0.5:
                return _quotient(_whole_powers(others)) * (self.coefficient / apply("sqrt", base))
        terms = _whole_powers(self.factors)
        result = _quotient([term for term in terms if term[1] > 0])
        for base, count in terms:
            for _ in range(-count):
                result /= base
        return result * self.coefficient

    def _scaled(self) -> Value:
        terms = _whole_powers(self.factors)
        room = _ROOM - sum(abs(count) for _, count in terms)
        significands, exponent = [], real(0.0)
        for base, count in terms:
            significand, passes = base, 2
            if _SUBNORMAL * abs(count) <= room:
                room, passes = room - _SUBNORMAL * abs(count), 1
            for _ in range(passes):
                significand, removed = normalise(significand)
                exponent = apply("fma", removed, real(count), exponent)
            significands.append((significand, count))
        return scale(_quotient(significands) * self.coefficient, exponent)


def _whole_powers(factors: Iterable[Factor]) -> list[tuple[Value, int]]:
    """The same product, as integer powers of numbers that are in range."""
    terms = []
    for base, power in factors:
        if isinstance(power, Value):
            first, rest = powers.in_quarters(base, power)
            terms += [(first, 1), (rest, 3)]
        elif power % 1:
            terms.append((apply("sqrt", base), int(2 * power)))
        else:
            terms.append((base, int(power)))
    return terms


def _quotient(terms: list[tuple[Value, int]]) -> Value:
    above, below = (
        [powers.multiplied(base, count * sign) for base, count in terms if count * sign > 0]
        for sign in (1, -1)
    )
    numerator = functools.reduce(operator.mul, above) if above else real(1.0)
    return numerator / functools.reduce(operator.mul, below) if below else numerator


@dataclass(frozen=True)
class _MonomialRule:
    """The derivative rule of a recorded monomial.

    Its arguments are the bases. Where ``powers`` has None, the traced power follows its base.
    """

    coefficient: float
    powers: tuple[float | None, ...]

    def monomial(self, *args: Value) -> Monomial:
        given = iter(args)
        factors = [Factor(next(given), next(given) if p is None else p) for p in self.powers]
        return Monomial(self.coefficient, tuple(factors))

    def __call__(self, *args: Value) -> tuple[Monomial | Value, ...]:
        return partials(self.monomial(*args))


def partials(monomial: Monomial) -> tuple[Monomial | Value, ...]:
    """The derivative for each base, and after it that for its power if this is traced."""
    found: list[Monomial | Value] = []
    coefficient, factors = monomial.coefficient, monomial.factors
    for n, (base, power) in enumerate(factors):
        others = factors[:n] + factors[n + 1 :]
        if isinstance(power, Value):
            for_base = Monomial(coefficient, (*others, Factor(power), Factor(base, power - 1)))
            for_power = Monomial(coefficient, (*factors, Factor(log(base))))
            found.append(where(power == 0, 0.0, for_base.record()))
            found.append(where((base == 0) & (power >= 0), 0.0, for_power.record()))
        else:
            lowered = () if power == 1 else (Factor(base, power - 1),)
            found.append(Monomial(coefficient * power, others + lowered))
    return tuple(found)


def power_of(base: Value, power: Real, coefficient: float = 1.0) -> Monomial:
    """``coefficient * base ** power``."""
    return Monomial(coefficient, (Factor(base, power),))


def _inverse(x: Value) -> Monomial:
    return power_of(x, -1)


def log(x: Value) -> Value:
    """The logarithm with its derivative, which that of a power needs."""
    return with_derivative(elementary.log(x), _inverse, x)
