"""What a stage prints: its verdict, what broke, and its main figures, in a bounded space."""

import collections
import re
import statistics
import textwrap
from collections.abc import Iterator

from benchmarks.gpu.bench import Row
from tools.bench_page import FOOTPRINT, milliseconds, ratio, share
from tools.gpu_report.figures import peers, rate, speeds, timed
from tools.gpu_report.record import Result
from tools.gpu_report.sections import label


def summary(name: str, result: Result, room: int) -> str:
    """At most about `room` characters. The problems get two thirds of them if they need it."""
    verdict = "FAILED" if result["problems"] else "ok"
    if "skipped" in result:
        verdict = f"skipped: {result['skipped']}"
    findings = list(_tests(result))
    for section, rows in result.get("rows", {}).items():
        findings += _SPECIAL.get(section, _usual)(section, rows)
    problems = _fit(_distinct(result["problems"]), room * 2 // 3 if findings else room)
    lines = problems + _fit(findings, room - sum(map(len, problems)))
    return "\n".join([f"== {name}: {verdict} ({result['seconds']:.0f} s)", *lines])


def _fit(lines: list[str], room: int) -> list[str]:
    kept = []
    for line in lines:
        kept.append(f"  {textwrap.shorten(line, 360, placeholder=' ...')}")
        if (room := room - len(kept[-1]) - 1) < 0:
            kept[-1] = f"  and {len(lines) - len(kept) + 1} more lines in the file"
            break
    return kept


def _distinct(problems: list[str]) -> list[str]:
    """One cause often fails many cases. Show the first of each, and count the others."""
    alike = collections.defaultdict(list)
    for problem in problems:
        alike[re.sub(r"\d+", "", problem.partition(": ")[2])[:80] or problem].append(problem)
    return [
        f"! {f'({len(group)} alike) ' * (len(group) > 1)}{group[0]}" for group in alike.values()
    ]


def _tests(result: Result) -> Iterator[str]:
    for name, found in result.get("tests", {}).items():
        yield f"{name}: " + ", ".join(f"{len(tests)} {fate}" for fate, tests in found.items())
        for reason, count in collections.Counter(found["skipped"].values()).most_common(3):
            yield f"{count} skipped: {reason}"


def _usual(section: str, rows: list[Row]) -> Iterator[str]:
    for row in rows:
        if "question" in row:
            yield f"{row['question']}: {row['answer']}"
        elif "skipped" in row:
            yield f"{section}: skipped, {row['skipped']}"
    if jobs := [row["job"] for row in rows if "job" in row and "errors" not in row]:
        yield f"{section} works: {', '.join(jobs)}"
    if rows := timed(rows):
        yield _spread(f"{section}, against a copy", [(ratio(r, "copy"), r) for r in rows])
    if rows := [row for row in rows if peers(row)]:
        yield _spread(f"{section}, against the fastest peer", [(ratio(r), r) for r in rows])


def _spread(title: str, ratios: list[tuple[float, Row]]) -> str:
    ratios.sort(key=lambda pair: pair[0])
    least = ", ".join(f"{value:.2f} {label(row)}" for value, row in ratios[:2])
    return f"{title}: median {statistics.median(v for v, _ in ratios):.2f}, least {least}"


def _each(section: str, rows: list[Row]) -> Iterator[str]:
    for row in timed(rows):
        yield f"{section}, {label(row)}: {speeds(row).replace('%', '% of a copy').replace('*', '')}"


def _bandwidth(section: str, rows: list[Row]) -> Iterator[str]:
    yield ", ".join(f"{who} {rate(rows[0], who):,.0f} GB/s" for who in rows[0]["seconds"])


def _call_cost(section: str, rows: list[Row]) -> Iterator[str]:
    times = "; ".join(f"{who} {seconds * 1e6:.1f}" for who, seconds in rows[0]["seconds"].items())
    yield f"microseconds per call: {times}"


def _tuning(section: str, rows: list[Row]) -> Iterator[str]:
    for row in timed(rows):
        gains = ", ".join(f"{who} {1 / ratio(row, who):.3f}" for who in peers(row))
        yield f"{label(row)}, {ratio(row, 'copy'):.0%} of a copy; speed over the defaults: {gains}"


def _largest_errors(section: str, rows: list[Row]) -> Iterator[str]:
    errors = collections.defaultdict(list)
    for row in rows:
        errors[row["op"]].append(row["ulp"])
    yield "ULP in float16/32/64: " + ", ".join(f"{op} {'/'.join(e)}" for op, e in errors.items())


def _special_values(section: str, rows: list[Row]) -> Iterator[str]:
    for propagate in (True, False):
        chosen = [row for row in rows if row["propagate_nan"] == propagate]
        found = ", ".join(f"{row['op']} {'/'.join(row['results']['nan'])}" for row in chosen)
        yield f"Value/gradient at NaN, {'' if propagate else 'not '}propagating: {found}"


def _programs(section: str, rows: list[Row]) -> Iterator[str]:
    for row in rows:
        if "seconds" in row:
            against = ", ".join(f"{ratio(row, p):.2f} of {p}'s speed" for p in peers(row))
            ours = milliseconds(row["seconds"]["ours"])
            yield f"{label(row)}, {row['regions']} regions fused: {ours} ms, {against}"
        elif "skipped" in row:
            yield row["skipped"]


def _footprints(section: str, rows: list[Row]) -> Iterator[str]:
    for row in rows:
        if "footprint" in row:
            shares = ", ".join(f"{what} {share(row, 'ours', what)}" for what in FOOTPRINT)
            yield f"{label(row)}, of eager mode's: {shares}"
        else:
            yield row["skipped"]


_SPECIAL = {
    "descriptors": _each,
    "fallback_kernels": _each,
    "norm": _each,
    "training_step": _programs,
    "footprints": _footprints,
    "programs": _programs,
    "bandwidth": _bandwidth,
    "call_cost": _call_cost,
    "row_tuning": _tuning,
    "elementwise_tuning": _tuning,
    "largest_errors": _largest_errors,
    "special_values": _special_values,
}
