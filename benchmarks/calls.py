"""What a call costs on 64 elements, where the kernel takes next to no time."""

import itertools
import time

import numpy as np
import torch

import cudnn_act as ca
import cudnn_act.torch as cat
from benchmarks.cpu import checked_race, use_threads
from benchmarks.peers import as_tensor
from benchmarks.timing import race, random

LENGTHS = range(2, 2002)


def call_cost():
    """Each row has a case, and our time beside torch's for it."""
    use_threads(1)
    x, out, silu = random(64), random(64), torch.nn.functional.silu
    tx, tout = as_tensor(x), as_tensor(out)
    leaf, ours, theirs = tx.clone().requires_grad_(), cat.SiLU(), torch.nn.SiLU()
    cases = {
        "NumPy array": (lambda: ca.silu(x), lambda: silu(tx)),
        "NumPy array, out=": (lambda: ca.silu(x, out=out), lambda: torch._C._nn.silu(tx, out=tout)),
        "plan()": (ca.silu.bind(x, out=out), lambda: torch._C._nn.silu(tx, out=tout)),
        "Tensor": (lambda: ca.silu(tx), lambda: silu(tx)),
        "Tensor, celu": (lambda: ca.celu(tx), lambda: torch.nn.functional.celu(tx)),
        "Twin module": (lambda: ours(tx), lambda: theirs(tx)),
        "Forward and backward through autograd": (
            lambda: torch.autograd.grad(ca.silu(leaf), leaf, tx)[0],
            lambda: torch.autograd.grad(silu(leaf), leaf, tx)[0],
        ),
    }
    for case, (run, peer) in cases.items():
        yield {"case": case, "seconds": checked_race({"ours": run, "torch": peer}, rounds=41)}


def novelty():
    """The first call with a shape or a number, beside a repeated one. Both include the kernel.

    The shapes are 2,000 sequence lengths with 8 features, and the number is `celu`'s `alpha`. The
    time of a shape is a mean over the lengths, so it includes the passes of Python's garbage
    collector over a process that has imported torch.
    """
    use_threads(1)
    data, bias, x = random((max(LENGTHS), 8)), random(8), random(64)
    views = [data[None, :length] for length in LENGTHS]

    def per_call(op, *rest):
        start = time.perf_counter()
        for view in views:
            op(view, *rest)
        return (time.perf_counter() - start) / len(views)

    for case, formula, rest in (
        ("New sequence length", lambda x: ca.celu(x), ()),
        ("New sequence length, with a bias", lambda x, bias: ca.gelu(x + bias), (bias,)),
    ):
        ca.fuse(formula)(data, *rest)  # the kernel is compiled once for all
        passes = [[per_call(op, *rest) for _ in range(3)] for op in map(ca.fuse, [formula] * 9)]
        first, _, repeated = np.median(passes, axis=0)
        yield {"case": case, "seconds": {"first": first, "repeated": repeated}}
    alphas = itertools.count(1.0, 2.0**-20)
    contenders = {"first": lambda: ca.celu(x, next(alphas)), "repeated": lambda: ca.celu(x, 1.5)}
    yield {"case": "New number", "seconds": race(contenders, rounds=21)}


SECTIONS = (call_cost, novelty)
