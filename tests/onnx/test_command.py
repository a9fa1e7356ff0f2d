"""`cudnn-act fuse`."""

import errno
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from cudnn_act.cli import main
from testkit.helpers import normal, python
from testkit.onnx_models import GELU, GELU_CONSTANTS, X, model, op_types, save_with_external_data

NETWORK = model(
    GELU + "s = Sigmoid(y)  silu = Mul(y, s)  z = MatMul(silu, w)",
    20,
    outputs="float[2,3,500] z",
    w=normal((4, 500)),
    **GELU_CONSTANTS,
)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def fuse(*arguments):
    return main(["fuse", *arguments])


@pytest.fixture
def refusal(capsys):
    """The one line that a failing command prints. It must leave every file as it was."""

    def run(*arguments):
        before = files()
        assert fuse(*arguments) == 1
        assert files() == before
        printed = capsys.readouterr()
        assert (printed.out, printed.err.count("\n")) == ("", 1)
        return printed.err

    return run


def test_it_prints_what_it_fused_and_what_a_later_opset_would(capsys):
    onnx.save(NETWORK, "in.onnx")
    assert fuse("in.onnx", "-o", "out.onnx") == 0
    printed = capsys.readouterr().out
    assert printed == "Fused 1 Gelu\nCould fuse 1 Swish with --opset 24\nWrote out.onnx\n"
    assert fuse("out.onnx", "-o", "out.onnx", "--opset", "24") == 0
    assert op_types(onnx.load("out.onnx")) == ["Gelu", "Swish", "MatMul"]
    assert onnx.load("in.onnx") == NETWORK


#: Each suffix of a text format, and how a file of that format begins.
TEXTS = {".json": b"{", ".textproto": b"ir_version", ".onnxtxt": b"<"}


@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
@pytest.mark.parametrize("suffix", TEXTS)
def test_a_file_has_the_format_that_its_suffix_names(judge, refusal, capsys, suffix):
    save_with_external_data(NETWORK, f"in{suffix}")
    assert fuse(f"in{suffix}", "-o", "binary.onnx") == 0
    assert fuse("binary.onnx", "-o", f"out{suffix}", "--opset", "24") == 0
    text = files()[f"out{suffix}"]
    assert text.startswith(TEXTS[suffix])
    after = onnx.load(f"out{suffix}")
    assert op_types(after) == ["Gelu", "Swish", "MatMul"]
    np.testing.assert_allclose(judge(after, x=X), judge(NETWORK, x=X), atol=1e-5)
    capsys.readouterr()
    for content in (text[: text.index(b"MatMul") + 3], NETWORK.SerializeToString()):
        Path(f"bad{suffix}").write_bytes(content)
        assert "format that its suffix names" in refusal(f"bad{suffix}", "-o", "out.onnx")


def test_a_stale_copy_of_external_data_is_not_written_to_the_data_file():
    save_with_external_data(NETWORK, "in.onnx")
    stale, weights = onnx.load("in.onnx", load_external_data=False), files()["weights"]
    stale.graph.initializer[0].raw_data = b"stale"
    Path("in.onnx").write_bytes(stale.SerializeToString())
    assert fuse("in.onnx", "-o", "out.onnx") == 0
    assert files()["weights"] == weights


def test_a_replaced_file_keeps_its_permissions():
    onnx.save(NETWORK, "in.onnx")
    os.chmod("in.onnx", 0o640)
    assert fuse("in.onnx", "-o", "in.onnx") == 0
    assert os.stat("in.onnx").st_mode & 0o777 == 0o640


@pytest.mark.parametrize("output", ["in.onnx", "out.onnx", "other/out.onnx", "other/weights"])
def test_external_weights_survive(judge, output):
    save_with_external_data(NETWORK, "in.onnx")
    os.mkdir("other")
    weights = files()["weights"]
    assert fuse("in.onnx", "-o", output, "--opset", "24") == 0
    after = onnx.load(output, format="protobuf", load_external_data=False)
    assert op_types(after) == ["Gelu", "Swish", "MatMul"]
    assert [tensor.data_location for tensor in after.graph.initializer] == [1]
    assert files()["weights"] == weights
    np.testing.assert_allclose(judge(Path(output), x=X), judge(NETWORK, x=X), atol=1e-5)


def test_the_weights_of_another_model_are_not_overwritten_and_equal_ones_are_reused(judge):
    save_with_external_data(NETWORK, "in.onnx")
    os.mkdir("other")
    Path("other/weights").write_bytes(b"precious")
    for _ in range(2):
        assert fuse("in.onnx", "-o", "other/out.onnx") == 0
    assert sorted(os.listdir("other")) == ["out.onnx", "weights", "weights.1"]
    assert files()["other/weights"] == b"precious"
    np.testing.assert_allclose(judge(Path("other/out.onnx"), x=X), judge(NETWORK, x=X), atol=1e-5)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_to_equal_weights_is_not_reused_since_onnx_would_not_load_it(link):
    save_with_external_data(NETWORK, "in.onnx")
    os.mkdir("other")
    link(Path("weights").absolute(), "other/weights")
    assert fuse("in.onnx", "-o", "other/out.onnx") == 0
    (weights,) = onnx.load("other/out.onnx").graph.initializer
    assert weights.raw_data == NETWORK.graph.initializer[0].raw_data


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "in.onnx: No such file"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not an ONNX model"),
        (NETWORK.SerializeToString()[:4000], "truncated"),
        (NETWORK.SerializeToString()[:-6], "no opset_import"),
    ],
    ids=["missing", "empty", "text", "cut in a field", "cut between fields"],
)
def test_a_bad_file_is_named_with_its_fault(refusal, content, cause):
    if content is not None:
        Path("in.onnx").write_bytes(content)
    assert cause in refusal("in.onnx", "-o", "out.onnx")


def test_absent_or_short_external_data_is_refused(refusal):
    save_with_external_data(NETWORK, "in.onnx")
    os.truncate("weights", 100)
    assert "past the end of weights" in refusal("in.onnx", "-o", "out.onnx")
    os.remove("weights")
    assert "put weights beside the model" in refusal("in.onnx", "-o", "out.onnx")


def test_external_data_outside_the_models_folder_is_refused(refusal):
    save_with_external_data(NETWORK, "in.onnx")
    moved = onnx.load("in.onnx", load_external_data=False)
    moved.graph.initializer[0].external_data[0].value = "../weights"
    os.mkdir("inner")
    onnx.save(moved, "inner/in.onnx")
    assert "inside the model's folder" in refusal("inner/in.onnx", "-o", "out.onnx")


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("weights", "holds the model's weights"),
        (".", "not a regular"),
        ("no/out", "does not exist"),
    ],
)
def test_a_bad_output_path_is_refused(refusal, output, cause):
    save_with_external_data(NETWORK, "in.onnx")
    assert cause in refusal("in.onnx", "-o", output)


def test_a_failed_upgrade_leaves_the_input_as_it_was(refusal):
    onnx.save(model("y = Unheard(x)", 11), "in.onnx")
    cause = refusal("in.onnx", "-o", "in.onnx", "--opset", "20")
    assert "from opset 11 to 20" in cause
    assert "Unheard" in cause


@pytest.mark.parametrize(("output", "writes"), [("in.onnx", 0), ("other/out.onnx", 1)])
def test_a_full_disk_leaves_nothing_behind(refusal, monkeypatch, output, writes):
    save_with_external_data(NETWORK, "in.onnx")
    os.mkdir("other")
    room = iter([True] * writes)

    def fsync(descriptor):
        if not next(room, False):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    assert f"{output}: No space left" in refusal("in.onnx", "-o", output)


def test_without_onnx_it_names_the_extra():
    done = python(
        """
        import sys
        sys.modules["onnx"] = None
        from cudnn_act.cli import main
        sys.exit(main(["fuse", "in.onnx", "-o", "out.onnx"]))
        """,
        check=False,
    )
    assert done.returncode == 1
    assert done.stderr.endswith('onnx; in the project\'s folder, run: pip install ".[onnx]"\n')
