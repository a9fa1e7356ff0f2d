"""One interface to every device, so that a test is written once.

CuPy's own kernels do not run on the simulated device, so data is prepared on the host and moved
as plain bytes.
"""

import ctypes
import functools
import sys

import numpy as np


@functools.cache
def real_gpus():
    try:
        name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
        driver, count = ctypes.CDLL(name), ctypes.c_int()
    except OSError:
        return 0
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def span(array):
    """The bytes that an array covers, relative to its first element."""
    reaches = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
    low, high = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
    return (low, high + array.dtype.itemsize) if array.size else (0, 0)


class Rig:
    """`backend` names the generated kernels of its device."""

    backend: str

    def buffer(self, data):
        """Device memory, aligned to 64 bytes, that holds the uint8 array `data`."""
        raise NotImplementedError

    def window(self, buffer, dtype, shape, strides, offset):
        """An array over part of a buffer."""
        raise NotImplementedError

    def get(self, array):
        """A NumPy copy of any array of this device."""
        raise NotImplementedError

    def put(self, array):
        """`array` on the device, with the same strides. Other values pass through."""
        if not isinstance(array, np.ndarray):
            return array
        low, high = span(array)
        data = np.zeros(high - low, np.uint8)
        if array.size:
            ctypes.memmove(data.ctypes.data, array.ctypes.data + low, data.size)
        return self.window(self.buffer(data), array.dtype, array.shape, array.strides, -low)

    def run(self, function, *args, **kwargs):
        """Call with host arrays on this device's generated kernels, and bring the result back."""
        kwargs = {name: self.put(value) for name, value in kwargs.items()}
        result = function(*map(self.put, args), **{"backend": self.backend, **kwargs})
        return tuple(map(self.get, result)) if isinstance(result, tuple) else self.get(result)


class HostRig(Rig):
    backend = "cpu"

    def buffer(self, data):
        memory = np.empty(data.size + 64, np.uint8)
        aligned = memory[-memory.ctypes.data % 64 :][: data.size]
        aligned[:] = data
        return aligned

    def window(self, buffer, dtype, shape, strides, offset):
        if 0 in shape:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, buffer, offset, strides)

    def get(self, array):
        assert type(array) is np.ndarray
        return array.copy("K")


class CudaRig(Rig):
    backend = "cuda"

    def __init__(self):
        import cupy

        self.cupy = cupy

    def buffer(self, data):
        buffer = self.cupy.empty(data.size, np.uint8)
        buffer.set(data)
        self.cupy.cuda.get_current_stream().synchronize()
        return buffer

    def window(self, buffer, dtype, shape, strides, offset):
        if 0 in shape:
            return self.cupy.empty(shape, dtype)
        # CuPy checks an array against its memory from the first element on, so go via the lowest.
        flipped = [axis for axis, step in enumerate(strides) if step < 0]
        lowest = offset + sum((shape[axis] - 1) * strides[axis] for axis in flipped)
        array = self.cupy.ndarray(shape, dtype, buffer.data + lowest, tuple(map(abs, strides)))
        return array[(*(slice(None, None, -1 if step < 0 else 1) for step in strides), ...)]

    def get(self, array):
        assert isinstance(array, self.cupy.ndarray)
        low, high = span(array)
        data = np.empty(high - low, np.uint8)
        if not array.size:
            return np.empty(array.shape, array.dtype)
        with array.device:
            stream = self.cupy.cuda.get_current_stream()
            (array.data + low).copy_to_host_async(data.ctypes.data, data.size, stream)
            stream.synchronize()
        return np.ndarray(array.shape, array.dtype, data, -low, array.strides)


@functools.cache
def opencl_queue():
    """One for the whole process, so that tests share their kernels. PYOPENCL_CTX picks a device."""
    import pyopencl

    return pyopencl.CommandQueue(pyopencl.create_some_context(interactive=False))


class OpenClRig(Rig):
    backend = "opencl"

    def __init__(self, queue=None):
        import pyopencl.array

        self.cl, self.queue = pyopencl, queue or opencl_queue()

    def buffer(self, data):
        return self.cl.array.to_device(self.queue, data)

    def window(self, buffer, dtype, shape, strides, offset):
        if 0 in shape:
            return self.cl.array.empty(self.queue, shape, dtype)
        memory = {"data": buffer.base_data, "offset": offset, "events": buffer.events}
        return self.cl.array.Array(self.queue, shape, dtype, strides=strides, **memory)

    def get(self, array):
        assert isinstance(array, self.cl.array.Array)
        if not array.size:
            return np.empty(array.shape, array.dtype)
        low, high = span(array)
        data, start = np.empty(high - low, np.uint8), array.offset + low
        queue = array.queue or self.queue
        self.cl.enqueue_copy(queue, data, array.base_data, src_offset=start, wait_for=array.events)
        return np.ndarray(array.shape, array.dtype, data, -low, array.strides)
