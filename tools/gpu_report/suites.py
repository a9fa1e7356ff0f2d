"""The stages that run pytest: the hardware tests, the sanitizer and the sweep of all float32."""

import concurrent.futures
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Sequence

from testkit.rigs import real_gpus
from tools.gpu_report import outcomes
from tools.gpu_report.process import Setting
from tools.gpu_report.record import Result

#: The sanitizer's tools with their options. Each watches the tests in ``_WATCHED`` that have its
#: name as a marker. The padding keeps a read past one allocation from landing in the next.
SANITIZED = {"memcheck": ["--padding=64"], "racecheck": []}
_WATCHED = (
    "tests/backends/test_layouts.py",
    "tests/reductions/test_reductions.py",
    "tests/reductions/test_ops.py",
)


def run_pytest(
    name: str, setting: Setting, arguments: Sequence[str], under: Sequence[str] = ()
) -> Result:
    """Run pytest, as an argument of the command `under` if there is one."""
    log = setting.new_file()
    command = [*under, sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command += ["-p", outcomes.__name__, f"--outcomes={log}", "--continue-on-collection-errors"]
    # Each worker would otherwise start a thread for every core.
    threads = {"OMP_NUM_THREADS": "2"} if "-n" in arguments else {}
    ended = setting.run([*command, *arguments], **threads)
    found = outcomes.read(log)
    problems = [f"{test}: {text.splitlines()[0]}" for test, text in found["failed"].items()]
    if unfinished := found["unfinished"]:
        running = [test for test, state in unfinished.items() if state == "interrupted"]
        cause = "out of time" if ended.cut_short else f"status {ended.status}"
        problems.insert(0, f"{cause}, {len(unfinished)} unfinished: {', '.join(running[:3])}")
    if not problems and (ended.status or not found["passed"]):
        problems.append(f"{name}: status {ended.status}, after printing: {ended.output[-300:]}")
    return {"problems": problems, "tests": {name: found}, "details": {name: ended.output}}


def _select(setting: Setting, markers: str) -> list[str]:
    """A rehearsal only runs the tests that are marked `rehearsed`; `make test` has the others."""
    cache = f"--kernel-cache={setting.scratch}"
    if setting.simulated:
        return [cache, "--simulate", "-m", f"simulated and rehearsed and {markers}"]
    gpus = "gpu" if real_gpus() > 1 else "gpu and not multi_gpu"
    return [cache, "--require-gpu", "-m", f"{gpus} and {markers}"]


def _workers(setting: Setting, most: int) -> list[str]:
    if setting.simulated or not importlib.util.find_spec("xdist"):
        return []
    # Tests are handed out singly, so that they start in order and long ones do not queue up.
    count = min(len(os.sched_getaffinity(0)), most)
    return ["-n", str(count), "--dist=load", "--maxschedchunk=1"]


def tests(setting: Setting) -> Result:
    selection = _select(setting, "not exhaustive")
    return run_pytest("tests", setting, [*selection, *_workers(setting, 8), "tests"])


def exhaustive(setting: Setting) -> Result:
    selection = _select(setting, "exhaustive")
    arguments = [*selection, *_workers(setting, 16), "tests/backends/test_exhaustive.py"]
    return run_pytest("exhaustive", setting, arguments)


def sanitizer(setting: Setting) -> Result:
    """A rehearsal runs the same tests without the tool."""
    program = shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path="/usr/local/cuda/bin"
    )
    if program is None and not setting.simulated:
        return {"problems": [], "skipped": "compute-sanitizer is not installed"}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        parts = list(pool.map(lambda tool: _sanitize(tool, program, setting), SANITIZED))
    if all("skipped" in part for part in parts):
        return parts[0]
    return {
        "problems": [problem for part in parts for problem in part["problems"]],
        "tests": {name: found for part in parts for name, found in part.get("tests", {}).items()},
        "details": {name: text for part in parts for name, text in part["details"].items()},
    }


def _sanitize(tool: str, program: str | None, setting: Setting) -> Result:
    selection = _select(setting, f"{tool} and not slow")
    arguments = [*selection, "--unguarded", *_WATCHED]
    if program is None or setting.simulated:
        return run_pytest(tool, setting, arguments)
    return watched(tool, setting, [program, *SANITIZED[tool]], arguments)


def watched(
    tool: str, setting: Setting, program: Sequence[str], arguments: Sequence[str]
) -> Result:
    """Run pytest under one of compute-sanitizer's tools, and add what that found."""
    log = setting.new_file()
    under = [*program, f"--tool={tool}", f"--log-file={log}", "--launch-timeout=0"]
    under += ["--report-api-errors=no", "--print-limit=10"]
    result = run_pytest(tool, setting, arguments, under)
    text = log.read_text(errors="replace")
    result["details"][f"{tool} log"] = text[:6000]
    if "Device not supported" in text:
        reason = "compute-sanitizer does not support this device"
        return {"problems": [], "skipped": reason, "details": result["details"]}
    if not re.search(r"SUMMARY: 0 (errors|hazards)", text):
        lines = [line.strip("= ") for line in text.splitlines() if line.strip("= ")]
        result["problems"].insert(0, f"{tool}: {'; '.join(lines[1:5]) or 'gave no summary'}")
    return result
