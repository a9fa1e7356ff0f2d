"""The CPU's threads: straight after a matrix product beside torch, and with NumPy alone.

Each section runs in a new process, in which no thread count has been set. That of the second never
imports torch, whose OpenMP team would take the place of the pool.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import cudnn_act as ca
from benchmarks import peers, workloads
from benchmarks.timing import assert_agrees, race, random

Row = dict[str, Any]

COUNTS = tuple(1 << n for n in range(18, 24))
#: The shape of ``W``. ``h`` has as many rows as give the product its count of elements.
DEPTH, WIDTH = 128, 1024


def after_matmul(*options: str) -> Iterator[Row]:
    """The time of the activation alone in ``f(h @ W)``, in float32. ``count`` is its elements.

    torch has its default settings, and both sides allocate their result.
    """
    return _in_a_new_process("after_matmul", *options)


def numpy_threads(*options: str) -> Iterator[Row]:
    """``celu`` into a given float32 array, on one thread and on two of the library's own pool."""
    return _in_a_new_process("numpy_threads", *options)


SECTIONS = (after_matmul, numpy_threads)


def _in_a_new_process(*arguments: str) -> Iterator[Row]:
    command = [sys.executable, "-m", "benchmarks.threads", *arguments]
    lines = subprocess.check_output(command, cwd=Path(__file__).parent.parent).splitlines()
    return map(json.loads, lines)


def _after_matmul(counts: Sequence[int], rounds: int) -> Iterator[Row]:
    import torch

    weights = torch.from_numpy(random((DEPTH, WIDTH), seed=1)) / (2 * DEPTH**0.5)
    for count in counts:
        h = torch.from_numpy(random((count // WIDTH, DEPTH)))
        product = functools.partial(torch.matmul, h, weights)
        for name in workloads.COMMON:
            op, parameters = workloads.ours(name)
            contenders = {
                "ours": lambda x, op=op, parameters=parameters: op(x, *parameters),
                "torch": peers.torch_function(name),
            }
            assert_agrees(name, *(activate(product()) for activate in contenders.values()))
            seconds = _race_after(product, contenders, rounds)
            yield {
                "op": name,
                "count": count,
                "threads": torch.get_num_threads(),
                "seconds": seconds,
            }


def _race_after(
    product: Callable[[], Any], contenders: dict[str, Callable[[Any], Any]], rounds: int
) -> dict[str, float]:
    """Median seconds by name. Each timed call follows an untimed product, and takes its result."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order, rng = list(contenders.items()), np.random.default_rng(0)
    for _ in range(rounds):
        rng.shuffle(order)
        for name, activate in order:
            x = product()
            start = time.perf_counter()
            y = activate(x)
            times[name].append(time.perf_counter() - start)
            del x, y
    return {name: statistics.median(values) for name, values in times.items()}


def _numpy_threads(counts: Sequence[int], rounds: int) -> Iterator[Row]:
    def celu(threads: int, x: Any, out: Any) -> None:
        ca.set_num_threads(threads)
        ca.celu(x, out=out)

    for count in counts:
        arrays = random(count), random(count)
        contenders = {"one": functools.partial(celu, 1, *arrays)}
        contenders["two"] = functools.partial(celu, 2, *arrays)
        yield {"count": count, "seconds": race(contenders, rounds, seconds=0.005)}
    assert "torch" not in sys.modules


def main() -> None:
    measures = {"after_matmul": _after_matmul, "numpy_threads": _numpy_threads}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=measures)
    parser.add_argument("--counts", type=int, nargs="+", default=COUNTS, help="of elements")
    parser.add_argument("--rounds", type=int, default=41)
    arguments = parser.parse_args()
    for row in measures[arguments.section](arguments.counts, arguments.rounds):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
