"""Counterexample-guided training (CEGIS): take steps until the attack finds nothing, then verify.

A counterexample of the verifier goes back to the attack, and the steps go on.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lyapcert.analyses.system.centring import centre
from lyapcert.analyses.training.design import design
from lyapcert.analyses.training.sqp import Iterate, TrustRegionSQP
from lyapcert.analyses.verification.analysis import Verification, verify
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.result import Verdict
from lyapcert.engines import search

MOST_PARAMETERS = 100_000
MODEST_PROOF = 2_000_000
"""The nodes, some ten seconds' worth, that a network may take to prove while others may do."""

_PROOF_ATTEMPTS = 40
_UNEXPLAINED = 4
"""How many proofs may fail on a network in which the attack, even when told, finds no fault."""
_MOST_EFFORT = 4
_STEPS_BACK = 10
_WORTHWHILE = 0.03
"""A step back that changes the distance by less than this share of it has arrived."""
_RATE_ROUNDS = 12


@dataclass(frozen=True, eq=False)
class Trained:
    """The best networks of a run, rounded to their dtypes.

    Attributes:
        controller: The tuned controller, if one was.
        verification: The proof for exactly these networks, or None.
        violation: The worst of eps1 - V / |x - x*|_1 and dV / V + eps2 that was found on them.
    """

    network: Network
    controller: Network | None
    verification: Verification | None
    violation: float

    @property
    def proved(self) -> bool:
        return self.verification is not None

    @property
    def rate(self) -> float:
        """The largest eps2 that is proved; 0 without a proof."""
        if self.verification is None:
            return 0.0
        bracket = self.verification.rate
        return bracket.lower if bracket else self.verification.eps2 or 0.0


def better(first: Trained, second: Trained) -> Trained:
    """Return the one proved at the higher rate, or else the one with the smaller violation."""
    return min(first, second, key=lambda trained: (-trained.rate, trained.violation))


def train(
    problem: Problem,
    network: Network,
    budget: Budget,
    *,
    rng: np.random.Generator,
    tune_controller: bool = False,
    best_rate: bool = False,
    least_change: bool = False,
    nodes: float = math.inf,
) -> Trained:
    """Train `network` until it is proved, progress stalls, or the budget ends.

    Args:
        best_rate: Go on from the first proof, to as large an eps2 as can be reached.
        least_change: Go on from the first proof, back towards the original weights.
        nodes: Give up on a network if a condition needs more of the search than this.
    """
    centre(problem, network)
    trainer = _Trainer(problem, network, budget, rng, tune_controller)
    trained, iterate = trainer.prove(trainer.solver.run(trainer.design.start), nodes=nodes)
    proof = trained.verification if least_change and trainer.solver.steps > 0 else None
    if proof is not None and (nearer := trainer.nearest_to_start(iterate)) is not iterate:
        closer, _ = trainer.prove(nearer, nodes=MODEST_PROOF + 4 * proof.nodes)
        trained = closer if closer.proved else trained
    if trained.proved and best_rate:
        return trainer.fastest(trained, iterate)
    return trained


class _Trainer:
    def __init__(
        self,
        problem: Problem,
        network: Network,
        budget: Budget,
        rng: np.random.Generator,
        tune_controller: bool,
    ) -> None:
        self.design = design(problem, network, tune_controller)
        if len(self.design.start) > MOST_PARAMETERS:
            raise InputError(
                f"{network.name} has {len(self.design.start):,} parameters to train, and the "
                f"limit is {MOST_PARAMETERS:,}. Use a smaller network."
            )
        self.solver = TrustRegionSQP(self.design, rng, budget)
        self._problem, self._budget = problem, budget

    def prove(
        self, iterate: Iterate, eps2: float | None = None, nodes: float = math.inf
    ) -> tuple[Trained, Iterate]:
        """Verify `iterate` as stored, and descend again from each counterexample.

        An `eps2` replaces the problem's.
        """
        solver, problem = self.solver, replace(self._problem, eps2=eps2 or self._problem.eps2)
        unexplained = 0
        for attempt in itertools.count(1):
            stored = self.design.stored(iterate.parameters)
            trained = Trained(*stored, None, solver.violation(iterate))
            if solver.shortfall(iterate) >= 0 or self._budget.expired:
                break
            loop = problem.with_controller(trained.controller)
            answer = verify(
                loop, trained.network, self._budget, engine=partial(search.decide, pause=nodes)
            )
            if answer.verdict == Verdict.PROVED:
                return replace(trained, verification=answer), iterate
            if answer.verdict == Verdict.UNKNOWN and answer.nodes >= nodes:
                break
            if (found := answer.counterexample) is not None:
                solver.attack.remember(found.x, found.mode)
                trained = replace(trained, violation=max(trained.violation, found.violation))
            if self._budget.expired or attempt == _PROOF_ATTEMPTS or unexplained == _UNEXPLAINED:
                break
            solver.effort = min(solver.effort + 1, _MOST_EFFORT)
            iterate = solver.assess(iterate.parameters)
            if solver.shortfall(iterate) < 0:
                # Only rounding, or a margin too thin to decide, can have stopped the proof.
                solver.margin = max(2 * solver.margin, -4 * solver.shortfall(iterate))
                unexplained += 1
            iterate = solver.run(iterate.parameters)
        return trained, iterate

    def nearest_to_start(self, iterate: Iterate) -> Iterate:
        """Return an iterate that also meets the targets, as near the start as can be found."""
        share = 1.0
        for _ in range(_STEPS_BACK):
            if share < 0.05 or self._budget.expired:
                break
            trial = self.solver.run(self.solver.towards_start(iterate, share), steps=8)
            now, before = (self.design.distance(i.parameters) for i in (trial, iterate))
            if not self.solver.meets_targets(trial) or now > (1 + _WORTHWHILE) * before:
                share /= 3
            elif now < (1 - _WORTHWHILE) * before:
                iterate = trial
            else:
                break
        return iterate

    def fastest(self, trained: Trained, iterate: Iterate) -> Trained:
        """Return networks with a higher rate than `trained` if there are any, and its bracket."""
        solver, first = self.solver, iterate.rate
        trained = self._with_rate(trained)
        for _ in range(_RATE_ROUNDS):
            before = iterate.rate
            solver.aim_at(min(2 * before, 0.999) if self._problem.discrete else 2 * before)
            iterate = solver.run(iterate.parameters)
            if iterate.rate < 1.01 * before:
                break
        if 0.97 * iterate.rate <= first:
            return trained
        solver.aim_at(0.97 * iterate.rate)
        quicker, _ = self.prove(solver.run(iterate.parameters), solver.target_rate)
        quicker = self._with_rate(quicker) if quicker.proved else trained
        return better(trained, quicker)

    def _with_rate(self, trained: Trained) -> Trained:
        problem = self._problem.with_controller(trained.controller)
        answer = verify(problem, trained.network, self._budget, best_rate=True)
        proved = answer.verdict == Verdict.PROVED
        return replace(trained, verification=answer) if proved else trained
