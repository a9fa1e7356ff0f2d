"""Timing several contenders against each other."""

import statistics
import time
from typing import Any

import numpy as np

#: The difference that `agrees` allows near 0.
FLOOR = 0.05


def race(contenders, rounds=7, seconds=0.01):
    """Median seconds per call, by name. Rounds are shuffled, so that drift hits all alike."""
    contenders = {name: run for name, run in contenders.items() if run is not None}
    repeats = {}
    for name, run in contenders.items():
        run(), run()  # the first call compiles a kernel, and the second is written down for replay
        repeats[name] = max(1, int(seconds / _per_call(run, 1)))
    times = {name: [] for name in contenders}
    order, rng = list(contenders.items()), np.random.default_rng(0)
    for _ in range(rounds):
        rng.shuffle(order)
        for name, run in order:
            if repeats[name] > 1:
                run()  # or it would pay for what the contender before it did to the caches
            times[name].append(_per_call(run, repeats[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def _per_call(run, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def random(shape, dtype=np.float32, seed=0):
    """Normal data with a standard deviation of 2, aligned to 64 bytes as torch's tensors are."""
    count, dtype = int(np.prod(shape)), np.dtype(dtype)
    memory = np.empty(count * dtype.itemsize + 64, np.uint8)
    array = memory[-memory.ctypes.data % 64 :][: count * dtype.itemsize].view(dtype)
    block = (2 * np.random.default_rng(seed).standard_normal(min(count, 1 << 20))).astype(dtype)
    for start in range(0, count, block.size):
        array[start : start + block.size] = block[: count - start]
    return array.reshape(shape)


def agrees(got: Any, want: Any, slack: int = 1, floor: float = FLOOR) -> Any:
    """Where two NumPy or CuPy arrays are close. NaN is close to nothing.

    Peers are loose in the tails, so this only makes sure that both compute the same function.
    """
    return abs(got - want) <= slack * (floor + 0.03 * abs(want))


def assert_agrees(name, got, want):
    got, want = (np.asarray(a).reshape(-1)[:65536].astype(np.float64) for a in (got, want))
    assert agrees(got, want).all(), f"{name} gives other results"
