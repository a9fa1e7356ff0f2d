"""torch's streams and allocator, played on the simulated device."""

import gc

import numpy as np
import pytest

import cudnn_act as ca
from testkit.rigs import CudaRig
from tests.api.test_streams import X, double, read, side_stream

pytestmark = pytest.mark.simulated


@pytest.fixture
def rig(machine):
    return CudaRig()


@pytest.fixture
def tensor(torch, rig, monkeypatch):
    """Puts a NumPy array into a CUDA tensor, whose `array` is a CuPy array over the same memory."""
    from testkit.simulator import torch_cuda

    torch_cuda.install(monkeypatch)
    return lambda data, allocated=True: torch_cuda.over(rig.put(data), allocated)


def as_torch(torch, stream):
    return torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr, device=0))


def test_a_call_runs_on_torchs_current_stream(torch, tensor, rig, machine):
    x, side = tensor(X), side_stream(rig)
    double(x)
    with as_torch(torch, side):
        y = double(x)
    assert [stream for _, stream, _ in machine.launches] == [0, side.ptr]
    np.testing.assert_array_equal(read(rig, y.array, side), 2 * X)


def test_a_ca_stream_is_torchs_current_one_and_is_ordered_at_both_ends(torch, tensor, rig, machine):
    x, outer, stream = tensor(X), side_stream(rig), ca.Stream()
    with as_torch(torch, outer):
        double(x, out=x)
        with stream:
            double(x, out=x)
            np.testing.assert_array_equal(rig.get(x.array), 4 * X)
            double(x, out=x)
        np.testing.assert_array_equal(read(rig, x.array, outer), 8 * X)
        double(x, out=x)
    own = stream.__cuda_stream__()[1]
    assert [handle for _, handle, _ in machine.launches] == [outer.ptr, own, own, outer.ptr]


def test_a_borrowed_stream_may_be_destroyed_before_the_tensor_is_freed(tensor, rig, machine):
    x, y, side = tensor(X), tensor(X), side_stream(rig)
    double(x, out=y, stream=side.ptr)
    side.synchronize()
    handle = side.ptr
    del side
    assert machine.streams[handle].destroyed
    np.testing.assert_array_equal(rig.get(double(y).array), 4 * X)
    del x, y
    gc.collect()


@pytest.mark.parametrize("allocated", [True, False], ids=["torch's memory", "CuPy's memory"])
def test_a_dropped_tensor_is_not_reused_while_another_stream_reads_it(tensor, rig, allocated):
    side, y, temporary = side_stream(rig), tensor(X), tensor(X, allocated)
    double(temporary, out=y, stream=side)
    del temporary
    gc.collect()
    successors = [rig.put(X * 0) for _ in range(4)]
    np.testing.assert_array_equal(read(rig, y.array, side), 2 * X)
    assert not rig.get(successors[0]).any()


def test_a_result_is_allocated_on_the_stream_that_is_named(tensor, rig):
    side, x = side_stream(rig), tensor(np.ones(54_321, "f4"))
    address = double(x, stream=side).data_ptr()
    with side:
        assert rig.cupy.empty_like(x.array).data.ptr == address


def test_a_cupy_array_is_ordered_before_a_call_on_torchs_stream(torch, tensor, rig):
    gate, up, side = tensor(abs(X)), rig.put(X), side_stream(rig)
    double(up, out=up)
    with as_torch(torch, side):
        y = ca.reglu(gate, up)
    np.testing.assert_array_equal(read(rig, y.array, side), abs(X) * 2 * X)


#: The twins whose op cuDNN has too.
IN_CUDNN = ["ELU", "ReLU", "Sigmoid", "Tanh"]
NEAR_ZERO = np.array([-1e-6, -3e-5, -1.0, 0.0, 1e-6, 2.0], np.float32)


def ran_in_cudnn(machine):
    return any(name.startswith("cudnnActivation") for name in machine.calls)


def assert_generated_kernels_agree(torch, tensor, rig, machine, ours, theirs):
    """`ours` runs one generated kernel for its value and one for its gradient, with torch's."""
    x, plain = tensor(NEAR_ZERO).requires_grad_(), torch.tensor(NEAR_ZERO, requires_grad=True)
    y, want = ours(x), theirs(plain)
    dx = y.grad_fn.apply(tensor(np.ones_like(NEAR_ZERO)))  # autograd's engine knows no such GPU
    dx = next(each for each in dx if each is not None)
    assert (len(machine.launches), ran_in_cudnn(machine)) == (2, False)
    np.testing.assert_allclose(rig.get(y.array), want.detach(), rtol=1e-6)
    np.testing.assert_allclose(rig.get(dx.array), *torch.autograd.grad(want.sum(), plain), 2e-6)


@pytest.mark.parametrize("saves", ["input", "output"])
@pytest.mark.parametrize("name", IN_CUDNN)
def test_a_twin_never_runs_through_cudnn(torch, twins, tensor, rig, machine, name, saves):
    ours, theirs = getattr(twins, name)(saves=saves), getattr(torch.nn, name)()
    assert_generated_kernels_agree(torch, tensor, rig, machine, ours, theirs)
    for inplace in False, True:
        ours.inplace = inplace
        ours(tensor(NEAR_ZERO))
    assert (len(machine.launches), ran_in_cudnn(machine)) == (4, False)


@pytest.mark.parametrize("name", IN_CUDNN)
def test_a_twins_node_in_a_compiled_graph_does_not_either(torch, twins, tensor, rig, machine, name):
    from cudnn_act.torch import dynamo, operators

    def node(x):
        op = getattr(ca, name.lower())
        return dynamo.activation_node(
            operators.key_for(op), False, name.lower(), x, *[1.0] * (op is ca.elu)
        )

    assert_generated_kernels_agree(torch, tensor, rig, machine, node, getattr(torch.nn, name)())


@pytest.mark.parametrize("mode", [None, "elu"])
def test_nor_does_the_operator_that_a_compiler_records(torch, twins, tensor, rig, machine, mode):
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    from cudnn_act.torch import dynamo, operators

    with FakeTensorMode():
        record = make_fx(
            lambda x: dynamo.activation_node(operators.key_for(ca.elu), False, mode, x, 1.0)
        )
        nodes = record(torch.empty(6, device="cuda:0")).graph.nodes
    (call,) = (node for node in nodes if node.target is torch.ops.cudnn_act.call.default)
    x, y = tensor(NEAR_ZERO), tensor(NEAR_ZERO)
    template = operators.from_key(call.args[0])
    template.run(template.fill([x], call.args[2]), [y])
    assert (len(machine.launches), ran_in_cudnn(machine)) == (1, False)
    np.testing.assert_allclose(rig.get(y.array)[:2], np.expm1(NEAR_ZERO[:2]), rtol=1e-6)


def test_an_op_on_a_tensor_still_runs_through_cudnn(tensor, machine):
    ca.elu(tensor(NEAR_ZERO))
    assert ran_in_cudnn(machine)
