"""torch tensors, on the CPU and on CUDA."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.dlpack import from_dlpack

from cudnn_act.arrays import cupy_arrays, huge_pages, torch_internals
from cudnn_act.arrays.base import ArrayLibrary, Exchange, HostArray, NeedsFrontend, Spec, View, make
from cudnn_act.arrays.torch_internals import PRIVATE, is_watched
from cudnn_act.devices.base import HOST, Device
from cudnn_act.devices.gpu import Gpu, GpuQueue, gpu
from cudnn_act.support import dtypes
from cudnn_act.support.sizes import Shape

TO_TORCH = {dtype: getattr(torch, dtype.value) for dtype in dtypes.DType}
_FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}
ORDINARY = (Tensor, torch.nn.Parameter)


def is_tracked(tensor: Tensor) -> bool:
    """Whether autograd has to see what is done with it, in either mode."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return torch_internals.is_dual() and forward_ad.unpack_dual(tensor).tangent is not None


def _is_plain(tensor: Tensor) -> bool:
    """True if none of the cases of ``_admit`` can apply. This is all that most calls ask."""
    try:
        return not (
            (tensor.requires_grad and torch.is_grad_enabled())
            or is_watched()
            or tensor.data_ptr()
            <= ((offset := tensor.storage_offset()) and offset * tensor.itemsize)
            or tensor.is_neg()
            or tensor.is_nested
            or (tensor.is_inference() and not torch.is_inference_mode_enabled())
        )
    except RuntimeError:  # it has no memory at all
        return False


def _admit(tensor: Tensor, write: bool) -> Tensor:
    """A tensor with the same values that is plain memory, or the reason why there is none."""
    if not isinstance(tensor, Tensor):  # a symbolic number
        raise NeedsFrontend("torch")
    dtype_of(tensor)
    if not is_real(tensor) or is_tracked(tensor):
        raise NeedsFrontend("torch")
    _device(tensor.device)
    if write and tensor.is_neg():
        raise ValueError(
            "out is a lazily negated view; write to a copy such as out.resolve_neg(), or omit out "
            "and pass the result to out.copy_"
        )
    if write and tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out is an inference tensor; write to it in torch.inference_mode()")
    if PRIVATE.is_zero(tensor) and not write:
        return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
    if tensor.numel() and tensor.data_ptr() <= tensor.storage_offset() * tensor.itemsize:
        raise TypeError("this tensor has no memory, as its storage was freed; pass a plain tensor")
    return tensor.resolve_neg()


def is_real(tensor: Tensor) -> bool:
    """False if it is fake, batched or another wrapper, or if a tracer would miss a write to it."""
    return not (
        tensor.is_meta
        or not PRIVATE.has_storage(tensor)
        or (type(tensor) not in ORDINARY and torch_internals.is_wrapper(tensor))
        or (is_watched() and (torch_internals.is_recording() or PRIVATE.is_transforming()))
    )


def dtype_of(tensor: Tensor) -> dtypes.DType:
    """This also refuses the layouts that no kernel takes."""
    if tensor.dtype not in _FROM_TORCH or tensor.layout is not torch.strided or tensor.is_nested:
        raise _unsupported(tensor)
    return _FROM_TORCH[tensor.dtype]


@functools.lru_cache(maxsize=1024)
def _constructor(spec: Spec) -> Callable[[], Tensor]:
    shape, strides = spec.shape, tuple([step // spec.dtype.size for step in spec.strides])
    dtype, size = TO_TORCH[spec.dtype], math.prod(shape) * spec.dtype.size
    if isinstance(spec.device, Gpu):
        device = torch.device("cuda", spec.device.index)
        return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    empty = functools.partial(PRIVATE.empty_on_cpu, shape, strides, dtype)
    if size < huge_pages.LEAST:
        return empty

    def on_huge_pages() -> Tensor:
        tensor: Tensor = empty()
        huge_pages.advise(tensor.data_ptr(), size)
        return tensor

    return on_huge_pages


def constructor_like(tensor: Tensor) -> Callable[[], Tensor]:
    """A function that allocates a tensor with the layout of this dense one."""
    return _constructor(_spec(tensor.device, tensor.dtype, tensor.shape, tensor.stride()))


class Torch(ArrayLibrary):
    threads = staticmethod(torch.get_num_threads)
    # Autograd notices that a saved tensor has changed by this counter alone.
    written = staticmethod(torch.autograd.graph.increment_version)
    constructor = staticmethod(_constructor)
    reader = Exchange(
        ORDINARY, _is_plain, Tensor.is_neg, lambda tensor: tensor.dtype in _FROM_TORCH
    )

    def view(self, array: Tensor, write: bool) -> View:
        if not (type(array) in ORDINARY and _is_plain(array)):
            array = _admit(array, write)
        return (
            array.data_ptr(),
            _spec(array.device, array.dtype, array.shape, array.stride()),
            array,
        )

    def refusal(self, dtype: dtypes.DType) -> TypeError:
        return _refusal(TO_TORCH[dtype])

    def empty(self, spec: Spec, queue: object) -> tuple[int, object]:
        if isinstance(queue, GpuQueue) and queue.ptr != self.current_stream(queue.device.index):
            with torch.cuda.stream(_as_torch(queue)):
                tensor = _constructor(spec)()
        else:
            tensor = _constructor(spec)()
        return tensor.data_ptr(), tensor

    def untracked(self, array: Tensor) -> Tensor:
        return array.detach()

    def is_copied(self, array: Tensor) -> bool:
        return array.is_neg() or PRIVATE.is_zero(array)

    def memory(self, array: Tensor) -> object:
        return array.untyped_storage()  # `module.to(...)` gives a parameter another one

    def storage_state(self, array: Tensor) -> object:
        room = array.untyped_storage().nbytes()  # a smaller one may come at the same address
        return array.data_ptr(), room, array.dtype, array.shape, array.stride()

    def locate(self, array: Tensor) -> object:
        return array.device, torch_internals.fake_mode()  # whose uploads are fake too

    def upload(self, data: HostArray, beside: Tensor) -> Tensor:
        dtype = TO_TORCH[dtypes.from_numpy(data.dtype)]
        raw = data.view(f"i{data.itemsize}")  # torch takes no bfloat16 from NumPy
        with torch.inference_mode(False):  # or autograd could never save it
            if not beside.is_cuda:
                return torch.from_numpy(raw).view(dtype).to(beside.device)  # the CPU, or meta
            device = gpu(beside.get_device())
            with device.borrow([self], (), None) as queue, queue.as_current():
                return from_dlpack(cupy_arrays.upload(raw, device)).view(dtype)

    def download(self, array: Tensor) -> HostArray:
        dtype = self.view(array.detach(), False)[1].dtype
        raw = array.detach().resolve_neg().cpu().view(getattr(torch, f"int{8 * dtype.size}"))
        return raw.numpy().view(dtype.numpy)

    current_stream = staticmethod(torch_internals.current_stream)


@functools.lru_cache(maxsize=1024)
def _spec(device: torch.device, theirs: torch.dtype, shape: Shape, strides: Shape) -> Spec:
    if (dtype := _FROM_TORCH.get(theirs)) is None:
        raise _refusal(theirs)
    steps = tuple([step * dtype.size for step in strides])
    return make(Spec, (LIBRARY, _device(device), dtype, tuple(shape), steps))


def _as_torch(queue: GpuQueue) -> torch.cuda.Stream:
    if queue.ptr in (0, 1):
        return torch.cuda.default_stream(queue.device.index)
    return torch.cuda.ExternalStream(queue.ptr, device=queue.device.index)


def _device(device: torch.device) -> Device:
    if device.type == "cpu":
        return HOST
    if device.type != "cuda" or torch.version.hip:
        raise TypeError(
            f"tensors on the {device.type} device are not supported; "
            "move this one to the CPU or an NVIDIA GPU"
        )
    return gpu(device.index)


def _unsupported(tensor: Tensor) -> TypeError:
    if tensor.is_nested:
        return TypeError("nested tensors are not supported; apply the op to x.values()")
    if tensor.layout is not torch.strided:
        return TypeError(
            f"sparse and other {tensor.layout} tensors are not supported; pass x.to_dense()"
        )
    return _refusal(tensor.dtype)


def _refusal(dtype: torch.dtype) -> TypeError:
    name = str(dtype).removeprefix("torch.")
    if name.startswith("q"):
        return dtypes.refusal(name, "pass x.dequantize()")
    if re.fullmatch(r"u?int[1-7]|bits.*|float4.*", name):  # torch itself cannot convert these
        return dtypes.refusal(name, "take its bytes with x.view(torch.uint8), and decode those")
    return dtypes.refusal(name, dtypes.advice(name, "x", "float()"))


LIBRARY = Torch()
