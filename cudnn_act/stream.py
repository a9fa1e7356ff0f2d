"""``ca.Stream``: a CUDA stream where there is a GPU, and a synchronous one where there is none."""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any, Self

from cudnn_act.devices import cuda, gpu
from cudnn_act.devices.base import Closable, StreamLike, check_stream
from cudnn_act.errors import BackendUnavailableError
from cudnn_act.support.owner import Owner, Unique

#: Streams are recycled and never destroyed: memory pools go on referring to their handles.
_FREE: collections.defaultdict[int, list[Any]] = collections.defaultdict(list)


class Stream(Unique, Closable):
    """A stream on the current GPU, or a synchronous host stream where there is no GPU.

    Inside its ``with`` block it is this thread's current stream for CuPy, and for torch if torch
    has initialised CUDA. Entering orders it after the stream that was current, and leaving orders
    that stream after it. Neither blocks the host, and it can be entered again.

    >>> with ca.Stream() as stream:
    ...     y = ca.relu(np.array([-1.0, 2.0]), stream=stream)
    >>> stream.synchronize()
    """

    def __init__(self) -> None:
        self._entered = threading.local()
        try:
            cuda.count()
        except BackendUnavailableError:
            self._gpu = None
            self._owner: Owner[Any] = Owner(None, lambda _: None, "Stream")
            return
        self._gpu = gpu.gpu(cuda.runtime().getDevice())
        free = _FREE[self._gpu.index]
        try:
            stream = free.pop()
        except IndexError:
            stream = cuda.cupy().cuda.Stream(non_blocking=True)
        self._owner = Owner(stream, free.append, "Stream")

    @property
    def closed(self) -> bool:
        return self._owner.closed

    @property
    def device_id(self) -> int | None:
        """The number of its GPU, or None for a host stream."""
        return None if self._gpu is None else self._gpu.index

    @property
    def __cuda_stream__(self) -> Callable[[], tuple[int, int]]:
        if self._gpu is None:
            raise AttributeError("a host stream has no __cuda_stream__")
        return lambda: (0, self._owner.get().ptr)

    def synchronize(self) -> None:
        """Block until the work queued so far is done."""
        stream = self._owner.get()
        if self._gpu is not None:
            with self._gpu.current():
                stream.synchronize()
                self._gpu.in_flight.release_finished()

    def wait(self, other: StreamLike) -> None:
        """Order later work on this stream after what ``other`` holds now, without blocking."""
        stream = self._owner.get()
        check_stream(other)
        if self._gpu is None or (isinstance(other, Stream) and other._gpu is None):
            return
        handle, index = cuda.identify(other)
        with (self._gpu if index is None else gpu.gpu(index)).current():
            event = cuda.Event(handle)
        with self._gpu.current():
            event.precede(stream.ptr)

    def close(self) -> None:
        """Give the stream back. Work that is queued on it still runs."""
        self._owner.close()

    def __enter__(self) -> Self:
        stream = self._owner.get()
        with contextlib.ExitStack() as undo:
            if self._gpu is not None:
                _make_current(stream, self._gpu, undo)
            vars(self._entered).setdefault("stack", []).append(undo.pop_all())
        return self

    def __exit__(self, *exception: object) -> None:
        self._entered.stack.pop().close()

    def _check_open(self) -> None:
        self._owner.get()

    def __repr__(self) -> str:
        return f"<ca.Stream on {self._gpu or 'the host'}{', closed' * self.closed}>"


def _make_current(stream: Any, device: gpu.Gpu, undo: contextlib.ExitStack) -> None:
    undo.enter_context(device.current())
    previous = {cuda.cupy().cuda.get_current_stream().ptr}
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        previous.add(torch.cuda.current_stream(device.index).cuda_stream)
        external = torch.cuda.ExternalStream(stream.ptr, device=device.index)
        undo.enter_context(torch.cuda.stream(external))
    undo.enter_context(stream)
    for handle in previous - {stream.ptr}:
        _order_around_capture(device, handle, stream.ptr, stream.ptr)
        undo.callback(_order_around_capture, device, stream.ptr, handle, stream.ptr)


def _order_around_capture(device: gpu.Gpu, after: int, then: int, own: int) -> None:
    """Forking from a capturing stream and joining it again are fine; nothing else may cross."""
    with device.current():
        if cuda.capturing(own) and not cuda.capturing(after if then == own else then):
            return
        cuda.order(after, then)
