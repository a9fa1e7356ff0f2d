"""Ops as ``torch.library`` operators, which torch's compiler and tracers can record."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cudnn_act.arrays.torch_tensors import recording
from cudnn_act.op import Op


class Operator:
    """An op as ``torch.ops.cudnn_act.<name>``, and its gradient as ``<name>_backward``.

    The op's parameters have the schema ``types``, tensors first, and its result has the first
    tensor's shape. A call goes through torch's dispatcher only where it has to, because that costs
    several times what a small call does.
    """

    def __init__(self, op: Op, *types: str) -> None:
        self._op = op
        self._tensors = sum(kind.startswith("Tensor") for kind in types)
        self._defaults = [op.__signature__.parameters[name].default for name in op._names]
        name = op.__name__.lstrip("_")
        parameters = ", ".join(map(" ".join, zip(types, op._names, strict=True)))
        schema = f"(Tensor dy, int[] wrt, {parameters}) -> Tensor[]"
        self._gradients = _define(f"{name}_backward", schema, self._backward, _gradients_like)
        defined = _define(name, f"({parameters}) -> Tensor", self._forward, _result_like)
        defined.register_autograd(self._differentiate, setup_context=self._save)
        self._registered = getattr(torch.ops.cudnn_act, name).default

    def __call__(self, x: Tensor, *rest: Any, inplace: bool = False) -> Tensor:
        run: Callable[..., Tensor]
        if torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta or recording():
            run, rest = self._registered, (*rest, *self._defaults[1 + len(rest) :])
        else:
            run = self._op  # not sooner: torch 2.11's tracer cannot even look an op up
            if inplace and not (x.requires_grad and torch.is_grad_enabled()):
                run(x, *rest, out=x)
                return x
        # The gradient is computed from the input, so autograd needs it as it was.
        return x.copy_(run(x.clone(), *rest)) if inplace else run(x, *rest)

    def _forward(self, *values: Any) -> Any:
        return self._op(*values, out=_result_like(*values))

    def _backward(self, dy: Tensor, wrt: Sequence[int], *values: Any) -> list[Tensor]:
        out = _gradients_like(dy, wrt, *values)
        self._op.backward(dy, *values, wrt=tuple(self._op._names[n] for n in wrt), out=out)
        return out

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[: self._tensors])
        ctx.parameters = inputs[self._tensors :]

    def _differentiate(self, ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        wrt = [position for position, need in enumerate(needed) if need]
        found = iter(self._gradients(dy, wrt, *ctx.saved_tensors, *ctx.parameters))
        return tuple(next(found) if need else None for need in needed)


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    defined = torch.library.custom_op(f"cudnn_act::{name}", real, mutates_args=(), schema=schema)
    defined.register_fake(fake)
    return defined


# The real kernels allocate through the fake ones, so that the two agree on the strides.
def _result_like(x: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(x)


def _gradients_like(dy: Tensor, wrt: Sequence[int], *values: Any) -> list[Tensor]:
    return [torch.empty_like(values[position]) for position in wrt]
