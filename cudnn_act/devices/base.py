"""The interface of a device, and the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


class Queue:
    """Where one call's launches go. Leaving it ends the call; the host's has nothing to do."""

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *exception: object) -> None:
        pass


class Device:
    """One address space. There is one object per device, so they compare by identity."""

    #: The backends that can reach its memory.
    backends: tuple[str, ...]

    def submit(self, views: Sequence[Any], stream: object) -> Queue:
        """A queue that is ordered after the work on ``views``, and keeps them alive."""
        raise NotImplementedError

    def borrow(self, views: Sequence[Any], stream: object) -> Queue:
        """A queue for a plan: ordering and lifetime are the caller's."""
        return self.submit(views, stream)

    def ready(self, library: Any, stream: object) -> Queue | None:
        """A queue that needs no entering, if a call on such arrays has nothing to arrange."""
        return None


class Host(Device):
    backends = ("cpu",)

    def submit(self, views: Sequence[Any], stream: object) -> Queue:
        if stream is not None:
            check_stream(stream)
        return _AT_ONCE

    ready = submit  # type: ignore[assignment]

    def __str__(self) -> str:
        return "the host"


def check_stream(stream: Any) -> None:
    """Refuse what is no stream at all, or a closed one, even where it would not be used."""
    if hasattr(stream, "_check_open"):
        stream._check_open()
    elif not (
        (isinstance(stream, int) and not isinstance(stream, bool) and stream >= 0)
        or any(hasattr(stream, name) for name in ("__cuda_stream__", "cuda_stream", "finish"))
    ):
        raise TypeError(
            "stream must be a ca.Stream, a CuPy or torch stream, an object with __cuda_stream__, "
            f"a raw handle or a pyopencl queue, got {stream!r}"
        )


_AT_ONCE = Queue()
HOST = Host()
