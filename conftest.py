"""Options, markers and the fixtures that choose a device. At the root, so doctests get them too."""

import gc
import importlib
import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import cudnn_act as ca
from cudnn_act.calls import dispatch
from testkit import rigs

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

SIMULATED = pytest.param("simulated", marks=pytest.mark.simulated)
HARDWARE = pytest.param("hardware", marks=pytest.mark.gpu)
OPENCL = pytest.param("opencl", marks=pytest.mark.opencl)
HARDWARE_MARKERS = ("gpu", "cudnn", "multi_gpu")


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail hardware tests that would skip"
    )
    parser.addoption(
        "--require-all",
        action="store_true",
        help="fail tests that would skip without an OpenCL driver or a model from the hub",
    )
    parser.addoption("--simulate", action="store_true", help="simulate even if there is a GPU")
    parser.addoption(
        "--real-nvrtc", action="store_true", help="NVRTC compiles simulated kernels too"
    )
    parser.addoption("--kernel-cache", help="a folder that all workers keep their kernels in")
    parser.addoption(
        "--unguarded",
        action="store_true",
        help="end each CUDA array where its allocation ends, so that memcheck sees any overrun",
    )


def pytest_configure(config):
    if not (cache := config.getoption("--kernel-cache")):
        cache = tempfile.mkdtemp(prefix="cudnn-act-tests-")
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
    os.environ["CUDNN_ACT_CACHE_DIR"] = cache
    if hasattr(config, "workerinput"):  # spinning threads would take the other workers' cores
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    # A process has either real CuPy on real GPUs, or real CuPy on the simulated ones.
    config.gpus = 0 if config.getoption("--simulate") else rigs.real_gpus()
    config.simulating = not config.gpus and all(
        (importlib.util.find_spec("cupy"), shutil.which(os.environ.get("CXX", "g++")))
    )
    if config.simulating:
        from testkit import simulator

        simulator.install(config.getoption("--real-nvrtc"))
    if config.getoption("--unguarded"):
        importlib.import_module("cupy").cuda.set_allocator(None)  # the pool rounds sizes up


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Add the markers that follow from a test's fixtures, or hold on one of its devices only."""
    for item in items:
        # Each new formula costs PoCL a third of a second.
        if item.get_closest_marker("opencl") and item.get_closest_marker("slow_on_opencl"):
            item.add_marker("slow")
        if "download" in getattr(item, "fixturenames", ()):
            item.add_marker("hub")
        for fixture, marker in (("libcudnn", "cudnn"), ("two_gpus", "multi_gpu")):
            if fixture in getattr(item, "fixturenames", ()) and item.get_closest_marker("gpu"):
                item.add_marker(marker)


def pytest_runtest_setup(item):
    config = item.config
    if any(item.get_closest_marker(marker) for marker in HARDWARE_MARKERS):
        reason = None
        if not config.gpus:
            reason = "needs an NVIDIA GPU"
        elif item.get_closest_marker("multi_gpu") and config.gpus < 2:
            reason = "needs two NVIDIA GPUs"
        elif item.get_closest_marker("cudnn") and "cudnn" not in ca.available_backends():
            reason = "needs a working libcudnn"
        if reason:
            (pytest.fail if config.getoption("--require-gpu") else pytest.skip)(reason)
    if item.get_closest_marker("simulated") and not config.simulating:
        if config.gpus:
            pytest.skip("this process has a real GPU; run with --simulate")
        missing("the simulated device needs CuPy and g++")
    if item.get_closest_marker("opencl"):
        try:
            dispatch.backend("opencl").check()
        except ca.BackendUnavailableError as error:
            optional(config, str(error))


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report):
    """A fault on the GPU fails every later call of its process, so have xdist start another."""
    is_worker = "PYTEST_XDIST_WORKER" in os.environ
    if report.failed and is_worker and "gpu" in report.keywords and "cupy" in sys.modules:
        try:
            sys.modules["cupy"].cuda.runtime.deviceSynchronize()
        except RuntimeError:
            os._exit(1)


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """With torch, JAX and transformers loaded, full collections take much of the run."""
    gc.collect()
    gc.freeze()


def missing(reason):
    """A library or program that CI has must not go missing there unnoticed."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def optional(config, reason):
    """For the OpenCL driver and the hub, which CI hides from one run and requires in the next."""
    (pytest.fail if config.getoption("--require-all") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def need():
    """`need("torch")` is that module, or else skips the test. In CI it fails the test."""

    def load(name):
        try:
            return importlib.import_module(name)
        except ImportError as error:
            return missing(f"needs {name}: {error}")

    return load


@pytest.fixture(scope="session")
def download(need, pytestconfig):
    """`download(model, *files)` is the folder that holds them, or else skips the test."""

    def fetch(model, *files):
        hub = need("huggingface_hub")
        try:
            paths = [hub.hf_hub_download(model, file) for file in files]
        except Exception as error:  # the hub and its HTTP client have many kinds
            return optional(pytestconfig, f"cannot download {model}: {type(error).__name__}")
        return Path(paths[0].removesuffix(files[0]))

    return fetch


@pytest.fixture
def machine():
    """The simulated machine. Whatever a driver would have refused fails the test."""
    from testkit.simulator import MACHINE

    MACHINE.calls.clear()
    MACHINE.launches.clear()
    yield MACHINE
    MACHINE.verify()


def make_rig(request):
    if request.param == "host":
        return rigs.HostRig()
    if request.param == "opencl":
        return rigs.OpenClRig()
    if request.param == "simulated":
        request.getfixturevalue("machine")
    return rigs.CudaRig()


@pytest.fixture(params=["host", SIMULATED, HARDWARE, OPENCL])
def rig(request):
    """Every device."""
    return make_rig(request)


@pytest.fixture(params=[SIMULATED, HARDWARE, OPENCL])
def accelerator(request):
    """Every device but the host."""
    return make_rig(request)


@pytest.fixture(params=[SIMULATED, HARDWARE])
def cuda(request):
    """An NVIDIA GPU, real or simulated."""
    return make_rig(request)


@pytest.fixture
def two_gpus(cuda):
    return cuda


@pytest.fixture(scope="session")
def libcudnn():
    """The real library, which needs no GPU for its descriptors."""
    from cudnn_act.backends.cudnn.library import library

    try:
        return library()
    except ca.BackendUnavailableError as error:
        return missing(str(error))


@pytest.fixture(autouse=True, scope="session")
def _names_in_docstrings(doctest_namespace):
    doctest_namespace.update(ca=ca, np=np)
