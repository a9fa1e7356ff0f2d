"""The reductions that are left to torch on a CPU, and their neighbours that are not."""

import pytest

from tests.torch.compiler.test_backend import assert_alike, fused

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

PLAIN, SWAPPED, CHANNELS_LAST = (0, 1, 2, 3), (0, 1, 3, 2), (0, 2, 3, 1)


@pytest.fixture
def compiled(need, monkeypatch, usual, without_thresholds):
    """The backend without its thresholds for sizes, but with its objections to layouts."""
    slow_rows = need("cudnn_act.torch.compiler.functions.slow_rows")
    objection = slow_rows.why_torch_is_faster
    with without_thresholds(), monkeypatch.context() as patch:
        patch.setattr(slow_rows, "why_torch_is_faster", objection)
        yield usual


@pytest.mark.parametrize(
    ("name", "argument", "shape", "order", "training", "is_fused"),
    [
        ("mean", 3, (2, 3, 8, 8), PLAIN, False, True),
        ("mean", 3, (2, 3, 8, 8), SWAPPED, False, False),
        ("mean", 2, (2, 3, 8, 8), SWAPPED, False, True),
        ("var", 3, (2, 3, 8, 8), SWAPPED, False, True),
        ("var", (0, 1, 2, 3), (2, 3, 8, 8), SWAPPED, False, False),
        ("var", (0, 1, 2, 3), (2, 3, 8, 8), PLAIN, False, True),
        ("amax", 3, (2, 3, 8, 4), PLAIN, False, False),
        ("amax", 3, (2, 3, 8, 4), PLAIN, True, True),
        ("amax", 3, (2, 3, 8, 5), PLAIN, False, True),
        ("mean", (2, 3), (2, 16, 7, 7), CHANNELS_LAST, True, False),
        ("mean", (2, 3), (2, 16, 1, 7), PLAIN, True, True),
        ("sum", 1, (2, 32, 2, 4), PLAIN, False, False),
        ("sum", 1, (2, 4, 2, 4), PLAIN, False, True),
        ("sum", 1, (2, 32, 16, 16), PLAIN, False, True),
        ("amax", 1, (2, 32, 4, 4), PLAIN, False, False),
        ("amax", 1, (2, 32, 4, 4), PLAIN, True, True),
        ("softmax", 1, (2, 21, 4, 4), PLAIN, True, False),
        ("log_softmax", 1, (2, 21, 1, 1), PLAIN, True, True),
        ("softmax", 3, (2, 3, 8, 8), PLAIN, True, True),
        ("group_norm", 2, (2, 4, 7, 7), PLAIN, True, False),
        ("group_norm", 2, (2, 4, 16, 16), CHANNELS_LAST, True, True),
        ("group_norm", 2, (2, 4, 20, 20), PLAIN, False, False),
        ("group_norm", 2, (2, 4, 20, 20), PLAIN, True, True),
        ("group_norm", 2, (2, 4, 28, 28), PLAIN, False, True),
        ("cross_entropy", None, (2, 21, 4, 4), PLAIN, True, False),
        ("cross_entropy", None, (2, 21, 4, 4), CHANNELS_LAST, True, True),
        ("cross_entropy", None, (2, 128, 4, 4), PLAIN, False, False),
        ("cross_entropy", None, (2, 128, 4, 4), PLAIN, True, True),
    ],
)
def test_the_layout_decides_who_reduces(
    torch, compiled, caplog, name, argument, shape, order, training, is_fused
):
    x = torch.empty_permuted(shape, order).normal_().requires_grad_(training)
    if name == "cross_entropy":
        argument = torch.randint(shape[1], (2, 4, 4))
    reduce = getattr(torch.nn.functional, name, None) or getattr(torch, name)

    def function(x):
        return reduce((x * 2).relu(), argument)

    assert_alike(torch, compiled(function)(x), function(x))
    regions = [message.partition(" at ")[0] for message in fused(caplog)]
    assert regions == ["fused mul, relu" + f", {name}" * is_fused]
    reasons = [message for message in caplog.messages if message.startswith(f"left {name} ")]
    assert ["torch's CPU kernel is faster" in each for each in reasons] == [True] * (not is_fused)
