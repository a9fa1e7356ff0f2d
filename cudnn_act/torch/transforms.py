"""Calls under ``torch.func``, and on the batches of ``torch.autograd.grad(is_grads_batched=True)``.

Each is first reduced to plain broadcasting, so that a batch is only one more axis in front.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from cudnn_act.arrays import torch_internals
from cudnn_act.arrays.torch_internals import PRIVATE
from cudnn_act.calls.operation import Operation, Options, Values
from cudnn_act.frameworks.broadcasting import Broadcasting, on_batch
from cudnn_act.torch.autograd import Forward, Setup, save
from cudnn_act.torch.tensors import TENSORS


def forward(operation: Operation, values: Values, backend: str | None) -> object:
    call = Broadcasting(TENSORS, operation, values)
    levels = [torch_internals.batch_level(value) for value in call.values]
    if not (level := max(levels)):
        return _Transformed.apply(Setup(call.operation, Options(backend=backend)), *call.values)
    axes = [0 if each == level else None for each in levels]
    pairs = zip(call.values, axes, strict=True)
    bare = [v if axis is None else torch_internals.unbatched(v, level) for v, axis in pairs]
    run = functools.partial(call.operation.forward, backend=backend)
    results = tuple(
        each if axis is None else PRIVATE.add_batch(each, axis, level)
        for each, axis in zip(*on_batch(TENSORS, call.operation, bare, axes, run), strict=True)
    )
    return results if call.trace.is_tuple else results[0]


class _Transformed(Forward):
    """An op's node in the form that ``torch.func`` needs, which is too slow for other calls."""

    @staticmethod
    def forward(setup: Setup, *values: object) -> object:  # type: ignore[override]
        return setup.operation.forward(values, *setup.options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        save(ctx, inputs[0].operation, inputs[0].options, inputs[1:], output, for_tangents=True)

    @staticmethod
    def vmap(_: object, axes: Sequence[Any], setup: Setup, *values: object) -> Any:
        operation, options = setup[:2]
        results, found = on_batch(
            TENSORS, operation, values, axes[1:], lambda batch: operation.forward(batch, *options)
        )
        is_tuple = TENSORS.trace(operation, values).is_tuple
        return (tuple(results), tuple(found)) if is_tuple else (results[0], found[0])
