"""The plots of docs/benchmarks.md."""

import itertools
import statistics
from typing import Any

from matplotlib.figure import Figure

from benchmarks.cpu import PEERS
from tools.bench_page import groups
from tools.documents import DOCS

Record = dict[str, list[dict[str, Any]]]

#: Each compiler's label, and how far its bars are shifted.
_BARS = {"ours": ("cudnn_act", -0.2), "Inductor": ("Inductor", 0.2)}


def programs(record: Record) -> Figure:
    times = {
        f"{row['model']}, {section}": row["seconds"]
        for section in ("inference", "training", "decoding")
        for row in record[section]
    }
    times |= {f"Physics-informed, {row['activation']}": row["seconds"] for row in record["physics"]}
    figure = Figure(figsize=(9, 7), layout="constrained")
    panel = figure.subplots()
    for who, (label, shift) in _BARS.items():
        speeds = {n + shift: t["eager"] / t[who] for n, t in enumerate(times.values()) if who in t}
        bars = panel.barh(list(speeds), list(speeds.values()), 0.4, label=label)
        panel.bar_label(bars, fmt="%.2f", padding=3)
    panel.axvline(1, color="gray", lw=1)
    panel.set_yticks(range(len(times)), list(times))
    panel.set_xlabel("Speed, as a multiple of eager mode's")
    panel.invert_yaxis()
    panel.margins(x=0.08)
    figure.legend(loc="outside upper center", ncols=2)
    return figure


def finetuning(record: Record) -> Figure:
    figure = Figure(figsize=(11, 5), layout="constrained")
    panel = figure.subplots()
    colours = {"optimize": "C0", "Inductor": "C1"}
    for row, marker in zip(record["pretrained"], itertools.cycle("osD^"), strict=False):
        colour = colours.get(row["way"].split()[0], "gray")
        point = row["time"], row["peak"] / 1e6
        label = f"{row['way']}: {point[1]:,.0f} MB, {point[0]:.1f} s"
        panel.plot(*point, marker, color=colour, markersize=9, label=label)
    panel.set(xlabel="Seconds for a step", ylabel="Peak memory of a step, MB", ylim=0)
    panel.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    return figure


def activations(record: Record) -> Figure:
    small, one, _ = groups(record)
    figure = Figure(figsize=(11, 6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, rows, title in zip(panels, (small, one), ("$2^{18}$", "$2^{25}$"), strict=True):
        for name in ("ours", *PEERS):
            speeds = [8e-9 * row["count"] / row["seconds"].get(name, float("nan")) for row in rows]
            marker = "o" if name == "ours" else "."
            panel.plot(speeds, [row["op"] for row in rows], marker, label=name)
        copy = statistics.median(8e-9 * row["count"] / row["seconds"]["copy"] for row in rows)
        panel.axvline(copy, color="gray", lw=1, label="copy")
        panel.set(title=f"{title} float32, one thread", xlabel="GB/s read and written", xlim=0)
        panel.grid(alpha=0.3)
    panels[0].invert_yaxis()
    panels[0].legend(loc="lower right")
    return figure


def write(record: Record) -> None:
    programs(record).savefig(DOCS / "programs.png", dpi=80)
    finetuning(record).savefig(DOCS / "memory.png", dpi=80)
    activations(record).savefig(DOCS / "benchmarks.png", dpi=80)
