"""Choosing what a region saves for the backward pass.

Each statement's derivative *needs* some values: those that torch saves for it. A result is needed
too if a later op saves it. A need is met if the value is saved, or can be computed from saved ones.
The cheapest set that meets all needs is a minimum cut between the arguments and the needs. So a
region never holds much more than torch would, and a result that lies beyond the cut is recomputed.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import networkx
from torch.fx import Node

from cudnn_act.support.dtypes import DType
from cudnn_act.torch.compiler.drafts import Draft
from cudnn_act.torch.compiler.effects import (
    POOLS,
    PRODUCTS,
    call_of,
    factors_of,
    is_only_read,
    views_of,
)
from cudnn_act.torch.compiler.metadata import (
    elements,
    example,
    hint,
    is_dense,
    is_row_major,
    same_shape,
    storage,
)
from cudnn_act.torch.compiler.region_formula import Body, Ref
from cudnn_act.torch.compiler.rowwise import ROWS
from cudnn_act.torch.compiler.steps import Analysis
from cudnn_act.torch.functions import CONDITIONS, Saves

#: The price of a byte. A tie goes to a result, which then need not be recomputed. Any other value
#: of a statement costs a write.
_RESULT, _ARGUMENT, _INTERMEDIATE = 64, 65, 72
#: The price of a tensor that must not be saved.
_FORBIDDEN = 1 << 80


class Cut(NamedTuple):
    """Values go by their numbers."""

    saved: list[int]
    #: The saved values whose statements must take their derivatives from them.
    by_result: list[int]
    #: The saved arguments that must be copied first.
    copied: list[int]
    #: For each result that can be recomputed, the later ops that would save it.
    consumers: dict[int, list[Node]]


class Memory:
    """What a graph holds for its backward pass in any case, as far as it has been planned.

    ``state`` are the inputs that are parameters or buffers. ``borrowed`` are tensors that unseen
    code may overwrite, such as the graph's results. A region only saves those if torch does.
    """

    def __init__(self, analysis: Analysis, state: Collection[Node], borrowed: Collection[Node]):
        self._analysis = analysis
        self.state, self.borrowed = set(map(storage, state)), set(map(storage, borrowed))
        #: The storages that regions save, and those that they recompute.
        self.saved, self.recomputed = set[object](), set[object]()
        self.consumers = functools.cache(lambda node: list(self._consumers(node)))

    def is_held(self, node: Node) -> bool:
        memory = storage(node)
        is_consumed = memory not in self.recomputed and bool(self.consumers(node))
        return memory in self.state or memory in self.saved or is_consumed

    def _consumers(self, node: Node) -> Iterator[Node]:
        """The products and poolings that save its memory."""
        for view, user in self._uses(node):
            call = call_of(user)
            if not (call and call.name in PRODUCTS | POOLS and _requires_grad(user)):
                continue
            is_flattened = call.name == "linear" and is_dense(view) and example(view).ndim > 2
            is_copied = is_flattened and not is_row_major(example(view))
            is_copied |= example(user).dtype is not example(node).dtype  # as by autocast
            if is_copied:
                continue
            factors = factors_of(call)
            is_bilinear = "mm" in call.name or call.name in ("linear", "matmul")
            # Such a product saves each factor for the other one's gradient.
            if not is_bilinear or any(
                one is view and _requires_grad(other)
                for one, other in zip(factors, factors[::-1], strict=True)
            ):
                yield user

    def is_saved_by_a_step(self, node: Node, but: Collection[Node]) -> bool:
        steps = (self._analysis.steps.get(user) for _, user in self._uses(node) if user not in but)
        return any(step and step.saves_inputs for step in steps)

    def _uses(self, node: Node) -> Iterator[tuple[Node, Node]]:
        views = (view for view in views_of(node) if storage(view) is storage(node))
        return ((view, user) for view in views for user in view.users)


def _requires_grad(node: object) -> bool:
    return isinstance(node, Node) and bool(getattr(example(node), "requires_grad", False))


def cut(draft: Draft, memory: Memory, results: list[Node]) -> Cut | str:
    """The cheapest cut, or the reason why there is none. ``results`` are as later ops get them."""
    region, analysis = draft.region, draft.region.analysis
    body, needs = Body("", draft.statements, DType.FLOAT32, {}), _needs(draft)
    prices = {n: _INTERMEDIATE * draft.elements(n) * draft.dtype(n).size for n in draft.statements}
    targets = [step.target for step in region.steps]  # which the kernel leaves as they are
    for node in region.tensors:
        is_borrowed = storage(node) in memory.borrowed and draft.numbers[node] not in needs
        if is_borrowed or (node not in targets and analysis.may_be_overwritten(node, region.last)):
            prices[draft.numbers[node]] = _FORBIDDEN
    volatile = _volatile(draft, memory, needs)
    for number in volatile - prices.keys():
        prices[number] = _INTERMEDIATE * elements(draft.nodes[number]) * draft.dtype(number).size
    consumers: dict[int, list[Node]] = {}
    for number, node in zip(draft.results, results, strict=True):
        is_saved = number in needs or analysis.steps[draft.nodes[number]].saves_result
        own, size = memory.consumers(node), elements(node) * example(node).itemsize
        if analysis.may_be_overwritten(node, region.last):
            if is_saved:  # torch's gradient would see the write, or fail
                return f"its gradient would need {node.name}, which may be overwritten"
            prices[number] = _FORBIDDEN
        elif memory.is_saved_by_a_step(node, region.nodes) or (own and not is_only_read(node)):
            prices[number] = 0
        elif own or is_saved or storage(node) not in memory.borrowed:
            prices[number] = min(prices[number], _RESULT * size)
            consumers.setdefault(number, []).extend(own)
        else:
            prices[number] = _FORBIDDEN
    consumers = {n: nodes for n, nodes in consumers.items() if nodes and prices[n]}
    chosen = _minimum_cut(draft, memory, prices, needs | consumers.keys())
    consumers = {n: nodes for n, nodes in consumers.items() if n not in chosen}
    used = body.ancestry(needs | consumers.keys(), chosen)
    saved = [n for n in used if n in chosen]
    for number in saved:
        if prices.get(number) == _FORBIDDEN:
            return f"its gradient would need {draft.nodes[number].name}, which may be overwritten"
    known = {*saved, *draft.scalars}
    for number, statement in draft.statements.items():
        if known.issuperset(statement.operands) and not draft.is_statistic(number):
            known.add(number)
    by_result = [
        n
        for n in saved
        if _may_go_by_result(draft, n) and draft.statements[n].operands[0] not in known
    ]
    return Cut(saved, by_result, [n for n in saved if n in volatile], consumers)


def _volatile(draft: Draft, memory: Memory, needs: set[int]) -> set[int]:
    """The parameters and buffers whose later values would spoil gradients that torch gets right.

    They are updated in ways that no version counter sees: by a fused optimizer, through ``.data``,
    or as a batch norm does when it is next called in training.
    """
    steps = draft.region.steps
    frozen = (step for step in steps if step.call.name == "batch_norm" and not step.rows)
    statistics = [node for step in frozen for node in step.tensors[1:3]]
    return {
        draft.numbers[node]
        for node in draft.region.tensors
        if storage(node) in memory.state
        if node in statistics or draft.numbers[node] not in needs
    }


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
        starts[number] = start = "source" if draft.is_statistic(number) else ("operands", number)
        network.add_edge(start, number, capacity=prices[number])
        if start != "source":
            network.add_edges_from((operand, start) for operand in statement.operands)
    network.add_edges_from((number, "sink") for number in needs)
    _, (_, beyond) = networkx.minimum_cut(network, "source", "sink")
    return {number for number, start in starts.items() if number in beyond and start not in beyond}


def tracked(draft: Draft, results: Collection[int]) -> set[int]:
    """The values that a gradient for these results flows through."""
    region = draft.region
    found = {draft.numbers[n] for n in region.tensors if n in region.tracked}
    found -= {draft.numbers[node] for node in region.constants}
    for number, statement in draft.statements.items():
        if statement.name not in CONDITIONS and found.intersection(statement.operands):
            found.add(number)
    reached = set(results)
    for number in reversed(draft.statements):
        if number in reached & found:
            reached.update(draft.statements[number].operands)
    return found & reached


def _needs(draft: Draft) -> set[int]:
    flowing = tracked(draft, draft.results)
    each = (_needed_by(draft, number, flowing) for number in flowing & draft.statements.keys())
    return set().union(*each) - draft.scalars


def _needed_by(draft: Draft, number: int, flowing: set[int]) -> list[int]:
    statement = draft.statements[number]
    operands, row = statement.operands, ROWS.get(statement.name)
    saves = row.saves if row else Saves.NOTHING if statement.name == "cast" else Saves.INPUTS
    if _may_go_by_result(draft, number):
        return [number]
    if saves is Saves.NOTHING:
        chooses = statement.name in ("where", "masked_fill")
        return [n for n in operands if chooses and n not in draft.scalars and _is_bool(draft, n)]
    if saves is Saves.FACTORS:
        pairs = zip(operands, operands[::-1], strict=True)
        return [factor for factor, other in pairs if other in flowing and len(operands) == 2]
    if saves is Saves.DIVISOR and isinstance(statement.args[0], Ref):
        divisor = operands[1:]
        return operands if flowing.intersection(divisor) else divisor
    return operands


def _is_bool(draft: Draft, number: int) -> bool:
    return draft.dtype(number) is DType.BOOL


def _may_go_by_result(draft: Draft, number: int) -> bool:
    """Whether torch takes the statement's derivative from its result, and a kernel can too."""
    statement = draft.statements.get(number)
    row = ROWS.get(statement.name) if statement else None
    if not (statement and row and row.by_result):
        return False
    step = draft.region.analysis.steps[draft.nodes[number]] if number in draft.nodes else None
    rest = (*statement.args[1:], *statement.kwargs.values())
    is_usual = (isinstance(v, tuple) or (isinstance(v, int | float) and 0 < v < 1e30) for v in rest)
    return (step is None or step.saves_result) and all(is_usual)


def shared_gradients(draft: Draft, is_padded: bool) -> tuple[dict[int, int], dict[int, int]]:
    """An addition hands its gradient on as it is, and a kernel need not write copies of that.

    Gives the arguments that get a result's dy, each with that result's place, and the arguments
    that get the same gradient as an earlier one.
    """
    if draft.region.groups or is_padded:
        return {}, {}  # these would hand on views, and autograd only copies a tensor that it shares
    uses = collections.defaultdict[int, list[int]](list)
    for number, statement in draft.statements.items():
        for operand in statement.operands:
            uses[operand].append(number)
    from_dy, from_argument, firsts = {}, {}, dict[object, int]()
    for argument in sorted(tracked(draft, draft.results) - draft.statements.keys()):
        number, value = argument, example(draft.nodes[argument])
        while number not in draft.results and len(uses[number]) == 1:
            statement, node = draft.statements[uses[number][0]], draft.nodes.get(uses[number][0])
            is_sum = statement.name == "add" and not statement.kwargs
            if not (is_sum and node and same_shape(example(node), value)):
                break
            number = uses[number][0]
        is_last = draft.results.count(number) == 1 and not uses[number]
        if is_last and draft.dtype(number) is draft.dtype(argument):
            from_dy[argument] = draft.results.index(number)
        elif (first := firsts.setdefault((number, value.dtype), argument)) != argument:
            from_argument[argument] = first
    return from_dy, from_argument
