"""A user's ``autograd.Function``, made again from the two graphs that Dynamo has traced for it.

torch's own stand-in is only meant to be traced. It keeps saved tensors in a closure, where neither
checkpointing nor the version check sees them. It also runs the backward graph with grad mode off,
which silently drops terms from a second derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Set
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from cudnn_act.arrays import torch_internals
from cudnn_act.arrays.torch_internals import ContextSettings
from cudnn_act.errors import Error

#: Before 2.13, Dynamo drops `mark_dirty`, and loses gradients where arguments or results coincide.
ARE_TRACED_FAITHFULLY = torch.__version__ >= "2.13"
#: Code that uses none of these names does the same whether grad mode is on or off.
_GRAD_MODE = {"enable_grad", "inference_mode", "is_grad_enabled", "no_grad", "set_grad_enabled"}
_GRAD_MODE.add(torch_internals.GRAD_MODE_DECORATOR)


def any_was_traced() -> bool:
    """Whether the graph has a function's ``forward``, which Dynamo may have merely inlined."""
    forwards = {getattr(each.forward, "__code__", None) for each in _below(torch.autograd.Function)}
    return not forwards.isdisjoint(torch_internals.traced_code())


def may_take_none_for_zeros() -> bool:
    """Whether traced code sets ``materialize_grads``. Dynamo ignores that, and traces a backward
    function only for the case that each of its gradients is a tensor.
    """
    return _mentions({"materialize_grads", "set_materialize_grads"})


def _mentions(names: Set[str]) -> bool:
    codes = torch_internals.traced_code()
    return any(not names.isdisjoint(code.co_names + code.co_freevars) for code in codes)


def _below(base: type[torch.autograd.Function]) -> Iterator[type[torch.autograd.Function]]:
    for each in base.__subclasses__():
        yield each
        yield from _below(each)


def follow_grad_mode(backward: Graph) -> None:
    """Remove the two nodes by which a backward graph turns grad mode off, and then on again."""
    switches = [node for node in backward.nodes if torch_internals.sets_grad_mode(node.target)]
    if switches and switches[0].args == (False,) and switches[-1].args == (True,):
        backward.erase_node(switches[0])
        backward.erase_node(switches[-1])


def applying(
    forward_graph: Callable[..., Any], backward_graph: Callable[..., Any], options: ContextSettings
) -> Callable[..., Any]:
    """The forward graph gives the outputs and the saved values. The other takes dys and those."""
    # Dynamo traces a backward function with grad mode off, and notes no question about that. So
    # its graph only serves for double backward if none of the traced code could have asked.
    is_once_differentiable = _mentions(_GRAD_MODE)
    checked = sorted(options.saved_for_backward_idx)

    class Traced(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: object) -> object:
            outputs, saved = forward_graph(*inputs)
            ctx.save_for_backward(*[saved[n] for n in checked])
            ctx.attributes = {n: value for n, value in enumerate(saved) if n not in checked}
            ctx.mark_dirty(*[outputs[n] for n in options.dirty_idx])
            ctx.mark_non_differentiable(*[outputs[n] for n in options.non_differentiable_idx])
            if options.output_grad_dtypes is not None:
                ctx.set_output_grad_dtype(*options.output_grad_dtypes)
            return outputs

        @staticmethod
        def backward(ctx: Any, *dys: object) -> tuple[object, ...]:
            saved = list(ctx.saved_tensors)
            for n, value in ctx.attributes.items():
                saved.insert(n, value)
            builds_a_graph = torch.is_grad_enabled()
            with torch.set_grad_enabled(builds_a_graph and not is_once_differentiable):
                found = backward_graph(*dys, *saved)
            if builds_a_graph and is_once_differentiable:
                found = [g if g is None else _Final.apply(g, *dys, *saved) for g in found]
            return tuple(found)

    torch_internals.never_compile([Traced.backward.__code__])

    def custom_function(*inputs: object) -> object:
        return Traced.apply(*inputs)

    return custom_function


class _Final(torch.autograd.Function):
    """A gradient that depends on ``sources``, and for which a further derivative is an error."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: object) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        raise Error(
            "double backward through an autograd.Function cannot be trusted in a compiled function "
            "that also reads or sets grad mode, as once_differentiable and no_grad do; call its "
            "apply from a function that is decorated with torch.compiler.disable"
        )
