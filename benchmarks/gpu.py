"""The CUDA and cuDNN backends against torch, torch.compile and CuPy. Each section yields rows.

Times come from events around launches that rotate through several buffers, so nothing is found in
the L2 cache. A peer that cannot run is recorded with its error, and the others go on.
"""

import concurrent.futures
import functools
import itertools
import math
import multiprocessing
import os
import statistics

import ml_dtypes
import numpy as np

import cudnn_act as ca
from benchmarks import workloads
from benchmarks.peers import torch_function
from benchmarks.timing import assert_agrees, race, random
from cudnn_act.backends.cuda.backend import BACKEND
from cudnn_act.backends.cuda.shape import Tuning
from tests import oracle
from tests.rigs import CudaRig

DTYPES = [np.dtype(t) for t in (np.float16, ml_dtypes.bfloat16, np.float32)]
NATIVE = ("relu", "clipped_relu", "tanh", "sigmoid", "elu")

#: What a CuPy user would write, in float.
ELEMENTWISE = {
    "identity": "v",
    "relu": "fmaxf(v, 0)",
    "clipped_relu": "fminf(fmaxf(v, 0), 6)",
    "relu6": "fminf(fmaxf(v, 0), 6)",
    "clip": "fminf(fmaxf(v, -1e30f), 1e30f)",
    "leaky_relu": "v > 0 ? v : 0.01f * v",
    "thresholded_relu": "v > 1 ? v : 0",
    "shrink": "fabsf(v) > 0.5f ? v : 0",
    "hardsigmoid": "fminf(fmaxf(v * (1.f / 6) + 0.5f, 0), 1)",
    "hardswish": "v * fminf(fmaxf(v + 3, 0), 6) * (1.f / 6)",
    "elu": "v > 0 ? v : expm1f(v)",
    "celu": "v > 0 ? v : expm1f(v)",
    "selu": "1.050701f * (v > 0 ? v : 1.6732632f * expm1f(v))",
    "sigmoid": "1 / (1 + expf(-v))",
    "tanh": "tanhf(v)",
    "softplus": "fmaxf(v, 0) + log1pf(expf(-fabsf(v)))",
    "logsigmoid": "fminf(v, 0) - log1pf(expf(-fabsf(v)))",
    "softsign": "v / (1 + fabsf(v))",
    "silu": "v / (1 + expf(-v))",
    "swish": "v / (1 + expf(-v))",
    "gelu": "v * normcdff(v)",
    "gelu_tanh": "0.5f * v * (1 + tanhf(0.7978846f * (v + 0.044715f * v * v * v)))",
    "mish": "v * tanhf(log1pf(expf(v)))",
}


class Bench:
    """`simulated` shrinks everything and leaves out the peers, whose kernels cannot run there."""

    def __init__(self, simulated=False):
        self.simulated = simulated
        self.rig = CudaRig()
        self.cupy = self.rig.cupy
        self.bytes = 1 << 14 if simulated else 256 << 20
        self.names = ["relu", "gelu"] if simulated else oracle.ACTIVATIONS
        self.dtypes = DTYPES[:1] if simulated else DTYPES

    def array(self, shape, dtype, seed=0):
        """Random data, repeated on the device by plain copies."""
        array = self.cupy.empty(shape, dtype)
        block = self.rig.put(random(min(array.size, 1 << 20), dtype, seed))
        for start in range(0, array.nbytes, block.nbytes):
            size = min(block.nbytes, array.nbytes - start)
            (array.data + start).copy_from_device_async(block.data, size)
        return array

    def tensor(self, array):
        if self.simulated:
            raise RuntimeError("torch does not run on the simulated device")
        import torch

        return torch.from_dlpack(array)

    def head(self, result):
        if not isinstance(result, self.cupy.ndarray):
            return result[(0,) * (result.ndim - 1)][:4096].float().cpu().numpy()
        return self.rig.get(result[(0,) * (result.ndim - 1)][:4096])

    def time(self, makers, sets, moved):
        """`makers` turn one set of arrays into a function. `moved` is the traffic in bytes."""
        source, target = (self.cupy.empty(moved // 2, np.uint8) for _ in range(2))
        runs = {"copy": [lambda: target.data.copy_from_device_async(source.data, source.size)]}
        errors, want = {}, None
        for name, make in makers.items():
            try:
                functions = [make(*arrays) for arrays in sets]
                result = functions[0]()
                got = self.head(result[0] if isinstance(result, tuple) else result)
                want = got if want is None else want
                assert_agrees(name, got, want)
                runs[name] = functions
            except Exception as error:
                errors[name] = f"{type(error).__name__}: {error}"[:300]
        samples = {name: [] for name in runs}
        for _ in range(1 if self.simulated else 5):
            for name, functions in runs.items():
                samples[name].append(self._seconds(functions))
        seconds = {name: statistics.median(values) for name, values in samples.items()}
        return {"bytes": moved, "seconds": seconds, **({"errors": errors} if errors else {})}

    def _seconds(self, functions, launches=8):
        start, stop = self.cupy.cuda.Event(), self.cupy.cuda.Event()
        functions[-1]()  # so that the host is ahead of the GPU when the clock starts
        start.record()
        for function in itertools.islice(itertools.cycle(functions), launches):
            function()
        stop.record()
        stop.synchronize()
        return self.cupy.cuda.get_elapsed_time(start, stop) / 1e3 / launches

    def pairs(self, dtype, size=None):
        count = max((size or self.bytes) // dtype.itemsize, 64)
        rotation = 2 if self.simulated else min(max(2, self.bytes // (count * dtype.itemsize)), 8)
        return [(self.array(count, dtype), self.array(count, dtype, 1)) for _ in range(rotation)]

    def forward_makers(self, name):
        op, rest = workloads.ours(name)

        def plan(backend):
            return lambda x, y: op.bind(x, *rest, out=y, backend=backend)

        def eager(x, y):
            return functools.partial(torch_function(name), self.tensor(x), out=self.tensor(y))

        def elementwise(x, y):
            body = f"const float v = float(x); y = T({ELEMENTWISE[name]})"
            return functools.partial(self.cupy.ElementwiseKernel("T x", "T y", body, name), x, y)

        makers = {"ours": plan("cuda"), **({"cuDNN": plan("cudnn")} if name in NATIVE else {})}
        return makers if self.simulated else {**makers, "torch": eager, "CuPy": elementwise}

    def compiled(self, function):
        def make(*arrays):
            tensors = [self.tensor(array) for array in arrays]
            import torch

            torch.compiler.reset()
            return functools.partial(torch.compile(function, dynamic=False), *tensors)

        return make


def _compile_ahead(name):
    """Fills the kernel caches on disk from another process."""
    bench = Bench()
    op, rest = workloads.ours(name)
    for dtype in DTYPES:
        x = bench.array(64, dtype)
        op.backward(x, x, *rest)
        bench.time(bench.forward_makers(name), [(x, bench.array(64, dtype))], 256)


def activations(bench):
    if not bench.simulated:
        spawn = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(min(os.cpu_count(), 12), spawn) as pool:
            concurrent.futures.wait([pool.submit(_compile_ahead, name) for name in bench.names])
    for dtype in bench.dtypes:
        sets = bench.pairs(dtype)
        for name in bench.names:
            timed = bench.time(bench.forward_makers(name), sets, 2 * bench.bytes)
            yield {"op": name, "dtype": dtype.name, **timed}


def gradients(bench):
    for dtype in bench.dtypes:
        sets = bench.pairs(dtype)
        for name in bench.names:
            op, rest = workloads.ours(name)
            makers = {
                "ours": lambda x, dy, op=op, rest=rest: lambda: op.backward(dy, x, *rest),
                "torch": lambda x, dy, name=name: workloads.torch_gradient(
                    name, bench.tensor(x), bench.tensor(dy)
                ),
            }
            yield {"op": name, "dtype": dtype.name, **bench.time(makers, sets, 3 * bench.bytes)}


def _images(bench, plane, channels_last, dtype, count):
    c, h, w = (min(n, 7) for n in plane) if bench.simulated else plane
    n = math.ceil(bench.bytes / (c * h * w * dtype.itemsize))
    if channels_last:
        return [bench.array((n, h, w, c), dtype, s).transpose(0, 3, 1, 2) for s in range(count)]
    return [bench.array((n, c, h, w), dtype, seed) for seed in range(count)]


def channels(bench):
    def addcmul(x, y, w):
        x, y, w = map(bench.tensor, (x, y, w[:, None, None]))
        import torch

        return lambda: torch.addcmul(w, x, w, out=y)

    def prelu(x, y, w):
        return functools.partial(bench.tensor(x).prelu, bench.tensor(w))

    def summed(x, y, w):
        return lambda: ca.scale_shift.backward(y, x, w, w, wrt=("x", "weights", "bias"))

    cases = {
        "scale_shift": (
            {"ours": lambda x, y, w: ca.scale_shift.bind(x, w, w, out=y), "torch": addcmul},
            2,
        ),
        "prelu": ({"ours": lambda x, y, w: ca.prelu.bind(x, w, out=y), "torch": prelu}, 2),
        "scale_shift gradients": ({"ours": summed}, 3),
    }
    for dtype, plane, last in itertools.product(bench.dtypes, workloads.RESNET50, (False, True)):
        x, y = _images(bench, plane, last, dtype, 2)
        sets = [(x, y, bench.array(x.shape[1], dtype))]
        for name, (makers, streams) in cases.items():
            row = {
                "op": name,
                "dtype": dtype.name,
                "plane": plane,
                "layout": "NHWC" if last else "NCHW",
            }
            yield {**row, **bench.time(makers, sets, streams * x.nbytes)}


def fused(bench):
    def makers(op, eager):
        return {
            "ours": lambda *arrays: functools.partial(op, *arrays),
            "torch": lambda *arrays: functools.partial(eager, *map(bench.tensor, arrays)),
            "torch.compile": bench.compiled(eager),
        }

    for dtype in bench.dtypes:
        x, skip = _images(bench, (256, 56, 56), False, dtype, 2)
        w = bench.array(x.shape[1], dtype)
        timed = bench.time(
            makers(workloads.block, workloads.torch_block), [(x, w, w, skip)], 3 * x.nbytes
        )
        yield {"op": "block", "dtype": dtype.name, **timed}
        for width in workloads.SWIGLU_WIDTHS:
            h = bench.array((math.ceil(bench.bytes / width / dtype.itemsize) + 1, 2 * width), dtype)
            halves = [(h[:, :width], h[:, width:])]
            timed = bench.time(makers(ca.swiglu, workloads.torch_swiglu), halves, 3 * h.nbytes // 2)
            yield {"op": f"swiglu {width}", "dtype": dtype.name, **timed}


def against_torch_compile(bench):
    """Last, because each row costs torch seconds of compiling."""
    for dtype, name in itertools.product(bench.dtypes, bench.names):
        function = torch_function(name) if not bench.simulated else None
        makers = {"ours": bench.forward_makers(name)["ours"]}
        makers["torch.compile"] = lambda x, y, f=function: bench.compiled(lambda t: f(t))(x)
        sets = bench.pairs(dtype)[:1]
        yield {"op": name, "dtype": dtype.name, **bench.time(makers, sets, 2 * bench.bytes)}


def sizes(bench):
    for size in (256, 1 << 14) if bench.simulated else (256, *(1 << n for n in range(14, 33, 3))):
        sets = bench.pairs(DTYPES[2], size)
        yield {"count": size // 4, **bench.time(bench.forward_makers("elu"), sets, 2 * size)}


def call_cost(bench):
    """Host time per call on 64 elements."""
    ((x, y), _, *_) = bench.pairs(DTYPES[2], 256)
    contenders = {
        "ours": lambda: ca.celu(x, out=y),
        "ours, cuDNN": (lambda: ca.relu(x, out=y)) if "cudnn" in ca.available_backends() else None,
        "ours, plan()": ca.celu.bind(x, out=y),
    }
    if not bench.simulated:
        contenders["CuPy"] = lambda: bench.cupy.tanh(x, out=y)
        contenders["torch"] = bench.forward_makers("celu")["torch"](x, y)
    yield {"seconds": race(contenders, rounds=1 if bench.simulated else 11)}


def tuning(bench):
    """Each launch parameter in turn, around the defaults."""
    default = Tuning()
    choices = {
        "block": (128, 512),
        "vectors": (1, 2, 8),
        "resident": (512, 2048),
        "grid": (132 * 8, 132 * 32),
        "streaming": (True,),
    }
    trials = [default._replace(**{f: v}) for f, values in choices.items() for v in values]
    cases = [("celu", DTYPES[2]), ("gelu", DTYPES[0])][: 1 if bench.simulated else None]
    for name, dtype in cases:
        op, sets = getattr(ca, name), bench.pairs(dtype)
        for trial in (default, *trials):
            BACKEND.tuning = trial
            op._forget()
            timed = bench.time({"ours": bench.forward_makers(name)["ours"]}, sets, 2 * bench.bytes)
            yield {"op": name, "dtype": dtype.name, **trial._asdict(), **timed}
        BACKEND.tuning = default
        op._forget()


def cudnn_results(bench):
    """Not a timing: how cuDNN's results differ from the exact ones."""
    special = np.float32([np.nan, np.inf, -np.inf, 1e-40, -1e-40, 0, 6])
    for name in NATIVE:
        op, row = getattr(ca, name), {"op": name}
        for dtype in (np.float16, np.float32):
            x = oracle.sample(dtype)
            x = x[np.isfinite(x)]
            errors = oracle.ulps(bench.rig.run(op, x, backend="cudnn"), oracle.value(name, x))
            row[x.dtype.name] = {"ulp": str(errors.max()), "at": str(x[errors.argmax()])}
        for backend in ("cudnn", "cuda"):
            values = bench.rig.run(op, special, backend=backend)
            slopes = bench.rig.run(op.backward, np.ones_like(special), special, backend=backend)
            row[backend] = {
                str(x): [str(y), str(d)] for x, y, d in zip(special, values, slopes, strict=True)
            }
        yield row


SECTIONS = (cudnn_results, activations, gradients, call_cost, channels, tuning, fused, sizes)
SECTIONS += (against_torch_compile,)
