"""Which nodes a backward pass runs, for each tensor from which the caller may start one.

The results of a region share one node in autograd. A backward pass from any of them therefore goes
on to all of the region's inputs, and frees all that the region has saved. Steps are only joined
where eager mode would do the same.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Collection, Iterable

from torch.fx import Node

from cudnn_act.torch.compiler.effects import call_of, family_of, is_shown_to_copy, viewed_by
from cudnn_act.torch.compiler.functions.entry import Effect, Family, Saves
from cudnn_act.torch.compiler.group.steps import Analysis
from cudnn_act.torch.compiler.metadata import requires_grad


class BackwardPasses:
    """A pass may start at each result of the graph, and at each tensor that it hands to unknown
    code. A set of passes is a bit mask.
    """

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        #: For each node, the passes that give it a gradient.
        self._passes = collections.defaultdict[Node, int](int)
        bits = (1 << n for n in itertools.count())
        for node in reversed(analysis.position):
            call = call_of(node)
            is_a_dead_end = not node.users or (call and call.in_place)
            escapes = analysis.effects[node] is Effect.UNKNOWN and is_a_dead_end
            for given in filter(requires_grad, node.all_input_nodes):
                self._passes[given] |= self._passes[node] | (next(bits) if escapes else 0)
        #: The nodes through which eager mode refuses a second pass, because they or earlier ones
        #: save a tensor.
        self._run_once = set[Node]()
        for node in filter(requires_grad, analysis.position):
            if self._saves(node) or self._run_once.intersection(node.all_input_nodes):
                self._run_once.add(node)

    def may_share_a_node(self, steps: Collection[Node], inputs: Collection[Node]) -> bool:
        """``steps`` are those of a region, and ``inputs`` get their gradients from it."""
        passes = self._through(steps)
        if not all(self._in_all(self._base(node), passes) for node in inputs):
            return False
        common = (node for node in (*steps, *inputs) if self._in_all(node, passes))
        return not any(map(self._saves, steps)) or not self._run_once.isdisjoint(common)

    def may_go_unused(self, result: Node, steps: Collection[Node]) -> bool:
        """Whether some pass runs one of ``steps``, and gives ``result`` no gradient."""
        return not self._in_all(result, self._through(steps))

    def _through(self, nodes: Iterable[Node]) -> int:
        return functools.reduce(operator.or_, (self._passes[node] for node in nodes))

    def _in_all(self, node: Node, passes: int) -> bool:
        return not passes & ~self._passes[node]

    def _base(self, node: Node) -> Node:
        """The tensor of which ``node`` is a view. It may be one of the parts from ``chunk``."""
        while (given := viewed_by(node)) and not is_shown_to_copy(node):
            node = given
        return node

    def _saves(self, node: Node) -> bool:
        if not (step := self.analysis.steps.get(node)):
            return family_of(node) is Family.PRODUCT
        return requires_grad(node) and (
            step.saves_result or step.call.entry.saves is not Saves.NOTHING
        )
