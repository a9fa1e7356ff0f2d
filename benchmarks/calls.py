"""What a call costs on 64 elements, where the kernel takes next to no time."""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import cudnn_act as ca
import cudnn_act.torch as cat
from benchmarks.cpu import checked_race, use_threads
from benchmarks.peers import as_tensor
from benchmarks.timing import race, random
from testkit.helpers import ROOT

LENGTHS = range(2, 2002)
#: Version 0.1.0, whose small calls set the standard for later ones.
FIRST_RELEASE = "25f7ad6"
#: Times each statement that it reads, with the package in its working directory.
_TIMER = """
import sys, timeit, numpy as np, cudnn_act as ca
x, out = np.ones((2, 64), np.float32)
plan = ca.silu.bind(x, out=out)
for statement in sys.stdin:
    print(timeit.timeit(statement, number=10_000, globals=globals()) / 10_000, flush=True)
"""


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


def beside_first_release() -> Iterator[dict[str, Any]]:
    """Each version runs in a process of its own, and the two take turns."""

    def timer(folder: object) -> subprocess.Popen[str]:
        command, pipe = [sys.executable, "-c", _TIMER], subprocess.PIPE
        return subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe, text=True)

    def seconds(process: subprocess.Popen[str], statement: str) -> float:
        print(statement, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, "cudnn_act"], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
        with timer(ROOT) as ours, timer(folder) as first:
            for case in ("ca.silu(x)", "ca.silu(x, out=out)", "plan()"):
                rounds = [(seconds(ours, case), seconds(first, case)) for _ in range(41)]
                medians = map(statistics.median, zip(*rounds, strict=True))
                yield {"case": case, "seconds": dict(zip(("ours", "0.1.0"), medians, strict=True))}


def novelty():
    """The first call with a shape or a number, beside a repeated one. Both include the kernel."""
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


SECTIONS = (call_cost, beside_first_release, novelty)
