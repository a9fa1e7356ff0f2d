"""The host's time for a training step, which is what a fast GPU waits for.

The models are so small that their kernels take no time.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers

import cudnn_act.torch as cat
from benchmarks.cpu import use_threads
from benchmarks.timing import race
from cudnn_act.torch.compiler import cost_model

_STACK = {
    "hidden_size": 32,
    "num_hidden_layers": 6,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}
MODELS: dict[str, dict[str, Any]] = {
    "Llama": {**_STACK, "vocab_size": 100, "use_cache": False},
    "ViT": {**_STACK, "image_size": 32},
    "ResNet": {"depths": [2, 2], "hidden_sizes": [16, 16], "embedding_size": 16},
}


def without_thresholds() -> contextlib.AbstractContextManager[object]:
    return mock.patch.multiple(cost_model, _OURS=0, _OURS_WITH_AUTOGRAD=0)


def step_of(name: str, prepare: Callable[[Any], Any], *, fuses_all: bool) -> Callable[[], None]:
    """Two sequences of 8 tokens or two images of 32 x 32, through a model of its own."""
    torch.manual_seed(0)
    kind = getattr(transformers, f"{name}Model")
    forward = prepare(kind(kind.config_class(**MODELS[name])).train())
    given = torch.randint(100, (2, 8)) if name == "Llama" else torch.randn(2, 3, 32, 32)

    def step() -> None:
        forward(given).last_hidden_state.sum().backward()

    with without_thresholds() if fuses_all else contextlib.nullcontext():
        step()
    return step


def contenders(name: str) -> dict[str, Callable[[], None]]:
    torch.compiler.reset()
    ours = functools.partial(torch.compile, backend="cudnn_act")
    ways = {
        "eager": lambda model: model,
        "ours": ours,
        "recompute=False": functools.partial(ours, options={"recompute": False}),
        "optimize": cat.optimize,
        "optimize as it is": cat.optimize,
        "Inductor": torch.compile,
    }
    return {
        who: step_of(name, way, fuses_all=who != "optimize as it is") for who, way in ways.items()
    }


def host_time() -> Iterator[dict[str, Any]]:
    use_threads(1)
    for name in MODELS:
        yield {"model": name, "seconds": race(contenders(name), 61)}


def region_cost() -> Iterator[dict[str, Any]]:
    """The host's time for one region, and for one of the ops that it replaces.

    The backend's cost model is set from these. Each is what it adds to a chain of small products.
    The regions are a gated activation of 2 ops and a written-out RMS norm of 6.
    """
    use_threads(1)
    weight, x = (torch.randn(16, 16).mul_(0.2).requires_grad_() for _ in range(2))
    gain, length = torch.nn.Parameter(torch.ones(16)), 16
    regions = {
        "gated": (2, lambda h: torch.nn.functional.silu(h) * h),
        "norm": (6, lambda h: h * (h.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * gain),
    }

    def step(function: Callable[..., Any], trains: bool, **compiling: Any) -> Callable[[], None]:
        def chain(h: torch.Tensor) -> torch.Tensor:
            for _ in range(length):
                h = function(h) @ weight
            return h

        forward = torch.compile(chain, **compiling)

        def run() -> None:
            with torch.set_grad_enabled(trains):
                y = forward(x)
            if trains:
                y.backward(x.detach())

        with without_thresholds():
            run()
        return run

    for (name, (ops, function)), trains in itertools.product(regions.items(), (False, True)):
        torch.compiler.reset()
        steps = {
            "neither": step(lambda h: h, trains, backend="eager"),
            "op": step(function, trains, backend="eager"),
            "region": step(function, trains, backend="cudnn_act", options={"recompute": False}),
            "recomputed": step(function, trains, backend="cudnn_act"),
        }
        times = race(steps, 61)
        rest = times.pop("neither")
        seconds = {
            who: (t - rest) / length / (ops if who == "op" else 1) for who, t in times.items()
        }
        yield {"region": name, "trains": trains, "seconds": seconds}


SECTIONS = (host_time, region_cost)
