"""A region's node in autograd. It saves only the values of the region's cut."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudnn_act.arrays import torch_internals
from cudnn_act.calls.operation import Operation
from cudnn_act.torch.compiler.launchers import Launcher, Padding, Result, is_frozen
from cudnn_act.torch.compiler.recomputing import Kept, Recomputation, noting


class Recipe(NamedTuple):
    """How to compute a result again."""

    #: Its place among the node's results.
    result: int
    fill: Callable[..., object]
    #: The places of its sources among the gradient's arguments.
    sources: Sequence[int]


class Tracked(NamedTuple):
    """All that the node does. *Arguments* and *stored* are what its kernel takes and gives."""

    kernel: Launcher
    results: Sequence[Result]
    #: The padding that its one result has, if any.
    padding: Padding | None
    saved_arguments: Sequence[int]
    #: Those of them of which a copy is saved, if they are leaves.
    copied: Collection[int]
    #: The arguments that have second derivatives.
    curved: Collection[int]
    #: The results on which a hook would be called with None, when only others have a gradient.
    hookable: Sequence[int]
    saved_stored: Sequence[int]
    #: The shape of the marker. See ``_marker``.
    identity: int
    #: The other tensors among the arguments, each with one value of its dtype and device.
    unsaved: dict[int, Tensor]
    #: Its arguments are the kernel's, and then the stored values that were saved.
    gradient: Operation
    #: Calls the gradient's ``backward``.
    backward: Callable[..., Any]
    #: For each argument, the results from which it gets a gradient, as a bit mask.
    reaches: Sequence[int]
    #: The arguments whose gradient is a result's dy, and those whose is an earlier argument's.
    from_dy: dict[int, int]
    from_argument: dict[int, int]
    recipes: Sequence[Recipe]


class StandIns(torch.autograd.Function):
    """Gives each of ``stand_ins`` the place in autograd of the tensor that it stands for."""

    @staticmethod
    def forward(ctx: Any, stand_ins: Sequence[Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple([each.detach() for each in stand_ins])

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *dys


class Region(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Tracked, operands: list[Any], *values: Any) -> tuple[Tensor, ...]:
        """``operands`` are the ``values`` as the gradient's kernel is to get them."""
        stored = plan.kernel(*values)
        kept = [_as_operand(stored[n], plan.padding if n == 0 else None) for n in plan.saved_stored]
        given = [operands[n] for n in plan.saved_arguments]
        unsaved = [None if n in plan.saved_arguments else each for n, each in enumerate(operands)]
        marker = [_marker(plan.identity)] if torch_internals.is_checkpointing() else []
        ctx.save_for_backward(*given, *kept, *marker)
        ctx.set_materialize_grads(False)  # None is a zero that the kernel need not read
        ctx.plan, ctx.unsaved, ctx.has_saved = plan, unsaved, bool(given or kept or marker)
        return tuple([result.of(stored) for result in plan.results])

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        plan: Tracked = ctx.plan
        pairs = zip(plan.results, dys, strict=True)
        dys = tuple([r.as_stored(dy) if r.as_stored and dy is not None else dy for r, dy in pairs])
        given = sum(1 << n for n, dy in enumerate(dys) if dy is not None)
        wanted = [n for n, need in enumerate(ctx.needs_input_grad[2:]) if need]
        wanted = [n for n in wanted if plan.reaches[n] & given]
        saved = ctx.saved_tensors if ctx.has_saved else ()  # or a second pass would be an error
        found = {n: dys[plan.from_dy[n]] for n in wanted if n in plan.from_dy}
        if rest := sorted({plan.from_argument.get(n, n) for n in wanted if n not in found}):
            wrt = tuple([plan.gradient.names[n] for n in rest])
            found.update(zip(rest, plan.backward(dys, _values(ctx, saved), wrt), strict=True))
        gradients: list[Tensor | None] = [None] * len(ctx.unsaved)
        for n in wanted:
            gradients[n] = found[n if n in found else plan.from_argument[n]]
        return None, None, *gradients


def _as_operand(stored: Tensor, padding: Padding | None) -> Tensor:
    if stored.dtype is torch.uint8:
        return stored.view(torch.bool)
    return padding.inside(stored) if padding else stored


def _values(ctx: Any, saved: Sequence[object]) -> tuple[object, ...]:
    """The arguments of the gradient's formula."""
    values, places = list(ctx.unsaved), ctx.plan.saved_arguments
    for place, tensor in zip(places, saved, strict=False):
        values[place] = tensor
    return (*values, *saved[len(places) : len(places) + len(ctx.plan.saved_stored)])


_stand_ins, _region = map(torch_internals.bare_apply, (StandIns, Region))
torch_internals.never_compile(node.backward.__code__ for node in (StandIns, Region))


def blank(like: Tensor) -> Tensor:
    """NaN, so that a kernel which did read a stand-in could not give a plausible gradient."""
    return torch.full((), math.nan, device=like.device).to(like.dtype)


def launcher(plan: Tracked) -> Launcher:
    """It gives the results, and then a ``Recomputation`` or None for each recipe."""
    nothing = (None,) * len(plan.recipes)

    def fused_and_tracked(*values: Any) -> tuple[object, ...]:
        hooks = torch_internals.saved_hooks()
        is_checkpointing = hooks is not None and torch_internals.is_checkpointing()
        # `checkpoint` holds nothing, and its second pass reads the leaves anew in eager mode too.
        operands = _for_the_gradient(plan, values, () if is_checkpointing else plan.copied)
        saved: list[Any] = []
        if hooks is None or is_checkpointing:
            results = _region(plan, operands, *values)
            if plan.recipes and hooks is None and (node := results[0].grad_fn):
                saved = list(map(Kept.of, node.saved_tensors))
        else:
            results = noting(hooks, saved, _region, plan, operands, *values)
        recomputations: Sequence[Recomputation | None] = nothing
        if plan.recipes and saved:
            known = _values(results[0].grad_fn, saved)
            recomputations = [
                Recomputation(fill, [known[n] for n in sources], results[result])
                for result, fill, sources in plan.recipes
            ]
        for n in plan.hookable:  # a node of its own only runs when it has a gradient
            results = (*results[:n], *_stand_ins([results[n]], results[n]), *results[n + 1 :])
        return *results, *recomputations

    return fused_and_tracked


def _for_the_gradient(plan: Tracked, values: Sequence[Any], copied: Collection[int]) -> list[Any]:
    """The arguments as they are saved, and a stand-in with one element for each other tensor.

    The gradient's kernel only takes the shape from such a stand-in. A second derivative flows back
    through it, and through a copy.
    """
    new = {n: each.expand(values[n].shape) for n, each in plan.unsaved.items()}
    for n in plan.saved_arguments:
        # Autograd cannot save a tensor that was made in inference mode.
        if is_frozen(value := values[n]) or (n in copied and torch_internals.is_of_a_leaf(value)):
            new[n] = value.detach().clone()
    if tracked := [n for n in new if n in plan.curved and values[n].requires_grad]:
        made = _stand_ins([new[n] for n in tracked], *[values[n] for n in tracked])
        new.update(zip(tracked, made, strict=True))
    return [new.get(n, value) for n, value in enumerate(values)]


def _marker(identity: int) -> Tensor:
    """An empty tensor to save, whose shape stands for the region and its cut.

    ``checkpoint`` hands each node the tensors that its second pass saves in the same place, and
    only compares their shapes and dtypes. Should that pass run other code, as when Dynamo has given
    up on the function, the marker makes this an error and not a wrong gradient.
    """
    return torch.empty(0, identity, device="cpu")
