"""Fitting a network to the values of another V, its teacher, by Levenberg-Marquardt.

Minimising the worst violation easily stalls on a badly scaled system. A least-squares fit does
not, and ends where little is left to repair.
"""

import numpy as np

from lyapcert.analyses.repair.design import Design, amplified, design
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.graph import Graph
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.engines.pwl.pieces import held, parameter_gradients

_SAMPLES_PER_STATE = 200
_WHITENINGS = 8
_STEPS = 100
_HEADROOM = 3.0


def round_frame(problem: Problem, teacher: Graph, rng: np.random.Generator) -> Floats:
    """Return a matrix that maps the level sets of `teacher` to roughly round ones."""
    frame = np.eye(problem.states)
    for _ in range(_WHITENINGS):
        x = _states(problem, frame, rng)
        values = teacher(x)
        if not (values > 0).all():
            break
        level = (x - problem.equilibrium) / values
        variances, axes = np.linalg.eigh(level.T @ level)
        frame = axes.T / np.sqrt(variances.clip(1e-16 * variances.max()))[:, None]
    return frame / np.linalg.norm(frame, 2)


def imitate(
    problem: Problem, network: Network, teacher: Graph, rng: np.random.Generator, budget: Budget
) -> Network:
    """Return `network` fitted to a multiple of `teacher` that is about its size."""
    x = _states(problem, round_frame(problem, teacher, rng), rng)
    targets = teacher(x)[:, 0]
    if not (targets > 0).all():
        return network
    lowest = (targets / np.abs(x - problem.equilibrium).sum(1)).min()
    values = network.graph(x)[:, 0] - network.graph(problem.equilibrium)
    own = float(np.median(np.abs(values) / targets)) or 1.0
    multiple = max(own, _HEADROOM * (problem.eps1 or 0.0) / lowest)
    layout, targets = design(problem, amplified(network, multiple / own), False), multiple * targets
    parameters, damping = layout.start, 1e-3
    errors = _errors(layout, parameters, x, targets)
    for _ in range(_STEPS):
        if budget.expired or damping > 1e3 or np.abs(errors).max() < 1e-6:
            break
        budget.progress(f"imitating a constructed V: error {np.abs(errors).max():.3g}")
        trial = _improved(layout, parameters, x, targets, damping)
        remaining = _errors(layout, trial, x, targets)
        gain = 1 - np.linalg.norm(remaining) / np.linalg.norm(errors)
        damping = max(damping / 4, 1e-14) if gain > 0 else 8 * damping
        if gain > 0:
            parameters, errors = trial, remaining
        if 0 < gain < 1e-3 and damping < 1e-9:
            break
    return layout.stored(parameters)[0]


def _states(problem: Problem, frame: Floats, rng: np.random.Generator) -> Floats:
    """Return states of the region whose directions are uniform in the coordinates `frame @ x`."""
    centre, count = problem.equilibrium, _SAMPLES_PER_STATE * problem.states
    offsets = np.linalg.solve(frame, rng.normal(size=(problem.states, count))).T
    if problem.region is None:
        return centre + offsets / np.abs(offsets).max(1, keepdims=True)
    lower, upper = problem.region.lower - centre, problem.region.upper - centre
    shares = np.maximum(offsets / lower, offsets / upper).max(1, keepdims=True)
    return centre + offsets / shares * 10 ** rng.uniform(-2, 0, (count, 1))


def _errors(layout: Design, parameters: Floats, x: Floats, targets: Floats) -> Floats:
    return layout.lyapunov.with_parameters(parameters)(x)[:, 0] / targets - 1


def _improved(
    layout: Design, parameters: Floats, x: Floats, targets: Floats, damping: float
) -> Floats:
    """Return the parameters after one damped Gauss-Newton step."""
    graph = layout.lyapunov.with_parameters(parameters)
    ratios = held(graph, x, 1 / targets[:, None])
    jacobian = layout.project(parameter_gradients(graph, ratios, len(parameters)), parameters)
    wide = len(x) < len(parameters)
    gram = jacobian @ jacobian.T if wide else jacobian.T @ jacobian
    gram += np.eye(len(gram)) * (damping * gram.trace() / min(jacobian.shape) + 1e-300)
    if wide:
        step = jacobian.T @ np.linalg.solve(gram, 1 - ratios.value)
    else:
        step = np.linalg.solve(gram, jacobian.T @ (1 - ratios.value))
    return layout.restore(parameters + step * layout.scales)
