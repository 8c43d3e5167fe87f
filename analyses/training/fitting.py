"""A leaky-ReLU network of given widths, trained from random starts.

Minimising the worst violation easily stalls on a badly scaled system. A start that fails is then
fitted to the values of another V, its teacher, by Levenberg-Marquardt, which does not stall and
ends where little is left to repair.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from lyapcert.analyses.training.cegis import Trained, better, train
from lyapcert.analyses.training.design import Design, amplified, design
from lyapcert.core.arrays import Floats, entries
from lyapcert.core.budget import Budget
from lyapcert.core.builder import Builder
from lyapcert.core.derivatives import weighted_gradient
from lyapcert.core.graph import Graph
from lyapcert.core.network import Network, Tensor
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Directions

_SLOPES = (-1.0, float(np.float32(0.1)), -0.5)
"""Taken in turn. A slope of -1 wastes no unit on a symmetric system, but suits no other."""
_CANDIDATES_PER_UNIT = 30
_START_HEADROOM = 20.0
"""How far above eps1 |x - x*|_1 a random start lies in most directions."""
_SAMPLES_PER_STATE = 200
_WHITENINGS = 8
_STEPS = 100
_FIT_HEADROOM = 3.0
"""How far above eps1 |x - x*|_1 the multiple of the teacher lies everywhere."""


def fit(
    problem: Problem,
    widths: Sequence[int],
    budget: Budget,
    *,
    seed: int = 0,
    teacher: Graph | None = None,
    tune_controller: bool = False,
    best_rate: bool = False,
    attempts: int | None = None,
) -> Trained:
    """Train networks with these hidden `widths` until one is proved, or else return the best.

    Args:
        teacher: A V with V(x*) = 0, proved or not. A start that fails imitates it and tries again.
        best_rate: Try every slope, and keep the highest proved rate.
        attempts: The most starts; without it, only the budget ends a search that fails.
    """
    rng, best = np.random.default_rng(seed), None
    run = partial(train, problem, rng=rng, tune_controller=tune_controller, best_rate=best_rate)
    frame = np.eye(problem.states) if teacher is None else whitening(problem, teacher, rng)
    for attempt in itertools.count(1):
        slope = _SLOPES[(attempt - 1) % len(_SLOPES)]
        start = trainable(random_start(problem, widths, slope, frame, rng))
        trained = run(start, budget)
        if teacher is not None and not (trained.proved or budget.expired):
            trained = better(trained, run(imitate(problem, start, teacher, rng, budget), budget))
        best = better(best or trained, trained)
        done = best.proved and (not best_rate or attempt >= len(_SLOPES))
        if done or budget.expired or attempt == attempts:
            break
    return best or trained


def perceptron(weights: Sequence[Floats], slopes: Sequence[float]) -> Graph:
    """Return the bias-free network with a leaky ReLU after each of `weights` but the last."""
    builder = Builder(weights[0].shape[1])
    signals = builder.input
    for weight, slope in zip(weights, [*slopes, 1.0], strict=True):
        signals = builder.affine(signals, weight, left=slope)
    return builder.finish(signals)


def trainable(graph: Graph) -> Network:
    """Return a network whose parameters are the weights and biases of `graph`.

    A stage whose biases are all zero keeps them so.
    """
    stages, tensors, values, start = [], [], [], 0
    for index, stage in enumerate(graph.stages):
        origin = {}
        for name in ("weight", "bias") if stage.bias.any() else ("weight",):
            numbers = entries(stage.numbers(name))
            span = slice(start, start + len(numbers))
            origin[name] = np.arange(span.start, span.stop)
            tensors.append(Tensor(f"{name}{index}", numbers.shape, numbers.dtype, span))
            values.append(numbers)
            start = span.stop
        stages.append(replace(stage, origin=origin, exact={}))
    graph = replace(graph, stages=tuple(stages))
    return Network(graph, parameters=np.concatenate(values), tensors=tuple(tensors))


def random_start(
    problem: Problem, widths: Sequence[int], slope: float, frame: Floats, rng: np.random.Generator
) -> Graph:
    """Return a network with its kinks through x*, evenly spread in the coordinates `frame @ x`."""
    weights = [_spread(problem.states, widths[0], slope != -1, rng) @ frame]
    for inputs, units in itertools.pairwise(widths):
        weights.append((1 + rng.normal(size=(units, inputs))) / inputs)
    weights.append(np.full((1, widths[-1]), 1 / widths[-1]))
    slopes = [slope] * len(widths)
    offsets = Directions(problem.states).sample(rng, 256)
    heights = np.abs(perceptron(weights, slopes)(offsets)[:, 0]) / np.abs(offsets).sum(1)
    weights[-1] *= max(1.0, _START_HEADROOM * (problem.eps1 or 0.0) / np.quantile(heights, 0.05))
    graph = perceptron(weights, slopes)
    first = replace(graph.stages[0], bias=0.0 - weights[0] @ problem.equilibrium)
    return replace(graph, stages=(first, *graph.stages[1:]))


def _spread(size: int, count: int, paired: bool, rng: np.random.Generator) -> Floats:
    """Return unit normals of planes that lie far apart. `paired` ones come nearly opposite too."""
    candidates = rng.normal(size=(_CANDIDATES_PER_UNIT * count, size))
    candidates /= np.linalg.norm(candidates, axis=1, keepdims=True)
    nearness = np.zeros(len(candidates))
    normals: list[Floats] = []
    while len(normals) < count:
        normals.append(candidates[nearness.argmin()])
        nearness = np.maximum(nearness, np.abs(candidates @ normals[-1]))
        if paired:
            normals.append(0.1 * rng.normal(size=size) - normals[-1])
    return np.array(normals[:count])


def whitening(problem: Problem, teacher: Graph, rng: np.random.Generator) -> Floats:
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
    x = _states(problem, whitening(problem, teacher, rng), rng)
    targets = teacher(x)[:, 0]
    if not (targets > 0).all():
        return network
    lowest = (targets / np.abs(x - problem.equilibrium).sum(1)).min()
    values = network.graph(x)[:, 0] - network.graph(problem.equilibrium)
    own = float(np.median(np.abs(values) / targets)) or 1.0
    multiple = max(own, _FIT_HEADROOM * (problem.eps1 or 0.0) / lowest)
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
    gradients = weighted_gradient(graph, x, 1 / targets[:, None], len(parameters), summed=False)
    jacobian, misses = layout.project(gradients, parameters), 1 - graph(x)[:, 0] / targets
    wide = len(x) < len(parameters)
    gram = jacobian @ jacobian.T if wide else jacobian.T @ jacobian
    gram += np.eye(len(gram)) * (damping * gram.trace() / min(jacobian.shape) + 1e-300)
    if wide:
        step = jacobian.T @ np.linalg.solve(gram, misses)
    else:
        step = np.linalg.solve(gram, jacobian.T @ misses)
    return layout.restore(parameters + step * layout.scales)
