"""The OpenCL backend's side of the backend interface."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

from cudnn_act.backends.base import Backend, Launch, Task, consecutive_parts
from cudnn_act.backends.layout import Layout
from cudnn_act.backends.opencl import driver, geometry
from cudnn_act.backends.opencl.source import Signature, print_module, signature_of
from cudnn_act.devices.opencl import Context, pyopencl
from cudnn_act.support.caches import built_once
from cudnn_act.support.dtypes import DType
from cudnn_act.support.sizes import ceil_div, later


@built_once(512)
def built(signature: Signature, context: Context, tuning: geometry.Tuning) -> driver.Kernel:
    options = f"-DLANES={tuning.lanes(signature.program.precision)}", f"-DON_CPU={tuning.on_cpu:d}"
    group = tuning.team if signature.program.is_rowwise else tuning.group
    return driver.Kernel(context, print_module(signature), options, group)


class _Launch(Launch):
    def __init__(self, task: Task, context: Context, tuning: geometry.Tuning) -> None:
        program, operands = task.program, task.layout.operands
        self._kernel = built(signature_of(task), context, tuning)
        self._items, table = geometry.configure(task, tuning)
        self._items *= self._kernel.group if program.is_rowwise else 1
        self._table = context.constant(table)
        self._operands = [(operand.slot, operand.offset) for operand in operands]
        uniforms = ceil_div((program.uniforms + 1) * program.precision.width, 64) * 8
        self._pack = struct.Struct(f"=Q{len(operands)}q{uniforms}s").pack

    def _arguments(self, pointers: Sequence[Any], scalars: bytes, items: int) -> list[object]:
        buffers = [pointers[slot].memory for slot, _ in self._operands]
        offsets = [pointers[slot].offset + offset for slot, offset in self._operands]
        return [*buffers, self._table, self._pack(items, *offsets, scalars)]

    def __call__(self, pointers: Sequence[int], scalars: Any, queue: Any) -> None:
        self._kernel.launch(queue, self._items, self._arguments(pointers, scalars, self._items))

    def bind(self, pointers: Sequence[int], scalars: Any, queue: Any) -> Callable[[Any], object]:
        launch, items = self._kernel.launch, self._items
        # A driver may put off part of the build until a launch. This one gives no item any work.
        launch(queue, items, self._arguments(pointers, scalars, 0))
        arguments = self._arguments(pointers, scalars, items)
        return lambda queue: launch(queue, items, arguments)


class OpenCL(Backend):
    def check(self) -> str:
        return f"pyopencl {pyopencl().VERSION_TEXT}, {driver.describe(driver.working_device())}"

    def source(self, task: Task) -> str:
        return print_module(signature_of(task))

    def parts(self, layout: Layout) -> int:
        return geometry.parts(layout)

    def row_parts(self, groups: int, rows: int, width: int) -> int:
        return consecutive_parts(rows, geometry.row_parts(groups, rows))

    def prepare(self, task: Task, device: Any) -> Launch:
        dtypes = {task.program.precision.name, *(o.dtype for o in task.layout.operands)}
        if DType.FLOAT64 in dtypes and not device.has_float64:
            raise TypeError(
                f"{device} has no float64 (cl_khr_fp64); convert the arrays and any layer's "
                "weights with astype('float32') before they go to the device"
            )
        return later(_Launch, task, device, geometry.CPU if device.is_cpu else geometry.GPU)


BACKEND = OpenCL()
