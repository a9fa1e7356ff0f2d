"""Real architectures through the backend, beside eager mode."""

import pytest

from tests.torch.compiler.test_backend import fused, saved_bytes

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def architecture(torch, transformers, name):
    """A small model with random weights, and its input."""
    torch.manual_seed(0)
    images = torch.randn(2, 3, 32, 32).to(memory_format=torch.channels_last)
    tokens, sound = torch.randint(50, (2, 12)), torch.randn(2, 400)
    text = {"vocab_size": 50, "use_cache": False}
    stack = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    kind, given, options = {
        "resnet": (
            "ResNet",
            images,
            {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]},
        ),
        "convnext": ("ConvNext", images, {"num_stages": 1, "hidden_sizes": [8], "depths": [2]}),
        "gpt2": ("GPT2", tokens, {"n_embd": 16, "n_layer": 1, "n_head": 2, **text}),
        "llama": ("Llama", tokens, {**stack, **text}),
        "wav2vec2": (
            "Wav2Vec2",
            sound,
            {**stack, "conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
            | {"num_conv_pos_embedding_groups": 2, "apply_spec_augment": False, "layerdrop": 0},
        ),
    }[name]
    return getattr(transformers, f"{kind}Model")(
        getattr(transformers, f"{kind}Config")(**options)
    ), given


CASES = [
    pytest.param(name, trains, casts, marks=() if (n + trains + casts) % 2 else pytest.mark.slow)
    for n, name in enumerate(["resnet", "convnext", "gpt2", "llama", "wav2vec2"])
    for trains in (False, True)
    for casts in (False, True)
]


@pytest.mark.parametrize(("name", "trains", "casts"), CASES)
def test_a_model_infers_and_trains(torch, need, fast, caplog, device, name, trains, casts):
    check_model(torch, need, caplog, device, name, trains, casts)


@pytest.mark.parametrize(("name", "trains", "casts"), CASES)
def test_a_cpu_rehearses_that_with_cudas_costs(
    torch, need, fast, caplog, monkeypatch, name, trains, casts
):
    table = need("cudnn_act.torch.compiler.cost_model").COSTS
    monkeypatch.setitem(table, "cpu", table["cuda"])
    check_model(torch, need, caplog, torch.device("cpu"), name, trains, casts)


def check_model(torch, need, caplog, device, name, trains, casts):
    model, given = architecture(torch, need("transformers"), name)
    model, given = model.to(device).train(trains), given.to(device)

    def step(forward, casts):
        torch.manual_seed(1)  # for dropout
        with torch.autocast(device.type, torch.bfloat16, casts), torch.set_grad_enabled(trains):
            y = forward(given).last_hidden_state
        found = (
            torch.autograd.grad(
                y.float().sin().sum(), list(model.parameters()), materialize_grads=True
            )
            if trains
            else ()
        )
        return y.dtype, torch.cat([each.detach().float().flatten() for each in (y, *found)])

    compiled = torch.compile(model, backend="cudnn_act")
    (dtype, found), (eager_dtype, eager), (_, exact) = (
        step(compiled, casts),
        step(model, casts),
        step(model, False),
    )
    assert dtype == eager_dtype
    assert (found - exact).norm() <= (
        1.5 * (eager - exact).norm() if casts else 1e-4 * exact.norm()
    )
    assert fused(caplog)
    if trains:
        with torch.autocast(device.type, torch.bfloat16, casts):
            assert saved_bytes(torch, compiled, given) <= saved_bytes(torch, model, given)


#: The most that each may hold and move in a training step, as shares of eager mode's.
FOOTPRINTS = {
    "llama": {"saved": 0.55, "bytes": 0.35},
    "gpt2": {"saved": 0.7, "bytes": 0.7},
    "resnet": {"saved": 0.8},
}


@pytest.mark.parametrize("name", FOOTPRINTS)
def test_a_training_step_holds_and_moves_less_and_repeats_no_product(torch, need, fast, name):
    model, given = architecture(torch, need("transformers"), name)
    traffic, given = need("benchmarks.footprint").Traffic, torch.cat([given] * 8)

    def measure(f):
        forward = torch.autocast("cpu", torch.bfloat16)(lambda: f(given).last_hidden_state.sum())
        saved, counted = saved_bytes(torch, forward), traffic().of(lambda: forward().backward())
        return {"saved": saved, "bytes": counted.bytes.total(), "products": counted.products}

    ours, eager = measure(fast(model.train())), measure(model)
    assert ours["products"] == eager["products"]
    for what, share in FOOTPRINTS[name].items():
        assert ours[what] <= share * eager[what], (what, ours[what] / eager[what])


def test_a_checkpointed_llama_has_the_regions_that_it_has_without(torch, need, fast, caplog):
    model, given = architecture(torch, need("transformers"), "llama")

    def regions():
        torch.compiler.reset()
        caplog.clear()
        with torch.autocast("cpu", torch.bfloat16):
            fast(model.train())(given)
        # The last residual addition lies inside the block, and the next norm outside.
        return sorted(m.partition(" (")[0].replace("fused add,", "fused") for m in fused(caplog))

    plain = regions()
    model.activation_checkpointing_enable()
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        assert regions() == plain
    assert sum("rotate" in message for message in plain) == 2


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("way", ["whole", "in parts"])
def test_a_checkpointed_llama_is_right_and_is_fused_in_parts(
    torch, need, fast, caplog, way, reentrant
):
    model, given = architecture(torch, need("transformers"), "llama")
    model.double().train().activation_checkpointing_enable({"use_reentrant": reentrant})

    def gradients():
        model.zero_grad()
        model(given).last_hidden_state.sin().sum().backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    want = gradients()
    for module in [model] if way == "whole" else model.layers[0].children():
        module.compile(backend="cudnn_act")
    assert (gradients() - want).norm() <= 1e-5 * want.norm()  # its norms are float32
    assert any("silu, mul" in message for message in fused(caplog)) == (way != "whole")


def test_a_pretrained_model_generates_the_same_tokens(torch, twins, need, download, caplog):
    files = "config.json", "model.safetensors", "tokenizer.json", "vocab.json", "merges.txt"
    download("distilbert/distilgpt2", *files)
    need("transformers")
    caplog.set_level("INFO", "cudnn_act")
    eager, compiled = need("examples.pretrained").continuations(new_tokens=12)
    assert compiled == eager
    assert any("as gelu" in message for message in fused(caplog))
