"""The first stage: each backend's main job once, a compiled region, and a call on a JAX array."""

import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence

import numpy as np

import cudnn_act as ca
from benchmarks.gpu.bench import Bench, Row, describe, sample
from benchmarks.gpu.contenders import FALLBACK, NATIVE
from benchmarks.gpu.programs import fused_regions
from cudnn_act.cli import info
from testkit import oracle, rigs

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


def _rows(rig: rigs.Rig) -> None:
    """Rows of 840 elements, so that several warps share each on a GPU."""
    x, dy, w = np.stack([X.ravel(), DY.ravel()]), np.stack([DY.ravel(), X.ravel()]), DY.ravel()
    scale = 1 / np.sqrt(np.mean(x.astype(np.float64) ** 2, -1, keepdims=True) + 1e-6)
    unit, slope = x * scale, dy * w
    _compare("rms_norm", rig.run(ca.rms_norm, x, w), unit * w)
    dx, dw = rig.run(ca.rms_norm.backward, dy, x, w, wrt=("x", "weight"))
    _compare("its gradient", dx, scale * (slope - unit * np.mean(slope * unit, -1, keepdims=True)))
    _compare("the gradient of its weight", dw, (dy * unit).sum(0))


def _jobs(rig: rigs.Rig, backend: str, modes: Sequence[str]) -> Iterator[Row]:
    for mode in modes:
        yield _attempt(mode, functools.partial(_descriptor, rig, backend, mode))
    if backend != "cudnn":
        yield _attempt("sums", functools.partial(_sums, rig))
        yield _attempt("rows", functools.partial(_rows, rig))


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

    def compiled_region() -> None:
        import torch

        import cudnn_act.torch as cat

        def function(x: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.layer_norm(x.tanh() + x, x.shape[-1:]).sigmoid() * x

        # The backend leaves a small tensor to torch.
        x, dy = torch.randn(2, 16 * bench.hidden, bench.hidden, device=bench.torch_device)
        with fused_regions() as regions:
            ours = torch.compile(function, backend=cat.backend)(x.requires_grad_())
        if not regions:
            raise ValueError("the backend fused nothing")
        both = [(y.detach(), *torch.autograd.grad(y, x, dy)) for y in (ours, function(x))]
        for what, got, want in zip(("forward", "backward"), *both, strict=True):
            _compare(what, got.cpu().numpy(), want.cpu().numpy())

    if "torch" in bench.peers:
        yield from (_attempt(mode, functools.partial(train, mode)) for mode in ("tanh", "celu"))
        yield _attempt("a compiled region", compiled_region)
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
