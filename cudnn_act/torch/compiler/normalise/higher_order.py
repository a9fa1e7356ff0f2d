"""Giving Dynamo's higher-order ops the meaning that the user's code has in eager mode.

A higher-order op is a node whose arguments include other graphs, its *bodies*. Dynamo puts some of
them in place of ordinary calls, and expects AOTAutograd to interpret them. Run as they are, they
give wrong gradients: its ``checkpoint`` draws new dropout masks, for one. This backend stays in
front of AOTAutograd, so each such op is replaced here, and a function that has an unknown one is
left to eager mode.
"""

from __future__ import annotations

import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import checkpoint

from cudnn_act.arrays import torch_internals
from cudnn_act.arrays.torch_internals import (
    AS_IN_EAGER_MODE,
    BRANCHES,
    CALLING,
    CALLING_WITHOUT_AUTOGRAD,
    PRIVATE,
    ContextSettings,
)
from cudnn_act.torch.compiler import log
from cudnn_act.torch.compiler.metadata import example, requires_grad
from cudnn_act.torch.compiler.normalise import custom_functions, streams

Function: TypeAlias = Callable[..., Any]


class Scope(NamedTuple):
    """What is known about one graph, and the backend's options for it."""

    #: Its inputs that are parameters or buffers, which are held in any case.
    state: Collection[Node]
    eager_rounding: bool = False
    recompute: bool = True
    #: Dynamo checks the dtypes and strides of the outermost graph's inputs, and not a subgraph's.
    is_outermost: bool = True
    #: The inputs that the graph around it may overwrite before the backward pass.
    borrowed: Collection[Node] = ()
    #: A function's backward graph is traced under the autocast of its forward pass, and may run
    #: without it.
    knows_autocast: bool = True

    def is_state(self, operands: Sequence[object]) -> list[bool]:
        return [isinstance(each, Node) and each in self.state for each in operands]

    def inner(self, state: Collection[Node], **changes: Any) -> Scope:
        return Scope(state, self.eager_rounding, self.recompute, False)._replace(**changes)


#: Takes a graph through all stages.
Compile: TypeAlias = Callable[[Graph, Scope], Function]
#: Does so for a body, given the operands of its op and any fields of its ``Scope``.
_Runnable: TypeAlias = Callable[..., Function]


def copied(module: GraphModule, is_state: Iterable[bool]) -> tuple[Graph, set[Node]]:
    """A copy of its graph to edit, and the inputs of that for which ``is_state`` holds."""
    graph = Graph(module)
    graph.output(graph.graph_copy(module.graph, {}))
    return graph, set(itertools.compress(graph.find_nodes(op="placeholder"), is_state))


def replace(graph: Graph, scope: Scope, compile: Compile) -> None:
    """Make each higher-order op into a plain call, for which its bodies are compiled."""

    def runnable(body: GraphModule, operands: Sequence[object], **changes: Any) -> Function:
        inner, state = copied(body, scope.is_state(operands))
        others = set(inner.find_nodes(op="placeholder")) - state
        return compile(inner, scope.inner(state, **{"borrowed": others, **changes}))

    for node in list(graph.nodes):
        is_transform = torch_internals.opens_transform(node.target)
        if is_transform and custom_functions.any_was_traced():  # whose backward Dynamo may drop
            raise _refusal(node, "an autograd.Function beside a transform of torch.func")
        if (name := torch_internals.higher_order_name(node.target)) is None:
            continue
        bodies = [each for each in node.all_input_nodes if _body(each)]
        if any(
            streams.is_needed_by(n, node) for each in bodies for n in _nodes_within(_body(each))
        ):
            raise _refusal(node, f"a stream, an event or a leaf function inside {name}")
        if name in torch_internals.CHECKPOINTS:
            _call(node, _checkpointed(node, scope, runnable), node.args[1:])
        elif name == torch_internals.CUSTOM_FUNCTION:
            _call(node, _custom_function(node, runnable), node.args[2:])
        elif name == torch_internals.NESTED_REGION:  # from `torch.compiler.nested_compile_region`
            _call(node, _nested(node, runnable), node.args[2:])
        elif name in BRANCHES and not isinstance(_value(node.args[0]), torch.Tensor):
            *_, operands = node.args
            _call(node, _branching(node, runnable), (node.args[0], *operands))
        elif name not in AS_IN_EAGER_MODE and not torch_internals.has_eager_form(node.target):
            raise _refusal(node, f"torch's higher-order op {name}")
        elif name in CALLING or (name in CALLING_WITHOUT_AUTOGRAD and not _is_tracked(node)):
            _fuse_bodies(node, runnable)
        elif bodies:
            node.meta[log.SUBGRAPH] = "torch traces or interprets its subgraphs itself"
        for unused in (each for each in bodies if not each.users):
            graph.erase_node(unused)


def _refusal(node: Node, what: str) -> Any:
    reason = f"the cudnn_act backend leaves a function to eager mode, because it has {what}"
    warnings.warn(f"{reason}\n{node.stack_trace or ''}".rstrip(), stacklevel=1)
    return PRIVATE.skip_frame(reason)


def _call(node: Node, function: Function, args: Sequence[Any]) -> None:
    node.target, node.args, node.kwargs = function, tuple(args), {}
    node.meta[log.SUBGRAPH] = None


def _value(argument: object) -> object:
    return example(argument) if isinstance(argument, Node) else argument


def _body(argument: Any) -> Any:
    """The graph that an argument names, or None."""
    if argument.op != "get_attr":
        return None
    found = operator.attrgetter(argument.target)(argument.graph.owning_module)
    return found if isinstance(found, GraphModule) else None


def _checkpointed(node: Node, scope: Scope, runnable: _Runnable) -> Function:
    """A call of the real ``checkpoint``.

    Dynamo has made arguments of the parameters and buffers that the block uses. ``checkpoint``
    would save those, so offloading would copy each weight and batch norm's counter would fail the
    version check. They are passed in a closure again.
    """
    body, operands = _body(node.args[0]), node.args[1:]
    is_saved = [not flag for flag in scope.is_state(operands)]
    # Dynamo has traced the graph around it for the non-reentrant form.
    options: dict[str, Any] = {**node.kwargs, "use_reentrant": False}
    if context_fn := torch_internals.checkpoint_context(body):
        options["context_fn"] = context_fn
    if node.kwargs.get("use_reentrant") is not False:
        _check_reentrant(node, list(itertools.compress(operands, is_saved)))
        options["early_stop"] = False  # the reentrant form recomputes the whole block
    # `checkpoint` saves the block's inputs, and holds nothing else.
    block = runnable(body, operands, borrowed=(), recompute=False)

    def run(held: Sequence[object], *saved: object) -> object:
        others = iter(saved)
        return block(*[next(others) if flag else v for v, flag in zip(held, is_saved, strict=True)])

    def checkpointed(*values: object) -> object:
        held = [None if flag else value for value, flag in zip(values, is_saved, strict=True)]
        saved = itertools.compress(values, is_saved)
        return checkpoint(functools.partial(run, held), *saved, **options)

    return checkpointed


def _check_reentrant(node: Node, arguments: Sequence[object]) -> None:
    """Refuse a reentrant checkpoint for which the other form might give other gradients.

    In eager mode it has no gradient unless an argument requires grad. Nor has a tensor that leaves
    the block in a dict or by a side effect, and the graph does not show which result did that.
    """
    results = [user for user in node.users if user.users and requires_grad(user)]
    if results and not any(map(requires_grad, arguments)):
        what = "in which only parameters require grad"
    elif len(results) > 1:
        what = "with several results that require grad"
    else:
        return
    raise _refusal(node, f"a reentrant checkpoint {what}; pass use_reentrant=False to compile it")


def _nodes_within(module: GraphModule) -> Iterator[Node]:
    for each in module.modules():
        if isinstance(each, GraphModule):
            yield from each.graph.nodes


def _custom_function(node: Node, runnable: _Runnable) -> Function:
    if not custom_functions.ARE_TRACED_FAITHFULLY:
        raise _refusal(node, "an autograd.Function or a tensor's hook, which need torch 2.13")
    if unknown := node.kwargs.keys() - ContextSettings._fields:
        raise _refusal(node, f"an autograd.Function with {', '.join(unknown)}")
    if custom_functions.may_take_none_for_zeros():
        raise _refusal(node, "an autograd.Function that calls set_materialize_grads")
    forward, backward = map(_body, node.args[:2])
    backward = GraphModule(backward, copied(backward, ())[0])
    custom_functions.follow_grad_mode(backward.graph)
    return custom_functions.applying(
        runnable(forward, node.args[2:]),
        runnable(backward, (), borrowed=(), knows_autocast=False),
        ContextSettings(**node.kwargs),  # type: ignore[arg-type]
    )


def _nested(node: Node, runnable: _Runnable) -> Function:
    block = runnable(_body(node.args[0]), node.args[2:])

    def nested(*values: object) -> object:
        return block(*values)

    return nested


def _is_tracked(node: Node) -> bool:
    return any(map(requires_grad, node.all_input_nodes))


def _fuse_bodies(node: Node, runnable: _Runnable) -> None:
    """The op stays, and gets fused functions in place of its graphs."""
    op: Any = node.target
    bodies = {
        n: body for n, v in enumerate(node.args) if isinstance(v, Node) and (body := _body(v))
    }
    fused = {n: runnable(body, ()) for n, body in bodies.items()}

    def with_fused_bodies(*args: object, **kwargs: object) -> object:
        chosen = bodies if torch_internals.is_transformed() else fused
        return op(*[chosen.get(n, value) for n, value in enumerate(args)], **kwargs)

    kwargs = node.kwargs
    _call(node, with_fused_bodies, [None if n in fused else v for n, v in enumerate(node.args)])
    node.kwargs = kwargs


def _branching(node: Node, runnable: _Runnable) -> Function:
    """Eager mode simply calls the branch that a number selects, where the op would recompute it."""
    _, *choices, operands = node.args
    is_switch = isinstance(choices[0], Sequence)
    named: Any = choices[0] if is_switch else choices[::-1]  # False, and then True
    branches = [runnable(_body(each), operands) for each in named]

    def branch(index: int, *values: object) -> object:
        return branches[min(max(int(index), 0), len(branches) - 1)](*values)

    return branch
