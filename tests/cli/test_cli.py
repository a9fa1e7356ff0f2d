"""`cudnn-act info` and `cudnn-act check`."""

import re

import pytest

import cudnn_act as ca
from cudnn_act.cli import main
from testkit.helpers import python

AS_MODULE = (
    "import runpy, sys; sys.argv[1:] = {!r}; runpy.run_module('cudnn_act', None, '__main__')"
)


def test_info_says_what_to_install_for_each_missing_backend():
    hide = "import sys; sys.modules.update(dict.fromkeys(['cupy', 'pyopencl']));"
    text = python(hide + AS_MODULE.format(["info"])).stdout
    assert re.search(rf"cudnn_act +{ca.__version__}", text)
    assert re.search(r"cpu +works", text)
    for backend in ("cudnn", "cuda", "opencl"):
        assert re.search(rf"{backend} +unavailable: .*install", text)


def test_a_path_that_the_outputs_encoding_cannot_spell_is_escaped(tmp_path):
    folder = str(tmp_path / "\u6a21\u578b")
    done = python(AS_MODULE.format(["info"]), PYTHONIOENCODING="cp1252", CUDNN_ACT_CACHE_DIR=folder)
    assert r"\u6a21\u578b" in done.stdout


def test_info_lists_the_gpus(cuda, capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert re.search(r"GPU 0 .*compute capability", text)
    assert re.search(r"cuda +works: CuPy .* NVRTC", text)


def test_check_passes_on_a_working_backend(rig, capsys):
    backends = [
        name for name in ("cudnn",) if rig.backend == "cuda" and name in ca.available_backends()
    ]
    assert main(["check", *(f"--backend={name}" for name in (rig.backend, *backends))]) == 0
    output = capsys.readouterr()
    assert re.search(rf"{rig.backend} +ok +10 of 10 passed", output.out)
    assert "." * 10 in output.err


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (ca.elu.__call__, "cpu, gelu float32: off by"),
        (ca.prelu.__call__, "gelu float32: TypeError"),
    ],
)
def test_check_fails_on_a_wrong_result_or_an_error(monkeypatch, capsys, fault, report):
    monkeypatch.setattr(ca, "gelu", fault)
    assert main(["check", "--backend=cpu"]) == 1
    text = capsys.readouterr().out
    assert re.search(r"cpu +FAILED +8 of 10", text)
    assert report in text


def test_check_tells_a_missing_backend_from_a_failure():
    done = python(AS_MODULE.format(["check", "--backend=cuda"]), check=False)
    assert (done.returncode, done.stdout.split()[:2]) == (3, ["cuda", "unavailable"])


@pytest.mark.parametrize("argv", [[], ["frobnicate"], ["check", "--backend=tpu"]])
def test_a_wrong_command_line_prints_the_usage(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "usage: cudnn-act" in capsys.readouterr().err
