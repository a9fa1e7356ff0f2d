"""Checking and timing several contenders on a GPU.

Each contender's launches are captured in a CUDA graph, so that the events around a replay time the
GPU and not the host. The launches rotate through enough arrays that none is found in the L2 cache.
A time is the median of five replays, and a rate counts the bytes read and written. Before the
timing, every output is filled with NaN, the graph is replayed, and all elements are compared.
"""

import contextlib
import copy
import functools
import importlib.util
import math
import os
import statistics
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import cudnn_act as ca
from benchmarks import workloads
from benchmarks.fusions import Case, every_case, model_sized_cases
from benchmarks.timing import FLOOR, agrees, random
from testkit.rigs import CudaRig

#: A CuPy array, or a torch tensor where a peer made it.
Array = Any
#: Launches the work and returns its result.
Call = Callable[[], Array]
#: Turns one set of arrays into a call on them.
Maker = Callable[..., Call]
#: One line of the report. Anything under the key "errors" fails its stage.
Row = dict[str, Any]
#: A part of a stage of the report.
Section = Callable[["Bench"], Iterable[Row]]

LAUNCHES = 8
#: Elements that are compared at a time, which bounds the memory for temporaries.
_COMPARED = 1 << 26


class Replay(NamedTuple):
    run: Callable[[], object]
    launches: int
    #: What a run writes, for each set of arrays.
    results: list[Array]


class WrongResultError(Exception):
    """A contender left elements unwritten, or disagrees with the first."""


def describe(error: BaseException) -> str:
    """An error and where it was raised, in one line."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())[:260]
    return f"{type(error).__name__}: {message} ({Path(frame.filename).name}:{frame.lineno})"


@functools.lru_cache(maxsize=32)
def sample(count: int, dtype: np.dtype, seed: int = 0) -> np.ndarray:
    """Normal data without the activations' kinks, where libraries differ about the gradient."""
    data = random(count, dtype, seed)
    data[np.isin(abs(data.astype(np.float32)), (0, 0.5, 1, 3, 6))] = 0.75
    return data


class Bench:
    """The GPU, and how much to measure on it. Inside `with`, all work goes to one stream."""

    simulated = False
    #: The size of a large array.
    bytes = 256 << 20
    #: The sizes of the sweep, in bytes.
    sizes: Sequence[int] = tuple(1 << n for n in range(16, 33, 2))
    names: Sequence[str] = workloads.WITH_PEERS
    dtypes: Sequence[np.dtype] = tuple(map(np.dtype, (np.float32, np.float16, ml_dtypes.bfloat16)))
    planes: Sequence[tuple[int, int, int]] = workloads.RESNET50
    fusions: Sequence[Case] = (*model_sized_cases(), *every_case(workloads.COMMON))
    #: The width of the blocks of whole programs.
    hidden = 1024
    #: The models whose training steps are measured, and the size of their batch.
    models: Sequence[str] = ("Llama", "GPT-2", "ViT", "ResNet", "MobileNetV2")
    batch = 128
    #: How often each contender is timed. With 0, a race only compiles its contenders.
    rounds = 5
    torch_device, torch_compiler = "cuda", "inductor"

    def __init__(self) -> None:
        self.rig = CudaRig()
        self.cupy = self.rig.cupy
        self.stream = self.cupy.cuda.Stream(non_blocking=True)
        api = self.cupy.cuda.runtime
        self.l2_bytes = api.deviceGetAttribute(api.cudaDevAttrL2CacheSize, 0)
        #: The other libraries that can be timed here.
        self.peers = {"CuPy"}
        if importlib.util.find_spec("torch"):
            self.peers |= {"torch", "torch.compile"}
        self._entered = contextlib.ExitStack()

    def __enter__(self) -> "Bench":
        self._entered.enter_context(self.stream)
        return self

    def __exit__(self, *exception: object) -> None:
        self._entered.close()

    def but(self, **changes: object) -> "Bench":
        """A bench on the same stream that measures something else, such as fewer `names`."""
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def without_inductor(self) -> "Bench":
        return self.but(peers=self.peers - {"torch.compile"})

    @property
    def workers(self) -> int:
        """How many processes may compile at once. Each holds a few large arrays on the GPU."""
        memory = self.cupy.cuda.runtime.getDeviceProperties(0)["totalGlobalMem"]
        return max(1, min(len(os.sched_getaffinity(0)), memory // (24 * self.bytes)))

    @functools.cached_property
    def _torch(self) -> Any:
        """torch, with our stream as its current one. It takes seconds to import."""
        import torch

        self._entered.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(self.stream.ptr)))
        return torch

    def tensor(self, array: Array) -> Array:
        """A tensor over the same memory."""
        if array.dtype.itemsize == 1:  # CuPy may not export float8
            return self._torch.from_dlpack(array.view(np.uint8)).view(
                getattr(self._torch, array.dtype.name)
            )
        return self._torch.from_dlpack(array)

    def floats(self, result: Array) -> Array:
        """A float32 copy that NumPy's operators work on."""
        if not isinstance(result, self.cupy.ndarray):
            result = self.cupy.from_dlpack(result.detach().float())
        return (
            ca.dequantize(result, 1.0) if result.dtype.itemsize == 1 else result.astype(np.float32)
        )

    def verify(self) -> None:
        """Finish all work, and raise if any of it failed."""
        self.cupy.cuda.runtime.deviceSynchronize()

    def expect_refusal(self) -> None:
        """Note that cuDNN has just refused a call that it was free to refuse."""

    def tiled(self, shape: Sequence[int], block: np.ndarray) -> Array:
        """`block`, repeated on the device by plain copies."""
        array, source = self.cupy.empty(shape, block.dtype), self.rig.put(block)
        for start in range(0, array.nbytes, source.nbytes):
            size = min(source.nbytes, array.nbytes - start)
            (array.data + start).copy_from_device_async(source.data, size)
        return array

    def array(self, shape: Sequence[int], dtype: np.dtype, seed: int = 0) -> Array:
        # An odd period, so that a result that lands in the wrong tile differs.
        return self.tiled(shape, sample(min(math.prod(shape), (1 << 20) + 1), dtype, seed))

    def rotation(self, moved: int) -> int:
        """How many sets of arrays fill the L2 cache four times, if a call moves `moved` bytes."""
        return max(1, math.ceil(4 * self.l2_bytes / moved))

    def sets(self, count: int, shape: Sequence[int], dtype: np.dtype) -> list[tuple[Array, ...]]:
        """A rotation of sets of `count` arrays each."""
        turns = self.rotation(count * math.prod(shape) * dtype.itemsize)
        stacks = [self.array((turns, *shape), dtype, seed) for seed in range(count)]
        return [tuple(stack[turn] for stack in stacks) for turn in range(turns)]

    def poison(self, result: Array) -> None:
        """Fill a dense result with NaN."""
        if isinstance(result, self.cupy.ndarray):
            result.data.memset_async(0xFF, result.nbytes)
        else:
            result.detach().fill_(math.nan)

    def capture(self, calls: Sequence[Call]) -> Replay:
        # CuPy captures in relaxed mode, in which torch's allocator may go on working as usual.
        turns = math.ceil(LAUNCHES / len(calls))
        self.stream.begin_capture()
        try:
            for _ in range(turns):
                results = [call() for call in calls]
        finally:
            graph = self.stream.end_capture()
        return Replay(functools.partial(graph.launch, self.stream), turns * len(calls), results)

    def copies(self, moved: int) -> list[Call]:
        """A rotation of plain copies with the same traffic."""

        def move(source: Array, target: Array) -> Array:
            target.data.copy_from_device_async(source.data, source.nbytes)
            return target

        sets = self.sets(2, (moved // 8,), np.dtype(np.float32))
        return [functools.partial(move, *pair) for pair in sets]

    def seconds(self, replay: Replay) -> float:
        """The time of one launch."""
        start, stop = self.cupy.cuda.Event(), self.cupy.cuda.Event()
        replay.run()  # so that the host is ahead of the GPU when the clock starts
        start.record()
        replay.run()
        stop.record()
        stop.synchronize()
        return self.cupy.cuda.get_elapsed_time(start, stop) / 1e3 / replay.launches

    def race(
        self,
        makers: Mapping[str, Maker],
        sets: Sequence[Sequence[Array]],
        moved: int,
        slack: int = 1,
        floor: float = FLOOR,
    ) -> Row:
        """Time the contenders whose results are right, and a copy. The first is the reference.

        `moved` is the traffic of one call in bytes. A contender that fails is recorded with its
        error, and the others go on. `slack` and `floor` are those of `agrees`.
        """
        errors: dict[str, str] = {}

        @contextlib.contextmanager
        def blaming(name: str) -> Iterator[None]:
            try:
                yield
            except Exception as error:
                errors[name] = describe(error)
                try:
                    self.stream.synchronize()
                except RuntimeError:
                    raise RuntimeError(f"{name} faulted on the GPU: {errors[name]}") from error

        # All compile and warm up before any is captured: a graph keeps using the temporaries that
        # torch's allocator counts as free, so nothing may release or keep those afterwards.
        ready = {}
        for name, make in makers.items():
            with blaming(name):
                calls = [make(*arrays) for arrays in sets]
                calls[0]()
                self.stream.synchronize()
                ready[name] = calls
        if not self.rounds:
            return {}
        replays, wanted = {}, None
        for name, calls in ready.items():
            with blaming(name):
                wanted = self._check(replay := self.capture(calls), wanted, slack, floor)
                replays[name] = replay
        copies = self.copies(moved)
        replays["copy"] = self.capture(copies)
        samples: dict[str, list[float]] = {name: [] for name in replays}
        for _ in range(self.rounds):
            for name, replay in replays.items():
                samples[name].append(self.seconds(replay))
        seconds = {name: statistics.median(values) for name, values in samples.items()}
        return {"bytes": moved, "seconds": seconds, **({"errors": errors} if errors else {})}

    def _check(
        self, replay: Replay, wanted: list[Array] | None, slack: int, floor: float
    ) -> list[Array]:
        """Replay into poisoned results, and compare every element. Returns the reference."""
        for result in replay.results:
            self.poison(result)
        replay.run()
        wanted = wanted or [self.floats(result) for result in replay.results]
        for result, want in zip(replay.results, wanted, strict=True):
            step, wrong = max(1, _COMPARED * len(want) // want.size), 0
            for part in (slice(start, start + step) for start in range(0, len(want), step)):
                wrong += int((~agrees(self.floats(result[part]), want[part], slack, floor)).sum())
            if wrong:
                raise WrongResultError(f"{wrong} of {want.size} results are unwritten or differ")
        return wanted
