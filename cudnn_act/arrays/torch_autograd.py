"""The bridge between ops and torch's autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from cudnn_act.arrays.base import Route


class _Node(torch.autograd.Function):
    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError(
            "cudnn_act ops have no forward-mode derivative; use backward, or torch's own ops"
        )


class _Forward(_Node):
    """An op's node. It saves the inputs and nothing else: the gradient kernel recomputes."""

    @staticmethod
    def forward(ctx: Any, op: Any, options: dict[str, Any], *values: Any) -> Any:
        result = op._forward(values, **options)
        if not isinstance(result, torch.Tensor):
            raise TypeError(
                "a tensor requires grad, but the first array is no tensor and so neither is the "
                "result; make it a tensor too, or pass the others as tensor.detach()"
            )
        ctx.op = op
        ctx.others = [None if isinstance(value, torch.Tensor) else value for value in values]
        ctx.save_for_backward(*(v if isinstance(v, torch.Tensor) else None for v in values))
        # cuDNN's gradient needs the result too, which is not saved.
        ctx.backend = None if options["backend"] == "cudnn" else options["backend"]
        return result

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[Any, ...]:
        saved = zip(ctx.saved_tensors, ctx.others, strict=True)
        values = [other if tensor is None else tensor for tensor, other in saved]
        needed = ctx.needs_input_grad[2:]
        wrt = tuple(name for name, need in zip(ctx.op._names, needed, strict=True) if need)
        found = iter(ctx.op._backward(dy, values, wrt=wrt, backend=ctx.backend))
        return None, None, *(next(found) if need else None for need in needed)


class _Backward(_Node):
    """A gradient's node. Without it a second derivative would silently be zero."""

    @staticmethod
    def forward(ctx: Any, op: Any, options: dict[str, Any], dy: Any, *values: Any) -> Any:
        return op._backward(dy, values, **options)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise RuntimeError(
            "cudnn_act ops have no second derivative; use torch's own ops for double backward"
        )


class _Autograd(Route):
    arrays = "tensors that require grad; pass tensor.detach(), or use torch.no_grad()"

    def forward(self, op: Any, values: Sequence[Any], options: dict[str, Any]) -> Any:
        return _Forward.apply(op, self._checked(options), *values)  # type: ignore[no-untyped-call]

    def backward(self, op: Any, dy: Any, values: Sequence[Any], options: dict[str, Any]) -> Any:
        return _Backward.apply(op, self._checked(options), dy, *values)  # type: ignore[no-untyped-call]

    def _checked(self, options: dict[str, Any]) -> dict[str, Any]:
        if options["out"] is not None:
            raise ValueError(f"out= cannot be used with {self.arrays}")
        if torch._C._are_functorch_transforms_active():
            raise TypeError(
                "cudnn_act ops cannot run under torch.func transforms; use torch.autograd.grad"
            )
        return options


AUTOGRAD = _Autograd()
