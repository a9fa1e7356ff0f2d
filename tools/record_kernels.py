"""Write down what the library generates: `python -m tools.record_kernels FOLDER [calls|models]`.

Run it before and after a change that is meant to keep behaviour, and compare the two folders with
`diff -r`. It needs no GPU and no OpenCL driver.
"""

import argparse
import hashlib
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import cudnn_act as ca
from benchmarks import fusions, workloads
from cudnn_act.calls.runner import Recipe
from testkit.helpers import backward_recipe, lstm_cell

DTYPES = (np.float32, ml_dtypes.bfloat16, np.float16, np.float64)
#: The shapes and axes of reductions. Each takes another way through the planner.
ROWS = [
    *(((64, width), -1) for width in (3, 16, 197, 768, 4096, 16384, 50257)),
    *(((2, 300_000), -1), ((4096, 768), -1), ((700, 40), 0), ((3, 500), 0)),
    *(((8, 32, 7, 7), axes) for axes in (1, (0, 2, 3), (2, 3), None)),
]


def described(recipe: Recipe, source: Callable[[str], str] = str) -> str:
    parts = [f"arrays {[(str(s.dtype), s.shape, s.strides) for s in recipe.specs]}"]
    for backend, task, _ in recipe.commands:
        parts += [f"{task.layout} in {task.parts} parts", source(backend.source(task))]
    return "\n".join(parts) + "\n"


def _calls() -> Iterator[tuple[str, Any, tuple[Any, ...], tuple[str, ...]]]:
    """Each has a name, an op, its arguments, and the names of its gradients."""
    for dtype in DTYPES:
        name, x = np.dtype(dtype).name, np.empty((64, 1000), dtype)
        for mode in ca.ActivationMode:
            yield f"{mode.value} {name}", getattr(ca, mode.value), (x,), ("x",)
        yield f"lstm {name}", lstm_cell, (x,) * 5, ("i", "c")
    for dtype in DTYPES[:2]:
        name = np.dtype(dtype).name
        # From 16 groups of images on, sums take them in groups. An odd batch leaves a rest.
        for case, batch in itertools.product(fusions.every_case(workloads.COMMON), (1, 8, 64, 131)):
            arrays = tuple(a.made(batch, lambda s, t=dtype: np.empty(s, t)) for a in case.arrays)
            yield f"{case.name} {batch} {name}", case.op, arrays, case.wrt
        for (shape, axis), order in itertools.product(ROWS, "CF"):
            x, where = np.empty(shape, dtype, order), f"{shape} {axis} {order} {name}"
            w = np.empty(shape[-1], dtype) if axis == -1 else None
            for op in ca.reduce_sum, ca.reduce_max, ca.softmax:
                yield f"{op.__name__} {where}", op, (x, axis), ("x",)
            wrt = ("x", "weight", "bias") if axis == -1 else ("x",)
            yield f"layer_norm {where}", ca.layer_norm, (x, w, w, 1e-5, axis), wrt


def calls() -> Iterator[tuple[str, str]]:
    for (name, op, args, wrt), backend in itertools.product(_calls(), ("cpu", "cuda", "opencl")):
        values = op._definition.arguments(args, {})
        forward = op._operation.recipe(values, None, backend)
        text = described(forward)
        if wrt:
            results = [forward.specs[slot] for slot in forward.results]
            dys = [np.empty(result.shape, args[0].dtype) for result in results]
            dy = tuple(dys) if forward.is_tuple else dys[0]
            marked = op._operation.with_axes(values)
            text += described(backward_recipe(op, dy, marked, wrt, backend))
        yield f"{name} {backend}", text


def models() -> Iterator[tuple[str, str]]:
    """The regions, saved tensors and kernels of each benchmark model, under autocast."""
    import torch

    from benchmarks import footprint
    from benchmarks.models import BUILDERS, build

    class WithoutProducts(footprint.Traffic):
        """Values do not matter here, and a CPU may be very slow at 16-bit products."""

        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if op.overloadpacket.__name__ in ("mm", "addmm", "bmm") and not kwargs:
                return args[-1].new_ones(*args[-2].shape[:-1], args[-1].shape[-1])
            return super().__torch_dispatch__(op, types, args, kwargs)

    lines: list[str] = []

    def saving(tensor: torch.Tensor) -> torch.Tensor:
        lines.append(f"saves {tensor.dtype} {tuple(tensor.shape)}")
        return tensor.detach()

    def running(recipe: Recipe) -> None:
        lines.append(described(recipe, lambda text: hashlib.sha1(text.encode()).hexdigest()))

    logger = logging.getLogger("cudnn_act")
    logger.setLevel("INFO")
    logger.addFilter(lambda record: lines.append(re.sub(r" at \S*/", " at ", record.getMessage())))
    for name, trains in itertools.product(BUILDERS, (True, False)):
        torch.compiler.reset()
        lines.clear()
        program = build(name, 2)
        program.model.train(trains).compile(backend="cudnn_act")
        with WithoutProducts() as traffic, footprint.observing_calls(running):
            with (
                torch.set_grad_enabled(trains),
                torch.autograd.graph.saved_tensors_hooks(saving, lambda tensor: tensor),
            ):
                loss = program.loss()
            if trains:
                loss.backward()
        lines.append(f"torch's launches {sorted(traffic.launches.items())}")
        yield f"{name} {'training' if trains else 'inference'}", "\n".join(lines)


def main() -> None:
    parts = {"calls": calls, "models": models}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("part", nargs="?", choices=parts)
    arguments = parser.parse_args()
    for part in [arguments.part] if arguments.part else parts:
        (folder := arguments.folder / part).mkdir(parents=True, exist_ok=True)
        for name, text in parts[part]():
            (folder / re.sub(r"[^\w,+-]+", "_", name)).write_text(text)


if __name__ == "__main__":
    main()
