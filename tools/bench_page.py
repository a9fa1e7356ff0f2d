"""The tables of docs/benchmarks.md. A ratio above 1 means that we are faster."""

import re
import statistics

from benchmarks.workloads import COMMON, ROW_WIDTHS
from tools.documents import replace_section, table

DTYPES = ("float32", "float16", "bfloat16")
FOOTPRINT = {
    "held": "Held after forward",
    "peak": "Peak",
    "bytes": "Bytes moved",
    "launches": "Launches",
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
    header = ["Model", "ms", "Against eager mode", "Against Inductor", "First step, s"]
    return table(header, [*rows, ["Geometric mean", "", *means, ""]])


def _against_eager(section):
    def render(record):
        rows = [
            [row["model"], milliseconds(row["seconds"]["ours"]), *against(row, "eager")]
            for row in record[section]
        ]
        return table(["Program", "ms", "Against eager mode"], rows)

    render.__name__ = section
    return render


decoding, converted = map(_against_eager, ("decoding", "converted"))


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


def float32(record):
    header = ["Activation", "2¹⁸: µs", "Against the fastest peer"]
    header += [
        f"2²⁵, {n}: against {what}" for n in ("1 thread", "all") for what in ("peers", "a copy")
    ]
    rows = [
        [
            f"`{small['op']}`",
            f"{small['seconds']['ours'] * 1e6:.0f}",
            f"{times(ratio(small))} ({fastest_peer(small)})",
            *(cell for row in large for cell in (times(ratio(row)), f"{ratio(row, 'copy'):.0%}")),
        ]
        for small, *large in zip(*groups(record), strict=True)
    ]
    common = statistics.geometric_mean(
        ratio(row) for row in groups(record)[0] if row["op"] in COMMON
    )
    return table(
        header, [*rows, ["The twelve common ones: geometric mean", "", times(common), *[""] * 4]]
    )


def against_torch(record):
    columns = [("other_dtypes", dtype, dtype) for dtype in (*DTYPES[1:], "float64")]
    columns += [("gradients", dtype, f"Gradient, {dtype}") for dtype in DTYPES]
    found = [pick(record[section], dtype=dtype) for section, dtype, _ in columns]
    rows = [
        [f"`{row[0]['op']}`", *(times(ratio(r)) for r in row)] for row in zip(*found, strict=True)
    ]
    return table(["Activation", *(title for _, _, title in columns)], rows)


def channels(record):
    def cell(row):
        share = f" / {ratio(row, 'copy'):.0%}" if "copy" in row["seconds"] else ""
        return times(ratio(row)) + share

    cases = [(op, dtype) for op in ("scale_shift", "prelu") for dtype in DTYPES]
    found = [pick(record["channels"], op=op, dtype=dtype) for op, dtype in cases]
    rows = [
        [", ".join(map(str, row[0]["plane"])), row[0]["layout"], *map(cell, row)]
        for row in zip(*found, strict=True)
    ]
    return table(["C, H, W", "Layout", *(f"`{op}` {dtype}" for op, dtype in cases)], rows)


def fused(record):
    rows = [
        [
            row["op"],
            row["dtype"],
            milliseconds(row["seconds"]["ours"]),
            *against(row, "torch", "torch.compile"),
        ]
        for row in record["fused"]
    ]
    return table(["Case", "dtype", "ms", "Against torch eager", "Against torch.compile"], rows)


def maths(record):
    rows = [
        [f"`{r['op']}`", r["dtype"], *(times(ratio(r, peer)) for peer in ("torch", "NumPy"))]
        for r in record["maths"]
    ]
    return table(["Function", "dtype", "Against torch", "Against NumPy"], rows)


def formulas(record):
    rows = [
        [
            row["case"],
            microseconds(row["seconds"]["ours"]),
            *against(row, "torch", "torch.compile"),
        ]
        for row in record["formulas"]
    ]
    return table(["Case", "µs", "Against torch eager", "Against torch.compile"], rows)


def _by_width(rows):
    """A line for each op and dtype, and a column for each width."""

    def cell(row):
        return f"{times(ratio(row))} ({fastest_peer(row)[0]})"

    widths = sorted({row["width"] for row in rows})
    cases = dict.fromkeys((row["op"], row["dtype"]) for row in rows)
    lines = [[f"`{op}`", dtype, *map(cell, pick(rows, op=op, dtype=dtype))] for op, dtype in cases]
    mean = statistics.geometric_mean(ratio(row) for row in rows if row["width"] in ROW_WIDTHS)
    usual = "{}, {} and {:,}".format(*ROW_WIDTHS)
    header = ["Op", "dtype", *(f"{width:,}" for width in widths)]
    return f"{table(header, lines)}\n\nThe geometric mean at widths of {usual} is {times(mean)}."


def row_kernels(record):
    return _by_width(record["row_kernels"])


def row_gradients(record):
    return _by_width(record["row_gradients"])


def channel_softmax(record):
    rows = [
        [
            ", ".join(map(str, r["shape"])),
            r["dtype"],
            microseconds(r["seconds"]["ours"]),
            times(ratio(r)),
        ]
        for r in record["channel_softmax"]
    ]
    return table(["Shape", "dtype", "µs", "Against torch"], rows)


def after_matmul(record):
    rows = record["after_matmul"]
    counts = sorted({row["count"] for row in rows})
    lines = [[f"`{op}`", *(times(ratio(row)) for row in pick(rows, op=op))] for op in COMMON]
    means = (statistics.geometric_mean(map(ratio, pick(rows, count=n))) for n in counts)
    header = [f"Elements, on {rows[0]['threads']} threads", *(f"{n:,}" for n in counts)]
    return table(header, [*lines, ["Geometric mean", *map(times, means)]])


def numpy_threads(record):
    rows = [
        [f"{row['count']:,}", microseconds(one), microseconds(two), times(one / two)]
        for row in record["numpy_threads"]
        for one, two in [row["seconds"].values()]
    ]
    return table(["Elements", "One thread, µs", "Two threads, µs", "Ratio"], rows)


def call_cost(record):
    rows = [
        [row["case"], *map(microseconds, row["seconds"].values()), times(ratio(row))]
        for row in record["call_cost"]
    ]
    return table(["Call", "µs", "torch, µs", "Against torch"], rows)


def beside_first_release(record):
    rows = [
        [f"`{row['case']}`", *map(microseconds, row["seconds"].values()), times(ratio(row))]
        for row in record["beside_first_release"]
    ]
    return table(["Call", "µs", "Version 0.1.0, µs", "Against it"], rows)


def novelty(record):
    rows = [[row["case"], *map(microseconds, row["seconds"].values())] for row in record["novelty"]]
    return table(["Case", "First call, µs", "Repeated, µs"], rows)


def _listing(section):
    def render(record):
        cases = record[section][0]["seconds"].items()
        return table(["Case", "µs"], [[case, microseconds(seconds)] for case, seconds in cases])

    render.__name__ = section
    return render


def machine_code(record):
    """Channel ops and row kernels have a line each, with the most over their shapes."""
    kinds = {}
    for row in record["machine_code"]:
        kinds.setdefault(re.sub(r" (of |\d+x).*", "", row["case"]), []).append(row)
    rows = [
        [
            f"`{kind}`",
            *(
                f"{max(row[way] for row in rows):.1f}" if rows[0][way] else ""
                for way in ("forward", "gradient")
            ),
        ]
        for kind, rows in kinds.items()
    ]
    return table(["Kernel", "Forward", "Gradient"], rows)


def onnx_graph(record):
    rows = [
        [r["threads"], f"{r['cudnn_act'] * 1e3:.1f}", times(r["onnxruntime"] / r["cudnn_act"])]
        for r in record["onnx_graph"]
    ]
    return table(["Threads", "ms", "Against onnxruntime"], rows)


def opencl(record):
    rows = [
        [
            f"`{r['name']}`",
            f"{r['ours'] * 1e3:.1f}",
            times(r["elementwise"] / r["ours"]),
            f"{r['copy'] / r['ours']:.0%}",
        ]
        for r in record["opencl"]
    ]
    device = next((f"Device: {row['device']}.\n\n" for row in record["opencl"]), "")
    return device + table(
        ["Activation", "ms", "Against ElementwiseKernel", "Against a buffer copy"], rows
    )


def machine(record):
    (row,) = record["machine"]
    shown = ("python", "numpy", "llvmlite", "torch", "transformers")
    shown += ("onnxruntime", "openvino", "jax")
    versions = ", ".join(f"{name} {row['versions'][name]}" for name in shown)
    return f"{row['processor']} ({row['cpu'].removeprefix('works: ')}); {versions}."


def write(record):
    sections = [machine, inference, footprints, training, decoding, physics, converted, jax_nn]
    sections += [fused, formulas, float32, against_torch, channels, maths, call_cost, novelty]
    sections += [beside_first_release, row_kernels, row_gradients, channel_softmax]
    sections += [*map(_listing, ["gpu_call_path", "start_up"]), onnx_graph, opencl, machine_code]
    for section in sections:
        replace_section("benchmarks.md", section.__name__, section(record))
    for section in (after_matmul, numpy_threads):
        replace_section("cpu.md", section.__name__, section(record))
