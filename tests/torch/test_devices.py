"""Calls that mix devices or real and unreal tensors, and twins on a device without kernels."""

import warnings

import numpy as np
import pytest

import cudnn_act as ca
from testkit.helpers import python
from tests.torch.test_modules import TWINS

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

PRODUCT = ca.fuse(lambda x, w: x * w)
MIXED = r"is on (cpu|meta|cuda:\d) but another is on"


@pytest.fixture
def fake_mode(torch):
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode()


@pytest.fixture
def calls(torch, twins):
    """Each way of calling, as a function of a matrix and a row."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def twin(make):
        return lambda x, w: torch.func.functional_call(make(), {"weight": w}, x)

    def compiled(backend):
        torch.compiler.reset()
        return torch.compile(lambda x, w: ca.prelu(x, w) + 1, backend=backend)

    def recorded(x, w):
        return make_fx(lambda x, w: ca.prelu(x, w))(torch.ones(2, 4), torch.ones(4))(x, w)

    def dual(x, w):
        with torch.autograd.forward_ad.dual_level():
            return ca.prelu(torch.autograd.forward_ad.make_dual(x, x), w)

    class Exported(torch.nn.Module):
        def forward(self, x, w):
            return ca.prelu(x, w)

    operators = torch.ops.cudnn_act
    return {
        "op": ca.prelu,
        "fused": PRODUCT,
        "autograd": lambda x, w: PRODUCT(x.requires_grad_(), w.requires_grad_()),
        "backward": lambda x, w: PRODUCT.backward(x, x, w, wrt=("x", "w")),
        "dy": lambda x, w: ca.silu.backward(x[0], w),
        "dy in autograd": lambda x, w: ca.silu.backward(x[0], w.requires_grad_()),
        "PReLU": twin(lambda: twins.PReLU(4)),
        "ScaleShift": twin(lambda: twins.ScaleShift(4, bias=False)),
        "stored": lambda x, w: operators.prelu(x, w, 1),
        "stored backward": lambda x, w: operators.prelu_backward(x, [0, 1], x, w, 1),
        "recorded": recorded,
        "vmap": torch.vmap(PRODUCT, (0, None)),
        "grad": torch.func.grad(lambda x, w: PRODUCT(x, w).sum()),
        "dual": dual,
        "aot_eager": lambda x, w: compiled("aot_eager")(x, w),
        "cudnn_act": lambda x, w: compiled("cudnn_act")(x, w),
        "export": lambda x, w: torch.export.export(Exported(), (x, w)),
    }


EAGER = ["op", "fused", "autograd", "backward", "dy", "dy in autograd", "PReLU", "ScaleShift"]
EAGER += ["stored", "stored backward", "vmap", "grad"]


@pytest.mark.parametrize("devices", [("cpu", "meta"), ("meta", "cpu")], ids=str)
@pytest.mark.parametrize("way", [*EAGER, "recorded", "dual", "aot_eager", "cudnn_act", "export"])
def test_a_meta_tensor_beside_a_real_one_is_refused(torch, calls, way, devices):
    with pytest.raises((ValueError, RuntimeError), match=MIXED):
        calls[way](torch.ones(2, 4, device=devices[0]), torch.ones(4, device=devices[1]))


@pytest.mark.parametrize("fake", [0, 1])
@pytest.mark.parametrize("way", [*EAGER, "recorded"])
def test_a_fake_tensor_beside_a_real_one_is_refused(torch, calls, fake_mode, way, fake):
    given = [torch.ones(2, 4), torch.ones(4)]
    given[fake] = fake_mode.from_tensor(given[fake])
    with pytest.raises(AssertionError, match="convert all Tensors to FakeTensors"):
        calls[way](*given)


@pytest.mark.parametrize("devices", [("cpu", "cuda:0"), ("cuda:0", "cuda:1")], ids=str)
def test_fake_tensors_on_two_devices_are_refused(torch, fake_mode, devices):
    with fake_mode, pytest.raises(ValueError, match=MIXED):
        PRODUCT(*(torch.empty(4, device=device) for device in devices))


def test_a_module_whose_weights_were_never_loaded_says_so(torch, twins):
    with torch.device("meta"):
        module = twins.PReLU(4)
    with pytest.raises(ValueError, match="a meta tensor has no values, so load them first"):
        module(torch.ones(2, 4))


def test_another_librarys_array_is_not_moved_to_a_tensors_device(torch, fake_mode):
    with fake_mode:
        on_gpu = torch.empty(4, device="cuda:0")
    for tensor in torch.ones(4, device="meta"), on_gpu:
        for given in (tensor, np.ones(4, "f4")), (np.ones(4, "f4"), tensor):
            with pytest.raises(ValueError, match=MIXED):
                PRODUCT(*given)


def test_a_layer_keeps_its_real_weights_apart_from_meta_and_fake_ones(torch, fake_mode):
    layer = ca.Layer("PReLU", slope=[0.5, 0.25])
    assert layer(torch.ones(3, 2, device="meta")).is_meta
    with fake_mode:
        assert layer(torch.ones(3, 2)).shape == (3, 2)
    assert layer(-torch.ones(1, 2)).tolist() == [[-0.5, -0.25]]


@pytest.fixture
def tensors(need, twins):
    module = need("cudnn_act.torch.tensors")
    module._cuda_works.cache_clear()
    yield module
    module._cuda_works.cache_clear()


@pytest.mark.simulated
def test_the_cpu_and_nvidia_gpus_have_kernels(torch, tensors, monkeypatch):
    def having():
        names = "cpu", "cuda", "meta", "mps", "xpu"
        return [name for name in names if tensors.has_kernels(torch.device(name))]

    # This may be CuPy's first import, which a warning of NumPy's would leave half done.
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert having() == ["cpu", "cuda"]
        monkeypatch.setattr(torch.version, "hip", "7.0")
        assert having() == ["cpu"]


@pytest.mark.parametrize("answer", [False, True])
def test_the_compiler_asks_for_kernels_without_a_graph_break(
    torch, tensors, compiled, monkeypatch, answer
):
    from cudnn_act.torch.twins import has_kernels

    asked, x = [], torch.ones(1)
    monkeypatch.setattr(tensors, "has_kernels", lambda device: asked.append(device) or answer)
    assert compiled(lambda x: x * has_kernels(x), fullgraph=True)(x).item() == answer
    assert asked == [x.device]


@pytest.mark.parametrize(("version", "extra"), [("12.8", "cu12"), ("13.0", "cu13")])
def test_without_cupy_twins_run_torchs_ops_and_warn_once(torch, version, extra):
    python(f"""
        import sys, warnings
        sys.modules["cupy"] = None
        import torch, cudnn_act.torch as cat
        from cudnn_act.arrays import torch_tensors

        class OnGpu(torch.Tensor):
            __torch_function__ = torch._C._disabled_torch_function_impl
            is_cuda, is_cpu, device = True, False, torch.device("cuda", 0)

        torch_tensors.ORDINARY += (OnGpu,)
        torch.version.cuda = {version!r}
        x = torch.linspace(-4, 4, 8).view(2, 4)
        affine = cat.ScaleShift(2, axis=0)
        affine.load_state_dict(dict(weight=torch.tensor([2.0, 3]), bias=torch.tensor([0.0, 1])))
        with warnings.catch_warnings(record=True, action="always") as caught:
            for name in {TWINS}:
                found = getattr(cat, name)()(x.as_subclass(OnGpu))
                assert torch.equal(found, getattr(torch.nn, name)()(x)), name
            assert torch.equal(affine(x.as_subclass(OnGpu)), torch.stack([2 * x[0], 3 * x[1] + 1]))
        (message,) = [str(warning.message) for warning in caught]
        assert "CuPy cannot be imported" in message, message
        assert [name for name in ("cu12", "cu13") if name in message] == [{extra!r}], message
    """)
