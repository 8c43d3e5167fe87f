"""Constructing a polyhedral Lyapunov function, or finding the motion that rules one out.

The candidates that are cheapest to find and to prove come first. Each is verified as it would be
written, and the best proof is kept.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np

from lyapcert.adapters.onnx import model_from_graph, read_network
from lyapcert.analyses.instability.slowest import (
    Slowest,
    exact_equilibrium,
    expands,
    slowest_motion,
)
from lyapcert.analyses.synthesis.candidates import Candidate, ConicSystem, RateGoal, whitened
from lyapcert.analyses.synthesis.fan import fans
from lyapcert.analyses.synthesis.norms import fitted_norms, modal_norms
from lyapcert.analyses.synthesis.polytope import polytope_norms
from lyapcert.analyses.system.centring import centre_flows
from lyapcert.analyses.system.cones import ConicPiece, LocalSystem, local_system
from lyapcert.analyses.system.coverage import require_coverage
from lyapcert.analyses.system.equilibria import other_equilibrium
from lyapcert.analyses.verification.analysis import Verification, verify
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.result import Verdict
from lyapcert.encoders.dynamics import closed_loop

_WORTH_PROVING = 1.003
"""A candidate's rate must be this multiple of what is needed, or of what is already proved."""
MOST_STATES = 32
_LARGEST_ENTRY = 1e100
_STARTS = 128
_MARGINAL = 1e-9
_ALL_BUT_BEST = 0.99
_NEAR_BEST = 0.95
"""The shares of the ceiling at which quick and thorough candidates are no longer tried."""
_COARSE_FANS = (8, 16, 32, 64, 128, 256)
_FINE_FANS = (512, 1024, 1536, 2048, 3072, 4096)
_MOST_IDLE = 2
_FEW_STATES = 4
"""With more, a polytope has too many faces to prove quickly, so every 1-norm goes first."""


@dataclass(frozen=True, eq=False)
class ProvedNetwork:
    """A network, as read from its ONNX model, and its proof."""

    network: Network
    verification: Verification

    @property
    def rate(self) -> float:
        answer = self.verification
        return answer.rate.lower if answer.rate else answer.eps2 or 0.0


def stored(candidate: Candidate, problem: Problem) -> Network:
    """Return what a reader of the candidate's file gets."""
    return read_network(model_from_graph(candidate.lyapunov(problem)))


class Attempts:
    """What the candidates so far have come to.

    Attributes:
        best: The candidate with the highest estimated rate.
        proof: The proof with the highest rate.
        counterexamples: The states at which candidates failed.
    """

    def __init__(self, problem: Problem, budget: Budget, best_rate: bool, first: Candidate) -> None:
        self.problem, self.budget, self.best_rate = problem, budget, best_rate
        self.best = first
        self.proof: ProvedNetwork | None = None
        self.counterexamples: list[Floats] = []

    def reached(self, rate: float = -math.inf) -> bool:
        """Whether there is a proof which, if the best rate is sought, is of at least `rate`."""
        return self.proof is not None and (not self.best_rate or self.proof.rate >= rate)

    def consider(self, candidates: Iterator[Candidate], until: float = -math.inf) -> None:
        """Verify each promising candidate, stopping once `until` is `reached`."""
        needed = self.problem.eps2 or 0.0
        while not (self.reached(until) or self.budget.expired):
            if (candidate := next(candidates, None)) is None:
                return
            if candidate.rate > self.best.rate:
                self.best = candidate
            self.budget.progress(
                f"a network of {candidate.graph.kinks} units decays at {candidate.rate:.4g}; "
                f"worst violation of dV / V so far {needed - self.best.rate:.3g}"
            )
            if candidate.rate > _WORTH_PROVING * (self.proof.rate if self.proof else needed):
                self.verify(candidate)

    def verify(self, candidate: Candidate) -> None:
        """Keep the candidate's proof if it is the best, or else its counterexample."""
        network = stored(candidate, self.problem)
        answer = verify(self.problem, network, self.budget, best_rate=self.best_rate)
        if answer.counterexample is not None:
            self.counterexamples.append(answer.counterexample.x)
        if answer.verdict == Verdict.PROVED:
            proof = ProvedNetwork(network, answer)
            self.proof = proof if self.proof is None or proof.rate > self.proof.rate else self.proof

    def relaxed(self) -> Attempts:
        """Return attempts at any rate at all, starting from the best candidate of these."""
        attempts = Attempts(replace(self.problem, eps2=None), self.budget, True, self.best)
        if self.best.rate > 0:
            attempts.verify(self.best)
        return attempts


@dataclass(frozen=True, eq=False)
class Construction:
    """What came of the direct methods.

    Attributes:
        network: The best V, proved or not.
        estimate: Its rate, in float64.
        proof: Its proof, which is for a smaller eps2 than the problem's unless `proved`.
        slowest: The least stable motion that was found, if it was looked for.
        hopeless: That motion was checked, and decays more slowly than eps2 or hardly at all.
        other_rest: Another equilibrium in the region, at which no V can fall.
    """

    network: Network
    estimate: float
    proof: ProvedNetwork | None
    proved: bool
    slowest: Slowest
    hopeless: bool
    other_rest: Floats | None


def _ceiling(problem: Problem, slowest: Slowest) -> float:
    """Return a rate that provably no Lyapunov function exceeds."""
    return math.inf if slowest.checked is None else slowest.checked.rate(problem.discrete)


def construct(problem: Problem, budget: Budget, seed: int, best_rate: bool) -> Construction:
    """Try the quick candidates, then look for instability, then try the rest."""
    system, local = _prepared(problem, budget)
    quick = quick_candidates(system, _modest_goal(system, problem.eps2), budget)
    attempts = Attempts(problem, budget, best_rate, first := next(quick))
    attempts.consider(chain([first], () if best_rate else quick))
    if not attempts.reached() and not attempts.counterexamples:
        # This also raises whatever input error the verifier has, before any other verdict.
        attempts.verify(attempts.best)
    slowest, other = Slowest(None, None), None
    if best_rate or not attempts.reached():
        slowest = _slowest_as_stored(system, local, attempts, seed)
        if not (attempts.reached() or local.everywhere):
            other = other_equilibrium(problem, budget)
        if other is None:
            attempts = _try_the_rest(system, attempts, slowest, seed)
    proof, needed = attempts.proof, problem.eps2 or 0.0
    proved = proof is not None and proof.rate >= needed
    hopeless = _ceiling(problem, slowest) < max(needed, _MARGINAL * system.pace)
    network = stored(attempts.best, problem) if proof is None else proof.network
    estimate = attempts.best.rate if proof is None else proof.rate
    rest = None if other is None else other.x
    return Construction(network, estimate, proof, proved, slowest, hopeless and not proved, rest)


def _prepared(problem: Problem, budget: Budget) -> tuple[ConicSystem, LocalSystem]:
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
    return whitened(ConicSystem(problem, local.cones, outer, np.eye(problem.states))), local


def _modest_goal(system: ConicSystem, eps2: float | None, limit: float = math.inf) -> RateGoal:
    """Aim at a margin over eps2 that makes proofs quick."""
    needed = eps2 or 0.0
    enough = min(max(2 * needed, needed + 0.1 * system.pace), limit)
    return RateGoal(needed, min(enough, 1.0) if system.discrete else enough, 0.1)


def _try_the_rest(system: ConicSystem, attempts: Attempts, slowest: Slowest, seed: int) -> Attempts:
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
        goal = RateGoal(goal.needed, max(limit, _MARGINAL * system.pace), 0.004)
        attempts.consider(quick_candidates(system, goal, budget), _ALL_BUT_BEST * limit)
    attempts.consider(thorough_candidates(system, goal, budget, seed), _NEAR_BEST * limit)
    return attempts if attempts.reached() or eps2 is None else attempts.relaxed()


def _slowest_as_stored(
    system: ConicSystem, local: LocalSystem, attempts: Attempts, seed: int
) -> Slowest:
    """Return the slowest motion. It counts as checked only if the stored numbers have it too.

    Recentring moves kinks, so next to its own equilibrium the stored loop may be another system.
    """
    problem, slowest = system.problem, _slowest(system, local, attempts, seed)
    if slowest.checked is None or not centre_flows(problem)[1]:
        return slowest
    flows = closed_loop(problem)
    if (rest := exact_equilibrium(problem, flows)) is None:
        return Slowest(None, slowest.simulated)
    local = local_system(flows, rest)
    cones = tuple(cone.transformed(system.basis) for cone in local.cones)
    checked = _slowest(replace(system, cones=cones), local, attempts, seed).checked
    if checked is None:
        return Slowest(None, slowest.simulated)
    exponent = min(checked.exponent, slowest.checked.exponent)
    return Slowest(replace(checked, exponent=exponent, rest=rest.astype(float)), slowest.simulated)


def _slowest(system: ConicSystem, local: LocalSystem, attempts: Attempts, seed: int) -> Slowest:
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


def _expansion(system: ConicSystem, local: LocalSystem, budget: Budget, seed: int) -> float | None:
    """Return a proved exponent of growth, from a Lyapunov function of the reversed system."""
    backwards = reversed_in_time(system)
    if backwards is None:
        return None
    goal = _modest_goal(backwards, None)
    at_origin = replace(system.problem, equilibrium=np.zeros(system.states))
    for candidate in chain(
        quick_candidates(backwards, goal, budget),
        thorough_candidates(backwards, goal, budget, seed),
    ):
        growth = candidate.rate / 2
        if budget.expired:
            break
        if growth > 0 and expands(
            local, system.discrete, candidate.lyapunov(at_origin), growth, budget
        ):
            return (1 - 1e-12) * math.log1p(growth) if system.discrete else growth
    return None


def quick_candidates(system: ConicSystem, goal: RateGoal, budget: Budget) -> Iterator[Candidate]:
    """Yield the candidates that take a fraction of a second."""
    if system.states == 2:
        coarse = fans(system, goal, budget, _COARSE_FANS)
        return _while_gaining(coarse, goal) if system.flows else coarse
    return modal_norms(system, goal, budget)


def thorough_candidates(
    system: ConicSystem, goal: RateGoal, budget: Budget, seed: int
) -> Iterator[Candidate]:
    """Yield the rest."""
    if system.states == 2 and not system.flows:
        yield from _while_gaining(fans(system, goal, budget, _FINE_FANS), goal)
    elif system.states > 2:
        fitted = fitted_norms(system, goal, budget, np.random.default_rng(seed))
        norms = _while_gaining(fitted, goal)
        yield from islice(norms, 4 if system.states <= _FEW_STATES else None)
        # Polytopes see only the cones, so they cannot adapt to the rest of a region.
        if not system.flows:
            yield from polytope_norms(system, goal, budget)
        yield from norms


def reversed_in_time(system: ConicSystem) -> ConicSystem | None:
    """Return the cones run backwards, or None if a discrete-time map is singular."""
    if not system.discrete:
        cones = [ConicPiece(cone.mode, -cone.A, cone.P) for cone in system.cones]
    elif (np.linalg.cond(system.matrices) < 1e12).all():
        inverses = zip(system.cones, np.linalg.inv(system.matrices), strict=True)
        cones = [ConicPiece(cone.mode, inverse, cone.P @ inverse) for cone, inverse in inverses]
    else:
        return None
    return replace(system, cones=tuple(cones), flows=())


def _while_gaining(candidates: Iterable[Candidate], goal: RateGoal) -> Iterator[Candidate]:
    """Stop after two candidates in a row that each close under a tenth of the gap to the goal."""
    best, idle = -np.inf, 0
    for candidate in candidates:
        yield candidate
        aim = goal.needed if best < goal.needed else goal.enough
        idle = 0 if aim - candidate.rate < 0.9 * max(aim - best, 0) else idle + 1
        best = max(best, candidate.rate)
        if idle == _MOST_IDLE:
            return
