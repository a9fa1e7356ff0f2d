"""A decomposed tanh GELU and a residual add: ``Backend`` against onnxruntime, on the CPU.

Run ``python -m benchmarks.onnx_graph``. onnxruntime has all its graph optimisations on, and both
sides return a new array from each run.
"""

import argparse
import functools
import os
import statistics
import time

import numpy as np
import onnx.parser
import onnxruntime

import cudnn_act as ca
from cudnn_act.onnx import Backend

GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
block (float[N] x, float[N] skip) => (float[N] y)
<float three = {3}, float cubic = {0.044715}, float linear = {0.7978846},
 float one = {1}, float half = {0.5}>
{
    cube = Pow(x, three)
    term = Mul(cube, cubic)
    sum = Add(x, term)
    argument = Mul(sum, linear)
    tanh = Tanh(argument)
    gate = Add(tanh, one)
    halved = Mul(x, half)
    gelu = Mul(halved, gate)
    y = Add(gelu, skip)
}
"""


def session(model, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its idle threads would otherwise keep the cores busy during the other side's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def median_seconds(calls, rounds):
    """The calls take turns, so that a busy moment costs them alike."""
    samples = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def run(size: int = 2**24, rounds: int = 15) -> list[dict]:
    """One row for a single thread and one for all cores, with each side's median seconds."""
    model = onnx.parser.parse_model(GRAPH)
    x, skip = np.random.default_rng(0).standard_normal((2, size), np.float32)
    inputs = {"x": x, "skip": skip}
    want = ca.gelu(x.astype(np.float64), "tanh") + skip
    rows, previous = [], ca.get_num_threads()
    try:
        for threads in sorted({1, len(os.sched_getaffinity(0))}):
            ca.set_num_threads(threads)
            calls = {
                "cudnn_act": functools.partial(Backend.prepare(model).run, inputs),
                "onnxruntime": functools.partial(session(model, threads).run, None, inputs),
            }
            for name, call in calls.items():
                np.testing.assert_allclose(call()[0], want, rtol=1e-5, atol=1e-5, err_msg=name)
            rows.append({"elements": size, "threads": threads, **median_seconds(calls, rounds)})
    finally:
        ca.set_num_threads(previous)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2**24, help="float32 elements")
    size = parser.parse_args().size
    print(f"{size:,} float32 elements, onnxruntime {onnxruntime.__version__}")
    print("threads  cudnn_act ms  onnxruntime ms  speed-up")
    for row in run(size):
        ours, theirs = row["cudnn_act"], row["onnxruntime"]
        print(
            f"{row['threads']:7}  {ours * 1e3:12.2f}  {theirs * 1e3:14.2f}  {theirs / ours:7.1f}x"
        )


if __name__ == "__main__":
    main()
