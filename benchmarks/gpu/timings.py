"""The timed sections of the GPU report. Each yields rows."""

import concurrent.futures
import functools
import itertools
import math
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence

import numpy as np

import cudnn_act as ca
from benchmarks import fusions, timing
from benchmarks.gpu import contenders
from benchmarks.gpu.bench import LAUNCHES, Array, Bench, Maker, Replay, Row, Section, describe
from benchmarks.timing import FLOOR

FLOAT32 = np.dtype(np.float32)


def large(bench: Bench, count: int, dtype: np.dtype) -> list[tuple[Array, ...]]:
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


def _compile(kind: type[Bench], sections: Sequence[Section], share: slice) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the other cores have workers of their own
    with kind() as bench:
        if bench.simulated:  # where torch compiles nothing, and takes long to import
            bench.peers.clear()
        own = bench.but(rounds=0, names=bench.names[share], fusions=bench.fusions[share])
        for section in sections:
            for _ in section(own):
                bench.cupy.get_default_memory_pool().free_all_blocks()
        bench.verify()


def _compile_ahead(bench: Bench, *sections: Section) -> Iterator[Row]:
    """Fill every contender's kernel cache on disk from several processes, before any clock runs."""
    count, spawn = bench.workers, multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(count, spawn) as pool:
        shares = (slice(first, None, count) for first in range(count))
        for job in [pool.submit(_compile, type(bench), sections, share) for share in shares]:
            if error := job.exception():
                yield {"errors": {"compiling": describe(error)}}


def compile_activations(bench: Bench) -> Iterator[Row]:
    return _compile_ahead(bench, activations, gradients)


def compile_fusions(bench: Bench) -> Iterator[Row]:
    return _compile_ahead(bench, fused_gradients, fused)


def bandwidth(bench: Bench) -> Iterator[Row]:
    """A large copy in a graph and outside one, because a driver need not run them alike."""
    copies = bench.copies(2 * bench.bytes)
    plain = Replay(lambda: [copy() for copy in copies * LAUNCHES], len(copies) * LAUNCHES, [])
    replays = {"copy": bench.capture(copies), "copy outside a graph": plain}
    seconds = {name: bench.seconds(replay) for name, replay in replays.items()}
    yield {"bytes": 2 * bench.bytes, "seconds": seconds}


def activations(bench: Bench) -> Iterator[Row]:
    for dtype in bench.dtypes:
        sets = large(bench, 2, dtype)
        for name in bench.names:
            timed = bench.race(contenders.forward(bench, name, dtype), sets, 2 * bench.bytes)
            yield {"op": name, "dtype": dtype.name, **timed}


def gradients(bench: Bench) -> Iterator[Row]:
    for dtype in bench.dtypes:
        sets = large(bench, 3, dtype)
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
    bench = bench.without_inductor()
    memory = bench.cupy.cuda.runtime.getDeviceProperties(0)["totalGlobalMem"]
    for size in bench.sizes:
        if 8 * size < memory:
            bench.cupy.get_default_memory_pool().free_all_blocks()
            sets = bench.sets(2, (size // 4,), FLOAT32)
            timed = bench.race(contenders.forward(bench, "elu", FLOAT32), sets, 2 * size)
            yield {"op": "elu", "shape": f"{size // 4:,}", "dtype": "float32", **timed}


def call_cost(bench: Bench) -> Iterator[Row]:
    """The host's time for a call on 64 elements."""
    bench = bench.without_inductor()
    x, y = (bench.array((64,), FLOAT32) for _ in range(2))
    calls = {"ours": lambda: ca.elu(x, out=y, backend="cuda")}
    for name, make in contenders.forward(bench, "elu", FLOAT32).items():
        calls[f"{name}, plan()" if name in ("ours", "cuDNN") else name] = make(x, y)
    yield {"seconds": timing.race(calls, rounds=2 * bench.rounds + 1)}


def _fused_sets(bench: Bench, case: fusions.Case, backward: bool) -> tuple[list[list[Array]], int]:
    """A rotation of arrays for the case's contenders, and the bytes that a call must move."""
    dtype, first = bench.dtypes[-1], case.arrays[0]
    batch = case.batch or math.ceil(bench.bytes / (math.prod(first.shape[1:]) * dtype.itemsize))
    blocks = list(fusions.samples(case, dtype))

    def arrays() -> list[Array]:
        given = [
            each.made(batch, functools.partial(bench.tiled, block=block))
            for each, block in zip(case.arrays, blocks, strict=True)
        ]
        results = contenders.as_tuple(case.op(*given))
        if not backward:
            return [*given, *results]
        for dy in results:  # unlike x, because a norm's gradient along its own input is 0
            values = bench.tiled((dy.size,), blocks[0][::-1].copy())
            dy.data.copy_from_device_async(values.data, dy.nbytes)
        return [*given, *results, bench.cupy.empty_like(given[0])]

    sets, count = [arrays()], len(case.arrays)
    unread = sets[0][count - case.unread : count] if backward else []
    moved = sum(array.nbytes for array in sets[0]) - sum(array.nbytes for array in unread)
    return sets + [arrays() for _ in range(bench.rotation(moved) - 1)], moved


def race_fused(
    bench: Bench,
    case: fusions.Case,
    backward: bool,
    vary: Callable[[dict[str, Maker]], dict[str, Maker]] = dict,
) -> Row:
    """One pass of a case. `vary` may turn its usual contenders into others."""
    sets, moved = _fused_sets(bench, case, backward)
    if backward:
        # torch's gradients are sums of products, each of which it rounds to 16 bits.
        makers, slack, floor = contenders.fused_gradients(bench, case), 5, FLOOR
    else:
        makers = contenders.fused(bench, case, len(sets[0]) - len(case.arrays))
        # A value that is near a tie may round to the next float8, an eighth away.
        slack = 5 if sets[0][-1].dtype.itemsize == 1 else 1
        floor = 1e-6 if case.op is ca.softmax else FLOOR  # most of its results are tiny
    timed = bench.race(vary(makers), sets, moved, slack, floor)
    return {"op": case.name, "dtype": sets[0][0].dtype.name, **timed}


def fused(bench: Bench) -> Iterator[Row]:
    return (race_fused(bench, case, backward=False) for case in bench.fusions)


def fused_gradients(bench: Bench) -> Iterator[Row]:
    return (race_fused(bench, case, backward=True) for case in bench.fusions if case.wrt)
