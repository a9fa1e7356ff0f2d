"""The way of one graph through the four stages. Its subgraphs come the same way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from cudnn_act.arrays import torch_internals
from cudnn_act.torch.compiler import log
from cudnn_act.torch.compiler.cut import fusion
from cudnn_act.torch.compiler.cut.saving import Memory
from cudnn_act.torch.compiler.emit import variants
from cudnn_act.torch.compiler.emit.call import RegionCall
from cudnn_act.torch.compiler.functions.entry import Objection
from cudnn_act.torch.compiler.functions.table import OWN
from cudnn_act.torch.compiler.group.backward_passes import BackwardPasses
from cudnn_act.torch.compiler.group.heads import Head, head_of
from cudnn_act.torch.compiler.group.regions import Region, regions
from cudnn_act.torch.compiler.group.steps import Analysis
from cudnn_act.torch.compiler.metadata import example, storage
from cudnn_act.torch.compiler.normalise import higher_order, streams
from cudnn_act.torch.compiler.normalise.higher_order import Scope
from cudnn_act.torch.compiler.normalise.simplifying import simplify
from cudnn_act.torch.compiler.notes import Note


def compile_graph(graph: Graph, scope: Scope) -> Callable[..., Any]:
    """The function that runs ``graph``, which it edits."""
    # Normalise.
    higher_order.replace(graph, scope, compile_graph)
    has_streams = scope.is_outermost and streams.insert_switches(graph)
    if has_streams:  # consumers on different streams would have to wait for one recomputation
        scope = scope._replace(recompute=False)
    if any(torch_internals.opens_dual_level(node.target) for node in graph.nodes):
        note = Note(False, "the whole graph", "", "it opens a level of forward-mode AD")
        forward = variants.forward(graph, [], set(), [note])
    else:
        simplify(graph, knows_autocast=scope.knows_autocast)
        forward = _fused(graph, scope)
    return streams.scoped(forward) if has_streams else forward


def _fused(graph: Graph, scope: Scope) -> Callable[..., Any]:
    # Group.
    analysis = Analysis(graph)
    candidates = regions(BackwardPasses(analysis), list(analysis.steps.values()))
    heads, decided = dict[Region, Head](), set[Node]()
    for region in candidates:
        head = head_of(region, eager_rounding=scope.eager_rounding)
        if head and decided.isdisjoint(head.nodes):
            heads[region] = head
            decided.update(head.nodes)

    # Cut each region, and make its call. Either may fail, and its parts are then tried.
    borrowed = [*scope.borrowed, *graph.output_node().all_input_nodes]
    memory = Memory(analysis, scope.state, borrowed)
    pending = [each for each in reversed(candidates) if decided.isdisjoint(each.nodes)]
    calls, notes = list[RegionCall](), list[Note | None]()
    while pending:
        if not (region := pending.pop()).computed:
            continue
        try:
            found = fusion.decide(region, memory, heads.get(region), scope.eager_rounding)
            calls.append(RegionCall(found, memory, inputs_are_guarded=scope.is_outermost))
        except Objection as objection:
            if region.computed[1:] and not isinstance(objection, fusion.NoGain):
                notes.append(log.left(region.shown, f"as a whole, {objection}"))
                pending += reversed(region.split())
                continue
            is_own = [step.call.name for step in region.computed] == [OWN]
            reason = "it is one of this library's kernels already" if is_own else str(objection)
            notes.append(log.left(region.shown, reason))
            decided |= region.nodes
        else:
            if found.cut:
                memory.note(found.draft, found.cut, found.results)
            decided.update(found.nodes)
    others = (node for node in graph.nodes if node not in decided)
    notes += [log.left_if_memory_bound(node, _objection(analysis, node)) for node in others]

    # Emit. There is no point in dropping what a later region has come to save. The option only acts
    # here, so it decides no cut, and changes no kernel.
    results = (result for call in calls for result, _ in call.fusion.recomputable)
    dropped = {each for each in results if scope.recompute and storage(each) not in memory.saved}
    return variants.forward(graph, calls, dropped, list(filter(None, notes)))


def _objection(analysis: Analysis, node: Node) -> str | None:
    """Why a node is in no region, if there is more to say than that no region has its op."""
    if node not in analysis.steps:
        return analysis.objections.get(node)
    if example(node).dtype is torch.bool:
        return "its result is a condition that an op outside any region needs"
    return "it has more tensors than a region takes, or results of several shapes"
