"""Running a stage's processes under a time limit."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
#: Seconds between the interrupt and the kill. pytest-xdist waits 10 for a worker that hangs, and
#: only then does pytest write its results.
GRACE = 15
#: Under the first, a test fails for a missing library. Under the second, each process would
#: compile torch's Python anew.
_UNSET = ("CI", "PYTHONDONTWRITEBYTECODE")


class Ended(NamedTuple):
    status: int
    cut_short: bool
    #: The end of what it printed.
    output: str


@dataclasses.dataclass(frozen=True)
class Setting:
    """What all processes of one stage share."""

    simulated: bool
    #: For logs and the kernel caches. All stages of one command have the same.
    scratch: Path
    #: By `time.monotonic`.
    deadline: float

    def new_file(self) -> Path:
        descriptor, name = tempfile.mkstemp(dir=self.scratch)
        os.close(descriptor)
        return Path(name)

    def run(self, command: Sequence[str | Path], **variables: str) -> Ended:
        """Run in the checkout. At the deadline it is interrupted, so that it can still report."""
        environment = {
            **{name: value for name, value in os.environ.items() if name not in _UNSET},
            # The simulator's stand-in images must never reach the user's own cache.
            "CUDNN_ACT_CACHE_DIR": str(self.scratch),
            "HF_HUB_OFFLINE": "1",
            "PYTHONFAULTHANDLER": "1",
            "PYTHONUNBUFFERED": "1",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            **variables,
        }
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
            )
            try:
                cut_short = not _ends_within(process, self.deadline - time.monotonic())
                if cut_short:
                    _signal(process, signal.SIGINT)
                    _ends_within(process, GRACE)
            finally:
                _signal(process, signal.SIGKILL)  # also its children, which may hold the GPU
            status = process.wait()
            log.seek(0)
            return Ended(status, cut_short, log.read()[-4000:])


def _ends_within(process: subprocess.Popen[bytes], seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(max(seconds, 0))
    return process.returncode is not None


def _signal(process: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)
