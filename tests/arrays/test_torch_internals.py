"""Each private name of torch's that the package uses exists, and does what it is taken to."""

import re

import pytest

import cudnn_act as ca
from testkit.helpers import ROOT


@pytest.fixture
def internals(torch, need):
    return need("cudnn_act.arrays.torch_internals")


def test_every_name_exists(torch, internals):
    import torch._dynamo

    for name in internals.PATHS:
        if name != "raw_stream" or torch.version.cuda:
            assert getattr(internals.PRIVATE, name) is not None


def test_a_name_that_has_gone_is_reported(internals, monkeypatch):
    monkeypatch.setitem(internals.PATHS, "gone", "_C._gone")
    with pytest.raises(ca.BackendUnavailableError, match=r"lacks torch\._C\._gone"):
        internals.PRIVATE.gone()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_modes_and_transforms_are_noticed(torch, internals):
    from torch.fx.experimental.proxy_tensor import make_fx

    seen, x = [], torch.ones(1)

    def look(x):
        asked = (
            internals.is_watched,
            internals.is_recording,
            internals.is_dual,
            internals.PRIVATE.is_transforming,
        )
        seen.append([bool(ask()) for ask in asked])
        return x + 1

    look(x), make_fx(look)(x), torch.vmap(look)(x)
    with torch.autograd.forward_ad.dual_level():
        look(x)
    assert seen == [[0, 0, 0, 0], [1, 1, 0, 0], [1, 0, 0, 1], [1, 0, 1, 0]]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_torchscripts_tracer_is_noticed(torch, torchscript, internals):
    seen = []

    def look(x):
        asked = internals.is_watched, internals.is_recording, internals.PRIVATE.is_tracing
        seen.append([bool(ask()) for ask in asked])
        return x + 1

    look(torch.ones(1)), torchscript.trace(look, torch.ones(1), check_trace=False)
    assert seen == [[0, 0, 0], [1, 1, 1]]


def test_no_other_file_uses_torchs_private_names():
    private = re.compile(r"\b(torch|forward_ad)(\.\w+)*\._[a-zA-Z]")
    files = {
        path.name for path in ROOT.glob("cudnn_act/**/*.py") if private.search(path.read_text())
    }
    assert files <= {"torch_internals.py"}
