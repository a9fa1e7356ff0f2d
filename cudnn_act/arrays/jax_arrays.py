"""JAX arrays: read through DLPack, never written to."""

from __future__ import annotations

import math
from typing import Any

import jax
import numpy as np

from cudnn_act.arrays.base import Spec, View
from cudnn_act.arrays.foreign_arrays import Foreign
from cudnn_act.devices.base import HOST

#: XLA takes over a host buffer without a copy only at this alignment.
_ALIGNMENT = 64


class Jax(Foreign):
    mutable = False

    def view(self, array: Any, write: bool) -> View:
        if isinstance(array, jax.core.Tracer):
            raise TypeError(
                "this op runs at once on real memory, so it cannot be traced by jax.jit, grad or "
                "vmap; call it outside them, or wrap it in jax.pure_callback"
            )
        if write:
            raise ValueError("JAX arrays are read-only; omit out to get a new one")
        if len(array.devices()) != 1:
            raise ValueError("a JAX array must be on one device; apply the op to each shard")
        return super().view(array, write)

    def empty(self, spec: Spec, queue: Any) -> View:
        if spec.device is not HOST:
            return super().empty(spec, queue)
        memory = np.empty(math.prod(spec.shape) * spec.dtype.size + _ALIGNMENT, np.uint8)
        offset = -memory.ctypes.data % _ALIGNMENT
        array: Any = np.ndarray(spec.shape, spec.dtype.numpy, memory, offset, spec.strides)
        return View(memory.ctypes.data + offset, spec, array)

    def upload(self, data: Any, beside: Any) -> Any:
        # JAX would narrow float64 weights, and so would the kernel, unless x is float64 too.
        return jax.device_put(data, *beside.devices()).block_until_ready()

    def result(self, array: Any, queue: Any) -> Any:
        if isinstance(array, np.ndarray):
            return jax.device_put(array, jax.local_devices(backend="cpu")[0], may_alias=True)
        with queue.as_current():  # CuPy makes JAX's stream wait for its current one
            return jax.dlpack.from_dlpack(array)


LIBRARY = Jax()
