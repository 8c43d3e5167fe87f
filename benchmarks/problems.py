"""Generated switched systems, and networks trained to be their Lyapunov functions."""

import itertools
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import torch
import yaml
from scipy.linalg import expm


def shape(states: int) -> np.ndarray:
    """A skewed basis: every mode shrinks |shape @ x|_2."""
    rng = np.random.default_rng(states)
    left, right = (np.linalg.qr(rng.normal(size=(states, states)))[0] for _ in range(2))
    return left @ np.diag(np.geomspace(0.6, 2, states)) @ right


def system(states: int, time: str, gain: float = 0.7, step: float | None = None) -> dict:
    """Four modes, one a quadrant of (x1, x2), each of which turns and shrinks `shape @ x`.

    In discrete time each shrinks it by `gain`. `step` samples the continuous system instead.
    """
    rng, basis, modes = np.random.default_rng(0), shape(states), []
    for signs in itertools.product((1, -1), repeat=2):
        noise = rng.normal(size=(states, states))
        inner = (noise - noise.T) / np.sqrt(2 * states) - np.eye(states)
        if step is not None:
            inner = expm(step * inner)
        elif time == "discrete":
            inner = gain * np.linalg.qr(noise)[0]
        matrix, domain = np.linalg.solve(basis, inner @ basis), np.eye(2, states) * np.c_[[*signs]]
        modes.append({"A": matrix.tolist(), "P": domain.tolist()})
    return {"time": time, "modes": modes, "eps1": 0.01, "eps2": 0.05 * (step or 1)}


def perceptron(*widths: int, bias: bool = False, seed: int = 0) -> torch.nn.Module:
    """A seeded leaky-ReLU network; `widths` runs from the inputs to the outputs."""
    torch.manual_seed(seed)
    layers: list[torch.nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [torch.nn.Linear(inputs, outputs, bias=bias), torch.nn.LeakyReLU(0.1)]
    return torch.nn.Sequential(*layers[:-1])


@cache
def fitted(states: int, *hidden: int) -> torch.nn.Module:
    """A network trained to equal |shape @ x|_2."""
    module, inverse = perceptron(states, *hidden, 1), np.linalg.inv(shape(states))
    x = torch.nn.functional.normalize(torch.randn(512 * states, states))
    x = x @ torch.tensor(inverse.T).float()
    optimizer, steps = torch.optim.Adam(module.parameters(), 0.01), 250 * states
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        (module(x[torch.randint(len(x), (512,))]) - 1).square().mean().backward()
        optimizer.step()
        schedule.step()
    return module


def saved_problem(path: Path, problem: dict) -> Path:
    path.write_text(yaml.safe_dump(problem, default_flow_style=None))
    return path


def saved_network(path: Path, module: torch.nn.Module) -> Path:
    with warnings.catch_warnings(action="ignore"):
        example = torch.zeros(1, next(module.parameters()).shape[1])
        torch.onnx.export(module, (example,), path, dynamo=False)
    return path
