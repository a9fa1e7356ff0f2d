"""Timing several contenders against each other."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

#: The difference that `agrees` allows near 0.
FLOOR = 0.05


def race(contenders, rounds=7, seconds=0.01, *, is_warm=False):
    """Median seconds per call, by name. Rounds are shuffled, so that drift hits all alike.

    ``is_warm`` says that each has run already, and takes long enough to be timed in one call.
    """
    contenders = {name: run for name, run in contenders.items() if run is not None}
    repeats = dict.fromkeys(contenders, 1)
    for name, run in () if is_warm else contenders.items():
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


def in_a_new_process(module: str, *arguments: str) -> float:
    """The number that a module prints when it is run with empty caches."""
    with tempfile.TemporaryDirectory() as folder:
        caches = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "CUDNN_ACT_CACHE_DIR")
        printed = subprocess.check_output(
            [sys.executable, "-m", module, *arguments],
            env=os.environ | dict.fromkeys(caches, folder),
            cwd=Path(__file__).parent.parent,
        )
    return float(printed)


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
