"""Write a real GPU's report into docs/benchmarks.md and docs/numerics.md: `make gpu-publish`.

Several reports of one card are merged, later over earlier. Only the parts of the pages for which
there is a stage are rewritten.
"""

import argparse
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks.gpu.bench import Row
from tools.bench_page import FOOTPRINT, against, microseconds, share
from tools.documents import DOCS, replace_section, table
from tools.gpu_report import record
from tools.gpu_report.figures import rate, speeds, undisputed
from tools.gpu_report.record import Report, Result
from tools.gpu_report.sections import label

TITLES = {
    "descriptors": "Descriptors through cuDNN",
    "fallback_kernels": "The fallback kernels",
    "norm": "A norm",
    "activations": "Activations",
    "gradients": "Gradients",
    "channels": "Channel ops",
    "sizes": "Sizes, in elements",
    "fused": "Fused ops",
    "fused_gradients": "Gradients of fused ops",
}
_PROGRAMS = {"training_step": "A compiled training step", "programs": "Whole programs"}
_TORCHS = {"torch": "Against eager mode", "torch.compile": "Against Inductor"}
_VERSIONS = ("cupy", "nvidia-cudnn", "torch")


def _origin(report: Report, result: Result) -> str:
    versions = report["machine"].get("versions", {}).items()
    shown = ", ".join(f"{name} {number}" for name, number in versions if name.startswith(_VERSIONS))
    text = f"Measured on one {report['card']} on {result['date']}, with {shown}."
    if result["problems"]:
        text += " **Some cases failed or did not finish, and are left out.**"
    return text


def _timed_table(rows: list[Row]) -> str:
    """A line for each case and a column for each dtype."""
    cases: dict[str, dict[str, Row]] = {}
    for row in rows:
        cases.setdefault(f"`{row['op']}` {row.get('shape', '')}".strip(), {})[row["dtype"]] = row
    dtypes = list(dict.fromkeys(row["dtype"] for row in rows))
    lines = [
        [case, *(speeds(found[d]) if d in found else "" for d in dtypes)]
        for case, found in cases.items()
    ]
    return table(["Case", *dtypes], lines)


def _programs_table(rows: list[Row]) -> str:
    peers = [who for who in _TORCHS if who in rows[0]["seconds"]]
    lines = [
        [label(row), microseconds(row["seconds"]["ours"]), *against(row, *peers)] for row in rows
    ]
    return table(["Program", "µs", *map(_TORCHS.get, peers)], lines)


def _timings(report: Report, result: Result) -> Iterator[str]:
    yield _origin(report, result)
    sections = result["rows"]
    for row in sections.get("bandwidth", ()):
        inside, outside = rate(row, "copy"), rate(row, "copy outside a graph")
        yield f"A large copy moves {inside:,.0f} GB/s in a graph and {outside:,.0f} GB/s outside."
    for section, title in TITLES.items():
        if rows := undisputed(sections.get(section, [])):
            yield from (f"### {title}", _timed_table(rows))
    for section, title in _PROGRAMS.items():
        if rows := [r for r in sections.get(section, []) if "seconds" in r and "errors" not in r]:
            yield from (f"### {title}", _programs_table(rows))
    for row in sections.get("call_cost", ()):
        lines = [[who, microseconds(seconds)] for who, seconds in row["seconds"].items()]
        yield from ("### The host's time for a call", table(["`elu` on 64 elements", "µs"], lines))


def _footprints(report: Report, result: Result) -> Iterator[str]:
    rows = [row for row in result["rows"]["footprints"] if "footprint" in row]
    yield from (_origin(report, result), "### A training step, as shares of eager mode's")
    lines = [[label(row), *(share(row, "ours", what) for what in FOOTPRINT)] for row in rows]
    yield table(["Model", *FOOTPRINT.values()], lines)


def _cudnn(report: Report, result: Result) -> Iterator[str]:
    yield _origin(report, result)
    sections = result["rows"]
    if rows := sections.get("largest_errors"):
        lines = [[f"`{row['op']}`", row["dtype"], row["ulp"], row["at"]] for row in rows]
        yield "The largest errors, on every finite float16 and on a sample of the wider types:"
        yield table(["Mode", "dtype", "ULP", "at x ="], lines)
    if rows := sections.get("special_values"):
        lines = [
            [f"`{row['op']}`", row["propagate_nan"], *map(" / ".join, row["results"].values())]
            for row in rows
        ]
        yield "The value and the gradient at special float32 inputs:"
        yield table(["Mode", "Propagating NaN", *rows[0]["results"]], lines)
    asked = [row for rows in sections.values() for row in rows if "question" in row]
    if asked:
        yield table(["Case", "What cuDNN does"], [[r["question"], r["answer"]] for r in asked])


def _equality(report: Report, result: Result) -> Iterator[str]:
    found = result["tests"]["exhaustive"]
    where = f"On one {report['card']}, on {result['date']},"
    if found["passed"] and not (result["problems"] or found["skipped"]):
        yield f"{where} every activation gave the CPU's bits for all 2³² float32 inputs."
    else:
        counts = ", ".join(f"{len(tests)} {fate}" for fate, tests in found.items())
        yield f"{where} the comparison on all float32 inputs **did not pass**: {counts}."


#: The page, the name of the marked part, the stage that it shows, and its paragraphs.
PARTS: list[tuple[str, str, str, Callable[[Report, Result], Iterator[str]]]] = [
    ("benchmarks.md", "gpu_overview", "overview", _timings),
    ("benchmarks.md", "gpu_programs", "programs", _timings),
    ("benchmarks.md", "gpu_training", "training", _footprints),
    ("benchmarks.md", "gpu_timings", "timings", _timings),
    ("benchmarks.md", "gpu_fused", "fused", _timings),
    ("numerics.md", "gpu_cudnn", "cudnn", _cudnn),
    ("numerics.md", "gpu_equality", "exhaustive", _equality),
]


def publish(paths: Sequence[Path], docs: Path) -> list[str]:
    """Returns the parts that it wrote. If it raises a `ValueError`, it has written nothing."""
    reports = []
    for path in paths:
        reports.append(record.read(path / record.FILE_NAME if path.is_dir() else path))
        if reports[-1]["simulated"]:
            raise ValueError(f"{path} is from the simulated device, and says nothing about a GPU")
    report = functools.reduce(record.merge, reports)
    texts = {
        (page, part): "\n\n".join(paragraphs(report, result))
        for page, part, stage, paragraphs in PARTS
        if (result := report["stages"].get(stage)) and (result.get("rows") or result.get("tests"))
    }
    if not texts:
        stages = ", ".join(dict.fromkeys(stage for _, _, stage, _ in PARTS))
        raise ValueError(f"there is nothing to publish; run one of the stages {stages}")
    if any(page == "benchmarks.md" for page, _ in texts):
        texts["benchmarks.md", "gpu_headline"] = (
            f"[On a GPU](#on-a-gpu) has the figures of one {report['card']}. The rest are a CPU's."
        )
    for (page, part), text in texts.items():
        replace_section(docs.absolute() / page, part, text)
    return [f"{page}: {part}" for page, part in texts]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path, help="report files, or their folders")
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder of the pages")
    arguments = parser.parse_args(argv)
    try:
        print(*(f"Wrote {part}" for part in publish(arguments.reports, arguments.docs)), sep="\n")
    except ValueError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
