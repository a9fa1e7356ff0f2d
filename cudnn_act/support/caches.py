"""Caches in memory, and the locks that keep them usable across threads and ``fork``."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Callable
from typing import TypeVar, cast

K = TypeVar("K")
V = TypeVar("V")
F = TypeVar("F", bound=Callable[..., object])

#: Held while tracing, compiling or loading. One lock for all, so there is no order to get wrong.
BUILDING = threading.RLock()
#: Held by the thread that runs LLVM for a builder, which may have been interrupted and gone.
COMPILING = threading.RLock()

# A child must not inherit a compiler that another thread is half-way through. The lock that is
# registered last is taken first.
if hasattr(os, "register_at_fork"):
    for _lock in (COMPILING, BUILDING):
        os.register_at_fork(
            before=_lock.acquire,
            after_in_parent=_lock.release,
            after_in_child=_lock._at_fork_reinit,  # type: ignore[attr-defined]
        )


def built_once(capacity: int | None) -> Callable[[F], F]:
    """Like ``lru_cache``, but racing threads wait for one result and do not each build their own.

    Eviction only drops the cache's reference, so whatever still uses a result keeps it alive.
    """

    def decorate(build: F) -> F:
        cached = functools.lru_cache(maxsize=capacity)(build)

        @functools.wraps(build)
        def guarded(*args: object) -> object:
            with BUILDING:
                return cached(*args)

        guarded.cache_clear = cached.cache_clear  # type: ignore[attr-defined]
        guarded.cache_info = cached.cache_info  # type: ignore[attr-defined]
        return cast(F, guarded)

    return decorate


class Memo(collections.OrderedDict[K, V]):
    """Hits are plain, lock-free look-ups. Once it is full, each new entry displaces the oldest."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def remember(self, key: K, value: V) -> V:
        if len(self) >= self._capacity:
            with contextlib.suppress(KeyError):  # another thread has emptied it
                self.popitem(last=False)
        self[key] = value
        return value
