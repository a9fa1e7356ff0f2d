"""One function under Dynamo: a block's ``forward``, or a tail."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Mapping
from typing import Any

from torch import nn

from cudnn_act.arrays import torch_internals
from cudnn_act.arrays.torch_internals import PRIVATE
from cudnn_act.torch import compiler
from cudnn_act.torch.optimizing import caches
from cudnn_act.torch.optimizing.decorators import Function

#: Training and evaluation, with and without a mask, a cache and a gradient for the input, and each
#: at fixed and changing sizes, are more than the 8 graphs that Dynamo allows a function.
_MOST_GRAPHS = 64
_SERIALS = itertools.count(1)


class Graphs:
    """Runs ``function(module, ...)`` in one graph if it can, or else in several, or else eagerly."""

    def __init__(self, function: Function, options: Mapping[str, bool]) -> None:
        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        # Dynamo keeps graphs with the code object, and the sizes that it has seen with the code's
        # name. With both of its own, this function takes nothing from another model's allowance.
        call.__code__ = call.__code__.replace(co_name=f"optimized_{next(_SERIALS)}")
        backend = functools.partial(compiler.backend, options=options)
        self._function = function
        self._whole = PRIVATE.compile(backend, error_on_graph_break=True)(call)
        self._in_parts = PRIVATE.compile(backend)(call)
        self._settings = torch_internals.dynamo_settings(
            caches.DYNAMIC, recompile_limit=_MOST_GRAPHS, skip_nnmodule_hook_guards=False
        )
        #: Where and why the graph breaks, once it has.
        self._break: tuple[str, str] | None = None
        #: The same for each module on which tracing has failed altogether.
        self._failures = weakref.WeakKeyDictionary[nn.Module, tuple[str, str]]()

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        from cudnn_act.torch.compiler import log

        errors = PRIVATE.dynamo_errors
        if failure := self._failures.get(module):
            log.untraced(*failure)
            return self._function(module, *args, **kwargs)
        with self._settings(), caches.focused(module, (*args, *kwargs.values())):
            try:
                if not self._break:
                    return self._whole(module, *args, **kwargs)
            except errors.BackendCompilerFailed:
                raise
            except (errors.Unsupported, errors.UserError, errors.FailOnRecompileLimitHit) as error:
                self._break = _explained(error, module)
            except errors.TorchDynamoException as error:
                failure = _explained(error, module)
            if self._break and not failure:
                log.untraced(*self._break)
                return self._in_parts(module, *args, **kwargs)
        # If the arguments were at fault, this raises eager mode's error, and nothing is noted.
        result = self._function(module, *args, **kwargs)
        self._failures[module] = failure
        log.untraced(*failure)
        return result


def _explained(error: Exception, module: nn.Module) -> tuple[str, str]:
    """The place and the reason, from an error of Dynamo's."""
    stack = getattr(error, "real_stack", None)
    line = f" at {stack[-1].filename}:{stack[-1].lineno}" if stack else ""
    reason = str(error).strip().partition("\n")[0]
    return f"a part of {type(module).__name__}{line}", f"torch cannot trace it: {reason}"
