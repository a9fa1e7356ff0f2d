"""Where a region's gradient flows, and which values it needs. Values go by their numbers."""

from __future__ import annotations

import collections
import inspect
import itertools
from collections.abc import Collection

from cudnn_act.support.dtypes import DType
from cudnn_act.torch.compiler.cut.drafts import Draft
from cudnn_act.torch.compiler.functions.entry import Ref, Saves
from cudnn_act.torch.compiler.metadata import example, same_shape


def tracked(draft: Draft, results: Collection[int]) -> set[int]:
    """The values that a gradient for these results flows through."""
    region = draft.region
    found = {draft.numbers[n] for n in region.tensors if n in region.tracked}
    found -= {draft.numbers[node] for node in region.constants}
    for number, statement in draft.statements.items():
        if not draft.entry(number).gives_bools and found.intersection(statement.operands):
            found.add(number)
    reached = set(results)
    for number in reversed(draft.statements):
        if number in reached & found:
            reached.update(draft.statements[number].operands)
    return found & reached


def needs(draft: Draft) -> tuple[set[int], set[int]]:
    """The values that the gradient needs, and those of them that torch saves too."""
    flowing, found, saved_by_torch = tracked(draft, draft.results), set[int](), set[int]()
    for number in flowing & draft.statements.keys():
        needed = set(_needed_by(draft, number, flowing)) - draft.scalars
        found |= needed
        saved_by_torch |= needed if _saves_as_torch_does(draft, number) else set()
    copying = (step for step in draft.region.steps if step.saves_copies)
    return found, saved_by_torch - {
        draft.numbers[node] for step in copying for node in step.tensors
    }


def _saves_as_torch_does(draft: Draft, number: int) -> bool:
    """False where torch saves a result or a value in between, and a kernel needs the operands."""
    statement, step = draft.statements[number], draft.step(number)
    if step and step.saves_result:
        return may_go_by_result(draft, number)
    if (saves := draft.entry(number).saves) is Saves.DIVISOR:
        # A number over a tensor is a product with its reciprocal.
        return isinstance(first := statement.args[0], Ref) and first.number not in draft.scalars
    return saves is not Saves.INTERMEDIATE


def _needed_by(draft: Draft, number: int, flowing: set[int]) -> list[int]:
    statement = draft.statements[number]
    operands, entry = statement.operands, draft.entry(number)
    saves = entry.saves
    if may_go_by_result(draft, number):
        return [number]
    if saves is Saves.NOTHING:
        return []
    if saves is Saves.CONDITION:
        return [n for n in operands if n not in draft.scalars and draft.dtype(n) is DType.BOOL]
    if entry.addend and entry.formula:
        given = inspect.signature(entry.formula).bind(*statement.args, **statement.kwargs).arguments
        operands = [v.number for k, v in given.items() if isinstance(v, Ref) and k != entry.addend]
    if saves is Saves.FACTORS:
        return [factor for factor, other in itertools.permutations(operands, 2) if other in flowing]
    if saves is Saves.DIVISOR and isinstance(statement.args[0], Ref):
        divisor = operands[1:]
        return operands if flowing.intersection(divisor) else divisor
    return operands


def may_go_by_result(draft: Draft, number: int) -> bool:
    """Whether torch takes the statement's derivative from its result, and a kernel can too."""
    statement = draft.statements.get(number)
    if not (statement and draft.entry(number).by_result):
        return False
    step = draft.step(number)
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
