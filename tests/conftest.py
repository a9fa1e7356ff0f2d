"""The frameworks, as fixtures, so that a missing one skips its tests and no others."""

import contextlib
import functools
import logging
import os

import pytest

# JAX would otherwise take most of a GPU's memory, and leave little for CuPy and torch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The tests of sharding need four CPU devices. XLA reads this when the first array is made.
os.environ["XLA_FLAGS"] = f"{os.getenv('XLA_FLAGS', '')} --xla_force_host_platform_device_count=4"


@pytest.fixture(scope="session")
def torch(need):
    return need("torch")


@pytest.fixture(scope="session")
def twins(torch, need):
    return need("cudnn_act.torch")


@pytest.fixture
def converts_to_kernels(twins, need, monkeypatch):
    """Has a converted ReLU run its kernel on a small tensor too, as it does on a very large one."""
    monkeypatch.setattr(need("cudnn_act.torch.twins"), "_gains", lambda *args: True)


@pytest.fixture
def torchscript(torch):
    """`torch.jit`, if it still has TorchScript."""
    if not hasattr(torch.jit, "trace"):
        pytest.skip(f"torch {torch.__version__} has no TorchScript")
    return torch.jit


@pytest.fixture(scope="session")
def torch_gpu(torch):
    """The first GPU, with TF32 off: its 10 bits of mantissa would break the bounds for float32."""
    if not torch.cuda.is_available():
        pytest.skip(f"torch {torch.__version__} has no usable CUDA build")
    torch.cuda.init()
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    return torch.device("cuda", 0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, torch):
    """Each of torch's devices."""
    return torch.device("cpu") if request.param == "cpu" else request.getfixturevalue("torch_gpu")


@pytest.fixture
def randn(torch, device):
    """Seeded tensors on `device`, with a different draw at each call."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape, dtype=torch.float32, grad=False):
        values = 2 * torch.randn(shape, generator=generator, dtype=torch.float64)
        return values.to(device, dtype).requires_grad_(grad)

    return draw


@pytest.fixture
def compiled(torch):
    """`torch.compile` without the code generator, which takes seconds for each graph."""
    torch.compiler.reset()
    return lambda function, **options: torch.compile(function, backend="aot_eager", **options)


@pytest.fixture
def usual(torch, twins, caplog):
    """`torch.compile` with the backend, as users have it."""
    caplog.set_level(logging.INFO, "cudnn_act")
    torch.compiler.reset()
    return functools.partial(torch.compile, backend="cudnn_act")


@pytest.fixture
def without_replays(need, monkeypatch):
    """Each call of a region reaches `Operation`, where a test can watch it."""
    never = property(
        lambda self: lambda *call: None, lambda self, run: vars(self).update(run_plain=run)
    )
    monkeypatch.setattr(need("cudnn_act.calls.replay").Replays, "run_plain", never, raising=False)


@pytest.fixture
def without_thresholds(need, monkeypatch):
    """A context in which nothing but a lone cheap op is too small or too slow for the backend."""

    @contextlib.contextmanager
    def context():
        with monkeypatch.context() as patch:
            for name in ("_OURS", "_OURS_WITH_AUTOGRAD"):
                patch.setattr(need("cudnn_act.torch.compiler.cost_model"), name, 0)
            patch.setattr(need("cudnn_act.torch.compiler.cost_model"), "WORTH_REUSING", 0)
            slow_rows = need("cudnn_act.torch.compiler.functions.slow_rows")
            patch.setattr(slow_rows, "why_torch_is_faster", lambda *args: None)
            yield

    return context


@pytest.fixture
def fast(usual, without_thresholds):
    """`usual` for small tensors, and without graph breaks."""
    with without_thresholds():
        yield functools.partial(usual, fullgraph=True)


@pytest.fixture(scope="session")
def jax(need):
    return need("jax")


@pytest.fixture(scope="session")
def jax_gpu(jax):
    try:
        return jax.devices("cuda")[0]
    except RuntimeError as error:
        return pytest.skip(f"JAX has no usable CUDA build: {error}")
