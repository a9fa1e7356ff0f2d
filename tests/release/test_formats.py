"""Programs written against each release still run, and the files that it wrote still load."""

import ast
import pickle
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import cudnn_act as ca
from testkit import helpers
from tools.public_api import public_api

#: By the release that wrote it.
FOLDERS = {
    "0.1.0": Path(__file__).with_name("format1"),
    "0.2.0": Path(__file__).with_name("format2"),
    "0.3.0": Path(__file__).with_name("format3"),
}
MODES = {"0.1.0": 22, "0.2.0": 26, "0.3.0": 26}

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Implicit dimension choice"
)


@pytest.fixture
def store(need):
    need("torch")
    return need("tests.release.store")


@pytest.fixture(autouse=True)
def _their_fused_function(monkeypatch):
    """The files hold a user's fused function, by the name of the module that it was in."""
    monkeypatch.setitem(sys.modules, "tests.support", helpers)


def having(*names):
    """Repeats a test for each of these files in each release that wrote one."""
    paths = [folder / name for folder in FOLDERS.values() for name in names]
    found = [path for path in paths if path.exists()]
    assert {path.name for path in found} == set(names)
    return pytest.mark.parametrize("path", found, ids=lambda p: f"{p.parent.name}/{p.name}")


def assert_close(got, want):
    """A last bit may change within an op's bound."""
    np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-7, strict=True)


def assert_close_to_torchs(got, want):
    """Where one side ran torch's own ops, the bound is that of `torch.testing` for float32."""
    np.testing.assert_allclose(got, want, rtol=1.3e-6, atol=1e-5, strict=True)


def load(torch, path):
    if path.suffix == ".pt2":
        return torch.export.load(path).module()
    if path.stem not in ("traced", "scripted"):
        return torch.load(path, weights_only=False)
    if not hasattr(torch.jit, "load"):
        pytest.skip(f"torch {torch.__version__} has no TorchScript")
    return torch.jit.load(path)


def parameters(signature):
    """Those that can be given by position, in order, and the others; each with its default."""
    found = ast.parse(f"def f{signature}: pass").body[0].args
    kinds = [(a, "position") for a in found.posonlyargs] + [(a, "either") for a in found.args]
    defaults = [None] * (len(kinds) - len(found.defaults)) + found.defaults
    ordered = [(a.arg, k, d and ast.unparse(d)) for (a, k), d in zip(kinds, defaults, strict=True)]
    pairs = zip(found.kwonlyargs, found.kw_defaults, strict=True)
    named = {a.arg: d and ast.unparse(d) for a, d in pairs}
    return ordered, named | {"*": bool(found.vararg), "**": bool(found.kwarg)}


@having("public_api.txt")
def test_every_name_and_signature_still_exists(need, path):
    need("torch"), need("onnxscript")
    now = {line.partition("(")[0]: line for line in public_api()}
    for line in path.read_text().splitlines():
        name = line.partition("(")[0]
        assert name in now
        if line not in (name, now[name]):
            (ordered, named), (more_ordered, more_named) = (
                parameters(each.removeprefix(name)) for each in (line, now[name])
            )
            for (*before, default), (*after, new) in zip(
                ordered, more_ordered[: len(ordered)], strict=True
            ):
                assert before == after and default in (None, new), name  # noqa: PT018
            assert more_named.items() >= named.items(), name
            added = [default for _, _, default in more_ordered[len(ordered) :]]
            assert None not in (*added, *map(more_named.get, more_named.keys() - named)), name


@pytest.mark.parametrize("version", FOLDERS)
def test_pickled_ops_fused_functions_and_modes_load(store, version):
    ops, modes = pickle.loads((FOLDERS[version] / "ops.pickle").read_bytes())
    results = np.load(FOLDERS[version] / "results.npz")
    assert {op.__name__ for op in ops} == results.keys() - {"y", "dx"}
    for op in ops:
        assert_close(store.call(op), results[op.__name__])
    assert len(modes) == MODES[version]
    for mode in modes:
        assert_close(ca.ActivationDescriptor(mode)(store.X), results[mode.value])


@having("derived.pickle")
def test_pickled_derivatives_rules_and_packed_ops_load(store, path):
    ops, results = pickle.loads(path.read_bytes()), np.load(path.with_suffix(".npz"))
    assert ops.keys() == set(results)
    for name, op in ops.items():
        assert_close(store.call(op), results[name])
    for name in "rule by decorator", "rule by call":
        assert_close(ops[name].backward(store.X, store.X), 6 * store.X)


@having("model.pt", "model.pt2", "traced.pt")
def test_a_saved_model_of_twins_loads_and_trains(store, path):
    results = np.load(path.with_name("results.npz"))
    y, dx = store.run(load(store.torch, path))
    # Only 0.1.0 recorded this library's operators. Later programs hold torch's.
    is_ours = path.name == "model.pt" or path.parent == FOLDERS["0.1.0"]
    check = assert_close if is_ours else assert_close_to_torchs
    check(y, results["y"])
    check(dx, results["dx"])


@having("converted.pt", "transformers.pt", "attributes.pt", "graph.pt", "scripted.pt")
def test_any_other_saved_model_loads_and_trains(store, need, path):
    if path.stem == "transformers":
        need("transformers")
    found = np.append(*store.run(load(store.torch, path)))
    # Some of these have torch's ops beside the kernels.
    check = assert_close if path.stem in ("converted", "attributes") else assert_close_to_torchs
    check(found, np.load(path.with_name("models.npz"))[path.stem])


@having("converted.pt", "transformers.pt")
def test_a_saved_converted_model_has_twins_and_reverts(store, need, path):
    if path.stem == "transformers":
        need("transformers")
    model = load(store.torch, path)
    assert all(type(module).__module__.startswith("cudnn_act.") for module in model)
    store.cat.revert(model)
    for module in model:
        assert type(module).__module__.startswith(("torch.nn.", "transformers."))
        assert not {"saves", "_converted_by_cudnn_act"} & vars(module).keys()
    want = np.load(path.with_name("models.npz"))[path.stem]
    assert_close_to_torchs(np.append(*store.run(model)), want)


def test_the_third_format_has_row_ops_and_softmax_twins(store):
    folder, twins = FOLDERS["0.3.0"], store.cat
    ops, _ = pickle.loads((folder / "ops.pickle").read_bytes())
    assert {ca.softmax, ca.layer_norm, ca.reduce_max, ca.rope, ca.quantize_dynamic} <= set(ops)
    saved = load(store.torch, folder / "model.pt")
    assert [(type(twin), twin.dim, twin.saves) for twin in saved[-3:]] == [
        (twins.Softmax, 1, "input"),
        (twins.Softmax, -1, "output"),
        (twins.LogSoftmax, 1, "input"),
    ]


@having("schemas.txt")
def test_every_operator_keeps_its_schema(store, path):
    now = set(map(str, store.torch._C._jit_get_all_schemas()))
    assert now >= set(path.read_text().splitlines())


@pytest.mark.parametrize("version", FOLDERS)
def test_no_file_names_a_folder_of_the_machine_that_wrote_it(version):
    for path in FOLDERS[version].iterdir():
        parts = [path.read_bytes()]
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                parts = list(map(archive.read, archive.namelist()))
        assert not re.search(rb"/(home|root|tmp|usr|work)/|site-packages", b"".join(parts)), path
