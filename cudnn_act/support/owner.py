"""The one owner class under every foreign handle."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Generic, NoReturn, TypeVar

from cudnn_act.errors import ClosedError

T = TypeVar("T")


class Owner(Generic[T]):
    """Releases a resource exactly once: on ``close`` or on collection.

    ``with owner as resource`` keeps another thread from closing it meanwhile. Nothing is released
    at exit or in a forked child, where the library behind the resource may be gone.
    """

    def __init__(self, resource: T, release: Callable[[T], object], name: str) -> None:
        self._resource = resource
        self._name = name
        self._lock = threading.RLock()
        self._finalizer = weakref.finalize(self, _release, release, resource, os.getpid())
        self._finalizer.atexit = False
        self.closed = False

    def get(self) -> T:
        if self.closed:
            raise ClosedError(f"this {self._name} is closed; make a new one")
        return self._resource

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._finalizer()

    def detach(self) -> T:
        """Close without releasing, and hand the resource to the caller."""
        with self as resource:
            self._finalizer.detach()
            self.closed = True
        return resource

    def __enter__(self) -> T:
        self._lock.acquire()
        if self.closed:
            self._lock.release()
        return self.get()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


def _release(release: Callable[[T], object], resource: T, process: int) -> None:
    if os.getpid() == process:
        release(resource)


class Unique:
    """A base for public objects that own something, and so must not be duplicated."""

    def __reduce__(self) -> NoReturn:
        name = type(self).__name__
        raise TypeError(f"{name} owns resources and cannot be copied or pickled; make a new one")
