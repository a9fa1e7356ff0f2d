"""Differentiating a graph, in reverse mode. The result is more graph, so any order follows.

Ops state their own derivatives (``with_derivative``), because differentiating range reductions
and bit tricks gives nonsense. A gradient carries the condition under which it is live and is
selected by it, never multiplied, so an infinity in a branch not taken cannot become a NaN.
A partial derivative that is a product of powers takes the gradient as one more factor, so that it
cannot overflow on the way (``monomials.py``).

A gradient for a broadcast value is passed on unsummed, as one term for each element that used the
value. It is only summed where it has to be: at a reduction's result, and where it meets a gradient
of another shape.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from cudnn_act.formula import monomials, powers
from cudnn_act.formula.graph import (
    Across,
    Partials,
    Real,
    Stated,
    Value,
    across_of,
    alias,
    ancestry,
    collective,
    current,
    fma,
    is_constant,
    precision,
    real,
    uncast,
    where,
    with_derivative,
)
from cudnn_act.formula.monomials import Factor, Monomial, power_of
from cudnn_act.formula.nodes import Alias, Cast, Const, Derivative, Opaque, Shortenable, Transparent
from cudnn_act.formula.precision import Precision
from cudnn_act.formula.primitives import ROTATIONS, Kind
from cudnn_act.formula.reductions import Spans, is_statistic, ties, total

NO_GRADIENT = (
    "quantize has no gradient; for a straight-through one, wrap it and dequantize in "
    "ca.fuse(..., derivative=rule), or use ca.stop_gradient"
)


class _Flow(NamedTuple):
    """A gradient that is ``value`` where ``live`` holds (always, if None) and exactly 0 else."""

    value: Value
    live: Value | None = None

    def only(self, condition: Value) -> _Flow:
        return _Flow(self.value, condition if self.live is None else self.live & condition)

    def settled(self) -> Value:
        return self.value if self.live is None else where(self.live, self.value, 0.0)


class Differentiable:
    """A formula that may be given a rule for its derivative, in place of the chain rule.

    The rule takes the formula's arguments, of which the traced ones come first.
    """

    def __init__(self, formula: Callable[..., Partials]) -> None:
        self._formula = formula
        self.rule: Callable[..., Partials] | None = None

    def __call__(self, *args: object) -> Value:
        result = self._formula(*args)
        if self.rule is None:
            return cast("Value", result)
        traced = [arg for arg in args if isinstance(arg, Value)]
        rule = Closure(self.rule, args[len(traced) :], precision())
        return with_derivative(real(result), rule, *traced)


@dataclass(frozen=True)
class Closure:
    """A function of traced values and then ``constants``, to be recorded in ``precision``.

    It is equal for equal calls, unlike a ``functools.partial``.
    """

    function: Callable[..., Stated]
    constants: tuple[object, ...]
    precision: Precision

    def __call__(self, *traced: Value) -> Stated:
        with current().using(self.precision):
            return self.function(*traced, *self.constants)


def opaque(name: str, *args: object, wrt: tuple[int, ...] = ()) -> Value | None:
    """One node for a function that the graph keeps whole, or else None.

    The traced arguments come first. Its derivatives are such nodes too, with the position of each
    argument that they were taken for in ``wrt``.
    """
    graph, traced = current(), tuple(arg for arg in args if isinstance(arg, Value))
    if name not in graph.opaque or not any(arg.leaves for arg in traced):
        return None
    op = Opaque(name, args[len(traced) :], wrt)
    rule = Closure(_next_order, (op,), precision())
    return with_derivative(graph.node(op, *traced), rule, *traced)


def _next_order(*args: Any) -> Stated:
    *traced, op = args
    orders = [(*op.wrt, n) for n in range(len(traced))]
    return tuple(real(opaque(op.name, *traced, *op.constants, wrt=wrt)) for wrt in orders)


def _refuse(value: Value, message: str) -> str:
    return message


def without_derivative(value: Value, message: str, source: Value | None = None) -> Value:
    """``value``, for which asking for a derivative is an error and not a silent 0."""
    rule = Closure(_refuse, (message,), precision())
    return with_derivative(value, rule, value if source is None else source)


def differentiated_as(value: Value, same: Value) -> Value:
    """``value``, with the derivatives of a formula that differs at most in how it rounds."""
    return with_derivative(value, _passing_on, same)


def _passing_on(same: Value) -> float:
    return 1.0


def sign(x: Value) -> Value:
    return where(x > 0, 1.0, where(x < 0, -1.0, where(x == 0, 0.0, x)))


def power(base: Value, exponent: Value) -> Value:
    """``base ** exponent`` with its derivatives. A small constant integer is multiplied out."""
    if is_constant(exponent, 1.0):
        return base
    if isinstance(exponent.op, Const) and 0 < abs(n := exponent.op.value) <= 64 and n == int(n):
        count = int(n)
        result = powers.multiplied(base if count > 0 else 1 / base, abs(count))
        return with_derivative(result, Closure(_power_partials, (count,), precision()), base)
    if (whole := opaque("pow", base, exponent)) is not None:
        return whole
    return with_derivative(powers.pow(base, exponent), _power_partials, base, exponent)


def _power_partials(base: Value, exponent: Real) -> Stated:
    return monomials.partials(power_of(base, exponent))


#: Partial derivatives of the primitives that operators record, from the result and arguments.
_PARTIALS: dict[str, Callable[..., tuple[Real | Monomial, ...]]] = {
    "add": lambda y, a, b: (1.0, 1.0),
    "sub": lambda y, a, b: (1.0, -1.0),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: monomials.partials(Monomial(1.0, (Factor(a), Factor(b, -1)))),
    "fma": lambda y, a, b, c: (b, a, 1.0),
    "neg": lambda y, a: (-1.0,),
    "abs": lambda y, a: (sign(a),),
    "at_least": lambda y, a, bound: (where(a < bound, 0.0, 1.0), where(a >= bound, 0.0, 1.0)),
    "at_most": lambda y, a, bound: (where(a > bound, 0.0, 1.0), where(a <= bound, 0.0, 1.0)),
}


def gradients(
    seeds: Sequence[tuple[Value, Value]],
    is_wanted: Callable[[Value], bool],
    spans: Spans | None = None,
) -> list[tuple[Value, Value]]:
    """Each wanted node that matters, with its gradient. A seed is a result and its dy.

    ``spans`` is for a formula that reduces. In any other, all gradients have the call's shape.
    """
    return [(node, flow.settled()) for node, flow in _flows(seeds, is_wanted, spans)]


def moving(args: Sequence[object], tangents: Sequence[object]) -> tuple[list[object], int]:
    """The arguments, each that has a tangent under an alias of its own, and the aliases' tag.

    So an argument that is also passed elsewhere stays apart. The alias carries the tangent along,
    through any channel rule too.
    """
    tag = len(current().nodes)
    pairs = zip(args, tangents, strict=True)
    return [arg if t is None else alias(real(arg), real(t), tag=tag) for arg, t in pairs], tag


def directional(result: Value, tag: int) -> Value:
    """The derivative of ``result`` as the arguments with this tag move at their tangents' rates."""
    rate = _Tangents(result, tag).of(result)
    # Wrap the slope, so that a later 16-bit cast cannot switch it to shorter polynomials.
    # Otherwise fused and unfused derivatives would differ.
    return current().node(Alias(), rate) if isinstance(rate.op, Shortenable) else uncast(rate)


def is_across_a_collective(result: Value, tag: int) -> bool:
    """Whether an argument with this tag reaches ``result`` through a reduction or a rotation."""
    nodes = ancestry([result])
    active = _active(nodes, lambda node: node.op == Alias(tag))
    return any(node.index in active and across_of(node) for node in nodes)


class _Tangents:
    """Forward mode.

    Between reductions, each element depends on one element of each source. So a reverse pass that
    is seeded with 1 gives the partial derivatives there, and they multiply the sources' tangents.
    """

    def __init__(self, result: Value, tag: int) -> None:
        self._moving = Alias(tag)
        self._active = _active(ancestry([result]), lambda node: node.op == self._moving)
        self._known: dict[int, Value] = {}

    def of(self, node: Value) -> Value:
        if node.index not in self._known:
            self._known[node.index] = self._work_out(node)
        return self._known[node.index]

    def _work_out(self, node: Value) -> Value:
        if node.op == self._moving:
            return node.args[1]
        if across := across_of(node):
            (operand,) = node.args
            rate = alias(self.of(operand), operand)
            if across.kind != "max":
                return collective(rate, across)
            return total(where(operand < node, 0.0, rate), across.axes) / ties(node)
        # A statistic counts as a source, so that its own derivative is taken once per row.
        by_element = not is_statistic(node)

        def is_source(other: Value) -> bool:
            return other.index in self._active and bool(
                other.op == self._moving or across_of(other) or (by_element and is_statistic(other))
            )

        terms = [
            flow._replace(value=_times(self.of(source), flow.value)).settled()
            for source, flow in _flows([(node, real(1.0))], is_source, None)
        ]
        return functools.reduce(operator.add, terms) if terms else real(0.0)


def _active(nodes: Sequence[Value], is_wanted: Callable[[Value], bool]) -> set[int]:
    """The nodes from which a gradient could flow to a wanted one."""
    active: set[int] = set()
    for node in nodes:
        depends = is_wanted(node) or any(arg.index in active for arg in _sources(node))
        if depends and node.kind is not Kind.TRUTH:
            active.add(node.index)
    return active


def _flows(
    seeds: Sequence[tuple[Value, Value]], is_wanted: Callable[[Value], bool], spans: Spans | None
) -> list[tuple[Value, _Flow]]:
    nodes = ancestry(result for result, _ in seeds)
    active = _active(nodes, is_wanted)
    incoming: defaultdict[int, list[_Flow]] = defaultdict(list)
    for result, dy in seeds:
        incoming[result.index].append(_Flow(dy))
    found = []
    for node in reversed(nodes):
        if node.index not in incoming or node.index not in active:
            continue
        flows = incoming.pop(node.index)
        flow = _merge(_of_one_shape(flows, node, spans), _fused_sum) if spans else _merge(flows)
        if is_wanted(node):
            found.append((node, flow))
        else:
            for arg, share in _pull_back(node, flow, active):
                incoming[arg.index].append(share)
    return found[::-1]


def _sources(node: Value) -> tuple[Value, ...]:
    """The arguments that a gradient flows to."""
    if isinstance(node.op, Derivative):
        return node.args[1:]
    if isinstance(node.op, Transparent):
        return node.args[-1:] if isinstance(node.op, Cast) else node.args[:1]
    return node.args


def _of_one_shape(flows: list[_Flow], node: Value, spans: Spans) -> list[_Flow]:
    """The gradients for ``node``, summed as far as it takes to add them up and to pass them on."""
    by_axes: defaultdict[frozenset[int], list[_Flow]] = defaultdict(list)
    for flow in flows:
        by_axes[spans.of(flow.value)].append(flow)
    kept = frozenset.intersection(*by_axes) - spans.reduced_in(node)
    return [
        _summed(_merge(group, _fused_sum), axes - kept, spans) for axes, group in by_axes.items()
    ]


def _summed(flow: _Flow, axes: frozenset[int], spans: Spans) -> _Flow:
    """A total is live if any of its terms is. Counting those takes no pass of its own."""
    if not axes:
        return flow
    ordered, live = tuple(sorted(axes)), flow.live
    if live is None or not spans.of(live) & axes:
        return _Flow(total(flow.value, ordered), live)
    is_live = total(where(live, 1.0, 0.0), ordered) > 0 if current().masks_totals else None
    return _Flow(total(flow.settled(), ordered), is_live)


def _plain_sum(terms: list[Value]) -> Value:
    return functools.reduce(operator.add, terms)


def _fused_sum(terms: list[Value]) -> Value:
    """The sum with an ``fma`` for each product. A norm's gradient is mostly such terms."""
    found, *rest = sorted(terms, key=lambda term: term.op == "mul")
    for term in rest:
        found = fma(term.args[0], term.args[1], found) if term.op == "mul" else found + term
    return found


def _merge(flows: list[_Flow], add: Callable[[list[Value]], Value] = _plain_sum) -> _Flow:
    if all(flow.live is flows[0].live for flow in flows):
        return _Flow(add([flow.value for flow in flows]), flows[0].live)
    added = add([flow.settled() for flow in flows])
    conditions = [flow.live for flow in flows if flow.live is not None]
    always = len(conditions) < len(flows)
    return _Flow(added, None if always else functools.reduce(operator.or_, conditions))


def _pull_back(node: Value, flow: _Flow, active: set[int]) -> Iterator[tuple[Value, _Flow]]:
    args = _sources(node)
    if isinstance(node.op, Cast) and node.kind is Kind.BITS:
        raise TypeError(NO_GRADIENT)
    if isinstance(node.op, Transparent) and not isinstance(node.op, Derivative):
        yield args[0], flow
    elif across := across_of(node):
        yield args[0], _through_collective(node, across, flow)
    elif node.op == "select":
        condition, a, b = args
        yield a, flow.only(condition)
        yield b, flow.only(~condition)
    else:
        if isinstance(node.op, Derivative):
            stated = node.op.rule(*args)
            partials = stated if isinstance(stated, tuple) else (stated,)
        elif isinstance(node.op, str) and node.op in _PARTIALS:
            partials = _PARTIALS[node.op](node, *args)
        else:
            partials = ()
        for arg, partial in itertools.zip_longest(args, partials):
            if arg.index not in active:
                continue
            if partial is None:  # the rule of a parameter gives a message that names it
                raise TypeError(
                    arg.op.rule(arg)
                    if isinstance(arg.op, Derivative)
                    else f"{node.op} has no derivative"
                )
            if isinstance(partial, str):
                raise TypeError(partial)
            if isinstance(partial, Monomial):
                yield arg, flow._replace(value=partial.times(flow.value))
            elif not is_constant(slope := real(partial), 0.0):
                yield arg, _scale(flow, slope, stated=node.op not in ("mul", "fma"))


def _through_collective(node: Value, across: Across, flow: _Flow) -> _Flow:
    (operand,) = node.args
    if across.kind in ROTATIONS:  # the transpose of a quarter turn is the opposite turn
        return _Flow(-collective(flow.settled(), across))
    if across.kind == "max":
        flow = flow._replace(value=flow.value / ties(node)).only(~(operand < node))
    return flow._replace(value=alias(flow.value, operand))


def _scale(flow: _Flow, partial: Value, *, stated: bool) -> _Flow:
    """``flow * partial``. A stated derivative ``where(flat, 0, slope)`` switches the flow off."""
    if stated and partial.op == "select" and is_constant(partial.args[1], 0.0):
        flat, _, slope = partial.args
        return _scale(flow.only(~flat), slope, stated=True)
    return flow._replace(value=_times(flow.value, partial) if stated else flow.value * partial)


def _times(value: Value, slope: Value) -> Value:
    """``value * slope``. If the slope is a monomial, it need not be in range by itself."""
    monomial = Monomial.of(slope)
    return value * slope if monomial is None else monomial.times(value)
