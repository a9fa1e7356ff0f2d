"""CUDA tensors and torch's streams on the simulated device, for a CPU build of torch.

Simulated memory is host memory, so a tensor can lie over it and say that it is on a GPU. The
allocator follows torch's rules: a freed block is reused at once on the stream that it came from,
and `record_stream` uses its stream again at that time, but only for memory that torch allocated.
"""

import contextlib
import ctypes
import threading
import types
import weakref

import cupy
import torch

from cudnn_act.arrays import torch_internals, torch_tensors
from testkit.simulator.device import MACHINE, Violation


class Tensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, is_cpu = True, False
    device = property(lambda self: torch.device("cuda", self.array.device.id))

    def get_device(self):
        return self.array.device.id

    def record_stream(self, stream):
        self.uses.add(stream.cuda_stream)


#: The memory of each tensor that `over` has made, by its address.
_BY_ADDRESS = weakref.WeakValueDictionary()


def over(array, allocated=False):
    """A tensor over a CuPy array, as from `torch.from_dlpack` or from torch's allocator."""
    memory = (ctypes.c_char * array.data.mem.size).from_address(array.data.ptr)
    memory.array, uses = array, set()
    flat = torch.frombuffer(memory, dtype=getattr(torch, array.dtype.name))
    strides = [step // array.itemsize for step in array.strides]
    tensor = flat.as_strided(array.shape, strides).as_subclass(Tensor)
    tensor.array, tensor.uses = array, uses
    _BY_ADDRESS[tensor.data_ptr()] = memory
    if allocated:
        weakref.finalize(memory, _free, array, uses)
    return tensor


def on_its_device(tensor):
    """Autograd hands back a saved result as a plain tensor. This says again where it lies."""
    if type(tensor) is torch.Tensor and (memory := _BY_ADDRESS.get(tensor.data_ptr())):
        tensor = tensor.as_subclass(Tensor)
        tensor.array, tensor.uses = memory.array, set()
    return tensor


def _free(array, uses):
    for handle in uses:
        try:
            MACHINE.synchronize(handle)
        except Violation as violation:
            MACHINE.violations.append(violation)


def install(monkeypatch):
    thread, on_host = threading.local(), torch.empty_strided

    def current(index):
        return vars(thread).get(index, 0)

    def external(handle, device):
        return types.SimpleNamespace(cuda_stream=handle, device_index=device)

    @contextlib.contextmanager
    def use(stream):
        before, vars(thread)[stream.device_index] = current(stream.device_index), stream.cuda_stream
        try:
            yield
        finally:
            vars(thread)[stream.device_index] = before

    def empty_strided(shape, strides, *, dtype, device, **options):
        if torch.device(device).type != "cuda":
            return on_host(shape, strides, dtype=dtype, device=device, **options)
        name, size = str(dtype).removeprefix("torch."), dtype.itemsize
        stream = types.SimpleNamespace(__cuda_stream__=lambda: (0, current(device.index)))
        with cupy.cuda.Device(device.index), cupy.cuda.Stream.from_external(stream):
            memory = cupy.empty(shape, name).data
        return over(cupy.ndarray(shape, name, memory, [size * n for n in strides]), allocated=True)

    replacements = {
        "is_initialized": lambda: True,
        "current_stream": lambda index=0: external(current(index), index),
        "default_stream": lambda index=0: external(0, index),
        "ExternalStream": external,
        "stream": use,
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", current, raising=False)
    monkeypatch.setattr(torch, "empty_strided", empty_strided)
    view = torch_tensors.Torch.view
    monkeypatch.setattr(
        torch_tensors.Torch, "view", lambda self, x, write: view(self, on_its_device(x), write)
    )
    # Twins leave other subclasses to torch.
    monkeypatch.setattr(torch_tensors, "ORDINARY", (*torch_tensors.ORDINARY, Tensor))
    monkeypatch.setitem(vars(torch_internals.PRIVATE), "raw_stream", current)
    # Its cache may keep neither the functions that were just replaced, nor those that replace them.
    monkeypatch.setattr(torch_tensors, "_constructor", torch_tensors._constructor.__wrapped__)
