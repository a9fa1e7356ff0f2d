"""The built wheel on Windows, under Wine, and on AArch64 Linux, under qemu-user.

These install from package indexes, so they run with `make platforms`, and in CI.
"""

import pickle
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from conftest import missing
from testkit.helpers import ROOT, assert_same_bits
from tests.platforms import results
from tests.platforms.guests import AArch64, Windows, run

pytestmark = pytest.mark.platforms

ON_THE_HOST = "not (slow or gpu or simulated or opencl)"
#: The folders, files or single tests that each platform runs. qemu is much slower than Wine, fails
#: at a fork among threads, and keeps memory for each thread that has ended.
HOST_TESTS = {
    "windows": """
        api/test_blending.py api/test_calls.py api/test_descriptors.py api/test_from_result.py
        api/test_fuse.py api/test_known_faults.py api/test_layers.py backends/cpu
        backends/test_caches.py backends/test_large.py backends/test_layouts.py
        backends/test_targets.py calls cli formula/test_formula.py ops/test_accuracy.py
        ops/test_channels.py
    """,
    "aarch64": """
        api/test_known_faults.py backends/test_layouts.py
        backends/cpu/test_concurrency.py::test_the_thread_count_does_not_change_a_bit
        backends/cpu/test_crashes.py::test_64_strided_arrays_on_a_small_stack
        backends/cpu/test_threads.py::test_every_item_is_done_exactly_once
        backends/cpu/test_threads.py::test_sums_repeat_while_callers_compete_for_workers
    """,
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def installed(kind, wheel):
    """Not in pytest's folder, which would keep several gigabytes after the run."""
    if absent := [program for program in kind.programs if not shutil.which(program)]:
        missing(f"needs {', '.join(absent)}")
    with tempfile.TemporaryDirectory(prefix="cudnn-act-platform-") as folder:
        guest = kind(Path(folder))
        try:
            guest.create(wheel)
            yield guest
        finally:
            guest.close()


@pytest.fixture(scope="module")
def windows(wheel):
    yield from installed(Windows, wheel)


@pytest.fixture(scope="module")
def aarch64(wheel):
    yield from installed(AArch64, wheel)


@pytest.fixture(params=[pytest.param(n, marks=pytest.mark.xdist_group(n)) for n in HOST_TESTS])
def platform(request):
    return request.param


@pytest.fixture
def guest(request, platform):
    return request.getfixturevalue(platform)


def run_tests(guest, tests):
    """The summary of a run in which nothing failed."""
    paths = [f"tests/{test}" for test in tests.split()]
    report = guest.python("-m", "pytest", "-q", "--tb=short", "-m", ON_THE_HOST, *paths)
    print(report)
    return report.strip().splitlines()[-1]


def assert_same_results(guest):
    inputs = results.inputs()
    (guest.work / "inputs").write_bytes(pickle.dumps(inputs))
    guest.python("-m", "tests.platforms.results", "inputs", "results")
    theirs, ours = pickle.loads((guest.work / "results").read_bytes()), results.by_name(inputs)
    assert theirs.keys() == ours.keys()
    for name, want in ours.items():
        try:
            assert_same_bits(theirs[name], want)
        except AssertionError as error:
            pytest.fail(f"{name}: {error}")
    print(f"{len(ours)} results of {sum(y.size for y in ours.values()):,} values are the same")


def test_the_installed_command_knows_its_platform_and_passes_its_check(guest, platform):
    host = {"windows": "Windows AMD64", "aarch64": "Linux aarch64"}[platform]
    assert re.search(rf"host +{host}", guest.run(*guest.command, "info"))
    assert re.search(r"cpu +ok +10 of 10", guest.run(*guest.command, "check"))


def test_every_activation_and_gradient_has_this_machines_bits(guest):
    assert_same_results(guest)


def test_the_host_tests_pass(guest, platform):
    run_tests(guest, HOST_TESTS[platform])


@pytest.mark.slow
def test_a_neoverse_v2_has_this_machines_bits(aarch64):
    with aarch64.as_neoverse_v2():
        assert "works: neoverse-v2" in aarch64.run(*aarch64.command, "info")
        assert_same_results(aarch64)


@pytest.mark.slow
@pytest.mark.parametrize("extras", ["cu12", "cu13", "opencl,onnx"])
def test_the_extras_have_wheels_for_the_platform(guest, wheel, extras):
    guest.pip("install", "--dry-run", "--target", guest.folder / "unused", f"{wheel}[{extras}]")


@pytest.mark.slow
def test_cudnn_makes_descriptors_and_nvrtc_compiles_on_windows(windows, wheel):
    windows.install(f"{wheel}[cu12]")
    assert "skipped" not in run_tests(windows, "backends/cudnn")
    windows.python(
        "-c",
        "import numpy as np, cudnn_act as ca\n"
        "from cudnn_act.support import disk_cache\n"
        "from cudnn_act.backends.cuda import nvrtc\n"
        "source = ca.gelu.explain(np.ones(9, 'f2'), backend='cuda').source\n"
        "disk_cache.store(source, nvrtc.compile_source(source, nvrtc.architecture(90)))\n"
        "assert disk_cache.find(source).read_bytes()[1:4] == b'ELF'\n"
        "assert disk_cache.location().match('AppData/Local/cudnn_act/Cache/kernels')\n",
    )
