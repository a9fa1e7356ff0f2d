"""cuDNN's descriptors and handles, each under an owner."""

from __future__ import annotations

import collections
import functools
import threading

from cudnn_act.backends.base import CUDNN_MODES
from cudnn_act.backends.cudnn import library as binding
from cudnn_act.backends.cudnn.library import library
from cudnn_act.support.dtypes import DType
from cudnn_act.support.owner import Owner


def _descriptor(kind: str, setter: str, *settings: object) -> Owner[int]:
    cudnn = library()
    destroy = functools.partial(cudnn.call, f"cudnnDestroy{kind}")
    owner = Owner(cudnn.create(f"cudnnCreate{kind}"), destroy, kind)
    try:
        cudnn.call(setter, owner.get(), *settings)
    except BaseException:
        owner.close()
        raise
    return owner


def activation(mode: str, propagate_nan: bool, coefficient: float = 0.0) -> Owner[int]:
    """cuDNN accepts any coefficient, NaN included, so the caller must have checked it."""
    nan = binding.PROPAGATE_NAN if propagate_nan else binding.NOT_PROPAGATE_NAN
    settings = (CUDNN_MODES[mode], nan, coefficient)
    return _descriptor("ActivationDescriptor", "cudnnSetActivationDescriptor", *settings)


def flat_tensor(dtype: DType, count: int) -> Owner[int]:
    """Dense data as a 4-D tensor, the one rank that is documented to work everywhere."""
    assert 0 < count < 1 << 31, "ctypes would wrap the count silently"
    settings = (binding.TENSOR_NCHW, binding.DATA_TYPES[dtype], 1, count, 1, 1)
    return _descriptor("TensorDescriptor", "cudnnSetTensor4dDescriptor", *settings)


#: Handles of threads that have ended. cudnnDestroy synchronises the device, so none is destroyed.
_SPARE: collections.defaultdict[int, list[int]] = collections.defaultdict(list)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.handles: dict[int, Owner[int]] = {}


_THREAD = _PerThread()


def handle(device: int) -> int:
    """This thread's handle for ``device``, which must be current. Threads cannot share one."""
    handles = _THREAD.handles
    if device not in handles:
        try:
            made = _SPARE[device].pop()
        except IndexError:
            made = library().create("cudnnCreate")
        handles[device] = Owner(made, _SPARE[device].append, "handle")
    return handles[device].get()
