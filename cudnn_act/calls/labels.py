"""Planning a formula's ``classes``: the table that has them, and the host's check of the labels.

A kernel compares each logit's class with its row's label, and never uses a label as an index. So a
bad label cannot read out of bounds, even on a device, where nothing checks it.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cudnn_act.arrays import cupy_arrays, numpy_arrays, overlap
from cudnn_act.arrays.base import ArrayLibrary, Spec
from cudnn_act.backends.base import Backend, Launch, Task
from cudnn_act.backends.layout import Layout, Operand
from cudnn_act.calls.call import Call
from cudnn_act.calls.runner import Command
from cudnn_act.devices.base import HOST, Device
from cudnn_act.devices.gpu import Gpu
from cudnn_act.formula.graph import Across
from cudnn_act.formula.program import adding
from cudnn_act.support.dtypes import DType
from cudnn_act.support.sizes import Shape, fixed, later


def class_numbers(call: Call, shape: Shape, axis: int) -> Operand:
    """An operand of ``shape`` that counts 0, 1, 2 and so on along ``axis``."""
    dtype, most = DType(call.precision.name), 2 << call.precision.mantissa
    if shape[axis] > most:
        raise ValueError(
            f"{dtype} arithmetic tells at most {most:,} classes apart; pass float64 logits"
        )
    slot = call.allocate(Spec(_TABLES, call.device, dtype, (shape[axis],), (dtype.size,)))
    strides = [0] * len(shape)
    strides[axis] = 0 if shape[axis] == 1 else dtype.size
    return Operand(slot, dtype, tuple(strides))


class _Tables(ArrayLibrary):
    """A library whose new arrays already hold 0, 1, 2 and so on, and are shared between calls.

    A table lives as long as its device, because a captured CUDA graph may have its address. Its
    length is a power of two, so that there are few.
    """

    def __init__(self) -> None:
        self._made = weakref.WeakKeyDictionary[Device, dict[object, tuple[int, object]]]()

    def constructor(self, spec: Spec) -> Callable[[], object]:
        return itertools.repeat(self.empty(spec, None)[1]).__next__

    def empty(self, spec: Spec, queue: Any) -> tuple[int, object]:
        made, length = self._made.setdefault(spec.device, {}), 1 << spec.shape[0].bit_length()
        if (key := (spec.dtype, length)) not in made:
            made.setdefault(key, _uploaded(np.arange(length, dtype=spec.dtype.numpy), spec, queue))
        return made[key]


def _uploaded(table: Any, spec: Spec, queue: Any) -> tuple[int, object]:
    library: ArrayLibrary = numpy_arrays.LIBRARY
    if isinstance(spec.device, Gpu):
        library, table = cupy_arrays.LIBRARY, cupy_arrays.upload(table, spec.device)
    elif spec.device is not HOST:
        from cudnn_act.arrays import opencl_arrays

        library = opencl_arrays.LIBRARY
        table = library.upload(table, queue.arrays[0])
    return library.view(table, False)[0], table


_TABLES = _Tables()


def plan_check(call: Call, labels: Operand, shape: Shape, classes: Across) -> list[Command]:
    """On the host, a command that refuses bad labels for logits of ``shape``."""
    if call.choice.name != "cpu":
        return []
    (axis,), rows = classes.axes, list(shape)
    rows[axis] = 1
    limits = fixed(shape[axis]), classes.ignore_index
    task = Task(adding(call.precision, 1, 0).program, Layout(tuple(rows), (labels,), ()))
    return [] if 0 in rows else [Command(_CHECKER, task, lambda numbers: limits)]


class _Checker(Backend):
    """Runs the check as a call's launch, so that a plan repeats it too."""

    def source(self, task: Task) -> str:
        return "; The host first checks the labels."

    def prepare(self, task: Task, device: Any) -> Launch:
        return later(LabelCheck, task.layout)


class LabelCheck(Launch):
    def __init__(self, layout: Layout) -> None:
        self._shape, (self._labels,) = layout.shape, layout.inputs
        self.slot = self._labels.slot

    def __call__(self, pointers: Sequence[int], scalars: tuple[int, int], queue: Any) -> None:
        self.check(*scalars, pointers[self.slot])

    def check(self, count: int, ignore_index: int, address: int) -> None:
        _, dtype, strides, offset, _ = self._labels
        raw = overlap.array_at(address + offset, self._shape, strides, dtype.size)
        labels: Any = raw.view(dtype.numpy)
        is_bad = ((labels < 0) | (labels >= count)) & (labels != ignore_index)
        if np.count_nonzero(is_bad):
            raise ValueError(
                f"the label {labels[is_bad][0]} is out of range for {count} classes; each label "
                f"must be from 0 to {count - 1}, or be ignore_index, which is {ignore_index}"
            )


_CHECKER = _Checker()
