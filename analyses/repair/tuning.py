"""Repairing someone's network: the smallest change is tried first, and bolder ones if it fails."""

import math
from collections.abc import Iterator

import numpy as np

from lyapcert.analyses.repair.design import tensor_scales
from lyapcert.analyses.repair.pins import drawn_in, kinks_through, pin
from lyapcert.analyses.repair.training import Trained, better, train
from lyapcert.analyses.verification import verify
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.result import Verdict

_SHAKES = (0.01, 0.03, 0.1, 0.1, 0.2, 0.3, 0.5, 0.5, 1.0, 1.0)
"""The noise added to the weights for each restart, relative to their tensors."""


def repair(
    problem: Problem, network: Network, budget: Budget, *, seed: int, tune_controller: bool
) -> Trained:
    """Return `network` as it is if it is valid, and otherwise the nearest valid one to be found."""
    controller = problem.controller.network if tune_controller and problem.controller else None
    answer = verify(problem, network, budget)
    if answer.verdict == Verdict.PROVED:
        return Trained(network, controller, answer, 0.0)
    if not any(tensor_scales(n).any() for n in (network, controller) if n is not None):
        raise InputError(
            f"{network.name} is not proved, and has no weight that can change. Its weights must "
            "be stored tensors that a Gemm, MatMul or Conv node applies to the input."
        )
    rng, best = np.random.default_rng(seed), Trained(network, controller, None, math.inf)
    for start in _starts(problem, network, rng):
        if best.proved or budget.expired:
            break
        trained = train(
            problem,
            start,
            budget,
            seed=int(rng.integers(2**32)),
            tune_controller=tune_controller,
            least_change=True,
        )
        best = better(best, trained)
    return best


def _starts(problem: Problem, network: Network, rng: np.random.Generator) -> Iterator[Network]:
    """Yield the network, then with ever more kinks drawn onto x*, then with ever more noise.

    With fewer kinks at x* than states, V is linear along a line through x* and so not positive.
    """
    x, scales = problem.equilibrium, tensor_scales(network)
    through = len(kinks_through(network, x))
    others, count = network.graph.kinks - through, problem.states
    if through >= problem.states:
        yield network
    while count < 2 * others:
        yield drawn_in(network, x, scales, count)
        count *= 2
    for turn, shake in enumerate(_SHAKES):
        base = (
            network
            if through >= problem.states and turn % 2 == 0
            else drawn_in(network, x, scales, others)
        )
        pins = pin(base, x, scales)
        noise = pins.project(rng.normal(size=(1, len(scales))), base.parameters)[0]
        yield pins.stored(pins.restore(base.parameters + shake * scales * noise))
