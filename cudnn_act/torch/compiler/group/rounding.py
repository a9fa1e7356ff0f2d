"""Which 16-bit values must be exactly eager mode's.

Between its ops, a kernel keeps a 16-bit value in float32. That is harmless where a small change of
the value makes a small change of the result. It is not at a *sharp* op: one that jumps, as a
comparison or ``floor`` does, or whose domain ends, as that of ``sqrt`` does. ``1 - y`` may be 0
for a rounded ``y`` and negative for the unrounded one. So all that leads to a sharp op is rounded
after every step, as in eager mode.
"""

from __future__ import annotations

from collections.abc import Mapping

from torch.fx import Graph, Node, map_arg

from cudnn_act.torch.compiler.effects import call_of, family_of
from cudnn_act.torch.compiler.functions.entry import Effect, Family
from cudnn_act.torch.compiler.metadata import tensors_of


def feeding_sharp_ops(graph: Graph, effects: Mapping[Node, Effect]) -> set[Node]:
    """The search ends at a matrix product, whose sums blur the last bits of its operands."""
    first, found = _first_of_its_kind(graph), set[Node]()
    for node in reversed(graph.nodes):
        if (
            node.op == "output"
            or effects[node] is Effect.QUERY
            or family_of(node) is Family.PRODUCT
        ):
            continue
        operands = node.all_input_nodes if first[node] in found else _sharp_operands(node)
        found.update(first[operand] for operand in operands)
    return {node for node in graph.nodes if first[node] in found}


def _first_of_its_kind(graph: Graph) -> dict[Node, Node]:
    """For each node, the first that calls the same function on the same values, in any order.

    An expression that is written twice must be rounded in both places or in neither.
    """
    first, by_call = dict[Node, Node](), dict[object, Node]()
    for node in graph.nodes:
        if call := call_of(node):
            operands = map_arg((*call.args, *call.kwargs.values()), first.__getitem__)
            first[node] = by_call.setdefault((call.name, frozenset(map(repr, operands))), node)
        else:
            first[node] = node
    return first


def _sharp_operands(node: Node) -> list[Node]:
    call = call_of(node)
    is_discrete = not all(each.is_floating_point() for each in tensors_of(node))
    if call is None or call.entry.is_exact or is_discrete:
        return node.all_input_nodes
    edges = call.entry.edges(*call.args, **call.kwargs) if call.entry.edges else ()
    return [each for each in edges if isinstance(each, Node)]
