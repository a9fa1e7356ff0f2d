"""Leaving autocast and other modes when an exception passes through a graph.

Dynamo turns each ``with`` block into plain calls that enter and leave its mode, and nothing leaves
it after an exception. Those are not rare: ``checkpoint`` ends each recomputation with one. An
autocast that is never left keeps its copies of the weights, and the model stops learning.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from cudnn_act.arrays import torch_internals
from cudnn_act.torch.compiler.metadata import add_input, example, hint


def _changes_a_mode(node: Node) -> bool:
    if node.op != "call_function" or not torch_internals.may_change_a_mode(node.target):
        return False
    values = map(example, (node, *node.all_input_nodes))
    return not any(isinstance(value, torch.Tensor) for value in values)


class _Progress:
    """How far one call has come with the graph's changes of mode, and what each has returned."""

    def __init__(self, changes: Sequence[tuple[Node, Any, Any, Any]]) -> None:
        self._changes = changes
        self._results: dict[Node, object] = {}

    def advance(self, *args: object, **kwargs: object) -> object:
        node, function, *_ = self._changes[len(self._results)]
        self._results[node] = function(*args, **kwargs)
        return self._results[node]

    def finish(self) -> None:
        """Make the remaining changes. Together they leave each mode that has been entered."""

        def value(node: Node) -> Any:
            return self._results[node] if node in self._results else hint(example(node))

        for _, _, args, kwargs in self._changes[len(self._results) :]:
            self.advance(*map_arg(args, value), **map_arg(kwargs, value))


def runnable(graph: Graph, owner: torch.nn.Module | None) -> Callable[..., Any]:
    """The function that runs ``graph``, which it edits. ``owner`` has the graph's attributes."""
    changes = [(n, n.target, n.args, n.kwargs) for n in graph.nodes if _changes_a_mode(n)]
    if not changes:
        return GraphModule(owner or {}, graph).forward
    progress = add_input(graph, "progress")
    for node, *_ in changes:
        node.op, node.target, node.args = "call_method", "advance", (progress, *node.args)
    forward = GraphModule(owner or {}, graph).forward

    def run(*args: object) -> object:
        progress = _Progress(changes)
        try:
            return forward(*args, progress)
        except BaseException:
            progress.finish()
            raise

    return run
