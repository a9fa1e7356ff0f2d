"""How every op joins torch's autograd, to any order and in both modes.

There are two kinds of node: ``Forward`` for an op, and ``Backward`` for its gradient. The
derivatives of each are again such nodes, of the op itself or of an op that is derived from it.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudnn_act.arrays import torch_internals, torch_tensors
from cudnn_act.arrays.base import make
from cudnn_act.calls.derived import DyDotTangent, Tangent, has_users_rule
from cudnn_act.calls.operation import Operation, Options, Values, Wrt
from cudnn_act.errors import TooLargeError
from cudnn_act.frameworks.template import CallTemplate, Hole
from cudnn_act.torch import exporting
from cudnn_act.torch.profiling import profiled
from cudnn_act.torch.tensors import TENSORS, as_tensor, backend_for

_ARRAY = Hole.ARRAY  # a look-up in an enum is slow


class Setup(NamedTuple):
    """What ``Forward`` runs, and what it saves. By default that is the op's inputs."""

    operation: Operation
    #: An ``out`` is the first input, which is then overwritten.
    options: Options
    #: Save the result in place of the first input, and take the gradient from this op of it.
    from_result: Operation | None = None
    #: Save this copy in place of the first input.
    copy: Tensor | None = None


class Forward(torch.autograd.Function):
    """An op's node. It saves no intermediate value, because the gradient's kernel recomputes."""

    @staticmethod
    def forward(ctx: Any, setup: Setup, *values: object) -> object:
        operation, options, from_result, copy = setup
        result = operation.forward(values, *options)
        if options.out is not None:
            ctx.mark_dirty(result)
        if from_result or copy is not None:
            values = (result if from_result else copy, *values[1:])
        save(ctx, from_result or operation, options, values, result, torch_internals.is_dual())
        return result

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        call, needed = ctx.call, ctx.needs_input_grad[1:]
        if not ctx.floats and dys[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        wrt = tuple(itertools.compress(call.operation.names, needed))
        dy, values = dys if ctx.floats else dys[0], _saved(ctx)
        run = gradients
        if torch_internals.is_profiling():
            run = profiled(f"{call.operation.name} (backward)", run)
        return None, *_spread(run(call.operation, dy, values, wrt, call.backend), needed)

    @staticmethod
    def jvp(ctx: Any, _: None, *rates: Tensor | None) -> object:
        operation, values, floats = ctx.call.operation, _saved(ctx) + rates, ctx.floats
        found = operation.derived(Tangent, floats and _places(floats)).forward(values)
        return tuple(_spread(found, floats)) if floats else found


class Backward(torch.autograd.Function):
    """A gradient's node. Its tensors are each dy, and then the op's own arguments."""

    @staticmethod
    def forward(ctx: Any, call: CallTemplate, stream: Any, *arguments: object) -> object:
        found, options = call.run(arguments, None, stream), Options(backend=call.backend)
        save(ctx, call.operation, options, arguments, found, torch_internals.is_dual())
        ctx.wrt, ctx.is_tuple = call.wrt, call.is_tuple
        return found

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        by_name = dict(zip(ctx.wrt, given, strict=True))
        rates = tuple(map(by_name.get, ctx.call.operation.names))
        needed = ctx.needs_input_grad[2:]
        run = _second_order
        if torch_internals.is_profiling():
            run = profiled(f"{ctx.call.operation.name} (double backward)", run)
        return None, None, *_spread(run(ctx, rates, needed), needed)

    @staticmethod
    def jvp(ctx: Any, *rates: Tensor | None) -> object:
        """The gradient is linear in dy. So its tangent is the gradient for dy's tangent, plus the
        second derivative along the arguments' tangents.
        """
        call, names = ctx.call, ctx.call.operation.names
        of_dys, of_values = call.split(rates[2:])
        found = _second_order(ctx, of_values, [False] * len(of_dys) + [n in ctx.wrt for n in names])
        by_name = dict(zip((name for name in names if name in ctx.wrt), found, strict=True))
        moved = tuple(by_name[name] for name in ctx.wrt)
        if all(rate is None for rate in of_dys):
            return moved
        rate, values = of_dys if ctx.is_tuple else of_dys[0], call.split(_saved(ctx))[1]
        linear = call.operation.backward(rate, values, ctx.wrt, None, None, call.backend)
        return tuple(map(torch.add, moved, linear))


def gradients(
    operation: Operation, dy: Any, values: Values, wrt: tuple[str, ...], backend: str | None = None
) -> Any:
    """``operation.backward`` for a node, which spares a repeated call the checks of each tensor."""
    if not (torch.is_grad_enabled() or torch_internals.is_observed()):
        replay = operation.replays.run_plain
        if found := replay(None, None, backend, None, values, dy, None, None, wrt):
            return found
    return operation.backward(dy, values, wrt, None, None, backend)


def _second_order(ctx: Any, rates: Values, needed: Sequence[bool]) -> Sequence[Any]:
    """Differentiate ``sum(gradients * rates)`` for the ``needed`` arguments of a ``Backward``."""
    (dys, values), operation = ctx.call.split(_saved(ctx)), ctx.call.operation
    if not (kept := _places([dy is not None for dy in dys])):
        return [None] * sum(needed)
    pairing, given = operation.derived(DyDotTangent, kept), [dys[n] for n in kept]
    of_dys = _spread(pairing.names[-len(kept) :], [dy is not None for dy in dys])
    wrt = tuple(itertools.compress((*of_dys, *operation.names), needed))
    ones = tuple(torch.ones((), device=dy.device).expand(dy.shape) for dy in given)
    try:
        seed = ones if len(ones) > 1 and TENSORS.trace(operation, values).reduces else ones[0]
        found: Sequence[Tensor] = gradients(pairing, seed, (*values, *rates, *given), wrt)
    except TooLargeError:  # each order takes twice the arrays of the one before
        graph = TENSORS.trace(operation, values).graph
        if has_users_rule(graph) or not operation.definition.is_exportable:
            raise
        found = _second_order_by_torch(operation, dys, values, rates, needed)
    return found


def _second_order_by_torch(
    operation: Operation, dys: Values, values: Values, rates: Values, needed: Sequence[bool]
) -> Sequence[Tensor]:
    """``_second_order`` for an op that is written out in torch's ops, which have no limit."""

    def own(value: Any) -> Any:
        """A new node, so that no gradient passes from one argument through another."""
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            return value
        return value.view_as(value) if value.requires_grad else value.detach().requires_grad_()

    def pull_back(results: Sequence[Any], dys: Values, inputs: Sequence[Any]) -> Sequence[Tensor]:
        terms = [(y * dy).sum() for y, dy in zip(results, dys, strict=True) if dy is not None]
        if not any(term.requires_grad for term in terms):
            return list(map(torch.zeros_like, inputs))
        total = torch.stack(terms).sum()
        return torch.autograd.grad(total, inputs, create_graph=True, materialize_grads=True)

    builds_a_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        dys, values = tuple(map(own, dys)), tuple(map(own, values))
        results = exporting.forward(operation, values, None)
        moving = [n for n, rate in enumerate(rates) if rate is not None]
        results = results if isinstance(results, tuple) else (results,)
        first = pull_back(results, dys, [values[n] for n in moving])
        wanted = list(itertools.compress(dys + values, needed))
        second = pull_back(first, tuple(rates[n] for n in moving), wanted)
    return second if builds_a_graph else [each.detach() for each in second]


def save(
    ctx: Any,
    operation: Operation,
    options: Options,
    values: Values,
    result: object,
    for_tangents: bool,
) -> None:
    if not isinstance(result[0] if isinstance(result, tuple) else result, Tensor):
        raise TypeError(
            "a tensor requires grad, but the first array is no tensor and so neither is the "
            "result; make it a tensor too, or pass the others as tensor.detach()"
        )
    tensors, template = [], []
    for value in values:
        # Autograd would not notice a later write to another library's array, so that is copied.
        kept = value if isinstance(value, Tensor) else as_tensor(value, values)
        if isinstance(kept, Tensor):
            tensors.append(kept)
            kept = _ARRAY
        template.append(kept)
    # cuDNN's gradient needs the result too, which is not saved.
    backend = None if options.backend == "cudnn" else options.backend
    ctx.call, ctx.floats = CallTemplate(operation, tuple(template), backend), None
    if isinstance(result, tuple):
        ctx.floats = [each.is_floating_point() for each in result]
    if for_tangents or ctx.floats:
        ctx.set_materialize_grads(False)  # None is a zero that the kernel need not read
    ctx.save_for_backward(*tensors)
    if for_tangents:
        ctx.save_for_forward(*tensors)


def _saved(ctx: Any) -> Values:
    tensors: Values = ctx.saved_tensors
    return tensors if len(tensors) == len(ctx.call.arguments) else ctx.call.fill(tensors)


def _places(flags: Sequence[bool]) -> tuple[int, ...]:
    return tuple(itertools.compress(itertools.count(), flags))


def _spread(found: Sequence[Any], needed: Sequence[bool]) -> Sequence[Any]:
    """``found`` in the places that are ``needed``, and None in the others."""
    if len(found) == len(needed):
        return found
    remaining = iter(found)
    return [next(remaining) if need else None for need in needed]


_forward, _backward = map(torch_internals.bare_apply, (Forward, Backward))
# A compiled function may call `torch.autograd.grad`, and Dynamo would then trace these.
torch_internals.never_compile(
    rule.__code__ for node in (Forward, Backward) for rule in (node.backward, node.jvp)
)


def forward(operation: Operation, values: Values, options: Options) -> object:
    return _forward(make(Setup, (operation, options, None, None)), *values)


def activate(
    operation: Operation, values: Values, inplace: bool, from_result: Operation | None
) -> Any:
    """A one-input op as a module calls it: maybe in place, and maybe saving its result."""
    x: Any = values[0]
    backend = backend_for(x)
    is_simple = torch_tensors.is_real(x) and not torch_internals.is_dual()
    is_tracked = is_simple and torch_tensors.is_tracked(x)
    # Autograd forbids writing to a leaf. `copy_` says so before it writes, and a node only after.
    if inplace and (not is_simple or (is_tracked and torch_internals.is_of_a_leaf(x))):
        return x.copy_(operation.forward((x.clone(), *values[1:]), None, None, backend))
    out = x if inplace else None
    if not is_tracked:
        return operation.forward(values, out, None, backend)
    copy = x.clone() if inplace and not from_result else None
    options = make(Options, (out, None, backend))
    return _forward(make(Setup, (operation, options, from_result, copy)), *values)


def backward(
    operation: Operation, dys: Values, is_tuple: bool, values: Values, wrt: Wrt, options: Options
) -> object:
    if wrt is None:
        floats = TENSORS.trace(operation, values).floats
        wrt = operation.names[floats[0] if floats else 0]
    names = wrt if isinstance(wrt, tuple) else (wrt,)
    call = CallTemplate(operation, (), options.backend, names, is_tuple)
    found = _backward(call, options.stream, *dys, *values)
    return found if isinstance(wrt, tuple) else found[0]
