"""The nodes that a kernel can compute, and the analysis that makes it safe to move them."""

from __future__ import annotations

import collections
import functools
import inspect
import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from cudnn_act.arrays import torch_internals
from cudnn_act.calls.definition import RESERVED
from cudnn_act.formula.reductions import Axes
from cudnn_act.op import Op, operation_of
from cudnn_act.torch.compiler import layouts, rounding, rowwise
from cudnn_act.torch.compiler.effects import (
    CASTS,
    OWN,
    Effect,
    NodeCall,
    call_of,
    effect_of,
    memories_of,
)
from cudnn_act.torch.compiler.metadata import (
    example,
    holds_a_number,
    storage,
    tensors_of,
    why_not_dense,
)
from cudnn_act.torch.compiler.rowwise import Rowwise
from cudnn_act.torch.functions import CONDITIONS, FROM_TORCH, Row, Saves
from cudnn_act.torch.operators import from_key
from cudnn_act.torch.tensors import FLOATS, TENSORS, settled

_CONSTANTS = (int, float, str, type(None), torch.dtype)
#: These change a tensor's shape, strides or place in autograd. Its example value has only the last.
_RESHAPING = frozenset(
    """as_strided_ detach_ requires_grad_ resize_ resize_as_ set_ squeeze_ swapaxes_ swapdims_ t_
    transpose_ unsqueeze_""".split()  # noqa: SIM905
)


@dataclass(eq=False)
class Step:
    """A node that a region can hold."""

    node: Node
    call: NodeCall
    #: The nodes of its tensors, and those of its symbolic numbers.
    tensors: list[Node]
    numbers: list[Node]
    #: The dtype that torch computes it for: its own, or for a comparison that of its operands.
    dtype: torch.dtype
    #: What it means, if it is one of torch's functions that reduce or rotate.
    rows: Rowwise | None = None
    #: The axes along which it does that. One of this library's ops may have some too.
    axes: Axes = ()

    @functools.cached_property
    def is_alias(self) -> bool:
        """Whether it is a cast to the dtype that its input is predicted to have already.

        Models are full of these, and each would split a kernel. They stay in the graph, where they
        matter if the prediction is wrong, but a kernel sees through them.
        """
        return self.call.name == "cast" and example(self.node) is example(self.tensors[0])

    @property
    def target(self) -> Node | None:
        """The tensor that it overwrites."""
        return self.tensors[0] if self.call.in_place else None

    @property
    def is_squeezed(self) -> bool:
        return self.rows is not None and self.rows.is_squeezed

    @property
    def cost(self) -> int:
        """Its time in torch on a CPU, as a multiple of that of a kernel which does it alone."""
        known = self.rows or FROM_TORCH.get(self.call.name)
        return known.cost if known else 1

    @property
    def saves_result(self) -> bool:
        """Whether its node in torch's autograd does."""
        row = rowwise.ROWS.get(self.call.name)
        return self.call.saves_result or bool(row and row.saves.is_result(self.call.in_place))

    @property
    def saves_inputs(self) -> bool:
        """Whether that node may save its tensors."""
        row = rowwise.ROWS.get(self.call.name)
        is_linear = self.call.name == "cast" or bool(row and row.saves is Saves.NOTHING)
        return example(self.node).requires_grad and not (is_linear or self.saves_result)


class Analysis:
    """The steps of a graph. Between two nodes of one ``epoch`` nothing unknown happens.

    An in-place step is only admitted if nothing else can see its target. Later uses of the target
    then become uses of the step, so that a kernel may compute it like any other.

    ``checked`` are the inputs whose dtypes and strides Dynamo checks at each call.
    """

    def __init__(self, graph: Graph, checked: Collection[Node]) -> None:
        self.checked = checked
        self.steps: dict[Node, Step] = {}
        #: Why these calls are no steps, though others of their functions are.
        self.objections: dict[Node, str] = {}
        self.effects: dict[Node, Effect] = {}
        self.epoch: dict[Node, int] = {}
        self.position = {node: n for n, node in enumerate(graph.nodes)}
        self._distrusted = {id(example(each)) for node in graph.nodes for each in _reshaped(node)}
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
        step = call and self._step(node, call)
        if isinstance(step, Step) and step.target and not self._take_over(step.target, node, epoch):
            step = "it overwrites a tensor that others may see"
        if isinstance(step, Step):
            self.steps[node] = step
            return step
        if step:
            self.objections[node] = step
        return None

    def _take_over(self, target: Node, writer: Node, epoch: int) -> bool:
        place = self.position[writer]
        earlier = (self.effects[user] for user in target.users if self.position[user] < place)
        if not self.is_fresh(target) or self.epoch[target] != epoch:
            return False
        if any(effect not in (Effect.QUERY, Effect.FRESH) for effect in earlier):
            return False
        target.replace_all_uses_with(writer, lambda user: self.position[user] > place)
        return True

    def _step(self, node: Node, call: NodeCall) -> Step | str | None:
        """A step, or the reason why this call is none. None if no call of its function would be."""
        if call.name in CASTS and call.args and not _has_options(call):
            call = NodeCall("cast", call.args[:1], {})
        elif not (call.name == OWN or call.name in FROM_TORCH or rowwise.is_rowwise(call)):
            return None
        if not isinstance(example(node), torch.Tensor):
            return None
        given = (*call.args, *call.kwargs.values())
        nodes = [each for each in given if isinstance(each, Node)]
        numbers = list(filter(holds_a_number, nodes))
        tensors = [each for each in nodes if each not in numbers]
        step = Step(node, call, tensors, numbers, example(node).dtype)
        if reason := self._objection(node, call, tensors) or self._interpret(step):
            return reason
        if not (call.in_place or layouts.has_its_real_order(node)):
            return "torch gives its result another memory order than it predicts"
        if call.name in CONDITIONS:
            operands = [example(each) if each in tensors else 0.5 for each in given]
            step.dtype = torch.result_type(operands[0], operands[-1])
        return step

    def _interpret(self, step: Step) -> str | None:
        """Find the step's axes. Gives the reason, if no kernel takes its arguments."""
        call = step.call
        if rowwise.is_rowwise(call):
            if isinstance(found := rowwise.parsed(step.node, call), str):
                return found
            step.rows, step.axes = found, found.axes
            if not all(map(self._is_only_updated, found.running)):
                return "other ops may see its running statistics"
            return None
        given = (*call.args, *call.kwargs.values())
        if call.name == OWN:
            step.axes = _reduced_axes(call)
            given = tuple(each for each in given if not isinstance(each, tuple))
        elif call.name != "cast" and not _binds(FROM_TORCH[call.name], call):
            return "it has an option that no kernel has"
        if not all(isinstance(each, (Node, *_CONSTANTS)) for each in given):
            return "an argument is neither a tensor nor a real number"
        if call.name in CONDITIONS:
            return None
        return _irregularity(call, step.dtype, step.tensors)

    def _is_only_updated(self, running: Node) -> bool:
        """Whether a running statistic is an input that only batch norms in training ever get."""
        calls = list(map(call_of, running.users))
        return (
            running.op in ("placeholder", "get_attr")
            and self._lasting[storage(running)] == 1
            and not example(running).requires_grad
            and all(c and c.name == "batch_norm" and rowwise.is_rowwise(c) for c in calls)
            and all(c and c.args[1:3].count(running) == c.args.count(running) == 1 for c in calls)
        )

    def _objection(self, node: Node, call: NodeCall, tensors: list[Node]) -> str | None:
        every = [node, *tensors]
        if not tensors:
            return "none of its arguments is a tensor"
        if reason := next(filter(None, map(why_not_dense, every)), None):
            return f"one of its tensors {reason}"
        if any(map(self.is_reshaped, every)):
            return "one of its tensors is reshaped in place"
        if len({example(each).device for each in every}) > 1:
            return "its tensors are on several devices"
        dtype, given = example(node).dtype, {example(each).dtype for each in tensors}
        if call.name.startswith("logical"):
            return None if given == {dtype} == {torch.bool} else "it is logic on floats"
        if call.name in CONDITIONS:
            is_plain = dtype is torch.bool and len(given) == 1 and given <= set(FLOATS)
            return None if is_plain else "it compares mixed dtypes, or in place"
        if dtype is torch.bool:
            return "it is arithmetic on conditions"
        if torch.float64 in given and dtype is not torch.float64:
            return "it narrows float64"
        return None


def _irregularity(call: NodeCall, dtype: torch.dtype, tensors: list[Node]) -> str | None:
    """What torch's own kernel refuses or reads in its own way, though example values pass."""
    given, values = (*call.args, *call.kwargs.values()), list(map(example, tensors))
    if any(
        isinstance(n, int | float) and torch.finfo(dtype).max < abs(n) < math.inf for n in given
    ):
        return "one of its numbers overflows its dtype"
    has_condition = bool in map(type, given) or any(v.dtype is torch.bool for v in values)
    if call.name in ("sub", "rsub") and has_condition:
        return "it subtracts a condition"
    if call.name == "softshrink" and dtype.itemsize == 2:
        lambd = call.argument(1, "lambd", 0.5)
        if (
            isinstance(lambd, Node)
            or torch.tensor(lambd, dtype=dtype, device="cpu").item() != lambd
        ):
            return "whether torch rounds its lambd depends on the version and the device"
    if call.name == "batch_norm":
        kinds = {(value.ndim, value.dtype) for value in values[1:]}
        if kinds not in ({(1, dtype)}, {(1, torch.promote_types(dtype, torch.float32))}):
            return "its parameters are not vectors of a dtype that suits its input"
    return None


def _reduced_axes(call: NodeCall) -> Axes:
    """For a call of one of this library's ops."""

    def value(given: object) -> object:
        return example(given) if isinstance(given, Node) else from_key(given)

    op, *args = map(value, call.args)
    assert isinstance(op, Op)
    named = {name: value(given) for name, given in call.kwargs.items() if name not in RESERVED}
    operation = operation_of(op)
    values = operation.with_axes(op._definition.arguments(tuple(args), named))
    return tuple(sorted(TENSORS.trace(operation, settled(operation, values)).whole_axes))


def _binds(row: Row, call: NodeCall) -> bool:
    try:
        inspect.signature(row.formula).bind(*call.args, **call.kwargs)
    except TypeError:
        return False
    return True


def _only_counts(call: NodeCall) -> bool:
    """Whether it writes to a counter, as a batch norm's module does. No step reads one."""
    target = example(call.args[0]) if call.args and isinstance(call.args[0], Node) else None
    return call.in_place and getattr(target, "dtype", None) is torch.int64


def _has_options(cast: NodeCall) -> bool:
    """Whether it is given more than a dtype and a device, such as ``copy=True``."""
    is_flag = (isinstance(each, bool | torch.memory_format) for each in cast.args)
    return any(is_flag) or not cast.kwargs.keys() <= {"dtype", "device", "other"}


def _reshaped(node: Node) -> list[Node]:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    if name.partition(".")[0] in _RESHAPING or node.kwargs.get("out") is not None:
        return node.all_input_nodes
    return []
