"""The figures that the summaries and the published tables take from a timed row."""

from benchmarks.gpu.bench import Row, WrongResultError
from tools.bench_page import ratio, times


def timed(rows: list[Row]) -> list[Row]:
    """The rows in which our own call ran, and so has a time."""
    return [row for row in rows if {"ours", "copy"} <= row.get("seconds", {}).keys()]


def undisputed(rows: list[Row]) -> list[Row]:
    """Where a peer's results differ from ours, ours may be the wrong ones."""
    blame = WrongResultError.__name__
    return [r for r in timed(rows) if not any(blame in e for e in r.get("errors", {}).values())]


def rate(row: Row, who: str = "ours") -> float:
    """In GB/s, counting bytes read and written."""
    return row["bytes"] / row["seconds"][who] / 1e9


def peers(row: Row) -> list[str]:
    """The fastest first."""
    return sorted(row["seconds"].keys() - {"ours", "copy"}, key=row["seconds"].get)


def speeds(row: Row) -> str:
    """Our GB/s, our speed as a share of a copy's, and our speed against each peer."""
    against = "".join(f"; {who} {times(ratio(row, who))}" for who in sorted(peers(row)))
    return f"{rate(row):,.0f} GB/s, {ratio(row, 'copy'):.0%}{against}"
