"""Deciding what becomes of each region: its formula, what it saves, and where its kernel writes."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from cudnn_act.arrays import torch_internals
from cudnn_act.torch.compiler import cost_model, guards, kernels, log, placing, saving
from cudnn_act.torch.compiler.backward_passes import BackwardPasses
from cudnn_act.torch.compiler.drafts import Draft
from cudnn_act.torch.compiler.effects import OWN
from cudnn_act.torch.compiler.launchers import Launcher
from cudnn_act.torch.compiler.metadata import elements, example, storage
from cudnn_act.torch.compiler.regions import Region, regions
from cudnn_act.torch.compiler.simplifying import simplify
from cudnn_act.torch.compiler.steps import Analysis

_NO_GAIN = "a kernel would neither spare a pass over memory nor let a tensor be dropped"


class Options(NamedTuple):
    """What ``torch.compile`` takes as ``options``."""

    eager_rounding: bool = False
    recompute: bool = True


class Inputs(NamedTuple):
    """What is known about a graph's inputs."""

    #: Parameters and buffers, which are held in any case.
    state: Collection[Node]
    #: Those whose dtypes and strides Dynamo checks at each call. A subgraph has none.
    checked: Collection[Node] = ()
    #: Those that the graph around a subgraph may overwrite before the backward pass.
    borrowed: Collection[Node] = ()
    #: A function's backward graph is traced under the autocast of its forward pass, and may run
    #: without it.
    knows_autocast: bool = True


class Replacement(NamedTuple):
    """A call that can stand in for a region's nodes."""

    #: For the log: its steps, and what is special about its kernel.
    shown: Sequence[Node]
    notes: Sequence[str]
    nodes: Sequence[Node]
    #: The node in whose place the call goes.
    place: Node
    function: Callable[..., object]
    args: Sequence[Node]
    #: The arguments that must not get a gradient from it.
    detached: Sequence[Node]
    results: Sequence[Node]
    #: After the results it gives some recomputations. For each, the memory that it makes again,
    #: and the ops that are to save it in place of that.
    consumers: Sequence[tuple[object, Sequence[Node]]]
    #: The size of its kernel, which may be symbolic, and the size from which the call is worth it.
    elements: int | torch.SymInt
    least_elements: float


def plan(graph: Graph, inputs: Inputs, options: Options) -> list[Replacement]:
    """The calls for all regions that would gain at some size."""
    if any(torch_internals.opens_dual_level(node.target) for node in graph.nodes):
        log.left([], "it opens a level of forward-mode AD")
        return []
    simplify(graph, knows_autocast=inputs.knows_autocast)
    analysis = Analysis(graph, inputs.checked)
    returned = graph.output_node().all_input_nodes
    memory = saving.Memory(analysis, inputs.state, [*inputs.borrowed, *returned])
    planner = _Planner(memory, options)
    found = list(planner.plan(regions(BackwardPasses(analysis), list(analysis.steps.values()))))
    for node in graph.nodes:
        if node not in planner.decided:
            log.left_if_memory_bound(node, _objection(analysis, node))

    def dropping(each: Replacement) -> Replacement:
        """There is no point in dropping what a later region has come to save.

        The option only acts here. So it decides no region and no cut, and changes no bit.
        """
        is_dropped = (options.recompute and m not in memory.saved for m, _ in each.consumers)
        pairs = zip(each.consumers, is_dropped, strict=True)
        return each._replace(consumers=[(m, nodes if flag else ()) for (m, nodes), flag in pairs])

    return list(map(dropping, found))


def _objection(analysis: Analysis, node: Node) -> str | None:
    """Why a node is in no region, if there is more to say than that no region has its op."""
    if node not in analysis.steps:
        return analysis.objections.get(node)
    if example(node).dtype is torch.bool:
        return "its result is a condition that an op outside any region needs"
    return "it has more tensors than a region takes, or results of several shapes"


class _Planner:
    def __init__(self, memory: saving.Memory, options: Options) -> None:
        self._memory, self._options = memory, options
        #: The nodes of the regions that have been planned, or that the log has accounted for.
        self.decided: set[Node] = set()

    def plan(self, candidates: Sequence[Region]) -> Iterator[Replacement]:
        for region in candidates:
            if not region.computed:
                continue
            found = self._replacement(region) if region.results else "nothing uses its result"
            self.decided |= region.nodes
            if isinstance(found, Replacement):
                self.decided.update(found.nodes)
                yield found
            elif [step.call.name for step in region.computed] == [OWN]:
                log.left(region.shown, "it is one of this library's kernels already")
            elif found == _NO_GAIN or not (region.results and region.computed[1:]):
                log.left(region.shown, found)
            else:
                log.left(region.shown, found, " as a whole")
                self.decided -= region.nodes
                yield from self.plan(region.split())

    def _replacement(self, region: Region) -> Replacement | str:
        pad, padding = placing.padding(region)
        results = [pad] if pad else region.results
        is_consumed = region.needs_gradient and any(map(self._memory.consumers, results))
        if cost_model.least_elements(region, is_consumed, bool(pad)) == math.inf:
            return _NO_GAIN
        reused = None if pad else placing.dead_input(region)
        largest = sorted(region.tensors, key=elements, reverse=True)
        first = reused or next((node for node in largest if placing.sets_order(node, region)), None)
        if not (first := first or placing.row_major_model(region)):
            return "its result would not have the strides that torch gives it"
        # Autograd saves the tensors in this order. For `checkpoint`, it must not follow strides.
        in_order = region.tensors if region.needs_gradient else [first, *region.tensors]
        args = [*dict.fromkeys(in_order), *region.numbers]
        draft = Draft(region, args, self._options.eager_rounding)
        cut = saving.cut(draft, self._memory, results) if region.needs_gradient else None
        if isinstance(cut, str):
            return cut
        least = cost_model.least_elements(region, bool(cut and cut.consumers), bool(pad))
        if least == math.inf:
            return _NO_GAIN
        kernel = kernels.launcher(draft, cut, first, reused is not None, padding)
        if isinstance(kernel, str):
            return kernel
        by_number = dict(zip(draft.results, results, strict=True))
        consumers = [(storage(by_number[n]), c) for n, c in (cut.consumers if cut else {}).items()]
        if cut:
            self._note(draft, cut, results)
        notes = [f"as {name}" for name in draft.recovered]
        notes += [f"over {first.name}"] * bool(reused) + ["written into its padding"] * bool(pad)
        nodes = [step.node for step in region.steps] + ([pad] if pad else [])
        outputs = [*results, *[None] * len(consumers)]
        return Replacement(
            region.shown + ([pad] if pad else []),
            notes,
            nodes,
            region.last,
            _guarded(region, kernel, guards.unfused(nodes, [*args, *region.others], outputs), args),
            [*args, *region.others],
            region.constants,
            results,
            consumers,
            math.prod(example(region.largest).shape),
            least,
        )

    def _note(self, draft: Draft, cut: saving.Cut, results: Sequence[Node]) -> None:
        kept = set(cut.saved) - set(cut.copied)
        given = (node for node in draft.region.tensors if draft.numbers[node] in kept)
        self._memory.saved.update(map(storage, given))
        for number, node in zip(draft.results, results, strict=True):
            if number in cut.saved:
                self._memory.saved.add(storage(node))
            elif number in cut.consumers:
                self._memory.recomputed.add(storage(node))


def _guarded(region: Region, kernel: Launcher, torchs: Launcher, args: Sequence[Node]) -> Launcher:
    """It takes ``args``, and then the region's ``others``."""
    count, own = len(args), kernel
    if region.others:

        def kernel(*values: object) -> object:
            return own(*values[:count])

    if region.numbers:
        dtypes = {step.dtype for step in region.steps if step.numbers}
        largest = min(torch.finfo(dtype).max for dtype in dtypes)
        places = slice(count - len(region.numbers), count)
        kernel = guards.checking_numbers(kernel, torchs, places, largest)
    if any(step.rows and step.rows.needs_autocast for step in region.steps):
        kernel = guards.checking_autocast(kernel, torchs, example(region.last).device.type)
    return guards.checking_tensors(region, kernel, torchs, args)
