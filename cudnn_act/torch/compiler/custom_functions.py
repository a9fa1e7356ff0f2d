"""A user's ``autograd.Function``, made again from the two graphs that Dynamo has traced for it.

torch's own stand-in is only meant to be traced. It keeps saved tensors in a closure, where neither
checkpointing nor the version check sees them. It also runs the backward graph with grad mode off,
which silently drops terms from a second derivative.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph

from cudnn_act.arrays import torch_internals
from cudnn_act.errors import Error
from cudnn_act.torch.compiler.facts import example

#: Code that uses none of these names does the same whether grad mode is on or off. The last one is
#: in the wrapper that `@torch.no_grad()` makes.
_GRAD_MODE = frozenset(
    (
        "enable_grad",
        "inference_mode",
        "is_grad_enabled",
        "no_grad",
        "set_grad_enabled",
        "ctx_factory",
    )
)


class Options(NamedTuple):
    """What the function told its ``ctx``, under Dynamo's names. Each index is a position."""

    #: Among the saved values. The others were set as attributes.
    saved_for_backward_idx: Sequence[int]
    #: Among the outputs.
    non_differentiable_idx: Sequence[int]
    dirty_idx: Sequence[int] = ()
    output_grad_dtypes: Sequence[torch.dtype | None] | None = None


def follow_grad_mode(backward: Graph) -> None:
    """Remove the two nodes by which a backward graph turns grad mode off, and then on again."""
    switches = [node for node in backward.nodes if torch_internals.sets_grad_mode(node.target)]
    if switches and switches[0].args == (False,) and switches[-1].args == (True,):
        backward.erase_node(switches[0])
        backward.erase_node(switches[-1])


def lacks_its_mark(forward: Graph, options: Options) -> bool:
    """torch 2.11 drops ``ctx.mark_dirty``, so the overwritten input would keep its old history."""
    inputs = (example(node) for node in forward.find_nodes(op="placeholder"))
    writes = any(isinstance(x, Tensor) and torch_internals.writes_to(x) for x in inputs)
    return writes and not options.dirty_idx and "mark_dirty" in torch_internals.traced_names()


def applying(
    forward_graph: Callable[..., Any], backward_graph: Callable[..., Any], options: Options
) -> Callable[..., Any]:
    """The forward graph gives the outputs and the saved values. The other takes dys and those."""
    # Dynamo traces a backward function with grad mode off, and notes no question about that. So
    # its graph only serves for double backward if none of the traced code could have asked.
    is_once_differentiable = not _GRAD_MODE.isdisjoint(torch_internals.traced_names())

    class Traced(torch.autograd.Function):
        """``call`` carries the saved values from ``forward`` to ``setup_context``."""

        @staticmethod
        def forward(call: Any, *inputs: object) -> object:
            outputs, call.saved = forward_graph(*inputs)
            call.places = {id(value): n for n, value in enumerate((*inputs, *outputs))}
            return outputs

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: Any) -> None:
            call, known = inputs[0], (*inputs[1:], *outputs)
            ctx.attributes, tensors = {}, []
            for n, value in enumerate(call.saved):
                # Under `torch.func`, the inputs and outputs here are wrappers of `forward`'s.
                place = call.places.get(id(value), -1)
                kept = value if place < 0 else known[place]
                # An output that was an attribute would form a cycle with its own node.
                is_output = place >= len(inputs) - 1 and isinstance(value, Tensor)
                if n in options.saved_for_backward_idx or is_output:
                    tensors.append(kept)
                else:
                    ctx.attributes[n] = kept
            ctx.save_for_backward(*tensors)
            ctx.mark_dirty(*[outputs[n] for n in options.dirty_idx])
            ctx.mark_non_differentiable(*[outputs[n] for n in options.non_differentiable_idx])
            if options.output_grad_dtypes is not None:
                ctx.set_output_grad_dtype(*options.output_grad_dtypes)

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
            return None, *found

    torch_internals.never_compile([Traced.backward.__code__])

    def custom_function(*inputs: object) -> object:
        return Traced.apply(types.SimpleNamespace(), *inputs)

    return custom_function


class _Final(torch.autograd.Function):
    """A gradient that depends on ``sources``, and for which a further derivative is an error."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor, *sources: object) -> Tensor:
        return gradient.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: object, output: object) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        raise Error(
            "double backward through an autograd.Function cannot be trusted in a compiled function "
            "that also reads or sets grad mode, as once_differentiable and no_grad do; call its "
            "apply from a function that is decorated with torch.compiler.disable"
        )
