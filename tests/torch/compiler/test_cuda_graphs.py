"""A compiled training step inside `torch.cuda.graph`, and the same test's body on the CPU."""

import copy

import pytest

from tests.torch.compiler.test_backend import fused

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

WARM_UPS, REPLAYS = 3, 3


def network(torch):
    """It reaches the elementwise, summing and row kernels, and updates running statistics."""
    nn = torch.nn
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Linear(96, 256, bias=False), nn.BatchNorm1d(256), nn.SiLU()),
        *(nn.Linear(256, 768), nn.LayerNorm(768), nn.GELU()),
        nn.Linear(768, 8),
    )


def trainer(torch, model, forward, x, target):
    """A whole step on the batch that `x` and `target` hold, which gives the loss and gradients."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    def step():
        optimizer.zero_grad()
        loss = (forward(x) - target).square().mean()
        loss.backward()
        optimizer.step()
        return [loss.detach(), *(parameter.grad for parameter in model.parameters())]

    return step


def check_replays(torch, fast, caplog, device, record):
    """`record(step)` takes `WARM_UPS` steps, and gives a function that takes one more."""
    ours = network(torch).to(device)
    theirs = copy.deepcopy(ours)
    x, target = torch.randn(64, 96, device=device), torch.randn(64, 8, device=device)
    replay = record(trainer(torch, ours, fast(ours), x, target))
    eager = trainer(torch, theirs, theirs, x, target)
    for _ in range(WARM_UPS):
        eager()
    assert len(fused(caplog)) >= 2
    for _ in range(REPLAYS):
        x.normal_(), target.normal_()
        torch.testing.assert_close(replay(), eager(), rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
def test_replays_of_a_captured_step_train_as_eager_mode_does(torch, fast, caplog, torch_gpu):
    def record(step):
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # as torch's manual asks
            for _ in range(WARM_UPS):
                step()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):  # which records the step without taking it
            results = step()

        def replay():
            graph.replay()
            return results

        return replay

    check_replays(torch, fast, caplog, torch_gpu, record)


@pytest.mark.rehearsed
def test_a_cpu_rehearses_that_with_cudas_costs_and_no_graph(torch, need, fast, caplog, monkeypatch):
    def record(step):
        for _ in range(WARM_UPS):
            step()
        return torch.compiler.set_stance("fail_on_recompile")(step)

    costs = need("cudnn_act.torch.compiler.cost_model").COSTS
    monkeypatch.setitem(costs, "cpu", costs["cuda"])
    check_replays(torch, fast, caplog, torch.device("cpu"), record)
