"""Softmax, norms, float8 scales and cross entropy on the CPU. Every side allocates its result."""

import functools
import itertools

import ml_dtypes
import numpy as np
import torch
from torch._functorch import config
from torch.nn import functional

import cudnn_act as ca
import cudnn_act.torch as twins
from benchmarks import peers, workloads
from benchmarks.cpu import CORES, as_array, use_threads
from benchmarks.peers import as_tensor
from benchmarks.timing import race, random
from benchmarks.workloads import ROW_WIDTHS

WIDTHS = sorted((*ROW_WIDTHS, 16, 197, 32_768, 262_144))
ELEMENTS = 1 << 21
DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16}
#: Rows and classes of a cross entropy.
LOGITS = ((512, 50_257), (64, 262_144), (8192, 1000), (65_536, 10), (32, 1000))

#: Our function and torch's, and how many arrays and weights they take.
CASES = {
    "softmax": (ca.softmax, workloads.torch_softmax, 1, 0),
    "rms_norm": (ca.rms_norm, workloads.torch_rms_norm, 1, 1),
    "layer_norm": (ca.layer_norm, workloads.torch_layer_norm, 1, 2),
    "SwiGLU to float8": (workloads.swiglu_dynamic, workloads.torch_swiglu_dynamic, 2, 0),
}
_ONNX = {"softmax": "Softmax", "rms_norm": "RMSNormalization", "layer_norm": "LayerNormalization"}


def arguments(name, width, dtype):
    *_, arrays, weights = CASES[name]
    shapes = [(ELEMENTS // width, width)] * arrays + [(width,)] * weights
    return [random(shape, DTYPES[dtype], seed) for seed, shape in enumerate(shapes)]


def inductor(function):
    torch.compiler.reset()  # or it would give up after a few shapes
    return torch.compile(function, dynamic=False)


def compared(contenders, rounds=31):
    """A race of contenders whose first results agree with ours, within 16-bit or 8-bit rounding."""

    def first(run):
        result = run()
        return as_array(result[0] if isinstance(result, tuple | list) else result)

    want = first(contenders["ours"])
    for name, run in contenders.items():
        if name != "copy":
            error = np.linalg.norm(first(run) - want) / np.linalg.norm(want)
            assert error < 0.03, f"{name} gives other results"
    return race(contenders, rounds)


def row_kernels():
    """Arrays of 2**21 elements in rows of each width, on all cores, beside each peer and a copy.

    A float32 time can move by a factor of two between runs, because whichever side is given fresh
    pages for its result pays for their faults.
    """
    use_threads(CORES)
    for name, dtype, width in itertools.product(CASES, DTYPES, WIDTHS):
        (ours, eager, *_), arrays = CASES[name], arguments(name, width, dtype)
        tensors = list(map(as_tensor, arrays))
        functions = {"ours": ours, "torch": eager, "Inductor": inductor(eager)}
        contenders = {who: functools.partial(f, *tensors) for who, f in functions.items()}
        if name in _ONNX and dtype == "float32":  # it has no bfloat16 kernels on a CPU
            contenders["onnxruntime"] = peers.onnx_node(_ONNX[name], arrays, CORES)
        contenders["copy"] = tensors[0].clone
        yield {"op": name, "dtype": dtype, "width": width, "seconds": compared(contenders)}


def backward_pass(function, tensors, dy):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    return functools.partial(torch.autograd.grad, function(*leaves), leaves, dy, retain_graph=True)


@config.patch(donated_buffer=False)  # or Inductor would not run one backward pass twice
def _gradients(name, dtype, width):
    (ours, eager, *_), tensors = CASES[name], list(map(as_tensor, arguments(name, width, dtype)))
    dy = as_tensor(random(tensors[0].shape, DTYPES[dtype], 9))
    if name == "softmax":  # whose twin saves its result as the others do, and not its input
        ours = twins.Softmax(-1, saves="output")
    functions = {"ours": ours, "torch": eager, "Inductor": inductor(eager)}
    return compared({who: backward_pass(f, tensors, dy) for who, f in functions.items()})


def row_gradients():
    """The backward pass alone, through autograd, for the input and the weights."""
    use_threads(CORES)
    for name, dtype, width in itertools.product(_ONNX, DTYPES, ROW_WIDTHS):
        yield {
            "op": name,
            "dtype": dtype,
            "width": width,
            "seconds": _gradients(name, dtype, width),
        }


def channel_softmax():
    """Softmax over the channels of an NCHW array beside torch, on all cores."""
    use_threads(CORES)
    for shape, dtype in itertools.product(
        [(4, 21, 128, 128), (2, 150, 64, 64), (8, 2, 256, 256)], DTYPES
    ):
        x = as_tensor(random(shape, DTYPES[dtype]))
        functions = {"ours": ca.softmax, "torch": functional.softmax}
        contenders = {who: functools.partial(f, x, 1) for who, f in functions.items()}
        yield {"shape": shape, "dtype": dtype, "seconds": compared(contenders)}


def cross_entropy():
    """The mean loss and its gradient, through autograd, on all cores."""
    use_threads(CORES)
    for shape, dtype in itertools.product(LOGITS, DTYPES):
        logits = as_tensor(random(shape, DTYPES[dtype])).requires_grad_()
        labels = torch.randint(shape[1], shape[:1], generator=torch.Generator().manual_seed(0))
        eager = functional.cross_entropy
        compiled = inductor(lambda logits, labels: functional.cross_entropy(logits, labels))
        functions = {"ours": ca.cross_entropy, "torch": eager, "Inductor": compiled}
        contenders = {
            who: functools.partial(_loss_and_gradient, f, logits, labels)
            for who, f in functions.items()
        }
        yield {"shape": shape, "dtype": dtype, "seconds": compared(contenders, rounds=5)}


def _loss_and_gradient(function, logits, labels):
    """Gives the first rows of the gradient, which are enough to compare."""
    return torch.autograd.grad(function(logits, labels), logits)[0][:4]


SECTIONS = (row_kernels, row_gradients, channel_softmax, cross_entropy)
