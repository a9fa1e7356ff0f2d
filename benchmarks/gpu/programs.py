"""Whole torch programs on a GPU: in eager mode, through this library's backend, and Inductor's.

The blocks are written out here, because a GPU machine need not have transformers.
"""

import contextlib
import functools
import importlib.util
import logging
import math
from collections.abc import Iterator
from typing import Any

from benchmarks import timing
from benchmarks.gpu.bench import Bench, Row


def blocks(size: int) -> Iterator[tuple[str, Any, tuple[int, ...], tuple[str, ...]]]:
    """Each one's name, class, input shape and uses. ``size`` is a hidden width."""
    import torch
    from torch import nn

    class Bottleneck(nn.Sequential):
        def __init__(self) -> None:
            super().__init__()
            for shape in (
                (size // 4, size // 16, 1),
                (size // 16, size // 16, 3),
                (size // 16, size // 4, 1),
            ):
                self.extend(
                    [
                        nn.Conv2d(*shape, padding="same", bias=False),
                        nn.BatchNorm2d(shape[1]),
                        nn.ReLU(True),
                    ]
                )
            del self[-1]

        def forward(self, x: Any) -> Any:
            return (super().forward(x) + x).relu()

    class Gpt2(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norm, self.up, self.down = (
                nn.LayerNorm(size),
                nn.Linear(size, 4 * size),
                nn.Linear(4 * size, size),
            )

        def forward(self, x: Any) -> Any:
            h = self.up(self.norm(x))
            h = 0.5 * h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))
            return x + self.down(h)

    class Llama(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.gate, self.up = (nn.Linear(size, 3 * size, bias=False) for _ in range(2))
            self.down, self.weight = (
                nn.Linear(3 * size, size, bias=False),
                nn.Parameter(torch.ones(size)),
            )

        def forward(self, x: Any) -> Any:
            wide = x.float()
            h = self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(
                x.dtype
            )
            return x + self.down(nn.functional.silu(self.gate(h)) * self.up(h))

    side, both = size // 18, ("inference", "training")
    yield "ResNet bottlenecks", Bottleneck, (size // 16, size // 4, side, side), both
    yield "GPT-2 MLPs", Gpt2, (16, size, size), both
    yield "Llama MLPs", Llama, (16, size, size), both
    # In these the host's time for each call decides, and not the GPU's memory.
    yield "Llama MLPs, small batch", Llama, (2, size // 16, size), ("training",)
    yield "Llama MLPs, one token", Llama, (1, 1, size), ("decoding",)


@contextlib.contextmanager
def fused_regions() -> Iterator[list[str]]:
    """Collects the log's line for each region that the backend fuses."""
    logger, regions = logging.getLogger("cudnn_act"), []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.getMessage().startswith("fused"):
                regions.append(record.getMessage())

    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(collector := Collector())
    try:
        yield regions
    finally:
        logger.removeHandler(collector)
        logger.setLevel(level)


def race_program(bench: Bench, name: str, block: Any, shape: tuple[int, ...], use: str) -> Row:
    """A few blocks in a row in bfloat16, by the host's clock, so that launches count too."""
    import torch

    import cudnn_act.torch as cat

    trains = use == "training"
    x = torch.randn(shape, device=bench.torch_device, dtype=torch.bfloat16)
    model = torch.nn.Sequential(*(block() for _ in range(bench.rounds))).to(x).train(trains)
    if x.ndim == 4:
        x, model = (each.to(memory_format=torch.channels_last) for each in (x, model))

    def step(forward: Any) -> Any:
        with torch.set_grad_enabled(trains):
            y = forward(x)
            if trains:
                y.backward(y.detach())
        y[0, 0].sum().item()  # which waits for the GPU
        return y.detach()

    torch.compiler.reset()
    models = {"ours": torch.compile(model, backend=cat.backend), "torch": model}
    if "torch.compile" in bench.peers:
        models["torch.compile"] = torch.compile(model, backend=bench.torch_compiler)
    with fused_regions() as regions:
        found, want = step(models["ours"]).float(), step(model).float()
    row = {"op": name, "shape": use, "regions": len(regions)}
    if not (found - want).norm() <= 0.05 * want.norm():
        return {**row, "errors": {"ours": "its results are not eager mode's"}}
    runs = {who: functools.partial(step, forward) for who, forward in models.items()}
    return {**row, "seconds": timing.race(runs, 2 * bench.rounds + 1)}


def programs(bench: Bench) -> Iterator[Row]:
    if "torch" not in bench.peers:
        yield {"skipped": "torch is not installed"}
        return
    for name, block, shape, uses in blocks(bench.hidden):
        yield from (race_program(bench, name, block, shape, use) for use in uses)


def footprints(bench: Bench) -> Iterator[Row]:
    """What a training step holds, moves and launches, in eager mode and through the backend."""
    if "torch" not in bench.peers or not importlib.util.find_spec("transformers"):
        yield {"skipped": "torch or transformers is not installed"}
        return
    import torch

    import cudnn_act.torch as cat
    from benchmarks import footprint, models

    for name in bench.models:
        torch.compiler.reset()
        eager, ours = (models.build(name, bench.batch, bench.torch_device) for _ in range(2))
        cat.optimize(ours.model)
        found = {"eager": footprint.measure(eager), "ours": footprint.measure(ours)}
        yield {"op": name, "footprint": found}
