"""The CPU backend's side of the backend interface."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cudnn_act.backends.base import Backend, Launch, Task, consecutive_parts
from cudnn_act.backends.cpu import jit, row_job, threads
from cudnn_act.backends.cpu.job import Image, Tiling
from cudnn_act.backends.cpu.kernel import Signature, frame, print_kernel
from cudnn_act.backends.cpu.launcher import Launcher, fits_on_stack, launcher
from cudnn_act.backends.cpu.row_job import RowSignature
from cudnn_act.backends.cpu.row_kernel import print_row_kernel
from cudnn_act.backends.interleaving import paired_up
from cudnn_act.backends.layout import Layout
from cudnn_act.formula.precision import DOUBLE
from cudnn_act.formula.primitives import Kind
from cudnn_act.formula.program import Instruction, Program
from cudnn_act.support.caches import built_once
from cudnn_act.support.dtypes import DType
from cudnn_act.support.sizes import later

#: From this much traffic on the output would not stay in any cache, so stores bypass them.
STREAMING_BYTES = 32 << 20
#: A thread is only called in for this much work, which is several times what waking it costs.
NANOSECONDS_PER_THREAD = 8_000
#: An elementwise program goes to the row kernel if it has so many inputs with one value per row, if
#: its rows have one of these lengths, and if the last two axes have so many elements.
_MANY_PER_ROW, _SHORTEST, _LONGEST, _LEAST_TILE = 3, 8, 1024, 4096

_COPY = Program(DOUBLE, (Instruction("input", Kind.REAL),), outputs=(0,), inputs=1, uniforms=0)


class Kernel(jit.Code):
    """A kernel's machine code, and what running it takes."""

    def __init__(self, signature: Signature | RowSignature) -> None:
        program, target = signature.program, signature.target
        is_rowwise = isinstance(signature, RowSignature)
        source = _print(signature)
        super().__init__(jit.compile_object(source, target, optimise=is_rowwise), "kernel")
        self.frame = frame(program, signature.chains, target, source)
        self._flops, self._lanes = program.flops, target.vector_bits // program.precision.width

    def threads_worth_using(self, elements: int, traffic: int) -> int:
        """By a lower bound on the time: 64 bytes or 12 vector operations per nanosecond."""
        nanoseconds = max(traffic // 64, elements * self._flops // (12 * self._lanes))
        return nanoseconds // NANOSECONDS_PER_THREAD


def _print(signature: Signature | RowSignature) -> str:
    if isinstance(signature, RowSignature):
        return print_row_kernel(signature)
    return print_kernel(signature)


@built_once(512)
def compiled(signature: Signature | RowSignature) -> Kernel:
    return Kernel(signature)


def _goes_by_rows(task: Task) -> bool:
    """Whether the row kernel runs it. That is also faster for several values per short row.

    The other kernel would first spread each of them over a vector, or over the whole row.
    """
    layout = task.layout
    if task.program.is_rowwise or layout.sums or len(layout.shape) < 2:
        return task.program.is_rowwise
    *_, rows, width = layout.shape
    along = [each for each in layout.inputs if each.strides[-1]] + list(layout.outputs)
    return (
        sum(bool(o.strides[-2] and not o.strides[-1]) for o in layout.inputs) >= _MANY_PER_ROW
        and all(each.strides[-1] == each.dtype.size for each in along)
        and _SHORTEST <= width <= _LONGEST
        and rows * width >= _LEAST_TILE
    )


def _signature(task: Task, tiling: Tiling) -> Signature:
    layout = task.layout
    inputs, outputs = (tuple(o.dtype for o in group) for group in (layout.inputs, layout.outputs))
    pairs = frozenset(n for n, operand in enumerate(layout.operands) if operand.width == 2)
    return Signature(
        task.program, inputs, outputs, len(layout.sums), jit.host(), tiling.windowed, pairs
    )


class _LaunchCode(NamedTuple):
    """The part of a launch that does not depend on sizes."""

    launcher: Launcher
    kernel: Kernel
    #: The kernels that narrow each sum's totals.
    narrow: list[Kernel]
    slots: int
    #: Of a call: the job's address, the uniforms, and the address of each slot's array.
    form: struct.Struct
    setting: Callable[[], int] | None


class HostLaunch(Launch):
    __slots__ = ("_address", "_run", "_tables", "code", "job")

    def __init__(self, code: _LaunchCode, image: Image) -> None:
        self.code, self.job, self._tables = code, image.load(), image.tables
        self._address = ctypes.addressof(self.job)
        self._run = code.launcher.choose(self.job, code.kernel.frame, code.setting)

    def __call__(self, pointers: Sequence[int], scalars: bytes, queue: object) -> None:
        code = self.code
        self._run(code.form.pack(self._address, scalars, *pointers[: code.slots]))

    def bind(
        self, pointers: Sequence[int], scalars: bytes, queue: object
    ) -> Callable[[object], object]:
        run, code = self._run, self.code
        call = code.form.pack(self._address, scalars, *pointers[: code.slots])
        return lambda queue: run(call)

    def head(self, scalars: bytes) -> bytes | None:
        """For a replay, the start of a packed call. None if Python has to provide a stack."""
        if not fits_on_stack(self.job, self.code.kernel.frame):
            return None
        return struct.pack("=Q", self._address) + scalars


_check_execution_once = functools.cache(jit.check_execution)


class Cpu(Backend):
    longest_row = row_job.LONGEST_ROW

    def check(self) -> str:
        _check_execution_once()
        target = jit.host()
        return (
            f"{target.cpu}, {target.vector_bits}-bit vectors, {threads.get_num_threads()} threads"
        )

    def source(self, task: Task) -> str:
        if _goes_by_rows(task):
            return print_row_kernel(RowSignature.of(task, jit.host()))
        task = paired_up(task)
        return print_kernel(_signature(task, Tiling(task.layout)))

    def wants_one_order(self, layout: Layout) -> bool:
        """Yes, unless the sum's own tiles have enough rows to be transposed in registers."""
        *outer, _ = Tiling(layout).extents
        return not (outer and layout.crossing == len(layout.shape) - 2 and outer[-1] >= 8)

    def parts(self, layout: Layout) -> int:
        return Tiling(layout).parts()

    def row_parts(self, groups: int, rows: int, width: int) -> int:
        return consecutive_parts(rows, row_job.parts(groups, rows, width))

    def prepare(self, task: Task, device: object) -> Launch:
        if _goes_by_rows(task):
            kernel = compiled(rows := RowSignature.of(task, jit.host()))
            fields = _fields(task, kernel)
            return _launch(task, kernel, [], row_job.describe(task, rows.schedule, **fields))
        task = paired_up(task)
        layout, tiling = task.layout, Tiling(task.layout)
        signature = _signature(task, tiling)
        kernel = compiled(signature)
        narrow = [
            compiled(Signature(_COPY, (DType.FLOAT64,), (total.dtype,), 0, signature.target))
            for total in layout.sums
        ]
        image = tiling.describe(
            signature,
            task.parts,
            [code.address for code in narrow],
            streaming=layout.bytes >= STREAMING_BYTES and bool(layout.outputs),
            **_fields(task, kernel),
        )
        return _launch(task, kernel, narrow, image)


def _fields(task: Task, kernel: Kernel) -> dict[str, int]:
    """Those that every kind of job has."""
    return {
        "kernel": kernel.address,
        "uniforms_size": _uniforms_size(task.program),
        "threads": kernel.threads_worth_using(task.layout.size, task.layout.bytes),
    }


def _uniforms_size(program: Program) -> int:
    return program.uniforms * program.precision.width // 8


def _launch(task: Task, kernel: Kernel, narrow: list[Kernel], image: Image) -> Launch:
    slots = max(operand.slot for operand in task.layout.operands) + 1
    form = struct.Struct(f"=Q{_uniforms_size(task.program)}s{slots}Q")
    code = _LaunchCode(launcher(jit.host()), kernel, narrow, slots, form, task.threads)
    return later(HostLaunch, code, image)


BACKEND = Cpu()
