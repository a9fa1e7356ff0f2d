"""The nodes that a kernel can compute, and the analysis that makes it safe to move them."""

from __future__ import annotations

import collections
import functools
import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from cudnn_act.arrays import torch_internals
from cudnn_act.calls.definition import RESERVED
from cudnn_act.formula.reductions import Axes
from cudnn_act.op import Op, operation_of
from cudnn_act.torch.compiler import layouts
from cudnn_act.torch.compiler.effects import NodeCall, call_of, effect_of, memories_of, reshaped_by
from cudnn_act.torch.compiler.functions import slow_rows
from cudnn_act.torch.compiler.functions.entry import (
    Effect,
    Entry,
    Expansion,
    Family,
    Objection,
    Saves,
)
from cudnn_act.torch.compiler.functions.norms import UNKNOWN_OPTION
from cudnn_act.torch.compiler.functions.table import OWN
from cudnn_act.torch.compiler.group import rounding
from cudnn_act.torch.compiler.metadata import (
    example,
    holds_a_number,
    is_alias,
    storage,
    tensors_of,
    why_not_dense,
)
from cudnn_act.torch.operators import from_key
from cudnn_act.torch.tensors import FLOATS, TENSORS, settled

_CONSTANTS = (int, float, str, type(None), torch.dtype)
_NUMPYS_NAMES = {"axis": "dim", "keepdims": "keepdim"}


@dataclass(eq=False, kw_only=True)
class Step(Expansion):
    """A node that a region can hold."""

    node: Node
    call: NodeCall
    #: The nodes of its tensors, and those of its symbolic numbers.
    tensors: list[Node]
    scalars: list[Node]

    @functools.cached_property
    def is_alias(self) -> bool:
        """Whether it is a cast to the dtype that its input is predicted to have already.

        Models are full of these, and each would split a kernel. They stay in the graph, where they
        matter if the prediction is wrong, but a kernel sees through them.
        """
        return self.call.entry.family is Family.CAST and is_alias(self.node)

    @property
    def target(self) -> Node | None:
        """The tensor that it overwrites."""
        return self.tensors[0] if self.call.in_place else None

    @property
    def saves_result(self) -> bool:
        """Whether its node in torch's autograd does."""
        return self.call.saves_result or self.call.entry.saves.is_result(self.call.in_place)

    @property
    def saves_inputs(self) -> bool:
        """Whether that node may save its tensors of floats."""
        is_linear = self.call.entry.saves in (Saves.NOTHING, Saves.CONDITION)
        return example(self.node).requires_grad and not (is_linear or self.saves_result)


class Analysis:
    """The steps of a graph. Between two nodes of one ``epoch`` nothing unknown happens.

    An in-place step is only admitted if nothing else can see its target. Later uses of the target
    then become uses of the step, so that a kernel may compute it like any other.
    """

    def __init__(self, graph: Graph) -> None:
        self.steps: dict[Node, Step] = {}
        #: Why these calls are no steps, though others of their functions are.
        self.objections: dict[Node, str] = {}
        self.effects: dict[Node, Effect] = {}
        self.epoch: dict[Node, int] = {}
        self.position = {node: n for n, node in enumerate(graph.nodes)}
        self._distrusted = {id(example(each)) for node in graph.nodes for each in reshaped_by(node)}
        inputs = (node for node in graph.nodes if node.op in ("placeholder", "get_attr"))
        #: The memory of the graph's inputs, and how many of them have it.
        self._lasting = collections.Counter(map(storage, inputs))
        #: For each storage, the nodes that may write to it, each with the tensor that it is given.
        self._writers = collections.defaultdict[object, list[tuple[Node, Node]]](list)
        #: For each tensor that a step overwrites, that step's node.
        self.overwriter: dict[Node, Node] = {}
        epoch = 0
        for node in graph.nodes:
            call = call_of(node)
            step = self._admit(node, call, epoch)
            self.effects[node] = Effect.FRESH if step and not step.is_alias else effect_of(node)
            if self.effects[node] in (Effect.UNKNOWN, Effect.UPDATING) and node.op != "output":
                epoch += not (call and _only_counts(call))
                for given in node.all_input_nodes:
                    for memory in memories_of(given):
                        self._writers[memory].append((node, given))
            elif step and step.target:
                self._writers[storage(node)].append((node, step.target))
                self.overwriter[step.target] = node
            self.epoch[node] = epoch
        #: The nodes that must round as they do in eager mode.
        self.rounded = rounding.feeding_sharp_ops(graph, self.effects)

    def may_be_overwritten(self, tensor: Node, after: Node) -> bool:
        """Whether a later node may write to it. For an input, the graph's next call counts too.

        Version counters miss a write through ``.data``, and batch norm's to its statistics. So they
        are only believed where both the tensor and the writer's argument require grad.
        """

        def is_intact(node: Node) -> bool:
            values = tensors_of(node)
            return all(v.requires_grad and not torch_internals.writes_to(v) for v in values)

        return any(
            not (is_intact(tensor) and is_intact(given))
            for memory in memories_of(tensor)
            for writer, given in self._writers[memory]
            if memory in self._lasting or self.position[writer] > self.position[after]
        )

    def is_an_input(self, node: Node) -> bool:
        """Whether it may have the memory of one of the graph's inputs."""
        return any(memory in self._lasting for memory in memories_of(node))

    def is_reshaped(self, node: Node) -> bool:
        """Whether it is reshaped in place, so that its example value does not describe it."""
        return id(example(node)) in self._distrusted

    def is_fresh(self, node: Node) -> bool:
        return self.effects[node] in (Effect.FRESH, Effect.UPDATING)

    def _admit(self, node: Node, call: NodeCall | None, epoch: int) -> Step | None:
        if not (call and call.entry.is_fusible and isinstance(example(node), torch.Tensor)):
            return None
        if call.entry.family is Family.CAST:
            if not call.args or _has_options(call):
                return None
            call = NodeCall(call.name, call.args[:1], {})
        try:
            step = _step(node, call)
            if any(map(self.is_reshaped, (node, *step.tensors))):
                raise Objection("one of its tensors is reshaped in place")
            if not all(map(self._is_only_updated, step.updates)):
                raise Objection("other ops may see its running statistics")
            if not (call.in_place or layouts.has_its_real_order(node, step)):
                raise Objection("torch gives its result another memory order than it predicts")
            if step.target and not self._take_over(step.target, node, epoch):
                raise Objection("it overwrites a tensor that others may see")
        except Objection as objection:
            self.objections[node] = str(objection)
            return None
        self.steps[node] = step
        return step

    def _take_over(self, target: Node, writer: Node, epoch: int) -> bool:
        place = self.position[writer]
        earlier = (self.effects[user] for user in target.users if self.position[user] < place)
        if not self.is_fresh(target) or self.epoch[target] != epoch:
            return False
        if any(effect not in (Effect.QUERY, Effect.FRESH) for effect in earlier):
            return False
        target.replace_all_uses_with(writer, lambda user: self.position[user] > place)
        return True

    def _is_only_updated(self, running: Node) -> bool:
        """Whether a running statistic is an input that only batch norms in training ever get."""
        calls = list(map(call_of, running.users))
        return (
            running.op in ("placeholder", "get_attr")
            and self._lasting[storage(running)] == 1
            and not example(running).requires_grad
            and all(c and c.name == "batch_norm" and c.argument(5, "training") for c in calls)
            and all(c and c.args[1:3].count(running) == c.args.count(running) == 1 for c in calls)
        )


def _step(node: Node, call: NodeCall) -> Step:
    """What a call means for a kernel. Raises an ``Objection`` if no kernel takes it."""
    call = call._replace(args=tuple(map(_as_sizes, call.args)))
    entry, given = call.entry, (*call.args, *call.kwargs.values())
    nodes = [each for each in given if isinstance(each, Node)]
    scalars = list(filter(holds_a_number, nodes))
    tensors = [each for each in nodes if each not in scalars]
    _check_tensors(node, entry, tensors)
    dtype = example(node).dtype
    step = Step(
        node=node, call=call, tensors=tensors, scalars=scalars, dtype=dtype, cost=entry.cost
    )
    named = {_NUMPYS_NAMES.get(k, k) if entry.expand else k: v for k, v in call.kwargs.items()}
    function: Any = functools.partial(entry.expand, step) if entry.expand else entry.formula
    try:
        inspect.signature(function).bind(*call.args, **named)
    except TypeError:
        raise Objection(UNKNOWN_OPTION) from None
    if entry.expand:
        function(*call.args, **named)
    else:
        step.emit(call.name, *call.args, **named)
    if reason := slow_rows.why_torch_is_faster(call.name, example(tensors[0]), step.axes):
        raise Objection(reason)
    if call.name == OWN:
        step.axes = _reduced_axes(call)
    _check_constants(step, given)
    if entry.gives_bools:
        operands = [example(each) if each in tensors else 0.5 for each in given]
        step.dtype = torch.result_type(operands[0], operands[-1])
    return step


def _as_sizes(given: object) -> object:
    """A shape that depends on the call is a node, of which a step only needs the length."""
    is_shape = isinstance(given, Node) and isinstance(example(given), torch.Size)
    return example(given) if is_shape else given  # type: ignore[arg-type]


def _check_tensors(node: Node, entry: Entry, tensors: list[Node]) -> None:
    every = [node, *tensors]
    if not tensors:
        raise Objection("none of its arguments is a tensor")
    if reason := next(filter(None, map(why_not_dense, every)), None):
        raise Objection(f"one of its tensors {reason}")
    if len({example(each).device for each in every}) > 1:
        raise Objection("its tensors are on several devices")
    dtype, given = example(node).dtype, {example(each).dtype for each in tensors}
    if entry.family is Family.LOGIC:
        if not given == {dtype} == {torch.bool}:
            raise Objection("it is logic on floats")
    elif entry.family is Family.COMPARISON:
        if not (dtype is torch.bool and len(given) == 1 and given <= set(FLOATS)):
            raise Objection("it compares mixed dtypes, or in place")
    elif dtype is torch.bool:
        raise Objection("it is arithmetic on conditions")
    elif torch.float64 in given and dtype is not torch.float64:
        raise Objection("it narrows float64")


def _check_constants(step: Step, given: Sequence[object]) -> None:
    """Also for what torch's own kernel refuses, though the example values have passed."""
    entry = step.call.entry
    allowed = (Node, *_CONSTANTS, *((tuple, list) if entry.expand or step.call.name == OWN else ()))
    if not all(isinstance(each, allowed) for each in given):
        raise Objection("an argument is neither a tensor nor a real number")
    largest = math.inf if entry.gives_bools else torch.finfo(step.dtype).max
    if any(isinstance(n, int | float) and largest < abs(n) < math.inf for n in given):
        raise Objection("one of its numbers overflows its dtype")
    has_bools = bool in map(type, given) or torch.bool in (example(n).dtype for n in step.tensors)
    if has_bools and not entry.takes_bools:
        raise Objection("torch refuses a condition in it")


def _reduced_axes(call: NodeCall) -> Axes:
    """For a call of one of this library's ops."""

    def value(given: object) -> object:
        return example(given) if isinstance(given, Node) else from_key(given)

    op, *args = map(value, call.args)
    assert isinstance(op, Op)
    named = {name: value(given) for name, given in call.kwargs.items() if name not in RESERVED}
    operation = operation_of(op)
    if operation.definition.labels is not None:
        raise Objection("it takes labels")
    values = operation.with_axes(op._definition.arguments(tuple(args), named))
    return tuple(sorted(TENSORS.trace(operation, settled(operation, values)).whole_axes))


def _only_counts(call: NodeCall) -> bool:
    """Whether it writes to a counter, as a batch norm's module does. No step reads one."""
    target = example(call.args[0]) if call.args and isinstance(call.args[0], Node) else None
    return call.in_place and getattr(target, "dtype", None) is torch.int64


def _has_options(cast: NodeCall) -> bool:
    """Whether it is given more than a dtype and a device, such as ``copy=True``."""
    is_flag = (isinstance(each, bool | torch.memory_format) for each in cast.args)
    return any(is_flag) or not cast.kwargs.keys() <= {"dtype", "device", "other"}
