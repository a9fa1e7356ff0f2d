"""Building source with a context's driver, and finding a device on which that works."""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from cudnn_act.devices.opencl import Context, ContextQueue, pyopencl
from cudnn_act.errors import BackendUnavailableError, Error
from cudnn_act.support.caches import built_once

_INSTALL = "install your GPU vendor's OpenCL driver, " + (
    "which brings OpenCL.dll"
    if sys.platform == "win32"
    else "or PoCL for the CPU (Debian's pocl-opencl-icd or conda-forge's pocl)"
)
_PROBE = "kernel void run(global float* x) { x[0] = fma(x[0], x[0], 1.0f); }"


def build(context: Any, source: str, *options: str) -> Any:
    """The kernel ``run`` of ``source``, for every device of a ``pyopencl.Context``."""
    cl = pyopencl()
    exact = cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    if all(device.single_fp_config & exact for device in context.devices):
        options += ("-cl-fp32-correctly-rounded-divide-sqrt",)
    # Without -w, Clang remarks on every vector that is wider than the processor's registers.
    return cl.Kernel(cl.Program(context, source).build(["-w", *options]), "run")


class Kernel:
    """A built kernel that several threads can launch."""

    def __init__(self, context: Context, source: str, options: Sequence[str], group: int) -> None:
        cl = pyopencl()
        try:
            self._kernel = build(context.handle, source, *options)
        except cl.Error as error:
            raise Error(f"the driver of {context} cannot build a kernel: {error}") from None
        limit = cl.kernel_work_group_info.WORK_GROUP_SIZE
        limits = [self._kernel.get_work_group_info(limit, device) for device in context.devices]
        self.group: int = min(group, *limits, *(d.max_work_item_sizes[0] for d in context.devices))
        self._lock = threading.Lock()  # the arguments are state of the kernel object

    def launch(self, queue: ContextQueue, items: int, arguments: Sequence[object]) -> None:
        kernel, group = self._kernel, self.group
        with self._lock:
            for index, argument in enumerate(arguments):
                kernel.set_arg(index, argument)
            queue.enqueue(kernel, items + -items % group, group)


def describe(device: Any) -> str:
    return f"{device.name.strip()} ({device.platform.name.strip()})"


def working_device() -> Any:
    """A device that runs a kernel. Raises ``BackendUnavailableError`` if none does."""
    device, problem = _search()
    if device is None:
        raise BackendUnavailableError(f"{problem}; {_INSTALL}")
    return device


@built_once(1)
def _search() -> tuple[Any, str]:
    """Some drivers list a device that they cannot compile for, so only a result counts."""
    cl = pyopencl()
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    problem = "no OpenCL driver offers a device"
    for platform in platforms:
        try:
            devices = platform.get_devices()
        except cl.Error:
            continue
        for device in devices:
            try:
                _probe(device)
            except (cl.Error, Error) as error:
                reason = str(error).strip().splitlines()[0]
                problem = f"{describe(device)} cannot run a kernel ({reason})"
            else:
                return device, ""
    return None, problem


def _probe(device: Any) -> None:
    cl = pyopencl()
    context, x = cl.Context([device]), np.array([3], np.float32)
    queue, kernel = cl.CommandQueue(context), build(context, _PROBE)
    buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=x)
    kernel.set_arg(0, buffer)
    cl.enqueue_nd_range_kernel(queue, kernel, (1,), None)
    cl.enqueue_copy(queue, x, buffer)
    if x[0] != 10:
        raise Error(f"3 * 3 + 1 gave {x[0]}")
