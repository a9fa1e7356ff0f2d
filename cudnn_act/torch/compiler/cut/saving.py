"""Choosing what a region saves for the backward pass.

Each statement's derivative *needs* some values: those that torch saves for it. A result is needed
too if a later op saves it. A need is met if the value is saved, or can be computed from saved ones.
The cheapest set that meets all needs is a minimum cut between the arguments and the needs. So a
region never holds much more than torch would, and a result that lies beyond the cut is recomputed.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import networkx
from torch.fx import Node

from cudnn_act.torch.compiler.cut import derivatives
from cudnn_act.torch.compiler.cut.drafts import Draft, ancestry
from cudnn_act.torch.compiler.effects import call_of, is_only_read, memories_of, views_of
from cudnn_act.torch.compiler.functions.entry import Family, Objection, Saves
from cudnn_act.torch.compiler.group.regions import Region
from cudnn_act.torch.compiler.group.steps import Analysis
from cudnn_act.torch.compiler.metadata import (
    elements,
    example,
    hint,
    is_dense,
    is_row_major,
    requires_grad,
    storage,
)

#: Relative costs of saving one byte. They are nearly equal, and only break ties. A result is
#: cheapest, because saving it spares a recomputation. The kernel must also write an intermediate
#: value, and a copy takes a launch of its own.
_RESULT, _ARGUMENT, _INTERMEDIATE, _COPY = 64, 65, 72, 80
#: The price of a tensor that must not be saved.
_FORBIDDEN = 1 << 80


class Cut(NamedTuple):
    """Values go by their numbers."""

    saved: list[int]
    #: The saved values whose statements must take their derivatives from them.
    by_result: list[int]
    #: The saved arguments that are copied first, if they are leaves of autograd's graph.
    copied: list[int]
    #: The values on which the gradient depends. Only these have second derivatives.
    has_curvature: set[int]
    #: For each result that can be recomputed, the later ops that would save it.
    consumers: dict[int, list[Node]]


class Memory:
    """What a graph holds for its backward pass in any case, as far as it has been planned.

    ``state`` are the inputs that are parameters or buffers. ``borrowed`` are tensors that unseen
    code may overwrite, such as the graph's results. A region only saves those if torch does.
    """

    def __init__(self, analysis: Analysis, state: Collection[Node], borrowed: Collection[Node]):
        self._analysis = analysis
        self._state = set(map(storage, state))
        self._borrowed = set[object]().union(*map(memories_of, borrowed))
        #: The storages that regions save, and those that they recompute.
        self.saved, self._recomputed = set[object](), set[object]()
        calls = ((node, call_of(node)) for node in analysis.position if requires_grad(node))
        self.saved.update(
            storage(n) for n, call in calls if call and call.entry.saves is Saves.BOTH
        )
        self.consumers = functools.cache(lambda node: list(self._consumers(node)))

    def is_state(self, node: Node) -> bool:
        return not self._state.isdisjoint(memories_of(node))

    def is_borrowed(self, node: Node) -> bool:
        return not self._borrowed.isdisjoint(memories_of(node))

    def note(self, draft: Draft, cut: Cut, results: Sequence[Node]) -> None:
        """Take a region's cut into account for those that follow."""
        kept = set(cut.saved) - set(cut.copied)
        given = (node for node in draft.region.tensors if draft.numbers[node] in kept)
        self.saved.update(map(storage, given))
        for number, node in zip(draft.results, results, strict=True):
            if number in cut.saved:
                self.saved.add(storage(node))
            elif number in cut.consumers:
                self._recomputed.add(storage(node))

    def is_held(self, node: Node) -> bool:
        memory = storage(node)
        is_consumed = memory not in self._recomputed and bool(self.consumers(node))
        return memory in self._state or memory in self.saved or is_consumed

    def _consumers(self, node: Node) -> Iterator[Node]:
        """The products and poolings that save its memory."""
        for view, user in self._uses(node):
            call = call_of(user)
            if not (
                call
                and call.entry.family in (Family.PRODUCT, Family.POOLING)
                and requires_grad(user)
            ):
                continue
            is_flattened = call.name == "linear" and is_dense(view) and example(view).ndim > 2
            is_copied = is_flattened and not is_row_major(example(view))
            is_copied |= example(user).dtype is not example(node).dtype  # as by autocast
            if is_copied:
                continue
            pairs = itertools.permutations(call.factors, 2)
            is_needed = any(one is view and requires_grad(other) for one, other in pairs)
            if is_needed or call.entry.saves is not Saves.FACTORS:
                yield user

    def is_saved_by_a_step(self, node: Node, but: Collection[Node]) -> bool:
        steps = (self._analysis.steps.get(user) for _, user in self._uses(node) if user not in but)
        return any(step and step.saves_inputs for step in steps)

    def _uses(self, node: Node) -> Iterator[tuple[Node, Node]]:
        views = (view for view in views_of(node) if storage(view) is storage(node))
        return ((view, user) for view in views for user in view.users)


def cut(draft: Draft, memory: Memory, results: list[Node], logits: Node | None) -> Cut:
    """The cheapest cut, or an ``Objection``. ``results`` are as later ops get them.

    ``logits`` is an input that an output head makes again if the caller overwrites it.
    """
    needs, saved_by_torch = derivatives.needs(draft)
    saved_by_torch |= {draft.numbers[logits]} if logits else set()
    prices = _prices(draft, memory, results, saved_by_torch)
    consumers: dict[int, list[Node]] = {}
    for number, node in zip(draft.results, results, strict=True):
        if 0 < prices[number] < _FORBIDDEN and memory.consumers(node):
            consumers.setdefault(number, []).extend(memory.consumers(node))

    # A parameter that torch saves too is free as it is. It only has a price as a source of others.
    free = {
        n
        for n in needs & saved_by_torch
        if n < len(draft.args) and prices.get(n, _FORBIDDEN) < _FORBIDDEN
    }
    chosen = _minimum_cut(draft, memory, prices, (needs - free) | consumers.keys())
    # The consumers of a chosen result save it themselves.
    consumers = {number: nodes for number, nodes in consumers.items() if number not in chosen}
    used = ancestry(draft.statements, (needs - free) | consumers.keys(), chosen)
    sources = chosen.intersection(used)
    saved = sorted(sources | free)
    for number in saved:
        if prices.get(number) == _FORBIDDEN:
            raise _overwritten(draft.nodes[number])
    return Cut(
        saved,
        _by_result(draft, sources),
        _copied(draft, memory, saved, set(used) - chosen, saved_by_torch),
        derivatives.tracked(draft, needs),
        consumers,
    )


def _copied(
    draft: Draft, memory: Memory, saved: list[int], recomputed: set[int], saved_by_torch: set[int]
) -> list[int]:
    """The saved inputs whose later values could spoil a gradient that torch gets right.

    Autograd does not notice when a leaf is rewritten by a fused optimizer, through ``.data`` or by
    NumPy. That matters if torch does not save the leaf, or if it is a weight from which other
    values are computed again. A weight is a parameter, a buffer, or any input that is broadcast.
    """
    region, found = draft.region, []
    read = {n for number in recomputed - draft.scalars for n in draft.statements[number].operands}
    for node in filter(region.analysis.is_an_input, region.tensors):
        is_weight = memory.is_state(node) or elements(node) < elements(region.largest)
        if (n := draft.numbers[node]) in saved and (
            n not in saved_by_torch or (is_weight and n in read)
        ):
            found.append(n)
    return found


def _overwritten(node: Node) -> Objection:
    return Objection(f"its gradient would need {node.name}, which may be overwritten")


def _prices(
    draft: Draft, memory: Memory, results: list[Node], saved_by_torch: set[int]
) -> dict[int, int]:
    """What it costs to save each value."""
    prices = {n: _INTERMEDIATE * draft.elements(n) * draft.dtype(n).size for n in draft.statements}
    for number, node in zip(draft.results, results, strict=True):
        # torch saves what is inside a padding, and not the padded tensor.
        is_saved_by_torch = number in saved_by_torch and node in draft.numbers
        price = _price_of_result(draft.region, memory, node, is_saved_by_torch)
        prices[number] = price if price == _FORBIDDEN else min(prices[number], price)
    return prices | _prices_of_arguments(draft, memory, saved_by_torch)


def _prices_of_arguments(draft: Draft, memory: Memory, saved_by_torch: set[int]) -> dict[int, int]:
    """Only for those that must not be saved, and those that would be copied."""
    region, analysis, prices = draft.region, draft.region.analysis, {}
    targets = [step.target for step in region.steps]  # which the kernel leaves as they are
    for node in region.tensors:
        number, value = draft.numbers[node], example(node)
        # Whether a tracked input is a leaf can change from call to call, so it has no say here.
        is_leaf = analysis.is_an_input(node) and not value.requires_grad
        if (memory.is_borrowed(node) and number not in saved_by_torch) or (
            node not in targets and analysis.may_be_overwritten(node, region.last)
        ):
            prices[number] = _FORBIDDEN
        elif memory.is_state(node) or (is_leaf and number not in saved_by_torch):
            prices[number] = _COPY * elements(node) * value.itemsize
    return prices


def _price_of_result(region: Region, memory: Memory, node: Node, is_saved_by_torch: bool) -> int:
    step = region.analysis.steps.get(node)
    is_saved_by_torch = is_saved_by_torch or bool(step and step.saves_result)
    consumers = memory.consumers(node)
    if region.analysis.may_be_overwritten(node, region.last):
        if is_saved_by_torch:  # torch's own gradient would see the write, or fail
            raise _overwritten(node)
        return _FORBIDDEN
    if memory.is_saved_by_a_step(node, region.nodes) or (consumers and not is_only_read(node)):
        return 0
    if consumers or is_saved_by_torch or not memory.is_borrowed(node):
        return _RESULT * elements(node) * int(example(node).itemsize)
    return _FORBIDDEN


def _by_result(draft: Draft, saved: set[int]) -> list[int]:
    """The saved values whose statements' operands are neither saved nor computed again."""
    known = {*saved, *draft.scalars}
    for number, statement in draft.statements.items():
        if known.issuperset(statement.operands) and not draft.entry(number).is_statistic:
            known.add(number)
    possible = (n for n in sorted(saved) if derivatives.may_go_by_result(draft, n))
    return [n for n in possible if draft.statements[n].operands[0] not in known]


def _minimum_cut(draft: Draft, memory: Memory, prices: dict[int, int], needs: set[int]) -> set[int]:
    """Each value is an edge, at its price. Views of one tensor share theirs."""
    network = networkx.DiGraph()
    network.add_nodes_from(("source", "sink"))
    starts: dict[int, object] = {}
    for node in draft.region.tensors:
        number = draft.numbers[node]
        starts[number] = "source"
        if number in prices:
            network.add_edge("source", number, capacity=prices[number])
        else:
            size = hint(example(node).untyped_storage().nbytes()) or elements(node)
            price = 0 if memory.is_held(node) else _ARGUMENT * size
            network.add_edge("source", storage(node), capacity=price)
            network.add_edge(storage(node), number)
    for number, statement in draft.statements.items():
        starts[number] = start = (
            "source" if draft.entry(number).is_statistic else ("operands", number)
        )
        network.add_edge(start, number, capacity=prices[number])
        if start != "source":
            network.add_edges_from((operand, start) for operand in statement.operands)
    network.add_edges_from((number, "sink") for number in needs)
    _, (_, beyond) = networkx.minimum_cut(network, "source", "sink")
    return {number for number, start in starts.items() if number in beyond and start not in beyond}
