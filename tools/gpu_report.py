"""Everything that needs a GPU, in one run and one JSON file: `make gpu-report OUT=folder`.

It installs nothing and uses no network. Each stage is a process of its own with a time limit, so a
crash or a hang costs only that stage, and the file is rewritten after each.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from xml.etree import ElementTree

from tests.rigs import real_gpus

ROOT = Path(__file__).parent.parent
#: Seconds for the whole run, and the most that the first two stages may take of it.
TOTAL, TESTS, SANITIZER, GRACE = 450, 170, 50, 8
SANITIZED = "head_and_tail or halves or channel_arrays or summed"


def run(command, limit):
    """Run in the checkout. At the limit, interrupt it, so that pytest still writes its report."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.monotonic()
        process = subprocess.Popen(
            command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True
        )
        for stop, patience in ((signal.SIGINT, limit), (signal.SIGKILL, GRACE)):
            try:
                process.wait(patience)
            except subprocess.TimeoutExpired:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, stop)
        status, seconds = process.wait(), round(time.monotonic() - start, 1)
        log.seek(0)
        return {
            "status": status,
            "seconds": seconds,
            "cut_short": seconds >= limit,
            "output": log.read()[-3000:],
        }


def selection(simulated):
    if simulated:
        return ["--simulate", "-m", "simulated and not slow", "tests/test_streams.py"]
    return ["--require-gpu", "-m", "gpu" if real_gpus() > 1 else "gpu and not multi_gpu", "tests"]


def tests(simulated, scratch, left):
    report = scratch / "tests.xml"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        f"--junitxml={report}",
    ]
    command += ["--continue-on-collection-errors", "--tb=short", *selection(simulated)]
    if importlib.util.find_spec("xdist") and not simulated:
        command += ["-n", str(min(os.cpu_count(), 8))]
    result = run(command, TESTS)
    result.update(passed=0, failed={}, skipped={})
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        name = f"{case.get('classname')}::{case.get('name')}"
        if problems := [*case.iter("failure"), *case.iter("error")]:
            result["failed"][name] = (problems[0].text or "")[-1500:]
        elif (skip := case.find("skipped")) is not None:
            result["skipped"][name] = skip.get("message")
        else:
            result["passed"] += 1
    return result


def sanitizer(simulated, scratch, left):
    tool = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )
    if simulated or tool is None:
        return {"status": 0, "skipped": "needs a real GPU and compute-sanitizer"}
    # Without the pool each array is an allocation of its own, so that any overrun is seen.
    arguments = [
        "-q",
        "-p",
        "no:cacheprovider",
        "-m",
        "gpu",
        "-k",
        SANITIZED,
        "tests/test_layouts.py",
    ]
    code = f"import cupy, pytest; cupy.cuda.set_allocator(None); exit(pytest.main({arguments!r}))"
    options = ["--tool=memcheck", "--error-exitcode=9", "--report-api-errors=no"]
    return run([tool, *options, sys.executable, "-c", code], SANITIZER)


def timings(simulated, scratch, left):
    rows = scratch / "rows.jsonl"
    rows.touch()
    command = [
        sys.executable,
        "-m",
        "tools.gpu_report",
        "--rows",
        str(rows),
        *["--simulate"] * simulated,
    ]
    result = run(command, left - GRACE)
    for line in rows.read_text().splitlines():
        with contextlib.suppress(ValueError):  # the last line of a run that was killed
            section, row = json.loads(line)
            result.setdefault(section, []).append(row)
    return result


def write_rows(path, simulated):
    """The timing stage's own process."""
    if simulated:
        from tests import simulator

        simulator.install()
    from benchmarks import gpu
    from cudnn_act.cli import info

    def machine(bench):
        yield {"versions": info.versions(), "devices": info.devices(), "backends": info.backends()}

    bench, failed = gpu.Bench(simulated), False
    with open(path, "a", buffering=1) as file:
        for section in (machine, *gpu.SECTIONS):
            try:
                for row in section(bench):
                    failed |= "ours" in row.get("errors", ())
                    print(json.dumps([section.__name__, row]), file=file)
            except Exception:
                failed = True
                print(json.dumps([section.__name__, {"error": traceback.format_exc()}]), file=file)
    if simulated:
        simulator.MACHINE.verify()
    return int(failed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="where gpu-report.json goes")
    parser.add_argument("--simulate", action="store_true", help="rehearse on the simulated device")
    parser.add_argument("--rows", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rows:
        return write_rows(arguments.rows, arguments.simulate)
    if arguments.folder is None:
        parser.error("name a folder for the report: make gpu-report OUT=folder")
    if not (arguments.simulate or real_gpus()):
        parser.error("there is no NVIDIA GPU; add SIMULATE=1 to rehearse on the simulated device")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    target, deadline = arguments.folder / "gpu-report.json", time.monotonic() + TOTAL
    report = {"simulated": arguments.simulate}
    if arguments.simulate:
        report["warning"] = "SIMULATED: a rehearsal. No figure here says anything about a GPU."
    stages = (tests, sanitizer, timings)
    with tempfile.TemporaryDirectory() as scratch:
        # The simulator's stand-in images must never reach the user's own cache.
        os.environ["CUDNN_ACT_CACHE_DIR"] = scratch
        for stage in stages:
            print(f"{stage.__name__} ...", end=" ", flush=True)
            result = stage(arguments.simulate, Path(scratch), deadline - time.monotonic())
            report[stage.__name__] = result
            verdict = (
                "cut short" if result.get("cut_short") else "FAILED" if result["status"] else "ok"
            )
            print("skipped" if "seconds" not in result else f"{verdict} ({result['seconds']} s)")
            partial = target.with_suffix(".partial")
            partial.write_text(json.dumps(report, indent=1) + "\n")
            partial.replace(target)
    print(f"wrote {target}{' (simulated)' * arguments.simulate}")
    return int(any(report[stage.__name__]["status"] for stage in stages))


if __name__ == "__main__":
    sys.exit(main())
