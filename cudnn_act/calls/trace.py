"""Running a definition on symbolic values, for one variant of its arguments."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from cudnn_act.calls.definition import Definition, results_of
from cudnn_act.dtypes import DType
from cudnn_act.errors import TooLargeError
from cudnn_act.formula.conversions import as_result, stored
from cudnn_act.formula.gradient import gradients
from cudnn_act.formula.graph import Graph, Leaf, Value, real
from cudnn_act.formula.precision import Precision
from cudnn_act.formula.primitives import Kind
from cudnn_act.formula.program import Lowered, lower
from cudnn_act.memo import Memo

#: Kernel arguments are limited to 4 KiB on a GPU, and a gradient has two operands per array.
MAX_ARRAYS = 64


class Constant(NamedTuple):
    """An argument that selects a variant."""

    #: Its type, or for a number its text. That keeps ``True``, ``1``, ``0.0`` and ``-0.0`` apart.
    identity: object
    value: object


#: How an argument is traced: as an array of a dtype, a run-time number, or a ``Constant``.
Role: TypeAlias = DType | Constant | None
NUMBER: None = None
#: The numbers that turned out to select a variant, each with its place among the call's numbers.
Selected: TypeAlias = tuple[tuple[int, Constant], ...]


class Variant(NamedTuple):
    """All that a trace depends on."""

    roles: tuple[Role, ...]
    selected: Selected
    precision: Precision
    #: That of a result which is not a cast.
    dtype: DType
    int8_conditions: bool


class Trace:
    """A formula's graph for one variant, and the programs lowered from it."""

    def __init__(self, definition: Definition, variant: Variant) -> None:
        self.graph = graph = Graph(variant.precision, variant.dtype)
        graph.int8_conditions = variant.int8_conditions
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
                    number = graph.node("number", Kind.REAL, attr=numbers)
                    values.append(selected[numbers].value if numbers in selected else number)
                    numbers += 1
                else:
                    kind = (
                        Kind.REAL
                        if role.is_float
                        else Kind.BITS
                        if role.is_quantized
                        else Kind.TRUTH
                    )
                    graph.dtypes[array := len(graph.dtypes)] = role
                    values.append(graph.read(Leaf(array, name), kind))
            returned = definition.inline(values)
            #: Each is a cast, to the dtype that it is stored in.
            self.results = list(map(as_result, results_of(definition, returned)))
            stores = list(map(stored, self.results))
        self.floats = [n for array, n in enumerate(self.positions) if graph.dtypes[array].is_float]
        self.is_tuple = isinstance(returned, tuple | list)
        self.dtypes: list[DType] = [result.attr for result in self.results]
        #: The ways in which the formula reads its arrays, and as a bit mask those that matter.
        self.leaves, self.used = list(graph.leaves), 0
        for result in self.results:
            self.used |= result.leaves
        if (count := self.used.bit_count() + len(self.results) - 1) > MAX_ARRAYS:
            raise TooLargeError(
                f"{definition.name}() reads {count} arrays{' or writes them' * self.is_tuple}, "
                f"and one kernel takes at most {MAX_ARRAYS}; split it into several functions"
            )
        self.forward = lower(graph, stores)
        self._gradients: Memo[object, Gradients] = Memo(64)

    def gradients(self, results: tuple[int, ...], arrays: frozenset[int]) -> Gradients:
        """Those for ``arrays``, given a dy for each of ``results``, after the call's own arrays."""
        key, graph = (results, arrays), self.graph
        if key not in self._gradients:
            graph.limit = len(graph.nodes) + 8 * graph.limit
            with graph.recording():
                seeds = [
                    (self.results[result], graph.read(Leaf(slot, "dy")))
                    for slot, result in enumerate(results, len(graph.dtypes))
                ]
                found = gradients(
                    seeds,
                    lambda node: node.op == "input" and graph.leaves[node.attr].array in arrays,
                )
            return self._gradients.remember(key, Gradients(graph, {n.attr: g for n, g in found}))
        return self._gradients[key]


class Gradients:
    def __init__(self, graph: Graph, by_leaf: dict[int, Value]) -> None:
        self._graph, self.by_leaf = graph, by_leaf
        self._lowered: Memo[object, Lowered] = Memo(64)

    def lowered(self, groups: tuple[tuple[int, ...], ...]) -> Lowered:
        """A program with one output per group of leaves: the sum of their gradients."""
        if groups not in self._lowered:
            with self._graph.recording():
                terms = ([self.by_leaf[leaf] for leaf in group] or [real(0)] for group in groups)
                totals = [sum(rest, first) for first, *rest in terms]
            return self._lowered.remember(groups, lower(self._graph, totals))
        return self._lowered[groups]
