"""The devices that ONNX names, and how arrays get to them and back."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudnn_act.arrays import cupy_arrays
from cudnn_act.calls import dispatch
from cudnn_act.devices import cuda, gpu
from cudnn_act.errors import BackendUnavailableError, shown


class OnCpu:
    """``"CPU"``."""

    arrays = "a NumPy array"

    def holds(self, array: object) -> bool:
        return isinstance(array, np.ndarray)

    def keep(self, data: NDArray[Any]) -> Any:
        """Place an array that every run will read."""
        return data

    def send(self, data: NDArray[Any]) -> Any:
        """Place an input of one run."""
        return data

    def fetch(self, array: Any) -> Any:
        return array


class OnGpu(OnCpu):
    """``"CUDA"`` or ``"CUDA:n"``."""

    def __init__(self, index: int) -> None:
        dispatch.backend("cuda").check()
        if index >= cuda.count():
            raise BackendUnavailableError(f"there is no CUDA:{index}, only {cuda.count()} GPUs")
        self._gpu = gpu.gpu(index)
        self.arrays = f"a NumPy array, or a CuPy array on {self._gpu}"

    def holds(self, array: Any) -> bool:
        return isinstance(array, cuda.cupy().ndarray) and array.device.id == self._gpu.index

    def keep(self, data: NDArray[Any]) -> Any:
        return cupy_arrays.upload(data, self._gpu)

    def send(self, data: NDArray[Any]) -> Any:
        with self._gpu.current():
            array = cuda.cupy().empty(data.shape, data.dtype)
            array.set(np.asarray(data, order="C"))
        return array

    def fetch(self, array: Any) -> Any:
        return cupy_arrays.LIBRARY.download(array)


def named(device: str) -> OnCpu:
    if not (isinstance(device, str) and re.fullmatch(r"CPU(:0)?|CUDA(:[0-9]+)?", device)):
        raise ValueError(f"device must be 'CPU', 'CUDA' or 'CUDA:n', got {shown(device)}")
    kind, _, index = device.partition(":")
    return OnCpu() if kind == "CPU" else OnGpu(int(index or 0))
