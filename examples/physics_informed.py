"""A network that solves u'' = -sin(x) from the equation alone, which takes double backward.

This backend and `convert` allow that for an unmodified model. Inductor, torch's default backend,
needs `torch._dynamo.config.trace_autograd_ops = True` and the whole loss compiled.
"""

import time

import torch
from torch import nn

import cudnn_act.torch as cat


def network(activation=nn.SiLU):
    torch.manual_seed(0)
    hidden = [layer for size in (1, 64, 64, 64) for layer in (nn.Linear(size, 64), activation())]
    return nn.Sequential(*hidden, nn.Linear(64, 1))


def loss(model, x):
    """How far the model is from the equation, and from u = 0 at the first and the last point."""
    u = model(x)
    (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    return (curvature + x.sin()).square().mean() + u[[0, -1]].square().mean()


def points(count):
    return torch.linspace(-torch.pi, torch.pi, count)[:, None].requires_grad_()


def train(model, steps, count=8192):
    """The loss and the seconds of each step."""
    x, optimizer = points(count), torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        (value := loss(model, x)).backward()
        optimizer.step()
        yield value.item(), time.perf_counter() - start


def contenders():
    return {
        "eager": network(),
        "convert": cat.convert(network()),
        "backend": torch.compile(network(), backend="cudnn_act"),
    }


if __name__ == "__main__":
    for name, model in contenders().items():
        losses, seconds = zip(*train(model, steps=150), strict=True)
        print(f"{name:8} loss {losses[-1]:.5f}, {1e3 * sorted(seconds)[75]:.1f} ms per step")
