"""The kernels of a training step, on the other devices.

A compiled model needs torch's own ops, which the simulated device cannot run. So the step runs on
the CPU, and each of its kernels' calls is repeated on arrays with the same values and strides.
"""

import ml_dtypes
import numpy as np
import pytest

from cudnn_act.calls.operation import Operation
from tests.torch.compiler.test_backend import fused
from tests.torch.compiler.test_models import architecture
from tests.torch.compiler.test_training import block

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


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
    norm = torch.nn.GroupNorm(2, 6)
    x = torch.randn(2, 6, 4, 4).to(memory_format=torch.channels_last).requires_grad_()
    return lambda x: (norm(x).relu().sum(1), torch.where(x * x.flip(0) > 0.1, x, x.flip(1))), x


@pytest.mark.parametrize("name", ["llama", "block", "groups and conditions"])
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

    def checked_backward(self, dys, values, wrt):
        found = backward(self, there(dys), there(values), wrt, backend=accelerator.backend)
        compare("backward", found, want := backward(self, dys, values, wrt))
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
