"""The CPU backend against torch, onnxruntime, OpenVINO, XLA and NumPy. Each section yields rows."""

import contextlib
import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile

import ml_dtypes
import numpy as np
import torch

import cudnn_act as ca
from benchmarks import peers, workloads
from benchmarks.peers import as_tensor
from benchmarks.timing import assert_agrees, race, random
from benchmarks.workloads import WITH_PEERS as ACTIVATIONS

CORES = ca.get_num_threads()
IN_CACHE, LARGE = 1 << 18, 1 << 25
#: In the cache, many short rounds: the host's speed changes within tens of milliseconds.
BRIEF = {"rounds": 101, "seconds": 0.001}
PEERS = {
    "torch": peers.torch_eager,
    "onnxruntime": peers.onnxruntime,
    "OpenVINO": peers.openvino,
    "XLA": peers.xla,
    "NumPy": peers.numpy,
}


def use_threads(count):
    ca.set_num_threads(count)
    torch.set_num_threads(count)


@contextlib.contextmanager
def on_cores(count):
    """Keep every thread to that many cores, because XLA has no setting for its thread count."""
    every = sorted(os.sched_getaffinity(0))

    def keep_to(cores):
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)

    keep_to(every[:count])
    try:
        yield
    finally:
        keep_to(every)


def as_array(result):
    return result.detach().float().numpy() if isinstance(result, torch.Tensor) else result


def checked_race(contenders, exempt=(), **options):
    want = np.array(as_array(contenders["ours"]()))
    for name, run in contenders.items():
        if run is not None and name not in ("copy", *exempt):
            assert_agrees(name, as_array(run()), want)
    return race(contenders, **options)


def copier(x, out, threads):
    """The limit: the faster of the C library's copy and torch's threaded one."""
    options = {
        "memcpy": lambda: np.copyto(out, x),
        "torch": functools.partial(as_tensor(out).copy_, as_tensor(x)),
    }
    if threads > 1:
        from concurrent.futures import ThreadPoolExecutor

        pool, parts = ThreadPoolExecutor(threads), [np.array_split(a, threads) for a in (out, x)]
        options["threads"] = lambda: list(pool.map(np.copyto, *parts))
    times = race(options, rounds=3)
    return options[min(times, key=times.get)]


def forward(name, x, out, threads, makers=PEERS, copy=None, **options):
    op, parameters = workloads.ours(name)
    contenders = {"ours": lambda: op(x, *parameters, out=out), "copy": copy}
    contenders |= {peer: make(name, x, out, threads) for peer, make in makers.items()}
    # ONNX's HardSigmoid has another default slope, at the same cost.
    exempt = ("onnxruntime", "OpenVINO") * (name == "hardsigmoid")
    return checked_race(contenders, exempt, **options)


def float32():
    """Each activation into a given array, beside every peer that has it and beside a plain copy.

    XLA has no setting for its threads, so the process is limited to that many cores. `hardsigmoid`
    has torch's slope of 1/6. onnxruntime and OpenVINO use ONNX's 0.2, so their results for it are
    not compared.
    """
    for count, threads in dict.fromkeys([(IN_CACHE, 1), (LARGE, 1), (LARGE, CORES)]):
        use_threads(threads)
        x, out = random(count), random(count)
        copy, pace = copier(x, out, threads), {"rounds": 5} if count == LARGE else BRIEF
        for name in ACTIVATIONS:
            with on_cores(threads):
                seconds = forward(name, x, out, threads, copy=copy, **pace)
            yield {"op": name, "count": count, "threads": threads, "seconds": seconds}


def other_dtypes():
    """Each activation into a given array beside torch, on 2**18 elements and one thread."""
    use_threads(1)
    for dtype in map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float64)):
        x, out = random(IN_CACHE, dtype), random(IN_CACHE, dtype)
        for name in ACTIVATIONS:
            seconds = forward(name, x, out, 1, {"torch": peers.torch_eager}, **BRIEF)
            yield {"op": name, "dtype": dtype.name, "seconds": seconds}


def gradients():
    """Each activation's gradient beside torch's, on 2**18 elements and one thread.

    Both sides allocate their result. torch's gradients of sigmoid, tanh and logsigmoid read a
    result that its forward pass saved, and ours compute that result again from the input.
    """
    use_threads(1)
    for dtype in map(np.dtype, (np.float32, np.float16, ml_dtypes.bfloat16)):
        x, dy = random(IN_CACHE, dtype), random(IN_CACHE, dtype, 1)
        for name in ACTIVATIONS:
            op, parameters = workloads.ours(name)
            contenders = {
                "ours": functools.partial(op.backward, dy, x, *parameters),
                "torch": workloads.torch_gradient(name, as_tensor(x), as_tensor(dy)),
            }
            yield {"op": name, "dtype": dtype.name, "seconds": checked_race(contenders, **BRIEF)}


def image(shape, channels_last, dtype, seed=0):
    n, c, h, w = shape
    if channels_last:
        return random((n, h, w, c), dtype, seed).transpose(0, 3, 1, 2)
    return random(shape, dtype, seed)


def batches(*dtypes):
    """ResNet-50's shapes at about 2**24 elements, in both orders, each with its row's labels."""
    cases = itertools.product(map(np.dtype, dtypes), workloads.RESNET50, (False, True))
    for dtype, plane, last in cases:
        row = {"plane": plane, "layout": "NHWC" if last else "NCHW", "dtype": dtype.name}
        yield ((1 << 24) // int(np.prod(plane)), *plane), dtype, last, row


def channels():
    """`scale_shift` and `prelu` beside torch, on all cores and about 2**24 elements.

    A row's `plane` is one of ResNet-50's shapes, as C, H and W. `scale_shift` writes into a given
    tensor, and is also timed beside a copy. torch's prelu has no out=, so there both sides
    allocate.
    """
    use_threads(CORES)
    for shape, dtype, last, row in batches(np.float32, np.float16, ml_dtypes.bfloat16):
        x, out = (image(shape, last, dtype) for _ in range(2))
        copy = copier(x.ravel("K"), out.ravel("K"), CORES)
        x, out, w = map(as_tensor, (x, out, random(shape[1], dtype)))
        planes = w[:, None, None]
        cases = {
            "scale_shift": {
                "ours": functools.partial(ca.scale_shift, x, w, w, out=out),
                "torch": functools.partial(torch.addcmul, planes, x, planes, out=out),
                "copy": copy,
            },
            "prelu": {
                "ours": functools.partial(ca.prelu, x, w),
                "torch": functools.partial(torch.prelu, x, w),
            },
        }
        for name, contenders in cases.items():
            yield {"op": name, **row, "seconds": checked_race(contenders, rounds=7)}


def jax_nn():
    """Under `jit`, on all threads: one activation, and a small network's gradient."""
    import jax

    use_threads(CORES)
    x, w = jax.numpy.asarray(random((4096, 256))), jax.numpy.asarray(random((256, 256)) / 32)

    def gradient(gelu):
        return jax.grad(lambda w: gelu(gelu(gelu(x @ w) @ w) @ w).mean())

    cases = {
        "`gelu` on 64 elements": (lambda gelu: gelu, x[0, :64]),
        "`gelu` on 2²⁰ elements": (lambda gelu: gelu, x),
        "The gradient of 3 layers of 256 with `gelu`, on 4,096 rows": (gradient, w),
    }
    functions = {
        "ours": lambda x: ca.gelu(x),
        "jax.nn": lambda x: jax.nn.gelu(x, approximate=False),
    }
    for case, (make, given) in cases.items():
        contenders = {
            who: lambda f=jax.jit(make(gelu)), given=given: f(given).block_until_ready()  # noqa: B008
            for who, gelu in functions.items()
        }
        yield {"case": case, "seconds": checked_race(contenders, rounds=21)}


def fused():
    """`block` and SwiGLU beside eager torch and Inductor, on all cores.

    `block` is `silu(scale_shift(x, w, b)) + skip`. SwiGLU takes the two halves of a projection,
    each of the width in the case's name, and has 2**24 results. Every side takes torch's tensors
    and allocates its result. Much of our lead on results this large comes from page faults: we ask
    Linux for huge pages under a new tensor, and torch does not.
    """
    use_threads(CORES)
    for dtype in map(np.dtype, (np.float32, np.float16, ml_dtypes.bfloat16)):
        x, skip = (as_tensor(random((32, 256, 56, 56), dtype, seed)) for seed in (0, 1))
        w = as_tensor(random(256, dtype))
        cases = {"block": (workloads.block, workloads.torch_block, (x, w, w, skip))}
        for width in workloads.SWIGLU_WIDTHS:
            h = as_tensor(random(((1 << 24) // width, 2 * width), dtype))
            cases[f"swiglu {width}"] = ca.swiglu, workloads.torch_swiglu, h.split(width, dim=1)
        for name, (op, eager, arrays) in cases.items():
            torch.compiler.reset()  # or it would give up after a few shapes
            compiled = torch.compile(eager, dynamic=False)
            functions = {"ours": op, "torch": eager, "torch.compile": compiled}
            contenders = {who: functools.partial(f, *arrays) for who, f in functions.items()}
            yield {"op": name, "dtype": dtype.name, "seconds": checked_race(contenders, rounds=5)}


_START_UP = """
import time, numpy as np
start = time.perf_counter()
import cudnn_act as ca
imported = time.perf_counter()
x = np.ones(64, np.float32)
ca.abs(x)
loaded = time.perf_counter()
first = []
for mode in ca.ActivationMode:
    before = time.perf_counter()
    getattr(ca, mode)(x)
    first.append(time.perf_counter() - before)
print(imported - start, loaded - imported, max(first))
"""


def start_up():
    """The import and the first calls in a new process, as medians of seven processes.

    NumPy is imported already, and bytecode is cached, as it is after an install.
    """
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", _START_UP]
        _, *runs = (subprocess.check_output(command, env=environment).split() for _ in range(8))
    medians = [statistics.median(map(float, column)) for column in zip(*runs, strict=True)]
    names = ("import", "first call, loading LLVM", "slowest first call of a new activation")
    yield {"seconds": dict(zip(names, medians, strict=True))}


SECTIONS = (
    start_up,
    float32,
    other_dtypes,
    gradients,
    channels,
    fused,
    jax_nn,
)
