"""Tracing: running an op's Python function on symbolic values, which records a graph.

A trace depends on the *variant* of the call: which arguments are arrays, their dtypes and ranks,
and the values of strings and other constants. It does not depend on sizes or on numbers.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, TypeAlias

from cudnn_act.arrays.base import c_strides
from cudnn_act.calls.definition import Definition, results_of
from cudnn_act.errors import TooLargeError
from cudnn_act.formula.channels import Shapes, Walk
from cudnn_act.formula.conversions import as_result, stored
from cudnn_act.formula.gradient import gradients, power
from cudnn_act.formula.graph import Graph, Leaf, Value, dtype_of, members, real
from cudnn_act.formula.nodes import Input, Number
from cudnn_act.formula.precision import Precision
from cudnn_act.formula.primitives import Kind
from cudnn_act.formula.program import Lowered, lower
from cudnn_act.formula.reductions import Spans, spanned
from cudnn_act.support.caches import Memo
from cudnn_act.support.dtypes import DType
from cudnn_act.support.sizes import Shape

#: Kernel arguments are limited to 4 KiB on a GPU, and a gradient has two operands per array.
MAX_ARRAYS = 64


class Constant(NamedTuple):
    """An argument that selects a variant."""

    #: Its type, or for a number its text. Python's ``==`` would confuse ``True`` and ``1``, and
    #: ``0.0`` and ``-0.0``.
    identity: object
    value: object


#: How an argument is traced: as an array of a dtype, a run-time number, or a ``Constant``.
Role: TypeAlias = DType | Constant | None
NUMBER: None = None
#: The numbers whose value the formula needs while it is traced, such as an axis. Each comes with
#: its place among the call's numbers.
Selected: TypeAlias = tuple[tuple[int, Constant], ...]


class Variant(NamedTuple):
    """All that a trace depends on."""

    roles: tuple[Role, ...]
    selected: Selected
    precision: Precision
    #: The dtype of the results, unless the formula casts them.
    dtype: DType
    int8_conditions: bool
    #: How many axes each array has.
    ranks: tuple[int, ...]


class Read(NamedTuple):
    """One way in which a formula reads the argument at ``position``."""

    position: int
    #: The reshapes, and the slices of the last axis, after which it broadcasts to the result's
    #: shape. None if the formula does not use it.
    moves: list[Shape | slice] | None


class Inferred(NamedTuple):
    trace: Trace
    #: One per result.
    shapes: list[Shape]
    #: One per leaf. Each array as it is passed comes first.
    reads: list[Read]


class Trace:
    """A formula's graph for one variant, and the programs lowered from it."""

    def __init__(self, definition: Definition, variant: Variant) -> None:
        self.graph = graph = Graph(variant.precision, variant.dtype)
        graph.int8_conditions, graph.power = variant.int8_conditions, power
        graph.ranks = dict(enumerate(variant.ranks))
        self.selected = selected = dict(variant.selected)
        #: The places of the arrays among the arguments.
        self.positions = [n for n, role in enumerate(variant.roles) if isinstance(role, DType)]
        values: list[object] = []
        numbers = 0
        with graph.recording():
            for name, role in zip(definition.names, variant.roles, strict=True):
                if isinstance(role, Constant):
                    values.append(role.value)
                elif role is NUMBER:
                    number = graph.node(Number(numbers))
                    values.append(selected[numbers].value if numbers in selected else number)
                    numbers += 1
                else:
                    other = Kind.BITS if role.is_quantized else Kind.TRUTH
                    kind = Kind.REAL if role.is_float or role.is_index else other
                    graph.dtypes[array := len(graph.dtypes)] = role
                    values.append(graph.read(Leaf(array, name), kind))
            returned = definition.inline(values)
            #: Each is a cast, to the dtype that it is stored in.
            self.results = list(map(as_result, results_of(definition, returned)))
            stores = list(map(stored, self.results))
        self._numbers = numbers
        self.floats = [n for array, n in enumerate(self.positions) if graph.dtypes[array].is_float]
        self.is_tuple = isinstance(returned, tuple | list)
        self.dtypes = list(map(dtype_of, self.results))
        #: The ways in which the formula reads its arrays, and as a bit mask those that matter.
        self.leaves, self.used = list(graph.leaves), 0
        #: Whether it reduces or rotates, and along which axes. Those must not be cut into blocks.
        self.reduces, self.whole_axes = graph.reduces, frozenset[int]()
        for result in self.results:
            self.used |= result.leaves
        for leaf in reversed(range(len(self.leaves))):
            if self.used >> leaf & 1 and (across := graph.across(leaf)):
                self.used = self.used & ~(1 << leaf) | across.operand
                self.whole_axes = self.whole_axes.union(across.axes)
        if (count := self.used.bit_count() + len(self.results) - 1) > MAX_ARRAYS:
            raise TooLargeError(
                f"{definition.name}() reads {count} arrays{' or writes them' * self.is_tuple}, "
                f"and one kernel takes at most {MAX_ARRAYS}; split it into several functions"
            )
        if self.positions and not self.used:  # a constant still takes its shape from an array
            model = self.floats[definition.leading] if self.floats else self.positions[0]
            self.used = 1 << self.positions.index(model)
        #: For each result, the leaves that broadcast to its shape. The results of an elementwise
        #: formula all have the same shape.
        self._shaping = [result.leaves if self.reduces else self.used for result in self.results]
        self.forward = lower(graph, stores)
        self._gradients: Memo[object, Gradients] = Memo(64)

    def infer(self, given: Sequence[Shape]) -> Inferred:
        """The results' shapes, given each array's. The sizes may be a framework's symbolic ones."""
        shapes, used, reads = Shapes(self.leaves, given), members(self.used), []
        for index, leaf in enumerate(self.leaves):
            dense = Walk(given[leaf.array], c_strides(tuple(n or 1 for n in given[leaf.array]), 1))
            moves = shapes.moves(index, dense) if index in used else None
            reads.append(Read(self.positions[leaf.array], moves))
        return Inferred(self, self.result_shapes(shapes), reads)

    def result_shapes(self, shapes: Shapes) -> list[Shape]:
        found = {leaves: shapes.broadcast(leaves) for leaves in dict.fromkeys(self._shaping)}
        return [found[leaves] for leaves in self._shaping]

    @cached_property
    def result_ranks(self) -> list[int]:
        return list(map(self.graph.rank, self._shaping))

    def gradients(
        self,
        array_dys: tuple[int, ...],
        number_dys: tuple[int, ...],
        arrays: frozenset[int],
        at: Shapes,
    ) -> Gradients:
        """The gradients for ``arrays``, given which results have an array or a number as dy.

        Each dy becomes one more array or number of the call, after the formula's own.
        Only for a formula that reduces do the gradients depend on the shapes in ``at``.
        """
        read = members(self.used) if self.reduces else []
        spanning = {leaf: spanned(at.of_leaf(leaf)) for leaf in read}
        key, graph = (array_dys, number_dys, arrays, *spanning.values()), self.graph
        if key not in self._gradients:
            graph.limit, given = len(graph.nodes) + 8 * graph.limit, len(graph.dtypes)
            with graph.recording():
                wanted = {Input(n) for n, leaf in enumerate(graph.leaves) if leaf.array in arrays}
                dys = {n: graph.read(Leaf(s, "dy")) for s, n in enumerate(array_dys, given)}
                dys |= {n: graph.node(Number(s)) for s, n in enumerate(number_dys, self._numbers)}
                seeds = [(self.results[n], dys[n]) for n in sorted(dys)]
                spans = Spans(spanning, seeds) if self.reduces else None
                found = gradients(seeds, lambda node: node.op in wanted, spans)
            by_leaf = {node.op.leaf: g for node, g in found if isinstance(node.op, Input)}
            return self._gradients.remember(key, Gradients(graph, by_leaf, spans))
        return self._gradients[key]


class Gradients:
    """The gradient for each leaf, as nodes of the forward graph."""

    def __init__(self, graph: Graph, by_leaf: dict[int, Value], spans: Spans | None) -> None:
        self._graph, self.by_leaf, self._spans = graph, by_leaf, spans
        self._lowered: Memo[object, Lowered] = Memo(64)

    def lowered(
        self, groups: tuple[tuple[int, ...], ...], kept: tuple[frozenset[int], ...] = ()
    ) -> Lowered:
        """A program with one output per group of leaves: the sum of their gradients.

        If the formula reduces, the program also sums each over all axes but those ``kept``.
        """
        if (groups, kept) not in self._lowered:
            with self._graph.recording():
                terms = [[self.by_leaf[leaf] for leaf in group] or [real(0)] for group in groups]
                if spans := self._spans:
                    pairs = zip(terms, kept, strict=True)
                    terms = [[spans.summed(term, axes) for term in group] for group, axes in pairs]
                totals = [sum(rest, first) for first, *rest in terms]
            return self._lowered.remember((groups, kept), lower(self._graph, totals))
        return self._lowered[groups, kept]
