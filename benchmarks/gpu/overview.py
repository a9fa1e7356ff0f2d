"""One timing of each kind, for a first look at a GPU. None waits for Inductor to compile."""

from collections.abc import Iterator

import cudnn_act as ca
from benchmarks.gpu import contenders, programs, timings
from benchmarks.gpu.bench import Bench, Row
from benchmarks.gpu.timings import FLOAT32


def descriptors(bench: Bench) -> Iterator[Row]:
    sets = timings.large(bench, 2, FLOAT32)
    for mode in contenders.NATIVE:
        timed = bench.race(contenders.descriptor(bench, mode), sets, 2 * bench.bytes)
        yield {"op": mode, "dtype": FLOAT32.name, **timed}


def fallback_kernels(bench: Bench) -> Iterator[Row]:
    chosen = bench.without_inductor().but(names=contenders.FALLBACK, dtypes=[FLOAT32])
    return timings.activations(chosen)


def norm(bench: Bench) -> Iterator[Row]:
    cases = (case for case in bench.fusions if case.op is ca.layer_norm)
    case = max(cases, key=lambda case: case.batch)
    for way in ("forward", "backward"):
        yield {
            **timings.race_fused(bench.without_inductor(), case, way == "backward"),
            "shape": way,
        }


def training_step(bench: Bench) -> Iterator[Row]:
    if "torch" not in bench.peers:
        yield {"skipped": "torch is not installed"}
        return
    name, block, shape, _ = next(b for b in programs.blocks(bench.hidden) if b[0] == "Llama MLPs")
    row = programs.race_program(bench.without_inductor(), name, block, shape, "training")
    if not row["regions"]:
        row["errors"] = {"ours": "nothing was fused, so both sides ran in eager mode"}
    yield row
