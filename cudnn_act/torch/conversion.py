"""``convert`` and ``revert``. A module only changes its class, so all else about it is kept."""

from __future__ import annotations

import functools
import math
import types
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrize import type_before_parametrizations

from cudnn_act import ops
from cudnn_act.op import fuse
from cudnn_act.ops.define import definition_of
from cudnn_act.torch import kinks, modules, optimizing
from cudnn_act.torch.twins import MARK, Attempt, FromResult, is_dense_float, is_moderate, twin_of

Model = TypeVar("Model", bound=nn.Module)

_TWINS = {
    getattr(nn, name): twin
    for name, twin in vars(modules).items()
    if isinstance(twin, type) and twin.__module__ == modules.__name__ and hasattr(nn, name)
}


def convert(model: Model) -> Model:
    """Replace the activation modules of ``torch.nn`` and of transformers, in place.

    Parameters, hooks, sharing, mode and ``state_dict`` keys are kept, and each module saves for the
    backward pass what the original did. Subclasses of those modules are left alone.

    >>> model = convert(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.GELU()))
    >>> type(model[1]).__module__
    'cudnn_act.torch.modules'
    """
    for module in _modules_of(model):
        original = type_before_parametrizations(module)
        if twin := _TWINS.get(original) or _twin_for_transformers(original):
            module.__class__ = _rebased(type(module), original, twin)
            vars(module)[MARK] = True
            if isinstance(module, FromResult) and module._parent_saves_result():
                module.saves = "input" if module._why_not_output() else "output"
    return model


def revert(model: Model) -> Model:
    """Undo ``optimize`` and ``convert``, in place. Twins that ``convert`` did not make stay."""
    for module in _modules_of(model):
        optimizing.restore(module)
        if vars(module).pop(MARK, False):
            vars(module).pop("saves", None)
            if twin := next(filter(_is_ours, type(module).__mro__), None):
                original = next(base for base in twin.__mro__ if not _is_ours(base))
                module.__class__ = _rebased(type(module), twin, original)
    return model


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith(f"{__package__}.")


def _rebased(cls: type, old: type, new: type) -> type:
    """``cls`` with ``new`` in place of ``old``, which is that class itself or an ancestor.

    torch gives a parametrized module a subclass of its own. Copies of the module share that
    subclass, so it is made anew and not changed.
    """
    if cls is old:
        return new
    if not issubclass(cls, old):
        return cls
    bases = tuple(_rebased(base, old, new) for base in cls.__bases__)
    return type(cls.__name__, bases, dict(vars(cls)))


def _modules_of(model: object) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    return list(model.modules())


@fuse
def _laplace(x: Any) -> Any:
    return 0.5 * (1 + ops.erf((x - 0.707107) / (0.282095 * math.sqrt(2))))


@fuse
def _root_of_softplus(x: Any) -> Any:
    return ops.sqrt(kinks.softplus(x, 1.0, 20.0))


@fuse
def _xielu_of_arrays(x: Any, alpha_p: Any, alpha_n: Any, beta: Any, eps: Any) -> Any:
    return definition_of(ops.xielu).formula(x, alpha_p, alpha_n, beta, eps)


def _xielu(self: Any, x: Tensor) -> Any:
    given = alpha_p, alpha_n, beta, eps = self.alpha_p, self.alpha_n, self.beta, self.eps
    if not all(is_dense_float(each) and each.device == x.device for each in given):
        return None
    alpha_p, alpha_n = functional.softplus(alpha_p), beta + functional.softplus(alpha_n)
    x = x.to(torch.promote_types(x.dtype, alpha_p.dtype))
    return _xielu_of_arrays(x, alpha_p, alpha_n, beta, eps)


def _clipped_gelu(self: Any, x: Tensor) -> Any:
    if is_moderate(self.min) and is_moderate(self.max) and self.min < self.max:
        return kinks.clipped_gelu(x, self.min, self.max, x.dtype)
    return None


def _accurate_gelu(self: Any, x: Tensor) -> Any:
    constant = self.precomputed_constant
    is_usual = is_moderate(constant) and constant == math.sqrt(2 / math.pi)
    return ops.gelu(x, "tanh") if is_usual else None


def _by_act(self: Any, x: Tensor) -> Any:
    """For the classes whose ``forward`` calls ``self.act``, which may be any function."""
    act = self.act
    if act is functional.gelu or _is_method(act, "_gelu_python"):
        return ops.gelu(x)
    if act is functional.mish or _is_method(act, "_mish_python"):
        return ops.mish(x)
    if _is_tanh_gelu(act) or _is_method(act, "_gelu_tanh_python"):
        return ops.gelu(x, "tanh")
    return None


def _is_method(act: object, name: str) -> bool:
    """Whether it is the method of that name that transformers defines."""
    if not isinstance(act, types.MethodType):
        return False
    return act.__func__.__name__ == name and act.__func__.__module__ == _THEIR_MODULE


def _is_tanh_gelu(act: object) -> bool:
    if not isinstance(act, functools.partial):
        return False
    return act.func is functional.gelu and not act.args and act.keywords == {"approximate": "tanh"}


def _tanh_gelu(self: Any, x: Tensor) -> Any:
    return ops.gelu(x, "tanh")


_THEIR_MODULE = "transformers.activations"
#: By the names of their classes in that module, which is never imported here.
_TRANSFORMERS: dict[str, Attempt] = {
    **dict.fromkeys(("FastGELUActivation", "NewGELUActivation", "PytorchGELUTanh"), _tanh_gelu),
    **dict.fromkeys(("GELUActivation", "GELUTanh", "MishActivation"), _by_act),
    "AccurateGELUActivation": _accurate_gelu,
    "ClippedGELUActivation": _clipped_gelu,
    "LaplaceActivation": lambda self, x: _laplace(x),
    "LinearActivation": lambda self, x: x,
    "QuickGELUActivation": lambda self, x: ops.quick_gelu(x),
    "ReLUSquaredActivation": lambda self, x: ops.relu2(x),
    "SiLUActivation": lambda self, x: ops.silu(x),
    "SqrtSoftplusActivation": lambda self, x: _root_of_softplus(x),
    "XIELUActivation": _xielu,
}


@functools.cache
def _twin_for_transformers(original: Any) -> type[nn.Module] | None:
    name = original.__name__
    if original.__module__ != _THEIR_MODULE or name not in _TRANSFORMERS:
        return None
    usual = twin_of(original.forward, _TRANSFORMERS[name])

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            return usual(self, *args)
        return original.forward(self, *args, **kwargs)

    def reduce(self: nn.Module) -> tuple[object, ...]:
        return _blank, (original,), self.__getstate__()

    return type(
        name, (original,), {"forward": forward, "__reduce__": reduce, "__module__": __name__}
    )


def _blank(original: Any) -> nn.Module:
    """Saved models name this function."""
    return object.__new__(_twin_for_transformers(original) or original)
