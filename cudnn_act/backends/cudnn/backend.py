"""Running an activation or its gradient through cuDNN.

A forward layout has the operands x and y. A backward one has y, dy, x and dx, in cuDNN's order.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from cudnn_act.backends.base import Backend, Launch, Native, Task
from cudnn_act.backends.cudnn import resources
from cudnn_act.backends.cudnn.library import DATA_TYPES, library
from cudnn_act.backends.layout import Layout
from cudnn_act.devices import cuda, gpu
from cudnn_act.devices.base import Device
from cudnn_act.errors import BackendUnavailableError
from cudnn_act.formula.precision import Precision
from cudnn_act.support.owner import Owner
from cudnn_act.support.sizes import later

#: A descriptor, and the addresses of alpha and beta in ``y = alpha * f(x) + beta * y``.
Scalars: TypeAlias = tuple[Owner[int], object, object]

_WARM_UP_ELEMENTS = 64
#: From this version on, cuDNN has no code for GPUs before that compute capability.
_PRUNED_VERSION, _LEAST_CAPABILITY = 91100, 75


def _function(layout: Layout) -> str:
    return "cudnnActivationForward" if len(layout.inputs) == 1 else "cudnnActivationBackward"


def _too_old(device: gpu.Gpu) -> str | None:
    cudnn = library()
    if device.capability >= _LEAST_CAPABILITY or cudnn.dll.cudnnGetVersion() < _PRUNED_VERSION:
        return None
    return (
        f"cuDNN {cudnn.version} needs compute capability {_LEAST_CAPABILITY / 10}, and {device} "
        f"has {device.capability / 10}"
    )


class _Launch(Launch):
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._function = _function(layout)
        self._call = library().call
        self._tensor = resources.flat_tensor(layout.outputs[0].dtype, layout.size)

    def __call__(self, pointers: Sequence[int], scalars: Scalars, queue: gpu.GpuQueue) -> None:
        tensor, (out,), (descriptor, alpha, beta) = (
            self._tensor.get(),
            self._layout.outputs,
            scalars,
        )
        arguments = [alpha]
        for operand in self._layout.inputs:
            arguments += (tensor, pointers[operand.slot] + operand.offset)
        arguments += (beta, tensor, pointers[out.slot] + out.offset)
        handle = resources.handle(queue.device.index)
        self._call("cudnnSetStream", handle, queue.ptr)
        with descriptor as activation:
            self._call(self._function, handle, activation, *arguments)

    def bind(
        self, pointers: Sequence[int], scalars: Scalars, queue: gpu.GpuQueue
    ) -> Callable[[gpu.GpuQueue], object]:
        # The first call makes a handle and loads kernels, neither of which a capture allows.
        (x,), (y,) = self._layout.inputs, self._layout.outputs
        with queue.as_current():
            spare = cuda.cupy().cuda.alloc(_WARM_UP_ELEMENTS * y.dtype.size)
        in_place = (x._replace(slot=0, offset=0),)
        _Launch(Layout((_WARM_UP_ELEMENTS,), in_place, in_place))([spare.ptr], scalars, queue)
        return super().bind(pointers, scalars, queue)


@functools.lru_cache(maxsize=128)
def _shared(mode: str, propagate_nan: bool, coefficient: float = 0.0) -> Owner[int]:
    """A descriptor for the calls that do not bring their own."""
    return resources.activation(mode, propagate_nan, coefficient)


class Cudnn(Backend):
    create = staticmethod(resources.activation)

    def check(self) -> str:
        cudnn = library()
        cuda.count()
        theirs, ours = cudnn.dll.cudnnGetCudartVersion(), cuda.runtime().runtimeGetVersion()
        if theirs // 1000 > max(ours, cuda.runtime().driverGetVersion()) // 1000:
            raise BackendUnavailableError(
                f"cuDNN is built for CUDA {theirs // 1000}, which this driver cannot run; "
                f"install nvidia-cudnn-cu{ours // 1000} in its place"
            )
        complaints = [_too_old(gpu.gpu(index)) for index in range(cuda.count())]
        if all(complaints):
            raise BackendUnavailableError(
                f"{complaints[0]}; generated kernels run in its place, or install cuDNN 9.10"
            )
        return f"cuDNN {cudnn.version}"

    def refusal(self, layout: Layout, device: Device) -> str | None:
        """Why cuDNN cannot take these arrays, if it cannot."""
        dtypes = {operand.dtype for operand in layout.operands}
        if len(dtypes) > 1 or not dtypes <= DATA_TYPES.keys():
            return "cuDNN takes arrays that are all float16, all float32 or all float64"
        if not all(map(layout.is_dense, layout.operands)):
            return "cuDNN takes dense arrays of one memory order"
        if layout.size >= 1 << 31:
            return "cuDNN takes fewer than 2**31 elements"
        try:
            return _too_old(device) if isinstance(device, gpu.Gpu) else None
        except BackendUnavailableError as error:
            return str(error)

    def scalars(
        self, native: Native, own: Sequence[float], blend: Sequence[float], precision: Precision
    ) -> Scalars:
        factor = ctypes.c_double if precision.width == 64 else ctypes.c_float
        alpha, beta = (ctypes.byref(factor(value)) for value in blend)
        return _shared(native.mode, native.propagate_nan, *own), alpha, beta

    def source(self, task: Task) -> str:
        assert task.native is not None
        layout, mode = task.layout, f"CUDNN_ACTIVATION_{task.native.mode.upper()}"
        return f"{_function(layout)}({mode}, {layout.size} x {layout.outputs[0].dtype})\n"

    def prepare(self, task: Task, device: Device) -> Launch:
        return later(_Launch, task.layout)


BACKEND = Cudnn()
