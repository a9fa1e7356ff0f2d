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

from cudnn_act.arrays import torch_tensors
from cudnn_act.arrays.torch_internals import PRIVATE
from cudnn_act.errors import shown
from cudnn_act.op import Op, operation_of
from cudnn_act.ops.define import FROM_RESULT, definition_of
from cudnn_act.torch import tensors
from cudnn_act.torch.autograd import activate
from cudnn_act.torch.compiler.functions.entry import Saves
from cudnn_act.torch.compiler.functions.table import FUNCTIONS
from cudnn_act.torch.tensors import FLOATS, backend_for

#: Runs a twin's kernel. It gives None if that cannot take the module's attributes.
Attempt = Callable[[Any, Tensor], Tensor | None]

#: The attribute of a converted module. Saved models have it, so it must keep its name.
MARK = "_converted_by_cudnn_act"
#: From this many elements on, a kernel's speed outweighs the cost of its call.
_MANY_ELEMENTS = 1 << 17
#: glibc maps a block of this many bytes afresh each time.
_ALWAYS_NEW_PAGES = 32 << 20

_is_compiling = torch.compiler.is_dynamo_compiling
_FLOATS = frozenset(FLOATS)
#: torch's functions, by the names of their modules in lower case.
_ENTRIES = {name.replace("_", ""): entry for name, entry in FUNCTIONS.items()}


def twin_of(theirs: Callable[..., Tensor], ours: Attempt) -> Callable[..., Tensor]:
    """A twin's ``forward``. ``theirs``, the parent's, runs for whatever no kernel takes."""

    def forward(self: nn.Module, input: Tensor) -> Tensor:
        if (
            is_dense_float(input)
            and not (_is_exporting() if _is_compiling() else PRIVATE.is_tracing())
            and (input.is_cpu or has_kernels(input))
        ):
            result = ours(self, input)
            if result is not None:
                return result
        return theirs(self, input)

    return functools.update_wrapper(forward, theirs, assigned=("__doc__",), updated=())


def piecewise_twin_of(
    theirs: Callable[..., Tensor], ours: Attempt, *, gains_in_training: bool = False
) -> Callable[..., Tensor]:
    """``twin_of`` for straight pieces, which torch computes as well as a kernel does.

    Mostly it also does so as fast, and then a module that ``convert`` made runs torch's op.
    """
    twin = twin_of(theirs, ours)

    def forward(self: nn.Module, input: Tensor) -> Tensor:
        if MARK in self.__dict__ and not _gains(self, input, gains_in_training):
            return theirs(self, input)
        return twin(self, input)

    return functools.update_wrapper(forward, theirs, assigned=("__doc__",), updated=())


def _gains(module: nn.Module, x: Tensor, in_training: bool) -> bool:
    """On a CPU, torch is slow to convert 16 bits, and to fault in the pages of a large result."""
    if _is_compiling() or type(x) is not Tensor or not x.is_cpu or PRIVATE.is_tracing():
        return False
    if x.layout is not torch.strided or x.numel() < _MANY_ELEMENTS:
        return False
    if x.nbytes >= _ALWAYS_NEW_PAGES and not getattr(module, "inplace", False):
        return True
    return in_training if x.requires_grad else x.itemsize == 2


def calling(op: Op, *attributes: str, has_inplace: bool = True) -> Attempt:
    """Calls a one-input op with these attributes of the module, and follows its ``saves``."""
    operation, mode = operation_of(op), op.__name__
    defaults = definition_of(op).defaults[1 + len(attributes) :]
    may_save_result = mode in FROM_RESULT

    def attempt(module: Any, x: Tensor) -> Any:
        values: tuple[object, ...] = (x,)
        for name in attributes:
            if not is_moderate(number := getattr(module, name)):
                return None
            values += (number,)
        values += defaults
        inplace = has_inplace and module.inplace
        from_result = may_save_result and module._from_result()
        if _is_compiling():
            from cudnn_act.torch import dynamo

            return dynamo.activate(op, inplace, mode if from_result else None, *values)
        if inplace or from_result:
            return activate(operation, values, inplace, FROM_RESULT[mode] if from_result else None)
        return operation.forward(values, None, None, backend_for(x))

    return attempt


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
    return tensors.has_kernels(x.device)


def _is_exporting() -> bool:
    from cudnn_act.torch import dynamo

    return bool(dynamo.is_exporting())


def is_moderate(value: Any) -> bool:
    """Whether it is a Python number far from the limits of float32.

    torch also takes tensors, infinities and NaN as parameters, which the ops refuse.
    """
    is_number = isinstance(value, float) or type(value) is int
    return is_number and (1e-30 < abs(value) < 1e30 or value == 0)


class FromResult(nn.Module):
    """Gives ``saves=`` to a twin whose gradient follows from its result."""

    saves = "input"
    #: This is ``MARK``, which ``convert`` sets on the module.
    _converted_by_cudnn_act = False
    #: What the parent class saves for the backward pass.
    _parent_saves = Saves.INPUTS

    def __init_subclass__(cls) -> None:
        """Look up what the parent saves, and give the class a signature that ends in ``saves``."""
        super().__init_subclass__()
        if cls.__module__ == f"{__package__}.modules" and cls.__name__.lower() in _ENTRIES:
            cls._parent_saves = _ENTRIES[cls.__name__.lower()].saves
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
            raise ValueError(f"saves must be 'input' or 'output', got {shown(saves)}")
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
        depends = self._converted_by_cudnn_act and self._parent_saves is Saves.RESULT_IF_IN_PLACE
        return not depends or bool(self.inplace)

    def _parent_saves_result(self) -> bool:
        return self._parent_saves.is_result(getattr(self, "inplace", False))

    def _why_not_output(self) -> str | None:
        """What its parameters would have to be for the result to determine the gradient."""
        return None

    def extra_repr(self) -> str:
        parts = super().extra_repr(), "saves='output'" * (self.saves == "output")
        return ", ".join(filter(None, parts))
