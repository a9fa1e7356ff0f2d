"""The contenders of each case, by name. Ours comes first."""

import functools
from collections.abc import Callable

import numpy as np

import cudnn_act as ca
from benchmarks import workloads
from benchmarks.fusions import Case
from benchmarks.gpu.bench import Array, Bench, Call, Maker
from benchmarks.peers import torch_function

NATIVE = ("relu", "clipped_relu", "tanh", "sigmoid", "elu")
#: The modes of a descriptor that cuDNN lacks, which generated kernels run.
FALLBACK = ("celu", "selu", "hardsigmoid", "thresholded_relu")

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


def cupy_kernel(name: str) -> Callable[[Array, Array], Array]:
    import cupy

    # The name becomes a C symbol, so it must not be that of a maths function such as tanh.
    body = f"const float v = float(x); y = T({ELEMENTWISE[name]})"
    return cupy.ElementwiseKernel("T x", "T y", body, f"peer_{name}")


def _cudnn_runs(name: str, dtype: np.dtype) -> bool:
    return name in NATIVE and dtype.name != "bfloat16" and "cudnn" in ca.available_backends()


def _torch(bench: Bench, make: Maker, name: str = "torch") -> dict[str, Maker]:
    """A contender that takes tensors, or none without torch."""
    if name not in bench.peers:
        return {}
    return {name: lambda *arrays: make(*map(bench.tensor, arrays))}


def _torch_compile(bench: Bench, function: Callable[..., Array], outs: int = 1) -> dict[str, Maker]:
    """`function` is not given the last `outs` arrays, because it allocates its results."""

    @functools.cache
    def compiled() -> Callable[..., Array]:
        import torch

        torch.compiler.reset()  # or it would give up after a few shapes
        return torch.compile(function, backend=bench.torch_compiler, dynamic=False, fullgraph=True)

    return _torch(bench, lambda *t: functools.partial(compiled(), *t[:-outs]), "torch.compile")


def plan(name: str, backend: str = "cuda") -> Maker:
    op, rest = workloads.ours(name)
    return lambda x, y: op.bind(x, *rest, out=y, backend=backend)


def forward(bench: Bench, name: str, dtype: np.dtype) -> dict[str, Maker]:
    """Over x and y. torch.compile only gets the common activations, as each takes it seconds."""

    def eager(x: Array, y: Array) -> Call:
        return functools.partial(torch_function(name), x, out=y)

    makers = {"ours": plan(name), **_torch(bench, eager)}
    if name in workloads.COMMON and "torch.compile" in bench.peers:
        function = torch_function(name)
        makers |= _torch_compile(bench, lambda x: function(x))
    if _cudnn_runs(name, dtype):
        makers["cuDNN"] = plan(name, "cudnn")
    if "CuPy" in bench.peers:
        kernel = cupy_kernel(name)
        makers["CuPy"] = lambda x, y: functools.partial(kernel, x, y)
    return makers


def descriptor(bench: Bench, mode: str) -> dict[str, Maker]:
    """Over x and y. Ours is a descriptor that runs through cuDNN."""
    act = ca.ActivationDescriptor(mode)
    eager = _torch(bench, lambda x, y: functools.partial(torch_function(mode), x, out=y))
    return {"ours": lambda x, y: functools.partial(act.forward, x, out=y, backend="cudnn"), **eager}


def backward(bench: Bench, name: str, dtype: np.dtype) -> dict[str, Maker]:
    """Over x, dy and dx. cuDNN's gradient reads y too."""
    op, rest = workloads.ours(name)

    def ours(x: Array, dy: Array, dx: Array) -> Call:
        return functools.partial(op.backward, dy, x, *rest, out=dx, backend="cuda")

    def cudnn(x: Array, dy: Array, dx: Array) -> Call:
        act = ca.ActivationDescriptor(name)
        return functools.partial(act.backward, dy, x, act(x), out=dx, backend="cudnn")

    eager = _torch(bench, lambda x, dy, dx: workloads.torch_gradient(name, x, dy))
    return {"ours": ours, **eager, **({"cuDNN": cudnn} if _cudnn_runs(name, dtype) else {})}


def scale_shift(bench: Bench) -> dict[str, Maker]:
    """Over the weights, x and y."""

    def eager(w: Array, x: Array, y: Array) -> Call:
        import torch

        return functools.partial(torch.addcmul, w[:, None, None], x, w[:, None, None], out=y)

    return {"ours": lambda w, x, y: ca.scale_shift.bind(x, w, w, out=y), **_torch(bench, eager)}


def prelu(bench: Bench) -> dict[str, Maker]:
    """Over the slopes, x and y."""
    eager = _torch(bench, lambda w, x, y: functools.partial(x.prelu, w))
    return {"ours": lambda w, x, y: ca.prelu.bind(x, w, out=y), **eager}


def scale_shift_gradients(bench: Bench) -> dict[str, Maker]:
    """Over the weights, x, dy and dx. All three gradients are timed, and dx is compared.

    torch's side is three plain expressions.
    """

    def ours(w: Array, x: Array, dy: Array, dx: Array) -> Call:
        out, wrt = (
            (dx, bench.cupy.empty_like(w), bench.cupy.empty_like(w)),
            ("x", "weights", "bias"),
        )
        return lambda: ca.scale_shift.backward(dy, x, w, w, wrt=wrt, out=out)[0]

    def eager(w: Array, x: Array, dy: Array, dx: Array) -> Call:
        return lambda: (dy * w[:, None, None], (dy * x).sum((0, 2, 3)), dy.sum((0, 2, 3)))[0]

    return {"ours": ours, **_torch(bench, eager)}


def as_tuple(results: Array | tuple[Array, ...]) -> tuple[Array, ...]:
    return results if isinstance(results, tuple) else (results,)


def _first_results(makers: dict[str, Maker]) -> dict[str, Maker]:
    """The same contenders, whose calls return only the first result. That one is compared."""

    def first(make: Maker, *arrays: Array) -> Call:
        call = make(*arrays)
        return lambda: as_tuple(call())[0]

    return {who: functools.partial(first, make) for who, make in makers.items()}


def fused(bench: Bench, case: Case, results: int) -> dict[str, Maker]:
    """Over the case's arrays and its results."""

    def ours(*arrays: Array) -> Call:
        return case.op.bind(
            *arrays[:-results], out=arrays[-results:] if results > 1 else arrays[-1]
        )

    eager = _torch(bench, lambda *tensors: functools.partial(case.peer, *tensors[:-results]))
    return _first_results({"ours": ours, **eager, **_torch_compile(bench, case.peer, results)})


def fused_gradients(bench: Bench, case: Case) -> dict[str, Maker]:
    """Over the case's arrays, a dy for each result, and dx. All its gradients are timed."""
    count, given = len(case.wrt), len(case.arrays)

    def ours(*arrays: Array) -> Call:
        *dys, dx = arrays[given:]
        dy = tuple(dys) if len(dys) > 1 else dys[0]
        out = dx, *map(bench.cupy.empty_like, arrays[1:count])
        return lambda: case.op.backward(dy, *arrays[:given], wrt=case.wrt, out=out)

    def eager(*tensors: Array) -> Call:
        import torch

        leaves = [tensor.detach().requires_grad_() for tensor in tensors[:count]]
        ys, dys = case.peer(*leaves, *tensors[count:given]), tensors[given:-1]
        return lambda: torch.autograd.grad(ys, leaves, dys, retain_graph=True)

    def from_the_inputs(*tensors: Array) -> Array:
        import torch

        def function(*leaves: Array) -> Array:
            return as_tuple(case.peer(*leaves, *tensors[count:given]))

        return torch.func.vjp(function, *tensors[:count])[1](tensors[given:])

    compiled = _torch_compile(bench, from_the_inputs)
    return _first_results({"ours": ours, **_torch(bench, eager), **compiled})
