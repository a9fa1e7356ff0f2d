"""The examples that use a framework."""

import re
import runpy

import pytest

from testkit.helpers import ROOT, python


def test_training_with_our_modules_gives_torchs_losses(torch, twins, device):
    train = runpy.run_path(ROOT / "examples" / "train_torch.py")["train"]
    ours, theirs = train(twins, device), train(torch.nn, device)
    assert ours == pytest.approx(theirs, rel=1e-6)
    assert ours[-1] < ours[0] / 10


@pytest.mark.slow
def test_the_dask_example_runs_its_own_fused_function_on_a_cluster(need):
    need("distributed")
    done = python("import runpy; runpy.run_path('examples/dask_blocks.py', run_name='__main__')")
    assert "mean square 0.7" in done.stdout


def test_the_physics_informed_network_learns_alike_in_all_three_ways(twins, need):
    example = need("examples.physics_informed")
    eager, *others = (
        [loss for loss, _ in example.train(model, steps=25, count=1024)]
        for model in example.contenders().values()
    )
    assert others == [pytest.approx(eager, rel=1e-3)] * 2
    assert eager[-1] < eager[0] / 2


def test_the_potential_learns_forces_as_in_eager_mode_and_holds_less(twins, usual, need):
    example, losses, held = need("examples.potential"), [], []
    for _, model in example.contenders():
        with twins.report() as report:
            losses.append(list(example.train(model, steps=12, clusters=16)))
        held.append(report.held)
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
    assert losses[0][-1] < losses[0][0] / 2
    assert held[1] < 0.9 * held[0]


def test_fine_tuning_lowers_the_loss_as_eager_mode_does_and_holds_less(
    twins, need, download, capsys
):
    files = "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"
    download("HuggingFaceTB/SmolLM2-135M", *files)
    need("peft")
    losses, held = [], []
    for eager in True, False:
        need("examples.finetune").main(steps=2, eager=eager)
        printed = capsys.readouterr().out
        losses.append([float(each) for each in re.findall(r"'loss': '?([\d.]+)", printed)])
        held.append(float(re.search(r"Held for backward: ([\d.]+) MB", printed)[1]))
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
    assert losses[1][1] < losses[1][0] - 0.2
    assert held[1] < held[0] / 2
