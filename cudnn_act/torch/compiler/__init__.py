"""A ``torch.compile`` backend that runs each connected group of memory-bound ops as one kernel.

It edits the graph that Dynamo hands over, before autograd is traced. Each group becomes an ordinary
differentiable call, and all else runs as in eager mode.

``pipeline.py`` takes a graph through the stages ``normalise``, ``group``, ``cut`` and ``emit``.
What they know of torch's functions is in ``functions/table.py``.
"""

from __future__ import annotations

import functools
import importlib.metadata
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from torch.fx import GraphModule

from cudnn_act.arrays import torch_internals
from cudnn_act.arrays.torch_internals import PRIVATE
from cudnn_act.torch.compiler import notes


def backend(
    module: GraphModule,
    example_inputs: Sequence[object],
    *,
    options: Mapping[str, object] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Callable[..., object]:
    """The backend for ``torch.compile``, which also knows it by the name ``"cudnn_act"``.

    With ``options={"eager_rounding": True}`` 16-bit values are rounded after every op, as in eager
    mode. With ``options={"recompute": False}`` later ops save a region's results, and these are not
    computed again. ``torch.compile`` also passes on its ``mode`` and ``name``, which have no
    effect. The logger ``cudnn_act`` says what was fused, and what was left and why.
    """
    # These need Dynamo loaded.
    from cudnn_act.torch.compiler import metadata, pipeline
    from cudnn_act.torch.compiler.normalise import higher_order

    check_options(options or {})
    torch_internals.ask_for_the_whole_graph()
    if mode is not None:
        _warn_of(mode)
    # Checkpointing calls a function twice, and both calls must save the same tensors. So equal
    # arguments must keep finding the same graph, even after a more general one has been compiled.
    if any(n.op != "placeholder" and metadata.requires_grad(n) for n in module.graph.nodes):
        PRIVATE.reorder_graphs(False)

    inputs = module.graph.find_nodes(op="placeholder")
    graph, state = higher_order.copied(module, map(torch_internals.is_module_state, inputs))
    scope = higher_order.Scope(state, **cast("Mapping[str, Any]", options or {}))
    return pipeline.compile_graph(graph, scope)


def check_options(options: Mapping[str, object]) -> None:
    for option, value in options.items():
        if option not in ("eager_rounding", "recompute") or not isinstance(value, bool):
            raise ValueError(
                "the cudnn_act backend has only the option eager_rounding and the option "
                f"recompute, each True or False; got {option}={value!r}"
            )


vars(backend)["reset"] = notes.forget  # which `torch.compiler.reset` calls


@functools.cache
def _warn_of(mode: str) -> None:
    warnings.warn(f"mode={mode!r} has no effect with the cudnn_act backend", stacklevel=2)


# An installed package names the backend in its metadata, and torch refuses a second registration.
if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="cudnn_act"):
    torch_internals.register_backend(backend, "cudnn_act")
