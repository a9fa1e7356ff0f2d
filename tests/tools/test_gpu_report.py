"""`make gpu-report`, `make gpu-publish` and `--require-gpu`, where there is no GPU."""

import concurrent.futures
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time

import pytest

from testkit.helpers import ROOT
from tools.gpu_report import process, publish, record, sections, suites
from tools.gpu_report.process import Setting
from tools.gpu_report.stages import COMMANDS, STAGES
from tools.gpu_report.summary import summary

pytestmark = pytest.mark.report

#: Makes the packages that a GPU machine is likely to lack look as if they were not installed.
HIDE = """
import sys
from importlib.machinery import PathFinder

class Without(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name not in ("platformdirs", "dask", "distributed", "pyopencl"):
            return super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = Without
"""


def run(*command, **variables):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **variables}
    return subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False
    )


def make_report(folder, *options, **variables):
    command = ("make", "gpu-report", f"OUT={folder}", f"PYTHON={sys.executable}")
    return run(*command, *options, **variables)


@pytest.fixture
def setting(tmp_path):
    return Setting(True, tmp_path, time.monotonic() + 300)


def test_requiring_a_gpu_turns_the_skip_into_a_failure():
    command = (sys.executable, "-m", "pytest", "-q", "-m", "multi_gpu", "tests/api/test_streams.py")
    skipping, requiring = run(*command), run(*command, "--require-gpu")
    assert (skipping.returncode, requiring.returncode) == (0, 1)
    assert "skipped" in skipping.stdout
    assert "needs an NVIDIA GPU" in requiring.stdout


@pytest.mark.parametrize(
    ("options", "complaint"),
    [((), "there is no NVIDIA GPU"), (("STAGES=smok",), "no stage is named smok; choose from")],
)
def test_a_report_that_cannot_start_writes_nothing(tmp_path, options, complaint):
    assert complaint in make_report(tmp_path, *options).stderr
    assert not list(tmp_path.iterdir())


def test_each_command_ends_within_ten_minutes_and_all_three_within_25():
    beside_the_stages = 5 + process.GRACE  # Python's start, and the wait for a process that hangs
    seconds = [beside_the_stages + sum(STAGES[n].limit for n in c) for c in COMMANDS.values()]
    assert len(seconds) == 3
    assert max(seconds) < 600
    assert sum(seconds) < 1500
    assert [*(name for names in COMMANDS.values() for name in names), "exhaustive"] == list(STAGES)


def test_the_manual_has_each_command_and_each_stages_limit():
    manual = (ROOT / "docs/testing.md").read_text("utf-8")
    assert re.findall(r"-m tools.gpu_report (\w+) +--out=report/", manual) == list(COMMANDS)
    commands = {name: f"`{word}`" for word, names in COMMANDS.items() for name in names}
    want = [(commands.get(name, "None"), name, str(stage.limit)) for name, stage in STAGES.items()]
    assert re.findall(r"^\| (\S+) \| `(\w+)` \| (\d+) \|", manual, re.MULTILINE) == want


def test_a_process_that_ignores_the_interrupt_is_killed_and_its_output_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "GRACE", 0.1)
    hang = "trap '' INT; echo so far; sleep 999"
    ended = Setting(True, tmp_path, time.monotonic() + 2).run(["sh", "-c", hang])
    assert ended.cut_short
    assert "so far" in ended.output


def run_tests(setting, source, *arguments):
    """The stage's problems, and the names of the tests with each outcome."""
    (setting.scratch / "test_it.py").write_text(textwrap.dedent(source))
    arguments = [f"--rootdir={setting.scratch}", *arguments, str(setting.scratch)]
    result = suites.run_pytest("it", setting, arguments)
    return result["problems"], {fate: list(tests) for fate, tests in result["tests"]["it"].items()}


def test_a_run_of_pytest_that_is_out_of_time_keeps_its_results(tmp_path, monkeypatch):
    source = """
        import pathlib, signal, time, pytest

        def test_passes(): pass
        def test_fails(): assert 1 == 2
        def test_skips(): pytest.skip("no such thing")
        def test_hangs():
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
            pathlib.Path(__file__).with_name("hanging").touch()
            time.sleep(999)
    """
    ends_within = process._ends_within

    def once_it_hangs(child, seconds):  # so that a slow machine does not decide the outcome
        while child.poll() is None and not (tmp_path / "hanging").exists():
            time.sleep(0.05)
        return ends_within(child, seconds)

    monkeypatch.setattr(process, "_ends_within", once_it_hangs)
    (tmp_path / "test_broken.py").write_text("import no_such_module")
    problems, found = run_tests(Setting(True, tmp_path, time.monotonic()), source)
    assert problems[0].startswith("it: out of time")
    assert problems[1:] == [
        "test_broken: ModuleNotFoundError: No module named 'no_such_module'",
        "test_it.test_fails: assert 1 == 2",
    ]
    assert (found["passed"], found["skipped"]) == (["test_it.test_passes"], ["test_it.test_skips"])


def test_a_fault_on_the_gpu_fails_only_the_test_that_caused_it(setting, need):
    need("xdist")
    (setting.scratch / "conftest.py").write_text(
        f"import runpy\nhooks = runpy.run_path({str(ROOT / 'conftest.py')!r})\n"
        "pytest_runtest_logreport = hooks['pytest_runtest_logreport']"
    )
    source = """
        import sys, unittest.mock, pytest

        @pytest.mark.gpu
        def test_faults():
            cupy = sys.modules["cupy"] = unittest.mock.Mock()
            cupy.cuda.runtime.deviceSynchronize.side_effect = RuntimeError("illegal address")
            cupy.cuda.runtime.deviceSynchronize()

        def test_comes_after():
            assert "cupy" not in sys.modules
    """
    problems, found = run_tests(setting, source, "-n", "1", "--dist=load", "--maxschedchunk=1")
    assert problems == ["test_it.test_faults: RuntimeError: illegal address"]
    assert found["passed"] == ["test_it.test_comes_after"]


@pytest.mark.parametrize(
    ("log", "verdict"),
    [
        ("ERROR SUMMARY: 0 errors", "ok"),
        ("RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", "ok"),
        (
            "Invalid __global__ read of size 16 bytes\nERROR SUMMARY: 10 errors",
            "Invalid __global__",
        ),
        ("", "gave no summary"),
        ("Error: Device not supported.\nERROR SUMMARY: 2 errors", "skipped"),
    ],
)
def test_the_sanitizers_log_decides_its_stage(setting, log, verdict):
    lines = "".join(f"========= {line}\n" for line in ["COMPUTE-SANITIZER", *log.splitlines()])
    mock = f"""
        import os, pathlib, sys
        options = dict(word.split("=") for word in sys.argv[1 : sys.argv.index(sys.executable)])
        pathlib.Path(options["--log-file"]).write_text({lines!r})
        os.execv(sys.executable, sys.argv[len(options) + 1 :])
    """
    (test := setting.scratch / "test_it.py").write_text("def test_passes(): pass")
    program = [sys.executable, "-c", textwrap.dedent(mock)]
    result = suites.watched("memcheck", setting, program, [str(test)])
    assert bool(result["problems"]) == (verdict not in ("ok", "skipped"))
    assert verdict in summary("sanitizer", {**result, "seconds": 0}, 1000)


#: A pytest plugin that keeps the source of each kernel that the simulated device loads, in a
#: file named after the last marker that the run selects by.
KEEP_SOURCES = """
import pathlib, pytest

@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    from testkit.simulator import kernels

    tool = config.getoption("-m").split()[-1]
    build = kernels.build

    def keeping(source, *rest, **named):
        with pathlib.Path(__file__).with_name(tool).open("a") as file:
            file.write(source + chr(0))
        return build(source, *rest, **named)

    kernels.build = keeping
"""


def assert_the_sanitizer_watched_every_skeleton(folder):
    """A rehearsal runs a part of the real selection, so what it reaches is reached on a GPU."""
    skeletons = {p.name: p.read_text() for p in (ROOT / "cudnn_act/backends/cuda").glob("*.cu")}
    sharing = {name for name, text in skeletons.items() if "__shared__" in text}
    assert sharing >= {"summing.cu", "tiled.cu"}
    for tool, wanted in ("memcheck", set(skeletons)), ("racecheck", sharing):
        sources = (folder / tool).read_text().split("\0")
        assert {name for name in wanted if any(skeletons[name] in s for s in sources)} == wanted
        tiled = [source for source in sources if skeletons["tiled.cu"] in source]
        assert {"SKINNY = true" in source for source in tiled} == {True, False}


def test_the_tests_are_collected_without_xdist():
    files = [str(p) for p in (ROOT / "tests").rglob("test_*.py") if "xdist" in p.read_text("utf-8")]
    options = ("-q", "--collect-only", "-p", "no:xdist", "-p", "no:cacheprovider")
    done = run(sys.executable, "-m", "pytest", *options, "-m", "platforms", *files)
    assert done.returncode == 0, done.stdout[-2000:]
    assert "test_platforms.py::" in done.stdout


def aborts(bench):
    yield {"op": "first"}
    os.abort()


def raises(bench):
    raise KeyError("no such thing")


def works(bench):
    yield {"op": "last"}
    yield {"op": "relu", "errors": {"cuDNN": "refused"}}


@pytest.mark.simulated
def test_a_crash_costs_only_its_section_and_any_contenders_error_fails_the_stage(setting):
    result = sections.run([[aborts, raises, works]], setting)
    assert [len(result["rows"].get(name, ())) for name in ("aborts", "raises", "works")] == [
        1,
        0,
        2,
    ]
    crash, error, refusal = result["problems"]
    assert crash.startswith("aborts, after first: status -6")
    assert error.startswith("raises: KeyError: 'no such thing' (test_gpu_report.py:")
    assert refusal == "works, relu, cuDNN: refused"


def test_a_summary_shows_each_cause_once_and_keeps_to_its_room():
    problems = [f"test_{n}: illegal address {n}" for n in range(500)] + ["test_x: another cause"]
    problems += [f"test_y: {'ab'[n % 2] * n}" for n in range(1, 80)]
    text = summary("tests", {"problems": problems, "seconds": 1}, 600)
    assert "FAILED" in text
    assert "(500 alike) test_0: illegal address 0\n  ! test_x: another cause" in text
    assert len(text) < 700


def as_if_real(report, folder, card="Test Card 9000", **stages):
    """A copy of a rehearsal's file that claims a card, for publishing into a copy of the docs."""
    folder.mkdir()
    stages = stages or report["stages"]
    record.write(
        {**report, "simulated": False, "card": card, "stages": stages}, folder / record.FILE_NAME
    )
    return folder


def rehearse(folder, word, **variables):
    """The limits are a GPU machine's, and this one is small and runs other tests too."""
    options = "--simulate", "--limit=1000", f"--out={folder}"
    command = sys.executable, "-m", "tools.gpu_report", word, *options
    return run(*command, OMP_NUM_THREADS="1", **variables)


def pages(docs):
    return [(docs / name).read_text() for name in ("benchmarks.md", "numerics.md")]


@pytest.mark.simulated
def test_a_rehearsal_without_the_optional_packages_runs_merges_and_publishes(
    tmp_path, need, libcudnn
):
    """One test, because everything here needs the rehearsal, which takes a minute."""
    need("torch")
    (tmp_path / "sitecustomize.py").write_text(HIDE)
    (tmp_path / "keep_sources.py").write_text(KEEP_SOURCES)
    hidden = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    assert run(sys.executable, "-c", "import platformdirs", **hidden).returncode
    printed, files = {}, [tmp_path / word / record.FILE_NAME for word in COMMANDS]
    hidden["PYTEST_PLUGINS"] = "keep_sources"
    with concurrent.futures.ThreadPoolExecutor() as pool:
        runs = pool.map(lambda word: rehearse(tmp_path / word, word, **hidden), COMMANDS)
    for (word, names), done in zip(COMMANDS.items(), runs, strict=True):
        assert done.returncode == 0, done.stdout + done.stderr
        assert re.findall(r"== (\w+): ok", done.stdout) == list(names)
        assert len(done.stdout) < 12_000
        printed[word] = done.stdout
    fallback = "celu", "selu", "hardsigmoid", "thresholded_relu"
    for line in (
        "opencl: skipped",
        "cuda works: .*rows",
        "torch works: .*a compiled region",
        *(f"descriptors, {mode} float32: .* of a copy" for mode in ("relu", "tanh", "elu")),
        *(f"fallback_kernels, {op} float32: .* of a copy" for op in fallback),
        *(f"layer_norm .* {way} float16: .* of a copy" for way in ("forward", "backward")),
        r"training, \d+ regions fused: .* of torch's speed",
    ):
        assert re.search(line, printed["first"]), line
    assert "summing_rows.block=96" in printed["third"]
    assert_the_sanitizer_watched_every_skeleton(tmp_path)

    path = files[-1]
    third = record.read(path)
    assert third["simulated"] is True
    third["stages"]["exhaustive"] = {"problems": ["old"]}
    record.write(third, path)
    assert rehearse(path.parent, "exhaustive", **hidden).returncode == 0
    merged = record.read(path)["stages"]
    assert merged["exhaustive"]["tests"]["exhaustive"]["passed"]
    assert merged["tuning"] == third["stages"]["tuning"]
    reports = list(map(record.read, files))
    report, timings = reports[0], reports[1]["stages"]["timings"]
    assert timings["rows"]["gradients"][0]["seconds"].keys() == {"ours", "torch", "cuDNN", "copy"}

    docs = shutil.copytree(ROOT / "docs", tmp_path / "docs")
    before = pages(docs)
    real, *others = (as_if_real(each, tmp_path / f"real{n}") for n, each in enumerate(reports))
    for paths, complaint in [
        ([path], "simulated device"),
        ([real, path], "simulated device"),
        ([real, as_if_real(report, tmp_path / "other", "Other Card")], "cannot be merged"),
        ([as_if_real(report, tmp_path / "smoke", smoke=report["stages"]["smoke"])], "nothing to"),
        ([docs / "accuracy.json"], "is not a file that"),
    ]:
        with pytest.raises(SystemExit, match=complaint):
            publish.main([*map(str, paths), f"--docs={docs}"])
    assert pages(docs) == before

    publish.main([str(real), f"--docs={docs}"])
    benchmarks, _ = pages(docs)
    assert all(f"| {case}" in benchmarks for case in ("`selu`", "Llama MLPs training"))
    assert "No figure here" not in benchmarks

    relu, gelu = timings["rows"]["activations"]
    relu.update(bytes=2e9, seconds={"ours": 1e-3, "copy": 9e-4, "torch": 1.5e-3, "cuDNN": 8e-4})
    gelu.update(op="disputed", errors={"torch": "WrongResultError: 1 of 9"})
    rerun = as_if_real(report, tmp_path / "rerun", timings={**timings, "problems": ["torch"]})
    publish.main([*map(str, [real, *others, rerun]), f"--docs={docs}"])
    benchmarks, numerics = pages(docs)
    assert "| `relu` | 2,000 GB/s, 90%; cuDNN **0.80**; torch 1.50 |" in benchmarks
    assert "`disputed`" not in benchmarks
    assert "Some cases failed" in benchmarks
    assert all(f"| {case}" in benchmarks for case in ("`swiglu to float8`", "GPT-2 MLPs training"))
    held = float(benchmarks.partition("### A training step")[2].partition("| Llama | ")[2][:4])
    assert 0.4 < held < 0.9
    assert "| Which of x and y backward reads |" in numerics
    assert (benchmarks.count("Test Card 9000"), numerics.count("Test Card 9000")) == (6, 2)
    assert "has not run on" not in benchmarks + numerics
