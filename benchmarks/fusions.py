"""The fused kernels that users come for. CI counts their instructions, and a GPU times them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import cudnn_act as ca
from benchmarks import workloads
from benchmarks.timing import random

Shape = tuple[int, ...]


class Array(NamedTuple):
    """An argument, before it has a size or memory."""

    shape: Shape
    channels_last: bool = False

    def made(self, batch: int, make: Callable[[Shape], Any]) -> Any:
        shape = tuple(batch if size == BATCH else size for size in self.shape)
        if not self.channels_last:
            return make(shape)
        return make((shape[0], *shape[2:], shape[1])).transpose(0, 3, 1, 2)


class Case(NamedTuple):
    name: str
    op: ca.Op
    #: The same in torch's own ops.
    peer: Callable[..., Any]
    arrays: tuple[Array, ...]
    #: The gradients that its backward pass gives. Empty if it has none.
    wrt: tuple[str, ...]
    #: The length of the axis `BATCH`, or 0 for as much as makes a large array.
    batch: int = 0
    #: How many of the last arrays its gradient does not need to read.
    unread: int = 0


#: In a shape, the axis that grows with the size of the problem.
BATCH = -1
PLANES = ((256, 56, 56), (2048, 7, 7), (3, 224, 224))
#: The tokens of a batch and the width of a model. At these sizes, small grids and the partial sums
#: of the weights' gradients take a share of the time that a large array hides.
MODEL_SHAPES = ((4096, 768), (8192, 4096), (4096, 8192))


def after_a_bias(name: str) -> Case:
    op, rest = workloads.ours(name)

    def peer(x: Any, bias: Any) -> Any:
        return workloads.torch_activation(name)(x + bias)

    fused, arrays = (
        ca.fuse(lambda x, bias: op(x + bias, *rest)),
        (Array((BATCH, 3072)), Array((3072,))),
    )
    return Case(f"{name}(x + bias)", fused, peer, arrays, ("x", "bias"))


def channel_cases() -> Iterator[Case]:
    def scale_shift(x: Any, w: Any, b: Any) -> Any:
        return x * w[:, None, None] + b[:, None, None]

    for plane in PLANES:
        for layout in ("NCHW", "NHWC"):
            x, w = Array((BATCH, *plane), layout == "NHWC"), Array(plane[:1])
            where = f"{'x'.join(map(str, plane))} {layout}"
            yield Case(
                f"scale_shift {where}",
                ca.scale_shift,
                scale_shift,
                (x, w, w),
                ("x", "weights", "bias"),
            )
            yield Case(f"prelu {where}", ca.prelu, lambda x, w: x.prelu(w), (x, w), ("x", "slope"))
            yield Case(
                f"block {where}",
                workloads.block,
                workloads.torch_block,
                (x, w, w, x),
                ("x", "w", "b"),
                unread=1,
            )


def gated_cases() -> Iterator[Case]:
    def torch_geglu(gate: Any, up: Any) -> Any:
        import torch

        return torch.nn.functional.gelu(gate) * up

    peers = {
        ca.swiglu: workloads.torch_swiglu,
        ca.geglu: torch_geglu,
        ca.glu: lambda gate, up: gate.sigmoid() * up,
        ca.reglu: lambda gate, up: gate.relu() * up,
        ca.clamped_swiglu: workloads.torch_clamped_swiglu,
    }
    for op, peer in peers.items():
        arrays, name = (Array((BATCH, 2 * 11008)),), op.__name__
        yield Case(
            f"{name}, halves", ca.packed(op), lambda x, f=peer: f(*x.chunk(2, -1)), arrays, ("x",)
        )
        yield Case(
            f"{name}, interleaved",
            ca.packed(op, True),
            lambda x, f=peer: f(x[:, ::2], x[:, 1::2]),
            arrays,
            ("x",),
        )


def other_cases() -> Iterator[Case]:
    sound, wide = (Array((BATCH, 64, 4096)), Array((64,))), Array((BATCH, 11008))
    yield Case("snake", ca.snake, workloads.torch_snake, sound, ("x", "alpha"))
    yield Case(
        "swiglu to float8", workloads.swiglu_fp8, workloads.torch_swiglu_fp8, (wide, wide), ()
    )


def row_cases() -> Iterator[Case]:
    codes = ca.fuse(lambda gate, up: workloads.swiglu_dynamic(gate, up)[0])

    def torch_codes(gate: Any, up: Any) -> Any:
        return workloads.torch_swiglu_dynamic(gate, up)[0]

    for width in 4096, 768, 16384:
        x, w, where = Array((BATCH, width)), Array((width,)), f"of {width}"
        yield Case(f"softmax {where}", ca.softmax, workloads.torch_softmax, (x,), ("x",))
        wrt = "x", "weight", "bias"
        yield Case(f"rms_norm {where}", ca.rms_norm, workloads.torch_rms_norm, (x, w), wrt[:2])
        yield Case(f"layer_norm {where}", ca.layer_norm, workloads.torch_layer_norm, (x, w, w), wrt)
        yield Case(f"swiglu to scaled float8 {where}", codes, torch_codes, (x, x), ())
    blocks, heads = Array((BATCH, 86, 128)), Array((BATCH, 32, 128))
    yield Case("swiglu to scaled float8 of 128", codes, torch_codes, (blocks, blocks), ())
    arrays = heads, Array((128,)), Array((128,)), Array((128,))
    yield Case(
        "rms_norm and rope of 128",
        workloads.norm_rope,
        workloads.torch_norm_rope,
        arrays,
        ("x", "w"),
    )


@ca.fuse
def add_norm(x: Any, w: Any, residual: Any) -> Any:
    total = x + residual
    return ca.rms_norm(total, w), total


def torch_add_norm(x: Any, w: Any, residual: Any) -> Any:
    total = x + residual
    return workloads.torch_rms_norm(total, w), total


@ca.fuse
def gated_norm(x: Any, w: Any, gate: Any) -> Any:
    return ca.rms_norm(ca.swiglu(gate, x), w)


def torch_gated_norm(x: Any, w: Any, gate: Any) -> Any:
    return workloads.torch_rms_norm(workloads.torch_swiglu(gate, x), w)


@ca.fuse
def batch_norm(x: Any, w: Any, b: Any) -> Any:
    return ca.scale_shift(ca.layer_norm(x, axis=(0, 2, 3)), w, b, axis=1)


def torch_batch_norm(x: Any, w: Any, b: Any) -> Any:
    import torch

    return torch.nn.functional.batch_norm(x, None, None, w, b, training=True)


def model_sized_cases() -> Iterator[Case]:
    """Norms at the sizes of a training step. These are only timed."""
    for rows, width in MODEL_SHAPES:
        x, w = Array((BATCH, width)), Array((width,))
        for name, op, peer, arrays, names in (
            ("layer_norm", ca.layer_norm, workloads.torch_layer_norm, (x, w, w), "x weight bias"),
            ("rms_norm", ca.rms_norm, workloads.torch_rms_norm, (x, w), "x weight"),
            ("add and rms_norm", add_norm, torch_add_norm, (x, w, x), "x w"),
            ("softmax", ca.softmax, workloads.torch_softmax, (x,), "x"),
        ):
            yield Case(f"{name} of {rows}x{width}", op, peer, arrays, tuple(names.split()), rows)
    x, w, wrt = Array((BATCH, 4096)), Array((4096,)), ("x", "w", "gate")
    yield Case("gated rms_norm of 8192x4096", gated_norm, torch_gated_norm, (x, w, x), wrt, 8192)
    logits = (Array((BATCH, 50257)),)
    yield Case("softmax of 50257", ca.softmax, workloads.torch_softmax, logits, ("x",), 2048)
    for plane, layout in itertools.product(PLANES[:2], ("NCHW", "NHWC")):
        x, w = Array((BATCH, *plane), layout == "NHWC"), Array(plane[:1])
        name = f"batch_norm 64x{'x'.join(map(str, plane))} {layout}"
        yield Case(name, batch_norm, torch_batch_norm, (x, w, w), ("x", "w", "b"), 64)


def mixed_orders() -> Iterator[Case]:
    for plane, first in (PLANES[0], "NCHW"), (PLANES[2], "NCHW"), (PLANES[2], "NHWC"):
        x, w = Array((BATCH, *plane), first == "NHWC"), Array(plane[:1])
        arrays = x, w, w, x._replace(channels_last=first == "NCHW")
        name = f"block in mixed orders {'x'.join(map(str, plane))} {first}"
        yield Case(name, workloads.block, workloads.torch_block, arrays, ())


def every_case(activations: Sequence[str]) -> list[Case]:
    """The most telling come first, as a report may run out of time."""
    return [
        *other_cases(),
        *row_cases(),
        *mixed_orders(),
        *gated_cases(),
        *channel_cases(),
        *map(after_a_bias, activations),
    ]


def samples(case: Case, dtype: np.dtype) -> Iterator[np.ndarray]:
    """Values to repeat through each array.

    Unfused torch rounds after each step. So the first array holds odd multiples of 1/16, and the
    small ones halves. Sums are then exact in 16 bits, and none lands on an activation's kink.
    """
    for seed, array in enumerate(case.arrays):
        data = random(4099 if BATCH in array.shape else array.shape[0], np.float32, seed)
        if not seed:
            data = (np.floor(data.clip(-5, 5) * 8) + 0.5) / 8
        else:
            data = abs(data) if BATCH in array.shape else 0.5 + 0.5 * (data > 0)
        yield data.astype(dtype)
