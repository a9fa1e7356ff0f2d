"""The first stage: each backend's main job once, and a call on a torch and a JAX array."""

import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence

import numpy as np

import cudnn_act as ca
from benchmarks.gpu.bench import Bench, Row, describe, sample
from benchmarks.gpu.contenders import NATIVE
from cudnn_act.cli import info
from testkit import oracle, rigs

FALLBACK = ("celu", "selu", "hardsigmoid", "thresholded_relu")
X, DY = (sample(4 * 6 * 35, np.dtype(np.float32), seed).reshape(4, 6, 35) for seed in (0, 1))


def machine(bench: Bench) -> Iterator[Row]:
    api = bench.cupy.cuda.runtime
    card = api.getDeviceProperties(0)["name"].decode()
    yield {"card": card, "driver": api.driverGetVersion(), "l2_bytes": bench.l2_bytes}
    yield {"versions": info.versions(), "devices": info.devices()}


def _attempt(job: str, run: Callable[[], object]) -> Row:
    try:
        run()
    except Exception as error:
        return {"job": job, "errors": {"ours": describe(error)}}
    return {"job": job}


def _compare(what: str, got: np.ndarray, want: np.ndarray) -> None:
    """This looks for what is broken. The tests hold the results to their bounds."""
    error = np.max(abs(got - want) / np.maximum(abs(want), 1))
    if not error < 1e-4:
        raise ValueError(f"{what} is off by {error:.1e}")


def _descriptor(rig: rigs.Rig, backend: str, mode: str) -> None:
    x, dy = rig.put(X), rig.put(DY)
    y, dx, planned = (rig.put(np.full_like(X, np.nan)) for _ in range(3))
    with ca.Stream(), ca.ActivationDescriptor(mode) as act:
        act.forward(x, out=y, backend=backend)
        act.backward(dy, x, y, out=dx, backend=backend)
        getattr(ca, mode).bind(x, out=planned, backend=backend)()
        act.forward(x, out=x, backend=backend)
    for what, result in {"forward": y, "the plan": planned, "forward in place": x}.items():
        _compare(what, rig.get(result), oracle.value(mode, X))
    _compare("backward", rig.get(dx), DY * oracle.slope(mode, X))


def _sums(rig: rigs.Rig) -> None:
    total = rig.run(ca.scale_shift.backward, DY, X, np.ones(6, np.float32), wrt="weights")
    _compare("the gradient of the weights", total, (DY.astype(np.float64) * X).sum((0, 2)))


def _jobs(rig: rigs.Rig, backend: str, modes: Sequence[str]) -> Iterator[Row]:
    for mode in modes:
        yield _attempt(mode, functools.partial(_descriptor, rig, backend, mode))
    if backend != "cudnn":
        yield _attempt("sums", functools.partial(_sums, rig))


def cudnn(bench: Bench) -> Iterator[Row]:
    return _jobs(bench.rig, "cudnn", NATIVE)


def cuda(bench: Bench) -> Iterator[Row]:
    return _jobs(bench.rig, "cuda", FALLBACK)


def cpu(bench: Bench) -> Iterator[Row]:
    return _jobs(rigs.HostRig(), "cpu", FALLBACK[:1])


def opencl(bench: Bench) -> Iterator[Row]:
    if importlib.util.find_spec("pyopencl") and "opencl" in ca.available_backends():
        yield from _jobs(rigs.OpenClRig(), "opencl", FALLBACK[:1])
    else:
        yield {"skipped": "needs pyopencl and a driver"}


def torch(bench: Bench) -> Iterator[Row]:
    def train(mode: str) -> None:
        import torch

        x = torch.tensor(X, device=bench.torch_device, requires_grad=True)
        with ca.Stream():
            y = getattr(ca, mode)(x)
            y.backward(torch.tensor(DY, device=bench.torch_device))
        _compare("forward", y.detach().cpu().numpy(), oracle.value(mode, X))
        _compare("backward", x.grad.cpu().numpy(), DY * oracle.slope(mode, X))

    if "torch" in bench.peers:
        yield from (_attempt(mode, functools.partial(train, mode)) for mode in ("tanh", "celu"))
    else:
        yield {"skipped": "not installed"}


def jax(bench: Bench) -> Iterator[Row]:
    def call() -> None:
        import jax

        x = jax.device_put(X, jax.devices("cpu" if bench.simulated else "cuda")[0])
        _compare("forward", np.asarray(ca.celu(x)), oracle.value("celu", X))

    yield (
        _attempt("celu", call) if importlib.util.find_spec("jax") else {"skipped": "not installed"}
    )
