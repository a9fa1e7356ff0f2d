"""Dropping a region's result when a later op saves it, and computing it again for that op.

The later op runs under saved-tensor hooks, which keep a ``Recomputation`` in place of the tensor.
Only the innermost hooks apply, and they bypass autograd's version check. So ours hand all other
tensors on to the user's hooks, or else check their versions.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from cudnn_act.arrays import huge_pages, torch_internals
from cudnn_act.arrays.torch_internals import SavedHooks


class Kept(NamedTuple):
    """A tensor as autograd saves it without hooks."""

    tensor: Tensor
    version: int
    #: Whether it is a leaf that requires grad, or a view of one.
    is_trained: bool

    @classmethod
    def of(cls, tensor: Tensor) -> Kept:
        # A result that held its own node would be a cycle, which frees nothing.
        kept = tensor if tensor.is_leaf else tensor.detach()
        return cls(kept, torch_internals.writes_to(tensor), _is_trained(tensor))

    def unpack(self) -> Tensor:
        return _unchanged(self.tensor, self.version)

    def peek(self) -> Tensor:
        return self.unpack()


class Hooked:
    """A tensor that a region has saved through the user's hooks.

    A recomputation needs it before the region's own node does. Some hooks fetch it from far away,
    and some only once, so it is kept from the one use to the other.
    """

    def __init__(self, tensor: Tensor, hooks: SavedHooks) -> None:
        self._memory = weakref.ref(tensor.untyped_storage())
        self._version = torch_internals.writes_to(tensor)
        self.is_trained = _is_trained(tensor)
        self._packed, self._unpack = hooks[0](tensor), hooks[1]
        self._fetched: Tensor | None = None

    def peek(self) -> Tensor:
        if (tensor := self._fetched) is None:
            tensor = self._fetched = self._unpack(self._packed)
        # The hooks may have kept the tensor itself, and torch might not have saved it at all.
        is_original = tensor.untyped_storage() is self._memory()
        is_written = is_original and torch_internals.writes_to(tensor) > self._version
        return _unchanged(tensor, self._version) if is_written else tensor

    def unpack(self) -> Tensor:
        tensor, self._fetched = self.peek(), None
        return tensor


class _HandedOn(NamedTuple):
    packed: object
    hook: Callable[[Any], Tensor]

    def unpack(self) -> Tensor:
        return self.hook(self.packed)


def _is_trained(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch_internals.is_of_a_leaf(tensor)


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    if (now := torch_internals.writes_to(tensor)) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an "
            f"inplace operation: a {tensor.dtype} tensor of shape {list(tensor.shape)} is at "
            f"version {now}; expected version {version} instead"
        )
    return tensor


class Recomputation:
    """``fill(out, *sources)`` writes the values of ``result``. All its consumers share one call.

    A source is a number, or a tensor that is ``Kept`` or ``Hooked``.
    """

    def __init__(self, fill: Callable[..., object], sources: list[object], result: Tensor):
        self._fill, self._sources = fill, sources
        self._memory = weakref.ref(result.untyped_storage())
        self._layout = result.shape, result.stride(), result.dtype, result.device
        self._cached: Tensor | None = None
        self._views = self._unpacked = 0

    def pack(self, tensor: Tensor) -> _Dropped | None:
        """None unless the tensor is a view of the result."""
        if tensor.untyped_storage() is not self._memory() or tensor.dtype is not self._layout[2]:
            return None
        self._views += 1
        return _Dropped(self, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def copy_leaves(self) -> None:
        """Make it independent of sources that an optimizer may rewrite."""
        for n, source in enumerate(self._sources):
            if isinstance(source, Kept | Hooked) and source.is_trained:
                self._sources[n] = Kept.of(source.peek().detach().clone())

    def result(self) -> Tensor:
        if (result := self._cached) is None:
            values = [v.peek() if isinstance(v, Kept | Hooked) else v for v in self._sources]
            shape, strides, dtype, device = self._layout
            result = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            if result.is_cpu and not torch_internals.is_watched():
                huge_pages.advise(result.data_ptr(), result.nbytes)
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


_Packed: TypeAlias = Kept | Hooked | _HandedOn | _Dropped


def _unpack(packed: _Packed) -> Tensor:
    return packed.unpack()


torch_internals.never_compile([_unpack.__code__])


def _saving_through(
    pack: Callable[[Tensor], _Packed], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call ``function``, and have autograd save what ``pack`` makes of each tensor."""
    hooks = saved_tensors_hooks(pack, _unpack)
    try:
        with hooks:
            return function(*args, **kwargs)
    except BaseException:
        # Ctrl-C can arrive inside `__enter__` or `__exit__`, which leaves the hooks in force.
        if torch_internals.saved_hooks() == (pack, _unpack):
            hooks.__exit__()
        raise


def noting(hooks: SavedHooks, saved: list[Hooked], function: Callable[..., Any], *args: Any) -> Any:
    """Call ``function``. What it saves goes through ``hooks``, and is added to ``saved``."""

    def pack(tensor: Tensor) -> Hooked:
        saved.append(Hooked(tensor, hooks))
        return saved[-1]

    return _saving_through(pack, function, *args)


def dropping(function: Callable[..., Any]) -> Callable[..., Any]:
    """``function``, which first takes a ``Recomputation`` or None for some of its operands."""

    def call(given: Sequence[Recomputation | None], /, *args: object, **kwargs: object) -> object:
        if not (any(given) and torch_internals.may_hook_saved_tensors()):
            return function(*args, **kwargs)
        hooks = torch_internals.saved_hooks()

        def pack(tensor: Tensor) -> _Packed:
            if type(tensor) is Tensor and tensor.layout is torch.strided:
                for each in given:
                    if dropped := each and each.pack(tensor):
                        return dropped
            return _HandedOn(hooks[0](tensor), hooks[1]) if hooks else Kept.of(tensor)

        return _saving_through(pack, function, *args, **kwargs)

    call.__name__ = f"{function.__name__}_dropping_its_input"
    return call
