"""The tables of docs/benchmarks.md. A ratio above 1 means that we are faster."""

import statistics

from benchmarks.workloads import COMMON, ROW_WIDTHS
from tools.documents import replace_section, table

FOOTPRINT = {
    "held": "Held after forward",
    "peak": "Peak",
    "bytes": "Bytes moved",
    "launches": "Launches",
}
#: The sections of which the page gives only the range of ratios, and what each of them times.
SUMMARISED = {
    "decoding": "GPT-2 and Llama decoding, against eager mode",
    "converted": "Whole programs after `convert`, against eager mode",
    "fused": "SwiGLU and a residual block on large arrays",
    "formulas": "Snake, an LSTM cell and variants of SwiGLU",
    "row_kernels": "Softmax and norms on rows of 16 to 262,144",
    "channel_softmax": "Softmax over the channels of NCHW",
    "regions": "Single reductions and norms through the backend, against eager mode",
    "float32": "23 activations in float32",
    "other_dtypes": "The same in other dtypes",
    "gradients": "Their gradients",
    "after_matmul": "Activations after a matrix product",
    "channels": "`scale_shift` and `prelu`",
    "maths": "Maths functions",
}


def fastest_peer(row):
    peers = {name: t for name, t in row["seconds"].items() if name not in ("ours", "copy")}
    return min(peers, key=peers.get)


def ratio(row, peer=None):
    return row["seconds"][peer or fastest_peer(row)] / row["seconds"]["ours"]


def pick(rows, **wanted):
    return [row for row in rows if all(row.get(key) == value for key, value in wanted.items())]


def times(value):
    return f"**{value:.2f}**" if value < 0.995 else f"{value:.2f}" if value < 10 else f"{value:.0f}"


def microseconds(seconds):
    return f"{seconds * 1e6:,.2f}" if seconds < 1e-4 else f"{seconds * 1e6:,.0f}"


def milliseconds(seconds):
    return f"{seconds * 1e3:,.1f}"


def against(row, *peers):
    return [times(ratio(row, peer)) for peer in peers]


def share(row, who, what):
    return f"{row['footprint'][who][what] / row['footprint']['eager'][what]:.2f}"


def inference(record):
    first_calls = {row["model"]: row["seconds"] for row in record["first_call"]}
    rows = [
        [
            row["model"],
            milliseconds(row["seconds"]["ours"]),
            *against(row, "eager", "Inductor"),
            *(f"{first_calls[row['model']][who]:.1f}" for who in ("ours", "Inductor")),
        ]
        for row in record["inference"]
    ]
    header = ["Model", "ms", "Against eager mode", "Against Inductor"]
    return table([*header, "First call, s", "Inductor's first call, s"], rows)


def footprints(record):
    def cells(row):
        for what in FOOTPRINT:
            known = [who for who in ("ours", "Inductor") if what in row["footprint"][who]]
            yield " / ".join(share(row, who, what) for who in known)

    rows = [
        [row["model"], f"{row['footprint']['eager']['held'] / 1e6:.0f}", *cells(row)]
        for row in record["footprints"]
    ]
    return table(["Model", "Eager mode holds, MB", *FOOTPRINT.values()], rows)


def training(record):
    first_calls = {row["model"]: row["seconds"] for row in record["first_call"]}
    rows = [
        [
            row["model"],
            milliseconds(row["seconds"]["ours"]),
            *against(row, "eager", "Inductor"),
            " / ".join(
                f"{s:.1f}" for s in first_calls.get(f"{row['model']}, training", {}).values()
            ),
        ]
        for row in record["training"]
    ]
    means = (
        times(statistics.geometric_mean(ratio(row, peer) for row in record["training"]))
        for peer in ("eager", "Inductor")
    )
    header = [
        "Model",
        "ms",
        "Against eager mode",
        "Against Inductor",
        "First step, s: ours / Inductor's",
    ]
    return table(header, [*rows, ["Geometric mean", "", *means, ""]])


def finetuning(record):
    def cells(row):
        peaks = row["peak"]
        yield from (row["recipe"], f"{peaks['eager'] / 1e6:.0f}")
        yield from (f"{peaks[who] / peaks['eager']:.2f}" for who in ("ours", "Inductor"))
        yield from against(row, "eager", "Inductor") if row["seconds"] else ("", "")

    header = ["Recipe", "Eager mode's peak, MB", "Our share of that", "Inductor's"]
    header += ["Speed against eager mode", "Against Inductor"]
    return table(header, [list(cells(row)) for row in record["finetuning"]])


def first_steps(record):
    (row,) = record["first_steps"]
    eager, ours, theirs = (row["seconds"][who] for who in ("eager", "ours", "Inductor"))
    return (
        f"The first step takes {ours:.1f} s longer than a later one after `optimize`, "
        f"{theirs:.1f} s longer with Inductor block by block, and {eager:.1f} s in eager mode."
    )


def host_time(record):
    def cells(seconds):
        yield milliseconds(seconds["eager"])
        for who in ("ours", "recompute=False", "optimize", "optimize as it is", "Inductor"):
            yield f"{seconds[who] / seconds['eager']:.2f}"

    header = ["Model", "Eager mode, ms", "The backend", "With `recompute=False`", "`optimize`"]
    rows = [[row["model"], *cells(row["seconds"])] for row in record["host_time"]]
    return table([*header, "`optimize` as it is", "Inductor"], rows)


def physics(record):
    rows = [
        [
            row["activation"],
            milliseconds(seconds["eager"]),
            *(times(seconds["eager"] / seconds[way]) for way in ("ours", "convert")),
            *against(row, "Inductor"),
            *(f"{row['first_call'][who]:.1f}" for who in ("ours", "Inductor")),
        ]
        for row in record["physics"]
        for seconds in [row["seconds"]]
    ]
    header = ["Activation", "Eager mode, ms", "The backend against it", "`convert` against it"]
    header += ["The backend against Inductor", "First step, s", "Inductor's first step, s"]
    return table(header, rows)


def jax_nn(record):
    rows = [
        [row["case"], microseconds(row["seconds"]["ours"]), *against(row, "jax.nn")]
        for row in record["jax_nn"]
    ]
    return table(["Case", "µs", "Against `jax.nn`"], rows)


def groups(record):
    """The float32 rows: in the cache, large on one thread, and large on all."""
    rows = record["float32"]
    large = pick(rows, count=1 << 25)
    return (
        pick(rows, count=1 << 18),
        pick(large, threads=1),
        pick(large, threads=large[-1]["threads"]),
    )


def activations(record):
    small, _, large = groups(record)
    columns = {
        "In the cache": small,
        "Large": large,
        "After a product": pick(record["after_matmul"], count=1 << 21),
        "bfloat16": pick(record["other_dtypes"], dtype="bfloat16"),
        "Gradient": pick(record["gradients"], dtype="float32"),
    }
    ratios = {op: [ratio(*pick(rows, op=op)) for rows in columns.values()] for op in COMMON}
    means = map(statistics.geometric_mean, zip(*ratios.values(), strict=True))
    lines = [[f"`{op}`", *map(times, found)] for op, found in ratios.items()]
    return table(["Activation", *columns], [*lines, ["Geometric mean", *map(times, means)]])


def norms(record):
    """A line for each op and dtype, with a cell of all usual widths for each direction."""
    directions = [
        [row for row in record[section] if row["width"] in ROW_WIDTHS]
        for section in ("row_kernels", "row_gradients")
    ]

    def cell(found, op, dtype):
        return ", ".join(times(ratio(row)) for row in pick(found, op=op, dtype=dtype))

    cases = dict.fromkeys((row["op"], row["dtype"]) for row in directions[0])
    lines = [
        [f"`{op}`", dtype, *(cell(found, op, dtype) for found in directions)] for op, dtype in cases
    ]
    means = (times(statistics.geometric_mean(map(ratio, found))) for found in directions)
    return table(["Op", "dtype", "Forward", "Backward"], [*lines, ["Geometric mean", "", *means]])


def cross_entropy(record):
    rows = [
        [
            " x ".join(f"{size:,}" for size in row["shape"]),
            row["dtype"],
            microseconds(row["seconds"]["ours"]),
            *against(row, "torch", "Inductor"),
        ]
        for row in record["cross_entropy"]
    ]
    return table(["Rows x classes", "dtype", "µs", "Against eager", "Against Inductor"], rows)


def call_cost(record):
    rows = [
        [row["case"], *map(microseconds, row["seconds"].values()), times(ratio(row))]
        for row in record["call_cost"]
    ]
    return table(["Call", "µs", "torch, µs", "Against torch"], rows)


def summaries(record):
    lines = []
    for section, subject in SUMMARISED.items():
        ratios = [ratio(row) for row in record[section]]
        lines.append([f"`{section}`", subject, f"{times(min(ratios))} to {times(max(ratios))}"])
    return table(["Section", "What it times", "Against the fastest peer"], lines)


def machine_code(record):
    counts = [row[way] for row in record["machine_code"] for way in ("forward", "gradient")]
    most = max(filter(None, counts))
    return f"The fused 16-bit kernels and gradients take at most {most:.1f} instructions per byte."


def machine(record):
    (row,) = record["machine"]
    shown = ("python", "numpy", "llvmlite", "torch", "transformers", "peft")
    shown += ("onnxruntime", "openvino", "jax")
    versions = ", ".join(f"{name} {row['versions'][name]}" for name in shown)
    return f"{row['processor']} ({row['cpu'].removeprefix('works: ')}); {versions}."


def write(record):
    sections = [machine, finetuning, first_steps, inference, footprints, training, physics, jax_nn]
    sections += [host_time, norms, cross_entropy, activations]
    for section in (*sections, call_cost, summaries, machine_code):
        replace_section("benchmarks.md", section.__name__, section(record))
