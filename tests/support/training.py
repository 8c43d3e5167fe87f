"""Small modules and problems for the tests of the training loss."""

import numpy as np
import torch
from torch import nn

import lyapcert
from benchmarks import problems

SPIRALS = np.array([[[-1.0, 1.0], [-3.0, -1.0]], [[-0.5, 2.0], [-1.0, -1.5]]])
UPRIGHT = [0.5, 0.0]


def perceptron(*widths, dtype=torch.float64, **options):
    return problems.perceptron(*widths, **options).to(dtype)


def switched(time, **keys):
    """Two stable spirals, one on each side of x1 = 0."""
    matrices = SPIRALS if time == "continuous" else np.eye(2) + 0.3 * SPIRALS
    modes = [{"A": A, "P": [[side, 0]]} for A, side in zip(matrices, (1, -1), strict=True)]
    return lyapcert.Problem(time=time, modes=modes, **{"eps1": 0.01, "eps2": 0.01} | keys)


def policy(gain, dtype=torch.float64):
    """A ReLU network with biases that equals gain @ (x - UPRIGHT) + 0.25 on the region."""
    module = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1)).to(dtype)
    gain = torch.tensor([gain], dtype=dtype)
    weights = torch.eye(2), 3 - torch.tensor(UPRIGHT), gain, 0.25 - 3 * gain.sum(1)
    module.load_state_dict(dict(zip(module.state_dict(), weights, strict=True)))
    return module


def controlled(time, controller):
    """A saturated double integrator under a constant load, which rests at UPRIGHT."""
    A, B = np.array([[0.0, 1.0], [0.0, 0.0]]), np.array([[0.0], [1.0]])
    if time == "discrete":
        A, B = np.eye(2) + 0.5 * A, 0.5 * B
    return lyapcert.Problem(
        time=time,
        modes=[{"A": A, "B": B, "c": -0.25 * B[:, 0]}],
        controller={"onnx": controller, "lower": [-2], "upper": [2]},
        equilibrium=UPRIGHT,
        region={"lower": [-0.5, -1], "upper": [1.5, 1]},
        eps1=0.01,
        eps2=0.01,
    )


def step(optimizer, loss):
    def closure():
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value

    optimizer.step(closure)


def train(optimizer, loss, limit=300):
    """Return whether an ordinary loop reaches a proof."""
    for _ in range(limit):
        if loss.proved:
            return True
        step(optimizer, loss)
    return False


def derivatives(function, parameters, seed=0):
    """Return a directional derivative by backpropagation, and by central differences."""
    generator = torch.Generator().manual_seed(seed)
    direction = [torch.randn(p.shape, generator=generator, dtype=p.dtype) for p in parameters]
    gradients = torch.autograd.grad(function(), parameters)
    starts, values = [p.detach().clone() for p in parameters], []
    for length in (1e-6, -1e-6):
        for parameter, start, change in zip(parameters, starts, direction, strict=True):
            parameter.data = start + length * change
        values.append(function().item())
    ours = sum((g * d).sum() for g, d in zip(gradients, direction, strict=True))
    return ours.item(), (values[0] - values[1]) / 2e-6
