"""The examples that use a framework."""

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


@pytest.fixture
def finetune(twins, need, download):
    files = "config.json", "model.safetensors", "tokenizer.json", "vocab.json", "merges.txt"
    download("distilbert/distilgpt2", *files)
    need("transformers")
    return need("examples.finetune")


def test_fine_tuning_has_eager_modes_gradients(torch, finetune, usual, device):
    model, tokens = finetune.load(device)
    assert model.is_gradient_checkpointing

    def gradients(forward, length, seed=0):
        torch.manual_seed(seed)
        model.zero_grad()
        finetune.backward(forward, tokens[:, :length])
        return [parameter.grad for parameter in model.parameters()]

    def in_float32(forward):
        return torch.autocast(device.type, enabled=False)(lambda *a, **k: forward(*a, **k))

    def error(found, want):
        return torch.stack([(a - b).norm() / b.norm() for a, b in zip(found, want, strict=True)])

    compiled = usual(model)
    for length in 5, 7:  # the second has a graph for dynamic sizes
        eager, exact = gradients(model, length), gradients(in_float32(model), length)
        # Kernels round in other places than eager mode. On so few tokens, each error is one draw.
        ours, theirs = error(gradients(compiled, length), exact), error(eager, exact)
        assert ours.mean() < 2 * theirs.mean()
    assert error(gradients(in_float32(compiled), length), exact).max() < 1e-3
    assert error(gradients(model, length, seed=1), eager).median() > 0.3  # so the masks matter


@pytest.mark.slow
def test_fine_tuning_lowers_the_loss_as_eager_mode_does(finetune, device):
    eager, compiled = (list(finetune.train(device, 3, b)) for b in (None, "cudnn_act"))
    assert compiled == pytest.approx(eager, rel=1e-2)
    assert compiled[-1] < compiled[0] - 0.5
