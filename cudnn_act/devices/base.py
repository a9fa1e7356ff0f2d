"""The interface of a device, and the host."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, Protocol, Self, TypeAlias

from cudnn_act.errors import shown


class CudaStream(Protocol):
    """The protocol of CUDA's Python libraries, which ``ca.Stream`` and CuPy's streams follow."""

    def __cuda_stream__(self) -> tuple[int, int]: ...


class TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


class CommandQueue(Protocol):
    """pyopencl's."""

    def finish(self) -> None: ...


#: What ``stream=`` takes. An integer is a ``cudaStream_t``.
StreamLike: TypeAlias = CudaStream | TorchStream | CommandQueue | int


class Reuse(enum.Enum):
    """When a library may hand an array's memory to someone else."""

    #: Once the array is dropped, for later work on the library's current stream.
    IN_STREAM_ORDER = enum.auto()
    #: Once the array is dropped, for work on any stream.
    WHEN_DROPPED = enum.auto()
    #: As soon as the call returns: JAX lets the next computation overwrite a donated array.
    AT_ONCE = enum.auto()


class Client(Protocol):
    """What a queue has to know about the library that an array belongs to."""

    reuse: Reuse

    def current_stream(self, device: int) -> int:
        """The CUDA stream on which the library would now queue work for that GPU."""

    def memory(self, array: Any) -> object:
        """What keeps alive the memory that ``array`` has now."""


class Queue:
    """Where one call's launches go. Closing it ends the call."""

    def close(self) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Device:
    """One address space. There is one object per device, so they compare by identity."""

    #: The backends that can reach its memory.
    backends: tuple[str, ...]

    def submit(self, clients: Sequence[Client], arrays: Sequence[object], stream: object) -> Queue:
        """A queue that is ordered after the work on ``arrays``, and keeps them alive.

        ``clients`` has the library of each array. The first one's stream is the default.
        """
        raise NotImplementedError

    def borrow(self, clients: Sequence[Client], arrays: Sequence[object], stream: object) -> Queue:
        """A queue for a plan: ordering and lifetime are the caller's."""
        return self.submit(clients, arrays, stream)


class Host(Device):
    backends = ("cpu",)

    def submit(self, clients: Sequence[Client], arrays: Sequence[object], stream: object) -> Queue:
        if stream is not None:
            check_stream(stream)
        return _AT_ONCE

    borrow = submit

    def __str__(self) -> str:
        return "the host"


class Closable:
    """A stream of this library's own, which refuses to be used once it is closed."""

    def _check_open(self) -> None:
        raise NotImplementedError


def check_stream(stream: object) -> None:
    """Refuse what is no stream at all, or a closed one, even where it would not be used."""
    if isinstance(stream, Closable):
        stream._check_open()
    elif not (
        hasattr(stream, "__cuda_stream__")
        or hasattr(stream, "cuda_stream")
        or hasattr(stream, "finish")
        or (isinstance(stream, int) and not isinstance(stream, bool) and stream >= 0)
    ):
        raise TypeError(
            "stream must be a ca.Stream, a CuPy or torch stream, an object with __cuda_stream__, "
            f"a raw handle or a pyopencl queue, got {shown(stream)}"
        )


_AT_ONCE = Queue()
HOST = Host()
