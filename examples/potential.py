"""An interatomic potential, trained on energies and forces.

A force is the energy's gradient, so a loss on forces takes the gradient of a gradient. `optimize`
allows that as it is. The model is like SchNet, and learns small Lennard-Jones clusters.
"""

import torch
from torch import nn
from torch.nn import functional

import cudnn_act.torch as cat

ATOMS, CUTOFF, BASIS, WIDTH = 12, 3.0, 24, 64


def shifted_softplus(x):
    return functional.softplus(x) - 0.6931


class Interaction(nn.Module):
    """Each atom adds up its neighbours' features, weighted by a function of their distance."""

    def __init__(self):
        super().__init__()
        self.radial, self.filter = nn.Linear(BASIS, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.send, self.mix, self.update = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, features, basis, envelope):
        weights = self.filter(shifted_softplus(self.radial(basis))) * envelope
        messages = (weights * self.send(features)[:, None]).sum(2)
        return features + self.update(shifted_softplus(self.mix(messages)))


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.element = nn.Parameter(torch.randn(WIDTH))
        self.register_buffer("centres", torch.linspace(0.8, CUTOFF, BASIS))
        self.interactions = nn.ModuleList(Interaction() for _ in range(3))
        self.readout = nn.Linear(WIDTH, 1)

    def forward(self, positions):
        r = distances(positions)[..., None]
        basis = torch.exp(-50 * (r - self.centres) ** 2)
        envelope = (torch.cos(r.clamp(max=CUTOFF) * (torch.pi / CUTOFF)) + 1) / 2
        features = self.element.expand(*positions.shape[:2], WIDTH)
        for interaction in self.interactions:
            features = interaction(features, basis, envelope)
        return self.readout(features).sum((1, 2))


def distances(positions):
    """Between all pairs of atoms. An atom's distance from itself counts as very large."""
    squares = (positions[:, :, None] - positions[:, None]).square().sum(-1)
    return (squares + 1e4 * torch.eye(ATOMS, device=positions.device)).sqrt()


def lennard_jones(positions):
    r = distances(positions)
    return 2 * (r**-12 - r**-6).sum((1, 2))


def with_forces(energy_of, positions):
    positions = positions.detach().requires_grad_()
    energy = energy_of(positions)
    (slope,) = torch.autograd.grad(energy.sum(), positions, create_graph=True)
    return energy, -slope


def train(model, steps, clusters=32):
    """The loss of each step. The clusters are shaken pieces of a cubic lattice."""
    lattice = 1.25 * torch.cartesian_prod(*(torch.arange(n * 1.0) for n in (2, 2, 3)))
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        positions = lattice + 0.04 * torch.randn(clusters, ATOMS, 3, generator=generator)
        true_energy, true_forces = (each.detach() for each in with_forces(lennard_jones, positions))
        energy, forces = with_forces(model, positions)
        loss = functional.mse_loss(forces, true_forces)
        loss += 0.01 * functional.mse_loss(energy, true_energy)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def contenders():
    for name, prepare in ("eager", lambda model: model), ("optimize", cat.optimize):
        torch.manual_seed(0)
        yield name, prepare(Potential())


if __name__ == "__main__":
    for name, model in contenders():
        with cat.report() as report:
            first, *_, last = train(model, steps=150)
        print(f"{name:8} loss {first:.3f} to {last:.3f}, holding {report.held / 1e6:.0f} MB")
