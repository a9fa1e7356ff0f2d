"""NVIDIA GPUs, through CuPy: the current device, streams, events and the lifetime of arrays."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import Any

from cudnn_act.devices.base import Device, Queue, check_stream
from cudnn_act.errors import BackendUnavailableError

INSTALL = "install the project with its [cu12] extra, or [cu13] beside a CUDA 13 build of torch"

#: Handles that mean a stream of whichever device is current: null, legacy and per-thread.
_DEFAULT_STREAMS = (0, 1, 2)
_EVENT_DISABLE_TIMING = 2


@functools.cache
def cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        reason = str(error).strip().splitlines()[0]
        raise BackendUnavailableError(f"CuPy cannot be imported ({reason}); {INSTALL}") from error
    return cupy


@functools.cache
def runtime() -> Any:
    return cupy().cuda.runtime


def count() -> int:
    """How many GPUs there are. Raises ``BackendUnavailableError`` in place of returning 0."""
    try:
        found = int(runtime().getDeviceCount())
    except BackendUnavailableError:
        raise
    except RuntimeError as error:
        found, reason = 0, str(error)
    else:
        reason = "none is visible"
    if not found:
        raise BackendUnavailableError(
            f"there is no usable NVIDIA GPU ({reason}); install an NVIDIA driver that is new "
            "enough for CuPy's CUDA version, and check CUDA_VISIBLE_DEVICES"
        )
    return found


def order(after: int, then: int) -> None:
    """Make stream ``then`` wait for what ``after`` holds now, without blocking the host."""
    api = runtime()
    event = api.eventCreateWithFlags(_EVENT_DISABLE_TIMING)
    try:
        api.eventRecord(event, after)
        api.streamWaitEvent(then, event)
    finally:
        api.eventDestroy(event)  # the driver keeps it until the wait is over


def capturing(handle: int) -> bool:
    # The legacy stream cannot capture, and asking it is an error while a blocking stream does.
    return handle > 1 and bool(runtime().streamIsCapturing(handle))


def handle_of(stream: Any) -> int:
    """The ``cudaStream_t`` behind anything that ``stream=`` accepts."""
    check_stream(stream)
    if isinstance(stream, int):
        return stream
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        return int((protocol() if callable(protocol) else protocol)[1])
    if hasattr(stream, "cuda_stream"):  # torch before 2.10
        return int(stream.cuda_stream)
    raise ValueError(f"{stream!r} is not a CUDA stream, but the arrays are on an NVIDIA GPU")


def device_of(stream: Any, handle: int) -> int | None:
    """The device that a stream belongs to; None for one that stands for any device's default."""
    for attribute in ("device_id", "device_index"):
        index = getattr(stream, attribute, None)
        if isinstance(index, int) and index >= 0:
            return index
    if handle in _DEFAULT_STREAMS:
        return None
    from cuda.bindings import driver

    status, context = driver.cuStreamGetCtx(handle)
    if status or driver.cuCtxPushCurrent(context)[0]:
        raise ValueError(f"{handle:#x} is not a live CUDA stream ({status!r})")
    try:
        return int(driver.cuCtxGetDevice()[1])
    finally:
        driver.cuCtxPopCurrent()


class Gpu(Device):
    backends = ("cudnn", "cuda")

    def __init__(self, index: int) -> None:
        self.index = index
        #: Per stream, events with the arrays that must outlive them.
        self._in_flight: dict[int, collections.deque[tuple[int, object]]] = {}
        self._lock = threading.RLock()
        self._latest = GpuQueue(self, (), None)

    def submit(self, views: Sequence[Any], stream: object) -> GpuQueue:
        return _OrderedQueue(self, views, stream)

    def borrow(self, views: Sequence[Any], stream: object) -> GpuQueue:
        return GpuQueue(self, views, stream)

    def ready(self, library: Any, stream: object) -> GpuQueue | None:
        if self._in_flight or runtime().getDevice() != self.index:
            return None
        handle = library.current_stream(self)
        if stream is not None and self.resolve(stream) != handle:
            return None
        if (queue := self._latest).ptr != handle:
            queue = GpuQueue(self, (), None)
            queue.ptr, self._latest = handle, queue
        return queue

    def current(self) -> Any:
        """A context in which this is the current device."""
        return cupy().cuda.Device(self.index)

    def resolve(self, stream: object) -> int:
        handle = handle_of(stream)
        index = device_of(stream, handle)
        if index not in (None, self.index):
            raise ValueError(
                f"the stream belongs to GPU {index} but the arrays are on GPU {self.index}; "
                f"make the stream while GPU {self.index} is current"
            )
        return handle

    def keep_alive(self, handle: int, arrays: object) -> None:
        """Hold ``arrays`` until the stream has done what it holds now."""
        api = runtime()
        event = api.eventCreateWithFlags(_EVENT_DISABLE_TIMING)
        try:
            api.eventRecord(event, handle)
        except BaseException:
            api.eventDestroy(event)
            raise
        with self._lock:
            self._in_flight.setdefault(handle, collections.deque()).append((event, arrays))

    def release_finished(self) -> None:
        api = runtime()
        with self._lock:
            for handle, pending in list(self._in_flight.items()):
                while pending and api.eventQuery(pending[0][0]) == 0:
                    api.eventDestroy(pending.popleft()[0])
                if not pending:
                    self._in_flight.pop(handle, None)

    def __str__(self) -> str:
        return f"GPU {self.index}"


_GPUS: dict[int, Gpu] = {}


def gpu(index: int) -> Gpu:
    return _GPUS.get(index) or _GPUS.setdefault(index, Gpu(index))


class GpuQueue(Queue):
    """A stream, with its device made current. CuPy accepts it as a kernel's ``stream``."""

    __slots__ = ("_previous", "_stream", "_views", "device", "ptr")

    def __init__(self, device: Gpu, views: Sequence[Any], stream: object) -> None:
        self.device = device
        self._views = views
        self._stream = stream
        self.ptr = 0

    def __enter__(self) -> GpuQueue:
        api, device = runtime(), self.device
        self._previous = api.getDevice()
        if self._previous != device.index:
            api.setDevice(device.index)
        try:
            if self._stream is None:
                self.ptr = self._views[0].spec.library.current_stream(device)
            else:
                self.ptr = device.resolve(self._stream)
            self._begin()
        except BaseException:
            GpuQueue.__exit__(self)
            raise
        return self

    def _begin(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        if self._previous != self.device.index:
            runtime().setDevice(self._previous)

    def as_current(self) -> Any:
        """A context in which this is CuPy's current stream, so that its pool allocates here."""
        cuda = cupy().cuda
        if cuda.get_current_stream().ptr == self.ptr:
            return contextlib.nullcontext()
        return cuda.Stream.from_external(_Borrowed(self.ptr))


class _Borrowed(int):
    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self)


class _OrderedQueue(GpuQueue):
    """Waits for the arrays' current streams, and keeps the arrays from being reused too early.

    A pool hands a dropped array's memory to the next allocation on the stream it came from, which
    is only safe if the kernel that reads it is on that stream too.
    """

    __slots__ = ("_at_risk",)

    def _begin(self) -> None:
        device, views = self.device, self._views
        elsewhere = {}
        self._at_risk = []
        for view in views:
            library = view.spec.library
            if library not in elsewhere:
                elsewhere[library] = library.current_stream(device)
            if elsewhere[library] != self.ptr or library.foreign:
                self._at_risk.append(view)
        if not (self._at_risk or device._in_flight):
            return
        if capturing(self.ptr):
            self._at_risk = []
            return
        for handle in set(elsewhere.values()) - {self.ptr}:
            order(after=handle, then=self.ptr)
        device.release_finished()

    def hold(self, view: Any) -> None:
        """Keep a new array alive too, as its allocator knows nothing of this stream."""
        if not capturing(self.ptr):
            self._at_risk.append(view)

    def __exit__(self, *exception: object) -> None:
        try:
            if self._at_risk:
                held = [
                    view
                    for view in self._at_risk
                    if not view.spec.library.protect(view.array, self)
                ]
                if held:
                    self.device.keep_alive(self.ptr, held)
        finally:
            super().__exit__()
