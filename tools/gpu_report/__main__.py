"""Run everything that needs a GPU, or the named stages: `make gpu-report OUT=folder`.

It installs nothing and uses no network. Each stage has processes and a time limit of its own, so a
crash or a hang costs only that stage. The stages are merged into the folder's report as they end.
"""

import argparse
import datetime
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from testkit.rigs import real_gpus
from tools.gpu_report import record, sections, smoke
from tools.gpu_report.process import GRACE, Setting
from tools.gpu_report.record import Report
from tools.gpu_report.stages import STAGES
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


def _run(names: Sequence[str], path: Path, simulated: bool, seconds: float, scratch: Path) -> int:
    end = time.monotonic() + seconds - GRACE
    report = _describe_machine(Setting(simulated, scratch, time.monotonic() + 60))
    if path.exists():
        report = record.merge(record.read(path), report)
    path.parent.mkdir(parents=True, exist_ok=True)
    versions = ", ".join(map(" ".join, report["machine"].get("versions", {}).items()))
    print(report.get("warning", report["card"]), versions, sep="\n", flush=True)
    room, failed, left_out = ROOM, [], []
    for done, name in enumerate(names):
        stage, start = STAGES[name], time.monotonic()
        # Starting a stage that has no chance to finish would only waste time on the GPU.
        if done and end - start < stage.limit / 2:
            left_out.append(name)
            continue
        # A rehearsal shares a small machine with other tests, so only the total limits it.
        limit = seconds if simulated else stage.limit
        result = stage.run(Setting(simulated, scratch, min(start + limit, end)))
        result["seconds"] = round(time.monotonic() - start, 1)
        result["date"] = datetime.date.today().isoformat()
        report["stages"][name] = result
        record.write(report, path)
        text = summary(name, result, min(room, 2 * room // (len(names) - done + 1)))
        print(text, flush=True)
        room -= len(text)
        failed += [name] * bool(result["problems"])
    print(f"Wrote {path}{' (simulated)' * simulated}")
    for title, stages in (("Failed", failed), ("No time was left for", left_out)):
        if stages:
            print(f'{title}: STAGES="{" ".join(stages)}"')
    return int(bool(failed or left_out))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", help=f"the folder for {record.FILE_NAME}")
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(STAGES))
    parser.add_argument("--simulate", action="store_true", help="rehearse on the simulated device")
    parser.add_argument("--limit", type=float, default=560, help="seconds for the whole command")
    arguments = parser.parse_args(argv)
    if not arguments.out:
        parser.error("name a folder for the report: make gpu-report OUT=folder")
    if unknown := [name for name in arguments.stages if name not in STAGES]:
        parser.error(f"no stage is named {', '.join(unknown)}; choose from {', '.join(STAGES)}")
    if not (arguments.simulate or real_gpus()):
        parser.error("there is no NVIDIA GPU; add SIMULATE=1 to rehearse on the simulated device")
    names, path = arguments.stages or list(STAGES), Path(arguments.out, record.FILE_NAME)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            return _run(names, path, arguments.simulate, arguments.limit, Path(scratch))
        except ValueError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    sys.exit(main())
