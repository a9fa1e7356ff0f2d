"""Which 16-bit values must be exactly eager mode's.

Between its ops, a kernel keeps a 16-bit value in float32. That is harmless where a small change of
the value makes a small change of the result. It is not at a *sharp* op: one that jumps, as a
comparison or ``floor`` does, or whose domain ends, as that of ``sqrt`` does. ``1 - y`` may be 0
for a rounded ``y`` and negative for the unrounded one. So all that leads to a sharp op is rounded
after every step, as in eager mode.
"""

from __future__ import annotations

from collections.abc import Mapping

from torch.fx import Graph, Node

from cudnn_act.torch.compiler.effects import call_of, kind_of
from cudnn_act.torch.compiler.functions.entry import Effect, Kind
from cudnn_act.torch.compiler.metadata import tensors_of


def feeding_sharp_ops(graph: Graph, effects: Mapping[Node, Effect]) -> set[Node]:
    """The search ends at a matrix product, whose sums blur the last bits of its operands."""
    found = set[Node]()
    for node in reversed(graph.nodes):
        if node.op == "output" or effects[node] is Effect.QUERY or kind_of(node) is Kind.PRODUCT:
            continue
        found.update(node.all_input_nodes if node in found else _sharp_operands(node))
    return found


def _sharp_operands(node: Node) -> list[Node]:
    call = call_of(node)
    is_discrete = not all(each.is_floating_point() for each in tensors_of(node))
    if call is None or call.entry.is_exact or is_discrete:
        return node.all_input_nodes
    edges = call.entry.edges(*call.args, **call.kwargs) if call.entry.edges else ()
    return [each for each in edges if isinstance(each, Node)]
