"""The code that runs a job: tiles, staging, tails and sums. It is compiled once.

Its entry points are in ``scheduler.py``, which calls ``work`` on each of a call's threads.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator

from cudnn_act.backends.cpu import scheduler, transposing
from cudnn_act.backends.cpu.builder import Function, Record, Word, records, words
from cudnn_act.backends.cpu.jit import Target
from cudnn_act.backends.cpu.job import SLACK, TILE_RANK, Array, Job
from cudnn_act.backends.cpu.kernel import MAX_STEP

_DECLARATIONS = """
declare i64 @memcpy(i64, i64, i64)
declare i64 @memset(i64, i64, i64)
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
declare ptr @llvm.stacksave.p0()
declare void @llvm.stackrestore.p0(ptr)
declare double @llvm.vector.reduce.fadd.v8f64(double, <8 x double>)"""
_X86 = """
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
declare void @llvm.x86.sse.sfence()
declare void @llvm.x86.sse2.pause()"""
_ARM = """
declare void @llvm.aarch64.isb(i32)
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)"""

#: MXCSR with round to nearest, subnormals kept and all exceptions masked.
_IEEE_MXCSR = 0x1F80


def print_runtime(target: Target) -> str:
    functions = [_work(target), _locate(), _tile(), _span(), _move(), _fold(), _finish()]
    functions += map(transposing.in_squares, transposing.WIDTHS)
    platform = _X86 if target.is_x86 else _ARM if target.is_arm else ""
    parts = [*scheduler.definitions(target), *functions, _DECLARATIONS, platform, target.attributes]
    return "\n".join(map(str, parts))


def stack_bytes(job: Job) -> int:
    """What ``work`` puts on a thread's stack: buffers, and each operand's padding and tables."""
    size: int = job.scratch + job.operands * (SLACK + 256)
    return size


class _State(ctypes.Structure):
    """One thread's state. All but the first two fields are addresses of arrays on its stack."""

    _fields_ = (
        *words("job call scratch pads origins pointers staged_from staged_count"),
        ("extents", ctypes.c_int64 * TILE_RANK),
    )


def _state(f: Function) -> tuple[Record, Record]:
    state = Record(_State, f.parameters[0])
    return state, Record(Job, state.job)


def _volume(extents: Word) -> Word:
    return extents[0] * extents[1] * extents[2]


def _packed(f: Function, extents: Word, size: Word) -> Word:
    """The strides of a tile in a buffer."""
    strides = f.stack(8 * TILE_RANK)
    strides[0], strides[1], strides[2] = size * extents[2] * extents[1], size * extents[2], size
    return strides


@contextlib.contextmanager
def _ieee_mode(f: Function, target: Target) -> Iterator[None]:
    """Another library may have left flush-to-zero on, and threads inherit it."""
    if target.is_x86:
        saved, wanted = f.allocate("i32"), f.allocate("i32")
        f.emit(f"call void @llvm.x86.sse.stmxcsr(ptr {saved})")
        f.emit(f"store i32 {_IEEE_MXCSR}, ptr {wanted}")
        f.emit(f"call void @llvm.x86.sse.ldmxcsr(ptr {wanted})")
        yield
        f.emit("call void @llvm.x86.sse.sfence()")  # non-temporal stores are weakly ordered
        f.emit(f"call void @llvm.x86.sse.ldmxcsr(ptr {saved})")
    elif target.is_arm:
        before = f.call("llvm.aarch64.get.fpcr")
        f.call("llvm.aarch64.set.fpcr", 0, returns="void")
        yield
        f.call("llvm.aarch64.set.fpcr", before, returns="void")
    else:
        yield


def _work(target: Target) -> Function:
    """One thread: take items until there are none left."""
    f = Function("work", 2)
    workload, member = Record(scheduler.Workload, f.parameters[0]), f.parameters[1]
    job = Record(Job, workload.call[0])
    state = Record(_State, f.stack(ctypes.sizeof(_State)))
    # Two words per operand, because `pointers` goes on with each one's table of windows.
    tables = [f.stack(job.operands * 16) for _ in range(4)]
    buffers = f.stack(job.scratch), f.stack(job.operands * SLACK)
    for index, field in enumerate([job.address, workload.call, *buffers, *tables]):
        state.address[index] = field
    with records(Array, job.arrays, 0, job.operands) as (n, array):
        state.staged_count[n] = state.staged_from[n] = 0
    with _ieee_mode(f, target), scheduler.items(f, workload, member) as item:
        with f.when(job.whole_items):
            f.call(job.kernel, workload.call, item, state.scratch)
        group, part = item // job.parts, item % job.parts
        with records(Array, job.arrays, job.first_sum, job.operands) as (_, array):
            f.call("memset", state.scratch + array.buffer, 0, _volume(job.extents) * 8)
        first = part * job.part_tiles
        with f.loop(first, f.least(first + job.part_tiles, job.group_tiles)) as tile:
            f.call("locate", state.address, group * job.group_tiles + tile)
            f.call("tile", state.address)
        with f.loop(job.first_sum, job.operands) as n:
            f.call("finish", state.address, n, part)
    return f


def _locate() -> Function:
    """Find a tile's extents, and its address in every array."""
    f = Function("locate", 2)
    state, job = _state(f)
    addresses = state.call + 8 + job.uniforms_size
    with records(Array, job.arrays, 0, job.operands) as (n, array):
        state.origins[n] = addresses[array.slot] + array.offset
    for axis in range(TILE_RANK):
        state.extents[axis] = job.extents[axis]
    rest = f.variable(f.parameters[1])
    with f.loop(0, job.outer_rank) as from_inside:
        outer = job.outer_rank - from_inside - 1
        index = rest.get() % job.outer_shape[outer]
        rest.set(rest.get() // job.outer_shape[outer])
        with records(Array, job.arrays, 0, job.operands) as (n, array):
            state.origins[n] = state.origins[n] + index * array.outer_strides[outer]
        for axis in range(TILE_RANK):
            with f.when(outer.equals(job.cut_by[axis])):
                chunk = job.extents[axis]
                state.extents[axis] = f.least(chunk, job.lengths[axis] - index * chunk)
    return f


def _tile() -> Function:
    """Stage a tile's inputs, run the kernel, and put staged outputs in their place."""
    f = Function("tile", 1)
    state, job = _state(f)
    count, extents = _volume(state.extents), f.stack(8 * TILE_RANK)
    with records(Array, job.arrays, 0, job.operands) as (n, array):
        buffer, at = state.scratch + array.buffer, state.origins[n]
        state.pointers[n] = f.choose(array.staged, buffer, at)
        state.pointers[job.operands + n] = array.windows
        stale = at.differs(state.staged_from[n]) | (count > state.staged_count[n]) | job.by_rows
        with f.when(array.staged & (n < job.inputs) & stale):
            packed = _packed(f, array.extents, array.size)
            for axis in range(TILE_RANK):
                extents[axis] = f.least(state.extents[axis], array.extents[axis])
            f.call("move", buffer, packed, at, array.strides, extents, array.size, array.transposer)
            state.staged_from[n], state.staged_count[n] = at, count
    with f.when(job.by_rows.equals(0)):
        f.call("span", state.address, count)
    with f.when(job.by_rows), f.loop(0, state.extents[1]):
        with records(Array, job.arrays, 0, job.inputs) as (n, array):
            size = f.choose(array.staged, 0, state.extents[2] * array.size)
            transposing.prefetch(state.pointers[n] + array.strides[1], size)
        f.call("span", state.address, state.extents[2])
        with records(Array, job.arrays, 0, job.operands) as (n, array):
            pitch = f.choose(array.staged, job.extents[2] * array.size, array.strides[1])
            state.pointers[n] = state.pointers[n] + f.choose(array.windows, 0, pitch)
            table = job.operands + n
            state.pointers[table] = state.pointers[table] + job.extents[2] // job.lanes * 2
    with records(Array, job.arrays, job.inputs, job.first_sum) as (n, array), f.when(array.staged):
        buffer, packed = state.scratch + array.buffer, _packed(f, job.extents, array.size)
        ends = state.origins[n], array.strides, buffer, packed
        f.call("move", *ends, state.extents, array.size, array.transposer)
    return f


def _span() -> Function:
    """Run the kernel on contiguous elements. A tail takes the same code, in padded copies."""
    f = Function("span", 2)
    state, job = _state(f)
    tail = f.parameters[1] & (job.step - 1)
    body, uniforms = f.parameters[1] - tail, state.call + 8
    streaming = f.variable(job.streaming)
    with records(Array, job.arrays, job.inputs, job.first_sum) as (n, array):
        aligned = ((state.pointers[n] & 15) | array.staged).equals(0)
        streaming.set(streaming.get() & aligned)
    # A line that has just been read is in the cache already, so in place nothing is gained.
    with f.when(streaming.get()), f.loop(0, job.inputs) as n:
        streaming.set(streaming.get() & state.pointers[n].differs(state.pointers[job.inputs]))
    with f.when(body):
        f.call(job.kernel, state.pointers, body, uniforms, streaming.get(), returns="void")
    with f.when(tail):
        padded = f.stack(job.operands * 16)
        with records(Array, job.arrays, 0, job.operands) as (n, array):
            start, size = state.pointers[n], array.size
            with f.when(array.windows):
                table = state.pointers[job.operands + n] + body // job.lanes * 2
                padded[n], padded[job.operands + n] = start, table
            with f.when(array.windows.equals(0)):
                padded[n] = state.pads + n * SLACK
                f.call("memset", padded[n], 0, job.step * size)  # leftovers may be slow subnormals
                with f.when((n < job.inputs) | (n >= job.first_sum)):
                    f.call("memcpy", padded[n], start + body * size, tail * size)
        f.call(job.kernel, padded, job.step, uniforms, 0, returns="void")
        with records(Array, job.arrays, job.inputs, job.operands) as (n, array):
            f.call("memcpy", state.pointers[n] + body * array.size, padded[n], tail * array.size)
    return f


def _move() -> Function:
    """Copy a tile between two sets of strides. ``transposer`` is 0, or is that of its ``Array``."""
    f = Function("move", 7)
    to, to_strides, source, strides, extents, size, transposer = f.parameters
    planes, height, columns = (extents[axis] for axis in range(TILE_RANK))
    to_plane, to_row, to_step = (to_strides[axis] for axis in range(TILE_RANK))
    plane_step, row_step, step = (strides[axis] for axis in range(TILE_RANK))
    row_bytes = columns * size

    @contextlib.contextmanager
    def rows(condition: Word) -> Iterator[tuple[Word, Word]]:
        with f.when(condition):
            with f.loop(0, planes) as plane, f.loop(0, height) as row:
                yield (
                    to + plane * to_plane + row * to_row,
                    source + plane * plane_step + row * row_step,
                )
            f.leave()

    with rows(step.equals(size) & to_step.equals(size) & (row_bytes >= 32)) as (there, here):
        f.call("memcpy", there, here, row_bytes)
    inward = row_step.equals(size) & to_step.equals(size)
    with f.when(inward | (to_row.equals(size) & step.equals(size))):
        # A copy out of a buffer is the same transposition, with rows and columns swapped.
        pitches = f.choose(inward, to_row, to_step), f.choose(inward, step, row_step)
        down, along = f.choose(inward, height, columns), f.choose(inward, columns, height)

        def transpose(function: str | Word, condition: Word) -> None:
            with f.when(condition):
                with f.loop(0, planes) as plane:
                    starts = to + plane * to_plane, source + plane * plane_step
                    f.call(function, *starts, *pitches, down, along)
                f.leave()

        transpose(transposer, transposer)
        for width in transposing.WIDTHS:
            lanes = transposing.VECTOR_BYTES // width
            is_broad = (down >= lanes // 2) & (along >= lanes)
            transpose(f"transpose{width}", size.equals(width) & is_broad)
    for width in (4, 2, 8, 1, 16):
        element, lanes = f"i{8 * width}", 64 // width
        vector = f"<{lanes} x {element}>"
        # Only inputs have a stride of 0, so this writes to a buffer, where it may run over.
        with rows(size.equals(width) & step.equals(0)) as (there, here):
            one = f.value(f"insertelement {vector} poison, {element} {here.load(element)}, i64 0")
            splat = f.value(
                f"shufflevector {vector} {one}, {vector} poison, <{lanes} x i32> zeroinitializer"
            )
            with f.loop(0, row_bytes, 64) as offset:
                (there + offset).store(splat, vector)
        with rows(size.equals(width)) as (there, here), f.loop(0, columns) as column:
            (there + column * to_step).store((here + column * step).load(element), element)
    return f


def _fold() -> Function:
    """Add one row of accumulators to its totals: to one of them if ``step`` is 0, else one each."""
    f = Function("fold", 4)
    totals, step, row, columns = f.parameters
    vector, whole = "<8 x double>", columns & -8

    def add_at(address: Word, term: Word, type: str = "double") -> None:
        address.store(f.value(f"fadd {type} {address.load(type)}, {term}"), type)

    with f.when(step):
        with f.loop(0, whole, 8) as n:
            add_at(totals + n * 8, (row + n * 8).load(vector), vector)
        with f.loop(whole, columns) as n:
            add_at(totals + n * 8, (row + n * 8).load("double"))
        f.leave()
    lanes = f.variable("zeroinitializer", vector)
    with f.loop(0, whole, 8) as n:
        lanes.set(f.value(f"fadd {vector} {lanes.get()}, {(row + n * 8).load(vector)}"))
    reduce = "call reassoc double @llvm.vector.reduce.fadd.v8f64"
    total = f.variable(f.value(f"{reduce}(double 0.0, {vector} {lanes.get()})"), "double")
    with f.loop(whole, columns) as n:
        total.set(f.value(f"fadd double {total.get()}, {(row + n * 8).load('double')}"))
    add_at(totals, total.get())
    return f


def _finish() -> Function:
    """End an item for one sum: fold its accumulators, narrow the totals and write them out."""
    f = Function("finish", 3)
    state, job = _state(f)
    _, n, part = f.parameters
    array = Record(Array, job.arrays + n * ctypes.sizeof(Array))
    steps, totals, buffer = (
        job.total_steps,
        state.scratch + job.totals,
        state.scratch + array.buffer,
    )
    filled, kept = f.stack(8 * TILE_RANK), f.stack(8 * TILE_RANK)
    for axis in range(TILE_RANK):
        filled[axis] = f.choose(steps[axis], state.extents[axis], job.extents[axis])
        kept[axis] = f.choose(steps[axis], state.extents[axis], 1)
    padded = (_volume(kept) + (MAX_STEP - 1)) & -MAX_STEP
    f.call("memset", totals, 0, padded * 8)
    with f.loop(0, filled[0]) as plane, f.loop(0, filled[1]) as row:
        start = buffer + (plane * filled[1] + row) * filled[2] * 8
        f.call("fold", totals + (plane * steps[0] + row * steps[1]) * 8, steps[2], start, filled[2])
    pair = f.stack(16)
    pair[0], pair[1] = totals, buffer
    f.call(array.narrow, pair, padded, 0, 0, returns="void")
    target, size = state.origins[n] + part * array.part_stride, array.total_size
    f.call("move", target, array.strides, buffer, _packed(f, kept, size), kept, size, 0)
    return f
