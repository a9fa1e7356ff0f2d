"""Whole torch programs in eager mode, through this library's backend, and through Inductor.

The models are transformers' own, with random weights. Each contender has its own copy.
"""

import copy
import functools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

import cudnn_act.torch as cat
from benchmarks import footprint, models
from benchmarks.timing import in_a_new_process, race
from examples import physics_informed

Row = dict[str, Any]

BACKENDS = {"ours": "cudnn_act", "Inductor": "inductor"}
MODELS = ("ResNet-50", "MobileNetV2", "GPT-2", "Llama")
FIRST_STEPS = ("Llama, training", "MobileNetV2, training")
ACTIVATIONS = ("SiLU", "Tanh")
_LLAMA = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9}


def build(name: str) -> tuple[Any, torch.Tensor]:
    """A model and its input: 4 images in channels_last, or 2 x 256 tokens."""
    torch.manual_seed(0)
    kind, options = {
        "ResNet-50": ("ResNet", {}),
        "MobileNetV2": ("MobileNetV2", {}),
        "GPT-2": ("GPT2", {"n_layer": 6, "vocab_size": 1000, "bos_token_id": 0, "eos_token_id": 0}),
        "Llama": ("Llama", {"num_hidden_layers": 8, "vocab_size": 1000, **_LLAMA}),
    }[name]
    config = getattr(transformers, f"{kind}Config")(use_cache=False, **options)
    model = getattr(transformers, f"{kind}Model")(config)
    if "vocab_size" in options:
        return model.eval(), torch.randint(1000, (2, 256))
    order = torch.channels_last
    images = torch.randn(4, 3, 224, 224).to(memory_format=order)
    with torch.no_grad():  # real statistics, without which the values vanish into subnormals
        for norm in model.modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.momentum = 1.0
        model.to(memory_format=order).train()(images)
    return model.eval(), images


def variants(model: Any, *backends: str) -> dict[str, Any]:
    torch.compiler.reset()
    compiled = {
        name: torch.compile(copy.deepcopy(model), backend=BACKENDS[name]) for name in backends
    }
    return {"eager": model, **compiled}


@torch.no_grad()
def infer(model: Any, given: torch.Tensor) -> torch.Tensor:
    return model(given).last_hidden_state


def train(program: models.Program, *, autocast: bool = False) -> None:
    program.model.zero_grad()
    program.loss(autocast=autocast).backward()


@torch.no_grad()
def decode(model: Any, given: torch.Tensor) -> None:
    """16 tokens of one sequence, one at a time."""
    cache = transformers.DynamicCache(config=model.config)
    for token in given[0, :16].clone():
        model(token.view(1, 1), past_key_values=cache, use_cache=True)


def compare(step: Callable[..., Any], forwards: dict[str, Any], given: Any, rounds: int) -> Row:
    contenders = {name: functools.partial(step, model, given) for name, model in forwards.items()}
    if step is infer:
        want = contenders["eager"]()
        for name, run in contenders.items():
            assert (run() - want).norm() <= 1e-2 * want.norm(), f"{name} gives other results"
    return race(contenders, rounds)


def inference() -> Iterator[Row]:
    for name in MODELS:
        model, given = build(name)
        yield {"model": name, "seconds": compare(infer, variants(model, *BACKENDS), given, 31)}


def _trainer(name: str, who: str) -> models.Program:
    program = models.build(name)
    if who == "ours":
        cat.optimize(program.model)
    elif who == "Inductor":
        program.model.compile()
    return program


def _trainers(name: str) -> dict[str, models.Program]:
    torch.compiler.reset()
    return {who: _trainer(name, who) for who in ("eager", *BACKENDS)}


def training() -> Iterator[Row]:
    for name in models.BUILDERS:
        steps = {who: functools.partial(train, each) for who, each in _trainers(name).items()}
        yield {"model": name, "seconds": race(steps, 21)}


def footprints() -> Iterator[Row]:
    """The bytes and launches of a training step under bfloat16 autocast; see `footprint.py`."""
    for name in models.BUILDERS:
        found = {
            who: footprint.measure(program, counts=who != "Inductor")
            for who, program in _trainers(name).items()
        }
        assert found["ours"]["flops"] == found["eager"]["flops"], f"{name} repeats a product"
        yield {"model": name, "footprint": found}


def decoding() -> Iterator[Row]:
    """The language models of `inference` decode 16 tokens of one sequence, one at a time."""
    for name in MODELS[2:]:
        model, given = build(name)
        yield {"model": name, "seconds": compare(decode, variants(model, "ours"), given, 15)}


def physics_step(activation: str, who: str) -> Callable[[], torch.Tensor]:
    """A step's forward and backward passes, which gives the first layer's gradient."""
    model = physics_informed.network(getattr(torch.nn, activation))
    forward, loss, x = model, physics_informed.loss, physics_informed.points(8192)
    if who == "ours":
        forward = torch.compile(model, backend="cudnn_act")
    elif who == "convert":
        cat.convert(model)
    elif who == "Inductor":  # which has no double backward, but can trace `autograd.grad`
        loss = torch._dynamo.config.patch(trace_autograd_ops=True)(torch.compile(loss))

    def step() -> torch.Tensor:
        model.zero_grad()
        loss(forward, x).backward()
        return model[0].weight.grad

    return step


def physics() -> Iterator[Row]:
    """A step of examples/physics_informed.py, which has 4 layers of 64, on 8,192 points.

    Both compilers run about 50 matrix products, which take over half of the step. Around those we
    run 33 kernels, and autograd adds up their gradients in 32 passes that Inductor fuses.
    """
    for activation in ACTIVATIONS:
        torch.compiler.reset()
        steps = {who: physics_step(activation, who) for who in ("eager", "convert", *BACKENDS)}
        want = steps["eager"]()
        for who, step in steps.items():
            assert (step() - want).norm() <= 1e-3 * want.norm(), f"{who} gives other gradients"
        first = {who: first_seconds(activation, who) for who in BACKENDS}
        yield {"activation": activation, "seconds": race(steps, 41), "first_call": first}


def _critic_step(critic: Any, images: torch.Tensor) -> None:
    """The gradient penalty of WGAN-GP."""
    critic.zero_grad()
    (slope,) = torch.autograd.grad(critic(images).sum(), images, create_graph=True)
    (slope.flatten(1).norm(dim=1) - 1).square().mean().backward()


def converted() -> Iterator[Row]:
    """Programs after `cat.convert` and without compilation, beside the unconverted ones.

    WGAN-GP is the gradient penalty of a convolutional critic with `LeakyReLU`. In that program,
    ResNet-50 and MobileNetV2 the twins run torch's own ops, so their ratios show the noise.
    """
    nn, sizes = torch.nn, ((3, 32), (32, 64), (64, 128))
    layers = [each for size in sizes for each in (nn.Conv2d(*size, 4, 2, 1), nn.LeakyReLU(0.2))]
    critic = nn.Sequential(*layers, nn.Conv2d(128, 1, 4))
    cases = {
        "WGAN-GP, training": (_critic_step, critic, torch.randn(64, 3, 32, 32).requires_grad_())
    }
    cases |= {f"{name}, inference": (infer, *build(name)) for name in MODELS}
    for name in ("MobileNetV2", "ViT", "GPT-2"):
        program = models.build(name)
        cases[f"{name}, training"] = (
            lambda m, p: train(p._replace(model=m)),
            program.model,
            program,
        )
    for name, (step, model, given) in cases.items():
        both = {"eager": model, "ours": cat.convert(copy.deepcopy(model))}
        yield {"model": name, "seconds": compare(step, both, given, 21)}


def first_call() -> Iterator[Row]:
    for name in (*MODELS, *FIRST_STEPS):
        yield {"model": name, "seconds": {who: first_seconds(name, who) for who in BACKENDS}}


#: The time of a first call, given the program and who runs it.
first_seconds = functools.partial(in_a_new_process, __name__)
SECTIONS = (inference, training, footprints, decoding, physics, converted, first_call)

if __name__ == "__main__":
    program, who = sys.argv[1:]
    built = build(program) if program in MODELS else None
    trained = _trainer(program.partition(",")[0], who) if program in FIRST_STEPS else None
    start = time.perf_counter()
    if built:
        infer(torch.compile(built[0], backend=BACKENDS[who]), built[1])
    elif trained:
        train(trained)
    else:
        physics_step(program, who)()
    print(time.perf_counter() - start)
