"""Dropping a region's result when a later op saves it, and computing it again for that op.

The later op runs under saved-tensor hooks, which keep a ``Recomputation`` in place of the tensor.
Only the innermost hooks apply, and they bypass autograd's version check. So ours hand all other
tensors on to the user's hooks, or else check their versions.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from cudnn_act.arrays import torch_internals, torch_tensors
from cudnn_act.arrays.torch_internals import PRIVATE, SavedHooks, version_of
from cudnn_act.torch.compiler import notes

#: What our hooks keep of a tensor: a function that gives it back.
Packed: TypeAlias = Callable[[], Tensor]
Pack: TypeAlias = Callable[[Tensor], Packed]


class _OverwrittenError(RuntimeError):
    pass


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    if version_of(tensor) != version:
        raise _OverwrittenError(
            "one of the variables needed for gradient computation has been modified by an "
            f"inplace operation: a {tensor.dtype} tensor of shape {list(tensor.shape)} is at "
            f"version {version_of(tensor)}; expected version {version} instead"
        )
    return tensor


def kept(tensor: Tensor) -> Packed:
    """An op's input, as autograd saves it without hooks."""
    return partial(_unchanged, tensor, version_of(tensor))


def usual_pack(hooks: SavedHooks | None) -> Pack:
    """Saves any tensor as autograd would with these hooks, or without any."""
    if hooks:
        return lambda tensor: partial(hooks[1], hooks[0](tensor))
    # A result that held its own node would be a cycle, which frees nothing.
    return lambda tensor: kept(tensor if tensor.is_leaf else tensor.detach())


class Hooked:
    """A tensor that a region has saved through the user's hooks.

    A recomputation needs it before the region's own node does. Some hooks fetch it from far away,
    and some only once, so it is kept from the one use to the other.
    """

    def __init__(self, tensor: Tensor, hooks: SavedHooks) -> None:
        self._memory, self._version = weakref.ref(tensor.untyped_storage()), version_of(tensor)
        self._packed = usual_pack(hooks)(tensor)
        self._fetched: Tensor | None = None

    def peek(self) -> Tensor:
        if (tensor := self._fetched) is None:
            tensor = self._fetched = self._packed()
        # The hooks may have kept the tensor itself, and torch might not have saved it at all.
        is_original = tensor.untyped_storage() is self._memory()
        is_written = is_original and version_of(tensor) > self._version
        return _unchanged(tensor, self._version) if is_written else tensor

    def __call__(self) -> Tensor:
        tensor, self._fetched = self.peek(), None
        return tensor


class Recomputation:
    """``fill(out, sources)`` writes the values of ``result``. All its consumers share one call.

    The sources that others can reach are not in the list, but are given by ``fetches``.
    """

    __slots__ = (
        *("_fill", "_sources", "_fetches", "_memory", "_dtype", "_empty"),
        *("_cached", "_views", "_unpacked", "__weakref__"),
    )

    def __init__(
        self,
        fill: Callable[[Tensor, tuple[object, ...]], object],
        sources: list[object],
        fetches: dict[int, Packed],
        result: Tensor,
    ) -> None:
        self._fill, self._sources, self._fetches = fill, sources, fetches
        self._memory, self._dtype = weakref.ref(result.untyped_storage()), result.dtype
        self._empty = torch_tensors.constructor_like(result)
        #: The result, and the layout and the view of it that the last consumer got.
        self._cached: tuple[Tensor, object, Tensor] | None = None
        self._views = self._unpacked = 0

    def pack(self, tensor: Tensor, memory: torch.UntypedStorage) -> Packed | None:
        """None unless the tensor is a view of the result."""
        if memory is not self._memory() or tensor.dtype is not self._dtype:
            return None
        for report in () if self._views else notes.REPORTS:
            report.drop(self, memory.nbytes())
        self._views += 1
        return partial(self._view, (tensor.shape, tensor.stride(), tensor.storage_offset()))

    def copy(self, positions: Sequence[int]) -> None:
        """Make it independent of these sources."""
        for n in positions:
            if fetch := self._fetches.pop(n, None):
                self._sources[n] = fetch().detach().clone()

    def _view(self, layout: tuple[Any, Any, Any]) -> Tensor:
        if self._cached is None:
            sources = self._sources.copy()
            for n, fetch in self._fetches.items():
                sources[n] = fetch()
            self._fill(result := self._empty(), tuple(sources))
            view = result.as_strided(*layout)
        else:
            result, last, view = self._cached
            view = view if layout == last else result.as_strided(*layout)
        self._unpacked += 1
        # After a pass with `create_graph` there will be another one.
        is_wanted = self._unpacked % self._views or torch.is_grad_enabled()
        self._cached = (result, layout, view) if is_wanted else None
        return view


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
        self._sources = [None if t is None else _packed(given, _keep_any, t) for t in sources]

    def pack(self, tensor: Tensor, memory: torch.UntypedStorage) -> Packed | None:
        if memory is not self._memory():
            return None
        return partial(
            self._result, Hooked(tensor, self._hooks) if self._hooks else _keep_any(tensor)
        )

    def _result(self, saved: Packed) -> Tensor:
        try:
            return saved()
        except _OverwrittenError:
            with torch.no_grad():
                return self._make(*[each and each() for each in self._sources])


_Given: TypeAlias = Sequence[Recomputation | Spare | None]
_keep_any = usual_pack(None)


def _packed(given: _Given, otherwise: Pack, tensor: Tensor) -> Packed:
    if type(tensor) is Tensor and tensor.layout is torch.strided:
        memory = tensor.untyped_storage()
        for each in given:
            if each and (found := each.pack(tensor, memory)):
                return found
    return otherwise(tensor)


def saving_through(pack: Pack, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call ``function``, and have autograd save what ``pack`` makes of each tensor."""
    try:
        PRIVATE.push_saved_hooks(pack, operator.call)
        result = function(*args, **kwargs)
        PRIVATE.pop_saved_hooks()
        return result
    except BaseException:  # which may be Ctrl-C, at any line
        if torch_internals.saved_hooks() == (pack, operator.call):
            PRIVATE.pop_saved_hooks()
        raise


def dropping(function: Callable[..., Any], *, saves_result: bool) -> Callable[..., Any]:
    """``function``, which first takes a ``Recomputation`` or a ``Spare`` for some operands."""
    keep = _keep_any if saves_result else kept

    def call(given: _Given, /, *args: object, **kwargs: object) -> object:
        if not (any(given) and PRIVATE.allows_saved_hooks()):
            return function(*args, **kwargs)
        hooks = PRIVATE.saved_hooks(False)
        pack = partial(_packed, given, usual_pack(hooks) if hooks else keep)
        return saving_through(pack, function, args, kwargs)

    call.__name__ = f"{function.__name__}_dropping_its_input"
    return call


# A compiled function may call `torch.autograd.grad`, and Dynamo would then trace these.
torch_internals.never_compile(
    each.__code__ for each in (_unchanged, Hooked.__call__, Recomputation._view, Spare._result)
)
