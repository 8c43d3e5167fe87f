"""Bracketing the highest level that can be proved within one box."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from lyapcert.analyses.attraction.basin import fence
from lyapcert.analyses.system.centring import Centred
from lyapcert.analyses.verification.constants import Trial, find_eps
from lyapcert.analyses.verification.invariance import exit_level, jumps
from lyapcert.analyses.verification.obligations import (
    Requirement,
    below,
    invariance_obligations,
    obligations,
)
from lyapcert.core.arrays import Floats, Rationals
from lyapcert.core.budget import Budget
from lyapcert.core.rational import evaluate_exactly, round_up
from lyapcert.core.result import Verdict
from lyapcert.core.rounding import shortened
from lyapcert.core.sets import Box
from lyapcert.engines import search

TOLERANCE = 0.01
_SAMPLES = 1024
_LOWEST = 1e-15
"""The share of the first level tried at which the search gives up."""


@dataclass(frozen=True, eq=False)
class Obstacle:
    """A state that no higher level can leave out, and the requirement that it fails exactly.

    For "invariance" it lies on a wall of the box or, if `mode` is set, jumps out of the box.
    """

    x: Floats
    x_exact: Rationals
    condition: Requirement
    mode: int | None


class Levels:
    """The search for a level in `box`, given that the conditions hold next to x*.

    Attributes:
        lower, upper: The highest level proved, or 0, and the lowest that `obstacle` refutes.
        smaller: If the search ended early, a box that cuts off a far dip of V and allows more.
        reason: Why a level was left undecided, if one was.
    """

    def __init__(self, centred: Centred, box: Box, budget: Budget, may_cut: bool) -> None:
        problem = replace(centred.problem, region=box)
        self.centred, self.box = replace(centred, problem=problem), box
        self.lower, self.upper, self.nodes = 0.0, math.inf, 0
        self.obstacle: Obstacle | None = None
        self.smaller: Box | None = None
        self.reason: str | None = None
        self._budget, self._may_cut, self._lowest = budget, may_cut, 0.0
        conditions = obligations(self.centred, problem.eps1, problem.eps2)
        self._slabs = [found for found in conditions if isinstance(found.query.domain, Box)]

    def search(self) -> None:
        """Prove some level first, so that a timeout leaves one, and then close the bracket."""
        estimate = self._estimate()
        find_eps(self._attempt, estimate)
        if self.lower and not self.smaller and self.upper == math.inf:
            self._attempt(shortened(estimate * 1.0015, 6, up=True) if estimate > 0 else None)
        if self.lower and not self.smaller:
            find_eps(self._attempt, min(max(estimate, self.lower), self.upper), TOLERANCE)

    def _attempt(self, level: float | None) -> Trial[None]:
        """Decide the states between `lower` and `level`. An unknown verdict ends the search."""
        if self.upper <= self.lower * (1 + TOLERANCE) and self.lower:
            return Trial(level, Verdict.UNKNOWN, None)
        if level is None or level <= self.lower:
            return Trial(level, Verdict.PROVED, None)
        self._lowest = self._lowest or _LOWEST * level
        if level < self._lowest:
            self.reason = "V comes too close to zero away from x*"
            return Trial(level, Verdict.UNKNOWN, None)
        self._budget.progress(f"level {self.lower:.4g} is proved; trying {level:.4g}")
        lyapunov = self.centred.lyapunov
        asked = invariance_obligations(lyapunov, jumps(self.centred), self.box, level)
        asked += below(self._slabs, lyapunov, level, above=self.lower)
        decision = search.decide([found.query for found in asked], self._budget)
        self.nodes += decision.nodes
        if decision.witness is None or decision.index is None:
            if decision.verdict == Verdict.PROVED:
                self.lower = level
            self.reason = decision.reason or None
            return Trial(level, decision.verdict, None)
        x, failed = decision.witness.x, asked[decision.index]
        value = evaluate_exactly(lyapunov, x)[0]
        if value < self.upper:
            self.upper = round_up(value)
            self.obstacle = Obstacle(x.astype(float), x, failed.condition, failed.mode)
        if self._cuts_off(x.astype(float), float(value)):
            return Trial(level, Verdict.UNKNOWN, None)
        return Trial(level, decision.verdict, None, Fraction(value))

    def _cuts_off(self, x: Floats, value: float) -> bool:
        """Look for a box that leaves out `x` and keeps a higher level than it has."""
        centred = self.centred
        box = self._may_cut and fence(centred.lyapunov, centred.problem.equilibrium, self.box, x)
        if box and exit_level(centred, box, self._budget, TOLERANCE) > 1.01 * max(value, 0.0):
            self.smaller = box
        return self.smaller is not None

    def _estimate(self) -> float:
        """Return the lowest V at a way out of the box, or at a sample that fails a condition."""
        rng, lyapunov = np.random.default_rng(0), self.centred.lyapunov
        lowest = exit_level(self.centred, self.box, self._budget, 0.1 * TOLERANCE)
        with np.errstate(all="ignore"):
            for slab in self._slabs:
                x = slab.query.domain.sample(rng, _SAMPLES)
                rows, values = slab.query.graph(x), lyapunov(x)[:, 0]
                fails = (rows[:, 0] > 1e-9 * np.abs(values)) & (rows[:, 1:] <= 0).all(1)
                lowest = min(lowest, float(values[fails].min(initial=math.inf)))
        return lowest
