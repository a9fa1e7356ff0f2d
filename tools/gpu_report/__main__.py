"""Run one of the report's three commands, or the named stages.

It installs nothing and uses no network. Each stage has processes and a time limit of its own, so a
crash or a hang costs only that stage. The stages are merged into the folder's report as they end.
"""

import argparse
import datetime
import itertools
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from testkit.rigs import real_gpus
from tools.gpu_report import record, sections, smoke
from tools.gpu_report.process import Setting
from tools.gpu_report.record import Report
from tools.gpu_report.stages import COMMANDS, STAGES
from tools.gpu_report.summary import summary

#: Characters for all summaries together, since a remote machine may return only the end of a log.
ROOM = 10_500


def _describe_machine(setting: Setting) -> Report:
    found = sections.run([[smoke.machine]], setting)
    machine = {key: value for row in found["rows"].get("machine", ()) for key, value in row.items()}
    if "card" not in machine:
        raise ValueError(f"CuPy cannot use the GPU:\n{found['details'].get('machine')}")
    warning = {"warning": record.SIMULATED} if setting.simulated else {}
    card = machine.pop("card")
    return {
        "simulated": setting.simulated,
        **warning,
        "card": card,
        "machine": machine,
        "stages": {},
    }


def _run(limits: Mapping[str, float], path: Path, simulated: bool, scratch: Path) -> int:
    # Deadlines count from the start, so a stage that ends early leaves its time to the next.
    start = time.monotonic()
    deadlines = [start + seconds for seconds in itertools.accumulate(limits.values())]
    report = _describe_machine(Setting(simulated, scratch, deadlines[0]))
    if path.exists():
        report = record.merge(record.read(path), report)
    path.parent.mkdir(parents=True, exist_ok=True)
    versions = ", ".join(map(" ".join, report["machine"].get("versions", {}).items()))
    print(report.get("warning", report["card"]), versions, sep="\n", flush=True)
    room, failed = ROOM, []
    for done, (name, deadline) in enumerate(zip(limits, deadlines, strict=True)):
        start = time.monotonic()
        result = STAGES[name].run(Setting(simulated, scratch, deadline))
        result["seconds"] = round(time.monotonic() - start, 1)
        result["date"] = datetime.date.today().isoformat()
        report["stages"][name] = result
        record.write(report, path)
        text = summary(name, result, min(room, 2 * room // (len(limits) - done + 1)))
        print(text, flush=True)
        room -= len(text)
        failed += [name] * bool(result["problems"])
    print(f"Wrote {path}{' (simulated)' * simulated}")
    if failed:
        print("Failed:", *failed)
    return int(bool(failed))


def main(argv: Sequence[str] | None = None) -> int:
    choices = ", ".join([*COMMANDS, *STAGES])
    parser = argparse.ArgumentParser(prog="python3 -m tools.gpu_report", description=__doc__)
    parser.add_argument("--out", help=f"the folder for {record.FILE_NAME}")
    parser.add_argument("words", nargs="*", default=["first"], metavar="STAGE", help=choices)
    parser.add_argument("--simulate", action="store_true", help="rehearse on the simulated device")
    parser.add_argument("--limit", type=float, help="seconds for each stage, in place of its own")
    arguments = parser.parse_args(argv)
    if not arguments.out:
        parser.error("name a folder for the report with --out=folder, or OUT=folder for make")
    names = [name for word in arguments.words for name in COMMANDS.get(word, [word])]
    if unknown := [name for name in names if name not in STAGES]:
        parser.error(f"no stage is named {', '.join(unknown)}; choose from {choices}")
    if not (arguments.simulate or real_gpus()):
        parser.error("there is no NVIDIA GPU; rehearse with --simulate, or SIMULATE=1 for make")
    limits = {name: arguments.limit or STAGES[name].limit for name in names}
    path = Path(arguments.out, record.FILE_NAME)
    # A shell's background job ignores interrupts, and its stages' processes would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            return _run(limits, path, arguments.simulate, Path(scratch))
        except ValueError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    sys.exit(main())
