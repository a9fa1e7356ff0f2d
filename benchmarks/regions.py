"""Single reductions and norms beside one cheap op, through the compile backend and in eager mode.

A cheap neighbour is the worst case for fusing, because it leaves the least to gain.
"""

import functools
import itertools
import math

import torch
from torch.nn import functional

from benchmarks.cpu import use_threads
from benchmarks.timing import race

#: Enough that the host's time does not decide.
ELEMENTS = 1 << 22

#: Each takes a tensor and axes.
REDUCTIONS = {
    "sum": lambda x, axes: (x * 2).sum(axes),
    "mean": lambda x, axes: x.relu().mean(axes),
    "amax": lambda x, axes: x.relu().amax(axes),
    "var": lambda x, axes: x.relu().var(axes),
    "softmax": lambda x, axes: (x * 2).softmax(*axes),
    "log_softmax": lambda x, axes: (x * 2).log_softmax(*axes),
}
#: Each takes a tensor, a weight and a bias.
NORMS = {
    "layer_norm": lambda x, w, b: functional.layer_norm(x, w.shape, w, b).relu(),
    "rms_norm": lambda x, w, b: functional.rms_norm(x, w.shape, w) + b,
    "group_norm": lambda x, w, b: functional.group_norm(x, 32, w, b).relu(),
    "instance_norm": lambda x, w, b: functional.instance_norm(x, weight=w, bias=b).relu(),
    "batch_norm": lambda x, w, b: functional.batch_norm(x, None, None, w, b, True).relu(),
}
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
}

#: Functions, the shape without the batch, the layout, and the axes of the reduction or the weights.
CASES = [
    ("sum amax softmax", (1024,), "contiguous", (1,)),
    ("sum amax", (1024,), "contiguous", (0,)),
    ("mean var softmax layer_norm rms_norm", (1024,), "transposed", (1,)),
    ("sum log_softmax layer_norm rms_norm", (16,), "contiguous", (1,)),
    ("sum amax", (4,), "contiguous", (1,)),
    ("var", (1024,), "transposed", (0, 1)),
    ("layer_norm", (80,), "contiguous", (1,)),
    ("sum amax log_softmax", (256, 64), "contiguous", (1,)),
    ("sum var softmax", (32, 8), "contiguous", (1,)),
    ("mean", (512, 7, 7), "contiguous", (2, 3)),
    ("mean amax", (512, 7, 7), "channels_last", (2, 3)),
    ("mean", (512, 7, 7), "channels_last", (0, 2, 3)),
    *(("cross_entropy", (classes,), "contiguous", (1,)) for classes in (2, 10, 16, 32)),
    ("cross_entropy", (21, 128, 128), "contiguous", (1,)),
    ("cross_entropy", (21, 128, 128), "channels_last", (1,)),
    ("cross_entropy", (64, 16, 16), "contiguous", (1,)),
    ("cross_entropy", (150, 64, 64), "contiguous", (1,)),
    *(
        (names, shape, layout, (1,))
        for layout in ("contiguous", "channels_last")
        for names, shape in [
            ("group_norm instance_norm batch_norm", (512, 3, 3)),
            ("group_norm", (512, 7, 7)),
            ("group_norm", (256, 16, 16)),
            ("group_norm", (256, 28, 28)),
            ("group_norm batch_norm", (64, 56, 56)),
        ]
    ),
]


def call(name, x, axes):
    """The function and its arguments."""
    if name in REDUCTIONS:
        return REDUCTIONS[name], [x, axes]
    if name in NORMS:
        weights = (torch.randn(x.shape[axes[0]], requires_grad=x.requires_grad) for _ in range(2))
        return NORMS[name], [x, *weights]
    labels = torch.randint(x.shape[1], (len(x), *x.shape[2:]))
    return lambda x, labels: functional.cross_entropy(x, labels), [x, labels]


def step(function, args, dy):
    y = function(*args)
    if y.requires_grad:
        torch.autograd.grad(y, [each for each in args if getattr(each, "requires_grad", False)], dy)
    return y


def contenders(name, shape, layout, axes, is_training):
    torch.compiler.reset()
    x = LAYOUTS[layout](torch.randn(ELEMENTS // math.prod(shape), *shape))
    eager, args = call(name, x.requires_grad_(is_training), axes)
    ours, want = torch.compile(eager, backend="cudnn_act"), eager(*args).detach()
    dy = torch.randn_like(want)
    assert (step(ours, args, dy) - want).norm() <= 1e-4 * want.norm(), f"{name} gives other results"
    functions = {"ours": ours, "torch": eager}
    return {who: functools.partial(step, f, args, dy) for who, f in functions.items()}


def regions():
    """Tensors of about 2**22 float32 elements, on one thread. Training includes the forward pass.

    Where the backend leaves a function to torch, the ratio shows Dynamo's own time and the noise.
    """
    use_threads(1)
    for names, shape, layout, axes in CASES:
        for name, is_training in itertools.product(names.split(), (False, True)):
            seconds = race(contenders(name, shape, layout, axes, is_training), rounds=7)
            case = {"op": name, "shape": shape, "layout": layout, "axes": axes}
            yield {**case, "training": is_training, "seconds": seconds}


SECTIONS = (regions,)
