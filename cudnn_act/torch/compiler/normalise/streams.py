"""Running each node on the stream that the user's code chose for it.

Dynamo records ``with stream:`` only as an annotation on the nodes inside, which holds an index into
its table of the objects that the graph uses. Here each change of stream becomes a node. Its effect
is unknown to the analysis, so no region crosses it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node

from cudnn_act.arrays import torch_internals
from cudnn_act.arrays.torch_internals import PRIVATE, stream_index
from cudnn_act.torch.compiler.metadata import add_input


def is_needed_by(inner: Node, caller: Node) -> bool:
    """Whether a node in the body of a higher-order op needs Dynamo's table.

    Each compiled call overwrites that table, so a body that runs in the backward pass would find
    another call's streams there.
    """
    is_elsewhere = stream_index(inner) not in (None, stream_index(caller))
    return inner.op.startswith("call") and (
        is_elsewhere or torch_internals.reads_object_table(inner.target)
    )


def insert_switches(graph: Graph) -> bool:
    """False if it needs none. Otherwise it gains a last input, which ``scoped`` supplies."""
    calls = [node for node in graph.nodes if node.op.startswith("call")]
    if all(stream_index(node) is None for node in calls):
        return False
    scope = add_input(graph, "stream_scope")
    # A graph drops each tensor after its last use. If that is on another stream than the tensor
    # came from, its memory could be reused too early. So such tensors are held to the end.
    shared = {
        given: None
        for node in calls
        for given in node.all_input_nodes
        if stream_index(given) != stream_index(node)
    }
    current = None
    for node in calls:
        if stream_index(node) != current:
            with graph.inserting_before(node):
                graph.call_function(switch_stream, (scope, current := stream_index(node)))
    with graph.inserting_before(graph.output_node()):
        graph.call_function(switch_stream, (scope, None, *shared))
    return True


def switch_stream(scope: contextlib.ExitStack, index: int | None, *held: object) -> None:
    scope.close()
    if index is not None:
        scope.enter_context(PRIVATE.object_of_graph(index))


def scoped(forward: Callable[..., Any]) -> Callable[..., Any]:
    """``forward``, such that the caller's stream is current again even after an error."""

    def run(*args: object) -> object:
        with contextlib.ExitStack() as scope:
            return forward(*args, scope)

    return run
