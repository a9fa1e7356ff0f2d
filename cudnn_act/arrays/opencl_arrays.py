"""pyopencl arrays."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from cudnn_act.arrays import overlap
from cudnn_act.arrays.base import ArrayLibrary, HostArray, Spec, View, make, read_only
from cudnn_act.devices.opencl import NEVER_WRITTEN, ContextQueue, context, pyopencl
from cudnn_act.support import dtypes


class Pointer(int):
    """A place in a buffer, and an address that is made up for the overlap check.

    OpenCL does not tell where a buffer lies, so each gets a range of its own, above all real
    addresses. A sub-buffer lies in its parent's range.
    """

    memory: Any
    offset: int


def _pointer(array: Any) -> Pointer:
    cl, memory = pyopencl(), array.base_data
    if memory is None:
        start = 0
    elif isinstance(memory, cl.MemoryObjectHolder):
        parent = memory.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
        start = memory.int_ptr << 64 if parent is None else (parent.int_ptr << 64) + memory.offset
    else:
        start = memory.svm_ptr
    pointer = Pointer(start + int(array.offset))
    pointer.memory, pointer.offset = memory, int(array.offset)
    return pointer


def _dtype(dtype: np.dtype[np.generic]) -> dtypes.DType:
    found = dtypes.from_numpy(dtype)
    if not dtype.isnative:
        raise ValueError(
            f"a pyopencl array has the other byte order ({dtype.str}); convert it on the host "
            f"with astype('{found}')"
        )
    return found


def _check_placement(pointer: Pointer, spec: Spec) -> None:
    """pyopencl lets any shape, strides and offset be laid over any buffer."""
    steps = [step for size, step in zip(spec.shape, spec.strides, strict=True) if size > 1]
    if any(value % spec.dtype.size for value in (pointer.offset, *steps)):
        raise ValueError(
            f"a {spec.dtype} array with offset {pointer.offset} and strides {spec.strides} is not "
            f"aligned to its element size; place it at multiples of {spec.dtype.size} bytes"
        )
    (low, high), size = overlap.extent(spec), pointer.memory.size
    low, high = low + pointer.offset, high + pointer.offset
    if low < 0 or (size is not None and high > size):
        raise ValueError(
            f"an array of shape {spec.shape} and strides {spec.strides} covers bytes {low} to "
            f"{high} of a buffer of {size}; correct its shape, strides or offset"
        )


def _check_access(memory: Any, write: bool) -> None:
    cl = pyopencl()
    flags = memory.flags if isinstance(memory, cl.MemoryObjectHolder) else 0
    if write and flags & cl.mem_flags.READ_ONLY:
        raise read_only()
    if not write and flags & cl.mem_flags.WRITE_ONLY:
        raise ValueError("an input's buffer is WRITE_ONLY; allocate it with mem_flags.READ_WRITE")


class PyOpenCL(ArrayLibrary):
    int8_conditions = True

    def view(self, array: Any, write: bool) -> View:
        shape, strides = tuple(map(int, array.shape)), tuple(map(int, array.strides))
        spec = make(Spec, (self, context(array.context), _dtype(array.dtype), shape, strides))
        pointer = _pointer(array)
        if array.size:
            _check_placement(pointer, spec)
            _check_access(pointer.memory, write)
        return pointer, spec, array

    def empty(self, spec: Spec, queue: ContextQueue) -> tuple[int, object]:
        array = pyopencl().array.Array(
            queue.handle,
            spec.shape,
            spec.dtype.numpy,
            strides=spec.strides,
            allocator=queue.arrays[0].allocator,
        )
        queue.arrays.append(array)
        return _pointer(array), array

    def locate(self, array: Any) -> object:
        return context(array.context)

    def upload(self, data: HostArray, beside: Any) -> object:
        memory = context(beside.context).constant(data.tobytes()) if data.size else None
        return pyopencl().array.Array(
            beside.context, data.shape, data.dtype, data=memory, events=NEVER_WRITTEN
        )

    def download(self, array: Any) -> HostArray:
        """Copy the bytes that it spans, because ``Array.get`` refuses most strides."""
        cl, spec = pyopencl(), self.view(array, False)[1]
        if not array.size:
            return np.empty(spec.shape, array.dtype)
        low, high = overlap.extent(spec)
        span = np.empty(high - low, np.uint8)
        memory, start = array.base_data, array.offset + low
        queue = array.queue or cl.CommandQueue(array.context)
        if not isinstance(memory, cl.MemoryObjectHolder):  # SVM is copied whole or not at all
            part = (ctypes.c_char * span.size).from_address(memory.svm_ptr + start)
            memory, start = cl.SVM(part), 0
        cl.enqueue_copy(queue, span, memory, src_offset=start, wait_for=array.events)
        return np.ndarray(spec.shape, array.dtype, span, -low, spec.strides)


LIBRARY = PyOpenCL()
