"""examples/minilm.py, on the host and on a GPU."""

import importlib

import numpy as np
import pytest

import cudnn_act as ca
from testkit.helpers import ROOT, normal

FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
CUDNN = ("relu", "clipped_relu", "tanh", "sigmoid", "elu")
FALLBACK = ("celu", "selu", "hardsigmoid", "thresholded_relu")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("minilm")


@pytest.fixture
def model(example, download, need):
    folder = download(example.MODEL, *FILES)
    need("transformers")
    return str(folder)


def assert_every_mode_is_right(printed, on_gpu):
    rows = {words[0]: words[1:] for words in map(str.split, printed.splitlines()[4:])}
    assert list(rows) == ["identity", *CUDNN, *FALLBACK]
    for mode, (kind, backend, *figures) in rows.items():
        assert kind == ("fallback" if mode in FALLBACK else "native")
        assert backend == (("cudnn" if mode in CUDNN else "cuda") if on_gpu else "cpu")
        assert [float(error) < 1e-5 for error in figures[::2]] == [True] * 3, mode


def test_minilms_preactivations_on_the_host(example, model, capsys):
    example.main(["--model", model, "--copies=2", "--cpu"])
    assert_every_mode_is_right(capsys.readouterr().out, on_gpu=False)


def test_minilms_preactivations_on_a_gpu(example, model, cuda, libcudnn, capsys):
    example.main(["--model", model, "--copies=1"])
    assert_every_mode_is_right(capsys.readouterr().out, on_gpu=True)


def test_the_modes_run_on_a_gpu_without_the_model(example, cuda, libcudnn, capsys):
    example.run_modes(2 * normal((5, 301)), 2, use_gpu=True)
    assert_every_mode_is_right(capsys.readouterr().out, on_gpu=True)


def test_the_values_are_what_the_layers_gelu_is_given(example, model, need, torch):
    transformers = need("transformers")
    network, seen = transformers.AutoModel.from_pretrained(model), []
    network.encoder.layer[3].intermediate.register_forward_hook(lambda *call: seen.append(call[2]))
    tokenize = transformers.AutoTokenizer.from_pretrained(model)
    with torch.no_grad():
        for sentence in example.SENTENCES:  # singly, so that there is no padding
            network(**tokenize(sentence, return_tensors="pt"))
    values = example.preactivations(model, 3)
    np.testing.assert_allclose(ca.gelu(values), torch.cat(seen, 1)[0], atol=1e-4)
