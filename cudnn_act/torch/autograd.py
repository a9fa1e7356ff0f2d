"""The one rule by which every op joins torch's autograd, to any order and in both modes.

There are two kinds of node, an op's and its gradient's. Each one's derivatives are again such
nodes, of the op itself or of an op that is derived from it.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cudnn_act.arrays import torch_internals
from cudnn_act.calls.derived import Pairing, has_users_rule
from cudnn_act.calls.operation import Operation, Options, Values, Wrt
from cudnn_act.errors import TooLargeError
from cudnn_act.torch import exporting
from cudnn_act.torch.tensors import TENSORS, as_tensor

_USUAL = Options()


class Kernels:
    """How a node runs an op and its gradient on tensors that autograd has unwrapped."""

    def __init__(self, operation: Operation, options: Options = _USUAL) -> None:
        self.operation = operation
        self._options = options

    def forward(self, values: Values) -> Tensor | tuple[Tensor, ...]:
        result: Tensor | tuple[Tensor, ...] = self.operation.forward(values, *self._options)
        return result

    def backward(self, dy: object, values: Values, wrt: tuple[str, ...]) -> tuple[Tensor, ...]:
        gradients: tuple[Tensor, ...] = self.operation.backward(dy, values, wrt, *self._options)
        return gradients

    def differentiate(self, dy: object, values: Values, wrt: tuple[str, ...]) -> tuple[Tensor, ...]:
        """``backward``, as part of whatever graph autograd is building now."""
        # cuDNN's gradient needs the result too, which is not saved.
        backend = None if self._options.backend == "cudnn" else self._options.backend
        found: tuple[Tensor, ...] = self.operation.backward(dy, values, wrt, None, None, backend)
        return found


class Forward(torch.autograd.Function):
    """An op's node. It saves the inputs and nothing else: the gradient's kernel recomputes."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, *values: object) -> object:
        result = kernels.forward(values)
        save(ctx, kernels, values, result, torch_internals.is_dual())
        return result

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        kernels, needed = ctx.kernels, ctx.needs_input_grad[1:]
        if not ctx.floats and dys[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        wrt = tuple(itertools.compress(kernels.operation.names, needed))
        found = kernels.differentiate(dys if ctx.floats else dys[0], _saved(ctx), wrt)
        return None, *_spread(found, needed)

    @staticmethod
    def jvp(ctx: Any, _: None, *rates: Tensor | None) -> object:
        operation, values, floats = ctx.kernels.operation, _saved(ctx) + rates, ctx.floats
        if not floats:
            return operation.tangent().forward(values)
        return tuple(_spread(operation.tangent(_places(floats)).forward(values), floats))


class Backward(torch.autograd.Function):
    """A gradient's node. Its arguments are each dy, and then the op's own."""

    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, wrt: tuple[str, ...], is_tuple: bool, *arguments: object
    ) -> tuple[Tensor, ...]:
        count = len(arguments) - len(kernels.operation.names)
        dy = arguments[:count] if is_tuple else arguments[0]
        gradients = kernels.backward(dy, arguments[count:], wrt)
        save(ctx, kernels, arguments, gradients, torch_internals.is_dual())
        ctx.wrt, ctx.count, ctx.is_tuple = wrt, count, is_tuple
        return gradients

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        by_name = dict(zip(ctx.wrt, given, strict=True))
        rates = tuple(map(by_name.get, ctx.kernels.operation.names))
        needed = ctx.needs_input_grad[3:]
        return None, None, None, *_spread(_second_order(ctx, rates, needed), needed)

    @staticmethod
    def jvp(ctx: Any, *rates: Tensor | None) -> object:
        names, count = ctx.kernels.operation.names, ctx.count
        of_dys, of_values = rates[3 : 3 + count], rates[3 + count :]
        found = _second_order(ctx, of_values, [False] * count + [n in ctx.wrt for n in names])
        by_name = dict(zip((name for name in names if name in ctx.wrt), found, strict=True))
        moved = tuple(by_name[name] for name in ctx.wrt)
        if all(rate is None for rate in of_dys):
            return moved
        rate = of_dys if ctx.is_tuple else of_dys[0]
        linear = ctx.kernels.differentiate(rate, _saved(ctx)[count:], ctx.wrt)
        return tuple(map(torch.add, moved, linear))


def _second_order(ctx: Any, rates: Values, needed: Sequence[bool]) -> Sequence[Any]:
    """For a gradient's ``needed`` arguments, the gradient of its results times the rates."""
    saved: Any = _saved(ctx)
    dys, values, operation = saved[: ctx.count], saved[ctx.count :], ctx.kernels.operation
    if not (kept := _places([dy is not None for dy in dys])):
        return [None] * sum(needed)
    pairing, given = operation.derived(Pairing, kept), [dys[n] for n in kept]
    of_dys = _spread(pairing.names[-len(kept) :], [dy is not None for dy in dys])
    wrt = tuple(itertools.compress((*of_dys, *operation.names), needed))
    ones = torch.ones((), device=given[0].device).expand(given[0].shape)
    try:
        found: Sequence[Tensor] = pairing.backward(ones, (*values, *rates, *given), wrt)
    except TooLargeError:  # each order takes twice the arrays of the one before
        if has_users_rule(TENSORS.trace(operation, values).graph):  # which torch's ops would ignore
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


def save(ctx: Any, kernels: Kernels, values: Values, result: object, for_tangents: bool) -> None:
    if not isinstance(result[0] if isinstance(result, tuple) else result, Tensor):
        raise TypeError(
            "a tensor requires grad, but the first array is no tensor and so neither is the "
            "result; make it a tensor too, or pass the others as tensor.detach()"
        )
    tensors, others = [], {}
    for position, value in enumerate(values):
        # Autograd would not notice a later write to another library's array, so that is copied.
        kept = value if isinstance(value, Tensor) else as_tensor(value, values)
        if isinstance(kept, Tensor):
            tensors.append(kept)
        else:
            others[position] = kept
    ctx.kernels, ctx.others, ctx.floats = kernels, others, None
    if isinstance(result, tuple):
        ctx.floats = [each.is_floating_point() for each in result]
    if for_tangents or ctx.floats:
        ctx.set_materialize_grads(False)  # None is a zero that the kernel need not read
    ctx.save_for_backward(*tensors)
    if for_tangents:
        ctx.save_for_forward(*tensors)


def _saved(ctx: Any) -> Values:
    values: Values = ctx.saved_tensors
    for position, value in ctx.others.items():
        values = (*values[:position], value, *values[position:])
    return values


def _places(flags: Sequence[bool]) -> tuple[int, ...]:
    return tuple(itertools.compress(itertools.count(), flags))


def _spread(found: Sequence[Any], needed: Sequence[bool]) -> Sequence[Any]:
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
    return _forward(Kernels(operation, options), *values)


def backward(
    operation: Operation, dys: Values, is_tuple: bool, values: Values, wrt: Wrt, options: Options
) -> object:
    if wrt is None:
        floats = TENSORS.trace(operation, values).floats
        wrt = operation.names[floats[0] if floats else 0]
    names = wrt if isinstance(wrt, tuple) else (wrt,)
    found = _backward(Kernels(operation, options), names, is_tuple, *dys, *values)
    return found if isinstance(wrt, tuple) else found[0]
