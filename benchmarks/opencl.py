"""Activations on an OpenCL device, beside pyopencl's ElementwiseKernel and a buffer copy.

Run it as ``python -m benchmarks.opencl``. ``PYOPENCL_CTX`` picks the device.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array
from pyopencl.elementwise import ElementwiseKernel

import cudnn_act as ca

#: Each activation at its default parameters, as one would write it with OpenCL's built-ins.
PEERS = {
    "identity": "v",
    "relu": "fmax(v, 0.0f)",
    "clipped_relu": "clamp(v, 0.0f, 6.0f)",
    "relu6": "clamp(v, 0.0f, 6.0f)",
    "clip": "clamp(v, -INFINITY, INFINITY)",
    "leaky_relu": "v > 0 ? v : 0.01f * v",
    "thresholded_relu": "v > 1 ? v : 0.0f",
    "shrink": "fabs(v) > 0.5f ? v : 0.0f",
    "hardsigmoid": "clamp(0.2f * v + 0.5f, 0.0f, 1.0f)",
    "hardswish": "v * clamp(v + 3, 0.0f, 6.0f) / 6",
    "elu": "v > 0 ? v : expm1(v)",
    "celu": "v > 0 ? v : expm1(v)",
    "selu": "1.050701f * (v > 0 ? v : 1.6732632f * expm1(v))",
    "sigmoid": "1 / (1 + exp(-v))",
    "tanh": "tanh(v)",
    "softplus": "log1p(exp(v))",
    "logsigmoid": "-log1p(exp(-v))",
    "softsign": "v / (1 + fabs(v))",
    "silu": "v / (1 + exp(-v))",
    "swish": "v / (1 + exp(-v))",
    "gelu": "0.5f * v * (1 + erf(v * M_SQRT1_2_F))",
    "gelu_tanh": "0.5f * v * (1 + tanh(0.7978846f * (v + 0.044715f * v * v * v)))",
    "mish": "v * tanh(log1p(exp(v)))",
}


@functools.cache
def _queue() -> Any:
    return cl.CommandQueue(cl.create_some_context(interactive=False))


def _medians(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The calls take turns, so that a change in the machine's load reaches all of them."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            _queue().finish()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def _measure(name: str, host: Any, x: Any, y: Any, rounds: int) -> dict[str, float]:
    op = (
        functools.partial(ca.gelu, approximate="tanh") if name == "gelu_tanh" else getattr(ca, name)
    )
    peer = ElementwiseKernel(
        x.context, "const float* x, float* y", f"const float v = x[i]; y[i] = {PEERS[name]}"
    )
    calls: dict[str, Callable[[], object]] = {
        "ours": lambda: op(x, out=y),
        "elementwise": lambda: peer(x, y),
        "copy": lambda: cl.enqueue_copy(x.queue, y.data, x.data),
    }
    expected = op(host)
    for who, call in calls.items():
        y.fill(np.nan)
        call()
        if not np.allclose(y.get(), host if who == "copy" else expected, rtol=1e-5, atol=1e-5):
            raise AssertionError(f"{name}: the result of {who!r} is wrong")
    return _medians(calls, rounds)


def run(size: int = 1 << 25, rounds: int = 5, names: Any = PEERS) -> list[dict[str, Any]]:
    """Per activation, the median seconds of ``ours``, ``elementwise`` and ``copy`` on float32."""
    queue = _queue()
    host = np.random.default_rng(0).standard_normal(size, np.float32) * 2
    x = cl.array.to_device(queue, host)
    y = cl.array.empty_like(x)
    setting = {
        "size": size,
        "device": f"{queue.device.name.strip()} ({queue.device.platform.name.strip()})",
        "cpu_device": bool(queue.device.type & cl.device_type.CPU),
    }
    return [{"name": name, **_measure(name, host, x, y, rounds), **setting} for name in names]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="activation", help="the default is all")
    parser.add_argument("--size", type=int, default=1 << 25, help="float32 elements")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in PEERS]:
        parser.error(f"there is no activation {unknown[0]!r}; choose from {', '.join(PEERS)}")
    if min(options.size, options.rounds) < 1:
        parser.error("--size and --rounds must be at least 1")
    rows = run(options.size, options.rounds, options.names or PEERS)
    kind = ", a CPU device" if rows[0]["cpu_device"] else ""
    print(f"{options.size:,} float32 on {rows[0]['device']}{kind}\n")
    print("| Activation | Ours, ms | ElementwiseKernel, ms | Copy, ms | Speed-up | Of a copy |")
    print("|---|--:|--:|--:|--:|--:|")
    for row in rows:
        ours, peer, copy = (1e3 * row[key] for key in ("ours", "elementwise", "copy"))
        print(
            f"| {row['name']} | {ours:.2f} | {peer:.2f} | {copy:.2f} "
            f"| {peer / ours:.1f}x | {copy / ours:.0%} |"
        )


if __name__ == "__main__":
    main()
