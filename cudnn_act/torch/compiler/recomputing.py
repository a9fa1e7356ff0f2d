"""Dropping a region's result when a later op saves it, and computing it again for that op.

The later op runs under saved-tensor hooks, which keep a ``Recomputation`` in place of the tensor.
Only the innermost hooks apply. So where the user has hooks of their own, as checkpointing and
offloading do, nothing is dropped and those get every tensor.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudnn_act.arrays import torch_internals


class _Kept(NamedTuple):
    """A tensor with the version check that autograd leaves out under hooks."""

    tensor: Tensor
    version: int

    @classmethod
    def of(cls, tensor: Tensor) -> _Kept:
        # A result that held its own node would be a cycle, which frees nothing.
        return cls(tensor if tensor.is_leaf else tensor.detach(), torch_internals.writes_to(tensor))

    def unpack(self) -> Tensor:
        tensor, version = self
        if (now := torch_internals.writes_to(tensor)) != version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a {tensor.dtype} tensor of shape {list(tensor.shape)} is at "
                f"version {now}; expected version {version} instead"
            )
        return tensor


class Recomputation:
    """``fill(out, *sources)`` writes the values of ``result``. All its consumers share one call."""

    def __init__(self, fill: Callable[..., object], sources: Sequence[object], result: Tensor):
        self._fill = fill
        self._sources = [_Kept.of(v) if isinstance(v, Tensor) else v for v in sources]
        self._memory = weakref.ref(result.untyped_storage())
        self._layout = result.shape, result.stride(), result.dtype, result.device
        self._cached: Tensor | None = None
        self._views = self._unpacked = 0

    def pack(self, tensor: Tensor) -> _Dropped | None:
        """None unless the tensor is a view of the result."""
        if tensor.untyped_storage() is not self._memory():
            return None
        self._views += 1
        return _Dropped(self, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def result(self) -> Tensor:
        values = [each.unpack() if type(each) is _Kept else each for each in self._sources]
        if (result := self._cached) is None:
            shape, strides, dtype, device = self._layout
            result = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            with torch.no_grad():
                self._fill(result, *values)
        self._unpacked += 1
        # After a pass with `create_graph` there will be another one.
        is_wanted = self._unpacked % self._views or torch.is_grad_enabled()
        self._cached = result if is_wanted else None
        return result


class _Dropped(NamedTuple):
    recomputation: Recomputation
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    def unpack(self) -> Tensor:
        return self.recomputation.result().as_strided(self.shape, self.strides, self.offset)


def _unpack(packed: _Kept | _Dropped) -> Tensor:
    return packed.unpack()


torch_internals.never_compile([_unpack.__code__])


def dropping(function: Callable[..., Any]) -> Callable[..., Any]:
    """``function``, which first takes a ``Recomputation`` or None for some of its operands."""

    def call(given: Sequence[Recomputation | None], /, *args: object, **kwargs: object) -> object:
        if not (any(given) and torch_internals.may_hook_saved_tensors()):
            return function(*args, **kwargs)

        def pack(tensor: Tensor) -> _Kept | _Dropped:
            if type(tensor) is Tensor and tensor.layout is torch.strided:
                for each in given:
                    if dropped := each and each.pack(tensor):
                        return dropped
            return _Kept.of(tensor)

        with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
            return function(*args, **kwargs)

    call.__name__ = f"{function.__name__}_dropping_its_input"
    return call
