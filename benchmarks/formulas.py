"""The maths functions, and fused functions with several results, casts or channel statistics."""

import functools

import numpy as np
import torch

import cudnn_act as ca
from benchmarks.cpu import BRIEF, CORES, IN_CACHE, checked_race, use_threads
from benchmarks.peers import as_tensor
from benchmarks.timing import random
from benchmarks.workloads import swiglu_fp8, torch_clamped_swiglu, torch_snake, torch_swiglu_fp8

#: The range that each function's inputs are drawn from.
DOMAINS = {
    **dict.fromkeys(("sin", "cos", "tan", "atan", "sinh", "cosh", "asinh"), (-6, 6)),
    **dict.fromkeys(("asin", "acos", "atanh"), (-0.99, 0.99)),
    **dict.fromkeys(("acosh", "pow"), (1, 9)),
}


def maths():
    """Each function into a given array beside torch and NumPy, on 2**18 elements and one thread."""
    use_threads(1)
    for dtype, names in ("float32", DOMAINS), ("float64", ("sin", "cos")):
        x, out = random(IN_CACHE, dtype), random(IN_CACHE, dtype)
        for name in names:
            x[:] = np.random.default_rng(0).uniform(*DOMAINS[name], IN_CACHE)
            rest, op = (
                ((1.7,), ca.fuse(lambda x, y: x**y)) if name == "pow" else ((), getattr(ca, name))
            )
            contenders = {
                "ours": functools.partial(op, x, *rest, out=out),
                "torch": functools.partial(
                    getattr(torch, name), as_tensor(x), *rest, out=as_tensor(out)
                ),
                "NumPy": functools.partial(getattr(np, name), x, *rest, out=out),
            }
            yield {"op": name, "dtype": dtype, "seconds": checked_race(contenders, **BRIEF)}


def lstm_cell(lib, i, f, g, o, c):
    c = lib.sigmoid(f) * c + lib.sigmoid(i) * lib.tanh(g)
    return lib.sigmoid(o) * lib.tanh(c), c


def torch_interleaved(x):
    return torch_clamped_swiglu(x[..., ::2], x[..., 1::2])


def tensor(*shape, seed=0):
    return as_tensor(random(shape, seed=seed))


def cases():
    """Our function, torch's, their arguments, and whether the backward pass is timed too."""
    alpha = tensor(64).abs() + 0.5
    yield "Snake, forward and backward", ca.snake, torch_snake, (tensor(4, 64, 4096), alpha), True
    cell = ca.fuse(lambda i, f, g, o, c: lstm_cell(ca, i, f, g, o, c))
    gates = (*tensor(64, 2048).chunk(4, 1), tensor(64, 512))
    yield "LSTM cell", cell, functools.partial(lstm_cell, torch), gates, False
    interleaved = ca.packed(ca.clamped_swiglu, interleaved=True)
    yield (
        "Clamped SwiGLU, interleaved",
        interleaved,
        torch_interleaved,
        (tensor(256, 5760),),
        False,
    )
    yield "SwiGLU to float8", swiglu_fp8, torch_swiglu_fp8, tensor(256, 8192).chunk(2, 1), False


def step(function, arrays, trains):
    if trains:
        leaves = [array.detach().requires_grad_() for array in arrays]
        return lambda: torch.autograd.grad(function(*leaves), leaves, arrays[0])[0]
    return lambda: result[0] if isinstance(result := function(*arrays), tuple) else result


def formulas():
    """Each of `cases` in float32 beside eager torch and Inductor, on all cores.

    Every side takes torch's tensors and allocates its result.
    """
    use_threads(CORES)
    for case, ours, eager, arrays, trains in cases():
        functions = {
            "ours": ours,
            "torch": eager,
            "torch.compile": torch.compile(eager, dynamic=False),
        }
        contenders = {who: step(function, arrays, trains) for who, function in functions.items()}
        # A value that is near a tie may round to the next float8, an eighth away.
        exempt = ("torch", "torch.compile") * ("float8" in case)
        yield {"case": case, "seconds": checked_race(contenders, exempt, rounds=21)}


SECTIONS = (maths, formulas)
