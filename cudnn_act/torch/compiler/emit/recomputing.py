"""Dropping a region's result when a later op saves it, and computing it again for that op.

The later op runs under saved-tensor hooks, which keep a ``Recomputation`` in place of the tensor.
Only the innermost hooks apply, and they bypass autograd's version check. So ours hand all other
tensors on to the user's hooks, or else check their versions.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from cudnn_act.arrays import huge_pages, torch_internals
from cudnn_act.arrays.torch_internals import SavedHooks
from cudnn_act.torch.compiler import notes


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


class _OverwrittenError(RuntimeError):
    pass


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    if (now := torch_internals.writes_to(tensor)) != version:
        raise _OverwrittenError(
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
        for report in () if self._views else notes.REPORTS:
            report.drop(self, tensor.untyped_storage().nbytes())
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


class Spare:
    """A way to make a saved result again, should the caller overwrite it before the backward pass.

    Eager mode allows that for an output head's logits, which it does not save. ``make(*sources)``
    gives the result. Each of ``given`` may be a ``Recomputation`` for one of those sources.
    """

    def __init__(
        self,
        result: Tensor,
        make: Callable[..., Tensor],
        sources: Sequence[Tensor | None],
        given: Sequence[Recomputation | None],
    ) -> None:
        self._memory, self._make = weakref.ref(result.untyped_storage()), make
        self._hooks = torch_internals.saved_hooks()
        self._sources = [None if t is None else packed(given, None, t) for t in sources]

    def pack(self, tensor: Tensor) -> _Replaceable | None:
        if tensor.untyped_storage() is not self._memory():
            return None
        return _Replaceable(Hooked(tensor, self._hooks) if self._hooks else Kept.of(tensor), self)

    def result(self) -> Tensor:
        with torch.no_grad():
            return self._make(*[each and each.unpack() for each in self._sources])


class _Replaceable(NamedTuple):
    saved: Kept | Hooked
    spare: Spare

    def unpack(self) -> Tensor:
        try:
            return self.saved.unpack()
        except _OverwrittenError:
            return self.spare.result()


Packed: TypeAlias = Kept | Hooked | _HandedOn | _Dropped | _Replaceable
_Given: TypeAlias = Sequence[Recomputation | Spare | None]


def packed(given: _Given, hooks: SavedHooks | None, tensor: Tensor) -> Packed:
    if type(tensor) is Tensor and tensor.layout is torch.strided:
        for each in given:
            if dropped := each and each.pack(tensor):
                return dropped
    return _HandedOn(hooks[0](tensor), hooks[1]) if hooks else Kept.of(tensor)


def unpacked(saved: Packed) -> Tensor:
    return saved.unpack()


torch_internals.never_compile([unpacked.__code__])


def _saving_through(
    pack: Callable[[Tensor], Packed], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call ``function``, and have autograd save what ``pack`` makes of each tensor."""
    hooks = saved_tensors_hooks(pack, unpacked)
    try:
        with hooks:
            return function(*args, **kwargs)
    except BaseException:
        # Ctrl-C can arrive inside `__enter__` or `__exit__`, which leaves the hooks in force.
        if torch_internals.saved_hooks() == (pack, unpacked):
            hooks.__exit__()
        raise


def noting(hooks: SavedHooks, saved: list[Hooked], function: Callable[..., Any], *args: Any) -> Any:
    """Call ``function``. What it saves goes through ``hooks``, and is added to ``saved``."""

    def pack(tensor: Tensor) -> Hooked:
        saved.append(Hooked(tensor, hooks))
        return saved[-1]

    return _saving_through(pack, function, *args)


def dropping(function: Callable[..., Any]) -> Callable[..., Any]:
    """``function``, which first takes a ``Recomputation`` or a ``Spare`` for some operands."""

    def call(given: _Given, /, *args: object, **kwargs: object) -> object:
        if not (any(given) and torch_internals.may_hook_saved_tensors()):
            return function(*args, **kwargs)
        pack = functools.partial(packed, given, torch_internals.saved_hooks())
        return _saving_through(pack, function, *args, **kwargs)

    call.__name__ = f"{function.__name__}_dropping_its_input"
    return call
