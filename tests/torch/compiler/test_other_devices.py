"""The kernels of a training step, on the other devices.

A compiled model needs torch's own ops, which the simulated device cannot run. So the step runs on
the CPU, and each of its kernels' calls is repeated on arrays with the same values and strides.
"""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from cudnn_act.calls.operation import Operation
from testkit.helpers import backward_recipe
from tests.torch.compiler.test_backend import fused
from tests.torch.compiler.test_models import architecture
from tests.torch.compiler.test_training import block

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.usefixtures("without_replays"),
]


def on_host(torch, value):
    if isinstance(value, tuple):
        return tuple(on_host(torch, each) for each in value)
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype is torch.bfloat16:
        return value.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return value.detach().numpy()


def program(torch, need, name):
    if name == "block":
        return block(torch, "cpu")
    if name == "llama":
        model, tokens = architecture(torch, need("transformers"), name)
        return lambda x: model(x).last_hidden_state, tokens
    if name == "batch norms":
        first, second, third = (torch.nn.BatchNorm2d(8, affine=n < 2) for n in range(3))
        x = (torch.randn(40, 8, 7, 7) + 3).requires_grad_()
        last = torch.channels_last
        norms = first, lambda x: second(x.to(memory_format=last)), lambda x: third(x[:9])
        return lambda x: [norm(x).tanh() for norm in norms], x
    norm = torch.nn.GroupNorm(2, 6)
    x = torch.randn(2, 6, 4, 4).to(memory_format=torch.channels_last).requires_grad_()
    return lambda x: (norm(x).relu().sum(1), torch.where(x * x.flip(0) > 0.1, x, x.flip(1))), x


@pytest.mark.parametrize("name", ["llama", "block", "groups and conditions", "batch norms"])
def test_each_kernel_of_a_step_gives_the_cpus_values(
    torch, need, fast, accelerator, monkeypatch, caplog, name
):
    forward, backward, kinds = Operation.forward, Operation.backward, []

    def there(values):
        return tuple(map(accelerator.put, on_host(torch, values)))

    def compare(kind, found, want):
        kinds.append(kind)
        for ours, theirs in zip(map(accelerator.get, found), on_host(torch, want), strict=True):
            assert ours.dtype == theirs.dtype
            unit = 2.0**-7 if theirs.dtype.itemsize == 2 else 1e-5
            a, b = ours.astype(np.float64), theirs.astype(np.float64)
            np.testing.assert_allclose(a, b, rtol=unit, atol=1e-5 * abs(b).max())

    def checked_forward(self, values, out=None, *rest, **named):
        if not any(isinstance(value, torch.Tensor) for value in values):  # it is being traced
            return forward(self, values, out, *rest, **named)
        found = forward(self, there(values), backend=accelerator.backend)
        compare("forward", found, want := forward(self, values, out))
        return want

    def checked_backward(self, dys, values, wrt, *rest):
        found = backward(self, there(dys), there(values), wrt, backend=accelerator.backend)
        compare("backward", found, want := backward(self, dys, values, wrt, *rest))
        return want

    function, given = program(torch, need, name)
    monkeypatch.setattr(Operation, "forward", checked_forward)
    monkeypatch.setattr(Operation, "backward", checked_backward)
    with torch.autocast("cpu", torch.bfloat16):
        results = fast(function)(given)
    sum(each.float().sin().sum() for each in results).backward()
    assert kinds.count("forward") >= kinds.count("backward") >= 2
    assert kinds.count("forward") >= len(fused(caplog))
    assert "as a whole" not in caplog.text


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_a_batch_norm_reads_x_twice_and_takes_seven_launches_on_cuda(
    torch, fast, monkeypatch, affine, is_channels_last
):
    """A small step gives the kernels' arguments, and those are planned at the sizes of a ResNet."""
    forward, backward, calls = Operation.forward, Operation.backward, []

    def noted_forward(self, values, out=None, *rest, **named):
        if isinstance(values[0], torch.Tensor):  # or else it is being traced
            calls.append((self, values, out))
        return forward(self, values, out, *rest, **named)

    def noted_backward(self, dys, values, wrt, *rest):
        calls.append((self, values, dys, wrt))
        return backward(self, dys, values, wrt, *rest)

    model = torch.nn.Sequential(torch.nn.BatchNorm2d(64, affine=affine), torch.nn.ReLU())
    x, compiled = torch.randn(2, 64, 3, 3).bfloat16().requires_grad_(), fast(model)
    monkeypatch.setattr(Operation, "forward", noted_forward)
    monkeypatch.setattr(Operation, "backward", noted_backward)
    compiled(x).sum().backward()
    (operation, values, out), (gradient, saved, dys, wrt) = calls
    updated = [each.data_ptr() for each in out if each is not None]
    assert updated == [model[0].running_mean.data_ptr(), model[0].running_var.data_ptr()]

    def enlarged(values, batch, side):
        def one(value):
            if not isinstance(value, np.ndarray) or value.shape != x.shape:
                return value
            if is_channels_last:
                return np.empty((batch, side, side, 64), value.dtype).transpose(0, 3, 1, 2)
            return np.empty((batch, 64, side, side), value.dtype)

        return tuple(map(one, on_host(torch, tuple(values))))

    for size in (64, 56), (32, 28), (63, 14), (256, 7), (16, 7):
        ahead = operation.recipe(enlarged(values, *size), on_host(torch, out), "cuda")
        op, dy = SimpleNamespace(_operation=gradient), enlarged(dys, *size)
        back = backward_recipe(op, dy, enlarged(saved, *size), wrt, "cuda")
        assert len(ahead.commands) + len(back.commands) <= 7, size
        layouts, elements = [each.task.layout for each in ahead.commands], dy[0].size
        read = sum(
            layout.elements(o)
            for layout in layouts
            for o in layout.inputs
            if o.slot < len(ahead.names) and ahead.specs[o.slot].shape == dy[0].shape
        )
        sample = read - 2 * elements
        assert 0 < sample <= max(elements / 32, 64 * 400)
