"""CuPy arrays."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from cudnn_act.arrays import overlap
from cudnn_act.arrays.base import ArrayLibrary, Attributes, HostArray, Spec, View, make
from cudnn_act.devices.cuda import capturing, cupy, runtime
from cudnn_act.devices.gpu import Gpu, GpuQueue, gpu
from cudnn_act.support import dtypes
from cudnn_act.support.owner import Owner

_read = operator.attrgetter("data.ptr", "data.device_id", "dtype", "shape", "strides")


class CuPy(ArrayLibrary):
    @property
    def reader(self) -> Attributes:  # type: ignore[override]
        return Attributes(cupy().ndarray, _read)

    def view(self, array: object, write: bool) -> View:
        pointer, index, dtype, shape, strides = _read(array)
        spec = make(Spec, (self, gpu(index), dtypes.from_numpy(dtype), shape, strides))
        return pointer, spec, array

    def empty(self, spec: Spec, queue: GpuQueue) -> tuple[int, object]:
        module, (_, _, dtype, shape, strides) = cupy(), spec
        cuda, size = module.cuda, math.prod(shape) * dtype.size
        if cuda.get_current_stream(queue.device.index).ptr == queue.ptr:
            memory = cuda.alloc(size)
        else:
            with queue.as_current():
                memory = cuda.alloc(size)
        return memory.ptr, module.ndarray(shape, dtype.numpy, memory, strides if size else None)

    def upload(self, data: HostArray, beside: Any) -> object:
        return upload(data, gpu(beside.data.device_id))

    def download(self, array: object) -> HostArray:
        return download(self.view(array, False))

    def current_stream(self, device: int) -> int:
        handle: int = cupy().cuda.get_current_stream(device).ptr
        return handle


def upload(data: HostArray, device: Gpu) -> Any:
    with device.current():
        stream = cupy().cuda.get_current_stream()
        if capturing(stream.ptr):
            raise RuntimeError(
                "weights cannot be uploaded during graph capture; call the layer first"
            )
        # Not from the pool, which would reuse it while another stream reads it: cudaFree waits.
        size = max(data.nbytes, 1)
        owner = Owner(runtime().malloc(size), functools.partial(_free, device), "memory")
        memory = cupy().cuda.UnownedMemory(owner.get(), size, owner, device.index)
        array = cupy().ndarray(data.shape, data.dtype, cupy().cuda.MemoryPointer(memory, 0))
        array.set(data)
        stream.synchronize()  # once, so that no later call on any stream has to wait
    return array


def _free(device: Gpu, address: int) -> None:
    with device.current():  # or this would make a context on whichever device is
        runtime().free(address)


def download(view: View) -> HostArray:
    """Copy the bytes that a view spans, which needs no kernel whatever its strides."""
    pointer, spec, _ = view
    assert isinstance(spec.device, Gpu)
    if 0 in spec.shape:
        return np.empty(spec.shape, spec.dtype.numpy)
    low, high = overlap.extent(spec)
    span = np.empty(high - low, np.uint8)
    with spec.device.current():
        stream, api = cupy().cuda.get_current_stream(), runtime()
        api.memcpyAsync(
            span.ctypes.data, pointer + low, span.size, api.memcpyDeviceToHost, stream.ptr
        )
        stream.synchronize()
    return np.ndarray(spec.shape, spec.dtype.numpy, span, -low, spec.strides)


LIBRARY = CuPy()
