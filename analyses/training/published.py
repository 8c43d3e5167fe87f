"""Algorithms 2 and 1 of Dai et al. (2020): pre-training on samples, then descent on eq. 21.

The paper gives no step size, weights or sample count, so those are ours. It stops at a violation of
1e-5, and we at a proof.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise

import numpy as np

from lyapcert.analyses.training.cegis import Trained, better
from lyapcert.analyses.training.conditions import Conditions
from lyapcert.analyses.training.design import design
from lyapcert.analyses.training.fitting import perceptron, trainable
from lyapcert.analyses.training.loss import Evaluation, Pools, Weights, WorstCaseSearch, evaluate
from lyapcert.analyses.verification.analysis import verify
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.core.problem import Mode, Problem
from lyapcert.core.result import Verdict

WEIGHTS = Weights(1.0, 1.0, 10.0, 10.0)

_SLOPE = float(np.float32(0.1))
_SAMPLES = 500
_PRE_TRAINING_STEPS = 200
_STEP_SIZE = 0.1
_LONGEST_STEP = 0.03
"""A cap on each step's length, so that one step size suits slow and fast systems alike."""
_ITERATIONS = 1000
_STARTS = 10
_WORST_CASE = WorstCaseSearch(gap=1e-3)


@dataclass(frozen=True, eq=False)
class Run:
    """The best network of Algorithm 1, and how many steps the run took."""

    trained: Trained
    iterations: int


def train_as_published(
    problem: Problem, widths: Sequence[int] | None, budget: Budget, *, seed: int = 0
) -> Trained:
    """Train a bias-free leaky-ReLU network, starting afresh whenever a run does not converge."""
    modes = problem.modes
    affine = any(
        not isinstance(mode, Mode) or mode.c.any() or mode.domain.q.any() for mode in modes
    )
    if affine or not modes or problem.controller is not None or problem.equilibrium.any():
        raise InputError(
            f"{problem.name}: --method paper covers only linear modes on cones about the origin, "
            "with no controller or learned dynamics. Use the default method."
        )
    widths = widths or (4 * problem.states, 2 * problem.states)
    rng, runs = np.random.default_rng(seed), []
    for _ in range(_STARTS):
        runs.append(descend(problem, pre_train(problem, widths, rng, budget), budget).trained)
        if runs[-1].proved or budget.expired:
            break
    return reduce(better, runs)


def pre_train(
    problem: Problem, widths: Sequence[int], rng: np.random.Generator, budget: Budget
) -> Network:
    """Algorithm 2: return a random network after descent on its violations at random states."""
    shapes = pairwise([problem.states, *widths, 1])
    matrices = [rng.uniform(-1, 1, (rows, columns)) / columns**0.5 for columns, rows in shapes]
    network = trainable(perceptron(matrices, [_SLOPE] * len(widths)))
    pools, parameters = _pools(problem, network), network.parameters
    pools.add_samples(rng, _SAMPLES)
    weights = Weights(1 / _SAMPLES, 1 / _SAMPLES, 0.0, 0.0)
    for _ in range(_PRE_TRAINING_STEPS):
        evaluation = evaluate(pools, weights, parameters, None, budget)
        if evaluation.value == 0 or budget.expired:
            break
        parameters = parameters - _step(evaluation.gradient)
    return network.with_parameters(parameters)


def descend(
    problem: Problem,
    network: Network,
    budget: Budget,
    weights: Weights = WEIGHTS,
    iterations: int = _ITERATIONS,
) -> Run:
    """Algorithm 1: descend on eq. 21 until the network is proved, or for `iterations` steps."""
    pools, parameters = _pools(problem, network), network.parameters
    best, iteration = Trained(network, None, None, math.inf), 0
    for iteration in range(iterations + 1):
        evaluation = evaluate(pools, weights, parameters, _WORST_CASE, budget)
        if budget.expired:
            break
        current = network.with_parameters(parameters)
        if not evaluation.worst:
            result = verify(problem, current, budget)
            if result.verdict == Verdict.PROVED:
                return Run(Trained(current, None, result, 0.0), iteration)
            pools.add_counterexample(result.counterexample)
        best = better(best, Trained(current, None, None, _relative(evaluation, current)))
        worst = max((worst.value for worst in evaluation.worst.values()), default=0.0)
        budget.progress(f"iteration {iteration}, worst violation {worst:.3g}")
        parameters = parameters - _step(evaluation.gradient)
        evaluation.add_to(pools)
    return Run(best, iteration)


def _pools(problem: Problem, network: Network) -> Pools:
    """Both the system and V are homogeneous, so directions stand for any region."""
    return Pools(Conditions(design(replace(problem, region=None), network, False)))


def _step(gradient: Floats) -> Floats:
    return gradient * _STEP_SIZE / max(1.0, _STEP_SIZE * np.linalg.norm(gradient) / _LONGEST_STEP)


def _relative(evaluation: Evaluation, network: Network) -> float:
    """Return the larger violation in the units of `Trained`: per |x|_1, or per V(x)."""
    shares = [0.0]
    for condition, worst in evaluation.worst.items():
        size = np.abs(worst.x).sum() if condition == "positivity" else network.graph(worst.x)[0]
        shares.append(worst.value / abs(size) if size else math.inf)
    return float(max(shares))
