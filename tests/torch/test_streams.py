"""torch on a real GPU: streams, its allocator and CUDA graphs."""

import pytest

import cudnn_act as ca

pytestmark = [pytest.mark.assumption, pytest.mark.gpu]

SIZE = 1 << 20


@pytest.fixture
def occupy(torch):
    """Keep a stream busy for about 0.1 s, so that what follows on it comes late."""

    def sleep(stream):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)

    return sleep


@pytest.fixture
def x(torch, torch_gpu):
    """Ones. Every kernel is loaded first, as loading may wait for the device and hide a race."""
    ones = torch.ones(SIZE, device=torch_gpu)
    scratch = ones.clone().add_(1).fill_(2).zero_()
    for op in (ca.relu, ca.identity):
        op(op(ones), out=scratch)
    assert all_equal(scratch + 1, 2)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    yield ones
    torch.cuda.synchronize()


def all_equal(tensor, value):
    return bool((tensor == value).all())


@pytest.mark.parametrize("op", [ca.relu, ca.identity], ids=["cuDNN's mode", "generated"])
def test_a_call_runs_on_torchs_current_stream_and_does_not_wait(torch, x, occupy, op):
    side, y = torch.cuda.Stream(), x.clone()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        op(x, out=y)  # cuDNN may set up for a new stream
        occupy(side)
        op(x.add_(1), out=y)
        assert not side.query()
        assert all_equal(y, 2)


@pytest.mark.parametrize("kind", ["torch", "raw handle", "ca.Stream"])
def test_a_named_stream_first_waits_for_torchs_current_one(torch, x, occupy, kind):
    owner = ca.Stream() if kind == "ca.Stream" else torch.cuda.Stream()
    stream, y = owner.cuda_stream if kind == "raw handle" else owner, x.clone()
    occupy(torch.cuda.current_stream())
    ca.identity(x.add_(1), out=y, stream=stream)
    owner.synchronize()
    assert all_equal(y, 2)


@pytest.mark.parametrize("handle", [0, 1])
def test_the_default_stream_can_be_named_from_another(torch, x, occupy, handle):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        occupy(side)
        y = ca.identity(x.add_(1), stream=handle)
    assert all_equal(y, 2)


def test_a_dropped_input_is_not_reused_while_another_stream_reads_it(torch, x, occupy):
    side, y, temporary = torch.cuda.Stream(), x.clone(), x + 1
    occupy(side)
    ca.identity(temporary, out=y, stream=side)
    del temporary
    successors = [x.clone().zero_() for _ in range(4)]
    side.synchronize()
    assert all_equal(y, 2)
    assert all_equal(torch.stack(successors), 0)


def test_a_result_is_allocated_on_the_stream_that_is_named(torch, x):
    side = torch.cuda.Stream()
    y = ca.identity(x, stream=side)
    (segment,) = [
        each
        for each in torch.cuda.memory_snapshot()
        if 0 <= y.data_ptr() - each["address"] < each["total_size"]
    ]
    assert segment["stream"] == side.cuda_stream
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


def test_a_ca_stream_is_torchs_current_one_and_is_ordered_at_both_ends(torch, x, occupy):
    before = torch.cuda.current_stream()
    occupy(before)
    x.add_(1)
    with ca.Stream() as stream:
        assert torch.cuda.current_stream().cuda_stream == stream.__cuda_stream__()[1]
        ca.identity(x, out=x)
        occupy(torch.cuda.current_stream())
        x.add_(1)
    assert torch.cuda.current_stream() == before
    assert all_equal(x, 3)


def test_the_backward_pass_runs_on_the_stream_of_the_forward_pass(torch, x, occupy):
    side = torch.cuda.Stream()
    for _ in range(2):  # the first round loads the gradient's kernel
        with torch.cuda.stream(side):
            leaf, dy = x.clone().requires_grad_(), x.clone()
            y = ca.identity(leaf)
            occupy(side)
            (dx,) = torch.autograd.grad(y, leaf, dy.add_(1))
            assert all_equal(dx, 2)


def test_a_cupy_array_is_ordered_before_a_call_on_torchs_stream(torch, x, occupy):
    import cupy

    up, theirs = cupy.empty(SIZE, "float32"), cupy.cuda.Stream(non_blocking=True)
    fill = ca.scale_shift.bind(x, 3.0, out=up)
    ca.identity(x, out=up)
    ca.reglu(x, up)
    torch.cuda.synchronize()
    occupy(torch.cuda.ExternalStream(theirs.ptr))
    fill(theirs)
    with theirs:
        assert all_equal(ca.reglu(x, up), 3)


def captured(torch, function):
    """A graph of `function`, warmed up as torch's manual asks, and its result."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        return graph, function()


def test_ops_layers_and_plans_are_captured_in_torchs_graphs(torch, x):
    layer, plan = ca.Layer("Scale", weights=[2.0]), ca.leaky_relu.bind(x, 0.5)
    graph, y = captured(torch, lambda: layer(ca.relu(plan())))
    x.fill_(3)
    graph.replay()
    assert all_equal(y, 6)


def test_a_training_step_is_captured_with_its_backward_pass(torch, twins, torch_gpu):
    module = twins.PReLU(4, device=torch_gpu)
    x = torch.ones(4096, 4, device=torch_gpu)
    graph, (slopes,) = captured(torch, lambda: torch.autograd.grad(module(x).sum(), module.weight))
    x.fill_(-2)
    graph.replay()
    assert all_equal(slopes, -8192)


def test_host_and_device_tensors_are_not_mixed(torch, x):
    with pytest.raises(ValueError, match="no call copies between devices"):
        ca.glu(x, x.cpu())


@pytest.mark.multi_gpu
def test_a_tensor_on_the_second_gpu_runs_there(torch, x):
    far = x.to("cuda:1").requires_grad_()
    y = ca.Layer("Scale", weights=[2.0])(far)
    y.sum().backward()
    assert (y.device.index, torch.cuda.current_device()) == (1, 0)
    assert all_equal(far.grad, 2)
    with pytest.raises(ValueError, match="stream belongs to GPU 0"):
        ca.relu(far.detach(), stream=torch.cuda.Stream(0))
