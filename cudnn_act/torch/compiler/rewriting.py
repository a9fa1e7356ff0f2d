"""Deciding what becomes of each region: its formula, and where its kernel writes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from cudnn_act import ops
from cudnn_act.arrays import numpy_arrays, torch_internals, torch_tensors
from cudnn_act.arrays.base import Spec
from cudnn_act.calls.arguments import Abstract
from cudnn_act.calls.call import dense_like
from cudnn_act.calls.operation import Operation
from cudnn_act.devices.base import HOST
from cudnn_act.ops.define import FROM_RESULT, definition_of
from cudnn_act.support.caches import Memo
from cudnn_act.support.dtypes import DType
from cudnn_act.torch.compiler import cost_model, guards, launchers, layouts, patterns
from cudnn_act.torch.compiler.effects import OWN, Effect, call_of
from cudnn_act.torch.compiler.metadata import (
    elements,
    example,
    has_strides,
    hints,
    is_dense,
    laid_out_alike,
    same_shape,
    storage,
)
from cudnn_act.torch.compiler.region_formula import Ref, RegionFormula, Statement
from cudnn_act.torch.compiler.regions import Region, regions
from cudnn_act.torch.compiler.steps import LOG, Analysis, Step
from cudnn_act.torch.operators import key_for

#: From this many elements on, writing over a dead input is faster than allocating.
_WORTH_REUSING = 1 << 14
#: On a CPU, torch rounds a number to the tensor's dtype before it does these.
_ROUNDING_NUMBERS = ("add", "sub", "rsub", "pow")

_OPERATIONS: Memo[str, Operation] = Memo(1024)


class Replacement(NamedTuple):
    """A call that can stand in for a region's nodes."""

    #: For the log: its steps, and what is special about its kernel.
    name: str
    notes: str
    nodes: Sequence[Node]
    #: The node in whose place the call goes.
    place: Node
    function: Callable[..., object]
    args: Sequence[Node]
    #: The arguments that must not get a gradient from it.
    detached: Sequence[Node]
    results: Sequence[Node]
    #: The size of a result, which may be symbolic, and the size from which the call is worth it.
    elements: int | torch.SymInt
    least_elements: float


def plan(graph: Graph, inputs: Sequence[object], eager_rounding: bool) -> list[Replacement]:
    """The calls for all regions that would gain at some size."""
    if any(torch_internals.opens_dual_level(node.target) for node in graph.nodes):
        LOG.info("left the whole graph: it opens a level of forward-mode AD")
        return []
    placeholders = zip(graph.find_nodes(op="placeholder"), inputs, strict=False)
    weights = [node for node, value in placeholders if type(value) is torch.nn.Parameter]
    analysis = Analysis(graph)
    planner = _Planner(analysis, list(filter(is_dense, weights)), eager_rounding)
    return list(planner.plan(regions(analysis, list(analysis.steps.values()))))


class _Planner:
    def __init__(self, analysis: Analysis, weights: list[Node], eager_rounding: bool) -> None:
        self._analysis, self._eager_rounding = analysis, eager_rounding
        self._weights = set(map(storage, weights))

    def plan(self, candidates: Sequence[Region]) -> Iterator[Replacement]:
        for region in candidates:
            if not region.results or [step.call.name for step in region.computed] == [OWN]:
                continue
            if cost_model.least_elements(region) == math.inf:
                LOG.info("left %s: too small to gain", region)
            elif isinstance(found := self._replacement(region), Replacement):
                yield found
            else:
                LOG.info("left %s%s: %s", region, " as a whole" * bool(region.steps[1:]), found)
                yield from self.plan(region.split())

    def _replacement(self, region: Region) -> Replacement | str:
        step = region.steps[0]
        is_alone = len(region.steps) == 1 and region.needs_gradient
        if is_alone and step.row.saves.is_result(step.call.in_place):
            return _saving_the_result(region, step)
        if objection := cost_model.objection_of_autograd(region, self._weights):
            return objection
        reused = self._dead_input(region)
        largest = sorted(region.tensors, key=elements, reverse=True)
        first = reused or next((node for node in largest if _sets_order(node, region)), None)
        if first is None:
            return "its result would not have the strides that torch gives it"
        # Autograd saves the tensors in this order. For `checkpoint`, it must not follow strides.
        in_order = region.tensors if region.needs_gradient else [first, *region.tensors]
        args = [*dict.fromkeys(in_order), *region.numbers]
        operation, found = self._operation(region, args, first)
        abstract = [_abstract(node) if node in region.tensors else 1.0 for node in args]
        try:
            recipe = operation.recipe(tuple(abstract))
        except (TypeError, ValueError) as error:
            return f"no kernel takes its arguments ({error})"
        if recipe.specs[recipe.results[0]].shape != hints(example(region.last).shape):
            return "its result has another shape than its arguments broadcast to"
        notes = [f"as {name}" for name in found]
        pad, amounts, fill = self._padding(region, first)
        if pad and any(amounts):
            kernel = launchers.padding(operation, amounts, fill, example(pad))
        elif reused:
            kernel = launchers.overwriting(operation, len(region.results))
            notes.append(f"over {first.name}")
        elif region.needs_gradient:
            kernel = launchers.tracking(operation, [step.call.name for step in region.computed])
        else:
            kernel = launchers.allocating(operation)
        return _guarded(region, kernel, args, notes + [f"into {pad}"] * bool(pad), pad)

    def _padding(self, region: Region, first: Node) -> tuple[Node | None, Sequence[int], float]:
        """If all that happens to the result is constant padding: its node, amounts and value."""
        result, epoch = region.results[0], self._analysis.epoch
        pad, *others = result.users
        call = call_of(pad)
        if others or region.results[1:] or region.needs_gradient or not call or call.name != "pad":
            return None, (), 0
        amounts, fill = call.argument(1, "pad"), call.argument(3, "value")
        fill = 0 if fill is None else fill
        fits = (
            call.argument(2, "mode", "constant") == "constant"
            and isinstance(amounts, tuple | list)
            and all(isinstance(n, int) and n >= 0 for n in amounts)
            and isinstance(fill, int | float)
            and epoch[pad] == epoch[result]
            and not self._analysis.is_reshaped(pad)
            and same_shape(example(first), example(result))
            and 1 not in hints(example(pad).shape)[1:]  # so that its strides tell its order
            and layouts.has_its_real_order(pad)
            and (any(amounts) or laid_out_alike(example(pad), example(result)))
        )
        return (pad, tuple(amounts), fill) if fits else (None, (), 0)

    def _operation(
        self, region: Region, args: Sequence[Node], first: Node
    ) -> tuple[Operation, list[str]]:
        refs = {node: Ref(n) for n, node in enumerate([*args, *(s.node for s in region.computed)])}
        refs |= {step.node: refs[region.original(step.node)] for step in region.steps}
        wide = any(step.dtype is torch.float64 for step in region.steps)
        statements = [self._statement(step, refs) for step in region.computed]
        statements, found = patterns.recovered(statements, len(args), 1e-15 if wide else 1e-7)
        results = [(refs[node], _abstract(node).dtype) for node in region.results]
        leading = sum(example(node).is_floating_point() for node in args[: args.index(first)])
        key = repr(details := (len(args), statements, results, leading))
        if key not in _OPERATIONS:
            _OPERATIONS.remember(key, _of_formula(*details))
        return _OPERATIONS[key], found

    def _statement(self, step: Step, refs: dict[Node, Ref]) -> Statement:
        name, args, kwargs = step.call[:3]
        dtype = DType(str(step.dtype).removeprefix("torch."))
        narrow = dtype if dtype.size == 2 else None
        is_eager = self._eager_rounding
        on_cpu = example(step.node).is_cpu
        also = is_eager and name in _ROUNDING_NUMBERS and on_cpu
        before = narrow if step.row.is_exact or also else None
        after = narrow if is_eager or name == "cast" else None
        given = {key: refs[v] if isinstance(v, Node) else v for key, v in kwargs.items()}
        return Statement(
            name,
            tuple(refs[v] if isinstance(v, Node) else v for v in args),
            given,
            before,
            after,
            name != "threshold"
            or not on_cpu,  # only there does torch compare with the exact number
        )

    def _dead_input(self, region: Region) -> Node | None:
        """An input that has the first result's layout, and whose memory nothing else can reach."""
        result = example(region.results[0])
        size = math.prod(result.shape)
        if region.needs_gradient or (isinstance(size, int) and size < _WORTH_REUSING):
            return None
        for node in region.tensors:
            value = example(node)
            fits = value.dtype is result.dtype and laid_out_alike(value, result)
            if fits and self._is_only_for(node, region.nodes):
                return node
        return None

    def _is_only_for(self, node: Node, readers: set[Node]) -> bool:
        effects = self._analysis.effects
        others = (user for user in node.users if user not in readers)
        if example(node).requires_grad or any(effects[user] is not Effect.QUERY for user in others):
            return False
        if node.op == "call_method" and node.target in ("view", "reshape"):
            return self._is_only_for(node.all_input_nodes[0], {node})
        return self._analysis.is_fresh(node)


def _saving_the_result(region: Region, step: Step) -> Replacement | str:
    name, args, kwargs = step.call[:3]
    if name not in FROM_RESULT or args[:1] != tuple(step.tensors):
        return "it would save more for the backward pass than torch does"
    op = getattr(ops, name)
    values = definition_of(op).arguments(args, kwargs)
    if not all(isinstance(number, int | float) and 0 < number < 1e30 for number in values[1:]):
        return "its result does not determine its gradient"
    if not _sets_order(step.tensors[0], region):
        return "its result would not have the strides that torch gives it"
    kernel = launchers.saving_result(key_for(op), step.call.in_place, name, values[1:])
    return _guarded(region, kernel, step.tensors, ["saving its result"])


def _guarded(
    region: Region,
    kernel: launchers.Launcher,
    args: Sequence[Node],
    notes: Sequence[str],
    pad: Node | None = None,
) -> Replacement:
    """``pad`` is the padding of the region's one result, if the kernel does that too."""
    nodes = [step.node for step in region.steps] + ([pad] if pad else [])
    results = [pad] if pad else region.results
    torchs = guards.unfused(nodes, args, results)
    if region.numbers:
        dtypes = {step.dtype for step in region.steps if step.numbers}
        largest = min(torch.finfo(dtype).max for dtype in dtypes)
        kernel = guards.checking_numbers(kernel, torchs, len(region.numbers), largest)
    return Replacement(
        str(region),
        ", ".join(notes),
        nodes,
        region.last,
        guards.checking_tensors(region, kernel, torchs, args),
        args,
        region.constants,
        results,
        math.prod(example(region.last).shape),
        cost_model.least_elements(region),
    )


def _of_formula(*details: Any) -> Operation:
    return Operation(RegionFormula(*details), (_of_formula, details))


def _abstract(node: Node) -> Abstract:
    return Abstract(hints(example(node).shape), torch_tensors.dtype_of(example(node)))


def _sets_order(node: Node, region: Region) -> bool:
    """Whether a result in the memory order of this input has the strides that torch's has."""
    (shape, dtype), result = _abstract(node), example(region.last)
    strides = tuple(step * dtype.size for step in hints(example(node).stride()))
    if not dtype.is_float or len(shape) > result.ndim:
        return False
    found = dense_like(
        Spec(numpy_arrays.LIBRARY, HOST, dtype, shape, strides), hints(result.shape), dtype
    )
    return has_strides(result, [step // dtype.size for step in found.strides])
