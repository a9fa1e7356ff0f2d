"""Questions about tensors and their devices. A tensor may be fake, batched or symbolic here."""

from __future__ import annotations

import functools
import numbers
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from cudnn_act.arrays import library_of, torch_tensors
from cudnn_act.calls import dispatch
from cudnn_act.calls.arguments import Abstract
from cudnn_act.calls.operation import Operation, Values
from cudnn_act.devices.base import HOST
from cudnn_act.devices.cuda import INSTALL
from cudnn_act.devices.gpu import Gpu
from cudnn_act.errors import BackendUnavailableError
from cudnn_act.frameworks.broadcasting import Framework

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
SYMBOLIC = (torch.SymInt, torch.SymFloat)
_PLAIN = frozenset((float, int, str, bool, type(None), *SYMBOLIC))


class _Tensors(Framework):
    xp = torch

    def describe(self, value: object) -> Abstract | None:
        if not isinstance(value, Tensor):
            return None
        dtype = torch_tensors.dtype_of(value)
        # While `torch.jit.trace` runs, each size is a tensor.
        shape = tuple(int(n) if isinstance(n, Tensor) else n for n in value.shape)
        return Abstract(shape, dtype, torch_tensors.LIBRARY)

    def blank(self, array: Tensor) -> Tensor:
        return torch.zeros((), dtype=array.dtype, device=array.device)

    def converted(self, array: Tensor, like: Tensor) -> Tensor:
        return array.to(like.dtype)

    def abstracted(self, values: Any) -> Values:
        """A symbolic number counts as 1. If its value matters, ``settled`` has replaced it."""
        return tuple(1 if isinstance(v, SYMBOLIC) else v for v in super().abstracted(values))


TENSORS = _Tensors()


def is_number(value: object) -> bool:
    return isinstance(value, (numbers.Real, *SYMBOLIC)) and not isinstance(value, bool)


def concrete(number: Any) -> Any:
    """A symbolic number's value. The compiler then keeps its graph for that value alone."""
    if isinstance(number, SYMBOLIC):
        return int(number) if isinstance(number, torch.SymInt) else float(number)
    return number


def selecting(operation: Operation, values: Values) -> list[int]:
    """The positions of the numbers that select a variant, as an axis does."""
    positions = [n for n, value in enumerate(values) if is_number(value)]
    return [positions[slot] for slot in TENSORS.trace(operation, values).selected]


def settled(operation: Operation, values: Values) -> Values:
    """The arguments, with the value in place of each symbolic number that selects a variant."""
    while any(isinstance(value, SYMBOLIC) for value in values):
        chosen = [n for n in selecting(operation, values) if isinstance(values[n], SYMBOLIC)]
        if not chosen:
            break
        values = tuple(concrete(v) if n in chosen else v for n, v in enumerate(values))
    return values


def check_devices(values: Iterable[object]) -> None:
    """Refuse tensors on several devices, as a kernel's call does, where no kernel may ever run.

    If one tensor is on the meta device, torch only allocates the result and computes nothing.
    """
    devices = [value.device for value in values if isinstance(value, Tensor)]
    for device in devices[1:]:
        if device != devices[0]:
            raise _mixed(devices[0], device)


def _mixed(first: object, second: object) -> ValueError:
    advice = "move one of them, as no call copies between devices"
    if "meta" in (str(first), str(second)):
        advice = "a meta tensor has no values, so load them first, or make all arrays meta tensors"
    return ValueError(f"one array is on {first} but another is on {second}; {advice}")


def as_tensor(value: object, values: Values) -> object:
    """For an array of another library, a copy beside the first tensor of ``values``."""
    if type(value) in _PLAIN or isinstance(value, Tensor) or not (library := library_of(value)):
        return value
    first = next(each for each in values if isinstance(each, Tensor))
    device = library.view(value, False)[1].device
    is_on_its_gpu = isinstance(device, Gpu) and first.device == torch.device("cuda", device.index)
    if not (is_on_its_gpu or (device is HOST and first.is_cpu)):
        raise _mixed(first.device, device)
    return torch_tensors.LIBRARY.upload(library.download(value).copy(), first)


def as_tensors(values: Values) -> Values:
    return tuple(as_tensor(value, values) for value in values)


def backend_for(x: Tensor) -> str | None:
    """A module never runs through cuDNN, whose ELU is about 1% off near 0, unlike torch's."""
    return "cuda" if x.is_cuda else None


def has_kernels(device: torch.device) -> bool:
    """True for the CPU, and for an NVIDIA GPU if the CUDA backend works. If not, it warns once."""
    if device.type == "cuda":
        return not torch.version.hip and _cuda_works()
    return device.type == "cpu"


@functools.cache
def _cuda_works() -> bool:
    try:
        dispatch.backend("cuda").check()
    except BackendUnavailableError as error:
        # The extra must bring the same major version of CUDA's libraries as torch does.
        major = int((torch.version.cuda or "12").partition(".")[0])
        extra = "cu13" if major >= 13 else "cu12"
        problem = str(error).removesuffix(f"; {INSTALL}")
        warnings.warn(
            f"cudnn_act leaves CUDA tensors to torch's own ops, because {problem}. "
            f"With this build of torch, its kernels need the [{extra}] extra",
            RuntimeWarning,
            stacklevel=3,
        )
        return False
    return True
