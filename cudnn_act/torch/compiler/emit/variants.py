"""Putting the regions' calls into the graph, for the sizes of each call.

Whether a region is large enough to gain follows from a call's real sizes. A graph with dynamic
sizes therefore has several variants, one for each set of regions that is worth fusing. A small
call then runs exactly torch's ops, as it would in a graph that was compiled for its sizes.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any, cast

import torch
from torch.fx import Graph, Node

from cudnn_act.arrays import torch_internals
from cudnn_act.support.caches import Memo
from cudnn_act.torch.compiler import log, notes
from cudnn_act.torch.compiler.cost_model import Choice
from cudnn_act.torch.compiler.effects import call_of, name_of
from cudnn_act.torch.compiler.emit import modes, recomputing
from cudnn_act.torch.compiler.emit.call import RegionCall
from cudnn_act.torch.compiler.functions.entry import Saves
from cudnn_act.torch.compiler.functions.table import OWN
from cudnn_act.torch.compiler.metadata import example, function_of, hint
from cudnn_act.torch.compiler.notes import Note
from cudnn_act.torch.profiling import profiled


def forward(
    graph: Graph, calls: Sequence[RegionCall], dropped: Container[Node], left: Sequence[Note]
) -> Callable[..., Any]:
    """The function that runs the graph, with a kernel for each region that is large enough.

    The results in ``dropped`` are recomputed, in place of being saved by the ops that follow.
    ``left`` has the notes on all that is in no region.
    """
    fusions = [call.fusion for call in calls]
    sizes = [_formula(each.elements) for each in fusions]
    symbols = {symbol for size in sizes for symbol in getattr(size, "free_symbols", ())}
    inputs = [_formula(example(node)) for node in graph.find_nodes(op="placeholder")]
    places = {symbol: n for n, symbol in enumerate(inputs) if symbol in symbols}
    # A size that the inputs do not determine counts as what it was when the graph was traced.
    sizes = [
        size if getattr(size, "free_symbols", set()) <= places.keys() else hint(each.elements)
        for size, each in zip(sizes, fusions, strict=True)
    ]
    variant = functools.cache(functools.partial(_variant, graph, calls, dropped, left))

    def choose(values: Sequence[int]) -> Callable[..., Any]:
        given = dict(zip(places, values, strict=True))
        real = {
            size: size if isinstance(size, int) else int(size.xreplace(given)) for size in {*sizes}
        }
        pairs = zip(sizes, fusions, strict=True)
        return variant(tuple([each.thresholds.choice(real[size]) for size, each in pairs]))

    if not places:
        return choose(())
    by_sizes, positions = Memo[object, Callable[..., Any]](4096), tuple(places.values())

    def run(*args: Any) -> object:
        values = tuple([args[n] for n in positions])
        return (by_sizes.get(values) or by_sizes.remember(values, choose(values)))(*args)

    return run


def _formula(size: object) -> Any:
    """A symbolic size as a SymPy expression, an integer as it is, and None for all else."""
    if isinstance(size, torch.SymInt):
        return torch_internals.size_formula(size)
    return size if isinstance(size, int) else None


def _variant(
    original: Graph,
    calls: Sequence[RegionCall],
    dropped: Container[Node],
    left: Sequence[Note],
    choices: Sequence[Choice],
) -> Callable[..., Any]:
    by_last, own_notes, worth_dropping = dict[Node, RegionCall](), list(left), set[Node]()
    for call, choice in zip(calls, choices, strict=True):
        fusion = call.fusion
        results = {r: ops for r, ops in fusion.recomputable if choice.recomputes and r in dropped}
        if choice.is_faster or results:
            consumers = [node for ops in results.values() for node in ops]
            remarks = [f"recomputed for {log.names(consumers)}"] * bool(consumers)
            purpose = "for speed" if choice.is_faster else "for memory"
            own_notes.append(log.fused(fusion.shown, [purpose, *fusion.remarks, *remarks]))
            by_last[fusion.region.last] = call
            worth_dropping.update(results)
        else:
            reason = "nothing would be dropped" if choice.recomputes else "too small to gain"
            own_notes.append(log.left(fusion.shown, reason))
    notes.say(own_notes)
    replaced = {node for each in by_last.values() for node in each.fusion.nodes}
    heads = {call.fusion.head.nodes[0]: call for call in by_last.values() if call.fusion.head}
    graph, new = Graph(), dict[Node, Any]()
    recomputations: dict[Node, list[Node]] = {}
    for node in original.nodes:
        if node in by_last:
            _insert(graph, by_last[node], worth_dropping, new, recomputations)
        elif node in heads:
            _insert_head(graph, heads[node], new, recomputations)
        elif name_of(node) == "draw_mask" and replaced.isdisjoint(node.users):
            new[node] = None  # the dropout is torch's after all
        elif node not in replaced and node not in new:
            new[node] = graph.node_copy(node, new.__getitem__)
            if (own := call_of(node)) and own.name == OWN:
                new[node].target = profiled(log.names([node]), cast("Any", node.target))
            if node in recomputations:
                _drop_inputs(new[node], recomputations[node])

    def tell() -> None:
        notes.tell(own_notes)

    with graph.inserting_before(graph.output_node()):
        graph.call_function(tell)
    return modes.runnable(graph, original.owning_module)


def _insert(
    graph: Graph,
    call: RegionCall,
    dropped: Container[Node],
    new: dict[Node, Node],
    recomputations: dict[Node, list[Node]],
) -> None:
    """Add a region's call. Note the new node of each result, and what each consumer is to save."""
    fusion = call.fusion
    args = tuple(
        graph.call_method("detach", (new[node],)) if node in fusion.region.constants else new[node]
        for node in fusion.args
    )
    recomputes = any(result in dropped for result, _ in fusion.recomputable)
    given = graph.call_function(call.fused, (recomputes, *args))
    if spares := recomputations.get(fusion.region.last):
        _drop_inputs(given, spares)
    for index, result in enumerate(fusion.results):
        new[result] = graph.call_function(operator.getitem, (given, index))
    for index, (result, consumers) in enumerate(fusion.recomputable, len(fusion.results)):
        if result in dropped:
            recomputation = graph.call_function(operator.getitem, (given, index))
            for consumer in consumers:
                recomputations.setdefault(consumer, []).append(recomputation)


def _insert_head(
    graph: Graph, call: RegionCall, new: dict[Node, Node], recomputations: dict[Node, list[Node]]
) -> None:
    head = call.fusion.head
    assert head
    assert call.head
    args = tuple(recomputations.get(head.nodes[0], ())), *[node and new[node] for node in head.args]
    given = graph.call_function(call.head.logits, args)
    logits, spare = (graph.call_function(operator.getitem, (given, n)) for n in range(2))
    new |= dict.fromkeys(head.nodes, logits)  # of the others, only sizes are read
    recomputations[call.fusion.region.last] = [spare]


def _drop_inputs(consumer: Node, recomputations: Sequence[Node]) -> None:
    call = call_of(consumer)
    saves_result = not call or call.entry.saves is Saves.BOTH
    function = recomputing.dropping(function_of(consumer), saves_result=saves_result)
    consumer.op, consumer.target = "call_function", function
    consumer.args = (tuple(recomputations), *consumer.args)
