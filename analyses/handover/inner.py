"""Finding and proving the function W that takes over from V next to x*.

The constructions run from the weakest to the strongest: the quadratics of the linearised loop, a
fitted quadratic, a fitted quartic and, for a piecewise linear loop, the networks of `synthesize`.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from lyapcert.analyses.attraction.analysis import Inner, attraction
from lyapcert.analyses.handover.candidates import Fit, InnerCandidate, fits
from lyapcert.analyses.local.neighbourhood import NOT_EXPONENTIAL
from lyapcert.analyses.system.centring import Centred, centre
from lyapcert.analyses.system.coverage import covered
from lyapcert.analyses.system.linearised import LinearLoop
from lyapcert.analyses.verification.guarantees import with_radius
from lyapcert.analyses.verification.obligations import exit_conditions
from lyapcert.analyses.verification.sampling import Outline, fence
from lyapcert.analyses.verification.trials import Engine, Trial, Trials
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.builder import affine_graph, compose
from lyapcert.core.errors import InputError
from lyapcert.core.intervals import intersection
from lyapcert.core.network import Network
from lyapcert.core.query import Query
from lyapcert.core.result import Verdict
from lyapcert.core.rounding import shortened
from lyapcert.core.sets import Box
from lyapcert.encoders.conditions.sublevel import confined

_REFITS = 16
"""How many counterexamples one fit may learn from."""
_CONTAINMENTS = 16
"""How often the inner level may be lowered, or the box cut, to fit the inner set in that of W."""
_FAR = 4.0
"""A state of the inner set with W so many times its level may lie in a separate dip of V."""
_SYNTHESIS_SECONDS = 20.0


class InnerSearch:
    """The search for a W that covers the states of `box` under a level between `low` and `high`.

    Attributes:
        box, inner_level: What the W that was found covers. The box cuts off far dips of V.
    """

    def __init__(
        self, loop: Centred, box: Box, budget: Budget, engine: Engine, low: float, high: float
    ) -> None:
        self.loop, self.box, self.budget, self.engine = loop, box, budget, engine
        self.low, self.high, self.inner_level, self.nodes = low, high, 0.0, 0
        self._problem = replace(loop.problem, eps1=None, eps2=None, avoid=(), initial=None)
        self._marginal = False
        self._outlier: Floats | None = None

    def run(self) -> Inner | None:
        """Return the first W that is proved, and proved to cover an inner set."""
        self.budget.progress("V fails next to x*; constructing a function to take over there")
        try:
            linear = LinearLoop.of(self._problem, self.box)
        except InputError:
            # The loop has no derivative at x*, which each proof there needs.
            return None
        for fit, matrices in fits(self.loop, self.box, linear, self.low, self.high):
            if self.budget.expired or self._marginal:
                return None
            if found := self._fitted(fit, matrices):
                return found
        return self._synthesised()

    def _fitted(self, fit: Fit, matrices: list[Floats]) -> Inner | None:
        """Try the candidates of a fit, which learns from each that fails."""
        for _ in range(_REFITS):
            linear = next(filter(None, map(fit.given, matrices)), None)
            if (candidate := linear or fit.best(self.budget)) is None:
                return None
            trial = self._prove(candidate)
            if trial.failure is not None:
                fit.learn(trial.failure.point)
            elif trial.claim is None:
                self._marginal = trial.decision.reason.startswith(NOT_EXPONENTIAL)
                return None
            elif found := self._containment(candidate):
                claim = with_radius(trial.claim, self._extent(self.high), self.budget)
                unchanged = claim.eps1 == trial.claim.eps1
                return Inner(claim, trial.proofs * unchanged, found, candidate.description)
            elif self._outlier is None:
                return None
            else:
                fit.cover(self._outlier)
        return None

    def _prove(self, candidate: InnerCandidate) -> Trial:
        loop = covered(centre(self._problem, Network(candidate.graph, "W")), self.budget)
        trials = Trials(loop, self.box, self.budget, candidate.level, engine=self.engine)
        trial = trials.suspect(trials.decrease(), None)
        trial = trial or trials.establish(candidate.level, exit_conditions(loop, self.box))
        self.nodes += trials.nodes
        return trial

    def _synthesised(self) -> Inner | None:
        """Try a piecewise linear W, which can follow the modes and the kinks through x*."""
        from lyapcert.analyses.synthesis.construction import construct

        problem, x = self._problem, self._problem.equilibrium
        if problem.uncertain or any(flow.field.smooth for flow in self.loop.flows):
            return None
        level = shortened(min(2 * self.low + self.high / 1000, self.high), 2, up=False)
        near = intersection(self._extent(level).scaled(2, x), self.box)
        budget = self.budget.within(min(_SYNTHESIS_SECONDS, self.budget.remaining / 2))
        try:
            built = construct(replace(problem, region=near), budget, 0, False)
        except InputError:
            # In so small a box, what rounding misses x* by no longer counts as slight.
            return None
        if not built.proved:
            return None
        whole = replace(problem, region=self.box)
        result = attraction(whole, built.network, self.budget, engine=self.engine)
        self.nodes += result.nodes
        if result.claim is None or not result.level or result.box is not self.box:
            return None
        candidate = InnerCandidate(result.claim.loop.as_stored.lyapunov, result.level, level, "")
        found = self._containment(candidate)
        return found and Inner(result.claim, result.proofs, found, "a synthesised network")

    def _extent(self, level: float) -> Box:
        return Outline.of(self.loop.lyapunov, self._problem.equilibrium, self.box, level).extent

    def _containment(self, candidate: InnerCandidate) -> tuple[Query, Any] | None:
        """Prove that W is at most its level under the inner one, which may have to be lowered."""
        lyapunov, level, box = self.loop.lyapunov, candidate.inner_level, self.box
        excess = compose(candidate.graph, affine_graph(np.ones((1, 1)), -candidate.level))
        for _ in range(_CONTAINMENTS):
            query = Query(confined(excess, lyapunov, level), box)
            decision = self.engine([query], self.budget)
            self.nodes += decision.nodes
            if decision.verdict == Verdict.PROVED:
                self.box, self.inner_level = box, level
                return query, next(iter(decision.proofs), None)
            if decision.witness is None:
                self._outlier = None
                return None
            self._outlier = outlier = decision.witness.x.astype(float)
            far = candidate.graph(outlier)[0] > _FAR * candidate.level
            if far and (smaller := fence(lyapunov, self._problem.equilibrium, box, outlier)):
                box = smaller
            elif (level := shortened(0.7 * lyapunov(outlier)[0], 2, up=False)) <= self.low:
                return None
        return None
