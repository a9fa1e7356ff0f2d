"""Sweep all 2**32 float32 inputs of each activation and maths function: `make accuracy`.

Updates docs/accuracy.json, whose worst inputs the tests reuse, and the table in docs/numerics.md.
Each entry has the largest error in ULP for each dtype, and the float32 `input` at which it occurs.
`sample`, `torch` and `onnxruntime` are ours and the peers' on a sample of the float32 inputs.
Give names to sweep only those. The exit status is 1 if a declared bound is exceeded.
"""

import argparse
import json
import multiprocessing
import sys

import numpy as np
from tqdm import tqdm

import cudnn_act as ca
from benchmarks import peers
from testkit import oracle
from testkit.helpers import op_named
from tools import documents, row_accuracy

RECORD = documents.DOCS / "accuracy.json"
BLOCK, CHUNK = 1 << 24, 1 << 14  # per task; and per pass, so that the oracle works in the cache
SAMPLE_STEP = 251
NAMES = oracle.ACTIVATIONS + oracle.MATHS


def worst(got, want, x):
    errors = oracle.ulps(got, want)
    at = errors.argmax()
    return float(errors[at]), float(x[at])


def sweep_block(task):
    name, start = task
    op, rest = op_named(name)
    bits = np.arange(start, start + CHUNK, dtype=np.uint32)
    x = bits.view(np.float32)
    plan, found = op.bind(x, *rest), (0.0, 0.0)
    for _ in range(BLOCK // CHUNK):
        found = max(found, worst(plan(), oracle.value(name, x), x), key=lambda pair: pair[0])
        bits += np.uint32(CHUNK)
    return found


def on_the_sample(name):
    """The worst errors on every 251st encoding. Finite inputs only: peers have no limits."""
    x = np.arange(0, 1 << 32, SAMPLE_STEP, dtype=np.uint32).view(np.float32)
    x = x[np.isfinite(x)]
    (op, rest), want = op_named(name), oracle.value(name, x)
    found = {"sample": worst(op(x, *rest), want, x)[0]}
    for peer, make in (("torch", peers.torch_eager), ("onnxruntime", peers.onnxruntime)):
        run = make(name, x, np.empty_like(x))
        other_slope = (peer, name) == ("torch", "hardsigmoid")
        found[peer] = None if run is None or other_slope else min(worst(run(), want, x)[0], 1e38)
    return found


def measure(name, pool):
    tasks = [(name, start) for start in range(0, 1 << 32, BLOCK)]
    blocks = tqdm(pool.imap(sweep_block, tasks), name, len(tasks), unit_scale=BLOCK, disable=None)
    error, at = max(blocks, key=lambda pair: pair[0])
    (op, rest), halves = op_named(name), {}
    for dtype in oracle.HALVES:
        x = oracle.every_value(dtype)
        halves[dtype.name] = worst(op(x, *rest), oracle.value(name, x), x)[0]
    sample = {} if name in oracle.MATHS else on_the_sample(name)
    return {"float32": error, "input": at, **halves, **sample}


def show(error):
    if error is None:
        return ""
    return "not finite" if error >= 1e38 else f"{error:.2f}" if error < 100 else f"{error:.1e}"


def worst_half(row):
    return max(row[dtype.name] for dtype in oracle.HALVES)


def activations(record):
    """Those that no library gets wrong in any dtype are named, and have no line."""
    rows = {
        f"`{name}`": [row["float32"], worst_half(row), row["torch"], row["onnxruntime"]]
        for name, row in record.items()
        if name in oracle.ACTIVATIONS
    }
    exact = ", ".join(name for name, errors in rows.items() if not any(errors))
    lines = [[name, *map(show, errors)] for name, errors in rows.items() if any(errors)]
    table = documents.table(["Op", "float32", "16 bits", "torch", "onnxruntime"], lines)
    return f"{table}\n\nThese are exact: {exact}."


def maths(record):
    rows = [row for name, row in record.items() if name in oracle.MATHS]
    single = max((row["float32"] for row in rows), default=0)
    half = max(map(worst_half, rows), default=0)
    return f"Over all inputs they are within {show(single)} ULP, and {show(half)} in 16 bits."


def write(record):
    record = {name: record[name] for name in NAMES if name in record}
    RECORD.write_text(json.dumps(record, indent=1) + "\n")
    documents.replace_section("numerics.md", "accuracy", activations(record))
    documents.replace_section("numerics.md", "maths", maths(record))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join([*NAMES, "rows"]))
    names = parser.parse_args().names or [*NAMES, "rows"]
    if unknown := set(names) - {*NAMES, "rows"}:
        parser.error(f"nothing to sweep is named {', '.join(unknown)}")
    failed = []
    with multiprocessing.Pool(ca.get_num_threads()) as pool:
        for name in names:
            if name == "rows":
                failed += row_accuracy.write()
                continue
            row = measure(name, pool)
            write({**(json.loads(RECORD.read_text()) if RECORD.exists() else {}), name: row})
            # The oracle is itself rounded, by a 2**-29 part of a float32 ULP per operation.
            if row["float32"] > op_named(name)[0]._definition.max_ulp + 1e-6:
                failed.append(f"{name} is {row['float32']:.3f} ULP off at {row['input']!r}")
    sys.exit("\n".join(failed) or 0)


if __name__ == "__main__":
    main()
