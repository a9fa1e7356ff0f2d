"""The output head's node in autograd, and the gradient that it takes a slice at a time.

The gradient of the logits is as large as they are. So the loss's node only returns a
``SlicedGradient``, which knows how to compute it. The head's node then makes a few columns at a
time, and puts those straight into its two products. Autograd's graph is the same as in eager mode.
Whatever else gets that gradient, such as a hook or a sum with another gradient, makes it whole.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cudnn_act import ops
from cudnn_act.arrays import torch_internals
from cudnn_act.arrays.torch_internals import PRIVATE
from cudnn_act.formula.graph import Value, dtype_of, where
from cudnn_act.op import fuse
from cudnn_act.torch.compiler import cost_model
from cudnn_act.torch.compiler.emit import recomputing
from cudnn_act.torch.compiler.emit.recomputing import Recomputation, Spare
from cudnn_act.torch.compiler.group.heads import Head
from cudnn_act.torch.compiler.metadata import example
from cudnn_act.torch.profiling import profiled

#: The gradient is made in at most this many slices, whose widths are multiples of ``_ALIGNMENT``.
_MOST_SLICES, _ALIGNMENT = 16, 128


class SlicedGradient(Tensor):
    """A tensor without memory. ``columns`` computes any slice of its last axis."""

    columns: Callable[[slice], Tensor]
    _whole: Tensor | None

    @staticmethod
    def __new__(cls, like: Tensor, columns: Callable[[slice], Tensor]) -> SlicedGradient:
        self: SlicedGradient = torch_internals.tensor_without_memory(cls, like)
        self.columns, self._whole = columns, None
        # If the caller keeps it, later writes to the logits must not change it.
        alive = weakref.ref(self)
        torch_internals.after_backward(lambda: _made_whole(alive()))
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = PRIVATE.tree_map(_made_whole, (args, kwargs or {}))
        return func(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


def _made_whole(given: object) -> object:
    if not isinstance(given, SlicedGradient):
        return given
    if (whole := given._whole) is None:
        with torch.no_grad():
            whole = given._whole = given.columns(slice(None))
        given.columns = lambda part: whole[..., part]  # a hook may change it in place
        torch_internals.give_memory(given, whole)  # for code that reads it without any operator
    return whole


@fuse
def _finished(z: Value, shift: Value | None, inner: Value, outer: Value | None, dtype: Any) -> Any:
    z = (z if shift is None else z + shift) * inner
    return ops.cast(z if outer is None else ops.tanh(z) * outer, dtype)


@fuse
def _unfinished(dy: Value, y: Value | None, inner: Value, outer: Value | None, dtype: Any) -> Any:
    """The gradient of ``_finished``, from its result ``y``."""
    if y is None or outer is None:
        return ops.cast(dy * inner, dtype)
    is_at_the_cap = abs(y) >= abs(ops.cast(outer, dtype_of(y)))  # which may have been rounded
    slope = where(is_at_the_cap, 0.0, (outer - y) * (outer + y) * (inner / outer))
    return ops.cast(dy * slope, dtype)


class HeadCall:
    """``is_borrowed`` says that the caller gets the logits, and so may overwrite them."""

    def __init__(self, head: Head, *, is_borrowed: bool) -> None:
        self._is_borrowed, (_, self._inner, self._outer) = is_borrowed, head.finish
        #: The dtypes of the product, which autocast may have chosen, and of the logits.
        self._dtype, self._final = example(head.nodes[0]).dtype, example(head.logits).dtype
        self._has_finish = head.finish != (None, 1.0, None) or self._dtype is not self._final
        self._device = example(head.logits).device.type
        self._backward = profiled("output head (backward)", self._gradients)

    def logits(
        self, given: Sequence[Recomputation | None], *args: Tensor | None
    ) -> tuple[Tensor, Spare | None]:
        """Takes the recomputations of its input, and then the head's ``args``."""
        if torch.is_autocast_enabled(self._device):
            args = *[None if each is None else each.to(self._dtype) for each in args[:3]], args[3]
        if torch_internals.is_transformed():
            return self._compute(*args), None
        x: Any = args[0]
        if not (x.is_contiguous() or any(given)):
            # `linear` saves a copy of rows that are no matrix, so that `x` may be overwritten.
            args = x.flatten(0, -2).view(x.shape), *args[1:]
        with torch.no_grad():
            logits = self._compute(*args)
        spare = None
        if self._is_borrowed and torch_internals.may_hook_saved_tensors():
            spare = Spare(logits, self._compute, args, given)
        return _head((*given, spare), self, [logits], *args[:3]), spare

    def _compute(self, x: Any, weight: Any, bias: Any, shift: Any) -> Any:
        with torch.autocast(self._device, enabled=False):
            z = functional.linear(x, weight, bias)
        if not self._has_finish:
            return z
        is_plain = not (z.requires_grad or torch_internals.is_transformed())
        out = z if is_plain and z.dtype is self._final else None
        return _finished(z, shift, self._inner, self._outer, self._final, out=out)

    def forward(self, ctx: Any, logits: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        logits, (of_x, of_weight, _) = logits.detach(), ctx.needs_input_grad[2:]
        capped = None if self._outer is None else logits
        ctx.save_for_backward(x if of_weight else None, weight if of_x else None, capped)
        ctx.set_materialize_grads(False)
        ctx.call, ctx.shape = self, logits.shape
        return logits

    def _gradients(self, ctx: Any, dy: Tensor) -> Sequence[Tensor | None]:
        """For the input, the weight and the bias. Each slice gives its own rows of the last two."""
        (x, weight, y), (*rows, classes) = ctx.saved_tensors, ctx.shape
        x = None if x is None else x.reshape(-1, x.shape[-1])
        dx, of_weight, of_bias = None, None, list[Tensor]()
        for part, dz in self._slices(dy, y, ctx.shape):
            if weight is not None:
                dx = _add_product(dx, dz, weight[part])
            if x is not None and dz.shape[1] == classes:
                of_weight = dz.t() @ x
            elif x is not None:
                of_weight = x.new_empty(classes, x.shape[1]) if of_weight is None else of_weight
                torch.mm(dz.t(), x, out=of_weight[part])
            if ctx.needs_input_grad[-1]:
                of_bias.append(dz.sum(0))
            del dz  # before the next one is made
        dx = None if dx is None else dx.to(weight.dtype).view(*rows, -1)
        return dx, of_weight, torch.cat(of_bias) if of_bias else None

    def _slices(self, dy: Any, y: Any, shape: torch.Size) -> Iterator[tuple[slice, Tensor]]:
        """The gradient of the product's result, as matrices of some of its columns."""
        columns: Callable[[slice], Tensor] = lambda part: dy  # noqa: E731
        width = shape[-1]
        if isinstance(dy, SlicedGradient) and not torch.is_grad_enabled():
            count = min(_MOST_SLICES, cost_model.most_slices(shape.numel(), self._device))
            columns, width = dy.columns, -(-width // (count * _ALIGNMENT)) * _ALIGNMENT

        def made(part: slice) -> Tensor:
            dz = columns(part)
            if self._has_finish:
                capped = None if y is None else y[..., part]
                dz = _unfinished(dz, capped, self._inner, self._outer, self._dtype)
            return dz.reshape(-1, dz.shape[-1])

        parts = (slice(start, start + width) for start in range(0, shape[-1], width))
        return ((part, made(part)) for part in parts)


def _add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """``total + a @ b``. A total of 16-bit products is kept in float32."""
    if total is None:
        return a @ b
    if b.itemsize == 2:
        return total.float().add_(a @ b)
    return torch.addmm(total, a, b, out=total)


class OutputHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: HeadCall, logits: list[Tensor], x: Any, weight: Any, _: Any) -> Any:
        return call.forward(ctx, logits[0], x, weight)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        if dys[0] is None:
            return (None,) * 5
        # `backward` may be called under autocast, which would mix the dtypes of the slices.
        with torch.autocast(ctx.call._device, enabled=False):
            return None, None, *ctx.call._backward(ctx, dys[0])


_head = recomputing.dropping(torch_internals.bare_apply(OutputHead), saves_result=True)
torch_internals.never_compile(
    [OutputHead.backward.__code__, SlicedGradient.__torch_function__.__code__]
)
