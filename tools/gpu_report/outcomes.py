"""A pytest plugin that logs each test's fate as it happens, and the reader of that log.

pytest's own reports are written at the end, and leave out the tests that never ran.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

from tools.gpu_report.process import append, events

OUTCOMES = ("passed", "failed", "skipped", "unfinished")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path, help="the file that each test's fate is added to")


def pytest_configure(config: pytest.Config) -> None:
    is_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(_Worker() if is_worker else _Log(config.getoption("--outcomes")))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """The tests that settle an assumption in docs/testing.md run before time can run out."""
    items.sort(key=lambda item: not item.get_closest_marker("assumption"))


class _Log:
    def __init__(self, path: Path) -> None:
        self.path = path

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        append(self.path, "collected", [item.nodeid for item in session.items], "")

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        append(self.path, "collected", list(ids), "")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._failed(report)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        append(self.path, "started", [nodeid], "")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._failed(report)
        elif report.skipped:
            reason = (
                report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
            )
            append(self.path, "skipped", [report.nodeid], reason.removeprefix("Skipped: "))
        elif report.when == "teardown":
            append(self.path, "passed", [report.nodeid], "")

    def _failed(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        """The first line of the message is the error, and the rest is its traceback."""
        text = report.longreprtext.strip()
        errors = [line[1:].strip() for line in text.splitlines() if line.startswith("E ")]
        headline = " ".join(errors[:3]) or text.rpartition("\n")[2]
        append(self.path, "failed", [report.nodeid], f"{headline}\n{text[-2000:]}")


class _Worker:
    """After a fault on the GPU every later test would fail too, so have xdist start anew."""

    failed = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.failed = report.failed

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Iterator[None]:
        if self.failed and "cupy" in sys.modules:
            try:
                sys.modules["cupy"].cuda.runtime.deviceSynchronize()
            except RuntimeError:
                os._exit(1)
        return (yield)


def read(log: Path) -> dict[str, dict[str, str]]:
    """For each outcome, its tests and their messages. Each collected test is under exactly one."""
    fates: dict[str, tuple[str, str]] = {}
    for event, names, message in events(log):
        for name in names:
            so_far = fates.setdefault(name, ("unfinished", "never started"))[0]
            if event == "started":
                fates[name] = "unfinished", "interrupted"
            elif event != "collected" and (
                so_far == "unfinished" or (event == "failed" and so_far != "failed")
            ):
                fates[name] = event, message
    return {
        outcome: {name: message for name, (fate, message) in fates.items() if fate == outcome}
        for outcome in OUTCOMES
    }
