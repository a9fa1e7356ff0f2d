"""The timed sections of the GPU report. Each yields rows."""

import concurrent.futures
import functools
import itertools
import math
import multiprocessing
import os
from collections.abc import Iterator, Sequence

import numpy as np

import cudnn_act as ca
from benchmarks import fusions, timing, workloads
from benchmarks.gpu import contenders
from benchmarks.gpu.bench import LAUNCHES, Array, Bench, Call, Maker, Replay, Row, describe
from benchmarks.timing import FLOOR
from cudnn_act.backends.cuda.backend import BACKEND

FLOAT32 = np.dtype(np.float32)


def _large(bench: Bench, count: int, dtype: np.dtype) -> list[tuple[Array, ...]]:
    return bench.sets(count, (bench.bytes // dtype.itemsize,), dtype)


def _images(
    bench: Bench, count: int, plane: Sequence[int], layout: str, dtype: np.dtype
) -> list[tuple[Array, ...]]:
    c, h, w = plane
    n = math.ceil(bench.bytes / (c * h * w * dtype.itemsize))
    if layout == "NCHW":
        return bench.sets(count, (n, c, h, w), dtype)
    sets = bench.sets(count, (n, h, w, c), dtype)
    return [tuple(array.transpose(0, 3, 1, 2) for array in arrays) for arrays in sets]


def _compile(kind: type[Bench], name: str) -> None:
    with kind() as bench:
        bench.peers.discard("torch")
        for dtype in bench.dtypes:
            x, y, z = (bench.array((64,), dtype) for _ in range(3))
            forward = contenders.forward(bench, name, dtype)
            for who in forward.keys() - {"cuDNN"}:
                forward[who](x, y)()
            contenders.backward(bench, name, dtype)["ours"](x, y, z)()
        bench.verify()


def compile_ahead(bench: Bench) -> Iterator[Row]:
    """Fill the kernel caches on disk from several processes, before any clock runs."""
    workers = 1 if bench.simulated else min(len(os.sched_getaffinity(0)), 12)
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(workers, spawn) as pool:
        jobs = {name: pool.submit(_compile, type(bench), name) for name in bench.names}
        for name, job in jobs.items():
            if error := job.exception():
                yield {"op": name, "errors": {"compiling": describe(error)}}


def bandwidth(bench: Bench) -> Iterator[Row]:
    """A large copy in a graph and outside one, because a driver need not run them alike."""
    copies = bench.copies(2 * bench.bytes)
    plain = Replay(lambda: [copy() for copy in copies * LAUNCHES], len(copies) * LAUNCHES, [])
    replays = {"copy": bench.capture(copies), "copy outside a graph": plain}
    seconds = {name: bench.seconds(replay) for name, replay in replays.items()}
    yield {"bytes": 2 * bench.bytes, "seconds": seconds}


def activations(bench: Bench) -> Iterator[Row]:
    for dtype in bench.dtypes:
        sets = _large(bench, 2, dtype)
        for name in bench.names:
            timed = bench.race(contenders.forward(bench, name, dtype), sets, 2 * bench.bytes)
            yield {"op": name, "dtype": dtype.name, **timed}


def gradients(bench: Bench) -> Iterator[Row]:
    for dtype in bench.dtypes:
        sets = _large(bench, 3, dtype)
        for name in bench.names:
            timed = bench.race(contenders.backward(bench, name, dtype), sets, 3 * bench.bytes)
            yield {"op": name, "dtype": dtype.name, **timed}


def channels(bench: Bench) -> Iterator[Row]:
    cases = {
        "scale_shift": (contenders.scale_shift, 2),
        "prelu": (contenders.prelu, 2),
        "scale_shift gradients": (contenders.scale_shift_gradients, 3),
    }
    for dtype, (name, (makers, count)) in itertools.product(bench.dtypes, cases.items()):
        for plane, layout in itertools.product(bench.planes, ("NCHW", "NHWC")):
            images, w = _images(bench, count, plane, layout, dtype), bench.array(plane[:1], dtype)
            sets = [(w, *arrays) for arrays in images]
            timed = bench.race(makers(bench), sets, count * images[0][0].nbytes)
            shape = f"{'x'.join(map(str, plane))} {layout}"
            yield {"op": name, "shape": shape, "dtype": dtype.name, **timed}


def sizes(bench: Bench) -> Iterator[Row]:
    memory = bench.cupy.cuda.runtime.getDeviceProperties(0)["totalGlobalMem"]
    for size in bench.sizes:
        if 8 * size < memory:
            bench.cupy.get_default_memory_pool().free_all_blocks()
            sets = bench.sets(2, (size // 4,), FLOAT32)
            timed = bench.race(contenders.forward(bench, "elu", FLOAT32), sets, 2 * size)
            yield {"op": "elu", "shape": f"{size // 4:,}", "dtype": "float32", **timed}


def call_cost(bench: Bench) -> Iterator[Row]:
    """The host's time for a call on 64 elements."""
    x, y = (bench.array((64,), FLOAT32) for _ in range(2))
    calls = {"ours": lambda: ca.elu(x, out=y, backend="cuda")}
    for name, make in contenders.forward(bench, "elu", FLOAT32).items():
        calls[f"{name}, plan()" if name in ("ours", "cuDNN") else name] = make(x, y)
    yield {"seconds": timing.race(calls, rounds=2 * bench.rounds + 1)}


def _tuned(op: ca.Op, **changes: int) -> Maker:
    def make(x: Array, y: Array) -> Call:
        default = BACKEND.tuning
        BACKEND.tuning = default._replace(**changes)
        op._operation.forget()
        try:
            return op.bind(x, out=y, backend="cuda")
        finally:
            BACKEND.tuning = default
            op._operation.forget()

    return make


def tuning(bench: Bench) -> Iterator[Row]:
    """Each launch parameter in turn. The defaults run twice, which shows the noise."""
    api = bench.cupy.cuda.runtime
    processors = api.deviceGetAttribute(api.cudaDevAttrMultiProcessorCount, 0)
    choices = {
        "block": (128, 512),
        "vectors": (1, 2, 8),
        "resident": (512, 2048),
        "grid": (processors * 8, processors * 32),
        "streaming": (True,),
    }
    for op, dtype in zip((ca.celu, ca.gelu), bench.dtypes, strict=False):
        makers = {"ours": _tuned(op), "defaults again": _tuned(op)}
        for field, values in choices.items():
            makers |= {f"{field}={value}": _tuned(op, **{field: value}) for value in values}
        timed = bench.race(makers, _large(bench, 2, dtype), 2 * bench.bytes)
        yield {"op": op.__name__, "dtype": dtype.name, **timed}


def _fused_arrays(bench: Bench, case: fusions.Case) -> list[Array]:
    """Its arguments and its result."""
    dtype, first = bench.dtypes[-1], case.arrays[0]
    batch = math.ceil(bench.bytes / (math.prod(first.shape[1:]) * dtype.itemsize))
    arrays = [
        each.made(batch, functools.partial(bench.tiled, block=block))
        for each, block in zip(case.arrays, fusions.samples(case, dtype), strict=True)
    ]
    return [*arrays, case.op(*arrays)]


def _moved(*arrays: Array) -> int:
    return sum(array.nbytes for array in arrays)


def fused(bench: Bench) -> Iterator[Row]:
    for case in bench.fusions:
        arrays = _fused_arrays(bench, case)
        # A value that is near a tie may round to the next float8, an eighth away.
        slack = 5 if arrays[-1].dtype.itemsize == 1 else 1
        floor = 1e-6 if case.op is ca.softmax else FLOOR  # most of its results are tiny
        timed = bench.race(contenders.fused(bench, case), [arrays], _moved(*arrays), slack, floor)
        yield {"op": case.name, "dtype": arrays[0].dtype.name, **timed}


def fused_gradients(bench: Bench) -> Iterator[Row]:
    for case in filter(lambda case: case.wrt, bench.fusions):
        *given, y = _fused_arrays(bench, case)
        y.data.copy_from_device_async(given[0].data, y.nbytes)  # as dy
        arrays = [*given, y, bench.cupy.empty_like(given[0])]
        moved = _moved(given[0], *arrays[-2:])
        # torch's gradients are sums of products, each of which it rounds to 16 bits.
        timed = bench.race(contenders.fused_gradients(bench, case), [arrays], moved, 5)
        yield {"op": case.name, "dtype": y.dtype.name, **timed}


def against_torch_compile(bench: Bench) -> Iterator[Row]:
    """Only the common activations, because each row costs torch seconds of compiling."""
    names = [name for name in workloads.COMMON if name in bench.names and "torch" in bench.peers]
    for dtype in bench.dtypes:
        sets = _large(bench, 2, dtype)
        for name in names:
            timed = bench.race(contenders.compiled_forward(bench, name), sets, 2 * bench.bytes)
            yield {"op": name, "dtype": dtype.name, **timed}
