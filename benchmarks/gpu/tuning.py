"""Each launch parameter of `Tuning` in turn. The defaults run twice, which shows the noise."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import cudnn_act as ca
from benchmarks.gpu import contenders, timings
from benchmarks.gpu.bench import Array, Bench, Call, Maker, Row
from cudnn_act.backends.cuda.backend import BACKEND

#: The values to try for each field of `Tuning`. A name such as `rows.block` is a field's field.
Choices = Mapping[str, Sequence[int]]

#: A fused case, whether its gradient is timed, and choices that change its kernel or its grid.
ROW_SWEEPS: Sequence[tuple[str, bool, Choices]] = (
    ("rms_norm and rope of 128", False, {"rows.block": (64, 256)}),
    ("softmax of 8192x4096", False, {"rows.carried": (0,), "rows.team": (64,)}),
    ("softmax of 16384", False, {"rows.spare": (8,), "rows.waves": (1, 16)}),
    ("softmax of 50257", False, {"rows.team": (256,)}),
    ("layer_norm of 4096x768", True, {"summing_rows.block": (96, 192)}),
    ("layer_norm of 8192x4096", True, {"summing_rows.waves": (1,), "summing_rows.team": (64,)}),
    ("layer_norm of 16384", True, {"summing_rows.spare": (128,), "summing_rows.team": (512,)}),
    ("gated rms_norm of 8192x4096", True, {"summing_rows.carried": (0,)}),
)


def _changed(table: Any, name: str, value: int) -> Any:
    field, _, rest = name.partition(".")
    return table._replace(
        **{field: _changed(getattr(table, field), rest, value) if rest else value}
    )


@contextlib.contextmanager
def tuned(op: ca.Op, **changes: int) -> Iterator[None]:
    """A context in which the calls of `op` are planned with other launch parameters."""
    default = BACKEND.tuning
    for name, value in changes.items():
        BACKEND.tuning = _changed(BACKEND.tuning, name, value)
    op._operation.forget()
    try:
        yield
    finally:
        BACKEND.tuning = default
        op._operation.forget()


def _variants(op: ca.Op, choices: Choices, makers: Mapping[str, Maker]) -> dict[str, Maker]:
    """Our own contender with the defaults, and then with each choice."""

    def variant(*arrays: Array, **changes: int) -> Call:
        # A plan takes its parameters when it is made, and a gradient each time that it is called.
        # Only a graph's replay is timed, so planning anew costs nothing there.
        under = tuned(op, **changes)
        return under(under(makers["ours"])(*arrays))

    return {"ours": variant, "defaults again": variant} | {
        f"{field}={value}": functools.partial(variant, **{field: value})
        for field, values in choices.items()
        for value in values
    }


def elementwise_tuning(bench: Bench) -> Iterator[Row]:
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
        makers = _variants(op, choices, {"ours": contenders.plan(op.__name__)})
        timed = bench.race(makers, timings.large(bench, 2, dtype), 2 * bench.bytes)
        yield {"op": op.__name__, "dtype": dtype.name, **timed}


def row_tuning(bench: Bench) -> Iterator[Row]:
    cases = {case.name: case for case in bench.fusions}
    for name, backward, choices in ROW_SWEEPS:
        if case := cases.get(name):
            vary = functools.partial(_variants, case.op, choices)
            row = timings.race_fused(bench, case, backward, vary)
            yield {**row, "shape": "backward" if backward else "forward"}
