"""Building a Lyapunov network directly, or finding the motion that rules one out."""

import math
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from lyapcert.analyses.instability.expansion import expands
from lyapcert.analyses.instability.slowest import Slowest, slowest_motion
from lyapcert.analyses.synthesis import ladder
from lyapcert.analyses.synthesis.attempts import Attempts, Proof, stored
from lyapcert.analyses.synthesis.system import Goal, System, whitened
from lyapcert.analyses.system.centring import centre_flows
from lyapcert.analyses.system.cones import LocalSystem, local_system
from lyapcert.analyses.system.coverage import require_coverage
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem

MOST_STATES = 32

_LARGEST_ENTRY = 1e100
_STARTS = 128
_MARGINAL = 1e-9
_ALL_BUT_BEST = 0.99
_NEAR_BEST = 0.95
"""The shares of the ceiling at which quick and thorough candidates are no longer tried."""


@dataclass(frozen=True, eq=False)
class Construction:
    """What came of the direct methods.

    Attributes:
        network: The best V, proved or not.
        estimate: Its rate, in float64.
        proof: Its proof, which is for a smaller eps2 than the problem's unless `proved`.
        slowest: The least stable motion that was found, if it was looked for.
        hopeless: That motion was checked, and decays more slowly than eps2 or hardly at all.
    """

    network: Network
    estimate: float
    proof: Proof | None
    proved: bool
    slowest: Slowest
    hopeless: bool


def _ceiling(problem: Problem, slowest: Slowest) -> float:
    """Return a rate that provably no Lyapunov function exceeds."""
    return math.inf if slowest.checked is None else slowest.checked.rate(problem.discrete)


def construct(problem: Problem, budget: Budget, seed: int, best_rate: bool) -> Construction:
    """Try the quick candidates, then look for instability, then try the rest."""
    system, local = _prepared(problem, budget)
    quick = ladder.quick_candidates(system, _modest_goal(system, problem.eps2), budget)
    attempts = Attempts(problem, budget, best_rate, first := next(quick))
    attempts.consider(chain([first], () if best_rate else quick))
    if not attempts.reached() and not attempts.counterexamples:
        # This also raises whatever input error the verifier has, before any other verdict.
        attempts.verify(attempts.best)
    slowest = Slowest(None, None)
    if best_rate or not attempts.reached():
        slowest = _slowest(system, local, attempts, seed)
        attempts = _climb(system, attempts, slowest, seed)
    proof, needed = attempts.proof, problem.eps2 or 0.0
    proved = proof is not None and proof.rate >= needed
    hopeless = _ceiling(problem, slowest) < max(needed, _MARGINAL * system.pace)
    network = stored(attempts.best, problem) if proof is None else proof.network
    estimate = attempts.best.rate if proof is None else proof.rate
    return Construction(network, estimate, proof, proved, slowest, hopeless and not proved)


def _prepared(problem: Problem, budget: Budget) -> tuple[System, LocalSystem]:
    if problem.states > MOST_STATES:
        raise InputError(
            f"{problem.name} has {problem.states} states, and synthesis takes up to {MOST_STATES}. "
            "Reduce the model."
        )
    flows, _ = centre_flows(problem)
    require_coverage(problem, flows, budget)
    local = local_system(flows, problem.equilibrium)
    if max(np.abs(cone.matrix).max() for cone in local.cones) > _LARGEST_ENTRY:
        raise InputError(
            f"{problem.name} has a gain above {_LARGEST_ENTRY:g}, which synthesis cannot square. "
            "Rescale the states or the time."
        )
    outer = () if local.everywhere else flows
    return whitened(System(problem, local.cones, outer, np.eye(problem.states))), local


def _modest_goal(system: System, eps2: float | None, limit: float = math.inf) -> Goal:
    """Aim at a margin over eps2 that makes proofs quick."""
    needed = eps2 or 0.0
    enough = min(max(2 * needed, needed + 0.1 * system.pace), limit)
    return Goal(needed, min(enough, 1.0) if system.discrete else enough, 0.1)


def _climb(system: System, attempts: Attempts, slowest: Slowest, seed: int) -> Attempts:
    """Try the remaining candidates. If eps2 is missed, return attempts at the best rate instead."""
    limit = _ceiling(system.problem, slowest)
    if limit <= _MARGINAL * system.pace:
        return attempts
    if limit < (attempts.problem.eps2 or 0.0):
        attempts = attempts.relaxed()
    eps2, budget = attempts.problem.eps2, attempts.budget
    goal = _modest_goal(system, eps2, limit)
    if attempts.best_rate:
        if limit == math.inf:
            run = slowest.simulated
            limit = max(run.rate(system.discrete), goal.needed * 2) if run else 1.0
        goal = Goal(goal.needed, max(limit, _MARGINAL * system.pace), 0.004)
        attempts.consider(ladder.quick_candidates(system, goal, budget), _ALL_BUT_BEST * limit)
    attempts.consider(ladder.thorough_candidates(system, goal, budget, seed), _NEAR_BEST * limit)
    return attempts if attempts.reached() or eps2 is None else attempts.relaxed()


def _slowest(system: System, local: LocalSystem, attempts: Attempts, seed: int) -> Slowest:
    """Simulate from the counterexamples and from random states, and check what that suggests."""
    problem, budget = system.problem, attempts.budget
    random = np.random.default_rng(seed).normal(size=(system.states, _STARTS))
    offsets = [x - problem.equilibrium for x in attempts.counterexamples]
    starts = np.vstack([*offsets, np.linalg.solve(system.basis, random).T])
    slowest = slowest_motion(local, problem.discrete, starts[starts.any(1)], system.basis, budget)
    run = slowest.simulated
    if run is None or run.exponent <= 0 or _ceiling(problem, slowest) < math.inf:
        return slowest
    exponent = _expansion(system, local, budget, seed)
    if exponent is None:
        return slowest
    return Slowest(replace(run, kind="expansion", exponent=exponent, arithmetic="interval"), run)


def _expansion(system: System, local: LocalSystem, budget: Budget, seed: int) -> float | None:
    """Return a proved exponent of growth, from a Lyapunov function of the reversed system."""
    backwards = ladder.reversed_in_time(system)
    if backwards is None:
        return None
    goal = _modest_goal(backwards, None)
    at_origin = replace(system.problem, equilibrium=np.zeros(system.states))
    for candidate in chain(
        ladder.quick_candidates(backwards, goal, budget),
        ladder.thorough_candidates(backwards, goal, budget, seed),
    ):
        growth = candidate.rate / 2
        if budget.expired:
            break
        if growth > 0 and expands(
            local, system.discrete, candidate.lyapunov(at_origin), growth, budget
        ):
            return (1 - 1e-12) * math.log1p(growth) if system.discrete else growth
    return None
