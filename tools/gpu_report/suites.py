"""The stages that run pytest: the hardware tests, the sanitizer and the sweep of all float32."""

import concurrent.futures
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from testkit.rigs import real_gpus
from tools.gpu_report.process import ROOT, Setting
from tools.gpu_report.record import Result

#: The sanitizer's tools with their options. Each watches the tests that have its name as a marker.
#: The padding keeps a read past one allocation from landing in the next.
SANITIZED = {"memcheck": ["--padding=64"], "racecheck": []}
_COMPILER = "tests/torch/compiler"
_OUTCOMES = {"failure": "failed", "error": "failed", "skipped": "skipped"}


def _read_junit(path: Path) -> dict[str, dict[str, str]]:
    """For each outcome, its tests and their messages. A failure's traceback follows its message."""
    found: dict[str, dict[str, str]] = {"passed": {}, "failed": {}, "skipped": {}}
    try:
        cases = ElementTree.parse(path).findall(".//testcase[@name]")  # an interrupted one has none
    except ElementTree.ParseError:  # pytest was killed before it wrote the file
        return found
    for case in cases:
        name = f"{case.get('classname')}.{case.get('name')}".lstrip(".")
        verdict = next((child for child in case if child.tag in _OUTCOMES), None)
        if verdict is None:
            found["passed"][name] = ""
            continue
        outcome, message = _OUTCOMES[verdict.tag], " ".join(verdict.get("message", "").split())
        text = (verdict.text or "").strip()
        if message == "collection failure":
            message = text.rpartition("\n")[2].removeprefix("E").strip()
        traceback = f"\n{text[-2000:]}" if outcome == "failed" else ""
        found[outcome].setdefault(name, message[:300] + traceback)
    return found


def run_pytest(
    name: str, setting: Setting, arguments: Sequence[str], under: Sequence[str] = ()
) -> Result:
    """Run pytest, as an argument of the command `under` if there is one."""
    junit = setting.new_file()
    # With these options the output ends with the names of the tests that were started last.
    command = [*under, sys.executable, "-m", "pytest", "-v", "--no-summary", "--tb=short"]
    command += [f"--junitxml={junit}", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    # Each worker would otherwise start a thread for every core.
    threads = {"OMP_NUM_THREADS": "2"} if "-n" in arguments else {}
    ended = setting.run([*command, *arguments], **threads)
    found = _read_junit(junit)
    problems = [f"{test}: {text.splitlines()[0]}" for test, text in found["failed"].items()]
    # pytest's status is 1 if it ran every test and some failed.
    if ended.cut_short or ended.status != bool(problems) or not (found["passed"] or problems):
        cause = "out of time" if ended.cut_short else f"status {ended.status}"
        problems.insert(0, f"{name}: {cause}, after printing: {ended.output[-300:]}")
    return {"problems": problems, "tests": {name: found}, "details": {name: ended.output}}


def _select(setting: Setting, markers: str) -> list[str]:
    """A rehearsal only runs the tests that are marked `rehearsed`; `make test` has the others."""
    if setting.simulated:
        option, device = "--simulate", "rehearsed and not gpu and not opencl"
    else:
        option, device = "--require-gpu", "gpu" if real_gpus() > 1 else "gpu and not multi_gpu"
    # This `-m` replaces the one in pyproject.toml, so it has to repeat `not slow`.
    markers = f"{device} and not slow and {markers}"
    return [f"--kernel-cache={setting.scratch}", option, "-m", markers]


def _files_with(marker: str) -> list[str]:
    """Collecting only these files spares each worker some ten seconds."""
    paths = sorted((ROOT / "tests").rglob("test_*.py"))
    return [str(path) for path in paths if f"mark.{marker}" in path.read_text("utf-8")]


def _in_parallel(name: str, setting: Setting, markers: str, *paths: str) -> Result:
    arguments = [*_select(setting, markers), *paths]
    if importlib.util.find_spec("xdist") and not setting.simulated:
        # Tests are handed out singly, so that they start in order and long ones do not queue up.
        count = min(len(os.sched_getaffinity(0)), 16)
        arguments += ["-n", str(count), "--dist=load", "--maxschedchunk=1"]
    return run_pytest(name, setting, arguments)


def assumptions(setting: Setting) -> Result:
    markers = "assumption and not exhaustive"
    return _in_parallel("assumptions", setting, markers, *_files_with("assumption"))


def compiler(setting: Setting) -> Result:
    return _in_parallel("compiler", setting, "not assumption", _COMPILER)


def tests(setting: Setting) -> Result:
    """All that the two stages above leave."""
    return _in_parallel("tests", setting, "not assumption", "tests", f"--ignore={_COMPILER}")


def exhaustive(setting: Setting) -> Result:
    return _in_parallel("exhaustive", setting, "exhaustive", *_files_with("exhaustive"))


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
    arguments = [*_select(setting, tool), "--unguarded", *_files_with(tool)]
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
