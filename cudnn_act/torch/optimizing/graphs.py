"""One function under Dynamo: a block's ``forward``, or a tail."""

from __future__ import annotations

import functools
import gc
import itertools
import logging
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn

from cudnn_act.arrays import torch_internals
from cudnn_act.arrays.torch_internals import PRIVATE
from cudnn_act.torch import compiler
from cudnn_act.torch.compiler import notes
from cudnn_act.torch.optimizing import caches
from cudnn_act.torch.optimizing.decorators import Function

#: Training and evaluation, with and without a mask, a cache and a gradient for the input, and each
#: at fixed and at changing sizes, are more than the 8 graphs that Dynamo allows a function.
_MOST_GRAPHS = 64
_SERIALS = itertools.count(1)


class _Reason(NamedTuple):
    """Why some code runs eagerly."""

    text: str
    place: str = ""


class Graphs:
    """Runs ``function(module, ...)`` as one graph if it can, else as several, and else eagerly.

    ``children`` names the module's children that the function may call, and None means all.
    ``descend(module)`` has them compiled, if they are not yet, for when the function itself is not.
    """

    def __init__(
        self,
        function: Function,
        options: Mapping[str, bool],
        children: frozenset[str] | None = None,
        descend: Callable[[nn.Module], None] = lambda module: None,
    ) -> None:
        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        # Dynamo keeps graphs with the code object, and the sizes that it has seen with the code's
        # name. With both of its own, this function takes nothing from another model's allowance.
        call.__code__ = call.__code__.replace(co_name=f"optimized_{next(_SERIALS)}")
        functools.update_wrapper(self, function, updated=())  # decorators read its name
        self._function, self._children, self._descend = function, children, descend
        backend = functools.partial(compiler.backend, options=options)
        self._whole = _compiled(call, backend, may_break=False)
        self._in_parts = _compiled(call, backend, may_break=True)
        #: Why the graph breaks, once it has.
        self._break: _Reason | None = None
        #: Why tracing has failed altogether, for each module on which it has.
        self._failures = weakref.WeakKeyDictionary[nn.Module, _Reason]()
        #: What kept each module's last forward pass from being traced, or None.
        self._obstacles = weakref.WeakKeyDictionary[nn.Module, _Reason | None]()

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # A checkpoint's second pass must do as the first did, even if a hook has gone since.
        if not (torch_internals.is_in_backward() and module in self._obstacles):
            self._obstacles[module] = self._obstacle(module)
        if reason := self._obstacles[module]:
            _say(module, reason)
            return self._function(module, *args, **kwargs)
        with caches.focused(module, (*args, *kwargs.values())) as has_entry:
            if has_entry:
                return self._traced(module, args, kwargs)
        _say(module, _Reason("its key-value cache has no entry for it yet"))
        return self._function(module, *args, **kwargs)

    def _obstacle(self, module: nn.Module) -> _Reason | None:
        if torch_internals.has_global_observer():  # Dynamo would give up the function for good
            return _Reason("a dispatch mode or a global hook is watching")
        # Dynamo would trace hooks, and make a new graph each time that their own state changes.
        if torch_internals.has_hooks_inside(module, self._children):
            self._descend(module)
            return _Reason("a module in it has hooks")
        return self._failures.get(module)

    def _traced(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Tracing fails before anything has run, so the call can be made in another way.

        Bad arguments make tracing fail too. So a failure only counts once that way has succeeded.
        """
        errors, reason, is_break = PRIVATE.dynamo_errors, self._break, True
        if reason is None:
            try:
                return self._whole(module, *args, **kwargs)
            except errors.BackendCompilerFailed:
                raise
            except (errors.TorchDynamoException, errors.FailOnRecompileLimitHit) as error:
                breaks = errors.Unsupported, errors.UserError, errors.FailOnRecompileLimitHit
                reason, is_break = _explained(error), isinstance(error, breaks)
        if is_break:
            result = self._in_parts(module, *args, **kwargs)
            self._break = reason
        else:
            self._descend(module)
            result = self._function(module, *args, **kwargs)
            self._failures[module] = self._obstacles[module] = reason
        _say(module, reason)
        return result


def _compiled(function: Function, backend: Function, *, may_break: bool) -> Function:
    """As ``torch.compile``, with settings of Dynamo's that hold during each call.

    Tracing leaves cyclic garbage that refers to the arguments, and so to a key-value cache and to
    the step's autograd graph. With the collector paused during the call, that garbage stays in the
    youngest generation, and goes at once. Otherwise it would wait for a full collection.
    """
    compiled = torch_internals.with_dynamo_settings(
        PRIVATE.compile(backend, error_on_graph_break=not may_break)(function),
        dynamic=caches.DYNAMIC,
        recompile_limit=_MOST_GRAPHS,
        skip_nnmodule_hook_guards=False,
        optimize_ddp=False,  # the backend needs no cuts, and Dynamo refuses small buckets
        ignore_logging_functions=_WithWarningOnce(PRIVATE.dynamo_config.ignore_logging_functions),
        suppress_errors=may_break,  # after a break, the call cannot start over
        run_gc_after_compile=False,
    )

    def call(*args: Any, **kwargs: Any) -> Any:
        if not gc.isenabled():
            return compiled(*args, **kwargs)
        gc.disable()
        try:
            return compiled(*args, **kwargs)
        finally:
            gc.enable()

    return call


class _WithWarningOnce(set[object]):
    """The logging functions that Dynamo leaves out, and one that transformers adds to all loggers.

    GPT-2 calls that one between its head and its loss, which would part them. It is no real
    member, because torch 2.11 writes the members as JSON.
    """

    def __contains__(self, function: object) -> bool:
        return function is getattr(logging.Logger, "warning_once", self) or super().__contains__(
            function
        )


def _explained(error: Exception) -> _Reason:
    """The first sentence of an error of Dynamo's, and the line that it was tracing."""
    stack = getattr(error, "real_stack", None)
    sentence = str(error).strip().partition("\n")[0]
    place = f"{stack[-1].filename}:{stack[-1].lineno}" if stack else ""
    return _Reason(f"torch cannot trace it ({sentence})", place)


def _say(module: nn.Module, reason: _Reason) -> None:
    untraced = [notes.Note(False, f"a part of {type(module).__name__}", reason.place, reason.text)]
    notes.say(untraced)
    notes.tell(untraced)
