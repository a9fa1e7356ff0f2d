"""What makes a module the twin of a ``torch.nn`` class."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

# TorchScript compiles the parent's source in place of a twin's, and looks its names up here.
from torch.nn import functional as F  # noqa: F401, N812

from cudnn_act.arrays import torch_internals, torch_tensors
from cudnn_act.op import Op, operation_of
from cudnn_act.ops.define import definition_of, of_result
from cudnn_act.torch import availability
from cudnn_act.torch.activation import activate, backend_for
from cudnn_act.torch.tensors import FLOATS

Forward = Callable[[Any, Tensor], Tensor]
#: A twin's own ``forward``. It gives None if its kernel cannot take the module's attributes.
Attempt = Callable[[Any, Tensor], Tensor | None]

_is_compiling = torch.compiler.is_dynamo_compiling
_FLOATS = frozenset(FLOATS)


def twin_of(theirs: Callable[..., Tensor]) -> Callable[[Attempt], Forward]:
    """Have ``theirs``, the parent's ``forward``, run for whatever the kernels cannot take."""

    def decorate(ours: Attempt) -> Forward:
        def forward(self: nn.Module, input: Tensor) -> Tensor:
            if (
                is_dense_float(input)
                and not (_is_exporting() if _is_compiling() else torch_internals.is_tracing())
                and (input.is_cpu or has_kernels(input))
            ):
                result = ours(self, input)
                if result is not None:
                    return result
            return theirs(self, input)

        return functools.update_wrapper(forward, theirs, assigned=("__doc__",), updated=())

    return decorate


def is_dense_float(x: Any) -> bool:
    """Whether it is the kind of tensor that kernels take, whatever its device."""
    return (
        type(x) in torch_tensors.ORDINARY
        and x.dtype in _FLOATS
        and x.layout is torch.strided
        and not x.is_nested
    )


def has_kernels(x: Tensor) -> bool:
    """Whether ops can be called on its device. On the meta device they give the result's shape."""
    if x.is_meta:
        return True
    if _is_compiling():
        from cudnn_act.torch import dynamo

        return bool(dynamo.has_kernels(x.device))
    return availability.has_kernels(x.device)


def _is_exporting() -> bool:
    from cudnn_act.torch import dynamo

    return bool(dynamo.is_exporting())


def is_moderate(value: Any) -> bool:
    """Whether it is a Python number far from the limits of float32.

    torch also takes tensors, infinities and NaN as parameters, which the ops refuse.
    """
    is_number = isinstance(value, float) or type(value) is int
    return is_number and (1e-30 < abs(value) < 1e30 or value == 0)


class Kernel:
    """A one-input op as twins call it. ``mode`` has its gradient in terms of its result."""

    def __init__(self, op: Op, mode: str | None = None) -> None:
        self._op, self._operation = op, operation_of(op)
        self._defaults = definition_of(op).defaults
        self._mode = mode or self._operation.name

    def __call__(
        self, x: Tensor, *rest: object, inplace: bool = False, from_result: bool = False
    ) -> Tensor:
        values = (x, *rest, *self._defaults[1 + len(rest) :])
        result: Tensor
        if _is_compiling():
            from cudnn_act.torch import dynamo

            result = dynamo.activate(
                self._op, inplace, self._mode if from_result else None, *values
            )
        elif inplace or from_result:
            gradient = of_result(self._mode) if from_result else None
            result = activate(self._operation, values, inplace, gradient)
        else:  # as `activate` would, in one frame less
            result = self._operation.forward(values, None, None, backend_for(x))
        return result


class FromResult(nn.Module):
    """Gives ``saves=`` to a twin whose gradient follows from its result."""

    saves = "input"
    #: ``convert`` sets it on the module. Saved models have it, so it must keep its name.
    _converted_by_cudnn_act = False
    #: Whether the parent class saves its result only when it runs in place.
    _saves_output_in_place = False

    def __init_subclass__(cls) -> None:
        """Show the parent's parameters, and ``saves`` after them."""
        super().__init_subclass__()
        if cls.__module__ == f"{__package__}.modules" and "__init__" not in vars(cls):
            parent = super().__init__
            own = inspect.signature(parent).parameters.values()
            saves = inspect.Parameter("saves", inspect.Parameter.KEYWORD_ONLY, default="input")

            def __init__(self: FromResult, *args: Any, **kwargs: Any) -> None:  # noqa: N807
                FromResult.__init__(self, *args, **kwargs)

            ordered = sorted([*own, saves], key=lambda parameter: parameter.kind)
            vars(__init__)["__signature__"] = inspect.Signature(ordered)
            cls.__init__ = __init__  # type: ignore[method-assign]

    def __init__(
        self, *args: Any, saves: Literal["input", "output"] = "input", **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._save(saves)

    def _save(self, saves: str) -> None:
        if saves not in ("input", "output"):
            raise ValueError(f"saves must be 'input' or 'output', got {saves!r}")
        if saves == "output" and (reason := self._why_not_output()):
            raise ValueError(
                f"saves='output' needs {reason}, or the result does not tell the slope"
            )
        self.saves = saves

    def _from_result(self) -> bool:
        """Whether this call saves its result. Attributes may have changed since ``saves`` was set.

        Where the result no longer tells the slope, the call saves its input.
        """
        if self.saves != "output" or self._why_not_output():
            return False
        follows_parent = self._saves_output_in_place and self._converted_by_cudnn_act
        return not follows_parent or bool(self.inplace)

    def _why_not_output(self) -> str | None:
        """What its parameters would have to be for the result to determine the gradient."""
        return None

    def extra_repr(self) -> str:
        shown = super().extra_repr(), "saves='output'" * (self.saves == "output")
        return ", ".join(filter(None, shown))
