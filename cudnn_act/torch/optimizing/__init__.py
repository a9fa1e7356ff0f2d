"""``optimize``, which gives some modules of a model a ``forward`` that runs compiled code.

A *block* is one of a model's repeated layers, and the *trunk* is the modules that contain blocks.
Each block is compiled by itself, and equal blocks share their graphs. So is each other module that
hangs on the trunk, such as an embedding with its norm. A module of the trunk runs eagerly up to
its last call into the trunk. The rest of its ``forward`` is its *tail*, which is compiled, and has
such things as the output head and the loss.

Only the innermost function of a ``forward`` is compiled. Hooks and decorators run eagerly around
that function, and so does the checkpoint that transformers applies in a decorator.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from cudnn_act.arrays import torch_internals
from cudnn_act.torch import compiler
from cudnn_act.torch.compiler import notes
from cudnn_act.torch.optimizing import blocks, decorators, tails
from cudnn_act.torch.optimizing.decorators import Function
from cudnn_act.torch.optimizing.graphs import Graphs

Model = TypeVar("Model", bound=nn.Module)

#: Each function that ``optimize`` has made, with its options and the function that it replaced.
#: That is None for the ``forward`` of the module's class.
_INSTALLED = weakref.WeakKeyDictionary[Function, tuple[Mapping[str, bool], Function | None]]()


def optimize(model: Model, **options: bool) -> Model:
    """Compile a model through the backend, in place, with the backend's options.

    Repeated blocks are traced once for all of them. The model keeps its class, signature, hooks
    and ``state_dict``, and ``revert`` undoes the call.

    >>> model = optimize(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.GELU()))
    >>> type(model).__name__
    'Sequential'
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    compiler.check_options(options)
    notes.forget()  # the log starts anew for this model
    for module in model.modules():
        if any(_INSTALLED[ours][0] != options for _, ours in _installed_in(module)):
            restore(module)
    installer, trunk = _Installer(options), set(blocks.trunk_of(model))
    for module in trunk:
        if blocks.has_forward(module) and not isinstance(module, blocks.WRAPPERS):
            installer.install(module, tails.Trunk.below(module, trunk))
        for child in module.children():
            if child not in trunk and blocks.is_composite(child):
                installer.install(child)
    if not trunk:
        installer.install(model)
    return model


def restore(module: nn.Module) -> None:
    """Take ``optimize``'s function out of one module, even if it has been decorated since."""
    vars(module).pop(torch_internals.REPLICATE, None)
    for name, ours in _installed_in(module):
        before = _INSTALLED[ours][1] or type(module).forward
        function = decorators.replaced(vars(module)[name].__func__, ours, before)
        if name == "forward" and function is type(module).forward:
            del module.forward
        else:
            setattr(module, name, types.MethodType(function, module))


def _installed_in(module: nn.Module) -> list[tuple[str, Function]]:
    """The name of each of the module's methods that has a function of ours, and that function."""
    methods = {k: v for k, v in vars(module).items() if isinstance(v, types.MethodType)}
    layers = ((k, each) for k, v in methods.items() for each in decorators.layers(v.__func__))
    return [(k, f) for k, f in layers if isinstance(f, types.FunctionType) and f in _INSTALLED]


class _Installer:
    """Makes the new ``forward`` functions of one model, one for each kind of module."""

    def __init__(self, options: Mapping[str, bool]) -> None:
        self._options = options
        self._forwards: dict[Hashable, Function] = {}

    def install(
        self, module: nn.Module, trunk: tails.Trunk | None = None, *, is_in_block: bool = False
    ) -> None:
        """Compile the module's tail if it is in the trunk, and else its whole ``forward``.

        Inside a block that includes the decorators, as the block's own graph would. A decorator
        may run other code in place of its function, as that of transformers' experts does.
        """
        if _installed_in(module):
            return
        name = _name_of_forward(module)
        if name is None:
            if not trunk:
                self._install_in_children(module)
            return
        own = getattr(module, name).__func__
        if torch_internals.is_marked_for_dynamo(own):  # the model's author has decided
            return
        own = None if own is type(module).forward else own
        if trunk and not tails.find(decorators.layers(own or type(module).forward)[-1], trunk):
            return
        # Dynamo fixes floats, such as each block's rate of stochastic depth. Blocks that differ in
        # one can share no graph, so they do not share the limit on graphs either.
        floats = (v for each in module.modules() for v in vars(each).values() if type(v) is float)
        key = own, trunk, is_in_block, blocks.structure_of(module), *floats
        if key not in self._forwards:
            self._forwards[key] = self._forward(type(module), own, trunk, is_in_block)
        # As a method, it goes to a deep copy bound to that copy, and is pickled as the class's own.
        setattr(module, name, types.MethodType(self._forwards[key], module))
        setattr(module, torch_internals.REPLICATE, types.MethodType(_replicate, module))

    def _install_in_children(self, module: nn.Module) -> None:
        for child in filter(blocks.is_composite, module.children()):
            self.install(child, is_in_block=True)

    def _forward(
        self,
        cls: type[nn.Module],
        own: Function | None,
        trunk: tails.Trunk | None,
        is_in_block: bool,
    ) -> Function:
        @functools.cache
        def compiled(function: Function) -> Function:
            if trunk:
                return tails.cut(function, trunk, lambda f, names: Graphs(f, self._options, names))
            inner = function if is_in_block else decorators.layers(function)[-1]
            graphs = Graphs(inner, self._options, descend=self._install_in_children)
            return decorators.replaced(function, inner, graphs)

        @functools.wraps(own or cls.forward)
        def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            function = own or type(self).forward  # FSDP2 gives a module another class
            if (
                torch.compiler.is_compiling()
                or _is_decoding(args, kwargs)
                or torch_internals.is_transformed()
            ):
                return function(self, *args, **kwargs)
            return compiled(function)(self, *args, **kwargs)

        compiled(own or cls.forward)  # which loads Dynamo now, and not in the first step
        _INSTALLED[forward] = self._options, own
        return forward


def _replicate(module: nn.Module) -> nn.Module:
    """``nn.DataParallel``'s copy of a module. With our methods it would run the original."""
    replica: nn.Module = getattr(type(module), torch_internals.REPLICATE)(module)
    restore(replica)
    return replica


_replicate.__name__ = torch_internals.REPLICATE  # under which pickle looks for the class's own


def _name_of_forward(module: nn.Module) -> str | None:
    """The attribute that has the module's ``forward`` as a method, or None if none does.

    accelerate's hooks put a function in place of ``forward``, and keep the method elsewhere.
    """
    if not blocks.has_forward(module):
        return None
    if getattr(module.forward, "__self__", None) is module:
        return "forward"
    inner = getattr(module.forward, "__wrapped__", None)
    if getattr(inner, "__self__", None) is module:
        return next((name for name, value in vars(module).items() if value is inner), None)
    return None


def _is_decoding(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Whether a call has one token of each sequence and no gradients, and so would gain little.

    That shows in token numbers of shape (batch, 1), or in a first tensor of (batch, 1, features).
    """
    if torch.is_grad_enabled():
        return False
    is_first = True
    for each in (*args, *kwargs.values()):
        if isinstance(each, Tensor):
            has_tokens = (
                each.ndim == 2 if each.dtype is torch.int64 else is_first and each.ndim == 3
            )
            if has_tokens and each.shape[1] == 1:
                return True
            is_first = False
    return False
