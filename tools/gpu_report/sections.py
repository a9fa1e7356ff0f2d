"""Running sections in a process apart. A section is a function of the bench that yields rows.

A fault on the GPU spoils every later call of its process. So the process ends with the first
section that fails, and a new one takes the remaining sections.
"""

import concurrent.futures
import contextlib
import json
import pkgutil
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu.bench import Row, Section, describe
from tools.gpu_report.process import Setting
from tools.gpu_report.record import Result


def label(row: Row) -> str:
    return " ".join(row[key] for key in ("job", "op", "shape", "dtype") if key in row)


def run(groups: Sequence[Sequence[Section]], setting: Setting) -> Result:
    """The groups run side by side, and the sections of each one after another."""
    result: Result = {"problems": [], "rows": {}, "details": {}}
    with concurrent.futures.ThreadPoolExecutor(len(groups)) as pool:
        for part in pool.map(lambda group: _run_group(group, setting), groups):
            result["problems"] += part["problems"]
            result["rows"] |= part["rows"]
            result["details"] |= part["details"]
    for name, rows in result["rows"].items():
        for row in rows:
            for who, error in row.get("errors", {}).items():
                result["problems"].append(f"{name}, {label(row)}, {who}: {error}")
    return result


def _run_group(sections: Sequence[Section], setting: Setting) -> Result:
    result: Result = {"problems": [], "rows": {}, "details": {}}
    kind = "rehearsal:Rehearsal" if setting.simulated else "bench:Bench"
    waiting = {section.__name__: f"{section.__module__}:{section.__name__}" for section in sections}
    while waiting:
        log, error = setting.new_file(), ""
        command = [sys.executable, "-m", __name__, log, f"benchmarks.gpu.{kind}", *waiting.values()]
        ended = setting.run(command)
        for event, name, content in _events(log):
            if event == "row":
                result["rows"].setdefault(name, []).append(content)
            elif event == "done":
                del waiting[name]
            else:
                error = content
        if not waiting:
            if ended.status and not ended.cut_short:
                result["problems"].append(f"the process ended with status {ended.status} at exit")
                result["details"]["exit"] = ended.output
            break
        name = next(iter(waiting))
        result["details"][name] = error or ended.output
        if ended.cut_short:
            result["problems"].append(f"out of time; unfinished: {', '.join(waiting)}")
            break
        crash = f"status {ended.status}, after printing: {ended.output[-260:]}"
        rows = result["rows"].get(name)
        where = f"{name}, after {label(rows[-1])}" if rows else name
        result["problems"].append(f"{where}: {error.splitlines()[0] if error else crash}")
        del waiting[name]
    return result


def _append(log: Path, *event: object) -> None:
    """Add one line at once, so that it survives a crash."""
    with log.open("a") as file:
        print(json.dumps(event), file=file)


def _events(log: Path) -> Iterator[list[Any]]:
    for line in log.read_text().splitlines():
        with contextlib.suppress(ValueError):  # the last line of a process that was killed
            yield json.loads(line)


def _work(log: Path, kind: str, sections: Sequence[str]) -> int:
    name = sections[0].partition(":")[2]
    try:
        with pkgutil.resolve_name(kind)() as bench:
            for section in map(pkgutil.resolve_name, sections):
                name = section.__name__
                for row in section(bench):
                    _append(log, "row", name, row)
                bench.verify()
                _append(log, "done", name, None)
    except Exception as error:
        _append(log, "error", name, f"{describe(error)}\n{traceback.format_exc()}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_work(Path(sys.argv[1]), sys.argv[2], sys.argv[3:]))
