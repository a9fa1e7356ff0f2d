"""JAX arrays: read through DLPack, never written to."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from cudnn_act.arrays import dlpack
from cudnn_act.arrays.base import ArrayLibrary, HostArray, NeedsFrontend, Spec, View
from cudnn_act.arrays.foreign_arrays import Foreign
from cudnn_act.devices.base import HOST, Reuse
from cudnn_act.devices.cuda import cupy
from cudnn_act.devices.gpu import Gpu, GpuQueue, gpu
from cudnn_act.support import dtypes
from cudnn_act.support.sizes import Shape

#: XLA takes over a host buffer without a copy only at this alignment.
_ALIGNMENT = 64


class Jax(Foreign):
    """Hands each array to the adapter of its device, of which JAX may have several on the host."""

    def view(self, array: Any, write: bool) -> View:
        if _has_no_address(array):
            raise NeedsFrontend("jax")
        if write:
            raise ValueError("JAX arrays are read-only; omit out to get a new one")
        adapter = _adapter(_device_of(array), array.committed)
        dtypes.named(array.dtype.name)  # JAX cannot export all of its dtypes
        return adapter.view(array, False)

    def locate(self, array: object) -> object:
        device = None if _has_no_address(array) else _device_of(array)
        return device, jax.dtypes.canonicalize_dtype(np.float64)

    def upload(self, data: HostArray, beside: object) -> object:
        if _has_no_address(beside):
            return data  # the frontend converts it, for the mesh that each call is on
        # Outside its 64-bit mode JAX narrows float64 weights, as the kernel would.
        with jax.ensure_compile_time_eval():  # or, while jit traces, this would give a tracer
            return jax.device_put(data, _device_of(beside)).block_until_ready()

    def download(self, array: Any) -> HostArray:
        dtypes.named(array.dtype.name)
        return np.asarray(array)


class _OnDevice(Foreign):
    # XLA cannot be told that our kernel reads a buffer, and refuses to donate one whose DLPack
    # capsule is still held. So a call on a GPU waits for its kernels, and holds nothing after.
    reuse = Reuse.AT_ONCE
    mutable = False
    refusal = ArrayLibrary.refusal
    _unordered = None  # JAX hands any integer to XLA as a stream handle

    def __init__(self, device: object, committed: bool) -> None:
        """JAX may move an array that is not ``committed`` to where other arrays are."""
        self._device, self._committed = device, committed
        self.hand_over = self._import

    def empty(self, spec: Spec, queue: Any) -> tuple[int, object]:
        size = math.prod(spec.shape) * spec.dtype.size
        if size and spec.device is not HOST:
            return self._empty_on_gpu(spec, size, queue)
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        offset = -memory.ctypes.data % _ALIGNMENT
        array = np.ndarray(spec.shape, spec.dtype.numpy, memory, offset, spec.strides)
        return memory.ctypes.data + offset, array

    def _empty_on_gpu(self, spec: Spec, size: int, queue: Any) -> tuple[int, object]:
        """A CuPy array over memory of JAX's.

        XLA lets go of a buffer as soon as its last reader is queued. Its own allocator may reuse
        the memory then, being on the same stream, but CuPy's pool would overwrite it too early.
        """
        # With `device=`, JAX would allocate on its default device and then copy.
        with jax.ensure_compile_time_eval(), jax.default_device(self._device), queue.as_current():
            buffer = jax.numpy.empty(size, bool)  # bytes that `view` takes
            pointer, _, owner = self.view(buffer, False)
        return pointer, _over(pointer, spec.shape, spec.dtype, spec.strides, owner, queue.device)

    def _import(self, array: Any, queue: Any) -> object:
        if isinstance(array, np.ndarray):
            if self._committed:
                return jax.device_put(array, self._device, may_alias=True)
            with jax.default_device(self._device):
                return jax.device_put(array, may_alias=True)
        with queue.as_current():  # CuPy makes JAX's stream wait for its current one
            if not array.dtype.name.startswith("float8"):
                return jax.dlpack.from_dlpack(array)
            # CuPy's DLPack refuses one float8 type and mislabels the other, so they go as bytes.
            raw = jax.dlpack.from_dlpack(array.view(np.uint8))
        return jax.lax.bitcast_convert_type(raw, array.dtype)


_adapter = functools.cache(_OnDevice)


def _over(
    pointer: int, shape: Shape, dtype: dtypes.DType, strides: Shape, owner: object, device: Gpu
) -> object:
    """A CuPy array over dense memory of JAX's."""
    cuda, size = cupy().cuda, math.prod(shape) * dtype.size
    memory = cuda.MemoryPointer(cuda.UnownedMemory(pointer, size, owner, device.index), 0)
    return cupy().ndarray(shape, dtype.numpy, memory if size else None, strides)


@contextlib.contextmanager
def borrowed(context: Any, buffers: Sequence[Any]) -> Iterator[list[object]]:
    """The buffers that XLA lends to a callback, as arrays. On a GPU its stream is made current."""
    kind, index = buffers[0].__dlpack_device__()
    if kind in dlpack.HOST_TYPES:
        yield list(map(np.asarray, buffers))
        return
    device = gpu(index)
    with device.current(), GpuQueue(device, context.stream).as_current():
        exported = map(dlpack.export, buffers)
        yield [_over(e.pointer, e.shape, e.dtype, e.strides, e.owner, device) for e in exported]


def is_sharded(array: Any) -> bool:
    """Whether it is on several devices, or has a sharding in its type that a result must keep."""
    sharding = array.sharding
    if isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes:
        return True
    return bool(sharding.num_devices > 1)


def _has_no_address(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer) or is_sharded(array)


def _device_of(array: Any) -> object:
    (device,) = array.devices()
    return device


LIBRARY = Jax()
