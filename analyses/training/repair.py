"""Repairing someone's network: the smallest change is tried first, and bolder ones if it fails."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from lyapcert.analyses.training.cegis import MODEST_PROOF, Trained, better, train
from lyapcert.analyses.training.constraints import kinks_through, with_kinks_moved_to
from lyapcert.analyses.training.design import amplified, design, sample, tensor_scales
from lyapcert.analyses.training.fitting import imitate
from lyapcert.analyses.verification.analysis import verify
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.result import Verdict

_SLIGHT_NOISE = (0.02, 0.1)
_IMITATION_NOISE = (0.0, 0.1, 0.2, 0.3)
_HEAVY_NOISE = (0.2, 0.2, 0.5, 0.5, 1.0, 1.0)


def repair(
    problem: Problem, network: Network, budget: Budget, *, seed: int, tune_controller: bool
) -> Trained:
    """Return `network` as it is if it is valid, and otherwise the nearest valid one to be found."""
    controller = problem.controller.network if tune_controller and problem.controller else None
    answer = verify(problem, network, budget)
    if answer.verdict == Verdict.PROVED:
        return Trained(network, controller, answer, 0.0)
    if not network.graph.kinks:
        raise InputError(
            f"{network.name} is affine, so no weights make it positive. Give it ReLU layers, or "
            "use `lyapcert synthesize`."
        )
    if not any(tensor_scales(n).any() for n in (network, controller) if n is not None):
        raise InputError(
            f"{network.name} is not proved, and has no weight that can change. Its weights must "
            "be stored tensors that a Gemm, MatMul or Conv node applies to the input."
        )
    if budget.expired:
        return Trained(network, controller, None, math.inf)
    rng = np.random.default_rng(seed)
    run = partial(
        train, problem, budget=budget, rng=rng, tune_controller=tune_controller, least_change=True
    )
    tried: list[Trained] = []
    bases: list[Network] = []
    for base in _with_kinks_at_equilibrium(problem, network):
        changes = [_change(network, trained.network) for trained in tried if trained.proved]
        if _change(network, base) >= min(changes, default=math.inf):
            break
        bases.append(base)
        tried.append(run(base))
        if budget.expired or (base is network and tried[-1].proved):
            break
    if proved := [trained for trained in tried if trained.proved]:
        return min(proved, key=lambda trained: _change(network, trained.network))
    best, restarts = reduce(better, tried), _restarts(problem, bases, rng, budget)
    while not (best.proved or budget.expired) and (start := next(restarts, None)):
        best = better(best, run(start, nodes=MODEST_PROOF))
    if not best.proved and best.violation < 0:
        answer = verify(problem.with_controller(best.controller), best.network, budget)
        if answer.verdict == Verdict.PROVED:
            return replace(best, verification=answer)
        if (found := answer.counterexample) is not None:
            return replace(best, violation=found.violation)
    return best


def _change(network: Network, tuned: Network) -> float:
    return float(np.linalg.norm(tuned.parameters - network.parameters))


def _restarts(
    problem: Problem, bases: list[Network], rng: np.random.Generator, budget: Budget
) -> Iterator[Network]:
    """Yield networks to train from, in order of their likely distance from the `bases`."""
    ends = [bases[0], bases[-1]]
    x, graph = sample(problem, rng, 256), bases[0].graph
    heights = (graph(x)[:, 0] - graph(problem.equilibrium)) / np.abs(x - problem.equilibrium).sum(1)
    if problem.eps1 and 0 < (low := float(np.quantile(heights, 0.1))) < problem.eps1:
        yield amplified(bases[0], 2 * problem.eps1 / low)
    for base, noise in zip(itertools.cycle(ends), _SLIGHT_NOISE):
        yield _perturbed(problem, base, noise, rng)
    # Imported late: few repairs get this far, and the constructions bring heavy packages.
    from lyapcert.analyses.synthesis.construction import construct

    teacher = construct(problem, budget, int(rng.integers(2**32)), best_rate=False).network.graph
    # The teacher is homogeneous: a pupil with all its kinks on x* fits best, and proves quickest.
    for base, noise in itertools.product(ends[::-1], _IMITATION_NOISE):
        yield imitate(problem, _perturbed(problem, base, noise, rng), teacher, rng, budget)
    for base, noise in zip(itertools.cycle(ends), _HEAVY_NOISE):
        yield _perturbed(problem, base, noise, rng)


def _with_kinks_at_equilibrium(problem: Problem, network: Network) -> Iterator[Network]:
    """Yield the network, and then the same with ever more of its kinks drawn onto x*.

    With fewer kinks there than states, V is linear along a line through x*, and so not positive.
    """
    through = len(kinks_through(network, problem.equilibrium))
    others, count = network.graph.kinks - through, problem.states
    if through >= problem.states or not others:
        yield network
    while others:
        yield with_kinks_moved_to(network, problem.equilibrium, tensor_scales(network), count)
        if count >= others:
            break
        count *= 2


def _perturbed(
    problem: Problem, network: Network, noise: float, rng: np.random.Generator
) -> Network:
    """Return the network with Gaussian `noise`, relative to each tensor, that keeps it at x*."""
    layout = design(problem, network, False)
    step = layout.parts[0].project(rng.normal(size=(1, len(layout.start))), layout.start)[0]
    return layout.stored(layout.restore(layout.start + noise * layout.scales * step))[0]
