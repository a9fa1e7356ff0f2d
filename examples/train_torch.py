"""Train one small network twice from one seed, with `cudnn_act.torch` and with `torch.nn`.

The network learns to tell two spirals apart. Only the activations' namespace differs between the
runs, and the losses agree to rounding.
"""

import math

import torch

import cudnn_act.torch

STEPS = 100


def spirals(points, device):
    radius = torch.linspace(0.1, 1, points)
    label = torch.arange(points) % 2
    angle = math.pi * (2 * radius + label)
    position = 2 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1)
    return position.to(device, torch.float64), label.to(device)


def train(activations, device):
    """The loss at each step. In float64, rounding cannot push the two runs across a kink."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(2, 32),
        activations.PReLU(32),
        torch.nn.Linear(32, 32),
        activations.SELU(),
        torch.nn.Linear(32, 2),
    ).to(device, torch.float64)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    position, label = spirals(256, device)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(position), label)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main():
    on_gpu = torch.cuda.is_available() and "cuda" in cudnn_act.available_backends()
    device = "cuda" if on_gpu else "cpu"
    ours, theirs = train(cudnn_act.torch, device), train(torch.nn, device)
    print(f"on {device}\nstep  cudnn_act    torch.nn")
    for step in (*range(0, STEPS, 20), STEPS - 1):
        print(f"{step:4}  {ours[step]:.9f}  {theirs[step]:.9f}")
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=0)
    print("The losses agree.")


if __name__ == "__main__":
    main()
