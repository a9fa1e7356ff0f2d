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

from cudnn_act.torch.compiler.effects import OWN, PRODUCTS, Effect, call_of, name_of
from cudnn_act.torch.compiler.metadata import tensors_of
from cudnn_act.torch.compiler.rowwise import ROWS


def feeding_sharp_ops(graph: Graph, effects: Mapping[Node, Effect]) -> set[Node]:
    """The search ends at a matrix product, whose sums blur the last bits of its operands."""
    found = set[Node]()
    for node in reversed(graph.nodes):
        if node.op == "output" or effects[node] is Effect.QUERY or name_of(node) in PRODUCTS:
            continue
        found.update(node.all_input_nodes if node in found else _sharp_operands(node))
    return found


def _sharp_operands(node: Node) -> list[Node]:
    call = call_of(node)
    is_discrete = not all(each.is_floating_point() for each in tensors_of(node))
    if call is None or call.name == OWN or is_discrete:
        return node.all_input_nodes
    row = ROWS.get(call.name)
    if not (row and (row.is_exact or row.has_limited_domain)):
        return []
    if call.name == "div" and not call.kwargs:
        return [divisor for divisor in call.args[1:] if isinstance(divisor, Node)]
    exponent = call.argument(1, "exponent") if call.name == "pow" else None
    is_polynomial = isinstance(exponent, int | float) and exponent >= 0 and exponent % 1 == 0
    return [] if is_polynomial else node.all_input_nodes
