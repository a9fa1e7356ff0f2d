"""Definitions that are made from another one: derivatives, packed ops and custom derivatives.

Each holds the original definition, ``of``. Its ``inline`` records the original's formula in the
current graph, and then builds on those nodes. In the formulas here, J is the original's Jacobian.

Parameter names must be unique, also in a derivative of a derivative. So the name of an added
parameter includes the number of parameters before it, as in "tangent 2 of x".
"""

from __future__ import annotations

import functools
import inspect
import operator
import typing
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from cudnn_act.calls.definition import Definition, PythonFunction, results_of
from cudnn_act.errors import shown
from cudnn_act.formula.channels import halves, splits
from cudnn_act.formula.conversions import as_result, cast
from cudnn_act.formula.gradient import directional, gradients, is_across_a_collective, moving
from cudnn_act.formula.graph import (
    Graph,
    Leaf,
    Stated,
    Value,
    alias,
    ancestry,
    current,
    dtype_of,
    members,
    real,
    substituted,
    with_derivative,
)
from cudnn_act.formula.nodes import Alias, Cast, Collective, Const, Derivative, Input
from cudnn_act.formula.primitives import Kind
from cudnn_act.formula.reductions import Spans
from cudnn_act.support.dtypes import DType


def _is_float_array(value: object) -> bool:
    return isinstance(value, Value) and bool(value.leaves) and value.kind is Kind.REAL


def _result_tangents(
    of: Definition,
    values: Sequence[object],
    tangents: Sequence[object],
    kept: Sequence[int] | None = None,
    *,
    elementwise: bool = False,
) -> object:
    """Forward mode: the tangent of each result, with that result's shape and dtype.

    ``kept`` has the indices of the results that are wanted, or is None for all. ``elementwise``
    asks for a derivative at each element, so it refuses a result that needs a whole row of an
    argument that has a tangent.
    """
    arguments, tag = moving(values, tangents)
    results = results_of(of, returned := of.inline(arguments))
    rates = []
    for result in results if kept is None else [results[n] for n in kept]:
        if elementwise and is_across_a_collective(result, tag):
            raise TypeError(
                f"an element of {of.name}'s result depends on a whole row, so it has no one "
                "derivative; use backward, or torch's or JAX's transforms"
            )
        rate = directional(result if elementwise else as_result(result), tag)
        # The alias gives the tangent its result's shape, which elementwise results all share.
        rate = alias(rate, *([result] if current().reduces else results))
        rates.append(cast(rate, result.op.dtype) if isinstance(result.op, Cast) else rate)
    return tuple(rates) if isinstance(returned, tuple | list) else rates[0]


class Partial(Definition):
    """The derivative for the parameter at ``position``, or else for the first float array."""

    def __init__(self, of: Definition, position: int | None) -> None:
        self._of, self._position = of, position
        self.name, self.names = f"{of.name}_derivative", of.names

    def inline(self, values: Sequence[object]) -> object:
        position, graph = self._position, current()
        if position is None:
            position = next((n for n, value in enumerate(values) if _is_float_array(value)), 0)
        if (value := values[position]) is None or isinstance(value, str):
            raise TypeError(
                f"{self._of.name} has no derivative for {self.names[position]}, "
                f"which is {shown(value)}"
            )
        if isinstance(value, Value) and value.kind is Kind.BITS:
            raise TypeError(
                f"{self._of.name} has no derivative for {self.names[position]}, which is an 8-bit "
                "array; name a float argument with wrt="
            )
        earlier_moves = len(graph.moved)
        tangents = [1.0 if n == position else None for n in range(len(values))]
        rates = _result_tangents(self._of, values, tangents, elementwise=True)
        leaves = real(values[position]).leaves
        # Refuse an argument that the formula has cut into halves, as a packed op does.
        for before, after in graph.moved[earlier_moves:]:
            newest = after.leaves.bit_length() - 1
            if before.leaves & leaves and splits(graph.leaves, newest) != splits(
                graph.leaves, graph.leaves[newest].parent
            ):
                raise ValueError(
                    f"each result of {self._of.name} depends on two elements of "
                    f"{self.names[position]}, so it has no one derivative; use backward, or pack a "
                    "derivative, as in ca.packed(ca.swiglu.derivative('gate'))"
                )
        return rates


class Tangent(Definition):
    """Forward mode, J v. It takes the op's arguments, and then a tangent or None for each.

    ``kept`` has the indices of the results whose tangents it gives, or is None for all.
    """

    def __init__(self, of: Definition, kept: tuple[int, ...] | None) -> None:
        self._of, self._kept = of, kept
        self.name, self.is_exportable = of.name, of.is_exportable
        self.names = (*of.names, *(f"tangent {len(of.names)} of {name}" for name in of.names))

    def inline(self, values: Sequence[object]) -> object:
        half = len(self._of.names)
        return _result_tangents(self._of, values[:half], values[half:], self._kept)


class DyDotTangent(Tangent):
    """dy · (J v) at each element. It takes the arguments of ``Tangent``, and then each dy.

    Double backward differentiates (Jᵀ dy) · v, which equals dy · (J v). This op computes the terms
    of the second form, so one backward pass through it gives the gradient's gradient, for the
    arguments and each dy at once. It adds up the terms of the op's results. If the formula reduces,
    several results may differ in shape, so it gives a tuple of their terms instead.
    """

    def __init__(self, of: Definition, kept: tuple[int, ...]) -> None:
        super().__init__(of, kept)
        self._count = len(self.names)
        self.names += tuple(f"dy {self._count} of result {n}" for n in kept)

    def inline(self, values: Sequence[object]) -> object:
        rates = results_of(self, super().inline(values[: self._count]))
        dys = map(real, values[self._count :])
        terms, dtype = map(operator.mul, rates, dys), _computing_dtype(rates)
        if current().reduces and len(rates) > 1:
            return tuple(cast(term, dtype) for term in terms)
        return cast(functools.reduce(operator.add, terms), dtype)


def _computing_dtype(results: Sequence[Value]) -> DType:
    """The dtype in which these results are computed, before any rounding to a narrower one."""
    wide = DType.FLOAT64 in (current().dtype, *map(dtype_of, results))
    return DType.FLOAT64 if wide else DType.FLOAT32


class Pullback(Definition):
    """Reverse mode, Jᵀ dy. It takes the op's arguments, and then a dy for each index in ``kept``.

    It gives the gradients for the arguments at ``positions``, in float32 or float64. Each has the
    result's shape: the sum over an argument's broadcast axes is left to the caller.

    ``spans`` has, for each argument, the axes along which it is not broadcast. Only a formula that
    reduces uses them. Its gradients may already be summed over some of the broadcast axes.
    """

    def __init__(
        self,
        of: Definition,
        kept: tuple[int, ...],
        positions: tuple[int, ...],
        spans: tuple[frozenset[int], ...] = (),
    ) -> None:
        self._of, self._kept, self._positions, self._spans = of, kept, positions, spans
        self.name, self.is_exportable = of.name, of.is_exportable
        self.names = (*of.names, *(f"dy {len(of.names)} of result {n}" for n in kept))

    def inline(self, values: Sequence[object]) -> object:
        count, graph = len(self._of.names), current()
        arguments, dys = list(values[:count]), list(map(real, values[count:]))
        # A tagged alias is a node of its own, so an array that is passed twice gets two gradients.
        wanted = {n: alias(real(values[n]), tag=len(graph.nodes)) for n in self._positions}
        for position, value in wanted.items():
            arguments[position] = value
        results = results_of(self._of, self._of.inline(arguments))
        indices = {value.index for value in wanted.values()}
        seeds = [(as_result(results[n]), dy) for n, dy in zip(self._kept, dys, strict=True)]
        arrays = ((n, v) for n, v in enumerate(values[: len(self._spans)]) if isinstance(v, Value))
        of_leaf = {leaf: self._spans[n] for n, value in arrays for leaf in members(value.leaves)}
        spans = Spans(of_leaf, seeds) if graph.reduces else None
        found = {n.index: g for n, g in gradients(seeds, lambda n: n.index in indices, spans)}
        # The alias broadcasts each gradient to the shape that the caller expects to sum.
        shares = (
            alias(found.get(v.index, real(0)), *([v] if spans else dys)) for v in wanted.values()
        )
        return tuple(cast(share, _computing_dtype(results)) for share in shares)


class Separated(Definition):
    """The same formula, for a caller that reshapes channel arrays and slices halves itself.

    The formula reads ``placements`` reshaped or sliced arrays. Each becomes one more parameter,
    which only has to be broadcast. An ``axis`` argument is understood as if the original arrays had
    these ``ranks``, so the caller may put further axes in front of them, such as a batch axis.
    """

    def __init__(self, of: Definition, placements: int, ranks: tuple[int, ...]) -> None:
        self._of, self._ranks = of, ranks
        self.name, self.is_exportable = of.name, of.is_exportable
        self.names = (*of.names, *(f"channel array {len(of.names) + n}" for n in range(placements)))

    def inline(self, values: Sequence[object]) -> object:
        graph, count = current(), len(self._of.names)
        leaves, bare = graph.leaves, list(map(_without_aliases, values[:count]))
        # The formula is recorded as usual. Then each leaf that it reads is replaced: an array as
        # it was passed gets its aliases back, and a reshaped or sliced one becomes its parameter.
        replacements = {
            v.op.leaf: values[n]
            for n, v in enumerate(bare)
            if isinstance(v, Value) and isinstance(v.op, Input)
        }
        first_new, real_ranks = len(leaves), graph.ranks
        arrays = (leaves[n].array for n in replacements)
        graph.ranks = real_ranks | dict(zip(arrays, self._ranks, strict=False))
        returned = self._of.inline(bare)
        graph.ranks = real_ranks
        placed = [n for n in range(first_new, len(leaves)) if leaves[n].parent is not None]
        replacements |= dict(zip(placed, values[count:], strict=True))
        results = substituted(
            results_of(self._of, returned), lambda leaf, _: typing.cast(Value, replacements[leaf])
        )
        # Of the leaves that the formula has added, only those of collectives are still in use. The
        # rest lose their placements, whose checks of shapes could refuse the new arrays.
        in_use = {node.op.leaf for node in ancestry(results) if isinstance(node.op, Collective)}
        for n in set(range(first_new, len(leaves))) - in_use:
            leaves[n] = Leaf(leaves[n].array, leaves[n].name)
        return tuple(results) if isinstance(returned, tuple | list) else results[0]


def _without_aliases(value: object) -> object:
    """An array as it was passed, without the aliases by which derivatives have tagged it."""
    while isinstance(value, Value) and isinstance(value.op, Alias) and value.args[0].leaves:
        value = value.args[0]
    return value


class KeepingDims(Definition):
    """The same formula, whose result keeps its reduced axes. Derivatives and batches need them."""

    def __init__(self, of: Definition) -> None:
        self._of, self.name, self.names = of, of.name, of.names

    def inline(self, values: Sequence[object]) -> object:
        return self._of.inline(values)


class Undecomposed(Definition):
    """The same formula for export, in which each of the ``opaque`` built-in ops stays one node."""

    def __init__(self, of: Definition, opaque: frozenset[str]) -> None:
        self._of, self._opaque = of, opaque
        self.name, self.names = of.name, of.names

    def inline(self, values: Sequence[object]) -> object:
        current().opaque = self._opaque
        return self._of.inline(values)


class Packed(PythonFunction):
    """An op of a gate and an up array, as an op of one array ``x`` that holds both."""

    def __init__(self, of: Definition, signature: inspect.Signature, interleaved: bool) -> None:
        def formula(x: object, *rest: object, **named: object) -> object:
            return of.inline((*halves(real(x), interleaved), *rest, *named.values()))

        first, _, *others = signature.parameters.values()
        name = "x" if all(other.name != "x" for other in others) else first.name
        formula.__name__ = formula.__qualname__ = f"packed_{of.name}"
        how = "on even and odd columns" if interleaved else "as two halves"
        formula.__doc__ = f"``{of.name}``, with its two arrays {how} of the last axis."
        super().__init__(formula, inspect.Signature([first.replace(name=name), *others]))


class CustomDerivative(PythonFunction):
    """A function whose derivative the user has stated, as a ``rule`` of the same arguments."""

    def __init__(
        self,
        formula: Callable[..., object],
        rule: Callable[..., object],
        signature: inspect.Signature | None,
    ) -> None:
        super().__init__(formula, signature)
        self.rule = rule

    def inline(self, values: Sequence[object]) -> object:
        graph = current()
        earlier_moves, first_node = len(graph.moved), len(graph.nodes)
        returned = super().inline(values)
        if isinstance(returned, tuple | list):
            raise TypeError(f"{self.name}() has a derivative= rule, so it must return one value")
        (result,) = results_of(self, returned)
        traced = {n: value for n, value in enumerate(values) if isinstance(value, Value)}
        _refuse_collectives(self.name, [result], traced.values())
        moved = graph.moved[earlier_moves:]
        args = [self._as_read(n, value, result, moved) for n, value in traced.items()]
        fixed = tuple(None if n in traced else (type(v), v) for n, v in enumerate(values))
        captured = _captured(result, traced.values(), moved, first_node)
        rule = _UsersRule(self, fixed)
        # The rule goes beneath a final cast, so that the result keeps the cast's dtype.
        is_cast = isinstance(result.op, Cast) and result.kind is Kind.REAL
        value = result.args[-1] if is_cast else real(result)
        if isinstance(value.op, Const):  # a bare constant would be folded, and lose its rule
            value = graph.node(Alias(), value)
        ruled = with_derivative(value, rule, *args, *captured)
        return cast(ruled, dtype_of(result)) if is_cast else ruled

    def _as_read(
        self, position: int, value: Value, result: Value, moved: Sequence[tuple[Value, Value]]
    ) -> Value:
        """An argument as the rule should see it.

        If the function has laid the argument along channels, the rule gets it laid out likewise,
        so that the derivative broadcasts as the result does. ``moved`` has each value that the
        function has laid out, before and after.
        """
        moves = {
            after.index: (before, after) for before, after in moved if before.leaves & value.leaves
        }
        if not moves or not value.leaves & ~result.leaves:
            return value
        (before, after), *others = moves.values()
        if others or before is not value:
            raise TypeError(
                f"{self.name}() has a derivative= rule, so it may lay {self.names[position]} along "
                "channels only as it is passed, and in one way; do the rest outside the function"
            )
        return after


def _refuse_collectives(name: str, results: Iterable[Value], args: Iterable[Value]) -> None:
    """Refuse any reduction or rotation on the way from ``args`` to ``results``."""
    given = {node.index for node in ancestry(args)}
    if any(isinstance(n.op, Collective) and n.index not in given for n in ancestry(results)):
        raise TypeError(
            f"a derivative= rule describes one element, so neither {name}() nor its rule can "
            "reduce or use rope; do that outside, and pass the result as an argument"
        )


def _captured(
    result: Value, args: Iterable[Value], moved: Sequence[tuple[Value, Value]], first_node: int
) -> list[Value]:
    """The differentiable values that the function took from an enclosing scope, not from ``args``.

    The rule has no derivative for such a value, so asking for one must fail. They are the arrays,
    and the values that a derivative had tagged before ``first_node``, the index of the function's
    first node. A channel array in ``moved`` counts as the value that it was made from.
    """
    given = {node.index for node in ancestry([*args, *(after for _, after in moved)])}
    return [
        node
        for node in ancestry([result, *(before for before, _ in moved)])
        if node.index not in given
        and (
            isinstance(node.op, Input)
            or (isinstance(node.op, Alias) and node.op.tag in range(first_node))
        )
    ]


def has_users_rule(graph: Graph) -> bool:
    """Whether any part of the formula has a ``derivative=`` rule."""
    rules = (node.op.rule for node in graph.nodes if isinstance(node.op, Derivative))
    return any(isinstance(rule, _UsersRule) for rule in rules)


@dataclass(frozen=True)
class _UsersRule:
    """A ``derivative=`` rule in the form that a ``Derivative`` node takes.

    It is called with the function's traced arguments, and then the captured values. For each it
    gives the partial derivative, or else the message of the error that asking for one raises.
    """

    function: CustomDerivative
    #: For each argument, None if it is traced, or else its type and its value. The type keeps
    #: ``1`` and ``True`` apart when rules are compared.
    fixed: tuple[tuple[type, object] | None, ...]

    def __call__(self, *traced: Value) -> Stated:
        remaining, function = iter(traced), self.function
        values = [next(remaining) if each is None else each[1] for each in self.fixed]
        captured = len(list(remaining))
        stated = function.call(function.rule, values)
        partials = list(stated) if isinstance(stated, tuple | list) else [stated]
        if any(partial is None for partial in partials):
            raise TypeError(
                f"the derivative= rule of {function.name}() returned None; return a value, with 0 "
                "for an array that should get no gradient"
            )
        _refuse_collectives(function.name, (p for p in partials if isinstance(p, Value)), traced)
        if len(partials) > (arrays := sum(map(_is_float_array, values))):
            raise ValueError(
                f"the derivative= rule of {function.name}() returned {len(partials)} values, but "
                f"the call has {arrays} float array{'s' * (arrays != 1)}; return no more than that"
            )
        own = tuple(
            real(partials.pop(0))
            if partials and _is_float_array(value)
            else f"the derivative= rule of {function.name}() gives none for {name}; return a "
            "longer tuple, with 0 for an array that should get no gradient"
            for name, value in zip(function.names, values, strict=True)
            if isinstance(value, Value)
        )
        refusal = (
            f"the derivative= rule of {function.name}() gives none for a value that the function "
            "takes from an enclosing scope; make that a parameter"
        )
        return own + (refusal,) * captured
