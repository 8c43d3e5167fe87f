"""Bracketing the highest level that can be proved within one box.

A random search lowers the level until it finds no more failures, and then the level is proved
once. A failure that only the proof finds lowers it again. If a proof takes long, it is done in
shells from x* outwards, so that a run that is stopped keeps a level.
"""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from lyapcert.analyses.system.centring import Centred
from lyapcert.analyses.verification.counterexamples import Attack, Failure
from lyapcert.analyses.verification.guarantees import exit_level, invariant_level, with_grace
from lyapcert.analyses.verification.obligations import (
    Claim,
    decrease_conditions,
    exit_conditions,
    landing,
)
from lyapcert.analyses.verification.sampling import Outline, fence
from lyapcert.analyses.verification.trials import Engine, Trial, Trials
from lyapcert.core.balls import Undefined
from lyapcert.core.budget import Budget
from lyapcert.core.rational import round_up
from lyapcert.core.rounding import shortened
from lyapcert.core.sets import Box
from lyapcert.encoders.dynamics import with_names

TOLERANCE = 0.01
_LOST_VOLUME, _FINEST, _VOLUME_SAMPLES = 0.03, 2e-4, 4096
"""Where V is flat, the tolerance shrinks until it costs that share of the set's volume."""
_FIRST_STEP = 0.8
"""How many tolerances under a level that fails the next is tried. It triples with each miss."""
_LOWEST = 1e-15
"""The share of the first level tried at which the search gives up."""
_EXIT_SECONDS = 20.0
"""How long the search for the ways out of a box may take."""
_DIRECT_SECONDS = 30.0
"""How long the proof of a whole level may take, before it is begun again in shells. Of a
short run it gets a share instead."""
_SHELLS = np.array([0.01, 0.15, 0.4, 0.65, 0.85])
"""The shares of a level that are proved on the way to it, if its proof takes long."""
_SALVAGED = np.array([1e-4, 1e-2, 0.1])
"""The shares that are tried once the time is up."""
_MOST_UNDECIDED = 6


class Levels:
    """The search for a level in `box`, given that the conditions hold next to x*.

    Attributes:
        best: The trial with the claim of the highest level proved.
        upper, obstacle: The lowest level that is known to fail, and the state that makes it fail.
        smaller: If the search ended early, a box that cuts off a far dip of V and allows more.
        settled: Whether the caller asked for no higher level.
        reason: Why a level was left undecided, if one was.
        undefined: The error of a formula that has no value just above the level, if one has none.
    """

    def __init__(
        self, loop: Centred, box: Box, budget: Budget, engine: Engine, may_cut: bool
    ) -> None:
        self.loop, self.box, self.upper, self.nodes = loop, box, math.inf, 0
        self.best: Trial | None = None
        self.obstacle: Failure | None = None
        self.smaller: Box | None = None
        self.reason: str | None = None
        self.settled = False
        self.undefined: Undefined | None = None
        self._budget, self._engine, self._may_cut = budget, engine, may_cut
        self._exits = exit_conditions(loop, box, loop.problem.avoid)
        self._slow, self._safe, self._top, self._ceiling = False, 0.0, math.inf, -math.inf

    @property
    def claim(self) -> Claim | None:
        return self.best.claim if self.best else None

    @property
    def lower(self) -> float:
        """The highest level proved, or 0."""
        return self.claim.level if self.claim else 0.0

    @property
    def whole(self) -> bool:
        """Whether the proved set is all of the box."""
        return self.lower >= self._top

    def search(self, start: float | None = None, least: float = 0.0) -> None:
        """Close the bracket on the highest level, or prove just one from `start` downwards.

        It gives up as soon as a level under `least` fails.
        """
        guess = start or self._first_guess()
        if self.loop.handover:
            self._ceiling = self.loop.handover
        elif self.loop.disturbed:
            low, high = falling_levels(self.loop, self.box, guess, self._budget)
            self._ceiling = min(math.sqrt(low * high), guess * (1 - TOLERANCE))
        elif not self.loop.stored and guess == self._safe:
            self._attempt_throughout(guess)
        level, step, undecided, limit = guess, _FIRST_STEP * TOLERANCE, 0, math.inf
        tolerance = TOLERANCE
        while level > max(_LOWEST * guess, self._ceiling):
            before = min(self.upper, limit)
            try:
                trial = self._reach(level)
            except Undefined as error:
                limit = min(level, self._under_undefined(error, level))
            else:
                if self._budget.expired:
                    self._salvage(level)
                if self._budget.expired or self.smaller or trial.nearby or self.whole:
                    return
                if start and trial.claim is not None:
                    self.settled = True
                    return
                if trial.claim is None and trial.failure is None:
                    limit, step, undecided = level, 0.5, undecided + 1
            upper = min(self.upper, limit)
            if upper < before == math.inf or upper < 0.9 * before:
                tolerance = self._tolerance(upper)
                step = _FIRST_STEP * tolerance if step <= TOLERANCE else step
            if upper <= self.lower * (1 + tolerance) or undecided == _MOST_UNDECIDED:
                return
            if self.upper < least:
                return
            if upper < math.inf:
                # A failure just under the last one shows that the random search is of no help, and
                # so does one failure after another before any level is proved.
                creeping = before * (1 - 3 * step) < upper < before
                if creeping or (before < math.inf and not self.lower):
                    step = min(3 * step, 0.9)
                level = shortened(max(upper * (1 - step), (self.lower + upper) / 2), 5, up=False)
            elif self.lower < guess:
                level = guess
            else:
                level = min(shortened(self.lower * (1 + step), 5, up=False), self._top)
                step *= 3

    def _tolerance(self, level: float) -> float:
        """Return the share of `level` that may be given up."""
        if not level > 0:
            return TOLERANCE
        lyapunov, x = self.loop.lyapunov, self.loop.problem.equilibrium
        extent = Outline.of(lyapunov, x, self.box, level).extent
        with np.errstate(all="ignore"):
            values = lyapunov(extent.sample(np.random.default_rng(0), _VOLUME_SAMPLES))
        kept = np.quantile(np.append(values[values <= level], 0.0), 1 - _LOST_VOLUME)
        return float(np.clip(1 - kept / level, _FINEST, TOLERANCE))

    def _first_guess(self) -> float:
        """Return the highest level from which no state leaves, which is at least `verify`'s."""
        loop, budget = self.loop, self._share(_EXIT_SECONDS, 0.25)
        self._top = invariant_level(loop, self.box, [], budget)
        # A formula need not be defined beyond the set. The attempts find where it ceases to be.
        with suppress(Undefined):
            self._safe = invariant_level(loop, self.box, self._exits, budget)
            if self._safe < self._top:
                closer = exit_level(loop, self._exits, budget, TOLERANCE / 10)
                self._safe = max(self._safe, shortened(min(closer, self._top), 5, up=False))
        return self._safe if self._safe > 0 else self._top

    def _under_undefined(self, error: Undefined, level: float) -> float:
        """Return about the lowest V at which a formula has no value."""
        loop, self.undefined = self.loop, with_names(error, self.loop.problem)
        conditions = decrease_conditions(loop, self.box, None)
        point = np.append(error.x, conditions[0].uncertainty.centre)[: conditions[0].graph.inputs]
        return Attack(loop, self.box, self._budget, level).lowest_undefined(conditions, point)

    def _share(self, seconds: float, share: float) -> Budget:
        return self._budget.within(min(seconds, share * self._budget.remaining))

    def _reach(self, level: float) -> Trial:
        """Decide `level`, at once if that is quick, and else shell by shell."""
        if self.best is not None and level <= self.lower:
            return self.best
        if not self._slow:
            trial = self._attempt(level, share := self._share(_DIRECT_SECONDS, 0.4))
            self._slow = share.expired and trial.claim is None and trial.failure is None
            if not self._slow or self._budget.expired:
                return trial
        shells = level * _SHELLS
        for shell in shells[shells > max(1.05 * self.lower, self._ceiling)]:
            if (trial := self._attempt(shortened(shell, 3, up=True), self._budget)).claim is None:
                return trial
        return self._attempt(level, self._budget)

    def _salvage(self, level: float) -> None:
        """If the run was stopped before any level was proved, try low ones for a moment."""
        moment = with_grace(self._budget)
        shells = min(level, self.upper) * _SALVAGED
        for shell in shells[shells > self._ceiling] if self.claim is None else ():
            if self._attempt(shortened(shell, 3, up=True), moment).claim is None:
                break
        self.reason = self._budget.reason

    def _attempt_throughout(self, level: float) -> None:
        """Try the proof of `verify`. On piecewise linear units it beats one on S alone."""
        problem, share = self.loop.problem, self._share(_DIRECT_SECONDS, 0.7)
        trials = Trials(self.loop, self.box, share, engine=self._engine)
        if trials.suspect(trials.positivity, problem.eps1):
            return
        if trials.suspect(trials.decrease(), problem.eps2):
            return
        trial = trials.establish(level)
        self.best = trial if trial.claim else None
        self.nodes, self._slow = trials.nodes, share.expired and trial.claim is None

    def _attempt(self, level: float, budget: Budget) -> Trial:
        """Decide the states between `lower` and `level`, and take in the outcome."""
        known = f"level {self.lower:.4g} is proved; " if self.lower else ""
        status = f"{known}trying level {level:.4g}"
        budget.progress(status)
        budget = replace(budget, progress=lambda line: self._budget.progress(f"{status}: {line}"))
        loop, problem, base = self.loop, self.loop.problem, self.claim
        trials = Trials(loop, self.box, budget, level, base, self._engine)
        positive = not loop.disturbed or problem.eps1 is not None
        exits = self._exits if level > self._safe else ()
        # Just above a proved level, a way out is the likeliest failure and the quickest to find.
        leaving = trials.decide(self._exits) if base and (exits or base.throughout) else None
        if leaving and not leaving.proved:
            trial = leaving
        elif leaving and base and base.throughout:
            trial = replace(leaving, claim=replace(base, level=level))
        else:
            trial = self._suspect(trials, positive) or trials.establish(
                level,
                () if leaving else exits,
                positive=positive,
                floor=base.floor if base else 0.0,
                ceiling=self._ceiling,
            )
        self.nodes += trials.nodes
        self.reason = trial.decision.reason or self.reason
        if trial.claim is not None:
            self.best = trial if base is None else _joined(base, trial)
        elif trial.failure is not None:
            self._note(trials.attack.lowest(trial.failure, self._ceiling))
        return trial

    def _suspect(self, trials: Trials, positive: bool) -> Trial | None:
        """Return a refutation by the random search, unless a higher floor would excuse it."""
        problem = self.loop.problem
        trial = trials.suspect(trials.positivity, problem.eps1) if positive else None
        trial = trial or trials.suspect(trials.decrease(max(self._ceiling, 0.0)), problem.eps2)
        return trial if trial and trial.failure and trial.failure.height > self._ceiling else None

    def _note(self, failure: Failure) -> None:
        """Lower the bracket to a failure, and look for a box that leaves it out."""
        loop, height = self.loop, failure.height
        if height < self.upper:
            self.upper, self.obstacle = round_up(height), failure
        x = failure.state.astype(float)
        box = self._may_cut and fence(loop.lyapunov, loop.problem.equilibrium, self.box, x)
        if box:
            highest = exit_level(loop, exit_conditions(loop, box), self._share(_EXIT_SECONDS, 0.25))
            if highest > (1 + TOLERANCE) * max(float(height), 0.0):
                self.smaller = box


def falling_levels(loop: Centred, box: Box, level: float, budget: Budget) -> tuple[float, float]:
    """Return the two levels, up to `level`, between which V seems to fall and most samples lie.

    A step that fails spoils the levels between V at its start and V at its end.
    """
    attack, heights = Attack(loop, box, budget, level), []
    spans = [np.array([[_LOWEST * level] * 2, [level, level]])]
    conditions = decrease_conditions(loop, box, loop.problem.eps2)
    for condition, flow in zip(conditions, loop.flows, strict=True):
        excess, values = attack.survey(condition, points := attack.samples(condition))
        ends = np.fmax(values, landing(loop, flow)(points)[:, 0])
        spans.append(np.column_stack([values, ends])[excess >= 0])
        heights.append(values)
    starts, ends = np.vstack(spans).T.clip(_LOWEST * level)
    order = np.argsort(starts)
    gaps = np.array([np.maximum.accumulate(ends[order])[:-1], starts[order][1:]])
    below, above = np.searchsorted(np.sort(np.concatenate(heights)), gaps)
    low, high = gaps[:, np.argmax(above - below)]
    return float(low), float(high)


def _joined(base: Claim, shell: Trial) -> Trial:
    """Return the trial of a shell, with the claim of all the states inside it too."""
    outer = shell.claim or base
    eps1 = base.eps1 and min(base.eps1, outer.eps1 or 0.0)
    claim = replace(base, eps1=eps1, eps2=min(base.eps2, outer.eps2))
    return replace(shell, claim=replace(claim, level=outer.level, floor=outer.floor), proofs=())
