"""The CUDA backend's side of the backend interface."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from cudnn_act.backends.base import Backend, Launch, Task
from cudnn_act.backends.cuda import geometry, nvrtc, rows
from cudnn_act.backends.cuda.form import VECTOR_BYTES, Tuning, form_of, in_tiles, summing
from cudnn_act.backends.cuda.source import Signature, print_module
from cudnn_act.backends.interleaving import paired_up
from cudnn_act.backends.layout import Layout
from cudnn_act.devices import cuda, gpu
from cudnn_act.support import disk_cache
from cudnn_act.support.caches import built_once
from cudnn_act.support.sizes import ceil_div, later

AnySignature: TypeAlias = Signature | rows.RowSignature
_Kernels: TypeAlias = dict[str, Callable[..., object]]
#: A kernel, its grid and its packed arguments.
_Packed: TypeAlias = tuple[Callable[..., object], tuple[int, ...], object]


def _target(device: gpu.Gpu) -> str:
    return nvrtc.architecture(device.capability)


def source_of(signature: AnySignature) -> str:
    if isinstance(signature, rows.RowSignature):
        return rows.print_module(signature)
    return print_module(signature)


def geometry_of(signature: AnySignature, task: Task, addresses: Sequence[int]) -> geometry.Geometry:
    if isinstance(signature, rows.RowSignature):
        return rows.configure(signature, task, addresses)
    return geometry.configure(signature, task.layout, task.parts, addresses)


@built_once(512)
def loaded(signature: AnySignature, device: gpu.Gpu) -> _Kernels:
    """A module's RawKernels by name."""
    source, target = source_of(signature), _target(device)
    key = "\n".join([nvrtc.version(), target, *nvrtc.OPTIONS, source])
    path = disk_cache.find(key)
    if path is None:
        image = nvrtc.compile_source(source, target)
        path = disk_cache.store(key, image)
    with device.current():
        # RawModule only reads files, and names them in UTF-8, which Windows may not expect.
        if path is None or not str(path).isascii():
            raw = cuda.cupy().cuda.Module()
            raw.load(image if path is None else path.read_bytes())
        else:
            raw = cuda.cupy().RawModule(path=str(path))
        return {entry.name: raw.get_function(entry.name) for entry in signature.form.entries}


class _Launch(Launch):
    def __init__(
        self, task: Task, signature: AnySignature, kernels: _Kernels, aligned: geometry.Geometry
    ) -> None:
        self._task, self._signature, self._kernels = task, signature, kernels
        self._operands = [(operand.slot, operand.offset) for operand in task.layout.operands]
        self._block = (signature.block,)
        uniforms = ceil_div(max(task.program.uniforms, 1) * task.program.precision.width, 64) * 8
        self._pack, self._by_value = _packing(len(self._operands), len(aligned.fields), uniforms)
        self._aligned = self._packed(aligned)
        self._unaligned: dict[tuple[int, ...], _Packed] = {}

    def _packed(self, chosen: geometry.Geometry) -> _Packed:
        entry, grid, fields = chosen
        return self._kernels[entry.name], grid, struct.pack(f"={len(fields)}Q", *fields)

    def _arguments(self, pointers: Sequence[int], scalars: bytes) -> _Packed:
        addresses, low_bits = [], 0
        for slot, offset in self._operands:
            addresses.append(address := pointers[slot] + offset)
            low_bits |= address
        kernel, grid, packed = (
            self._realigned(addresses) if low_bits % VECTOR_BYTES else self._aligned
        )
        return kernel, grid, np.frombuffer(self._pack(*addresses, packed, scalars), self._by_value)

    def _realigned(self, addresses: Sequence[int]) -> _Packed:
        alignment = tuple([address % VECTOR_BYTES for address in addresses])
        if (found := self._unaligned.get(alignment)) is None:
            chosen = geometry_of(self._signature, self._task, alignment)
            found = self._unaligned[alignment] = self._packed(chosen)
        return found

    def __call__(self, pointers: Sequence[int], scalars: bytes, queue: gpu.GpuQueue) -> None:
        kernel, grid, arguments = self._arguments(pointers, scalars)
        kernel(grid, self._block, (arguments,), stream=queue)

    def bind(
        self, pointers: Sequence[int], scalars: bytes, queue: gpu.GpuQueue
    ) -> Callable[[gpu.GpuQueue], object]:
        (kernel, grid, arguments), block = self._arguments(pointers, scalars), self._block
        # All-zero arguments mean no elements, so this loads the kernel and touches nothing.
        kernel((1,), block, (np.zeros_like(arguments),), stream=queue)
        return lambda queue: kernel(grid, block, (arguments,), stream=queue)


@functools.lru_cache(maxsize=256)
def _packing(
    operands: int, words: int, uniforms: int
) -> tuple[Callable[..., bytes], np.dtype[np.void]]:
    form = struct.Struct(f"={operands}Q{8 * words}s{uniforms}s")
    # CuPy passes an array of one structured element by value.
    return form.pack, np.dtype([("bytes", np.uint8, form.size)])


class Cuda(Backend):
    longest_row = rows.LONGEST_ROW
    finishes_sums = True
    tuning = Tuning()

    def check(self) -> str:
        cuda.count()
        target = _target(gpu.gpu(cuda.runtime().getDevice()))
        return f"CuPy {cuda.cupy().__version__}, NVRTC {nvrtc.version()} for {target}"

    def signature(self, task: Task) -> AnySignature:
        if task.program.is_rowwise:
            return rows.signature_of(task, self.tuning)
        form = form_of(task.layout, task.program.precision.width // 8)
        return Signature(task.program, form._replace(compensated=task.compensated), self.tuning)

    def source(self, task: Task) -> str:
        return source_of(self.signature(paired_up(task)))

    def parts(self, layout: Layout) -> int:
        return geometry.parts(summing(layout), layout, self.tuning.block)

    def row_parts(self, groups: int, rows_in_group: int, width: int) -> int:
        return rows.parts(groups, rows_in_group, self.tuning.summing_rows)

    def wants_one_order(self, layout: Layout) -> bool:
        return in_tiles(layout) is not None

    def group(self, layout: Layout) -> int:
        return geometry.group(layout)

    def prepare(self, task: Task, device: gpu.Gpu) -> Launch:
        signature = self.signature(task := paired_up(task))
        kernels = loaded(signature, device)
        aligned = geometry_of(signature, task, [0] * len(task.layout.operands))
        return later(_Launch, task, signature, kernels, aligned)


BACKEND = Cuda()
