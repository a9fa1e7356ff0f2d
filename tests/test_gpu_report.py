"""`make gpu-report` and `--require-gpu`, where there is no GPU."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks import gpu
from tests.support import ROOT
from tools import gpu_report


def run(*command):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False
    )


def test_requiring_a_gpu_turns_the_skip_into_a_failure():
    command = (sys.executable, "-m", "pytest", "-q", "-m", "multi_gpu", "tests/test_streams.py")
    skipping, requiring = run(*command), run(*command, "--require-gpu")
    assert (skipping.returncode, requiring.returncode) == (0, 1)
    assert "skipped" in skipping.stdout
    assert "needs an NVIDIA GPU" in requiring.stdout


def test_a_stage_that_hangs_is_cut_short_and_its_output_kept():
    result = gpu_report.run(
        [sys.executable, "-uc", "print('so far'); import time; time.sleep(99)"], 2
    )
    assert result["cut_short"]
    assert "so far" in result["output"]


def test_without_a_gpu_no_report_is_written(tmp_path):
    done = run("make", "gpu-report", f"OUT={tmp_path}", f"PYTHON={sys.executable}")
    assert "there is no NVIDIA GPU" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_rehearsal_runs_every_section_and_is_marked_as_simulated(tmp_path, need):
    need("cupy_backends")
    done = run("make", "gpu-report", f"OUT={tmp_path}", "SIMULATE=1", f"PYTHON={sys.executable}")
    assert done.returncode == 0, done.stdout
    (path,) = tmp_path.iterdir()
    report = json.loads(path.read_text())
    assert report["simulated"] is True
    assert report["tests"]["passed"] > 0
    assert {section.__name__ for section in gpu.SECTIONS} <= report["timings"].keys()
