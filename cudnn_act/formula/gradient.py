"""Reverse-mode differentiation of a graph.

Ops state their own derivatives (``with_derivative``), because differentiating range reductions
and bit tricks gives nonsense. A gradient carries the condition under which it is live and is
selected by it, never multiplied, so an infinity in a branch not taken cannot become a NaN.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cudnn_act.formula.elementary import log
from cudnn_act.formula.graph import Real, Value, ancestry, is_constant, real, where
from cudnn_act.formula.primitives import Kind


class _Flow(NamedTuple):
    """A gradient that is ``value`` where ``live`` holds (always, if None) and exactly 0 else."""

    value: Value
    live: Value | None = None

    def only(self, condition: Value) -> _Flow:
        return _Flow(self.value, condition if self.live is None else self.live & condition)

    def settled(self) -> Value:
        return self.value if self.live is None else where(self.live, self.value, 0.0)


def sign(x: Value) -> Value:
    return where(x > 0, 1.0, where(x < 0, -1.0, where(x == 0, 0.0, x)))


def _pow(y: Value, base: Value, exponent: Value) -> tuple[Real, ...]:
    return (
        where(exponent == 0, 0.0, exponent * base ** (exponent - 1)),
        where((base == 0) & (exponent >= 0), 0.0, y * log(base)),
    )


#: Partial derivatives of the primitives that operators record, from the result and arguments.
_PARTIALS: dict[str, Callable[..., tuple[Real, ...]]] = {
    "add": lambda y, a, b: (1.0, 1.0),
    "sub": lambda y, a, b: (1.0, -1.0),
    "mul": lambda y, a, b: (b, a),
    "fma": lambda y, a, b, c: (b, a, 1.0),
    "neg": lambda y, a: (-1.0,),
    "abs": lambda y, a: (sign(a),),
    "pow": _pow,
}


def gradients(result: Value, dy: Value) -> dict[int, Value]:
    """``dy`` times the derivative of ``result``, for each leaf that has one."""
    incoming: defaultdict[int, list[_Flow]] = defaultdict(list)
    incoming[result.index].append(_Flow(dy))
    found = {}
    for node in reversed(ancestry([result])):
        if node.index not in incoming or not node.leaves or node.kind is not Kind.REAL:
            continue
        flow = _merge(incoming.pop(node.index))
        if node.op == "input":
            found[node.attr] = flow.settled()
        else:
            for arg, share in _pull_back(node, flow):
                incoming[arg.index].append(share)
    return found


def _merge(flows: list[_Flow]) -> _Flow:
    if all(flow.live is flows[0].live for flow in flows):
        return _Flow(functools.reduce(operator.add, (f.value for f in flows)), flows[0].live)
    total = functools.reduce(operator.add, (flow.settled() for flow in flows))
    conditions = [flow.live for flow in flows if flow.live is not None]
    always = len(conditions) < len(flows)
    return _Flow(total, None if always else functools.reduce(operator.or_, conditions))


def _pull_back(node: Value, flow: _Flow) -> Iterator[tuple[Value, _Flow]]:
    if node.op == "select":
        condition, a, b = node.args
        yield a, flow.only(condition)
        yield b, flow.only(~condition)
    elif node.op == "div":  # not through 1 / b, which overflows for a subnormal b
        a, b = node.args
        share = flow.value / b
        yield a, flow._replace(value=share)
        yield b, flow._replace(value=-share * node)
    else:
        if node.op == "call":
            args = node.args[1:]
            stated = node.attr(*args)
            partials = stated if isinstance(stated, tuple) else (stated,)
        else:
            args = node.args
            partials = _PARTIALS[node.op](node, *args)
        for arg, partial in zip(args, map(real, partials), strict=False):
            if not is_constant(partial, 0.0):
                yield arg, _scale(flow, partial, stated=node.op not in ("mul", "fma"))


def _scale(flow: _Flow, partial: Value, *, stated: bool) -> _Flow:
    """``flow * partial``. A stated derivative ``where(flat, 0, slope)`` switches the flow off."""
    if stated and partial.op == "select" and is_constant(partial.args[1], 0.0):
        flat, _, slope = partial.args
        return _scale(flow.only(~flat), slope, stated=True)
    return flow._replace(value=flow.value * partial)
