"""Any producer of DLPack or the CUDA Array Interface. Results are NumPy or CuPy arrays.

A producer's pending work is ordered before CuPy's current stream. From there on its array is
treated like one of CuPy's, except that it is always held until the kernel ends.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from cudnn_act.arrays import cupy_arrays, dlpack, numpy_arrays, overlap
from cudnn_act.arrays.base import ArrayLibrary, HostArray, Spec, View, c_strides, read_only
from cudnn_act.devices import cuda, gpu
from cudnn_act.devices.base import HOST, Device, Reuse
from cudnn_act.support import dtypes

_LEGACY_STREAM = 1  # both protocols forbid 0


class Foreign(ArrayLibrary):
    reuse = Reuse.WHEN_DROPPED
    #: The ``stream`` that asks ``__dlpack__`` to order nothing.
    _unordered: int | None = -1

    def view(self, array: object, write: bool) -> View:
        if hasattr(array, "__dlpack__"):
            device, exported = self._from_dlpack(array)
        else:
            device, exported = self._from_interface(array)
        pointer, dtype, shape, strides, writable, owner = exported
        if write and writable is None:
            raise ValueError(
                f"out may be read-only: this {type(array).__name__} exports DLPack older than "
                "1.0, which cannot say; omit out, or pass a NumPy or CuPy array"
            )
        if write and not writable:
            raise read_only()
        return pointer, Spec(self, device, dtype, shape, strides), (array, owner)

    def _from_dlpack(self, array: Any) -> tuple[Device, dlpack.Exported]:
        kind, index = array.__dlpack_device__()
        if kind in dlpack.HOST_TYPES:
            return HOST, dlpack.export(array)
        if kind not in dlpack.CUDA_TYPES:
            raise TypeError(
                f"DLPack device type {kind!r} is not supported; "
                "move the array to the host or to an NVIDIA GPU"
            )
        cuda.count()
        device = gpu.gpu(index)
        with device.current():
            consumer = self.current_stream(device.index) or _LEGACY_STREAM
            stream = self._unordered if cuda.capturing(consumer) else consumer
            return device, dlpack.export(array, stream=stream)

    def _from_interface(self, array: Any) -> tuple[Device, dlpack.Exported]:
        interface = array.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise TypeError("masked arrays are not supported; fill the masked elements first")
        element = np.dtype(interface["typestr"])
        if not element.isnative:
            raise TypeError(f"device arrays must have the native byte order, got {element.str}")
        dtype = dtypes.DType.BFLOAT16 if element == "V2" else dtypes.named(element.name, None)
        shape = tuple(interface["shape"])
        strides = tuple(interface.get("strides") or c_strides(shape, dtype.size))
        pointer, frozen = interface["data"]
        cuda.count()  # says what to install, where CuPy's own error would not
        api = cuda.runtime()
        found = api.pointerGetAttributes(pointer) if pointer else None
        # The device of unregistered memory is undefined, and may well read as 0.
        if found.type == api.memoryTypeUnregistered if found else 0 not in shape:
            raise ValueError(
                f"__cuda_array_interface__ gave the address {pointer:#x}, which is on no GPU; "
                "pass host memory as a NumPy array"
            )
        device = gpu.gpu(found.device if found else api.getDevice())
        if (producer := interface.get("stream")) is not None:
            with device.current():
                if not cuda.capturing(consumer := self.current_stream(device.index)):
                    cuda.order(after=producer, then=consumer)
        return device, dlpack.Exported(pointer, dtype, shape, strides, not frozen, None)

    def refusal(self, dtype: dtypes.DType) -> TypeError:
        return dtypes.refusal(dtype, dtypes.advice(dtype, None))

    def empty(self, spec: Spec, queue: object) -> tuple[int, object]:
        library: ArrayLibrary = numpy_arrays.LIBRARY if spec.device is HOST else cupy_arrays.LIBRARY
        return library.empty(spec, queue)

    def upload(self, data: HostArray, beside: object) -> object:
        device = self.locate(beside)
        return cupy_arrays.upload(data, device) if isinstance(device, gpu.Gpu) else data

    def download(self, array: object) -> HostArray:
        pointer, (_, device, dtype, shape, strides), _ = view = self.view(array, False)
        if device is not HOST:
            return cupy_arrays.download(view)
        raw = overlap.array_at(pointer, shape, strides, dtype.size)
        return raw.copy().view(dtype.numpy)

    def current_stream(self, device: int) -> int:
        return cupy_arrays.LIBRARY.current_stream(device)


LIBRARY = Foreign()
