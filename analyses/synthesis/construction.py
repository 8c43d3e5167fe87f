"""Building a Lyapunov network directly, or finding the motion that rules one out."""

import math
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from lyapcert.analyses.centring import centre_flows
from lyapcert.analyses.cones import LocalSystem, local_system
from lyapcert.analyses.coverage import require_coverage
from lyapcert.analyses.instability import Slowest, slowest_motion
from lyapcert.analyses.instability.expansion import expands
from lyapcert.analyses.synthesis import ladder
from lyapcert.analyses.synthesis.attempts import Attempts, Proof, stored
from lyapcert.analyses.synthesis.system import Goal, System, whitened
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem

MOST_STATES = 32

_STARTS = 128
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
    """

    network: Network
    estimate: float
    proof: Proof | None
    proved: bool
    slowest: Slowest


def _ceiling(problem: Problem, slowest: Slowest) -> float:
    """Return a rate that provably no Lyapunov function exceeds."""
    return math.inf if slowest.checked is None else slowest.checked.rate(problem.discrete)


def construct(problem: Problem, budget: Budget, seed: int, best_rate: bool) -> Construction:
    """Try the quick candidates, then look for instability, then try the rest."""
    system, local = _prepared(problem, budget)
    attempts, slowest = Attempts(problem, budget, best_rate), Slowest(None, None)
    if not best_rate:
        attempts.consider(ladder.quick_candidates(system, _goal(system, attempts), budget))
    if attempts.best is None:
        attempts.best = next(ladder.quick_candidates(system, _goal(system, attempts), budget))
    if not attempts.reached():
        # This also raises whatever input error the verifier has, before any other verdict.
        attempts.verify(attempts.best)
    if best_rate or not attempts.reached():
        slowest = _slowest(system, local, attempts, seed)
        limit = _ceiling(problem, slowest)
        if problem.eps2 is not None and 0 < limit < problem.eps2:
            attempts = attempts.relaxed()
        if limit > 1e-9 * system.pace:
            _climb(system, attempts, slowest, seed)
        if not attempts.reached() and attempts.problem.eps2 is not None:
            attempts = attempts.relaxed()
    proof, best = attempts.proof, attempts.best
    needed = problem.eps2 or 0.0
    if proof is not None:
        return Construction(proof.network, proof.rate, proof, proof.rate >= needed, slowest)
    return Construction(stored(best, problem), best.rate, None, False, slowest)


def _prepared(problem: Problem, budget: Budget) -> tuple[System, LocalSystem]:
    if problem.states > MOST_STATES:
        raise InputError(
            f"{problem.name} has {problem.states} states, and synthesis takes up to {MOST_STATES}. "
            "Reduce the model."
        )
    flows, _ = centre_flows(problem)
    require_coverage(problem, flows, budget)
    local = local_system(flows, problem.equilibrium)
    outer = () if local.everywhere else flows
    return whitened(System(problem, local.cones, outer, np.eye(problem.states))), local


def _goal(system: System, attempts: Attempts, limit: float = math.inf) -> Goal:
    """Aim at the `limit` for the best rate, and otherwise at a margin that makes proofs quick."""
    needed = attempts.problem.eps2 or 0.0
    if attempts.best_rate and limit < math.inf:
        return Goal(needed, limit, 0.004)
    enough = min(max(2 * needed, needed + 0.1 * system.pace), limit)
    return Goal(needed, min(enough, 1.0) if system.discrete else enough, 0.1)


def _climb(system: System, attempts: Attempts, slowest: Slowest, seed: int) -> None:
    problem, budget = attempts.problem, attempts.budget
    limit = _ceiling(problem, slowest)
    if attempts.best_rate and limit == math.inf:
        simulated = slowest.simulated.rate(problem.discrete) if slowest.simulated else system.pace
        limit = max(simulated, 2 * (problem.eps2 or 0.0), 1e-3 * system.pace)
    goal = _goal(system, attempts, limit)
    if attempts.best_rate:
        attempts.consider(ladder.quick_candidates(system, goal, budget), _ALL_BUT_BEST * limit)
    attempts.consider(ladder.thorough_candidates(system, goal, budget, seed), _NEAR_BEST * limit)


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
    goal = Goal(0.0, 0.1 * system.pace, 0.1)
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
